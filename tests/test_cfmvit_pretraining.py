"""CFM-ViT's pretraining: the text encoder, the losses, masking, position embeddings and retrieval scores."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, parse_config
from torch import tensor

import cfmvit
import vit

CAPTIONS = ["a disc", "a ring and a striped star", "a star", "nothing"]


def build_model(**overrides):
    cfg = replace(parse_config(cfmvit.PretrainConfig), **overrides)
    return cfmvit.CFMViT(cfg, vit.ViT(cfg.backbone_config), cfmvit.build_vocabulary(CAPTIONS))


def sample_forward_masks(batch_size, position_dropout, device="cpu"):
    """Return (keeps positions, masked, visible) as the next CFMViT.forward will draw them for 16 patches."""
    with torch.random.fork_rng():
        keeps_positions = cfmvit.drop_positions(torch.ones(1, 1, 1, device=device), batch_size, position_dropout)
        return keeps_positions, *cfmvit.split_patches(batch_size, 16, 0.75, device)


# ------------------------------------------------ The text encoder


@pytest.fixture
def two_word_encoder():
    """Its vocabulary is "a" and "star", the most frequent words."""
    return build_model(vocab_size=2, text_length=30).text


def test_tokenizer_normalizes_case_whitespace_and_unicode(two_word_encoder):
    assert two_word_encoder.tokenize("A  STAR") == two_word_encoder.tokenize("ａ star") == [1, 258, 259]


def test_tokenizer_encodes_unknown_words_as_bytes(two_word_encoder):
    tokenize = two_word_encoder.tokenize
    assert tokenize("é") == tokenize("e\u0301") == [1, 2 + 0xC3, 2 + 0xA9, 2 + 32]
    assert tokenize("ab c") != tokenize("a bc")


def test_tokenizer_truncates_to_text_length(two_word_encoder):
    assert len(two_word_encoder.tokenize("x" * 999)) == 30


def test_text_encoder_accepts_any_string(two_word_encoder):
    assert two_word_encoder(["", "猫 🐈", "\x00\ud800", "{0} %s"]).isfinite().all()


@pytest.mark.parametrize("is_training", [True, False])
@torch.no_grad()
def test_text_embedding_is_independent_of_padding(is_training):
    encoder = build_model().text.train(is_training)
    torch.testing.assert_close(encoder(["a star"]), encoder(["a star", "a ring " * 20])[:1], atol=1e-6, rtol=0)


def test_class_embedding_is_the_normalized_mean_over_templates():
    encoder = build_model(templates=("a {}", "{} and {}")).text
    prompt_embeddings = F.normalize(encoder(["a star striped", "star striped and star striped"]))
    expected = F.normalize(prompt_embeddings.sum(dim=0), dim=0)
    torch.testing.assert_close(encoder.embed_class_names(["star_(striped)"])[0], expected)


@pytest.mark.parametrize("vocab_size", [64_000, 2])
@pytest.mark.parametrize("templates", [cfmvit.PROMPT_TEMPLATES, ("my {}!",)])
def test_class_embeddings_use_no_untrained_token(vocab_size, templates):
    encoder = build_model(vocab_size=vocab_size, templates=templates).text
    encoder(CAPTIONS).square().sum().backward()
    with torch.no_grad():
        encoder.token_embed[1:][~encoder.token_embed.grad[1:].any(dim=1)] = math.nan  # except the padding token
    embeddings = encoder.embed_class_names(["ring", "Striped-star", "zebra", "striped zebra", "?"])
    assert embeddings.norm(dim=1).tolist() == pytest.approx([1, 1, 0, 0, 0])


def test_prompts_drop_oov_punctuation_and_templates_with_oov_words():
    assert cfmvit.build_prompts(build_model(templates=("a {}.", "a photo of a {}")).text, "ring") == ["a ring"]


def test_prompt_falls_back_to_the_name():
    assert cfmvit.build_prompts(build_model(templates=("the {}",)).text, "ring") == ["ring"]


def test_vocabulary_excludes_words_beyond_text_length():
    assert cfmvit.build_vocabulary(["one two three", "two"], text_length=3) == ["two", "one"]


# ------------------------------------------------ The contrastive loss


def test_temperature_is_clamped_and_keeps_its_gradient():
    model = build_model(min_temperature=0.05, temperature=0.01)
    metrics = model(torch.randn(4, 3, 32, 32), CAPTIONS)
    metrics["contrastive"].backward()
    assert metrics["temperature"].item() == pytest.approx(0.05)
    assert model.log_scale.grad.abs() > 0.01


def test_info_nce_matches_manual_computation():
    images, texts = tensor([[2.0, 0], [0, 5]]), tensor([[3.0, 0], [1, 1]])  # cosines: [[1, c], [0, c]], with c = √½
    c = math.sqrt(0.5)
    margins = [1 - c, c - 0, 1 - 0, c - c]  # image 0, image 1, text 0, text 1
    expected = sum(math.log(1 + math.exp(-2 * margin)) for margin in margins) / 4
    assert cfmvit.info_nce(images, texts, tensor(2.0)).item() == pytest.approx(expected)


def test_info_nce_with_duplicate_captions_equals_soft_targets():
    images, texts = torch.randn(4, 8, requires_grad=True), torch.randn(3, 8, requires_grad=True)
    caption_ids = tensor([0, 0, 1, 2])
    logits = 5 * F.normalize(images) @ F.normalize(texts[caption_ids]).T
    targets = F.normalize((caption_ids[:, None] == caption_ids).float(), p=1)
    expected = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
    actual = cfmvit.info_nce(images, texts[caption_ids], tensor(5.0))
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, [images, texts])) for loss in (actual, expected)))


TWO_RANK_SCRIPT = """
import gc, torch, torch.distributed as dist, torch.nn.functional as F, cfmvit
torch.manual_seed(0)
images, texts, layer = torch.randn(6, 5), torch.randn(6, 5), torch.nn.Linear(5, 4)
logits = 7 * F.normalize(layer(images)) @ F.normalize(layer(texts)).T
loss = (F.cross_entropy(logits, torch.arange(6)) + F.cross_entropy(logits.T, torch.arange(6))) / 2
[expected] = torch.autograd.grad(loss, layer.weight)
dist.init_process_group("gloo")
shard = torch.cat([images.chunk(2)[dist.get_rank()], texts.chunk(2)[dist.get_rank()]])
ddp_layer = torch.nn.parallel.DistributedDataParallel(layer)
cfmvit.info_nce(*ddp_layer(shard).chunk(2), torch.tensor(7.0)).backward()
torch.testing.assert_close(layer.weight.grad, expected)
del ddp_layer
gc.collect()
dist.destroy_process_group()
"""


@pytest.mark.extra
def test_info_nce_on_two_ranks_gives_the_gradient_of_the_global_batch(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(TWO_RANK_SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    subprocess.run([*torchrun, tmp_path / "script.py"], check=True)


# ------------------------------------------------ Masked reconstruction


def test_split_patches_partitions_each_image_independently():
    masked, visible = cfmvit.split_patches(50, 196, 0.75, torch.device("cpu"))
    assert masked.shape == (50, 147) and visible.shape == (50, 49)
    assert len(masked.unique(dim=0)) == 50
    assert (torch.cat([masked, visible], dim=1).sort().values == torch.arange(196)).all()


@pytest.mark.parametrize("contrastive_masking", [False, True])
@pytest.mark.parametrize("reconstruction", ["features", "pixels"])
def test_forward_matches_per_image_reference(contrastive_masking, reconstruction, device):
    """The reference processes one image at a time with tokens in raster order, as MAE is usually written."""
    model = build_model(contrastive_masking=contrastive_masking, reconstruction=reconstruction, decoder_depth=2)
    backbone, decoder = model.to(device).backbone, model.decoder
    images = torch.randn(8, 3, 32, 32, device=device)
    keeps_positions, all_masked, all_visible = sample_forward_masks(8, 0.5, device)
    assert 0 < keeps_positions.sum() < 8
    metrics = model(images, 2 * CAPTIONS)

    embeddings, errors = [], []
    for i, image in enumerate(images):
        masked, visible = all_masked[i].sort().values, all_visible[i].sort().values
        x = backbone.patches(image[None]) + keeps_positions[i] * backbone.pos_embed[:, 1:]
        tokens = model.encode_tokens(x[:, masked] if contrastive_masking else x)[0]
        embeddings.append(tokens.mean(dim=0))
        y = decoder.mask_token.repeat(1, 16, 1)
        y[:, visible] = model.encode_tokens(x[:, visible])
        y = torch.nn.Sequential(*decoder.blocks, decoder.norm, decoder.last_layer)(y + decoder.positions)[0, masked]
        if reconstruction == "features":
            errors.append(1 - F.cosine_similarity(y, (tokens if contrastive_masking else tokens[masked]).detach()))
        else:
            patches = image.view(3, 4, 8, 4, 8).permute(1, 3, 0, 2, 4).reshape(16, -1)[masked]
            errors.append((y - (patches - patches.mean(1, True)) / patches.std(1, False, True)) ** 2)
    contrastive = cfmvit.info_nce(torch.stack(embeddings), model.text(2 * CAPTIONS), tensor(1 / 0.07))

    losses = metrics["contrastive"] + 2 * metrics["reconstruction"], contrastive + 2 * torch.cat(errors).mean()
    results = [(loss, torch.autograd.grad(loss, list(backbone.blocks.parameters()))) for loss in losses]
    torch.testing.assert_close(*results, atol=1e-4 if device == "cpu" else 1e-2, rtol=1e-3)


@pytest.fixture
def decoder_outputs():
    """The predictions for an image, for it with the masked patches zeroed, and with the visible patches zeroed."""
    model, image = build_model(position_dropout=1.0), torch.randn(1, 3, 32, 32)
    _, masked, _ = sample_forward_masks(1, 1.0)
    is_masked = torch.isin(torch.arange(16), masked).view(4, 4).repeat_interleave(8, 0).repeat_interleave(8, 1)
    outputs = []
    model.decoder.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    for x in (image, image * ~is_masked, image * is_masked):
        with torch.random.fork_rng():
            model(x, CAPTIONS[:1])
    return outputs


def test_decoder_depends_only_on_visible_pixels(decoder_outputs):
    original, without_masked, without_visible = decoder_outputs
    assert torch.allclose(original, without_masked, atol=1e-6)
    assert not torch.allclose(original, without_visible, atol=1e-3)


def test_decoder_distinguishes_mask_tokens_under_position_dropout(decoder_outputs):
    assert torch.pdist(decoder_outputs[0]).min() > 0.01


def test_reconstruction_target_gets_no_gradient():
    predicted = tensor([[[1.0, 0], [0, 2]]], requires_grad=True)
    target = tensor([[[3.0, 0], [1, 0]]], requires_grad=True)
    loss = cfmvit.reconstruction_loss(predicted, target)
    loss.backward()
    assert loss == 0.5 and target.grad is None and predicted.grad.any()


def test_token_similarity_is_one_for_identical_and_zero_for_orthogonal_tokens():
    assert cfmvit.compute_token_similarity(torch.randn(2, 1, 9).expand(2, 5, 9)) == pytest.approx(1)
    assert cfmvit.compute_token_similarity(torch.eye(5)[None]) == pytest.approx(0, abs=1e-6)


# ------------------------------------------------ Position embeddings and pooling


def test_drop_positions_drops_whole_images_without_rescaling():
    positions = torch.randn(1, 16, 8)
    result = cfmvit.drop_positions(positions, 2000, 0.3)
    is_kept, is_dropped = (result == positions).all(dim=(1, 2)), (result == 0).all(dim=(1, 2))
    assert (is_kept ^ is_dropped).all()
    assert is_dropped.float().mean() == pytest.approx(0.3, abs=0.04)


def test_sincos_pos_embed_encodes_x_then_y():
    pos_embed = build_model().backbone.pos_embed[0, 1:].view(4, 4, 96)
    expected = [math.sin(3), math.cos(3), math.sin(1), math.cos(1)]
    assert pos_embed[1, 3, [0, 24, 48, 72]].tolist() == pytest.approx(expected)


def test_sincos_pos_embed_is_interpolated_not_recomputed():
    pos_embed = build_model().backbone.interpolate_pos_embed(32, 128).view(4, 16, 96)
    assert pos_embed[:, :, 48].std(dim=1).max() < 1e-5  # sin(y) is still constant along each row
    assert pos_embed[0, :, 0].min() > -0.2 and pos_embed[0, 6, 0] > 0.8  # sin(x) for x in [0, 3], not in [0, 15]


def test_image_embedding_is_the_mean_of_the_detectors_feature_map():
    """There is no CLS token and no projection, so a region's mean is in the same space."""
    model, images = build_model(position_dropout=1.0), torch.randn(2, 3, 32, 48)
    backbone = model.backbone
    tokens = model.encode_tokens(backbone.patches(images) + backbone.interpolate_pos_embed(32, 48))
    torch.testing.assert_close(backbone(images), tokens.mean(dim=1))
    outputs = cfmvit.forward_windowed_blocks(backbone, images, 1, 4)
    torch.testing.assert_close(cfmvit.build_feature_map(backbone, outputs).flatten(2).mT, tokens)


def test_attention_maps_work_without_cls_token():
    assert build_model().backbone.attention_maps(torch.randn(2, 3, 32, 48)).shape == (2, 2, 4, 6)


def test_paper_preset_has_the_published_learning_rate():
    cfg = parse_config(cfmvit.PretrainConfig, "--preset paper --batch_size_per_gpu 4096")
    rates = [vit.Schedule(cfg, 9999).get_learning_rate(step) for step in (10_000, 132_500)]
    assert rates == pytest.approx([5e-4, 0.75 * 5e-4])


def test_recall_at_k_matches_manual_computation():
    images, texts = torch.eye(3), tensor([[1, 0, 0], [0.8, 0.6, 0], [0.1, 0.9, 0.2], [0, 0.7, 0.5]])
    scores = cfmvit.compute_recall_at_k(images, texts, [(0, 0), (0, 2), (1, 1), (2, 3)])
    assert (scores["i2t_r1"], scores["t2i_r1"], scores["i2t_r5"], scores["t2i_r5"]) == (66.67, 25, 100, 100)
