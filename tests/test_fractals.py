import colorsys
import csv
import json
import math
import pickle
import subprocess
import sys
from itertools import product
from random import Random

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from conftest import ROOT
from PIL import Image
from torch.utils.data import DataLoader

import dino
import eval
import fractals
import vit
from fractals import MultiInstanceFractals, SingleInstanceFractals

SIERPINSKI = np.array([[[0.5, 0, x], [0, 0.5, y]] for x, y in [(0, 0), (0.5, 0), (0, 0.5)]])
SMALL_DATASET = dict(num_classes=10, image_size=32, points=2000)
CPU_FLAGS = ["--batch_size_per_gpu", 16, "--device", "cpu", "--precision", "fp32"]
for_both_datasets = pytest.mark.parametrize("dataset_class", [SingleInstanceFractals, MultiInstanceFractals])


def run_fractals(output_directory, *argv):
    return fractals.main([*map(str, argv), "--output_dir", str(output_directory)])


def compute_singular_values(maps):
    return np.linalg.svd(maps[..., :2], compute_uv=False)


# ------------------------------------------------ Systems


@pytest.fixture(scope="module")
def sampled_systems():
    return fractals.sample_systems(1500, seed=5, map_count_range=(2, 8))


def test_sampled_maps_are_contractive_with_bounded_translations(sampled_systems):
    maps = np.concatenate(sampled_systems)
    assert compute_singular_values(maps).max() < 1 and abs(maps[..., 2]).max() <= 1


def test_sampled_sigma_factors_are_in_range(sampled_systems):
    for system in sampled_systems:
        assert (5 + len(system)) / 2 <= (compute_singular_values(system) @ [1, 2]).sum() <= (6 + len(system)) / 2


def test_sampled_map_counts_cover_the_range(sampled_systems):
    assert {len(system) for system in sampled_systems} == set(range(2, 9))


def test_half_of_sampled_maps_are_reflections(sampled_systems):
    assert np.mean(np.linalg.det(np.concatenate(sampled_systems)[..., :2]) < 0) == pytest.approx(0.5, abs=0.03)


def test_spectral_norms_match_svd(sampled_systems):
    maps = np.concatenate(sampled_systems)
    np.testing.assert_allclose(fractals.compute_spectral_norms(maps), compute_singular_values(maps)[:, 0])


@pytest.mark.parametrize("means", [[(0.62, 0.35), (0.90, 0.76)], [(0.51, 0.26), (0.57, 0.32), (0.81, 0.60)]])
def test_singular_value_means_match_the_authors_sampler(means):
    systems = np.array(fractals.sample_systems(2000, map_count_range=[len(means)] * 2))
    np.testing.assert_allclose(compute_singular_values(systems).mean(axis=0), means, atol=0.025)


# ------------------------------------------------ Rendering


@numba.njit
def run_serial_game(system, point_count, seed):
    """The reference chaos game: one chain in float64, after 1,000 burn-in steps. Returns (2, point_count)."""
    np.random.seed(seed)
    cdf = np.cumsum(np.abs(system[:, 0, 0] * system[:, 1, 1] - system[:, 0, 1] * system[:, 1, 0]))
    points, x, y = np.empty((2, point_count + 1000)), 0.0, 0.0
    for t in range(points.shape[1]):
        m = system[np.searchsorted(cdf, np.random.random() * cdf[-1])]
        x, y = m[0, 0] * x + m[0, 1] * y + m[0, 2], m[1, 0] * x + m[1, 1] * y + m[1, 2]
        points[0, t], points[1, t] = x, y
    return points[:, 1000:]


def compute_reference_histogram(points, size, viewport_points):
    low, high = viewport_points.min(axis=1, keepdims=True), viewport_points.max(axis=1, keepdims=True)
    pixels = np.floor((points - low) * (size - 1) / (high - low)).astype(int)
    row, column = pixels[:, ((pixels >= 0) & (pixels < size)).all(axis=0)]
    return np.bincount(row * size + column, minlength=size**2).reshape(size, size)


def compute_total_variation(a, b):
    return abs(a / a.sum() - b / b.sum()).sum() / 2


