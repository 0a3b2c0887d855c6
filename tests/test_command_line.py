"""Flag validation, error messages and printed scores."""

import sys
from pathlib import Path

import pytest
import torch
from conftest import assert_trained

import dino
import vit


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A working directory with the inputs that the invalid commands name."""
    root = tmp_path_factory.mktemp("inputs")
    for name in ("empty", "corrupt"):
        (root / name).mkdir()
    for name in ("0.jpg", "1.jpg"):
        Path(root, "corrupt", name).write_text("not an image")
    torch.save(vit.ViT(vit.BackboneConfig("vit_nano")).state_dict(), root / "nano.pth")
    return root


@pytest.mark.parametrize(
    "flags, pattern",
    [
        ("--data_path nowhere", "nowhere"),
        ("--data_path empty", "images.* empty"),
        ("--data_path corrupt", "2 .*readable images"),
        ("--data_path corrupt/0.jpg", "0.jpg.*directory"),
        ("--image_size 4097", "--image_size .*4097.*4,096"),
        ("--image_size 1024 --patch_size 4", "65,536 .*20,000.*--image_size"),
        ("--pretrained_weights dino_vits61", "dino_vits61.*--pretrained_weights"),
        ("--pretrained_weights corrupt/0.jpg", "0.jpg.*checkpoint"),
        ("--pretrained_weights nano.pth --arch vit_small", "--arch .*vit_small.*nano.pth.*vit_nano"),
        ("--arch vit_huge", "--arch .*vit_huge.*vit_nano"),
        ("--data_path=", "--data_path .*empty"),
        ("--output_dir=", "--output_dir .*empty"),
        ("--pretrained_weights=", "--pretrained_weights .*empty"),
        ("--steps 0", "--steps .*0"),
        ("--steps 5 --epochs 5", "--steps .*--epochs"),
        ("--steps ten", "--steps.*ten"),
        ("--lr nan", "--lr .*nan"),
        ("--centering maybe", "--centering.*boolean.*maybe"),
        ("--global_crops_scale 0.9 0.2", r"--global_crops_scale .*0\.9.*0\.2"),
        ("--patch_size 64", "--patch_size .*64"),
        ("--patch_size 64 --local_crops_number 0", "32 x 32 .*--patch_size.* 64"),
        ("--stride 9", "--stride .*9.*--patch_size.* 8"),
        ("--local_size 4", "--local_size.* 4"),
        ("--epochs 2 --warmup_epochs 3", "--warmup_epochs .*3.* 12 steps"),
        ("--use_fp16 false --precision bf16", "--precision .*bf16.*--use_fp16"),
        ("--device cuda:99", "--device .*cuda:99"),
    ],
)
def test_invalid_input_exits_with_one_line_and_writes_nothing(
    flags, pattern, input_directory, tiny_flags, tmp_path, monkeypatch
):
    monkeypatch.chdir(input_directory)
    monkeypatch.setattr(sys, "argv", ["dino.py", *tiny_flags, *flags.split()])
    with pytest.raises(SystemExit, match=pattern) as error:
        vit.run_cli(dino.main)
    assert isinstance(error.value.code, str)  # so Python prints it, and exits with status 1
    assert "\n" not in error.value.code
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "allocate",
    [lambda size, _: bytearray(size), lambda size, device: torch.empty(size, device=device)],
    ids=["python", "torch"],
)
def test_out_of_memory_hint_works_in_the_same_directory(
    allocate, device, tiny_flags, tmp_path, monkeypatch, call_at_step
):
    flags = [*tiny_flags, "--steps", "2", "--device", device]
    call_at_step(1, lambda _: allocate(2**55, device))
    monkeypatch.setattr(sys, "argv", ["dino.py", *flags])
    with pytest.raises(SystemExit, match="memory.*--batch_size_per_gpu"):
        vit.run_cli(dino.main)
    dino.main([*flags, "--batch_size_per_gpu", "4"])
    assert_trained(tmp_path / "run", steps=2)


def test_header_names_the_preset(tiny_flags, capsys):
    dino.main([*tiny_flags, "--steps", "1", "--evaluations", "0"])
    assert "Preset: quick\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "metrics, expected",
    [
        (
            {"top1": 91.0, "top5": 99.0, "top1_chance": 10.0, "top5_chance": 50.0},
            ["top1 91.0, top1_chance 10.0", "top5 99.0, top5_chance 50.0"],
        ),
        (
            {"knn_top1": 90.0, "knn_top1_pixels": 30.0, "knn_top1_pixels_gray": 20.0},
            ["knn_top1 90.0, knn_top1_pixels 30.0, knn_top1_pixels_gray 20.0"],
        ),
    ],
)
def test_format_scores_puts_each_baseline_on_its_scores_line(metrics, expected):
    assert vit.format_scores(metrics) == expected


def test_format_scores_separates_keys_that_share_only_part_of_a_word():
    assert vit.format_scores({"top1": 50.0, "top10": 90.0}) == ["top1 50.0", "top10 90.0"]


def test_format_scores_prints_a_baseline_without_its_score():
    assert vit.format_scores({"top1": None, "top1_chance": 10.0}) == ["top1_chance 10.0"]


def test_format_scores_rounds_numbers_and_omits_other_values():
    assert vit.format_scores({"top1": 100 / 3, "split": "a fifth", "images_left_out": ["a.jpg"]}) == ["top1 33.33"]
