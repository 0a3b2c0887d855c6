"""Format-1 files from earlier versions load, give the same outputs, and resume. See fixtures/format1/README.md."""

import csv
import importlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import fractals
import vit

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
TRAINERS = ["vit", "dino", "fractals", "pretrain", "finetune"]


def run_command(command, output_directory):
    module_name, *argv = command.split()
    module = importlib.import_module(module_name.removesuffix(".py"))
    return module.main([*argv, "--output_dir", output_directory, "--device", "cpu", "--num_workers", "0"])


def rerun_command(name):
    """Repeat the command that wrote the fixture `name`, with the same output directory."""
    return run_command(EXPECTED["commands"][name], name)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_log(output_directory):
    return [json.loads(line) for line in Path(output_directory, "log.txt").read_text().splitlines()]


def compute_features(weights_path, image_size=16):
    """Return the first 8 features of a fixed image."""
    images = torch.sin(0.37 * torch.arange(3 * image_size**2)).view(1, 3, image_size, image_size)
    return vit.load_backbone(weights_path)(images)[0, :8].tolist()


@pytest.fixture
def saved_files(tmp_path, monkeypatch):
    """Extract the files that commit e995092 wrote into the working directory."""
    monkeypatch.chdir(tmp_path)
    with tarfile.open(FIXTURE_DIRECTORY / "files.tar.xz") as archive:
        archive.extractall()


@pytest.mark.parametrize("name", [*TRAINERS, "finished"])
def test_checkpoint_gives_expected_features(name, saved_files):
    assert compute_features(name) == pytest.approx(EXPECTED["features"][name], abs=1e-4)


@pytest.mark.parametrize("name", TRAINERS)
def test_resumed_run_logs_expected_loss(name, saved_files):
    saved_log = read_log(name)
    rerun_command(name)
    *earlier_lines, last_line = read_log(name)
    assert earlier_lines == saved_log
    for key in ("step", "train_lr", "train_loss"):
        assert last_line[key] == pytest.approx(EXPECTED["resumed"][name]["last_log_line"][key], rel=2e-3)


@pytest.mark.parametrize("name", TRAINERS)
def test_resumed_run_ends_with_expected_backbone(name, saved_files):
    rerun_command(name)
    assert compute_features(name) == pytest.approx(EXPECTED["resumed"][name]["features"], abs=1e-3)


def test_resuming_accepts_moved_dataset(saved_files):
    Path("images").rename("moved")
    results = run_command(EXPECTED["commands"]["dino"].replace("--data_path images", "--data_path moved"), "dino")
    assert results["steps"] == 14


def test_resuming_rejects_changed_file_list(saved_files):
    Path("images/disc/0.png").unlink()
    with pytest.raises(vit.InputError, match=read_json("dino/run-settings.json")["the list of files"]):
        rerun_command("dino")


def test_resuming_rejects_changed_flag(saved_files):
    with pytest.raises(vit.InputError, match="--lr") as error:
        run_command(EXPECTED["commands"]["vit"].replace("--lr 0.05", "--lr 0.07"), "vit")
    assert "0.05" in str(error.value) and "0.07" in str(error.value)


@pytest.mark.parametrize("name", ["finished", "linear"])
def test_finished_run_returns_saved_results(name, saved_files):
    saved_results = read_json(f"{name}/results.json")
    assert rerun_command(name) == saved_results


def test_linear_probe_resumes_from_progress_file(saved_files):
    rerun_command("linear_stopped")
    weight = torch.load("linear_stopped/linear.pth")["state_dict"]["module.linear.weight"]
    assert weight[0, :8].tolist() == pytest.approx(EXPECTED["resumed"]["linear_stopped"]["weight"], abs=1e-4)


def test_linear_probe_does_not_repeat_saved_epochs(saved_files):
    """A restart from epoch 0 would end with the same weights, so mark the saved log and look for the mark."""
    progress = torch.load("linear_stopped/progress.pth")
    progress["log"][0] = 101.0
    torch.save(progress, "linear_stopped/progress.pth")
    assert rerun_command("linear_stopped")["top1_best_epoch"] == 101.0


