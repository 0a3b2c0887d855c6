"""The released DINO, DINOv2 and CLIP weights against reference implementations, and the detector on CLIP."""

import io
import json
from contextlib import redirect_stdout

import pytest
import torch
import torchvision.transforms.functional as TF
from conftest import ROOT
from helpers import make_sine_tensor

import cfmvit
import dino
import vit

pytestmark = pytest.mark.extra
DINO_OUTPUTS = json.loads((ROOT / "tests/dino_vits16.json").read_text())  # of facebookresearch/dino, by image size


def make_scene_batch(size):
    return TF.to_tensor(vit.draw_scene(5, size).image)[None]


# ------------------------------------------------ DINO and DINOv2


@pytest.fixture(scope="module")
def dino_vits16():
    return vit.load_backbone("dino_vits16").requires_grad_(False)


def make_dino_input(size):
    return make_sine_tensor((1, 3, *map(int, size.split("x"))), 0.37)


@pytest.mark.parametrize("size", DINO_OUTPUTS)
def test_dino_features_match_official_implementation(size, dino_vits16):
    images, expected = make_dino_input(size), DINO_OUTPUTS[size]
    assert dino_vits16(images)[0, :8].tolist() == pytest.approx(expected["cls_first8"], abs=1e-3)
    last_patch = dino_vits16.forward_features(images)[0, -1]
    assert last_patch[:8].tolist() == pytest.approx(expected["last_patch_first8"], abs=1e-3)


@pytest.mark.parametrize("size", DINO_OUTPUTS)
def test_dino_attention_matches_official_implementation(size, dino_vits16):
    maxima, indices = dino_vits16.attention_maps(make_dino_input(size))[0].flatten(1).max(dim=1)
    assert maxima.tolist() == pytest.approx(DINO_OUTPUTS[size]["cls_attention_max_by_head"], abs=1e-4)
    assert indices.tolist() == DINO_OUTPUTS[size]["cls_attention_argmax_by_head"]


@pytest.mark.slow
def test_continued_dino_training_preserves_knn_accuracy(real_data, dino_vits16, tmp_path):
    flags = ["--pretrained_weights", "dino_vits16", "--image_size", "96", "--data_path", str(real_data / "imagenette")]
    results = dino.main([*flags, "--output_dir", str(tmp_path)])
    assert results["knn_top1"] > results["knn_top1_untrained"] - 3 > 70
    assert not torch.equal(vit.load_backbone(tmp_path).cls_token, dino_vits16.cls_token)


@torch.no_grad()
def test_dinov2_tokens_match_timm():
    import timm

    reference = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True).eval()
    model, images = vit.load_backbone("dinov2_vits14"), vit.normalize(make_scene_batch(518))
    torch.testing.assert_close(model.forward_features(images), reference.forward_features(images), atol=1e-3, rtol=0)


def test_dinov2_default_image_size_is_224():
    assert vit.load_backbone("dinov2_vits14").spec.default_image_size == 224


# ------------------------------------------------ CLIP

TEXTS = ["a close-up photo of a Dog.", "it's 2027: they'd toothbrush_(red)!!", "piéton 狗 🐈", "aaaaaaa " * 99, ""]


@pytest.fixture(scope="class")
def clip_models():
    """Our image encoder, our text encoder, and open_clip's model with the same weights."""
    import open_clip

    checkpoint = vit.load_pretrained_checkpoint("clip_vitb16")
    reference = open_clip.create_model("ViT-B-16-quickgelu", pretrained=str(checkpoint["path"])).eval()
    return vit.load_backbone(checkpoint), cfmvit.load_clip_text_encoder(checkpoint), reference


@pytest.fixture(scope="class")
def reference_tokens():
    import open_clip

    return open_clip.get_tokenizer("ViT-B-16")(TEXTS)


