"""Time the commands, and equivalent code from other libraries. Needs `pip install -e ".[dev]"`.

    python tests/benchmark.py --cifar DIRECTORY --repeats 1     # every table, on the CPU in fp32
    python tests/benchmark.py views detector
    python tests/benchmark.py dino --device cuda --precision bf16 --batch 64 --steps 40 --workers 15 --repeats 1

Each measurement runs in its own process. The repeats of a table's rows are interleaved, and the table reports medians.
All inputs are files, which are generated on each launch, except CIFAR-10's. Linux only.
"""

import argparse
import io
import json
import math
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numba
import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

sys.path.insert(0, str(Path(__file__).parents[1]))
import cfmvit
import dino
import eval
import fractals
import vit

ROOT = Path(vit.__file__).parent


def report_metrics(args, *metrics, who=resource.RUSAGE_SELF):
    """Print a row's metrics and its peak memory in GB, as JSON for the parent process."""
    peak_bytes = torch.cuda.max_memory_reserved() if args.device == "cuda" else 1024 * resource.getrusage(who).ru_maxrss
    print(json.dumps([*metrics, peak_bytes / 1e9]))


class ThroughputMeter:
    """Reports images per second. It exits in mid-run, so that the loaders are as busy at the end as at the start."""

    def __init__(self, args, warmup_steps=None):
        self.args = args
        self.step = 0
        # On a GPU, the default is enough to consume the prefetched batches.
        self.warmup_steps = warmup_steps or (40 if args.device == "cuda" else 1)

    def record_step(self, *_):
        self.step += 1
        last_step = self.warmup_steps + self.args.steps
        if self.args.device == "cuda" and self.step in (self.warmup_steps, last_step):
            torch.cuda.synchronize()
        if self.step == self.warmup_steps:
            self.start_time = time.perf_counter()
        if self.step == last_step:
            report_metrics(self.args, self.args.steps * self.args.batch / (time.perf_counter() - self.start_time))
            sys.exit()


def run_command(main, flags, args):
    """{} in `flags` is replaced by the input directory."""
    with tempfile.TemporaryDirectory() as directory:
        common_flags = ["--device", args.device, "--precision", args.precision, "--output_dir", directory]
        return main([argument.format(args.inputs) for argument in flags.split()] + common_flags)


def time_optimizer_steps(main, flags, args, warmup_steps=None):
    register_optimizer_step_post_hook(ThroughputMeter(args, warmup_steps).record_step)
    vit.CHECKPOINT_INTERVAL_SECONDS = math.inf  # the peers save no checkpoints either
    run_command(main, f"{flags} --evaluations 0 --saveckp_freq 0", args)


def time_training(main, flags, args):
    """Report the images per second of a trainer with --batch and --workers."""
    time_optimizer_steps(main, f"{flags} --batch_size_per_gpu {args.batch} --num_workers {args.workers}", args)


def time_quick_preset(module, command, flags, warmup_steps, args):
    """Report the images per second of a quick preset. The warm-up fills the cache of synthetic scenes."""
    config_class, _ = module.COMMANDS[command]
    args.batch, args.steps = resolve_config(config_class, flags, args).batch_size_per_gpu, 50
    time_optimizer_steps(module.main, f"{command} {flags}", args, warmup_steps)


def resolve_config(config_class, flags, args):
    argv = f"{flags} --device {args.device} --precision {args.precision}".format(args.inputs).split()
    return vit.resolve_config(config_class, vit.parse_flags(config_class, argv))


def autocast(args):
    return torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16")


def time_dino(compiled, args):
    flags = f"--preset paper --arch vit_small --cache_gb 0 --freeze_last_layer 0 --compile {compiled}"
    time_training(dino.main, flags + " --data_path {}/classes", args)


def time_lightly_dino(compiled, args):
    import timm
    from lightly.loss import DINOLoss
    from lightly.models.modules import DINOProjectionHead
    from lightly.models.utils import get_weight_decay_parameters, update_momentum
    from lightly.transforms.dino_transform import DINOTransform

    def build_backbone(**options):
        return timm.create_model("vit_small_patch16_224", num_classes=0, dynamic_img_size=True, **options)

    head, is_cuda = DINOProjectionHead(384, 2048, 256, 65536), args.device == "cuda"
    student = torch.nn.Sequential(build_backbone(drop_path_rate=0.1), head).to(args.device)
    teacher = torch.nn.Sequential(build_backbone(), DINOProjectionHead(384, 2048, 256, 65536)).to(args.device)
    teacher.requires_grad_(False).load_state_dict(student.state_dict())
    criterion = DINOLoss(65536, warmup_teacher_temp_epochs=0).to(args.device)
    decayed, undecayed = get_weight_decay_parameters([student])
    groups = [{"params": decayed}, {"params": undecayed, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 1e-5, weight_decay=0.04, fused=True)
    images = torchvision.datasets.ImageFolder(f"{args.inputs}/classes", DINOTransform(n_local_views=8))
    sampler = torch.utils.data.RandomSampler(images, replacement=True, num_samples=10**6)
    loader = torch.utils.data.DataLoader(
        images, args.batch, sampler=sampler, num_workers=args.workers, pin_memory=is_cuda
    )
    torch._dynamo.config.recompile_limit = 256  # as in vit.py
    for network in (student[0], teacher[0]) if compiled else []:
        for block in network.blocks:  # block by block, as torch advises for a short compilation
            block.compile()
    meter = ThroughputMeter(args)
    for views, _ in loader:
        views = [view.to(args.device, non_blocking=True) for view in views]
        global_views, local_views = torch.cat(views[:2]), torch.cat(views[2:])  # one pass per resolution
        with autocast(args):
            targets = teacher(global_views)
            logits = student[1](torch.cat([student[0](global_views), student[0](local_views)]))
            loss = criterion(targets.chunk(2), logits.chunk(10), teacher_temp=0.04)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 3.0)
        optimizer.step()
        optimizer.zero_grad()
        update_momentum(student, teacher, 0.996)
        meter.record_step()


