"""The Vision Transformer (Dosovitskiy et al. 2021, arXiv:2010.11929), and supervised training.

    python vit.py                                            # synthetic scenes, nothing to download
    python vit.py --data_path photos                         # one directory per class
    python vit.py --data_path photos --pretrained_weights dino_vits16

Eq. 1, patches and positions    ViT.embed        Eq. 4, the image feature         ViT.forward
Eq. 2 and 3, a block            Block.forward    Multi-head self-attention        Attention
Supervised training             train

After the loop, `__all__` lists the code that the other files share. The appendix defines it.
--preset paper is the fine-tuning recipe of Anderson and Farrell (fractals.py), not the ViT paper's training.

Shapes: B images of H x W pixels, a grid of h x w patches, N tokens of width D. Datasets store images at S x S.
"""

import argparse
import ctypes
import gc
import hashlib
import inspect
import json
import math
import os
import pickle
import re
import secrets
import shlex
import signal
import subprocess
import sys
import textwrap
import time
import unicodedata
import warnings
from collections import ChainMap, Counter, OrderedDict, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import Field, asdict, dataclass, field, fields, replace
from datetime import timedelta
from functools import cache, lru_cache, partial
from itertools import compress, count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import NoneType, SimpleNamespace
from typing import Any, ClassVar, NamedTuple, NoReturn, get_args, get_type_hints

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
import torchvision.transforms.functional as TF
from PIL import Image, ImageDraw, ImageFont, ImageOps
from PIL import TiffImagePlugin as TIFF
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchvision.ops import StochasticDepth
from tqdm import tqdm

# ============================================================================================== The model

# (width D, depth, number of heads, MLP ratio). Add new sizes at the end. The quick presets shorten the run for any
# architecture but vit_nano, so pass --steps and --batch_size_per_gpu when you compare sizes.
VITS = {
    "vit_nano": (96, 4, 2, 2),
    "vit_tiny": (192, 12, 3, 4),
    "vit_small": (384, 12, 6, 4),
    "vit_base": (768, 12, 12, 4),
    "vit_large": (1024, 24, 16, 4),
}


@dataclass(frozen=True)
class BackboneConfig:
    """The architecture of a backbone. Backbones and checkpoints store it as `spec`."""

    arch: str = "vit_small"
    patch_size: int = 16
    stride: int = 16  # patches overlap if stride < patch_size
    image_size: int = 224  # the size that pos_embed was created for; it is interpolated for any other
    pool: str = "cls"  # the image feature: the CLS token, the "mean" of all tokens, or the mean of "patches" (no CLS)

    def get_grid_size(self, pixel_count: int) -> int:
        """Return the number of patches along one axis. Leftover pixels at the bottom and right are dropped."""
        return 1 + (pixel_count - self.patch_size) // self.stride

    @property
    def default_image_size(self) -> int:
        """DINOv2's pos_embed is for 518 px, but the model was mostly trained at 224 px and is mostly used so."""
        return 224 if self.image_size == 518 else self.image_size


class Attention(nn.Module):
    """Multi-head self-attention, MSA (the paper's Appendix A)."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def split(self, x: Tensor) -> list[Tensor]:
        """Project tokens (B, N, D) to queries, keys and values, each (B, heads, N, d) with d = D / heads.

        The 3·D outputs of self.qkv are all the queries, then the keys, then the values, each head after head.
        """
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).unbind(2)  # 3 x (B, N, heads, d)
        return [part.transpose(1, 2) for part in qkv]

    @staticmethod
    def weights(q: Tensor, k: Tensor) -> Tensor:
        """Return the attention weights A = softmax(QKᵀ / √d), of shape (B, heads, queries, keys)."""
        return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        """Concatenate every head's A·V, then apply self.proj: (B, N, D) to (B, N, D)."""
        q, k, v = self.split(x)
        # This is self.weights(q, k) @ v in a fused kernel. If you change `weights`, write that product here instead.
        head_outputs = compute_attention(q, k, v)
        return self.proj(head_outputs.transpose(1, 2).flatten(2))


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The fused kernel never stores the N x N weights, but on a CPU its 16-bit backward pass is very slow."""
    if q.is_cpu and q.dtype != torch.float32 and q.requires_grad and k.shape[2] <= 1024:  # the limit bounds memory
        return Attention.weights(q, k) @ v
    return F.scaled_dot_product_attention(q, k, v)


class Block(nn.Module):
    def __init__(self, dim: int, num_heads: int, mlp_ratio: int, drop_path: float = 0.0) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim, eps=1e-6)
        self.attn = Attention(dim, num_heads)
        self.norm2 = nn.LayerNorm(dim, eps=1e-6)
        hidden = mlp_ratio * dim
        self.mlp = nn.Sequential(OrderedDict(fc1=nn.Linear(dim, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, dim)))
        self.drop_path = StochasticDepth(drop_path, "row")  # in training, zeroes a branch for random samples

    def forward(self, x: Tensor) -> Tensor:
        """Eq. 2 and 3: attention, then the MLP, each as a residual branch. self.drop_path is DINO's addition."""
        x = x + self.drop_path(self.attn(self.norm1(x)))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class ViT(nn.Module):
    """Normalized images (B, 3, H, W) to features (B, D). Parameter names match the released DINO weights."""

    def __init__(self, spec: BackboneConfig, drop_path_rate: float = 0.0) -> None:
        super().__init__()
        dim, depth, num_heads, mlp_ratio = VITS[spec.arch]
        self.spec = spec
        self.dim = dim
        self.patch_embed: Any = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, dim, spec.patch_size, spec.stride)))
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, dim), requires_grad=spec.pool != "patches")
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + spec.get_grid_size(spec.image_size) ** 2, dim))
        drop_paths = np.linspace(0, drop_path_rate, depth).tolist()  # deeper blocks are dropped more often
        self.blocks: Any = nn.ModuleList(Block(dim, num_heads, mlp_ratio, p) for p in drop_paths)
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        init_linear_layers(self)  # overwrites any custom nn.Linear initialization, as does --fan_in_init

    def patches(self, images: Tensor) -> Tensor:
        """Apply one linear projection to every patch: (B, 3, H, W) to (B, h·w, D), in row-major order."""
        return self.patch_embed(images).flatten(2).mT

    def interpolate_pos_embed(self, height: int, width: int) -> Tensor:
        """Return the position embeddings (1, h·w, D) of the patches of an image of height x width pixels."""
        pos_embed = self.pos_embed[:, 1:]
        grid_size = math.isqrt(pos_embed.shape[1])
        h, w = self.spec.get_grid_size(height), self.spec.get_grid_size(width)
        if height == width and h == grid_size:
            return pos_embed
        # The 0.1 is the DINO authors' guard against rounding down. It also shifts the sampling points slightly, and
        # the released weights were trained with that shift.
        scale = ((h + 0.1) / grid_size, (w + 0.1) / grid_size)
        grid = pos_embed.mT.unflatten(2, (grid_size, grid_size))  # (1, D, grid_size, grid_size)
        return F.interpolate(grid, scale_factor=scale, mode="bicubic").flatten(2).mT

    def embed(self, images: Tensor) -> Tensor:
        """Eq. 1: return the input tokens (B, N, D): CLS, then the h·w patches, each plus its position embedding.

        Row 0 of self.pos_embed belongs to CLS. With spec.pool "patches" there is no CLS token.
        """
        x = self.patches(images) + self.interpolate_pos_embed(*images.shape[2:])
        if self.spec.pool == "patches":
            return x
        cls = self.cls_token + self.pos_embed[:, :1]
        return torch.cat([cls.expand(len(x), 1, -1), x], dim=1)

    def forward_blocks(self, x: Tensor, end: int | None = None) -> Tensor:
        """Run tokens (B, N, D) through self.blocks[:end]. A method can mask tokens between `embed` and this call."""
        for block in self.blocks[:end]:
            x = block(x)
        return x

    def forward_features(self, images: Tensor) -> Tensor:
        """Return all the output tokens, (B, N, D)."""
        return self.norm(self.forward_blocks(self.embed(images)))

    def forward(self, images: Tensor) -> Tensor:
        """Eq. 4: the image feature (B, D) is the output at the CLS token."""
        tokens = self.forward_features(images)
        return tokens[:, 0] if self.spec.pool == "cls" else tokens.mean(dim=1)

    # Training uses only the methods above. The rest are for analysis.

    @property
    def pooled_token_slice(self) -> slice:
        """The tokens that form the image feature."""
        return slice(1 if self.spec.pool == "cls" else None)

    @property
    def patch_token_slice(self) -> slice:
        return slice(0 if self.spec.pool == "patches" else 1, None)

    def compute_pooled_attention(self, x: Tensor) -> Tensor:
        """Given the last block's input, return the mean attention of pooled tokens to patches: (B, heads, h·w)."""
        block = self.blocks[-1]
        q, k, _ = block.attn.split(block.norm1(x))
        q = q[:, :, self.pooled_token_slice]
        total = sum(block.attn.weights(chunk, k).sum(dim=2) for chunk in q.split(512, dim=2))  # chunks bound memory
        return (total / q.shape[2])[..., self.patch_token_slice]

    def attention_maps(self, images: Tensor) -> Tensor:
        """Return the last block's pooled attention as maps (B, heads, h, w)."""
        x = self.forward_blocks(self.embed(images), end=-1)
        return self.compute_pooled_attention(x).unflatten(2, (self.spec.get_grid_size(images.shape[2]), -1))

    def set_stride(self, stride: int) -> None:
        """Change the patch stride. A smaller one gives a trained model a finer grid, with no retraining."""
        self.spec = replace(self.spec, stride=stride)
        self.patch_embed.proj.stride = (stride, stride)


def init_linear_layers(model: nn.Module, fan_in: bool = False) -> None:
    """Draw weights with std 0.02, as in DINO's code, or with std 1/√fan_in, which preserves the input's scale."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5 if fan_in else 0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def build_classifier(backbone: Backbone, num_classes: int) -> Any:
    """Return a model from images to logits (B, num_classes)."""
    return nn.Sequential(OrderedDict(backbone=backbone, last_layer=nn.Linear(backbone.dim, num_classes)))


# ============================================================================================== Supervised training


def train(cfg: SupervisedConfig, runtime: Runtime, output: OutputDirectory) -> Metrics:
    """Train a backbone and a linear classifier on labeled images, from scratch or from --pretrained_weights."""
    backbone = build_backbone(cfg)
    data = load_dataset(cfg.data_path, cfg.image_size, cfg.cache_gb, cfg.labels_per_class, require_labels=True)
    classifier = build_classifier(backbone, len(data.class_names)).to(runtime.device)
    for parameter in classifier.last_layer.parameters():
        nn.init.zeros_(parameter)  # so that the first steps backpropagate no noise into a pretrained backbone
    optimizer = build_optimizer(classifier, cfg.optimizer, runtime.autocast, cfg.backbone_lr_ratio)

    def evaluate(step: int) -> Metrics:
        logits, labels = runtime.run_inference(
            lambda x: classifier(normalize(center_crop(x, cfg.image_size))), data.val
        )
        return {"top1": report_class_accuracy(output, logits.argmax(dim=1), labels, data.class_names)}

    trainer = Trainer(cfg, runtime, output, data, classifier, backbone, optimizer)  # resumes a stopped run
    schedule, scaler = trainer.schedule, trainer.scaler

    for step, batch in trainer.iterate_steps(evaluate, evaluation_cost=len(data.val) / 3):
        images = random_resized_crop(batch, 1, cfg.image_size, cfg.crop_scale)
        images = color_jitter(images, p=1.0, strengths=[cfg.color_jitter] * 3 + [0])  # no hue jitter
        with runtime.autocast():
            logits = trainer.model(normalize(images))  # (B, classes); under torchrun, the classifier wrapped in DDP
        loss = F.cross_entropy(logits.float(), batch.labels, label_smoothing=cfg.label_smoothing)

        lr = schedule.set_lr_and_weight_decay(optimizer, step)
        optimizer.zero_grad()
        scaler.scale(loss).backward()  # the GradScaler is a no-op except in fp16
        scaler.unscale_(optimizer)
        clip_gradients(classifier, cfg.clip_grad)
        scaler.step(optimizer)
        scaler.update()
        trainer.log_metrics(train_loss=loss, train_lr=lr)  # every logged metric is plotted in curves.png

    baseline = compute_majority_baseline(data.val.labels[~data.val.is_corrupt])
    return {"top1": trainer.history[-1].get("top1"), "top1_commonest_class": baseline}


# ============================================================================================== The shared API
# What the other four files use, by section. docs/course/simclr.py builds a new method from these names alone.

# fmt: off
__all__ = [
    # The model
    "VITS", "BackboneConfig", "Block", "ViT", "init_linear_layers", "build_classifier",
    # A. Errors and files
    "Metrics", "Checkpoint", "ConfigDict", "NUMBA_CACHE_WRITABLE", "InputError", "check_input", "wrap_errors",
    "RANK", "WORLD_SIZE", "RUN_CONFIG_FILENAME", "warn_once", "print_rank_zero", "track_progress",
    "get_default_worker_count", "map_in_threads", "format_names",
    "read_json", "read_pickle", "load_torch_file", "write_atomic", "download_file",
    # B. Weights
    "PRETRAINED_URLS", "ClipViT", "check_image_size", "load_backbone", "build_backbone",
    # C. Data
    "BACKGROUND_COLOR", "open_image_file", "open_image", "try_load_image", "filter_readable",
    "ImageBatch", "ImageDataset", "DatasetSplits", "get_permutation", "get_evenly_spaced_indices", "normalize_name",
    "list_images", "read_image_directory", "find_duplicates", "split_train_val", "load_dataset",
    "SHAPE_SDFS", "PATTERNS", "SCENE_CLASSES", "Canvas", "draw_scene",
    # D. Augmentation
    "normalize", "center_crop", "random_resized_crop", "color_jitter", "random_apply", "random_grayscale",
    # E. Optimization
    "Schedule", "clip_gradients", "build_optimizer",
    # F. Metrics
    "compute_percentage", "compute_majority_baseline", "find_nearest_neighbors", "compute_knn_votes",
    # G. Plots
    "get_palette_color", "create_canvas", "draw_image_grid", "draw_plots", "group_curves", "draw_heatmap",
    "draw_filters",
    # H. Execution
    "all_reduce_mean", "all_gather_list", "run_on_rank_zero", "shard_batches",
    "select_device", "Runtime", "OutputDirectory", "Trainer",
    "to_ascii_labels", "report_class_accuracy", "select_knn_bank", "compute_knn_accuracy", "flatten_pixels",
    # I. Command line
    "cli_field", "get_flag_fields", "CommandConfig", "DeviceConfig", "TrainConfig",
    "run_command", "dispatch_command", "run_cli",
]
# fmt: on


# ============================================================================================== Appendix
# ---------------------------------------------------------------------------------------------- A. Errors and files

Metrics = dict[str, Any]  # scores or logged scalars, by key
ConfigDict = dict[str, Any]  # config values, by field name
Checkpoint = dict[str, Any]  # see Trainer.save_checkpoint
StateDict = dict[str, Tensor]

RANK, WORLD_SIZE = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))  # set by torchrun
CHECKPOINT_FORMAT = 1  # of checkpoint.pth and linear.pth; docs/training.md describes it
RUN_CONFIG_FILENAME = "run-settings.json"  # records the command and config that own an output directory
# numba caches compiled code beside the source or in the home directory, and fails if both are read-only.
NUMBA_CACHE_WRITABLE = any(os.access(path, os.W_OK) for path in (Path(__file__).parent, os.path.expanduser("~")))


class InputError(Exception):
    """An error that the user can fix. `run_cli` prints its message without a traceback."""


def check_input(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


@contextmanager
def wrap_errors(message: str) -> Iterator[None]:
    """Re-raise any exception as InputError("message (cause)."). A corrupt file can raise almost any type."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__context__ and not cause.__suppress_context__:  # torch.save masks a full disk with another error
            cause = cause.__context__
        reason = f"missing key {cause}" if isinstance(cause, KeyError) else textwrap.shorten(str(cause), 300)
        raise InputError(f"{message} ({reason}).") from error


