"""Sharding, and training under torchrun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, read_log
from helpers import wait_until

import vit

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]

DINO_WITH_DETERMINISTIC_VIEWS = """
import torch, dino, vit

def multi_crop(batch, cfg):
    global_views = [vit.center_crop(batch, cfg.image_size, fraction) for fraction in (1, 0.8)]
    local_views = [vit.center_crop(batch, cfg.local_size, fraction) for fraction in (0.6, 0.4)]
    return [torch.cat(global_views), torch.cat(local_views)]

dino.multi_crop = multi_crop
vit.run_cli(dino.main)
"""


@pytest.mark.parametrize("sample_count, world_size", [(7, 2), (1, 3), (130, 4)])
def test_uneven_shards_contain_each_index_once(sample_count, world_size, monkeypatch):
    monkeypatch.setattr(vit, "WORLD_SIZE", world_size)
    batches = []
    for rank in range(world_size):
        monkeypatch.setattr(vit, "RANK", rank)
        batches += vit.shard_batches(torch.arange(sample_count), 3)
    assert torch.cat(batches).tolist() == list(range(sample_count)) and all(map(len, batches))


@pytest.mark.extra
def test_two_processes_compute_the_same_updates_as_one(tiny_flags, tmp_path, monkeypatch):
    script = tmp_path / "deterministic_dino.py"
    script.write_text(DINO_WITH_DETERMINISTIC_VIEWS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = [*tiny_flags, "--steps=4", "--optimizer=sgd", "--lr=1", "--fan_in_init=true"]
    subprocess.run([sys.executable, script, *flags], check=True)
    subprocess.run([*TORCHRUN, script, *flags, "--batch_size_per_gpu=4", "--output_dir", tmp_path / "ddp"], check=True)

    expected, actual = (torch.load(tmp_path / name / "checkpoint.pth") for name in ("run", "ddp"))
    assert expected["state"]["model"]["backbone.norm.bias"].abs().max() > 1e-3  # initialized to 0
    for name in ("model", "teacher"):
        torch.testing.assert_close(actual["state"][name], expected["state"][name], atol=2e-6, rtol=0)
    for key in ("train_loss", "knn_top1", "usage_entropy"):
        assert actual["log"][-1][key] == pytest.approx(expected["log"][-1][key], abs=1e-4)


@pytest.mark.extra
@pytest.mark.skipif(sys.platform != "linux", reason="finds torchrun's child processes through /proc")
def test_single_process_resumes_a_job_that_lost_a_rank(tiny_flags, tmp_path):
    flags = [*tiny_flags, "--steps", "80", "--evaluations", "1", "--saveckp_freq", "1"]
    job = subprocess.Popen([*TORCHRUN, ROOT / "vit.py", *flags, "--batch_size_per_gpu", "4"])
    wait_until((tmp_path / "run/checkpoint.pth").exists)
    child_pids = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(child_pids[-1]), signal.SIGKILL)
    assert job.wait(100) != 0

    with pytest.raises(vit.InputError, match="batch size .*8.*4"):  # the global batch size must stay the same
        vit.main([*flags, "--batch_size_per_gpu", "4"])
    results = vit.main(flags)
    assert results["top1"] > results["top1_commonest_class"]
    assert [record["step"] for record in read_log(tmp_path / "run")] == [1, *range(10, 81, 10)]
