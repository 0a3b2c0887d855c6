"""Evaluate and visualize a frozen backbone: the evaluations of DINO (Caron et al. 2021, arXiv:2104.14294), and the
methods of "Deep ViT Features as Dense Visual Descriptors" (Amir et al. 2021, arXiv:2112.05814).

    python eval.py predict --data_path new --examples photos    # the default backbone is DINO's ViT-S/16
    python eval.py knn --pretrained_weights runs/my_run         # the default data is synthetic scenes
    python eval.py attention --data_path cat.jpg
    python eval.py coseg --data_path cows --masks true_masks
    python eval.py match --help

   Commands               Paper              Method                                     Metric
1. knn, linear, predict   DINO, Sec. 3.2     vit.compute_knn_votes, the linear probe    compute_topk_accuracy
2. retrieval, copies      DINO, Sec. 4.2.1   multi-scale and GeM features, whitening    compute_average_precision
3. attention, filters     DINO, Sec. 4.2.2   mass_mask
4. davis                  DINO, Sec. 4.2.2   propagate, propagate_video_labels          jaccard, boundary F-score
5. pca                    Amir, Sec. 3       descriptor_maps, compute_log_bins
6. coseg, parts           Amir, Sec. 4       compute_segment_logits, refine_with_crf    compute_nmi, compute_ari
7. match                  Amir, Sec. 4       best_buddies, find_correspondences         compute_pck_hits
8. embedding              t-SNE              fit_tsne
The appendix has the commands in the same order, each with its config. docs/eval.md describes the directory layouts,
and docs/papers/dense.md the departures from the authors' code.

Shapes: B images of H x W pixels, a grid of h x w patches, descriptors of width D. Points are (x, y) in pixels.
"""

import csv
import io
import json
import math
import pickle
import re
from collections import ChainMap, Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product, zip_longest
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from PIL import Image, ImageColor, ImageDraw, ImageFile, ImageOps
from PIL.Image import Resampling
from torch import Tensor, nn
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2.functional import affine_keypoints

import vit
from vit import Metrics, OutputDirectory, Runtime, check_input, cli_field, print_rank_zero, wrap_errors

Array = np.ndarray

# ============================================================================================== 1. Classification


def extract_probe_features(model: Any, images: Tensor, block_count: int, add_patch_mean: bool) -> Tensor:
    """Concatenate the CLS tokens of the last block_count blocks, each after the final LayerNorm: (B, block_count·D).

    The paper trains a linear layer on these by SGD, on new crops in every epoch: see train_linear_probe.
    """
    if not isinstance(model, vit.ViT):
        return model(images)
    x = model.embed(images)
    pooled = []
    for block in model.blocks:
        x = block(x)
        pooled.append(model.norm(x[:, model.pooled_token_slice]).mean(dim=1))
    if add_patch_mean:  # interleaved with the last CLS token, as the released classifiers expect
        patch_mean = model.norm(x[:, model.patch_token_slice]).mean(dim=1)
        pooled[-1] = torch.stack([pooled[-1], patch_mean], dim=2).flatten(1)
    return torch.cat(pooled[-block_count:], dim=1)


def fit_logistic_regression(classifier: nn.Linear, x: Tensor, labels: Tensor, penalty: float, max_iter: int) -> None:
    """The quick probe, on fixed, standardized features. The problem is convex, so L-BFGS needs no learning rate."""
    weight, bias = classifier.parameters()
    std, mean = torch.std_mean(x, dim=0, correction=0)
    x.sub_(mean).div_(std.clamp_(min=1e-6))  # in place, since x may take gigabytes
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=max_iter, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss() -> float:
        optimizer.zero_grad()
        total = 0.0
        for chunk, targets in zip(x.split(8192), labels.to(weight.device).split(8192), strict=True):
            loss = F.cross_entropy(classifier(chunk.to(weight)), targets) + penalty / len(x) * (weight**2).sum() / 2
            loss = loss * len(chunk) / len(x)
            loss.backward()
            total += loss.item()
        return total

    optimizer.step(compute_loss)
    weight.data /= std.to(weight)  # fold the standardization into the classifier
    bias.data -= weight.data @ mean.to(weight)


def compute_topk_accuracy(logits: Tensor, labels: Tensor) -> Metrics:
    """Return top-1 and top-5 accuracy for logits (images, classes). A logit of -inf is never a prediction."""
    top1 = {"top1": vit.compute_percentage(logits.argmax(dim=1) == labels)}
    if logits.shape[1] <= 5:  # top-5 accuracy would be meaningless
        return top1
    values, indices = logits.topk(5)
    is_correct = (indices == labels[:, None]) & (values > -math.inf)
    return top1 | {"top5": vit.compute_percentage(is_correct.any(dim=1))}


# ============================================================================================== 2. Retrieval


def extract_multiscale_features(model: Any, images: Tensor) -> Tensor:
    """Average the features of three scales, omitting any that is smaller than one patch."""
    pyramid = [F.interpolate(images, scale_factor=scale, mode="bilinear") for scale in (1, 2**-0.5, 0.5)]
    return torch.stack([model(x) for x in pyramid if min(x.shape[2:]) >= model.spec.patch_size]).mean(dim=0)


def extract_copy_detection_features(model: vit.ViT, images: Tensor) -> Tensor:
    """Concatenate the CLS token and GeM, the patch tokens' generalized mean with exponent 4: (B, 2·D)."""
    tokens = model.forward_features(images).float()
    gem = tokens[:, model.patch_token_slice].clamp(min=1e-6).pow(4).mean(dim=1).pow(1 / 4)
    return torch.cat([tokens[:, model.pooled_token_slice].mean(dim=1), gem], dim=1)


def compute_pca(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances (D,) and principal axes (D, D), as columns, of centered rows x, largest variance first."""
    variances, axes = torch.linalg.eigh((x.T @ x).double() / len(x))
    return variances.flip(0).float(), axes.flip(1).float()


def whiten_features(x: Tensor, sample: Tensor, center: bool = True) -> Tensor:
    """Apply to x the affine map that gives `sample` zero mean and identity covariance."""
    mean = sample.mean(dim=0)
    variances, axes = compute_pca(sample - mean if center else sample)
    return (x - mean) @ axes / variances.clamp(min=1e-5 * variances[0]).sqrt()


def compute_average_precision(ranks: Array, positive_count: int) -> float:
    """Return the trapezoidal area under the precision-recall curve, from the retrieved positives' 0-based ranks."""
    hit_counts = np.arange(len(ranks))
    before = np.where(ranks > 0, hit_counts / ranks.clip(min=1), 1)  # the precision just before each positive
    after = (hit_counts + 1) / (ranks + 1)  # and just after it
    return (before + after).sum() / 2 / positive_count


# {level of revisited Oxford and Paris: the lists that count as positives}. A query's other lists are ignored.
DIFFICULTY_LEVELS = {"easy": ["easy"], "medium": ["easy", "hard"], "hard": ["hard"]}


def compute_retrieval_metrics(rankings: Array, ground_truth: list[dict]) -> Metrics:
    """Return mean AP and mean precision at k, for each level, of rankings (queries, database images)."""
    metrics = {}
    for level, keys in DIFFICULTY_LEVELS.items():
        all_ranks = []  # the ranks of the positives, for each query that has any
        for ranking, entry in zip(rankings, ground_truth, strict=True):
            is_positive = np.isin(ranking, [*entry[key] for key in keys])
            is_counted = is_positive | ~np.isin(ranking, entry["easy"] + entry["hard"] + entry["junk"])
            if is_positive.any():
                all_ranks.append(np.flatnonzero(is_positive[is_counted]))
        metrics[f"map_{level}"] = compute_mean_percentage([compute_average_precision(x, len(x)) for x in all_ranks])
        for k in (1, 5, 10):
            metrics[f"p{k}_{level}"] = compute_mean_percentage([sum(x < k) / min(k, x[-1] + 1) for x in all_ranks])
    return metrics


# ============================================================================================== 3. Attention


def mass_mask(attention: Tensor, fraction: float) -> Tensor:
    """For each map of (..., h, w), return True at the fewest patches that together hold this fraction of its sum."""
    weights, order = attention.flatten(-2).sort()
    kept = weights.cumsum(dim=-1) > (1 - fraction) * weights.sum(dim=-1, keepdim=True)
    return kept.scatter(-1, order, kept).view_as(attention)


# ============================================================================================== 4. Video segmentation


def propagate(
    target: Tensor, context: Tensor, labels: Tensor, radius: float, k: int, temperature: float = 0.1
) -> Tensor:
    """Label each patch of a frame from its k most similar nearby patches in T context frames.

    Nearby is within `radius` columns and rows, which may be math.inf. The k vote with softmax(cosine / temperature).
    Features are L2-normalized: `target` is (w, h, D), `context` is (w, h, T, D). Labels (w, h, T, C) give (w, h, C).
    Columns come first because frames are wide: a few target columns then need only one slice of the context.
    """
    w, h, T, _ = context.shape
    coordinates = torch.cartesian_prod(torch.arange(w), torch.arange(h)).view(w, h, 2).to(target)
    strips = []
    for x in range(0, w, 4):  # with fewer than 4 columns at a time, the matrix products are inefficient
        strip = slice(x, x + 4)
        window = slice(int(max(x - radius, 0)), int(min(x + 4 + radius, w)))
        cosines = target[strip].flatten(0, 1) @ context[window].flatten(0, 2).T  # (strip patches, window patches · T)
        distances = torch.cdist(coordinates[strip].flatten(0, 1), coordinates[window].flatten(0, 1), p=math.inf)
        cosines.unflatten(1, (-1, T)).masked_fill_(distances[..., None] > radius, -math.inf)
        values, indices = cosines.topk(min(k, cosines.shape[1]))
        weights = (values / temperature).softmax(dim=1)  # (strip patches, k)
        strips.append((weights[..., None] * labels[window].flatten(0, 2)[indices]).sum(dim=1))
    return torch.cat(strips).unflatten(0, (w, h))


def propagate_video_labels(
    frames: Iterator[Tensor], first_labels: Tensor, recent_count: int, radius: float, k: int
) -> Iterator[Tensor]:
    """Given each frame's features (w, h, D) and the first frame's labels (w, h, C), yield each frame's labels.

    The context is the first frame, and the last recent_count frames with their predicted labels.
    """
    first = next(frames), first_labels
    recent: deque = deque(maxlen=recent_count)
    yield first_labels
    for target in frames:
        context, labels = (torch.stack(x, dim=2) for x in zip(first, *recent, strict=True))
        prediction = propagate(target, context, labels, radius, k)
        recent.append((target, prediction))
        yield prediction


def maps_to_labels(maps: Tensor) -> Tensor:
    """Maps (C, H, W) to labels (H, W). The published protocol rescales each to [0, 1], which favors faint objects."""
    minimum = maps.amin(dim=(1, 2), keepdim=True)
    span = maps.amax(dim=(1, 2), keepdim=True) - minimum
    return torch.where(span > 1e-5, (maps - minimum) / span, maps).max(dim=0).indices


def jaccard(prediction: Array, ground_truth: Array) -> float:
    """J: return the intersection over union of two boolean masks (H, W). It is 1 if both are empty."""
    union = np.count_nonzero(prediction | ground_truth)
    return np.count_nonzero(prediction & ground_truth) / union if union else 1.0


def find_boundary(mask: Array) -> Array:
    """Return True at the pixels that differ from their right, lower or lower-right neighbor."""
    padded = np.pad(mask, (0, 1), "edge")
    return (mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:])


def compute_boundary_f_score(prediction: Array, ground_truth: Array) -> float:
    """F: return the harmonic mean of the boundary's precision and recall, with a tolerance of 0.8% of the diagonal."""
    r = math.ceil(0.008 * math.hypot(*ground_truth.shape))
    disc = np.hypot(*np.mgrid[-r : r + 1, -r : r + 1]) <= r

    def compute_matched_fraction(boundary: Array, other: Array) -> float:
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(other, r), disc.shape)
        return (windows[boundary] & disc).any(axis=(1, 2)).mean()

    a, b = find_boundary(prediction), find_boundary(ground_truth)
    if not (a.any() and b.any()):
        return float(a.any() == b.any())
    precision, recall = compute_matched_fraction(a, b), compute_matched_fraction(b, a)
    return 2 * precision * recall / (precision + recall or 1)


def compute_davis_statistics(scores: Array) -> list[float]:
    """Return the mean, recall (fraction above 0.5) and decay (first minus last quarter) of per-frame scores."""
    first, last = (int(fraction * (len(scores) - 1) + 0.5) for fraction in (0.25, 0.75))
    return [scores.mean(), (scores > 0.5).mean(), scores[: first + 1].mean() - scores[last:].mean()]


# ============================================================================================== 5. Dense descriptors

FACETS = ["query", "key", "value", "token"]


def descriptor_maps(model: vit.ViT, images: Tensor, layer: int, facet: str) -> tuple[Tensor, Tensor]:
    """Return each patch's descriptor (B, h, w, D) and saliency (B, h, w).

    A descriptor is block `layer`'s output (the "token" facet), or its query, key or value with the heads concatenated.
    Saliency is model.attention_maps, averaged over the heads, and scaled to a mean of 1 in each image.
    """
    inputs = [model.embed(images)]  # of each block
    for block in model.blocks[:-1]:
        inputs.append(block(inputs[-1]))
    x = inputs[layer]
    block = model.blocks[layer]
    if facet == "token":
        x = block(x)
    else:  # (B, heads, N, d) to (B, N, D)
        x = block.attn.split(block.norm1(x))[FACETS.index(facet)].transpose(1, 2).flatten(2)
    saliency = model.compute_pooled_attention(inputs[-1]).float().mean(dim=1)
    saliency = saliency / saliency.mean(dim=1, keepdim=True)
    shape = model.spec.get_grid_size(images.shape[2]), -1  # h, w
    return x[:, model.patch_token_slice].float().unflatten(1, shape).contiguous(), saliency.unflatten(1, shape)


