"""The readers and writers of eval.py: images, masks, ground truth and animations."""

import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image, ImageFilter, ImageSequence
from torchvision.transforms.v2.functional import affine_keypoints

import eval
import vit

# ------------------------------------------------ Images


@pytest.mark.parametrize("size", [(500, 375), (160, 160), (333, 901), (3, 2)])
def test_center_crop_matches_torchvision(size):
    pixels = np.random.default_rng(0).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    expected = TF.center_crop(TF.resize(Image.fromarray(pixels), 256, TF.InterpolationMode.BICUBIC), 224)
    assert abs(np.asarray(eval.load_center_crop(pixels, 224), int) - np.asarray(expected)).max() <= 2


def test_affine_transform_moves_keypoints_with_their_pixels():
    image = Image.new("L", (300, 200))
    image.paste(255, (58, 38, 62, 42))
    rows, columns = np.nonzero(np.array(eval.apply_affine(image, 0.6)) > 100)
    [point], _ = affine_keypoints(
        torch.tensor([[60.0, 40.0]]), (200, 300), *eval.get_affine_parameters(image.size, 0.6)
    )
    assert point.tolist() == pytest.approx([columns.mean() + 0.5, rows.mean() + 0.5], abs=1)


def test_animation_preserves_frames_and_colors(tmp_path):
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    output = SimpleNamespace(claim_path=tmp_path.joinpath)
    eval.save_animation(output, "a.gif", (Image.new("RGB", (9, 6), color) for color in colors), fps=10)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.info["loop"] == 0
        frames = [(x.convert("RGB").getpixel((4, 3)), x.info["duration"]) for x in ImageSequence.Iterator(gif)]
    assert frames == [(color, 100) for color in colors]


# ------------------------------------------------ Ground truth


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_arrays_are_read_as_lists(protocol, tmp_path):
    matrix = np.arange(6.0).reshape(2, 3)
    arrays = [matrix, matrix.T, matrix.astype(">i2"), np.array([], int), np.float32(0.5)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"arrays": arrays, "name": "é"}, protocol))
    assert vit.read_pickle(tmp_path / "a.pkl") == {"arrays": [x.tolist() for x in arrays], "name": "é"}


def test_pickled_empty_array_allocates_no_rows(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(np.empty((10**6, 0))))
    assert vit.read_pickle(tmp_path / "a.pkl") == []


def test_pickled_objects_are_rejected_without_being_executed(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    for content in (MakesDirectory(), np.array([MakesDirectory()]), np.array([None])):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(vit.InputError, match="a.pkl"):
            vit.read_pickle(tmp_path / "a.pkl")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("box", [[0, 0, 5], [5, 0, 0, 5], [0, 0, 1e9, 1e9], [0, 0, None, 5]])
def test_invalid_query_box_is_rejected(box, tmp_path):
    saved = dict(imlist=["a"], qimlist=["a"], gnd=[dict(easy=[0], hard=[], junk=[], bbx=box)])
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(saved))
    with pytest.raises(vit.InputError, match="a.pkl.*bbx"):
        eval.read_revisited_ground_truth(tmp_path / "a.pkl")


def test_keypoint_that_overflows_a_float_is_rejected(tmp_path):
    (tmp_path / "a.json").write_text(f'{{"cat": [[{10**400}, 1.5]]}}')
    with pytest.raises(vit.InputError, match="a.json.* cat "):
        eval.read_keypoints(str(tmp_path / "a.json"), {"cat": tmp_path / "cat.jpg"})


def test_hidden_keypoints_are_nan(tmp_path):
    vit.write_atomic(tmp_path / "a.json", {"cat": [[5, 6], [5, 6, 2], [5, 6, 0], [-1, -1]]})
    keypoints = eval.read_keypoints(str(tmp_path / "a.json"), {"cat": tmp_path / "cat.jpg"})["cat"]
    assert keypoints[:2].tolist() == [[5, 6], [5, 6]] and keypoints[2:].isnan().all()


@pytest.fixture
def image_paths(tmp_path):
    return {name: tmp_path / f"{name}.jpg" for name in ("a/0", "b/0", "b/1")}


def test_ground_truth_key_may_omit_the_extension_or_the_directory(image_paths):
    assert eval.look_up_by_image_name({"a/0": 1, "b/0.jpg": 2, "1": 3}, image_paths, "") == {
        "a/0": 1,
        "b/0": 2,
        "b/1": 3,
    }


def test_ambiguous_ground_truth_key_is_rejected(image_paths):
    with pytest.raises(vit.InputError, match="a/0"):
        eval.look_up_by_image_name({"0": 1, "1": 3}, image_paths, "")


# ------------------------------------------------ Masks

DISC = np.hypot(*np.mgrid[-16:16, -20:20]) < 11
STRIPE = np.arange(40) > 36  # beside the disc
GRAY_DISC = Image.fromarray(DISC).convert("L")
FOUR_LEVELS = np.kron([[0, 85, 170, 255]], np.ones((3, 3))).astype(np.uint8)


def make_indexed_image(indices, *colors):
    return eval.to_palette_image(indices, [value for color in colors for value in color])


def make_transparent_disc(color, alpha=255):
    """The transparent background has the same RGB values as the disc."""
    image = Image.new("RGB", (40, 32), color)
    image.putalpha(Image.fromarray(np.uint8(alpha * DISC)))
    return image


