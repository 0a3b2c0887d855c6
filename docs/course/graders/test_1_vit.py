"""Where one graded function calls another, PyTorch's equivalent replaces the callee, so that each is graded alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vit


@pytest.fixture
def attention(rng):
    """An Attention with fixed q, k and v; its input; those three; and nn.MultiheadAttention's weights and output."""
    num_heads, d, token_count = rng.randint(2, 4), rng.randint(5, 8), rng.randint(9, 12)
    dim = num_heads * d
    layer = vit.Attention(dim, num_heads)
    reference = nn.MultiheadAttention(dim, num_heads, batch_first=True)
    reference.in_proj_weight.data = torch.eye(dim).repeat(3, 1)
    reference.out_proj = layer.proj
    q, k, v, x = (torch.randn(5, token_count, dim, requires_grad=True) for _ in range(4))
    layer.qkv.forward = lambda _: torch.cat([q, k, v], dim=2)
    layer.split = lambda _: [torch.stack(part.chunk(num_heads, dim=2), dim=1) for part in (q, k, v)]
    output, weights = reference(q, k, v, average_attn_weights=False)
    return layer, x, dict(q=q, k=k, v=v), weights, output


@pytest.mark.grades("vit.ViT.patches", 1)
def test_patches(rng, is_close, check_gradients, feedback):
    model = vit.ViT(vit.BackboneConfig("vit_nano", patch_size=4, stride=2, image_size=16))
    images, conv = torch.randn(2, 3, 8, 12), model.patch_embed.proj
    feedback.error_hint = "self.patch_embed takes whole images, square or not, and returns (B, D, h, w)."
    tokens = model.patches(images)
    assert tokens.shape != (2, 6, 96), "Unlike in the paper, patches may overlap: self.patch_embed has the stride."
    assert tokens.shape == (2, 15, 96), "The shape must be (B, h·w, D), and self.patch_embed returns (B, D, h, w)."
    hint = "A layer that is created in each call is never trained: use self.patch_embed."
    assert is_close(model.patches(images), tokens), hint
    row, column = rng.randint(1, 2), rng.randint(0, 1)
    token = tokens[1, 5 * row + column]
    without_bias = (conv.weight * images[1, :, 2 * row : 2 * row + 4, 2 * column : 2 * column + 4]).sum(dim=(1, 2, 3))
    assert not is_close(token, without_bias), "The projection has a bias here: call self.patch_embed."
    assert is_close(token, without_bias + conv.bias), "Patches are in row-major order; reshape cannot swap two axes."
    check_gradients(lambda: model.patches(images), patch_embed=conv.weight)