def compute_log_bins(descriptors: Tensor) -> list[tuple[Tensor, list]]:
    """Give each patch 17 bins: its 3 x 3 neighborhood, and the means of the eight 3 x 3 squares around that.

    For each of these two levels, return a padded map, and the (h, w) window of it that holds each bin.
    """
    h, w, _ = descriptors.shape
    levels = []
    for step in (1, 3):
        means = F.avg_pool2d(descriptors[None].movedim(3, 1), step, 1, step // 2, count_include_pad=False)
        padded = F.pad(means, [step] * 4, "replicate").movedim(1, 3)[0]
        windows = [np.s_[y : y + h, x : x + w] for y, x in product((0, step, 2 * step), repeat=2)]
        levels.append((padded, windows))
    del windows[4]  # the second level's central square, which the first level covers
    return levels


class ImageDescriptors(NamedTuple):
    """The output of descriptor_maps for one image."""

    descriptors: Tensor  # (h, w, D)
    saliency: Tensor  # (h, w)
    use_log_bins: bool
    grid: PatchGrid  # converts between patches and pixels
    name: str
    path: Path
    thumbnail: Image.Image

    def get_bins(self) -> list:
        """Without log-binning, the only bin is the whole map."""
        return compute_log_bins(self.descriptors) if self.use_log_bins else [(self.descriptors, [np.s_[:, :]])]

    def get_descriptors(self) -> Tensor:
        """Return one row per patch. Log-binned rows take 17 times the memory, so they are computed on demand."""
        return torch.cat([x[window] for x, windows in self.get_bins() for window in windows], dim=2).flatten(0, 1)


def split_into_maps(x: Tensor, images: list[ImageDescriptors]) -> list[Tensor]:
    """Split rows (patches of all images, C) into one map (C, h, w) per image."""
    chunks = x.split([image.saliency.numel() for image in images])
    return [chunk.T.unflatten(1, image.saliency.shape) for chunk, image in zip(chunks, images, strict=True)]


# ============================================================================================== 6. Co-segmentation


def fit_kmeans(x: Tensor, k: int, restarts: int = 10) -> Tensor:
    """Return centers (k, D) for a random sample of the rows of x, or fewer if x has fewer than k distinct rows."""
    x = x[torch.randperm(len(x))[:3000]]

    def fit_once() -> Tensor:
        centers = x[torch.randint(len(x), (1,))]
        while len(centers) < k and (costs := torch.cdist(x, centers).amin(dim=1) ** 2).max() > 1e-5:
            centers = torch.cat([centers, x[costs.multinomial(1)]])  # k-means++ prefers distant rows
        for _ in range(100):
            members = F.one_hot(torch.cdist(x, centers).argmin(dim=1)).T.float()  # (centers, rows)
            members = members[members.any(dim=1)]
            previous = centers
            centers = members @ x / members.sum(dim=1, keepdim=True)
            if torch.equal(previous, centers):
                break
        return centers

    return min((fit_once() for _ in range(restarts)), key=lambda centers: torch.cdist(x, centers).amin(dim=1).norm())


def assign_clusters(x: Tensor, k: int, restarts: int = 10) -> Tensor:
    """Run k-means, and return the index of each row's nearest center."""
    return torch.cdist(x, fit_kmeans(x, k, restarts)).argmin(dim=1)


def select_salient_clusters(
    images: list[ImageDescriptors], clusters: Tensor, threshold: float, vote_percentage: float, border_weight: float
) -> Tensor:
    """Given the cluster of every patch, return True where that cluster is salient in vote_percentage of the images.

    The penalty for patches at the image border, and a threshold relative to the best cluster, are not in the paper.
    """
    votes = []  # each image's score for each cluster
    for image, members in zip(images, split_into_maps(F.one_hot(clusters), images), strict=True):  # (clusters, h, w)
        border = torch.ones_like(image.saliency)
        border[1:-1, 1:-1] = 0
        saliency = (image.saliency - 1) / (image.saliency.std(correction=0) + 1e-6)
        patch_scores = saliency - border_weight * (border / border.mean() - 1)  # both terms have mean 0
        means = (patch_scores * members).sum(dim=(1, 2)) / members.sum(dim=(1, 2))
        votes.append(means.nan_to_num(-math.inf))  # NaN if a cluster is absent from this image
    # A cluster's score is a percentile of its votes: the highest value that min_votes images reach. The threshold is
    # a fraction of the best score, because a small object is far more salient than a large one.
    min_votes = math.ceil(vote_percentage * len(images) / 100)
    ranked = torch.stack(votes).sort(dim=0, descending=True).values[:min_votes]
    scores = ranked[ranked.isfinite().any(dim=1)][-1]  # if no cluster is in min_votes images, require fewer
    return (scores > scores.max() - (1 - threshold) * scores.max().abs())[clusters]


def compute_fisher_scores(x: Tensor, is_foreground: Tensor) -> Tensor:
    """Score rows by Fisher's linear discriminant: about 1 at the foreground's mean, and -1 at the background's.

    The vote selects whole clusters. One hyperplane through all the images' descriptors corrects many of its errors,
    and gives each patch a confidence. It is fitted five times, each time to its own previous labels.
    """
    x = x - x.mean(dim=0)
    covariance = x.T @ x / len(x)
    ridge = 0.1 * covariance.trace() * torch.eye(x.shape[1])  # without it, the hyperplane overfits the vote's errors
    inverse = torch.linalg.inv(covariance + ridge)
    for _ in range(5):
        foreground = x[is_foreground].mean(dim=0)
        background = x[~is_foreground].mean(dim=0)
        direction = inverse @ (foreground - background)
        scores = (2 * x - foreground - background) @ direction / ((foreground - background) @ direction)
        scores += 0.4 * (is_foreground.float().mean() - 0.5)  # a prior in favor of the larger class
        is_foreground = scores > 0
    return scores


def compute_segment_logits(
    images: list[ImageDescriptors], cluster_count: int, part_count: int, **vote_options: float
) -> list[Tensor]:
    """For each image of a set, return logits (1 + part_count, h, w): the background, then each part of the object."""
    x = torch.cat([F.normalize(image.get_descriptors()) for image in images])
    is_foreground = select_salient_clusters(images, assign_clusters(x, cluster_count), **vote_options)
    directory = images[0].path.parent
    check_input(is_foreground.any(), f"No foreground was found in {directory}; lower --thresh or --votes_percentage.")
    check_input(not is_foreground.all(), f"No background was found in {directory}; raise --thresh.")
    scores = compute_fisher_scores(x, is_foreground)
    costs = torch.cdist(x, fit_kmeans(x[scores > 0], part_count)) ** 2  # (patches, parts)
    # The nearest part gets the patch's whole score, so the foreground does not depend on part_count. Costs differ by
    # about 0.1; scaled by 20, they are large enough that refine_with_crf overrides them only near a boundary.
    part_logits = scores[:, None] - 20 * (costs - costs.amin(dim=1, keepdim=True))
    return split_into_maps(torch.column_stack([-scores, part_logits]), images)


# Eight directions at each of seven distances.
NEIGHBOR_OFFSETS = [(dy, dx) for r in (1, 2, 3, 5, 8, 12, 17) for dy, dx in product((-r, 0, r), repeat=2) if dy or dx]


def refine_with_crf(logits: Tensor, colors: Tensor, color_sigma: float = 0.08, strength: float = 12) -> Tensor:
    """Run mean-field steps of a CRF, in which each pixel tends to the labels of neighbors with a similar color.

    `logits` is (labels, H, W), and `colors` is (3, H, W) in [0, 1]. This replaces the authors' GrabCut and dense CRF.
    """
    _, H, W = logits.shape
    r = np.max(NEIGHBOR_OFFSETS)

    def get_neighbors(x: Tensor, fill: float) -> list[Tensor]:
        padded = F.pad(x, [r] * 4, value=fill)
        return [padded[:, r + dy : r + dy + H, r + dx : r + dx + W] for dy, dx in NEIGHBOR_OFFSETS]

    distances = torch.stack([((other - colors) ** 2).sum(dim=0) for other in get_neighbors(colors, fill=math.inf)])
    weights = (-distances / (2 * color_sigma**2)).clamp(min=-30).exp()  # (neighbors, H, W)
    weights /= 1 + weights.sum(dim=0)  # with the 1, a pixel that has no similar neighbor keeps its logits
    refined = logits
    for _ in range(10):
        beliefs = get_neighbors(refined.softmax(dim=0), fill=0)
        refined = logits + strength * sum(map(torch.mul, weights, beliefs, strict=True))
    return refined


# Two metrics for parts, from a contingency table: counts[i, j] pixels have true label i and predicted label j.


def compute_nmi(counts: Array) -> float:
    """Return the normalized mutual information: that of the two labelings, divided by their mean entropy."""
    p = torch.tensor(counts / counts.sum())
    a, b, joint = (torch.special.entr(x).sum().item() for x in (p.sum(0), p.sum(1), p))
    return 2 * (a + b - joint) / (a + b) if a + b > 1e-12 else 1.0


def compute_ari(counts: Array) -> float:
    """Return the adjusted Rand index: the pixel pairs that both labelings group, from 0 by chance to 1 at most."""
    a, b, joint, total = ((x * (x - 1.0)).sum() for x in (counts.sum(0), counts.sum(1), counts, counts.sum()))
    expected = a * b / max(total, 1)
    maximum = (a + b) / 2
    return (joint - expected) / (maximum - expected) if maximum > expected else 1.0


# ============================================================================================== 7. Correspondences


def compute_similarity_matrix(a: ImageDescriptors, b: ImageDescriptors) -> Tensor:
    """Return the cosines (patches of a, patches of b).

    The dot product of two binned descriptors is the sum over their bins, and a level's bins are shifted windows of one
    map. So 2 matrix products replace 17.
    """
    products: Any = 0  # (h, w of a, h, w of b)
    for (x, windows_a), (y, windows_b) in zip(a.get_bins(), b.get_bins(), strict=True):
        level_products = torch.inner(x, y)
        for window_a, window_b in zip(windows_a, windows_b, strict=True):
            products += level_products[window_a + window_b]
        del level_products  # on a fine grid it takes half a gigabyte
    norms_a, norms_b = (image.get_descriptors().norm(dim=1) for image in (a, b))
    return products.view(len(norms_a), -1).div_(norms_a[:, None]).div_(norms_b)


def best_buddies(cosines: Tensor) -> tuple[Tensor, Tensor]:
    """From cosines (patches of a, patches of b), return the mutual nearest neighbors i and j, each (pairs,)."""
    best, j = cosines.max(dim=1)
    is_mutual = best == cosines.amax(dim=0)[j]
    return is_mutual.nonzero()[:, 0], j[is_mutual]


def find_correspondences(a: ImageDescriptors, b: ImageDescriptors, count: int, min_saliency: float) -> list[Tensor]:
    """Return points (n, 2) in a and in b: up to `count` salient best buddies, one per cluster for coverage."""
    i, j = best_buddies(compute_similarity_matrix(a, b))
    saliency = torch.stack([a.saliency.take(i), b.saliency.take(j)])
    [kept] = torch.where(saliency.amin(dim=0) > min_saliency)
    if len(kept):
        x = torch.cat([a.descriptors.flatten(0, 1)[i], b.descriptors.flatten(0, 1)[j]], dim=1)[kept]
        clusters = assign_clusters(F.normalize(x), count, restarts=3)
        members = clusters == clusters.unique()[:, None]  # (clusters, kept)
        kept = kept[(members * saliency.mean(dim=0)[kept]).argmax(dim=1)]  # each cluster's most salient pair
    return [a.grid.get_patch_centers(i[kept]), b.grid.get_patch_centers(j[kept])]


def sample_descriptors(image: ImageDescriptors, points: Tensor) -> Tensor:
    """Return the descriptor of the patch nearest to each of the points (n, 2)."""
    size = image.grid.size
    check_input(not (points > 1.1 * torch.tensor(size)).any(), f"A point is outside {image.path}, which is {size} px.")
    distances = (points[:, None] - image.grid.get_patch_centers()).norm(dim=2)  # (n, patches)
    return image.get_descriptors()[distances.argmin(dim=1)]


def transfer_keypoints(descriptors: Tensor, target: ImageDescriptors) -> Tensor:
    """For descriptors (..., D) from other images, return the center (..., 2) of the most similar patch of `target`."""
    return target.grid.get_patch_centers((descriptors @ F.normalize(target.get_descriptors()).T).argmax(dim=-1))


def is_within_pck_threshold(points: Tensor, ground_truth: Tensor, image: ImageDescriptors) -> Tensor:
    """A point is correct if its error is at most a tenth of the image's longer side."""
    return (points - ground_truth).norm(dim=-1) <= 0.1 * max(image.grid.size)


def compute_pck_hits(images: list[ImageDescriptors], keypoints: Tensor) -> list[Metrics]:
    """Transfer keypoints (images, K, 2), which are NaN if hidden, between all ordered pairs of images.

    For each that is visible in both images, return whether it is correct, and whether its unchanged position would be.
    """
    descriptors = torch.stack([*map(sample_descriptors, images, keypoints, strict=True)])  # (images, K, D)
    sizes = torch.tensor([[image.grid.size] for image in images])  # (images, 1, 2)
    is_visible = keypoints[..., 0].isfinite()
    hits = []
    for i, target in enumerate(images):
        is_scored = is_visible & is_visible[i]
        is_scored[i] = False
        predictions = torch.stack([transfer_keypoints(descriptors, target), keypoints * sizes[i] / sizes])
        is_correct = is_within_pck_threshold(predictions, keypoints[i], target)[:, is_scored]  # (2, scored keypoints)
        hits += [{"pck": hit, "pck_same_position": baseline} for hit, baseline in is_correct.T.tolist()]
    return hits


# ============================================================================================== 8. t-SNE
# t-SNE (van der Maaten and Hinton 2008) embeds features in a plane, so that the neighbor distribution there, q, matches
# the one among the features, p. It minimizes KL(p ‖ q) by gradient descent.


def compute_neighbor_probabilities(x: Tensor, perplexity: float) -> tuple[Tensor, Tensor]:
    """For features (n, D), return p over each one's k nearest neighbors, and their indices: both (n, k).

    Each row has its own softmax temperature, found by bisection, at which its entropy is log(perplexity).
    """
    cosines, indices = vit.find_nearest_neighbors(x, x, int(3 * perplexity) + 1)
    log_temperature = torch.zeros(len(x), 1)
    for iteration in range(16):
        p = (cosines[:, 1:] / log_temperature.exp()).softmax(dim=1)  # column 0 is the feature itself
        entropy = torch.special.entr(p).sum(dim=1, keepdim=True)
        log_temperature -= 8 / 2**iteration * (entropy - math.log(perplexity)).sign()
    return p, indices[:, 1:]


def fit_tsne(x: Tensor, perplexity: float, steps: int = 600) -> Tensor:
    """Return points (n, 2) for features (n, D). In the plane, q is w / Σw, where w = 1 / (1 + distance²) for a pair."""
    n = len(x)
    p, indices = compute_neighbor_probabilities(x, min(perplexity, max(n / 3, 1)))
    x = F.normalize(x) - F.normalize(x).mean(dim=0)
    y = x @ compute_pca(x)[1][:, :2]  # initializing by PCA preserves the global layout
    y = 1e-4 * y / (y.std() + 1e-12)
    velocity = torch.zeros_like(y)
    for step in vit.track_progress(range(steps), "t-SNE"):
        offsets = y[:, None] - y[indices]  # (n, k, 2)
        # The paper's p for a pair is (p(j | i) + p(i | j)) / 2n, so each conditional term acts on both points.
        forces = (p / (1 + offsets.square().sum(dim=2)))[..., None] * offsets / (2 * n)
        attraction = forces.sum(dim=1).index_add(0, indices.flatten(), -forces.flatten(0, 1))

        sample = y[torch.randperm(n)[:2000]]  # all pairs repel; a random sample estimates that well
        repulsion = []
        total: Any = -len(sample)  # Σw, without the pairs of a point with itself
        for chunk in y.split(256):  # chunks fit in the CPU's cache
            w = torch.cdist(chunk, sample).square_().add_(1).reciprocal_()  # (256, sample)
            total += w.sum()
            w.square_()
            repulsion.append(w.sum(dim=1, keepdim=True) * chunk - w @ sample)  # Σ_j w²·(y_i - y_j)

        exaggeration = 12 if step < steps / 4 else 1  # stronger attraction at first keeps clusters from splitting
        gradient = exaggeration * attraction - torch.cat(repulsion) / total
        velocity = 0.8 * velocity - n / exaggeration * gradient  # momentum, and a learning rate of n / exaggeration
        y = y + velocity
    return y


# ============================================================================================== Appendix
# ---------------------------------------------------------------------------------------------- A. Backbone and files

ImagePaths = dict[str, Path]  # by image name
Size = Sequence[int]  # (width, height), in pixels


@dataclass
class EvalConfig(vit.DeviceConfig):
    data_path: str | None = cli_field(None, "an image or a directory; default: synthetic scenes")
    pretrained_weights: str | None = cli_field(None, "a checkpoint, output directory, name or random; default: DINO's")
    arch: str | None = cli_field(None, "such as vit_base or resnet50; default: that of the weights, or vit_small")
    patch_size: int | None = cli_field(None, "in pixels; default: that of the weights, or 16", low=1, high=224)
    image_size: int | None = cli_field(None, "in pixels; the default depends on the command", low=1, high=4096)
    precision: str = cli_field("fp32", "auto: 16 bits if supported", choices=["auto", "fp32", "bf16", "fp16"])


@dataclass
class FeatureConfig(EvalConfig):
    batch_size_per_gpu: int = cli_field(16, "images per forward pass in each process", low=1)


@dataclass
class PatchGridConfig(EvalConfig):
    stride: int | None = cli_field(None, "patch stride, in pixels; a smaller one gives a finer grid", low=1)


BACKBONE_FLAGS = "pretrained_weights", "arch", "patch_size", "image_size"


def check_flags_unset(cfg: EvalConfig, names: Iterable[str], condition: str) -> None:
    """Reject flags that would be recorded beside a score that they did not affect."""
    for name in names:
        check_input(not (value := getattr(cfg, name, None)), f"--{name} is {value}, but must be unset {condition}.")


class FrozenBackbone:
    """A pretrained model, with the input size, batch size, device and precision at which to run it."""

    def __init__(self, cfg: EvalConfig, runtime: Runtime, output: OutputDirectory, base_size: int = 224) -> None:
        """base_size is the command's default image size for a model that was trained at 224 px."""
        arch = cfg.arch or "vit_small"
        patch_size = cfg.patch_size or 16
        released_name = f"dino_vit{arch[4:5]}{patch_size}" if arch in vit.VITS else f"dino_{arch}"  # e.g. dino_vits16
        weights = output.metadata["pretrained_weights"] = cfg.pretrained_weights or released_name
        spec_fields = {key: value for key, value in vars(cfg).items() if key in ("arch", "patch_size") and value}
        if weights == "random":
            spec_fields["stride"] = patch_size
        model = vit.load_backbone(cfg.pretrained_checkpoint or weights, **spec_fields)
        print_rank_zero(f"Device: {vit.WORLD_SIZE} x {runtime.device.type} in {runtime.precision}")
        print_rank_zero(f"Model: {model.spec.arch}, from {weights}")

        if isinstance(cfg, PatchGridConfig | CopyDetectionConfig):
            check_input(isinstance(model, vit.ViT), f"--arch is {model.spec.arch}, but this command requires a ViT.")
        if isinstance(model, vit.ViT):
            model.set_stride(getattr(cfg, "stride", None) or model.spec.stride)
            for name, limit in ("layer", len(model.blocks) - 1), ("n_last_blocks", len(model.blocks)):
                value = getattr(cfg, name, None) or 0
                check_input(value <= limit, f"--{name} is {value}, but must be at most {limit} for this model.")

        self.model = model.requires_grad_(False).to(runtime.device)
        self.forward_function: Callable = model  # a command may replace this with another function of images
        self.runtime = runtime
        self.image_size = cfg.image_size or round(base_size * model.spec.default_image_size / 224)
        self.batch_size = getattr(cfg, "batch_size_per_gpu", 1)
        self.skipped_files = output.skipped_files
        vit.check_image_size(model.spec, self.image_size, self.image_size)

    def __call__(self, images: Tensor) -> Any:
        """Normalize uint8 images (B, 3, H, W), and apply self.forward_function."""
        vit.check_image_size(self.model.spec, *images.shape[2:])
        with self.runtime.autocast():
            return self.forward_function(vit.normalize(images.to(self.runtime.device) / 255))

    def iterate_features(self, items: Sequence, load: Callable) -> Iterator[tuple[Tensor, list]]:
        """Collective: yield the features of each global batch, and its indices into `items`.

        load(item) returns a PIL image, or None to skip the item. Threads decode ahead of the forward passes.
        """
        n = self.batch_size
        indices = range(len(items))
        shards = [indices[start + n * vit.RANK :][:n] for start in indices[:: n * vit.WORLD_SIZE]]
        with ThreadPoolExecutor(self.runtime.worker_count or 1) as executor:
            decoded = executor.map(load, (items[i] for shard in shards for i in shard), buffersize=2 * n)
            for shard in vit.track_progress(shards, "Batches"):
                images = {i: TF.pil_to_tensor(image) for i in shard if (image := next(decoded))}
                groups = groupby(images.values(), Tensor.size)  # only images of equal size can be stacked
                features = [self(torch.stack(list(group))).float().cpu() for _, group in groups]
                if batch_indices := vit.all_gather_list(list(images)):  # all ranks skip an empty batch together
                    yield torch.cat(vit.all_gather_list(features)), batch_indices

    def extract_features(
        self, items: Sequence, load: Callable | None = None, strict: bool = False
    ) -> tuple[Tensor, list[int]]:
        """Return the features (n, D) of the readable items, and their indices. `load` defaults to the center crop.

        With `strict`, an unreadable image is an error: a benchmark's score is not comparable without all its images.
        """
        load = load or partial(load_center_crop, size=self.image_size)
        if not strict:
            load = partial(vit.try_load_image, skipped_files=self.skipped_files, load=load)
        indices: list[int] = []
        for batch, batch_indices in self.iterate_features(items, load):
            if not indices:  # torch.cat would double the memory, which is 2 GB for ImageNet
                features = batch.new_empty(len(items), batch.shape[1])
            features[len(indices) :][: len(batch)] = batch
            indices += batch_indices
        check_input(indices, f"None of the {len(items):,} images can be read, starting with {items[0]}.")
        features = features[: len(indices)]
        check_input(features.sum().isfinite(), "The features are not finite; check the weights and --precision.")
        return features, indices

    def compute_checksum(self) -> float:
        return sum(weight.cpu().double().abs().sum().item() for weight in self.model.parameters())

    def load_resized_image(self, source: Any) -> Image.Image:
        """Load a whole image with its aspect ratio, resized to about image_size² pixels in whole patches."""
        spec = self.model.spec
        image = vit.open_image(source, 2 * self.image_size)
        size = np.array(image.size) * self.image_size / math.sqrt(image.width * image.height)
        stride_counts = ((size - spec.patch_size) / spec.stride).round().clip(min=0)
        return image.resize((spec.patch_size + spec.stride * stride_counts).astype(int).tolist())


def load_center_crop(source: Any, size: int) -> Image.Image:
    """The standard evaluation view: for size 224, resize the shorter side to 256, and crop the central 224 x 224."""
    image = vit.open_image(source, 2 * size)
    original = np.array(image.size)
    resized = size * 256 // 224 * original // min(original)
    corner = np.round((resized - size) / 2)
    box = np.array([corner, corner + size]) * original / resized  # resizing only this box bounds a panorama's memory
    return image.resize((size, size), box=tuple(box.flat))  # bicubic


def load_random_crop(source: Any, size: int, seed: int, lock: Any = Lock()) -> Image.Image:  # noqa: B008
    """The training view of the linear probe: a random resized crop, with a random horizontal flip."""
    image = vit.open_image(source, 4 * size)
    with lock:  # torchvision uses the global generator, which all threads share
        torch.default_generator.manual_seed(seed)
        box = RandomResizedCrop.get_params(image, scale=[0.08, 1], ratio=[3 / 4, 4 / 3])
        is_flipped = torch.rand(()) < 0.5
    image = TF.resized_crop(image, *box, [size, size])
    return TF.hflip(image) if is_flipped else image


def list_image_paths(root: Any, skipped_files: set[str] | None = None) -> list[Path]:
    """List the images under `root`, with frame2 before frame10. Given skipped_files, list only the readable ones."""
    paths, summary = vit.list_images(Path(root))
    if summary != "none":
        print_rank_zero(f"Skipped in {root}: {summary}")
    if skipped_files is not None:
        paths = vit.filter_readable(paths, paths, skipped_files)
    paths.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path))
    return list(map(Path, paths))


