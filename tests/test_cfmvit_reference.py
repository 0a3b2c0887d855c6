"""cfmvit.py against pycocotools and lvis, at the paper's size, and in runs that are long enough to learn."""

import copy
import json

import numpy as np
import pytest
import torch

import cfmvit

pytestmark = pytest.mark.extra
REFERENCE_IOU_TYPES = {"box": "bbox", "mask": "segm"}


def run_main(output_directory, *argv):
    return cfmvit.main([*map(str, argv), "--output_dir", str(output_directory)])


# ------------------------------------------------ AP


def compute_reference_ap(path, detections, iou_type, is_lvis):
    """Return the official evaluator's scores under our keys, and its AP by category, area range and threshold."""
    detections = copy.deepcopy(detections)
    if is_lvis:
        from lvis import LVISEval

        evaluator = LVISEval(str(path), detections, REFERENCE_IOU_TYPES[iou_type])
        evaluator.run()
        scores = {key.lower(): x for key, x in evaluator.results.items() if key.startswith("AP")}
        precision = evaluator.eval["precision"]
    else:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        ground_truth = COCO(path)
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(detections), REFERENCE_IOU_TYPES[iou_type])
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        scores = dict(zip(["ap", "ap50", "ap75", "aps", "apm", "apl"], evaluator.stats, strict=False))
        precision = evaluator.eval["precision"][..., -1]
    scores = {f"{iou_type}_{key}": None if x < 0 else 100 * x for key, x in scores.items()}
    return scores, precision.mean(axis=1).transpose(1, 2, 0)


@pytest.fixture
def compare_with_reference(tmp_path_factory, monkeypatch):
    """A function that asserts that our scores and AP table equal the official evaluator's, and returns our scores."""
    monkeypatch.setattr(np, "float", float, raising=False)  # lvis still uses this alias

    def compare_with_reference(path, detections, is_lvis=False):
        directory = tmp_path_factory.mktemp("reference")
        (directory / "results.json").write_text(json.dumps(detections))
        scores = run_main(
            directory / "output", "evaluate", "--annotations", path, "--results", directory / "results.json"
        )
        ground_truth = cfmvit.read_annotations(str(path), None)
        results = [[x for x in detections if x["image_id"] == image["id"]] for image in ground_truth.images]
        for iou_type in cfmvit.get_iou_types(results):
            expected_scores, expected_table = compute_reference_ap(path, detections, iou_type, is_lvis)
            assert {key: scores[key] for key in expected_scores} == pytest.approx(expected_scores, abs=1e-6)
            table = cfmvit.accumulate_ap(ground_truth, results, iou_type, max_detections=100)
            np.testing.assert_allclose(np.nan_to_num(table, nan=-1), expected_table, atol=1e-9, rtol=0)
        return scores

    return compare_with_reference


@pytest.mark.parametrize("iou_type, expected", [("box", 50.458), ("mask", 31.955)])
def test_ap_matches_pycocotools_on_its_sample_results(iou_type, expected, compare_with_reference, real_data):
    directory = real_data / "coco_scorer"
    path = directory / f"instances_val2014_fake{REFERENCE_IOU_TYPES[iou_type]}100_results.json"
    scores = compare_with_reference(directory / "instances_val2014_100.json", json.loads(path.read_text()))
    assert scores[f"{iou_type}_ap"] == pytest.approx(expected, abs=1e-3)


def encode_reference_rle(polygons, image):
    from pycocotools import mask

    rle = mask.merge(mask.frPyObjects(polygons, image["height"], image["width"]))
    return rle | {"counts": rle["counts"].decode()}


def test_polygon_rasterization_matches_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(1000):  # the polygons intersect themselves and each other, repeat points, and leave the image
        image = {"id": 0, "height": int(rng.integers(1, 50)), "width": int(rng.integers(1, 50))}
        polygons = [rng.uniform(-10, 60, (n, 2)).round(rng.integers(3)) for n in rng.integers(3, 9, rng.integers(1, 4))]
        polygons = [points.repeat(rng.integers(1, 3, len(points)), axis=0).ravel().tolist() for points in polygons]
        mask = np.asarray(cfmvit.decode_mask({"segmentation": polygons}, image)) > 0
        assert cfmvit.encode_mask(mask, 0, 0, *mask.shape) == encode_reference_rle(polygons, image)


