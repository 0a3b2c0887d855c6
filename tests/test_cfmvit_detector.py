"""CFM-ViT's detector: the backbone, proposals, heads, open-vocabulary scoring, and the options for a frozen CLIP."""

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import parse_config
from torch import tensor
from torchvision import ops

import cfmvit
import vit

CLS_SPEC = vit.BackboneConfig("vit_nano", patch_size=8, stride=8, image_size=32)
PATCHES_SPEC = replace(CLS_SPEC, pool="patches")


def build_config(**overrides):
    return replace(parse_config(cfmvit.DetectorConfig), **overrides)


def build_detector(**overrides):
    return cfmvit.Detector(build_config(**overrides), vit.ViT(PATCHES_SPEC), torch.randn(13, 96), learn_texts=False)


def load_scene_batch(batch_size):
    records = cfmvit.generate_scene_annotations(range(batch_size)).images
    return cfmvit.DetectionDataset(records, {i: i for i in range(1, 13)}, build_config())[torch.arange(batch_size)]


def record_outputs(*modules):
    """Return a list to which each call of these modules appends its output."""
    outputs = []
    for module in modules:
        module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    return outputs


def sample_boxes(count):
    corners = 60 * torch.rand(count, 2)
    return torch.cat([corners, corners + 1 + 30 * torch.rand(count, 2)], dim=1)


# ------------------------------------------------ Backbone and pyramid


def test_window_grid_is_the_number_of_windows_per_axis():
    x = torch.randn(2, 12, 6, 5)
    windows = cfmvit.window_partition(x, 3)
    assert windows.shape == (18, 8, 5) and torch.equal(windows[9 + 3 + 2], x[1, 4:8, 4:6].flatten(0, 1))
    assert torch.equal(cfmvit.window_unpartition(windows, 3, 12, 6), x)


def test_window_grid_must_divide_the_patch_grid():
    with pytest.raises(vit.InputError, match=r"--window_grid\D*3\D*8"):
        build_detector(window_grid=3)


def test_default_windows_have_the_pretraining_size():
    assert [build_detector(image_size=size).grid for size in (32, 64, 96, 128)] == [1, 2, 3, 4]


def test_read_blocks_must_be_below_the_depth():
    with pytest.raises(vit.InputError, match=r"--read_blocks\D*4"):
        build_detector(read_blocks=(4,))


@pytest.mark.parametrize(
    "arch, global_blocks, expected",
    [("vit_base", 4, [2, 5, 8, 11]), ("vit_large", 4, [5, 11, 17, 23]), ("vit_base", 1, [11])],
)
def test_global_blocks_are_evenly_spaced(arch, global_blocks, expected):
    with torch.device("meta"):
        backbone = vit.ViT(vit.BackboneConfig(arch, pool="patches"))
        outputs = record_outputs(*backbone.blocks)
        cfmvit.forward_windowed_blocks(backbone, torch.empty(1, 3, 1024, 1024), 4, global_blocks)
    assert [i for i, x in enumerate(outputs) if x.shape[1] == 64 * 64] == expected
    assert outputs[0].shape[:2] == (16, 256)


def test_single_window_with_cls_token_matches_the_vit():
    backbone, images = vit.ViT(CLS_SPEC), torch.randn(2, 3, 32, 48)
    maps = cfmvit.build_feature_map(backbone, cfmvit.forward_windowed_blocks(backbone, images, 1, 1), blocks=(0, -1))
    torch.testing.assert_close(maps[:, 96:].flatten(2).mT, backbone.forward_features(images)[:, 1:])


def test_windows_get_the_cls_token_of_their_own_image():
    backbone, images = vit.ViT(CLS_SPEC), torch.randn(2, 3, 32, 48)
    batched, single = (cfmvit.forward_windowed_blocks(backbone, x, 2, 2)[-1] for x in (images, images[1:]))
    torch.testing.assert_close(batched[1:], single)


