"""load_backbone: our checkpoints, third-party files, and downloads by name."""

import argparse
import http.server
import json
import os
import threading
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import NANO_SPEC

import vit


def add_prefix(prefix, state):
    return {prefix + key: x for key, x in state.items()}


def zero_state(state):
    return {key: 0 * x for key, x in state.items()}


def build_dino_checkpoint(state, teacher_prefix=""):
    """Return what the DINO authors' trainer saves, with `state` as the teacher and zeros as the student."""
    teacher = add_prefix("backbone.", state) | {"head.last_layer.weight_g": torch.ones(4, 1)}
    return {
        "student": add_prefix("module.backbone.", zero_state(state)),
        "teacher": add_prefix(teacher_prefix, teacher),
        "optimizer": {"param_groups": [{"lr": np.float64(1e-6)}]},
        "args": argparse.Namespace(arch="vit_small", output_dir=Path("checkpoints")),
        "epoch": 100,
    }


@pytest.mark.parametrize("layout", ["format 1", "state dict", "dino", "dino with DDP"])
def test_load_backbone_restores_vit(layout, tmp_path):
    model, images = vit.ViT(NANO_SPEC), torch.randn(2, 3, 32, 40)
    state = model.state_dict()
    layouts = {
        "format 1": {"format": 1, "spec": asdict(NANO_SPEC), "backbone": state},
        "state dict": state,
        "dino": build_dino_checkpoint(state),
        "dino with DDP": build_dino_checkpoint(state, "module."),
    }
    torch.save(layouts[layout], tmp_path / "checkpoint.pth")
    loaded = vit.load_backbone(tmp_path)
    assert loaded.spec == NANO_SPEC and not loaded.training
    assert torch.equal(loaded(images), model(images))


def test_load_backbone_restores_torchvision_resnet(tmp_path):
    model, images = torchvision.models.resnet50().eval(), torch.randn(2, 3, 32, 32)
    model.fc = torch.nn.Identity()
    torch.save(model.state_dict(), tmp_path / "resnet.pth")
    assert torch.equal(vit.load_backbone(tmp_path / "resnet.pth")(images), model(images))


def test_load_backbone_restores_torchvision_vit(tmp_path):
    model, images = torchvision.models.VisionTransformer(32, 8, 4, 2, 96, 192).eval(), torch.randn(2, 3, 32, 32)
    torch.save(model.state_dict(), tmp_path / "vit.pth")
    model.heads = torch.nn.Identity()
    torch.testing.assert_close(vit.load_backbone(tmp_path / "vit.pth")(images), model(images), atol=1e-4, rtol=0)


class Hyperparameters(dict):
    """Lightning pickles a class like this."""


