import math

import pytest
import torch

import cfmvit


@pytest.mark.grades("cfmvit.info_nce", 3)
def test_info_nce(rng, is_close, check_gradients, feedback):
    B = rng.randint(4, 8)
    scale = torch.tensor(rng.uniform(1.5, 4), requires_grad=True)
    s = scale.item()
    orthonormal = torch.linalg.qr(torch.randn(9, 9)).Q[:B]
    identical = orthonormal[:1].repeat(B, 1)
    norms = 0.5 + 2 * torch.rand(2, B, 1)
    feedback.error_hint = "The cosines are (B, B), and row i has the label i. To divide by norms, use keepdim=True."
    chance_loss = torch.as_tensor(cfmvit.info_nce(identical.clone(), identical.clone(), scale))
    assert chance_loss.numel() == 1, "Return a scalar: the mean over the batch and the two directions."
    assert chance_loss > 0, "Cross-entropy has a minus sign."
    assert not is_close(chance_loss, math.log(B - 1)), "The softmax's denominator includes the matching pair."
    factor = chance_loss.item() / math.log(B)  # 1 for a mean. A sum differs only by this factor, which is checked last

    def compute_loss(images, texts):
        return torch.as_tensor(cfmvit.info_nce(images.clone(), texts.clone(), scale)).sum() / factor

    aligned_loss = compute_loss(orthonormal, orthonormal)
    hint = "Multiply the cosines by the scale, which is 1/τ, and apply just one softmax: F.cross_entropy has its own."
    assert is_close(aligned_loss, math.log(1 + (B - 1) * math.exp(-s))), hint
    assert is_close(compute_loss(*(norms * orthonormal)), aligned_loss), "L2-normalize both the images and the texts."
    expected = (math.log(math.exp(s) + B - 1) - s / B + math.log(B)) / 2
    asymmetric_losses = [compute_loss(identical, orthonormal).item(), compute_loss(orthonormal, identical).item()]
    hint = "One direction is missing: average the image-to-text and the text-to-image loss."
    assert is_close(asymmetric_losses, [expected] * 2), hint
    images, texts = (torch.randn(B, 9, requires_grad=True) for _ in range(2))
    check_gradients(lambda: compute_loss(images, texts), images=images, texts=texts, scale=scale)

    feedback.partial_points = 2
    hint = "Equal logits must score ln B: take the mean over the batch and over the two directions, not the sum."
    assert is_close(factor, 1), f"It is correct up to a factor of {factor:.3g}. {hint}"


