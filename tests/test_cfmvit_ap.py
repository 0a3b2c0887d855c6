"""Masks and AP against manually computed cases. test_cfmvit_reference.py compares them with pycocotools and lvis."""

import json

import numpy as np
import pytest

import cfmvit
import vit

# ------------------------------------------------ Masks


def decode_segmentation(segmentation, height, width):
    return np.asarray(cfmvit.decode_mask({"segmentation": segmentation}, dict(id=0, height=height, width=width))) > 0


RECTANGLE_MASK = np.pad(np.ones((2, 3), bool), 1)  # (4, 5)


def test_encode_mask_gives_known_strings():
    expected = {"size": [4, 5], "counts": "5220003"}
    assert cfmvit.encode_mask(RECTANGLE_MASK, 0, 0, 4, 5) == expected
    assert cfmvit.encode_mask(RECTANGLE_MASK[1:3, 1:4], 1, 1, 4, 5) == expected
    assert cfmvit.encode_mask(np.ones((2, 2), bool), 0, 0, 2, 2)["counts"] == "04"


def test_uncompressed_rle_is_decoded():
    assert (decode_segmentation({"size": [4, 5], "counts": [5, 2, 2, 2, 2, 2, 5]}, 4, 5) == RECTANGLE_MASK).all()


def test_rle_string_encodes_large_and_negative_differences():
    assert cfmvit.encode_rle_string(np.array([100, 40, 20, 10, 230])).tobytes() == b"T3X1d0ROb6"


@pytest.mark.parametrize("seed", range(20))
def test_rle_round_trip(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 60, 2)) < rng.choice([0, 0.02, 0.5, 1])
    assert (decode_segmentation(cfmvit.encode_mask(mask, 0, 0, *mask.shape), *mask.shape) == mask).all()


RECTANGLE, TRIANGLE = [1, 1, 4, 1, 4, 3, 1, 3], [1.3, 2.7, 9.2, 1.1, 7.6, 8.8]


def test_polygons_are_rasterized_as_in_coco():
    assert decode_segmentation([RECTANGLE], 12, 12).sum() == 6
    assert not decode_segmentation([[1, 1, 5, 5]], 12, 12).any()
    assert cfmvit.encode_mask(decode_segmentation([TRIANGLE], 12, 12), 0, 0, 12, 12)["counts"] == "k01:2O1O1O1O1NLX1"


def test_several_polygons_give_their_union():
    expected = decode_segmentation([RECTANGLE], 12, 12) | decode_segmentation([TRIANGLE], 12, 12)
    assert (decode_segmentation([RECTANGLE, TRIANGLE], 12, 12) == expected).all()


@pytest.mark.parametrize(
    "mask, reason",
    [
        ({"size": [4, 5], "counts": [5, 2]}, "counts"),
        ({"size": [5, 4], "counts": "5220003"}, "size"),
        ({"size": [4, 5], "counts": [25, -5]}, "counts"),
        ({"size": [4, 5]}, "'counts'"),
        ([[0, 0, 1e12, 0, 1, 1]], "1,000,000"),
        ([[0, 0, 9e4, 0] * 9], "1,000,000"),
        ([[0, 0, float("nan"), 0, 1, 1]], "1,000,000"),
        ([[0, 0, 1, 0, 1, 1, 2]], ""),
        ([0, 0, 1, 0, 1, 1], ""),
    ],
)
def test_malformed_mask_is_rejected_with_its_image(mask, reason):
    with pytest.raises(vit.InputError, match=f"image 0.*{reason}"):
        decode_segmentation(mask, 4, 5)


# ------------------------------------------------ Average precision

BOX_A, BOX_B, DISTANT_BOX = [0, 0, 10, 10], [20, 0, 10, 10], [50, 50, 5, 5]
MASKED_A = {"bbox": BOX_A, "segmentation": [[0, 0, 10, 0, 10, 10]]}
MASKED_B = {"bbox": BOX_B, "segmentation": [[20, 0, 30, 0, 30, 9]]}


def make_coco(objects, image_fields=None, categories=None):
    """Return the contents of a COCO file with one image, by default with the classes cat and dog."""
    images = [{"id": 0, "file_name": "a.jpg", "width": 99, "height": 99} | (image_fields or {})]
    objects = [{"id": i, "image_id": 0, "category_id": 0} | x for i, x in enumerate(objects)]
    categories = categories or [{"id": 0, "name": "cat"}, {"id": 7, "name": "dog"}]
    return {"images": images, "annotations": objects, "categories": categories}


def make_records(*boxes, **fields):
    return [{"bbox": box} | fields for box in boxes]


@pytest.fixture
def evaluate(tmp_path_factory):
    """evaluate(COCO file contents, detections by descending score, *flags) returns the AP scores and classes.json."""

    def evaluate(ground_truth, detections, *flags):
        directory = tmp_path_factory.mktemp("evaluate")
        detections = [{"image_id": 0, "category_id": 0, "score": 1 - i / 1000} | x for i, x in enumerate(detections)]
        for name, content in {"annotations": ground_truth, "results": detections}.items():
            (directory / name).write_text(json.dumps(content), encoding="utf-8-sig")
            flags += (f"--{name}", str(directory / name))
        results = cfmvit.main(["evaluate", *flags, "--output_dir", str(directory / "output")])
        scores = {key: x for key, x in results.items() if key.startswith(("box", "mask"))}
        return scores | json.loads((directory / "output/classes.json").read_text())

    return evaluate


