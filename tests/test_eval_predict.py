"""eval.py predict: with a vit.py classifier, with a linear probe, and by k-NN on examples."""

import csv
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import eval
import vit


def read_predictions(directory):
    with (directory / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def run_eval(output_directory, *argv):
    return eval.main([*map(str, argv), "--output_dir", str(output_directory)])


@pytest.fixture(scope="module")
def classifier_run(photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    flags = "--steps 40 --batch_size_per_gpu 16 --image_size 56 --precision fp32"
    vit.main([*flags.split(), "--data_path", str(photos), "--output_dir", str(directory)])
    return directory


@pytest.fixture(scope="module")
def val_images(classifier_run, tmp_path_factory):
    """Class directories of the images that classifier_run held out."""
    root = tmp_path_factory.mktemp("val_images")
    for path in map(Path, vit.read_json(classifier_run / "held_out.json", list)):
        (root / path.parent.name).mkdir(exist_ok=True)
        shutil.copy(path, root / path.parent.name)
    return root


def assert_same_accuracy(reference_directory, predict_directory):
    """Both runs report the top-1 accuracy of predictions.csv, and the same accuracy for each class."""
    rows = read_predictions(predict_directory)
    assert list(rows[0]) == ["file", "label", "probability"]
    top1 = 100 * np.mean([Path(row["file"]).parent.name == row["label"] for row in rows])
    for directory in (reference_directory, predict_directory):
        assert vit.read_json(directory / "results.json")["top1"] == pytest.approx(top1, abs=0.01)
        assert Image.open(directory / "confusion.png").width > 500
    assert vit.read_json(reference_directory / "classes.json") == vit.read_json(predict_directory / "classes.json")


# ------------------------------------------------ With a vit.py classifier


@pytest.fixture(scope="module")
def classifier_prediction(classifier_run, val_images, tmp_path_factory):
    """The output directory of `predict`, and the captions of predictions.png."""
    directory = tmp_path_factory.mktemp("prediction")
    with mock.patch.object(vit, "draw_image_grid", wraps=vit.draw_image_grid) as draw_image_grid:
        run_eval(directory, "predict", "--data_path", val_images, "--pretrained_weights", classifier_run)
    return directory, [caption for caption, _ in draw_image_grid.call_args.args[0]]


def test_classifier_reproduces_the_trainers_accuracy(classifier_run, classifier_prediction):
    assert_same_accuracy(classifier_run, classifier_prediction[0])


def test_classifier_reproduces_the_trainers_probabilities(classifier_run, classifier_prediction, photos):
    classifier = vit.build_classifier(vit.load_backbone(classifier_run), 3)
    classifier.load_state_dict(torch.load(classifier_run / "checkpoint.pth")["state"]["model"])
    val = vit.load_dataset(str(photos), 56).val
    expected = classifier(vit.normalize(vit.center_crop(val[torch.arange(len(val))], 56))).softmax(dim=1).amax(dim=1)
    actual = {Path(row["file"]).name: float(row["probability"]) for row in read_predictions(classifier_prediction[0])}
    assert [actual[Path(path).name] for path in val.sources] == pytest.approx(expected.tolist(), abs=1e-4)


def test_figure_is_sorted_by_ascending_confidence(classifier_prediction):
    directory, captions = classifier_prediction
    confidences = {Path(row["file"]).name: float(row["probability"]) for row in read_predictions(directory)}
    assert [confidences[caption.rpartition("/")[2]] for caption in captions] == sorted(confidences.values())


def test_single_image_gets_a_label_but_no_accuracy(classifier_run, val_images, tmp_path):
    path = next(val_images.rglob("*.jpg"))
    results = run_eval(tmp_path, "predict", "--data_path", path, "--pretrained_weights", classifier_run)
    assert results["images"] == 1 and "top1" not in results


# ------------------------------------------------ With --linear_weights


@pytest.fixture(scope="module")
def linear_run(classifier_run, photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("linear")
    flags = "--pretrained_weights", classifier_run, "--n_last_blocks", 2, "--image_size", 40
    run_eval(directory, "linear", "--data_path", photos, *flags)
    return directory


def test_linear_weights_supply_their_backbone_and_flags(linear_run, val_images, tmp_path):
    run_eval(tmp_path, "predict", "--data_path", val_images, "--linear_weights", linear_run / "linear.pth")
    assert_same_accuracy(linear_run, tmp_path)


def test_explicit_flag_overrides_that_of_the_linear_weights(linear_run):
    cfg = vit.resolve_config(eval.PredictConfig, {"linear_weights": str(linear_run), "image_size": 48})
    assert (cfg.image_size, cfg.n_last_blocks) == (48, 2)


def test_linear_weights_reject_another_backbone(linear_run, val_images, tmp_path):
    flags = "--linear_weights", linear_run / "linear.pth", "--pretrained_weights", "random", "--arch", "vit_nano"
    with pytest.raises(vit.InputError, match="--linear_weights .*linear.pth.*--pretrained_weights"):
        run_eval(tmp_path, "predict", "--data_path", val_images, *flags)


# ------------------------------------------------ With --examples


def test_examples_reproduce_the_accuracy_of_knn(classifier_run, val_images, photos, tmp_path):
    val_names = [path.name for path in val_images.rglob("*.jpg")]
    examples = shutil.copytree(photos, tmp_path / "examples", ignore=lambda *_: val_names)
    weights = "--pretrained_weights", classifier_run
    run_eval(tmp_path / "knn", "knn", "--data_path", photos, *weights)
    results = run_eval(tmp_path / "predict", "predict", "--data_path", val_images, "--examples", examples, *weights)
    assert_same_accuracy(tmp_path / "knn", tmp_path / "predict")
    assert "labelled_images_also_trained_on" not in results


def test_images_that_are_also_examples_are_counted(classifier_run, val_images, photos, tmp_path):
    flags = "--data_path", val_images, "--examples", photos, "--pretrained_weights", classifier_run
    assert run_eval(tmp_path, "predict", *flags)["labelled_images_also_trained_on"] == 12


@pytest.mark.parametrize(
    "flags, pattern",
    [
        ("--pretrained_weights random", "--examples"),
        ("--pretrained_weights {run} --examples {images}/disc", "--examples .*disc"),
        ("--examples {images} --linear_weights {linear}", "--linear_weights .*linear.*--examples"),
        ("--pretrained_weights {run} --linear_weights {run}/checkpoint.pth", "--linear_weights .*checkpoint.pth"),
    ],
)
def test_invalid_source_of_labels_is_rejected(flags, pattern, classifier_run, linear_run, val_images, tmp_path):
    flags = flags.format(run=classifier_run, linear=linear_run, images=val_images).split()
    with pytest.raises(vit.InputError, match=pattern):
        run_eval(tmp_path / "output", "predict", "--data_path", val_images, *flags)
    assert not (tmp_path / "output").exists()