@cache
def warn_once(message: str) -> None:
    tqdm.write(message, sys.stderr)


def print_rank_zero(message: str) -> None:
    if RANK == 0:
        tqdm.write(message)


def track_progress(items: Any, title: str, total: int | None = None, initial: int = 0) -> Iterable[Any]:
    """Wrap `items` in a progress bar. If stderr is not a terminal, print a line every 30 seconds instead."""
    line_writer = SimpleNamespace(write=lambda text: text.strip() and print(text.strip(), file=sys.stderr))
    log_options: Any = dict(delay=30, mininterval=30, miniters=1, position=0, file=line_writer)
    options = dict(delay=2) if sys.stderr.isatty() else log_options
    return tqdm(items, title, total, leave=False, initial=initial, disable=RANK > 0, **options)


def get_default_worker_count() -> int:
    """Return this process's share of the CPU cores minus one, clamped to [1, 16]."""
    core_count = os.process_cpu_count() or 1
    return min(max(core_count // int(os.getenv("LOCAL_WORLD_SIZE", 1)) - 1, 1), 16)


def map_in_threads(function: Callable, items: Sequence, title: str) -> list:
    with ThreadPoolExecutor(get_default_worker_count() + 1) as executor:
        return list(track_progress(executor.map(function, items, buffersize=256), title, len(items)))


def format_names(names: Iterable[str]) -> str:
    """Quote and join `names` for a message, truncated to 400 characters."""
    return textwrap.shorten(", ".join(map(repr, names)), 400, placeholder=" ...")


def read_json(path: str | Path, expected_type: type = dict, parse_float: Callable = float) -> Any:
    with wrap_errors(f"{path} cannot be parsed as JSON"):
        content = json.loads(Path(path).read_bytes(), parse_float=parse_float)
    expected = "object, {...}" if expected_type is dict else "array, [...]"
    check_input(isinstance(content, expected_type), f"{path} must contain one JSON {expected}.")
    return content


class UnpickleStub:
    """Replaces any class that a checkpoint references, such as a Path among a trainer's arguments."""

    def __new__(cls, *args: Any) -> Any:
        return super().__new__(cls) if args else OrderedDict()  # the pickle may go on to set items on it

    def __setstate__(self, state: Any) -> None:
        pass


def read_safetensors(path: str | Path) -> StateDict:
    """The format: an 8-byte header length, a JSON header with each tensor's byte range, then the data."""
    raw = np.fromfile(path, np.uint8)
    data_start = 8 + raw[:8].view("<i8")[0]
    header = json.loads(raw[8:data_start].tobytes())
    header.pop("__metadata__", None)
    dtypes = dict(F16=torch.half, BF16=torch.bfloat16, F32=torch.float, F64=torch.double, I64=torch.long)
    return {
        key: torch.tensor(raw[data_start:][slice(*entry["data_offsets"])])
        .view(dtypes[entry["dtype"]])
        .view(entry["shape"])
        for key, entry in header.items()
    }


def load_torch_file(path: str | Path, expected_type: type = dict) -> Any:
    """Load tensors and primitive values from a PyTorch or safetensors file, without executing any code in it."""
    content: Any = None
    stubs: Any = []
    with suppress(Exception):  # files from before PyTorch 1.6 cannot be inspected
        stubs = [(UnpickleStub, name) for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)]
    with suppress(Exception), torch.serialization.safe_globals(stubs):  # torch's error would suggest unsafe loading
        is_safetensors = Path(path).suffix == ".safetensors"
        content = read_safetensors(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    message = f"{path} is missing, corrupt, or not a checkpoint of tensors and primitive values."
    check_input(isinstance(content, expected_type), message)
    version = content.get("format", 1) if expected_type is dict else 1
    check_input(version == CHECKPOINT_FORMAT, f"{path} has the newer format {version}; expected {CHECKPOINT_FORMAT}.")
    return content


# The fractal authors' systems and the Oxford and Paris ground truth are pickles of NumPy arrays. Unpickling calls any
# function that the file names, so these stubs replace NumPy's and build plain lists.


class PickledDtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple) -> None:
        self.code = state[1] + self.code  # prepend the byte order


class PickledArray(list):
    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, is_fortran_order, data = state
        self[:] = unpack_array(data, dtype, shape, "CF"[is_fortran_order])


def unpack_array(data: bytes, dtype: PickledDtype, shape: Sequence[int] = (), order: Any = "C") -> Any:
    return np.frombuffer(data, dtype.code).reshape(shape, order=order).tolist() if data else []


class RestrictedUnpickler(pickle.Unpickler):
    """Fails on a pickle that references any global but these."""

    def find_class(self, module: str, name: str) -> Any:
        return {
            "ndarray": None,
            "_reconstruct": lambda *_: PickledArray(),
            "_frombuffer": unpack_array,
            "dtype": PickledDtype,
            "scalar": lambda dtype, data: unpack_array(data, dtype),
            "encode": str.encode,
            "bytes": lambda: b"",
        }[name]


def read_pickle(path: Path) -> Any:
    with wrap_errors(f"{path} is missing, corrupt, or not a pickle of plain data"), path.open("rb") as file:
        return RestrictedUnpickler(file).load()


def move_to_cpu(value: Any, memo: dict) -> Any:
    """Copy the tensors in nested dictionaries to the CPU. `memo` keeps tied tensors shared, to be saved once."""
    if isinstance(value, dict):
        return {key: move_to_cpu(item, memo) for key, item in value.items()}
    if isinstance(value, Tensor) and not value.is_cpu:
        return memo.setdefault((value.data_ptr(), value.shape), value.cpu())
    return value


def write_atomic(path: Path, content: Any) -> None:
    """Write an image, a .pth file, a string, an iterator of strings, or else JSON. A crash preserves the old file."""
    temporary_path = path.with_name(f".partial-{path.name}")
    try:
        with wrap_errors(f"Cannot write {path}; free disk space, or use another --output_dir"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                if isinstance(content, Image.Image):
                    content.save(file, compress_level=1, quality=95)  # options for PNG and for JPEG
                elif path.suffix == ".pth":
                    torch.save(move_to_cpu(content, memo={}), file)
                    file.flush()
                    os.fsync(file)
                elif isinstance(content, Iterator):
                    file.writelines(map(str.encode, content))
                else:
                    text = content if isinstance(content, str) else json.dumps(content, indent=1) + "\n"
                    file.write(text.encode(errors="backslashreplace"))
            for _ in range(60):  # Windows cannot replace a file while another program has it open
                with suppress(PermissionError):
                    temporary_path.replace(path)
                    return
                warn_once(f"Waiting up to 60 seconds to replace {path}; close any program that has it open.")
                time.sleep(1)
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def stage_download(path: Path, url: str) -> Iterator[Path]:
    """Yield a temporary path for a downloaded file or directory, and rename it to `path` on success."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory, path.name)
            yield temporary_path
            if not path.exists():  # under torchrun, another rank may have finished first
                temporary_path.replace(path)
    except Exception as error:
        reason = "the downloaded file is corrupt" if isinstance(error, InputError) else error
        raise InputError(f"Cannot download {url} ({reason}); retry, or save it manually as {path}.") from error


def download_file(name: str, url: str, validate: Callable = load_torch_file) -> Path:
    """Return the path of `name` in the torch.hub cache, downloading it from `url` if it is missing."""
    path = Path(torch.hub.get_dir(), "checkpoints", name)
    if not path.exists():
        with stage_download(path, url) as temporary_path:
            torch.hub.download_url_to_file(url, str(temporary_path), progress=sys.stderr.isatty())
            validate(temporary_path)  # torch does not detect a truncated download
    return path


# ---------------------------------------------------------------------------------------------- B. Weights

RESNETS = ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d", "wide_resnet50_2"]
ARCHITECTURES = [*VITS, *RESNETS]
PRETRAINED_URLS = {
    "dino_vits16": "https://huggingface.co/timm/vit_small_patch16_224.dino/resolve/main/pytorch_model.bin",
    "dino_vitb16": "https://huggingface.co/timm/vit_base_patch16_224.dino/resolve/main/pytorch_model.bin",
    "dino_vits8": "https://dl.fbaipublicfiles.com/dino/dino_deitsmall8_pretrain/dino_deitsmall8_pretrain.pth",
    "dino_vitb8": "https://dl.fbaipublicfiles.com/dino/dino_vitbase8_pretrain/dino_vitbase8_pretrain.pth",
    "dino_resnet50": "https://dl.fbaipublicfiles.com/dino/dino_resnet50_pretrain/dino_resnet50_pretrain.pth",
    "dinov2_vits14": "https://huggingface.co/timm/vit_small_patch14_dinov2.lvd142m/resolve/main/model.safetensors",
    "dinov2_vitb14": "https://huggingface.co/timm/vit_base_patch14_dinov2.lvd142m/resolve/main/model.safetensors",
    "clip_vitb16": "https://huggingface.co/timm/vit_base_patch16_clip_224.openai/resolve/main/open_clip_model.safetensors",
}
# {regular expression for torchvision's and CLIP's parameter names: our name}
STATE_DICT_KEY_RENAMES = {
    r"encoder\.layers\.encoder_layer_|transformer\.resblocks\.": "blocks.",
    r"class_(token|embedding)": "cls_token",
    r"encoder\.pos_embedding|positional_embedding": "pos_embed",
    r"conv_proj|(?<=visual\.)conv1": "patch_embed.proj",
    r"encoder\.ln\b|ln_post|ln_(?=[12])": "norm",
    r"(self_attention|attn)\.in_proj_": "attn.qkv.",
    r"(self_attention|attn)\.out_proj": "attn.proj",
    r"mlp\.(0|linear_1|c_fc)": "mlp.fc1",
    r"mlp\.(3|linear_2|c_proj)": "mlp.fc2",
}


class ResNet(nn.Sequential):
    """A torchvision ResNet without its classifier, with torchvision's parameter names."""

    def __init__(self, spec: BackboneConfig) -> None:
        *layers, (_, classifier) = torchvision.models.get_model(spec.arch).named_children()
        super().__init__(OrderedDict(layers, flatten=nn.Flatten()))
        self.spec = spec
        self.dim = classifier.in_features


class ClipViT(ViT):
    """CLIP's differences that convert_clip_state_dict cannot fold into the weights: an input LayerNorm, and SiLU."""

    def __init__(self, spec: BackboneConfig, drop_path_rate: float) -> None:
        super().__init__(spec, drop_path_rate)
        self.ln_pre = nn.LayerNorm(self.dim)
        for block in self.blocks:
            block.mlp.act = nn.SiLU()
            block.norm1.eps = block.norm2.eps = self.norm.eps = 1e-5

    def embed(self, images: Tensor) -> Tensor:
        return self.ln_pre(super().embed(images))


Backbone = ViT | ResNet


def check_image_size(spec: BackboneConfig, height: int, width: int) -> None:
    """Check that a ViT gets from 1 to 20,000 patches. The cost of attention is quadratic in their number."""
    if spec.arch in VITS:
        size = spec.patch_size
        patch_count = spec.get_grid_size(height) * spec.get_grid_size(width)
        check_input(spec.stride <= size, f"--stride is {spec.stride}, but must be at most --patch_size, {size}.")
        check_input(min(height, width) >= size, f"Images are {width} x {height} px, smaller than --patch_size, {size}.")
        message = f"Images have {patch_count:,} patches, but the limit is 20,000; lower --image_size or raise --stride."
        check_input(patch_count <= 20_000, message)


def get_pretrained_path(name: str) -> Path:
    """Return the cached file of released weights: the one from the DINO authors' torch.hub code, or our download."""
    hub_name = name.replace("vits", "deitsmall").replace("vitb", "vitbase")
    hub_path = Path(torch.hub.get_dir(), "checkpoints", f"{hub_name}_pretrain.pth")
    url = PRETRAINED_URLS[name]
    suffix = ".safetensors" if url.endswith(".safetensors") else ".pth"
    return hub_path if hub_path.exists() else download_file(name + suffix, url)


def flatten_state_dict(value: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested dictionaries under dotted, renamed keys such as teacher.backbone.cls_token."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten_state_dict(item, f"{prefix}{key}.")
    elif isinstance(value, Tensor):
        for pattern, replacement in STATE_DICT_KEY_RENAMES.items():
            prefix = re.sub(pattern, replacement, prefix)
        yield prefix[:-1], value


def extract_backbone_state(content: dict, checkpoint_key: str | None, path: Path) -> tuple[StateDict, StateDict]:
    """Split a third-party checkpoint into (the backbone's state dict, all other tensors).

    The backbone's key prefix is that of its cls_token, or of a ResNet's layer1.0.conv1.weight.
    """
    tensors = dict(flatten_state_dict(content))
    prefixes = [
        match[1] for key in tensors if (match := re.fullmatch(r"(.*)(cls_token|layer1\.0\.conv1\.weight)", key))
    ]
    check_input(prefixes, f"{path} contains no ViT or ResNet with the parameter names of timm, torchvision or DINO.")
    selected = [prefix for prefix in prefixes if (checkpoint_key or "teacher") in prefix]
    message = f"--checkpoint_key is {checkpoint_key}, but {path} has only the prefixes {format_names(prefixes)}."
    check_input(selected or not checkpoint_key, message)
    prefix = (selected or prefixes)[0]
    # Heads are dropped. Any other unexpected key under the prefix makes load_state_dict fail.
    backbone_key = re.compile(rf"{re.escape(prefix)}(?!(fc|heads?|classifier|proj|mask_token|decoder\w*)\b)")
    state = {key.removeprefix(prefix): x.float() for key, x in tensors.items() if backbone_key.match(key)}
    check_input(
        {"reg_token", "register_tokens"}.isdisjoint(state), f"{path} is a ViT with registers, which is unsupported."
    )
    rest = {key: x for key, x in tensors.items() if not backbone_key.match(key)}
    dropped = (
        format_names(dict.fromkeys(".".join(key.split(".")[: prefix.count(".") + 1]) for key in rest)) or "nothing"
    )
    if path.parent != Path(torch.hub.get_dir(), "checkpoints") or path.stem not in PRETRAINED_URLS:
        warn_once(f"Loaded '{prefix}*' from {path}, and dropped {dropped}. ImageNet normalization is assumed.")
    return state, rest


def fold_layer_scale(state: StateDict) -> None:
    """Fold DINOv2's LayerScale, in place, into the rows of the linear layer that precedes it."""
    for key in [key for key in state if re.search(r"\.ls[12]\.gamma$", key)]:
        scale = state.pop(key)
        layer = key.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        state[f"{layer}.weight"] *= scale[:, None]
        state[f"{layer}.bias"] *= scale


def convert_clip_state_dict(state: StateDict) -> None:
    """In place, adapt CLIP to ImageNet normalization, and rewrite x·sigmoid(1.702 x) as SiLU(1.702 x) / 1.702."""
    weight = state["patch_embed.proj.weight"]
    clip_mean, clip_std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    weight /= to_channel_tensor(clip_std)
    shift = to_channel_tensor(IMAGENET_MEAN) - to_channel_tensor(clip_mean)
    state["patch_embed.proj.bias"] = (weight * shift).sum(dim=(1, 2, 3))
    weight *= to_channel_tensor(IMAGENET_STD)
    state["cls_token"] = state["cls_token"][None, None]
    state["pos_embed"] = state["pos_embed"][None]
    for key, x in state.items():
        x *= 1.702 if "fc1" in key else 1 / 1.702 if "fc2.weight" in key else 1


def infer_backbone_config(state: StateDict) -> BackboneConfig:
    """Infer the architecture of a third-party state dict from its tensor shapes."""
    if "conv1.weight" in state:
        with torch.device("meta"):  # allocates no memory
            candidates = [ResNet(BackboneConfig(arch)).state_dict() for arch in RESNETS]
        shapes = [{key: x.shape for key, x in tensors.items() if x.ndim == 4} for tensors in (*candidates, state)]
        return BackboneConfig(RESNETS[shapes.index(shapes[-1])])
    dim, _, patch_size, _ = state["patch_embed.proj.weight"].shape
    arch = {width: arch for arch, (width, *_) in reversed(VITS.items())}[dim]  # the first entry of that width
    return BackboneConfig(arch, patch_size, patch_size, patch_size * math.isqrt(state["pos_embed"].shape[1] - 1))


def load_pretrained_checkpoint(name: str | Path, checkpoint_key: str | None = None) -> Checkpoint:
    """Load a file, an output directory or a released name. The result has at least "spec", "backbone" and "path"."""
    path = get_pretrained_path(str(name)) if name in PRETRAINED_URLS else Path(name).expanduser()
    if path.is_dir():
        path /= "finetune/checkpoint.pth" if (path / "finetune").is_dir() else "checkpoint.pth"  # cfmvit.py's demo
    expected = f"a file, a run's output directory, or one of {', '.join(PRETRAINED_URLS)}"
    check_input(path.is_file(), f"There are no weights at {path}; --pretrained_weights must be {expected}.")
    content = load_torch_file(path)
    with wrap_errors(f"{path} contains no ViT or ResNet of a supported size"):
        if "format" in content:
            check_input(not checkpoint_key, f"--checkpoint_key is for third-party files, but this code wrote {path}.")
            if content.get("on") in PRETRAINED_URLS:  # detector.pth names its released backbone instead of storing it
                content = load_pretrained_checkpoint(content["on"]) | content
            spec = BackboneConfig(**content["spec"])
            return content | {"spec": asdict(spec), "backbone": content["backbone"], "path": path}
        state, rest = extract_backbone_state(content, checkpoint_key, path)
        fold_layer_scale(state)
        if "ln_pre.weight" in state:
            check_input(name == "clip_vitb16", f"{path} is a CLIP model; CLIP loads only by the name clip_vitb16.")
            convert_clip_state_dict(state)
        return {"spec": asdict(infer_backbone_config(state)), "backbone": state, "rest": rest, "path": path}


def load_backbone(weights: str | Path | Checkpoint, drop_path_rate: float = 0.0, **spec_fields: Any) -> Any:
    """Return a backbone in evaluation mode, from a file, an output directory, a released name or a loaded checkpoint.

    The keywords are fields of BackboneConfig. They must match the weights; for "random" they define the new model.
    """
    if not isinstance(weights, dict):
        weights = {"spec": spec_fields} if weights == "random" else load_pretrained_checkpoint(weights)
    spec = BackboneConfig(**weights["spec"])
    name = weights.get("path", "the backbone")
    size = spec_fields.pop("image_size", spec.image_size)  # need not match, since pos_embed is interpolated
    for key, value in spec_fields.items():
        check_input(value == getattr(spec, key), f"--{key} is {value}, but {name} has {getattr(spec, key)}.")
    check_input(spec.arch in ARCHITECTURES, f"--arch is {spec.arch}, but must be one of {', '.join(ARCHITECTURES)}.")
    with wrap_errors(f"{name} has an invalid spec"):
        check_image_size(spec, size, size)
    vit_class = ClipViT if "ln_pre.weight" in weights.get("backbone", {}) else ViT
    backbone = vit_class(spec, drop_path_rate) if spec.arch in VITS else ResNet(spec)
    if "backbone" in weights:
        with wrap_errors(f"The weights in {name} do not match {spec.arch}"):
            backbone.load_state_dict(weights["backbone"])
    return backbone.eval()


def build_backbone(cfg: TrainConfig) -> Any:
    """Return the backbone to train: from --pretrained_weights, or randomly initialized."""
    backbone = load_backbone(cfg.pretrained_checkpoint or "random", cfg.drop_path_rate, **asdict(cfg.backbone_config))
    if cfg.fan_in_init and not cfg.pretrained_checkpoint:
        init_linear_layers(backbone, fan_in=True)
    return backbone.train()


# ---------------------------------------------------------------------------------------------- C. Data
# ------------------------------------------------ Decoding
# One policy for unreadable images: when decoding fails, the file is named in a warning, listed in results.json, and
# skipped. A training batch must keep its size, so there another sample fills the slot.

ImageSource = str | int | np.ndarray | Callable  # a path, a synthetic scene's index, pixels, or a function for pixels
BACKGROUND_COLOR = (124, 116, 104)  # behind transparent pixels: it normalizes to 0, and contrasts with black and white
MAX_IMAGE_PIXELS = 250_000_000  # the largest phone cameras take 200 million
IGNORE_LABEL = -1  # marks an unreadable image in an evaluation batch


@cache
def init_pillow() -> list[str]:
    """Set Pillow's size limit, and return the formats to decode: all but stubs and those that run other programs."""
    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2  # Pillow warns above this value, and raises above twice this value
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    Image.preinit()  # registers the common formats first, so that they are tried first
    Image.init()
    return [name for name in Image.ID if name not in ("MPEG", "EPS", "IPTC", "WMF", "HDF5", "GRIB", "BUFR")]


@contextmanager
def open_image_file(path: str | Path) -> Iterator[Image.Image]:
    """Image.open, with any error in the `with` block raised as an InputError that names the file."""
    with wrap_errors(f"Cannot read the image {path}"):
        check_tiff_bands(path)
        with Image.open(path, formats=init_pillow()) as image:
            yield image


def check_tiff_bands(path: str | Path) -> None:
    """Reject multispectral and 64-bit TIFFs. Pillow would drop their extra bands, or fail without a reason."""
    tags: Any = Image.Exif()
    with open(path, "rb") as file:
        with suppress(Exception):  # not a TIFF
            tags.load_from_fp(file)
        bands = tags.get(TIFF.SAMPLESPERPIXEL, 1)
        bits = np.max(tags.get(TIFF.BITSPERSAMPLE, 1))
        has_unspecified_band = 0 in np.ravel(tags.get(TIFF.EXTRASAMPLES, ()))  # neither color nor alpha
    if bands > 4 or has_unspecified_band or bits > (32 if bands == 1 else 16):
        raise ValueError(f"it has {bands} band(s) of {bits} bits; expected one band of up to 32 bits, or 8-bit RGB")


def rescale_to_uint8(image: Image.Image) -> Image.Image:
    """Convert 16- or 32-bit grayscale, which has no standard range: a CT scan spans -1,000 to 3,000."""
    warn_once("Images of over 8 bits are rescaled one by one: percentiles 0.1 and 99.9 become black and white.")
    pixels = np.asarray(image, np.float64)
    finite = pixels[np.isfinite(pixels)]
    # The minimum and maximum are often not measurements, but padding, a no-data marker or burned-in text.
    interior = finite[(finite > finite.min()) & (finite < finite.max())]
    black, white = np.percentile(interior if interior.size and np.ptp(interior) else finite, [0.1, 99.9])
    rescaled = np.nan_to_num((pixels - black) / (white - black or 1e-30)).clip(0, 1)
    return Image.fromarray((255 * rescaled).round().astype(np.uint8))


def open_image(source: ImageSource | Path, min_size: int = 2**16) -> Image.Image:
    """Return an RGB image with its EXIF orientation applied. For speed, a JPEG may be downscaled as far as min_size."""
    if isinstance(source, int):
        return draw_scene(source, min_size).image
    if not isinstance(source, str | Path):
        return Image.fromarray(source() if callable(source) else source)
    with open_image_file(source) as image:
        image.draft("RGB", (min_size, min_size))
        # Pillow exposes the bit depth of a color file only in its decoder's arguments.
        is_16_bit = re.search(r";16[BLN]|65535\)", str(getattr(image, "tile", "")))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":
            image = rescale_to_uint8(image)
        elif is_16_bit and np.percentile(np.asarray(image)[..., :3], 99.9) < 64:  # Pillow keeps the top 8 bits
            raise ValueError("it is 16-bit color that uses under a quarter of the range; rescale it to 8 or 16 bits")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND_COLOR), image.convert("RGBA"))
        return image.convert("RGB")


def try_load_image(source: Any, skipped_files: set[str], load: Callable = partial(open_image, min_size=1)) -> Any:  # noqa: B008
    """Return load(source). If the image is unreadable, warn, add it to `skipped_files`, and return None."""
    try:
        return load(source)
    except InputError as error:
        warn_once(f"{error} Skipping it.")
        skipped_files.add(str(source))
        return None


def filter_readable(items: Sequence, sources: Sequence, skipped_files: set[str]) -> list:
    """Return each items[i] whose sources[i] decodes, for callers that need the final list before they start."""
    is_readable = map_in_threads(lambda source: bool(try_load_image(source, skipped_files)), sources, "Checking")
    if items and not any(is_readable):
        raise InputError(f"None of the {len(items):,} images can be read, starting with {sources[0]}.")
    return list(compress(items, is_readable))


class ImageBatch(NamedTuple):
    """Images resized to one square size so that they stack. The crop functions restore their aspect ratios."""

    images: Tensor  # (B, 3, S, S), uint8
    aspect_ratios: Tensor  # (B,) original width / height
    labels: Tensor  # (B,)


class ImageDataset(Dataset):
    """Maps a tensor of indices to an ImageBatch. If the dataset fits in cache_gb, each image is decoded only once."""

    def __init__(self, samples: Sequence[tuple], resolution: int, cache_gb: float = 0, is_train: bool = False) -> None:
        """`samples` are (ImageSource, label) pairs."""
        self.sources = [source for source, _ in samples]
        self.labels = torch.tensor([label for _, label in samples])
        self.is_corrupt = torch.zeros(len(samples), dtype=torch.bool).share_memory_()  # DataLoader workers write to it
        self.resolution = resolution
        self.is_train = is_train
        self.size_gb = len(samples) * 3 * resolution**2 / 1e9
        self.in_memory = self.size_gb < cache_gb
        self.get_sample = cache(self.load_sample) if self.in_memory else self.load_sample
        if self.in_memory and samples and isinstance(self.sources[0], str):  # other sources are cached on first use
            map_in_threads(self.get_sample, range(len(samples)), "Decoding")

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, indices: Tensor) -> ImageBatch:
        images, aspect_ratios, loaded_indices = zip(*map(self.get_sample, indices.tolist()), strict=True)
        rows = torch.tensor(loaded_indices)
        labels = self.labels[rows].masked_fill(self.is_corrupt[rows] & (not self.is_train), IGNORE_LABEL)
        return ImageBatch(torch.cat(images), torch.tensor(aspect_ratios), labels)

    def load_sample(self, index: int) -> tuple[Tensor, float, int]:
        index, image = self.open_with_fallback(index, self.resolution)
        # Crop a panorama to 2:1. Compressed any further along one axis, it would be blurred in every view.
        image = TF.center_crop(image, [min(image.height, 2 * image.width), min(image.width, 2 * image.height)])
        pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
        return F.interpolate(pixels, self.resolution, mode="bicubic", antialias=True), image.width / image.height, index

    def open_with_fallback(self, requested_index: int, min_size: int) -> tuple[int, Image.Image]:
        """Return (index, image). An unreadable image is replaced: by another sample in training, else by a blank."""
        index = requested_index
        for attempt in range(30):
            if image := try_load_image(self.sources[index], set(), partial(open_image, min_size=min_size)):
                return index, image
            self.is_corrupt[index] = True
            if not self.is_train:
                return index, Image.new("RGB", (1, 1))
            index = int(np.random.default_rng([requested_index, attempt]).integers(len(self)))  # the same on resuming
        raise InputError(f"Failed to decode 30 images in a row, starting with {self.sources[requested_index]}.")

    def get_corrupt_files(self) -> list:
        return [self.sources[index] for index in self.is_corrupt.nonzero()]