@pytest.mark.extra
def test_density_differs_from_a_serial_game_as_much_as_two_serial_games_do():
    fine_distances, coarse_distances = [], []  # each row is (the parallel game's distance, a second serial game's)
    for i, system in enumerate(fractals.sample_systems(300, seed=7)):
        first, second = run_serial_game(system, 100_000, 2 * i), run_serial_game(system, 100_000, 2 * i + 1)
        density = fractals.render_density(system, 224, Random(i), patches=False)
        reference, control = (compute_reference_histogram(x, 224, x) for x in (first, second))
        fine_distances.append([compute_total_variation(reference, x) for x in (density, control)])
        # Coarse bins in a shared viewport are far more sensitive to bias.
        points = np.reshape(fractals.chaos_game(system, 100_000, 10**6 * i), (2, -1))
        reference, *histograms = (compute_reference_histogram(x, 32, first) for x in (first, points, second))
        coarse_distances.append([compute_total_variation(reference, x) for x in histograms])
    for distances, tolerance in ((fine_distances, 0.15), (coarse_distances, 0.1)):
        actual, expected = np.quantile(distances, [0.1, 0.5, 0.9], axis=0).T
        np.testing.assert_allclose(actual, expected, rtol=tolerance)
    assert max(parallel / serial for parallel, serial in coarse_distances) < 2.5


def test_all_points_lie_on_the_sierpinski_triangle():
    # In this triangle, x and y never both have a 1 in the same bit.
    x, y = (np.array(fractals.chaos_game(SIERPINSKI, 100_000, 1), float) * 2**24).astype(int)
    rounded_x, rounded_y = (np.minimum((v - 2).clip(0) >> 14, v >> 14) for v in (x, y))  # rounding may carry a bit
    assert np.all(((x >> 14) & (y >> 14) == 0) | (rounded_x & rounded_y == 0)) and x.std() > 2**21


def test_chains_start_on_the_attractor():
    for i, system in enumerate(fractals.sample_systems(20, seed=8)):
        initial_points = torch.tensor(np.array(fractals.chaos_game(system, 20_000, i))[:, 0].T).double()
        attractor = torch.tensor(run_serial_game(system, 30_000, i).T)
        assert torch.cdist(initial_points, attractor).amin(dim=1).median() < 0.02 * attractor.std(dim=0).norm()


def test_each_point_is_one_map_applied_to_the_previous_point():
    for i, system in enumerate(fractals.sample_systems(20, seed=8)):
        points = np.array(fractals.chaos_game(system, 20_000, i))
        candidates = np.einsum("mij,jtc->mitc", system[..., :2], points[:, :-1]) + system[..., 2, None, None]
        assert abs(candidates - points[:, 1:]).max(axis=1).min(axis=0).max() < 1e-5 * abs(points).max()


def test_histogram_counts_only_points_in_the_viewport():
    xs, ys = np.full((2, 1, fractals.CHAIN_COUNT), -0.01, np.float32)
    xs[0, :5], ys[0, :5] = [0, 1, 1, 0.6, np.nan], [0, 0.4, 0.4, 2, 0]
    histogram = fractals.compute_histogram(xs, ys, np.float32([[0, 3], [0, 3]]), 4)
    assert histogram.tolist() == [[1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, 2, 0, 0]]


@pytest.mark.parametrize("shape", [(1000, 1), (3, 5), (2, 300)])
def test_histogram_counts_all_points_for_any_chain_count(shape):
    xs, ys = np.random.default_rng(0).random((2, *shape), np.float32)
    expected, *_ = np.histogram2d(xs.ravel(), ys.ravel(), bins=4, range=[[0, 1], [0, 1]])
    assert np.array_equal(fractals.compute_histogram(xs, ys, np.float32([[0, 4], [0, 4]]), 4), expected)


def test_convolve_patch_with_a_diagonal_kernel():
    histogram = np.float32([[1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, 2, 0, 0]])
    expected = [[1, 0, 0, 0], [0, 1, 0, 0], [2, 0, 0, 0], [0, 2, 0, 0]]
    assert fractals.convolve_patch(histogram, 0b100_010_001).tolist() == expected