def time_multi_crop(size, use_peer, args):
    """Report the milliseconds that one core takes to decode an image and make the paper's ten views of it."""
    torch.set_num_threads(1)
    images = vit.load_dataset(f"{args.inputs}/{'classes' if size > 32 else 'thumbnails'}", size, cache_gb=0).train
    cfg = dino.DINOConfig(image_size=size, local_size=96 if size > 32 else 16)
    if use_peer:
        from lightly.transforms.dino_transform import DINOTransform

        transform = DINOTransform(size, local_crop_size=cfg.local_size, n_local_views=8)

    def load_views(indices):
        if use_peer:
            return torch.utils.data.default_collate(
                [transform(Image.open(images.sources[i]).convert("RGB")) for i in indices]
            )
        return [vit.normalize(x) for x in dino.multi_crop(images[indices], cfg)]

    batches = torch.arange(len(images)).split(args.batch if size > 32 else 64)
    load_views(batches[0])
    report_metrics(args, 1000 * timeit.timeit(lambda: all(map(load_views, batches)), number=1) / len(images))


def train_dino_on_cifar(args):
    """A quick run that just reaches 50% k-NN accuracy. It saves 4 times its duration as the peer's time limit."""
    results = run_command(dino.main, f"--data_path {args.cifar} --steps {args.race_steps} --evaluations 1", args)
    seconds = args.race_steps * 64 / results["images_per_second"]
    Path(args.inputs, "race").write_text(str(4 * seconds))
    report_metrics(args, seconds, results["knn_top1"])


def train_lightly_on_cifar(args):
    """lightly's CIFAR-10 recipe on vit.ViT: two views, a BatchNorm head, momentum 0.99, batch 128, cosine decay.

    Within the time limit, the recipe's own ResNet-18 scores lower.
    """
    from lightly.loss import DINOLoss
    from lightly.models.modules import DINOProjectionHead
    from lightly.models.utils import update_momentum
    from lightly.transforms.dino_transform import DINOTransform

    def build_network():
        backbone = vit.ViT(vit.BackboneConfig("vit_nano", 8, 6, 32))
        head = DINOProjectionHead(96, 256, 128, 2048, batch_norm=True)
        return nn.Sequential(backbone, head).to(args.device, memory_format=torch.channels_last)

    student, teacher, criterion = build_network(), build_network().requires_grad_(False), DINOLoss(2048).to(args.device)
    teacher.load_state_dict(student.state_dict())
    optimizer = torch.optim.AdamW(student.parameters(), args.race_lr)  # as in lightly's ViT examples
    time_limit = float(Path(args.inputs, "race").read_text())
    transform = DINOTransform(32, n_local_views=0, cj_strength=0.5, gaussian_blur=(0, 0, 0))
    images = torchvision.datasets.ImageFolder(f"{args.cifar}/train", transform)
    sampler = torch.utils.data.RandomSampler(images, num_samples=10**7)
    start_time = time.perf_counter()
    for pair, _ in torch.utils.data.DataLoader(images, 128, sampler=sampler, num_workers=args.workers):
        if (seconds := time.perf_counter() - start_time) > time_limit:
            break
        optimizer.param_groups[0]["lr"] = args.race_lr * (1 + np.cos(np.pi * seconds / time_limit)) / 2
        x = torch.cat(pair).to(args.device)
        with autocast(args):
            loss = criterion(teacher(x).chunk(2), student(x).chunk(2), teacher_temp=0.04)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        update_momentum(student, teacher, 0.99)

    @torch.no_grad()
    def extract_features(images, indices):  # lightly evaluates the student, which is better in a short run
        views = (vit.normalize(vit.center_crop(images[chunk], 32)).to(args.device) for chunk in indices.split(64))
        return torch.cat([student[0].eval()(view).cpu() for view in views])

    data = vit.load_dataset(args.cifar, 32)
    bank_indices = vit.get_evenly_spaced_indices(10_000, len(data.train))  # as in vit.predict_knn
    bank = extract_features(data.train, bank_indices)
    queries = extract_features(data.val, torch.arange(len(data.val)))
    [votes] = vit.compute_knn_votes(bank, data.train.labels[bank_indices], queries, [20])
    report_metrics(args, seconds, vit.compute_percentage(votes.argmax(dim=1) == data.val.labels))


def time_pretraining(flags, args):
    time_training(
        cfmvit.main, "pretrain --preset paper --data_path {0}/classes --captions {0}/captions.csv " + flags, args
    )