@pytest.mark.grades("vit.ViT.embed", 2)
def test_embed(is_close, check_gradients, feedback):
    model, model_without_cls = (vit.ViT(vit.BackboneConfig("vit_nano", 4, 4, 16, pool)) for pool in ("cls", "patches"))
    for weight in (model.cls_token, model.pos_embed, model_without_cls.pos_embed):
        nn.init.normal_(weight)
    grid = torch.randn(2, 96, 4, 5, requires_grad=True)
    differentiable = dict(cls_token=model.cls_token, pos_embed=model.pos_embed, patches=grid)

    def run_embed(model, B, h, w):
        """Return the output of model.embed, and the patch tokens that it was given."""
        patches = torch.stack([grid[:B, :, row, column] for row in range(h) for column in range(w)], dim=1)
        model.patches = lambda _: patches.clone()
        model.patch_embed.proj.forward = lambda _: grid[:B, :, :h, :w].clone()
        return model.embed(torch.zeros(B, 3, 4 * h, 4 * w)), patches

    feedback.error_hint = (
        "Concatenate tokens along dim=1. self.pos_embed has a row for CLS; self.interpolate_pos_embed(H, W) has none."
    )
    x, _ = run_embed(model, 1, 4, 4)
    assert x.shape == (1, 17, 96), "The shape must be (B, 1 + h·w, D): CLS, then the patches."
    feedback.error_hint = "self.cls_token is (1, 1, D), and torch.cat does not broadcast: expand it to the B images."
    x, patches = run_embed(model, 2, 4, 4)
    assert x.shape == (2, 17, 96), "The shape must be (B, 1 + h·w, D): every image gets the CLS token."
    hint = "CLS comes first, and then each patch plus its position embedding."
    assert is_close(x[:, 1:], patches + model.pos_embed[:, 1:]), hint
    assert is_close(x[1, 0] - model.cls_token[0, 0], model.pos_embed[0, 0]), "CLS has a position embedding too: row 0."
    check_gradients(lambda: run_embed(model, 2, 4, 4)[0], **differentiable)

    feedback.partial_points = 1
    feedback.error_hint = hint = (
        "Eq. 1 is correct. DINO also needs images of other sizes, which self.pos_embed does not fit: "
        "add self.interpolate_pos_embed(H, W) to the patches, with H and W in pixels."
    )
    x, patches = run_embed(model, 2, 3, 5)
    assert is_close(x[:, 1:], patches + model.interpolate_pos_embed(12, 20)), hint
    hint = "At any image size, the position embedding of CLS is row 0."
    assert is_close(x[1, 0] - model.cls_token[0, 0], model.pos_embed[0, 0]), hint
    check_gradients(lambda: run_embed(model, 2, 3, 5)[0], **differentiable)
    feedback.error_hint = hint = 'Eq. 1 is correct. But if self.spec.pool is "patches", omit CLS and its embedding.'
    x, patches = run_embed(model_without_cls, 2, 3, 5)
    assert is_close(x, patches + model_without_cls.interpolate_pos_embed(12, 20)), hint
    check_gradients(
        lambda: run_embed(model_without_cls, 2, 3, 5)[0], pos_embed=model_without_cls.pos_embed, patches=grid
    )


@pytest.mark.grades("vit.Attention.split", 2)
def test_attention_split(rng, is_close, check_gradients, feedback):
    num_heads, d = rng.randint(2, 4), rng.randint(5, 8)
    layer = vit.Attention(num_heads * d, num_heads)
    x = torch.randn(7, 9, num_heads * d, requires_grad=True)
    feedback.error_hint = "self.qkv(x) is (B, N, 3·D). Its last axis is (3, heads, d), with d = D // self.num_heads."
    qkv = list(layer.split(x))
    assert [part.shape for part in qkv] == 3 * [(7, num_heads, 9, d)], "Return three tensors, each (B, heads, N, d)."
    head_slices = [part[:, head] for part in qkv for head in range(num_heads)]
    hint = "The outputs of qkv are ordered (3, heads, d), and reshape cannot move the heads axis before N."
    assert is_close(torch.cat(head_slices, dim=2), layer.qkv(x)), hint
    check_gradients(lambda: torch.stack(list(layer.split(x))), x=x, qkv=layer.qkv.weight)


@pytest.mark.grades("vit.Attention.weights", 2)
def test_attention_weights(attention, is_close, check_gradients, feedback):
    layer, x, _, expected, _ = attention
    q, k, _ = (part.detach().requires_grad_() for part in layer.split(x))
    feedback.error_hint = "q and k are (B, heads, N, d), so Kᵀ swaps only the last two axes: .T and .t() are for 2-D."
    weights = layer.weights(q.clone(), k.clone())
    assert weights.shape == expected.shape, "The shape must be (B, heads, queries, keys)."
    hint = "Each query's weights must sum to 1: the softmax comes last, and runs over the keys, the last axis."
    assert is_close(weights.sum(dim=3), expected.sum(dim=3)), hint
    argmax_agreement = (weights.argmax(dim=3) == expected.argmax(dim=3)).float().mean()
    assert argmax_agreement > 0.9, "A row belongs to a query, and a column to a key."
    assert is_close(weights, expected), "Divide by √d, where d is the width of one head, not of a token."
    feedback.error_hint = hint = "There may be fewer queries than keys."
    assert is_close(layer.weights(q[:, :, :2].clone(), k.clone()), expected[:, :, :2]), hint
    check_gradients(lambda: layer.weights(q.clone(), k.clone()), q=q, k=k)