def test_hue_codes_are_two_degrees_each_and_wrap_at_256():
    for code in np.arange(-300, 600, 1.7, dtype=np.float32):
        expected = colorsys.hsv_to_rgb(math.floor(code) % 256 * 2 % 360 / 360, 0.7, 0.9)
        assert fractals.hsv_to_rgb(code, np.float32(0.7), np.float32(0.9)) == pytest.approx(expected, abs=1e-5)


def test_diamond_square_points_are_the_neighbor_mean_plus_decaying_noise():
    fields = np.array([fractals.generate_diamond_square(13, 0.6, 1000 * i) for i in range(300)])
    assert fields.shape == (300, 17, 17) and fields[:, ::16, ::16].std() == pytest.approx(12**-0.5, rel=0.05)
    for level, step in enumerate([8, 4, 2, 1]):
        residuals = []
        for y, x in product(range(0, 17, step), repeat=2):
            odd_count = y // step % 2 + x // step % 2  # 2 for a center, 1 for an edge's midpoint, 0 for a corner
            offsets = [
                offset for offset in product((-step, 0, step), repeat=2) if np.count_nonzero(offset) == odd_count
            ]
            neighbors = [[v if 0 <= v <= 16 else v % 16 for v in (y + dy, x + dx)] for dy, dx in offsets]
            if odd_count:
                residuals.append(fields[:, y, x] - np.mean([fields[:, i, j] for i, j in neighbors], axis=0))
        amplitude = 0.5 * math.exp(-0.6 * level)
        assert abs(np.array(residuals)).max() == pytest.approx(amplitude, rel=0.01)
        assert np.std(residuals) == pytest.approx(amplitude / 3**0.5, rel=0.05)
        assert abs(np.corrcoef(residuals) - np.eye(len(residuals))).max() < 0.35  # no random number is reused


def test_gaussian_blur_matches_torchvision():
    image = torch.rand(3, 9, 9)
    fractals.gaussian_blur_(actual := image.numpy().copy(), 0.8)
    np.testing.assert_allclose(actual, TF.gaussian_blur(image, 3, 0.8), atol=1e-6)


@pytest.mark.parametrize(("size", "top", "left"), [(5, 2, 1), (13, -6, 3), (20, -4, -9)])
def test_paste_sprite_matches_bilinear_interpolation(size, top, left):
    image = torch.rand(3, 9, 9)
    sprite = (0.5 + torch.rand(3, 8, 8) / 2) * (torch.rand(8, 8) < 0.4)
    resized = F.interpolate(sprite[None], size, mode="bilinear")[0]
    overlay = F.pad(resized, [left, 9 - size - left, top, 9 - size - top])
    is_opaque = overlay.sum(dim=0) > 1 / 255
    pixel_count = fractals.paste_sprite(actual := image.numpy().copy(), sprite.numpy(), size, top, left)
    np.testing.assert_allclose(actual, overlay.where(is_opaque, image), atol=2e-3)
    assert pixel_count == is_opaque.sum()


# ------------------------------------------------ Datasets


@pytest.fixture(scope="module", params=product([SingleInstanceFractals, MultiInstanceFractals], fractals.SAMPLERS))
def gray_images(request):
    dataset_class, sampler = request.param
    systems = fractals.sample_systems(200, seed=9, sampler=sampler)
    dataset = dataset_class(200, 48, points=3000, systems=systems, color=False, background=False, length=2000)
    return torch.stack([image for image, _ in dataset])


def test_no_image_is_blank(gray_images):
    assert len(gray_images) == 2000 and gray_images.flatten(1).amax(dim=1).min() > 0


def test_fractals_without_color_are_mid_gray(gray_images):
    assert gray_images.max() == pytest.approx(127 / 255) and torch.equal(gray_images[:, 0], gray_images[:, 2])


@for_both_datasets
def test_defaults_match_the_paper(dataset_class):
    dataset = dataset_class()
    image, _ = dataset[-1]
    assert (len(dataset), len(dataset.systems)) == (10**6, 1000)
    assert (image.shape, image.dtype) == ((3, 224, 224), torch.float32)
    assert 0 <= image.min() < image.max() <= 1 + 1e-6


