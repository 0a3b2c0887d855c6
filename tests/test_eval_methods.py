"""The methods and metrics of eval.py, against hand-computed cases and naive implementations."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import eval
import vit


def build_nano_vit(**spec_fields):
    model = vit.ViT(vit.BackboneConfig("vit_nano", 8, 8, 32, **spec_fields)).eval().requires_grad_(False)
    vit.init_linear_layers(model, fan_in=True)
    return model


def make_image_descriptors(descriptors, use_log_bins=False, grid=None, saliency=None):
    return eval.ImageDescriptors(descriptors, saliency, use_log_bins, grid, name="", path=None, thumbnail=None)


# ------------------------------------------------ Classification


def test_chunked_nearest_neighbors_match_the_full_similarity_matrix():
    bank, queries = torch.randn(2 * 16384 + 3, 8) * torch.rand(2 * 16384 + 3, 1), torch.randn(300, 8)
    cosines, indices = vit.find_nearest_neighbors(bank, queries, 7)
    expected = F.normalize(queries) @ F.normalize(bank).T
    torch.testing.assert_close(cosines, expected.topk(7).values)
    torch.testing.assert_close(cosines, expected.gather(1, indices))


def test_top5_excludes_a_class_without_votes():
    bank, queries = torch.tensor([[1.0, 0], [1, 1]]), torch.tensor([[1.0, 0]] * 3)
    [votes] = vit.compute_knn_votes(bank, torch.tensor([6, 1]), queries, [2])
    assert eval.compute_topk_accuracy(votes.log(), torch.tensor([6, 1, 0])) == {"top1": 33.33, "top5": 66.67}


def record_probe_features(add_patch_mean):
    """Return the probe features of the last 2 blocks, and every block's normalized output."""
    model, outputs = build_nano_vit(), []
    for block in model.blocks:
        block.register_forward_hook(lambda _, __, output: outputs.append(model.norm(output)))
    return eval.extract_probe_features(model, torch.randn(2, 3, 32, 32), 2, add_patch_mean), outputs


def test_probe_features_are_the_last_normalized_cls_tokens():
    features, outputs = record_probe_features(add_patch_mean=False)
    torch.testing.assert_close(features, torch.cat([outputs[2][:, 0], outputs[3][:, 0]], dim=1))


def test_probe_features_interleave_the_patch_mean_with_the_last_cls_token():
    features, outputs = record_probe_features(add_patch_mean=True)
    torch.testing.assert_close(features[:, 96::2], outputs[3][:, 0])
    torch.testing.assert_close(features[:, 97::2], outputs[3][:, 1:].mean(dim=1))


# ------------------------------------------------ Retrieval


@pytest.mark.parametrize(
    "ranks, positive_count, expected", [([1], 1, 0.25), ([0, 2], 2, 0.791667), ([0], 2, 0.5), ([], 1, 0)]
)
def test_average_precision(ranks, positive_count, expected):
    assert eval.compute_average_precision(np.array(ranks), positive_count) == pytest.approx(expected, abs=1e-6)


def test_whitening_gives_zero_mean_and_identity_covariance():
    sample = torch.randn(500, 4) @ torch.randn(4, 4) + 5
    whitened = eval.whiten_features(sample, sample)
    torch.testing.assert_close(whitened.T @ whitened / 500, torch.eye(4), atol=1e-3, rtol=0)
    assert whitened.mean(dim=0).abs().max() < 1e-3


def test_uncentered_whitening_gives_identity_second_moments():
    sample = torch.randn(500, 4) @ torch.randn(4, 4) + 5
    x = eval.whiten_features(sample, sample, center=False) - eval.whiten_features(0 * sample, sample, center=False)
    torch.testing.assert_close(x.T @ x / 500, torch.eye(4), atol=1e-2, rtol=0)


# ------------------------------------------------ Attention


def test_mass_mask_keeps_the_fewest_patches():
    attention = torch.tensor([[[0.1, 0.25], [0.05, 0.1]], [[0.1, 0.2], [0.3, 0.4]]])
    assert eval.mass_mask(attention, 0.45)[0].tolist() == [[False, True], [False, False]]
    assert eval.mass_mask(attention, 0.6)[1].tolist() == [[False, False], [True, True]]