ANNOTATION_FLAGS = "--data_path {0}/scenes --annotations {0}/scenes.json"
DETECTORS = {  # {row: (flags, batch size)}. There is no text encoder, and so no pass through a frozen VLM
    "quick heads, 256 px": ("--arch vit_small --patch_size 16 --window_grid 1", 4),
    "paper heads, 512 px": ("--arch vit_small --preset paper --image_size 512 --window_grid 2 --detections 100", 1),
}


def build_mask_rcnn(cfg, num_classes):
    """torchvision's Mask R-CNN with its v2 heads, on cfmvit.py's ViT and pyramid, with the same widths and RoI counts.

    By design it has three anchors per location instead of one, and applies NMS to proposals at test time too.
    """
    from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn, rpn
    from torchvision.ops import MultiScaleRoIAlign

    class Backbone(nn.Module):
        def __init__(self):
            super().__init__()
            self.vit, self.out_channels = vit.ViT(cfg.backbone_config), cfg.channels
            self.pyramid = cfmvit.SimpleFeaturePyramid(self.vit.dim, cfg)

        def forward(self, images):
            outputs = cfmvit.forward_windowed_blocks(self.vit, images, cfg.window_grid, cfg.global_blocks)
            levels = self.pyramid(cfmvit.build_feature_map(self.vit, outputs))
            return dict(zip(names, levels, strict=True))

    levels, n = range(cfg.levels[0], cfg.levels[1] + 1), cfg.channels
    names, convs = [str(level) for level in levels], [n] * cfg.roi_convs
    sizes = [(int(cfg.anchor_size * 2**level),) for level in levels]
    proposal_counts = {
        f"rpn_{stage}_nms_top_n_{mode}": k * cfg.proposals
        for stage, k in [("pre", 2), ("post", 1)]
        for mode in ("train", "test")
    }
    return MaskRCNN(
        Backbone(),
        min_size=cfg.image_size,
        max_size=cfg.image_size,
        rpn_anchor_generator=rpn.AnchorGenerator(sizes, [(0.5, 1.0, 2.0)] * len(sizes)),
        rpn_head=rpn.RPNHead(n, 3, conv_depth=cfg.proposal_convs),
        rpn_batch_size_per_image=cfg.anchor_samples,
        box_roi_pool=MultiScaleRoIAlign(names, 7, 2),
        box_head=faster_rcnn.FastRCNNConvFCHead((n, 7, 7), convs, [cfg.box_width], nn.BatchNorm2d),
        box_predictor=faster_rcnn.FastRCNNPredictor(cfg.box_width, num_classes),
        box_batch_size_per_image=cfg.roi_samples,
        box_score_thresh=0,
        box_nms_thresh=cfg.nms_iou,
        box_detections_per_img=cfg.detections,
        mask_roi_pool=MultiScaleRoIAlign(names, 14, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(n, convs, 1, nn.BatchNorm2d),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(n, n, num_classes),
        **proposal_counts,
    )


def configure_detector(name, args):
    flags, args.batch = DETECTORS[name]
    args.workers = 0  # for both implementations
    return f"{flags} {ANNOTATION_FLAGS} --optimizer sgd --lr 0.01 --jitter_scale 1 1 --nms_iou 1"


def resolve_detector_config(name, args):
    """Also seed torch, so that both implementations start from the same random state."""
    cfg = resolve_config(cfmvit.DetectorConfig, f"{configure_detector(name, args)} --num_workers 0", args)
    torch.manual_seed(cfg.seed)
    return cfg


def time_detector_training(name, args):
    time_training(cfmvit.main, f"finetune {configure_detector(name, args)}", args)


@torch.no_grad()
def time_detector_inference(name, args):
    """With one class and no final NMS, both implementations predict masks for exactly 100 distinct boxes."""
    cfg = resolve_detector_config(name, args)
    runtime = vit.init_runtime(cfg)
    ground_truth = cfmvit.read_annotations(cfg.annotations, cfg.data_path)
    detector = cfmvit.Detector(cfg, vit.ViT(cfg.backbone_config), torch.randn(2, 384), learn_texts=True)
    detector.knows_masks.fill_(True)
    bundle = cfmvit.DetectorBundle(detector.to(args.device).eval(), None, ["1"])
    batch = ground_truth._replace(images=list(ground_truth.images)[: args.batch])
    meter = ThroughputMeter(args)
    while True:
        cfmvit.predict_dataset(bundle, batch, runtime, {})
        meter.record_step()


def time_mask_rcnn(is_train, name, args):
    """Time torchvision from JPEG files to an SGD step, or to results with run-length encoded masks."""
    from pycocotools.mask import encode
    from torchvision.transforms import v2

    cfg = resolve_detector_config(name, args)
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    images = torchvision.datasets.CocoDetection(cfg.data_path, cfg.annotations, transforms=transform)
    images = torchvision.datasets.wrap_dataset_for_transforms_v2(images, ["boxes", "labels", "masks"])
    model = build_mask_rcnn(cfg, 49 if is_train else 2).to(args.device).train(is_train)
    meter = ThroughputMeter(args)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9, weight_decay=1e-4)
    for batch in torch.utils.data.DataLoader(images, args.batch, sampler=cycle(range(len(images))), collate_fn=list):
        targets = [{key: x.to(args.device) for key, x in target.items()} for _, target in batch]
        with autocast(args), torch.set_grad_enabled(is_train):
            output = model([image.to(args.device) for image, _ in batch], targets if is_train else None)
        if is_train:
            sum(output.values()).backward()
            optimizer.step()
            optimizer.zero_grad()
        for detections in [] if is_train else output:
            encode(np.asfortranarray((detections["masks"][:, 0] > 0.5).permute(1, 2, 0).byte().cpu()))
        meter.record_step()


