"""eval.py compare: the table and the curves of several runs."""

import csv
import tarfile
from contextlib import chdir
from unittest import mock

import pytest
from conftest import ROOT
from helpers import CPU_FLAGS

import eval
import vit


@pytest.fixture(scope="module")
def run_root(photos, tmp_path_factory):
    """Contains two training runs, a and b, and an evaluation, c. In b, --patch_size also changes the stride."""
    root = tmp_path_factory.mktemp("runs")
    flags = ["--data_path", str(photos), "--evaluations", "1", *CPU_FLAGS]
    with chdir(root):
        vit.main([*flags, "--steps", "11", "--output_dir", "a"])
        vit.main([*flags, "--steps", "21", "--patch_size", "16", "--output_dir", "b"])
        eval.main(["knn", "--data_path", str(photos), "--pretrained_weights", "a", "--output_dir", "c"])
    return root


@pytest.fixture
def compare_runs(tmp_path):
    """compare_runs(root, *names) returns the rows of runs.csv and the plots of curves.png."""

    def compare_runs(root, *names):
        with chdir(root), mock.patch.object(vit, "draw_plots", wraps=vit.draw_plots) as draw_plots:
            eval.main(["compare", "--runs", *names, "--output_dir", str(tmp_path / "output")])
        return list(csv.DictReader((tmp_path / "output/runs.csv").read_text().splitlines())), *draw_plots.call_args.args

    return compare_runs


def read_top1(directory):
    return vit.read_json(directory / "results.json")["top1"]


def test_table_has_the_differing_explicit_flags_and_the_scores(compare_runs, run_root, capsys):
    rows, _ = compare_runs(run_root, "a", "b")
    assert list(rows[0])[:4] == ["run", "flag steps", "flag patch_size", "top1"]
    assert float(rows[0]["top1"]) == read_top1(run_root / "a")
    assert ["--steps", "11", "21"] in map(str.split, capsys.readouterr().out.splitlines())


def test_curves_are_labeled_with_the_differing_flags(compare_runs, run_root):
    _, plots = compare_runs(run_root, "a", "b")
    steps = {label: [step for step, _ in points] for label, points in plots["train_loss"].items()}
    assert steps == {"a: --steps 11 --patch_size 8": [1, 10, 11], "b: --steps 21 --patch_size 16": [1, 10, 20, 21]}


def test_evaluation_score_is_a_single_point_beside_a_training_curve(compare_runs, run_root):
    rows, plots = compare_runs(run_root, "a", "c")
    assert float(rows[1]["top1"]) == read_top1(run_root / "c")
    assert list(plots["top1"].values())[1] == [(0, read_top1(run_root / "c"))]


def test_differences_include_the_global_batch_size_and_a_derived_preset():
    common = {"typed": ["batch_size_per_gpu"], "the script": "dino"}
    configs = [common | {"--preset": x, "the total batch size": n} for x, n in [("quick", "32"), ("gpu", "64")]]
    assert eval.find_differing_settings(configs) == ["--preset", "the total batch size"]


def test_format1_directories_are_read(compare_runs, tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format1/files.tar.xz") as archive:
        archive.extractall(tmp_path)
    rows, _ = compare_runs(tmp_path, "dino", "finished", "linear")
    assert [row["the script"] for row in rows] == ["dino", "vit", "eval"]
    assert float(rows[2]["top1"]) == read_top1(tmp_path / "linear")


def test_first_release_directories_are_read(compare_runs, real_data):
    rows, _ = compare_runs(real_data / "format1", "dino", "vit", "linear")
    assert [row["the script"] for row in rows] == ["dino", "vit", ""]
    assert float(rows[2]["top1"]) == read_top1(real_data / "format1/linear")


@pytest.mark.parametrize("names, pattern", [(["a"], "--runs"), (["a", "."], r"--runs has \.")])
def test_invalid_runs_are_rejected(names, pattern, compare_runs, run_root, tmp_path):
    with pytest.raises(vit.InputError, match=pattern):
        compare_runs(run_root, *names)
    assert not (tmp_path / "output").exists()
