"""Inputs and launchers that the tests of vit.py and dino.py share."""

import math
import multiprocessing
import signal
import time
from contextlib import contextmanager
from itertools import count
from unittest import mock

import pytest
import torch

import vit

NANO_SPEC = vit.BackboneConfig("vit_nano", patch_size=8, stride=8, image_size=32)
CPU_FLAGS = ["--batch_size_per_gpu", "8", "--device", "cpu", "--precision", "fp32"]
TIMEOUT_SECONDS = 200


def make_sine_tensor(shape, frequency):
    """Return a deterministic input that does not depend on the random number generator."""
    return torch.sin(frequency * torch.arange(math.prod(shape), dtype=torch.float64)).float().view(shape)


def write_images(root, *names):
    """Write a distinct PNG image at each relative path, whatever its extension, and return `root` as a string."""
    for i, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        vit.draw_scene(i, 16).image.save(root / name, "PNG")
    return str(root)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def interrupt_run(main, flags, step, signum=signal.SIGINT):
    """Call main(flags), raise the signal during that step, and check that the run stops there with a checkpoint."""
    steps = count(1)

    def backward(loss, original=torch.Tensor.backward):
        if next(steps) == step:
            signal.raise_signal(signum)
        original(loss)

    with mock.patch.object(torch.Tensor, "backward", backward), pytest.raises(vit.InputError, match=rf"step {step}\b"):
        main(flags)


@contextmanager
def raises_without_leaking_workers(expected_exception, match=None):
    """pytest.raises, plus a check for live DataLoader workers, for which exiting would wait 120 seconds."""
    children = set(multiprocessing.active_children())
    with pytest.raises(expected_exception, match=match) as error:
        yield
    assert error.traceback  # it references the frames, so garbage collection cannot have stopped the workers
    leaked = set(multiprocessing.active_children()) - children
    for worker in leaked:
        worker.kill()
        worker.join()
    assert not leaked


def run_empty_loop(flags, on_step):
    """Run a Trainer whose loop has no forward or backward pass: it only calls on_step(step, trainer)."""

    def train(cfg, runtime, output):
        backbone = vit.build_backbone(cfg)
        optimizer = vit.build_optimizer(backbone, cfg.optimizer, runtime.autocast)
        data = vit.load_dataset(cfg.data_path, cfg.image_size, cfg.cache_gb)
        trainer = vit.Trainer(cfg, runtime, output, data, backbone, backbone, optimizer)
        for step, _ in trainer.iterate_steps(lambda step: {"top1": 50.0}):
            trainer.log_metrics(train_loss=1.0, train_lr=0.1)
            on_step(step, trainer)
        return {}

    return vit.dispatch_command(flags, "", {"train": (vit.SupervisedConfig, train)}, default="train")