@pytest.mark.grades("cfmvit.split_patches", 1)
def test_split_patches(rng, is_close, feedback):
    n = 4 * rng.randint(4, 9) + 1
    feedback.error_hint = "batch_size is the integer B. Return two index tensors, the masked patches first."
    masked, visible = cfmvit.split_patches(2000, n, 0.75, torch.device("cpu"))
    assert masked.dtype != torch.bool, "Return the indices of the patches, not a boolean mask."
    hint = "The masked indices come first. Compute their count with round(...), not int(...)."
    assert masked.shape == (2000, (3 * n + 1) // 4), hint
    assert cfmvit.split_patches(1, n, 0.25, torch.device("cpu"))[0].numel() == n // 4, "Round to the nearest integer."
    indices = torch.cat([masked, visible], dim=1).sort().values
    assert torch.equal(indices, torch.arange(n).expand(2000, n)), "Each index is masked or visible, exactly once."
    frequencies = masked.flatten().bincount(minlength=n) / 2000
    assert is_close(frequencies, [masked.shape[1] / n] * n, 0.05), "Every image needs its own random permutation."


@pytest.mark.grades("cfmvit.reconstruction_loss", 2)
def test_reconstruction_loss(is_close, check_gradients, feedback):
    direction, orthogonal = torch.linalg.qr(torch.randn(3, 5, 8, 2)).Q.unbind(3)  # unit vectors
    cosines, norms = 2 * torch.rand(3, 5, 1) - 1, 0.5 + 2 * torch.rand(2, 3, 5, 1)
    predicted = (norms[0] * (cosines * direction + (1 - cosines**2).sqrt() * orthogonal)).requires_grad_()
    target = (norms[1] * direction).requires_grad_()
    feedback.error_hint = "Both are (B, masked, D), and a cosine runs along D. To divide by norms, use keepdim=True."
    loss = cfmvit.reconstruction_loss(predicted, target)
    assert is_close(loss + cosines.mean(), 1), "It is 1 - cosine along the last axis, averaged over images and tokens."
    check_gradients(lambda: cfmvit.reconstruction_loss(predicted, target), predicted=predicted)
    cfmvit.reconstruction_loss(predicted, target).backward()
    hint = "The stop-gradient is missing: detach the target, in its norm too, or it would move towards the prediction."
    assert target.grad is None or not target.grad.any(), hint


@pytest.mark.grades("cfmvit.drop_positions", 1)
def test_drop_positions(rng, is_close, feedback):
    positions = (1 + torch.rand(1, 4, 3)).requires_grad_()
    p = rng.uniform(0.15, 0.35)
    feedback.error_hint = "batch_size is the integer B. The draws must be (B, 1, 1), to broadcast over (1, N, D)."
    argument = positions.clone()
    x = cfmvit.drop_positions(argument, 4000, p)
    assert is_close(argument, positions), "Do not modify `positions`: expand shares its memory, and repeat copies it."
    assert x.shape == (4000, 4, 3), "The shape must be (B, N, D), with a draw for each image."
    is_dropped = (x == 0).flatten(1)
    assert torch.equal(is_dropped.any(dim=1), is_dropped.all(dim=1)), "An image keeps all its positions or none."
    assert abs(is_dropped.float().mean() - p) < 0.04, "Draw once for each image; p is the probability of dropping."
    assert (x[~is_dropped[:, 0]] == positions).all(), "Unlike in ordinary dropout, the kept values are not rescaled."
    hint = "Positions may be learned, so each image that keeps them, and no other, must backpropagate to them."
    assert x.requires_grad, hint
    assert is_close(torch.autograd.grad(x.sum(), positions)[0], (~is_dropped).sum(dim=0).view(1, 4, 3)), hint


@pytest.mark.grades("cfmvit.centerness", 1)
def test_centerness(is_close, feedback):
    centers, distances = 100 * torch.rand(20, 2), 5 + 20 * torch.rand(20, 2)
    axis_factors = 0.2 + 0.7 * torch.rand(20, 2)  # √(shorter / longer distance) on each axis
    anchors = torch.cat([centers - 4, centers + 4], dim=1)

    def compute_centerness(left_top, right_bottom):
        """The arguments are the distances (A, 2) from each anchor's center to the sides of its box."""
        return cfmvit.centerness(anchors, torch.cat([centers - left_top, centers + right_bottom], dim=1))

    feedback.error_hint = "Anchors and boxes are (A, 4), with rows of (x1, y1, x2, y2), and anchor i goes with box i."
    hint = "Boxes are (x1, y1, x2, y2). Measure from the anchor's center; at the box's center, it is 1. Return (A,)."
    assert is_close(compute_centerness(distances, distances), torch.ones(20)), hint
    shorter = distances * axis_factors**2
    hint = "Divide the shorter distance by the longer on each axis, then take the square root of the product."
    for sides in [(shorter, distances), (distances, shorter)]:
        assert is_close(compute_centerness(*sides), axis_factors.prod(dim=1)), hint
    hint = "Outside the box it is 0, so clamp on each axis: one negative gives NaN, and two negatives give a positive."
    for signs in torch.tensor([[-1, -1], [-1, 1], [1, -1]]):
        assert is_close(compute_centerness(signs * distances, 2 * distances), torch.zeros(20)), hint


@pytest.mark.grades("cfmvit.ensemble", 2)
def test_ensemble(rng, is_close, feedback):
    p, z = torch.distributions.Dirichlet(torch.full((4,), 3.0)).sample((2, 6))
    logits = p.log() + torch.randn(6, 1), z.log() + torch.randn(6, 1)
    beta = rng.uniform(0.6, 0.9)
    feedback.error_hint = "The logits are (R, 1 + C), with one weight per column. To divide by sums, use keepdim=True."
    scores = cfmvit.ensemble(*logits, torch.tensor([0, 1, beta, 0]))
    assert scores.shape == (6, 4), "The shape must be (R, 1 + C)."
    assert (scores >= 0).all(), "The inputs are logits, and the result is probabilities: p and z each need a softmax."
    detector_only = cfmvit.ensemble(*logits, torch.zeros(4))
    assert not is_close(detector_only, z), "The weights are swapped: w is the weight of z."
    hint = "To normalize the scores, divide by their sum: a softmax flattens them."
    assert not is_close(detector_only, p.softmax(dim=1)), hint
    assert is_close(detector_only, p), "With w = 0 it must return p, the softmax of p_logits over the classes."
    hint = "Each class has its own weight, so apply both softmaxes first."
    assert is_close((scores[:, 1] / scores[:, 0]).log(), (z[:, 1] / p[:, 0]).log()), hint
    log_ratio = (scores[:, 2] / scores[:, 0] * p[:, 0] / p[:, 2]).log()
    assert is_close(log_ratio, beta * (z[:, 2] / p[:, 2]).log()), "The mean is geometric, not arithmetic."
    feedback.partial_points = 1
    hint = "The geometric mean is correct. Now normalize each region's scores to sum to 1."
    assert is_close(scores.sum(dim=1), torch.ones(6)), hint
