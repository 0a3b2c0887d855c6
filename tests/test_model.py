"""The ViT of vit.py."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import NANO_SPEC

import vit


@pytest.mark.parametrize(
    "arch, patch_size, parameter_count",
    [
        ("vit_tiny", 16, 5_524_416),
        ("vit_small", 16, 21_665_664),
        ("vit_small", 8, 21_670_272),
        ("vit_base", 16, 85_798_656),
        ("vit_base", 8, 85_807_872),
        ("vit_large", 16, 303_301_632),
    ],
)
def test_parameter_count_matches_published_value(arch, patch_size, parameter_count):
    with torch.device("meta"):
        model = vit.ViT(vit.BackboneConfig(arch, patch_size, patch_size))
    assert sum(parameter.numel() for parameter in model.parameters()) == parameter_count


@pytest.mark.extra
def test_vit_matches_timm():
    import timm

    model = vit.ViT(vit.BackboneConfig("vit_tiny"))
    reference = timm.create_model("vit_tiny_patch16_224", num_classes=0)
    reference.load_state_dict(model.state_dict())
    images = torch.randn(2, 3, 224, 224)
    torch.testing.assert_close(model(images), reference(images), atol=1e-4, rtol=0)


@pytest.fixture
def block_and_reference():
    """A Block, and PyTorch's encoder layer with the same random parameters."""
    block = vit.Block(24, 3, 4)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    reference = torch.nn.TransformerEncoderLayer(24, 3, 96, 0.0, "gelu", 1e-6, batch_first=True, norm_first=True)
    renames = {"attn.qkv.": "self_attn.in_proj_", "attn.proj.": "self_attn.out_proj.", "mlp.fc": "linear"}
    state = block.state_dict()
    for old, new in renames.items():
        state = {key.replace(old, new): value for key, value in state.items()}
    reference.load_state_dict(state)
    return block, reference


def test_block_matches_pytorch_encoder_layer(block_and_reference):
    block, reference = block_and_reference
    x = torch.randn(2, 7, 24)
    torch.testing.assert_close(block(x), reference(x))


def test_attention_weights_match_pytorch(block_and_reference):
    block, reference = block_and_reference
    x = torch.randn(2, 7, 24)
    q, k, _ = block.attn.split(x)
    _, expected = reference.self_attn(x, x, x, average_attn_weights=False)
    torch.testing.assert_close(block.attn.weights(q, k), expected)


def test_bf16_attention_matches_fused_kernel_in_values_and_gradients():
    qkv = torch.randn(3, 2, 2, 26, 48, requires_grad=True)
    outputs = vit.compute_attention(*qkv.bfloat16()).float(), F.scaled_dot_product_attention(*qkv)
    torch.testing.assert_close(*outputs, atol=0.03, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), qkv) for x in outputs), atol=0.06, rtol=0)


@pytest.mark.parametrize("height, width, h, w", [(32, 32, 5, 5), (8, 51, 1, 8), (70, 33, 11, 5)])
def test_output_shapes_follow_any_image_size(height, width, h, w):
    model, images = vit.ViT(vit.BackboneConfig("vit_nano", 8, 6, 32)), torch.randn(2, 3, height, width)
    assert model(images).shape == (2, 96)
    assert model.forward_features(images).shape == (2, 1 + h * w, 96)
    assert model.attention_maps(images).shape == (2, 2, h, w)


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_interpolated_pos_embed_preserves_patch_coordinates(seed):
    """Channels 0 and 1 of pos_embed are set to each patch's row and column, as fractions of the grid."""
    rng = np.random.default_rng(seed)
    patch_size = int(rng.integers(2, 12))
    stride, image_size = int(rng.integers(1, patch_size + 1)), int(rng.integers(2 * patch_size, 40))
    height, width = rng.integers(patch_size, 90, 2).tolist()
    model = vit.ViT(vit.BackboneConfig("vit_nano", patch_size, stride, image_size))
    grid_size = model.spec.get_grid_size(image_size)
    model.pos_embed[0, 1:, :2] = torch.cartesian_prod(*2 * [(torch.arange(grid_size) + 0.5) / grid_size])

    h, w = model.patch_embed(torch.zeros(1, 3, height, width)).shape[2:]
    rows, columns = model.interpolate_pos_embed(height, width)[0, :, :2].T.unflatten(1, (h, w))
    for coordinates, length in [(rows, h), (columns.T, w)]:
        expected = ((torch.arange(length) + 0.5) / (length + 0.1))[:, None].expand_as(coordinates)
        torch.testing.assert_close(coordinates, expected, atol=0.5 / grid_size, rtol=0)
        torch.testing.assert_close(coordinates, coordinates[:, :1].expand_as(coordinates))


