"""The commands of eval.py, through its command line. predict and compare have their own test files."""

import csv
import json
import pickle
import shutil
import subprocess
import sys
from itertools import count

import numpy as np
import pytest
import torch
from conftest import ROOT
from PIL import Image

import dino
import eval
import vit


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dino")
    dino.main(["--steps", "2", "--evaluations", "0", "--device", "cpu", "--output_dir", str(directory)])
    return directory


def make_runner(weights, root):
    """Return run_eval(command, *flags), which returns the results and writes to a new run_eval.directory."""
    run_indices = count()

    def run_eval(command, *flags):
        run_eval.directory = root / f"output{next(run_indices)}"
        model_flags = [] if {"--load_features", "--results"} & set(flags) else ["--pretrained_weights", weights]
        argv = ["--output_dir", run_eval.directory, *model_flags, "--device", "cpu", *flags]
        return eval.main([command, *map(str, argv)])

    return run_eval


@pytest.fixture
def run_eval(weights, tmp_path):
    return make_runner(weights, tmp_path)


@pytest.fixture(scope="module")
def get_demo_run(weights, tmp_path_factory):
    """get_demo_run(command) returns the results and the output directory of one shared run on the demo data."""
    run_eval, runs = make_runner(weights, tmp_path_factory.mktemp("demo")), {}

    def get_demo_run(command, device="cpu"):
        if (command, device) not in runs:
            runs[command, device] = run_eval(command, "--device", device), run_eval.directory
        return runs[command, device]

    return get_demo_run


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def save_gray_image(monkeypatch):
    """Stub the backbone: gray level g gives a unit vector at g/2 degrees, so that rankings can be computed by hand."""

    def forward_features(_, images):
        angle = (images[:, 0].mean(dim=(1, 2)) * vit.IMAGENET_STD[0] + vit.IMAGENET_MEAN[0]).mul(255 / 2).deg2rad()
        cls_token = torch.stack([angle.cos(), angle.sin()], dim=1)
        return torch.stack([cls_token, 0 * cls_token], dim=1)

    monkeypatch.setattr(vit.ViT, "forward_features", forward_features)
    return lambda path, level: save_image(path, Image.new("L", (40, 30), level))


# ------------------------------------------------ Every command

OUTPUT_FILES = {
    "features": "features.npz",
    "predict": "predictions.csv predictions.png",
    "embedding": "embedding.csv embedding.png",
    "knn": "classes.json confusion.png",
    "linear": "linear.pth",
    "retrieval": "neighbours.json neighbours/1.png",
    "copies": "neighbours.png",
    "attention": "attention.gif attention/00000.png attention/00011.npy",
    "pca": "pca.png pictures/5.jpg",
    "filters": "filters.png",
    "davis": "masks/cross/00011.png animations/cross.gif global_results-val.csv per-sequence_results-val.csv",
    "coseg": "coseg.png masks/0.png pictures/5.jpg",
    "parts": "parts.png masks/0.png pictures/5.jpg",
    "match": "match.png matches.json pictures/5.jpg",
}
# Even a nearly untrained ViT encodes color and position, so these scores are well above chance.
MIN_SCORES = {
    "knn": {"top1": 12},  # chance is 8.3
    "linear": {"top1": 17},
    "retrieval": {"map_medium": 20, "map_easy": 30},  # about 5
    "copies": {"map": 30},  # 8
    "pca": {"variance_explained": 25},  # 4 axes of 96
    "davis": {"jf": 50, "j": 65, "f": 30},
    "match": {"pck": 35},  # pck_same_position is 22.7
}


@pytest.mark.parametrize("command", [name for name in eval.COMMANDS if name != "compare"])
def test_command_runs_on_demo_data_with_a_dino_checkpoint(command, get_demo_run, device):
    _, directory = get_demo_run(command, device)
    results = json.loads((directory / "results.json").read_text())
    for name in OUTPUT_FILES[command].split():
        assert (directory / name).stat().st_size
    for key, minimum in MIN_SCORES.get(command, {}).items():
        assert results[key] > minimum, key


