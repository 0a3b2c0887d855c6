"""The policy for unreadable images: each is named in a warning, listed in results.json, and never scored."""

import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import CPU_FLAGS, interrupt_run, write_images
from PIL import Image

import dino
import eval
import vit


def truncate_file(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-300])


def write_splits(root, images_per_class):
    """Write train/ and val/ with the classes a, b and c, and return the image paths."""
    names = [f"{split}/{x}/{i}.png" for split in ("train", "val") for x in "abc" for i in range(images_per_class)]
    write_images(root, *names)
    return [root / name for name in names]


def count_scored_images(output_directory):
    return sum(entry["images"] for entry in json.loads((output_directory / "classes.json").read_text()).values())


@pytest.fixture
def photos_copy(photos, tmp_path):
    """A copy of `photos` that a test may modify: its path, and its DatasetSplits before any modification."""
    root = str(shutil.copytree(photos, tmp_path / "photos"))
    return root, vit.load_dataset(root, 16)


# ------------------------------------------------ Datasets


@pytest.mark.parametrize("cache_gb", [1, 0])
def test_training_image_is_replaced_by_another_sample_with_its_label(cache_gb, photos_copy):
    root, intact = photos_copy
    truncate_file(intact.train.sources[7])
    batch = vit.load_dataset(root, 16, cache_gb).train[torch.tensor([7, 8, 7])]
    all_images = intact.train[torch.arange(len(intact.train))].images
    replacement = [torch.equal(image, batch.images[0]) for image in all_images].index(True)
    assert replacement != 7
    assert all(map(torch.equal, batch, intact.train[torch.tensor([replacement, 8, replacement])], strict=True))


@pytest.mark.parametrize("cache_gb", [1, 0])
@pytest.mark.parametrize("split", ["train", "val"])
def test_image_is_named_in_one_warning(split, cache_gb, photos_copy, capsys):
    root, intact = photos_copy
    path = getattr(intact, split).sources[7]
    truncate_file(path)
    getattr(vit.load_dataset(root, 16, cache_gb), split)[torch.tensor([7, 8, 7])]
    assert sum(path in line for line in capsys.readouterr().err.splitlines()) == 1


def test_run_inference_drops_unreadable_images_with_their_labels(photos):
    paths = [str(photos / name) for name in ("disc/0.jpg", "missing.jpg", "disc/3.jpg")]
    dataset = vit.ImageDataset(list(zip(paths, [5, 6, 7], strict=True)), 8)
    runtime = vit.Runtime(torch.device("cpu"), "fp32", worker_count=0)
    images, labels = runtime.run_inference(lambda batch: batch.images, dataset)
    assert labels.tolist() == [5, 7] and torch.equal(images, dataset[torch.tensor([0, 2])].images)


def test_run_inference_rejects_a_dataset_without_readable_images(tmp_path):
    dataset = vit.ImageDataset([(str(tmp_path / "missing.jpg"), 0)], 8)
    with pytest.raises(vit.InputError):
        vit.Runtime(torch.device("cpu"), "fp32", worker_count=0).run_inference(lambda batch: batch.images, dataset)


def test_filter_readable_drops_and_records_unreadable_images(photos):
    paths, skipped_files = [str(photos / "missing.jpg"), str(photos / "disc/0.jpg")], set()
    assert vit.filter_readable(["first", "second"], paths, skipped_files) == ["second"]
    assert skipped_files == {paths[0]}


# ------------------------------------------------ Trainers


@pytest.fixture(scope="module")
def damaged_photos(photos, tmp_path_factory):
    """`photos` with one unreadable image in each split: (root, those two paths, the 12 held-out paths)."""
    root = str(shutil.copytree(photos, tmp_path_factory.mktemp("damaged") / "photos"))
    data = vit.load_dataset(root, 16)
    train_path, val_path = data.train.sources[0], data.val.sources[0]
    truncate_file(train_path)
    Path(val_path).unlink()
    Path(val_path).symlink_to("nowhere")
    return root, sorted([train_path, val_path]), data.val.sources


@pytest.fixture(scope="module", params=[vit, dino], ids=["vit", "dino"])
def damaged_run(request, damaged_photos, tmp_path_factory):
    """The output directory and the results of a run on damaged_photos."""
    directory = tmp_path_factory.mktemp("run")
    flags = ["--data_path", damaged_photos[0], "--steps", "1", "--output_dir", str(directory)]
    return directory, request.param.main([*CPU_FLAGS, *flags])


def test_results_list_unreadable_images(damaged_run, damaged_photos):
    (_, results), (_, unreadable_paths, _) = damaged_run, damaged_photos
    assert results["images_left_out"] == unreadable_paths


def test_scores_and_baselines_exclude_unreadable_image(damaged_run):
    directory, results = damaged_run
    scores = {value for key, value in results.items() if "top1" in key}
    assert count_scored_images(directory) == 11
    assert scores and scores <= {round(100 * correct_count / 11, 2) for correct_count in range(12)}


def test_held_out_json_excludes_unreadable_image(damaged_run, damaged_photos):
    (directory, _), (_, _, val_paths) = damaged_run, damaged_photos
    assert json.loads((directory / "held_out.json").read_text()) == val_paths[1:]


