"""resolve_config, and the presets of every command."""

import importlib
import random
from dataclasses import asdict

import pytest
import torch
from conftest import parse_config

import dino
import vit

CONFIG_CLASSES = {
    f"{module_name}-{command}": config_class
    for module_name in ("vit", "dino", "fractals", "cfmvit", "eval")
    for command, (config_class, _) in importlib.import_module(module_name).COMMANDS.items()
}
COMBINATION_COUNT = 24  # random flag combinations for each trainer


def get_flag_values(cfg):
    return {name: getattr(cfg, name) for name in vit.get_flag_fields(cfg)}


# ------------------------------------------------ Passing a flag its own resolved value changes nothing


@pytest.fixture(scope="module")
def weights_paths(tmp_path_factory):
    """Checkpoints without tensors: a config depends only on their `spec`, and on the key that identifies CLIP."""
    directory = tmp_path_factory.mktemp("weights")
    backbones = {
        "nano.pth": (vit.BackboneConfig("vit_nano", 8, 6, 32), {}),
        "dino.pth": (vit.BackboneConfig("vit_small", 16, 16, 224), {}),
        "dinov2.pth": (vit.BackboneConfig("vit_small", 14, 14, 518), {}),
        "clip.pth": (vit.BackboneConfig("vit_base", 16, 16, 224), {"ln_pre.weight": None}),
    }
    for name, (spec, state) in backbones.items():
        torch.save({"format": 1, "spec": asdict(spec), "backbone": state}, directory / name)
    return [str(directory / name) for name in backbones]


def sample_base_flags(config_class, weights_paths, rng):
    """Return distinct flag dictionaries: the empty one, each value of each flag alone, and random combinations."""
    fields = vit.get_flag_fields(config_class)
    values_by_flag = {
        "preset": fields["preset"].metadata["choices"] if "preset" in fields else [],
        "arch": ["vit_nano", "vit_small", "resnet18"],
        "data_path": ["photos"],
        "image_size": [32, 64, 128, 224],
        "patch_size": [4, 8, 12, 14, 16],
        "pretrained_weights": weights_paths,
        "epochs": [3],
        "batch_size_per_gpu": [128],
    }
    values_by_flag = {name: values for name, values in values_by_flag.items() if name in fields}
    samples = [(), *(((name, value),) for name, values in values_by_flag.items() for value in values)]
    for _ in range(COMBINATION_COUNT if issubclass(config_class, vit.TrainConfig) else COMBINATION_COUNT // 3):
        samples.append(tuple((name, rng.choice(x)) for name, x in values_by_flag.items() if rng.random() < 0.4))
    return [dict(sample) for sample in dict.fromkeys(samples)]


@pytest.mark.parametrize("command", CONFIG_CLASSES)
def test_passing_any_flag_its_resolved_value_changes_nothing(command, weights_paths, monkeypatch):
    config_class, rng = CONFIG_CLASSES[command], random.Random(0)
    samples, invalid_count = sample_base_flags(config_class, weights_paths, rng), 0
    for base_flags in samples:
        world_size, device = rng.choice([1, 8]), torch.device(rng.choice(["cpu", "cuda"]))
        monkeypatch.setattr(vit, "WORLD_SIZE", world_size)
        monkeypatch.setattr(vit, "select_device", lambda name, device=device: device)
        try:
            expected = vit.resolve_config(config_class, base_flags)
        except vit.InputError:  # such as a patch that is larger than a local view
            invalid_count += 1
            continue
        for name, value in get_flag_values(expected).items():
            if value is not None and name not in base_flags:  # None cannot be typed
                actual = vit.resolve_config(config_class, base_flags | {name: value})
                assert actual == expected, f"--{name} {value} with {base_flags} on {world_size} x {device}"
    assert invalid_count < len(samples) / 4


def test_dino_default_patch_size_keeps_the_stride():
    cfg = parse_config(dino.DINOConfig, "--patch_size 12")
    assert cfg.stride == 5 and cfg == parse_config(dino.DINOConfig)


def test_finetune_default_image_size_keeps_the_patch_size():
    config_class = CONFIG_CLASSES["cfmvit-finetune"]
    cfg = parse_config(config_class, "--data_path photos")
    assert cfg.image_size == 128
    assert parse_config(config_class, "--data_path photos --image_size 128") == cfg


# ------------------------------------------------ DINO's presets


def test_paper_preset_matches_official_defaults():
    expected = dict(arch="vit_small", patch_size=16, out_dim=65536, norm_last_layer=True, momentum_teacher=0.996)
    expected |= dict(use_bn_in_head=False, drop_path_rate=0.1, warmup_teacher_temp=0.04, teacher_temp=0.04)
    expected |= dict(warmup_teacher_temp_epochs=0, optimizer="adamw", lr=5e-4, min_lr=1e-6, epochs=100, steps=None)
    expected |= dict(batch_size_per_gpu=64, weight_decay=0.04, weight_decay_end=0.4, clip_grad=3.0, saveckp_freq=20)
    expected |= dict(global_crops_scale=(0.4, 1), local_crops_number=8, local_crops_scale=(0.05, 0.4), local_size=96)
    assert expected.items() <= get_flag_values(parse_config(dino.DINOConfig, "--preset paper")).items()


def test_default_config_applies_the_quick_preset():
    cfg = parse_config(dino.DINOConfig)
    assert (cfg.preset, cfg.arch) == ("quick", "vit_nano")
    assert (dino.SHORT_RUN | dino.QUICK_PRESET).items() <= get_flag_values(cfg).items()


def test_flags_override_presets():
    cfg = parse_config(dino.DINOConfig, "--preset gpu --epochs 3 --global_crops_scale 0.25 1 --norm_last_layer off")
    assert (cfg.arch, cfg.image_size, cfg.backbone_config.stride) == ("vit_small", 128, 16)
    assert (cfg.epochs, cfg.steps, cfg.global_crops_scale, cfg.norm_last_layer) == (3, None, (0.25, 1), False)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", (32, 12, 5, 22)),
        ("--patch_size 4", (32, 4, 3, 20)),
        ("--data_path photos --image_size 64", (64, 8, 6, 40)),
        ("--data_path photos --image_size 224", (224, 16, 16, 112)),
        ("--data_path photos --preset gpu --image_size 32", (32, 8, 6, 20)),
        ("--preset paper --image_size 448 --patch_size 8", (448, 8, 8, 192)),
    ],
)
def test_default_sizes_scale_with_flags(flags, expected):
    cfg = parse_config(dino.DINOConfig, flags)
    assert (cfg.image_size, cfg.patch_size, cfg.backbone_config.stride, cfg.local_size) == expected