# ------------------------------------------------ Listing and splitting

LabeledSamples = list[tuple[Any, str]]  # (ImageSource, class name), where "" means unlabeled
CIFAR_DATASETS = {"cifar10": torchvision.datasets.CIFAR10, "cifar100": torchvision.datasets.CIFAR100}


class DatasetSplits(NamedTuple):
    train: Any  # a Dataset that maps a tensor of indices to a batch, such as ImageDataset
    val: Any  # held out from training
    class_names: list[str]  # empty if the images are unlabeled
    summary: str
    fingerprint: bytes  # identifies the data. Checkpoints store its hash, so its encoding must never change
    files: tuple[Any, Any] = [], []  # the paths in train and in val, if the images are files
    skipped_files: Iterable[str] = ()


@lru_cache(maxsize=4)
def get_permutation(length: int, *seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).permutation(length))


def get_evenly_spaced_indices(max_count: int, sample_count: int) -> Tensor:
    """Return min(max_count, sample_count) evenly spaced indices below sample_count."""
    index_count = min(max_count, sample_count)
    return torch.arange(index_count) * sample_count // index_count


def list_images(root: Path) -> tuple[list[str], str]:
    """Return the sorted image paths at any depth under `root`, which may be one file, and a summary of the rest."""
    check_input(root.exists(), f"There is no file or directory {root}.")
    if root.is_file():
        return [str(root)], "none"
    formats = [*init_pillow(), "MPO"]
    extensions = {extension for extension, name in Image.registered_extensions().items() if name in formats}
    paths = []
    visited = set()
    skipped: Counter = Counter()
    walk = os.walk(root, onerror=lambda _: skipped.update(["unreadable directory"]), followlinks=True)
    for parent, directories, names in walk:
        is_output = parent != str(root) and {RUN_CONFIG_FILENAME, "checkpoint.pth", ".written"}.intersection(names)
        real_path = os.path.realpath(parent)
        if is_output or real_path in visited:  # the figures of an earlier run are not data
            skipped["output directory" if is_output else "directory linked twice"] += 1
            directories.clear()
            continue
        visited.add(real_path)
        directories[:] = sorted(name for name in directories if name[0] != ".")
        for name in sorted(name for name in names if name[0] != "."):
            if (extension := os.path.splitext(name)[1].lower()) in extensions:
                paths.append(os.path.join(parent, name))
            else:
                skipped[extension or "without extension"] += 1
    summary = ", ".join(f"{total:,} {reason}" for reason, total in skipped.most_common()) or "none"  # "3 .txt, 2 .zip"
    check_input(paths, f"There are no images in {root} (skipped: {summary}).")
    return paths, summary


def normalize_name(name: str) -> str:
    """Ignore case, surrounding spaces and Unicode form: macOS stores the é of "café" as two code points."""
    return unicodedata.normalize("NFKC", name).casefold().strip()


def find_split_directories(subdirectories: dict[str, set[str]]) -> list[str]:
    """Given each top-level directory's subdirectories, return [train, val], [train] or [].

    `val` is named like `train` (seg_test for seg_train), or else it has the same class directories.
    """
    others = [name for name in subdirectories if "train" not in normalize_name(name)]
    for train in sorted((name for name in subdirectories if name not in others), key=len):
        train_name = normalize_name(train)
        val_names = [
            re.sub("train(ing)?", word, train_name) for word in ("val", "valid", "validation", "test", "testing")
        ]
        val = [name for val_name in val_names for name in others if normalize_name(name) == val_name]
        if re.search("(?<![a-z])train(ing)?(?![a-z])", train_name):  # a whole word: not "strain" or "trainer"
            similar = [name for name in others if len(subdirectories[name] & subdirectories[train]) > 1]
            val += [name for word in ("val", "test") for name in similar if word in normalize_name(name)]
            val += similar if len(similar) == 1 else []
        if val or train_name in ("train", "training") and subdirectories[train]:  # a flat train/ is a class, like bus/
            return [train, *val[:1]]
    return []