@for_both_datasets
@pytest.mark.parametrize(("class_count", "systems_per_class"), [(7, 1), (5, 3), (1100, 1)])
def test_each_label_is_rendered_from_its_own_systems(dataset_class, class_count, systems_per_class, monkeypatch):
    dataset = dataset_class(class_count, 8, systems_per_class=systems_per_class, points=200, background=False)
    system_indices = {id(system): i for i, system in enumerate(dataset.systems)}
    rendered_indices = []

    def record_and_render(system, *args, render_density=fractals.render_density, **kwargs):
        rendered_indices.append(system_indices[id(system)])
        return render_density(system, *args, **kwargs)

    monkeypatch.setattr(fractals, "jitter_system", lambda system, rng: system)
    monkeypatch.setattr(fractals, "render_density", record_and_render)
    is_multi = dataset_class is MultiInstanceFractals
    all_labels = set()
    for i in range(max(400, class_count * (4 if is_multi else 1))):
        if i % fractals.IMAGES_PER_CACHE_BLOCK == 0:
            block_start = len(rendered_indices)
        labels = set(fractals.target_to_labels(dataset[i][1]))
        assert labels and labels <= {index // systems_per_class for index in rendered_indices[block_start:]}
        all_labels |= labels
    assert len(dataset.systems) == class_count * systems_per_class
    assert all_labels == {index // systems_per_class for index in rendered_indices}
    assert len(set(rendered_indices)) >= (0.8 if class_count > 1000 and is_multi else 1) * len(dataset.systems)


@for_both_datasets
def test_images_are_distinct_and_independent_of_access_order_and_workers(dataset_class):
    dataset = dataset_class(**SMALL_DATASET, length=96)
    expected = torch.stack([dataset[i][0] for i in reversed(range(96))]).flip(0)
    loader = DataLoader(pickle.loads(pickle.dumps(dataset)), 5, num_workers=2)
    actual = torch.cat([images for images, _ in loader])
    assert torch.equal(actual, expected) and len(actual.flatten(1).unique(dim=0)) == 96


@for_both_datasets
def test_seed_changes_the_images_but_not_the_systems(dataset_class):
    first, second = (dataset_class(**SMALL_DATASET, seed=seed) for seed in (0, 1))
    assert not torch.equal(first[0][0], second[0][0]) and np.array_equal(first.systems[3], second.systems[3])


def test_dataset_rejects_a_diverging_system():
    with pytest.raises(vit.InputError, match="System 0 diverges"):
        MultiInstanceFractals(1, systems=[(3 * SIERPINSKI).tolist()])


@pytest.mark.parametrize("system", [SIERPINSKI * [0, 0, 1], SIERPINSKI * [[1], [0]]], ids=["three points", "line"])
def test_singular_systems_render(system):
    dataset = SingleInstanceFractals(1, 32, systems=[system], background=False, length=30)
    assert all(image.isfinite().all() and image.any() for image, _ in dataset)


# ------------------------------------------------ Loss and metric


def test_multi_label_loss_on_a_worked_example():
    logits = torch.tensor([[0.0, 0, 0, 0], [math.log(3), 0, 0, 0]])
    targets = torch.tensor([[1.0, 1, 0, 0], [1, 0, 0, 0]])
    expected = ((2 + 2 + 1 + 1) * math.log(2) + 4 * math.log(4 / 3) + 3 * math.log(2)) / 8
    assert fractals.multi_label_loss(logits, targets) == pytest.approx(expected)


def test_mean_average_precision_on_a_worked_example():
    logits = torch.tensor([[3.0, 1, 0], [2, 2, 0], [1, 3, 0]])
    targets = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 0, 0]])
    assert fractals.compute_mean_average_precision(logits, targets) == round(100 * ((1 + 2 / 3) / 2 + 1 / 2) / 2, 2)


# ------------------------------------------------ Files of systems