def test_paper_preset_has_the_published_shapes():
    cfg = parse_config(cfmvit.DetectorConfig, "--preset paper")
    with torch.device("meta"):
        model = cfmvit.Detector(cfg, vit.ViT(cfg.backbone_config), torch.empty(867, 768), learn_texts=False)
        levels = model.heads.pyramid(torch.empty(1, 768, 64, 64))
    assert [x.shape[1:] for x in levels] == [(256, size, size) for size in (256, 128, 64, 32)]
    assert model.grid == 4 and cfg.level_strides == {2: 4, 3: 8, 4: 16, 5: 32}


def test_paper_preset_has_the_published_learning_rates():
    cfg = parse_config(cfmvit.DetectorConfig, "--preset paper --steps 100 --batch_size_per_gpu 128")
    rates = [vit.Schedule(cfg, 9999).get_learning_rate(step) for step in (79, 80, 90, 95)]
    assert rates == pytest.approx([0.18, 0.018, 18e-4, 18e-5])


def test_conv_norm_normalizes_each_pixel_over_channels():
    _, norm = cfmvit.make_conv_norm(8, 8, 1)
    y = norm(torch.randn(2, 8, 3, 5) * torch.arange(1, 6) + torch.arange(5))
    expected = torch.ones(2, 3, 5), torch.zeros(2, 3, 5)
    torch.testing.assert_close(torch.std_mean(y, dim=1, correction=0), expected, atol=1e-3, rtol=0)


# ------------------------------------------------ Proposals


def test_anchors_match_manual_computation():
    assert cfmvit.make_anchors(2, 3, 4, 8)[[0, 5]].tolist() == [[-14, -14, 18, 18], [-6, -10, 26, 22]]


def test_centerness_matches_manual_computation():
    anchors = tensor([[5.0, 4], [2, 2], [0, 4], [11, 9], [-1, 4]]).repeat(1, 2) + tensor([-9, -9, 9, 9])
    expected = [1, math.sqrt(2 / 8 * 2 / 6), 0, 0, 0]
    assert cfmvit.centerness(anchors, tensor([[0.0, 0, 10, 8]]).expand(5, 4)).tolist() == pytest.approx(expected)


@pytest.fixture
def initial_proposals():
    """The proposals of an untrained network for an image of 64 x 40 pixels, which is padded to 64 x 64."""
    heads = build_detector().heads
    torch.nn.init.zeros_(heads.proposals.last_layer.weight)
    return heads.proposals(heads.pyramid(torch.randn(1, 96, 8, 8)), tensor([[64.0, 40]]))


def test_initial_proposals_are_the_clipped_anchors(initial_proposals):
    torch.testing.assert_close(initial_proposals.boxes[0], ops.clip_boxes_to_image(initial_proposals.anchors, (40, 64)))


def test_filter_proposals_drops_empty_boxes(initial_proposals):
    [(boxes, _)] = cfmvit.filter_proposals(initial_proposals, 1000, nms_iou=0)
    assert 0 < len(boxes) < len(initial_proposals.anchors) and (ops.box_area(boxes) > 0).all()


def test_paired_iou_of_an_inverted_box_is_zero_with_a_finite_gradient():
    predicted = tensor([[10.0, 0, 0, 10]], requires_grad=True)  # its signed area cancels the target's
    iou = cfmvit.compute_paired_iou(predicted, tensor([[0.0, 0, 10, 10]]))
    iou.sum().backward()
    assert iou == 0 and predicted.grad.isfinite().all()


