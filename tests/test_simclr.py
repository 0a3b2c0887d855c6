"""docs/course/simclr.py: a new method gets flags, resuming, torchrun and curves from vit.__all__ alone."""

import math
import re
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, assert_same_run, assert_trained
from helpers import interrupt_run

import vit

SCRIPT = ROOT / "docs/course/simclr.py"
sys.path.append(str(SCRIPT.parent))
import simclr  # noqa: E402


def test_script_has_at_most_100_lines():
    assert len(SCRIPT.read_text().splitlines()) <= 100


def test_script_uses_only_exported_names_of_vit():
    used_names = set(re.findall(r"\bvit\.([A-Za-z]\w*)", SCRIPT.read_text()))
    assert used_names and used_names <= set(vit.__all__)


def test_loss_matches_hand_computed_value():
    """Each of the 4 views has cosine 1 with its positive, and cosine 0 with its 2 negatives."""
    projections = torch.tensor([[1.0, 0], [0, 2], [3, 0], [0, 4]])
    expected = -math.log(math.exp(1 / 0.5) / (math.exp(1 / 0.5) + 2))
    assert simclr.nt_xent_loss(projections, temperature=0.5).item() == pytest.approx(expected, rel=1e-5)


def test_run_reports_its_score_with_baselines_and_draws_curves(tiny_flags, tmp_path):
    results = simclr.main([*tiny_flags, "--steps", "2", "--temperature", "0.5"])
    assert {"knn_top1", "knn_top1_untrained", "knn_top1_pixels"} <= results.keys()
    assert (tmp_path / "run/curves.png").exists()


def test_resumed_run_is_bit_identical(tiny_flags, tmp_path):
    flags = [*tiny_flags, "--steps", "4", "--evaluations", "0"]
    simclr.main([*flags, "--output_dir", str(tmp_path / "uninterrupted")])
    interrupt_run(simclr.main, flags, step=2)
    simclr.main(flags)
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


@pytest.mark.extra
def test_script_runs_under_torchrun(tiny_flags, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    subprocess.run([*torchrun, SCRIPT, *tiny_flags, "--steps", "3"], check=True)
    assert_trained(tmp_path / "run", steps=3)
