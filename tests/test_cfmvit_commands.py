"""cfmvit.py's commands: the two stages, their files, resuming, torchrun and invalid input."""

import io
import json
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from conftest import ROOT, assert_same_run, assert_trained, read_log
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

import cfmvit
import eval
import vit

CPU_FLAGS = ["--device", "cpu", "--precision", "fp32"]
SHORT_RUN_FLAGS = [*CPU_FLAGS, "--steps", 3, "--batch_size_per_gpu", 4]


def run_main(output_directory, *argv):
    return cfmvit.main([*map(str, argv), "--output_dir", str(output_directory)])


def run_and_capture(output_directory, *argv):
    """Return the results and the standard output. Unlike capsys, this works in a module-scoped fixture."""
    with redirect_stdout(io.StringIO()) as stdout:
        return run_main(output_directory, *argv), stdout.getvalue()


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def load_state(directory):
    return torch.load(directory / "checkpoint.pth")["state"]


@pytest.fixture(scope="module")
def root(annotated_scenes, tmp_path_factory):
    """A copy of annotated_scenes: images/, captions.csv and boxes.json. stage_flags adds pretrain/ and finetune/."""
    return shutil.copytree(annotated_scenes, tmp_path_factory.mktemp("cfmvit") / "root")


@pytest.fixture(scope="module")
def stage_flags(root):
    """The argv of each stage, after a run of each in root/pretrain and root/finetune."""
    common = [*SHORT_RUN_FLAGS, "--data_path", root / "images"]
    pretrain = ["pretrain", *common, "--captions", root / "captions.csv"]
    finetune = ["finetune", *common, "--annotations", root / "boxes.json", "--novel", "star, heart"]
    finetune += ["--pretrained_weights", root / "pretrain"]
    for argv in (pretrain, finetune):
        run_main(root / argv[0], *argv)
    return {"pretrain": pretrain, "finetune": finetune}


@pytest.fixture(scope="module")
def detector_flags(root, stage_flags):
    return [*CPU_FLAGS, "--pretrained_weights", root / "finetune", "--data_path", root / "images"]


@pytest.fixture(scope="module")
def supervised_weights(photos, tmp_path_factory):
    """An image-only ViT with a CLS token and overlapping patches."""
    directory = tmp_path_factory.mktemp("supervised")
    flags = ["--data_path", photos, "--steps", 1, "--batch_size_per_gpu", 8, "--output_dir", directory]
    vit.main([*CPU_FLAGS, *map(str, flags)])
    return directory


@pytest.fixture
def interrupt_run(call_at_step):
    """interrupt_run(n, output_directory, *argv) raises SIGINT in the n-th step, after which the run saves and stops."""

    def interrupt_run(step, *args):
        call_at_step(step, lambda loss: signal.raise_signal(signal.SIGINT))
        with pytest.raises(vit.InputError, match=r"step \d"):
            run_main(*args)

    return interrupt_run


# ------------------------------------------------ The demo

DEMO_FLAGS = [*SHORT_RUN_FLAGS, "--scenes", 20, "--reconstruction", "pixels", "--beta", 0.5]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    with mock.patch.object(cfmvit, "TEST_SCENE_SEEDS", cfmvit.TEST_SCENE_SEEDS[:16]):
        results, stdout = run_and_capture(directory, *DEMO_FLAGS)
    return SimpleNamespace(directory=directory, results=results, stdout=stdout)


def test_demo_stages_print_the_demos_resume_command(demo):
    assert f"python -m cfmvit {' '.join(map(str, DEMO_FLAGS))} --output_dir {demo.directory}\n" in demo.stdout


@pytest.mark.parametrize("stage, key", [("pretrain", "i2t_r10"), ("finetune", "mask_ap50_novel")])
def test_demo_trains_and_scores_each_stage(stage, key, demo):
    assert_trained(demo.directory / stage, 3)
    assert read_json(demo.directory / stage / "results.json")[key] == read_log(demo.directory / stage)[-1][key]


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_demo_merges_the_scores_of_its_stages(stage, demo):
    scores = read_json(demo.directory / stage / "results.json")
    assert all(demo.results[key] == x for key, x in scores.items() if key.startswith(("i2t", "box", "mask")))


def test_demo_writes_six_figures(demo):
    paths = list(demo.directory.rglob("*.png"))
    assert len(paths) == 6 and all(Image.open(path).entropy() > 1 for path in paths)