@pytest.fixture(scope="module")
def systems_directory(tmp_path_factory):
    """The same 6 systems, as `sample` saves them, as the authors' pickle, and with a byte-order mark and CRLF."""
    directory = tmp_path_factory.mktemp("systems")
    run_fractals(directory, "sample", "--num_systems", 6, "--seed", 3)
    entries = [{"system": system} for system in fractals.sample_systems(6, seed=3)]
    (directory / "authors.pkl").write_bytes(pickle.dumps({"params": entries, "hparams": {}}))
    (directory / "windows.json").write_text((directory / "systems.json").read_text() + "\r\n", "utf-8-sig")
    return directory


@pytest.mark.parametrize("name", ["systems.json", "authors.pkl", "windows.json"])
def test_saved_systems_round_trip(systems_directory, name):
    actual = fractals.read_systems(systems_directory / name, 99)
    assert [x.tolist() for x in actual] == [x.tolist() for x in fractals.sample_systems(6, seed=3)]


def test_too_few_systems_are_rejected(systems_directory, tmp_path):
    flags = ["--systems", systems_directory / "systems.json", "--num_classes", 4, "--systems_per_class", 2]
    with pytest.raises(vit.InputError, match=r"--num_classes 4\b.* 8\b.* 6\b"):
        run_fractals(tmp_path, "export", *flags)


def test_format_1_is_readable(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('{"format": 1, "systems": [[[[0.5, 0, 0], [0, 0.5, 0]], [[0, 0.5, 1], [0.4, 0, 2]]]]}')
    assert fractals.read_systems(path, 1)[0][1].tolist() == [[0, 0.5, 1], [0.4, 0, 2]]


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("", r"a\.json.*JSON.*Expecting value"),
        ('{"format": 2, "systems": []}', r"a\.json.*format.* 1"),
        ('{"format": 1}', r"a\.json.*systems"),
        ([], r"a\.json.*no systems"),
        ([[]], "System 0.*2 to 64"),
        ([[[[1, 2, 3], [4, 5]]]], r"a\.json.*2 x 3"),
        ([[[[0.5, 0, 0, 1]] * 2] * 2], "System 0.*2 x 3"),
        ([[[["a"] * 3] * 2] * 2], r"a\.json.*2 x 3"),
        ([(SIERPINSKI * np.nan).tolist()], "System 0.*1e6"),
        ([SIERPINSKI.tolist(), (SIERPINSKI * 2.01).tolist()], "System 1 diverges"),
        ([(SIERPINSKI * 2).tolist()], "System 0 diverges"),
        ([(SIERPINSKI * [1, 1, 0]).tolist()], "System 0.*point"),
    ],
)
def test_invalid_systems_file_is_rejected(content, pattern, tmp_path):
    text = content if isinstance(content, str) else json.dumps({"format": 1, "systems": content})
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(vit.InputError, match=pattern):
        run_fractals(tmp_path / "out", "preview", "--systems", tmp_path / "a.json")


def test_pickle_of_nested_shared_lists_is_rejected_without_expansion(tmp_path):
    nested = [0.5]
    for _ in range(30):
        nested = [nested] * 2
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"params": [{"system": nested}]}))
    with pytest.raises(vit.InputError, match=r"a\.pkl.*2 x 3"):
        fractals.read_systems(tmp_path / "a.pkl", 1)


# ------------------------------------------------ Commands


