"""load_dataset: listing directories, splits and classes, CIFAR, and the synthetic scenes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import assert_trained
from helpers import CPU_FLAGS, write_images

import dino
import vit


def load_files(root, *names, **options):
    """Write an image at each relative path, and load `root` as a dataset."""
    return vit.load_dataset(write_images(root, *names), 16, **options)


def load_class_directories(root, *parents, **options):
    """Write the class directories a/ and b/, with one image each, in every parent, and load `root` as a dataset."""
    return load_files(root, *(f"{parent}/{name}/1.png" for parent in parents for name in "ab"), **options)


# ------------------------------------------------ Listing


def test_flat_directory_is_unlabeled(tmp_path):
    data = load_files(tmp_path, "a.PNG", "b é.png", "c.png", "d.heic", "._a.png", ".cache/e.png")
    assert (len(data.train), len(data.val), data.class_names) == (2, 1, [])
    assert "1 .heic" in data.summary


@pytest.fixture
def mixed_dataset(tmp_path):
    """Four images, among hidden files, unsupported files, an output directory and symbolic links."""
    hidden = [".DS_Store", "猫/._1.jpg", "猫/.ipynb_checkpoints/1.jpg", "__MACOSX/猫/._1.jpg", "猫/Thumbs.db"]
    unsupported = ["猫/a.HEIC", "猫/b.heic", "猫/c.CR2", "d.MOV", "e.zip"]
    outputs = ["runs/a/curves.png", "runs/a/run-settings.json"]
    root = tmp_path / "my photos"
    write_images(root, "猫/1.JPG", "猫/summer 2020/é.Png", *hidden, *unsupported, *outputs)
    write_images(tmp_path, "elsewhere/2.jpg", "elsewhere/3.jpg")
    (root / "собака").symlink_to(tmp_path / "elsewhere")
    (root / "猫/loop").symlink_to(root)
    return vit.load_dataset(str(root), 16)


def test_listing_follows_links_and_skips_everything_but_images(mixed_dataset):
    assert mixed_dataset.class_names == ["собака", "猫"]
    assert len(mixed_dataset.train) + len(mixed_dataset.val) == 4


def test_summary_counts_skipped_files_by_type(mixed_dataset):
    for expected in ("2 .heic", "1 .cr2", "1 .mov", "1 .zip", "1 output directory", "1 directory linked twice"):
        assert expected in mixed_dataset.summary


def test_output_directory_inside_a_class_directory_is_not_listed(tiny_flags, tmp_path):
    root = write_images(tmp_path, "a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg")
    vit.main([*tiny_flags, "--steps", "1", "--data_path", root, "--output_dir", str(tmp_path / "a/run")])
    assert (tmp_path / "a/run/curves.png").exists()
    paths, _ = vit.list_images(tmp_path)
    assert [Path(path).name for path in paths] == ["1.jpg", "2.jpg", "3.jpg", "4.jpg"]


def test_list_images_accepts_a_single_file(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    assert vit.list_images(tmp_path / "a.jpg") == ([str(tmp_path / "a.jpg")], "none")


# ------------------------------------------------ Splits and classes


def test_a_fifth_is_held_out_without_split_directories(photos):
    data = vit.load_dataset(str(photos), 32)
    assert (len(data.train), len(data.val)) == (48, 12)
    assert set(data.train.sources).isdisjoint(data.val.sources)


def test_labels_follow_class_directories(photos):
    data = vit.load_dataset(str(photos), 32)
    assert data.class_names == ["cross", "disc", "triangle"]
    assert [data.class_names[y] for y in data.val.labels] == [Path(path).parent.name for path in data.val.sources]


@pytest.mark.parametrize("val", ["val", "valid", "Test"])
def test_splits_share_class_indices(val, tmp_path):
    data = load_files(tmp_path, "train/a/1.png", "train/b/deep/2.png", f"{val}/b/3.png", "x/4.png")
    assert (data.train.labels.tolist(), data.val.labels.tolist(), data.class_names) == ([0, 1], [1], ["a", "b"])
    assert "outside those directories: 1" in data.summary


def test_class_may_be_named_train(tmp_path):
    data = load_files(tmp_path, "bus/1.png", "bus/2.png", "train/3.png", "train/4.png", "van/5.png")
    assert (data.class_names, len(data.train) + len(data.val)) == (["bus", "train", "van"], 5)


@pytest.mark.parametrize("other", ["test/4.png", "val/images/4.png", "unlabeled/4.png", "annotations/4.json"])
def test_unlabeled_sibling_of_train_is_ignored(other, tmp_path):
    data = load_files(tmp_path, "train/a/1.png", "train/a/2.png", "train/b/3.png", other)
    assert data.class_names == ["a", "b"] and Path(data.val.sources[0]).is_relative_to(tmp_path / "train")


@pytest.mark.parametrize(
    "train, val",
    [
        ("training", "validation"),
        ("Training", "Testing"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "holdout"),
        ("training_data", "validation"),
    ],
)
def test_directories_with_the_same_classes_are_splits(train, val, tmp_path):
    data = load_class_directories(tmp_path, train, val)
    assert data.val.sources == [str(tmp_path / val / name / "1.png") for name in "ab"] and len(data.train) == 2
    assert data.class_names == ["a", "b"] and "'a', 'b'" in data.summary


def test_flat_directories_with_matching_names_are_splits(tmp_path):
    data = load_files(tmp_path, "train2017/1.png", "train2017/2.png", "val2017/3.png")
    assert (len(data.train), len(data.val), data.class_names) == (2, 1, [])


def test_flat_directories_with_unrelated_names_are_classes(tmp_path):
    data = load_files(tmp_path, "train_station/1.png", "valley/2.png", "valley/3.png")
    assert data.class_names == ["train_station", "valley"]


@pytest.mark.parametrize(
    "directories, expected",
    [(["Augmented_train", "extra", "train", "val"], {"train", "val"}), (["extra", "holdout", "train"], {"train"})],
)
def test_other_directories_with_the_same_classes_are_ignored(directories, expected, tmp_path):
    data = load_class_directories(tmp_path, *directories)
    assert {Path(path).parts[-3] for path in data.train.sources + data.val.sources} == expected


@pytest.mark.parametrize("directories", [("apprendre", "essai"), ("control", "strain_A")])
def test_ambiguous_split_directories_are_unlabeled(directories, tmp_path):
    data = load_class_directories(tmp_path, *directories)
    assert data.class_names == [] and vit.format_names(directories) in data.summary


def test_ambiguous_split_directories_are_rejected_if_labels_are_required(tmp_path):
    with pytest.raises(vit.InputError, match="--data_path.*'apprendre', 'essai'"):
        load_class_directories(tmp_path, "apprendre", "essai", require_labels=True)


@pytest.fixture
def inconsistent_splits(tmp_path):
    """val/ spells the classes differently and has one more. Each split has an image outside the class directories."""
    train = ["train/cat/1.png", "train/dog/1.png", "train/caf\xe9/1.png", "train/cover.png"]
    val = ["val/Cat/1.png", "val/cafe\u0301/1.png", "val/dog /1.png", "val/owl/1.png", "val/preview.png"]
    return load_files(tmp_path, *train, *val, require_labels=True)


def test_val_class_names_are_normalized_to_train_spelling(inconsistent_splits):
    class_names = inconsistent_splits.class_names
    assert [class_names[y] for y in inconsistent_splits.val.labels] == ["cat", "caf\xe9", "dog", "owl"]
    assert len(class_names) == 4


def test_images_outside_class_directories_are_skipped(inconsistent_splits, tmp_path):
    expected = [str(tmp_path / "train/cover.png"), str(tmp_path / "val/preview.png")]
    assert sorted(inconsistent_splits.skipped_files) == expected


def test_summary_names_classes_without_training_images(inconsistent_splits):
    assert inconsistent_splits.summary.endswith(": 'owl'")


def test_labels_per_class_limits_every_class(photos):
    assert vit.load_dataset(str(photos), 32, labels_per_class=4).train.labels.bincount().tolist() == [4, 4, 4]


def test_labels_per_class_samples_deterministically_from_the_whole_class(tmp_path):
    names = [f"train/{name}/{prefix}{i}.png" for name in "ab" for prefix in ("first", "last") for i in range(20)]
    root = write_images(tmp_path, *names, "val/a/1.png")
    paths, repeated = (vit.load_dataset(root, 16, labels_per_class=10).train.sources for _ in range(2))
    assert paths == repeated and len(paths) == 20
    assert 6 <= sum("first" in Path(path).name for path in paths) <= 14


@pytest.fixture
def single_class_flags(tiny_flags, tmp_path):
    """The flags of a run on one class directory of four images with extreme sizes."""
    for i, size in enumerate([(1, 1), (2, 3), (3000, 10), (1, 700)]):
        vit.write_atomic(tmp_path / f"data/only/{i}.png", vit.draw_scene(0, 16).image.resize(size))
    return [*tiny_flags, "--data_path", str(tmp_path / "data"), "--steps", "2"]


def test_supervised_training_rejects_a_single_class(single_class_flags):
    with pytest.raises(vit.InputError, match="--data_path.*'only'"):
        vit.main(single_class_flags)


def test_dino_trains_on_extreme_image_sizes_and_fewer_images_than_a_batch(single_class_flags, tmp_path):
    dino.main(single_class_flags)
    assert_trained(tmp_path / "run", steps=2)


# ------------------------------------------------ Duplicates and fingerprints


def test_duplicates_stay_in_one_split(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    for path in list(root.glob("*/*.jpg")):
        shutil.copy(path, path.with_stem(f"{path.stem} - Copy"))
        shutil.copy(path, root / "disc" / f"other {path.name}")
    data = vit.load_dataset(str(root), 16)
    train, val = ({Path(path).read_bytes() for path in split.sources} for split in (data.train, data.val))
    assert (len(train), len(val), len(data.val)) == (48, 12, 36) and train.isdisjoint(val)


def test_find_duplicates_compares_whole_files(tmp_path):
    for name, suffix in {"a": b"1", "b": b"2", "c": b"1"}.items():
        (tmp_path / name).write_bytes(bytes(9999) + suffix)
    paths = [str(tmp_path / name) for name in ("a", "b", "c", "missing1", "missing2")]
    assert vit.find_duplicates(paths) == [0, 1, 0, 3, 4]


@pytest.fixture(scope="module")
def overlapping_run(tmp_path_factory):
    """The --data_path and the results of a run in which one image of val/ is a copy of one in train/."""
    root = write_images(tmp_path_factory.mktemp("data"), "train/a/1.png", "train/b/2.png", "val/a/3.png", "val/b/4.png")
    shutil.copy(f"{root}/train/a/1.png", f"{root}/val/a/5.png")
    flags = ["--data_path", root, "--steps", "1", "--output_dir", str(tmp_path_factory.mktemp("run"))]
    return root, vit.main([*CPU_FLAGS, *flags])


def test_results_count_val_images_that_are_in_train(overlapping_run):
    _, results = overlapping_run
    assert results["held_out_images_also_trained_on"] == 1


def test_results_describe_the_inputs(overlapping_run):
    root, results = overlapping_run
    assert results["split"].startswith("2 to train on, 3 held out") and "train and val" in results["split"]
    assert (results["data_path"], results["pretrained_weights"]) == (root, "random")


def test_fingerprint_is_independent_of_dataset_location(photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert vit.load_dataset(f"{moved}/", 8).fingerprint == vit.load_dataset(str(photos), 8).fingerprint


def test_fingerprint_changes_when_a_file_is_removed(photos, tmp_path):
    subset = shutil.copytree(photos, tmp_path / "subset", ignore=shutil.ignore_patterns("0.jpg"))
    assert vit.load_dataset(str(subset), 8).fingerprint != vit.load_dataset(str(photos), 8).fingerprint


def test_streamed_batch_equals_cached_batch(photos):
    cached, streamed = (vit.load_dataset(str(photos), 32, cache_gb).train for cache_gb in (1, 1e-4))
    assert cached.in_memory and not streamed.in_memory
    indices = torch.tensor([5, 0, 17])
    assert all(map(torch.equal, cached[indices], streamed[indices], strict=True))


# ------------------------------------------------ CIFAR and synthetic scenes


@pytest.fixture
def cifar_download_errors(tmp_path, monkeypatch):
    """Replace CIFAR-10 by a stub. Return a list of the errors that its next downloads will raise."""
    errors = []

    class CifarStub:
        base_folder, url, classes = "batches", "cifar-url", ["cat", "ship"]

        def __init__(self, root, train=True, download=False):
            if download:
                (root / "batches").mkdir()
                if errors:
                    raise errors.pop()
            assert (root / "batches").exists()
            self.data = np.full((4 if train else 2, 32, 32, 3), 7, np.uint8)
            self.targets = [1, 0, 0, 0][: len(self.data)]

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setitem(vit.CIFAR_DATASETS, "cifar10", CifarStub)
    return errors


def test_cifar_loads_by_name(cifar_download_errors):
    data = vit.load_dataset("cifar10", 32)
    assert (len(data.train), data.val.labels.tolist(), data.class_names) == (4, [1, 0], ["cat", "ship"])
    assert torch.equal(data.val[torch.arange(2)].images, torch.full((2, 3, 32, 32), 7))


def test_failed_cifar_download_leaves_no_files_and_can_be_retried(cifar_download_errors, tmp_path):
    cifar_download_errors.append(OSError("connection lost"))
    with pytest.raises(vit.InputError, match="cifar-url.*connection lost"):
        vit.load_dataset("cifar10", 32)
    assert not list((tmp_path / "hub/datasets").iterdir())
    assert len(vit.load_dataset("cifar10", 32).train) == 4


def test_scene_splits_are_disjoint():
    data = vit.load_dataset(None, 16)
    assert set(data.train.sources).isdisjoint(data.val.sources)


def test_first_scenes_are_class_balanced():
    assert vit.load_dataset(None, 16).train.labels[:240].bincount().tolist() == [20] * 12


def test_scene_colors_do_not_predict_the_class():
    train = vit.load_dataset(None, 16).train
    images, labels = train[torch.arange(len(train))].images.float(), train.labels
    background, foreground = images[:, :, ::31, ::31].flatten(1), images.amax(dim=(2, 3))
    for features in (background, foreground):
        [votes] = vit.compute_knn_votes(features[:4000], labels[:4000], features[4000:], [20])
        assert vit.compute_percentage(votes.argmax(dim=1) == labels[4000:]) < 12  # chance is 8.3
