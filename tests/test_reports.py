"""What commands report to the user: --help, the final scores with their baselines, and per-class accuracy."""

import math
from unittest import mock

import pytest
import torch

import cfmvit
import dino
import eval
import vit


@pytest.mark.parametrize(
    "module, flags, expected",
    [
        (dino, "", "in pixels (default: 32)"),
        (dino, "--preset paper", "in pixels (default: 224)"),
        (vit, "--data_path photos", "--epochs (default: 2000)"),
        (cfmvit, "finetune", "(default: 3 5)"),
        (eval, "", "predict Label new images"),
    ],
)
def test_help_shows_the_resolved_defaults(module, flags, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        module.main([*flags.split(), "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert expected in text and "[sister]" not in text and "default: None" not in text


def test_command_ends_with_its_score_its_baseline_and_its_files(tiny_flags, capsys):
    results = vit.main([*tiny_flags, "--steps", "2"])
    *_, scores, files = capsys.readouterr().out.splitlines()
    assert scores == f"top1 {results['top1']}, top1_commonest_class {results['top1_commonest_class']}"
    assert "confusion.png" in files


def test_dino_reports_a_run_that_is_no_better_than_its_baselines(tiny_flags, capsys):
    dino.main([*tiny_flags, "--steps", "1", "--lr", "0"])
    assert "baselines" in capsys.readouterr().out


def test_contrastive_loss_is_reported_with_its_chance_level(annotated_scenes, tmp_path):
    data = "--data_path", annotated_scenes / "images", "--captions", annotated_scenes / "captions.csv"
    flags = *data, "--steps", 1, "--batch_size_per_gpu", 4, "--output_dir", tmp_path
    cfmvit.main(["pretrain", *map(str, flags)])
    assert vit.read_json(tmp_path / "results.json")["contrastive_chance"] == pytest.approx(math.log(4))


def test_class_accuracy_and_confusion_matrix(tmp_path):
    def report(cfg, runtime, output):
        predictions, labels = torch.tensor([0, 2, 2, 2]), torch.tensor([0, 0, 0, 2])
        return {"top1": vit.report_class_accuracy(output, predictions, labels, ["a", "b", "é"])}

    with mock.patch.object(vit, "draw_confusion_matrix", wraps=vit.draw_confusion_matrix) as draw:
        results = vit.run_command({"report": (vit.CommandConfig, report)}, "report", {"output_dir": str(tmp_path)}, [])
    assert results["top1"] == 50
    expected = {"a": {"images": 3, "top1": 33.33}, "é": {"images": 1, "top1": 100}}
    assert vit.read_json(tmp_path / "classes.json") == expected
    counts, names = draw.call_args.args
    assert counts.tolist() == [[1, 0, 2], [0, 0, 0], [0, 0, 1]] and names == ["a", "b", "e #1"]
