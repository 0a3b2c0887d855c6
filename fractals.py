"""Improving Fractal Pre-training (Anderson and Farrell 2022, arXiv:2110.03091): pre-train without a single photograph.

    python fractals.py                                       # train; each image is rendered on demand
    python fractals.py preview                               # the paper's images; for a quick run's, --preset quick
    python fractals.py sample --num_systems 100000           # to a file, for --systems or docs/ifs-viewer.html
    python fractals.py export --task single                  # a directory of labeled images
    torchrun --standalone --nproc_per_node 8 fractals.py --preset paper

1. Systems       a few affine maps that define a fractal, and so a class   sample_system
2. Rendering     the chaos game, and a histogram of its points             chaos_game, render_density
3. Color         of the fractal and of a random background                 colorize_density, generate_background
4. Composition   one fractal per image, or several                         SingleInstanceFractals, MultiInstanceFractals
5. Training      the loss and the loop                                     multi_label_loss, train
The appendix has the pixel kernels, the files, batches and metrics, the configs and the other commands.

An image depends only on the seed and its index. docs/papers/fractals.md lists the differences from the authors' code.
numba compiles the @njit functions once. They wrap scalars in float32, since a Python float would promote the arithmetic
to 64 bits.

Shapes: a system is (N, 2, 3), with N maps [A | b]. A density is (S, S), and an image (3, S, S), both in [0, 1].
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import batched, starmap
from pathlib import Path
from random import Random
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32, uint32
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, default_collate

import vit
from vit import Metrics, check_input, cli_field

Array = np.ndarray
njit = numba.njit(cache=vit.NUMBA_CACHE_WRITABLE, nogil=True, error_model="numpy", fastmath={"contract"})

# ============================================================================================== 1. Systems
# An iterated function system is a few contractive maps x ↦ Ax + b. Exactly one compact set is the union of its own
# images under them: the attractor, which is the fractal.


def get_sigma_factor_range(n: int) -> tuple[float, float]:
    """Return the paper's range of α = Σ (σ₁ + 2σ₂) for n maps. Below it attractors are sparse, and above it blurry."""
    return (5 + n) / 2, (6 + n) / 2


def sample_singular_values(n: int, alpha: float, rng: Random) -> list[tuple[float, float]]:
    """Return n pairs 1 ≥ σ₁ ≥ σ₂ ≥ 0 whose σ-factor is exactly alpha, which is between 0 and 3n.

    Each value is drawn uniformly from the range in which the later values can still add up to the remainder of alpha.
    """
    pairs, remainder = [], alpha
    for later_count in range(n - 1, 0, -1):  # each later map can contribute up to 3
        sigma_1 = rng.uniform(max(0, (remainder - 3 * later_count) / 3), min(1, remainder))
        remainder -= sigma_1
        sigma_2 = rng.uniform(max(0, (remainder - 3 * later_count) / 2), min(sigma_1, remainder / 2))
        remainder -= 2 * sigma_2
        pairs.append((sigma_1, sigma_2))
    sigma_2 = rng.uniform(max(0, (remainder - 1) / 2), remainder / 3)
    return [*pairs, (remainder - 2 * sigma_2, sigma_2)]


def sample_system(n: int, rng: Random, alpha: float | None = None) -> Array:
    """Build each A from its SVD, U·Σ·Vᵀ. Sampling the singular values directly guarantees that it is contractive.

    Returns (n, 2, 3). U and V are rotations, with or without a reflection; each translation b is uniform in [-1, 1]².
    By default, alpha is uniform in get_sigma_factor_range(n). All random numbers come from `rng`.
    """

    def sample_orthogonal() -> Array:  # a random reflection of each axis, then a rotation
        angle, signs = rng.uniform(-math.pi, math.pi), rng.choices([-1, 1], k=2)
        cos, sin = math.cos(angle), math.sin(angle)
        return np.array([[cos, -sin], [sin, cos]]) * signs

    sigmas = sample_singular_values(n, rng.uniform(*get_sigma_factor_range(n)) if alpha is None else alpha, rng)
    matrices = [sample_orthogonal() @ np.diag(sigma) @ sample_orthogonal() for sigma in sigmas]
    return np.dstack([matrices, [[rng.uniform(-1, 1), rng.uniform(-1, 1)] for _ in range(n)]])


@njit
def map_probabilities(system: Array) -> Array:
    """Return each map's probability, proportional to |det A|, its area scale, so that the points spread evenly.

    The result is (N,), and sums to 1. A singular map, such as the stem of Barnsley's fern, gets almost 0.
    """
    (a, c), (b, d), _ = system.T  # the three columns of [A | b]; each entry is (N,)
    areas = np.abs(a * d - b * c) + 1e-12
    return areas / areas.sum()


# ============================================================================================== 2. Rendering

CHAIN_COUNT = 128


