import math
from random import Random

import numpy as np
import pytest
import torch

import fractals


class LimitedRandom(Random):
    """Fails after 100,000 draws, to stop a rejection sampler that would run for hours."""

    draw_count = 0

    def random(self):
        self.draw_count += 1
        assert self.draw_count < 100_000, "Rejection sampling takes too long: derive the valid range of each value."
        return super().random()


@pytest.mark.grades("fractals.sample_singular_values", 3)
def test_sample_singular_values(rng, is_close):
    for _ in range(300):
        n = rng.randint(2, 6)
        alpha = rng.uniform(0.3, 2.7) * n
        limited_rng = LimitedRandom(rng.random())
        sigmas, next_sigmas = (np.array(fractals.sample_singular_values(n, alpha, limited_rng)) for _ in range(2))
        assert sigmas.shape == (n, 2), "Return n pairs."
        hint = "Σ (σ₁ + 2σ₂) must be alpha: the last pair must contribute the remainder."
        assert is_close(sigmas.sum(axis=0) @ [1, 2], alpha), hint
        differences = np.diff(sigmas, prepend=1, append=0)
        hint = "1 ≥ σ₁ ≥ σ₂ ≥ 0 is violated: each later map adds at most 3, which limits the remainder."
        assert differences.max() < 1e-9, hint
        assert (sigmas != next_sigmas).any(), "The values must be random."
    first, second = (fractals.sample_singular_values(3, 4.2, Random(1)) for _ in range(2))
    assert is_close(first, second), "Draw from `rng` alone."


@pytest.mark.grades("fractals.sample_system", 2)
def test_sample_system(rng, is_close, feedback, monkeypatch):
    sigmas = [(0.9, 0.5), (0.6, 0.1), (0.4, 0.3)]
    alphas = []  # the argument of each call
    monkeypatch.setattr(fractals, "sample_singular_values", lambda n, alpha, rng: alphas.append(alpha) or sigmas)
    feedback.error_hint = "sample_singular_values returns a list of pairs. Each A is (2, 2), with b as a third column."
    systems = np.array([fractals.sample_system(3, rng) for _ in range(200)])
    assert systems.shape[1:] == (3, 2, 3), "A system is (n, 2, 3): each A, with its b as a third column."
    A, b = systems[..., :2], systems[..., 2]
    hint = "A must have the sampled singular values: use np.diag for Σ, true rotations for U and V, and @, not *."
    assert is_close(np.linalg.svd(A)[1], [sigmas] * 200), hint
    assert 0.3 < (np.linalg.det(A) < 0).mean() < 0.7, "Half of the maps must reflect the plane: flip signs at random."
    is_rotated = [abs((x @ x.swapaxes(2, 3))[..., 0, 1]).mean() > 0.05 for x in (A, A.swapaxes(2, 3))]
    assert all(is_rotated), "Σ needs a rotation on each side."
    assert not is_close(abs(A[..., 0, 1]), abs(A[..., 1, 0])), "Sample U and V independently."
    assert -1 <= b.min() < -0.9 and 0.9 < b.max() <= 1, "Each entry of b is uniform in [-1, 1]."
    hint = "If alpha is None, sample it from get_sigma_factor_range(n)."
    assert 4 <= min(alphas) < 4.1 and 4.4 < max(alphas) <= 4.5, hint
    first, second = (fractals.sample_system(3, Random(1), alpha=2.5) for _ in range(2))
    assert alphas[-1] == 2.5 and is_close(first, second), "Use the alpha that is passed, and draw from `rng` alone."


@pytest.mark.grades("fractals.map_probabilities", 1)
def test_map_probabilities(rng, is_close, feedback):
    a = rng.uniform(0.1, 0.3)
    system = np.array([[[a, 0, 5], [0, a, 1]], [[0, 2 * a, 0], [a, 0, 2]], [[2 * a, a, 1], [a, 2 * a, 0]]])
    feedback.error_hint = "A system is (N, 2, 3), and A is the first two columns of each map. Return an array (N,)."
    p = fractals.map_probabilities(system)
    assert p.min() > 0, "A reflection has a negative determinant: the area is its absolute value."
    assert is_close(p, [1 / 6, 2 / 6, 3 / 6]), "The probabilities must be proportional to |det A|, and sum to 1."