def test_chunked_mean_pooled_attention_is_the_mean_of_all_rows():
    model, x = build_nano_vit(pool="mean"), torch.randn(1, 1100, 96)
    block = model.blocks[-1]
    q, k, _ = block.attn.split(block.norm1(x))
    torch.testing.assert_close(model.compute_pooled_attention(x), block.attn.weights(q, k).mean(dim=2)[..., 1:])


# ------------------------------------------------ Video segmentation


@pytest.mark.parametrize("radius", [1, 3, np.inf])
def test_propagation_matches_a_per_patch_loop(radius):
    w, h, T = 11, 6, 3
    target, context = F.normalize(torch.randn(w, h, 8), dim=-1), F.normalize(torch.randn(w, h, T, 8), dim=-1)
    labels, expected = torch.rand(w, h, T, 4), torch.zeros(w, h, 4)
    for x, y in product(range(w), range(h)):
        is_near = (abs(torch.arange(w) - x)[:, None] <= radius) & (abs(torch.arange(h) - y) <= radius)
        affinity = (context @ target[x, y] / 0.1).exp() * is_near[..., None]
        affinity *= affinity >= affinity.flatten().sort().values[-5]
        expected[x, y] = (affinity[..., None] * labels).sum(dim=(0, 1, 2)) / affinity.sum()
    torch.testing.assert_close(eval.propagate(target, context, labels, radius, 5), expected)


def make_left_mask(width):
    """The first `width` columns of an image whose diagonal is 100 pixels, so that F's tolerance is 1 pixel."""
    return np.broadcast_to(np.arange(80) < width, (60, 80))


@pytest.mark.parametrize("widths, expected", [((20, 22), 20 / 22), ((20, 0), 0), ((0, 0), 1)])
def test_jaccard(widths, expected):
    assert eval.jaccard(*map(make_left_mask, widths)) == expected


@pytest.mark.parametrize("widths, expected", [((20, 20), 1), ((20, 21), 1), ((20, 22), 0), ((20, 0), 0), ((0, 0), 1)])
def test_boundary_f_score_has_a_tolerance(widths, expected):
    assert eval.compute_boundary_f_score(*map(make_left_mask, widths)) == expected


def test_boundary_f_score_is_the_harmonic_mean_of_precision_and_recall():
    prediction = make_left_mask(20) | (np.arange(80) > 60)  # precision 1/2, recall 1
    assert eval.compute_boundary_f_score(prediction, make_left_mask(20)) == pytest.approx(2 / 3)


def test_davis_statistics_are_mean_recall_and_decay():
    assert eval.compute_davis_statistics(np.array([1, 0.8, 0.6, 0.4, 0.2])) == pytest.approx([0.6, 0.6, 0.6])
    assert eval.compute_davis_statistics(np.linspace(1, 0, 401))[2] == pytest.approx(0.75)


# ------------------------------------------------ Dense descriptors


def test_upsampling_non_overlapping_patches_is_bilinear_interpolation():
    maps = torch.rand(2, 3, 5)
    upsampled = eval.build_patch_grid(build_nano_vit().spec, (80, 48), (40, 24)).upsample_maps(maps, (80, 48))
    torch.testing.assert_close(upsampled, F.interpolate(maps[None], scale_factor=16, mode="bilinear")[0])


@pytest.fixture
def overlapping_grid():
    """Patches of 8 px at 0, 3 and 6 leave 1 of the 15 input columns unused. The original image is twice as wide."""
    return eval.build_patch_grid(vit.BackboneConfig("vit_nano", 8, 3), (30, 11), (15, 11))


def test_patch_centers_are_in_original_pixels(overlapping_grid):
    assert overlapping_grid.get_patch_centers().tolist() == [[8, 4], [14, 4], [20, 4], [8, 7], [14, 7], [20, 7]]