def test_demo_passes_each_flag_to_its_stage(demo):
    assert load_state(demo.directory / "pretrain")["model"]["decoder.last_layer.bias"].shape == (3 * 8 * 8,)
    assert read_json(demo.directory / "finetune" / vit.RUN_CONFIG_FILENAME)["--beta"] == "0.5"


def test_finished_demo_returns_its_results_without_writing(demo):
    modification_times = {path: path.stat().st_mtime_ns for path in demo.directory.rglob("*")}
    results, stdout = run_and_capture(demo.directory, *DEMO_FLAGS)
    assert results == demo.results and "--output_dir" in stdout
    assert modification_times == {path: path.stat().st_mtime_ns for path in demo.directory.rglob("*")}


def test_detect_accepts_the_demos_directory(demo, tmp_path):
    run_main(tmp_path, "detect", "--pretrained_weights", demo.directory, "--names", "star")
    assert len(list((tmp_path / "pictures").iterdir())) == 12


@pytest.mark.parametrize("name", ["notes.txt", "pretrain/notes.txt"])
def test_demo_rejects_a_nonempty_directory_before_training(name, tmp_path, call_at_step):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("notes")
    call_at_step(1, lambda loss: pytest.fail("Training started."))
    with pytest.raises(vit.InputError, match="notes.txt"):
        run_main(tmp_path, *SHORT_RUN_FLAGS, "--scenes", 8)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]


@pytest.mark.extra
@pytest.mark.slow
def test_demo_on_two_ranks_detects_like_one_process(root, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2]
    data_flags = ["--annotations", root / "boxes.json", "--data_path", root / "images"]
    flags = [*data_flags, "--val_annotations", root / "boxes.json", "--captions", root / "captions.csv", *CPU_FLAGS]
    flags += ["--batch_size_per_gpu", 1, "--steps", 6, "--output_dir", tmp_path]
    subprocess.run(list(map(str, [*torchrun, ROOT / "cfmvit.py", *flags])), check=True)
    scores = run_main(tmp_path / "single", "evaluate", *CPU_FLAGS, *data_flags, "--pretrained_weights", tmp_path)
    expected, actual = (read_json(directory / "detections.json") for directory in (tmp_path / "single", tmp_path))
    assert [x["image_id"] for x in actual] == [x["image_id"] for x in expected] and len(actual) == 12 * 100
    assert [x["score"] for x in actual] == pytest.approx([x["score"] for x in expected], abs=1e-4)
    for name in ("finetune/results.json", "results.json"):
        assert read_json(tmp_path / name)["box_ap"] == pytest.approx(scores["box_ap"], abs=0.1)


# ------------------------------------------------ Resuming


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_resumed_run_equals_an_uninterrupted_run(stage, stage_flags, root, tmp_path, interrupt_run):
    interrupt_run(2, tmp_path, *stage_flags[stage])
    assert torch.load(tmp_path / "checkpoint.pth")["step"] == 2
    run_main(tmp_path, *stage_flags[stage], "--num_workers", 1, "--cache_gb", 0)
    assert_same_run(tmp_path, root / stage)


def test_finetune_resumes_without_its_pretrained_weights(stage_flags, root, tmp_path, interrupt_run):
    weights = shutil.copytree(root / "pretrain", tmp_path / "weights")
    argv = [*stage_flags["finetune"], "--pretrained_weights", weights]
    interrupt_run(2, tmp_path / "run", *argv)
    shutil.rmtree(weights)
    run_main(tmp_path / "run", *argv)
    assert_same_run(tmp_path / "run", root / "finetune")  # including the frozen ViT and the text encoder


@pytest.mark.parametrize("step", [1, 4], ids=["in pretrain", "in finetune"])
def test_demo_resumes_without_its_pretrained_weights(step, supervised_weights, tmp_path, monkeypatch, interrupt_run):
    monkeypatch.setattr(cfmvit, "TEST_SCENE_SEEDS", cfmvit.TEST_SCENE_SEEDS[:4])
    weights = shutil.copytree(supervised_weights, tmp_path / "weights")  # neither stage keeps using its CLS token
    flags = [*SHORT_RUN_FLAGS, "--scenes", 8, "--pretrained_weights", weights]
    run_main(tmp_path / "expected", *flags)
    interrupt_run(step, tmp_path / "resumed", *flags)
    shutil.rmtree(weights)
    run_main(tmp_path / "resumed", *flags)
    for stage in ("pretrain", "finetune"):
        assert_same_run(tmp_path / "resumed" / stage, tmp_path / "expected" / stage)
    assert read_json(tmp_path / "resumed/detections.json") == read_json(tmp_path / "expected/detections.json")