@pytest.mark.parametrize("script, worker_count", [(vit, "1"), (dino, "0")], ids=["vit", "dino"])
def test_held_out_image_deleted_after_launch_follows_the_policy(
    script, worker_count, photos_copy, tiny_flags, tmp_path, call_at_step, capfd
):
    root, intact = photos_copy
    deleted_path, *remaining_paths = intact.val.sources
    call_at_step(1, lambda _: Path(deleted_path).unlink())
    flags = ["--data_path", root, "--steps", "1", "--cache_gb", "0", "--num_workers", worker_count]
    results = script.main([*tiny_flags, *flags])
    assert deleted_path in capfd.readouterr().err
    assert results["images_left_out"] == [deleted_path]
    assert count_scored_images(tmp_path / "run") == 11
    assert json.loads((tmp_path / "run/held_out.json").read_text()) == remaining_paths


def test_image_skipped_before_an_interruption_is_listed_after_resuming(photos_copy, tiny_flags):
    root, intact = photos_copy
    path = Path(intact.train.sources[0])
    content = path.read_bytes()
    flags = [*tiny_flags, "--data_path", root, "--steps", "2", "--evaluations", "0"]
    truncate_file(path)
    interrupt_run(vit.main, flags, step=1)
    path.write_bytes(content)
    assert vit.main(flags)["images_left_out"] == [str(path)]


@pytest.fixture
def unreadable_class(tmp_path):
    """A dataset in which no training image of class c is readable: (root, their paths)."""
    root = tmp_path / "data"
    paths = [str(path) for path in write_splits(root, 2) if path.parent == root / "train/c"]
    for path in paths:
        truncate_file(path)
    return str(root), paths


@pytest.mark.parametrize("cache_gb", ["1", "0"])
def test_trainer_lists_every_image_of_an_unreadable_class(cache_gb, unreadable_class, tiny_flags):
    root, paths = unreadable_class
    results = vit.main([*tiny_flags, "--data_path", root, "--steps", "1", "--cache_gb", cache_gb, "--num_workers", "1"])
    assert results["images_left_out"] == paths


# ------------------------------------------------ eval.py


def run_eval(command, data_path, output_directory):
    flags = f"{command} --pretrained_weights random --arch vit_nano --image_size 16 --batch_size_per_gpu 5"
    return eval.main([*flags.split(), "--data_path", str(data_path), "--output_dir", str(output_directory)])


def test_knn_rejects_a_class_without_readable_training_images(unreadable_class, tmp_path):
    root, _ = unreadable_class
    with pytest.raises(vit.InputError, match="'c'"):
        run_eval("knn", root, tmp_path / "knn")


def test_knn_skips_the_same_images_as_the_trainers(damaged_photos, tmp_path):
    root, unreadable_paths, _ = damaged_photos
    assert run_eval("knn", root, tmp_path)["images_left_out"] == unreadable_paths


def test_features_omits_unreadable_images(damaged_photos, tmp_path):
    root, unreadable_paths, _ = damaged_photos
    assert run_eval("features", root, tmp_path)["images_left_out"] == unreadable_paths
    assert len(np.load(tmp_path / "features.npz")["paths"]) == 58


@pytest.fixture(scope="module", params=["knn", "linear", "linear --preset paper --epochs 1", "features", "embedding"])
def eval_run(request, tmp_path_factory):
    """An eval.py command, run on 70 readable and 2 unreadable files. The unreadable ones are deleted afterwards."""
    root = tmp_path_factory.mktemp("data")
    unreadable_paths = [root / "train/b/3.png", root / "val/a/1.png"]
    readable_paths = [path for path in write_splits(root, 12) if path not in unreadable_paths]
    for path in unreadable_paths:
        path.write_bytes(b"not an image")
    with mock.patch.object(Image, "open", wraps=Image.open) as image_open:
        results = run_eval(request.param, root, tmp_path_factory.mktemp("run"))
    for path in unreadable_paths:
        path.unlink()
    open_counts = Counter(str(call.args[0]) for call in image_open.call_args_list)
    return SimpleNamespace(
        command=request.param,
        root=root,
        results=results,
        unreadable_paths=list(map(str, unreadable_paths)),
        open_counts=[open_counts[str(path)] for path in readable_paths],
    )


def test_eval_lists_unreadable_images(eval_run):
    assert eval_run.results["images_left_out"] == eval_run.unreadable_paths


def test_eval_decodes_each_image_once(eval_run):
    """Besides: load_dataset samples up to 16 training images and 1 held-out image, and a figure has thumbnails."""
    max_extra_count = {"features": 0, "embedding": 69}.get(eval_run.command, 17)
    assert set(eval_run.open_counts) <= {1, 2} and sum(eval_run.open_counts) <= 70 + max_extra_count


def test_unreadable_images_change_no_eval_result(eval_run, tmp_path):
    if "paper" not in eval_run.command:  # there, the order of the samples depends on how many files are listed
        ignored = dict.fromkeys(["seconds", "split", "images_left_out"])
        assert eval_run.results | ignored == run_eval(eval_run.command, eval_run.root, tmp_path) | ignored