@pytest.mark.parametrize("size", [(1, 1), (900, 2), (31, 77)])
@pytest.mark.parametrize("command", ["features", "retrieval", "attention", "pca", "coseg", "parts", "match"])
def test_command_accepts_a_single_image_of_any_size(command, size, run_eval, tmp_path):
    save_image(tmp_path / "a.png", vit.draw_scene(6, 64).image.resize(size))
    try:
        run_eval(command, "--data_path", tmp_path / "a.png")
    except vit.InputError as error:
        assert size != (31, 77) and command in ("coseg", "parts", "match"), error
        assert "foreground" in str(error) or "--thresh" in str(error)
    else:
        assert command not in ("coseg", "parts") or Image.open(run_eval.directory / "masks/a.png").size == size


@pytest.mark.parametrize("command", ["knn", "linear", "retrieval", "filters"])
def test_command_without_patch_tokens_accepts_a_resnet(command, run_eval, photos):
    flags = ["--pretrained_weights", "random", "--arch", "resnet18"]
    results = run_eval(command, *flags, "--image_size", 32, "--data_path", photos)
    if command == "filters":
        assert Image.open(run_eval.directory / "filters.png").height > 8 * 112  # 64 filters, in rows of 8
    else:
        assert results["database"] == 60 if command == "retrieval" else results["top1"] > 0 and "top5" not in results


# ------------------------------------------------ features, knn, linear, embedding


@pytest.fixture
def edge_striped_images(tmp_path):
    """Three wide images with confusable names, which differ only outside the center crop."""
    (tmp_path / "data").mkdir()
    for name, box in {"a.jpg": (0, 0, 0, 0), "a.png": (0, 0, 8, 64), "a.png.jpg": (120, 0, 128, 64)}.items():
        image = vit.draw_scene(0, 128).image.resize((128, 64))
        image.paste("white", box)
        image.save(tmp_path / "data" / name, "PNG")
    return tmp_path / "data"


def test_features_cover_every_file_and_the_whole_image(run_eval, edge_striped_images):
    results = run_eval("features", "--data_path", edge_striped_images)
    features = torch.tensor(np.load(run_eval.directory / "features.npz")["features"])
    assert results["images"] == 3 and torch.pdist(features).min() > 0.05


def test_results_name_the_data_and_the_weights(run_eval, edge_striped_images, weights):
    results = run_eval("features", "--data_path", edge_striped_images)
    assert (results["data_path"], results["pretrained_weights"]) == (str(edge_striped_images), str(weights))


@pytest.mark.extra
def test_features_are_the_same_under_torchrun(run_eval, weights, photos, tmp_path):
    photos = shutil.copytree(photos, tmp_path / "photos")
    (photos / "disc/20.jpg").write_text("not an image")
    run_eval("features", "--data_path", photos)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    flags = [
        "--data_path",
        photos,
        "--pretrained_weights",
        weights,
        "--device",
        "cpu",
        "--output_dir",
        tmp_path / "ddp",
    ]
    flags += ["--batch_size_per_gpu", "14"]  # the last global batch has 5 images, so rank 1 has none
    subprocess.run([*torchrun, ROOT / "eval.py", "features", *flags], check=True)
    expected, actual = (np.load(directory / "features.npz") for directory in (run_eval.directory, tmp_path / "ddp"))
    assert list(actual["paths"]) == list(expected["paths"]) and actual["features"].shape == (60, 96)
    np.testing.assert_allclose(actual["features"], expected["features"], atol=1e-5)


@pytest.fixture
def two_classes(save_gray_image, tmp_path):
    """The validation split lacks class a, and one of its two images is nearest to that class."""
    for name, level in {"train/a/0": 10, "train/b/0": 100, "train/b/1": 250, "val/b/0": 90, "val/b/1": 20}.items():
        save_gray_image(tmp_path / f"data/{name}.png", level)
    return tmp_path / "data"


