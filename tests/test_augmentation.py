"""The batched augmentations, compared with Pillow and torchvision on single images."""

import itertools
import random

import numpy as np
import pytest
import torch
import torchvision.transforms as T
import torchvision.transforms.functional as TF
from PIL import Image, ImageFilter, ImageOps

import dino
import eval
import vit


def make_batch(image, batch_size, resolution):
    """Return an ImageBatch of batch_size copies of `image`."""
    return vit.ImageDataset([(np.asarray(image), 0)], resolution, cache_gb=1)[torch.zeros(batch_size, dtype=torch.long)]


def compute_ks_distance(a, b):
    """Return the Kolmogorov-Smirnov distance between two samples."""
    points = np.concatenate([a, b])
    return np.abs(np.sort(a).searchsorted(points) / len(a) - np.sort(b).searchsorted(points) / len(b)).max()


@pytest.fixture
def maximum_uniform_draws(monkeypatch):
    """Tensor.uniform_ returns the upper bound of its range."""
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda x, low, high: x.fill_(high))


@pytest.mark.parametrize("size", [12, 40, 90])
def test_resized_crop_matches_pillow_bicubic(size, device):
    images = torch.randint(64, 192, (2, 3, 60, 60), dtype=torch.uint8)
    corner = torch.tensor([[[0.1], [0.9]], [[0.25], [0.25]]]).expand(2, 2, 2)  # the second box is the first, flipped
    extent = torch.tensor([[[0.8], [-0.8]], [[0.5], [0.5]]]).expand(2, 2, 2)
    crops = [TF.to_pil_image(x).resize((size, size), Image.BICUBIC, (6, 15, 54, 45)) for x in images]
    expected = torch.stack([TF.pil_to_tensor(x) for x in [*crops, *map(ImageOps.mirror, crops)]])
    actual = vit.resized_crop(images.to(device), corner.to(device), extent.to(device), size).cpu()
    assert (255 * actual - expected).abs().max() < 1.5


def test_center_crop_restores_aspect_ratio():
    image = vit.draw_scene(1, 200).image.resize((384, 256))
    expected = TF.to_tensor(TF.center_crop(image, 224))
    assert (vit.center_crop(make_batch(image, 1, 448), 224)[0] - expected).abs().mean() < 0.002


@pytest.mark.parametrize("size", [(1280, 128), (128, 1280)])
def test_center_crop_of_panorama_is_as_sharp_as_in_eval(size):
    panorama = Image.new("RGB", (1280, 128))
    for i in range(20):
        panorama.paste(vit.draw_scene(4 + i % 4, 128).image, (128 * i - 64, 0))
    image = panorama if panorama.size == size else panorama.transpose(Image.Transpose.TRANSPOSE)
    expected = TF.to_tensor(eval.load_center_crop(np.asarray(image), 56))
    assert 255 * (vit.center_crop(make_batch(image, 1, 112), 56)[0] - expected).abs().mean() < 2


@pytest.mark.parametrize("width, scale", [(1000, (0.4, 1)), (1500, (0.05, 0.4)), (600, (0.4, 1)), (3000, (0.4, 1))])
def test_crop_box_distribution_matches_torchvision(width, scale):
    image = Image.new("1", (width, 1000))
    reference_boxes = [T.RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(1500)]
    corner, extent = vit.sample_crop_boxes(torch.full([5000], width / 1000), 1, scale)
    boxes = [corner[1] * 1000, corner[0] * width, extent[1] * 1000, extent[0] * width]  # top, left, height, width
    for actual, expected in zip(boxes, np.array(reference_boxes).T, strict=True):
        assert compute_ks_distance(actual[0].round().numpy(), expected) < 0.06


def test_blur_matches_torchvision(maximum_uniform_draws):
    x = torch.rand(1, 3, 100, 100)
    difference = dino.random_blur(x, p=1, max_sigma=2.0) - TF.gaussian_blur(x, 25, 2.0)
    assert difference[..., 12:-12, 12:-12].abs().max() < 1e-4