def list_images_by_name(root: Any, skipped_files: set[str] | None = None) -> ImagePaths:
    """Key the result of list_image_paths by the path relative to `root`, without the extension."""
    paths = list_image_paths(root, skipped_files)
    if Path(root).is_file():
        return {path.stem: path for path in paths}
    names = {path: path.relative_to(root).with_suffix("").as_posix() for path in paths}
    # A name keeps its extension if it would be ambiguous, as with a.jpg, a.png and a.png.jpg.
    counts = Counter(name + suffix for path, name in names.items() for suffix in ("", path.suffix))
    return {name if counts[name] == 1 else name + path.suffix: path for path, name in names.items()}


def group_by_directory(paths: ImagePaths) -> dict[str, ImagePaths]:
    groups: dict = defaultdict(dict)
    for name, path in paths.items():
        groups[name.rpartition("/")[0]][name] = path
    return groups


def format_csv(rows: Iterable[Iterable]) -> str:
    """Strings that start like a formula get a leading apostrophe, so that a spreadsheet does not execute them."""
    buffer = io.StringIO()
    for row in rows:
        csv.writer(buffer).writerow(re.sub(r"^(?=[=+@\t\r-])", "'", x) if isinstance(x, str) else x for x in row)
    return buffer.getvalue()


def compute_mean_percentage(fractions: Any) -> float | None:
    """`fractions` is a number or a list. An empty list gives None."""
    return round(100 * float(np.mean(fractions)), 3) if np.size(fractions) else None


def average_metrics(records: list[Metrics]) -> Metrics:
    """Return the mean of each key, as a percentage."""
    return {key: compute_mean_percentage([record[key] for record in records]) for key in records[0]} if records else {}


# ---------------------------------------------------------------------------------------------- B. Masks and figures


class PatchGrid(NamedTuple):
    """The patch centers in the original image. Patches may overlap, and may not reach the right and bottom edges."""

    xs: Tensor  # (w,) in pixels
    ys: Tensor  # (h,)
    size: Size  # of the image

    def get_patch_centers(self, indices: Any = ...) -> Tensor:
        """Return the centers (n, 2) of the patches with these row-major indices (default: all)."""
        return torch.cartesian_prod(self.ys, self.xs).flip(1)[indices]

    def upsample_maps(self, maps: Tensor, size: Size) -> Tensor:
        """Interpolate maps (..., h, w) bilinearly between the patch centers, to cover the image resized to `size`."""

        def build_weights(centers: Tensor, old_length: int, new_length: int) -> Tensor:  # (new_length, patches)
            indices = np.arange(len(centers))
            positions = np.interp(np.arange(0.5, new_length) * old_length / new_length, centers, indices)
            return torch.tensor(1 - abs(positions[:, None] - indices)).relu().float()

        x_weights, y_weights = map(build_weights, (self.xs, self.ys), self.size, size, strict=True)
        return y_weights @ maps @ x_weights.T


def build_patch_grid(spec: vit.BackboneConfig, size: Size, input_size: Size) -> PatchGrid:
    """Return the grid of an image of `size` that is resized to input_size for the model."""
    xs, ys = (
        (torch.arange(spec.get_grid_size(input_length)) * spec.stride + spec.patch_size / 2) * length / input_length
        for length, input_length in zip(size, input_size, strict=True)
    )
    return PatchGrid(xs, ys, size)


def get_resized_size(size: Size, shorter_side: int, min_size: int = 1) -> list[int]:
    """Scale `size` to this shorter side, or further if the longer side would exceed 4 x shorter_side."""
    reference = max(min(size), max(size) / 4)
    return [max(int(length * shorter_side / reference), min_size) for length in size]