def test_resuming_rejects_relabeled_boxes(stage_flags, root, tmp_path, interrupt_run):
    content = read_json(root / "boxes.json")
    argv = [*stage_flags["finetune"], "--annotations", write_json(tmp_path / "boxes.json", content)]
    interrupt_run(1, tmp_path / "run", *argv)
    disc, ring = content["categories"][0], content["categories"][3]
    disc["name"], ring["name"] = ring["name"], disc["name"]
    write_json(tmp_path / "boxes.json", content)
    with pytest.raises(vit.InputError, match="the checksum of the boxes' classes"):
        run_main(tmp_path / "run", *argv)


# ------------------------------------------------ pretrain


def test_fallback_image_uses_its_own_caption(stage_flags, root, tmp_path):
    images = shutil.copytree(root / "images", tmp_path / "images")
    (images / "0.png").write_bytes(b"")
    (captions := tmp_path / "captions.csv").write_text("0.png,corrupt\n1.png,valid\n2.png,valid")
    trained_captions = []

    def record_captions(module, inputs):
        if isinstance(module, cfmvit.CFMViT):
            trained_captions.extend(inputs[1])

    flags = ["--data_path", images, "--captions", captions, "--val_captions", captions]
    with register_module_forward_pre_hook(record_captions):
        run_main(tmp_path / "run", *stage_flags["pretrain"], *flags)
    assert trained_captions == ["valid"] * 12


@pytest.fixture(scope="module")
def zero_shot_run(stage_flags, photos, tmp_path_factory):
    """A run with a --val_list in Windows format, and a --zero_shot_path with one image outside its classes."""
    directory = tmp_path_factory.mktemp("zero_shot")
    (directory / "val.txt").write_bytes(b"1.png\r\n\r\n2.png\r\n")
    photos = shutil.copytree(photos, directory / "photos")
    unlabeled = shutil.copy(photos / "disc/0.jpg", photos / "preview.jpg")
    flags = ["--val_list", directory / "val.txt", "--zero_shot_path", photos]
    results = run_main(directory / "run", *stage_flags["pretrain"], *flags)
    return SimpleNamespace(directory=directory / "run", photos=photos, unlabeled=unlabeled, results=results)


def test_val_list_selects_the_validation_images(zero_shot_run):
    assert zero_shot_run.results["split"].startswith("10 to train on, 2 held out")
    assert zero_shot_run.results["i2t_r5"] == 100


def test_zero_shot_skips_images_outside_the_class_directories(zero_shot_run):
    assert zero_shot_run.results["images_left_out"] == [str(zero_shot_run.unlabeled)]


def test_zero_shot_accuracy_uses_the_classes_whose_words_are_in_captions(zero_shot_run):
    checkpoint = torch.load(zero_shot_run.directory / "checkpoint.pth")
    vlm = cfmvit.load_vlm(checkpoint, vit.load_backbone(checkpoint), "cpu")
    names = ["cross", "disc"]  # no caption has "triangle"
    samples = [(str(path), i) for i, name in enumerate(names) for path in zero_shot_run.photos.glob(f"{name}/*.jpg")]
    batch = vit.ImageDataset(samples, 96)[torch.arange(40)]
    similarities = vlm.frozen(vit.normalize(vit.center_crop(batch, 64, 1))) @ vlm.text.embed_class_names(names).T
    assert zero_shot_run.results["unseen_words"] == ["triangle"]
    assert zero_shot_run.results["zero_shot_top1"] == vit.compute_percentage(similarities.argmax(dim=1) == batch.labels)


def test_val_list_images_are_not_trained_on_with_val_captions(stage_flags, root, tmp_path):
    (tmp_path / "val.txt").write_text("1.png\n2.png")
    flags = ["--val_captions", root / "captions.csv", "--val_list", tmp_path / "val.txt", "--steps", 1]
    results = run_main(tmp_path / "run", *stage_flags["pretrain"], *flags)
    assert results["split"].startswith("10 to train on, 2 held out")
    assert "held_out_images_also_trained_on" not in results