def test_ap_matches_lvis_on_its_sample_annotations(compare_with_reference, real_data):
    path, rng = real_data / "lvis_scorer/lvis_val_100.json", np.random.default_rng(0)
    content = json.loads(path.read_text())
    images = {image["id"]: image for image in content["images"]}
    detections = []
    for x in content["annotations"] * 2:
        image, shift = images[x["image_id"]], rng.normal(0, 0.1 * min(x["bbox"][2:]))
        category_id = x["category_id"]
        if rng.random() < 0.4:
            category_id = int(rng.choice([category_id, *image["neg_category_ids"][:1], 1]))
        mask = encode_reference_rle([(np.array(points) + shift).tolist() for points in x["segmentation"]], image)
        box = [x["bbox"][0] + shift, x["bbox"][1] + shift, *x["bbox"][2:]]
        score = round(rng.random(), 2)
        detections.append(dict(image_id=image["id"], category_id=category_id, bbox=box, segmentation=mask, score=score))
    assert 10 < compare_with_reference(path, detections, is_lvis=True)["mask_apc"] < 90


@pytest.mark.parametrize("is_lvis", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_ap_breaks_ties_like_the_reference(seed, is_lvis, compare_with_reference, tmp_path):
    """Boxes lie on a coarse grid, so scores, IoUs and areas tie with each other and with the thresholds."""
    rng, category_ids = np.random.default_rng(seed), [1, 2, 5, 9]

    def sample_object(image):
        x, y, w, h = box = (16 * rng.integers(0, [3, 3, 8, 8])).tolist()
        mask = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        return dict(image_id=image["id"], category_id=int(rng.choice(category_ids[:3])), bbox=box, segmentation=mask)

    images, objects, detections = [], [], []
    for image_id in rng.permutation(40)[:8].tolist():
        images.append(image := {"id": image_id, "width": 150, "height": 140})
        for key in cfmvit.LVIS_CATEGORY_ID_KEYS if is_lvis else []:
            image[key] = [i for i in category_ids if rng.random() < 0.3]
        for _ in range(rng.choice([0, 3, 15])):
            x = sample_object(image) | {"id": len(objects) + 1, "ignore": int(rng.random() < 0.1)}
            if not is_lvis:
                x["iscrowd"] = int(rng.random() < 0.2)
            objects.append(x | {"area": x["bbox"][2] * x["bbox"][3] * rng.choice([1, 0.5])})
        for _ in range(rng.choice([0, 10, 40, 400])):
            x = sample_object(image) | {"score": int(rng.integers(6)) / 5}
            detections.append(x | {"segmentation": encode_reference_rle(x["segmentation"], image)})
    detections = [cfmvit.omit_keys(x, [] if seed % 3 else ["bbox"]) for x in rng.permutation(detections)]
    categories = [{"id": i, "name": str(i), "frequency": group} for i, group in zip(category_ids, "rcff", strict=True)]
    path = tmp_path / "annotations.json"
    path.write_text(json.dumps({"info": {}, "images": images, "annotations": objects, "categories": categories}))
    assert compare_with_reference(path, detections, is_lvis)["mask_ap"] > 0


# ------------------------------------------------ Training


@pytest.mark.slow
def test_paper_presets_train_for_one_step(tmp_path, monkeypatch):
    """ViT-B/16 at 224 and at 1,024 px, with every published width and count. Only the batch is smaller."""
    monkeypatch.setattr(cfmvit, "TEST_SCENE_SEEDS", cfmvit.TEST_SCENE_SEEDS[:1])
    flags = ["--preset", "paper", "--steps", 1, "--scenes", 2, "--evaluations", 0, "--warmup_share", 0]
    run_main(tmp_path / "pretrain", "pretrain", *flags, "--batch_size_per_gpu", 2)
    flags += ["--batch_size_per_gpu", 1, "--novel", ",", "--jitter_scale", 1, 1]  # so that the image has an object
    run_main(tmp_path / "finetune", "finetune", *flags, "--pretrained_weights", tmp_path / "pretrain")
    pretrained, finetuned = (torch.load(tmp_path / x / "checkpoint.pth", mmap=True) for x in ("pretrain", "finetune"))
    expected_spec = dict(arch="vit_base", patch_size=16, stride=16, image_size=224, pool="patches")
    assert pretrained["spec"] == finetuned["spec"] == expected_spec
    assert pretrained["log"][-1]["train_lr"] == pytest.approx(5e-4 * 2 / 4096)
    assert pretrained["log"][-1]["reconstruction"] == pytest.approx(1, abs=0.2)
    assert finetuned["settings"]["--image_size"] == 1024
    assert finetuned["log"][-1]["loss_mask"] == pytest.approx(np.log(2), abs=0.1)
    assert not torch.equal(pretrained["backbone"]["norm.bias"], finetuned["backbone"]["norm.bias"])


@pytest.mark.slow
def test_detector_learns_to_find_novel_shapes_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(cfmvit, "TEST_SCENE_SEEDS", cfmvit.TEST_SCENE_SEEDS[:100])
    pretrained = run_main(tmp_path / "pretrain", "pretrain", "--steps", 500, "--scenes", 5000, "--evaluations", 1)
    flags = ["--steps", 100, "--scenes", 500, "--evaluations", 1, "--pretrained_weights", tmp_path / "pretrain"]
    finetuned = run_main(tmp_path / "finetune", "finetune", *flags)
    without_vlm = run_main(
        tmp_path / "ablation", "evaluate", "--pretrained_weights", tmp_path / "finetune", "--beta", 0
    )
    assert pretrained["zero_shot_top1"] > 70 and pretrained["zero_shot_top1_untrained"] < 20
    assert finetuned["mask_ap50_base"] > 50
    assert finetuned["box_ap50_novel"] > max(25, without_vlm["box_ap50_novel"])


def overfit_captions(output_directory, image_directory, captions):
    flags = ["--data_path", image_directory, "--captions", captions, "--val_captions", captions, "--steps", 100]
    scores = run_main(
        output_directory, "pretrain", *flags, "--batch_size_per_gpu", 16, "--lr", 0.03, "--evaluations", 1
    )
    assert min(scores["i2t_r1"], scores["t2i_r1"]) > 60 and scores["t2i_r1_untrained"] < 20


def test_pretraining_overfits_a_few_flickr_images(real_data, tmp_path):
    rows = (real_data / "flickr8k/Flickr8k.token.txt").read_text().splitlines()
    (tmp_path / "captions.txt").write_text("\n".join(rows[:80]))
    overfit_captions(tmp_path / "pretrain", real_data / "flickr8k/images", tmp_path / "captions.txt")


@pytest.mark.slow
def test_both_stages_overfit_a_few_coco_images(real_data, tmp_path):
    coco = real_data / "coco"
    overfit_captions(tmp_path / "pretrain", coco / "train2017", coco / "annotations/captions_train2017.json")

    content = json.loads((coco / "annotations/instances_train2017.json").read_text())
    content["images"] = content["images"][:2]
    image_ids = {image["id"] for image in content["images"]}
    content["annotations"] = [x for x in content["annotations"] if x["image_id"] in image_ids]
    (path := tmp_path / "annotations.json").write_text(json.dumps(content))
    flags = ["--data_path", coco / "train2017", "--annotations", path, "--val_annotations", path, "--novel", "ov-coco"]
    flags += ["--steps", 200, "--batch_size_per_gpu", 2, "--lr", 0.3, "--jitter_scale", 1, 1, "--evaluations", 1]
    scores = run_main(tmp_path / "finetune", "finetune", *flags, "--pretrained_weights", tmp_path / "pretrain")
    assert min(scores["box_ap50_base"], scores["mask_ap50_base"]) > 60