def read_image_directory(root: Path) -> tuple[LabeledSamples, LabeledSamples, str]:
    """Return (train, val, summary) for a flat directory, class directories, or train/ and val/ directories."""
    paths, skipped = list_images(root)
    check_input(root.is_dir(), f"{root} is a file; expected a directory of images.")
    summary = f"files skipped: {skipped}"
    prefix = os.path.join(root, "")
    samples = defaultdict(list)  # {first-level directory: [(path, second-level directory), ...]}
    for path in paths:
        *directories, _ = path.removeprefix(prefix).split(os.sep)
        if len(directories) > 2 and directories[0] == directories[1]:  # extracting an archive can give train/train/cat
            del directories[0]
        top, second = (directories + ["", ""])[:2]
        samples[top].append((path, second))
    subdirectories = {top: {normalize_name(name) for _, name in group if name} for top, group in samples.items() if top}

    if splits := find_split_directories(subdirectories):
        train = samples.pop(splits[0])
        val = samples.pop(splits[1]) if len(splits) == 2 else []
        if samples:
            summary += f"; images outside those directories: {sum(map(len, samples.values())):,}"
        return train, val, f"directories: {' and '.join(splits)}; {summary}"
    nested = {top: names for top, names in subdirectories.items() if names}
    if len(nested) > max(len(subdirectories) / 2, 1) and len(set.intersection(*nested.values())) > 1:
        hint = "if they are splits, name one train; if they are classes, move them into a directory named train"
        return [(path, "") for path in paths], [], f"{format_names(nested)} have the same subdirectories: {hint}"
    return [(path, top) for top, group in samples.items() for path, _ in group], [], summary


def read_cifar(name: str) -> tuple[LabeledSamples, LabeledSamples, str]:
    dataset_class = CIFAR_DATASETS[name]
    root = Path(torch.hub.get_dir(), "datasets")
    if not (directory := root / dataset_class.base_folder).exists():
        with stage_download(directory, dataset_class.url) as temporary_path:
            dataset_class(temporary_path.parent, download=True)
    with wrap_errors(f"{directory} is corrupt; delete it to download it again"):
        splits = [dataset_class(root, train=train) for train in (True, False)]
    train, val = ([(x, split.classes[y]) for x, y in zip(split.data, split.targets, strict=True)] for split in splits)
    return train, val, name


def find_duplicates(paths: Sequence[str]) -> list[int]:
    """Return, for each path, the index of the first file with identical bytes: its own index if it has no duplicate."""
    keys: list = [None] * len(paths)  # equal for files that may still be duplicates
    for byte_count in (4096, None):  # a prefix distinguishes most files; only the rest are read whole
        key_counts = Counter(keys)
        for i in track_progress([i for i, key in enumerate(keys) if key_counts[key] > 1], "Finding duplicates"):
            keys[i] = paths[i]  # an unreadable file is unique
            with suppress(OSError), open(paths[i], "rb") as file:
                keys[i] = hash(file.read(byte_count))
    first_index: dict = {}
    return [first_index.setdefault(key, i) for i, key in enumerate(keys)]


def split_train_val(items: list, group_ids: list[int], max_val_count: int) -> tuple[list, list]:
    """Hold out a fifth of the groups, such as those of find_duplicates. The split does not depend on --seed."""
    groups = sorted(set(group_ids))
    check_input(len(groups) > 1, "--data_path must have at least 2 distinct, readable images to train on.")
    val_count = min(math.ceil(len(groups) / 5), max_val_count)
    is_val = np.isin(group_ids, [groups[i] for i in get_permutation(len(groups), 0)[:val_count]])
    return list(compress(items, ~is_val)), list(compress(items, is_val))


def get_cache_resolution(samples: LabeledSamples, image_size: int) -> int:
    """Random crops zoom in, so store up to 2 x image_size pixels, if any of 16 sampled images is that large."""
    sizes: list[int] = []
    for source, _ in samples[:: math.ceil(len(samples) / 16)]:
        with suppress(InputError):
            sizes += open_image(source, 2 * image_size).size
    return min(max(sizes, default=image_size), 2 * image_size)


def load_dataset(
    data_path: str | None,
    image_size: int,
    cache_gb: float = 2.0,
    labels_per_class: int | None = None,
    require_labels: bool = False,
) -> DatasetSplits:
    """Load a directory, "cifar10", "cifar100", or synthetic scenes if data_path is None."""
    root = Path(data_path or "")
    if data_path is None:
        scenes: LabeledSamples = list(enumerate(450 * SCENE_CLASSES))  # scene i has class i % 12, as in draw_scene
        train, val, summary = scenes[:4800], scenes[4800:], "synthetic scenes"
    elif data_path in CIFAR_DATASETS and not root.is_dir():
        train, val, summary = read_cifar(data_path)
    else:
        train, val, summary = read_image_directory(root)
    prefix = os.path.join(root, "")  # the fingerprint has relative paths, so that the directory can be moved
    fingerprint: list = [(x.removeprefix(prefix) if isinstance(x, str) else "", name) for x, name in train + val]

    # The training directories define the classes. An image outside them has no label.
    names = {name for _, name in train}
    is_labeled = len(names - {""}) > 1 and (require_labels or "" not in names)
    message = f"--data_path must have at least 2 class directories, but has {format_names(sorted(names - {''})) or 0}"
    check_input(is_labeled or not require_labels, f"{message} ({summary}).")
    skipped_files: set = set()
    if is_labeled:
        train_names = {normalize_name(name): name for name in sorted(names)}  # so that val/Cat matches train/cat
        val = [(x, name if name in names else train_names.get(normalize_name(name), name)) for x, name in val]
        if val and names.isdisjoint(name for _, name in val if name):
            val = []
            summary += "; the validation directory has none of the training classes, so it is ignored"
        skipped_files = {source for source, name in train + val if not name}
        train, val = ([(source, name) for source, name in split if name] for split in (train, val))
        if skipped_files:
            summary += f"; skipped outside the class directories: {format_names(sorted(skipped_files))}"
    elif len(names) > 1:
        summary += "; some images are outside the class directories, so labels are ignored"

    while not any(try_load_image(source, skipped_files) for source, _ in val):  # normally decodes just one image
        summary += "; no held-out image is readable, so a fifth is held out" if val else "; a fifth is held out"
        group_ids = find_duplicates([path for path, _ in train])
        fingerprint += [i for i, first in enumerate(group_ids) if first != i]  # duplicates affect the split
        train, val = split_train_val(train, group_ids, max_val_count=10_000)
    if labels_per_class:  # sample at random, since file names often group similar images. Scenes are already random
        order = get_permutation(len(train), 1).tolist() if data_path else range(len(train))
        class_counters: dict = defaultdict(count)  # each yields 0, 1, 2, ...
        selected = sorted(i for i in order if next(class_counters[train[i][1]]) < labels_per_class)
        train = [train[i] for i in selected]
        fingerprint += selected if data_path else []

    class_names = sorted({name for _, name in train + val}) if is_labeled else []
    labels = {name: label for label, name in enumerate(class_names)}
    resolution = get_cache_resolution(train, image_size)
    train_samples, val_samples = ([(source, labels.get(name, 0)) for source, name in split] for split in (train, val))
    train_set = ImageDataset(train_samples, resolution, cache_gb, is_train=True)
    val_set = ImageDataset(val_samples, resolution, cache_gb - train_set.size_gb)
    summary = f"{len(train):,} to train on, {len(val):,} held out ({summary}); "
    summary += f"{len(class_names):,} classes: {format_names(class_names)}" if is_labeled else "no classes"
    if missing := sorted(set(class_names) - {name for _, name in compress(train, ~train_set.is_corrupt)}):
        summary += f"; these have no training image, and count as errors: {format_names(missing)}"
    files: Any = [[source for source, _ in split if isinstance(source, str)] for split in (train, val)]
    return DatasetSplits(train_set, val_set, class_names, summary, repr(fingerprint).encode(), files, skipped_files)


# ------------------------------------------------ Synthetic scenes

# Signed distance functions of a point (u, v) at radius r, positive inside the shape. Shapes span [-1, 1].
SHAPE_SDFS: dict[str, Callable] = {
    "disc": lambda u, v, r: 0.9 - r,
    "triangle": lambda u, v, r: np.minimum(0.75 - v, 0.5 * (v + 1) - 0.87 * abs(u)),
    "cross": lambda u, v, r: np.minimum(0.33 - np.minimum(abs(u), abs(v)), 1 - np.maximum(abs(u), abs(v))),
    "ring": lambda u, v, r: 0.25 - abs(r - 0.75),
}
PATTERNS = ["plain", "striped", "dotted"]
SCENE_CLASSES = [f"{pattern} {shape}" for pattern in PATTERNS for shape in SHAPE_SDFS]


class Canvas:
    """A dark, sinusoidal background for light shapes. Points are complex numbers x + iy, with x and y in [-1, 1]."""

    def __init__(self, rng: np.random.Generator, size: int, shape_count: int) -> None:
        y, x = (np.indices((size, size), dtype=np.float32) + 0.5) / size * 2 - 1
        self.points = x + 1j * y
        first_color, second_color = rng.uniform(0, 0.45, (2, 3, 1, 1))
        self.foreground_colors = iter(rng.uniform(0.55, 1, (shape_count, 3, 1, 1)))
        a, b, c = rng.uniform(-3, 3, 3).tolist()
        self.pixels = first_color + (second_color - first_color) * (1 + np.sin(a * x + b * y + c)) / 2  # (3, S, S)

    def draw_shape(self, sdf: Callable, pattern: str, center: complex, radius: float, angle: float) -> tuple:
        """Return the shape's mask, and each pixel's coordinates u + iv in the shape's frame."""
        z = (self.points - center) * complex(np.exp(1j * angle)) / radius
        u, v = z.real, z.imag
        stripes = 2 * np.cos(11 * v)
        texture = {"plain": 0 * u, "striped": stripes, "dotted": stripes + 2 * np.cos(11 * u) - 1}[pattern].clip(0, 1)
        alpha = (sdf(u, v, abs(z)) * (radius * len(z) / 2) + 0.5).clip(0, 1)  # antialiased over one pixel
        self.pixels += (next(self.foreground_colors) * (1 - texture / 2) - self.pixels) * alpha
        return alpha > 0.5, z

    def to_array(self) -> np.ndarray:
        return (255 * self.pixels).astype(np.uint8).transpose(1, 2, 0)


class Scene(NamedTuple):
    image: Image.Image
    mask: np.ndarray  # (S, S), True on the shape
    local_coordinates: np.ndarray  # (S, S), each pixel as u + iv in the shape's frame, where the shape spans [-1, 1]


def draw_scene(index: int, size: int) -> Scene:
    """Draw a light, patterned shape on a dark background. Its class is index % 12; all else is seeded by the index."""
    rng = np.random.default_rng(index)
    pattern, shape = SCENE_CLASSES[index % len(SCENE_CLASSES)].split()
    radius = rng.uniform(0.6, 0.9)
    angle = rng.uniform(-0.3, 0.3)
    center = complex(*rng.uniform(radius - 1, 1 - radius, 2))
    canvas = Canvas(rng, size, 1)
    mask, coordinates = canvas.draw_shape(SHAPE_SDFS[shape], pattern, center, radius, angle)
    return Scene(Image.fromarray(canvas.to_array()), mask, coordinates)


# ---------------------------------------------------------------------------------------------- D. Augmentation
# Each function transforms a whole batch in [0, 1], on the batch's device, with random parameters for each image.

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@cache  # avoids a host-to-device copy in every step
def to_channel_tensor(values: tuple, device: Any = "cpu") -> Tensor:
    return torch.tensor(values, device=device).view(3, 1, 1)


def normalize(x: Tensor) -> Tensor:
    return (x - to_channel_tensor(IMAGENET_MEAN, x.device)).div_(to_channel_tensor(IMAGENET_STD, x.device))


def build_bicubic_matrix(start: Tensor, length: Tensor, input_size: int, output_size: int) -> Tensor:
    """Return matrices (..., output_size, input_size) that resample an interval of one axis, as Pillow would.

    `start` and `length` are fractions of the axis. A negative length flips the output.
    """
    step = (length * input_size / output_size)[..., None, None]  # input pixels per output pixel
    centers = start[..., None, None] * input_size + step * torch.arange(0.5, output_size, device=start.device)[:, None]
    distance = (torch.arange(0.5, input_size, device=start.device) - centers).abs_()
    distance /= step.abs().clamp(min=1)  # antialiasing: downscaling widens the kernel
    near, far = (1 - distance).relu_(), (2 - distance).relu_()
    weights = near * near * (1 - 2 * near) + far * far * (far - 1) / 2  # the cubic kernel with a = -0.5
    return weights / weights.sum(dim=-1, keepdim=True)


def resized_crop(images: Tensor, corner: Tensor, extent: Tensor, size: int) -> Tensor:
    """Crop and resize n boxes of each uint8 image: (B, 3, S, S) to (n·B, 3, size, size) in [0, 1].

    `corner` and `extent` are (2, n, B): x then y, as fractions of the image. Bicubic resizing is linear and separable,
    so it is one matrix product for the rows and one for the columns.
    """
    x_weights, y_weights = build_bicubic_matrix(corner, extent, images.shape[-1], size)  # each (n, B, size, S)
    x = torch.einsum("nbyh,bchw->nbcyw", y_weights / 255, images.float())
    return torch.einsum("nbcyw,nbxw->nbcyx", x, x_weights).flatten(0, 1).clamp_(0, 1)


def center_crop(batch: ImageBatch, size: int, fraction: float = 224 / 256) -> Tensor:
    """The standard evaluation view: the central square whose side is `fraction` of the image's shorter side."""
    extent = fraction * torch.stack([1 / batch.aspect_ratios, batch.aspect_ratios]).clamp(max=1)[:, None]
    return resized_crop(batch.images, (1 - extent) / 2, extent, size)