@pytest.mark.parametrize("drop_path_rate", [0, 0.5])
def test_cls_pooling_returns_first_output_token(drop_path_rate):
    model, images = vit.ViT(NANO_SPEC, drop_path_rate), torch.randn(16, 3, 32, 40)
    torch.manual_seed(1)
    tokens = model.forward_features(images)
    torch.manual_seed(1)
    assert torch.equal(model(images), tokens[:, 0])


def test_mean_pooling_averages_output_tokens():
    model, images = vit.ViT(vit.BackboneConfig("vit_nano", 8, 8, 32, "mean")), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model(images), model.forward_features(images).mean(dim=1))


@pytest.mark.parametrize("pool", ["cls", "mean", "patches"])
def test_every_trainable_parameter_gets_a_gradient(pool):
    """DistributedDataParallel raises an error if one does not."""
    model = vit.ViT(vit.BackboneConfig("vit_nano", 8, 8, 16, pool))
    model(torch.randn(2, 3, 16, 16)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


class LayerScaleBlock(vit.Block):
    """A student's edit to Block.forward."""

    def __init__(self, *args):
        super().__init__(*args)
        self.gamma = torch.nn.Parameter(10 * torch.randn(self.norm1.normalized_shape))

    def forward(self, x):
        x = x + self.gamma * self.attn(self.norm1(x))
        return x + self.gamma * self.mlp(self.norm2(x))


@pytest.fixture
def layer_scale_model():
    model = vit.ViT(NANO_SPEC)
    model.blocks = torch.nn.ModuleList(LayerScaleBlock(96, 2, 2) for _ in model.blocks)
    return model


def test_forward_matches_forward_features_with_edited_blocks(layer_scale_model):
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(layer_scale_model(images), layer_scale_model.forward_features(images)[:, 0])


def test_edited_forward_runs_in_every_block(layer_scale_model):
    layer_scale_model(torch.randn(2, 3, 32, 32))[:, 0].sum().backward()
    assert all(block.gamma.grad.any() for block in layer_scale_model.blocks)


@pytest.mark.parametrize("method", ["forward", "forward_features"])
def test_forward_hooks_receive_all_tokens_of_every_block(method):
    model, calls = vit.ViT(NANO_SPEC), []
    for block in model.blocks:
        block.register_forward_hook(lambda module, inputs, output: calls.append((module, output.shape)))
    getattr(model, method)(torch.randn(2, 3, 32, 32))
    assert calls == [(block, (2, 17, 96)) for block in model.blocks]


@pytest.fixture
def constant_branch_block(device):
    """A Block with a drop probability of 0.3, whose attention branch returns 1 and whose MLP branch returns 2."""
    block = vit.Block(4, 1, 1, drop_path=0.3).to(device)
    block.attn.forward = torch.ones_like
    block.mlp.forward = lambda x: 2 * torch.ones_like(x)
    return block


def test_drop_path_drops_each_branch_per_sample_and_rescales(constant_branch_block, device):
    outputs = constant_branch_block(torch.zeros(5000, 2, 4, device=device))
    sums, counts = (0.7 * outputs).round(decimals=3).unique(dim=0, return_counts=True)
    assert sums.flatten(1).tolist() == [[value] * 8 for value in (0, 1, 2, 3)]  # neither branch, either, or both
    assert (counts / 5000).tolist() == pytest.approx([0.09, 0.21, 0.21, 0.49], abs=0.025)


def test_drop_path_is_disabled_in_evaluation_mode(constant_branch_block, device):
    assert constant_branch_block.eval()(torch.zeros(5000, 2, 4, device=device)).eq(3).all()


def test_drop_path_rate_rises_linearly_with_depth():
    assert [block.drop_path.p for block in vit.ViT(NANO_SPEC, 0.3).blocks] == pytest.approx([0, 0.1, 0.2, 0.3])


def test_block_that_drops_every_sample_has_zero_gradients():
    block = vit.Block(4, 1, 1, drop_path=0.999999)
    block(torch.randn(2, 3, 4)).sum().backward()
    assert all(parameter.grad.eq(0).all() for parameter in block.parameters())