class TestClipMatchesOpenClip:
    """A class, so that the models, which take over 1 GB, are freed after these tests."""

    def test_tokens(self, clip_models, reference_tokens):
        _, text_encoder, _ = clip_models
        expected = [row[: row.argmax() + 1].tolist() for row in reference_tokens]  # the end token has the largest id
        assert [text_encoder.tokenize(text) for text in TEXTS] == expected

    @torch.no_grad()
    def test_text_embeddings(self, clip_models, reference_tokens):
        _, text_encoder, reference = clip_models
        torch.testing.assert_close(text_encoder(TEXTS), reference.encode_text(reference_tokens), atol=1e-4, rtol=0)

    @torch.no_grad()
    def test_image_embedding(self, clip_models):
        from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD

        backbone, text_encoder, reference = clip_models
        images = make_scene_batch(224)
        expected = reference.encode_image(TF.normalize(images, OPENAI_DATASET_MEAN, OPENAI_DATASET_STD))
        actual = backbone(vit.normalize(images)) @ text_encoder.visual["proj"]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


# ------------------------------------------------ The detector on CLIP


def run_cfmvit(*argv):
    """Run a command on the CPU, and return its results and its standard output."""
    with redirect_stdout(io.StringIO()) as stdout:
        results = cfmvit.main([*map(str, argv), "--device", "cpu", "--precision", "fp32"])
    return results, stdout.getvalue()


@pytest.fixture(scope="module")
def clip_finetune_run(annotated_scenes, tmp_path_factory):
    """The output directory, the results and the standard output of 2 steps on CLIP, with a class named dog."""
    root = tmp_path_factory.mktemp("clip_detector")
    annotations = (annotated_scenes / "boxes.json").read_text().replace("disc", "dog").replace("ring", "couch")
    (root / "boxes.json").write_text(annotations)
    flags = ["--data_path", annotated_scenes / "images", "--annotations", root / "boxes.json", "--image_size", 96]
    flags += ["--pretrained_weights", "clip_vitb16", "--steps", 2, "--output_dir", root / "run"]
    return root / "run", *run_cfmvit("finetune", *flags)


@pytest.fixture(scope="module")
def clip_detect_runs(clip_finetune_run, annotated_scenes, tmp_path_factory):
    """{weights file of clip_finetune_run: (the five best detection scores, the standard output)}"""
    runs = {}
    for name in ("checkpoint.pth", "detector.pth"):
        directory = tmp_path_factory.mktemp("detect")
        flags = ["--pretrained_weights", clip_finetune_run[0] / name, "--data_path", annotated_scenes / "images/1.png"]
        _, stdout = run_cfmvit("detect", *flags, "--names", "puppy, wolf", "--output_dir", directory)
        runs[name] = [x["score"] for x in json.loads((directory / "detections.json").read_text())[:5]], stdout
    return runs


def test_finetuning_on_clip_attributes_its_scores_to_clip(clip_finetune_run):
    _, results, stdout = clip_finetune_run
    assert "region_top1" in results
    assert any("CLIP" in line and "CFM-ViT" in line for line in stdout.splitlines())


def test_detector_file_excludes_clip_weights(clip_finetune_run):
    directory, _, _ = clip_finetune_run
    assert (directory / "detector.pth").stat().st_size < 5e6


def test_detector_file_detects_like_the_checkpoint(clip_detect_runs):
    (expected, _), (actual, _) = clip_detect_runs.values()
    assert expected == pytest.approx(actual, rel=0.1)


def test_only_a_synonym_is_matched_to_a_base_class(clip_detect_runs):
    _, stdout = clip_detect_runs["detector.pth"]
    [line] = [line for line in stdout.splitlines() if "'dog'" in line]
    assert "'puppy'" in line and "'wolf'" not in stdout


def test_released_detector_is_under_5_mb():
    assert (ROOT / "docs/detector.pth").stat().st_size < 5e6


def test_released_detector_finds_a_dog_by_synonym_and_no_absent_class(real_data, tmp_path):
    image_path = real_data / "coco_wide/val2017/000000329219.jpg"
    flags = ["--pretrained_weights", ROOT / "docs/detector.pth", "--data_path", image_path, "--output_dir", tmp_path]
    results = cfmvit.main(["detect", *map(str, flags), "--names", "puppy, bicycle, rocket"])
    detections = json.loads((tmp_path / "detections.json").read_text())[: results["detections_drawn"]]
    names = {x["id"]: x["name"] for x in json.loads((tmp_path / "images.json").read_text())["categories"]}
    assert {names[x["category_id"]] for x in detections} == {"puppy"} and detections[0]["segmentation"]
    assert detections[0]["bbox"] == pytest.approx([298, 252, 60, 108], abs=20)  # COCO's annotation