@pytest.mark.grades("fractals.chaos_game", 3)
def test_chaos_game(rng, is_close):
    """The maps send the unit square to disjoint regions, so a point's position identifies the maps that produced it."""
    s, key = rng.uniform(0.15, 0.25), rng.getrandbits(32)
    system = np.array([[[0.4, 0.05, 0], [0, 0.4, 0]], [[0, -s, 1], [0.4, 0, 0]], [[-s, 0, 1], [0, s, 0.7]]])
    translated = system.copy()  # by (3, 3), so that the origin is far from the attractor
    translated[..., 2] += 3 - 3 * system[..., :2].sum(axis=2)
    point_count = 100 * fractals.CHAIN_COUNT
    xs, ys = fractals.chaos_game(translated, point_count, key)
    hint = "Return x and y, each (points // CHAIN_COUNT, CHAIN_COUNT)."
    assert xs.shape == ys.shape == (100, fractals.CHAIN_COUNT), hint
    assert xs.dtype == ys.dtype == np.float32, "Create both arrays with dtype float32."
    are_distinct = len(np.unique(xs[-1] + 1j * ys[-1])) > 100 and len(np.unique(xs + 1j * ys)) > 0.3 * xs.size
    assert are_distinct, "The chains must differ from each other: every step of each needs its own draws."

    points = np.stack([xs.ravel(), ys.ravel()], axis=1) - 3
    inverses = np.linalg.inv(system[..., :2])
    for _ in range(3):  # invert the last three steps
        preimages = np.einsum("mij,pmj->pmi", inverses, points[:, None] - system[..., 2])  # (points, maps, 2)
        is_inside = (abs(preimages - 0.5) < 0.501).all(axis=2)
        assert is_inside.any(axis=1).all(), (
            "Points lie off the attractor: start from sample_initial_points, or discard 20 steps; "
            "compute y from the old x."
        )
        hint = "Sample each map with the probability that `map_probabilities` returns, with a new draw for every step."
        assert is_close(is_inside.mean(axis=0), fractals.map_probabilities(system), 0.03), hint
        points = preimages[is_inside]
    same_key_xs, other_key_xs = (fractals.chaos_game(translated, point_count, k)[0] for k in (key, key // 2))
    hint = "The draws must depend on the key alone: use hash_to_uniform(key, i)."
    assert (same_key_xs == xs).all() and (other_key_xs != xs).any(), hint


@pytest.mark.grades("fractals.multi_label_loss", 1)
def test_multi_label_loss(rng, is_close, check_gradients, feedback):
    C = rng.randint(6, 12)
    targets = torch.ones(3, C).tril()  # images with 1, 2 and 3 classes
    zero_logits = torch.zeros(3, C)

    def compute_loss(logits):
        return torch.as_tensor(fractals.multi_label_loss(logits.clone(), targets.clone()))

    def compute_loss_increase(row, column):
        """Return how much the loss rises when one logit goes from -1 to 1."""
        logits = zero_logits.clone()
        logits[row, column] = 1
        return (compute_loss(logits) - compute_loss(-logits)).item()

    feedback.error_hint = "Logits and targets are (B, C), and each image has one weight: (B, 1), so use keepdim=True."
    assert compute_loss(zero_logits).shape == (), "Return a scalar: the mean over images and classes."
    assert compute_loss(zero_logits) > 0, "Cross-entropy has a minus sign."
    hint = "Confident, correct logits must have a loss of 0: apply one sigmoid to each logit, and no softmax."
    assert is_close(compute_loss(24 * targets - 12), 0), hint
    positive_weights = [-compute_loss_increase(row, 0) for row in range(3)]
    expected_weights = [C / (row + 1) * compute_loss_increase(row, -1) for row in range(3)]
    hint = "A positive weighs C / (the number of classes in that image) times as much as a negative."
    assert is_close(positive_weights, expected_weights), hint
    assert is_close(compute_loss(zero_logits), math.log(2) * (2 - 2 / C)), "Take the mean over images and classes."
    logits = torch.randn(3, C, requires_grad=True)
    check_gradients(lambda: compute_loss(logits), logits=logits)
    if not compute_loss(200 - 400 * targets).isfinite():
        feedback.note = "The log of a sigmoid can be -inf for a large logit, which ends a run; F.logsigmoid is stable."