def compute_proposal_losses(boxes):
    """Return (centerness loss, box loss) for four fixed proposals, each twice as high as its anchor."""
    anchors = tensor([[0.0, 0, 10, 10], [4, 0, 14, 10], [6, 0, 16, 10], [30, 30, 40, 40]])
    proposals = cfmvit.Proposals(anchors, [4], (anchors + tensor([0, 0, 0, 10]))[None], tensor([[0.9, 0.5, 0.7, 0.2]]))
    batch = SimpleNamespace(images=[None], batch_indices=torch.zeros(len(boxes)), boxes=tensor(boxes).view(-1, 4))
    losses = cfmvit.proposal_losses(proposals, batch, sample_count=256, min_iou=0.7)
    return losses["centerness"].item(), losses["proposal_box"].item()


def test_proposal_losses_match_manual_computation():
    """The anchors' IoUs with the object are 1 (both losses), 3/7 (only centerness), 1/4 (neither) and 0 (target 0)."""
    expected = (0.1 + (0.5 - math.sqrt(1 / 9)) + 0.2) / 256, 8 * 0.5 / 256
    assert compute_proposal_losses([[0.0, 0, 10, 10]]) == pytest.approx(expected)


@pytest.mark.parametrize("boxes", [[], [[50.0, 50, 60, 60]]], ids=["no object", "no overlap"])
def test_all_anchors_are_negative_unless_they_overlap_an_object(boxes):
    assert compute_proposal_losses(boxes) == pytest.approx((2.3 / 256, 0))


def test_best_anchor_of_an_object_is_positive_at_any_iou():
    _, box_loss = compute_proposal_losses([[30.0, 30, 32, 32]])
    assert box_loss == pytest.approx(8 * (1 - 4 / 200) / 256)


# ------------------------------------------------ The heads


def test_box_deltas_match_manual_computation():
    deltas = cfmvit.BOX_CODER.encode_single(tensor([[0.0, 2, 20, 22]]), tensor([[0.0, 0, 10, 20]]))
    assert deltas[0].tolist() == pytest.approx([5, 1, 5 * math.log(2), 0])


def test_box_decoding_clamps_the_scale():
    box = cfmvit.BOX_CODER.decode_single(tensor([[0, 0, 1e9, 0]]), tensor([[-8.0, -8, 8, 8]]))
    assert box[0].tolist() == pytest.approx([-500, -8, 500, 8])


@pytest.fixture
def sampled_regions():
    """A batch of 4 scenes, and the RoIs and objects that sample_regions draws from many overlapping proposals."""
    batch = load_scene_batch(4)
    near_objects = [batch.boxes[batch.batch_indices == i].repeat(9, 1) + 0.5 for i in range(4)]
    proposals = [(torch.cat([boxes, sample_boxes(40)]), None) for boxes in near_objects]
    return batch, *cfmvit.sample_regions(proposals, batch, 16)


def test_at_most_a_quarter_of_the_regions_are_foreground(sampled_regions):
    batch, rois, objects = sampled_regions
    assert rois[:, 0].long().bincount().tolist() == [16] * 4
    assert batch.batch_indices[objects].bincount().max() == 4


def test_foreground_regions_come_first_and_overlap_their_objects(sampled_regions):
    batch, rois, objects = sampled_regions
    assert torch.equal(rois[: len(objects), 0].long(), batch.batch_indices[objects])
    iou = ops.box_iou(rois[:, 1:], batch.boxes) * (rois[:, :1] == batch.batch_indices)
    assert (iou[range(len(objects)), objects] >= 0.5).all() and (iou[len(objects) :] < 0.5).all()