@pytest.mark.parametrize(
    "stage, flag, name",
    [("pretrain", "--val_captions", "captions.csv"), ("finetune", "--val_annotations", "boxes.json")],
)
def test_overlap_of_training_and_validation_images_is_counted(stage, flag, name, stage_flags, root, tmp_path):
    results = run_main(tmp_path, *stage_flags[stage], flag, root / name, "--steps", 1, "--evaluations", 0)
    assert results["held_out_images_also_trained_on"] == 12


# ------------------------------------------------ finetune


def test_novel_boxes_and_names_do_not_affect_training(stage_flags, root, tmp_path):
    content = read_json(root / "boxes.json")
    novel_ids = {x["id"] for x in content["categories"] if x["name"] in ("star", "heart")}
    no_boxes = content | {"annotations": [x for x in content["annotations"] if x["category_id"] not in novel_ids]}
    assert len(no_boxes["annotations"]) < len(content["annotations"])
    no_names = no_boxes | {"categories": [x for x in content["categories"] if x["id"] not in novel_ids][::-1]}
    logs = []
    for name, variant in {"all": content, "no_boxes": no_boxes, "no_names": no_names}.items():
        path = write_json(tmp_path / f"{name}.json", variant)
        flags = ["--annotations", path, "--val_annotations", root / "boxes.json"]
        run_main(tmp_path / name, *stage_flags["finetune"], *flags)
        logs.append((tmp_path / name / "log.txt").read_text())
    assert logs[0] == logs[1] == logs[2] and "loss_class" in logs[0]
    assert len(load_state(tmp_path / "all")["model"]["heads.text_embed"]) == 1 + 8  # two more classes have no box


def test_class_without_a_box_is_not_a_base_class(stage_flags, root):
    assert "arrow" not in torch.load(root / "finetune/checkpoint.pth")["classes"]


def test_frozen_vlm_has_the_pretrained_weights(stage_flags, root):
    pretrained, finetuned = (vit.load_backbone(root / stage).state_dict() for stage in ("pretrain", "finetune"))
    vlm = cfmvit.load_detector(torch.load(root / "finetune/checkpoint.pth"), cfmvit.InferenceConfig(), "cpu").vlm
    torch.testing.assert_close(vlm.frozen.state_dict(), pretrained, atol=0, rtol=0)
    assert not torch.equal(finetuned["norm.bias"], pretrained["norm.bias"]) and not vlm.frozen.training
    assert torch.equal(vlm.text.token_embed, load_state(root / "pretrain")["text"]["token_embed"])


@pytest.mark.parametrize("ratio", [0, 0.5])
def test_backbone_lr_ratio_scales_the_backbones_update(ratio, stage_flags, root, tmp_path):
    """Adam's first step changes every weight by the learning rate, whatever its gradient."""
    flags = ["--optimizer", "adamw", "--lr", 0.064, "--warmup_share", 0, "--backbone_lr_ratio", ratio]
    run_main(tmp_path, *stage_flags["finetune"], *flags, "--steps", 1, "--evaluations", 0)
    state = load_state(tmp_path)["model"]
    assert state["heads.roi.box_last_layer.bias"].abs().max() == pytest.approx(0.001, rel=1e-3)
    update = state["backbone.patch_embed.proj.weight"] - vit.load_backbone(root / "pretrain").patch_embed.proj.weight
    assert update.abs().max().item() == pytest.approx(0.001 * ratio, rel=1e-3)


@pytest.fixture(scope="module")
def closed_vocabulary_run(stage_flags, root, supervised_weights, tmp_path_factory):
    """A detector from an image-only backbone, on annotations without masks."""
    directory = tmp_path_factory.mktemp("closed_vocabulary")
    content = read_json(root / "boxes.json")
    content["annotations"] = [cfmvit.omit_keys(x, ["segmentation"]) for x in content["annotations"]]
    flags = ["--pretrained_weights", supervised_weights, "--annotations", write_json(directory / "boxes.json", content)]
    results, stdout = run_and_capture(directory / "run", *stage_flags["finetune"], *flags)
    detect_argv = ["detect", "--pretrained_weights", directory / "run", "--data_path", root / "images/1.png"]
    return SimpleNamespace(results=results, stdout=stdout, detect_argv=detect_argv)


