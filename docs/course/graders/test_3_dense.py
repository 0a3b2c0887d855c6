import math

import numpy as np
import pytest
import torch

import eval
import vit


@pytest.mark.grades("eval.mass_mask", 2)
def test_mass_mask(rng, feedback):
    maps = torch.rand(2, 3, 5, 7) ** 3 * (0.1 + torch.rand(2, 3, 1, 1))
    fraction = rng.uniform(0.4, 0.8)
    feedback.error_hint = "Any axes may come before (h, w): flatten the last two, and work along the last."
    masks = eval.mass_mask(maps, fraction)
    assert masks.shape == maps.shape and masks.dtype == torch.bool, "Return a boolean tensor of the input's shape."
    for x, mask in zip(maps.flatten(0, 1), masks.flatten(0, 1), strict=True):
        assert mask.any() and not mask.all(), "The fraction is of each map's own sum, which need not be 1."
        assert x[mask].min() > x[~mask].max(), "Keep the largest values, and undo the sorting afterwards."
        assert x[mask].sum() > fraction * x.sum() - 1e-5, (
            "Too few patches: they must reach that fraction of the map's own sum, so keep the patch that crosses it."
        )
        assert x[mask].sum() - x[mask].min() < fraction * x.sum() + 1e-5, (
            "Too many patches: the fraction is of the map's own sum, not of its patch count. The smallest is redundant."
        )


@pytest.mark.grades("eval.propagate", 3)
def test_propagate(rng, is_close, feedback):
    w, h, D = 9, 6, 108
    context = torch.eye(D)[torch.randperm(D)].view(w, h, 2, D)  # all features are orthogonal
    labels = torch.rand(w, h, 2, 3)
    shifted = context[:, :, 1].roll((2, 2), (0, 1))
    feedback.error_hint = "Compare a target patch with all w·h·T context patches. `radius` may be math.inf, a float."
    unrestricted = eval.propagate(shifted, context, labels, math.inf, 1)
    assert unrestricted.shape == (w, h, 3), "The shape must be (w, h, C)."
    hint = "With k = 1, copy the best patch's label, from any frame, with a weight of 1: the softmax comes after topk."
    assert is_close(unrestricted, labels[:, :, 1].roll((2, 2), (0, 1))), hint

    windowed = eval.propagate(shifted, context, labels, 2, 1)
    hint = "The window is a square, and it includes a distance of exactly `radius`."
    assert is_close(windowed[2:, 2:], unrestricted[2:, 2:]), hint
    constant_context = torch.full((w, h, 2, 4), 0.5)
    static_labels = labels[:, :, :1].repeat(1, 1, 2, 1)
    propagated = eval.propagate(-constant_context[:, :, 0], constant_context, static_labels, 0, 1)
    hint = "Patches beyond `radius` must not vote: set them to -inf before topk, since a cosine can be negative."
    assert is_close(propagated, static_labels[:, :, 0]), hint
    is_matched = (windowed == unrestricted).all(dim=2)  # roll wraps the first 2 rows and columns from the far side
    assert not is_matched[:2].any() and not is_matched[:, :2].any(), "Patches beyond `radius` must not vote."
    for shift in [(3, 0), (0, 3)]:
        propagated = eval.propagate(context[:, :, 1].roll(shift, (0, 1)), context, labels, 2, 1)
        assert not (propagated == labels[:, :, 1].roll(shift, (0, 1))).all(dim=2).any(), "The window is too large."

    temperature = rng.uniform(0.1, 0.4)
    target = (6 * context[:, :, 0] + 3 * context[:, :, 1] + 2 * shifted) / 7
    votes = eval.propagate(target, context, torch.eye(2).repeat(w, h, 1, 1), 3, 2, temperature)
    hint = "The weights of the k best sum to 1: the softmax comes after topk."
    assert is_close(votes.sum(dim=2), torch.ones(w, h)), hint
    hint = "Only the k best vote, each with exp(cosine / temperature)."
    assert is_close((votes[..., 0] / votes[..., 1]).log(), torch.full((w, h), 3 / 7 / temperature), 1e-3), hint