def save_and_read_mask(image, path, **save_options):
    image.save(path, **save_options)
    return eval.read_mask(path)


DISC_ENCODINGS = {
    "1.png": Image.fromarray(DISC),
    "L.png": GRAY_DISC,
    "LA.png": make_transparent_disc("white").convert("LA"),
    "ones.png": Image.fromarray(DISC.astype(np.uint8)),
    "16.png": Image.fromarray(DISC * np.uint16(65535)),
    "RGB.bmp": GRAY_DISC.convert("RGB"),
    "P.png": eval.to_palette_image(DISC),
    "void.png": eval.to_palette_image(DISC + 255 * STRIPE),
    "swapped_indices.png": make_indexed_image(~DISC, (255, 0, 0), (0, 0, 0)),
    "grays.gif": GRAY_DISC,
    "black_on_transparent.png": make_transparent_disc("black"),
    "speckle.png": Image.fromarray(np.uint8(255 * DISC + 3 * (np.arange(DISC.size) == 5).reshape(DISC.shape))),
    "viridis.png": make_indexed_image(DISC, (68, 1, 84), (253, 231, 36)).convert("RGBA"),  # as plt.imsave writes it
    "white.jpg": GRAY_DISC,
    "blurred.png": GRAY_DISC.filter(ImageFilter.GaussianBlur(0.6)),
    "float.tif": Image.fromarray(DISC.astype(np.float32)),
    "red.png": eval.to_palette_image(DISC).convert("RGB"),
    "red_on_transparent.png": make_transparent_disc("red"),
    "translucent.png": make_transparent_disc("red", alpha=100),
    "on_white.png": make_indexed_image(DISC, (255, 255, 255), (255, 0, 0)),
    "blurred_palette.png": GRAY_DISC.filter(ImageFilter.GaussianBlur(0.6)).convert("RGB").convert("P"),
}


@pytest.mark.parametrize("name", DISC_ENCODINGS)
def test_binary_mask_is_read_from_each_encoding(name, tmp_path):
    assert np.array_equal(save_and_read_mask(DISC_ENCODINGS[name], tmp_path / name) > 0, DISC)


def test_mask_palette_is_pascal_vocs():
    assert eval.VOC_PALETTE[:15] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128]


@pytest.mark.parametrize(
    "image", [Image.new("L", (40, 32)), Image.new("RGBA", (40, 32)), eval.to_palette_image(0 * DISC + 255 * STRIPE)]
)
def test_empty_mask_is_all_background(image, tmp_path):
    assert np.array_equal(save_and_read_mask(image, tmp_path / "a.png"), 0 * DISC)


def test_each_gray_level_is_a_label_and_white_is_1(tmp_path):
    labels = save_and_read_mask(Image.fromarray(FOUR_LEVELS), tmp_path / "a.png")
    assert np.array_equal(labels, np.where(FOUR_LEVELS == 255, 1, FOUR_LEVELS))


def test_each_rgb_color_is_a_label(tmp_path):
    image = eval.to_palette_image(FOUR_LEVELS // 85).convert("RGB")
    assert len(np.unique(save_and_read_mask(image, tmp_path / "a.png"))) == 4


@pytest.mark.parametrize("thin_label, disc_label", [(128, 255), (1, 2)])
def test_thin_label_is_not_mistaken_for_antialiasing(thin_label, disc_label, tmp_path):
    image = Image.fromarray(np.uint8(thin_label * (np.arange(40) == 3) + disc_label * DISC))
    assert (save_and_read_mask(image, tmp_path / "a.png")[:, 3] == thin_label).all()


@pytest.mark.parametrize(
    "name, image, cause",
    [
        ("two.jpg", Image.fromarray(np.uint8(128 * DISC + 255 * STRIPE)), "JPEG"),
        ("a.png", Image.fromarray(np.uint8(DISC + 255 * STRIPE)), "void"),
        ("thin.png", Image.fromarray(np.uint8(DISC + 255 * (np.arange(40) == 3))), "void"),
        ("trimap.png", Image.fromarray(np.uint8(2 - DISC + STRIPE)), "no black"),
        ("blues.png", make_indexed_image(DISC, (247, 251, 255), (8, 48, 107)).convert("RGBA"), "no black"),
        ("b.png", make_indexed_image(DISC + 2 * STRIPE, (0, 0, 0), (255, 0, 0), (0, 130, 0)).convert("RGB"), "luma"),
    ],
)
def test_ambiguous_mask_is_rejected(name, image, cause, tmp_path):
    with pytest.raises(vit.InputError, match=f"{name}.*{cause}"):
        save_and_read_mask(image, tmp_path / name)


@pytest.mark.parametrize("name, blur", [("a.jpg", 0), ("a.jpg", 2), ("a.png", 0.4), ("a.png", 2), ("a.png", 6)])
def test_jpeg_noise_and_blur_preserve_a_masks_area(name, blur, tmp_path):
    expected = vit.draw_scene(0, 256).mask
    image = Image.fromarray(expected).convert("L").filter(ImageFilter.GaussianBlur(blur))
    assert eval.jaccard(save_and_read_mask(image, tmp_path / name, quality=50) > 0, expected) > 0.99