@pytest.mark.grades("vit.Attention.forward", 1)
def test_attention_forward(attention, is_close, check_gradients, feedback, monkeypatch):
    layer, x, qkv, _, expected = attention

    def compute_reference_weights(q, k):  # A·V is A if V is the identity
        return F.scaled_dot_product_attention(q, k, torch.eye(k.shape[-2]).expand(*k.shape[:-1], -1))

    monkeypatch.setattr(vit.Attention, "weights", staticmethod(compute_reference_weights))
    feedback.error_hint = "A @ V is (B, heads, N, d), and self.proj takes (B, N, D): concatenate the heads first."
    output = layer(x)
    assert output.shape == expected.shape, "The shape must be (B, N, D)."
    assert not is_close(layer.proj(output), expected), "End with self.proj, which mixes the heads."
    assert not is_close(output - x, expected), "The residual connection belongs to the block: do not add x here."
    assert is_close(output, expected), "A is self.weights(q, k). Transpose to (B, N, heads, d) before reshaping."
    check_gradients(lambda: layer(x), **qkv, proj=layer.proj.weight)


@pytest.mark.grades("vit.Block.forward", 2)
def test_block_forward(is_close, check_gradients, feedback):
    block = vit.Block(8, 2, 3)
    x = (3 * torch.randn(4, 5, 8)).requires_grad_()
    reference = nn.TransformerEncoderLayer(8, 2, 24, 0.0, "gelu", batch_first=True, norm_first=True)
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.5)
    reference.norm1, reference.norm2 = block.norm1, block.norm2
    reference.linear1, _, reference.linear2 = block.mlp
    block.attn.forward = lambda x: reference.self_attn(x, x, x)[0]
    inputs = {}  # the latest input of each layer
    for name, layer in dict(attn=reference.self_attn, norm2=block.norm2, mlp=reference.linear1).items():
        layer.register_forward_pre_hook(lambda _, args, name=name: inputs.update({name: args[0].clone()}))
    expected = reference(x)
    expected_inputs = inputs.copy()
    inputs.update(dict.fromkeys(inputs, 0))

    feedback.error_hint = "self.norm1, self.attn, self.norm2 and self.mlp each take and return one tensor (B, N, D)."
    argument = x.clone()
    output = block(argument)
    hint = "An in-place step such as += overwrites a tensor that autograd needs: write x = x + ..."
    assert is_close(argument, x), hint
    hint = "Eq. 2: self.norm1 goes inside its branch, before the attention; the sum itself is not normalized."
    assert is_close(inputs["attn"], expected_inputs["attn"]), hint
    hint = "Eq. 3: self.norm2 goes inside its branch, before the MLP, and takes the output of Eq. 2."
    assert all(is_close(inputs[name], expected_inputs[name]) for name in ("norm2", "mlp")), hint
    hint = "Eq. 3 adds the MLP's output to the result of Eq. 2, as it was before self.norm2."
    assert is_close(output, expected), hint
    weights = dict(norm1=block.norm1.weight, attn=reference.self_attn.in_proj_weight, mlp=reference.linear1.weight)
    check_gradients(lambda: block(x.clone()), x=x, **weights)

    feedback.partial_points = 1
    block.drop_path.p = 1.0
    if is_close(block(x.clone()), expected):
        feedback.note = "This is the paper's block. For --drop_path_rate to work, end each branch in self.drop_path."
    else:
        assert is_close(block(x.clone()), x), "self.drop_path goes at the end of both branches, not around the sums."
