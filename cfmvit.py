"""CFM-ViT (Kim, Angelova and Kuo 2023, arXiv:2309.00775): from captioned images to an open-vocabulary detector.

    python cfmvit.py                                         # pretrain, finetune and evaluate on synthetic scenes
    python cfmvit.py detect --data_path street.jpg --names "bicycle, dog" --pretrained_weights docs/detector.pth
    python cfmvit.py finetune --data_path photos --annotations boxes.json --pretrained_weights clip_vitb16
    python cfmvit.py pretrain --data_path photos --captions captions.csv --output_dir text
    python cfmvit.py finetune --data_path photos --annotations boxes.json --pretrained_weights text --output_dir model
    python cfmvit.py evaluate --data_path val --annotations val.json --pretrained_weights model

Part 1, pretraining                                    Part 2, open-vocabulary scoring
  contrastive loss                info_nce               the frozen backbone    FrozenVLM, compute_vlm_logits, ensemble
  masked feature reconstruction   reconstruction_loss  Part 3, Mask R-CNN
  contrastive-branch masking      CFMViT.forward         centerness proposals   centerness, RegionProposalNetwork
  positional embedding dropout    drop_positions         boxes, masks, classes  RoIHeads, Detector
  the loop                        pretrain               the loop               finetune
The appendix has CLIP, masks and AP, data, inference, and the configs (`cfg`) and commands. CLIP's public weights can
replace Part 1, and docs/detector.pth holds Part 3's heads, trained on them.

We know of no public code for this paper, and had only its abstract, a caption and a review. Tags give a value's source:
[paper] one of those three; [sister] the authors' code for F-VLM, RO-ViT and DITO, which share the detector;
[recalled] memory, unchecked; [chosen] our choice. docs/papers/cfmvit.md lists the departures.

Shapes: B images, h x w = N tokens of width D, L text tokens, C classes, A anchors, R regions, G ground-truth objects,
masks of m x m. Class 0 is background. Boxes are (x1, y1, x2, y2) in pixels, but (x, y, width, height) in COCO records.
"""

import copy
import csv
import json
import math
import os
import pickle
import re
import time
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, make_dataclass, replace
from functools import cache, lru_cache, partial
from itertools import batched, chain, islice, pairwise, product
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageDraw, ImageOps
from torch import Tensor, nn
from torchvision import ops
from torchvision.models.convnext import LayerNorm2d
from torchvision.models.detection._utils import BoxCoder

import vit
from vit import (
    Checkpoint,
    ConfigDict,
    DatasetSplits,
    DeviceConfig,
    ImageDataset,
    Metrics,
    OutputDirectory,
    Runtime,
    ViT,
    check_input,
    cli_field,
    filter_readable,
    find_nearest_neighbors,
    format_names,
    get_flag_fields,
    print_rank_zero,
    read_json,
    warn_once,
    wrap_errors,
)

Array = np.ndarray
CocoRecord = dict[str, Any]  # an image, category, annotation or detection, as in COCO's files
CocoRecords = list[CocoRecord]
CocoResults = Sequence[CocoRecords]  # the detections of each image
BlockOutputs = list[Tensor]  # the output of each block of a ViT, (B, h, w, D)
PyramidLevels = list[Tensor]  # each (B, channels, h, w), from fine to coarse

# ============================================================================================== Part 1: pretraining
# ---------------------------------------------------------------------------------------------- The two encoders
# The image encoder is vit.ViT with no CLS token. Both encoders end in a mean over tokens, and no projection follows the
# image's mean. So the mean over any *region* of an image lies in the text embedding space, which Part 2 relies on.


def build_image_encoder(cfg: vit.TrainConfig) -> ViT:
    """Return a ViT with no CLS token [sister], even if it starts from weights that had one."""
    check_input(cfg.arch in vit.VITS, f"--arch is {cfg.arch}, but CFM-ViT requires a ViT.")
    check_input(cfg.pool == "patches" or cfg.pretrained_checkpoint, f"--pool is {cfg.pool}, but must be patches.")
    backbone = vit.build_backbone(cfg)
    if not is_clip(cfg.pretrained_checkpoint):  # CLIP's patch features degrade without its CLS token
        backbone.spec = replace(backbone.spec, pool="patches")
        backbone.cls_token.requires_grad_(False)
    return backbone


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", unicodedata.normalize("NFKC", text).casefold())


class TextEncoder(nn.Module):
    """Texts to embeddings (B, D). Token 0 is padding, 1 starts a text, 2 to 257 are bytes, and the rest are words."""

    def __init__(self, cfg: TextEncoderConfig, words: list[str], dim: int) -> None:
        super().__init__()
        self.cfg = cfg
        self.extra_state: dict = {"settings": select_flags(TextEncoderConfig, vars(cfg)), "words": words}
        self.vocabulary = {word: token for token, word in enumerate(words[: cfg.vocab_size], start=258)}
        width = cfg.text_width
        self.token_embed = nn.Parameter(0.02 * torch.randn(258 + len(self.vocabulary), width))
        self.pos_embed = nn.Parameter(0.01 * torch.randn(cfg.text_length, width))
        # PyTorch's pre-norm block, because it takes a padding mask and vit.Block does not.
        layer = partial(nn.TransformerEncoderLayer, dropout=0.0, activation="gelu", batch_first=True, norm_first=True)
        self.blocks: Any = nn.ModuleList(layer(width, cfg.text_heads, 4 * width) for _ in range(cfg.text_depth))
        self.norm = nn.LayerNorm(width)
        self.proj = nn.Linear(width, dim)
        vit.init_linear_layers(self)
        self.trained_token_ids = {*self.tokenize(word) for word in words}  # other embeddings stay at their random init

    def tokenize(self, text: str) -> list[int]:
        """A word outside the vocabulary falls back to its UTF-8 bytes, so any text can be encoded."""
        tokens = [1]
        for word in split_words(text):
            if word in self.vocabulary:
                tokens.append(self.vocabulary[word])
            else:
                tokens += [2 + byte for byte in f"{word} ".encode(errors="replace")]
        return tokens[: self.cfg.text_length]

    def tokenize_batch(self, texts: Sequence[str]) -> Tensor:
        """Return tokens (B, L) on the encoder's device, padded with 0."""
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(self.tokenize(text)) for text in texts], batch_first=True)
        return tokens.to(self.pos_embed.device, non_blocking=self.pos_embed.is_cuda)

    def forward(self, texts: Sequence[str]) -> Tensor:
        tokens = self.tokenize_batch(texts)
        x = F.embedding(tokens, self.token_embed) + self.pos_embed[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, src_key_padding_mask=tokens == 0)
        is_text = tokens[..., None] > 0
        return self.proj((self.norm(x) * is_text).sum(dim=1) / is_text.sum(dim=1))

    @torch.no_grad()
    def embed_class_names(self, names: Sequence[str]) -> Tensor:
        """Return (C, D): the normalized mean of each class's prompt embeddings, or zeros if it has no valid prompt."""
        prompts = [build_prompts(self, name) for name in names]
        sums = [F.normalize(self(x)).sum(dim=0) if x else torch.zeros_like(self.proj.bias) for x in prompts]
        return F.normalize(torch.stack(sums))

    def get_extra_state(self) -> dict:
        """The constructor's arguments are saved in the state dict, so that load_vlm can rebuild this encoder."""
        return self.extra_state

    def set_extra_state(self, state: dict) -> None:
        """The constructor has already received this state."""


def make_grid_coordinates(h: int, w: int) -> Tensor:
    """Return the integer (x, y) of each cell of a grid, in row-major order: (h·w, 2)."""
    return torch.ones(h, w).nonzero().flip(1)


