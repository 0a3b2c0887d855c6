"""The optimizers and their parameter groups."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import NANO_SPEC
from torch import nn

import vit

OPTIMIZERS = ["muon", "adamw", "sgd", "lars"]


def build_optimizer(model, name, lr, weight_decay):
    optimizer = vit.build_optimizer(model, name, nullcontext)
    for group in optimizer.param_groups:
        group.update(lr=lr, weight_decay=weight_decay * group["decays"])
    return optimizer


def test_lars_scales_matrix_update_by_trust_ratio():
    matrix = nn.Parameter(torch.tensor([[3.0, 4.0]]))
    matrix.grad = torch.tensor([[-1.5, 8.0]])
    vit.LARS([matrix], {"lr": 100, "weight_decay": 0.5}).step()  # the direction is (0, 10), scaled by 0.001 * 5 / 10
    assert matrix[0].tolist() == pytest.approx([3, 3.5])


def test_lars_updates_bias_by_sgd_with_momentum():
    bias = nn.Parameter(torch.tensor([1.0]))
    bias.grad = torch.tensor([0.01])
    optimizer = vit.LARS([bias], {"lr": 100, "weight_decay": 0.5})
    optimizer.step()
    assert bias.item() == pytest.approx(0, abs=1e-6)
    optimizer.step()
    assert bias.item() == pytest.approx(-1.9)


@pytest.mark.parametrize("shape", [(20, 60), (60, 20)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    x = torch.randn(3, *shape) * torch.logspace(0, -1, shape[1])
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    projected = u.mT @ vit.orthogonalize_matrices(x) @ vh.mT
    singular_values = projected.diagonal(dim1=1, dim2=2)
    assert singular_values.min() > 0.65 and singular_values.max() < 1.25
    torch.testing.assert_close(projected, singular_values.diag_embed(), atol=1e-3, rtol=0)


@pytest.fixture
def muon_step():
    """Three linear layers, the second frozen: (before one Muon step, after it, the gradients by parameter name)."""
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3)))
    model[1].requires_grad_(False)
    model(torch.randn(9, 6)).square().sum().backward()
    before = copy.deepcopy(model)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    build_optimizer(model, "muon", lr=0.01, weight_decay=0.5).step()
    return before, model, gradients


def test_muon_orthogonalizes_matrix_updates(muon_step):
    before, after, gradients = muon_step
    for i in (0, 2):
        update = 0.01 * 0.3 * 6**0.5 * vit.orthogonalize_matrices(gradients[f"{i}.weight"][None])[0]
        torch.testing.assert_close(after[i].weight, 0.995 * before[i].weight - update, atol=1e-5, rtol=0)


def test_muon_updates_vectors_with_adamw(muon_step):
    before, after, gradients = muon_step
    torch.testing.assert_close(after[0].bias, before[0].bias - 0.01 * gradients["0.bias"].sign())


def test_muon_skips_frozen_matrix_in_a_stack(muon_step):
    before, after, _ = muon_step
    torch.testing.assert_close(after[1].state_dict(), before[1].state_dict(), atol=0, rtol=0)


def test_muon_updates_scalar_parameter():
    model = nn.ParameterDict({"matrix": torch.ones(4, 4), "bias": torch.tensor(-10.0)})
    optimizer = vit.build_optimizer(model, "muon", nullcontext)
    (model["matrix"].sum() + model["bias"]).backward()
    optimizer.step()
    assert model["bias"] != -10


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_trainable_parameters_change(name):
    backbone = vit.ViT(NANO_SPEC)
    for module in (backbone.patch_embed, backbone.blocks[0].attn, backbone.blocks[2].norm1):
        module.requires_grad_(False)
    model = vit.build_classifier(backbone, 3)
    before = copy.deepcopy(model.state_dict())
    optimizer = build_optimizer(model, name, lr=0.03, weight_decay=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(4, 3, 32, 32)).square().sum().backward()
        vit.clip_gradients(model, 3.0)
        optimizer.step()
    for key, parameter in model.named_parameters():
        assert torch.equal(parameter, before[key]) != parameter.requires_grad, key


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_grad_scaler_skips_step_that_overflows(name):
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu")
    before = copy.deepcopy(model.state_dict())
    optimizer = build_optimizer(model, name, lr=0.1, weight_decay=0.1)
    scaler.scale(model(torch.full((1, 4), 1e38)).sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_backbone_lr_ratio_scales_only_backbone_update(tiny_flags, tmp_path):
    """The classifier starts at zero, so the backbone's first gradient is in step 2. SGD's update is linear in lr."""
    flags = "--optimizer sgd --steps 2 --warmup_share 0 --weight_decay 0 --lr 1 --evaluations 0"
    states = []
    for ratio in ("1", "0.1"):
        vit.main([*tiny_flags, *flags.split(), "--backbone_lr_ratio", ratio, "--output_dir", str(tmp_path / ratio)])
        states.append(torch.load(tmp_path / ratio / "checkpoint.pth")["state"]["model"])
    unscaled, scaled = states
    assert torch.equal(unscaled["last_layer.weight"], scaled["last_layer.weight"])
    assert unscaled["backbone.norm.bias"].any()  # initialized to 0
    torch.testing.assert_close(scaled["backbone.norm.bias"], unscaled["backbone.norm.bias"] / 10, atol=0, rtol=1e-4)