def test_sample_descriptors_selects_the_nearest_patch(overlapping_grid):
    image = make_image_descriptors(torch.arange(6.0).view(2, 3, 1), grid=overlapping_grid)
    assert eval.sample_descriptors(image, torch.tensor([[29.0, 0], [12, 6]])).tolist() == [[2], [4]]


@pytest.mark.parametrize("facet", eval.FACETS)
@pytest.mark.parametrize("layer", [1, 3])
def test_descriptor_maps_match_the_forward_pass(layer, facet):
    model, images, outputs = build_nano_vit(), torch.randn(1, 3, 24, 40), []
    model.set_stride(4)
    block = model.blocks[layer]
    (block if facet == "token" else block.attn.qkv).register_forward_hook(lambda _, __, output: outputs.append(output))
    model.forward_features(images)
    expected = outputs[0] if facet == "token" else outputs[0].chunk(3, dim=2)[eval.FACETS.index(facet)]
    descriptors, saliency = eval.descriptor_maps(model, images, layer, facet)
    torch.testing.assert_close(descriptors, expected[:, 1:].view(1, 5, 9, 96))
    attention = model.attention_maps(images).sum(dim=1)
    torch.testing.assert_close(saliency, 45 * attention / attention.sum())


def compute_log_bins_naively(x):
    h, w, _ = x.shape
    bins = []
    for row, column in product(range(h), range(w)):
        for step, dy, dx in product((1, 3), (-1, 0, 1), (-1, 0, 1)):
            i, j, r = np.clip(row + step * dy, 0, h - 1), np.clip(column + step * dx, 0, w - 1), step // 2
            if step == 1 or dy or dx:
                bins.append(x[max(i - r, 0) : i + r + 1, max(j - r, 0) : j + r + 1].mean(dim=(0, 1)))
    return torch.cat(bins).view(h * w, -1)


@pytest.mark.parametrize("use_log_bins", [True, False])
@pytest.mark.parametrize("shape", [(8, 5), (1, 2)])
def test_descriptor_rows_match_naive_log_binning(shape, use_log_bins):
    x = torch.randn(*shape, 6)
    expected = compute_log_bins_naively(x) if use_log_bins else x.flatten(0, 1)
    torch.testing.assert_close(make_image_descriptors(x, use_log_bins).get_descriptors(), expected)


@pytest.mark.parametrize("use_log_bins", [True, False])
@pytest.mark.parametrize("shapes", [((8, 5), (4, 7)), ((1, 2), (3, 3))])
def test_similarity_matrix_matches_the_cosines_of_descriptor_rows(shapes, use_log_bins):
    a, b = (make_image_descriptors(torch.randn(*shape, 6), use_log_bins) for shape in shapes)
    expected = F.normalize(a.get_descriptors()) @ F.normalize(b.get_descriptors()).T
    torch.testing.assert_close(eval.compute_similarity_matrix(a, b), expected)


# ------------------------------------------------ Co-segmentation


def test_kmeans_recovers_separated_clusters():
    x = 10 * torch.eye(5).repeat(40, 1) + torch.randn(200, 5)
    centers = eval.fit_kmeans(x, 5)
    torch.testing.assert_close(centers[centers.argmax(dim=0)], x.view(40, 5, 5).mean(dim=0))


def test_kmeans_returns_at_most_one_center_per_distinct_row():
    assert len(eval.fit_kmeans(torch.eye(2).repeat(3, 1), 5)) == 2


def test_fisher_scores_correct_noisy_labels():
    labels = torch.arange(400) < 100
    x, noisy_labels = torch.randn(400, 8) + 4 * labels[:, None], labels ^ (torch.rand(400) < 0.15)
    scores = eval.compute_fisher_scores(x, noisy_labels)
    assert torch.equal(scores > 0, labels)
    assert [scores[labels].mean(), scores[~labels].mean()] == pytest.approx([0.9, -1.1], abs=1e-4)