def build_sincos_pos_embed(grid_size: int, dim: int) -> Tensor:
    """Return fixed position embeddings (1, grid_size², dim): sines and cosines of x, then of y."""
    frequencies = 10_000 ** -(torch.arange(dim // 4) / (dim // 4))
    angles = make_grid_coordinates(grid_size, grid_size)[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1).view(1, -1, dim)


# ---------------------------------------------------------------------------------------------- The losses


def info_nce(images: Tensor, texts: Tensor, scale: Tensor) -> Tensor:
    """L_con, from embeddings (B, D) and scale = 1/τ: each image must select its text by cosine, and the reverse.

    It is the mean of those two cross-entropies. Under torchrun, gather_embeddings adds the other ranks' embeddings as
    negatives. In one process, gather_embeddings(v) returns (v, arange(B)), so you may omit it.
    Two equal captions in a batch are harmless: the loss is the same as if both were targets, at half weight each.
    """
    v, t = F.normalize(images), F.normalize(texts)
    all_v, targets = gather_embeddings(v)
    all_t, _ = gather_embeddings(t)
    return (F.cross_entropy(scale * v @ all_t.T, targets) + F.cross_entropy(scale * t @ all_v.T, targets)) / 2


def gather_embeddings(x: Tensor) -> tuple[Tensor, Tensor]:
    """Collective and differentiable: return the rows of x from all ranks, and the indices of this rank's rows."""
    indices = torch.arange(len(x), device=x.device) + len(x) * vit.RANK
    if vit.WORLD_SIZE > 1:
        from torch.distributed import functional_collectives, group

        x = functional_collectives.all_gather_single(x, 0, group.WORLD)  # type: ignore[arg-type]
    return x, indices


def split_patches(batch_size: int, n: int, mask_ratio: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Split each image's n patches at random into round(mask_ratio·n) masked ones and the visible rest.

    Return their indices: (B, masked) and (B, n - masked), where B is batch_size.
    """
    order = torch.rand(batch_size, n, device=device).argsort()
    masked_count = round(mask_ratio * n)
    return order[:, :masked_count], order[:, masked_count:]


def gather_tokens(x: Tensor, indices: Tensor) -> Tensor:
    """Select tokens of x (B or 1, N, D) by indices (B, n): (B, n, D)."""
    return x.take_along_dim(indices[..., None], dim=1)


def reconstruction_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """L_rec: the mean cosine distance between tokens (B, masked, D). The target gets no gradient [recalled]."""
    return 1 - F.cosine_similarity(predicted, target.detach(), dim=-1).mean()


def pixel_loss(predicted: Tensor, pixels: Tensor) -> Tensor:
    """The paper's baseline: MAE's squared error on each patch's standardized pixels."""
    return F.mse_loss(predicted, F.layer_norm(pixels, pixels.shape[-1:]))


def drop_positions(positions: Tensor, batch_size: int, p: float) -> Tensor:
    """Positional embedding dropout: with probability p, an image gets none at all. (1, N, D) to (B, N, D).

    A ViT that relies on the position embeddings of small images transfers poorly to the detector's large ones.
    There is one draw per image, shared by both branches, and no rescaling [chosen].
    """
    return positions * (torch.rand(batch_size, 1, 1, device=positions.device) >= p)


class Decoder(nn.Module):
    """Predicts the targets of the masked patches. It has the encoder's width [chosen], and only pretraining uses it."""

    def __init__(self, cfg: PretrainConfig, grid_size: int) -> None:
        super().__init__()
        dim, _, num_heads, mlp_ratio = vit.VITS[cfg.arch]
        self.mask_token = nn.Parameter(0.02 * torch.randn(dim))
        self.positions = nn.Buffer(build_sincos_pos_embed(grid_size, dim))  # never dropped: mask tokens are identical
        self.blocks = nn.Sequential(*(vit.Block(dim, num_heads, mlp_ratio) for _ in range(cfg.decoder_depth)))
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.last_layer = nn.Linear(dim, 3 * cfg.patch_size**2 if cfg.reconstruction == "pixels" else dim)
        vit.init_linear_layers(self)

    def forward(self, tokens: Tensor, visible: Tensor, masked: Tensor) -> Tensor:
        """The encoder's tokens (B, visible, D) and both sets of indices to (B, masked, D or pixels per patch)."""
        mask_tokens = self.mask_token + gather_tokens(self.positions, masked)
        # Attention is permutation-equivariant, so the mask tokens can simply come first.
        x = self.blocks(torch.cat([mask_tokens, tokens + gather_tokens(self.positions, visible)], dim=1))
        return self.last_layer(self.norm(x[:, : masked.shape[1]]))


class CFMViT(nn.Module):
    """One image encoder runs twice: in the contrastive branch, and on the visible patches alone."""

    def __init__(self, cfg: PretrainConfig, backbone: ViT, words: list[str]) -> None:
        super().__init__()
        self.cfg = cfg
        self.backbone = backbone
        self.text = TextEncoder(cfg, words, backbone.dim)
        self.log_scale = nn.Parameter(torch.tensor([-math.log(cfg.temperature)]))  # log(1/τ)
        grid_size = backbone.spec.get_grid_size(cfg.image_size)
        if cfg.fixed_positions and not cfg.pretrained_checkpoint:
            backbone.pos_embed.requires_grad_(False)
            backbone.pos_embed[:, 1:] = build_sincos_pos_embed(grid_size, backbone.dim)  # row 0 is the unused CLS's
        if cfg.reconstruction != "none":
            self.decoder = Decoder(cfg, grid_size)
        if cfg.reconstruction != "none" or cfg.contrastive_masking:
            n = grid_size**2
            message = f"--mask_ratio is {cfg.mask_ratio}, but must leave some of {n} patches masked and some visible."
            check_input(0 < round(cfg.mask_ratio * n) < n, message)

    def encode_tokens(self, x: Tensor) -> Tensor:
        return self.backbone.norm(self.backbone.forward_blocks(x))

    def forward(self, images: Tensor, captions: Sequence[str]) -> Metrics:
        """Return the losses, and two diagnostics."""
        cfg = self.cfg
        positions = self.backbone.interpolate_pos_embed(*images.shape[2:])
        x = self.backbone.patches(images) + drop_positions(positions, len(images), cfg.position_dropout)  # (B, N, D)
        masked, visible = split_patches(len(x), x.shape[1], cfg.mask_ratio, x.device)

        # With contrastive_masking, the paper's fast mode, this branch sees only the masked patches, whose features the
        # decoder must predict. The encoder then processes each patch once in total.
        tokens = self.encode_tokens(gather_tokens(x, masked) if cfg.contrastive_masking else x).float()
        texts = self.text(captions).float()
        # Clamp the parameter itself. Beyond a clamp in the formula it would get no gradient, and could never recover.
        self.log_scale.data.clamp_(max=-math.log(cfg.min_temperature))
        scale = self.log_scale[0].exp()
        with torch.autocast(x.device.type, enabled=False):  # 1/τ would amplify 16-bit rounding of the cosines
            metrics = {"contrastive": info_nce(tokens.mean(dim=1), texts, scale)}

        if cfg.reconstruction != "none":
            predicted = self.decoder(self.encode_tokens(gather_tokens(x, visible)), visible, masked).float()
            if cfg.reconstruction == "features":
                target = tokens if cfg.contrastive_masking else gather_tokens(tokens, masked)  # (B, masked, D)
                metrics["reconstruction"] = reconstruction_loss(predicted, target)
            else:
                pixels = F.unfold(images, cfg.patch_size, stride=self.backbone.spec.stride).mT  # (B, N, 3·patch²)
                metrics["reconstruction"] = pixel_loss(predicted, gather_tokens(pixels, masked))
        return metrics | {"temperature": 1 / scale.detach(), "token_cosine": compute_token_similarity(tokens.detach())}


def compute_token_similarity(tokens: Tensor) -> Tensor:
    """Return the mean cosine between distinct tokens of an image. Near 1, they have collapsed, and L_rec is trivial."""
    n = tokens.shape[1]
    cosine_sums = F.normalize(tokens, dim=-1).sum(dim=1).square().sum(dim=-1)  # |Σu|² is the sum of all n² cosines
    return (cosine_sums.mean() - n) / max(n * (n - 1), 1)  # without each token's cosine with itself


# ---------------------------------------------------------------------------------------------- The loop


def pretrain(cfg: PretrainConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Train an image encoder and a text encoder on images with captions."""
    data, get_captions, words = load_caption_dataset(cfg, output.skipped_files, output.metadata)
    if output.checkpoint:  # on resuming, each word keeps its token
        words = output.checkpoint["state"]["text"]["_extra_state"]["words"]
    model = CFMViT(cfg, build_image_encoder(cfg), words).to(runtime.device)
    optimizer = vit.build_optimizer(model, cfg.optimizer, runtime.autocast)
    evaluate, evaluation_cost = build_retrieval_evaluator(model, data, runtime, output)  # it does not affect training
    trainer = vit.Trainer(cfg, runtime, output, data, model, model.backbone, optimizer, text=model.text)  # resumes
    schedule, scaler = trainer.schedule, trainer.scaler

    for step, batch in trainer.iterate_steps(evaluate, evaluation_cost, evaluate_first=True, plot_groups=PLOT_GROUPS):
        images = vit.normalize(vit.random_resized_crop(batch, 1, cfg.image_size, cfg.crop_scale, cfg.mirror))
        caption_lists = map(get_captions, batch.labels.tolist())  # here, an image's label is its index
        texts = [captions[torch.randint(len(captions), ())] for captions in caption_lists]  # a random one per image
        with runtime.autocast():
            metrics = trainer.model(images, texts)  # CFMViT.forward, in DDP if needed
        loss = metrics["contrastive"] + cfg.reconstruction_weight * metrics.get("reconstruction", 0)

        lr = schedule.set_lr_and_weight_decay(optimizer, step)
        optimizer.zero_grad()
        scaler.scale(loss).backward()  # the GradScaler is a no-op except in fp16
        scaler.unscale_(optimizer)
        vit.clip_gradients(model, cfg.clip_grad)
        scaler.step(optimizer)
        scaler.update()
        chance_loss = math.log(schedule.global_batch_size)  # that of uniform predictions
        trainer.log_metrics(train_loss=loss, train_lr=lr, **metrics, contrastive_chance=chance_loss)

    prefixes = "i2t", "t2i", "zero_shot"
    baselines = {f"{key}_untrained": x for key, x in trainer.history[0].items() if key.startswith(prefixes)}
    return trainer.get_final_metrics(*prefixes, "contrastive") | baselines


# ============================================================================================== Part 2: open vocabulary
# A region is classified by comparing its embedding with text embeddings, so at test time any name can be a class.
# Base classes have boxes in training; novel classes are only named, at test time. Two models score each region: the
# detector of Part 3 gives p, and the frozen vision-language model (VLM) of Part 1 gives z. α and β are cfg.alpha, beta.


class FrozenVLM(nn.Module):
    """A frozen copy of the pretrained encoders. Fine-tuning on base classes makes a ViT forget the other classes."""

    def __init__(self, backbone: ViT, text: TextEncoder) -> None:
        super().__init__()
        self.frozen = copy.deepcopy(backbone)
        self.text = text
        self.requires_grad_(False).eval()

    def compute_region_features(self, backbone: ViT, outputs: BlockOutputs) -> Tensor:
        """From each block's output, return a map (B, D, h, w) whose mean over a region is in the text space."""
        return build_feature_map(backbone, outputs)


def compute_class_logits(embeddings: Tensor, texts: Tensor, temperature: Tensor | float) -> Tensor:
    """Return the cosine of each region (R, D) with each class's text (1 + C, D), over the temperature: (R, 1 + C)."""
    with torch.autocast(texts.device.type, enabled=False):  # the temperature would amplify 16-bit rounding
        return F.normalize(embeddings.float()) @ F.normalize(texts).T / temperature


def compute_vlm_logits(features: Tensor, texts: Tensor, stride: int, temperature: float, regions: Tensor) -> Tensor:
    """Return the logits of z. A region is embedded as an image is: by a mean over the ViT's map (1, D, h, w)."""
    means = roi_align(features.float(), [regions], 1, 1 / stride, sampling_ratio=14)  # of 14 x 14 points
    return compute_class_logits(means.flatten(1), texts, temperature)


def ensemble(p_logits: Tensor, z_logits: Tensor, weights: Tensor) -> Tensor:
    """Return the geometric mean p^(1-w) · z^w of the detector's scores p and the VLM's scores z, scaled to sum to 1.

    p and z are the softmax of these logits (R, 1 + C). The weights w (1 + C,) are 0 for background, α for base classes
    and β for novel ones. The detector was trained with novel objects as background, so they rely mostly on z.
    """
    return ((1 - weights) * p_logits.log_softmax(dim=1) + weights * z_logits.log_softmax(dim=1)).softmax(dim=1)


class ClassEmbeddings(NamedTuple):
    """The background and the C classes in the softmax at test time."""

    detector_embeddings: Tensor  # (1 + C, D), for p
    vlm_embeddings: Tensor  # (1 + C, D), for z
    ensemble_weights: Tensor  # (1 + C,)
    target_labels: list[int]  # the rows of the classes to report


# ============================================================================================== Part 3: Mask R-CNN
# Mask R-CNN on the pretrained ViT, with no class-specific weights: proposals, boxes and masks are class-agnostic, and
# the classifier is a matrix of text embeddings. If you know Mask R-CNN, skip to Detector.detect_objects.


class DetectionBatch(NamedTuple):
    """Images, each at the top left of a padded square of S x S pixels, and the objects of all of them."""

    images: Tensor  # (B, 3, S, S), uint8
    image_sizes: Tensor  # (B, 2) width and height without the padding
    batch_indices: Tensor  # (G,) the image of each object
    labels: Tensor  # (G,)
    boxes: Tensor  # (G, 4), clipped to the image
    unclipped_boxes: Tensor  # (G, 4)
    masks: Tensor  # (G, 1, m, m), uint8: each spans its unclipped box, and is all 0 if the object has no mask
    crop_parameters: Tensor  # (B, 5) for FeatureCache: the dataset index, and the square's box in the unjittered image


# ---------------------------------------------------------------------------------------------- Backbone and pyramid


def window_partition(x: Tensor, grid: int) -> Tensor:
    """Split token maps (B, h, w, D) into grid x grid windows, each its own sequence: (B·grid², h·w / grid², D)."""
    B, h, w, D = x.shape
    return x.reshape(B, grid, h // grid, grid, w // grid, D).transpose(2, 3).reshape(B * grid**2, -1, D)


def window_unpartition(x: Tensor, grid: int, h: int, w: int) -> Tensor:
    """The inverse of window_partition: return (B, h, w, D)."""
    D = x.shape[-1]
    return x.reshape(-1, grid, grid, h // grid, w // grid, D).transpose(2, 3).reshape(-1, h, w, D)


def get_window_count(cfg: DetectorConfig, spec: vit.BackboneConfig) -> int:
    """Return the number of windows along each axis. By default, a window is closest to the pretraining image size."""
    grid_size = cfg.image_size // spec.stride
    divisors = [n for n in range(1, grid_size + 1) if grid_size % n == 0]
    grid = cfg.window_grid or min(divisors, key=lambda n: abs(cfg.image_size / n - spec.default_image_size))
    check_input(grid in divisors, f"--window_grid is {grid}, but must divide the {grid_size} patches along each axis.")
    return grid


def forward_windowed_blocks(backbone: ViT, images: Tensor, grid: int, global_blocks: int) -> BlockOutputs:
    """Return each block's output, (B, h, w, D). Most blocks attend only within windows, which is much cheaper."""
    spec, depth = backbone.spec, len(backbone.blocks)
    h, w = (size // spec.stride for size in images.shape[2:])
    overlap = spec.patch_size - spec.stride
    x = backbone.embed(F.pad(images, 2 * [overlap // 2, overlap - overlap // 2]))  # centers patches on their cells
    cls_count = x.shape[1] - h * w  # 0 in this paper's ViT. If there is a CLS token, each window gets a copy
    cls, x = x[:, :cls_count], x[:, cls_count:].unflatten(1, (h, w))
    outputs = []
    for i, block in enumerate(backbone.blocks):
        is_global = (i + 1) * global_blocks // depth > i * global_blocks // depth  # 4 of 12: blocks 2, 5, 8 and 11
        n = 1 if is_global else grid
        tokens = block(torch.cat([cls.repeat_interleave(n**2, dim=0), window_partition(x, n)], dim=1))
        cls = tokens[:, :cls_count].unflatten(0, (len(x), n**2)).mean(dim=1)
        x = window_unpartition(tokens[:, cls_count:], n, h, w)
        outputs.append(x)
    return outputs


def build_feature_map(backbone: ViT, outputs: BlockOutputs, blocks: Sequence[int] = (-1,)) -> Tensor:
    """Normalize the outputs of `blocks`, and concatenate them as a map (B, D·len(blocks), h, w)."""
    return torch.cat([backbone.norm(outputs[i]) for i in blocks], dim=3).permute(0, 3, 1, 2)


# (input channels, output channels, kernel size) to a Sequential. LayerNorm2d normalizes the channels of each pixel.
make_conv_norm = partial(ops.Conv2dNormActivation, norm_layer=LayerNorm2d, activation_layer=None)


def make_conv_stack(channels: int, depth: int) -> list[nn.Module]:
    return [*make_conv_norm(channels, channels, 3, activation_layer=nn.ReLU) for _ in range(depth)]


def init_normal(layer: Any, std: float, bias: float = 0.0) -> Any:
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


class SimpleFeaturePyramid(nn.ModuleList):
    """ViTDet's pyramid: every level is the ViT's last map, upsampled or downsampled. Level 4 has the map's size."""

    def __init__(self, dim: int, cfg: DetectorConfig) -> None:
        super().__init__()
        for level in cfg.level_strides:
            resize: list = [nn.MaxPool2d(2 ** (level - 4), ceil_mode=True)] if level > 4 else []
            if level <= 3:
                resize += [nn.ConvTranspose2d(dim, dim // 2, 2, 2)]
            if level == 2:
                resize += [LayerNorm2d(dim // 2), nn.GELU(), nn.ConvTranspose2d(dim // 2, dim // 4, 2, 2)]
            width = dim // 2 ** max(4 - level, 0)
            n = cfg.channels
            self.append(nn.Sequential(*resize, *make_conv_norm(width, n, 1), *make_conv_norm(n, n, 3)))

    def forward(self, x: Tensor) -> PyramidLevels:
        return [level(x) for level in self]


# ---------------------------------------------------------------------------------------------- Proposals
# An object-or-background classifier would learn that novel objects, which have no boxes, are background. So the network
# only predicts how near an anchor is to the center of its object (Kim et al. 2022, OLN).


def make_anchors(h: int, w: int, stride: float, size: float) -> Tensor:
    """Return one square of `size` cells around the center of each cell, in row-major order: (h·w, 4)."""
    centers = make_grid_coordinates(h, w) + 0.5
    return torch.cat([centers - size / 2, centers + size / 2], dim=1) * stride


def clip_boxes(boxes: Tensor, image_size: Tensor) -> Tensor:
    """Clip boxes (..., 4) to images whose width and height are (..., 2)."""
    return boxes.clamp(min=0).minimum(image_size.tile(2))


def centerness(anchors: Tensor, boxes: Tensor) -> Tensor:
    """√(min(l,r)/max(l,r) · min(t,b)/max(t,b)), from the distances of each anchor's center to the sides of its box.

    It is 1 at the center of the box, and 0 on its border and outside. Anchors and boxes (A, 4) give (A,).
    """
    center = (anchors[:, :2] + anchors[:, 2:]) / 2
    before, after = center - boxes[:, :2], boxes[:, 2:] - center  # (l, t) and (r, b)
    return (before.minimum(after).clamp(min=0) / before.maximum(after)).prod(dim=1).sqrt()


def compute_paired_iou(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the IoU (R,) of corresponding rows. A predicted box with x2 < x1 or y2 < y1 counts as empty."""
    predicted = predicted.maximum(predicted[:, :2].tile(2))
    return ops.box_iou(predicted[:, None], target[:, None]).flatten()


def compute_padded_iou(boxes: Tensor, ground_truth: Tensor) -> Tensor:
    """Return the IoU (boxes, G + 1). With the last column of zeros, each row has a maximum even if G is 0."""
    return F.pad(ops.box_iou(boxes, ground_truth), (0, 1))


def sample_indices(mask: Tensor, max_count: int) -> Tensor:
    """Return up to max_count random indices at which `mask` is True."""
    indices = mask.nonzero()[:, 0]
    return indices[torch.randperm(len(indices), device=mask.device)[:max_count]]


class Proposals(NamedTuple):
    anchors: Tensor  # (A, 4), level by level
    anchors_per_level: list[int]
    boxes: Tensor  # (B, A, 4)
    objectness: Tensor  # (B, A), in (0, 1)


class RegionProposalNetwork(nn.Module):
    """The levels share their convolutions, but each has its own norms."""

    def __init__(self, cfg: DetectorConfig) -> None:
        super().__init__()
        self.cfg = cfg
        n = cfg.channels
        self.convs = nn.ModuleList(init_normal(nn.Conv2d(n, n, 3, padding=1), 0.01) for _ in range(cfg.proposal_convs))
        self.norms: Any = nn.ModuleList(nn.ModuleList(LayerNorm2d(n) for _ in self.convs) for _ in cfg.level_strides)
        # Four distances and a logit. At 0.5 the box equals its anchor; at 0 it is empty, where IoU has no gradient.
        self.last_layer = init_normal(nn.Conv2d(n, 5, 1), 0.01, bias=0.5)

    def forward(self, levels: PyramidLevels, image_sizes: Tensor) -> Proposals:
        level_anchors, outputs = [], []
        for x, norms, stride in zip(levels, self.norms, self.cfg.level_strides.values(), strict=True):
            for conv, norm in zip(self.convs, norms, strict=True):
                x = norm(conv(x)).relu()
            level_anchors.append(make_anchors(x.shape[2], x.shape[3], stride, self.cfg.anchor_size))
            outputs.append(self.last_layer(x).flatten(2).mT)  # (B, h·w, 5)
        anchors = torch.cat(level_anchors).to(image_sizes)
        before, after, logits = torch.cat(outputs, dim=1).float().split(2, dim=2)  # 2, 2 and 1 channels
        center, size = ops.box_convert(anchors, "xyxy", "cxcywh").chunk(2, dim=1)
        boxes = clip_boxes(torch.cat([center - before * size, center + after * size], dim=2), image_sizes[:, None])
        return Proposals(anchors, list(map(len, level_anchors)), boxes, logits[..., 0].sigmoid())


def proposal_losses(proposals: Proposals, batch: DetectionBatch, sample_count: int, min_iou: float) -> Metrics:
    """Each loss has its own anchor matching. The thresholds and the weight of 8 are [sister]."""
    anchors = proposals.anchors
    box_loss: Any = 0
    centerness_loss: Any = 0
    for i, (boxes, objectness) in enumerate(zip(proposals.boxes, proposals.objectness, strict=True)):
        targets = batch.boxes[batch.batch_indices == i]
        all_ious = compute_padded_iou(anchors, targets)
        iou, matches = all_ious.max(dim=1)
        is_best = ((all_ious == all_ious.amax(dim=0)) & (all_ious > 0)).any(dim=1)  # the best anchor of some object
        positive = is_best | (iou >= min_iou)
        box_loss += (1 - compute_paired_iou(boxes[positive], targets[matches[positive]])).sum()
        # A lower threshold, or centerness would never train on an off-center anchor.
        positive = sample_indices(is_best | (iou >= 0.3), sample_count - 1)
        negative = sample_indices(~is_best & (iou < 0.1), sample_count - len(positive))
        errors = objectness[positive] - centerness(anchors[positive], targets[matches[positive]])
        centerness_loss += errors.abs().sum() + objectness[negative].sum()  # a negative's target is 0
    n = sample_count * len(batch.images)
    return {"centerness": centerness_loss / n, "proposal_box": 8 * box_loss / n}


@torch.no_grad()
def filter_proposals(proposals: Proposals, max_count: int, nms_iou: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each image's best boxes and their objectness. NMS runs within each level, unless nms_iou is 0."""
    for boxes, objectness in zip(proposals.boxes, proposals.objectness, strict=True):
        objectness = objectness * (boxes[:, 2:] > boxes[:, :2]).all(dim=1)  # boxes in the padding are empty
        kept = []
        for rows in torch.arange(len(boxes), device=boxes.device).split(proposals.anchors_per_level):
            rows = rows[objectness[rows].topk(min(2 * max_count, len(rows))).indices]
            kept.append(rows[ops.nms(boxes[rows], objectness[rows], nms_iou)] if nms_iou else rows)
        rows = torch.cat(kept)
        rows = rows[objectness[rows].argsort(descending=True)[:max_count]]
        rows = rows[objectness[rows] > 0]
        yield boxes[rows], objectness[rows]


# ---------------------------------------------------------------------------------------------- The heads


# R-CNN's box deltas: the shift of the center over the region's size, and the log of the size ratio. These weights
# give them a standard deviation near 1.
BOX_CODER = BoxCoder(weights=(10, 10, 5, 5))
roi_align = partial(ops.roi_align, aligned=True)  # the center of cell j is at j + 0.5


def to_rois(boxes: Tensor, batch_index: int) -> Tensor:
    """Return regions of interest (R, 5) in torchvision's format: the index of the image, then the box."""
    return F.pad(boxes, (1, 0), value=batch_index)


class RoIHeads(nn.Module):
    """Predicts an embedding, one box and one mask for each region, whatever its class."""

    def __init__(self, cfg: DetectorConfig, text_dim: int) -> None:
        super().__init__()
        self.cfg = cfg
        n = cfg.channels
        width = cfg.box_width
        linear = [nn.Flatten(), nn.Linear(n * cfg.box_pool**2, width), nn.LayerNorm(width), nn.ReLU()]
        self.box = nn.Sequential(*make_conv_stack(n, cfg.roi_convs), *linear)
        self.box_last_layer = init_normal(nn.Linear(width, 4), 0.001)  # Muon leaves any last_layer to AdamW
        self.embedding = init_normal(nn.Linear(width, text_dim, bias=False), 0.01)
        self.log_temperature = nn.Parameter(torch.tensor([math.log(cfg.class_temperature)]))
        upsample = [nn.ConvTranspose2d(n, n, 2, 2), LayerNorm2d(n), nn.ReLU()]
        self.mask = nn.Sequential(*make_conv_stack(n, cfg.roi_convs), *upsample)
        self.mask_last_layer = init_normal(nn.Conv2d(n, 1, 1), 0.01)

    def pool_regions(self, levels: PyramidLevels, rois: Tensor, size: int) -> Tensor:
        """RoIAlign each region from the level that matches its area: (R, channels, size, size)."""
        cfg = self.cfg
        # FPN's rule: a box 14 ViT strides wide (224 px) is pooled from level 4, and one half as wide from level 3.
        level_indices = ops.poolers.LevelMapper(*cfg.levels, 14 * cfg.backbone_config.stride, eps=0)([rois[:, 1:]])
        pooled = rois.new_zeros(len(rois), size, size, cfg.channels).permute(0, 3, 1, 2)  # channels-last is faster
        for i, stride in enumerate(cfg.level_strides.values()):
            if len(rows := (level_indices == i).nonzero()[:, 0]):
                pooled[rows] = roi_align(levels[i].float(), rois[rows], size, 1 / stride)
        return pooled

    def forward(self, levels: PyramidLevels, rois: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
        """Return class logits (R, 1 + C) and box deltas (R, 4)."""
        pooled = self.pool_regions(levels, rois, self.cfg.box_pool)
        x = torch.cat([self.box(chunk) for chunk in pooled.split(512)])  # chunks avoid slow, large allocations
        logits = compute_class_logits(self.embedding(x), texts, self.log_temperature.exp())
        return logits, self.box_last_layer(x).float()

    def predict_masks(self, levels: PyramidLevels, rois: Tensor) -> Tensor:
        """Return mask logits (R, 1, m, m), with m = 2·mask_pool."""
        return self.mask_last_layer(self.mask(self.pool_regions(levels, rois, self.cfg.mask_pool))).float()


def sample_regions(proposals: Iterable, batch: DetectionBatch, max_count: int) -> tuple[Tensor, Tensor]:
    """Sample up to max_count regions per image, at most a quarter of them foreground.

    Return the RoIs (R, 5), foreground first, and the index of each foreground region's object.
    """
    foreground, background, matched_objects = [], [], []
    for i, (boxes, _) in enumerate(proposals):
        objects = (batch.batch_indices == i).nonzero()[:, 0]
        boxes = torch.cat([boxes, batch.boxes[objects]])  # so that the heads can learn before the proposals are good
        iou, matches = compute_padded_iou(boxes, batch.boxes[objects]).max(dim=1)
        positive = sample_indices(iou >= 0.5, max_count // 4)
        negative = sample_indices(iou < 0.5, max_count - len(positive))
        foreground.append(to_rois(boxes[positive], i))
        background.append(to_rois(boxes[negative], i))
        matched_objects.append(objects[matches[positive]])
    return torch.cat(foreground + background), torch.cat(matched_objects)


def class_loss(logits: Tensor, labels: Tensor, background_weight: float) -> Tensor:
    """Average over regions. With its `weight` argument, F.cross_entropy would divide by the sum of weights instead."""
    return (F.cross_entropy(logits, labels, reduction="none") * torch.where(labels == 0, background_weight, 1)).mean()


def compute_mask_targets(batch: DetectionBatch, objects: Tensor, regions: Tensor, size: int) -> Tensor:
    """Crop each object's mask to its region: (R, 1, size, size), 0 or 1."""
    start, end = batch.unclipped_boxes[objects].chunk(2, dim=1)
    mask_regions = (regions - start.tile(2)) / (end - start).tile(2) * batch.masks.shape[-1]  # in mask pixels
    masks = F.pad(batch.masks / 255, [1] * 4)  # a border of zeros, or RoIAlign would replicate the edge values
    rois = torch.column_stack([objects, mask_regions + 1])  # + 1 for that border
    return (roi_align(masks, rois, size, sampling_ratio=2) >= 0.5).float()


def compute_mean_or_zero(losses: Tensor) -> Tensor:
    """A batch may have no objects."""
    return losses.sum() / max(losses.numel(), 1)


# ---------------------------------------------------------------------------------------------- The detector


class Detections(NamedTuple):
    """The detections in one image, by descending score."""

    boxes: Tensor  # (R, 4)
    scores: Tensor  # (R,)
    labels: Tensor  # (R,) indices into ClassEmbeddings.target_labels
    masks: Tensor  # (R, m, m) foreground probabilities, each spanning its box
    ground_truth_box_predictions: list[int]  # for region_top1: the VLM's label for each ground-truth box


class Detector(nn.Module):
    """`texts` (1 + base classes, D) is the classifier. It is learned only if there is no text encoder."""

    def __init__(self, cfg: DetectorConfig, backbone: ViT, texts: Tensor, learn_texts: bool) -> None:
        super().__init__()
        depth = len(backbone.blocks)
        check_input(max(cfg.read_blocks) < depth, f"--read_blocks must be below the ViT's depth, {depth}.")
        self.cfg = cfg
        self.grid = get_window_count(cfg, backbone.spec)
        self.backbone = backbone if cfg.backbone_lr_ratio else backbone.requires_grad_(False)
        self.heads: Any = nn.Module()  # all the new layers, which get the full learning rate
        dim = backbone.dim * len(cfg.read_blocks)
        neck = [nn.Dropout2d(cfg.neck_dropout), nn.Conv2d(dim, cfg.neck, 1)] if cfg.neck else []  # the paper has none
        self.heads.neck = nn.Sequential(*neck)
        self.heads.pyramid = SimpleFeaturePyramid(cfg.neck or dim, cfg)
        self.heads.proposals = RegionProposalNetwork(cfg)
        self.heads.roi = RoIHeads(cfg, texts.shape[1])
        self.heads.text_embed = nn.Parameter(texts, requires_grad=learn_texts)
        self.knows_masks = nn.Buffer(torch.tensor(False))  # whether the training data had masks

    def forward_backbone(self, images: Tensor, image_sizes: Tensor) -> BlockOutputs:
        return forward_windowed_blocks(self.backbone, images, self.grid, self.cfg.global_blocks)

    def extract_features(self, batch: DetectionBatch) -> tuple[Tensor, BlockOutputs]:
        """Return the heads' input (B, D·len(read_blocks), h, w), and each block's output (B, h, w, D)."""
        outputs = self.forward_backbone(vit.normalize(batch.images / 255), batch.image_sizes)
        return build_feature_map(self.backbone, outputs, self.cfg.read_blocks), outputs

    def forward(self, batch: DetectionBatch, features: Tensor | None = None) -> Metrics:
        """Return the five losses, whose unweighted sum is the objective. `features` may be precomputed."""
        cfg, heads = self.cfg, self.heads
        if features is None:
            features, _ = self.extract_features(batch)
        levels = heads.pyramid(heads.neck(features))
        proposals = heads.proposals(levels, batch.image_sizes)
        losses = proposal_losses(proposals, batch, cfg.anchor_samples, cfg.anchor_iou)

        best_proposals = filter_proposals(proposals, cfg.proposals, nms_iou=0.7)
        rois, objects = sample_regions(best_proposals, batch, cfg.roi_samples)
        logits, deltas = heads.roi(levels, rois, heads.text_embed)
        labels = F.pad(batch.labels[objects], (0, len(rois) - len(objects)))  # the rest are background
        losses["class"] = class_loss(logits, labels, cfg.background_weight)

        rois, deltas = rois[: len(objects)], deltas[: len(objects)]  # the foreground
        target_deltas = BOX_CODER.encode_single(batch.boxes[objects], rois[:, 1:])
        losses["box"] = compute_mean_or_zero(F.huber_loss(deltas, target_deltas, reduction="none"))

        has_mask = batch.masks.amax(dim=(1, 2, 3))[objects] > 0
        logits = heads.roi.predict_masks(levels, rois[has_mask])
        targets = compute_mask_targets(batch, objects[has_mask], rois[has_mask, 1:], logits.shape[-1])
        losses["mask"] = compute_mean_or_zero(F.binary_cross_entropy_with_logits(logits, targets, reduction="none"))
        return losses

    @torch.no_grad()
    def detect_objects(
        self, batch: DetectionBatch, classes: ClassEmbeddings, vlm: FrozenVLM | None, rescore: Callable | None = None
    ) -> Iterator[Detections]:
        """Yield each image's detections. The paper uses no `rescore`; compute_context_contrast is one."""
        p_texts, z_texts, weights, target_labels = classes
        cfg, heads = self.cfg, self.heads
        features, outputs = self.extract_features(batch)
        levels = heads.pyramid(heads.neck(features))
        proposal_count = max(cfg.proposals, cfg.detections)  # each object needs its own proposal
        proposals = filter_proposals(heads.proposals(levels, batch.image_sizes), proposal_count, cfg.proposal_nms)
        if vlm:
            encoder = vlm.frozen if cfg.frozen_backbone else self.backbone
            if encoder is not self.backbone:  # only its last block is global [sister]
                outputs = forward_windowed_blocks(encoder, vit.normalize(batch.images / 255), self.grid, 1)
            vlm_features = vlm.compute_region_features(encoder, outputs)

        for i, (regions, objectness) in enumerate(proposals):
            p_logits, deltas = heads.roi(levels, to_rois(regions, i), p_texts)
            boxes = clip_boxes(BOX_CODER.decode_single(deltas, regions), batch.image_sizes[i])
            scores = p_logits.softmax(dim=1)  # without a VLM, there is only p
            predictions = []
            if vlm:
                z = partial(compute_vlm_logits, vlm_features[[i]], z_texts, encoder.spec.stride, cfg.vlm_temperature)
                z_logits = z(boxes if cfg.vlm_on_boxes else regions)
                scores = ensemble(p_logits, z_logits, weights)
                if rescore:
                    box_logits = z_logits if cfg.vlm_on_boxes else z(boxes)
                    scores *= rescore(z, boxes, box_logits, batch.image_sizes[i]) ** weights
                predictions = z(batch.boxes[batch.batch_indices == i])[:, target_labels].argmax(dim=1).tolist()
            # s · o^δ: objectness is class-agnostic, so it ranks novel objects as well as base ones.
            scores = scores[:, target_labels] * objectness[:, None] ** cfg.delta
            rows, labels = apply_class_nms(boxes, scores, cfg.nms_iou, cfg.detections)
            unique_rows, inverse = rows.unique(return_inverse=True)  # one box may be kept for several classes
            masks = heads.roi.predict_masks(levels, to_rois(boxes[unique_rows], i)).sigmoid()[inverse, 0]
            yield Detections(boxes[rows], scores[rows, labels], labels, masks, predictions)


def apply_class_nms(boxes: Tensor, scores: Tensor, iou: float, max_count: int) -> tuple[Tensor, Tensor]:
    """Run NMS per class with no score threshold, and return the rows and columns of the top remaining scores (R, C).

    Only a higher score can suppress a lower one. So start with the top few, and take more only if too few remain.
    """
    candidate_count = max_count
    while True:
        candidate_count *= 4
        top_scores, indices = scores.flatten().topk(min(candidate_count, scores.numel()))
        rows, columns = torch.unravel_index(indices, scores.shape)
        kept = ops.batched_nms(boxes[rows], top_scores, columns, iou)[:max_count]
        if len(kept) == max_count or len(indices) < candidate_count:
            return rows[kept], columns[kept]


# ---------------------------------------------------------------------------------------------- The loop


def finetune(cfg: DetectorConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Train a detector on the base classes. From an image-only backbone, it is closed-vocabulary."""
    backbone = build_image_encoder(cfg)
    vlm = load_vlm(cfg.pretrained_checkpoint, backbone, runtime.device)  # None if the weights have no text encoder
    data, label_map, has_masks, checksum = vit.run_on_rank_zero(lambda: read_detection_splits(cfg))  # parse only once
    data = data._replace(train=DetectionDataset(data.train, label_map, cfg))  # it has only the base classes' boxes
    output.update_run_config({"the checksum of the boxes' classes": checksum})
    names = [cfg.background_name, *data.class_names]
    if vlm:
        texts = vlm.text.embed_class_names(names).cpu()
        report_oov_names(vlm.text, names, output.metadata, "the detector learns them from their boxes alone")
    else:
        texts = torch.zeros(len(names), backbone.dim)
        print_rank_zero(f"{cfg.pretrained_weights} has no text encoder, so this is a closed-vocabulary detector.")
    is_zero = ~texts.any(dim=1)
    texts[is_zero] = F.normalize(torch.randn_like(texts[is_zero]))  # random, for names with no text embedding
    detector = build_detector(cfg, backbone, texts, vlm).to(runtime.device)
    detector.knows_masks.fill_(has_masks)

    optimizer = vit.build_optimizer(detector.heads, cfg.optimizer, runtime.autocast)
    if cfg.backbone_lr_ratio:  # a lower learning rate and no weight decay preserve the pretrained features
        # On a CPU, Muon's step for a large ViT takes longer than the gradient of a few images.
        name = "adamw" if cfg.optimizer == "muon" and cfg.arch != "vit_nano" else cfg.optimizer
        for group in vit.build_optimizer(backbone, name, runtime.autocast).param_groups:
            optimizer.add_param_group(group | {"lr_ratio": cfg.backbone_lr_ratio, "decays": False})
    frozen_modules = dict(vlm.named_children() if vlm else {})
    trainer = vit.Trainer(cfg, runtime, output, data, detector, backbone, optimizer, **frozen_modules)  # resumes
    schedule, scaler = trainer.schedule, trainer.scaler
    feature_cache = FeatureCache(detector, data.train)

    def evaluate(step: int) -> Metrics:
        return evaluate_detector(DetectorBundle(detector, vlm, data.class_names), data.val, runtime, output)

    get_indices = partial(get_seeded_indices, schedule)  # each image gets a seed for its random flip and scale
    cost = len(data.val.images)
    for step, batch in trainer.iterate_steps(evaluate, cost, get_batch_indices=get_indices, plot_groups=PLOT_GROUPS):
        with runtime.autocast():
            losses = trainer.model(batch, feature_cache(batch) if cfg.cache_features else None)  # Detector.forward
        loss: Any = sum(losses.values())

        lr = schedule.set_lr_and_weight_decay(optimizer, step)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        vit.clip_gradients(detector, cfg.clip_grad)
        scaler.step(optimizer)
        scaler.update()
        trainer.log_metrics(train_loss=loss, train_lr=lr, **{f"loss_{key}": x for key, x in losses.items()})

    save_heads(detector, data.class_names, output)
    return trainer.get_final_metrics("box", "mask", "region")


# ============================================================================================== Appendix
# ---------------------------------------------------------------------------------------------- A. CLIP
# Part 1 needs millions of captions. CLIP's public weights (Radford et al. 2021) can replace it, as in F-VLM.
# Nothing in this section is in the CFM-ViT paper.

CLIP_MERGES_URL = vit.PRETRAINED_URLS["clip_vitb16"].replace("open_clip_model.safetensors", "merges.txt")


def is_clip(checkpoint: Checkpoint) -> bool:
    """Only CLIP's ViT has a LayerNorm before its blocks. This also holds for a detector that was trained on it."""
    return "ln_pre.weight" in checkpoint.get("backbone", {})


class ClipTextEncoder(TextEncoder):
    """CLIP's text encoder. Its tokens are subwords, so no name is out of vocabulary."""

    def __init__(self, merges: list[str]) -> None:
        nn.Module.__init__(self)
        self.cfg = TextEncoderConfig()
        self.extra_state = {"merges": merges}  # such as "d o": the pairs of subwords to merge, by priority
        self.ranks = {tuple(pair.split()): rank for rank, pair in enumerate(merges)}
        # Each byte is written as a printable character: itself if it is printable, and otherwise one from 256 up.
        self.byte_to_char = {byte: chr(byte) for byte in range(33, 256) if chr(byte).isprintable()}
        unprintable = [byte for byte in range(256) if byte not in self.byte_to_char]
        self.byte_to_char |= {byte: chr(i) for i, byte in enumerate(unprintable, 256)}
        chars = self.byte_to_char.values()
        subwords = [*chars, *(f"{char}</w>" for char in chars), *map("".join, self.ranks), "<start>", "<end>"]
        self.vocabulary = {subword: token for token, subword in enumerate(subwords)}
        self.trained_token_ids = set(self.vocabulary.values())

        self.token_embedding = nn.Embedding(len(subwords), 512)
        self.pos_embed = nn.Parameter(torch.empty(77, 512))
        self.blocks = nn.ModuleList(vit.Block(512, 8, 4) for _ in range(12))
        for block in self.blocks:
            block.norm1.eps = block.norm2.eps = 1e-5
        self.ln_final = nn.LayerNorm(512)
        self.text_projection = nn.Parameter(torch.empty(512, 512))
        self.visual = nn.ParameterDict({"proj": torch.empty(768, 512)})  # from the ViT's width to the text space

    def tokenize(self, text: str) -> list[int]:
        """Byte-pair encoding: split each word into bytes, then repeatedly merge the adjacent pair of lowest rank."""
        subwords = []
        for word in re.findall(r"'(?:s|t|re|ve|m|ll|d)|[^\W\d_]+|\d|(?:[^\w\s]|_)+", text.lower()):
            parts = [self.byte_to_char[byte] for byte in word.encode(errors="replace")]
            parts[-1] += "</w>"
            while candidates := [(self.ranks[x], i) for i, x in enumerate(pairwise(parts)) if x in self.ranks]:
                _, i = min(candidates)
                parts[i] += parts.pop(i + 1)
            subwords += parts
        return [self.vocabulary[subword] for subword in ("<start>", *subwords[:75], "<end>")]

    def forward(self, texts: Sequence[str]) -> Tensor:
        """Attention is causal, and a text's embedding is the output at its <end> token."""
        tokens = self.tokenize_batch(texts)
        x = self.token_embedding(tokens) + self.pos_embed[: tokens.shape[1]]
        for block in self.blocks:
            q, k, v = block.attn.split(block.norm1(x))
            head_outputs = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.attn.proj(head_outputs.transpose(1, 2).flatten(2))
            hidden = block.mlp.fc1(block.norm2(x))
            x = x + block.mlp.fc2(hidden * torch.sigmoid(1.702 * hidden))  # QuickGELU
        return self.ln_final(x[tokens == self.vocabulary["<end>"]]) @ self.text_projection


def read_bpe_merges(path: Path) -> list[str]:
    _, *merges = path.read_text().splitlines()  # the first line is a header
    check_input(len(merges) == 48_894, f"{path} does not have CLIP's 48,894 merges; delete it to download it again.")
    return merges


def load_clip_text_encoder(checkpoint: Checkpoint) -> ClipTextEncoder:
    """Load it from a detector's checkpoint, or from the tensors beside the ViT in the released file."""
    state = checkpoint.get("state", {}).get("text")
    if not state:
        state = omit_keys(checkpoint.get("rest", {}), ["logit_scale"])
        check_input(state, "--pretrained_weights has CLIP's ViT but not its text encoder; expected clip_vitb16.")
        merges = read_bpe_merges(vit.download_file("clip_merges.txt", CLIP_MERGES_URL, read_bpe_merges))
        state["_extra_state"] = {"merges": merges}
    with torch.device("meta"):  # skips the random initialization
        encoder = ClipTextEncoder(**state["_extra_state"])
    encoder.load_state_dict(state, assign=True)
    return encoder


class FrozenCLIP(FrozenVLM):
    text: ClipTextEncoder

    def compute_region_features(self, backbone: ViT, outputs: BlockOutputs) -> Tensor:
        """CLIP's loss used only the CLS token, so its output patch tokens are poorly localized.

        The last block's value vectors, which CLS averages, are well localized (MaskCLIP, Zhou et al. 2022).
        """
        block = backbone.blocks[-1]
        _, _, values = block.attn.qkv(block.norm1(outputs[-2])).chunk(3, dim=-1)
        return (backbone.norm(block.attn.proj(values)) @ self.text.visual["proj"]).permute(0, 3, 1, 2)


class TiledDetector(Detector):
    """For --cache_features. A frozen ViT works best at its training resolution, so it sees tiles of that size."""

    def forward_backbone(self, images: Tensor, image_sizes: Tensor) -> BlockOutputs:
        """Run a batch of one image as independent tiles, and average the outputs where tiles overlap."""
        backbone = self.backbone
        stride = backbone.spec.stride
        [(w, h)] = (image_sizes / stride).ceil().clamp(max=images.shape[3] // stride).long().tolist()  # without padding

        def split_axis(cell_count: int) -> list[slice]:
            length = min(backbone.spec.default_image_size // stride, cell_count)
            starts = np.linspace(0, cell_count - length, math.ceil(cell_count / length))
            return [slice(start, start + length) for start in map(round, starts)]

        spans = list(product(split_axis(h), split_axis(w)))
        tiles = [images[..., stride * y.start : stride * y.stop, stride * x.start : stride * x.stop] for y, x in spans]
        outputs = torch.stack(forward_windowed_blocks(backbone, torch.cat(tiles), 1, 1), dim=1)
        total = images.new_zeros(len(backbone.blocks), h, w, backbone.dim)
        counts = images.new_zeros(h, w, 1)
        for (y, x), output in zip(spans, outputs, strict=True):  # each output is (blocks, tile h, tile w, D)
            total[:, y, x] += output
            counts[y, x] += 1
        return list((total / counts).split(1))


def compute_context_contrast(z: Callable, boxes: Tensor, logits: Tensor, image_size: Tensor) -> Tensor:
    """Return (R, 1 + C): the probability that a box fits each class better than a box 1.5 times its size does.

    z maps boxes to the VLM's logits, and `logits` is z(boxes). CLIP scores a patch of fur as highly as the whole cat,
    but only the whole cat differs from its surroundings.
    """
    enlarged = boxes + (boxes - boxes.roll(2, dims=1)) / 4  # each corner moves away from the opposite one
    return (logits - z(clip_boxes(enlarged, image_size))).sigmoid()


def build_detector(cfg: DetectorConfig, backbone: ViT, texts: Tensor, vlm: FrozenVLM | None) -> Detector:
    if isinstance(vlm, FrozenCLIP):
        print_rank_zero("This detector uses CLIP's pretraining, not CFM-ViT's.")
    if vlm and cfg.cache_features:
        vlm.frozen = backbone  # it never changes, so no copy and no second pass are needed
    detector_class = TiledDetector if cfg.cache_features else Detector
    return detector_class(cfg, backbone, texts, learn_texts=not vlm)


class FeatureCache:
    """A frozen ViT's feature map of each training image, in fp16. Maps that fit in --cache_gb are computed once."""

    def __init__(self, detector: Detector, dataset: DetectionDataset) -> None:
        self.detector = detector
        self.dataset = dataset
        self.maps: dict[int, Tensor] = {}
        self.free_bytes = detector.cfg.cache_gb * 1e9

    def get_feature_map(self, index: int, device: torch.device) -> Tensor:
        """Return the map (1, channels, h, w) of the whole image, without jitter."""
        if index in self.maps:
            return self.maps[index]
        batch = DetectionBatch(*(x.to(device) for x in self.dataset[torch.tensor([index])]))
        features = self.detector.extract_features(batch)[0].half().cpu()
        if features.nbytes <= self.free_bytes:
            self.free_bytes -= features.nbytes
            self.maps[index] = features
        return features

    def __call__(self, batch: DetectionBatch) -> Tensor:
        """Return maps (B, channels, h, w), flipped, resized and cropped as the batch's images were."""
        image_size, stride = batch.images.shape[3], self.detector.backbone.spec.stride
        n = image_size // stride
        centers = (make_grid_coordinates(n, n).view(1, n, n, 2) + 0.5) * stride / image_size  # from 0 to 1
        maps = []
        for row in batch.crop_parameters:
            index, start, end = row.split([1, 2, 2])
            features = self.get_feature_map(int(index), row.device).to(row)
            h, w = features.shape[2:]
            grid = 2 * start.lerp(end, centers.to(row)) / stride / row.new_tensor([w, h]) - 1  # the map spans [-1, 1]
            maps.append(F.grid_sample(features, grid, align_corners=False))
        return torch.cat(maps)


def save_heads(detector: Detector, class_names: list[str], output: OutputDirectory) -> None:
    """If the ViT is a released one and stayed frozen, write detector.pth, which has only its name and the heads."""
    cfg = detector.cfg
    if cfg.pretrained_weights in vit.PRETRAINED_URLS and not cfg.backbone_lr_ratio:
        state = {key: x.half() for key, x in detector.state_dict().items() if not key.startswith("backbone.")}
        checkpoint = {
            "format": 1,
            "on": cfg.pretrained_weights,
            "spec": asdict(detector.backbone.spec),
            "settings": output.run_config,
            "classes": class_names,
            "state": {"model": state},
        }
        output.save_file("detector.pth", checkpoint)


# ---------------------------------------------------------------------------------------------- B. Masks and AP
# ------------------------------------------------ Masks
# COCO's run-length encoding (RLE) scans a mask in column-major order, and stores the lengths of its runs, zeros first.
# We work with their cumulative sums: a flat array of foreground intervals, [start, end, start, end, ...), in pixels.

njit = numba.njit(cache=vit.NUMBA_CACHE_WRITABLE, nogil=True)


@njit
def decode_rle_string(text: bytes) -> Array:
    """Each character has 5 bits of a count and a continuation bit. From index 3, counts[i] - counts[i-2] is stored."""
    counts = []
    value = shift = 0
    for character in text:
        bits = character - 48
        value |= (bits & 31) << shift
        shift += 5
        if not bits & 32:
            counts.append(value - (1 << shift) if bits & 16 else value)  # the top bit is the sign
            if len(counts) > 3:
                counts[-1] += counts[-3]
            value = shift = 0
    return np.array(counts)


@njit
def encode_rle_string(counts: Array) -> Array:
    text = []
    for i, value in enumerate(counts):
        if i > 2:
            value -= counts[i - 2]
        has_more = True
        while has_more:
            value, bits = divmod(value, 32)
            has_more = value != (-1 if bits & 16 else 0)
            text.append(48 + bits + 32 * has_more)
    return np.array(text, np.uint8)


@njit
def rle_to_intervals(counts: Array, pixel_count: int) -> Array:
    if counts.sum() != pixel_count or counts.min() < 0:
        raise ValueError("its counts must be nonnegative, and sum to the image's area")
    return counts.cumsum()[: len(counts) // 2 * 2]


@njit
def polygon_to_intervals(points: Array, height: int, width: int) -> Array:
    """COCO's exact rasterization: trace each edge on a 5x finer grid, and record where it crosses a column's center."""
    if not np.abs(points[1:] - points[:-1]).sum() + np.abs(points[:1]).sum() / 100 < 1e6:  # bounds the loop below
        raise ValueError("its perimeter must be under 1,000,000 pixels")
    vertices = (5 * points + 0.5).astype(np.int64)
    crossings = []
    for i in range(len(vertices)):
        start, end = vertices[i - 1], vertices[i]
        major_axis = np.abs(end - start).argmax()
        if start[major_axis] > end[major_axis]:  # so that an edge rounds the same way in both directions
            start, end = end, start
        last_x, last_y = x0, y0 = start
        dx, dy = end - start
        step_count = (end - start)[major_axis]
        for t in range(1, step_count + 1):
            x = int(x0 + dx / step_count * t + 0.5)
            y = int(y0 + dy / step_count * t + 0.5)
            column, subpixel = divmod(min(x, last_x), 5)
            if x != last_x and subpixel == 2 and 0 <= column < width:
                row = (min(y, last_y) + 2) // 5
                crossings.append(column * height + min(max(row, 0), height))
            last_x, last_y = x, y
    return np.sort(np.array(crossings))


@njit
def merge_intervals(intervals: Array) -> Array:
    """Merge the intervals that overlap or touch, and drop empty ones."""
    merged = [-1]  # a sentinel end, which no interval touches
    for start, end in intervals.reshape(-1, 2)[intervals[::2].argsort()]:
        if start <= merged[-1]:
            merged[-1] = max(merged[-1], end)
        elif start < end:
            merged += [start, end]
    return np.array(merged[1:])


def annotation_to_intervals(annotation: CocoRecord, image: CocoRecord) -> Array:
    """Parse the mask of an annotation or a detection: polygons, uncompressed RLE or compressed RLE."""
    with wrap_errors(f"The mask of annotation {annotation.get('id')} of {get_file_name(image)} is malformed"):
        mask = annotation.get("segmentation") or [[]]
        height, width = int(image["height"]), int(image["width"])
        if isinstance(mask, list):
            polygons = [polygon_to_intervals(np.array(x, float).reshape(-1, 2), height, width) for x in mask]
            return merge_intervals(np.concatenate(polygons))
        counts = mask["counts"]
        counts = decode_rle_string(counts.encode()) if isinstance(counts, str) else np.fromiter(counts, np.int64)
        if mask["size"] != [height, width]:
            raise ValueError("its size must be the image's [height, width]")
        return rle_to_intervals(counts, height * width)


@njit
def intervals_to_counts(intervals: Array, pixel_count: int) -> Array:
    return np.diff(np.array([0, *intervals[intervals < pixel_count], pixel_count]))


def intervals_to_rle(intervals: Array, height: int, width: int) -> CocoRecord:
    counts = intervals_to_counts(intervals, height * width)
    return {"size": [height, width], "counts": encode_rle_string(counts).tobytes().decode()}


def decode_mask(annotation: CocoRecord, image: CocoRecord) -> Image.Image:
    """Return a mask of the image's size: 255 on the object, and 0 elsewhere."""
    counts = intervals_to_counts(annotation_to_intervals(annotation, image), image["height"] * image["width"])
    pixels = np.resize(np.array([0, 255], np.uint8), len(counts)).repeat(counts)
    return Image.fromarray(pixels.reshape(image["width"], -1).T)


def crop_mask_to_box(annotation: CocoRecord, image: CocoRecord, size: int) -> Image.Image:
    """Crop an annotation's mask to its box, and resize it to size x size."""
    x, y, w, h = annotation["bbox"]
    mask = decode_mask(annotation, image)
    return mask.transform((size, size), Image.Transform.EXTENT, (x, y, x + w, y + h), Image.Resampling.BILINEAR)


def encode_mask(patch: Array, top: int, left: int, height: int, width: int) -> CocoRecord:
    """Return the compressed RLE of a height x width mask that is False outside the boolean array `patch`."""
    columns, rows = np.diff(patch.T, prepend=False, append=False).nonzero()  # the transitions down each column
    return intervals_to_rle(merge_intervals((left + columns) * height + top + rows), height, width)


def xyxy_to_xywh(x1: float, y1: float, x2: float, y2: float) -> list[float]:
    return [x1, y1, x2 - x1, y2 - y1]


def mask_to_annotation(mask: Array) -> CocoRecord:
    """Return an object's COCO box, area and segmentation, from its boolean mask over the whole image."""
    box: Any = Image.fromarray(mask).getbbox()
    return dict(bbox=xyxy_to_xywh(*box), area=int(mask.sum()), segmentation=encode_mask(mask, 0, 0, *mask.shape))


def paste_mask(mask: Array, box: Sequence[float], height: int, width: int) -> CocoRecord:
    """Resize probabilities (m, m) to their box bilinearly, threshold them at 0.5, and return the RLE."""
    m = len(mask)

    def get_weights(start: float, end: float, limit: int) -> Array:  # (pixels, m), from the pixel that contains `start`
        coordinates = (np.arange(int(start), min(end, limit)) + 0.5 - start) / max(end - start, 1e-6) * m
        return np.maximum(1 - abs(coordinates[:, None] - np.arange(0.5, m)), 0).astype(np.float32)

    left, top, right, bottom = box
    patch = get_weights(top, bottom, height) @ mask @ get_weights(left, right, width).T
    return encode_mask(patch >= 0.5, int(top), int(left), height, width)


@njit
def compute_mask_area(intervals: Array) -> int:
    return (intervals[1::2] - intervals[::2]).sum()


@njit
def compute_mask_intersection(a: Array, b: Array) -> int:
    """Return the number of pixels in both masks, given as intervals. Each step consumes the one that ends first."""
    area = 0
    while len(a) and len(b):
        if a[1] > b[1]:
            a, b = b, a
        area += max(a[1] - max(a[0], b[0]), 0)
        a = a[2:]
    return area


# ------------------------------------------------ Average precision
# The rules of the COCO and LVIS evaluators, including how they break ties.

IOU_TYPES = {"box": "bbox", "mask": "segmentation"}  # {prefix of the scores: key in a detection}
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
AREA_RANGES = np.array([[0, 0, 32**2, 96**2], [1e10, 32**2, 96**2, 1e10]])  # min and max of: all, small, medium, large
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, 2


class Annotations(NamedTuple):
    images: Sequence[CocoRecord]  # by ascending id. Each also has its "objects", and its "source" if files are used
    category_ids: dict  # by class name
    base_classes: set[str] = set()  # the other classes are novel
    frequencies: dict = {}  # by category id, in LVIS: "r" for rare, "c" for common, "f" for frequent


def group_by(key: Callable, items: Iterable) -> dict[Any, list]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def get_iou_types(results: CocoResults) -> list[str]:
    """Return those of "box" and "mask" that every detection has."""
    return [iou_type for iou_type, key in IOU_TYPES.items() if all(key in x for x in chain.from_iterable(results))]


def compute_iou_matrix(
    detections: CocoRecords, objects: CocoRecords, is_crowd: Array, image: CocoRecord, iou_type: str
) -> Array:
    """Return the IoU (detections, objects). For a crowd, the denominator is the detection's area, not the union."""
    if iou_type == "box":
        a, b = (np.array([x["bbox"] for x in records], float).reshape(-1, 2, 2) for records in (detections, objects))
        start = np.maximum(a[:, None, 0], b[:, 0])  # a box is [[x, y], [width, height]]
        end = np.minimum(a.sum(axis=1)[:, None], b.sum(axis=1))
        intersection = (end - start).clip(min=0).prod(axis=2)
        areas = [boxes[:, 1].prod(axis=1) for boxes in (a, b)]
    else:
        masks = [[annotation_to_intervals(x, image) for x in records] for records in (detections, objects)]
        intersection = np.array([[compute_mask_intersection(x, y) for y in masks[1]] for x in masks[0]])
        areas = [np.array([*map(compute_mask_area, x)]) for x in masks]
    union = np.add.outer(*areas) - intersection
    return intersection / np.where(is_crowd, areas[0][:, None], union).clip(min=1e-300)


@njit
def match_detections(iou: Array, is_ignored: Array, is_crowd: Array) -> Array:
    """Match each detection, best first, to the unmatched object of highest IoU. Return outcomes (detections, 4, 10).

    The axes are AREA_RANGES and IOU_THRESHOLDS, and is_ignored is (objects, 4). An ignored object is matched only if
    no other qualifies, and a crowd can be matched many times.
    """
    outcomes = np.zeros((len(iou), 4, 10), np.int8)  # FALSE_POSITIVE
    for area_index, iou_index in np.ndindex(4, 10):
        is_matched = np.zeros_like(is_crowd)
        for d in range(len(iou)):
            best, best_key = -1, (False, 0.0)
            for g in range(len(is_crowd)):
                key = not is_ignored[g, area_index], iou[d, g]
                if iou[d, g] >= IOU_THRESHOLDS[iou_index] and not is_matched[g] and key >= best_key:  # last tie wins
                    best, best_key = g, key
            if best >= 0:
                outcomes[d, area_index, iou_index] = IGNORED if is_ignored[best, area_index] else TRUE_POSITIVE
                is_matched[best] = not is_crowd[best]
    return outcomes


@njit
def compute_average_precision(outcomes: Array, object_count: int) -> float:
    """From a class's outcomes by descending score: the mean of the best precision at each recall threshold or above."""
    ranks = np.flatnonzero(outcomes[outcomes != IGNORED] == TRUE_POSITIVE) + 1
    precisions = np.zeros_like(RECALL_THRESHOLDS)
    for hit_count, rank in enumerate(ranks, 1):
        precisions = np.maximum(precisions, hit_count / rank * (hit_count / object_count >= RECALL_THRESHOLDS))
    return precisions.mean()


def compute_area(x: CocoRecord, image: CocoRecord) -> float:
    return math.prod(x["bbox"][2:]) if "bbox" in x else compute_mask_area(annotation_to_intervals(x, image))


def prepare_ground_truth(x: CocoRecord, image: CocoRecord, iou_type: str) -> CocoRecord:
    """Fill in an object's missing area. For mask AP, an object without a mask becomes a crowd that covers its box."""
    has_mask = x.get("segmentation")
    if "area" not in x:  # without "bbox", compute_area measures the mask
        x = x | {"area": compute_area(omit_keys(x, ["bbox"]) if has_mask and "height" in image else x, image)}
    if iou_type == "box" or has_mask:
        return x
    left, top, w, h = x["bbox"]
    polygon = [left, top, left + w, top, left + w, top + h, left, top + h]
    return x | {"segmentation": [polygon], "iscrowd": 1, "ignore": 1}  # LVIS uses "ignore"


def is_outside_area_ranges(areas: list[float]) -> Array:
    """Return a boolean array (len(areas), 4)."""
    column = np.array(areas, float)[:, None]
    return column.clip(*AREA_RANGES) != column


def evaluate_image(
    image: CocoRecord, detections: CocoRecords, iou_type: str, max_detections: int, object_counts: dict
) -> tuple:
    """Return the categories, scores and outcomes of the counted detections.

    Add the image's objects to object_counts, which is {category: the number in each area range}.
    """
    is_lvis = "neg_category_ids" in image
    objects = [prepare_ground_truth(x, image, iou_type) for x in image["objects"]]
    objects_by_category = group_by(itemgetter("category_id"), (x for x in objects if x["area"] > 0 or not is_lvis))
    detections = sorted(detections, key=itemgetter("score"), reverse=True)
    # LVIS limits the detections per image, and COCO those per image and class.
    limit = max(max_detections, 300 if is_lvis else 100)
    groups = [detections] if is_lvis else group_by(itemgetter("category_id"), detections).values()
    kept = [*group[:limit] for group in groups]
    if len(kept) < len(detections) or len(detections) == max_detections < len(objects):
        warn_once("An image has more objects or detections than the limit, which lowers AP; raise --detections.")
    if is_lvis:  # only some classes were annotated in each image
        annotated = {*objects_by_category, *image["neg_category_ids"]}
        kept = [x for x in kept if x["category_id"] in annotated and compute_area(x, image) > 0]

    categories = np.array([x["category_id"] for x in kept], object)  # a file's ids may have any type
    outcomes = np.zeros((len(kept), 4, 10), np.int8)  # FALSE_POSITIVE
    for category, objects in objects_by_category.items():
        is_flagged = np.array([x.get("ignore" if is_lvis else "iscrowd") for x in objects], bool)
        is_crowd = is_flagged & (not is_lvis)
        is_ignored = is_outside_area_ranges([x["area"] for x in objects]) | is_flagged[:, None]
        object_counts[category] += (~is_ignored).sum(axis=0)
        if rows := np.flatnonzero(categories == category).tolist():
            iou = compute_iou_matrix([kept[row] for row in rows], objects, is_crowd, image, iou_type)
            outcomes[rows] = match_detections(iou, is_ignored, is_crowd)

    # A false positive is ignored outside its own area range, and if its class is not exhaustively annotated.
    is_ignored = is_outside_area_ranges([compute_area(x, image) for x in kept])
    for category in image.get("not_exhaustive_category_ids", []):
        is_ignored[categories == category] = True
    outcomes[(outcomes == FALSE_POSITIVE) & is_ignored[..., None]] = IGNORED
    return categories, [x["score"] for x in kept], outcomes


def accumulate_ap(ground_truth: Annotations, results: CocoResults, iou_type: str, max_detections: int) -> Array:
    """Return AP in [0, 1] by category, area range and IoU threshold: (C, 4, 10). It is NaN without any objects."""
    object_counts: Any = Counter()
    evaluations = [
        evaluate_image(*x, iou_type, max_detections, object_counts)
        for x in zip(ground_truth.images, results, strict=True)
    ]
    categories, scores, outcomes = map(np.concatenate, zip(*evaluations, strict=True))
    order = np.argsort(-scores, kind="stable")  # ties are ordered by image, then as listed
    rows_by_category = group_by(categories.item, order)

    table = np.full((len(ground_truth.category_ids), 4, 10), np.nan)
    for i, category in enumerate(ground_truth.category_ids.values()):
        for area_index in np.flatnonzero(object_counts[category]):
            by_threshold = outcomes[rows_by_category[category], area_index].T
            table[i, area_index] = [
                compute_average_precision(x, object_counts[category][area_index]) for x in by_threshold
            ]
    return table


def summarize_ap(ground_truth: Annotations, results: CocoResults, max_detections: int) -> tuple[Metrics, dict]:
    """Return the standard means in percent, and the AP of each class. A score without any objects is None."""

    def to_percent(values: Array) -> float | None:
        return None if np.isnan(values).all() else round(100 * float(np.nanmean(values)), 6)

    images, category_ids, base_classes, frequencies = ground_truth
    is_base = np.array([name in base_classes for name in category_ids])
    frequency = np.array([frequencies.get(x) for x in category_ids.values()])
    scores: Metrics = {}
    by_class: dict = defaultdict(dict)
    for iou_type in get_iou_types(results):
        if iou_type == "mask" and not any(x.get("segmentation") for x in iterate_objects(images)):
            continue
        ap, aps, apm, apl = accumulate_ap(ground_truth, results, iou_type, max_detections).swapaxes(0, 1)  # (C, 10)
        subsets = dict(ap=ap, ap50=ap[:, 0], ap75=ap[:, 5], ap50_base=ap[is_base, 0], ap50_novel=ap[~is_base, 0])
        subsets.update(aps=aps, apm=apm, apl=apl)
        subsets |= {f"ap{group}": ap[frequency == group] for group in "rcf" if frequencies}
        scores |= {f"{iou_type}_{key}": to_percent(values) for key, values in subsets.items()}
        for name, row in zip(category_ids, ap, strict=True):
            by_class[name] |= {f"{iou_type}_ap": to_percent(row), f"{iou_type}_ap50": to_percent(row[0])}
    return scores, by_class


# ---------------------------------------------------------------------------------------------- C. Data
# ------------------------------------------------ Words and class names
# A token that was in no caption keeps its random embedding, and would match images by accident. A word that has such a
# token is out of vocabulary (OOV), and is kept out of every class embedding.


def build_vocabulary(captions: Iterable[str], text_length: int = 64) -> list[str]:
    """Return the words within the first text_length tokens of any caption, the most frequent first."""
    counts = Counter(*split_words(text)[: text_length - 1] for text in captions)
    return [word for word, _ in counts.most_common()]


@cache
def split_class_name(name: str) -> list[str]:
    return split_words(re.sub(r"[_()]", " ", name))  # LVIS has names such as bat_(animal)


def find_oov_words(encoder: TextEncoder, text: str) -> set[str]:
    return {word for word in split_class_name(text) if not encoder.trained_token_ids.issuperset(encoder.tokenize(word))}


def strip_oov_tokens(encoder: TextEncoder, text: str) -> str:
    """Return `text` without its OOV punctuation, or "" if it has any other OOV word."""
    oov = find_oov_words(encoder, text)
    return "" if re.search(r"\w", "".join(oov)) else " ".join(x for x in split_class_name(text) if x not in oov)


def build_prompts(encoder: TextEncoder, name: str) -> list[str]:
    """Insert `name` into the templates without OOV words. If there is none, use the name alone, unless it is OOV."""
    if not (stripped_name := strip_oov_tokens(encoder, name)):
        return []
    prompts = [strip_oov_tokens(encoder, template.replace("{}", name)) for template in encoder.cfg.templates]
    return [prompt for prompt in prompts if prompt] or [stripped_name]


def report_oov_names(encoder: TextEncoder, names: Iterable[str], metadata: dict, consequence: str) -> set[str]:
    """Return the names that have an OOV word. Warn about them, and add those words to metadata["unseen_words"]."""
    oov_names = {name for name in names if not strip_oov_tokens(encoder, name)}
    if oov_names:
        words = find_oov_words(encoder, " ".join(oov_names))
        metadata["unseen_words"] = sorted(words.union(metadata.get("unseen_words", [])))
        warn_once(f"Names with a word that was in no caption: {format_names(sorted(oov_names))}; {consequence}.")
    return oov_names


def split_names(text: str) -> set[str]:
    return {name.strip() for name in text.split(",")} - {""}


def match_class_name(name: str, known_names: list[str]) -> str:
    """Return the known name with the same words, such as "traffic light" for "Traffic_light", or else `name`."""
    matches = (x for x in known_names if split_class_name(x) == split_class_name(name))
    return name if name in known_names else next(matches, name)


def build_label_map(keys: Iterable) -> dict:
    """Number class names or category ids from 1, since label 0 is background."""
    return {key: label for label, key in enumerate(keys, 1)}


def omit_keys(values: dict, keys: Container) -> dict:
    return {key: x for key, x in values.items() if key not in keys}


# ------------------------------------------------ Synthetic scenes
# Captions name all twelve shapes. The detector's training scenes show all twelve too, but the last three get no boxes.

SHAPE_SDFS = vit.SHAPE_SDFS | {
    "square": lambda u, v, r: 0.75 - np.maximum(abs(u), abs(v)),
    "diamond": lambda u, v, r: 0.6 - 0.8 * abs(u) - 0.6 * abs(v),
    "hourglass": lambda u, v, r: np.minimum(0.8 - abs(v), 0.12 + 0.6 * abs(v) - 0.8 * abs(u)),
    "arch": lambda u, v, r: np.minimum(0.85 - v, 0.23 - abs(np.hypot(u, np.minimum(v, 0)) - 0.62)),
    "arrow": lambda u, v, r: np.maximum(
        np.minimum(0.1 - v, 0.75 * (v + 1) - 0.85 * abs(u)), np.minimum(0.28 - abs(u), 0.55 - abs(v - 0.4))
    ),
    "star": lambda u, v, r: (
        0.45 * (1 - r * np.cos(a := np.arccos(np.cos(5 * np.arctan2(u, -v))) / 5)) - 0.89 * r * np.sin(a)
    ),
    "heart": lambda u, v, r: np.maximum(
        0.52 - np.hypot(abs(u) - 0.42, v + 0.33), np.minimum(v + 0.33 - 0.4 * abs(u), 0.63 - 0.72 * abs(u) - 0.69 * v)
    ),
    "crescent": lambda u, v, r: np.minimum(0.95 - r, np.hypot(u, v + 0.55) - 0.75),
}
NOVEL_SHAPES = "star, heart, crescent"
SCENE_VOCABULARY = split_words(  # fixed, so that a word's token does not depend on --scenes
    "a and dotted striped plain hourglass disc heart arrow cross square triangle arch ring star diamond"
    " crescent background"
)
TEST_SCENE_SEEDS = range(2_000_000_000, 2_000_000_400)  # disjoint from the training seeds, range(--scenes)


def draw_scene(seed: int, size: int, max_count: int, count: int | None = None) -> tuple[Array, list]:
    """Return pixels (size, size, 3), and (shape, pattern, mask) of up to max_count objects about 1 / max_count wide."""
    rng = np.random.default_rng([seed, max_count])
    if count is None:
        count = (rng.random() > 0.03) * int(rng.integers(1, max_count + 1))  # 3% of the scenes are empty
    radii = rng.uniform(0.9, 1.3, count) / max_count
    layouts = (1 - radii) * (rng.uniform(-1, 1, (100, count, 2)) @ [1, 1j])  # 100 candidate sets of centers
    separation = abs(layouts[:, None] - layouts[..., None]) / (radii + radii[:, None]) + np.eye(count)
    centers = layouts[separation.min(axis=(1, 2), initial=0.9).argmax()]  # the first to reach 0.9, or else the best
    canvas = vit.Canvas(rng, size, count)
    objects = []
    for center, radius in zip(centers.tolist(), radii.tolist(), strict=True):
        pattern = rng.choice(vit.PATTERNS)
        shape: Any = rng.choice(list(SHAPE_SDFS))
        mask, _ = canvas.draw_shape(SHAPE_SDFS[shape], pattern, center, radius, angle=rng.uniform(-0.3, 0.3))
        objects.append((shape, pattern, mask))
    return canvas.to_array(), objects


def render_scene_image(seed: int, size: int) -> Array:
    return draw_scene(seed, size, max_count=2)[0]


def generate_scene_captions(seed: int) -> list[str]:
    """Return two captions of that image, such as "a dotted ring and a plain star" and "a ring and a star".

    An empty scene is "a background", which trains that word's embedding. Real captions train it far less.
    """
    _, objects = draw_scene(seed, size=1, max_count=2)
    objects.sort(key=itemgetter(0, 1))  # so that the word order carries no information
    phrases = [f"a {pattern} {shape}" for shape, pattern, _ in objects], [f"a {shape}" for shape, *_ in objects]
    return [" and ".join(x) or "a background" for x in phrases]


def generate_scene_annotations(seeds: range, size: int = 96) -> Annotations:
    """Return scenes of up to four objects, as read_annotations would."""
    images = []
    category_ids = build_label_map(SHAPE_SDFS)
    for seed in vit.track_progress(seeds, "Drawing"):
        pixels, objects = draw_scene(seed, size, max_count=4)
        objects = [dict(category_id=category_ids[shape], **mask_to_annotation(mask)) for shape, _, mask in objects]
        images.append(dict(id=seed, file_name=str(seed), width=size, height=size, source=pixels, objects=objects))
    return Annotations(images, category_ids)


# ------------------------------------------------ Captions

CaptionedImages = list[tuple[Any, list[str]]]  # (image source, captions)
FILE_COLUMNS = ["file", "filename", "file_name", "filepath", "path", "image", "image_name"]
CAPTION_COLUMNS = ["text", "description", "comment"]  # accepted if no column is named "caption"
MISSING_IMAGE_MESSAGE = "The image {!r} is listed, but {} has no such file, or several with that name."
FILE_EXTENSION_PATTERN = r"\.[a-zA-Z]\w{1,3}"


def read_lines(path: str) -> list[str]:
    message = f"{path} cannot be read as UTF-8 text, which a spreadsheet saves as 'CSV UTF-8'"
    with wrap_errors(message), open(path, encoding="utf-8-sig") as file:
        return list(file)


def find_columns(lines: list[str]) -> tuple[int, str, int, int, int]:
    """Return the index of the first data line, the delimiter, the file and caption columns, and the column count.

    A table starts at a header that names those two columns, or else at a file name. Earlier lines are titles.
    """
    for i, line in enumerate(lines):
        for delimiter in re.findall("[,;\t|]", line):
            cells = line.rstrip(f"{delimiter} \n").lower().split(delimiter)
            cells = [re.sub("[ -]", "_", cell.strip(' "')) for cell in cells]
            file_headers = [x for x in FILE_COLUMNS if x in cells]
            caption_headers = [x for x in cells if x in (["caption"] if "caption" in cells else CAPTION_COLUMNS)]
            if file_headers and caption_headers:
                if caption_headers == ["comment"]:  # Flickr30k's name, which is ambiguous beside another text column
                    known_headers = "comment", file_headers[0], "id", ""
                    caption_headers += [x for x in cells if x not in known_headers and "number" not in x]
                if len(caption_headers) > 1:
                    raise ValueError(f"the columns {caption_headers} are ambiguous; name exactly one column 'caption'")
                return i + 1, delimiter, cells.index(file_headers[0]), cells.index(caption_headers[0]), len(cells)
            if re.search(f'{FILE_EXTENSION_PATTERN}"? *[{delimiter}]', line):
                return i, delimiter, 0, 1, 2
    raise ValueError("expected a header that names file and caption, or rows such as 'dog.jpg,a dog', in UTF-8")


def read_caption_table(path: str) -> list[tuple[str, str]]:
    """Return (file name, caption) for each row of a delimited table or of a Flickr token file."""
    lines = read_lines(path)
    text = "".join(lines)
    if re.match(r"\s*.+#\d+\t", text):  # a Flickr row is "dog.jpg#0", a tab, and the caption
        wide_rows = re.findall(r"(?m)^.*\t.*\t *\S.*", text)
        check_input(not wide_rows, f"{path} must have 2 columns, but has rows such as {format_names(wide_rows[:1])}.")
        return re.findall(r"(?m)(\S.*?)(?:#\d+\t(.*))?$", text)  # any other row gets an empty caption
    start, delimiter, file_column, caption_column, column_count = find_columns(lines)
    read_rows = partial(csv.reader, lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        rows = list(read_rows(strict=True))
    except csv.Error:
        check_input(delimiter in "\t|", f"{path} is malformed: it has unbalanced quotes.")
        rows = list(read_rows(quoting=csv.QUOTE_NONE))  # with these delimiters, quotes are often literal
    pairs = []
    for row_number, row in enumerate(rows, start + 1):
        cells = [cell.strip() for cell in row] + [""] * column_count
        location = f"Row {row_number} of {path}"
        message = f"{location} has {len(row)} columns, not {column_count}; quote its caption, or add a header."
        check_input(not any(cells[column_count:]), message)
        contains_next_row = re.search(f"\n.*{FILE_EXTENSION_PATTERN}[\n{delimiter}]", "".join(row))
        check_input(not contains_next_row, f"{location} has an unclosed quote.")
        if any(cells):
            pairs.append((cells[file_column], cells[caption_column]))
    return pairs


def read_captions(path: str) -> dict[str, list[str]]:
    """Return {file name: captions} from a COCO file or a table."""
    captions: dict = {}
    with wrap_errors(f"{path} is malformed"):
        if path.lower().endswith(".json"):
            content = read_json(path)
            file_names = {image["id"]: image["file_name"] for image in content["images"]}
            rows = [(file_names[x["image_id"]], x["caption"]) for x in content["annotations"]]
        else:
            rows = read_caption_table(path)
        for name, caption in rows:
            check_input(isinstance(caption, str), f"In {path}, a caption of {name} is {caption}; expected a string.")
            captions.setdefault(name.strip(), []).append(caption.strip())
    return captions


def filter_by_image_list(captions: dict, list_path: str | None) -> dict:
    """Keep the images that the text file list_path names, one per line. Without a file, keep all."""
    if not list_path:
        return captions
    with wrap_errors(f"{list_path} names an image that is not in the caption file"):
        return {name: captions[name] for name in map(str.strip, read_lines(list_path)) if name}


def resolve_image_paths(directory: str, names: Iterable[str]) -> dict[str, str]:
    """Return {name: path} of the files that exist. Windows writes backslashes, and macOS stores é decomposed."""
    paths = {}
    base_names = {}
    for name in names:
        variants = name, unicodedata.normalize("NFD", name), unicodedata.normalize("NFC", name)
        candidates = [Path(directory, variant.replace("\\", "/")) for variant in variants]
        base_names[name] = candidates[-1].name
        if path := next(filter(os.path.isfile, candidates), None):
            paths[name] = str(path)
    if paths:
        return paths

    # No listed path exists, as in Label Studio's exports. So match names and files by their unique base names.
    all_files = filter(os.path.isfile, Path(directory).rglob("*"))
    files = group_by(lambda path: unicodedata.normalize("NFC", path.name), all_files)
    counts = Counter(base_names.values())
    paths = {name: str(files[x][0]) for name, x in base_names.items() if len(files[x]) == counts[x] == 1}
    if paths:
        warn_once(f"None of the listed paths exists in {directory}, so images are matched by their base names.")
    return paths


def filter_valid_captions(directory: str, captions: dict, skipped_files: set, metadata: dict) -> CaptionedImages:
    """Even the published Flickr files have rows without an image or a caption, so up to 5% of rows may be skipped."""
    paths = resolve_image_paths(directory, captions)
    images, errors = [], []
    for name, texts in captions.items():
        valid_texts = [text for text in texts if text and name in paths]
        error = f"{name!r} has an empty caption." if name in paths else MISSING_IMAGE_MESSAGE.format(name, directory)
        errors += [error] * (len(texts) - len(valid_texts))
        if valid_texts:
            images.append((paths[name], valid_texts))
        else:
            skipped_files.add(paths.get(name, name))
    if errors:
        row_count = sum(map(len, captions.values()))
        message = f"{errors[0]} In total, {len(errors):,} of {row_count:,} rows are invalid; the limit is 5%."
        check_input(len(errors) <= row_count / 20, message)
        warn_once(message)
        metadata["caption_rows_skipped"] = metadata.get("caption_rows_skipped", 0) + len(errors)
    return images


def split_caption_dataset(cfg: Any, skipped_files: set, metadata: dict) -> tuple[CaptionedImages, CaptionedImages]:
    """Return (train, val). An image that --val_list names is never trained on."""
    filter_valid = partial(filter_valid_captions, skipped_files=skipped_files, metadata=metadata)
    captions = read_captions(cfg.captions)
    train_captions = filter_by_image_list(captions, cfg.train_list)
    if not (cfg.val_captions or cfg.val_list):
        check_input(not cfg.val_data_path, "--val_data_path requires --val_captions or --val_list.")
        images = filter_valid(cfg.data_path, train_captions)
        return vit.split_train_val(images, vit.find_duplicates(get_sources(images)), max_val_count=1000)
    val_captions = filter_by_image_list(read_captions(cfg.val_captions) if cfg.val_captions else captions, cfg.val_list)
    train = filter_valid(cfg.data_path, train_captions if cfg.val_captions else omit_keys(train_captions, val_captions))
    val = filter_valid(cfg.val_data_path or cfg.data_path, val_captions)
    listed_paths = {os.path.realpath(path) for path, _ in val if cfg.val_list}
    return [x for x in train if os.path.realpath(x[0]) not in listed_paths], val


def get_sources(samples: list) -> list:
    """Return the image source of each (source, target) pair."""
    return [source for source, _ in samples]


def load_caption_dataset(
    cfg: PretrainConfig, skipped_files: set, metadata: dict
) -> tuple[DatasetSplits, Callable, list[str]]:
    """Return the splits, a function from a training index to its captions, and the vocabulary.

    The training split is an ImageDataset whose labels are indices. The validation split is CaptionedImages.
    """
    size = cfg.cache_resolution
    if cfg.captions:
        check_input(cfg.data_path, "--captions requires --data_path.")
        train, val = split_caption_dataset(cfg, skipped_files, metadata)
        message = f"There are {len(train)} training and {len(val)} validation images; expected at least 2 and 1."
        check_input(len(train) > 1 and val, message)
        fingerprint = [(Path(path).name, texts) for path, texts in train + val]
        val = filter_readable(val, get_sources(val), skipped_files)
        sources, captions = zip(*train, strict=True)
        get_captions: Callable = captions.__getitem__
        words = build_vocabulary(chain(*captions), cfg.text_length)
        files = list(sources), get_sources(val)
        description = f"{cfg.captions}, whose first caption is {captions[0][0][:100]!r}"
    else:  # a training scene is drawn and captioned on first use
        has_files = cfg.data_path or cfg.val_data_path or cfg.val_captions or cfg.train_list or cfg.val_list
        check_input(not has_files, "--data_path, --train_list and the --val_* flags require --captions.")
        sources = tuple(partial(render_scene_image, seed, size) for seed in range(cfg.scenes))
        val = [(partial(render_scene_image, x, size), generate_scene_captions(x)[:1]) for x in TEST_SCENE_SEEDS]
        get_captions, words = cache(generate_scene_captions), SCENE_VOCABULARY
        fingerprint, files, description = [], ([], []), "demo scenes"
    dataset = ImageDataset([(x, i) for i, x in enumerate(sources)], size, cfg.cache_gb, is_train=True)
    summary = f"{len(sources):,} to train on, {len(val):,} held out ({description})"
    return DatasetSplits(dataset, val, [], summary, repr((fingerprint,)).encode(), files), get_captions, words


def load_zero_shot_dataset(
    cfg: PretrainConfig, encoder: TextEncoder, skipped_files: set, metadata: dict
) -> tuple[ImageDataset, list[str]]:
    """Return labeled images and their class names: class directories (val, if split), or single synthetic shapes."""
    samples = []
    if cfg.zero_shot_path:
        train, val, summary = vit.read_image_directory(Path(cfg.zero_shot_path))
        print_rank_zero(f"Zero-shot {summary}")
        samples = filter_readable(val or train, get_sources(val or train), skipped_files)
        skipped_files.update(path for path, name in samples if not name)  # outside the class directories
        class_names = {name for _, name in samples if name}
        class_names -= report_oov_names(encoder, class_names, metadata, "zero-shot accuracy excludes them")
        check_input(len(class_names) > 1, "--zero_shot_path must have 2 or more classes whose words are in captions.")
        samples = [(path, name) for path, name in samples if name in class_names]
    elif not cfg.data_path:
        for seed in TEST_SCENE_SEEDS:
            pixels, [(shape, *_)] = draw_scene(seed, cfg.cache_resolution, max_count=2, count=1)
            samples.append((pixels, shape))
    names = sorted({name for _, name in samples})
    return ImageDataset([(x, names.index(name)) for x, name in samples], cfg.cache_resolution, cfg.cache_gb), names


# ------------------------------------------------ COCO and LVIS files

OV_COCO_BASE = """person, bicycle, car, motorcycle, train, truck, boat, bench, bird, horse, sheep, bear, zebra, giraffe,
backpack, handbag, suitcase, frisbee, skis, kite, surfboard, bottle, fork, spoon, bowl, banana, apple, sandwich, orange,
broccoli, carrot, pizza, donut, chair, bed, toilet, tv, laptop, mouse, remote, microwave, oven, toaster, refrigerator,
book, clock, vase, toothbrush"""
OV_COCO_NOVEL = """airplane, bus, cat, dog, cow, elephant, umbrella, tie, snowboard, skateboard, cup, knife, cake,
couch, keyboard, sink, scissors"""
CROWD_HINT = "if they are single objects, add --crowds_as_objects true"
LVIS_CATEGORY_ID_KEYS = ["neg_category_ids", "not_exhaustive_category_ids"]


def serialize_item(item: Any) -> bytes:
    return zlib.compress(pickle.dumps(item), level=1)


class SerializedList(Sequence):
    """A read-only list of compressed items in one buffer, which forked DataLoader workers share.

    As Python objects, LVIS's annotations take 6 GB, and reference counting would copy them into each worker.
    """

    def __init__(self, serialized_items: Iterable[bytes]) -> None:
        chunks = list(serialized_items)
        self.buffer = b"".join(chunks)
        self.offsets = np.cumsum([0, *map(len, chunks)])[:-1]

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: Any) -> Any:
        # zlib stops at the end of the item. Only bytes from serialize_item are unpickled, never a file.
        return pickle.loads(zlib.decompress(memoryview(self.buffer)[self.offsets[index] :]))


def iterate_objects(images: Iterable[CocoRecord]) -> Iterator[CocoRecord]:
    return (*image["objects"] for image in images)


def get_file_name(image: CocoRecord) -> str:
    """LVIS has only a URL, which ends in the image's directory and file name."""
    return image.get("file_name") or "/".join(image.get("coco_url", f"image {image['id']}").split("/")[-2:])


def get_image_sources(images: Iterable[CocoRecord]) -> list:
    return [image["source"] for image in images]


def validate_annotation(x: CocoRecord, images: dict, category_ids: Container, location: str) -> str:
    """Check an object, or a detection, which may have only a mask. Return `location` with the image's file name."""
    check_input(x["image_id"] in images, f"{location} has the unlisted image_id {x['image_id']!r}.")
    location += f" of {get_file_name(images[x['image_id']])}"
    message = f"{location} has category_id {x['category_id']!r}, which is unlisted or has the same name as another."
    check_input(x["category_id"] in category_ids, message)
    if "bbox" in x or "segmentation" not in x:
        box: Any = x.get("bbox")
        is_numeric = isinstance(box, list) and len(box) == 4 and set(map(type, box)) <= {int, float}
        is_valid = is_numeric and math.isfinite(sum(box)) and min(box[2:]) >= 0
        check_input(is_valid, f"{location} has bbox {box}; expected [x, y, width, height] with nonnegative sizes.")
    return location


def drop_null_fields(record: CocoRecord) -> CocoRecord:
    """Labeling tools write a missing value as null, or as a polygon with fewer than three vertices."""
    if isinstance(polygons := record.get("segmentation"), list):  # annotation_to_intervals rejects a non-list polygon
        kept = [x for x in polygons if not isinstance(x, list) or len(x) >= 6 or np.size(x) >= 6]
        record = record | {"segmentation": kept}
    return {key: x for key, x in record.items() if x is not None}


def read_oriented_size(path: str | Path) -> tuple[int, int]:
    """Return the width and height after EXIF rotation, as from vit.open_image. A JPEG is not decoded."""
    with vit.open_image_file(path) as image:
        if image.format != "JPEG":
            image.load()
        return image.size[::-1] if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else image.size


def attach_image_file(image: CocoRecord, path: str) -> None:
    """Set the record's "source", and check or fill in its size."""
    image["source"] = path
    if size := vit.try_load_image(path, set(), read_oriented_size):  # an unreadable file is recorded when it is used
        stated_size = image.get("width") or size[0], image.get("height") or size[1]
        check_input(size == stated_size, f"{path} is {size} px after EXIF rotation, but is annotated as {stated_size}.")
        image["width"], image["height"] = size


def check_box_format(images: Iterable[CocoRecord], path: str) -> None:
    """Reject normalized boxes and corner pairs, which would parse as COCO boxes and train a useless detector."""
    rows = [[*x["bbox"], image.get("width", math.inf)] for image in images for x in image["objects"]]
    x, y, w, h, width = np.array(rows, float).reshape(-1, 5).T
    check_input(not 0 < np.max([x, y, w, h], initial=0) < 1.5, f"The boxes in {path} must be in pixels.")
    is_xyxy = ((x <= w) & (y <= h) & (w <= 1.1 * width)).all() and (x + w > 1.1 * width).any()
    check_input(not is_xyxy, f"The boxes in {path} look like [x1, y1, x2, y2], but must be [x, y, width, height].")


def read_annotations(path: str, directory: str | None, crowds_as_objects: bool = False) -> Annotations:
    """Read a COCO or LVIS file. If `directory` is given, it must contain every image."""
    # Polygons repeat the same few coordinates. With one Python object per distinct value, LVIS takes 4 GB less.
    content = read_json(path, parse_float=lru_cache(2**17)(float))
    with wrap_errors(f"{path} is malformed"):
        images = {}
        paths = resolve_image_paths(directory, map(get_file_name, content["images"])) if directory else {}
        for image in sorted(map(drop_null_fields, content["images"]), key=itemgetter("id")):
            image |= {key: set(image[key]) for key in LVIS_CATEGORY_ID_KEYS if key in image} | {"objects": []}
            images[image["id"]] = image
            if directory:
                name = get_file_name(image)
                check_input(name in paths, MISSING_IMAGE_MESSAGE.format(name, directory))
                attach_image_file(image, paths[name])
        # Some tools start with an unused category that has a real one's name, so the higher id wins.
        category_ids = {x["name"].strip(): x["id"] for x in sorted(content["categories"], key=itemgetter("id"))}
        id_set = set(category_ids.values())
        check_input(images and id_set, f"{path} lists no images, or no categories.")
        has_unique_ids = len(images) == len(content["images"]) and len(id_set) == len(category_ids)
        check_input(has_unique_ids, f"Two images or two categories in {path} have the same id.")

        for number, x in enumerate(map(drop_null_fields, content["annotations"]), 1):
            location = validate_annotation(x, images, id_set, f"In {path}, annotation {x.get('id', f'#{number}')}")
            is_crowd = x.get("iscrowd", 0)
            check_input(is_crowd in (0, 1), f"{location} has iscrowd {is_crowd!r}; expected 0 or 1.")
            check_input(math.isfinite(x.get("area", 0)), f"{location} has an area that is not finite.")
            left, top, w, h = box = x["bbox"]
            image = images[x["image_id"]]
            is_inside = -w <= left <= image.get("width", left) and -h <= top <= image.get("height", top)
            check_input(is_inside, f"{location} has bbox {box}, which is outside its image.")
            if directory and "width" in image and x.get("segmentation"):
                # RLE takes far less memory than a polygon, and a malformed mask fails now instead of hours into a run.
                intervals = annotation_to_intervals(x, image)
                x["segmentation"] = intervals_to_rle(intervals, int(image["height"]), int(image["width"]))
            x["iscrowd"] = is_crowd and not crowds_as_objects
            image["objects"].append(x)
        check_box_format(images.values(), path)
        crowd_flags = {x["iscrowd"] for x in iterate_objects(images.values())}
        check_input(crowd_flags != {True}, f"Every object in {path} has iscrowd 1, so none would count; {CROWD_HINT}.")
    frequencies = {x["id"]: str(x["frequency"]) for x in content["categories"] if x.get("frequency")}
    return Annotations(list(images.values()), category_ids, frequencies=frequencies)


def format_crowd_count(images: Iterable[CocoRecord]) -> str:
    crowd_count = sum(x.get("iscrowd", 0) for x in iterate_objects(images))
    return f"; {crowd_count:,} crowds, which do not count ({CROWD_HINT})" if crowd_count else ""


def filter_readable_images(ground_truth: Annotations, skipped_files: set) -> Annotations:
    """Drop the images that cannot be decoded, and serialize the rest to save memory."""
    images = filter_readable(ground_truth.images, get_image_sources(ground_truth.images), skipped_files)
    return ground_truth._replace(images=SerializedList(map(serialize_item, images)))


def read_results(path: str, ground_truth: Annotations) -> dict[Any, CocoRecords]:
    """Read a file of COCO results, and return the detections by image id."""
    detections = read_json(path, list)
    images = {x["id"]: x for x in ground_truth.images}
    category_ids = set(ground_truth.category_ids.values())
    with wrap_errors(f"A detection in {path} is malformed"):
        for number, x in enumerate(detections, 1):
            location = validate_annotation(x, images, category_ids, f"In {path}, detection {number}")
            check_input(math.isfinite(x["score"]), f"{location} has a score that is not finite.")
    check_input(get_iou_types([detections]), f"In {path}, either all detections need a bbox, or all a segmentation.")
    return group_by(itemgetter("image_id"), detections)


def encode_results_json(results: CocoResults) -> Iterator[str]:
    """Yield one JSON array of all detections in chunks, since for LVIS the whole string would take gigabytes."""
    yield "["
    for i, detections in enumerate(filter(None, results)):
        yield (", " if i else "") + json.dumps(detections)[1:-1]  # without its own brackets
    yield "]"


def align_class_names(ground_truth: Annotations, known_names: Iterable[str]) -> Annotations:
    """Rename classes to the spelling in known_names, so that a base class is not mistaken for a novel one."""
    category_ids = ground_truth.category_ids
    unmatched_names = [name for name in known_names if name not in category_ids]
    renamed = {match_class_name(name, unmatched_names): x for name, x in category_ids.items()}
    return ground_truth._replace(category_ids=renamed) if len(renamed) == len(category_ids) else ground_truth


def split_base_novel(ground_truth: Annotations, novel: str | None, other_names: Iterable[str] = ()) -> Annotations:
    """Mark every class as base, except those that --novel selects. It may also name other_names, which are ignored."""
    images, category_ids, _, frequencies = ground_truth
    names = set(category_ids)
    if novel == "ov-coco":  # the benchmark drops 15 of the 80 classes, and 164 of 5,000 images that show no other
        base_classes = split_names(OV_COCO_BASE)
        check_input(base_classes <= names, f"--novel ov-coco requires {format_names(sorted(base_classes - names))}.")
        category_ids = omit_keys(category_ids, names - base_classes - split_names(OV_COCO_NOVEL))
        images = [image for image in images if any(x["category_id"] in category_ids.values() for x in image["objects"])]
        check_input(images, "--novel ov-coco leaves no image, since none has one of its 65 classes.")
        return Annotations(images, category_ids, base_classes, frequencies)
    if novel == "ov-lvis":
        check_input(frequencies, "--novel ov-lvis requires annotations whose categories have a frequency.")
        novel_names = {name for name in names if frequencies.get(category_ids[name]) == "r"}
    else:
        novel_names = names if novel == "all" else split_names(novel or "")
    unknown = novel_names.difference(names, other_names)
    check_input(not unknown, f"--novel has {format_names(sorted(unknown))}, which the annotations do not list.")
    return ground_truth._replace(base_classes=names - novel_names)


# ------------------------------------------------ The detection dataset


def apply_large_scale_jitter(
    image: Image.Image, size: int, scale: float, shift: Array
) -> tuple[Image.Image, Array, Array]:
    """Resize the image's longer side to scale·size pixels, then crop it to at most size x size.

    `shift` positions the crop, from 0 to 1 in x and y. Return the crop, the size before cropping, and its corner.
    """
    original_size = np.array(image.size)
    scaled_size = (original_size * scale * size / original_size.max()).round().clip(min=1)
    zoom = scaled_size / original_size
    crop_size = scaled_size.clip(max=size)
    corner = ((scaled_size - crop_size) * shift).round()
    box: Any = (*corner / zoom, *np.minimum((corner + crop_size) / zoom, original_size))
    return image.resize(crop_size.astype(int).tolist(), Image.Resampling.BILINEAR, box), scaled_size, corner


def get_seeded_indices(schedule: vit.Schedule, step: int) -> Tensor:
    """Return (B, 2): each sample's index and augmentation seed, so that any DataLoader worker gives the same batch."""
    seeds = np.random.default_rng([schedule.cfg.seed, step, 0, 2]).integers(2**62, size=schedule.global_batch_size)
    return torch.column_stack([schedule.get_batch_indices(step), torch.from_numpy(seeds)])


class DetectionDataset(ImageDataset):
    """Maps indices (B,) to a DetectionBatch. With a second column of seeds, (B, 2), it flips and jitters the images.

    label_map is {category id: label}. Objects of other categories are dropped, and so are crowds. For
    inference, the records must have passed vit.filter_readable, since an unreadable image is replaced by another.
    """

    def __init__(self, records: Sequence[CocoRecord], label_map: dict, cfg: DetectorConfig) -> None:
        super().__init__([(record["source"], 0) for record in records], cfg.image_size, is_train=True)
        self.records = records
        self.label_map = label_map
        self.cfg = cfg

    def __getitem__(self, indices: Tensor) -> Any:
        samples = [self.load_arrays(i, *row) for i, row in enumerate(indices.view(len(indices), -1).tolist())]
        return DetectionBatch(*(torch.from_numpy(np.concatenate(column)) for column in zip(*samples, strict=True)))

    def load_arrays(self, batch_index: int, index: int, seed: int | None = None) -> list[Array]:
        """Return the fields of a DetectionBatch for one image. Until the end, boxes are pairs of points, (G, 2, 2)."""
        cfg, size = self.cfg, self.resolution
        index, image = self.open_with_fallback(index, math.ceil(size * max(*cfg.jitter_scale, 1)))
        record = self.records[index]
        objects = [x for x in record["objects"] if x["category_id"] in self.label_map and not x.get("iscrowd")]
        labels = np.array([self.label_map[x["category_id"]] for x in objects], np.int64)
        boxes = np.array([x["bbox"] for x in objects], float).reshape(-1, 2, 2).cumsum(axis=1)
        boxes /= record["width"], record["height"]  # from 0 to 1, since a JPEG may be decoded at a smaller size
        m = 8 * cfg.mask_pool  # four times the resolution of the predicted masks
        masks = np.array([crop_mask_to_box(x, record, m) for x in objects], np.uint8).reshape(-1, 1, m, m)

        rng = np.random.default_rng(seed)
        if is_flipped := seed is not None and rng.random() < 0.5:
            image = ImageOps.mirror(image)
            masks = masks[..., ::-1]
            boxes[..., 0] = 1 - boxes[:, ::-1, 0]
        scale = 1 if seed is None else rng.uniform(*cfg.jitter_scale)  # at 1, the whole image just fits
        crop, scaled_size, corner = apply_large_scale_jitter(image, size, scale, rng.random(2))
        crop_box = np.array([corner, corner + size]) / scale  # in the image at scale 1
        if is_flipped:
            crop_box[:, 0] = size * image.width / max(image.size) - crop_box[:, 0]
        square = Image.new("RGB", (size, size), vit.BACKGROUND_COLOR)
        square.paste(crop)

        unclipped = (boxes * scaled_size - corner).astype(np.float32).reshape(-1, 4)
        image_size = np.array([crop.size], np.float32)
        boxes = unclipped.clip(0, np.tile(image_size, 2))
        is_visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)  # the crop may exclude an object entirely
        per_object = [x[is_visible] for x in (np.full_like(labels, batch_index), labels, boxes, unclipped, masks)]
        crop_parameters = np.array([[index, *crop_box.flat]], np.float32)
        return [np.asarray(square).transpose(2, 0, 1)[None], image_size, *per_object, crop_parameters]


def read_detection_splits(cfg: DetectorConfig) -> tuple[DatasetSplits, dict, bool, int]:
    """Return the splits; {base category id: label}; whether any object has a mask; a checksum of the objects' classes.

    The training split is a list of image records, and the validation split is Annotations.
    """
    novel = cfg.novel
    if not cfg.annotations:
        has_files = cfg.data_path or cfg.val_data_path or cfg.val_annotations
        check_input(not has_files, "--data_path, --val_data_path and --val_annotations require --annotations.")
        train, val = map(generate_scene_annotations, [range(cfg.scenes), TEST_SCENE_SEEDS])
        novel = novel or NOVEL_SHAPES
    else:
        check_input(cfg.data_path, "--annotations requires --data_path.")
        train = read_annotations(cfg.annotations, cfg.data_path, cfg.crowds_as_objects)
        if cfg.val_annotations:
            val = read_annotations(cfg.val_annotations, cfg.val_data_path or cfg.data_path, cfg.crowds_as_objects)
            val = align_class_names(val, train.category_ids)
        else:
            check_input(not cfg.val_data_path, "--val_data_path requires --val_annotations.")
            check_input(train.images[1:], f"{cfg.annotations} lists 1 image; expected more, or --val_annotations.")
            group_ids = vit.find_duplicates(get_image_sources(train.images))
            train, val = (train._replace(images=x) for x in vit.split_train_val(list(train.images), group_ids, 1000))
    images = train.images  # --novel ov-coco drops only validation images
    file_names = [image.get("file_name", image["id"]) for image in chain(images, val.images)]
    train = split_base_novel(train, novel, val.category_ids)
    val = split_base_novel(val, novel, train.category_ids)

    # A class is a base class only if it has a box to train on.
    names_by_id = {train.category_ids[name]: name for name in train.base_classes}
    objects = [x for x in iterate_objects(images) if x["category_id"] in names_by_id and not x.get("iscrowd")]
    valid_objects = [x for x in objects if min(x["bbox"][2:]) > 0]
    object_names = [names_by_id[x["category_id"]] for x in valid_objects]
    class_names = sorted(set(object_names))
    check_input(class_names, f"With --novel {novel}, no base class has a box to train on.")
    label_map = build_label_map(train.category_ids[name] for name in class_names)

    mask_count = sum(bool(x.get("segmentation")) for x in valid_objects)
    summary = (
        f"{len(images):,} to train on, with {len(valid_objects):,} boxes and {mask_count:,} masks"
        f"{format_crowd_count(images)}; "
        f"{len(val.images):,} held out ({cfg.val_annotations or cfg.annotations or 'demo scenes'}); "
        f"{len(class_names):,} base classes and {len(val.category_ids.keys() - class_names):,} novel ones; "
        f"{len(names_by_id) - len(class_names):,} classes have no box to train on; "
        f"{len(objects) - len(valid_objects):,} boxes skipped for having no area"
    )
    fingerprint = repr((file_names, class_names, [x["bbox"] for x in valid_objects])).encode()
    skipped_files: set = set()
    val = filter_readable_images(val._replace(base_classes=val.category_ids.keys() & class_names), skipped_files)
    data = DatasetSplits(images, val, class_names, summary, fingerprint, skipped_files=skipped_files)
    if cfg.annotations:  # synthetic scenes have no files, and are too small to be worth serializing
        files = get_image_sources(images), get_image_sources(val.images)
        data = data._replace(train=SerializedList(map(serialize_item, images)), files=files)
    return data, label_map, mask_count > 0, zlib.crc32(repr(object_names).encode())


def list_image_records(root: Path, skipped_files: set) -> CocoRecords:
    """Return a COCO image record for the file `root`, or for each readable image under the directory `root`."""
    paths, skipped = vit.list_images(root)
    print_rank_zero(f"Files skipped: {skipped}")
    images = []
    for image_id, path in enumerate(filter_readable(paths, paths, skipped_files), 1):
        name = Path(path).relative_to(root if root.is_dir() else root.parent).as_posix()
        images.append(dict(id=image_id, file_name=name, objects=[]))
        attach_image_file(images[-1], path)
    return images


# ---------------------------------------------------------------------------------------------- D. Inference
# ------------------------------------------------ Retrieval and zero-shot classification


def compute_recall_at_k(images: Tensor, texts: Tensor, pairs: list[tuple[int, int]]) -> Metrics:
    """Return how often a matching text is among an image's K nearest, and the reverse. `pairs` are (image, text)."""
    matches = set(pairs)
    nearest_texts = find_nearest_neighbors(texts, images, 10)[1].tolist()
    nearest_images = find_nearest_neighbors(images, texts, 10)[1].tolist()
    hits = {
        "i2t": torch.tensor([[(image, text) in matches for text in row] for image, row in enumerate(nearest_texts)]),
        "t2i": torch.tensor([[(image, text) in matches for image in nearest_images[text]] for _, text in pairs]),
    }
    return {f"{key}_r{k}": vit.compute_percentage(x[:, :k].any(dim=1)) for key, x in hits.items() for k in (1, 5, 10)}


def build_retrieval_evaluator(
    model: CFMViT, data: DatasetSplits, runtime: Runtime, output: OutputDirectory
) -> tuple[Callable, float]:
    """Return evaluate(step), which uses all patches and position embeddings, and its cost in training pairs."""
    cfg = model.cfg
    images = ImageDataset([(x, 0) for x, _ in data.val], cfg.cache_resolution, cfg.cache_gb - data.train.size_gb)
    text_ids: dict = {}  # a caption that several images share is one text, which matches all of them
    pairs = [(i, text_ids.setdefault(x, len(text_ids))) for i, (_, captions) in enumerate(data.val) for x in captions]
    texts = list(text_ids)
    zero_shot_images, class_names = load_zero_shot_dataset(cfg, model.text, output.skipped_files, output.metadata)
    if cfg.zero_shot_path:
        output.report_train_overlap("zero_shot", data.files[0], zero_shot_images.sources)

    def embed_images(batch: vit.ImageBatch) -> Tensor:
        return model.backbone(vit.normalize(vit.center_crop(batch, cfg.image_size, 1)))

    def evaluate(step: int) -> Metrics:
        v, _ = runtime.run_inference(embed_images, images)  # v and t are image and text embeddings, as in info_nce
        t = torch.cat([model.text(chunk).cpu() for chunk in batched(texts, 256, strict=False)])
        scores = compute_recall_at_k(v, t, pairs)

        _, nearest = find_nearest_neighbors(v, t[:6], k=6)  # the figure has a row of images for each of six texts
        tiles = []
        for text, row in zip(vit.to_ascii_labels(texts[:6], output), nearest, strict=True):
            tiles += [("" if i else text, vit.open_image(images.sources[x], 160)) for i, x in enumerate(row)]
        output.save_file("retrieval.png", vit.draw_image_grid(tiles, nearest.shape[1], height=160))

        if class_names:  # zero-shot: predict the class whose text embedding is nearest
            v, labels = runtime.run_inference(embed_images, zero_shot_images)
            predictions = (v @ model.text.embed_class_names(class_names).cpu().T).argmax(dim=1)
            scores["zero_shot_top1"] = vit.report_class_accuracy(output, predictions, labels, class_names)
        return scores

    return evaluate, (len(images) + len(texts) + len(zero_shot_images)) / 4  # training on a pair costs 4 such passes


# ------------------------------------------------ Detection


class DetectorBundle(NamedTuple):
    """A trained detector and what inference needs with it."""

    detector: Detector
    vlm: FrozenVLM | None
    base_classes: list[str]  # the classes that it was trained on
    synonyms: dict = {}  # {requested name: the base class with the same meaning}


def load_vlm(checkpoint: Checkpoint, backbone: ViT, device: torch.device) -> FrozenVLM | None:
    """Return the pretrained encoders, if a checkpoint of either stage has them. `backbone` is that checkpoint's."""
    state = checkpoint.get("state", {})
    if is_clip(checkpoint):
        vlm: FrozenVLM = FrozenCLIP(backbone, load_clip_text_encoder(checkpoint))
    elif "text" in state:
        extra = state["text"]["_extra_state"]
        vlm = FrozenVLM(backbone, TextEncoder(TextEncoderConfig(**extra["settings"]), extra["words"], backbone.dim))
        vlm.text.load_state_dict(state["text"])
    else:
        return None
    if "frozen" in state:  # `backbone` has been fine-tuned
        vlm.frozen.load_state_dict(state["frozen"])
    return vlm.to(device)


def load_detector(checkpoint: Checkpoint, cfg: InferenceConfig, device: torch.device) -> DetectorBundle:
    """Load the detector from a checkpoint of `finetune`, with the inference flags of `cfg`."""
    state = checkpoint.get("state", {}).get("model", {})
    message = f"--pretrained_weights is {checkpoint.get('path')}; expected a run of `finetune`, with detector heads."
    check_input("heads.text_embed" in state, message)
    flags = get_saved_flags(DetectorConfig, checkpoint) | select_flags(InferenceConfig, vars(cfg))
    backbone = vit.load_backbone(checkpoint)
    vlm = load_vlm(checkpoint, backbone, device)
    detector = build_detector(DetectorConfig(**flags), backbone, state["heads.text_embed"].float(), vlm)
    detector.load_state_dict(backbone.state_dict(prefix="backbone.") | state)  # detector.pth has only the heads
    return DetectorBundle(detector.to(device).eval(), vlm, checkpoint["classes"])


def build_class_embeddings(
    bundle: DetectorBundle, ground_truth: Annotations, metadata: dict
) -> tuple[ClassEmbeddings, list]:
    """Embed the classes of ground_truth and its base classes. Also return the category id of each target label."""
    detector, vlm, base_classes, synonyms = bundle
    cfg, category_ids = detector.cfg, ground_truth.category_ids
    names = base_classes
    p_texts = z_texts = detector.heads.text_embed
    if vlm:
        oov_names = report_oov_names(vlm.text, category_ids.keys() - base_classes, metadata, "they cannot be detected")
        names = sorted({*category_ids, *ground_truth.base_classes} - oov_names)  # sorted, so their order has no effect
        background, *trained_texts = p_texts  # the heads keep the embeddings that they were trained on
        embeddings = dict(zip(base_classes, trained_texts, strict=True))
        embeddings |= {name: vlm.text.embed_class_names([name])[0] for name in names if name not in embeddings}
        p_texts = torch.stack([background, *(embeddings[synonyms.get(name, name)] for name in names)])
        z_texts = torch.stack([background, *(embeddings[name] for name in names)])
        z_texts[[not strip_oov_tokens(vlm.text, name) for name in (cfg.background_name, *names)]] = 0
    weights = p_texts.new_tensor([0, *(cfg.alpha if name in ground_truth.base_classes else cfg.beta for name in names)])
    weights *= z_texts.any(dim=1)  # the VLM's score has no weight for an OOV name
    targets = {label: category_ids[name] for label, name in enumerate(names, 1) if name in category_ids}
    check_input(targets, f"The detector can find none of these classes; it knows {format_names(base_classes)}.")
    return ClassEmbeddings(p_texts, z_texts, weights, list(targets)), list(targets.values())


def to_coco_results(
    detections: Detections, image_size: Tensor, image: CocoRecord, category_ids: list, with_masks: bool
) -> CocoRecords:
    """Convert the detections in an image that was resized to image_size to COCO results in its original pixels."""
    height, width = image["height"], image["width"]
    boxes, scores, labels, masks, _ = detections
    boxes = boxes * (image_size.new_tensor([width, height]) / image_size).tile(2)
    results = []
    for box, score, label, mask in zip(boxes.tolist(), scores.tolist(), labels.tolist(), masks.cpu(), strict=True):
        result = dict(image_id=image["id"], category_id=category_ids[label], bbox=xyxy_to_xywh(*box), score=score)
        if with_masks:
            result["segmentation"] = paste_mask(mask.numpy(), box, height, width)
        results.append(result)
    return results


def compute_region_accuracy(pairs: list[tuple[int, int]]) -> Metrics:
    """From (label, the VLM's prediction) of each ground-truth box, return the mean of the per-class accuracies."""
    hits = defaultdict(list)
    for label, prediction in pairs:
        hits[label].append(prediction == label)
    return {"region_top1": round(100 * fmean(map(fmean, hits.values())), 2)} if pairs else {}


def predict_dataset(
    bundle: DetectorBundle, ground_truth: Annotations, runtime: Runtime, metadata: dict
) -> tuple[CocoResults, Metrics]:
    """Collective: return each image's COCO results on rank 0, and region_top1 if there are a VLM and boxes."""
    detector, vlm, *_ = bundle
    cfg, images = detector.cfg, ground_truth.images
    classes, category_ids = build_class_embeddings(bundle, ground_truth, metadata)
    dataset = DetectionDataset(images, {x: i for i, x in enumerate(category_ids) if vlm}, cfg)
    batch_size = 1 if cfg.cache_features else math.ceil(256 / cfg.image_size) ** 2  # only small images are batched
    shard = vit.shard_batches(torch.arange(len(images)), batch_size)
    rescore = compute_context_contrast if cfg.vlm_surroundings else None
    has_masks = bool(detector.knows_masks)
    chunks = []
    pairs: list = []
    progress = vit.track_progress(shard, "Detecting")
    for indices, batch in zip(progress, runtime.iterate_batches(dataset, shard), strict=True):
        with runtime.autocast():
            detections = list(detector.detect_objects(batch, classes, vlm, rescore))
        for i, x, size in zip(indices, detections, batch.image_sizes, strict=True):
            chunks.append(serialize_item(to_coco_results(x, size, images[i], category_ids, has_masks)))
        pairs += zip(batch.labels.tolist(), [*x.ground_truth_box_predictions for x in detections], strict=True)
    results = SerializedList(vit.all_gather_list(chunks, rank_zero_only=True))
    return results, compute_region_accuracy(vit.all_gather_list(pairs))


def evaluate_detector(
    bundle: DetectorBundle,
    ground_truth: Annotations,
    runtime: Runtime,
    output: OutputDirectory,
    save_json: bool = False,
) -> Metrics:
    """Collective: return the scores on rank 0, and draw the first 12 images in detections.png."""
    cfg = bundle.detector.cfg
    results, region_scores = predict_dataset(bundle, ground_truth, runtime, output.metadata)
    if vit.RANK > 0:
        return {}
    tiles = [("", image) for image in islice(draw_detections(ground_truth, results, cfg.threshold, output), 12)]
    output.save_file("detections.png", vit.draw_image_grid(tiles, 4, height=400))
    scores, by_class = summarize_ap(ground_truth, results, cfg.detections)
    if save_json:
        output.save_file("detections.json", encode_results_json(results))
        output.save_file("classes.json", by_class)
    return scores | region_scores


def resolve_class_names(names_flag: str | None, bundle: DetectorBundle, metadata: dict) -> list[str]:
    """Parse --names, and keep those that are base classes or that the text encoder can embed."""
    _, vlm, base_classes, _ = bundle
    names: set[str] = set()
    for name in sorted(split_names(names_flag)) if names_flag else base_classes:
        names.add(match_class_name(name, [*base_classes, *names]))  # "Dog" must not compete with "dog"
    novel_names = names - set(base_classes)
    if vlm:
        names -= report_oov_names(vlm.text, novel_names, metadata, "they are skipped")
    else:
        check_input(not novel_names, f"--names must be in the detector's closed vocabulary: {', '.join(base_classes)}.")
    check_input(names, f"--names is {names_flag!r}; expected comma-separated names whose words were in captions.")
    return sorted(names)


def find_synonyms(names: list[str], bundle: DetectorBundle) -> dict[str, str]:
    """Map names to base classes that were not requested. The cosine with "dog" exceeds 0.93 for "puppy", not "wolf"."""
    detector, vlm, base_classes, _ = bundle
    synonyms = {}
    if isinstance(vlm, FrozenCLIP):
        for name in names:
            cosines = vlm.text.embed_class_names([name]) @ detector.heads.text_embed[1:].T
            nearest = base_classes[cosines.argmax()]
            if cosines.max() > 0.93 and nearest not in names:
                synonyms[name] = nearest
                print_rank_zero(f"{name!r} is treated as a synonym of the base class {nearest!r}.")
    return synonyms


# ------------------------------------------------ Figures

BASE_COLOR, NOVEL_COLOR = "#00c8ff", "#ff9500"
# {title: regex of the metrics that share a plot}
PLOT_GROUPS = {
    "Recall and zero-shot accuracy, %": "i2t|t2i|zero",
    "AP50, %": "ap50_",
    "Losses": "contrastive|reconstruction|^loss_(?!class)",  # the class loss starts far above the others
    "Box AP, %": "^box_",
    "Mask AP, %": "^mask_",
}


def suppress_contained_masks(detections: CocoRecords, image: CocoRecord) -> CocoRecords:
    """Of detections by descending score, drop each whose mask is over 60% inside an earlier one of its class."""
    kept = []
    masks_by_category: dict = defaultdict(list)
    for x in detections:
        mask = annotation_to_intervals(x, image)
        kept_masks = masks_by_category[x["category_id"]]
        if all(compute_mask_intersection(mask, other) <= 0.6 * compute_mask_area(mask) for other in kept_masks):
            kept.append(x)
            kept_masks.append(mask)
    return kept


def draw_detections(
    ground_truth: Annotations, results: CocoResults, threshold: float, output: OutputDirectory
) -> Iterator[Image.Image]:
    """Yield each image with its detections: base classes in blue, novel ones in orange. A box shows its best class."""
    records, category_ids, base_classes, _ = ground_truth
    styles = {}  # {category id: (label, color)}
    for name, label in zip(category_ids, vit.to_ascii_labels(list(category_ids), output), strict=True):
        styles[category_ids[name]] = label, BASE_COLOR if name in base_classes else NOVEL_COLOR
    for record, detections in zip(records, results, strict=True):
        image = vit.open_image(record["source"])
        zoom = np.clip(max(image.size), 400, 1600) / max(image.size)
        image = image.resize([math.ceil(zoom * size) for size in image.size])
        font_size = max(16, max(image.size) // 36)
        overlay = Image.new("RGBA", image.size)  # boxes and labels have their own layer, so that no mask tints them
        draw = ImageDraw.Draw(overlay)

        detections = suppress_contained_masks([x for x in detections if x["score"] >= threshold], record)
        boxes = zoom * ops.box_convert(torch.tensor([x["bbox"] for x in detections]).view(-1, 4), "xywh", "xyxy")
        for i in reversed(ops.nms(boxes, torch.tensor([x["score"] for x in detections]), 0.7)):  # the best on top
            detection, box = detections[i], boxes[i].tolist()
            label, color = styles[detection["category_id"]]
            image.paste(color, mask=decode_mask(detection, record).resize(image.size).point(lambda x: 0.4 * x))
            draw.rectangle(box, outline=color, width=2)
            text = f"{label} {detection['score']:.2g}"
            left = min(box[0], image.width - draw.textlength(text, font_size=font_size))
            corner = max(left, 0), max(box[1] - 1.2 * font_size, 0)
            draw.text(corner, text, color, font_size=font_size, stroke_width=2, stroke_fill="black")
        yield Image.composite(overlay, image, overlay)


# ---------------------------------------------------------------------------------------------- E. Configs and commands
# ------------------------------------------------ Shared by the commands

QUICK_PRESET = dict(  # of both stages
    arch="vit_nano",
    patch_size=8,
    stride=8,  # overlapping patches would leak masked pixels to the decoder
    optimizer="muon",
    warmup_share=0.03,
    hold_lr=0.5,
)
BACKBONE_DEFAULTS = dict(arch="vit_base", pool="patches", drop_path_rate=0.0)  # under every preset of both stages


def select_flags(config_class: type, values: dict) -> dict:
    """Return the entries of `values` that are flags of config_class."""
    return {name: values[name] for name in get_flag_fields(config_class) if name in values}


def get_saved_flags(config_class: type, checkpoint: Checkpoint) -> dict:
    """Return the values that config_class's flags had in the run that wrote `checkpoint`."""
    return select_flags(config_class, {key[2:]: x for key, x in checkpoint.get("settings", {}).items()})  # strips "--"


@dataclass
class StageConfig(vit.TrainConfig):
    data_path: str | None = cli_field(None, "the image directory; default: synthetic scenes")
    val_data_path: str | None = cli_field(None, "the directory of the validation images; default: --data_path")
    scenes: int = cli_field(20_000, "number of synthetic training scenes", low=2, high=1_000_000)
    batch_size_per_gpu: int = cli_field(64, "images per step in each process", low=1)


# ------------------------------------------------ pretrain

PROMPT_TEMPLATES = (
    "a photo of a {}.", "a photo of the {}.", "a photo of a small {}.", "a close-up photo of a {}.", "a {}"
)  # fmt: skip
QUICK_PRETRAINING = dict(
    image_size=64, steps=1500, lr=0.01, weight_decay=0.1, text_width=64, text_depth=1, text_heads=2, decoder_depth=1
)
PAPER_PRETRAINING = dict(  # all [recalled]
    steps=500_000,
    lr=5e-4 * 256 / 4096,  # 5e-4 at a global batch size of 4,096, which is 64 devices with 64 each
    min_lr=0.0,
    warmup_share=0.02,
    schedule="linear",
    weight_decay=0.01,
    clip_grad=0.0,
)


@dataclass
class TextEncoderConfig:
    text_width: int = cli_field(512, "width of the text encoder [recalled]", low=1)
    text_depth: int = cli_field(12, "number of blocks in the text encoder [recalled]", low=1)
    text_heads: int = cli_field(8, "number of attention heads in the text encoder [recalled]", low=1)
    text_length: int = cli_field(64, "maximum number of tokens per caption [sister]", low=2, high=4096)
    vocab_size: int = cli_field(64_000, "number of words with their own token [chosen]; others are encoded as bytes")
    templates: tuple[str, ...] = cli_field(PROMPT_TEMPLATES, "prompts, with {} in place of the class name [chosen]")


@dataclass
class PretrainConfig(TextEncoderConfig, StageConfig):
    captions: str | None = cli_field(None, "COCO JSON, a Flickr token file, or a file,caption table", is_common=True)
    val_captions: str | None = cli_field(None, "validation captions; without it or --val_list, a fifth is held out")
    train_list: str | None = cli_field(None, "a text file that lists the training images")
    val_list: str | None = cli_field(None, "a text file that lists the validation images")
    zero_shot_path: str | None = cli_field(None, "class directories on which to measure zero-shot accuracy")
    crop_scale: tuple[float, float] = cli_field((0.8, 1.0), "a crop's area range [chosen]", high=1, is_range=True)
    mirror: float = cli_field(0.0, 'probability of a horizontal flip, which contradicts "left" [chosen]', high=1)

    fixed_positions: bool = cli_field(True, "a new ViT's pos_embed is sine-cosine [recalled], not learned [sister]")
    temperature: float = cli_field(0.07, "initial value of the learned temperature τ [chosen]", low=1e-4)
    min_temperature: float = cli_field(0.01, "lower limit of that temperature [chosen]", low=1e-4)

    reconstruction: str = cli_field("features", "the decoder's target [paper]", choices=["features", "pixels", "none"])
    mask_ratio: float = cli_field(0.75, "fraction of the patches that is masked [paper]", high=1)
    decoder_depth: int = cli_field(2, "number of blocks in the decoder [recalled]", low=1)
    reconstruction_weight: float = cli_field(2.0, "weight of the reconstruction loss [recalled]")
    contrastive_masking: bool = cli_field(False, "fast mode: the contrastive branch sees only masked patches [paper]")
    position_dropout: float = cli_field(0.5, "probability that an image gets no position embeddings [recalled]", high=1)

    @property
    def cache_resolution(self) -> int:
        """Random crops zoom in, so images are stored larger than image_size."""
        return self.image_size * 3 // 2

    def __post_init__(self) -> None:
        super().__post_init__()
        message = f"--text_width is {self.text_width}, but must be a multiple of --text_heads, {self.text_heads}."
        check_input(self.text_width % self.text_heads == 0, message)
        check_input(all("{}" in template for template in self.templates), "Each of --templates must contain {}.")
        check_input(self.batch_size_per_gpu * vit.WORLD_SIZE > 1, "--batch_size_per_gpu 1 leaves no negative pairs.")
        check_input(not is_clip(self.pretrained_checkpoint), "--pretrained_weights is CLIP; pass it to `finetune`.")

    @staticmethod
    def apply_presets(defaults: ConfigDict, cfg: Mapping) -> None:
        if cfg["preset"] == "paper":
            defaults.update(BACKBONE_DEFAULTS | PAPER_PRETRAINING)
            if cfg["arch"] == "vit_large":
                defaults.update(text_width=768, text_heads=12)
            return

        defaults.update(BACKBONE_DEFAULTS | QUICK_PRESET | QUICK_PRETRAINING)
        if not cfg["data_path"]:
            defaults.update(image_size=32, steps=3000, templates=("a {}",), mirror=0.5)
        if cfg["image_size"] > 64:
            defaults.update(patch_size=16, stride=16)
        if cfg["arch"] != "vit_nano":  # far fewer steps fit in the same time
            defaults.update(steps=250, batch_size_per_gpu=16)
        if cfg["pretrained_weights"] != "random":  # small updates preserve the pretrained features
            defaults.update(optimizer="adamw", lr=1e-3)


# ------------------------------------------------ finetune

QUICK_FINETUNING = dict(
    image_size=64,
    steps=600,
    batch_size_per_gpu=16,
    lr=0.03,
    weight_decay=0.05,
    jitter_scale=(0.8, 1.25),
    levels=(3, 5),
    anchor_size=4.0,
    proposal_convs=1,
    roi_convs=2,
    box_width=128,
)
NANO_BACKBONE = dict(global_blocks=2, channels=32, box_pool=5, mask_pool=7)
NANO_ON_SCENES = dict(
    anchor_samples=16,  # few anchors are near these small objects; more would be negatives, some on novel objects
    proposals=50,
    roi_samples=24,
    detections=30,
    beta=0.9,  # with only nine base shapes, the detector confidently classifies the others as background...
    threshold=0.01,  # ...so their scores stay low
)
# A short pretraining ends near τ = 0.05, and its predictions are too inaccurate for a lower temperature.
REAL_IMAGE_OVERRIDES = dict(anchor_samples=64, proposals=100, roi_samples=48, vlm_temperature=0.05)
NANO_ON_PHOTOS = dict(image_size=128, levels=(2, 5), steps=1000, batch_size_per_gpu=8, lr=0.075)
LARGE_BACKBONE = dict(
    image_size=256,
    steps=400,
    batch_size_per_gpu=4,
    lr=0.12,
    backbone_lr_ratio=0.03,  # --lr suits Muon on new heads; half of it is far too high for a pretrained ViT
    jitter_scale=(0.7, 1.4),
    channels=64,
)
FROZEN_CLIP = dict(  # only the heads are trained
    image_size=672,  # 3 x 3 tiles of CLIP's 224 px
    steps=800,
    evaluations=1,
    backbone_lr_ratio=0,
    cache_features=True,
    cache_gb=4.0,
    read_blocks=(5, 8, 11),  # the last block alone is poorly localized
    neck=256,
    neck_dropout=0.2,
    levels=(3, 6),
    anchor_iou=0.3,  # with a few hundred images, more positive anchors per object help
    proposal_convs=2,
    box_pool=5,
    box_width=256,
    roi_samples=64,
    proposals=200,
    proposal_nms=0.7,
    vlm_on_boxes=True,
    vlm_surroundings=True,
    alpha=0.5,  # heads trained on so few boxes rely more on the VLM than the paper's do
    beta=0.8,
    delta=2.0,
    threshold=0.05,
)
PAPER_FINETUNING = dict(  # the learning rate, its batch size of 128 and the steps [recalled]; the rest [sister]
    image_size=1024,
    steps=36_800,
    batch_size_per_gpu=2,
    optimizer="sgd",
    lr=0.18 * 256 / 128,
    warmup_share=1000 / 36_800,
    schedule="steps",
    weight_decay=1e-4,
    clip_grad=0.0,
    window_grid=4,
    detections=300,
)


@dataclass
class InferenceConfig:
    """How a trained detector converts its scores to detections."""

    alpha: float = cli_field(0.35, "weight of the VLM's score for base classes [sister]", high=1)
    beta: float = cli_field(0.65, "weight of the VLM's score for novel classes [sister]", high=1)
    delta: float = cli_field(3.0, "exponent of the objectness in a detection's score [sister]")
    frozen_backbone: bool = cli_field(True, "the VLM's score uses the pretrained ViT [paper], not the fine-tuned one")
    vlm_temperature: float = cli_field(0.01, "temperature of the VLM's score [sister]", low=1e-4)
    proposals: int = cli_field(1000, "proposals per image, also in training; twice that per level [sister]", low=1)
    proposal_nms: float = cli_field(0.0, "IoU threshold of NMS on proposals at test time; 0 disables it", high=1)
    vlm_on_boxes: bool = cli_field(False, "the VLM scores the refined boxes instead of the proposals [sister]")
    vlm_surroundings: bool = cli_field(False, "favor a box that fits a class better than its surroundings do [chosen]")
    nms_iou: float = cli_field(0.5, "IoU threshold of non-maximum suppression within a class [sister]", high=1)
    detections: int = cli_field(100, "maximum detections per image; above 100, it also raises COCO AP's limit", low=1)
    threshold: float = cli_field(0.1, "minimum score to draw; AP uses all detections [chosen]", high=1, is_common=True)


@dataclass
class AnnotationConfig:
    annotations: str | None = cli_field(None, "the images' objects, as a COCO or LVIS file", is_common=True)
    crowds_as_objects: bool = cli_field(False, "treat iscrowd annotations as single objects, as for CVAT's brush masks")
    novel: str | None = cli_field(None, 'novel classes, besides any untrained: ov-coco, ov-lvis, all, or "cat, dog"')


@dataclass
class DetectorConfig(AnnotationConfig, InferenceConfig, StageConfig):
    val_annotations: str | None = cli_field(None, "the validation images' objects; default: a fifth is held out")
    jitter_scale: tuple[float, float] = cli_field((0.1, 2.0), "large-scale jitter [sister]", high=8, is_range=True)
    backbone_lr_ratio: float = cli_field(0.5, "the backbone's learning rate over the heads' [paper]; 0 freezes it")

    cache_features: bool = cli_field(False, "run a frozen ViT once on each image's tiles, and jitter its map [chosen]")
    read_blocks: tuple[int, ...] = cli_field((-1,), "ViT blocks that feed the heads; -1 is the last [sister]", low=-1)
    neck: int = cli_field(0, "project their outputs to this many channels; 0 disables it [sister]")
    neck_dropout: float = cli_field(0.0, "channel dropout probability before the neck", high=0.9)
    window_grid: int | None = cli_field(None, "windows per axis; default: each is near the pretraining size", low=1)
    global_blocks: int = cli_field(4, "number of evenly spaced blocks with global attention [sister]", low=1)
    levels: tuple[int, int] = cli_field(
        (2, 5), "first and last pyramid level; 4 has the ViT's stride [sister]", low=2, high=6, is_range=True
    )
    channels: int = cli_field(256, "channels of the pyramid and of the heads' convolutions [sister]", low=1)
    anchor_size: float = cli_field(8.0, "size of an anchor, in strides of its level [sister]", low=1)
    anchor_samples: int = cli_field(256, "anchors per image in the centerness loss [sister]", low=2)
    anchor_iou: float = cli_field(0.7, "minimum IoU for an anchor to regress its object's box [sister]", high=1)
    proposal_convs: int = cli_field(2, "number of convolutions in the proposal network [sister]", low=1)
    roi_samples: int = cli_field(512, "regions per image in the heads' losses, a quarter foreground [sister]", low=4)
    roi_convs: int = cli_field(4, "number of convolutions in the box head, and in the mask head [sister]", low=1)
    box_pool: int = cli_field(7, "output size of the box head's RoIAlign [sister]", low=1)
    mask_pool: int = cli_field(14, "output size of the mask head's RoIAlign; masks are twice that [sister]", low=1)
    box_width: int = cli_field(1024, "width of the box head's linear layer [sister]", low=1)
    class_temperature: float = cli_field(0.01, "initial value of the classifier's temperature [sister]", low=1e-4)
    background_name: str = cli_field("background", "the name whose text embedding represents class 0 [chosen]")
    background_weight: float = cli_field(0.9, "loss weight of background regions, which include novel objects [sister]")

    @property
    def level_strides(self) -> dict[int, float]:
        """{pyramid level: its stride in pixels}"""
        first, last = self.levels
        return {level: self.backbone_config.stride * 2 ** (level - 4) for level in range(first, last + 1)}

    def __post_init__(self) -> None:
        super().__post_init__()
        message = f"--backbone_lr_ratio is {self.backbone_lr_ratio}, but must be 0 unless --cache_features is false."
        check_input(not (self.cache_features and self.backbone_lr_ratio), message)
        check_input(not (self.cache_features and self.drop_path_rate), "--cache_features requires --drop_path_rate 0.")

    @staticmethod
    def get_checkpoint_defaults(checkpoint: Checkpoint) -> ConfigDict:
        return omit_keys(checkpoint["spec"], ["image_size"])  # the detector's images are larger than in pretraining

    @staticmethod
    def apply_presets(defaults: ConfigDict, cfg: Mapping) -> None:
        defaults.update(BACKBONE_DEFAULTS, scenes=3000)
        if cfg["preset"] == "paper":  # 4 workers suffice for two images per step, and each takes memory
            defaults.update(PAPER_FINETUNING, num_workers=min(vit.get_default_worker_count(), 4))
            if cfg["novel"] == "ov-coco":
                defaults.update(steps=11_300, lr=0.02 * 256 / 128, warmup_share=1000 / 11_300, detections=100)
            return

        defaults.update(QUICK_PRESET | QUICK_FINETUNING)
        if not torch.cuda.is_available():
            defaults["num_workers"] = 0  # workers would take cores from training
        if is_clip(cfg["pretrained_checkpoint"]):
            defaults.update(LARGE_BACKBONE | FROZEN_CLIP)
        elif cfg["arch"] != "vit_nano":
            defaults.update(REAL_IMAGE_OVERRIDES | LARGE_BACKBONE)
        elif cfg["data_path"]:
            defaults.update(REAL_IMAGE_OVERRIDES | NANO_BACKBONE | NANO_ON_PHOTOS)
        else:
            defaults.update(NANO_BACKBONE | NANO_ON_SCENES)
        if cfg["image_size"] > defaults["image_size"]:
            defaults.update(patch_size=16, stride=16)


# ------------------------------------------------ evaluate and detect


@dataclass
class TrainedDetectorConfig(InferenceConfig, DeviceConfig):
    pretrained_weights: str | None = cli_field(None, "a run of finetune, whose flags are the defaults here")
    data_path: str | None = cli_field(None, "the image directory, or for detect one image; default: synthetic scenes")

    @staticmethod
    def get_checkpoint_defaults(checkpoint: Checkpoint) -> ConfigDict:
        return get_saved_flags(InferenceConfig, checkpoint)


@dataclass
class EvaluateConfig(AnnotationConfig, TrainedDetectorConfig):
    results: str | None = cli_field(None, "score this file of COCO results instead of a detector")


def load_test_set(cfg: EvaluateConfig, bundle: DetectorBundle, skipped_files: set) -> Annotations:
    """A class is novel if --novel selects it, or if the detector was not trained on it."""
    check_input(bool(cfg.data_path) == bool(cfg.annotations), "Pass both --data_path and --annotations, or neither.")
    if cfg.annotations:
        data = read_annotations(cfg.annotations, cfg.data_path, cfg.crowds_as_objects)
    else:
        data = generate_scene_annotations(TEST_SCENE_SEEDS)
    data = align_class_names(data, bundle.base_classes)
    names, base_classes = set(data.category_ids), set(bundle.base_classes)
    novel = cfg.novel
    if bundle.detector.cfg.novel == "ov-coco" and len(names) == 80 and base_classes <= names:
        novel = novel or "ov-coco"  # this is COCO again
    data = split_base_novel(data, novel)
    return filter_readable_images(data._replace(base_classes=data.base_classes & base_classes), skipped_files)


def run_evaluate(cfg: EvaluateConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Measure the box and mask AP of a detector, on any dataset, or of a file of results."""
    if cfg.results:
        is_valid = cfg.annotations and cfg.detections >= 100 and not (cfg.pretrained_weights or cfg.data_path)
        message = "--results requires --annotations, --detections >= 100, and no --pretrained_weights or --data_path."
        check_input(is_valid, message)
        ground_truth = read_annotations(str(cfg.annotations), None, cfg.crowds_as_objects)
        detections_by_image = read_results(cfg.results, ground_truth)
        ground_truth = split_base_novel(ground_truth, cfg.novel)
    else:
        bundle = load_detector(cfg.pretrained_checkpoint, cfg, runtime.device)
        ground_truth = vit.run_on_rank_zero(lambda: load_test_set(cfg, bundle, output.skipped_files))
    images = ground_truth.images
    check_input(any(iterate_objects(images)), f"--annotations {cfg.annotations} has no objects to score against.")
    summary = f"{len(images):,} images of {cfg.annotations or 'demo scenes'}{format_crowd_count(images)}"
    output.metadata["split"] = summary
    print_rank_zero(f"Scoring {summary}")
    if not cfg.results:
        return evaluate_detector(bundle, ground_truth, runtime, output, save_json=True)
    scores, by_class = summarize_ap(ground_truth, [detections_by_image[x["id"]] for x in images], cfg.detections)
    output.save_file("classes.json", by_class)
    return scores


@dataclass
class DetectConfig(TrainedDetectorConfig):
    names: str | None = cli_field(None, 'classes to detect, as "cat, dog"; default: the base classes', is_common=True)


def run_detect(cfg: DetectConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Detect objects by name in images, and draw their boxes and masks."""
    bundle = load_detector(cfg.pretrained_checkpoint, cfg, runtime.device)
    names = resolve_class_names(cfg.names, bundle, output.metadata)
    synonyms = find_synonyms(names, bundle)
    if not cfg.data_path:
        images = generate_scene_annotations(TEST_SCENE_SEEDS[:12]).images
    else:
        images = list_image_records(Path(cfg.data_path), output.skipped_files)
    # Alone in the softmax, a name would match every object. So the base classes compete, unless a synonym replaces one.
    base_classes = {*bundle.base_classes, *synonyms} - set(synonyms.values())
    data = Annotations(images, build_label_map(names), base_classes)
    results, _ = predict_dataset(bundle._replace(synonyms=synonyms), data, runtime, output.metadata)
    if vit.RANK > 0:
        return {}
    output.save_file("detections.json", encode_results_json(results))
    records = [omit_keys(image, ["source", "objects"]) for image in images]
    categories = [{"id": i, "name": name} for i, name in enumerate(names, 1)]
    output.save_file("images.json", {"images": records, "categories": categories})
    for record, image in zip(records, draw_detections(data, results, cfg.threshold, output), strict=True):
        output.save_file(f"pictures/{record['file_name']}.png", image)
    drawn_count = sum(x["score"] >= cfg.threshold for x in chain.from_iterable(results))
    return {"images": len(images), "detections_drawn": drawn_count, "unseen_words": []}  # unless metadata has some


# ------------------------------------------------ The demo

# It has the flags of both stages. Their defaults are None, so that each stage applies its own.
DemoConfig: Any = make_dataclass(
    "DemoConfig",
    [
        (name, flag.type, field(default=None, metadata=flag.metadata))
        for name, flag in (get_flag_fields(DetectorConfig) | get_flag_fields(PretrainConfig)).items()
        if not hasattr(DeviceConfig, name)
    ],
    bases=(DeviceConfig,),
    namespace={"stage_names": ("pretrain", "finetune")},
)


def run_demo(cfg: DemoConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """The default: run pretrain, finetune and evaluate in sequence. Their own --help shows the defaults.

    Each stage gets the flags that it has, but only pretrain gets those that describe the ViT, such as --image_size.
    """
    is_consistent = bool(cfg.captions) == bool(cfg.annotations) == bool(cfg.val_annotations)
    check_input(is_consistent, "Pass all of --captions, --annotations and --val_annotations, or none.")

    def run_stage(name: str, flags: ConfigDict) -> Metrics:
        flags = select_flags(COMMANDS[name][0], flags) | {"output_dir": str(output.path / name)}
        results = vit.run_command(COMMANDS, name, flags, output.argv)
        output.skipped_files.update(results.get("images_left_out", []))
        return results

    flags = drop_null_fields(vars(cfg))
    has_val_captions = cfg.val_captions or cfg.val_list
    pretraining = run_stage("pretrain", flags if has_val_captions else omit_keys(flags, ["val_data_path"]))
    flags["pretrained_weights"] = str(output.path / "pretrain")
    finetuning = run_stage("finetune", omit_keys(flags, [*vars(vit.BackboneConfig()), "fan_in_init", "checkpoint_key"]))
    output.start_time = time.perf_counter() - pretraining["seconds"] - finetuning["seconds"]  # even if they resumed

    checkpoint = vit.load_torch_file(output.path / "finetune/checkpoint.pth")
    flags = get_saved_flags(EvaluateConfig, checkpoint)
    flags.update(data_path=cfg.val_data_path or cfg.data_path, annotations=cfg.val_annotations)
    evaluation = run_evaluate(EvaluateConfig(**flags, pretrained_checkpoint=checkpoint), runtime, output)
    output.metadata["split"] = {"pretrain": pretraining["split"], "finetune": finetuning["split"]}
    output.metadata["unseen_words"] = sorted({*x.get("unseen_words", []) for x in (pretraining, finetuning)})
    return pretraining | finetuning | evaluation


COMMANDS: dict = {
    "demo": (DemoConfig, run_demo),
    "pretrain": (PretrainConfig, pretrain),
    "finetune": (DetectorConfig, finetune),
    "evaluate": (EvaluateConfig, run_evaluate),
    "detect": (DetectConfig, run_detect),
}


def main(argv: Sequence[str]) -> Metrics:
    return vit.dispatch_command(argv, __doc__, COMMANDS, default="demo")


if __name__ == "__main__":
    vit.run_cli(main)