def test_adjust_hue_matches_torchvision():
    x, hue_shifts = torch.rand(20, 3, 8, 8), torch.linspace(-0.5, 0.5, 20)
    x[:, :, 0] = 0.3  # gray pixels
    x[:, 1, 1] = x[:, 2, 1]  # ties between channels
    expected = torch.stack([TF.adjust_hue(image, shift.item()) for image, shift in zip(x, hue_shifts, strict=True)])
    torch.testing.assert_close(vit.adjust_hue(x, hue_shifts.view(-1, 1, 1, 1)), expected, atol=1e-5, rtol=0)


def test_color_jitter_applies_four_adjustments_in_every_order(maximum_uniform_draws):
    image = torch.rand(3, 8, 8)
    adjustments = [
        (TF.adjust_brightness, 1.4),
        (TF.adjust_contrast, 1.3),
        (TF.adjust_saturation, 1.5),
        (TF.adjust_hue, 0.1),
    ]
    expected = []
    for order in itertools.permutations(adjustments):
        x = image
        for adjust, amount in order:
            x = adjust(x, amount)
        expected.append(x)
    actual = vit.color_jitter(image.expand(400, -1, -1, -1), 1.0, (0.4, 0.3, 0.5, 0.1))
    errors = (actual[:, None] - torch.stack(expected)).abs().amax(dim=(2, 3, 4))  # (400 images, 24 orders)
    assert errors.amin(dim=1).max() < 1e-3  # every image matches one of the orders
    assert errors.amin(dim=0).max() < 1e-3  # and every order occurs


def make_reference_view(image, size, scale, blur_p, solarize_p):
    """Return one view from the DINO authors' Pillow pipeline."""
    image = T.RandomResizedCrop(size, scale, interpolation=T.InterpolationMode.BICUBIC)(image)
    image = T.RandomHorizontalFlip()(image)
    image = T.RandomGrayscale(0.2)(T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)(image))
    if random.random() < blur_p:
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
    return TF.to_tensor(ImageOps.solarize(image) if random.random() < solarize_p else image)


def compute_statistics(x):
    red, green, blue = x.mean(dim=(2, 3)).T
    return {
        "brightness": (red + green + blue) / 3,
        "red minus green": (red - green).round(decimals=4),
        "blue minus green": (blue - green).round(decimals=4),
        "contrast": x.std(dim=(2, 3)).mean(dim=1),
        "saturation": (x.amax(dim=1) - x.amin(dim=1)).mean(dim=(1, 2)).round(decimals=4),
        "horizontal gradient": x.diff(dim=3).abs().mean(dim=(1, 2, 3)),
        "vertical gradient": x.diff(dim=2).abs().mean(dim=(1, 2, 3)),
        "left minus right": x[..., :8].mean(dim=(1, 2, 3)) - x[..., -8:].mean(dim=(1, 2, 3)),
    }


def test_multi_crop_statistics_match_pillow_pipeline(device):
    random.seed(0)
    image, batch_size = vit.draw_scene(9, 128).image.resize((128, 96)), 1000
    cfg = dino.DINOConfig(image_size=48, local_size=24, local_crops_number=1)
    batch = vit.ImageBatch(*(x.to(device) for x in make_batch(image, batch_size, 96)))
    global_views, local_views = (x.cpu() for x in dino.multi_crop(batch, cfg))
    view_parameters = [(48, (0.4, 1), 1.0, 0.0), (48, (0.4, 1), 0.1, 0.2), (24, (0.05, 0.4), 0.5, 0.0)]
    for views, parameters in zip([*global_views.chunk(2), local_views], view_parameters, strict=True):
        expected = compute_statistics(torch.stack([make_reference_view(image, *parameters) for _ in range(batch_size)]))
        for name, actual in compute_statistics(views).items():
            assert compute_ks_distance(actual, expected[name]) < 0.087, (parameters, name)  # the 0.1% critical value


def test_multi_crop_is_independent_across_images_and_views():
    batch = make_batch(vit.draw_scene(9, 32).image, 1000, 32)
    crops = dino.multi_crop(batch, dino.DINOConfig(image_size=16, local_size=16))
    brightness = torch.cat([x.mean(dim=(1, 2, 3)) for x in crops]).view(10, 1000)
    assert len(brightness.unique()) > 9900
    assert (brightness.corrcoef() - torch.eye(10)).abs().max() < 0.12