@pytest.mark.parametrize("name", ["classifier", "linear"])
def test_classifier_gives_expected_predictions(name, saved_files):
    run_command(EXPECTED["inference"][name]["command"], "output")
    rows = csv.DictReader(Path("output/predictions.csv").read_text().splitlines())
    expected_rows = csv.DictReader(EXPECTED["inference"][name]["output"])
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row["label"] == expected_row["label"]
        assert float(row["probability"]) == pytest.approx(float(expected_row["probability"]), abs=2e-3)


# heads/detector.pth stores no backbone, so loading it downloads dino_vits16.
@pytest.mark.parametrize("name", ["finetune", pytest.param("heads", marks=pytest.mark.extra)])
def test_detector_gives_expected_top_detection(name, saved_files):
    run_command(EXPECTED["inference"][name]["command"], "output")
    detection, expected = read_json("output/detections.json")[0], EXPECTED["inference"][name]["output"][0]
    assert detection["category_id"] == expected["category_id"]
    assert detection["bbox"] == pytest.approx(expected["bbox"], abs=0.05)
    assert detection["score"] == pytest.approx(expected["score"], rel=5e-3)


def test_systems_file_is_read_exactly(saved_files):
    path = Path("systems/systems.json")
    assert [system.tolist() for system in fractals.read_systems(path, 99)] == read_json(path)["systems"]


def test_systems_file_can_be_exported(saved_files):
    assert fractals.main(["export", "--systems", "systems", "--num_images", "2", "--preset", "quick"])["classes"] == 6


# The first release's files are in ../shared/data/format1. They have no run-settings.json, and several optimizer states.

# The last loss of each run when the first release resumed it. It differs if the optimizer state or the teacher is lost.
FIRST_RELEASE_LAST_LOSS = {"dino": 4.85831, "vit": 2.30143, "fractals": 1.25354, "pretrain": 3.15399}


@pytest.fixture
def first_release_runs(real_data, tmp_path, monkeypatch):
    """Copy the first release's files into the working directory, and return each run's command and features."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(real_data / "format1", "format1", copy_function=shutil.copyfile)
    for directory in [Path("format1"), *Path("format1").glob("*/")]:
        directory.chmod(0o755)
    return read_json("format1/runs.json")


@pytest.mark.parametrize("name", TRAINERS)
def test_first_release_checkpoint_gives_expected_features(name, first_release_runs):
    features = compute_features(f"format1/{name}", image_size=32)
    assert features == pytest.approx(first_release_runs[name]["feature_first8"], abs=1e-4)


@pytest.mark.parametrize("name", FIRST_RELEASE_LAST_LOSS)
def test_first_release_run_resumes_to_expected_loss(name, first_release_runs):
    output_directory = f"format1/{name}"
    saved_log = read_log(output_directory)
    run_command(first_release_runs[name]["resume"], output_directory)
    log = read_log(output_directory)
    assert log[: len(saved_log)] == saved_log
    assert log[-1]["train_loss"] == pytest.approx(FIRST_RELEASE_LAST_LOSS[name], rel=2e-3)


def test_first_release_detector_resumes_to_expected_loss(first_release_runs):
    """Region sampling uses IoU thresholds, which amplify rounding errors, so compare the first new log line.

    At step 20 the first release logs 2.78 to 2.80, depending on the CPU, and 2.95 if the optimizer state is lost.
    """
    run_command(first_release_runs["finetune"]["resume"], "format1/finetune")
    losses = {line["step"]: line["train_loss"] for line in read_log("format1/finetune")}
    assert losses[20] == pytest.approx(2.79, abs=0.06)


def test_first_release_linear_classifier_gives_saved_accuracy(first_release_runs):
    command = "eval linear --pretrained_weights format1/vit --linear_weights format1/linear/linear.pth"
    results, expected = run_command(command, "output"), read_json("format1/linear/results.json")
    assert [results["top1"], results["top5"]] == pytest.approx([expected["top1"], expected["top5"]], abs=0.2)


def test_first_release_systems_file_is_read_exactly(first_release_runs):
    path = Path("format1/systems/systems.json")
    assert [system.tolist() for system in fractals.read_systems(path, 99)] == read_json(path)["systems"]


def test_first_release_systems_file_can_be_exported(first_release_runs):
    assert fractals.main(["export", "--systems", "format1/systems", "--num_images", "2"])["classes"] == 12