def test_regions_are_pooled_without_a_shift():
    """Each map holds the x coordinates of its cells, plus 1,000 times its index."""
    strides = 4, 8, 16
    levels = [(torch.arange(0.5, 512 / s) * s + 1000 * i).expand(1, 1, 512 // s, -1) for i, s in enumerate(strides)]
    boxes = tensor([[100.0, 100, 120, 120], [100, 100, 220, 220], [100, 100, 400, 400]])
    pooled = build_detector(channels=1).heads.roi.pool_regions(levels, cfmvit.to_rois(boxes, 0), 2)
    torch.testing.assert_close(pooled[:, 0, 0], tensor([[105.0, 115], [1130, 1190], [2175, 2325]]))


def test_regions_are_pooled_from_the_level_that_fpn_assigns():
    heads = cfmvit.RoIHeads(build_config(channels=1, patch_size=16, stride=16, levels=(2, 5)), text_dim=4)
    levels = [torch.full((1, 1, 128, 128), float(level)) for level in range(2, 6)]
    sizes = tensor([20.0, 111, 112, 223, 224, 448])
    rois = F.pad(sizes[:, None].repeat(1, 2), (3, 0))
    assert heads.pool_regions(levels, rois, 1).flatten().tolist() == pytest.approx([2, 2, 3, 3, 4, 5], abs=1e-3)


def test_class_loss_is_divided_by_the_number_of_regions():
    loss = cfmvit.class_loss(torch.zeros(4, 3), tensor([0, 0, 0, 2]), background_weight=0.9)
    assert loss.item() == pytest.approx(math.log(3) * 3.7 / 4)


@pytest.mark.parametrize("has_objects", [True, False])
def test_every_parameter_gets_a_finite_gradient(has_objects, device):
    model, batch = build_detector().to(device), load_scene_batch(4)
    batch = batch if has_objects else cfmvit.DetectionBatch(*batch[:2], *(x[:0] for x in batch[2:]))
    losses = model(cfmvit.DetectionBatch(*(x.to(device) for x in batch)))
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    expected_nonzero = set(losses) if has_objects else {"centerness", "class"}
    assert {name for name, loss in losses.items() if loss > 0} == expected_nonzero


# ------------------------------------------------ Inference


def test_ensemble_is_the_normalized_geometric_mean():
    p, z = tensor([[0.7, 0.2, 0.1]]), tensor([[0.1, 0.3, 0.6]])
    expected = tensor([0.7, 0.2**0.65 * 0.3**0.35, 0.1**0.35 * 0.6**0.65])
    scores = cfmvit.ensemble(p.log() + 3, z.log(), tensor([0, 0.35, 0.65]))
    torch.testing.assert_close(scores[0], expected / expected.sum())


def test_ensemble_does_not_underflow():
    assert cfmvit.ensemble(tensor([[0.0, -150]]), tensor([[-150.0, 0]]), tensor([0, 0.9]))[0, 1] > 0


@pytest.mark.parametrize("max_count", [3, 20, 1000])
def test_class_nms_equals_nms_over_all_scores(max_count):
    boxes, scores = sample_boxes(4).repeat(30, 1) + torch.rand(120, 4), torch.rand(120, 5) ** 40
    rows, columns = cfmvit.apply_class_nms(boxes, scores, 0.5, max_count)
    kept = [(row, column) for column in range(5) for row in ops.nms(boxes, scores[:, column], 0.5).tolist()]
    expected = sorted(kept, key=lambda index: -scores[index])[:max_count]
    assert list(zip(rows.tolist(), columns.tolist(), strict=True)) == expected


def test_boxes_and_scores_stay_in_fp32_under_autocast():
    model, batch = build_detector(channels=4, roi_convs=1, proposals=4, roi_samples=4), load_scene_batch(1)
    outputs = record_outputs(model.heads.proposals, model.heads.roi)
    classes = cfmvit.ClassEmbeddings(*[torch.randn(3, 96)] * 2, tensor([0, 0.35, 0.65]), [1, 2])
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(batch)
        [detections] = model.detect_objects(batch, classes, cfmvit.FrozenVLM(model.backbone, None))
    proposals, (logits, deltas), *_ = outputs
    tensors = [*losses.values(), proposals.boxes, logits, deltas, detections.boxes, detections.scores]
    assert {x.dtype for x in tensors} == {torch.float32}
    assert (logits != logits.bfloat16()).any()


@pytest.fixture(scope="module")
def detection_run():
    """One scene through a detector that suppresses nothing, and the inputs to recompute its results."""
    torch.manual_seed(0)
    model, batch = build_detector(detections=9999, proposals=9999, nms_iou=1.0), load_scene_batch(1)
    texts, weights = torch.randn(4, 96), tensor([0, 0.35, 0.65, 0.65])
    vlm = cfmvit.FrozenVLM(vit.ViT(PATCHES_SPEC), None)
    outputs = record_outputs(model.heads.proposals, model.heads.roi)
    [detections] = model.detect_objects(batch, cfmvit.ClassEmbeddings(texts, texts, weights, [1, 2, 3]), vlm)
    block_outputs = cfmvit.forward_windowed_blocks(vlm.frozen, vit.normalize(batch.images / 255), 2, 1)
    maps = cfmvit.build_feature_map(vlm.frozen, block_outputs)

    def compute_cosines(boxes):
        pooled = ops.roi_align(maps, [boxes], 14, 1 / 8, 1, aligned=True).mean(dim=(2, 3))
        return F.cosine_similarity(pooled[:, None], texts, dim=2)

    proposals, (logits, _) = outputs
    return SimpleNamespace(
        batch=batch,
        weights=weights,
        proposals=proposals,
        logits=logits,
        detections=detections,
        compute_cosines=compute_cosines,
    )


def test_detection_scores_match_the_papers_formula(detection_run):
    run = detection_run
    objectness, rows = run.proposals.objectness[0].sort(descending=True)
    z = (run.compute_cosines(run.proposals.boxes[0, rows]) / 0.01).double().softmax(dim=1)
    scores = run.logits.double().softmax(dim=1) ** (1 - run.weights) * z**run.weights
    scores = (scores / scores.sum(dim=1, keepdim=True) * objectness[:, None] ** 3)[:, 1:]
    expected = scores.flatten().sort(descending=True).values
    torch.testing.assert_close(run.detections.scores.double(), expected, rtol=1e-3, atol=0)


def test_detections_have_no_score_threshold(detection_run):
    assert detection_run.detections.scores.min() < 1e-4


def test_vlm_classifies_each_ground_truth_box(detection_run):
    expected = detection_run.compute_cosines(detection_run.batch.boxes)[:, 1:].argmax(dim=1).tolist()
    assert detection_run.detections.ground_truth_box_predictions == expected != []


def test_region_accuracy_weights_classes_equally():
    assert cfmvit.compute_region_accuracy([(1, 1), (1, 1), (1, 1), (1, 2), (2, 1)]) == {"region_top1": 37.5}


def test_coco_results_are_in_original_pixels():
    left_half = tensor([[[1.0, 1, 0, 0]]]).repeat(1, 4, 1)
    detections = cfmvit.Detections(tensor([[8.0, 4, 24, 12]]), tensor([0.5]), tensor([1]), left_half, [])
    image = {"id": 0, "width": 640, "height": 160}
    [result] = cfmvit.to_coco_results(detections, tensor([64.0, 16]), image, [7, 90], with_masks=True)
    assert result["bbox"] == [80, 40, 160, 80] and result["category_id"] == 90
    assert cfmvit.decode_mask(result, image).getbbox() == (80, 40, 160, 120)


def test_mask_is_suppressed_only_inside_a_better_one_of_its_class():
    def make_square(left, size, category_id=1):
        return dict(category_id=category_id, segmentation=[[left, 0, left + size, 0, left + size, size, left, size]])

    detections = [make_square(0, 20), make_square(5, 10), make_square(5, 10, category_id=2), make_square(15, 20)]
    kept = cfmvit.suppress_contained_masks(detections, dict(id=1, width=40, height=40))
    assert kept == [detections[0], detections[2], detections[3]]


# ------------------------------------------------ Tiles, the feature cache and context contrast


@torch.no_grad()
def test_tiles_run_independently_and_are_averaged_where_they_overlap():
    backbone, images = vit.ViT(CLS_SPEC), torch.randn(1, 3, 60, 60)
    detector = cfmvit.TiledDetector(build_config(), backbone, torch.randn(2, 96), learn_texts=False)
    actual = backbone.norm(detector.forward_backbone(images, tensor([[60.0, 21]]))[-1])
    tiles = [images[..., :24, x : x + 32] for x in (0, 24)]
    left, right = (backbone.forward_blocks(backbone.embed(tile))[:, 1:].view(1, 3, 4, 96) for tile in tiles)
    expected = torch.cat([left[:, :, :3], (left[:, :, 3:] + right[:, :, :1]) / 2, right[:, :, 1:]], dim=2)
    torch.testing.assert_close(actual, backbone.norm(expected))


class PixelAverager:
    """A stub detector whose features are the averages of 4 x 4 pixels, for one color gradient of 160 x 120 pixels."""

    def __init__(self, cache_gb):
        self.cfg = cfmvit.DetectorConfig(image_size=128, jitter_scale=(0.6, 1.6), cache_gb=cache_gb)
        self.backbone = SimpleNamespace(spec=vit.BackboneConfig(stride=4))
        self.call_count = 0
        x, y = np.meshgrid(np.linspace(0, 255, 160), np.linspace(0, 255, 120))
        record = dict(source=np.uint8(np.dstack([x, y, x * y / 255])), width=160, height=120, objects=[])
        self.dataset = cfmvit.DetectionDataset([record], {}, self.cfg)

    def extract_features(self, batch):
        self.call_count += 1
        return [F.avg_pool2d(batch.images[..., :96, :].float(), 4)]


@pytest.mark.parametrize("seed", range(12))
def test_cached_features_are_jittered_like_their_image(seed):
    detector = PixelAverager(cache_gb=1)
    batch = detector.dataset[tensor([[0, seed]])]
    [features] = cfmvit.FeatureCache(detector, detector.dataset)(batch)
    [(w, h)] = batch.image_sizes.long() // 4
    assert (features - F.avg_pool2d(batch.images[0].float(), 4))[:, 1 : h - 1, 1 : w - 1].abs().max() < 3
    assert not features[:, h + 2 :].any()


@pytest.mark.parametrize("cache_gb, expected_count", [(1e-5, 1), (0, 2)])  # the map takes 4,608 bytes
def test_features_are_computed_once_if_they_fit_in_the_cache(cache_gb, expected_count):
    detector = PixelAverager(cache_gb)
    cfmvit.FeatureCache(detector, detector.dataset)(detector.dataset[tensor([[0, 1], [0, 2]])])
    assert detector.call_count == expected_count


def test_context_contrast_favors_a_whole_object_over_a_part():
    features = torch.zeros(1, 2, 20, 20)
    features[:, 0] = 1  # the background...
    features[0, :, 6:14, 6:14] = tensor([0.0, 1])[:, None, None]  # ...and a square of class 1
    z = partial(cfmvit.compute_vlm_logits, features, torch.eye(2), 1, 0.1)
    boxes = tensor([[6.0, 6, 14, 14], [9, 9, 11, 11]])
    whole, part = cfmvit.compute_context_contrast(z, boxes, z(boxes), tensor([20.0, 20]))[:, 1]
    assert whole > 0.95 and part == pytest.approx(0.5)


def test_clip_preset_holds_on_resuming():
    """cache_gb and evaluations are not saved, so they must come from the preset again."""
    settings = {"--pretrained_weights": "deleted.pth", "--pool": "cls", "the total batch size": 4}
    checkpoint = {"settings": settings, "spec": vars(vit.BackboneConfig("vit_base")), "backbone": {"ln_pre.weight": 0}}
    cfg = vit.resolve_config(cfmvit.DetectorConfig, {}, checkpoint)
    assert (cfg.cache_gb, cfg.evaluations) == (4, 1)
