"""The weighted k-NN vote of vit.py."""

import math

import pytest
import torch

import vit

LABELS = torch.tensor([0, 1, 1, 2])
QUERY = torch.tensor([[1.0, 0.0]])


def test_knn_vote_is_exponential_in_cosine_similarity():
    bank = torch.tensor([[5.0, 0.0], [0.8, 0.6], [0.8, -0.6], [0.0, 1.0]])
    [votes] = vit.compute_knn_votes(bank, LABELS, QUERY, [20])  # one vote of exp(1 / 0.07), two of exp(0.8 / 0.07)
    assert votes[0, 0] / votes[0, 1] == pytest.approx(math.exp(0.2 / 0.07) / 2, rel=1e-4)


def test_two_close_neighbors_outvote_the_nearest_if_k_includes_them():
    bank = torch.tensor([[5.0, 0.0], [0.99, 0.14], [0.99, -0.14], [0.0, 1.0]])
    assert [votes.argmax() for votes in vit.compute_knn_votes(bank, LABELS, QUERY, [1, 3])] == [0, 1]