def sample_crop_boxes(aspect_ratios: Tensor, crop_count: int, scale: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Return corners and extents (2, n, B) of boxes with an area fraction in `scale` and a ratio in [3/4, 4/3]."""
    ratio = aspect_ratios.new_empty(11, crop_count, len(aspect_ratios))
    area = ratio.clone().uniform_(*scale)
    ratio = ratio.uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
    # As in torchvision, take the first of 10 attempts that fits. The 11th is the fallback: the largest central box.
    ratio[10] = aspect_ratios.clamp(3 / 4, 4 / 3)
    area[10] = torch.minimum(ratio[10] / aspect_ratios, aspect_ratios / ratio[10])
    extents = torch.stack([area * ratio / aspect_ratios, area * aspect_ratios / ratio]).sqrt()  # (2, 11, n, B)
    is_too_large = extents[:, :10].amax(dim=0) > 1  # (10, n, B)
    first_fit = is_too_large.cumprod(dim=0).sum(dim=0)  # (n, B)
    extent = extents.take_along_dim(first_fit[None, None], dim=1)[:, 0]
    return (1 - extent) * torch.where(first_fit < 10, torch.rand_like(extent), 0.5), extent


def random_resized_crop(
    batch: ImageBatch, crop_count: int, size: int, scale: Sequence[float], flip_p: float = 0.5
) -> Tensor:
    """Return random crops with random horizontal flips, (crop_count·B, 3, size, size), crop-major."""
    corner, extent = sample_crop_boxes(batch.aspect_ratios, crop_count, scale)
    is_flipped = torch.rand_like(extent[0]) < flip_p  # a flipped box starts at its right edge and has negative width
    corner[0] += is_flipped * extent[0]
    extent[0] *= 1 - 2 * is_flipped
    return resized_crop(batch.images, corner, extent, size)


def random_apply(x: Tensor, transformed: Tensor, p: float) -> Tensor:
    """Replace each image of `x` by its row of `transformed` with probability p."""
    return x.lerp(transformed, x.new_empty(len(x), 1, 1, 1).bernoulli_(p))


def random_grayscale(x: Tensor, p: float) -> Tensor:
    return random_apply(x, TF.rgb_to_grayscale(x), p)


def compute_luma(x: Tensor) -> Tensor:
    """(B, 3, H, W) to (B, 1, H, W), with Pillow's coefficients and fewer temporaries than rgb_to_grayscale."""
    return (0.299 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def adjust_hue(x: Tensor, hue_shift: Tensor) -> Tensor:
    """Rotate the HSV hue by hue_shift turns, which preserves each pixel's minimum and maximum channel value."""
    minimum = x.amin(dim=1, keepdim=True)
    chroma = x.amax(dim=1, keepdim=True) - minimum
    r, g, b = x.split(1, dim=1)
    hue = (1 + (g + b - r - minimum) / (chroma + 1e-8)).copysign(g - b)  # in sixths of a turn: R 0, G 2, B -2
    distance = (hue + 6 * hue_shift) - to_channel_tensor((0, 2, -2), x.device)  # to each channel's own hue
    distance = distance.sub_((distance / 6).round_(), alpha=6).abs_()  # wrapped to [0, 3]
    return minimum.addcmul(chroma, (2 - distance).clamp_(0, 1))  # a channel is maximal within 1, and minimal beyond 2


def adjust_brightness_contrast_saturation(
    x: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor
) -> Tensor:
    """Return x + amount·(x - base), where base is 0, the mean luma or the luma. At most one amount per image is set."""
    luma = compute_luma(x)
    offset = (-contrast * luma.mean(dim=(2, 3), keepdim=True)).addcmul(luma, -saturation)
    return (x * (1 + brightness + contrast + saturation)).add_(offset).clamp_(0, 1)


def color_jitter(x: Tensor, p: float, strengths: Sequence[float]) -> Tensor:
    """With probability p, jitter brightness, contrast, saturation and hue, in a random order for each image.

    `strengths` has those four limits, with the hue in turns. The result is clamped to [0, 1], so normalize afterwards.
    """
    is_applied = x.new_empty(len(x), 1, 1, 1).bernoulli_(p)  # other images get amounts of 0, which avoids branching
    amounts = torch.stack([is_applied * torch.empty_like(is_applied).uniform_(-limit, limit) for limit in strengths])
    order = torch.rand_like(amounts).argsort(dim=0)  # (4, B, 1, 1, 1)
    # Hue is the expensive step, so it runs once for all images. The others run up to 3 passes before or after it.
    for offset in range(-3, 4):
        active = amounts[:3] * (order[:3] - order[3] == offset)
        x = adjust_brightness_contrast_saturation(x, *active) if offset else adjust_hue(x, amounts[3])
    return x


# ---------------------------------------------------------------------------------------------- E. Optimization


class Schedule:
    """The length of a run, and the values that depend on the step. Steps count from 0."""

    def __init__(self, cfg: TrainConfig, sample_count: int) -> None:
        self.cfg = cfg
        self.sample_count = sample_count
        self.global_batch_size = cfg.batch_size_per_gpu * WORLD_SIZE
        self.steps_per_epoch = max(sample_count // self.global_batch_size, 1)
        self.total_steps = cfg.steps or (cfg.epochs or 1) * self.steps_per_epoch
        self.warmup_steps = self.to_steps("warmup_epochs", cfg.warmup_share)

    def to_steps(self, flag: str, default_fraction: float) -> int:
        """Convert the config field `flag` from epochs to steps. If it is None, return default_fraction of the run."""
        epochs = getattr(self.cfg, flag)
        steps = round(default_fraction * self.total_steps if epochs is None else epochs * self.steps_per_epoch)
        message = f"--{flag} is {epochs} epochs, which is longer than the run's {self.total_steps} steps."
        check_input(steps <= self.total_steps, message)
        return steps

    def interpolate_cosine(self, start: float, end: float, step: int, start_step: int = 0) -> float:
        """Follow a half cosine from `start` at start_step to `end` at the end of the run."""
        progress = (step - start_step) / (self.total_steps - start_step)
        return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2

    def get_learning_rate(self, step: int) -> float:
        """A linear warm-up from 0, a constant phase, then the decay."""
        cfg = self.cfg
        peak = cfg.lr * self.global_batch_size / 256
        end = min(cfg.min_lr, peak)
        decay_start = max(round(cfg.hold_lr * self.total_steps), self.warmup_steps)
        if step < self.warmup_steps:
            return peak * step / max(self.warmup_steps - 1, 1)
        if step < decay_start:
            return peak
        if cfg.schedule == "steps":
            return peak * 0.1 ** sum(step >= fraction * self.total_steps for fraction in (0.8, 0.9, 0.95))
        if cfg.schedule == "linear":
            return peak + (end - peak) * (step - decay_start) / (self.total_steps - decay_start)
        return self.interpolate_cosine(peak, end, step, decay_start)

    def get_weight_decay(self, step: int) -> float:
        start, end = self.cfg.weight_decay, self.cfg.weight_decay_end
        return self.interpolate_cosine(start, start if end is None else end, step)

    def set_lr_and_weight_decay(self, optimizer: Optimizer, step: int) -> float:
        """Update the parameter groups of an optimizer from build_optimizer, and return the learning rate."""
        lr = self.get_learning_rate(step)
        for group in optimizer.param_groups:
            group.update(lr=lr * group.get("lr_ratio", 1), weight_decay=self.get_weight_decay(step) * group["decays"])
        return lr

    def get_batch_indices(self, step: int) -> Tensor:
        """Return the global batch's sample indices. An epoch drops its last partial batch; a tiny dataset repeats."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        order = get_permutation(self.sample_count, self.cfg.seed, epoch, 1)
        return order[(batch_index * self.global_batch_size + torch.arange(self.global_batch_size)) % len(order)]


def clip_gradients(model: nn.Module, max_norm: float) -> None:
    """Clip each parameter's gradient separately to max_norm, as DINO does. A max_norm of 0 disables clipping."""
    if max_norm:
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients))  # one kernel launch for the list, instead of hundreds
        torch._foreach_mul_(gradients, (max_norm / (norms + 1e-6)).clamp(max=1).unbind())


class LARS(Optimizer):
    """SGD with momentum, where each matrix's update is proportional to the matrix's norm (You et al. 2017)."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if (update := weight.grad) is None:
                    continue
                if weight.ndim > 1:
                    update = update + group["weight_decay"] * weight
                    weight_norm, update_norm = weight.norm(), update.norm()
                    update *= torch.where((weight_norm > 0) & (update_norm > 0), 0.001 * weight_norm / update_norm, 1)
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.sub_(momentum.mul_(0.9).add_(update), alpha=group["lr"])


def orthogonalize_matrices(x: Tensor) -> Tensor:
    """Push the singular values of a stack of matrices towards 1, with five Newton-Schulz iterations."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize_matrices(x.mT).mT  # keeps the Gram matrix small
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):  # each singular value s becomes 3.4445 s - 4.775 s³ + 2.0315 s⁵
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """Orthogonalized momentum (Jordan et al. 2024): a matrix's update is equally large in every singular direction.

    A group with the key "muon" holds matrices of one shape, which are updated as one stack. Other groups use AdamW.
    torch.optim.Muon always computes in bf16, which is 100 times slower on many CPUs.
    """

    __setstate__ = Optimizer.__setstate__  # AdamW's version expects AdamW state for every parameter

    def __init__(self, groups: list[dict], autocast: Callable) -> None:
        # `fused` is set per group. As a default, it would make GradScaler leave skipping an overflowed step to us.
        super().__init__([group | {"fused": True} for group in groups])
        self.autocast = autocast

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if "muon" not in group:
                continue
            weights = group["params"]
            gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
            gradient = torch.stack(gradients).flatten(2)  # a convolution's kernel is flattened to a matrix
            momentum = self.state[weights[0]].setdefault("momentum", torch.zeros_like(gradient)).lerp_(gradient, 0.05)
            with self.autocast():
                updates = orthogonalize_matrices(gradient.lerp(momentum, 0.95))  # Nesterov momentum
            lr = group["lr"] * 0.3 * math.sqrt(max(updates.shape[1:]))  # matches AdamW's update RMS, to share its lr
            for weight, update in zip(weights, updates.float().contiguous(), strict=True):
                if weight.grad is not None:  # skip frozen weights
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view_as(weight), alpha=lr)
                    weight.grad = None  # so that AdamW skips it
        super().step()


def build_optimizer(model: Any, name: str, autocast: Callable, backbone_lr_ratio: float = 1) -> Optimizer:
    """Group the parameters for Schedule.set_lr_and_weight_decay. Biases and norms get no weight decay.

    Muon gets every parameter with ndim > 1 unless its name contains token, pos_embed, text_embed or last_layer.
    """
    if backbone_lr_ratio != 1:  # for a model from build_classifier
        optimizer = build_optimizer(nn.ModuleDict({"last_layer": model.last_layer}), name, autocast)
        for group in build_optimizer(model.backbone, name, autocast).param_groups:
            optimizer.add_param_group(group | {"lr_ratio": backbone_lr_ratio})
        return optimizer
    vectors = []
    matrices = []
    muon_matrices = defaultdict(list)  # by shape
    for key, parameter in model.named_parameters():
        if parameter.ndim <= 1:
            vectors.append(parameter)
        elif name == "muon" and not re.search("token|pos_embed|text_embed|last_layer", key):  # their rows are unrelated
            muon_matrices[parameter.shape].append(parameter)
        else:
            matrices.append(parameter)
    groups: list[dict] = [{"params": matrices, "decays": True}, {"params": vectors, "decays": False}]
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=0.9)
    if name == "lars":
        return LARS(groups, {})
    if name == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    groups += [{"params": stack, "decays": True, "muon": True} for stack in muon_matrices.values()]
    return Muon(groups, autocast)


# ---------------------------------------------------------------------------------------------- F. Metrics


def compute_percentage(is_correct: Tensor) -> float:
    return round(100 * int(is_correct.sum()) / len(is_correct), 2)


def compute_majority_baseline(labels: Tensor) -> float:
    """Return the accuracy of always predicting the most frequent class."""
    return compute_percentage(labels == labels.mode().values)


