"""Runtime: device selection and DataLoader workers."""

import os

import pytest
import torch
from conftest import assert_same_run
from helpers import raises_without_leaking_workers

import dino
import vit


def test_unusable_gpu_falls_back_to_cpu_with_a_warning(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    dino.main(["--data_path", str(photos), "--steps", "1", "--evaluations", "0", "--output_dir", str(tmp_path)])
    stdout, stderr = capsys.readouterr()
    assert "1 x cpu" in stdout and "driver" in stderr
    assert "--nproc_per_node" not in stdout  # the hint for using more GPUs


@pytest.mark.parametrize("process_count, expected", [("1", 11), ("4", 2)])
def test_default_worker_count_divides_allowed_cores_among_processes(process_count, expected, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 12)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", process_count)
    assert vit.init_runtime(vit.DeviceConfig(device="cpu")).worker_count == expected


def test_error_in_a_worker_shuts_down_the_workers(tmp_path):
    runtime = vit.Runtime(torch.device("cpu"), "fp32", worker_count=1)
    dataset = vit.ImageDataset([(str(tmp_path / "missing.jpg"), 0)], 8, is_train=True)
    with raises_without_leaking_workers(vit.InputError, match="missing.jpg"):
        next(runtime.iterate_batches(dataset, [torch.tensor([0])]))


def test_error_during_inference_shuts_down_the_workers():
    runtime = vit.Runtime(torch.device("cpu"), "fp32", worker_count=1)
    with raises_without_leaking_workers(ZeroDivisionError):
        runtime.run_inference(lambda batch: 1 / 0, vit.ImageDataset([(0, 0)], 8))


@pytest.mark.extra
def test_spawned_workers_give_the_same_run_as_no_workers(training_command, tmp_path, monkeypatch):
    """macOS and Windows spawn their workers, so every dataset must be picklable."""
    main, flags = training_command
    monkeypatch.setattr(vit, "START_METHOD", "spawn")
    for worker_count in ("0", "1"):
        output_flags = ["--num_workers", worker_count, "--output_dir", str(tmp_path / worker_count)]
        main([*flags, "--steps", "2", "--cache_gb", "0", *output_flags])
    assert_same_run(tmp_path / "0", tmp_path / "1")
