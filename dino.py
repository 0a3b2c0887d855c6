"""DINO (Caron et al. 2021, arXiv:2104.14294): with no labels, a network learns to predict its own moving average.

    python dino.py                                           # synthetic scenes, nothing to download
    python dino.py --arch vit_small                          # the paper's network, on the same scenes
    python dino.py --data_path photos
    python dino.py --centering false                         # watch it collapse
    torchrun --standalone --nproc_per_node 8 dino.py --preset paper --data_path imagenet

Views      multi_crop         Eq. 1, centering and sharpening   teacher_targets     Eq. 4         update_center
Head       DINOHead           Eq. 3, the loss                   dino_loss           Algorithm 1   train
Teacher    update_teacher

`cfg` is a DINOConfig, which the appendix defines. --preset paper is the authors' recipe, and docs/papers/dino.md lists
the small differences from their code. The other presets are the same method, tuned to learn in minutes.

Shapes: B images, V views of each, of which the first 2 are global, features of width D, K outputs.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

import vit
from vit import Metrics, check_input, cli_field, print_rank_zero

# ============================================================================================== The method (Sec. 3.1)


def multi_crop(batch: vit.ImageBatch, cfg: DINOConfig) -> list[Tensor]:
    """Return one tensor of the 2 global views and one of any local views, each (views·B, 3, size, size), view-major."""

    def make_views(view_count: int, size: int, scale: Sequence[float]) -> Tensor:
        x = vit.random_resized_crop(batch, view_count, size, scale)  # `scale` is the range of a crop's area fraction
        x = vit.color_jitter(x, p=0.8, strengths=cfg.color_jitter)  # p is the probability for each image
        return vit.random_grayscale(x, p=cfg.grayscale)

    # MultiCropWrapper.forward, train and save_figures also assume 2 global views.
    first, second = make_views(2, cfg.image_size, cfg.global_crops_scale).chunk(2)
    first = random_blur(first, p=1.0, max_sigma=cfg.blur)
    second = random_solarize(random_blur(second, p=0.1, max_sigma=cfg.blur), p=cfg.solarize)
    crops = [torch.cat([first, second])]
    if cfg.local_crops_number:
        local = make_views(cfg.local_crops_number, cfg.local_size, cfg.local_crops_scale)
        crops.append(random_blur(local, p=0.5, max_sigma=cfg.blur))
    return crops


class WeightNormLinear(nn.Module):
    """A weight-normalized linear layer: row k is g_k · v_k / |v_k|. With g fixed at 1, the outputs are cosines."""

    def __init__(self, dim: int, out_dim: int, learn_scale: bool) -> None:
        super().__init__()
        self.weight_g = nn.Parameter(torch.ones(out_dim, 1), requires_grad=learn_scale)
        self.weight_v = nn.Linear(dim, out_dim, bias=False).weight  # (K, dim), with nn.Linear's initialization

    def forward(self, x: Tensor) -> Tensor:
        scale = self.weight_g / self.weight_v.norm(dim=1, keepdim=True)
        return F.linear(x, scale * self.weight_v)


class DINOHead(nn.Module):
    """A 3-layer MLP down to a bottleneck, L2 normalization, then the similarity to each of K prototypes."""

    def __init__(self, dim: int, cfg: DINOConfig) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_features in (dim, cfg.hidden_dim):
            norm = [nn.BatchNorm1d(cfg.hidden_dim)] if cfg.use_bn_in_head else []
            layers += [nn.Linear(in_features, cfg.hidden_dim), *norm, nn.GELU()]
        self.mlp = nn.Sequential(*layers, nn.Linear(cfg.hidden_dim, cfg.bottleneck_dim))
        vit.init_linear_layers(self.mlp, cfg.fan_in_init)
        self.last_layer = WeightNormLinear(cfg.bottleneck_dim, cfg.out_dim, learn_scale=not cfg.norm_last_layer)

    def forward(self, features: Tensor) -> Tensor:
        """Features (n, D) to logits (n, K)."""
        return self.last_layer(F.normalize(self.mlp(features), dim=-1))


class MultiCropWrapper(nn.Module):
    """The student or the teacher: a backbone and a head. Only the backbone is used after training."""

    def __init__(self, backbone: Any, cfg: DINOConfig) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = DINOHead(backbone.dim, cfg)

    def forward(self, crops: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return features (views, B, D) and logits (views, B, K), in fp32 since the temperatures amplify rounding."""
        features = torch.cat([self.backbone(x) for x in crops])  # one pass per resolution: (views·B, D)
        shape = (-1, len(crops[0]) // 2)  # (views, B), since crops[0] has 2·B images
        return features.float().unflatten(0, shape), self.head(features).float().unflatten(0, shape)


def teacher_targets(logits: Tensor, center: Tensor, temperature: float) -> Tensor:
    """Eq. 1 for the teacher: logits (2, B, K) and a center (K,) to probabilities, which carry no gradient.

    Centering stops one output from dominating for every image, but pushes towards uniform outputs. Sharpening, by a
    low temperature, does the opposite. Either alone collapses; together they balance.
    """
    return ((logits.detach() - center) / temperature).softmax(dim=-1)


def dino_loss(student_logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Eq. 3: the mean cross-entropy between each target (2, B, K) and the student's other views (V, B, K).

    That is, the mean of H(targets[i], p[j]) over images and all pairs i ≠ j, where p is Eq. 1 for the student at this
    temperature. The student's first two views are the teacher's.
    """
    log_p = (student_logits / temperature).log_softmax(dim=-1).unbind()  # V x (B, K)
    pairs = [(i, j) for i in range(len(targets)) for j in range(len(log_p)) if i != j]  # no view is its own target
    cross_entropies = [-(targets[i] * log_p[j]).sum(dim=-1) for i, j in pairs]  # each (B,)
    return torch.stack(cross_entropies).mean()


def update_center(center: Tensor, batch_mean: Tensor, momentum: float) -> None:
    """Eq. 4: c ← m·c + (1 - m)·(the mean of the teacher's logits), in place."""
    center.lerp_(batch_mean, 1 - momentum)


@torch.no_grad()
def update_teacher(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """θ_t ← λ·θ_t + (1 - λ)·θ_s, in place, where λ is the momentum. θ is the parameters, not the buffers."""
    for theta_t, theta_s in zip(teacher.parameters(), student.parameters(), strict=True):
        theta_t.lerp_(theta_s, 1 - momentum)


def get_teacher_temperature(cfg: DINOConfig, schedule: vit.Schedule, step: int) -> float:
    """A linear warm-up from warmup_teacher_temp, then constant at teacher_temp."""
    if not cfg.sharpening:
        return cfg.student_temp
    epoch = step / schedule.steps_per_epoch
    warmup_epochs = schedule.to_steps("warmup_teacher_temp_epochs", default_fraction=0.3) / schedule.steps_per_epoch
    if epoch >= warmup_epochs:
        return cfg.teacher_temp
    # As in the authors' code, it changes once per epoch, unless the warm-up is shorter than one epoch.
    progress = epoch / warmup_epochs if warmup_epochs < 1 else min(int(epoch) / max(warmup_epochs - 1, 1), 1)
    return cfg.warmup_teacher_temp + progress * (cfg.teacher_temp - cfg.warmup_teacher_temp)


def get_teacher_momentum(cfg: DINOConfig, schedule: vit.Schedule, step: int) -> float:
    """Return λ. In the paper it rises to 1, which freezes the teacher at the end."""
    start = cfg.momentum_teacher
    return schedule.interpolate_cosine(start, 1, step) if cfg.momentum_rises and start > 0 else start


def koleo_loss(features: Tensor) -> Tensor:
    """Optional, from DINOv2: spread features (views, B, D) apart, by -log of each one's nearest-neighbor distance."""
    x = F.normalize(features, dim=-1)
    nearest = (x @ x.mT - 2 * torch.eye(x.shape[1], device=x.device)).argmax(dim=-1)  # within a view, excluding itself
    return -F.pairwise_distance(x, x.take_along_dim(nearest[..., None], dim=1)).log().mean()  # its eps avoids log(0)


def train(cfg: DINOConfig, runtime: vit.Runtime, output: vit.OutputDirectory) -> Metrics:
    """Train a backbone without labels (Algorithm 1)."""
    student = MultiCropWrapper(vit.build_backbone(cfg), cfg).to(runtime.device)
    teacher = copy.deepcopy(student).requires_grad_(False)
    for module in teacher.modules():
        if isinstance(module, StochasticDepth):
            module.p = 0.0  # the teacher drops no blocks, but stays in training mode for any BatchNorm
    center = torch.zeros(cfg.out_dim, device=runtime.device)
    teacher.register_buffer("center", center)  # saved with the teacher, provided that it is updated in place
    optimizer = vit.build_optimizer(student, cfg.optimizer, runtime.autocast)

    data = vit.load_dataset(cfg.data_path, cfg.image_size, cfg.cache_gb)
    # The trainer resumes a stopped run, and handles what no paper mentions: batches, seeds, logs and checkpoints.
    trainer = vit.Trainer(cfg, runtime, output, data, student, teacher.backbone, optimizer, teacher=teacher)
    schedule, scaler = trainer.schedule, trainer.scaler
    frozen_steps = schedule.to_steps("freeze_last_layer", default_fraction=0.01)
    evaluator = KNNEvaluator(cfg, trainer, student.backbone)  # it does not affect training

    for step, batch in trainer.iterate_steps(
        evaluator.evaluate, evaluator.evaluation_cost, evaluate_first=True, plot_groups=PLOT_GROUPS
    ):
        crops = [vit.normalize(x) for x in multi_crop(batch, cfg)]
        with runtime.autocast():
            _, teacher_logits = teacher(crops[:1])  # (2, B, K): only the global views, and no gradient
            features, student_logits = trainer.model(crops)  # the student, in DDP if needed: (V, B, D) and (V, B, K)
        targets = teacher_targets(teacher_logits, center, get_teacher_temperature(cfg, schedule, step))
        loss = dino_loss(student_logits, targets, cfg.student_temp)
        trainer.log_metrics(**compute_collapse_metrics(loss, targets))  # every logged metric is plotted in curves.png
        if cfg.koleo:
            koleo = koleo_loss(features[:2])
            loss = loss + cfg.koleo * koleo
            trainer.log_metrics(koleo=koleo)

        lr = schedule.set_lr_and_weight_decay(optimizer, step)
        optimizer.zero_grad()
        scaler.scale(loss).backward()  # the GradScaler is a no-op except in fp16
        scaler.unscale_(optimizer)
        vit.clip_gradients(student, cfg.clip_grad)
        if step < frozen_steps:  # in the authors' code but not the paper; it stabilizes early training
            student.head.last_layer.zero_grad()  # the optimizer skips parameters whose grad is None
        scaler.step(optimizer)
        scaler.update()

        update_teacher(teacher, student, get_teacher_momentum(cfg, schedule, step))
        if cfg.centering:  # otherwise the center stays 0
            update_center(center, vit.all_reduce_mean(teacher_logits.mean(dim=(0, 1))), cfg.center_momentum)
        trainer.log_metrics(train_loss=loss, train_lr=lr, train_wd=schedule.get_weight_decay(step))
        evaluator.report_collapse()

    save_figures(cfg, teacher.backbone, data.val, output)
    return evaluator.summarize_results()


# ============================================================================================== Appendix
# ---------------------------------------------------------------------------------------------- More augmentation
# These take a batch in [0, 1], and transform each image with probability p.


def random_blur(x: Tensor, p: float, max_sigma: float) -> Tensor:
    """Apply a Gaussian blur to square images, with a standard deviation uniform in [0.1, max_sigma] pixels."""
    if max_sigma <= 0.1:
        return x
    sigma = x.new_empty(len(x), 1, 1, 1).uniform_(0.1, max_sigma)
    positions = torch.arange(x.shape[-1], device=x.device)
    exponent = -0.5 * ((positions[:, None] - positions) / sigma) ** 2  # (B, 1, size, size)
    weights = exponent.clamp_(min=-30).softmax(dim=-1)  # the clamp avoids denormals, which are very slow on CPUs
    return vit.random_apply(x, weights @ x @ weights.mT, p)


def random_solarize(x: Tensor, p: float) -> Tensor:
    """Invert the values above 0.5."""
    return vit.random_apply(x, torch.minimum(x, 1 - x), p)


# ---------------------------------------------------------------------------------------------- Evaluation and collapse
# The loss does not show whether the network learns: a collapsed network has a very low loss, or a very steady one.


def compute_collapse_metrics(loss: Tensor, targets: Tensor) -> Metrics:
    """The cross-entropy is the teacher's entropy plus the KL divergence from teacher to student (Sec. 5.3)."""
    teacher_entropy = torch.special.entr(targets).sum(dim=-1).mean()
    mean_target = vit.all_reduce_mean(targets.mean(dim=(0, 1)))  # (K,), over the global batch
    return {
        "teacher_entropy": teacher_entropy,
        "kl": loss - teacher_entropy,
        "usage_entropy": torch.special.entr(mean_target).sum(),  # above teacher_entropy if the targets differ
        "ln_k": math.log(targets.shape[-1]),  # the entropy of uniform outputs
    }


def detect_collapse(records: list[Metrics], out_dim: int) -> str | None:
    """Return "uniform" or "dominant" if all images get the same target in every one of these log records."""
    mutual_information = max(record["usage_entropy"] - record["teacher_entropy"] for record in records)
    if mutual_information > 0.02:  # between an image and its target
        return None
    return "uniform" if records[-1]["teacher_entropy"] > math.log(out_dim) / 2 else "dominant"


COLLAPSE_MESSAGES = {
    "uniform": "Collapse to uniform outputs: every image gets the same flat target. Sharpening prevents this.",
    "dominant": "Collapse to one dominant output: every image gets the same one-hot target. Centering prevents this.",
    None: "Collapse no longer detected: different images get different targets again.",
}
# {title: regex of the metrics that share a plot}
PLOT_GROUPS = {
    "Accuracy, %": "top1",
    "Entropy of the targets": "entropy|ln_k",
    "Loss and KL divergence": "^(train_loss|kl)$",
}


class KNNEvaluator:
    """Scores the teacher and the student, and reports a collapse. This is the only code that uses labels."""

    def __init__(self, cfg: DINOConfig, trainer: vit.Trainer, student: nn.Module) -> None:
        self.cfg = cfg
        self.trainer = trainer
        self.student = student
        self.key = "knn_top1" if trainer.data.class_names else "match_top1"
        self.collapse: str | None = None
        bank = vit.select_knn_bank(trainer.data)[0] if trainer.data.class_names else trainer.data.val
        # Two networks process each image, and training on one image costs about 10 such forward passes.
        self.evaluation_cost = 2 * (len(bank) + len(trainer.data.val)) / 10
        if cfg.preset == "quick" and cfg.arch != "vit_nano" and cfg.data_path and cfg.pretrained_weights == "random":
            hint = "use --pretrained_weights dino_vits16, --arch vit_nano, or --preset gpu"
            print_rank_zero(f"A quick run is too short to train {cfg.arch} from scratch on photographs; {hint}.")

    def compute_accuracy(
        self, network: Any, size: int, crop_fraction: float = 224 / 256, save_classes: bool = False
    ) -> float:
        """Return k-NN accuracy on held-out images. Without labels: how often a view's nearest is the same image's."""
        trainer = self.trainer
        if trainer.data.class_names:
            return vit.compute_knn_accuracy(trainer, network, size, crop_fraction, save_classes)

        def encode_global_view(batch: vit.ImageBatch) -> Tensor:
            view, _ = multi_crop(batch, self.cfg)[0].chunk(2)
            return network(F.adaptive_avg_pool2d(view.cpu(), size).to(view.device))  # MPS rejects most sizes

        torch.manual_seed(0)  # the same views in every evaluation
        bank, queries = (trainer.runtime.run_inference(encode_global_view, trainer.data.val)[0] for _ in range(2))
        _, nearest = vit.find_nearest_neighbors(bank, queries, k=1)
        return vit.compute_percentage(nearest[:, 0] == torch.arange(len(nearest)))

    def evaluate(self, step: int) -> Metrics:
        key, size = self.key, self.cfg.image_size
        top1 = self.compute_accuracy(lambda x: self.trainer.backbone(vit.normalize(x)), size, save_classes=step > 0)
        if step == 0:  # the student equals the teacher. The baselines are the untrained network and raw pixels
            pixel_top1 = self.compute_accuracy(vit.flatten_pixels, min(size, 32), crop_fraction=1)
            return {key: top1, f"{key}_student": top1, f"{key}_untrained": top1, f"{key}_pixels": pixel_top1}
        return {key: top1, f"{key}_student": self.compute_accuracy(lambda x: self.student(vit.normalize(x)), size)}

    def report_collapse(self) -> None:
        """An untrained network gives all images the same target too, so ignore the first 10% of the run."""
        records = [x for x in self.trainer.history[-5:] if x["step"] > self.trainer.schedule.total_steps / 10]
        if len(records) == 5 and (collapse := detect_collapse(records, self.cfg.out_dim)) != self.collapse:
            self.collapse = collapse
            print_rank_zero(f"Step {records[-1]['step']}: {COLLAPSE_MESSAGES[collapse]}")

    def summarize_results(self) -> Metrics:
        self.report_collapse()
        scores = self.trainer.get_final_metrics(self.key)
        baseline = max(scores.get(f"{self.key}_{name}", -1) for name in ("untrained", "pixels"))
        if scores.get(self.key, math.inf) <= baseline:
            hint = "more --steps or more images, or start from --pretrained_weights dino_vits16"
            if self.cfg.pretrained_weights != "random":
                hint = "the pretrained weights unchanged, or more images"
            print_rank_zero(f"This run did not beat its baselines. Try {hint}.")
        return scores | {"collapse": self.collapse}


# ---------------------------------------------------------------------------------------------- Figures


def save_figures(cfg: DINOConfig, backbone: Any, dataset: vit.ImageDataset, output: vit.OutputDirectory) -> None:
    """Write views.png, with a row for each of 3 images, and attention.png, with a row for each head."""
    readable = (~dataset.is_corrupt).nonzero()[:, 0]
    indices = readable[vit.get_evenly_spaced_indices(8, len(readable))]
    image_count = len(indices)
    batch = dataset[indices]
    images = vit.center_crop(batch, cfg.image_size, fraction=1)

    torch.manual_seed(cfg.seed)
    crops = [images, *multi_crop(batch, cfg)]
    views = [view for i in range(min(image_count, 3)) for x in crops for view in x[i::image_count]]
    captions = ["image", *2 * ["global view"], *cfg.local_crops_number * ["local view"]]
    output.save_file("views.png", vit.draw_image_grid(list(zip(cycle(captions), views)), len(captions), height=224))

    if isinstance(backbone, vit.ViT):
        high_resolution = vit.ImageDataset([(dataset.sources[i], 0) for i in indices], resolution=448)
        backgrounds = vit.center_crop(high_resolution[torch.arange(image_count)], 224, fraction=1)
        maps = compute_dense_attention(backbone, images.to(backbone.pos_embed.device)).cpu()
        tiles = [("held-out image", image) for image in backgrounds]
        for head, head_maps in enumerate(F.interpolate(maps, 224, mode="bilinear").unbind(1)):
            for x, image in zip(head_maps, backgrounds, strict=True):  # a few patches dominate, so clip the top 2%
                tiles.append((f"attention of head {head}", vit.draw_heatmap(x / x.quantile(0.98), image)))
        output.save_file("attention.png", vit.draw_image_grid(tiles, image_count, height=224))


def compute_dense_attention(backbone: vit.ViT, images: Tensor) -> Tensor:
    """Return attention maps (B, heads, h, w) on a grid of about 32 x 32 patches whose centers cover the whole image.

    A quick run's own grid has 5 x 5 large patches, none centered near the border, which is too coarse to draw.
    """
    backbone = copy.deepcopy(backbone).eval()
    backbone.set_stride(min(math.ceil(images.shape[-1] / 32), backbone.spec.stride))
    overlap = backbone.spec.patch_size - backbone.spec.stride
    images = F.pad(images, 2 * [overlap // 2, overlap - overlap // 2], "replicate")
    return backbone.attention_maps(vit.normalize(images))


# ---------------------------------------------------------------------------------------------- Config and presets
# DINOConfig's defaults are the paper's. Merely scaled down, that recipe learns almost nothing in a few thousand steps.
# The presets' comments give the reason for each change, and DINOConfig.apply_presets combines them.

SHORT_RUN = dict(  # shared by the quick and gpu presets
    drop_path_rate=0.0,  # stochastic depth slows learning, and only long runs overfit
    fan_in_init=True,  # with std 0.02, a short run ends before learning starts
    optimizer="muon",  # AdamW needs many more steps
    hold_lr=0.5,  # a short run needs most of its steps at the peak learning rate
    weight_decay=0.3,
    warmup_teacher_temp_epochs=None,
    momentum_teacher=0.98,  # at 0.996, rising to 1, the teacher would hardly change
    momentum_rises=False,
)
QUICK_PRESET = SHORT_RUN | dict(
    image_size=32,
    steps=900,
    lr=0.01,
    local_crops_number=2,
    out_dim=2048,
    hidden_dim=256,
    bottleneck_dim=64,
)
GPU_PRESET = SHORT_RUN | dict(
    arch="vit_small",
    image_size=128,
    steps=2500,
    batch_size_per_gpu=96,
    lr=3e-3,
    local_crops_number=4,
    out_dim=4096,
    hidden_dim=1024,
    bottleneck_dim=128,
    teacher_temp=0.06,
)
MEDIUM_IMAGES = dict(image_size=128, stride=16, local_size=64)
SMALL_IMAGES = dict(
    image_size=32,
    patch_size=8,
    stride=6,  # on small images, overlapping patches learn faster
    local_size=20,
    global_crops_scale=(0.5, 1.0),  # with so few pixels, views are larger, and never blurred
    local_crops_scale=(0.15, 0.5),
    blur=0.0,
    solarize=0.0,
)
# With the paper's jitter, color alone identifies the views of a synthetic scene.
SCENE_COLORS = dict(color_jitter=(0.6, 0.6, 0.6, 0.5), grayscale=0.5)
QUICK_NANO_ON_PHOTOS = dict(
    steps=7500,
    warmup_share=0.02,
    hold_lr=0.4,
    schedule="linear",
    out_dim=1024,
    bottleneck_dim=128,
    teacher_temp=0.06,  # after a warm-up from 0.04, as in the authors' longer runs: more outputs stay in use
    center_momentum=0.8,  # at this learning rate, both EMAs need a lower momentum
    momentum_teacher=0.965,
)


@dataclass
class DINOConfig(vit.TrainConfig):
    """The flags and defaults of the authors' main_dino.py, and a few values that it hard-codes."""

    preset: str = cli_field("quick", "for a laptop, an 8 GB GPU, or as published", choices=["quick", "gpu", "paper"])
    global_crops_scale: tuple[float, float] = cli_field((0.4, 1.0), "global views' area range", high=1, is_range=True)
    local_crops_scale: tuple[float, float] = cli_field((0.05, 0.4), "local views' area range", high=1, is_range=True)
    local_crops_number: int = cli_field(8, "number of local views of each image; 0 disables them")
    local_size: int = cli_field(96, "size of a local view, in pixels; by default it scales with --image_size", low=1)
    color_jitter: tuple[float, float, float, float] = cli_field(
        (0.4, 0.4, 0.2, 0.1), "strength of the brightness, contrast, saturation and hue jitter", high=1
    )
    grayscale: float = cli_field(0.2, "probability that a view is converted to grayscale", high=1)
    blur: float = cli_field(2.0, "maximum standard deviation of the Gaussian blur, in pixels; 0 disables it")
    solarize: float = cli_field(0.2, "probability that the second global view is solarized", high=1)

    out_dim: int = cli_field(65536, "K, the number of outputs", low=2)
    hidden_dim: int = cli_field(2048, "width of the head's hidden layers", low=1)
    bottleneck_dim: int = cli_field(256, "width of the head's bottleneck", low=1)
    use_bn_in_head: bool = cli_field(False, "use BatchNorm in the head")
    norm_last_layer: bool = cli_field(True, "fix the norm of the last layer's rows at 1")
    freeze_last_layer: float | None = cli_field(
        None, "epochs for which the last layer is frozen; default: 1% of the run"
    )

    centering: bool = cli_field(True, "center the teacher's outputs; without it, one output dominates")
    sharpening: bool = cli_field(
        True, "false gives the teacher the student's temperature, and its outputs turn uniform"
    )
    student_temp: float = cli_field(0.1, "the student's temperature", low=1e-3)
    teacher_temp: float = cli_field(0.04, "the teacher's temperature after its warm-up", low=1e-3)
    warmup_teacher_temp: float = cli_field(0.04, "the teacher's initial temperature", low=1e-3)
    warmup_teacher_temp_epochs: float | None = cli_field(0, "epochs of that warm-up; if unset, 30% of the run")
    center_momentum: float = cli_field(0.9, "EMA momentum of the center", high=1)
    momentum_teacher: float = cli_field(0.996, "EMA momentum of the teacher; 0 makes it a copy of the student", high=1)
    momentum_rises: bool = cli_field(True, "raise the teacher's momentum to 1 on a cosine schedule")
    koleo: float = cli_field(0.0, "weight of the KoLeo loss, which spreads the features apart; DINOv2 uses 0.1")
    use_fp16: bool = cli_field(True, "false implies --precision fp32")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.local_crops_number and self.arch in vit.VITS:
            message = f"--patch_size is {self.patch_size}, but must be at most --local_size, {self.local_size}."
            check_input(self.patch_size <= self.local_size, message)
        message = f"--precision is {self.precision}, but must be fp32 with --use_fp16 false."
        check_input(self.use_fp16 or self.precision == "fp32", message)
        if self.sharpening and max(self.teacher_temp, self.warmup_teacher_temp) >= self.student_temp:
            flags = "--teacher_temp and --warmup_teacher_temp"
            vit.warn_once(f"{flags} should be below --student_temp, {self.student_temp}; expect a collapse.")

    @staticmethod
    def apply_presets(defaults: vit.ConfigDict, cfg: Mapping) -> None:
        """`cfg` is a live ChainMap: cfg[key] is the flag if it was passed, and otherwise defaults[key]."""
        defaults["arch"] = "vit_nano"
        if cfg["arch"] != "vit_nano" and vit.select_device(cfg["device"]).type == "cuda":
            defaults["preset"] = "gpu"

        if cfg["preset"] == "quick":
            apply_quick_preset(defaults, cfg)
        elif cfg["preset"] == "gpu":
            apply_gpu_preset(defaults, cfg)
        else:
            defaults.update(arch="vit_small", weight_decay_end=0.4, saveckp_freq=20)

        if cfg["pretrained_weights"] != "random":  # a high learning rate would destroy the pretrained features
            lr = 2e-4 if cfg["preset"] == "quick" else 5e-5
            if cfg["arch"] != "vit_nano" and cfg["patch_size"] == 14:  # DINOv2 needs an even lower one
                lr = 2e-5
            defaults.update(optimizer="adamw", lr=lr, weight_decay=0.04, weight_decay_end=None)
        if not cfg["use_fp16"]:
            defaults["precision"] = "fp32"
        defaults["local_size"] = defaults["local_size"] * cfg["image_size"] // defaults["image_size"]


def apply_quick_preset(defaults: vit.ConfigDict, cfg: Mapping) -> None:
    defaults.update(QUICK_PRESET)
    defaults.update(MEDIUM_IMAGES if cfg["image_size"] > 64 else SMALL_IMAGES)
    if not cfg["data_path"]:
        defaults.update(SCENE_COLORS)
        if cfg["image_size"] <= 64:
            defaults["patch_size"] = 12  # wide enough to contain a scene's pattern
            defaults.update(dict(stride=5, local_size=22) if cfg["patch_size"] == 12 else SMALL_IMAGES)
    if cfg["arch"] != "vit_nano":  # far fewer steps fit in the same time
        defaults.update(steps=250, batch_size_per_gpu=16)
    elif cfg["data_path"]:
        defaults.update(QUICK_NANO_ON_PHOTOS)
    if cfg["pretrained_weights"] != "random":  # a long run on a few images would overwrite the pretrained features
        defaults["steps"] = 300 if cfg["arch"] == "vit_nano" else 50


def apply_gpu_preset(defaults: vit.ConfigDict, cfg: Mapping) -> None:
    defaults.update(GPU_PRESET)
    defaults.update(MEDIUM_IMAGES if cfg["image_size"] > 64 else SMALL_IMAGES)
    if cfg["image_size"] > 128:  # to fit in 8 GB
        defaults["batch_size_per_gpu"] = 32
    if not cfg["data_path"]:
        defaults.update(SCENE_COLORS)
    if cfg["pretrained_weights"] != "random":
        defaults["steps"] = 300


COMMANDS = {"train": (DINOConfig, train)}


def main(argv: Sequence[str]) -> Metrics:
    return vit.dispatch_command(argv, __doc__, COMMANDS, default="train")


if __name__ == "__main__":
    vit.run_cli(main)