def test_ap_matches_manual_computation(evaluate):
    scores = evaluate(make_coco(make_records(BOX_A, BOX_B)), make_records(BOX_A, DISTANT_BOX, BOX_B))
    assert scores["box_ap"] == scores["cat"]["box_ap"] == pytest.approx(100 * (51 + 50 * 2 / 3) / 101)


def test_score_without_objects_is_none(evaluate):
    scores = evaluate(make_coco(make_records(BOX_A)), make_records(BOX_A))
    assert scores["dog"]["box_ap"] is scores["box_apl"] is scores["box_ap50_novel"] is None


def test_ap_averages_ten_iou_thresholds(evaluate):
    assert evaluate(make_coco(make_records(BOX_A)), make_records([0, 0, 10, 7.2]))["box_ap"] == 50  # IoU 0.72


@pytest.mark.parametrize("detection_count, expected", [(2, [100] * 4), (0, [0] * 4), (1, [50, 50, 100, 0])])
def test_ap_is_split_into_base_and_novel(detection_count, expected, evaluate):
    objects = [MASKED_A, MASKED_B | {"category_id": 7}]
    scores = evaluate(make_coco(objects), objects[:detection_count], "--novel", "dog")
    assert [scores[key] for key in ("box_ap", "mask_ap", "box_ap50_base", "box_ap50_novel")] == expected


