"""Properties of cfmvit.py's boxes, masks, windows and tokenizer, on seeded random inputs."""

import math

import numpy as np
import pytest
import torch
from torchvision import ops

import cfmvit


@pytest.fixture(params=range(12))
def rng(request):
    torch.manual_seed(request.param)
    return np.random.default_rng(request.param)


# ------------------------------------------------ Boxes


@pytest.fixture
def box_pairs(rng):
    """Two tensors of 50 xyxy boxes, at one random scale from 0.1 to 1,000."""
    scale = 10 ** rng.uniform(-1, 3)
    centers, sizes = scale * torch.rand(2, 50, 2), scale * (0.02 + torch.rand(2, 50, 2))
    return ops.box_convert(torch.cat([centers, sizes], dim=2), "cxcywh", "xyxy").double().unbind()


def test_box_decoding_inverts_encoding(box_pairs):
    regions, boxes = box_pairs
    deltas = cfmvit.BOX_CODER.encode_single(boxes, regions)
    torch.testing.assert_close(cfmvit.BOX_CODER.decode_single(deltas, regions), boxes)


def test_box_encoding_is_invariant_to_scale_and_translation(box_pairs):
    a, b = box_pairs
    encode = cfmvit.BOX_CODER.encode_single
    torch.testing.assert_close(encode(3 * a + 7, 3 * b + 7), encode(a, b))


def test_paired_iou_matches_torchvision(box_pairs):
    torch.testing.assert_close(cfmvit.compute_paired_iou(*box_pairs), ops.box_iou(*box_pairs).diagonal())


def test_clip_boxes_matches_torchvision(box_pairs, rng):
    boxes, _ = box_pairs
    size = boxes.median() * torch.tensor(rng.uniform(0.2, 2, 2))  # width, height
    assert torch.equal(cfmvit.clip_boxes(boxes, size), ops.clip_boxes_to_image(boxes, size.tolist()[::-1]))


def test_centerness_is_at_most_one_and_positive_only_inside_the_box(box_pairs):
    a, b = box_pairs
    center = (a[:, :2] + a[:, 2:]) / 2
    centerness = cfmvit.centerness(a, b)
    assert torch.equal(centerness > 0, ((b[:, :2] < center) & (center < b[:, 2:])).all(dim=1))
    assert centerness.max() <= 1


# ------------------------------------------------ Masks


def decode_segmentation(segmentation, height, width):
    return np.asarray(cfmvit.decode_mask({"segmentation": segmentation}, dict(id=0, height=height, width=width))) > 0


def sample_mask(rng, height, width):
    """Return a mask (height, width) with random pixels in a random box, and the RLE that encode_mask gives."""
    top, left = int(rng.integers(height)), int(rng.integers(width))
    crop = rng.random((rng.integers(1, height - top + 1), rng.integers(1, width - left + 1))) < rng.random()
    mask = np.zeros((height, width), bool)
    mask[top : top + crop.shape[0], left : left + crop.shape[1]] = crop
    return mask, cfmvit.encode_mask(crop, top, left, height, width)


def test_decode_mask_inverts_encode_mask(rng):
    height, width = rng.integers(1, 300, 2).tolist()
    mask, rle = sample_mask(rng, height, width)
    assert (decode_segmentation(rle, height, width) == mask).all()


def test_rle_area_and_intersection_match_pixel_counts(rng):
    height, width = rng.integers(1, 300, 2).tolist()
    a, rle_a = sample_mask(rng, height, width)
    b = rng.random((height, width)) < rng.random()
    intervals_a, intervals_b = (
        cfmvit.annotation_to_intervals({"segmentation": rle}, dict(id=0, height=height, width=width))
        for rle in (rle_a, cfmvit.encode_mask(b, 0, 0, height, width))
    )
    assert cfmvit.compute_mask_area(intervals_b) == b.sum()
    assert cfmvit.compute_mask_intersection(intervals_a, intervals_b) == (a & b).sum()


