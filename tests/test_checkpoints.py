"""Saving checkpoints, and resuming from them."""

import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from conftest import ROOT, assert_same_run, assert_trained
from helpers import CPU_FLAGS, NANO_SPEC, interrupt_run, read_files

import dino
import vit


@pytest.fixture
def weights_path(tmp_path):
    torch.save(vit.ViT(NANO_SPEC).state_dict(), tmp_path / "weights.pth")
    return tmp_path / "weights.pth"


# ------------------------------------------------ Saving and loading


def test_checkpoint_contains_only_cpu_tensors(device, tiny_flags, tmp_path):
    locations = set()

    def record_location(storage, location):
        locations.add(location)
        return storage

    dino.main([*tiny_flags, "--steps", "1", "--device", device])
    torch.load(tmp_path / "run/checkpoint.pth", map_location=record_location)
    assert locations == {"cpu"}


def test_pretrained_weights_are_loaded_once(weights_path, tiny_flags, monkeypatch):
    loaded_paths = []

    def record_load(path, *args, load=torch.load, **options):
        loaded_paths.append(path)
        return load(path, *args, **options)

    monkeypatch.setattr(torch, "load", record_load)
    dino.main([*tiny_flags, "--steps", "1", "--pretrained_weights", str(weights_path)])
    assert loaded_paths == [weights_path]


def test_checkpoint_interval_excludes_time_spent_saving(tiny_flags, monkeypatch, call_at_step):
    """Step 2 and every save take 100 seconds, which is more than the interval."""
    delays, saved_steps = [], []

    def save_slowly(checkpoint, file, save=torch.save):
        saved_steps.append(checkpoint["step"])
        delays.append(100)
        save(checkpoint, file)

    monkeypatch.setattr(time, "perf_counter", lambda clock=time.perf_counter: clock() + sum(delays))
    monkeypatch.setattr(torch, "save", save_slowly)
    call_at_step(2, lambda _: delays.append(100))
    vit.main([*tiny_flags, "--steps", "6"])
    assert saved_steps == [2, 6]


# ------------------------------------------------ A resumed run is bit-identical to an uninterrupted one


@pytest.mark.parametrize(
    "script, flags",
    [
        pytest.param(dino, "--drop_path_rate 0.2 --blur 2 --solarize 0.2", id="dino"),
        pytest.param(
            dino, "--arch resnet18 --optimizer lars --use_bn_in_head true", marks=pytest.mark.extra, id="batch_norm"
        ),
        pytest.param(vit, "--optimizer sgd", id="vit"),
    ],
)
def test_resuming_after_sigint_is_bit_identical(script, flags, tiny_flags, tmp_path):
    flags = [*tiny_flags, "--steps", "9", "--evaluations", "2", *flags.split()]
    script.main([*flags, "--output_dir", str(tmp_path / "uninterrupted")])
    interrupt_run(script.main, flags, step=4)
    assert not (tmp_path / "run/results.json").exists()
    script.main([*flags, "--cache_gb", "0", "--num_workers", "1"])  # streaming gives the same batches
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