@njit
def chaos_game(system: Array, points: int, key: int) -> tuple[Array, Array]:
    """Sample a map by its probability, apply it to the point, and repeat. Every point visited is on the attractor.

    Each step depends on the previous one, so CHAIN_COUNT shorter chains run in parallel. Returns x and y in float32,
    each (points // CHAIN_COUNT, CHAIN_COUNT), on the attractor from the first row on: see sample_initial_points.
    Every random number is hash_to_uniform(key, index), which is deterministic and in [0, 1), with a unique index.
    """
    maps, cdf = system.astype(float32), np.cumsum(map_probabilities(system)).astype(float32)
    xs, ys = np.empty((2, max(points // CHAIN_COUNT, 1), CHAIN_COUNT), float32)
    xs[0], ys[0] = sample_initial_points(system, cdf, key)
    map_indices = sample_map_indices(cdf, key, 0, xs.size).reshape(xs.shape)  # one for each step t of each chain i
    for t in range(1, len(xs)):
        for i in range(CHAIN_COUNT):
            xs[t, i], ys[t, i] = apply_map(maps, map_indices[t, i], xs[t - 1, i], ys[t - 1, i])
    return xs, ys


@njit
def sample_map_indices(cdf: Array, key: int, start: int, count: int) -> Array:
    """Return `count` random map indices, from the random numbers hash_to_uniform(key, start) onwards.

    `cdf` is the cumulative sum of the maps' probabilities. A number selects the first map whose cdf exceeds it.
    """
    uniforms = np.array([hash_to_uniform(key, start + i) for i in range(count)])
    map_indices = np.zeros(count, np.uint16)
    for threshold in cdf[:-1]:
        for i in range(count):
            map_indices[i] += uniforms[i] >= threshold
    return map_indices


@njit
def apply_map(maps: Array, m: int, x: float32, y: float32) -> tuple[float32, float32]:
    """Return A @ (x, y) + b, for map m."""
    (a, b, e), (c, d, f) = maps[m]
    return a * x + b * y + e, c * x + d * y + f


@njit
def sample_initial_points(system: Array, cdf: Array, key: int) -> Array:
    """Return (2, CHAIN_COUNT) points on the attractor: a row of x, and a row of y.

    A map's fixed point lies on the attractor. These are every eighth point of one short chain that starts there.
    """
    maps = system.astype(float32)
    # The map with the smallest σ₁ is the most contractive, so it is sure to have a fixed point.
    a, b, e, c, d, f = maps[compute_spectral_norms(system).argmin()].ravel()
    determinant = float32((1 - a) * (1 - d) - b * c)
    x, y = float32((1 - d) * e + b * f) / determinant, float32(c * e + (1 - a) * f) / determinant
    points = np.empty((2, CHAIN_COUNT), float32)
    for i, m in enumerate(sample_map_indices(cdf, key, -8 * CHAIN_COUNT, 8 * CHAIN_COUNT)[::-1]):  # indices -1, -2, ...
        x, y = apply_map(maps, m, x, y)
        points[0, i // 8], points[1, i // 8] = x, y
    return points


def compute_viewport(chains: Sequence[Array], size: int, rng: Random | None = None) -> Array:
    """Fit the points to `size` pixels: return (origin, pixels per unit) for x and for y. `rng` adds a pan and zoom."""
    viewport = []
    for coordinates in chains:
        low, high = float(coordinates.min()), float(coordinates.max())
        shift, scale = (rng.uniform(-0.2, 0.2), rng.uniform(0.5, 2)) if rng else (0, 1)
        extent = high - low or 1.0
        viewport.append((low + extent * (0.5 + shift - scale / 2), (size - 1) / (extent * scale)))
    return np.array(viewport, float32)


def render_density(
    system: Array, size: int, rng: Random, points: int = 100_000, patches: bool = True, zoom: bool = False
) -> Array:
    """Return the density (S, S) of the chaos game's points, with a maximum of 1. x indexes rows, and y columns."""
    chains = chaos_game(system, points, key=rng.getrandbits(32))
    density = compute_histogram(*chains, compute_viewport(chains, size, rng if zoom else None), size)
    if patches:
        density = convolve_patch(density, rng.randrange(1, 512))  # any nonempty 3 x 3 bit mask
    if np.count_nonzero(density > 0) < size / 2:  # the viewport missed the attractor: retry without zoom or patches
        density = compute_histogram(*chains, compute_viewport(chains, size), size)
    return density * (1 / density.max())


# ============================================================================================== 3. Color


@njit
def colorize_density(image: Array, density: Array, coefficients: Array, brightness: float, threshold: float) -> None:
    """Overwrite the image where density > threshold, with a color whose HSV channels are linear in the density.

    `coefficients` is (3, 2), in float32: the slope and offset of the hue, the saturation and the value.
    """
    (hue_slope, hue), (saturation_slope, saturation), (value_slope, value) = coefficients
    pixels, levels = image.reshape(3, -1), density.ravel()
    for i in range(len(levels)):
        z = levels[i]
        s, v = clamp01(saturation_slope * z + saturation), clamp01(value_slope * z + value)
        color = hsv_to_rgb(hue_slope * z + hue, s, v * float32(brightness))
        opacity = float32(z > float32(threshold))  # a branch is several times slower
        for c in range(3):
            pixels[c, i] = opacity * color[c] + (float32(1) - opacity) * pixels[c, i]


@njit
def generate_diamond_square(size: int, decay: float, key: int) -> Array:
    """Return a square of fractal noise, mostly in [0, 1], whose side is the smallest 2^k + 1 above `size`.

    Each level halves the grid spacing: new point = neighbor mean + noise.
    """
    z = np.array([hash_to_uniform(key, i) for i in range(4)]).reshape(2, 2)  # the corners
    amplitude = float32(1)
    random_index = 3  # of the last random number used

    def sample_point(neighbor_sum: float32) -> float32:
        nonlocal random_index
        random_index += 1
        return float32(0.25) * neighbor_sum + amplitude * (hash_to_uniform(key, random_index) - float32(0.5))

    while len(z) <= size:
        n = len(z) - 1
        # Diamond step: the centers of the n x n squares, with one column of circular padding on each side.
        centers = np.empty((n, n + 2), float32)
        for y in range(n):
            for x in range(n):
                centers[y, x + 1] = sample_point(z[y, x] + z[y, x + 1] + z[y + 1, x] + z[y + 1, x + 1])
        centers[:, 0], centers[:, -1] = centers[:, -2], centers[:, 1]
        # Square step: the midpoints of their edges, each between two corners and two centers.
        fine = np.empty((2 * n + 1, 2 * n + 1), float32)
        for y in range(n + 1):  # rows of corners
            row = fine[2 * y]
            for x in range(n):
                row[2 * x] = z[y, x]
                row[2 * x + 1] = sample_point(z[y, x] + z[y, x + 1] + centers[y - 1, x + 1] + centers[y % n, x + 1])
            row[-1] = z[y, -1]
        for y in range(n):  # rows of centers
            row = fine[2 * y + 1]
            for x in range(n + 1):
                row[2 * x] = sample_point(z[y, x] + z[y + 1, x] + centers[y, x] + centers[y, x + 1])
            for x in range(n):
                row[2 * x + 1] = centers[y, x + 1]
        z = fine
        amplitude *= float32(math.exp(-decay))
    return z


def generate_background(image: Array, brightness: float, rng: Random) -> None:
    """Fill the image, in place, with randomly colored diamond-square noise."""
    size = image.shape[1]
    z = generate_diamond_square(size, decay=rng.uniform(0.4, 0.8), key=rng.getrandbits(32))
    coefficients = [  # (slope, offset)
        (255 * rng.uniform(0.25, 1), 255 * rng.random()),  # hue
        (rng.uniform(0.1, 0.3), rng.uniform(0.4, 0.6)),  # saturation
        (rng.uniform(0.3, 0.6), rng.uniform(0.4, 0.6)),  # value
    ]
    colorize_density(image, z[:size, :size].copy(), np.array(coefficients, float32), brightness, threshold=-math.inf)


# ============================================================================================== 4. Composition


def jitter_system(system: Array, rng: Random) -> Array:
    """Scale one map by 0.8 to 1.1. If four attempts all leave a map with σ₁ ≥ 1, return the system unchanged."""
    for _ in range(4):
        jittered = system.copy()
        jittered[rng.randrange(len(system))] *= rng.uniform(0.8, 1.1)
        if compute_spectral_norms(jittered).max() < 1:
            return jittered
    return system


class FractalDataset(Dataset[tuple[Tensor, Any]]):
    """The base class of the two datasets of (image, target). Other keywords are fields of RenderConfig.

    `systems` are class 0's, then class 1's, and so on. The default systems do not depend on `seed`, so another seed
    gives a test set.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        image_size: int = 224,
        seed: int = 0,
        length: int = 1_000_000,
        systems: Sequence[Array] | None = None,
        **config_fields: Any,
    ) -> None:
        self.num_classes = num_classes
        self.length = length
        self.cfg = RenderConfig(image_size=image_size, seed=seed, **config_fields)
        count = num_classes * self.cfg.systems_per_class
        systems = sample_systems(count) if systems is None else systems[:count]
        self.systems = list(starmap(validate_system, enumerate(systems)))
        message = f"--num_classes {num_classes} requires {count:,} systems, but there are {len(systems):,}."
        check_input(0 < count == len(systems), message)
        self.systems_by_class = list(batched(self.systems, self.cfg.systems_per_class, strict=True))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        index = range(self.length)[index]  # checks the bounds, and resolves a negative index
        cfg = self.cfg
        rng = Random(f"image {cfg.seed} {index}")
        image = np.zeros((3, cfg.image_size, cfg.image_size), float32)
        if cfg.background:
            generate_background(image, cfg.brightness, rng)
        target = self.draw_instances(image, index, rng)
        if rng.random() < 0.5:
            gaussian_blur_(image, sigma=rng.uniform(0.5, 1))
        return torch.from_numpy(image), target

    def draw_instances(self, image: Array, index: int, rng: Random) -> Any:
        """Draw fractals on the image, in place, and return its target."""
        raise NotImplementedError

    def flip_and_colorize(self, image: Array, density: Array, rng: Random) -> None:
        """Draw a density on the image, in a random color, randomly transposed and flipped."""
        hue, saturation, value = rng.uniform(0, 255), rng.uniform(0.3, 1), rng.uniform(0.5, 1)
        if not self.cfg.color:
            saturation, value = 0.0, 127 / 255
        [density] = rng.choices([density, density.T])
        row_step, column_step = rng.choices([1, -1], k=2)  # a step of -1 flips the axis
        density = density[::row_step, ::column_step].copy()
        coefficients = np.array([(self.cfg.hue_span, hue), (0, saturation), (0, value)], float32)  # only the hue varies
        colorize_density(image, density, coefficients, brightness=1.0, threshold=0.0)


class SingleInstanceFractals(FractalDataset):
    """One newly rendered fractal per image. The target is its class label."""

    def draw_instances(self, image: Array, index: int, rng: Random) -> int:
        cfg = self.cfg
        cycle, offset = divmod(index, self.num_classes)
        label = int(vit.get_permutation(self.num_classes, cfg.seed, cycle)[offset])  # each class once per cycle
        system = jitter_system(rng.choice(self.systems_by_class[label]), rng)
        density = render_density(system, cfg.image_size, rng, cfg.points, cfg.patches, zoom=True)
        self.flip_and_colorize(image, density, rng)
        return label


# Rendering is the expensive part, so consecutive images share cached renders. The authors render as rarely, but into a
# ring buffer of 512 per worker: their batches contain more classes, and their images depend on the number of workers.
IMAGES_PER_CACHE_BLOCK, RENDERS_PER_CACHE_BLOCK = 32, 16


class MultiInstanceFractals(FractalDataset):
    """Several fractals per image. The target is multi-hot, (num_classes,). Sequential access is fastest."""

    @lru_cache(maxsize=2 * RENDERS_PER_CACHE_BLOCK)  # noqa: B019 (it keeps a dataset alive only until others are read)
    def get_cached_render(self, block: int, slot: int) -> tuple[int, Array]:
        """Return (label, density) of one of a cache block's renders."""
        cfg = self.cfg
        rng = Random(f"rendering {cfg.seed} {block} {slot}")
        size = max(round(cfg.image_size * cfg.instance_scale[1] / 1.2), 4)  # the paper's 112 px, at 224 and 0.6
        label = rng.randrange(self.num_classes)
        return label, render_density(rng.choice(self.systems_by_class[label]), size, rng, cfg.points, cfg.patches)

    def draw_instances(self, image: Array, index: int, rng: Random) -> Tensor:
        cfg = self.cfg
        pixel_count = 0
        while not pixel_count:  # retry in the rare case that every fractal falls outside the image
            target = np.zeros(self.num_classes, float32)
            for slot in rng.sample(range(RENDERS_PER_CACHE_BLOCK), rng.randint(1, cfg.max_instances)):
                label, density = self.get_cached_render(index // IMAGES_PER_CACHE_BLOCK, slot)
                sprite = np.zeros((3, *density.shape), float32)
                self.flip_and_colorize(sprite, density, rng)
                size = max(int(cfg.image_size * rng.uniform(*cfg.instance_scale)), 2)
                top, left = (
                    int(cfg.image_size * rng.uniform(cfg.margin, 1 - cfg.margin)) - size // 2 for _ in range(2)
                )
                pixel_count += paste_sprite(image, sprite, size, top, left)
                target[label] = 1  # as in the authors' code, even if a later fractal occludes it
        return torch.from_numpy(target)


# ============================================================================================== 5. Training


def multi_label_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy for each of the C classes: logits and multi-hot targets are (B, C).

    Nearly all targets are 0, so each positive is weighted by C / (number of classes in that image). The positives then
    count about as much as all the negatives. The loss is the mean over images and classes.
    """
    weights = targets.shape[1] / targets.sum(dim=1, keepdim=True)
    return F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights)


def train(cfg: FractalTrainConfig, runtime: vit.Runtime, output: vit.OutputDirectory) -> Metrics:
    """Train a backbone and a linear classifier to predict the classes of the fractals in an image."""
    data = build_dataset_splits(cfg)
    backbone = vit.build_backbone(cfg)
    classifier = vit.build_classifier(backbone, len(data.class_names)).to(runtime.device)
    optimizer = vit.build_optimizer(classifier, cfg.optimizer, runtime.autocast)
    criterion, metric = (multi_label_loss, "map") if cfg.task == "multi" else (F.cross_entropy, "top1")

    trainer = vit.Trainer(cfg, runtime, output, data, classifier, backbone, optimizer)  # resumes a stopped run
    schedule, scaler = trainer.schedule, trainer.scaler

    def evaluate(step: int) -> Metrics:
        logits, targets = runtime.run_inference(lambda x: classifier(vit.normalize(x.images / 255)), data.val)
        output.save_file("predictions.png", draw_predictions(data.val, logits[:16]))
        return compute_scores(metric, logits, targets)

    def get_batch_indices(step: int) -> Tensor:  # consecutive across epochs, so that no image is repeated
        return step * schedule.global_batch_size + torch.arange(schedule.global_batch_size)

    for step, batch in trainer.iterate_steps(
        evaluate, get_batch_indices=get_batch_indices, plot_groups={"On new images, %": metric}
    ):
        with runtime.autocast():  # the authors normalize only when fine-tuning
            logits = trainer.model(vit.normalize(batch.images / 255))  # (B, classes); under torchrun, through DDP
        loss = criterion(logits.float(), batch.labels)

        lr = schedule.set_lr_and_weight_decay(optimizer, step)
        if cfg.optimizer == "sgd":  # the authors' one-cycle schedule raises the momentum as the learning rate falls
            for group in optimizer.param_groups:
                group["momentum"] = schedule.interpolate_cosine(0.85, 0.95, step)
        optimizer.zero_grad()
        scaler.scale(loss).backward()  # the GradScaler is a no-op except in fp16
        scaler.unscale_(optimizer)
        vit.clip_gradients(classifier, cfg.clip_grad)
        scaler.step(optimizer)
        scaler.update()
        trainer.log_metrics(train_loss=loss, train_lr=lr)  # every logged metric is plotted in curves.png

    output.save_file("filters.png", vit.draw_filters(backbone))
    return {key: trainer.history[-1].get(key) for key in (metric, f"{metric}_chance")}


# ============================================================================================== Appendix
# ---------------------------------------------------------------------------------------------- A. Pixel kernels
# Their inner loops avoid branches, so that the compiler vectorizes them.


@njit
def hash_to_uniform(key: int, index: int) -> float32:
    """Return element key + index of one fixed random sequence in [0, 1), so nearby keys give overlapping ranges.

    A hash has no state, so it vectorizes.
    """
    bits = uint32((key + index) & 0xFFFFFFFF)
    for shift, multiplier in (16, 0x7FEB352D), (15, 0x846CA68B):
        # NumPy's functions stay in 32 bits, whereas numba's operators would promote to 64.
        bits = np.multiply(np.bitwise_xor(bits, np.right_shift(bits, uint32(shift))), uint32(multiplier))
    return float32(np.int32(bits >> 8)) * float32(2**-24)


@njit
def compute_histogram(xs: Array, ys: Array, viewport: Array, size: int) -> Array:
    """Count the points in each pixel of the viewport, (S, S). As in the authors' code, x indexes the rows."""
    step_count, chain_count = xs.shape
    pixel_count = size * size
    counts = np.zeros(pixel_count + chain_count, float32)  # the extra bins take the points outside the viewport
    bins = np.empty(chain_count, uint32)
    limit = float32(size)
    (top, x_scale), (left, y_scale) = viewport
    for t in range(step_count):
        for i in range(chain_count):
            row, column = (xs[t, i] - top) * x_scale, (ys[t, i] - left) * y_scale
            is_inside = (row >= 0) & (row < limit) & (column >= 0) & (column < limit)
            # Casting both operands to uint32 keeps the vectorized arithmetic in 32 bits.
            bins[i] = uint32(np.int32(row) * size + np.int32(column)) if is_inside else uint32(pixel_count + i)
        for index in bins:
            counts[index] += float32(1)
    return counts[:pixel_count].reshape(size, size)


@njit
def convolve_patch(histogram: Array, patch: int) -> Array:
    """Convolve with the binary 3 x 3 kernel whose entries are the nine bits of `patch`."""
    size = len(histogram)
    total = np.zeros((size + 2, size + 2), float32)
    for bit in range(9):
        if patch >> bit & 1:
            for y in range(size):
                for x in range(size):
                    total[y + bit // 3, x + bit % 3] += histogram[y, x]
    return total[1:-1, 1:-1].copy()  # NumPy is faster on a contiguous array


@njit
def clamp01(x: float32) -> float32:
    x = x if x > 0 else float32(0)  # conditional expressions compile to faster code than min and max
    return x if x < 1 else float32(1)


@njit
def hsv_to_rgb(hue: float32, saturation: float32, value: float32) -> tuple[float32, float32, float32]:
    """The hue is an 8-bit code in steps of 2°, as the authors pass it to OpenCV.

    Their codes wrap at 256 although 180 is a full circle, so the hues from 0° to 150° occur twice as often.
    """
    code = np.floor(hue) - float32(256) * np.floor(hue / float32(256))  # ⌊hue⌋ mod 256
    sector = code * float32(1 / 30)  # in units of 60°
    sector -= float32(6) * float32(sector >= 6)
    chroma = value * saturation
    return (  # a channel is at its maximum within 1 sector of its own hue (0, 2 and 4), and at its minimum beyond 2
        value - chroma * clamp01(float32(2) - abs(sector - float32(3))),
        value - chroma * clamp01(abs(sector - float32(2)) - float32(1)),
        value - chroma * clamp01(abs(sector - float32(4)) - float32(1)),
    )


@njit
def gaussian_blur_(image: Array, sigma: float) -> None:
    """Apply a separable 3 x 3 Gaussian in place, with reflection padding: first vertically, then horizontally."""
    size = image.shape[1]
    outer = float32(1 / (2 + math.exp(0.5 / sigma**2)))  # the kernel is (outer, middle, outer)
    middle = float32(1 - 2 * outer)
    buffer = np.empty((size, size + 2), float32)
    for c in range(3):
        for y in range(size):
            above, below = abs(y - 1), size - 1 - abs(size - 2 - y)
            for x in range(size):
                buffer[y, x + 1] = middle * image[c, y, x] + outer * (image[c, above, x] + image[c, below, x])
            buffer[y, 0], buffer[y, -1] = buffer[y, 2], buffer[y, -3]
        for y in range(size):
            for x in range(size):
                image[c, y, x] = middle * buffer[y, x + 1] + outer * (buffer[y, x] + buffer[y, x + 2])


@njit
def paste_sprite(image: Array, sprite: Array, size: int, top: int, left: int) -> int:
    """Resize a sprite bilinearly to `size`, copy its non-black pixels into the image, and return their number."""
    image_size, sprite_size = image.shape[1], sprite.shape[1]
    pixel_count = 0
    coordinates = np.clip((np.arange(size) + 0.5) * sprite_size / size - 0.5, 0, sprite_size - 1.001)  # in the sprite
    floor = coordinates.astype(uint32)
    fraction = (coordinates - floor).astype(float32)
    row = np.empty((3, sprite_size), float32)

    def interpolate_row(c: int, x: int) -> float32:
        return row[c, floor[x]] + fraction[x] * (row[c, uint32(floor[x] + 1)] - row[c, floor[x]])

    for y in range(max(-top, 0), min(size, image_size - top)):
        for c in range(3):  # interpolate between two rows of the sprite...
            upper, lower = sprite[c, floor[y]], sprite[c, floor[y] + 1]
            for x in range(sprite_size):
                row[c, x] = upper[x] + fraction[y] * (lower[x] - upper[x])
        for x in range(max(-left, 0), min(size, image_size - left)):  # ...then between two columns
            r, g, b = interpolate_row(0, x), interpolate_row(1, x), interpolate_row(2, x)
            if r + g + b > 1 / 255:
                i, j = uint32(top + y), uint32(left + x)  # unsigned, so numba omits its check for a negative index
                image[0, i, j], image[1, i, j], image[2, i, j] = r, g, b
                pixel_count += 1
    return pixel_count


@njit
def to_uint8(image: Array) -> Array:
    return (image * float32(255) + float32(0.5)).astype(np.uint8)


# ---------------------------------------------------------------------------------------------- B. Systems and files

MAX_MAP_COUNT = 64
SYSTEMS_FORMAT = 1  # of systems.json: {"format": 1, "systems": [[[[a, b, e], [c, d, f]], ...], ...]}


@njit
def compute_spectral_norms(system: Array) -> Array:
    """Return σ₁, the larger singular value, of each map. For a 2 x 2 matrix it has a closed form."""
    (a, c), (b, d), _ = system.T  # the three columns of [A | b]; each entry is (N,)
    return (np.hypot(a + d, c - b) + np.hypot(a - d, c + b)) / 2


def is_contractive(system: Array) -> bool:
    """Contractive on average, Σ p·ln σ₁ < 0, which is sufficient for the chaos game not to diverge."""
    return map_probabilities(system) @ np.log(compute_spectral_norms(system) + 1e-12) < -1e-9


def sample_naive_system(n: int, rng: Random) -> Array:
    """The baseline, as in FractalDB: sample all entries uniformly, until the fractal fills 5% of its image."""
    while True:
        system = np.reshape([rng.uniform(-1, 1) for _ in range(6 * n)], (n, 2, 3))
        if is_contractive(system) and np.mean(render_density(system, 256, rng, 50_000, patches=False) > 0) > 0.05:
            return system


SAMPLERS: dict = {"svd": sample_system, "naive": sample_naive_system}


def sample_systems(
    count: int, seed: int = 0, sampler: str = "svd", map_count_range: Sequence[int] = (2, 4)
) -> list[Array]:
    """`map_count_range` is the minimum and maximum number of maps in a system."""
    rng = Random(seed)
    return [SAMPLERS[sampler](rng.randint(*map_count_range), rng) for _ in vit.track_progress(range(count), "Sampling")]


def validate_system(index: int, maps: Any) -> Array:
    """Return `maps` as an array (N, 2, 3). Reject a system that cannot be rendered."""
    system = np.asarray(maps, float)
    is_well_formed = system.shape[1:] == (2, 3) and 2 <= len(system) <= MAX_MAP_COUNT and abs(system).max() < 1e6
    check_input(is_well_formed, f"System {index} must be 2 to {MAX_MAP_COUNT} matrices of 2 x 3 numbers below 1e6.")
    check_input(is_contractive(system), f"System {index} diverges; expected maps that are contractive on average.")
    chains = chaos_game(system, 1000, 0)
    message = f"System {index} is degenerate: its attractor is a single point."
    check_input(np.ptp(chains, axis=(1, 2)).max() > 1e-4 * np.abs(chains).max() + 1e-9, message)
    return system


def read_systems(path: Path, max_count: int) -> list[Array]:
    """Read up to max_count systems from a systems.json, a directory that contains one, or the authors' pickle."""
    if path.is_dir():
        path /= "systems.json"
    with vit.wrap_errors(f"{path} must contain a list of systems, each a list of 2 x 3 matrices"):
        if path.suffix.lower() in (".pkl", ".pickle"):
            systems = [entry["system"] for entry in vit.read_pickle(path)["params"][:max_count]]
        else:
            content = vit.read_json(path)
            check_input(content.get("format") == SYSTEMS_FORMAT, f'{path} must have "format": {SYSTEMS_FORMAT}.')
            systems = content["systems"][:max_count]
        check_input(systems, f"{path} contains no systems; expected at least one.")
        # Truncate each axis just above its valid length: a small pickle of shared lists can expand to gigabytes.
        return [
            np.array([[list(map(float, row[:4])) for row in matrix[:3]] for matrix in maps[: MAX_MAP_COUNT + 1]])
            for maps in systems
        ]


# ---------------------------------------------------------------------------------------------- C. Batches and metrics


def build_dataset(cfg: FractalDatasetConfig, task: str) -> FractalDataset:
    count = (cfg.num_classes or 1000) * cfg.systems_per_class
    systems = read_systems(Path(cfg.systems), count) if cfg.systems else sample_systems(count, sampler=cfg.sampler)
    num_classes = cfg.num_classes or max(len(systems) // cfg.systems_per_class, 1)
    dataset_class = MultiInstanceFractals if task == "multi" else SingleInstanceFractals
    config_fields = {x.name: getattr(cfg, x.name) for x in fields(RenderConfig)}
    return dataset_class(num_classes, length=2**62, systems=systems, **config_fields)  # training never repeats an image


@dataclass
class BatchedFractalDataset(Dataset[vit.ImageBatch]):
    """Maps a tensor of indices to a batch of the samples of `dataset` at start + indices. All aspect ratios are 1."""

    dataset: FractalDataset
    start: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, indices: Tensor) -> vit.ImageBatch:
        samples = (self.dataset[index] for index in self.start + indices)
        return vit.ImageBatch(*default_collate([(to_uint8(image.numpy()), 1, target) for image, target in samples]))


def build_dataset_splits(cfg: FractalTrainConfig) -> vit.DatasetSplits:
    check_input(not cfg.data_path, f"--data_path is {cfg.data_path}, but must be unset: fractals.py reads no images.")
    dataset = build_dataset(cfg, cfg.task)
    check_input(dataset.num_classes > 1, "Training needs at least 2 classes, but --num_classes or --systems gives 1.")
    train = BatchedFractalDataset(dataset, start=0, length=cfg.images_per_epoch)
    val = BatchedFractalDataset(dataset, start=2**48, length=2048)  # far beyond any index that training reaches
    summary = f"{cfg.task}-instance fractals, {dataset.num_classes:,} classes of {cfg.systems_per_class} system(s)"
    class_names = [str(label) for label in range(dataset.num_classes)]
    return vit.DatasetSplits(train, val, class_names, summary, np.concatenate(dataset.systems).tobytes())


def compute_mean_average_precision(logits: Tensor, targets: Tensor) -> float:
    """Rank the images for each class, and average the precision at each positive. Absent classes are excluded."""
    is_positive = targets.gather(0, logits.argsort(dim=0, descending=True))
    precision = is_positive.cumsum(dim=0) / torch.arange(1, len(targets) + 1)[:, None]
    return round(100 * ((precision * is_positive).sum(dim=0) / is_positive.sum(dim=0)).nanmean().item(), 2)


def compute_scores(metric: str, logits: Tensor, targets: Tensor) -> Metrics:
    """Return the metric, "map" or "top1", of `logits` and of random logits."""
    torch.manual_seed(0)  # the same random logits in every evaluation
    score, chance = (
        compute_mean_average_precision(x, targets)
        if metric == "map"
        else vit.compute_percentage(x.argmax(1) == targets)
        for x in (logits, torch.rand_like(logits))
    )
    return {metric: score, f"{metric}_chance": chance}


def target_to_labels(target: Tensor | int) -> list[int]:
    return [target] if isinstance(target, int) else target.nonzero()[:, 0].tolist()


def format_labels(target: Tensor | int) -> str:
    return " ".join(map(str, target_to_labels(target)))


def draw_predictions(val: BatchedFractalDataset, logits: Tensor) -> Image.Image:
    """Draw the first len(logits) images, each with its k true labels and its top k predictions."""
    tiles = []
    for i, image_logits in enumerate(logits):
        image, target = val.dataset[val.start + i]
        labels = target_to_labels(target)
        predictions = image_logits.topk(len(labels)).indices.tolist()
        tiles.append((f"true: {labels}\npredicted: {predictions}", image))
    return vit.draw_image_grid(tiles, 4, height=360)


# ---------------------------------------------------------------------------------------------- D. Configs and presets

QUICK_PRESET = dict(
    arch="vit_nano",
    stride=16,
    drop_path_rate=0.0,
    steps=5000,
    optimizer="muon",
    lr=0.005,
    warmup_share=0.03,
    hold_lr=0.5,
    weight_decay=0.3,
)
# At 32 px, a small network learns almost nothing from the paper's images in a few thousand steps: the fractals are a
# few pixels wide, half outside the image, and low in contrast. So small images have fewer, larger and simpler ones.
SMALL_IMAGES = dict(
    max_instances=2, instance_scale=(0.5, 0.9), margin=0.25, brightness=0.5, hue_span=40.0, patches=False
)
PAPER_PRESET = dict(
    arch="resnet50",
    epochs=90,
    batch_size_per_gpu=32,
    optimizer="sgd",
    min_lr=4e-6,
    warmup_share=0.0,
    weight_decay=1e-4,
    clip_grad=0.0,
)


@dataclass
class RenderConfig(vit.CommandConfig):
    """How images are rendered. The defaults are the paper's."""

    image_size: int = cli_field(224, "size of the images, in pixels", low=8, high=4096)
    systems_per_class: int = cli_field(1, "number of systems that share one label", low=1)
    points: int = cli_field(100_000, "number of iterations of the chaos game", low=CHAIN_COUNT, high=10**7)
    patches: bool = cli_field(True, "draw each point as a random 3 x 3 patch")
    color: bool = cli_field(True, "false renders gray fractals")
    hue_span: float = cli_field(255.0, "range of hue codes from a fractal's sparsest pixel to its densest", high=255)
    background: bool = cli_field(True, "false renders black backgrounds")
    brightness: float = cli_field(1.0, "brightness of the backgrounds, from 0 to 1", high=1)
    max_instances: int = cli_field(5, "with --task multi, the maximum number of fractals per image", low=1, high=16)
    instance_scale: tuple[float, float] = cli_field(
        (0.15, 0.6), "with --task multi, the range of a fractal's size divided by --image_size", high=2, is_range=True
    )
    margin: float = cli_field(
        0.0, "with --task multi, a fractal center's minimum distance from the border, divided by --image_size", high=0.5
    )


@dataclass
class FractalDatasetConfig(RenderConfig):
    """Adds the task, and the source of the systems."""

    preset: str = cli_field("paper", "the paper's images, or those of a quick run", choices=["paper", "quick"])
    task: str = cli_field("multi", "several fractals per image, or one", choices=["multi", "single"])
    systems: str | None = cli_field(None, "a file from `sample`, the viewer or the authors; default: sample them")
    sampler: str = cli_field("svd", "without --systems: the paper's sampler, or the baseline", choices=SAMPLERS)
    num_classes: int | None = cli_field(None, "number of classes; if unset, 1000, or all of a smaller --systems", low=1)

    @staticmethod
    def apply_presets(defaults: vit.ConfigDict, cfg: Mapping) -> None:
        if cfg["preset"] == "quick":
            defaults["image_size"] = 32
            defaults["points"] = min(max(4 * cfg["image_size"] ** 2, 1000), 100_000)
            if cfg["image_size"] <= 64:
                defaults.update(SMALL_IMAGES)
            if not cfg["systems"]:
                defaults["num_classes"] = 200


@dataclass
class FractalTrainConfig(vit.TrainConfig, FractalDatasetConfig):
    images_per_epoch: int = cli_field(1_000_000, "number of images that count as one epoch", low=1)

    @staticmethod
    def apply_presets(defaults: vit.ConfigDict, cfg: Mapping) -> None:
        FractalDatasetConfig.apply_presets(defaults, cfg)
        if cfg["preset"] == "paper":
            defaults.update(PAPER_PRESET)
            defaults["lr"] = 0.1 * 256 / max(cfg["batch_size_per_gpu"] * vit.WORLD_SIZE, 1)  # 0.1 for any global batch
            return

        defaults.update(QUICK_PRESET)
        if cfg["image_size"] <= 64:  # these render so quickly that DataLoader workers would only compete for cores
            defaults.update(patch_size=8, stride=6, num_workers=0)
        if cfg["arch"] != "vit_nano":
            defaults.update(steps=500, batch_size_per_gpu=16, num_classes=None if cfg["systems"] else 20)


@dataclass
class ExportConfig(FractalDatasetConfig):
    num_images: int = cli_field(10_000, "number of images to write", low=1, is_common=True)


@dataclass
class SampleConfig(vit.CommandConfig):
    num_systems: int = cli_field(1000, "number of systems to save", low=1, is_common=True)
    num_maps: tuple[int, int] = cli_field((2, 4), "minimum and maximum number of maps", low=2, high=16, is_range=True)
    sampler: str = cli_field("svd", "the paper's sampler, or the baseline", choices=SAMPLERS)


# ---------------------------------------------------------------------------------------------- E. The other commands


def run_sample(cfg: SampleConfig, runtime: vit.Runtime, output: vit.OutputDirectory) -> Metrics:
    """Save systems in systems.json. Those of seed 0 are the other commands' default."""
    systems = sample_systems(cfg.num_systems, cfg.seed, cfg.sampler, cfg.num_maps)
    output.save_file("systems.json", json.dumps({"format": SYSTEMS_FORMAT, "systems": [x.tolist() for x in systems]}))
    return {"systems": len(systems)}


def run_preview(cfg: FractalDatasetConfig, runtime: vit.Runtime, output: vit.OutputDirectory) -> Metrics:
    """Draw the first classes and their images in grid.png, and a sweep of the σ-factor in sweep.png."""

    def render_silhouette(system: Array) -> Image.Image:
        return Image.fromarray(render_density(system, 224, Random(cfg.seed), patches=False) == 0)

    single = build_dataset(cfg, "single")
    multi = build_dataset(cfg, "multi")
    n = single.num_classes
    labels = range(min(n, 8))
    tiles: list = [(f"class {i}", render_silhouette(single.systems_by_class[i][0])) for i in labels]
    for cycle in range(2):
        indices = cycle * n + vit.get_permutation(n, cfg.seed, cycle).argsort()  # of each class's image in this cycle
        tiles += [("a training image of it", single[index][0]) for index in indices[:8]]
    tiles += [(f"classes {format_labels(target)}", image) for image, target in map(multi.__getitem__, labels)]
    output.save_file("grid.png", vit.draw_image_grid(tiles, len(labels), height=224))

    tiles = []
    for n in (2, 3, 4):
        low, high = get_sigma_factor_range(n)
        for offset in (-1.8, -1.2, -0.6, 0.1, 0.4, 1, 1.6, 2.2):
            alpha = low + offset
            system = sample_system(n, Random(f"{cfg.seed} {n}"), alpha)  # the same seed, so that only α differs
            status = "too low" if alpha < low else "too high" if alpha > high else "in range"
            tiles.append((f"{n} maps, {alpha:.2f}: {status}", render_silhouette(system)))
    output.save_file("sweep.png", vit.draw_image_grid(tiles, 8, height=224))
    return {}


def run_export(cfg: ExportConfig, runtime: vit.Runtime, output: vit.OutputDirectory) -> Metrics:
    """Write images/, with one directory per class for --task single, and each image's labels in labels.csv."""
    dataset = build_dataset(cfg, cfg.task)
    digit_count = len(str(dataset.num_classes - 1))

    def save_image(index: int) -> str:
        """Return the image's row of labels.csv."""
        image, target = dataset[index]
        name = f"images/{index:07}.png" if cfg.task == "multi" else f"images/{target:0{digit_count}}/{index:07}.png"
        output.save_file(name, Image.fromarray(to_uint8(image.numpy()).transpose(1, 2, 0)))
        return f"{name},{format_labels(target)}\n"

    rows = ["file,labels\n", save_image(0)]  # the first write claims the directory, which is not thread-safe
    rows += vit.map_in_threads(save_image, range(1, cfg.num_images), "Rendering")
    output.save_file("labels.csv", "".join(rows))
    return {"images": cfg.num_images, "classes": dataset.num_classes}


COMMANDS = {
    "train": (FractalTrainConfig, train),
    "sample": (SampleConfig, run_sample),
    "preview": (FractalDatasetConfig, run_preview),
    "export": (ExportConfig, run_export),
}


def main(argv: Sequence[str]) -> Metrics:
    return vit.dispatch_command(argv, __doc__, COMMANDS, default="train")


if __name__ == "__main__":
    vit.run_cli(main)