@pytest.mark.grades("eval.jaccard", 1)
def test_jaccard(rng, is_close, feedback):
    true_positives, false_positives, false_negatives = (rng.randint(3, 15) for _ in range(3))
    union = true_positives + false_positives + false_negatives
    outcomes = ["tp"] * true_positives + ["fp"] * false_positives + ["fn"] * false_negatives + ["tn"] * (60 - union)
    outcomes = np.array(rng.sample(outcomes, 60)).reshape(6, 10)
    prediction, ground_truth = np.isin(outcomes, ["tp", "fp"]), np.isin(outcomes, ["tp", "fn"])
    feedback.error_hint = "The masks are NumPy arrays, not tensors: combine them with & and |, not `and` and `or`."
    hint = "Return the intersection over the union, from 0 to 1. The union counts a shared pixel once."
    assert is_close(eval.jaccard(prediction, ground_truth), true_positives / union), hint
    feedback.error_hint = hint = "Two empty masks give 0 / 0. They are identical, so return 1."
    assert is_close(eval.jaccard(prediction & False, ground_truth & False), 1), hint


@pytest.mark.grades("eval.descriptor_maps", 2)
@torch.no_grad()
def test_descriptor_maps(rng, is_close, feedback):
    """This grader needs a working ViT."""
    model, model_without_cls = (
        vit.ViT(vit.BackboneConfig("vit_nano", 4, 2, 16, pool)).eval() for pool in ("cls", "patches")
    )
    images = torch.randn(2, 3, 8, 12)
    vit.init_linear_layers(model, fan_in=True)
    feedback.error_hint = "It needs a ViT whose `embed` takes images of any size."
    attention = model.attention_maps(images).sum(dim=1)
    feedback.error_hint = "Drop CLS, then reshape to (h, w). model.spec.get_grid_size gives each, and they may differ."
    outputs = {}
    for layer in (rng.randint(1, 2), 3):
        model.blocks[layer].register_forward_hook(lambda _, x, y: outputs.update(token=y))
        model.blocks[layer].attn.qkv.register_forward_hook(lambda _, x, y: outputs.update(qkv=y))
        model.forward_features(images)
        query, key, value = outputs["qkv"].chunk(3, dim=2)
        for facet, tokens in dict(query=query, key=key, value=value, token=outputs["token"]).items():
            descriptors, saliency = eval.descriptor_maps(model, images, layer, facet)
            hint = "Descriptors are (B, h, w, D), without CLS; spec.get_grid_size gives h and w."
            assert descriptors.shape == (2, 3, 5, 96), hint
            actual, expected = descriptors.flatten(1, 2), tokens[:, 1:]
            has_same_values = is_close(actual.flatten().sort().values, expected.flatten().sort().values)
            hint = "The values are correct, but not their order: (B, h, w, heads, d), then concatenate the heads."
            assert is_close(actual, expected) or not has_same_values, hint
            hint = "q, k and v come from norm1 of the block's input, and the token is its output. Layers count from 0."
            assert is_close(actual, expected), f"The {facet} is wrong: {hint}"
        hint = "Saliency is (B, h, w), divided by its mean in each image."
        assert saliency.shape == (2, 3, 5) and is_close(saliency.mean(dim=(1, 2)), [1, 1]), hint
        ratio = saliency / attention
        assert is_close(ratio, ratio[:, :1, :1].expand(2, 3, 5)), "Saliency is model.attention_maps, for any `layer`."
        feedback.error_hint = "`layer` may be the last block, whose forward model.attention_maps does not call."
    feedback.partial_points = 1
    feedback.error_hint = hint = "Not every ViT has a CLS token: use model.patch_token_slice."
    assert eval.descriptor_maps(model_without_cls, images, 1, "key")[0].shape == (2, 3, 5, 96), hint


@pytest.mark.grades("eval.best_buddies", 2)
def test_best_buddies(rng, feedback):
    cosines = torch.rand(9, 12) / 2
    rows, columns = rng.sample(range(9), 4), rng.sample(range(12), 4)
    cosines[rows[0]] = cosines[:, columns[0]] = 0.7  # the one-way nearest neighbors of all unpaired patches
    cosines[rows, columns] = 0.9
    feedback.error_hint = "The two images may have different patch counts. Return two index tensors, each (pairs,)."
    i, j = eval.best_buddies(cosines)
    assert i.ndim == j.ndim == 1, "Return two index tensors, each (pairs,)."
    actual, expected = set(zip(i.tolist(), j.tolist(), strict=True)), set(zip(rows, columns, strict=True))
    assert actual >= expected, "Return the rows i first, then the columns j, for every mutual pair."
    assert len(i) == len(expected), "Nearest neighbors must be mutual: check the other direction too."