@pytest.mark.parametrize(
    ("task", "dataset_class"), [("single", SingleInstanceFractals), ("multi", MultiInstanceFractals)]
)
def test_export_writes_the_images_and_labels_of_the_dataset(task, dataset_class, tmp_path):
    flags = [*(f"--{key}", value) for key, value in SMALL_DATASET.items()]
    run_fractals(tmp_path, "export", "--task", task, "--num_images", 30, *flags)
    with (tmp_path / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 30
    for row, (image, target) in zip(rows, dataset_class(**SMALL_DATASET), strict=False):
        torch.testing.assert_close(TF.to_tensor(Image.open(tmp_path / row["file"])), image, atol=0.002, rtol=0)
        assert list(map(int, row["labels"].split())) == fractals.target_to_labels(target)
    assert len(vit.load_dataset(str(tmp_path / "images"), 32).class_names) == (10 if task == "single" else 0)


def test_preview_writes_both_figures(tmp_path):
    run_fractals(tmp_path, "preview", "--num_classes", 3, "--preset", "quick")
    assert all(np.asarray(Image.open(tmp_path / name)).std() > 30 for name in ("grid.png", "sweep.png"))


@pytest.mark.parametrize(("flag", "value"), [("--data_path", "photos"), ("--num_classes", 1)])
def test_training_rejects_a_flag_before_writing(flag, value, tmp_path):
    with pytest.raises(vit.InputError, match=f"{flag}.*{value}"):
        run_fractals(tmp_path, flag, value)
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    run_fractals(directory, "--num_classes", 4, "--color", "false", "--background", "false", "--steps", 150, *CPU_FLAGS)
    return directory


@pytest.mark.extra
def test_training_beats_chance(trained_directory):
    results = json.loads((trained_directory / "results.json").read_text())
    assert results["map"] > results["map_chance"] + 15


@pytest.mark.extra
def test_training_writes_its_figures(trained_directory):
    assert {path.name for path in trained_directory.glob("*.png")} == {"curves.png", "filters.png", "predictions.png"}


@pytest.mark.extra
@pytest.mark.parametrize("module", [vit, dino])
def test_checkpoint_initializes_other_trainers(module, trained_directory, tiny_flags, tmp_path):
    module.main([*tiny_flags, "--pretrained_weights", str(trained_directory), "--steps", "2"])
    before, after = (vit.load_backbone(directory).pos_embed for directory in (trained_directory, tmp_path / "run"))
    torch.testing.assert_close(after, before, atol=0.02, rtol=0)


@pytest.mark.extra
def test_checkpoint_beats_chance_in_knn(trained_directory, tmp_path):
    results = eval.main(["knn", "--pretrained_weights", str(trained_directory), "--output_dir", str(tmp_path)])
    assert results["top1"] > 100 / 12


def assert_same_backbone(first_directory, second_directory, tolerance):
    first, second = (vit.load_backbone(directory).state_dict() for directory in (first_directory, second_directory))
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def test_resumed_run_is_bit_identical(tmp_path, monkeypatch, call_at_step):
    flags = ["--task", "single", "--steps", 6, "--evaluations", 0, *CPU_FLAGS]
    run_fractals(tmp_path / "uninterrupted", *flags)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(vit, "CHECKPOINT_INTERVAL_SECONDS", 0)
        call_at_step(4, lambda _: 1 / 0)
        run_fractals(tmp_path / "resumed", *flags)
    run_fractals(tmp_path / "resumed", *flags)
    assert_same_backbone(tmp_path / "uninterrupted", tmp_path / "resumed", tolerance=0)


@pytest.mark.extra
def test_two_ranks_match_one_process(tmp_path):
    flags = [*map(str, CPU_FLAGS), "--steps", "3", "--optimizer", "sgd", "--lr", "1"]
    run_fractals(tmp_path / "single", *flags)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    overrides = ["--batch_size_per_gpu", "8", "--output_dir", tmp_path / "distributed"]
    subprocess.run([*torchrun, ROOT / "fractals.py", *flags, *overrides], check=True)
    assert_same_backbone(tmp_path / "single", tmp_path / "distributed", tolerance=1e-5)


@pytest.mark.extra
def test_paper_preset_trains_a_resnet_on_the_published_schedule(tmp_path):
    flags = ["--preset", "paper", "--image_size", 32, "--points", 2000, "--steps", 2, "--evaluations", 0]
    run_fractals(tmp_path, *flags, *CPU_FLAGS)
    checkpoint = torch.load(tmp_path / "checkpoint.pth")
    assert checkpoint["spec"]["arch"] == "resnet50" and len(checkpoint["classes"]) == 1000
    assert [record["train_lr"] for record in checkpoint["log"]] == pytest.approx([0.1, 0.05], rel=1e-3)
    assert checkpoint["state"]["optimizer0"]["param_groups"][0]["momentum"] == pytest.approx(0.9)