GRID_OBJECTS = make_records(*([4 * (i % 20), 4 * (i // 20), 3, 3] for i in range(400)))


def test_limit_of_100_detections_lowers_ap_with_a_warning(evaluate, capsys):
    assert evaluate(make_coco(GRID_OBJECTS), GRID_OBJECTS)["box_ap"] == pytest.approx(100 * 26 / 101)  # recall is 1/4
    assert "--detections" in capsys.readouterr().err


def test_detections_flag_raises_the_limit(evaluate, capsys):
    assert evaluate(make_coco(GRID_OBJECTS), GRID_OBJECTS, "--detections", "1000")["box_ap"] == 100
    assert not capsys.readouterr().err


OV_COCO_NAMES = [*cfmvit.split_names(cfmvit.OV_COCO_BASE), "hot dog"]


def make_ov_coco(objects):
    """Return a file with three images, whose category 48 is neither base nor novel in OV-COCO."""
    content = make_coco(objects, categories=[{"id": i, "name": name} for i, name in enumerate(OV_COCO_NAMES)])
    content["images"] += [{"id": 1}, {"id": 2}]
    return content


def test_ov_coco_scores_only_images_with_its_classes(evaluate):
    ground_truth = make_ov_coco(make_records(BOX_A) + make_records(BOX_A, image_id=1, category_id=48))
    detections = [{"bbox": BOX_A, "image_id": image_id} for image_id in (1, 2, 0)]
    assert evaluate(ground_truth, detections, "--novel", "ov-coco")["box_ap"] == 100
    assert evaluate(ground_truth, detections)[OV_COCO_NAMES[0]]["box_ap"] == pytest.approx(100 / 3)


def test_ov_coco_without_any_of_its_objects_is_rejected(evaluate):
    with pytest.raises(vit.InputError, match="--novel ov-coco"):
        evaluate(make_ov_coco(make_records(BOX_A, category_id=48)), make_records(BOX_A), "--novel", "ov-coco")


def test_crowd_matches_any_number_of_detections(evaluate):
    ground_truth = make_coco(make_records(BOX_A) + make_records([40, 40, 50, 50], iscrowd=1))
    assert evaluate(ground_truth, make_records(DISTANT_BOX, DISTANT_BOX, BOX_A))["box_ap"] == 100


SLIVER = {"bbox": [0, 0, 40, 40], "segmentation": [[0, 0, 40, 0, 40, 40, 30, 10]]}  # a small mask in a medium box
PADDED_CATEGORIES = [{"id": 0, "name": " cat "}, {"id": 7, "name": "dog"}]
NESTED_POLYGON = {"segmentation": np.reshape(SLIVER["segmentation"], (1, 4, 2)).tolist()}


@pytest.mark.parametrize(
    "ground_truth",
    [
        make_coco([SLIVER], categories=PADDED_CATEGORIES),
        make_coco([SLIVER | {"area": None, "iscrowd": None, "id": None}], categories=PADDED_CATEGORIES),
        make_coco([SLIVER | NESTED_POLYGON], {"width": 99.0}, [{"id": -1, "name": "cat"}, *PADDED_CATEGORIES]),
    ],
    ids=["missing fields", "null fields", "point pairs, float width and a duplicate name"],
)
def test_variations_of_labeling_tools_give_the_same_scores(ground_truth, evaluate):
    assert evaluate(ground_truth, [SLIVER]) == evaluate(make_coco([SLIVER | {"area": 400, "iscrowd": 0}]), [SLIVER])


@pytest.mark.parametrize("segmentation", [[], [[]], None, [[0, 0, 40, 40]]])
def test_empty_segmentation_gives_no_mask_ap(segmentation, evaluate):
    assert "mask_ap" not in evaluate(make_coco([SLIVER | {"segmentation": segmentation}]), [SLIVER])


def test_object_without_mask_counts_only_for_box_ap(evaluate):
    ground_truth = make_coco([MASKED_A, *make_records(BOX_B)])
    scores = evaluate(ground_truth, [MASKED_A])
    assert scores["mask_ap"] == 100 and scores["box_ap"] == pytest.approx(100 * 51 / 101)
    assert evaluate(ground_truth, [MASKED_B, MASKED_A])["mask_ap"] == 100


def test_masks_of_a_huge_image_are_scored_without_decoding(evaluate):
    assert evaluate(make_coco([MASKED_A], {"width": 10**6, "height": 10**6}), [MASKED_A])["mask_ap"] == 100


def make_lvis(not_exhaustive_ids):
    categories = [{"id": 0, "name": "cat", "frequency": "r"}, {"id": 7, "name": "dog", "frequency": "f"}]
    image_fields = {"neg_category_ids": [], "not_exhaustive_category_ids": not_exhaustive_ids}
    return make_coco(make_records(BOX_A), image_fields, categories)


@pytest.mark.parametrize("not_exhaustive_ids, expected", [([], 50), ([0], 100)])
def test_lvis_counts_false_positives_only_in_exhaustive_categories(not_exhaustive_ids, expected, evaluate):
    scores = evaluate(make_lvis(not_exhaustive_ids), make_records(DISTANT_BOX, BOX_A), "--novel", "ov-lvis")
    assert scores["box_apr"] == scores["box_ap50_novel"] == expected and scores["box_apf"] is None


def test_lvis_applies_its_limit_before_dropping_unannotated_categories(evaluate):
    detections = make_records(*[DISTANT_BOX] * 300, category_id=7) + make_records(BOX_A)
    assert evaluate(make_lvis([0]), detections)["box_ap"] == 0


@pytest.mark.parametrize(
    "objects, message",
    [
        (make_records(BOX_A, [1, 1, -2, 3]), r"annotation 1 of a.jpg.*bbox \[1, 1, -2, 3\]"),
        (make_records(["1", "1", "2", "2"]), "annotation 0 of a.jpg.*bbox"),
        (make_records([1, 1, 2]), r"annotation 0 of a.jpg.*bbox \[1, 1, 2\]"),
        (make_records([1, 1, 2, float("nan")]), "annotation 0 of a.jpg.*bbox.*nan"),
        (make_records([100, 1, 2, 2]), r"a.jpg.*bbox \[100, 1, 2, 2\]"),
        (make_records([0.5, 0.5, 0.2, 0.1]), "annotations.*pixels"),
        (make_records([60, 10, 99.3, 50], [5, 5, 5, 20]), r"\[x1, y1, x2, y2\]"),
        (make_records(BOX_A, iscrowd="0"), "iscrowd '0'"),
        (make_records(BOX_A, image_id="0"), "image_id '0'"),
        (make_records(BOX_A, image_id=5), "image_id 5"),
        (make_records(BOX_A, category_id=1), "category_id 1"),
    ],
)
def test_invalid_annotation_is_rejected_with_its_value(objects, message, evaluate):
    with pytest.raises(vit.InputError, match=message):
        evaluate(make_coco(objects), [])


@pytest.mark.parametrize(
    "detections, message",
    [
        (make_records(BOX_A, category_id=1), "detection 1 .*category_id 1"),
        (make_records(BOX_A, score=float("nan")), "detection 1 .*score"),
        (make_records(BOX_A, score="high"), "detection.*results"),
        ([{}], "detection 1 .*bbox None"),
    ],
)
def test_invalid_detection_is_rejected_with_its_value(detections, message, evaluate):
    with pytest.raises(vit.InputError, match=message):
        evaluate(make_coco(make_records(BOX_A)), detections)


@pytest.mark.parametrize(
    "ground_truth",
    [
        make_coco(make_records(BOX_A, area=10**400)),
        make_coco(make_records(BOX_A), {"neg_category_ids": 1}),
        make_coco(make_records(BOX_A), {"not_exhaustive_category_ids": [[]]}),
        make_coco(make_records(BOX_A), {"width": "99"}),
        make_coco(make_records(BOX_A), categories=[{"id": 0, "name": "cat"}, {"id": 1, "name": "cat"}]),
        make_coco(make_records(BOX_A), categories=[{"id": 0, "name": "cat"}, {"id": 0, "name": "dog"}]),
    ],
)
def test_malformed_annotation_file_is_rejected_with_its_path(ground_truth, evaluate):
    with pytest.raises(vit.InputError, match=r"evaluate\d+.annotations"):
        evaluate(ground_truth, make_records(BOX_A))