def test_knn_with_fewer_images_than_k_and_a_class_missing_from_val(run_eval, two_classes):
    results = run_eval("knn", "--data_path", two_classes)
    assert results["top1"] == 50 and "top5" not in results


def test_knn_scores_dumped_features_identically(run_eval, two_classes, tmp_path):
    expected = run_eval("knn", "--data_path", two_classes, "--dump_features", tmp_path / "dump")["by_k"][20]
    assert run_eval("knn", "--load_features", tmp_path / "dump", "--nb_knn", 1, 20)["by_k"][20] == expected


def test_labels_per_class_limits_the_training_set(run_eval, two_classes):
    assert run_eval("knn", "--data_path", two_classes, "--labels_per_class", 1)["split"].startswith("2 to train on")


PAPER_PROBE_FLAGS = "--preset", "paper", "--epochs", 3, "--batch_size_per_gpu", 16, "--lr", 0.5


@pytest.fixture(scope="module")
def paper_probe(weights, photos, tmp_path_factory):
    """The results and the linear.pth of an uninterrupted run."""
    run_eval = make_runner(weights, tmp_path_factory.mktemp("probe"))
    return run_eval("linear", "--data_path", photos, *PAPER_PROBE_FLAGS), run_eval.directory / "linear.pth"


@pytest.fixture
def interrupted_probe_flags(run_eval, photos, tmp_path, call_at_step):
    """The flags of a run on tmp_path / "photos" that failed in the first step of its third epoch."""
    photos = shutil.copytree(photos, tmp_path / "photos")
    flags = ["--data_path", photos, "--output_dir", tmp_path / "interrupted", *PAPER_PROBE_FLAGS]
    call_at_step(7, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_eval("linear", *flags)
    assert len(torch.load(tmp_path / "interrupted/progress.pth")["log"]) == 2
    return flags


def test_paper_probe_updates_the_weights(paper_probe):
    assert torch.load(paper_probe[1])["state_dict"]["module.linear.weight"].std() > 0.012  # initially 0.01


def test_paper_probe_resumes_bit_for_bit(run_eval, paper_probe, interrupted_probe_flags, tmp_path):
    run_eval("linear", *interrupted_probe_flags)
    expected, actual = (torch.load(x)["state_dict"] for x in (paper_probe[1], tmp_path / "interrupted/linear.pth"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_paper_probe_does_not_resume_on_another_dataset(run_eval, interrupted_probe_flags, tmp_path):
    shutil.copy(tmp_path / "photos/disc/0.jpg", tmp_path / "photos/disc/new.jpg")
    with pytest.raises(vit.InputError, match="the list of files"):
        run_eval("linear", *interrupted_probe_flags)


def test_linear_weights_reproduce_their_accuracy(run_eval, paper_probe, photos):
    results, path = paper_probe
    assert run_eval("linear", "--data_path", photos, "--linear_weights", path)["top1"] == results["top1"]


def test_embedding_lists_every_image_with_its_class_and_a_distinct_point(run_eval, photos):
    run_eval("embedding", "--data_path", photos)
    rows = read_csv(run_eval.directory / "embedding.csv")
    assert {(row["file"], row["label"]) for row in rows} == {(str(x), x.parent.name) for x in photos.rglob("*.jpg")}
    assert len({(row["x"], row["y"]) for row in rows}) == 60


# ------------------------------------------------ retrieval, copies


@pytest.fixture
def revisited_oxford(save_gray_image, tmp_path):
    """Cropped to its box, the query is black and ranks the images 0, 1, 2, 3, 4. Uncropped, the order is reversed."""
    root = tmp_path / "data/roxford5k"
    for i in range(5):
        save_gray_image(root / f"jpg/{i}.jpg", 20 + 40 * i)
    query = Image.new("L", (64, 32), 255)
    query.paste(0, (0, 0, 16, 32))
    save_image(root / "jpg/q.jpg", query)
    entries = [
        dict(junk=[0], easy=np.array([1]), hard=[3], bbx=[0.0, 0.0, 16.0, 32.0]),
        dict(junk=[], easy=[1], hard=[], bbx=np.array([0, 0, 16, 32])),
    ]
    (root / "gnd_roxford5k.pkl").write_bytes(pickle.dumps(dict(imlist=list("01234"), qimlist=["q", "q"], gnd=entries)))
    return root


def test_revisited_oxford_scores_with_cropped_queries(run_eval, revisited_oxford):
    results = run_eval("retrieval", "--data_path", revisited_oxford.parent, "--dataset", "roxford5k")
    # Medium: ranks 0 and 2, then rank 1. Hard: rank 1, and the second query has no positive.
    assert (results["map_medium"], results["map_hard"], results["p5_medium"]) == (52.083, 25, 58.333)


def test_revisited_oxford_scores_with_uncropped_queries(run_eval, revisited_oxford):
    results = run_eval("retrieval", "--data_path", revisited_oxford, "--crop_queries", "false", "--multiscale", "true")
    assert results["map_medium"] == pytest.approx(100 * ((1 / 4 + 5 / 12) / 2 + 1 / 8) / 2, abs=1e-3)


def test_unreadable_benchmark_image_is_an_error(run_eval, revisited_oxford):
    (revisited_oxford / "jpg/3.jpg").write_bytes(b"")
    with pytest.raises(vit.InputError, match="3.jpg"):
        run_eval("retrieval", "--data_path", revisited_oxford)


@pytest.fixture
def gray_images(save_gray_image, tmp_path):
    """Three distinct images and three duplicates."""
    for name, level in {"0": 0, "30": 30, "200": 200, "a": 255, "b": 255, "c": 255}.items():
        save_gray_image(tmp_path / f"data/{name}.png", level)
    return tmp_path / "data"


def test_self_search_ranks_every_image_but_the_query(run_eval, gray_images):
    run_eval("retrieval", "--data_path", gray_images)
    neighbors = json.loads((run_eval.directory / "neighbours.json").read_text())
    assert neighbors[str(gray_images / "0.png")][:2] == [str(gray_images / f"{level}.png") for level in (30, 200)]
    assert all(query not in paths and len(paths) == 5 for query, paths in neighbors.items())


def test_retrieval_ignores_an_output_directory_inside_the_data(run_eval, gray_images):
    for name in ("first", "second"):
        assert run_eval("retrieval", "--data_path", gray_images, "--output_dir", gray_images / name)["database"] == 6


def test_retrieval_ranks_by_the_cosines_of_the_features_command(run_eval, edge_striped_images, photos):
    shutil.copytree(photos / "disc", edge_striped_images / "disc", ignore=lambda _, names: names[9:])
    run_eval("features", "--data_path", edge_striped_images)
    saved = np.load(run_eval.directory / "features.npz")
    features, paths = torch.tensor(saved["features"]), saved["paths"]
    cosines, indices = (x[:, 1:] for x in vit.find_nearest_neighbors(features, features, 11))

    run_eval("retrieval", "--data_path", edge_striped_images)
    assert vit.read_json(run_eval.directory / "neighbours.json") == dict(
        zip(paths, paths[indices].tolist(), strict=True)
    )
    rows = read_csv(run_eval.directory / "neighbours.csv")
    assert [(row["query"], row["file"]) for row in rows] == list(
        zip(paths.repeat(10), paths[indices].flat, strict=True)
    )
    assert [float(row["cosine"]) for row in rows] == pytest.approx(cosines.flatten().tolist(), abs=1e-4)


@pytest.fixture
def copydays(save_gray_image, tmp_path):
    levels = {"original/200000.jpg": 0, "original/200100.JPG": 100, "strong/200001.jpg": 10, "strong/200002.jpg": 90}
    for name, level in (levels | {"crops/10/a.jpg": 0, "crops/10/b.jpg": 100}).items():
        save_gray_image(tmp_path / "data" / name, level)
    save_gray_image(tmp_path / "others/a.jpg", 60)
    return tmp_path / "data"


def test_copydays_scores_each_block(run_eval, copydays):
    results = run_eval("copies", "--data_path", copydays)
    assert results["by_block"] == {"crops/10": 100, "original": 100, "strong": 62.5}  # ranks 0 and 1


def test_distractors_lower_the_copydays_score(run_eval, copydays, tmp_path):
    assert run_eval("copies", "--data_path", copydays, "--distractors_path", tmp_path / "others")["map"] == 58.333


@pytest.mark.parametrize(
    "flag, name, pattern",
    [("--distractors_path", "typo", "typo"), ("--whitening_path", "others", "--whitening_path.* 1 ")],
)
def test_copies_rejects_a_missing_or_too_small_directory(flag, name, pattern, run_eval, copydays, tmp_path):
    with pytest.raises(vit.InputError, match=pattern):
        run_eval("copies", "--data_path", copydays, flag, tmp_path / name)


# ------------------------------------------------ davis


def test_davis_scores_match_the_official_evaluation(run_eval, real_data):
    results = run_eval("davis", "--data_path", real_data / "davis", "--results", real_data / "davis/results_osvos")
    assert [results[key] for key in ("jf", "j", "f")] == pytest.approx([93.421, 91.199, 95.643], abs=0.01)
    assert results["j_by_object"]["horsejump-high_2"] == pytest.approx(86.163, abs=0.01)
    assert read_csv(run_eval.directory / "global_results-val.csv")[0]["J&F-Mean"] == "0.934"


@pytest.mark.parametrize("size", [(90, 60), (60, 60), (50, 90)])
def test_static_video_keeps_its_mask(size, run_eval, tmp_path):
    labels = np.zeros(size[::-1], np.uint8)
    labels[:30, :25], labels[40:, 30:], labels[-1, 0] = 1, 38, 255
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    for t in (8, 9, 10):
        save_image(tmp_path / f"JPEGImages/480p/=a/{t}.png", noise)
        save_image(tmp_path / f"Annotations/480p/=a/{t}.png", eval.to_palette_image(labels))
    (tmp_path / "ImageSets/2017").mkdir(parents=True)
    (tmp_path / "ImageSets/2017/val.txt").write_bytes(b"\xef\xbb\xbf=a\r\n\r\n")
    results = run_eval("davis", "--data_path", tmp_path, "--topk", 1, "--n_last_frames", 0, "--stride", 2)
    assert list(results["j_by_object"]) == ["=a_1", "=a_38"] and results["j"] > 85
    assert np.array_equal(Image.open(run_eval.directory / "masks/=a/8.png"), labels % 255)
    assert "\n'=a_1," in (run_eval.directory / "per-sequence_results-val.csv").read_text()


def test_every_gray_level_of_a_video_mask_is_an_object(run_eval, tmp_path):
    labels = np.kron([[0, 128, 255]], np.ones((9, 9))).astype(np.uint8)
    for t in range(3):
        save_image(tmp_path / f"JPEGImages/480p/a/{t}.png", Image.fromarray(labels))
        save_image(tmp_path / f"Annotations/480p/a/{t}.png", Image.fromarray(labels))
        save_image(tmp_path / f"predictions/a/{t}.png", Image.fromarray(labels * (labels == 128)))
    vit.write_atomic(tmp_path / "ImageSets/2017/val.txt", "a")
    results = run_eval("davis", "--data_path", tmp_path, "--results", tmp_path / "predictions")
    assert results["j_by_object"] == {"a_1": 0, "a_128": 100}


@pytest.fixture(scope="module")
def demo_inputs(tmp_path_factory):
    """The demo data of coseg and davis, and directories of invalid images and masks. Tests must not modify it."""
    root = tmp_path_factory.mktemp("inputs")
    eval.write_demo_data(root, "coseg")
    eval.write_demo_data(root / "davis", "davis")
    for i in range(6):
        save_image(root / f"small/{i}.png", Image.new("L", (8, 8), 1))
        save_image(root / f"empty/{i}.png", Image.new("L", (256, 256)))
        save_image(root / f"wide/{i}.png", Image.new("L", (40, 10)))
    shutil.copytree(root / "davis", root / "small_mask")
    shutil.copy(root / "small/0.png", root / "small_mask/Annotations/480p/cross/00000.png")
    return root


@pytest.mark.parametrize(
    "name, content, pattern",
    [
        ("JPEGImages/480p/cross/00005.jpg", "", "00005.jpg"),
        ("ImageSets/2017/val.txt", "../480p/triangle", r"\.\./480p/triangle.* outside"),
    ],
)
def test_davis_rejects_an_unreadable_frame_or_a_name_outside_the_output(
    name, content, pattern, run_eval, demo_inputs, tmp_path
):
    root = shutil.copytree(demo_inputs / "davis", tmp_path / "davis")
    (root / name).write_text(content)
    with pytest.raises(vit.InputError, match=pattern):
        run_eval("davis", "--data_path", root)


# ------------------------------------------------ coseg, parts, match


def test_coseg_scores_match_the_saved_masks(get_demo_run):
    results, directory = get_demo_run("coseg")
    masks, ground_truth = (
        np.array([Image.open(directory / f"{name}/{i}.png") for i in range(6)]) > 0 for name in ("masks", "demo/parts")
    )
    ious = (masks & ground_truth).sum(axis=(1, 2)) / (masks | ground_truth).sum(axis=(1, 2))
    assert results["jaccard"] == pytest.approx(100 * ious.mean(), abs=1e-3)
    assert results["pixel_accuracy"] == pytest.approx(100 * (masks == ground_truth).mean(), abs=1e-3)
    assert results["jaccard_all_foreground"] == pytest.approx(100 * ground_truth.mean(), abs=1e-3)


def test_cutout_is_the_image_with_its_mask_as_alpha(get_demo_run):
    _, directory = get_demo_run("coseg")
    cutouts, masks, images = (
        np.array([Image.open(directory / f"{name}/{i}.png") for i in range(6)])
        for name in ("cutouts", "masks", "demo/images")
    )
    assert (cutouts[..., 3] == masks).all() and (cutouts[..., :3] == images).all() and 0 < masks.mean() < 255


def test_parts_score_100_against_their_own_saved_masks(get_demo_run, run_eval, tmp_path):
    _, directory = get_demo_run("parts")
    images = shutil.copytree(directory / "demo/images", tmp_path / "images")
    masks = shutil.copytree(directory / "masks", images / "masks")  # inside --data_path, but not read as images
    results = run_eval("parts", "--data_path", images, "--masks", masks)
    assert [results[key] for key in ("nmi", "ari", "nmi_foreground", "ari_foreground")] == [100] * 4
    assert results["nmi_position"] < 60 and len(list((run_eval.directory / "masks").iterdir())) == 6


def test_pck_ignores_hidden_keypoints_and_includes_a_pair_without_correspondences(run_eval, tmp_path, monkeypatch):
    points = {"0.png": [[128, 128], [-1, -1]], "1.png": [[128, 128], [30, 200]], "2.png": [[128, 128], [-1, -1]]}
    vit.write_atomic(tmp_path / "points.json", points)
    for name in points:
        save_image(tmp_path / "data" / name, vit.draw_scene(6, 256).image)
    saliency_factors = iter([1, 0, 1])

    def descriptor_maps(*args, original=eval.descriptor_maps, **kwargs):
        descriptors, saliency = original(*args, **kwargs)
        return descriptors, saliency * next(saliency_factors)

    monkeypatch.setattr(eval, "descriptor_maps", descriptor_maps)
    results = run_eval("match", "--data_path", tmp_path / "data", "--keypoints", tmp_path / "points.json")
    assert (results["pck"], results["pairs"]) == (100, 1) and (run_eval.directory / "match.png").exists()
    assert results["pairs_without_points"] == [[str(tmp_path / "data/0.png"), str(tmp_path / "data/1.png")]]


@pytest.fixture
def scaled_pair_flags(tmp_path):
    """The flags to match a.png with b.png, which is the same image at 3 times the size."""
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8))
    for name, scale in {"a": 10, "b": 30}.items():
        save_image(tmp_path / f"{name}.png", image.resize((16 * scale, 12 * scale), Image.Resampling.BICUBIC))
    return "--data_path", tmp_path / "a.png", "--target_path", tmp_path / "b.png", "--keypoints", tmp_path / "p.json"


def test_match_reports_points_in_original_pixels(run_eval, scaled_pair_flags, tmp_path):
    (tmp_path / "p.json").write_text('{"a.png": [[50, 60], [90, 40]], "b.png": [[150, 180, 1], [0, 0, 0]]}')
    assert run_eval("match", *scaled_pair_flags, "--point", 50, 60)["pck"] == 100
    points_a, points_b = torch.tensor(json.loads((run_eval.directory / "matches.json").read_text())[0]["points"])
    assert len(points_a) == 10
    torch.testing.assert_close(3 * points_a, points_b)


@pytest.mark.parametrize(
    "points_a, points_b, pattern",
    [
        ([[0.3, 0.5]], [[0.3, 0.5]], "p.json.*pixels"),
        ([[500, 60]], [[500, 60]], r"a.png.*\(160, 120\)"),
        ([5], [5], r"p.json.*\[x, y, visible\]"),
        ([[50, 60]], [[50, 60], [90, 40]], "p.json.*a.png"),
    ],
)
def test_invalid_keypoints_are_rejected(points_a, points_b, pattern, run_eval, scaled_pair_flags, tmp_path):
    vit.write_atomic(tmp_path / "p.json", {"a": points_a, "b": points_b})
    with pytest.raises(vit.InputError, match=pattern):
        run_eval("match", *scaled_pair_flags)


# ------------------------------------------------ The output directory


def test_foreign_output_directory_is_rejected_and_unchanged(run_eval, weights, demo_inputs):
    images = demo_inputs / "images"
    for directory in (demo_inputs, images, weights):  # the user's, the data's own, and a trainer's
        before = read_files(directory)
        with pytest.raises(vit.InputError, match="--output_dir"):
            run_eval("coseg", "--data_path", images, "--output_dir", directory)
        assert read_files(directory) == before


def test_finished_directory_returns_its_results_unchanged(run_eval, get_demo_run, capsys):
    results, directory = get_demo_run("filters")
    before = read_files(directory)
    assert run_eval("filters", "--output_dir", directory) == results and "finished" in capsys.readouterr().out
    assert read_files(directory) == before


@pytest.mark.parametrize("argv, pattern", [("filters --seed 1", "--seed.* 0.* 1"), ("pca", "filters.*pca")])
def test_finished_directory_rejects_another_config(argv, pattern, run_eval, get_demo_run):
    _, directory = get_demo_run("filters")
    before = read_files(directory)
    with pytest.raises(vit.InputError, match=pattern):
        run_eval(*argv.split(), "--output_dir", directory)
    assert read_files(directory) == before


def test_user_file_in_an_emptied_directory_is_not_overwritten(run_eval):
    run_eval("filters")
    directory = run_eval.directory
    for path in directory.glob("[!.]*"):  # as `rm *` does
        path.unlink()
    (directory / "filters.png").write_text("the user's file")
    with pytest.raises(vit.InputError, match="--output_dir.*filters.png"):
        run_eval("filters", "--output_dir", directory)
    assert (directory / "filters.png").read_text() == "the user's file"


def test_masks_of_a_failed_attempt_do_not_mix_with_new_ones(run_eval, tmp_path):
    data, directory = tmp_path / "data", tmp_path / "output"
    for i in range(3):
        save_image(data / f"a/{i}.png", vit.draw_scene(6 + 12 * i, 64).image)
    save_image(data / "b/blank.png", Image.new("RGB", (64, 64)))
    flags = ["--data_path", data, "--output_dir", directory]
    with pytest.raises(vit.InputError, match="data/b.*blank"):
        run_eval("coseg", *flags)
    before = read_files(directory)
    assert directory / "masks/a/0.png" in before
    with pytest.raises(vit.InputError, match="--border.* 1.5.* 0"):
        run_eval("coseg", *flags, "--border", 0)
    assert read_files(directory) == before

    shutil.rmtree(data / "b")
    (data / "a").rename(data / "c")
    run_eval("coseg", *flags)
    assert set(read_files(directory / "masks")) == {directory / f"masks/c/{i}.png" for i in range(3)}


# ------------------------------------------------ Invalid input


@pytest.mark.parametrize(
    "argv, pattern",
    [
        ("coseg --data_path images --thresh 50", "images.*--thresh"),
        ("coseg --data_path images --masks small", r"small/0.png.*\(8, 8\).*\(256, 256\)"),
        ("coseg --data_path images --masks images", "--data_path images.*--masks"),
        ("coseg --data_path images --masks empty", "--masks empty"),
        ("match --data_path images --thresh 50", "--thresh.* 50"),
        ("match --data_path images --point 999 0", r"images/0.png.*\(256, 256\)"),
        ("attention --data_path wide --stride 1 --image_size 100", "20,000.*--stride"),
        ("davis --data_path small_mask", r"00000.jpg.*\(256, 256\).*\(8, 8\)"),
        ("copies --data_path images", "images.*original.*strong"),
    ],
)
def test_invalid_data_is_rejected_before_any_file_is_written(argv, pattern, run_eval, demo_inputs, monkeypatch):
    monkeypatch.chdir(demo_inputs)
    with pytest.raises(vit.InputError, match=pattern):
        run_eval(*argv.split())
    assert not run_eval.directory.exists()


@pytest.mark.parametrize(
    "argv, pattern",
    [
        ("pca --layer 4", "--layer is 4.* 3"),
        ("linear --n_last_blocks 5", "--n_last_blocks is 5.* 4"),
        ("features --data_path=", "--data_path"),
        ("copies --distractors_path=", "--distractors_path"),
        ("knn --pretrained_weights=", "--pretrained_weights"),
        ("pca --stride 13", "--stride is 13.* 12"),
        ("pca --stride 1 --image_size 400", "20,000.*--stride"),
        ("knn --image_size 4", "4 x 4.*--patch_size.* 12"),
        ("knn --arch vit_base", "--arch is vit_base"),
        ("attention --data_path nowhere", "nowhere"),
        ("attention --pretrained_weights random --arch resnet18", "--arch is resnet18"),
        ("davis --pretrained_weights random --arch resnet18", "--arch is resnet18"),
        ("match --pretrained_weights random --arch resnet18", "--arch is resnet18"),
        ("nothing", "nothing"),
        # Ignoring these flags would mislabel a score.
        ("coseg --masks true_masks", "--masks is true_masks.*--data_path"),
        ("match --keypoints a.json", "--keypoints is a.json.*--data_path"),
        ("knn --load_features x --image_size 64", "--image_size is 64.*--load_features"),
        ("knn --load_features x --pretrained_weights random", "--pretrained_weights is random.*--load_features"),
        ("davis --results x --pretrained_weights random", "--pretrained_weights is random.*--results"),
    ],
)
def test_invalid_flag_is_rejected_before_any_file_is_written(argv, pattern, run_eval):
    with pytest.raises(vit.InputError, match=pattern):
        run_eval(*argv.split())
    assert not run_eval.directory.exists()