def make_thumbnail(image: Image.Image) -> Image.Image:
    return image.resize(get_resized_size(image.size, 320), reducing_gap=2)


def forward_image(backbone: FrozenBackbone, path: Path, resample: Resampling) -> tuple:
    """Return the backbone's output for a batch of one whole image, the image's PatchGrid, and its thumbnail."""
    spec = backbone.model.spec
    image = vit.open_image(path)
    size = get_resized_size(image.size, backbone.image_size, spec.patch_size)
    result = backbone(TF.pil_to_tensor(image.resize(size, resample))[None])
    return result, build_patch_grid(spec, image.size, size), make_thumbnail(image)


def shorten_path(path: Path, output: OutputDirectory) -> str:
    """Return "directory/name" as an ASCII caption that fits above a thumbnail."""
    name = f"{path.parent.name}/{path.name}"
    return vit.to_ascii_labels([name if len(name) < 27 else f"{name[:12]}...{name[-11:]}"], output)[0]


def make_image_tile(output: OutputDirectory, caption: str, path: Path, box: Any = None) -> tuple:
    """Return a tile for vit.draw_image_grid: the image or its crop to `box`, under `caption` and the file name."""
    image = vit.open_image(path).crop(box) if box else vit.open_image(path, 240)
    return f"{caption}\n{shorten_path(path, output)}", ImageOps.pad(image, (300, 240), color="white")


# Label 0 is the background. Mask files have PASCAL VOC's palette, as in DAVIS; figures have brighter colors.
VOC_PALETTE = [sum((i >> (3 * j + c) & 1) << (7 - j) for j in range(3)) for i in range(256) for c in range(3)]
OVERLAY_COLORS = [
    "#ff3b30", "#00c8ff", "#ffd60a", "#30e060", "#c060ff", "#ff9500", "#ff7ac8", "#2060ff", "#a0f0e0", "#a07040",
]  # fmt: skip
OVERLAY_PALETTE = [0, 0, 0] + [*ImageColor.getrgb(OVERLAY_COLORS[i % len(OVERLAY_COLORS)]) for i in range(255)]


def to_palette_image(labels: Array, palette: list[int] = VOC_PALETTE) -> Image.Image:
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(palette)
    return image


def resize_labels(labels: Array, size: Size) -> Array:
    return np.asarray(to_palette_image(labels).resize(list(size), Resampling.NEAREST))


def find_uniform_gray_levels(levels: Array) -> Array:
    """Return the gray levels that fill some 3 x 3 square. Antialiased edges, JPEG noise and speckles do not."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(levels, 1, "edge"), levels.shape)  # (3, 3, H, W)
    return np.unique(levels[(windows == levels).all(axis=(0, 1))])


def read_mask(path: Path, size: Size | None = None) -> Array:
    """Return each pixel's label, where 0 is the background. docs/eval.md describes the three encodings."""
    with vit.open_image_file(path) as file:
        mask = ImageOps.exif_transpose(file)
    check_input(size in (None, mask.size), f"The mask {path} is {mask.size} px; expected {size}.")
    rgba = np.array(mask.convert("RGBA"))
    colors = rgba @ [65536, 256, 1, 0]
    alpha = rgba[..., 3]
    levels = np.array(mask if mask.mode[0] in "IF" else mask.convert("L"))
    has_color = (colors % 0x010101).any()  # the grays are the multiples of 0x010101

    # 1. A color palette, as in the benchmarks, unless an index other than 0 is the black one. 255 is "void".
    has_palette = mask.mode == "P" and (has_color or (mask.getpalette() or [])[:24] == VOC_PALETTE[:24])
    if has_palette and (levels.all() or not levels[np.array(mask) == 0].any()):
        return np.array(mask) % 255

    is_background = (alpha <= alpha.max() / 2) | (colors == 0x440154)  # transparent, or plt.imsave's color for 0
    if is_background.any():  # then black is a label like any other
        levels = np.where(is_background, 0, levels.clip(min=1))
    values, counts = np.unique(levels, return_counts=True)
    maximum = values[-1]
    uniform = find_uniform_gray_levels(levels)
    has_label_ids = maximum < 64 and not has_color and file.format != "JPEG"
    is_discrete = has_label_ids or len(values) <= max(len(uniform), 2) or len(values) == 3 and counts.min() >= 9
    hint = "save it as a PNG with a color palette whose index 0 is black."

    if not is_discrete:  # 2. One object: every uniform area is dark or light, within a margin if the noise is heavy.
        margin = 0.15 * maximum if len(values) > 16 else 0
        is_binary = ((uniform <= margin) | (uniform >= maximum - margin)).all() and (uniform > maximum / 2).any()
        check_input(is_binary, f"{path} has soft edges, speckles or JPEG noise, and is not light on dark; {hint}")
        return (levels > maximum / 2).astype(np.uint8)

    # 3. Each gray level is a label, and white is label 1.
    has_white = maximum in (255, 65535)
    check_input(len(values) == 1 or values[0] == 0, f"{path} has no black, so its background is ambiguous; {hint}")
    check_input(len(np.unique(colors * ~is_background)) <= len(values), f"{path} has colors of equal luma; {hint}")
    check_input(not has_white or values[values > 0][0] >= 64, f"In {path}, white may be a label or void; {hint}")
    return np.where(has_white & (levels == maximum), 1, levels)


def draw_mask(image: Image.Image, labels: Array) -> Image.Image:
    """Tint and outline each object, and darken the background."""
    mask = to_palette_image(labels, OVERLAY_PALETTE).resize(image.size, Resampling.NEAREST)
    overlay = Image.blend(image, mask.convert("RGB"), 0.4)
    boundary = find_boundary(np.asarray(mask))
    overlay.paste("white", Image.fromarray(boundary | np.roll(boundary, 1, axis=(0, 1))))  # two pixels wide
    return overlay