@pytest.mark.parametrize(
    "flags, saved_preset, device_type, expected",
    [
        ({"arch": "vit_small"}, None, "cuda", "gpu"),
        ({"arch": "vit_small"}, None, "cpu", "quick"),
        ({"arch": "vit_small", "preset": "quick"}, None, "cuda", "quick"),
        ({"arch": "vit_small"}, "quick", "cuda", "quick"),
        ({"arch": "vit_small"}, "gpu", "cpu", "gpu"),
        ({}, None, "cuda", "quick"),
    ],
)
def test_gpu_preset_is_the_default_for_a_new_large_model_on_cuda(
    flags, saved_preset, device_type, expected, monkeypatch
):
    monkeypatch.setattr(vit, "select_device", lambda name: torch.device(device_type))
    checkpoint = {"settings": {"--preset": saved_preset, vit.BATCH_SIZE_KEY: 16}} if saved_preset else None
    assert vit.resolve_config(dino.DINOConfig, flags, checkpoint).preset == expected


@pytest.mark.parametrize("flags, factor", [("", 1), ("--preset gpu", 1), ("--lr 0.01", 8), ("--preset paper", 8)])
def test_world_size_scales_every_peak_lr_except_the_default_for_muon(flags, factor, monkeypatch):
    """Schedule multiplies --lr by the global batch size, and so by the world size."""
    single_process_lr = parse_config(dino.DINOConfig, flags).lr
    monkeypatch.setattr(vit, "WORLD_SIZE", 8)
    assert 8 * parse_config(dino.DINOConfig, flags).lr == pytest.approx(factor * single_process_lr)