@pytest.fixture
def polygon(rng):
    """The vertices x + iy of a convex polygon, which may extend beyond an image of 60 x 50 pixels."""
    angles = np.sort(rng.uniform(0, 2 * math.pi, rng.integers(3, 12)))
    return complex(*rng.uniform(0, 50, 2)) + rng.uniform(5, 40) * np.exp(1j * angles)


def rasterize_polygon(vertices):
    return decode_segmentation([vertices.copy().view(float).tolist()], 50, 60)


def test_polygon_mask_is_accurate_to_half_a_pixel(polygon):
    edges, (y, x) = np.roll(polygon, -1) - polygon, np.indices((50, 60)) + 0.5
    signed_distance = (((x + 1j * y)[..., None] - polygon) * np.conj(edges) / abs(edges)).imag.min(axis=2)
    mask = rasterize_polygon(polygon)
    assert mask[signed_distance > 0.5].all() and not mask[signed_distance < -0.5].any()


def test_polygon_mask_is_independent_of_first_vertex_and_direction(polygon):
    for vertices in (np.roll(polygon, 2), polygon[::-1]):
        assert (rasterize_polygon(vertices) == rasterize_polygon(polygon)).all()


# ------------------------------------------------ Windows


def test_window_partition_is_row_major(rng):
    batch_size, grid_size, h, w = rng.integers(1, 6, 4).tolist()
    x = torch.randn(batch_size, grid_size * h, grid_size * w, 3)
    i, row, column = rng.integers([batch_size, grid_size, grid_size]).tolist()
    expected = x[i, row * h : (row + 1) * h, column * w : (column + 1) * w].flatten(0, 1)
    assert torch.equal(cfmvit.window_partition(x, grid_size)[(i * grid_size + row) * grid_size + column], expected)


def test_window_unpartition_inverts_window_partition(rng):
    batch_size, grid_size, h, w = rng.integers(1, 6, 4).tolist()
    x = torch.randn(batch_size, grid_size * h, grid_size * w, 3)
    assert torch.equal(cfmvit.window_unpartition(cfmvit.window_partition(x, grid_size), grid_size, *x.shape[1:3]), x)


# ------------------------------------------------ The tokenizer


@pytest.fixture
def texts(rng):
    """Twenty strings of mixed scripts, whitespace and control characters."""
    alphabet = [*"abAB  .,'-_\t\n\0éßЖ猫ﬁ🐈\u0301\u200b", *map(chr, rng.integers(0xD800, size=9))]
    return ["".join(alphabet[i] for i in rng.integers(len(alphabet), size=rng.integers(40))) for _ in range(20)]


@pytest.fixture
def text_encoder(texts, rng):
    """An encoder with a vocabulary of random size, built from half of the texts."""
    cfg = cfmvit.TextEncoderConfig(text_width=8, text_depth=1, text_length=999, vocab_size=int(rng.integers(30)))
    return cfmvit.TextEncoder(cfg, cfmvit.build_vocabulary(texts[:10]), dim=4)


def test_tokens_decode_to_the_words_of_the_text(text_encoder, texts):
    """Token 1 starts a text, tokens 2 to 257 are UTF-8 bytes, and the rest are words."""
    pieces = {2 + byte: bytes([byte]) for byte in range(256)}
    pieces |= {token: f"{word} ".encode() for word, token in text_encoder.vocabulary.items()}
    for text in texts:
        start, *tokens = text_encoder.tokenize(text)
        assert start == 1
        assert b"".join(pieces[token] for token in tokens).decode().split() == cfmvit.split_words(text)


def test_tokens_are_independent_of_whitespace(text_encoder, texts):
    for text in texts:
        assert text_encoder.tokenize(f"\n{text.replace(' ', '  ')} ") == text_encoder.tokenize(text)


def test_text_embeddings_are_finite(text_encoder, texts):
    assert text_encoder(texts).isfinite().all()