def save_animation(output: OutputDirectory, name: str, frames: Iterator[Image.Image], fps: float) -> None:
    """Write a GIF. Pillow encodes the frames as they arrive, so the video is never in memory."""
    first = next(frames).quantize(method=Image.Quantize.FASTOCTREE)  # several times faster than the default
    others = (ImageOps.pad(frame, first.size).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    first.save(output.claim_path(name), append_images=others, duration=1000 / fps, loop=0, optimize=False)


# ----------------------------------------------------------------------------------- C. features, knn, linear, predict


def run_features(cfg: FeatureConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Save one feature vector per image in features.npz."""
    backbone = FrozenBackbone(cfg, runtime, output)
    paths = list_image_paths(resolve_data_path(cfg, output))
    features, indices = backbone.extract_features(paths, backbone.load_resized_image)
    if vit.RANK == 0:
        np.savez(output.claim_path("features.npz"), features=features, paths=np.array(paths, dtype=str)[indices])
    return {"images": len(features), "width": features.shape[1]}


@dataclass
class LabeledDataConfig(FeatureConfig):
    labels_per_class: int | None = cli_field(None, "training images per class; default: all, or 20 scenes", low=1)


def load_labeled_dataset(cfg: LabeledDataConfig, output: OutputDirectory) -> vit.DatasetSplits:
    """List the splits. Their images are decoded later, by FrozenBackbone."""
    labels_per_class = cfg.labels_per_class or (None if cfg.data_path else 20)
    data = vit.load_dataset(cfg.data_path, 1, cache_gb=0, labels_per_class=labels_per_class, require_labels=True)
    output.register_dataset(data)
    return data


def check_class_coverage(dataset: vit.ImageDataset, readable_indices: list[int], class_names: list[str]) -> None:
    """A class with no readable training image could never be predicted."""
    missing = [class_names[label] for label in np.setdiff1d(dataset.labels, dataset.labels[readable_indices])]
    check_input(not missing, f"These classes have no readable training image: {vit.format_names(missing)}.")


def extract_labeled_features(
    backbone: FrozenBackbone, dataset: vit.ImageDataset, class_names: list[str]
) -> tuple[Tensor, Tensor]:
    """Return the features and the labels of the dataset's readable images."""
    features, indices = backbone.extract_features(dataset.sources)
    if dataset.is_train:
        check_class_coverage(dataset, indices, class_names)
    return features, dataset.labels[indices]


def report_accuracy(output: OutputDirectory, logits: Tensor, labels: Tensor, class_names: list[str]) -> Metrics:
    """Write classes.json and confusion.png, and return the top-1 accuracy with its baseline."""
    top1 = vit.report_class_accuracy(output, logits.argmax(dim=1), labels, class_names)
    return {"top1": top1, "top1_commonest_class": vit.compute_majority_baseline(labels)}


@dataclass
class KnnConfig(LabeledDataConfig):
    nb_knn: tuple[int, ...] = cli_field((10, 20, 100, 200), "values of k; top1 is for 20, or else the first", low=1)
    temperature: float = cli_field(0.07, "temperature of the softmax that weights the neighbors' votes", low=1e-3)
    dump_features: str | None = cli_field(None, "a directory in which to save the features and labels")
    load_features: str | None = cli_field(None, "a directory from which to load them, instead of running a model")


FEATURE_DUMP_FILENAMES = ["trainfeat.pth", "testfeat.pth", "trainlabels.pth", "testlabels.pth"]  # the authors' names


def run_knn(cfg: KnnConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Measure k-NN accuracy on class directories: the nearest training images vote for each held-out image."""
    dump_paths = [Path(cfg.dump_features, name) for name in FEATURE_DUMP_FILENAMES if cfg.dump_features]
    check_input(not any(map(Path.exists, dump_paths)), f"--dump_features {cfg.dump_features} already has features.")
    if cfg.load_features:
        check_flags_unset(cfg, [*BACKBONE_FLAGS, "data_path", "labels_per_class"], "with --load_features")
        output.metadata = {"load_features": cfg.load_features}
        tensors = (vit.load_torch_file(Path(cfg.load_features, name), Tensor) for name in FEATURE_DUMP_FILENAMES)
        bank, queries, bank_labels, labels = tensors
        class_names = [f"class {i}" for i in range(max(bank_labels.max(), labels.max()) + 1)]
    else:
        backbone = FrozenBackbone(cfg, runtime, output)
        data = load_labeled_dataset(cfg, output)
        class_names = data.class_names
        queries, labels = extract_labeled_features(backbone, data.val, class_names)
        bank, bank_labels = extract_labeled_features(backbone, data.train, class_names)
    if vit.RANK == 0:
        for path, tensor in zip(dump_paths, [bank, queries, bank_labels, labels], strict=False):
            vit.write_atomic(path, tensor)

    all_votes = vit.compute_knn_votes(bank, bank_labels, queries.to(runtime.device), cfg.nb_knn, cfg.temperature)
    logits = {k: votes.log() for k, votes in zip(cfg.nb_knn, all_votes, strict=True)}  # -inf for a class with no vote
    by_k = {k: compute_topk_accuracy(logits[k], labels) for k in logits}
    k = 20 if 20 in by_k else cfg.nb_knn[0]
    return by_k[k] | report_accuracy(output, logits[k], labels, class_names) | {"by_k": by_k}


LINEAR_KEY_PREFIX = "module.linear."  # as in the authors' files
PROBE_FLAGS = *BACKBONE_FLAGS, "n_last_blocks", "avgpool_patchtokens"  # stored in linear.pth


def read_linear_weights(path: str | None) -> vit.Checkpoint:
    """Load --linear_weights: a file, or a directory that contains linear.pth. Return {} if it is unset."""
    return vit.load_torch_file(Path(path, "linear.pth") if Path(path).is_dir() else path) if path else {}


@dataclass
class ProbeConfig(FeatureConfig):
    linear_weights: str | None = cli_field(None, "a trained linear.pth, or a released classifier", is_common=True)
    n_last_blocks: int = cli_field(4, "number of final ViT blocks that feed the linear layer; for ViT-B, 1", low=1)
    avgpool_patchtokens: bool = cli_field(False, "append the mean of the last patch tokens, as for ViT-B")

    @staticmethod
    def apply_presets(defaults: vit.ConfigDict, cfg: Mapping) -> None:
        """The flags with which --linear_weights was trained are the defaults."""
        flags = read_linear_weights(cfg["linear_weights"]).get("flags", {})
        defaults.update({key: flags[key] for key in PROBE_FLAGS if key in flags})


def use_probe_features(backbone: FrozenBackbone, cfg: ProbeConfig) -> None:
    """Make `backbone` return extract_probe_features, and check that any --linear_weights were trained on it."""
    options: dict = dict(block_count=cfg.n_last_blocks, add_patch_mean=cfg.avgpool_patchtokens)
    backbone.forward_function = partial(extract_probe_features, backbone.model, **options)
    checksum = backbone.compute_checksum()
    message = f"--linear_weights {cfg.linear_weights} was trained on other weights than --pretrained_weights."
    check_input(math.isclose(read_linear_weights(cfg.linear_weights).get("fingerprint", checksum), checksum), message)


def load_linear_classifier(path: str, width: int, class_names: list[str]) -> nn.Linear:
    """Load --linear_weights, and check that it was trained on these classes."""
    saved = read_linear_weights(path)
    check_input(saved.get("classes", class_names) == class_names, f"--linear_weights {path} is for other classes.")
    classifier = nn.Linear(width, len(class_names))
    with wrap_errors(f"--linear_weights {path} is not for {width} features and {len(class_names)} classes"):
        classifier.load_state_dict({key.removeprefix(LINEAR_KEY_PREFIX): x for key, x in saved["state_dict"].items()})
    return classifier


@dataclass
class LinearConfig(ProbeConfig, LabeledDataConfig):
    preset: str = cli_field("quick", "quick: extract features once; paper: as published", choices=["quick", "paper"])
    penalty: float = cli_field(1.0, "quick preset: weight of the L2 penalty |W|²/2, relative to the summed loss")
    epochs: int = cli_field(100, "passes over the training set", low=1)
    lr: float = cli_field(1e-3, "paper preset: learning rate for a global batch size of 256; scaled linearly")
    batch_size_per_gpu: int = cli_field(128, "images per step in each process", low=1)


def train_linear_probe(
    cfg: LinearConfig,
    output: OutputDirectory,
    backbone: FrozenBackbone,
    classifier: nn.Linear,
    data: vit.DatasetSplits,
    evaluate: Callable,
) -> list[float]:
    """Train by SGD on new crops in every epoch, and return each epoch's top-1 accuracy, as given by evaluate().

    The ranks share the backbone's work, and then all take the same step on the global batch.
    """
    optimizer = torch.optim.SGD(classifier.parameters(), momentum=0.9)
    history = []
    if (progress_path := output.path / "progress.pth").exists():
        saved = vit.load_torch_file(progress_path)
        classifier.load_state_dict(saved["classifier"])
        optimizer.load_state_dict(saved["optimizer"])
        history = saved["log"]
    print_rank_zero(f"To resume, add: --output_dir {output.path}")

    def load(item: tuple) -> Image.Image | None:
        source, seed = item
        load_crop = partial(load_random_crop, size=backbone.image_size, seed=seed)
        return vit.try_load_image(source, output.skipped_files, load_crop)

    peak_lr = cfg.lr * cfg.batch_size_per_gpu * vit.WORLD_SIZE / 256
    device = backbone.runtime.device
    for epoch in range(len(history), cfg.epochs):
        optimizer.param_groups[0]["lr"] = peak_lr * (1 + math.cos(math.pi * epoch / cfg.epochs)) / 2
        rng = np.random.default_rng([cfg.seed, epoch])
        order = rng.permutation(len(data.train))
        items = [(data.train.sources[i], int(rng.integers(2**32))) for i in order]
        readable_indices = []
        for features, indices in backbone.iterate_features(items, load):
            labels = data.train.labels[order[indices]]
            optimizer.zero_grad()
            F.cross_entropy(classifier(features.to(device)), labels.to(device)).backward()
            optimizer.step()
            readable_indices += order[indices].tolist()

        check_class_coverage(data.train, readable_indices, data.class_names)
        check_input(classifier.weight.isfinite().all(), f"Training diverged with --lr {cfg.lr}; use a lower one.")
        history.append(evaluate()["top1"])
        print_rank_zero(f"Epoch {epoch + 1} of {cfg.epochs}: top1 {history[-1]}")
        progress = dict(classifier=classifier.state_dict(), optimizer=optimizer.state_dict(), log=history)
        output.save_file("progress.pth", progress)
    return history


def run_linear(cfg: LinearConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Measure linear-probe accuracy on class directories, and save the linear classifier for `predict`."""
    backbone = FrozenBackbone(cfg, runtime, output)
    use_probe_features(backbone, cfg)
    data = load_labeled_dataset(cfg, output)
    class_names = data.class_names
    val_features, labels = extract_labeled_features(backbone, data.val, class_names)

    def predict_logits() -> Tensor:
        return classifier(val_features.to(classifier.weight)).cpu()

    metrics = {}
    if cfg.linear_weights:
        classifier = load_linear_classifier(cfg.linear_weights, val_features.shape[1], class_names)
    else:
        classifier = nn.Linear(val_features.shape[1], len(class_names), device=runtime.device)
        nn.init.normal_(classifier.weight, std=0.01)
        nn.init.zeros_(classifier.bias)
        if cfg.preset == "paper":  # the authors report the best epoch, although that selects on the held-out images
            history = train_linear_probe(
                cfg, output, backbone, classifier, data, lambda: compute_topk_accuracy(predict_logits(), labels)
            )
            metrics["top1_best_epoch"] = max(history)
        else:
            features, train_labels = extract_labeled_features(backbone, data.train, class_names)
            fit_logistic_regression(classifier, features, train_labels, cfg.penalty, cfg.epochs)

    flags = {key: getattr(cfg, key) for key in PROBE_FLAGS}
    if cfg.pretrained_checkpoint and cfg.pretrained_weights not in vit.PRETRAINED_URLS:
        flags["pretrained_weights"] = str(cfg.pretrained_checkpoint["path"].resolve())  # valid from any directory
    saved = {"format": 1, "classes": class_names, "flags": flags, "fingerprint": backbone.compute_checksum()}
    output.save_file("linear.pth", saved | {"state_dict": classifier.state_dict(prefix=LINEAR_KEY_PREFIX)})
    logits = predict_logits()
    return compute_topk_accuracy(logits, labels) | report_accuracy(output, logits, labels, class_names) | metrics


@dataclass
class PredictConfig(ProbeConfig):
    examples: str | None = cli_field(None, "labeled images, one directory per class; needs no training", is_common=True)


# The next three functions return probabilities (images, classes) and the class names.


def predict_with_knn(backbone: FrozenBackbone, paths: list[Path], examples: Path, output: OutputDirectory) -> tuple:
    """A class's probability is its fraction of the weighted votes of the 20 nearest examples."""
    samples, _, summary = vit.read_image_directory(examples)
    output.skipped_files.update(path for path, name in samples if not name)
    class_names = sorted({name for _, name in samples if name})
    check_input(len(class_names) > 1, f"--examples {examples} must have at least 2 class directories ({summary}).")
    dataset = vit.ImageDataset([(path, class_names.index(name)) for path, name in samples if name], 1, is_train=True)
    bank, labels = extract_labeled_features(backbone, dataset, class_names)
    print_rank_zero(
        f"Examples: {len(bank):,} of {len(class_names):,} classes: {vit.format_names(class_names)} ({summary})"
    )
    output.report_train_overlap("labelled", dataset.sources, list(map(str, paths)))
    queries, _ = backbone.extract_features(paths, strict=True)
    [votes] = vit.compute_knn_votes(bank, labels, queries.to(backbone.runtime.device), [20])
    return votes, class_names


def predict_with_probe(backbone: FrozenBackbone, paths: list[Path], linear_weights: str) -> tuple:
    class_names = read_linear_weights(linear_weights).get("classes", [])
    check_input(class_names, f"--linear_weights {linear_weights} has no class names; expected a linear.pth.")
    features, _ = backbone.extract_features(paths, strict=True)
    classifier = load_linear_classifier(linear_weights, features.shape[1], class_names)
    return classifier(features).softmax(dim=1), class_names


def predict_with_classifier(backbone: FrozenBackbone, paths: list[Path], cfg: PredictConfig) -> tuple:
    """Repeat the evaluation in vit.train, with its two resizing steps, so that the accuracy is that run's own."""
    checkpoint = cfg.pretrained_checkpoint
    classifier = vit.build_classifier(backbone.model, len(checkpoint["classes"])).to(backbone.runtime.device)
    classifier.load_state_dict(checkpoint["state"]["model"])
    size = cfg.image_size or checkpoint["settings"]["--image_size"]
    resolution = 2 * size if cfg.image_size else checkpoint.get("stored_side") or 2 * size
    dataset = vit.ImageDataset([(path, 0) for path in paths], resolution)

    def predict_logits(batch: vit.ImageBatch) -> Tensor:
        images = vit.normalize(vit.center_crop(batch, size))
        with backbone.runtime.autocast():
            return classifier(images)

    logits, _ = backbone.runtime.run_inference(predict_logits, dataset, batch_size=backbone.batch_size)
    check_input(len(logits) == len(paths), f"An image in --data_path {cfg.data_path} became unreadable.")
    return logits.float().softmax(dim=1), checkpoint["classes"]


def run_predict(cfg: PredictConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Label new images: by k-NN on --examples, with a vit.py run as --pretrained_weights, or with --linear_weights."""
    has_classifier = cfg.pretrained_checkpoint.get("settings", {}).get("the script") == "vit"
    message = "The classes are unknown; pass --examples, --linear_weights, or a vit.py run as --pretrained_weights."
    check_input(cfg.examples or cfg.linear_weights or has_classifier or not cfg.data_path, message)
    if cfg.examples:
        check_flags_unset(cfg, ["linear_weights"], "with --examples")
    backbone = FrozenBackbone(cfg, runtime, output)
    root = resolve_data_path(cfg, output)
    paths = list_image_paths(root, output.skipped_files)
    if cfg.linear_weights:
        use_probe_features(backbone, cfg)
        probabilities, class_names = predict_with_probe(backbone, paths, cfg.linear_weights)
    elif has_classifier and not cfg.examples:
        probabilities, class_names = predict_with_classifier(backbone, paths, cfg)
    else:
        examples = Path(cfg.examples or output.path / "demo/examples")
        probabilities, class_names = predict_with_knn(backbone, paths, examples, output)

    confidences, predictions = probabilities.max(dim=1)
    rows = [[str(path), class_names[predictions[i]], round(confidences[i].item(), 4)] for i, path in enumerate(paths)]
    output.save_file("predictions.csv", format_csv([["file", "label", "probability"], *rows]))
    names = vit.to_ascii_labels(class_names, output)
    tiles = [
        make_image_tile(output, f"{names[predictions[i]][:18]}, p = {confidences[i]:.2f}", paths[i])
        for i in confidences.argsort(stable=True)[:48]
    ]
    output.save_file("predictions.png", vit.draw_image_grid(tiles, 6, height=240))
    metrics = {"images": len(paths), "unsure": int((confidences < 0.8).sum())}

    # If every image is under a directory of `root` that is named after a class, that is its ground truth.
    labels_by_name = {vit.normalize_name(name): label for label, name in enumerate(class_names)}
    directories = ("".join(path.relative_to(root).parent.parts[:1]) for path in paths)
    labels = [labels_by_name.get(vit.normalize_name(name)) for name in directories]
    if None not in labels:
        metrics |= report_accuracy(output, probabilities, torch.tensor(labels), class_names)
    return metrics


# ---------------------------------------------------------------------------------------------- D. retrieval, copies


def draw_neighbors(output: OutputDirectory, queries: list, database: list, cosines: Tensor, indices: Tensor) -> Any:
    """Draw one row per query, a (path, box or None): the query, then its six nearest database images."""
    tiles = []
    for i, query in enumerate(queries):
        tiles.append(make_image_tile(output, "query", *query))
        for rank, index in enumerate(indices[i, :6]):
            tiles.append(make_image_tile(output, f"cosine {cosines[i, rank]:.2f}", database[index]))
    return vit.draw_image_grid(tiles, len(tiles) // len(queries), height=240)


@dataclass
class RetrievalConfig(FeatureConfig):
    dataset: str | None = cli_field(None, "a subdirectory of --data_path, such as roxford5k or rparis6k")
    multiscale: bool = cli_field(False, "average three scales, as the authors do for Paris, with --image_size 512")
    crop_queries: bool = cli_field(True, "crop queries to their boxes, as the benchmark requires; DINO's code does not")
    queries: str | None = cli_field(None, "query images, outside a benchmark; default: every image", is_common=True)


def read_revisited_ground_truth(path: Path) -> tuple[list[Path], list[Path], list[dict]]:
    """Return the database, the queries and each query's ground truth, from the pickle of revisited Oxford or Paris."""
    saved = vit.read_pickle(path)
    with wrap_errors(f"{path} must have imlist, qimlist and gnd, with easy, hard, junk and bbx"):
        database, queries = ([path.parent / f"jpg/{name}.jpg" for name in saved[key]] for key in ("imlist", "qimlist"))
        ground_truth = saved["gnd"]
        check_input(database and len(queries) == len(ground_truth) > 0, f"{path} must have one gnd entry per query.")
        for entry in ground_truth:
            indices = entry["easy"] + entry["hard"] + entry["junk"]
            check_input(all(i in range(len(database)) for i in indices), f"In {path}, gnd has an index outside imlist.")
            x1, y1, x2, y2 = entry["bbx"]
            check_input(1 <= x2 - x1 < 1e4 and 1 <= y2 - y1 < 1e4, f"In {path}, a bbx is not x1, y1, x2, y2 in pixels.")
    return database, queries, ground_truth


def run_retrieval(cfg: RetrievalConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Find the images most similar to each query. For revisited Oxford and Paris, also compute mean AP."""
    backbone = FrozenBackbone(cfg, runtime, output)
    root = resolve_data_path(cfg, output) / (cfg.dataset or "")
    if benchmarks := [*root.glob("gnd_*.pkl"), *root.glob("*/gnd_*.pkl")]:
        check_input(len(benchmarks) == 1, f"{root} contains several benchmarks; select one with --dataset.")
        check_flags_unset(cfg, ["queries"], "for a benchmark, which has its own")
        database, query_paths, ground_truth = read_revisited_ground_truth(*benchmarks)
        ImageFile.LOAD_TRUNCATED_IMAGES = True  # some of the benchmarks' own files are truncated
    else:
        database = list_image_paths(root, output.skipped_files)
        query_paths = list_image_paths(cfg.queries, output.skipped_files) if cfg.queries else database
        ground_truth = []
    queries = list(zip_longest(query_paths, [entry["bbx"] for entry in ground_truth if cfg.crop_queries]))

    def load(item: tuple) -> Image.Image:
        path, box = item
        if not ground_truth:
            return backbone.load_resized_image(path)
        size = backbone.image_size  # in a benchmark, of the longer side. A small image is enlarged only to one patch
        image = vit.open_image(path).crop(box) if box else vit.open_image(path, 4 * size)
        image.thumbnail((size, size), Resampling.LANCZOS)
        return image.resize([max(length, backbone.model.spec.patch_size) for length in image.size])

    if cfg.multiscale:
        backbone.forward_function = partial(extract_multiscale_features, backbone.model)
    bank, _ = backbone.extract_features([(path, None) for path in database], load, strict=True)
    is_self_search = query_paths is database
    features = bank if is_self_search else backbone.extract_features(queries, load, strict=True)[0]
    cosines, indices = vit.find_nearest_neighbors(bank, features.to(runtime.device), len(bank) if ground_truth else 11)
    if is_self_search:  # drop the first neighbor. If that is a duplicate of the query, it takes the query's rank
        is_query = indices == torch.arange(len(indices))[:, None]
        indices = torch.where(is_query, indices[:, :1], indices)[:, 1:]
        cosines = cosines[:, 1:]

    for start in range(0, min(len(queries), 72), 6):
        figure = draw_neighbors(output, queries[start : start + 6], database, cosines[start:], indices[start:])
        output.save_file(f"neighbours/{start // 6 + 1}.png", figure)
    neighbors = {}
    rows: list = [["query", "rank", "file", "cosine"]]
    for i, query in enumerate(map(str, query_paths)):
        neighbors[query] = [str(database[index]) for index in indices[i, :10]]
        rows += [[query, j + 1, path, round(cosines[i, j].item(), 4)] for j, path in enumerate(neighbors[query])]
    output.save_file("neighbours.json", neighbors)
    output.save_file("neighbours.csv", format_csv(rows))
    metrics = {}
    if ground_truth:
        metrics = compute_retrieval_metrics(indices.numpy(), ground_truth) | {"queries_cropped": cfg.crop_queries}
    return metrics | {"queries": len(queries), "database": len(database)}


@dataclass
class CopyDetectionConfig(FeatureConfig):
    distractors_path: str | None = cli_field(None, "a directory of unrelated images to add to the database")
    whitening_path: str | None = cli_field(None, "a directory of other images, on which to fit the whitening")
    center_whitening: bool = cli_field(True, "false uses the uncentered covariance, as DINO's code does")


def match_copies_to_originals(block: str, paths: list[Path], originals: list[Path]) -> list[list[int]]:
    """Return the indices of each copy's originals: by name prefix in the block "strong", and otherwise by order."""
    if block != "strong":
        check_input(len(paths) == len(originals), f"{block} has {len(paths)} images; expected {len(originals)}.")
        return [[i] for i in range(len(paths))]
    positives = []
    for path in paths:
        positives.append([i for i, original in enumerate(originals) if original.name[:4] == path.name[:4]])
        check_input(positives[-1], f"No original's file name starts with the same 4 characters as {path}.")
    return positives


def run_copy_detection(cfg: CopyDetectionConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Retrieve the original of each distorted copy, as in the Copydays benchmark."""
    backbone = FrozenBackbone(cfg, runtime, output, base_size=320)
    backbone.forward_function = partial(extract_copy_detection_features, backbone.model)
    directories = cfg.distractors_path, cfg.whitening_path
    distractors, sample = (list_image_paths(path, output.skipped_files) if path else [] for path in directories)
    width = 2 * backbone.model.dim  # with fewer images the covariance is singular, and whitening amplifies noise
    check_input(not sample or len(sample) > width, f"--whitening_path has {len(sample)} images; expected over {width}.")

    groups = group_by_directory(list_images_by_name(resolve_data_path(cfg, output)))
    block_pattern = "(original|strong|jpegqual|crops)(/|$)"
    blocks = {name: list(groups[name].values()) for name in groups if re.match(block_pattern, name)}
    check_input("original" in blocks and "strong" in blocks, f"{cfg.data_path} must contain original/ and strong/.")
    originals = blocks["original"]
    positives = {block: match_copies_to_originals(block, blocks[block], originals) for block in blocks}

    def load(path: Path) -> Image.Image:
        return vit.open_image(path, 4 * backbone.image_size).resize([backbone.image_size] * 2)

    def extract_features(paths: list[Path]) -> Tensor:
        return backbone.extract_features(paths, load, strict=True)[0]

    whiten: Callable = nn.Identity()
    if sample:
        whiten = partial(whiten_features, sample=extract_features(sample), center=cfg.center_whitening)
    bank = whiten(extract_features(originals + distractors))
    by_block = {}
    for block, paths in blocks.items():
        cosines, indices = vit.find_nearest_neighbors(bank, whiten(extract_features(paths)), 20)  # Copydays' cutoff
        precisions = [
            compute_average_precision(np.flatnonzero(np.isin(retrieved, expected)), len(expected))
            for retrieved, expected in zip(indices, positives[block], strict=True)
        ]
        by_block[block] = compute_mean_percentage(precisions)
        if block == "strong":
            shown = [(path, None) for path in paths[:6]]
            output.save_file("neighbours.png", draw_neighbors(output, shown, originals + distractors, cosines, indices))
    return {"map": by_block["strong"], "by_block": by_block}


# ---------------------------------------------------------------------------------------------- E. attention, filters


@dataclass
class AttentionConfig(PatchGridConfig):
    threshold: float = cli_field(0.6, "fraction of a head's attention that its mask keeps", high=1)
    fps: float = cli_field(15.0, "frame rate of the animation of a directory", low=0.01, high=50)


def draw_attention_heads(image: Image.Image, grid: PatchGrid, maps: Tensor, fraction: float) -> Image.Image:
    """Draw each head's attention, from maps (heads, h, w), above its mass_mask."""
    scaled = torch.stack([x / x.quantile(0.99) for x in (maps.mean(dim=0), *maps)])  # clips a few outlier patches
    mean, *heatmaps = vit.draw_heatmap(grid.upsample_maps(scaled, image.size), TF.to_tensor(image))
    masks = grid.upsample_maps(mass_mask(maps, fraction).float(), image.size).numpy() > 0.5
    top = [(f"head {i}", heatmap) for i, heatmap in enumerate(heatmaps)]
    bottom = [(f"{fraction:.0%} of head {i}", draw_mask(image, mask)) for i, mask in enumerate(masks)]
    return vit.draw_image_grid([("image", image), *top, ("all heads", mean), *bottom], 1 + len(top))


def run_attention(cfg: AttentionConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Draw each head's attention map for each image. A directory of frames also becomes an animation."""
    backbone = FrozenBackbone(cfg, runtime, output, base_size=480)
    backbone.forward_function = backbone.model.attention_maps
    paths = list_images_by_name(resolve_data_path(cfg, output), output.skipped_files)

    def generate_frames() -> Iterator[Image.Image]:
        """Save each image's maps and figure, and yield its frame of the animation."""
        scale = 0.0
        for name, path in vit.track_progress(paths.items(), "Images"):
            [maps], grid, thumbnail = forward_image(backbone, path, Resampling.BILINEAR)
            maps = maps.float().cpu()  # (heads, h, w)
            np.save(output.claim_path(f"attention/{name}.npy"), maps)
            output.save_file(f"attention/{name}.png", draw_attention_heads(thumbnail, grid, maps, cfg.threshold))

            mean = maps.mean(dim=0)
            scale += (0.2 if scale else 1) * (mean.quantile(0.99) - scale)  # an EMA: a per-frame scale would flicker
            image = TF.to_tensor(thumbnail)
            heatmap = vit.draw_heatmap(grid.upsample_maps(mean / scale, thumbnail.size), image)
            yield TF.to_pil_image(torch.cat([image, heatmap], dim=2))

    if len(paths) > 1:
        save_animation(output, "attention.gif", generate_frames(), cfg.fps)
    else:
        next(generate_frames())
    return {"images": len(paths)}


def run_filters(cfg: EvalConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Draw the filters of the first layer."""
    output.save_file("filters.png", vit.draw_filters(FrozenBackbone(cfg, runtime, output).model))
    return {}


# ---------------------------------------------------------------------------------------------- F. davis


@dataclass
class DavisConfig(PatchGridConfig):
    n_last_frames: int = cli_field(7, "number of recent frames in the context, besides the first frame")
    size_mask_neighborhood: int = cli_field(12, "radius, in patches, over which labels propagate; 0 is unlimited")
    topk: int = cli_field(5, "number of context patches that vote for a label", low=1)
    results: str | None = cli_field(None, "a directory of predicted masks to score, instead of running a model")


def segment_video(
    cfg: DavisConfig, output: OutputDirectory, backbone: FrozenBackbone, video: str, paths: ImagePaths, mask: Array
) -> Iterator[Image.Image]:
    """Given the first frame's mask, save each frame's mask, and yield its overlay. Sets backbone.forward_function."""
    model = backbone.model
    backbone.forward_function = model.forward_features
    object_ids = np.union1d(mask, 0)
    size = mask.shape[::-1]
    input_size = get_resized_size(size, backbone.image_size, model.spec.patch_size)
    if backbone.image_size == 480:  # at the published size, the authors round the longer side down to a multiple of 64
        input_size = [length - length % 64 if length > 512 else length for length in input_size]
    grid = build_patch_grid(model.spec, size, input_size)

    def encode_frame(path: Path) -> Tensor:  # (w, h, D)
        frame = vit.open_image(path)
        check_input(frame.size == size, f"{path} is {frame.size} px, but the first mask is {size}.")
        images = F.interpolate(TF.pil_to_tensor(frame)[None], input_size[::-1], mode="bilinear")
        tokens = F.normalize(backbone(images)[0, model.patch_token_slice].float())
        return tokens.unflatten(0, (len(grid.ys), -1)).transpose(0, 1)

    patch_ids = torch.tensor(mask)[grid.ys.long(), grid.xs.long()[:, None]]  # (w, h)
    first_labels = (patch_ids[..., None] == torch.tensor(object_ids)).float().to(backbone.runtime.device)  # (w, h, C)
    features = map(encode_frame, paths.values())
    radius = cfg.size_mask_neighborhood or math.inf
    predictions = propagate_video_labels(features, first_labels, cfg.n_last_frames, radius, cfg.topk)
    for name, labels in zip(vit.track_progress(paths, video), predictions, strict=True):
        if labels is not first_labels:
            maps = grid.upsample_maps(labels.permute(2, 1, 0).cpu(), input_size)  # (C, H, W)
            mask = resize_labels(object_ids[maps_to_labels(maps)], size)
        output.save_file(f"masks/{video}/{name}.png", to_palette_image(mask))
        yield draw_mask(make_thumbnail(vit.open_image(paths[name])), mask)


def evaluate_video(predictions: Path, annotations: Path, names: list[str], object_ids: Array) -> Array:
    """Compare the named mask files in two directories. Return J and F of object_ids[1:], (objects, 2, frames)."""
    scores = []
    for name in names:
        ground_truth = read_mask(annotations / name)
        mask = read_mask(predictions / name, ground_truth.shape[::-1])
        check_input(np.isin(mask, object_ids).all(), f"{predictions / name} has a label that the first mask lacks.")
        if not np.isin(ground_truth, object_ids).all():
            vit.warn_once(f"{annotations} has objects that its first mask lacks. As in DAVIS, they are not scored.")
        metrics = jaccard, compute_boundary_f_score
        scores.append([[metric(mask == i, ground_truth == i) for metric in metrics] for i in object_ids[1:]])
    return np.stack(scores, axis=2)


def write_davis_report(output: OutputDirectory, statistics: dict[str, list[float]]) -> Metrics:
    """Write the benchmark's two CSV files, from each object's mean, recall and decay of J and then of F."""
    means = np.mean(list(statistics.values()), axis=0)  # over objects, not over videos
    j, f = means[::3]
    header = ["J&F-Mean", "J-Mean", "J-Recall", "J-Decay", "F-Mean", "F-Recall", "F-Decay"]
    output.save_file("global_results-val.csv", format_csv([header, np.round([(j + f) / 2, *means], 3)]))
    rows = [[name, *np.round(x[::3], 3)] for name, x in statistics.items()]
    output.save_file("per-sequence_results-val.csv", format_csv([["Sequence", "J-Mean", "F-Mean"], *rows]))
    j_by_object = {name: compute_mean_percentage(x[0]) for name, x in statistics.items()}
    return average_metrics([{"jf": (j + f) / 2, "j": j, "f": f}]) | {"j_by_object": j_by_object}


def run_davis(cfg: DavisConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Segment the objects in a video, given their masks in the first frame, as in the DAVIS 2017 benchmark."""
    if cfg.results:
        check_flags_unset(cfg, [*BACKBONE_FLAGS, "stride"], "with --results")
    backbone = None if cfg.results else FrozenBackbone(cfg, runtime, output, base_size=480)
    root = resolve_data_path(cfg, output)
    with wrap_errors(f"{root} must contain ImageSets/2017/val.txt in UTF-8, JPEGImages/480p and Annotations/480p"):
        videos = re.findall(r"\S.*\S|\S", (root / "ImageSets/2017/val.txt").read_text("utf-8-sig"))  # stripped lines
    check_input(videos, f"{root} lists no videos in ImageSets/2017/val.txt.")

    statistics = {}
    for video in videos:
        paths = list_images_by_name(root / "JPEGImages/480p" / video)
        annotations = root / "Annotations/480p" / video
        names = [f"{name}.png" for name in paths]
        first_mask = read_mask(annotations / names[0])
        check_input(0 < first_mask.max() < 255, f"The first mask in {annotations} must have labels from 1 to 254.")
        if backbone:
            frames = segment_video(cfg, output, backbone, video, paths, first_mask)
            save_animation(output, f"animations/{video}.gif", frames, fps=12)

        scored_names = names[1:-1]  # the benchmark excludes the first and last frames
        if any((annotations / name).exists() for name in scored_names):
            object_ids = np.union1d(first_mask, 0)
            predictions = Path(cfg.results or output.path / "masks", video)
            scores = evaluate_video(predictions, annotations, scored_names, object_ids)
            for i, (j, f) in zip(object_ids[1:], scores, strict=True):
                statistics[f"{video}_{i}"] = compute_davis_statistics(j) + compute_davis_statistics(f)
        else:
            message = f"{video} cannot be scored: it has no ground truth between its first and last frames."
            check_input(backbone, message)
            print_rank_zero(message)
    return write_davis_report(output, statistics) if statistics else {}


# ---------------------------------------------------------------------------------------------- G. pca, coseg, parts


@dataclass
class DescriptorConfig(PatchGridConfig):
    layer: int | None = cli_field(None, "0-based index of the block; default: the last, or for match 9 of 12")
    facet: str = cli_field("key", "that block's queries, keys, values or output tokens", choices=FACETS)
    bin: bool = cli_field(False, "log-binning: concatenate each descriptor with those around it")


def extract_image_descriptors(
    cfg: DescriptorConfig, backbone: FrozenBackbone, paths: ImagePaths, default_layer: int = -1
) -> list[ImageDescriptors]:
    """Set the backbone's stride and forward_function, and run descriptor_maps on each image."""
    model = backbone.model
    # Half the patch size, as in the paper, or less for small models: enough for a grid of about 28 x 28.
    model.set_stride(cfg.stride or min(model.spec.patch_size // 2, backbone.image_size // 28) or 1)
    layer = default_layer if cfg.layer is None else cfg.layer
    backbone.forward_function = partial(descriptor_maps, model, layer=layer, facet=cfg.facet)
    images = []
    for name, path in vit.track_progress(paths.items(), "Descriptors"):
        ([descriptors], [saliency]), grid, thumbnail = forward_image(backbone, path, Resampling.LANCZOS)
        images.append(ImageDescriptors(descriptors.cpu(), saliency.cpu(), cfg.bin, grid, name, path, thumbnail))
    return images


@dataclass
class PcaConfig(DescriptorConfig):
    n_components: int = cli_field(4, "number of components; the last three are also drawn as RGB", low=3, high=16)


def run_pca(cfg: PcaConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Draw the principal components of the patch descriptors, so that similar parts get similar colors."""
    backbone = FrozenBackbone(cfg, runtime, output)
    paths = list_images_by_name(resolve_data_path(cfg, output), output.skipped_files)
    images = extract_image_descriptors(cfg, backbone, paths)
    x = torch.cat([image.get_descriptors() for image in images])
    x -= x.mean(dim=0)
    variances, axes = compute_pca(x)
    components = x @ axes[:, : cfg.n_components]
    low, high = torch.tensor(np.quantile(components, [0.01, 0.99], axis=0)).float()

    tiles: list = []  # the rows of the first six images
    for image, maps in zip(images, split_into_maps((components - low) / (high - low + 1e-8), images), strict=True):
        maps = image.grid.upsample_maps(maps, image.thumbnail.size)
        grays = [(f"component {i}", component) for i, component in enumerate(maps, 1)]
        row = [(shorten_path(image.path, output), image.thumbnail), *grays, ("last three as RGB", maps[-3:])]
        output.save_file(f"pictures/{image.name}.jpg", vit.draw_image_grid(row, len(row)))
        tiles = (tiles + row)[: 6 * len(row)]
    output.save_file("pca.png", vit.draw_image_grid(tiles, len(row)))
    fraction = variances[: cfg.n_components].sum() / (variances.sum() + 1e-12)
    return {"variance_explained": compute_mean_percentage(fraction.item())}


@dataclass
class CosegConfig(DescriptorConfig):
    masks: str | None = cli_field(None, "a directory of ground-truth masks, named like the images", is_common=True)
    num_clusters: int = cli_field(14, "number of descriptor clusters that the images vote on", low=2)
    thresh: float = cli_field(0.45, "threshold on a cluster's saliency, as a fraction of the best cluster's")
    votes_percentage: float = cli_field(75.0, "percentage of images where a cluster must be salient", low=1, high=100)
    border: float = cli_field(1.5, "weight of the penalty for a cluster that lies at the image border")
    refine: bool = cli_field(True, "align the masks' boundaries with color edges, by a CRF")


def logits_to_mask(image: ImageDescriptors, logits: Tensor, crf_size: int, use_crf: bool) -> Array:
    """Convert logits (labels, h, w) to each original pixel's label. The CRF runs at a shorter side of crf_size."""
    original_size = image.grid.size
    size = get_resized_size(original_size, crf_size)
    logits = image.grid.upsample_maps(logits, size)
    if use_crf:
        logits = refine_with_crf(logits, TF.to_tensor(vit.open_image(image.path).resize(size, Resampling.LANCZOS)))
    size = min(list(original_size), get_resized_size(original_size, 2048))  # bounds the memory for a huge image
    logits = F.interpolate(logits[None], size[::-1], mode="bilinear")[0]
    return resize_labels(logits.max(dim=0).indices.numpy(), original_size)


def look_up_by_image_name(entries: dict, paths: ImagePaths, source: str) -> dict:
    """Return each image's entry. Its key may omit the extension, and the directory too if the stem is unique."""
    stem_counts = Counter(path.stem for path in paths.values())
    matched = {}
    for name, path in paths.items():
        keys = [name, name + path.suffix]
        if stem_counts[path.stem] == 1:
            keys += [path.name, path.stem]
        candidates = [entries[key] for key in keys if key in entries]
        check_input(candidates, f"{source} has no entry named {name}, for {path}.")
        matched[name] = candidates[0]
    return matched


def segment_image_sets(
    cfg: CosegConfig, runtime: Runtime, output: OutputDirectory, part_count: int
) -> Iterator[tuple[Array, Array]]:
    """Co-segment each directory's images, and save the results. With --masks, yield (mask, ground truth) for each."""
    backbone = FrozenBackbone(cfg, runtime, output)
    paths = list_images_by_name(resolve_data_path(cfg, output), output.skipped_files)
    if cfg.masks:
        mask_directory = Path(cfg.masks).resolve()  # it may be inside --data_path
        paths = {name: path for name, path in paths.items() if not path.resolve().is_relative_to(mask_directory)}
        check_input(paths, f"--data_path {cfg.data_path} has no images outside --masks.")
        mask_paths = look_up_by_image_name(list_images_by_name(cfg.masks), paths, cfg.masks)
        has_foreground = any(read_mask(path).any() for path in mask_paths.values())
        check_input(has_foreground, f"Every mask in --masks {cfg.masks} is empty; expected white objects on black.")

    vote_options = dict(threshold=cfg.thresh, vote_percentage=cfg.votes_percentage, border_weight=cfg.border)
    tiles: list = []  # the first six images, each beside its overlay
    for group in group_by_directory(paths).values():
        images = extract_image_descriptors(cfg, backbone, group)
        is_blank = all(image.thumbnail.getcolors(1) for image in images)
        check_input(not is_blank, f"No foreground was found in {images[0].path.parent}: the images are blank.")
        all_logits = compute_segment_logits(images, cfg.num_clusters, part_count, **vote_options)
        for image, logits in zip(images, all_logits, strict=True):
            mask = logits_to_mask(image, logits, max(backbone.image_size, 224), cfg.refine)
            if cfg.masks:
                yield mask, read_mask(mask_paths[image.name], image.grid.size)
            if part_count > 1:
                mask_image = to_palette_image(mask)
                overlay = draw_mask(TF.to_grayscale(image.thumbnail, 3), mask)
            else:
                mask_image = Image.fromarray(255 * mask)
                overlay = draw_mask(image.thumbnail, mask)
                cutout = vit.open_image(image.path)
                cutout.putalpha(mask_image)
                output.save_file(f"cutouts/{image.name}.png", cutout)
            output.save_file(f"masks/{image.name}.png", mask_image)
            output.save_file(f"pictures/{image.name}.jpg", overlay)
            if len(tiles) < 12:
                tiles += [(shorten_path(image.path, output), image.thumbnail), ("predicted mask", overlay)]
    output.save_file("parts.png" if part_count > 1 else "coseg.png", vit.draw_image_grid(tiles, 6))


def run_coseg(cfg: CosegConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Segment the object that a directory's images have in common, as masks and as transparent PNGs."""
    records = []
    for mask, ground_truth in segment_image_sets(cfg, runtime, output, part_count=1):
        mask, ground_truth = mask > 0, ground_truth > 0
        accuracy = (mask == ground_truth).mean()
        baseline = ground_truth.mean()
        records.append(
            dict(jaccard=jaccard(mask, ground_truth), pixel_accuracy=accuracy, jaccard_all_foreground=baseline)
        )
    return average_metrics(records)


@dataclass
class PartConfig(CosegConfig):
    num_parts: int = cli_field(4, "number of parts of the object", low=2, high=64)


def run_parts(cfg: PartConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Split the common object into parts that correspond across images."""
    label_count = cfg.num_parts + 1
    axis = torch.linspace(0, 1, 48)  # the baseline clusters pixels by their position alone, into as many labels
    position_labels = assign_clusters(torch.cartesian_prod(axis, axis), label_count).view(48, 48).numpy()

    counts: dict = defaultdict(int)  # {true label: histograms (2, label_count) of the prediction and the baseline}
    for mask, ground_truth in segment_image_sets(cfg, runtime, output, cfg.num_parts):
        predictions = mask, resize_labels(position_labels, mask.shape[::-1])
        for i in np.union1d(ground_truth, 0):  # the background comes first
            counts[i] += np.array([np.bincount(x[ground_truth == i], minlength=label_count) for x in predictions])
    if not counts:
        return {}
    table, baseline = np.stack(list(counts.values()), axis=1)  # each (true labels, label_count)
    tables = {"": table, "_position": baseline, "_foreground": table[1:], "_foreground_position": baseline[1:]}
    metrics = {"nmi": compute_nmi, "ari": compute_ari}
    return {key + suffix: compute_mean_percentage(metrics[key](tables[suffix])) for key in metrics for suffix in tables}


# ---------------------------------------------------------------------------------------------- H. match


@dataclass
class MatchConfig(DescriptorConfig):
    bin: bool = cli_field(True, "log-binning: concatenate each descriptor with those around it")
    target_path: str | None = cli_field(None, "more images to match with the first", is_common=True)
    num_pairs: int = cli_field(10, "number of correspondences to keep", low=1)
    thresh: float = cli_field(0.8, "threshold on the saliency of both points, as a fraction of the image's mean")
    point: tuple[float, float] | None = cli_field(None, "x y of a point in the first image, for a similarity map")
    keypoints: str | None = cli_field(None, "a JSON file of each image's [x, y, visible] points, to compute PCK")


def read_keypoints(path: str, image_paths: ImagePaths) -> dict[str, Tensor]:
    """Return each image's keypoints (K, 2), which are NaN if hidden."""
    keypoints = {}
    for name, entry in look_up_by_image_name(vit.read_json(path), image_paths, path).items():
        with wrap_errors(f"In {path}, the keypoints of {name} are not a list of [x, y, visible]"):
            rows = torch.tensor([[x, y, *(visible or [1])] for x, y, *visible in entry]).view(len(entry), 3).float()
        is_visible = (rows[:, 2:] > 0) & (rows >= 0).all(dim=1, keepdim=True)  # many files write -1, -1 if hidden
        keypoints[name] = rows[:, :2].where(is_visible, math.nan)
    check_input(any((x > 1).any() for x in keypoints.values()), f"{path} must have visible keypoints, in pixels.")
    return keypoints


def draw_points(image: ImageDescriptors, points: Tensor, is_correct: Tensor | None = None) -> Image.Image:
    """Number points (n, 2) of the original image on its thumbnail. Given is_correct, they are green or red."""
    figure = ImageOps.scale(image.thumbnail, 1.5)
    draw = ImageDraw.Draw(figure)
    for i, point in enumerate(points * figure.width / image.grid.size[0]):
        text, color = f"{i + 1}", OVERLAY_COLORS[i % len(OVERLAY_COLORS)]
        if is_correct is not None:
            text, color = (text, "#30e060") if is_correct[i] else (f"{text}x", "#ff3b30")
        draw.text(point.tolist(), text, "black", anchor="mm", font_size=20, stroke_width=8, stroke_fill=color)
    return figure


def draw_match_correctness(
    a: ImageDescriptors, b: ImageDescriptors, points_a: Tensor, points_b: Tensor, ground_truth: Tensor
) -> list:
    """Return two tiles, with each match marked by whether its point in b is near the ground truth."""
    is_correct = is_within_pck_threshold(points_b, ground_truth, b)
    return [
        ("points with ground truth", draw_points(a, points_a, is_correct)),
        (f"{is_correct.sum()} of {len(is_correct)} correct; x marks an error", draw_points(b, points_b, is_correct)),
    ]


def draw_similarity_map(a: ImageDescriptors, b: ImageDescriptors, point: Tensor) -> list:
    """Return two tiles: a point (1, 2) of a, and its cosine similarity to each patch of b, with the maximum marked."""
    cosines = F.cosine_similarity(b.get_descriptors(), sample_descriptors(a, point))
    values = cosines.view_as(b.saliency) - cosines.median()
    values = b.grid.upsample_maps(values / (values.max() + 1e-8), b.thumbnail.size)
    b = b._replace(thumbnail=TF.to_pil_image(vit.draw_heatmap(values, TF.to_tensor(b.thumbnail))))
    best = b.grid.get_patch_centers(cosines.argmax()[None])
    return [("query point", draw_points(a, point)), ("its cosine similarity to each patch", draw_points(b, best))]


def list_match_sets(cfg: MatchConfig, output: OutputDirectory) -> list[ImagePaths]:
    """Return each directory's images, followed by those of --target_path."""
    groups = list(
        group_by_directory(list_images_by_name(resolve_data_path(cfg, output), output.skipped_files)).values()
    )
    targets = list_images_by_name(cfg.target_path, output.skipped_files) if cfg.target_path else {}
    for group in groups:
        group |= {f"target/{name}": x for name, x in targets.items() if not any(map(x.samefile, group.values()))}
        if len(group) == 1 and not cfg.keypoints:
            [(name, path)] = group.items()
            print_rank_zero(f"{path} is the only image of its set, so it is matched with a transformed copy.")
            copy_path = group[f"{name}-moved"] = output.claim_path(f"moved/{name}.png")
            vit.write_atomic(copy_path, apply_affine(vit.open_image(path), 0.6))
    return groups


def run_match(cfg: MatchConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Find point correspondences between the first image of each set and its other images."""
    backbone = FrozenBackbone(cfg, runtime, output)
    groups = list_match_sets(cfg, output)
    keypoints = read_keypoints(cfg.keypoints, dict(ChainMap(*groups))) if cfg.keypoints else {}

    matches = []
    unmatched = []
    hits = []
    for group in groups:
        # Block 9 of 12: the last blocks encode more of what a patch shows, but less of where it is on the object.
        a, *others = images = extract_image_descriptors(cfg, backbone, group, len(backbone.model.blocks) * 3 // 4)
        if keypoints:
            with wrap_errors(f"In {cfg.keypoints}, the images in the set of {a.path} must have equally many keypoints"):
                group_keypoints = torch.stack([keypoints[name] for name in group])
            hits += compute_pck_hits(images, group_keypoints)
        for b in others:
            pair = [str(a.path), str(b.path)]
            points_a, points_b = find_correspondences(a, b, cfg.num_pairs, cfg.thresh)
            if len(points_a) == 0:
                print_rank_zero(f"{a.path} and {b.path} have no salient correspondences.")
                unmatched.append(pair)
                continue
            matches.append({"images": pair, "points": [points_a.tolist(), points_b.tolist()]})
            tiles = [
                (shorten_path(a.path, output), draw_points(a, points_a)),
                (shorten_path(b.path, output), draw_points(b, points_b)),
            ]
            if b.path.is_relative_to(output.path / "moved"):
                size = a.grid.size
                ground_truth, _ = affine_keypoints(points_a, size[::-1], *get_affine_parameters(size, 0.6))
                tiles = draw_match_correctness(a, b, points_a, points_b, ground_truth)
            if keypoints:
                is_visible = (keypoints[a.name] + keypoints[b.name])[:, 0].isfinite()
                points_a, ground_truth = (keypoints[x.name][is_visible] for x in (a, b))
                points_b = transfer_keypoints(sample_descriptors(a, points_a), b)
                tiles += draw_match_correctness(a, b, points_a, points_b, ground_truth)
            if cfg.point:
                tiles += draw_similarity_map(a, b, torch.tensor([cfg.point]))
            name = f"{a.name}/{b.name}" if cfg.target_path and len(groups) > 1 else b.name  # the sets share targets
            figure = vit.draw_image_grid(tiles, 2, height=480)
            output.save_file("match.png" if len(matches) == 1 else f"pictures/{name}.jpg", figure)
    check_input(hits or not keypoints, f"In {cfg.keypoints}, no keypoint is visible in two images of one set.")
    check_input(hits or matches, f"No pair of images has salient correspondences; lower --thresh from {cfg.thresh}.")
    output.save_file("matches.json", matches)
    return average_metrics(hits) | {"pairs": len(matches), "pairs_without_points": unmatched}


# ---------------------------------------------------------------------------------------------- I. embedding, compare


@dataclass
class EmbeddingConfig(FeatureConfig):
    perplexity: float = cli_field(30.0, "t-SNE's effective number of neighbors per image", low=1, high=200)


def draw_embedding(points: Tensor, paths: Sequence[str], colors: list[str], legend: list[str]) -> Image.Image:
    """Draw the points as thumbnails, one per occupied grid cell, and as a scatter plot with a legend of class names."""
    size = 1280
    cell_size = size // int(np.clip(2 * math.sqrt(len(paths)), 8, 32))
    points = points - (points.amin(dim=0) + points.amax(dim=0)) / 2
    points = size / 2 + (size - cell_size) / 2 * points / (points.abs().max() + 1e-12)  # in pixels, with y downwards
    thumbnails, _ = vit.create_canvas(size, size)
    cells = {(x, y): i for i, (x, y) in enumerate((points // cell_size * cell_size).int().tolist())}
    for corner, i in cells.items():
        thumbnails.paste(ImageOps.expand(load_center_crop(paths[i], cell_size - 8), 3, colors[i]), corner)

    scatter, draw = vit.create_canvas(size + 420 * bool(legend), size)
    radius = 9 if len(paths) < 1000 else 4
    for i in vit.get_permutation(len(paths), 0):  # in order, the last class would cover the others
        draw.circle(points[i].tolist(), radius, colors[i])
    draw.line([size, 0, size, size], "#999999", 2)
    for label, name in enumerate(legend[:38]):
        draw.circle((size + 30, 40 + 32 * label), 9, vit.get_palette_color(label))
        draw.text((size + 50, 40 + 32 * label), name[:28], "black", anchor="lm")
    tiles = [
        (f"{len(cells):,} of the {len(paths):,} images: one per grid cell", thumbnails),
        ("One point per image. Horizontal: t-SNE x; vertical: t-SNE y. Only small distances are meaningful.", scatter),
    ]
    return vit.draw_image_grid([(title, ImageOps.expand(x, 2, "#999999")) for title, x in tiles], 2, size + 4)


def run_embedding(cfg: EmbeddingConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Draw a two-dimensional t-SNE embedding of a directory, in which similar images are close together."""
    backbone = FrozenBackbone(cfg, runtime, output)
    train, val, _ = vit.read_image_directory(resolve_data_path(cfg, output))
    samples = train + val
    features, indices = backbone.extract_features([x for x, _ in samples], backbone.load_resized_image)
    check_input(len(indices) > 2, f"--data_path {cfg.data_path} has {len(indices)} images; expected at least 3.")
    paths, names = zip(*(samples[i] for i in indices), strict=True)
    points = fit_tsne(features, cfg.perplexity)
    rows = zip(paths, names, *points.T.double().round(decimals=3).tolist(), strict=True)
    output.save_file("embedding.csv", format_csv([["file", "label", "x", "y"], *rows]))
    class_names = sorted(set(names) - {""})
    colors = [vit.get_palette_color(class_names.index(name)) if name else "#999999" for name in names]
    output.save_file("embedding.png", draw_embedding(points, paths, colors, vit.to_ascii_labels(class_names, output)))
    return {"images": len(paths)}


@dataclass
class CompareConfig(vit.CommandConfig):
    runs: tuple[str, ...] | None = cli_field(None, "output directories of training or evaluation runs", is_common=True)


def read_run(directory: Path) -> tuple[dict, Metrics, list[Metrics]]:
    """Return the run config, the numeric results and the log records of a run, which may be unfinished."""
    names = vit.RUN_CONFIG_FILENAME, "results.json", "log.txt", "checkpoint.pth"
    config_path, results_path, log_path, checkpoint_path = map(directory.joinpath, names)
    config = vit.read_json(config_path) if config_path.exists() else {}
    results = vit.read_json(results_path) if results_path.exists() else {}
    with wrap_errors(f"Cannot read the run in {directory}"):
        history = list(map(json.loads, log_path.read_text().splitlines())) if log_path.exists() else []
        if not config and checkpoint_path.exists():  # the first release stored the config only there
            config = {key: str(value) for key, value in vit.load_torch_file(checkpoint_path)["settings"].items()}
    check_input(config or results or history, f"--runs has {directory}, which is not the output directory of a run.")
    if not results:
        vit.warn_once(f"The run in {directory} is unfinished, so it has no results.")
    if "pretrained_weights" in results:  # resolved, if the flag was unset
        config["--pretrained_weights"] = results["pretrained_weights"]
    return config, {key: value for key, value in results.items() if isinstance(value, int | float)}, history


def find_differing_settings(configs: Sequence[dict]) -> list[str]:
    """Return the keys in which run configs differ, except for values that a preset derived from an explicit flag."""
    keys = ["the script", "the command", "--preset"]
    for config in configs:
        keys += [f"--{name}" for name in config["typed"]] if "typed" in config else [x for x in config if x[0] == "-"]
    if "--batch_size_per_gpu" in keys:  # only the global batch size is recorded
        keys.append("the total batch size")
    return [key for key in dict.fromkeys(keys) if len({config[key] for config in configs if key in config}) > 1]


def run_compare(cfg: CompareConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Compare training or evaluation runs: their curves on shared axes, and their results in one table."""
    directories = cfg.runs or ()
    check_input(len(set(directories)) > 1, "--runs must name at least 2 different directories.")
    configs, results, histories = zip(*(read_run(Path(directory)) for directory in directories), strict=True)
    flags = find_differing_settings(configs)
    header = ["run", *flags, *ChainMap(*reversed(results))]  # every run's keys, in the order of the first
    rows = []
    labels = []
    for directory, config, metrics in zip(directories, configs, results, strict=True):
        values = config | metrics | {"run": directory}
        rows.append([values.get(key, "") for key in header])
        settings = [f" {key} {config[key]}" for key in flags if config.get(key, "None") != "None"]
        labels.append(directory + ":" + re.sub("the (script|command|total) ", "", "".join(settings)))
    csv_header = [re.sub("^--", "flag ", key) for key in header]  # a spreadsheet reads a leading - as a formula
    output.save_file("runs.csv", format_csv([csv_header, *rows]))
    columns = [header, *rows]  # the printed table is transposed
    widths = [2 + max(len(str(cell)) for cell in column) for column in columns]
    for cells in zip(*columns, strict=True):
        print_rank_zero("".join(map(str.ljust, map(str, cells), widths, strict=True)).rstrip())

    labels = vit.to_ascii_labels(labels, output)
    plots: dict = defaultdict(lambda: dict.fromkeys(labels, ()))  # so that a run has the same color in every plot
    for label, metrics, history in zip(labels, results, histories, strict=True):
        record = {"step": 0} | metrics | {"seconds": None}  # without a log, each score becomes a horizontal line
        for key, curves in vit.group_curves(history or [record], {}).items():
            plots[key][label] = curves[key]
    check_input(plots, "None of the --runs has a score or a log yet.")
    output.save_file("curves.png", vit.draw_plots(plots))
    return {"runs": len(directories)}


# ---------------------------------------------------------------------------------------------- J. Demo data
# Synthetic scenes are written in each benchmark's layout, and then read like real data. No trainer uses these scenes.


def get_affine_parameters(size: Size, amount: float) -> tuple:
    """Return torchvision's (angle, translate, scale, shear). `amount` is in [-1, 1], and 0 is the identity."""
    return 30 * amount, [round(0.12 * amount * size[0]), round(0.06 * amount * size[1])], 1 - 0.3 * abs(amount), [0]


def apply_affine(image: Image.Image, amount: float, resample: Resampling = Resampling.BILINEAR) -> Image.Image:
    """Rotate, shrink and translate an image or a mask."""
    return TF.affine(image, *get_affine_parameters(image.size, amount), resample, image.getpixel((0, 0)))


def write_demo_data(directory: Path, command: str) -> dict[str, Path]:
    """Write the scenes for a command, and return {flag name: path}."""

    def save_image(name: str, image: Image.Image, quality: int = 75) -> None:
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=quality)

    scenes = [vit.draw_scene(6000 + i, 256) for i in range(24)]  # two of each class
    if command == "retrieval":
        for i, (scene, amount) in enumerate(product(scenes, (0, 0.3, -1))):  # a query, an easy and a hard positive
            save_image(f"jpg/{i}.jpg", apply_affine(scene.image, amount))
        names = [f"{i}" for i in range(72)]
        entries = [dict(junk=[i], easy=[i + 1], hard=[i + 2], bbx=[16, 16, 240, 240]) for i in range(0, 36, 3)]
        (directory / "gnd_demo.pkl").write_bytes(pickle.dumps(dict(imlist=names, qimlist=names[:36:3], gnd=entries)))
    elif command in ("predict", "embedding"):
        for i in range(180):  # 10 examples and 5 new images of each class
            split = "examples" if i < 120 else "new"
            save_image(f"{split}/{vit.SCENE_CLASSES[i % 12]}/{i}.png", vit.draw_scene(6000 + i, 128).image)
        return {"data_path": directory / ("new" if command == "predict" else "examples")}
    elif command == "copies":
        for i, (image, _, _) in enumerate(scenes):
            save_image(f"original/{i:04}00.jpg", image)
            save_image(f"jpegqual/5/{i:04}00.jpg", image, quality=5)
            save_image(f"crops/50/{i:04}00.jpg", image.crop((20, 50, 201, 231)))
            save_image(f"strong/{i:04}01.jpg", apply_affine(image, 0.8), quality=10)
    elif command in ("davis", "attention"):
        for name, (image, mask, _) in ("cross", scenes[6]), ("triangle", scenes[9]):
            for t in range(12):
                amount = 0.9 * math.sin(t * math.pi / 6)
                save_image(f"JPEGImages/480p/{name}/{t:05}.jpg", apply_affine(image, amount), quality=95)
                annotation = apply_affine(to_palette_image(mask), amount, Resampling.NEAREST)
                save_image(f"Annotations/480p/{name}/{t:05}.png", annotation)
        vit.write_atomic(directory / "ImageSets/2017/val.txt", "cross\ntriangle\n")
    else:  # six striped crosses: the parts are their arms, and the keypoints are their centers and tips
        keypoints = {}
        for i in range(6):
            image, mask, coordinates = vit.draw_scene(6006 + 12 * i, 256)
            save_image(f"images/{i}.png", image)
            quadrants = np.round(np.angle(coordinates, deg=True) / 90) % 4
            save_image(f"parts/{i}.png", to_palette_image(mask * (1 + quadrants)))
            pixels = (divmod(int(abs(coordinates - z).argmin()), 256) for z in (0, 0.85, 0.85j, -0.85, -0.85j))
            keypoints[f"{i}.png"] = [[x, y, 1] for y, x in pixels]
        vit.write_atomic(keypoints_path := directory / "keypoints.json", keypoints)
        return {"data_path": directory / "images", "masks": directory / "parts", "keypoints": keypoints_path}
    return {"data_path": directory / "JPEGImages/480p/cross" if command == "attention" else directory}


def resolve_data_path(cfg: Any, output: OutputDirectory) -> Path:
    """Return cfg.data_path. If it is unset, first write the demo data, and update the paths in `cfg`."""
    check_input(vit.WORLD_SIZE == 1 or isinstance(cfg, FeatureConfig), "This command does not support torchrun.")
    if not cfg.data_path:
        check_flags_unset(cfg, ["masks", "keypoints", "results", "dataset"], "without --data_path")
        command = output.run_config["the command"]
        vars(cfg).update(vit.run_on_rank_zero(lambda: write_demo_data(output.claim_path("demo"), command)))
    return Path(cfg.data_path)


# ---------------------------------------------------------------------------------------------- K. Command line

COMMANDS = {
    "features": (FeatureConfig, run_features),
    "knn": (KnnConfig, run_knn),
    "linear": (LinearConfig, run_linear),
    "predict": (PredictConfig, run_predict),
    "retrieval": (RetrievalConfig, run_retrieval),
    "copies": (CopyDetectionConfig, run_copy_detection),
    "attention": (AttentionConfig, run_attention),
    "filters": (EvalConfig, run_filters),
    "davis": (DavisConfig, run_davis),
    "pca": (PcaConfig, run_pca),
    "coseg": (CosegConfig, run_coseg),
    "parts": (PartConfig, run_parts),
    "match": (MatchConfig, run_match),
    "embedding": (EmbeddingConfig, run_embedding),
    "compare": (CompareConfig, run_compare),
}


def main(argv: Sequence[str]) -> Metrics:
    try:
        return vit.dispatch_command(argv, __doc__, COMMANDS)
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False  # run_retrieval may have set it


if __name__ == "__main__":
    vit.run_cli(main)
