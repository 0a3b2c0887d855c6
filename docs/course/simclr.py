"""SimCLR (Chen et al. 2020, arXiv:2002.05709): each view must identify the other view of its image within the batch.

    python docs/get_data.py cifar
    python docs/course/simclr.py --data_path cifar

An example of a new method in one file. Flags, resuming, torchrun and curves all come from `vit.__all__`.
Departures: a small ViT and Muon, no blur (as in the paper's CIFAR-10 runs), and negatives from the local batch only.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import vit


@dataclass
class SimCLRConfig(vit.TrainConfig):
    temperature: float = vit.cli_field(0.2, "temperature of the contrastive loss", low=1e-3)
    projection_dim: int = vit.cli_field(128, "output width of the projection head", low=1)

    @staticmethod
    def apply_presets(defaults: vit.ConfigDict, cfg: Mapping) -> None:
        if cfg["preset"] == "quick":
            defaults.update(arch="vit_nano", image_size=32, patch_size=8, stride=6, drop_path_rate=0.0)
            defaults.update(steps=2000, optimizer="muon", lr=0.01, hold_lr=0.5, weight_decay=0.1, fan_in_init=True)


def make_views(batch: vit.ImageBatch, size: int) -> Tensor:
    """Return two augmented views of each image, (2·B, 3, size, size): all the first views, then all the second."""
    views = vit.random_resized_crop(batch, 2, size, scale=(0.3, 1.0))
    views = vit.color_jitter(views, p=0.8, strengths=(0.4, 0.4, 0.4, 0.1))
    return vit.normalize(vit.random_grayscale(views, p=0.2))


def nt_xent_loss(projections: Tensor, temperature: float) -> Tensor:
    """Eq. 1, for projections (2·B, D): the positive of row i is row i ± B, and all other rows are negatives."""
    z = F.normalize(projections, dim=1)
    logits = (z @ z.T / temperature).fill_diagonal_(-torch.inf)  # (2·B, 2·B); a view is not compared with itself
    return F.cross_entropy(logits, torch.arange(len(z), device=z.device).roll(len(z) // 2))


def train(cfg: SimCLRConfig, runtime: vit.Runtime, output: vit.OutputDirectory) -> vit.Metrics:
    """Train a backbone without labels (Algorithm 1)."""
    backbone = vit.build_backbone(cfg)
    head = nn.Sequential(nn.Linear(backbone.dim, backbone.dim), nn.ReLU(), nn.Linear(backbone.dim, cfg.projection_dim))
    model = nn.Sequential(backbone, head).to(runtime.device)
    optimizer = vit.build_optimizer(model, cfg.optimizer, runtime.autocast)
    data = vit.load_dataset(cfg.data_path, cfg.image_size, cfg.cache_gb)
    trainer = vit.Trainer(cfg, runtime, output, data, model, backbone, optimizer)

    def evaluate(step: int) -> vit.Metrics:
        if not data.class_names:
            return {}
        top1 = vit.compute_knn_accuracy(trainer, lambda x: backbone(vit.normalize(x)), cfg.image_size)
        if step > 0:
            return {"knn_top1": top1}
        pixels = vit.compute_knn_accuracy(trainer, vit.flatten_pixels, 32, crop_fraction=1)
        return {"knn_top1": top1, "knn_top1_untrained": top1, "knn_top1_pixels": pixels}

    for step, batch in trainer.iterate_steps(evaluate, evaluate_first=True):
        views = make_views(batch, cfg.image_size)
        with runtime.autocast():
            projections = trainer.model(views)
        loss = nt_xent_loss(projections.float(), cfg.temperature)

        lr = trainer.schedule.set_lr_and_weight_decay(optimizer, step)
        optimizer.zero_grad()
        trainer.scaler.scale(loss).backward()
        trainer.scaler.unscale_(optimizer)
        vit.clip_gradients(model, cfg.clip_grad)
        trainer.scaler.step(optimizer)
        trainer.scaler.update()
        trainer.log_metrics(train_loss=loss, train_lr=lr)

    return trainer.get_final_metrics("knn_top1")


def main(argv: Sequence[str]) -> vit.Metrics:
    return vit.dispatch_command(argv, __doc__, {"train": (SimCLRConfig, train)}, default="train")


if __name__ == "__main__":
    vit.run_cli(main)