def test_crf_matches_dense_mean_field():
    logits, colors = torch.randn(3, 19, 20), 0.2 * torch.rand(3, 19, 20)
    coordinates, pixels = torch.cartesian_prod(torch.arange(19), torch.arange(20)), colors.flatten(1).T
    offsets = coordinates[None] - coordinates[:, None]
    is_neighbor = (offsets[:, :, None] == torch.tensor(eval.NEIGHBOR_OFFSETS)).all(dim=3).any(dim=2)
    kernel = (-(torch.cdist(pixels, pixels) ** 2) / (2 * 0.08**2)).exp() * is_neighbor
    expected = unary = logits.flatten(1).T
    for _ in range(10):
        expected = unary + 12 * kernel @ expected.softmax(dim=1) / (1 + kernel.sum(dim=1, keepdim=True))
    torch.testing.assert_close(eval.refine_with_crf(logits, colors).flatten(1).T, expected, atol=0.02, rtol=0)


def test_crf_moves_a_boundary_to_the_color_edge():
    x = torch.arange(60.0).expand(40, 60)
    logits, colors = torch.stack([34 - x, x - 34]).div(8).clamp(-1, 1), (x >= 30).float().expand(3, -1, -1)
    assert torch.equal(eval.refine_with_crf(logits, colors).argmax(dim=0), (x >= 30).long())


@pytest.mark.parametrize(
    "counts, nmi, ari",
    [
        ([[0, 3], [5, 0]], 1, 1),
        ([[1, 1], [1, 1]], 0, -0.5),
        ([[2, 0, 0], [0, 1, 1]], 0.8, 4 / 7),  # entropies of 1 and 1.5 bits; 2 and 1 of the 6 pairs are grouped
    ],
)
def test_nmi_and_ari(counts, nmi, ari):
    assert (eval.compute_nmi(np.array(counts)), eval.compute_ari(np.array(counts))) == pytest.approx((nmi, ari))


# ------------------------------------------------ Correspondences


@pytest.mark.parametrize("row_count", [40, 2])
def test_best_buddies_are_mutual_nearest_neighbors(row_count):
    cosines = torch.rand(row_count, 36)
    expected = [[i, j] for i, j in enumerate(cosines.argmax(dim=1).tolist()) if cosines[:, j].argmax() == i]
    assert torch.stack(eval.best_buddies(cosines), dim=1).tolist() == expected


@pytest.mark.parametrize("count, min_saliency, expected", [(6, 3.5, [3, 4, 5]), (1, 0, [5]), (6, 6, [])])
def test_correspondences_are_the_most_salient_best_buddies(count, min_saliency, expected, overlapping_grid):
    descriptors, saliency = torch.eye(6).view(2, 3, 6), torch.arange(1.0, 7).view(2, 3)
    a = make_image_descriptors(descriptors, grid=overlapping_grid, saliency=saliency)
    b = make_image_descriptors(descriptors.flip(0, 1), grid=overlapping_grid, saliency=saliency.flip(0, 1))
    centers = overlapping_grid.get_patch_centers().tolist()
    pairs = torch.stack(eval.find_correspondences(a, b, count, min_saliency), dim=1).tolist()
    assert sorted(pairs) == [[centers[i], centers[5 - i]] for i in expected]


# ------------------------------------------------ t-SNE


def test_neighbor_probabilities_have_the_requested_perplexity():
    p, _ = eval.compute_neighbor_probabilities(torch.randn(200, 16), 12)
    assert (-(p * p.log()).sum(dim=1)).exp().tolist() == pytest.approx([12] * 200, abs=0.02)


def test_no_point_is_its_own_neighbor():
    _, indices = eval.compute_neighbor_probabilities(torch.randn(200, 16), 12)
    assert not (indices == torch.arange(200)[:, None]).any()


@pytest.mark.parametrize("point_count", [12, 150])
def test_tsne_separates_clusters(point_count):
    labels = torch.arange(point_count) % 3
    y = eval.fit_tsne(torch.randn(3, 32)[labels] + 0.3 * torch.randn(point_count, 32), 30)
    assert (labels[torch.cdist(y, y).fill_diagonal_(1e9).argmin(dim=1)] == labels).all()


def test_tsne_of_identical_features_is_finite():
    assert eval.fit_tsne(torch.ones(5, 8), 30).isfinite().all()