def test_image_only_backbone_gives_a_closed_vocabulary(closed_vocabulary_run, tmp_path):
    assert "closed-vocabulary" in closed_vocabulary_run.stdout
    with pytest.raises(vit.InputError, match="--names.*arch, crescent"):
        run_main(tmp_path, *closed_vocabulary_run.detect_argv, "--names", "disc, star")


def test_detector_trained_without_masks_predicts_only_boxes(closed_vocabulary_run, tmp_path):
    assert "box_ap" in closed_vocabulary_run.results and "mask_ap" not in closed_vocabulary_run.results
    assert run_main(tmp_path, *closed_vocabulary_run.detect_argv, "--names", "disc")["images"] == 1
    assert "segmentation" not in read_json(tmp_path / "detections.json")[0]


def test_untrained_token_embeddings_affect_neither_training_nor_detection(stage_flags, root, tmp_path):
    """No caption has "background", the templates' "photo", the base class "blob" or the novel class "twinkle"."""
    checkpoint = torch.load(root / "pretrain/checkpoint.pth")
    checkpoint["state"]["text"]["token_embed"][2:258].normal_()  # the byte tokens, which encode unknown words
    torch.save(checkpoint, tmp_path / "perturbed.pth")
    boxes = tmp_path / "boxes.json"
    boxes.write_text((root / "boxes.json").read_text().replace("disc", "blob").replace("star", "twinkle"))
    argv = [*stage_flags["finetune"], "--annotations", boxes, "--novel", "twinkle, heart"]
    run_main(tmp_path / "original", *argv)
    results = run_main(tmp_path / "perturbed", *argv, "--pretrained_weights", tmp_path / "perturbed.pth")
    assert read_log(tmp_path / "perturbed") == read_log(tmp_path / "original")
    assert {"blob", "twinkle"} <= set(results["unseen_words"])
    for name in ("original", "perturbed"):
        flags = [*CPU_FLAGS, "--pretrained_weights", tmp_path / name, "--data_path", root / "images/1.png"]
        run_main(tmp_path / name / "detect", "detect", *flags, "--names", "blob, heart")
    expected, actual = (read_json(tmp_path / name / "detect/detections.json") for name in ("original", "perturbed"))
    assert actual == expected and {x["category_id"] for x in actual} == {1, 2}


def write_crowds(root, directory, crowd_count=None):
    """Write a copy of boxes.json whose first crowd_count objects, or all, are crowds."""
    content = read_json(root / "boxes.json")
    for x in content["annotations"][:crowd_count]:
        x["iscrowd"] = 1
    return write_json(directory / "crowds.json", content)


def test_crowds_are_counted_in_the_summary(stage_flags, root, tmp_path):
    flags = ["--annotations", write_crowds(root, tmp_path, 5), "--val_annotations", root / "boxes.json"]
    results = run_main(tmp_path / "run", *stage_flags["finetune"], *flags, "--steps", 1, "--evaluations", 0)
    assert "5 crowds" in results["split"]


def test_file_with_only_crowds_is_rejected(stage_flags, root, tmp_path):
    with pytest.raises(vit.InputError, match="iscrowd.*--crowds_as_objects true"):
        run_main(tmp_path / "run", *stage_flags["finetune"], "--annotations", write_crowds(root, tmp_path))


def test_crowds_as_objects_trains_like_plain_objects(stage_flags, root, tmp_path):
    flags = ["--annotations", write_crowds(root, tmp_path), "--crowds_as_objects", "true"]
    run_main(tmp_path / "run", *stage_flags["finetune"], *flags)
    assert_same_run(tmp_path / "run", root / "finetune")


# ------------------------------------------------ evaluate and detect