FIRST_STEP_SCRIPT = """
import sys, {script}
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda *_: sys.exit())
{script}.main(sys.argv[1:])
"""


def time_python(argv, args):
    """Report the seconds and the host memory of a new Python process."""
    run_python = partial(subprocess.run, [sys.executable, *argv], cwd=ROOT, check=True, capture_output=True)
    args.device = "cpu"
    report_metrics(args, timeit.timeit(run_python, number=1), who=resource.RUSAGE_CHILDREN)


def time_first_step(script, flags, args):
    run_command(lambda argv: time_python(["-c", FIRST_STEP_SCRIPT.format(script=script), *argv], args), flags, args)


def time_eval_command(flags, args):
    report_metrics(args, timeit.timeit(lambda: run_command(eval.main, flags, args), number=1))


def list_file_names(directory, count):
    """Create up to 1,000 class directories, and return `count` relative image paths in them."""
    for label in range(min(count, 1000)):
        (directory / str(label)).mkdir()
    return [f"{i % 1000}/{i}.jpg" for i in range(count)]


def link_images(directory, count, args):
    """Create `count` hard links to a full-size photograph."""
    names = list_file_names(directory, count)
    for i, name in enumerate(names):
        if i % 50_000 == 0:  # file systems limit the number of links to one file
            original = shutil.copy(f"{args.inputs}/classes/0/0.jpg", directory / f".{i}")
        os.link(original, directory / name)
    return names


def write_images(directory, count):
    """Write `count` small files. Their trailing bytes differ, so that they are not treated as duplicates."""
    vit.draw_scene(0, 128).image.save(jpeg := io.BytesIO(), "JPEG", quality=50)
    names = list_file_names(directory, count)
    for name in names:
        (directory / name).write_bytes(jpeg.getvalue() + name.encode())
    return names


def time_image_scaling(directory, n, args):
    write_images(directory, n)
    time_first_step("dino", f"--data_path {directory} --cache_gb 0 --evaluations 0", args)


