"""DINO's equations and schedules, its training loop against a reference implementation, and its outputs."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import parse_config, read_log
from helpers import CPU_FLAGS, interrupt_run, make_sine_tensor
from PIL import Image

import dino
import vit


def parse_dino_config(flags=""):
    return parse_config(dino.DINOConfig, flags)


# ------------------------------------------------ Equations. The expected values come from facebookresearch/dino.

STUDENT_LOGITS, TEACHER_LOGITS = make_sine_tensor((4, 3, 16), 0.37), make_sine_tensor((2, 3, 16), 0.91)
UPDATED_CENTER = (
    torch.tensor([569, 224, -294, -585, -424, 64, 503, 553, 176, -337, -590, -387, 115, 528, 533, 126]) / 1e5
)


@pytest.mark.parametrize("center, expected", [(torch.zeros(16), 10.81322), (UPDATED_CENTER, 10.80395)])
def test_loss_matches_official_implementation(center, expected):
    loss = dino.dino_loss(STUDENT_LOGITS, dino.teacher_targets(TEACHER_LOGITS, center, 0.04), 0.1)
    assert loss.item() == pytest.approx(expected, abs=1e-4)


def test_center_update_matches_official_implementation():
    center = torch.zeros(16)
    dino.update_center(center, TEACHER_LOGITS.mean(dim=(0, 1)), 0.9)
    torch.testing.assert_close(center, UPDATED_CENTER, atol=1e-5, rtol=0)


@pytest.mark.extra
def test_loss_matches_lightly():
    from lightly.loss import DINOLoss

    student_logits, teacher_logits = torch.randn(10, 4, 64), torch.randn(2, 4, 64)
    expected = DINOLoss(64)(list(teacher_logits), list(student_logits), teacher_temp=0.04)
    targets = dino.teacher_targets(teacher_logits, torch.zeros(64), 0.04)
    torch.testing.assert_close(dino.dino_loss(student_logits, targets, 0.1), expected)


@pytest.mark.parametrize("flags, layer_indices", [("", [0, 2, 4]), ("--use_bn_in_head true", [0, 1, 3, 4, 6])])
def test_head_has_official_parameter_names(flags, layer_indices):
    names = {name for name, _ in dino.DINOHead(8, parse_dino_config(flags)).named_parameters() if "bias" not in name}
    assert names == {f"mlp.{i}.weight" for i in layer_indices} | {"last_layer.weight_g", "last_layer.weight_v"}


def test_koleo_loss_is_mean_negative_log_distance_to_nearest_neighbor():
    angles = torch.tensor([[0.0, 60, 180], [0, 90, 180]]).deg2rad()  # two views of three images
    features = torch.stack([angles.cos(), angles.sin()], dim=2) * torch.tensor([1.0, 2, 3])[:, None]
    distances = [1, 1, 3**0.5, 2**0.5, 2**0.5, 2**0.5]
    assert dino.koleo_loss(features) == pytest.approx(-np.log(distances).mean(), abs=1e-4)


def test_koleo_gradient_is_finite_for_identical_features():
    features = torch.ones(2, 3, 4, requires_grad=True)
    dino.koleo_loss(features).backward()
    assert features.grad.isfinite().all()


def test_collapse_metrics_match_hand_computed_values():
    """Each of two images has a uniform target over two outputs, and together they use all four."""
    targets = torch.tensor([[0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]]).expand(2, 2, 4)
    metrics = dino.compute_collapse_metrics(torch.tensor(1.0), targets)
    expected = dict(teacher_entropy=math.log(2), kl=1 - math.log(2), usage_entropy=math.log(4), ln_k=math.log(4))
    assert {key: float(value) for key, value in metrics.items()} == pytest.approx(expected)


@pytest.mark.parametrize("row, column", [(5, 26), (20, 9)])
@torch.no_grad()
def test_dense_attention_is_aligned_with_pixels(row, column):
    """With a zero pos_embed, all patches of a black image get equal attention, except those with the white pixel."""
    backbone = vit.ViT(vit.BackboneConfig("vit_nano", 11, 5, 32))
    backbone.pos_embed.zero_()
    image = torch.zeros(1, 3, 32, 32)
    image[..., row, column] = 1
    attention = dino.compute_dense_attention(backbone, image)[0, 0]
    changed = ((attention / attention.median() - 1).abs() > 1e-5).nonzero()
    assert attention.shape == (32, 32) and backbone.spec.stride == 5
    assert changed.amin(dim=0).tolist() == [row - 5, column - 5]
    assert changed.amax(dim=0).tolist() == [row + 5, column + 5]


# ------------------------------------------------ Schedules


def test_teacher_uses_student_temperature_without_sharpening():
    cfg = parse_dino_config("--preset paper --sharpening false")
    assert dino.get_teacher_temperature(cfg, vit.Schedule(cfg, 640), 50) == 0.1


def test_zero_teacher_momentum_does_not_rise():
    cfg = parse_dino_config("--preset paper --momentum_teacher 0")
    assert dino.get_teacher_momentum(cfg, vit.Schedule(cfg, 640), 900) == 0


def test_teacher_temperature_warms_up_in_a_run_shorter_than_one_epoch():
    cfg = parse_dino_config("--data_path photos --steps 100")  # the warm-up is 30 steps
    temperatures = [dino.get_teacher_temperature(cfg, vit.Schedule(cfg, 64_000), step) for step in (0, 15, 30)]
    assert temperatures == pytest.approx([0.04, 0.05, 0.06])


def test_teacher_temperature_not_below_student_temperature_warns(capsys):
    parse_dino_config("--teacher_temp 0.1")
    assert "--teacher_temp" in capsys.readouterr().err


# ------------------------------------------------ The training loop


def train_reference(student, crops_by_step, optimizer_name):
    """Run four epochs of two steps of the authors' algorithm, with explicit loops. Return the teacher and center."""
    teacher, center = copy.deepcopy(student), torch.zeros(32)
    parameters = [x for x in student.parameters() if x.requires_grad]
    groups = [{"params": [x for x in parameters if x.ndim > 1]}, {"params": [x for x in parameters if x.ndim == 1]}]
    if optimizer_name == "adamw":
        optimizer = torch.optim.AdamW(groups, weight_decay=0)
    else:
        optimizer = torch.optim.SGD(groups, momentum=0.9)

    def make_cosine_schedule(start, end, length):
        return [end + (start - end) * (1 + math.cos(math.pi * i / length)) / 2 for i in range(length)]

    def compute_logits(network, view):
        x = F.normalize(network.head.mlp(network.backbone.forward_features(view)[:, 0]))
        return x @ (network.head.last_layer.weight_g * F.normalize(network.head.last_layer.weight_v)).T

    peak_lr = 0.032 * 8 / 256
    learning_rates = [0, peak_lr, *make_cosine_schedule(peak_lr, 1e-6, 6)]
    weight_decays, momenta = make_cosine_schedule(0.04, 0.4, 8), make_cosine_schedule(0.9, 1, 8)
    temperatures = [0.04, 0.055, 0.07, 0.07]  # by epoch
    for step, (global_views, local_views) in enumerate(crops_by_step):
        views = [vit.normalize(view) for view in [*global_views.split(8), *local_views.split(8)]]
        teacher_logits = [compute_logits(teacher, view).detach() for view in views[:2]]
        student_logits = [compute_logits(student, view) for view in views]
        targets = [((logits - center) / temperatures[step // 2]).softmax(dim=1) for logits in teacher_logits]
        pairs = [(i, j) for i in range(2) for j in range(len(views)) if i != j]
        optimizer.zero_grad()
        torch.stack([F.cross_entropy(student_logits[j] / 0.1, targets[i]) for i, j in pairs]).mean().backward()
        center = 0.9 * center + 0.1 * torch.cat(teacher_logits).mean(dim=0)
        for parameter in parameters:
            parameter.grad *= min(1, 0.3 / (parameter.grad.norm().item() + 1e-6))
        if step < 2:
            for parameter in student.head.last_layer.parameters():
                parameter.grad = None
        optimizer.param_groups[0].update(lr=learning_rates[step], weight_decay=weight_decays[step])
        optimizer.param_groups[1].update(lr=learning_rates[step])
        optimizer.step()
        for theta_t, theta_s in zip(teacher.parameters(), student.parameters(), strict=True):
            theta_t.data = momenta[step] * theta_t.data + (1 - momenta[step]) * theta_s.data
    return teacher, center


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_training_matches_reference_implementation(optimizer, tiny_flags, tmp_path, monkeypatch):
    flags = "--preset paper --arch vit_nano --image_size 32 --patch_size 8 --local_size 16 --local_crops_number 3"
    flags += " --out_dim 32 --hidden_dim 16 --bottleneck_dim 8 --drop_path_rate 0 --norm_last_layer false --epochs 4"
    flags += " --warmup_epochs 1 --freeze_last_layer 1 --teacher_temp 0.07 --warmup_teacher_temp_epochs 3 --lr 0.032"
    flags += f" --clip_grad 0.3 --momentum_teacher 0.9 --optimizer {optimizer} --evaluations 0 --fan_in_init true"
    for i in range(20):
        vit.write_atomic(tmp_path / f"data/{i}.png", vit.draw_scene(i, 32).image)
    crops_by_step = []

    def record_crops(batch, cfg, multi_crop=dino.multi_crop):
        crops_by_step.append(multi_crop(batch, cfg))
        return crops_by_step[-1]

    monkeypatch.setattr(dino, "multi_crop", record_crops)
    dino.main([*tiny_flags, *flags.split(), "--data_path", str(tmp_path / "data")])
    actual = torch.load(tmp_path / "run/checkpoint.pth")["state"]["teacher"]

    cfg = parse_dino_config(flags)
    torch.manual_seed(0)
    backbone = vit.ViT(cfg.backbone_config)
    vit.init_linear_layers(backbone, fan_in=True)
    student = dino.MultiCropWrapper(backbone, cfg)
    initial = copy.deepcopy(student.state_dict())
    teacher, center = train_reference(student, crops_by_step[:8], optimizer)
    torch.testing.assert_close(actual["center"], center, atol=1e-5, rtol=0)
    for key, expected in teacher.state_dict().items():
        if not key.endswith("qkv.bias"):  # the gradient of the keys' bias is rounding noise, which AdamW amplifies
            assert (actual[key] - expected).norm() < 0.02 * (expected - initial[key]).norm() + 1e-6, key


@pytest.mark.extra
@pytest.mark.slow
def test_default_run_beats_its_baselines(tmp_path, capsys):
    results = dino.main(["--output_dir", str(tmp_path)])
    assert results["knn_top1"] >= max(90, results["knn_top1_untrained"] + 25, results["knn_top1_pixels"] + 25)
    assert "Collapse" not in capsys.readouterr().out


def train_250_steps(directory, *flags):
    short_run = "--steps 250 --batch_size_per_gpu 16 --lr 0.03 --evaluations 1 --patch_size 14 --stride 6"
    return dino.main([*CPU_FLAGS, *short_run.split(), "--output_dir", str(directory), *flags])


@pytest.mark.extra
def test_short_run_beats_its_baselines_without_collapse(tmp_path, capsys):
    results = train_250_steps(tmp_path)
    assert results["knn_top1"] > max(results["knn_top1_untrained"], results["knn_top1_pixels"]) + 10
    assert results["collapse"] is None and "Collapse" not in capsys.readouterr().out


@pytest.mark.extra
@pytest.mark.parametrize(
    "flag, collapse, entropy", [("--centering", "dominant", 0), ("--sharpening", "uniform", math.log(2048))]
)
def test_ablation_collapses_and_is_reported(flag, collapse, entropy, tmp_path, capsys):
    assert train_250_steps(tmp_path, flag, "false")["collapse"] == collapse
    assert dino.COLLAPSE_MESSAGES[collapse] in capsys.readouterr().out
    assert read_log(tmp_path)[-1]["teacher_entropy"] == pytest.approx(entropy, abs=0.1)


@pytest.fixture(scope="module")
def koleo_records(photos, tmp_path_factory):
    """The last log record of a 30-step run, by the value of --koleo."""
    records = {}
    for weight in (1e-9, 1):
        directory = tmp_path_factory.mktemp("koleo")
        flags = ["--data_path", photos, "--output_dir", directory, "--steps", 30, "--koleo", weight, "--evaluations", 0]
        dino.main([*CPU_FLAGS, *map(str, flags)])
        records[weight] = read_log(directory)[-1]
    return records


@pytest.mark.extra
def test_koleo_is_added_to_the_loss(koleo_records):
    record = koleo_records[1]
    assert record["train_loss"] == pytest.approx(record["teacher_entropy"] + record["kl"] + record["koleo"], abs=1e-4)


@pytest.mark.extra
def test_koleo_spreads_features(koleo_records):
    assert koleo_records[1]["koleo"] < koleo_records[1e-9]["koleo"] - 0.1


def test_koleo_is_disabled_by_default():
    assert parse_dino_config().koleo == 0


# ------------------------------------------------ Outputs


@pytest.fixture(scope="module")
def finished_run(photos, tmp_path_factory):
    """The output directory of a run of 3 epochs, and the value that main returned."""
    directory = tmp_path_factory.mktemp("dino")
    flags = ["--epochs", "3", "--saveckp_freq", "2", "--local_crops_number", "0"]
    return directory, dino.main([*CPU_FLAGS, *flags, "--data_path", str(photos), "--output_dir", str(directory)])


def test_run_writes_documented_files(finished_run):
    directory, _ = finished_run
    checkpoints = {"checkpoint.pth", "checkpoint0000.pth", "checkpoint0002.pth"}
    figures = {"curves.png", "views.png", "attention.png", "confusion.png"}
    records = {"log.txt", "results.json", "run-settings.json", "held_out.json", "classes.json"}
    assert {path.name for path in directory.iterdir()} == checkpoints | figures | records


def test_figures_are_not_blank(finished_run):
    directory, _ = finished_run
    assert all(Image.open(path).entropy() > 1 for path in directory.glob("*.png"))


def test_main_returns_contents_of_results_json(finished_run):
    directory, results = finished_run
    assert results == json.loads((directory / "results.json").read_text())


def test_results_have_score_baselines_and_throughput(finished_run):
    _, results = finished_run
    assert {"knn_top1", "knn_top1_untrained", "knn_top1_pixels", "seconds", "images_per_second"} <= results.keys()
    assert results["steps"] == 18


def test_exported_backbone_is_the_teacher(finished_run):
    directory, _ = finished_run
    teacher = torch.load(directory / "checkpoint.pth")["state"]["teacher"]
    assert torch.equal(vit.load_backbone(directory).cls_token, teacher["backbone.cls_token"])


@pytest.mark.parametrize("script", [vit, dino], ids=["vit", "dino"])
def test_output_directory_is_accepted_as_pretrained_weights(script, finished_run, tiny_flags, tmp_path):
    directory, _ = finished_run
    script.main([*tiny_flags, "--steps", "1", "--lr", "0", "--pretrained_weights", str(directory)])
    assert torch.equal(vit.load_backbone(tmp_path / "run").pos_embed, vit.load_backbone(directory).pos_embed)


def test_unlabeled_data_is_scored_by_view_matching(tiny_flags, photos):
    flags = ["--steps", "2", "--data_path", str(photos / "disc"), "--batch_size_per_gpu", "20"]
    results = dino.main([*tiny_flags, *flags])
    assert "knn_top1" not in results and {"match_top1", "match_top1_untrained", "match_top1_pixels"} <= results.keys()


def test_run_without_final_evaluation_does_not_report_an_earlier_score(tiny_flags):
    interrupt_run(dino.main, [*tiny_flags, "--steps", "3"], step=1)
    results = dino.main([*tiny_flags, "--steps", "3", "--evaluations", "0"])
    assert "knn_top1_untrained" in results and "knn_top1" not in results