@pytest.fixture(scope="module")
def evaluation(detector_flags, root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation")
    argv = ["evaluate", "--annotations", root / "boxes.json"]
    results = run_main(directory, *argv, *detector_flags)
    return SimpleNamespace(argv=argv, results=results, detections_path=directory / "detections.json")


def test_saved_detections_give_the_same_scores(evaluation, tmp_path):
    results = run_main(tmp_path, *evaluation.argv, "--results", evaluation.detections_path, "--novel", "star, heart")
    assert all(
        results[key] == evaluation.results[key] for key in ("box_ap", "box_aps", "mask_ap", "mask_ap50", "split")
    )
    assert None not in (evaluation.results["box_ap50_novel"], evaluation.results["mask_ap"])


@pytest.mark.parametrize("flags", [["--frozen_backbone", "false"], ["--beta", 0.1]])
def test_inference_flag_changes_the_detections(flags, evaluation, detector_flags, tmp_path):
    run_main(tmp_path, *evaluation.argv, *detector_flags, *flags)
    assert read_json(tmp_path / "detections.json") != read_json(evaluation.detections_path)


def test_novel_all_scores_every_class_as_novel(evaluation, detector_flags, tmp_path):
    assert run_main(tmp_path, *evaluation.argv, *detector_flags, "--novel", "all")["box_ap50_base"] is None
    assert read_json(tmp_path / "detections.json") != read_json(evaluation.detections_path)


def test_names_in_annotations_write_nothing_outside_the_output_directory(detector_flags, root, tmp_path):
    content = read_json(root / "boxes.json")
    content["categories"][0]["name"] = "../../escaped"
    for image in content["images"]:
        image["file_name"] = f"../images/{image['file_name']}"
    path, existing_paths = write_json(tmp_path / "boxes.json", content), set(root.rglob("*"))
    run_main(tmp_path / "deep/output", "evaluate", *detector_flags, "--annotations", path)
    assert set(root.rglob("*")) == existing_paths
    assert "../../escaped" in read_json(tmp_path / "deep/output/classes.json")
    assert {x.parent for x in tmp_path.rglob("*") if x.is_file()} == {tmp_path, tmp_path / "deep/output"}


@pytest.fixture
def detect_argv(detector_flags, root):
    return ["detect", *detector_flags, "--data_path", root / "images/3.png"]


def test_order_and_spelling_of_names_do_not_affect_the_output(detect_argv, tmp_path):
    for name, names in {"a": "star, disc, Blue  unicorn", "b": "Blue  unicorn,star,DISC,star,"}.items():
        run_main(tmp_path / name, *detect_argv, "--names", names, "--threshold", 0)
    for name in ("detections.json", "images.json", "pictures/3.png.png"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_oov_name_is_skipped_and_reported(detect_argv, tmp_path, capsys):
    results = run_main(tmp_path, *detect_argv, "--names", "star, disc, Blue  unicorn")
    assert results["unseen_words"] == ["blue", "unicorn"] and "unicorn" in capsys.readouterr().err
    assert [x["name"] for x in read_json(tmp_path / "images.json")["categories"]] == ["disc", "star"]
    assert {x["category_id"] for x in read_json(tmp_path / "detections.json")} <= {1, 2}


def test_detection_count_is_not_limited_by_proposals(detect_argv, tmp_path):
    run_main(tmp_path, *detect_argv, "--names", "disc", "--detections", 300, "--nms_iou", 1)
    assert len(read_json(tmp_path / "detections.json")) == 300


def test_non_ascii_class_names_get_distinct_labels(root, tmp_path):
    image = {"id": 1, "source": str(root / "images/1.png"), "width": 120, "height": 96}
    ground_truth = cfmvit.Annotations(4 * [image], cfmvit.build_label_map(["piéton", "狗", "猫", "cat"]))
    results = [[dict(image_id=1, category_id=i, bbox=[9, 30, 50, 50], score=0.5)] for i in (1, 2, 3, 4)]

    def draw_images(cfg, runtime, output):
        return {"distinct": len({x.tobytes() for x in cfmvit.draw_detections(ground_truth, results, 0, output)})}

    commands = {"draw": (vit.CommandConfig, draw_images)}
    assert vit.run_command(commands, "draw", {"output_dir": str(tmp_path)}, [])["distinct"] == 4
    assert json.loads((tmp_path / "labels.json").read_bytes()) == {"pieton #1": "piéton", "#2": "狗", "#3": "猫"}


# ------------------------------------------------ All commands


@pytest.mark.parametrize("command", ["pretrain", "finetune", "detect", "evaluate"])
def test_unreadable_images_are_skipped_and_listed(command, stage_flags, detector_flags, root, tmp_path, capfd):
    images = shutil.copytree(root / "images", tmp_path / "images")
    splits = vit.split_train_val(list(range(12)), list(range(12)), max_val_count=12)
    train_path, val_path = (str(images / f"{indices[0]}.png") for indices in splits)
    for path in (train_path, val_path):
        Path(path).write_text(path)
    argv = {stage: [*flags, "--steps", 5] for stage, flags in stage_flags.items()}
    argv["detect"] = ["detect", *detector_flags]
    argv["evaluate"] = ["evaluate", *detector_flags, "--annotations", root / "boxes.json"]
    results = run_main(tmp_path / "run", *argv[command], "--data_path", images)
    assert results["images_left_out"] == sorted([train_path, val_path])
    assert train_path in capfd.readouterr().err


@pytest.mark.parametrize("stage, command", [("pretrain", "attention"), ("finetune", "pca")])
def test_eval_draws_figures_from_either_checkpoint(stage, command, stage_flags, root, photos, tmp_path):
    flags = ["--pretrained_weights", root / stage, "--data_path", photos / "disc/0.jpg", "--output_dir", tmp_path]
    eval.main([command, *map(str, flags)])
    assert max(Image.open(path).entropy() for path in tmp_path.rglob("*.png")) > 1


def test_eval_trains_a_linear_probe_on_the_pretrained_checkpoint(stage_flags, root, photos, tmp_path):
    flags = ["--pretrained_weights", root / "pretrain", "--data_path", photos, "--output_dir", tmp_path]
    eval.main(["linear", *map(str, flags)])
    assert (tmp_path / "linear.pth").exists()


@pytest.mark.parametrize(
    "command, flags, message",
    [
        ("pretrain", "--batch_size_per_gpu 1", r"--batch_size_per_gpu\D*1"),
        ("pretrain", "--mask_ratio 1", r"--mask_ratio\D*1"),
        ("pretrain", "--arch resnet18", "--arch.*resnet18"),
        ("pretrain", "--data_path incomplete", "'3.png'.*incomplete"),
        ("pretrain", "--val_list empty.txt", r"12\D*0"),
        ("pretrain", "--train_list unknown.txt", "unknown.txt.*'x.png'"),
        ("pretrain", "--val_data_path incomplete", "--val_data_path.*--val_captions"),
        ("finetune", "--data_path incomplete", "'3.png'.*incomplete"),
        ("finetune", "--data_path resized", r"\.png.*\(9, 9\).*\(120, 96\)"),
        ("finetune", "--novel unicorn", "--novel.*unicorn"),
        ("finetune", "--novel all", "--novel all"),
        ("finetune", "--novel ov-coco", "--novel ov-coco.*apple"),
        ("finetune", "--novel ov-lvis", "--novel ov-lvis.*frequency"),
        ("finetune", "--annotations=", "--annotations"),
        ("finetune", "--val_data_path incomplete", "--val_data_path.*--val_annotations"),
        ("finetune", "--cache_features true", r"--backbone_lr_ratio\D*0.5.*--cache_features"),
        ("demo", "--data_path incomplete", "--data_path.*--captions"),
        ("demo", "--captions a.csv", "--captions.*--annotations"),
        ("evaluate", "", "--pretrained_weights.*finetune"),
        ("evaluate", "--results a.json", "--results.*--annotations"),
        ("evaluate", "--results a --annotations b --pretrained_weights {}/finetune", "--results.*--pretrained_weights"),
        ("evaluate", "--results a --annotations b --detections 10", "--results.*--detections"),
        ("evaluate", "--pretrained_weights {}/finetune --data_path incomplete", "--data_path.*--annotations"),
        ("detect", "--pretrained_weights=", "--pretrained_weights"),
        ("detect", "--pretrained_weights {}/pretrain", "--pretrained_weights.*pretrain.*finetune"),
        ("detect", "--pretrained_weights {}/finetune --names unicorn", "--names.*unicorn"),
        ("detect", "--pretrained_weights {}/finetune --names arrow", "--names.*arrow"),  # in no box and no caption
        ("detect", "--pretrained_weights {}/finetune --names ,", "--names.*','"),
        ("detect", "--pretrained_weights {}/finetune --data_path nowhere", "nowhere"),
    ],
)
def test_invalid_input_is_rejected_before_any_output(command, flags, message, stage_flags, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("unknown.txt").write_text("1.png\nx.png")
    shutil.copytree(root / "images", "incomplete", ignore=shutil.ignore_patterns("3.png"))
    for path in shutil.copytree(root / "images", tmp_path / "resized").iterdir():
        Image.new("RGB", (9, 9)).save(path)
    with pytest.raises(vit.InputError, match=message):
        run_main("output", *stage_flags.get(command, [command]), *flags.format(root).split())
    assert not (tmp_path / "output").exists()