def time_caption_scaling(directory, n, args):
    rows = [f"{x},a photo of thing {i} on a table" for i, x in enumerate(7 * write_images(directory, n // 7))]
    (directory / "a.csv").write_text("\n".join(rows))
    time_first_step(
        "cfmvit", f"pretrain --data_path {directory} --captions {directory}/a.csv --cache_gb 0 --evaluations 0", args
    )


def time_box_scaling(directory, n, args):
    """Seven boxes per image, as in COCO."""
    box = {"category_id": 1, "bbox": [9, 9, 99, 99], "segmentation": [[9, 9, 108, 9, 108, 108]]}
    images = [{"id": i, "file_name": x} for i, x in enumerate(write_images(directory, n // 7))]
    objects = [box | {"image_id": image["id"]} for image in 7 * images]
    ground_truth = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "a"}]}
    (directory / "a.json").write_text(json.dumps(ground_truth))
    time_first_step(
        "cfmvit", f"finetune --data_path {directory} --annotations {directory}/a.json --evaluations 0", args
    )


def time_knn_scaling(directory, n, args):
    """Time all of `eval.py knn`, with vit_nano."""
    write_images(directory, n)
    flags = f"knn --data_path {directory} --pretrained_weights {args.inputs}/nano"
    time_eval_command(flags, args)


def get_process_tree_gb(pid):
    """Return the memory of a process and its descendants, as proportional set size: a shared page counts once."""
    try:
        own_gb = int(re.search(r"Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) * 1024 / 1e9
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    except OSError, TypeError:  # the process has exited
        return 0
    return own_gb + sum(map(get_process_tree_gb, children.split()))


def time_lvis_run(directory, percent, args):
    """Time 4 training steps and one evaluation on 8 ranks, on `percent` of a synthetic dataset that resembles LVIS."""
    rng = np.random.default_rng(0)
    files = link_images(directory, 1000 * percent, args)
    categories = [{"id": i, "name": str(i), "frequency": "rcf"[i % 3]} for i in range(1203)]
    for split, n in {"train": 1000 * percent, "val": 198 * percent}.items():
        images, objects = [], []
        for i in range(n):
            category_lists = {
                "neg_category_ids": rng.integers(1203, size=7).tolist(),
                "not_exhaustive_category_ids": [],
            }
            images.append({"id": i, "file_name": files[i], "width": 500, "height": 375} | category_lists)
            for k in range(13 if i % 3 else 12):
                z = rng.uniform(30, 40, 60) * np.exp(1j * np.linspace(0, 6.2, 60))
                points = (np.stack([z.real, z.imag], axis=1) + rng.uniform(40, 335, 2)).round(2)
                box = np.round([*points.min(axis=0), *np.ptp(points, axis=0)], 2).tolist()
                ids = {"id": len(objects), "image_id": i, "category_id": (4 * i + k % 4) % 1203}
                objects.append(ids | {"bbox": box, "area": 3800.5, "segmentation": [points.ravel().tolist()]})
        vit.write_atomic(
            directory / f"{split}.json", json.dumps(dict(images=images, annotations=objects, categories=categories))
        )
    command = f"""-m torch.distributed.run --standalone --nproc_per_node 8 cfmvit.py finetune --data_path {directory}
        --annotations {directory}/train.json --val_annotations {directory}/val.json
        --output_dir {directory}/run --device cpu
        --steps 4 --evaluations 1 --detections 300 --num_workers 1 --batch_size_per_gpu 2
        --image_size 64 --channels 8 --roi_convs 1 --mask_pool 7"""
    start_time, peak_gb = time.perf_counter(), 0
    process = subprocess.Popen([sys.executable, *command.split()], cwd=ROOT, stdout=sys.stderr)
    while process.poll() is None:
        peak_gb = max(peak_gb, get_process_tree_gb(process.pid))
        time.sleep(0.5)
    sys.exit(process.returncode or print(json.dumps([time.perf_counter() - start_time, peak_gb])))


def time_class_scaling(_, n, args):
    time_first_step("fractals", f"--num_classes {n} --evaluations 0", args)


def time_frame_scaling(directory, n, args):
    """Time all of `eval.py davis`, with vit_nano."""
    video = shutil.copytree(f"{args.inputs}/video", directory / "video")
    for t, template in product(range(20, n), ["JPEGImages/480p/a/{}.jpg", "Annotations/480p/a/{}.png"]):
        os.link(video / template.format(t % 20), video / template.format(t))
    flags = f"davis --data_path {video} --pretrained_weights {args.inputs}/nano"
    time_eval_command(flags, args)


def run_in_temporary_directory(function, n, args):
    with tempfile.TemporaryDirectory() as directory:
        function(Path(directory), n, args)


def write_inputs(directory):
    """Write images of ImageNet's typical size, 500 x 375 pixels and about 100 kB, and a video of DAVIS's size."""
    rng = np.random.default_rng(0)

    def save_image(name, image):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name, quality=90)

    def resize_with_noise(image, size):
        pixels = np.asarray(image.resize(size)) + rng.normal(0, 20, (*size[::-1], 3))
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    for i in range(160):
        image = resize_with_noise(vit.draw_scene(i, 128).image, (500, 375))
        for name in [f"classes/{i % 2}", f"pairs/{i // 2}", "set"][: 3 if i < 12 else 1]:
            save_image(f"{name}/{i}.jpg", image)
    for i in range(1280):
        save_image(f"thumbnails/{i}.jpg", resize_with_noise(vit.draw_scene(i, 32).image, (32, 32)))
    captions = [" ".join(f"word{i}" for i in rng.integers(999, size=rng.integers(8, 16))) for _ in range(160)]
    (directory / "captions.csv").write_text("".join(f"{i % 2}/{i}.jpg,{text}\n" for i, text in enumerate(captions)))
    scenes = [x for x in cfmvit.generate_scene_annotations(range(24), size=512).images if x["objects"]]
    objects = [x | {"image_id": scene["id"], "iscrowd": 0} for scene in scenes for x in scene.pop("objects")]
    for scene in scenes:
        scene["file_name"] += ".jpg"
        save_image(f"scenes/{scene['file_name']}", resize_with_noise(Image.fromarray(scene.pop("source")), (512, 512)))
    ground_truth = {"images": scenes, "annotations": [x | {"id": i} for i, x in enumerate(objects, 1)]}
    ground_truth["categories"] = [{"id": i, "name": str(i)} for i in range(1, 49)]
    (directory / "scenes.json").write_text(json.dumps(ground_truth))
    (directory / "keypoints.json").write_text(json.dumps({i: rng.uniform(0, 375, (5, 2)).tolist() for i in range(12)}))
    image, mask, _ = vit.draw_scene(6, 480)
    for t in range(20):
        save_image(f"video/JPEGImages/480p/a/{t}.jpg", resize_with_noise(eval.apply_affine(image, t / 20), (854, 480)))
        save_image(
            f"video/Annotations/480p/a/{t}.png",
            eval.apply_affine(eval.to_palette_image(mask), t / 20, Image.Resampling.NEAREST).resize((854, 480)),
        )
    (directory / "video/ImageSets/2017").mkdir(parents=True)
    (directory / "video/ImageSets/2017/val.txt").write_text("a")


def measure_gflops():
    a, b = torch.randn(1024, 384), torch.randn(384, 1536)
    return 2 * 1024 * 384 * 1536 / statistics.median(timeit.repeat(lambda: a @ b, number=1, repeat=50)) / 1e9


def time_backbone_overhead(flags, args):
    """Report the seconds of an eval.py command, and the percentage outside the backbone. Excludes loading weights."""
    backbone = vit.load_backbone("dino_vits16")
    forward_seconds = []

    def forward_with_timer(self, images, forward=eval.FrozenBackbone.__call__):
        start_time = time.perf_counter()
        output = forward(self, images)
        if args.device == "cuda":
            torch.cuda.synchronize()
        forward_seconds.append(time.perf_counter() - start_time)
        return output

    eval.FrozenBackbone.__call__ = forward_with_timer  # a module hook would miss the commands that bypass ViT.forward
    vit.load_backbone = lambda *_, **__: backbone
    seconds = timeit.timeit(lambda: run_command(eval.main, flags, args), number=1)
    report_metrics(args, seconds, 100 - 100 * sum(forward_seconds) / seconds)


def time_image_directory(flags, n, args):
    """Report the seconds of a command on n images, after launch. The backbone is ViT-S/16 on a GPU, else vit_nano."""
    with tempfile.TemporaryDirectory() as directory:
        photos = sorted(Path(args.inputs, "classes").glob("*/*.jpg"))
        for i, photo in zip(range(n), cycle(photos)):
            os.link(photo, Path(directory, f"{i}.jpg"))
        weights = "dino_vits16" if args.device == "cuda" else "{0}/nano"
        flags = flags.replace("WEIGHTS", weights) + f" --data_path {directory}"
        time_eval_command(flags, args)


def time_knn_search(use_peer, args):
    bank, labels = torch.randn(10**6, 384), torch.randint(1000, (10**6,))
    queries, start_time = torch.randn(1024, 384), time.perf_counter()
    if use_peer:
        from lightly.utils.benchmarking import knn_predict

        start_time, bank = time.perf_counter(), torch.nn.functional.normalize(bank, out=bank).to(args.device)
        for chunk in torch.nn.functional.normalize(queries).to(args.device).split(256):
            knn_predict(chunk, bank.T, labels.to(args.device), 1000, 20, 0.07).cpu()
    else:
        vit.compute_knn_votes(bank, labels, queries.to(args.device), [20])
    report_metrics(args, time.perf_counter() - start_time)


@numba.njit
def run_serial_game(maps, points):
    x = y = 0.0
    for i in range(len(points)):
        m = np.random.randint(len(maps))
        x, y = (
            maps[m, 0, 0] * x + maps[m, 0, 1] * y + maps[m, 0, 2],
            maps[m, 1, 0] * x + maps[m, 1, 1] * y + maps[m, 1, 2],
        )
        points[i, 0], points[i, 1] = x, y


def time_rendering(dataset_class, size, worker_count, args):
    """Report milliseconds per image, and their ratio to a serial chaos game of 100,000 steps: the "yardstick"."""
    torch.set_num_threads(1)
    sierpinski = np.array([[[0.5, 0, x], [0, 0.5, y]] for x, y in [(0, 0), (0.5, 0), (0.25, 0.5)]])
    points = np.empty((10**5, 2))
    baseline = statistics.median(timeit.repeat(lambda: run_serial_game(sierpinski, points), number=1, repeat=201))
    dataset = dataset_class(image_size=size, systems=fractals.sample_systems(1000, seed=1))
    dataset[0]  # compiles the kernels, or loads them from the cache
    if worker_count:  # in batches, as in training
        options = dict(num_workers=worker_count, multiprocessing_context=vit.START_METHOD)
        batched_dataset = fractals.BatchedFractalDataset(dataset, 0, 4800)
        loader = torch.utils.data.DataLoader(batched_dataset, None, sampler=torch.arange(4800).split(32), **options)
        seconds = timeit.timeit(lambda: sum(1 for _ in loader), number=1) / 4800
    else:
        seconds = timeit.timeit(lambda: sum(1 for i in range(3200) if dataset[i]), number=1) / 3200
    report_metrics(args, 1000 * seconds, seconds / baseline)


def write_detections(directory, image_count):
    """With 5,000 images this resembles COCO val: 80 classes, and 7 polygons and 100 detections per image."""
    rng, size = np.random.default_rng(image_count), {"height": 480, "width": 640}

    def sample_shape(center, radius):
        points = center + radius * rng.uniform(0.7, 1, 24) * np.exp(1j * np.linspace(0, 2 * np.pi, 24, endpoint=False))
        points = np.stack([points.real, points.imag], axis=1).clip(0, [640, 480]).round(2)
        polygon = {"segmentation": [points.ravel().tolist()]}
        intervals = cfmvit.annotation_to_intervals(polygon, size | {"id": 0})
        counts = cfmvit.encode_rle_string(cfmvit.intervals_to_counts(intervals, 480 * 640)).tobytes().decode()
        box = {"bbox": [*points.min(axis=0), *np.ptp(points, axis=0)]}
        annotation = box | polygon | {"area": int(cfmvit.compute_mask_area(intervals)), "iscrowd": 0}
        return annotation, box, {"segmentation": {"size": [480, 640], "counts": counts}}

    # 500 locations, each with ten overlapping shapes
    locations = zip(rng.uniform(0, 640, 500) + 1j * rng.uniform(0, 480, 500), rng.lognormal(3.6, 0.8, 500), strict=True)
    shapes = [
        [sample_shape(center + 0.1 * radius * rng.normal(), radius) for _ in range(10)] for center, radius in locations
    ]
    objects, boxes, masks = [], [], []
    for image in range(image_count):
        image_categories = rng.integers(80, size=3)
        image_objects = [(rng.integers(500), int(rng.choice(image_categories))) for _ in range(rng.geometric(1 / 7.3))]
        for location, category in image_objects:
            objects.append(
                shapes[location][0][0] | {"id": len(objects) + 1, "image_id": image, "category_id": category}
            )
        for i in range(100):
            location, category = (
                image_objects[i % len(image_objects)] if i < 50 else (rng.integers(500), int(rng.integers(80)))
            )
            _, box, mask = shapes[location][rng.integers(10)]
            common = {"image_id": image, "category_id": category, "score": rng.random() / (1 + i)}
            boxes.append(common | box)
            masks.append(common | mask)
    ground_truth = {"info": {}, "images": [size | {"id": i} for i in range(image_count)], "annotations": objects}
    ground_truth["categories"] = [{"id": i, "name": str(i)} for i in range(80)]
    for name, content in {"ground_truth": ground_truth, "bbox": boxes, "segm": masks}.items():
        (directory / f"{name}{image_count}.json").write_text(json.dumps(content))


def time_average_precision(iou_type, image_count, use_peer, args):
    """Report the seconds from the two JSON files to the scores, and the AP."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    ground_truth, results = (f"{args.inputs}/{name}{image_count}.json" for name in ("ground_truth", iou_type))
    start_time = time.perf_counter()
    if use_peer:
        coco = COCO(ground_truth)
        evaluator = COCOeval(coco, coco.loadRes(results), iou_type)
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
        ap = 100 * evaluator.stats[0]
    else:
        with tempfile.TemporaryDirectory() as directory:
            scores = cfmvit.main(
                ["evaluate", "--annotations", ground_truth, "--results", results, "--output_dir", directory]
            )
        ap = scores["box_ap" if iou_type == "bbox" else "mask_ap"]
    report_metrics(args, time.perf_counter() - start_time, ap)


AP_ROWS = {
    f"{name}, {image_count:,} images, {'pycocotools' if use_peer else 'ours'}": partial(
        time_average_precision, iou_type, image_count, use_peer
    )
    for image_count in (500, 5000)
    for name, iou_type in {"boxes": "bbox", "masks": "segm"}.items()
    for use_peer in (False, True)
}
FRACTAL_ROWS = {
    f"{name}, {size} px, {loader}": partial(time_rendering, dataset_class, size, worker_count)
    for name, dataset_class in {
        "single": fractals.SingleInstanceFractals,
        "multi": fractals.MultiInstanceFractals,
    }.items()
    for size, worker_count in [(224, 0), (224, 1), (224, torch.get_num_threads()), (512, 0)]
    for loader in [f"batches from {worker_count} workers" if worker_count else "one core"]
}
DENSE_GRID_FLAGS = "--stride 4 --image_size 360 --data_path {}/"
EVAL_COMMANDS = {
    "knn, 160 images": "knn --data_path {}/classes",
    "davis, 20 frames of 854x480": "davis --data_path {}/video",
    "match, 6 pairs": "match --data_path {}/pairs",
    "match, 12 images with keypoints": "match --data_path {0}/set --keypoints {0}/keypoints.json",
    "match, one pair at 480x360, stride 4": f"match {DENSE_GRID_FLAGS}pairs/0",
    "coseg, the same": f"coseg {DENSE_GRID_FLAGS}pairs/0",
}
DIRECTORY_COMMANDS = {
    "predict --examples": "predict --examples {0}/classes --pretrained_weights WEIGHTS",
    "predict with a vit_nano classifier": "predict --pretrained_weights {0}/nano",
    "embedding": "embedding --pretrained_weights WEIGHTS",
}
QUICK_COMMANDS = {  # {row: (module, command, flags, warm-up steps)}
    "dino.py on 32 px photographs": (dino, "train", "--data_path {}/thumbnails", 5),
    "vit.py": (vit, "train", "", 80),
    "fractals.py": (fractals, "train", "", 20),
    "cfmvit.py pretrain": (cfmvit, "pretrain", "--scenes 1280", 25),
    "cfmvit.py finetune": (cfmvit, "finetune", "--scenes 300", 5),
}
SCRIPTS = ["vit", "dino", "fractals", "cfmvit"]
SCALING_BENCHMARKS = {  # {what is counted: (function, the smaller count)}
    "images": (time_image_scaling, 100_000),
    "captions": (time_caption_scaling, 70_000),
    "boxes": (time_box_scaling, 70_000),
    "classes": (time_class_scaling, 1000),
    "frames": (time_frame_scaling, 20),
    "labelled": (time_knn_scaling, 2000),
}
DETECTOR_BENCHMARKS = {
    "training, ours": time_detector_training,
    "training, torchvision": partial(time_mask_rcnn, True),
    "inference, ours": time_detector_inference,
    "inference, torchvision": partial(time_mask_rcnn, False),
}
TABLES = {  # name: (title, columns, rows)
    "quick": (
        "Quick runs",
        ["images/s"],
        {name: partial(time_quick_preset, *command) for name, command in QUICK_COMMANDS.items()},
    ),
    "dino": (
        "ViT-S/16 paper step",
        ["images/s"],
        {
            f"{name}{', compiled' * compiled}": partial(function, compiled)
            for compiled in (False, True)[: 1 + ("cuda" in sys.argv)]  # on a CPU, compiling gives no speedup
            for name, function in [("ours", time_dino), ("lightly + timm", time_lightly_dino)]
        },
    ),
    "views": (
        "Decoding and ten views",
        ["ms"],
        {
            f"{size} px, {library}": partial(time_multi_crop, size, library != "ours")
            for size in (224, 32)
            for library in ("ours", "lightly")
        },
    ),
    "fractals": ("Fractal images", ["ms", "yardsticks"], FRACTAL_ROWS),
    "cfm": (
        "ViT-B/16 pretraining step",
        ["images/s"],
        {
            "contrastive only": partial(time_pretraining, "--reconstruction none"),
            "fast mode": partial(time_pretraining, "--contrastive_masking true"),
            "full mode": partial(time_pretraining, ""),
        },
    ),
    "detector": (
        "Detector on ViT-S/16",
        ["images/s"],
        {
            f"{name}, {task}": partial(function, name)
            for name in DETECTORS
            for task, function in DETECTOR_BENCHMARKS.items()
        },
    ),
    "ap": ("Average precision", ["seconds", "AP"], AP_ROWS),
    "eval": (
        "eval.py",
        ["seconds", "% outside the backbone"],
        {name: partial(time_backbone_overhead, flags) for name, flags in EVAL_COMMANDS.items()},
    ),
    "uses": (
        "eval.py on a user's directory",
        ["seconds"],
        {
            f"{name}, {n:,} images": partial(time_image_directory, flags, n)
            for name, flags in DIRECTORY_COMMANDS.items()
            for n in (100, 10_000)
        },
    ),
    "knn": (
        "1,024 queries, a bank of 1,000,000",
        ["seconds"],
        {"ours": partial(time_knn_search, False), "lightly": partial(time_knn_search, True)},
    ),
    "launch": (
        "Launch",
        ["seconds"],
        {"import torch, torchvision": partial(time_python, ["-c", "import torch, torchvision"])}
        | {f"{script}.py --help": partial(time_python, [f"{script}.py", "--help"]) for script in [*SCRIPTS, "eval"]}
        | {f"{script}.py, first step": partial(time_first_step, script, "") for script in SCRIPTS},
    ),
    "growth": (
        "Growth",
        ["seconds"],
        {
            f"{k * n:,} {unit}": partial(run_in_temporary_directory, function, k * n)
            for unit, (function, n) in SCALING_BENCHMARKS.items()
            for k in (1, 10)
        },
    ),
    "lvis": (
        "Like LVIS, in 8 processes",
        ["seconds"],
        {f"{n}%": partial(run_in_temporary_directory, time_lvis_run, n) for n in (2, 12)},
    ),
    "race": (
        "DINO on CIFAR-10",
        ["seconds of training", "k-NN"],
        {"ours": train_dino_on_cifar, "lightly": train_lightly_on_cifar},
    ),
}


def prepare_inputs(args):
    """Write the inputs. This runs in its own process, or its memory would count towards every row's."""
    directory = Path(args.inputs)
    write_inputs(directory)
    for image_count in (500, 5000) if "ap" in args.tables else []:
        write_detections(directory, image_count)
    if {"growth", "uses"} & set(args.tables):
        vit.main(["--image_size", "96", "--steps", "1", "--evaluations", "0", "--output_dir", str(directory / "nano")])


def format_median_and_range(values):
    value_range = f" ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else ""
    return f"{statistics.median(values):.4g}{value_range}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--cifar", help="for the race table: CIFAR-10, with class directories in train/ and test/")
    parser.add_argument("--rows", default="", help="run only the rows whose names match this regular expression")
    for name, default in {"batch": 8, "steps": 3, "race_steps": 1600, "repeats": 3, "workers": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--race_lr", type=float, default=0.002, help="the peer's peak learning rate")
    for name in ("--row", "--inputs"):
        parser.add_argument(name, nargs=2 if name == "--row" else None, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"unknown table {min(unknown)}; expected one of {', '.join(TABLES)}")
    if args.inputs:
        return TABLES[args.row[0]][2][args.row[1]](args) if args.row else prepare_inputs(args)

    def run_child(*flags):
        process = subprocess.run(
            [sys.executable, *sys.argv, "--inputs", directory, *flags], capture_output=True, text=True
        )
        if process.returncode:  # continue with the other rows
            print(process.stderr, file=sys.stderr)
            failures.append(flags)
        return "[NaN]" if process.returncode else process.stdout

    failures = []
    cpu = f"{torch.get_num_threads()} threads at {measure_gflops():.0f} GFLOP/s"
    gpu = torch.cuda.get_device_name() + ", " if args.device == "cuda" else ""
    print(f"{gpu}{cpu}, torch {torch.__version__}, {args.precision}")
    with tempfile.TemporaryDirectory() as directory:
        run_child()
        for table in args.tables:
            title, columns, rows = TABLES[table]
            if table == "race" and not args.cifar:
                print("\nSkipping the race table, which requires --cifar.")
                continue
            runs = {row: [] for row in rows if re.search(args.rows, row)}
            for row in list(runs) * args.repeats:
                runs[row].append(json.loads(run_child("--row", table, row).splitlines()[-1]))
            print(f"\n| {title} | {' | '.join(columns)} | peak GB |\n|---|{'---|' * (len(columns) + 1)}")
            for row, results in runs.items():
                cells = map(format_median_and_range, zip(*results, strict=False))
                print(f"| {row} | {' | '.join(cells)} |", flush=True)
    sys.exit(f"Failed rows: {failures}" if failures else 0)


if __name__ == "__main__":
    main()