def find_nearest_neighbors(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k highest cosine similarities to rows of `bank`, and their indices: both (queries, k), best first.

    The bank is processed in chunks, so neither the full similarity matrix nor a normalized bank is ever in memory.
    """
    queries = F.normalize(queries)
    similarities = queries[:, :0]
    indices = similarities.long()
    for start in range(0, len(bank), 16384):
        chunk = F.normalize(bank[start : start + 16384].to(queries.device))
        best = [(query_chunk @ chunk.T).topk(min(k, len(chunk))) for query_chunk in queries.split(256)]
        chunk_similarities, chunk_indices = map(torch.cat, zip(*best, strict=True))
        similarities = torch.cat([similarities, chunk_similarities], dim=1)
        similarities, kept = similarities.topk(min(k, similarities.shape[1]))
        indices = torch.cat([indices, chunk_indices + start], dim=1).gather(1, kept)
    return similarities.cpu(), indices.cpu()


def compute_knn_votes(
    bank: Tensor, labels: Tensor, queries: Tensor, ks: Sequence[int], temperature: float = 0.07
) -> list[Tensor]:
    """For each k, return votes (queries, classes) of the k nearest rows of `bank`, weighted by exp(cosine / τ)."""
    similarities, indices = find_nearest_neighbors(bank, queries, max(ks))
    weights = (similarities / temperature).softmax(dim=1)  # proportional to the exponential, and cannot overflow
    votes = weights.new_zeros(len(queries), int(labels.max()) + 1)
    return [votes.scatter_add(1, labels[indices[:, :k]], weights[:, :k]) for k in ks]


# ---------------------------------------------------------------------------------------------- G. Plots

PALETTE = ["#0072b2", "#d55e00", "#009e73", "#666", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a", "#000"]


def get_palette_color(index: int) -> str:
    """Return the color of a curve or class: one of ten distinct colors, then hues spaced by the golden angle."""
    return PALETTE[index] if index < 10 else f"hsl({137 * index % 360}, 80%, {30 + 10 * (index % 3)}%)"


def create_canvas(width: int, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """Return a white image and its drawing context."""
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(24)
    return image, draw


def draw_image_grid(tiles: Sequence[tuple], columns: int, height: int = 320) -> Image.Image:
    """Lay out (caption, image) tiles in rows of one height. An image may be a tensor (3, H, W) in [0, 1]."""
    images = []
    for _, tile in tiles:
        image = TF.to_pil_image(tile.clamp(0, 1)) if isinstance(tile, Tensor) else tile
        resample = Image.Resampling.NEAREST if 5 * image.height < height else Image.Resampling.BICUBIC
        images.append(image.resize((min(math.ceil(height * image.width / image.height), 4 * height), height), resample))
    gap = height // 30 + 2
    font_size = 14 + height // 50
    widths = [gap + max(image.width for image in images[i::columns]) for i in range(min(columns, len(images)))]
    row_height = height + gap + (font_size + 6) * max(len(caption.splitlines()) for caption, _ in tiles)
    grid, draw = create_canvas(gap + sum(widths), gap + row_height * math.ceil(len(tiles) / columns))
    for i, (caption, _) in enumerate(tiles):
        left = gap + sum(widths[: i % columns])
        top = row_height * (i // columns + 1) - height
        grid.paste(images[i], (left, top))
        draw.text((left, top - 3), caption, "#222222", ImageFont.load_default(font_size), anchor="ld")
    return grid


def compute_axis_ticks(values: Sequence[float]) -> np.ndarray:
    """Return round tick values that cover 0 and all of `values`."""
    low, high = min(0, *values), max(0, *values)
    span = high - low or 1
    step = min(x for x in np.array([1, 2, 5, 10]) * 10.0 ** math.floor(math.log10(span / 6)) if span <= 6 * x)
    return step * np.arange(low // step, math.ceil((low + span) / step) + 1)


def draw_line_plot(curves: dict, last_step: int, height: int) -> Image.Image:
    """Plot {name: [(step, value), ...]} on shared axes, above a legend. A single point becomes a horizontal line."""
    image, draw = create_canvas(880, height)  # the axes take 700 x 480 pixels
    y_ticks = compute_axis_ticks([y for points in curves.values() for _, y in points])

    def to_pixel(x: float, y: float) -> tuple[float, float]:
        return 120 + 700 * x / last_step, 500 - 480 * (y - y_ticks[0]) / np.ptp(y_ticks)

    for y in y_ticks:
        draw.line([to_pixel(0, y), to_pixel(last_step, y)], "#dddddd", 2)
        draw.text(to_pixel(0, y), f"{y:g}  ", "#444444", anchor="rm")
    if last_step > 1:
        draw.text((470, 545), "training step", "#444444", anchor="ma")
        for x in compute_axis_ticks([last_step]):
            if x <= last_step:
                draw.text(to_pixel(x, y_ticks[0]), f"\n{x:,g}", "#444444", anchor="ma", spacing=-14)
    for i, (name, points) in enumerate(curves.items()):
        if len(points) == 1:
            [(_, y)] = points
            points = [(0, y), (last_step, y)]
            name += f" = {y:.4g}"  # the line may be hidden under another
        if points:
            color = get_palette_color(i)
            draw.line([to_pixel(*point) for point in points], color, 4, "curve")
            draw.text((40, 585 + 32 * i), name, color, ImageFont.load_default(min(24, 1500 / len(name))))
    return image


def draw_plots(plots: dict) -> Image.Image:
    """Draw {y-axis title: {name: [(step, value), ...]}} as a grid of line plots."""
    last_step = max(step for curves in plots.values() for points in curves.values() for step, _ in points) or 1
    height = 610 + 32 * max(map(len, plots.values()))
    return draw_image_grid([(title, draw_line_plot(x, last_step, height)) for title, x in plots.items()], 3, height)


def group_curves(history: list[Metrics], plot_groups: dict) -> dict:
    """Convert log records for draw_plots. plot_groups is {title: regex of keys}; any other key gets its own plot."""
    plots: dict = defaultdict(lambda: defaultdict(list))
    for record in history:
        for key, value in record.items():
            if key not in ("step", "epoch") and value is not None and math.isfinite(value):
                title = next((title for title in plot_groups if re.search(plot_groups[title], key)), key)
                plots[title][key].append((record["step"], value))
    return {title: plots[title] for title in plot_groups | plots if title in plots}  # plot_groups come first


def draw_confusion_matrix(counts: Tensor, names: list[str]) -> Image.Image:
    """Draw counts[true class, predicted class]. Rows have names and numbers; columns have only numbers."""
    left = 90 + 14 * max(8, *(len(name[:40]) for name in names))
    cell = max(56, 560 // len(names))
    image, draw = create_canvas(left + cell * len(names) + 10, 100 + cell * len(names))
    draw.text((left - 12, 65), "True class", "black", anchor="rm")
    draw.text((left, 25), "Predicted class, by its number", "black", anchor="lm")
    for i, (name, row) in enumerate(zip(names, counts, strict=True)):
        y = 90 + cell * (i + 0.5)
        draw.text((left - 12, y), f"{name[:40]} ({i + 1})", "black", anchor="rm")
        draw.text((left + cell * (i + 0.5), 65), f"{i + 1}", "black", anchor="mm")
        for j, fraction in enumerate((row / row.sum().clamp(min=1)).tolist()):
            x = left + cell * (j + 0.5)
            fill = f"hsl({205 if i == j else 20}, 80%, {97 - 42 * fraction**0.5:.0f}%)"  # errors are orange
            draw.rectangle([x - cell / 2, y - cell / 2, x + cell / 2, y + cell / 2], fill, "white")
            draw.text((x, y), f"{row[j] or ''}", "black", anchor="mm")
    return image


def draw_heatmap(values: Tensor, image: Tensor) -> Tensor:
    """Map values (..., H, W) in [0, 1] to inferno colors (..., 3, H, W), blended over the image in grayscale."""
    stops = torch.tensor([[0, 0, 4], [87, 16, 110], [188, 55, 84], [249, 142, 9], [252, 255, 164]]) / 255
    weights = (1 - (4 * values.clamp(0, 1)[..., None] - torch.arange(5)).abs()).relu()  # linear interpolation
    return 0.75 * (weights @ stops).movedim(-1, -3) + 0.25 * compute_luma(image[None])[0]


def draw_filters(backbone: Backbone) -> Image.Image:
    """Draw a ResNet's 64 first-layer filters, or the principal components of a ViT's, as in the ViT paper."""
    filters = next(weight for weight in backbone.parameters() if weight.ndim == 4).detach().cpu()
    name = "filter"
    if isinstance(backbone, ViT):
        _, _, components = torch.linalg.svd((filters - filters.mean(dim=0)).flatten(1), full_matrices=False)
        filters = components[:32].unflatten(1, filters.shape[1:])
        name = "component"
    tiles = [(f"{name} {i}", 0.5 + 0.5 * x / x.abs().max()) for i, x in enumerate(filters, 1)]  # zero is gray
    return draw_image_grid(tiles, 8, 176)


# ---------------------------------------------------------------------------------------------- H. Execution
# ------------------------------------------------ Collectives: under torchrun, every rank must make the same calls


def all_reduce_mean(x: Tensor) -> Tensor:
    if WORLD_SIZE > 1:
        dist.all_reduce(x := x.detach() / WORLD_SIZE)
    return x


def all_gather_list(items: list, rank_zero_only: bool = False) -> list:
    """Concatenate every rank's `items` in rank order. With rank_zero_only, other ranks receive an empty list."""
    if WORLD_SIZE == 1:
        return items
    gathered: list = [[] for _ in range(WORLD_SIZE)]
    if rank_zero_only:
        dist.gather_object(items, gathered if RANK == 0 else None, dst=0)
    else:
        dist.all_gather_object(gathered, items)
    return [*rank_items for rank_items in gathered]


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Run `function` on rank 0, and broadcast its return value or InputError to all ranks."""
    result: list
    try:
        result = [function() if RANK == 0 else None]
    except InputError as error:
        result = [error]
    tune_malloc()  # parsing a large file frees gigabytes
    if WORLD_SIZE > 1:
        dist.broadcast_object_list(result)
        tune_malloc()  # the broadcast frees two copies on each rank
    if isinstance(result[0], InputError):
        raise result[0]
    return result[0]


def shard_batches(indices: Tensor, batch_size: int) -> list[Tensor]:
    """Return this rank's shard of `indices`, in batches. Shards are not padded, so they may be uneven or empty."""
    return [batch for batch in indices.tensor_split(WORLD_SIZE)[RANK].split(batch_size) if len(batch)]


# ------------------------------------------------ Device, precision and data loaders

START_METHOD = "fork" if sys.platform == "linux" else None  # forked workers start instantly and share the dataset


def tune_malloc() -> None:
    """Return glibc's free memory to the system once, and otherwise keep it: page faults cost 20% of a CPU step."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX: allocate everything on the heap
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap automatically
        libc.malloc_trim(0)


def select_device(name: str) -> torch.device:
    """Resolve --device for this rank."""
    if name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if name == "mps" and WORLD_SIZE > 1:  # MPS has no distributed backend
            name = "cpu"
        if name == "cpu" and torch.cuda.device_count():
            warn_once("PyTorch cannot use this machine's GPU, probably because its driver is too old. Using the CPU.")
    if name == "cuda":
        name += ":" + os.getenv("LOCAL_RANK", "0")
    with wrap_errors(f"--device is {name}, which this PyTorch cannot use"):
        if name.startswith("cuda"):
            torch.cuda.set_device(name)
        return torch.empty(0, device=name).device


def select_precision(device: torch.device) -> str:
    """Use bf16 only if the hardware supports it: emulated, it is far slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def init_dataloader_worker(worker_id: int) -> None:
    """SIGINT and SIGTERM reach the workers too, but the trainer needs them until it has saved a checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(120))  # SIGALRM ends the worker after 120 seconds


@dataclass(frozen=True)
class Runtime:
    """The device, the precision and the data loaders of this process."""

    device: torch.device
    precision: str
    worker_count: int

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32")

    def iterate_batches(self, dataset: Dataset, batch_indices: Iterable[Tensor]) -> Generator:
        """Yield dataset[indices], a NamedTuple of tensors, on the device, for each tensor in batch_indices."""
        pin_memory = self.device.type == "cuda"
        worker_count = 0 if getattr(dataset, "in_memory", False) else self.worker_count
        loader: Any = iter(
            DataLoader(
                dataset,
                batch_size=None,  # the dataset returns whole batches
                sampler=batch_indices,
                num_workers=worker_count,
                pin_memory=pin_memory,
                worker_init_fn=init_dataloader_worker,
                multiprocessing_context=START_METHOD if worker_count else None,
            )
        )
        try:
            for batch in loader:
                yield type(batch)(*(x.to(self.device, non_blocking=pin_memory) for x in batch))
        finally:
            if worker_count:  # callers must close this generator, or exiting waits for the workers' delayed SIGTERM
                loader._shutdown_workers()

    @torch.no_grad()
    def run_inference(
        self, function: Callable, dataset: Any, indices: Tensor | None = None, batch_size: int = 64
    ) -> tuple[Tensor, Tensor]:
        """Collective: return function(batch) and the labels, on the CPU, of the readable samples (default: all)."""
        if indices is None:
            indices = torch.arange(len(dataset))
        with closing(self.iterate_batches(dataset, shard_batches(indices, batch_size))) as batches:
            pairs = all_gather_list([(function(batch).cpu(), batch.labels.cpu()) for batch in batches])
        outputs, labels = map(torch.cat, zip(*pairs, strict=True))
        is_readable = labels.view(len(labels), -1)[:, 0] != IGNORE_LABEL  # labels may be multi-hot
        check_input(is_readable.any(), f"None of the {len(labels):,} images to evaluate can be read.")
        return outputs[is_readable], labels[is_readable]


def init_runtime(cfg: DeviceConfig) -> Runtime:
    """Select the device and the precision, and join torchrun's process group."""
    tune_malloc()
    device = select_device(cfg.device)
    if WORLD_SIZE > 1 and not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
        timeout = timedelta(hours=1)  # rank 0 may read or score a whole dataset while the others wait
        dist.init_process_group(backend, cfg.dist_url, timeout, WORLD_SIZE, RANK)
    precision = select_precision(device) if cfg.precision == "auto" else cfg.precision
    return Runtime(device, precision, get_default_worker_count() if cfg.num_workers is None else cfg.num_workers)


# ------------------------------------------------ The output directory

# These keys of run-settings.json and of a checkpoint's "settings" are part of the file format. The rest are flags.
SCRIPT_KEY, COMMAND_KEY = "the script", "the command"
BATCH_SIZE_KEY, FINGERPRINT_KEY = "the total batch size", "the list of files"


class OutputDirectory:
    """The files of one command with one config. The first write claims the directory, and results.json finishes it.

    The same command resumes it, or reports that it is finished. Any other command or config is rejected up front.
    """

    def __init__(
        self, cfg: CommandConfig, run_config: dict, checkpoint: Checkpoint, argv: Sequence[str], explicit_flags: list
    ) -> None:
        self.launch_id = secrets.token_hex(3)
        new_name = f"runs/{run_config[SCRIPT_KEY]}-{run_config[COMMAND_KEY]}-{time.strftime('%Y%m%d-%H%M%S')}"
        self.path: Path = all_gather_list([Path(cfg.output_dir or f"{new_name}-{self.launch_id}")])[0]  # rank 0's
        self.argv = argv if cfg.output_dir else [*argv, "--output_dir", self.path.as_posix()]  # resumes this run
        self.run_config = run_config
        self.explicit_flags = explicit_flags  # saved for `eval.py compare`
        self.checkpoint = checkpoint  # the one to resume from; empty in a new run
        self.owner = self.read_owner()
        self.saved_run_config = self.owner | checkpoint.get("settings", {})
        self.written_names: set[str] = set()
        self.ascii_labels: dict[str, str] = {}  # see to_ascii_labels
        # For results.json:
        self.start_time = time.perf_counter()
        self.metadata = {key: value for key, value in vars(cfg).items() if key in ("pretrained_weights", "data_path")}
        self.skipped_files = set(checkpoint.get("left_out", []))
        self.val_files: list[str] = []

        if self.saved_run_config:
            self.check_saved_flags(cfg)
        elif self.path.exists():
            for name in os.listdir(self.path):
                message = f"--output_dir {self.path} already contains {name}; expected a new or empty directory."
                check_input(name.startswith(".") or name in cfg.stage_names, message)
        all_gather_list([])  # a barrier: no rank writes until all have checked

    @property
    def is_finished(self) -> bool:
        return (self.path / "results.json").exists()

    def read_owner(self) -> dict:
        """Return the contents of run-settings.json, which identify the launch that last claimed the directory."""
        path = self.path / RUN_CONFIG_FILENAME
        return read_json(path) if path.exists() else {}

    def check_saved_flags(self, cfg: CommandConfig) -> None:
        """Compare the flags of both configs. A flag that was added since had its default; a removed one is an error."""
        saved = self.saved_run_config
        defaults = {f"--{name}": flag.default for name, flag in get_flag_fields(cfg).items()}
        removed = {key: "undefined" for key in saved if key.startswith("--") and key not in defaults}
        self.saved_run_config = defaults | saved
        if FINGERPRINT_KEY in saved and not self.is_finished:  # the data may move: register_dataset compares it instead
            del self.saved_run_config["--data_path"]
        self.update_run_config(dict.fromkeys([SCRIPT_KEY, COMMAND_KEY]) | removed | self.run_config)  # in this order

    def update_run_config(self, values: dict) -> None:
        """Add values that identify the run, and check that they match those of the run that owns the directory."""
        self.run_config |= values
        for key, value in values.items():
            saved = self.saved_run_config.get(key, value)
            message = f"In {self.path}, {key} was {saved}, not {value}; restore it, or use another --output_dir."
            check_input(str(saved) == str(value), message)

    def register_dataset(self, data: DatasetSplits) -> None:
        """Make the dataset part of the run's identity, and print and record its summary."""
        self.update_run_config({FINGERPRINT_KEY: hashlib.sha256(data.fingerprint).hexdigest()[:16]})
        self.skipped_files.update(data.skipped_files)
        self.metadata["split"] = data.summary
        print_rank_zero(f"Images: {data.summary}")
        train_files, self.val_files = data.files
        if 0 < (val_count := len(self.val_files)) < 50:
            print_rank_zero(f"With {val_count} held-out images, scores are noisy: each counts for {1 / val_count:.0%}.")
        self.report_train_overlap("held_out", train_files, self.val_files)

    def report_train_overlap(self, name: str, train_files: list[str], val_files: list[str]) -> None:
        """Count the val_files that duplicate a training file, which a user's own splits may contain."""
        originals = find_duplicates(train_files + val_files)[len(train_files) :] if RANK == 0 else []
        # Corrupt files are often identical, so count only those that decode.
        overlap = sum(1 for i in originals if i < len(train_files) and try_load_image(train_files[i], set()))
        if overlap:
            self.metadata[f"{name}_images_also_trained_on"] = overlap
            print_rank_zero(
                f"{overlap:,} of {len(val_files):,} scored images are also trained on; scores are inflated."
            )

    def claim_path(self, name: str) -> Path:
        """On rank 0, claim the directory for this launch, and return the path at which to write the file `name`."""
        parts = Path(name).parts
        check_input(".." not in parts and not Path(name).anchor, f"The path {name} is outside {self.path}.")
        is_owner = self.read_owner() == self.owner and not self.is_finished
        check_input(is_owner, f"{self.path} was removed or taken over by another run, so this run stops.")
        if not self.written_names:
            self.owner = {key: str(value) for key, value in self.run_config.items()}
            self.owner |= {"launch": self.launch_id, "typed": self.explicit_flags}
            write_atomic(self.path / RUN_CONFIG_FILENAME, self.owner)
        if parts[0] not in self.written_names and (stale := self.path / parts[0]).is_dir():
            stale.rename(f"{stale}.before-{self.launch_id}")  # a failed attempt's files must not mix with this one's
        self.written_names.add(parts[0])
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def save_file(self, name: str, content: Any) -> None:
        """On rank 0, write `content` as write_atomic does."""
        if RANK == 0:
            write_atomic(self.claim_path(name), content)

    def save_results(self, scores: Metrics) -> Metrics:
        """Collective: write results.json, which marks the run as finished, and return its contents."""
        results = scores | {"seconds": round(time.perf_counter() - self.start_time, 1)} | self.metadata
        skipped_files = set(all_gather_list(list(self.skipped_files)))
        if self.val_files:
            self.save_file("held_out.json", [path for path in self.val_files if path not in skipped_files])
        if skipped_files:
            results["images_left_out"] = sorted(skipped_files)
            print_rank_zero(f"Skipped images, listed in results.json: {len(skipped_files):,}")
        self.save_file("results.json", results)
        return all_gather_list([results])[0]  # also a barrier, so that no rank reads an incomplete directory


def to_ascii_labels(texts: Sequence[str], output: OutputDirectory) -> list[str]:
    """Pillow's font has only ASCII. Give any other text a numbered ASCII label, and save the mapping in labels.json."""
    labels = output.ascii_labels
    for text in texts:
        if not text.isascii():
            letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
            labels.setdefault(text, f"{letters} #{len(labels) + 1}".strip())
            warn_once(f"In figures, {labels[text]!r} stands for {text!r}.")
    if labels:
        texts_by_label = {label: text for text, label in labels.items()}
        output.save_file("labels.json", json.dumps(texts_by_label, ensure_ascii=False, indent=1))
    return [labels.get(text, text) for text in texts]


def report_class_accuracy(output: OutputDirectory, predictions: Tensor, labels: Tensor, names: Sequence[str]) -> float:
    """Return top-1 accuracy. Write the accuracy of each class to classes.json, and the errors to confusion.png."""
    is_correct = predictions == labels
    per_class = {}
    for label in labels.unique():
        class_is_correct = is_correct[labels == label]
        per_class[names[label]] = {"images": len(class_is_correct), "top1": compute_percentage(class_is_correct)}
    output.save_file("classes.json", per_class)
    error_counts = torch.cat([predictions[~is_correct], labels[~is_correct]]).bincount(minlength=len(names))
    shown = sorted(error_counts.argsort(descending=True, stable=True)[:25].tolist())  # the 25 most confused classes
    counts = torch.stack([predictions[labels == label].bincount(minlength=len(names))[shown] for label in shown])
    output.save_file("confusion.png", draw_confusion_matrix(counts, to_ascii_labels([names[i] for i in shown], output)))
    return compute_percentage(is_correct)


# ------------------------------------------------ Training

LOG_INTERVAL_STEPS = 10
CHECKPOINT_INTERVAL_SECONDS = 60


def select_knn_bank(data: DatasetSplits) -> tuple[Tensor, int]:
    """Return the indices of the training images that vote in compute_knn_accuracy, and k."""
    if isinstance(data.train.sources[0], int):  # on synthetic scenes, even raw pixels do well with thousands of labels
        return torch.arange(20 * len(data.class_names)), 5
    return get_evenly_spaced_indices(10_000, len(data.train)), 20


def compute_knn_accuracy(
    trainer: Trainer, network: Callable, size: int, crop_fraction: float = 224 / 256, save_classes: bool = False
) -> float:
    """Return the held-out k-NN accuracy of `network`, which maps center crops in [0, 1] to features."""
    data = trainer.data
    extract = partial(trainer.runtime.run_inference, lambda batch: network(center_crop(batch, size, crop_fraction)))
    bank_indices, k = select_knn_bank(data)
    bank, bank_labels = extract(data.train, bank_indices)
    queries, labels = extract(data.val)
    predictions = compute_knn_votes(bank, bank_labels, queries, [k])[0].argmax(dim=1)
    if save_classes:
        return report_class_accuracy(trainer.output, predictions, labels, data.class_names)
    return compute_percentage(predictions == labels)


def flatten_pixels(images: Tensor) -> Tensor:
    """Return the features of the raw-pixel baseline: each image minus its mean, flattened."""
    return (images - images.mean(dim=(1, 2, 3), keepdim=True)).flatten(1)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Append SIGINT and SIGTERM to the yielded list instead of exiting, so that the current step can be saved."""
    received: list[int] = []
    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread can set signal handlers
            for signum in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signum, lambda signum, _: received.append(signum))
                stack.callback(signal.signal, signum, previous_handler)
        yield received


def print_run_header(
    cfg: TrainConfig, runtime: Runtime, output: OutputDirectory, schedule: Schedule, step: int
) -> None:
    spec = cfg.backbone_config
    patches = f", patches of {spec.patch_size} px at stride {spec.stride}" if spec.arch in VITS else ""
    launcher = f"torchrun --standalone --nproc_per_node {WORLD_SIZE}" if WORLD_SIZE > 1 else "python"
    module = output.run_config[SCRIPT_KEY]
    script = sys.argv[:1] if Path(sys.argv[0]).stem == module else ["-m", module]
    quote = subprocess.list2cmdline if sys.platform == "win32" else shlex.join  # cmd.exe has no single quotes
    print_rank_zero(
        f"Device: {WORLD_SIZE} x {runtime.device.type} in {runtime.precision}\n"
        f"Preset: {cfg.preset}\n"
        f"Model: {spec.arch}, images of {spec.image_size} px{patches}\n"
        f"Steps: {step:,} of {schedule.total_steps:,} completed, global batch size {schedule.global_batch_size}\n"
        f"To resume: {launcher} {quote([*script, *output.argv])}"
    )
    if runtime.device.type == "cuda" and torch.cuda.device_count() > WORLD_SIZE:
        print_rank_zero("To use all the GPUs, launch a new run with torchrun --standalone --nproc_per_node gpu.")


def compile_blocks(model: nn.Module) -> None:
    torch._dynamo.config.recompile_limit = 256  # blocks differ in drop_path, input shape and mode
    for module in model.modules():
        if isinstance(module, Block):
            module.compile()


class Trainer:
    """What every training loop needs besides its method: batches, seeds, DDP, logging, checkpoints and resuming."""

    def __init__(
        self,
        cfg: TrainConfig,
        runtime: Runtime,
        output: OutputDirectory,
        data: DatasetSplits,
        model: nn.Module,
        backbone: Backbone,
        optimizer: Optimizer,
        **extra_modules: nn.Module,
    ) -> None:
        """`model` is trained, and extra_modules are saved with it. `backbone`, a submodule of either, is exported."""
        self.cfg = cfg
        self.runtime = runtime
        self.output = output
        self.data = data
        self.backbone = backbone
        self.modules = nn.ModuleList([model, *extra_modules.values()])
        self.schedule = Schedule(cfg, len(data.train))
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.stateful_objects: dict = {"model": model, **extra_modules, "scaler": self.scaler, "optimizer0": optimizer}
        self.step = 0  # the number of completed steps, which is also the index of the next
        self.training_seconds = 0.0
        self.history: list[Metrics] = []  # the records of log.txt
        self.pending_metrics: Metrics = {}

        output.register_dataset(data)
        if output.checkpoint:
            self.load_checkpoint(output.checkpoint, optimizer)
        output.checkpoint = cfg.pretrained_checkpoint = {}  # frees up to gigabytes
        print_run_header(cfg, runtime, output, self.schedule, self.step)

        if cfg.compile:
            compile_blocks(self.modules)
        self.model = model  # call this in the loop: under torchrun, it averages gradients across ranks
        if WORLD_SIZE > 1:
            if runtime.device.type == "cuda":  # SyncBatchNorm requires GPUs
                nn.SyncBatchNorm.convert_sync_batchnorm(self.modules)
            self.model = nn.parallel.DistributedDataParallel(model)

    def iterate_steps(
        self,
        evaluate: Callable[[int], Metrics],
        evaluation_cost: float | None = None,
        evaluate_first: bool = False,
        get_batch_indices: Callable | None = None,
        plot_groups: dict | None = None,
    ) -> Iterator[tuple[int, Any]]:
        """Yield (step, batch) for the remaining steps. Between steps, log, evaluate and save; at the end, plot.

        evaluate(completed steps) returns scores. It runs in evaluation mode without gradients, also before the first
        step if evaluate_first. Unless --evaluations is given, it runs up to 10 times within 15% of the training time,
        assuming that it takes as long as training on evaluation_cost images (default: len(data.val)).
        get_batch_indices(step) replaces Schedule's shuffle. plot_groups is for group_curves.
        """
        cfg, schedule = self.cfg, self.schedule
        total_steps = schedule.total_steps
        image_count = total_steps * schedule.global_batch_size
        max_evaluation_count = int(0.15 * image_count / (evaluation_cost or len(self.data.val)))
        evaluation_count = min(max(max_evaluation_count, 1), 10) if cfg.evaluations is None else cfg.evaluations
        if evaluate_first and evaluation_count and self.step == 0:
            self.history.append({"step": 0, "epoch": 0} | self.run_evaluation(evaluate))

        steps = range(self.step, total_steps)
        global_indices = map(get_batch_indices or schedule.get_batch_indices, steps)
        batches = self.runtime.iterate_batches(self.data.train, (x.chunk(WORLD_SIZE)[RANK] for x in global_indices))
        step_start_time = save_time = time.perf_counter()
        with defer_signals() as signals, closing(batches):
            for step, batch in zip(track_progress(steps, "Training", total_steps, self.step), batches, strict=True):
                # Randomness depends only on (seed, step, rank), so a resumed run needs no saved RNG state.
                torch.manual_seed(np.random.default_rng([cfg.seed, step, RANK]).integers(2**32))
                yield step, batch
                self.step += 1
                self.training_seconds += time.perf_counter() - step_start_time

                epoch = step // schedule.steps_per_epoch
                is_last = self.step == total_steps
                should_stop = WORLD_SIZE == 1 and any(signals)
                should_evaluate = self.step * evaluation_count // total_steps > step * evaluation_count // total_steps
                # Reading a metric synchronizes with the GPU, so most steps write no record.
                if self.step % LOG_INTERVAL_STEPS == 0 or step == 0 or is_last or should_evaluate:
                    self.write_log_record(epoch, self.run_evaluation(evaluate) if should_evaluate else {})
                    should_stop = any(all_gather_list(signals))  # all ranks must stop at the same step
                is_epoch_end = self.step % schedule.steps_per_epoch == 0
                keep_copy = cfg.saveckp_freq and is_epoch_end and epoch % cfg.saveckp_freq == 0
                if should_stop or is_last or keep_copy or time.perf_counter() - save_time > CHECKPOINT_INTERVAL_SECONDS:
                    self.save_checkpoint("checkpoint.pth")
                    if keep_copy:
                        self.save_checkpoint(f"checkpoint{epoch:04}.pth")
                    save_time = time.perf_counter()
                check_input(not should_stop, f"Stopped and saved at step {self.step}; see 'To resume' above.")
                step_start_time = time.perf_counter()

        self.output.metadata.update(steps=total_steps, images_per_second=round(image_count / self.training_seconds, 2))
        plots = group_curves(self.history, plot_groups or {"Accuracy, %": "top1"})
        self.output.save_file("curves.png", draw_plots(plots))

    def log_metrics(self, **metrics: Tensor | float) -> None:
        """Record scalars; train_loss is required. Every 10 steps, the latest values go into log.txt and curves.png."""
        self.pending_metrics |= metrics

    def get_final_metrics(self, *prefixes: str) -> Metrics:
        """Return the last record's metrics whose keys have these prefixes, and the baselines from step 0."""
        scores = {key: x for key, x in self.history[-1].items() if key.startswith(prefixes)}
        return scores | {key: x for key, x in self.history[0].items() if key.endswith(("_untrained", "_pixels"))}

    @torch.no_grad()
    def run_evaluation(self, evaluate: Callable) -> Metrics:
        training_modules = [module for module in self.modules if module.training]
        self.modules.eval()
        scores = evaluate(self.step)
        for module in training_modules:
            module.train()
        if scores:
            print_rank_zero(f"Step {self.step}: {'; '.join(format_scores(scores))}")
        return scores

    def write_log_record(self, epoch: int, scores: Metrics) -> None:
        record: Metrics = {"step": self.step, "epoch": epoch}
        for key, value in self.pending_metrics.items():
            record[key] = all_reduce_mean(value).item() if isinstance(value, Tensor) else float(value)
        self.check_finite(math.isfinite(record["train_loss"]))
        self.history.append(record | scores)
        self.pending_metrics = {}
        for dataset in (self.data.train, self.data.val):
            if hasattr(dataset, "get_corrupt_files"):  # each rank knows only those that it has tried
                self.output.skipped_files.update(all_gather_list(dataset.get_corrupt_files()))
        if RANK == 0:  # a launch starts by rewriting the log, since the old one may be ahead of the checkpoint
            records, mode = (self.history[-1:], "a") if "log.txt" in self.output.written_names else (self.history, "w")
            with self.output.claim_path("log.txt").open(mode) as file:
                file.writelines(json.dumps(record) + "\n" for record in records)

    def check_finite(self, is_finite: bool) -> None:
        hint = "--precision fp32" if self.runtime.precision == "fp16" else "a lower --lr"
        check_input(is_finite, f"The loss or a weight is not finite at step {self.step}; start a new run with {hint}.")

    def save_checkpoint(self, name: str) -> None:
        tensors = [*self.modules.parameters(), *self.modules.buffers()]
        self.check_finite(all(x.isfinite().all() for x in tensors))  # never overwrite a good checkpoint with NaN
        checkpoint = {
            "format": CHECKPOINT_FORMAT,
            "spec": asdict(self.backbone.spec),
            "backbone": self.backbone.state_dict(),
            "classes": self.data.class_names,
            "settings": self.output.run_config,
            "step": self.step,
            "log": self.history,
            "left_out": sorted(self.output.skipped_files),
            "stored_side": getattr(self.data.val, "resolution", None),  # so that `eval.py predict` sees the same pixels
            "seconds": [time.perf_counter() - self.output.start_time, self.training_seconds],
            "state": {key: value.state_dict() for key, value in self.stateful_objects.items()},
        }
        self.output.save_file(name, checkpoint)

    def load_checkpoint(self, checkpoint: Checkpoint, optimizer: Optimizer) -> None:
        # Format 1 allows several optimizers, whose parameter groups are, in order, those of our single one.
        states = checkpoint["state"]
        optimizers = [state for key, state in states.items() if key.startswith("optimizer")]
        moments = [x["state"].get(i) for x in optimizers for group in x["param_groups"] for i in group["params"]]
        states["optimizer0"] = optimizer.state_dict() | {"state": {i: x for i, x in enumerate(moments) if x}}
        with wrap_errors(f"The checkpoint in {self.output.path} does not match this code"):
            for key, value in self.stateful_objects.items():
                if states[key]:  # the scaler has a state only in fp16
                    value.load_state_dict(states[key])
        self.step = checkpoint["step"]
        self.history = checkpoint["log"]
        elapsed_seconds, self.training_seconds = checkpoint["seconds"]
        self.output.start_time -= elapsed_seconds


# ---------------------------------------------------------------------------------------------- I. Command line
# ------------------------------------------------ Configs

# The flags that may differ when a run is resumed. The global batch size may not.
RESUME_MUTABLE_FLAGS = {
    "output_dir", "device", "num_workers", "dist_url", "compile", "cache_gb", "evaluations", "saveckp_freq",
    "batch_size_per_gpu",
}  # fmt: skip


def cli_field[T](default: T, help: str, **options: Any) -> T:
    """Declare a dataclass field that is a command-line flag.

    The options are its limits `low` (default 0) and `high`, its `choices`, `is_range` for a pair (minimum, maximum),
    and `is_common`, which lists it first in --help. The class needs @dataclass. Presets override `default`; to change
    an inherited flag's default, use apply_presets.
    """
    return field(default=default, metadata={"help": help} | options)


def get_flag_fields(config: Any) -> dict[str, Field]:
    """Return the fields of a config or a config class that cli_field declared, by name."""
    return {flag.name: flag for flag in fields(config) if flag.metadata}


@dataclass
class CommandConfig:
    """The base class of every command's config."""

    stage_names: ClassVar[Sequence[str]] = ()  # commands that this one runs in subdirectories of its own

    output_dir: str | None = cli_field(None, "a new or empty directory, or that of a stopped run", is_common=True)
    seed: int = cli_field(0, "the random seed", high=2**32 - 1)
    # Not a flag: the contents of --pretrained_weights, which resolve_config loads once.
    pretrained_checkpoint: Checkpoint = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, flag in get_flag_fields(self).items():
            if (value := getattr(self, name)) is None:
                continue
            message = f"--{name} is {value}, but must be"
            choices = flag.metadata.get("choices", [value])
            check_input(value in choices, f"{message} one of {', '.join(map(str, choices))}.")
            low, high = flag.metadata.get("low", 0), flag.metadata.get("high", 10**12)
            for x in value if isinstance(value, tuple) else [value]:
                check_input(isinstance(x, str) or low <= x <= high, f"{message} from {low} to {high:,}.")
            if flag.metadata.get("is_range"):
                check_input(0 < value[0] <= value[1], f"{message} two positive numbers, the smaller first.")

    @staticmethod
    def apply_presets(defaults: ConfigDict, cfg: Mapping) -> None:
        """Update `defaults` in place. `cfg` is a live ChainMap: cfg[key] is the flag if passed, else defaults[key]."""

    @staticmethod
    def get_checkpoint_defaults(checkpoint: Checkpoint) -> ConfigDict:
        """Return the config values that --pretrained_weights determines."""
        return {}


@dataclass
class DeviceConfig(CommandConfig):
    """The flags of every command that runs a network."""

    device: str = cli_field("auto", "such as cuda, mps or cpu; auto uses an accelerator if there is one")
    precision: str = cli_field("auto", "auto: bf16 or fp16 if supported", choices=["auto", "fp32", "bf16", "fp16"])
    num_workers: int | None = cli_field(None, "number of image-decoding workers; default: the number of cores minus 1")
    checkpoint_key: str | None = cli_field(None, "which backbone to load from a file with several, such as student")
    dist_url: str = cli_field("env://", "the init_method of torch.distributed")


@dataclass
class TrainConfig(DeviceConfig):
    """The flags of every trainer. The defaults are DINO's published values; apply_presets replaces some of them."""

    preset: str = cli_field("quick", "quick: minutes on a laptop; paper: as published", choices=["quick", "paper"])
    data_path: str | None = cli_field(None, "an image directory, cifar10 or cifar100; default: synthetic scenes")
    pretrained_weights: str = cli_field("random", "a checkpoint, an output directory or a name such as dino_vits16")

    arch: str = cli_field("vit_small", "the backbone", choices=ARCHITECTURES)
    patch_size: int = cli_field(16, "a ViT's patch size, in pixels", low=1)
    stride: int | None = cli_field(None, "patch stride, in pixels; by default it scales with --patch_size", low=1)
    pool: str = cli_field(
        "cls",
        "a ViT's image feature: CLS, the mean of all tokens, or the mean of patches with no CLS token",
        choices=["cls", "mean", "patches"],
    )
    image_size: int = cli_field(224, "size of the training images, in pixels", low=1, high=4096)
    drop_path_rate: float = cli_field(0.1, "stochastic depth: the drop probability of the last block", high=0.9)
    fan_in_init: bool = cli_field(False, "initialize new linear layers with std 1/sqrt(fan_in) instead of 0.02")

    epochs: int | None = cli_field(100, "length of the run in epochs, instead of --steps", low=1)
    steps: int | None = cli_field(None, "length of the run in steps, instead of --epochs", low=1)
    batch_size_per_gpu: int = cli_field(64, "images per step in each process", low=2)
    optimizer: str = cli_field(
        "adamw", "muon uses AdamW for all but matrices; set --lr to match", choices=["adamw", "sgd", "lars", "muon"]
    )
    lr: float = cli_field(
        5e-4, "peak learning rate for a global batch size of 256; scaled linearly with the batch size"
    )
    min_lr: float = cli_field(1e-6, "final learning rate")
    warmup_share: float = cli_field(0.1, "length of the learning-rate warm-up, as a fraction of the run", high=1)
    warmup_epochs: float | None = cli_field(None, "length of that warm-up in epochs, instead of --warmup_share")
    hold_lr: float = cli_field(0.0, "fraction of the run before the learning rate starts to decay", high=1)
    schedule: str = cli_field(
        "cosine", "learning-rate decay; steps: x0.1 at 80, 90 and 95% of the run", choices=["cosine", "linear", "steps"]
    )
    weight_decay: float = cli_field(0.04, "initial weight decay")
    weight_decay_end: float | None = cli_field(None, "final weight decay; default: constant")
    clip_grad: float = cli_field(3.0, "maximum gradient norm of each parameter; 0 disables clipping")

    compile: bool = cli_field(False, "torch.compile the ViT's blocks; starts slowly, and needs a C++ compiler")
    cache_gb: float = cli_field(2.0, "a dataset that fits in this many GB is decoded once; a larger one is streamed")
    evaluations: int | None = cli_field(None, "number of evaluations; default: up to 10, within 15% of the run's time")
    saveckp_freq: int = cli_field(0, "keep a numbered checkpoint every this many epochs; 0 keeps none")

    @property
    def backbone_config(self) -> BackboneConfig:
        return BackboneConfig(self.arch, self.patch_size, self.stride or self.patch_size, self.image_size, self.pool)

    @staticmethod
    def get_checkpoint_defaults(checkpoint: Checkpoint) -> ConfigDict:
        return checkpoint["spec"] | {"image_size": BackboneConfig(**checkpoint["spec"]).default_image_size}


def scale_training_defaults(defaults: ConfigDict, cfg: Mapping) -> None:
    """Adapt a preset's stride to --patch_size, and its learning rate to the batch size."""
    if defaults["stride"]:
        defaults["stride"] = max(defaults["stride"] * cfg["patch_size"] // defaults["patch_size"], 1)
    if cfg["optimizer"] == "muon":  # its updates have a fixed size, so undo Schedule's scaling above the preset's batch
        defaults["lr"] *= min(defaults["batch_size_per_gpu"] / max(cfg["batch_size_per_gpu"] * WORLD_SIZE, 1), 1)


def get_saved_config(config_class: type, checkpoint: Checkpoint) -> ConfigDict:
    """Return the config of the run that wrote `checkpoint`, or {} if it has flags that config_class lacks."""
    settings = checkpoint.get("settings", {})
    saved = {key[2:]: value for key, value in settings.items() if key.startswith("--")}
    flags = get_flag_fields(config_class)
    if not saved or not saved.keys() <= flags.keys():
        return {}
    added = {
        name: flag.default for name, flag in flags.items() if name not in RESUME_MUTABLE_FLAGS
    }  # since it was saved
    return added | saved | {"batch_size_per_gpu": int(settings[BATCH_SIZE_KEY]) // WORLD_SIZE}


def resolve_config(config_class: Any, flags: ConfigDict, resume_checkpoint: Checkpoint | None = None) -> Any:
    """Precedence, lowest first: dataclass defaults, presets, pretrained weights, a stopped run's config, flags."""
    check_input(not {"steps", "epochs"} <= flags.keys(), "Pass --steps or --epochs, not both.")
    saved = get_saved_config(config_class, resume_checkpoint or {})
    overrides = saved | flags

    checkpoint = {}
    weights = overrides.get("pretrained_weights", "random")
    if weights != "random" and not config_class.stage_names:
        if resume_checkpoint and saved:  # the original weights are not needed again, so they may have been deleted
            spec = resume_checkpoint["spec"] | {"pool": saved["pool"]}  # cfmvit.py changes the pooling after loading
            checkpoint = resume_checkpoint | {"spec": spec}
        else:
            checkpoint = load_pretrained_checkpoint(weights, flags.get("checkpoint_key"))
        overrides = config_class.get_checkpoint_defaults(checkpoint) | overrides

    defaults = {name: flag.default for name, flag in get_flag_fields(config_class).items()}
    cfg: ChainMap = ChainMap(overrides, defaults, {"pretrained_checkpoint": checkpoint})
    config_class.apply_presets(defaults, cfg)
    if issubclass(config_class, TrainConfig):
        scale_training_defaults(defaults, cfg)
        if "epochs" in flags:  # the two lengths are alternatives: the unused one is None
            overrides["steps"] = None
        elif cfg["steps"]:
            defaults["epochs"] = None
    return config_class(**cfg)


# ------------------------------------------------ Parsing and dispatch

COMMON_FLAGS = "preset", "data_path", "pretrained_weights", "arch", "image_size", "steps"
HELP_GROUPS = "Common options", "Method", "Backbone and optimization", "Seed and hardware"


def parse_bool(text: str) -> bool:
    """For any other text, `index` raises the ValueError that argparse expects."""
    return ["false", "off", "0", "true", "on", "1"].index(text.lower()) >= 3


parse_bool.__name__ = "boolean"  # argparse's error message shows this name


class CommandLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}; --help lists the flags.")


def build_parser(config_class: type, description: str = "", defaults: Any = None) -> CommandLineParser:
    """Create a flag for each cli_field of config_class. --help shows the values in the config `defaults`."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = CommandLineParser(None, "%(prog)s [flags]", description, formatter_class=formatter, allow_abbrev=False)
    common, method, training, hardware = map(parser.add_argument_group, HELP_GROUPS)
    annotations = get_type_hints(config_class)
    converters: dict = {bool: parse_bool, str: os.path.expanduser}  # a shell does not expand the ~ in --flag=~/x
    for name, flag in get_flag_fields(config_class).items():
        annotation = annotations[name]
        if NoneType in get_args(annotation):  # int | None parses as int
            annotation, _ = get_args(annotation)
        tuple_types = get_args(annotation)
        value_type = tuple_types[0] if tuple_types else annotation
        text = re.sub(r" \[\w+\]", "", flag.metadata["help"])  # a tag such as [paper] is for readers of the source
        if (value := getattr(defaults, name, None)) is not None:
            text += f" (default: {shlex.join(map(str, value if tuple_types else [value]))})"
        group = hardware if hasattr(DeviceConfig, name) else training if hasattr(TrainConfig, name) else method
        (common if name in COMMON_FLAGS or "is_common" in flag.metadata else group).add_argument(
            f"--{name}",
            type=converters.get(value_type, value_type),
            nargs="+" if ... in tuple_types else len(tuple_types) or None,
            default=argparse.SUPPRESS,
            metavar="|".join(flag.metadata.get("choices", [])) or value_type.__name__.upper(),
            help=text.replace("%", "%%"),
        )
    return parser


def parse_flags(config_class: type, argv: Sequence[str]) -> ConfigDict:
    """Return only the flags that `argv` contains."""
    flags = vars(build_parser(config_class).parse_args(argv))
    for name, value in flags.items():
        check_input(str(value).strip(), f"--{name} is empty; is a shell variable unset?")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}


def format_scores(metrics: Metrics) -> list[str]:
    """Format the numeric metrics. A key that extends another, as top1_chance does top1, shares that key's line."""
    scores = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
    lines = defaultdict(list)
    for key, value in scores.items():
        base_key = min(name for name in scores if f"{key}_".startswith(f"{name}_"))
        lines[base_key].append(f"{key} {round(value, 2)}")
    return [", ".join(line) for line in lines.values()]


def run_command(commands: dict, name: str, flags: ConfigDict, argv: Sequence[str]) -> Metrics:
    """Resolve the config of commands[name], call its function, and save, print and return the results."""
    config_class, function = commands[name]
    checkpoint_path = Path(flags.get("output_dir", ""), "checkpoint.pth")
    checkpoint = load_torch_file(checkpoint_path) if "output_dir" in flags and checkpoint_path.exists() else {}
    cfg = resolve_config(config_class, flags, checkpoint)
    runtime = init_runtime(cfg if isinstance(cfg, DeviceConfig) else DeviceConfig(device="cpu"))
    run_config = {
        SCRIPT_KEY: Path(inspect.getfile(function)).stem,
        COMMAND_KEY: name,
        **{f"--{key}": getattr(cfg, key) for key in get_flag_fields(cfg) if key not in RESUME_MUTABLE_FLAGS},
        BATCH_SIZE_KEY: (getattr(cfg, "batch_size_per_gpu", 0) or 0) * WORLD_SIZE,
    }
    output = OutputDirectory(cfg, run_config, checkpoint, argv, explicit_flags=sorted(flags))
    del checkpoint  # so that Trainer can free it

    if output.is_finished:
        results = read_json(output.path / "results.json")
        message = f"Nothing was trained or computed: {output.path} is finished. To rerun, use another --output_dir."
    else:
        torch.manual_seed(cfg.seed)  # every rank builds the same model
        results = output.save_results(function(cfg, runtime, output))
        names = [x for x in sorted(output.written_names) if not re.match(r"checkpoint|progress|log\.txt|held_out", x)]
        message = f"Done in {results['seconds']:,.0f} s. In {output.path}, open {', '.join(names)}."
    scores = {key: value for key, value in results.items() if key not in ("seconds", "steps", "images_per_second")}
    print_rank_zero("\n".join([*format_scores(scores), message]))
    return results


def dispatch_command(argv: Sequence[str], docstring: Any, commands: dict, default: str | None = None) -> Metrics:
    """Run the subcommand that argv[0] names, or else `default`.

    `commands` is {name: (config class, function)}, where function(cfg, runtime, output) returns the scores.
    """
    description = "\n\n".join(docstring.split("\n\n")[:2])  # the summary and the examples
    if len(commands) > 1:
        description += "\n\nCommands, each with its own --help:"
        for key, (_, function) in commands.items():
            description += f"\n  {key:11}{function.__doc__.splitlines()[0]}"
    name, arguments = default, argv
    if not name or argv and not argv[0].startswith("-"):
        parser = CommandLineParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("command", choices=commands, metavar="COMMAND", help="one of those above")
        name, arguments = parser.parse_args(argv[:1]).command, argv[1:]
        description = commands[name][1].__doc__
    config_class, _ = commands[name]
    flags = parse_flags(config_class, [x for x in arguments if x not in ("-h", "--help")])
    if {"-h", "--help"} & set(arguments):
        description += "\n\nDefaults can depend on other flags: pass those along with --help to see their effect."
        build_parser(config_class, description, resolve_config(config_class, flags)).parse_args(["--help"])  # exits
    return run_command(commands, name, flags, argv)


def run_cli(main: Callable) -> None:
    """Call main(sys.argv[1:]). An error that the user can fix exits with its message, without a traceback."""
    if hasattr(sys.stdout, "reconfigure"):  # a notebook's stdout has no such method
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # for undecodable paths, and log files
    try:
        main(sys.argv[1:])
    except (InputError, OSError) as error:
        sys.exit(str(error).rpartition("InputError: ")[2].strip())  # a DataLoader worker prepends its traceback
    except KeyboardInterrupt:
        sys.exit("Stopped.")
    except (MemoryError, RuntimeError) as error:  # torch raises a plain RuntimeError for most allocation failures
        if re.search(r"MemoryError|(of|allocate|enough|shared) memory|worker \(pid", repr(error)):
            sys.exit("Out of memory, or a worker died; lower --batch_size_per_gpu, --image_size or --num_workers.")
        raise
    if dist.is_initialized():
        gc.collect()  # a DDP model that outlives its process group keeps threads running, which can abort the exit
        dist.destroy_process_group()


# ------------------------------------------------ This file's command

QUICK_PRESET = dict(
    arch="vit_nano",
    image_size=32,
    patch_size=8,
    stride=6,  # on small images, overlapping patches learn faster
    drop_path_rate=0.0,
    fan_in_init=True,
    steps=500,
    optimizer="muon",
    lr=0.01,
    hold_lr=0.5,
    weight_decay=0.3,
    crop_scale=(0.5, 1.0),
    label_smoothing=0.1,
)
# The from-scratch baseline of "Improving Fractal Pre-training"
PAPER_PRESET = dict(
    arch="resnet50", epochs=150, batch_size_per_gpu=96, optimizer="sgd", lr=0.4, weight_decay=1e-4, clip_grad=0.0
)


@dataclass
class SupervisedConfig(TrainConfig):
    crop_scale: tuple[float, float] = cli_field((0.2, 1.0), "range of a crop's area fraction", high=1, is_range=True)
    color_jitter: float = cli_field(0.25, "strength of the brightness, contrast and saturation jitter", high=1)
    label_smoothing: float = cli_field(0.0, "probability mass that each target spreads over all classes", high=1)
    backbone_lr_ratio: float = cli_field(1.0, "the backbone's learning rate divided by the classifier's")
    labels_per_class: int | None = cli_field(None, "train on only this many images of each class", low=1)

    @staticmethod
    def apply_presets(defaults: ConfigDict, cfg: Mapping) -> None:
        is_pretrained = cfg["pretrained_weights"] != "random"
        if cfg["preset"] == "paper":
            defaults.update(PAPER_PRESET)
            if is_pretrained:  # that paper's fine-tuning
                defaults.update(lr=0.04, weight_decay=5e-5)
            return

        defaults.update(QUICK_PRESET)
        if cfg["image_size"] > 64:
            defaults.update(patch_size=16, stride=16)
        if cfg["arch"] != "vit_nano":
            defaults.update(steps=250, batch_size_per_gpu=16)
            if is_pretrained:
                defaults.update(steps=100, optimizer="adamw", lr=5e-4, weight_decay=0.05)
            if is_pretrained and cfg["patch_size"] == 14:  # DINOv2 loses its features at higher learning rates
                defaults.update(lr=0.016, backbone_lr_ratio=0.002)
        elif cfg["data_path"]:
            defaults.update(steps=2000, lr=0.005 if is_pretrained else 0.0075, weight_decay=0.1, fan_in_init=False)
        elif is_pretrained:
            defaults.update(optimizer="adamw", lr=4e-3, weight_decay=0.05)


COMMANDS = {"train": (SupervisedConfig, train)}


def main(argv: Sequence[str]) -> Metrics:
    return dispatch_command(argv, __doc__, COMMANDS, default="train")


if __name__ == "__main__":
    run_cli(main)