def test_output_dir_alone_resumes_every_trainer(training_command, tmp_path, monkeypatch):
    """--device and --evaluations are not saved, so they are left at their defaults from the start."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    main, flags = training_command
    index = flags.index("--evaluations")
    flags = [*flags[:index], *flags[index + 2 :], "--steps", "2", "--seed", "3", "--lr", "0.003"]
    subcommand = [] if flags[0].startswith("--") else flags[:1]
    main([*flags, "--output_dir", str(tmp_path / "uninterrupted")])
    interrupt_run(main, [*flags, "--output_dir", str(tmp_path / "run")], step=1)
    main([*subcommand, "--output_dir", str(tmp_path / "run")])
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


@pytest.mark.extra
def test_printed_command_resumes_a_crashed_run(photos, tmp_path, monkeypatch, capsys, call_at_step):
    monkeypatch.chdir(tmp_path)
    flags = ["--data_path", str(photos), "--steps", "14", "--batch_size_per_gpu", "4", "--device", "cpu"]
    dino.main([*flags, "--output_dir", "uninterrupted"])
    call_at_step(12, lambda _: 1 / 0)  # the log is then ahead of the checkpoint
    with pytest.raises(ZeroDivisionError):
        dino.main(flags)
    command = capsys.readouterr().out.rpartition("To resume: python ")[2].splitlines()[0]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, *shlex.split(command)], check=True)
    assert_same_run(*Path("runs").iterdir(), Path("uninterrupted"))


@pytest.mark.parametrize("script", [vit, dino], ids=["vit", "dino"])
def test_resuming_needs_neither_pretrained_weights_nor_original_data_path(
    script, weights_path, tiny_flags, photos, tmp_path
):
    flags = [*tiny_flags, "--steps", "4", "--pretrained_weights", str(weights_path)]
    script.main([*flags, "--output_dir", str(tmp_path / "uninterrupted")])
    interrupt_run(script.main, flags, step=2)
    weights_path.unlink()
    script.main([*flags, "--data_path", str(shutil.copytree(photos, tmp_path / "moved"))])
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


def test_run_resumes_on_another_device_and_precision(device, photos, tmp_path, monkeypatch, capsys):
    flags = ["--data_path", str(photos), "--output_dir", str(tmp_path), "--steps", "4", "--batch_size_per_gpu", "4"]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {})
    interrupt_run(dino.main, [*flags, "--device", "cpu"], step=2, signum=signal.SIGTERM)
    assert "fp32" in capsys.readouterr().out

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    dino.main([*flags, "--device", device])
    assert {"cpu": "bf16", "cuda": "fp16"}[device] in capsys.readouterr().out
    assert_trained(tmp_path, steps=4)


# ------------------------------------------------ The saved config supplies the defaults, and typed flags must agree


@pytest.fixture(scope="module")
def reference_runs(photos, tmp_path_factory):
    """A directory with two runs of one vit.py command: "uninterrupted", and "stopped" after step 2 of 3."""
    root = tmp_path_factory.mktemp("reference_runs")
    flags = [*CPU_FLAGS, "--data_path", str(photos), "--steps", "3", "--lr", "0.02", "--evaluations", "0"]
    vit.main([*flags, "--output_dir", str(root / "uninterrupted")])
    interrupt_run(vit.main, [*flags, "--output_dir", str(root / "stopped")], step=2)
    return root


@pytest.fixture
def resume_flags(reference_runs, tmp_path):
    """The flags that resume a copy of the stopped run, in tmp_path / "run". None of them is a saved flag."""
    directory = shutil.copytree(reference_runs / "stopped", tmp_path / "run")
    return ["--output_dir", str(directory), "--device", "cpu", "--evaluations", "0"]


@pytest.mark.parametrize("flags", ["--lr 0.02", "--crop_scale 0.5 1 --batch_size_per_gpu 8 --steps 3"])
def test_typed_flag_with_its_saved_value_is_accepted(flags, resume_flags, reference_runs, tmp_path):
    vit.main([*resume_flags, *flags.split()])
    assert_same_run(tmp_path / "run", reference_runs / "uninterrupted")


@pytest.mark.parametrize(
    "flags, pattern",
    [
        ("--lr 0.0075", r"--lr .*0\.02.*0\.0075"),  # the preset's value
        ("--weight_decay 0.5", r"--weight_decay .*0\.1.*0\.5"),  # saved from the preset, not typed
        ("--crop_scale 0.3 1", r"--crop_scale .*0\.5.*0\.3"),
        ("--labels_per_class 2", "--labels_per_class .*2"),  # saved as None
        ("--epochs 2", "--epochs .*2"),
        ("--preset paper", "--preset .*quick.*paper"),
    ],
)
def test_typed_flag_that_differs_from_its_saved_value_is_rejected(
    flags, pattern, resume_flags, reference_runs, tmp_path
):
    with pytest.raises(vit.InputError, match=pattern):
        vit.main([*resume_flags, *flags.split()])
    assert read_files(tmp_path / "run") == read_files(reference_runs / "stopped")


def test_edited_preset_does_not_affect_a_stopped_run(resume_flags, reference_runs, tmp_path, monkeypatch):
    for name, value in dict(arch="vit_tiny", patch_size=4, label_smoothing=0.3, batch_size_per_gpu=2).items():
        monkeypatch.setitem(vit.QUICK_PRESET, name, value)
    vit.main(resume_flags)
    assert_same_run(tmp_path / "run", reference_runs / "uninterrupted")


@dataclass
class ExtendedConfig(vit.SupervisedConfig):
    """Another version of vit.py's config, with one more flag, which its preset enables."""

    mixup: float = vit.cli_field(0.0, "strength of mixup")

    @staticmethod
    def apply_presets(defaults, cfg):
        vit.SupervisedConfig.apply_presets(defaults, cfg)
        defaults["mixup"] = 0.2


def run_extended_main(argv):
    return vit.dispatch_command(argv, vit.__doc__, {"train": (ExtendedConfig, vit.train)}, default="train")


@pytest.mark.parametrize("flags", ["", "--mixup 0"])
def test_flag_missing_from_checkpoint_resumes_with_its_dataclass_default(flags, resume_flags, reference_runs, tmp_path):
    run_extended_main([*resume_flags, *flags.split()])
    assert torch.load(tmp_path / "run/checkpoint.pth")["settings"]["--mixup"] == 0
    assert_same_run(tmp_path / "run", reference_runs / "uninterrupted")


def test_flag_missing_from_checkpoint_is_rejected_with_another_value(resume_flags):
    with pytest.raises(vit.InputError, match=r"--mixup .*0\.0.*0\.2"):
        run_extended_main([*resume_flags, "--mixup", "0.2"])


@pytest.mark.parametrize("retype_flags", [True, False])
def test_checkpoint_with_a_flag_unknown_to_the_code_is_rejected(retype_flags, tiny_flags, tmp_path):
    flags = [*tiny_flags, "--steps", "2", "--evaluations", "0"]
    interrupt_run(run_extended_main, flags, step=1)
    with pytest.raises(vit.InputError, match="--mixup"):
        vit.main(flags if retype_flags else ["--output_dir", str(tmp_path / "run")])