def save_safetensors(state, path):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for key, x in state.items():
        raw, dtype = x.numpy().tobytes(), "F32" if x.is_floating_point() else "I64"
        header[key] = {"dtype": dtype, "shape": list(x.shape), "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    encoded_header = json.dumps(header).encode()
    path.write_bytes(len(encoded_header).to_bytes(8, "little") + encoded_header + data)


@pytest.mark.parametrize("spec_fields, head", [(asdict(NANO_SPEC), "head"), ({"arch": "resnet18"}, "fc")])
@pytest.mark.parametrize("layout", ["safetensors", "timm", "lightning", "solo-learn"])
def test_third_party_file_loads_with_one_warning_about_dropped_keys(layout, spec_fields, head, tmp_path, capsys):
    model = vit.load_backbone("random", **spec_fields)
    state = model.state_dict() | {f"{head}.weight": torch.ones(5, model.dim)}
    layouts = {
        "timm": {"model": add_prefix("module.", state), "epoch": 3},
        "lightning": {"state_dict": add_prefix("net.", state), "hyper_parameters": Hyperparameters(lr=0.1)},
        "solo-learn": {
            "state_dict": add_prefix("backbone.", state) | add_prefix("momentum_backbone.", zero_state(state))
        },
    }
    path = tmp_path / f"weights.{layout}"
    if layout == "safetensors":
        save_safetensors(state, path)
    else:
        torch.save(layouts[layout], path)
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(vit.load_backbone(path)(images), model(images))
    [warning] = capsys.readouterr().err.splitlines()
    assert head in warning.partition(str(path))[2] and "ImageNet" in warning


def test_layer_scale_is_folded_into_linear_layers(tmp_path):
    model, images = vit.ViT(NANO_SPEC), torch.randn(2, 3, 32, 32)
    scales = {"blocks.1.ls1.gamma": torch.randn(96), "blocks.2.ls2.gamma": torch.randn(96)}
    torch.nn.init.normal_(model.blocks[1].attn.proj.bias)
    torch.save(model.state_dict() | scales, tmp_path / "dinov2.pth")
    for branch, scale in zip([model.blocks[1].attn, model.blocks[2].mlp], scales.values(), strict=True):
        branch.register_forward_hook(lambda module, inputs, output, scale=scale: output * scale)
    torch.testing.assert_close(vit.load_backbone(tmp_path / "dinov2.pth")(images), model(images))


@pytest.fixture
def dino_checkpoint_path(tmp_path):
    torch.save(build_dino_checkpoint(vit.ViT(NANO_SPEC).state_dict()), tmp_path / "dino.pth")
    return tmp_path / "dino.pth"


def test_teacher_is_loaded_by_default(dino_checkpoint_path, capsys):
    assert vit.load_backbone(dino_checkpoint_path).cls_token.any()
    assert "teacher.backbone." in capsys.readouterr().err


def test_checkpoint_key_selects_student(dino_checkpoint_path, tiny_flags, tmp_path):
    flags = ["--pretrained_weights", str(dino_checkpoint_path), "--checkpoint_key", "student"]
    vit.main([*tiny_flags, *flags, "--steps", "1", "--evaluations", "0", "--lr", "0"])
    assert not vit.load_backbone(tmp_path / "run").cls_token.any()


def test_unknown_checkpoint_key_is_rejected(dino_checkpoint_path):
    with pytest.raises(vit.InputError, match="--checkpoint_key.*pupil"):
        vit.load_pretrained_checkpoint(dino_checkpoint_path, "pupil")


@pytest.mark.parametrize(
    "build_content, pattern",
    [
        (lambda state: {key: x for key, x in state.items() if key != "norm.bias"}, "Missing key.*norm.bias"),
        (lambda state: state | {"blocks.0.attn.q_norm.weight": torch.ones(48)}, "Unexpected key.*q_norm"),
        (lambda state: state | {"norm_pre.weight": torch.ones(96)}, "Unexpected key.*norm_pre"),
        (lambda state: state | {"reg_token": torch.ones(1, 4, 96)}, "invalid.pth.*registers"),
        (lambda state: state | {"norm.bias": torch.ones(5)}, "size mismatch for norm.bias"),
        (lambda state: {"weight": torch.ones(2)}, "invalid.pth.*ViT"),
        (lambda state: torch.ones(3), "invalid.pth"),
        (lambda state: {"format": 1, "spec": {"image_size": 10**6}, "backbone": state}, "20,000"),
        (lambda state: {"format": 1, "spec": {"stride": 0}, "backbone": state}, "invalid.pth"),
        (lambda state: {"format": 2}, "invalid.pth.*format 2"),
    ],
)
def test_invalid_weights_are_rejected(build_content, pattern, tmp_path):
    torch.save(build_content(vit.ViT(NANO_SPEC).state_dict()), tmp_path / "invalid.pth")
    with pytest.raises(vit.InputError, match=pattern):
        vit.load_backbone(tmp_path / "invalid.pth")


class PickledCall:
    """An unrestricted unpickler would call function(*args)."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_pickled_call_beside_the_weights_is_not_executed(tmp_path):
    call = PickledCall(vit.write_atomic, tmp_path / "marker", "text")
    torch.save({"state_dict": vit.ViT(NANO_SPEC).state_dict(), "flags": call}, tmp_path / "unsafe.pth")
    assert vit.load_backbone(tmp_path / "unsafe.pth").spec == NANO_SPEC
    assert not (tmp_path / "marker").exists()


def test_pickled_os_call_is_rejected_without_being_executed(tmp_path):
    torch.save({"teacher": PickledCall(os.mkdir, str(tmp_path / "marker"))}, tmp_path / "unsafe.pth")
    with pytest.raises(vit.InputError, match="unsafe.pth"):
        vit.load_backbone(tmp_path / "unsafe.pth")
    assert not (tmp_path / "marker").exists()


@pytest.fixture
def source_path(tmp_path, monkeypatch):
    """A local file that stands in for the URL of dino_vits16. The download cache is empty, in tmp_path / "hub"."""
    path = tmp_path / "source.pth"
    torch.save(vit.ViT(NANO_SPEC).state_dict(), path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setitem(vit.PRETRAINED_URLS, "dino_vits16", path.as_uri())
    return path


def test_failed_download_names_the_url(source_path):
    source_path.unlink()
    with pytest.raises(vit.InputError, match=source_path.as_uri()):
        vit.load_backbone("dino_vits16")


def test_download_is_cached(source_path):
    expected = torch.load(source_path)["cls_token"]
    vit.load_backbone("dino_vits16")
    source_path.unlink()
    assert torch.equal(vit.load_backbone("dino_vits16").cls_token, expected)


def test_file_cached_by_torch_hub_is_reused(source_path, tmp_path):
    expected = torch.load(source_path)["cls_token"]
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    source_path.rename(tmp_path / "hub/checkpoints/dino_deitsmall16_pretrain.pth")
    assert torch.equal(vit.load_backbone("dino_vits16").cls_token, expected)


def test_truncated_download_is_not_cached(source_path, tmp_path, monkeypatch):
    content = source_path.read_bytes()
    bodies = [content[:5000], content]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(bodies.pop(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(vit.PRETRAINED_URLS, "dino_vits16", url)
        with pytest.raises(vit.InputError, match=f"{url}.*corrupt"):
            vit.load_backbone("dino_vits16")
        assert not list((tmp_path / "hub/checkpoints").iterdir())
        assert vit.load_backbone("dino_vits16").dim == 96
        server.shutdown()
