"""Every trainer as a real process that receives signals or fails to write."""

import multiprocessing
import os
import random
import signal
import sys
import time

import pytest
import torch
from conftest import assert_same_run
from helpers import TIMEOUT_SECONDS, wait_until

import vit

pytestmark = [pytest.mark.extra, pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")]


def run_as_script(main, flags, stderr_path, max_file_size):
    """Do what `python script.py` does, in a new process group, with a checkpoint after every step."""
    import resource

    os.setpgrp()
    vit.START_METHOD = "fork"
    vit.CHECKPOINT_INTERVAL_SECONDS = 0
    sys.argv = ["script", *flags]
    sys.stderr = stderr_path.open("w")
    if max_file_size:  # a write then fails partway, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    vit.run_cli(main)


@pytest.fixture
def start_process(tmp_path):
    """Start run_as_script, with stderr in tmp_path / "stderr". Preloading the imports saves seconds per process."""
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["torch", "torchvision", "numba", "pytest"])

    def start_process(main, flags, output_directory, max_file_size=None):
        arguments = main, [*flags, "--output_dir", str(output_directory)], tmp_path / "stderr", max_file_size
        processes.append(context.Process(target=run_as_script, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()


def wait_for_exit_code(process):
    process.join(TIMEOUT_SECONDS)
    return process.exitcode


def test_run_is_bit_identical_after_signals_and_a_failed_write(training_command, start_process, tmp_path):
    main, flags = training_command
    flags = [*flags, "--steps", "33", "--cache_gb", "0", "--num_workers", "1"]
    directory, reference_directory = tmp_path / "run", tmp_path / "uninterrupted"
    checkpoint_path, stderr_path = directory / "checkpoint.pth", tmp_path / "stderr"

    def get_checkpoint_mtime():
        return checkpoint_path.exists() and checkpoint_path.stat().st_mtime_ns

    def resume_and_signal(signum, delay=0):
        previous_mtime = get_checkpoint_mtime()
        process = start_process(main, flags, directory)
        wait_until(lambda: get_checkpoint_mtime() != previous_mtime)
        time.sleep(delay)
        os.killpg(process.pid, signum)  # the DataLoader worker receives it too
        assert wait_for_exit_code(process) != 0

    for signum in (signal.SIGINT, signal.SIGTERM):
        resume_and_signal(signum)
        assert f"step {torch.load(checkpoint_path)['step']};" in stderr_path.read_text()
    resume_and_signal(signal.SIGKILL, delay=random.uniform(0, 0.05))

    content = checkpoint_path.read_bytes()
    assert wait_for_exit_code(start_process(main, flags, directory, max_file_size=len(content) // 2)) == 1
    message = stderr_path.read_text().splitlines()[-1]
    assert str(checkpoint_path) in message and "too large" in message
    assert checkpoint_path.read_bytes() == content and not list(directory.glob("*partial*"))

    for output_directory in (directory, reference_directory):
        assert wait_for_exit_code(start_process(main, flags, output_directory)) == 0
    assert_same_run(directory, reference_directory)
    assert sorted(os.listdir(directory)) == sorted(os.listdir(reference_directory))
