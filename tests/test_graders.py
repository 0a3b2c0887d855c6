"""The course's graders and docs/course/mark.py, on correct, partly correct and wrong solutions."""

import ast
import csv
import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from conftest import ROOT

sys.path.append(str(ROOT / "docs/course"))
import handout
import mark

FUNCTIONS = [name for names in handout.ASSIGNMENTS.values() for name in names]

# Solutions as a student writes them from the paper or the notebook: (function, body, (points, hint), *variants).
# A variant is (old text, new text, points, hint). Each hint is a substring of the expected one, or "" for no hint.
SOLUTIONS = [
    (
        "vit.ViT.patches",
        """
        layer, P = self.patch_embed.proj, self.spec.patch_size
        flat = F.unfold(images, P, stride=self.spec.stride).transpose(1, 2)
        return flat @ layer.weight.view(self.dim, -1).T + layer.bias""",
        (1, ""),
        ("self.spec.stride", "P", 0, "may overlap"),
        (" + layer.bias", "", 0, "has a bias"),
        ("layer.weight", "layer.weight.data", 0, "No gradient reaches `patch_embed`"),
        ("return", "return self.patch_embed(flat) #", 0, "takes whole images"),
        ("return", "return nn.Linear(3 * P * P, self.dim)(flat) #", 0, "never trained"),
        ("return", "return self.patch_embed(images).flatten(2) #", 0, "returns (B, D, h, w)"),
    ),
    (
        "vit.ViT.embed",
        """
        x = self.patches(images)
        cls = self.cls_token.expand(len(x), -1, -1)
        return torch.cat([cls, x], dim=1) + self.pos_embed""",
        (1, "Eq. 1 is correct. DINO also needs images of other sizes"),
        (", dim=1", "", 0, "along dim=1"),
        (".expand(len(x), -1, -1)", "", 0, "expand it"),
        ("[cls, x]", "[x, cls]", 0, "CLS comes first"),
        ("self.pos_embed", "self.interpolate_pos_embed(*images.shape[2:])", 0, "has a row for CLS"),
    ),
    (
        "vit.ViT.embed",
        """
        x, positions = self.patches(images), self.interpolate_pos_embed(images.shape[2], images.shape[3])
        if self.spec.pool != "patches":
            x = torch.cat([self.cls_token.repeat(len(x), 1, 1), x], dim=1)
            positions = torch.cat([self.pos_embed[:, 0:1], positions], dim=1)
        x += positions
        return x""",
        (2, ""),
        ("self.patches(images)", "self.patch_embed(images).flatten(2).transpose(1, 2)", 2, ""),
        ('self.spec.pool != "patches"', "True", 1, "omit CLS"),
        ("images.shape[2], images.shape[3]", "images.shape[3], images.shape[2]", 1, "self.interpolate_pos_embed(H, W)"),
        ("self.cls_token", "self.cls_token.detach()", 0, "No gradient reaches `cls_token`"),
        ("+= positions", "+= positions.detach()", 0, "No gradient reaches `pos_embed`"),
        ("[:, 0:1]", "[:, 0:1].data", 0, "Part of the gradient of `pos_embed`"),
        ("self.patches(images)", "self.patches(images).detach()", 0, "No gradient reaches `patches`"),
    ),
    (
        "vit.Attention.split",
        """
        B, N, D = x.shape
        shape = B, N, self.num_heads, D // self.num_heads
        return tuple(t.view(shape).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))""",
        (2, ""),
        ("return", "return self.qkv(x).reshape(B, N, 3, self.num_heads, -1).permute(2, 0, 3, 1, 4) #", 2, ""),
        ("D // self.num_heads", "D", 0, "d = D // self.num_heads"),
        (".transpose(1, 2)", "", 0, "(B, heads, N, d)"),
        ("qkv(x)", "qkv(x.detach())", 0, "No gradient reaches `x`"),
    ),
    (
        "vit.Attention.weights",
        "return F.softmax(q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5, dim=-1)",
        (2, ""),
        ("q @ k.transpose(-2, -1)", "torch.einsum('bhid,bhjd->bhij', q, k)", 2, ""),
        ("k.transpose(-2, -1)", "k.transpose(0, 1)", 0, "last two axes"),
        ("q.shape[-1] ** 0.5", "torch.sqrt(q.shape[-1])", 0, "math.sqrt"),
        ("q.shape[-1]", "self.num_heads", 0, "has no `self`"),
        (" ** 0.5", "", 0, "√d"),
        ("dim=-1", "dim=1", 0, "over the keys"),
        ("@ k", "@ k.detach()", 0, "No gradient reaches `k`"),
    ),
    (
        "vit.Attention.forward",
        """
        q, k, v = self.split(x)
        heads = self.weights(q, k) @ v
        return self.proj(heads.transpose(1, 2).reshape(x.shape))""",
        (1, ""),
        ("self.weights", "Attention.weights", 1, ""),
        ("heads.transpose(1, 2).reshape(x.shape)", "torch.cat(heads.unbind(1), dim=-1)", 1, ""),
        ("self.split(x)", "self.qkv(x).view(*x.shape[:2], 3, self.num_heads, -1).permute(2, 0, 3, 1, 4)", 1, ""),
        (".reshape", ".view", 0, "use reshape"),
        (".reshape(x.shape)", "", 0, "concatenate the heads"),
        ("self.proj", "", 0, "End with self.proj"),
        ("return", "return x +", 0, "belongs to the block"),
        (" @ v", ".detach() @ v", 0, "No gradient reaches `q`"),
    ),
    (
        "vit.Block.forward",
        """
        z = self.attn(self.norm1(x)) + x
        return self.mlp(self.norm2(z)) + z""",
        (2, "Note: This is the paper's block"),
        ("self.attn(self.norm1(x))", "self.drop_path(self.attn(self.norm1(x)))", 1, "both branches"),
        ("self.mlp(self.norm2(z)) + z", "self.drop_path(self.mlp(self.norm2(z)) + z)", 1, "not around the sums"),
        ("self.attn(self.norm1(x)) + x", "self.norm1(self.attn(x) + x)", 0, "Eq. 2: self.norm1 goes inside"),
        ("z = self.attn(self.norm1(x)) + x", "x += self.attn(self.norm1(x)); z = x", 0, "in-place"),
        ("norm2", "norm1", 0, "Eq. 3: self.norm2"),
        (" + x", "", 0, "the output of Eq. 2"),
        (" + z", " + x", 0, "to the result of Eq. 2"),
        (" + x", " + x.detach()", 0, "Part of the gradient of `x`"),
    ),
    (
        "dino.DINOHead.forward",
        """
        z = self.mlp(features)
        return self.last_layer(z / (z.norm(dim=1, keepdim=True) + 1e-6))""",
        (1, ""),
        (", keepdim=True", "", 0, "keepdim=True"),
        ("1e-6))", "1e-6)).softmax(-1)", 0, "Return logits"),
        ("return", "return F.normalize(self.last_layer(z)) #", 0, "between self.mlp and self.last_layer"),
        ("z.norm", "z.detach().norm", 0, "Part of the gradient"),
    ),
    (
        "dino.teacher_targets",
        """
        t = logits.detach()
        e = torch.exp((t - center) / temperature)
        return e / e.sum(dim=-1, keepdim=True)""",
        (2, ""),
        ("return", "return F.softmax((t - center) / temperature, dim=1) #", 0, "Algorithm 1 has dim=1"),
        ("t - center", "t + center", 0, "subtracts it"),
        ("(t - center) / temperature", "t / temperature - center", 0, "before dividing"),
        (", keepdim=True", "", 0, "keepdim=True"),
        (".detach()", "", 0, "stop-gradient"),
    ),
    (
        "dino.dino_loss",
        """
        def H(t, s):
            return -(t * torch.log(F.softmax(s / temperature, dim=1))).sum(dim=1).mean()
        terms = [H(t, s) for i, t in enumerate(targets) for j, s in enumerate(student_logits) if i != j]
        return sum(terms) / len(terms)""",
        (4, "Note: The log of a softmax"),
        ("return -(", "return F.cross_entropy(s / temperature, t) #", 4, ""),
        ("dim=1))).sum", "dim=1) + 1e-8)).sum", 4, ""),
        (" / len(terms)", "", 3, "Eq. 3 sums"),
        (".sum(dim=1)", "", 3, "sum over K"),
        ("-(t", "(t", 0, "minus sign"),
        ("enumerate(student_logits)", "enumerate(student_logits[:2])", 0, "including the local ones"),
        ("(t *", "(F.softmax(t / temperature, dim=1) *", 0, "probabilities already"),
        ("return -(", "return F.cross_entropy(s / temperature, t.argmax(1)) #", 0, "probabilities already"),
        ("s / temperature", "s", 0, "by the temperature"),
        ("return sum(terms) / len(terms)", "return H(targets, student_logits)", 0, "one pair at a time"),
        ("sum(terms) / len(terms)", "torch.tensor([x.item() for x in terms]).mean()", 0, "No gradient reaches"),
        ("[H(t, s)", "[H(t, s if j < 2 else s.detach())", 0, "Part of the gradient"),
    ),
    (
        "dino.update_center",
        "center[:] = momentum * center + (1 - momentum) * batch_mean",
        (1, ""),
        ("center[:]", "center.data", 1, ""),
        ("center[:]", "center", 0, "in place"),
        ("batch_mean", "batch_mean.mean(dim=0)", 0, "already the mean"),
    ),
    (
        "dino.update_teacher",
        """
        for t, s in zip(teacher.parameters(), student.parameters()):
            t.data = momentum * t.data + (1 - momentum) * s.data""",
        (2, ""),
        ("t.data =", "t =", 0, "in place"),
        ("t.data =", "t.mul_(momentum).add_((1 - momentum) * s) #", 0, "must get no gradient"),
        ("student.parameters()", "student.requires_grad_(False).parameters()", 0, "still get its gradient"),
        (
            "teacher.parameters(), student.parameters()",
            "*(x.state_dict().values() for x in (teacher, student))",
            0,
            "buffers",
        ),
    ),
    (
        "eval.mass_mask",
        """
        values, order = attention.flatten(-2).sort(descending=True)
        keep = values.cumsum(-1) - values < fraction * values.sum(-1, keepdim=True)
        return keep.gather(-1, order.argsort()).reshape(attention.shape)""",
        (2, ""),
        (" - values <", " <", 0, "the patch that crosses it"),
        (" * values.sum(-1, keepdim=True)", "", 0, "own sum"),
        (
            "attention.flatten(-2)",
            "attention.view(len(attention), attention.shape[1] * attention.shape[2])",
            0,
            "Any axes",
        ),
        ("return keep", "return keep.float()", 0, "boolean tensor"),
    ),
    (
        "eval.propagate",
        """
        w, h, T, D = context.shape
        x, y = torch.arange(w).repeat_interleave(h), torch.arange(h).repeat(w)
        in_window = ((x[:, None] - x).abs() <= radius) & ((y[:, None] - y).abs() <= radius)
        in_window = in_window.repeat_interleave(T, dim=1)
        cosines = target.reshape(-1, D) @ context.reshape(-1, D).T
        values, best = cosines.masked_fill(~in_window, -math.inf).topk(k)
        votes = F.softmax(values / temperature, dim=1)[..., None] * labels.reshape(w * h * T, -1)[best]
        return votes.sum(1).view(w, h, -1)""",
        (3, ""),
        ("cosines.masked_fill(~in_window, -math.inf)", "(cosines * in_window)", 0, "set them to -inf"),
        ("<= radius) &", "<= int(radius)) &", 0, "may be math.inf"),
        ("<= radius) &", "< radius) &", 0, "exactly `radius`"),
        ("in_window = in_window.repeat_interleave(T, dim=1)", "", 0, "w·h·T"),
        ("F.softmax(values / temperature, dim=1)", "(values / temperature).exp()", 0, "a weight of 1"),
        (" / temperature", "", 0, "cosine / temperature"),
    ),
    (
        "eval.jaccard",
        """
        if not prediction.any() and not ground_truth.any(): return 1
        intersection = np.logical_and(prediction, ground_truth).sum()
        return int(intersection) / int(np.logical_or(prediction, ground_truth).sum())""",
        (1, ""),
        ("return 1", "pass", 0, "Two empty masks"),
        ("np.logical_and(prediction, ground_truth)", "(prediction and ground_truth)", 0, "with & and |"),
        ("return int", "return 100 * int", 0, "from 0 to 1"),
    ),
    (
        "eval.descriptor_maps",
        """
        block, outputs = model.blocks[layer], {}
        module = block if facet == "token" else block.attn.qkv
        hook = module.register_forward_hook(lambda m, x, y: outputs.update(y=y))
        model.forward_features(images)
        hook.remove()
        x = outputs["y"] if facet == "token" else outputs["y"].chunk(3, dim=-1)[FACETS.index(facet)]
        saliency = model.attention_maps(images).mean(1)
        x = x[:, model.patch_token_slice].reshape(*saliency.shape, model.dim)
        return x, saliency / saliency.mean((1, 2), keepdim=True)""",
        (2, ""),
        ("model.patch_token_slice", "1:", 1, "Not every ViT"),
        ("model.patch_token_slice", ":", 0, "Drop CLS"),
        ("model.forward_features(images)", "model(images)", 2, ""),
        ("model.forward_features(images)", "model.attention_maps(images)", 0, "may be the last block"),
        ("return x,", "return x.unflatten(3, (2, -1)).mT.flatten(3),", 0, "not their order"),
        ("saliency.mean((1, 2),", "saliency.amax((1, 2),", 0, "divided by its mean"),
    ),
    (
        "eval.best_buddies",
        """
        to_b, to_a = cosines.argmax(1), cosines.argmax(0)
        i = torch.where(to_a[to_b] == torch.arange(len(to_b)))[0]
        return i, to_b[i]""",
        (2, ""),
        ("to_a[to_b]", "to_b[to_a]", 0, "patch counts"),
        ("i, to_b[i]", "torch.stack([i, to_b[i]], dim=1)", 0, "two index tensors"),
        ("i, to_b[i]", "to_b[i], i", 0, "rows i first"),
    ),
    (
        "fractals.sample_singular_values",
        """
        sigma, low, high = np.zeros((n, 2)), alpha - 3 * n + 3, alpha
        for k in range(n - 1):
            sigma[k, 0] = a = rng.uniform(max(0, low / 3), min(1, high))
            sigma[k, 1] = b = rng.uniform(max(0, (low - a) / 2), min(a, (high - a) / 2))
            low, high = low - a - 2 * b + 3, high - a - 2 * b
        b = rng.uniform(max(0, (high - 1) / 2), high / 3)
        sigma[-1] = high - 2 * b, b
        return sigma""",
        (3, ""),
        ("max(0, low / 3)", "0", 0, "at most 3"),
        ("a = rng", "a = np.random", 0, "`rng` alone"),
        ("high / 3)", "high / 3, size=1)", 0, "not NumPy's"),
        ("return sigma", "while abs(sum(rng.random() for _ in range(3 * n)) - alpha) > 1e-9: pass", 0, "too long"),
    ),
    (
        "fractals.sample_system",
        """
        def R(t):
            return np.array([[np.cos(t), -np.sin(t)], [np.sin(t), np.cos(t)]])
        maps = []
        for sigma in sample_singular_values(n, alpha or rng.uniform(*get_sigma_factor_range(n)), rng):
            D = np.diag([rng.choice([-1, 1]), rng.choice([-1, 1])])
            A = R(rng.uniform(0, 2 * np.pi)) @ np.diag(sigma) @ R(rng.uniform(0, 2 * np.pi)) @ D
            maps.append(np.column_stack([A, [rng.uniform(-1, 1), rng.uniform(-1, 1)]]))
        return np.array(maps)""",
        (2, ""),
        (" @ D", "", 0, "must reflect"),
        ("-np.sin", "np.sin", 0, "true rotations"),
        ("np.column_stack", "np.hstack", 0, "third column"),
        ("alpha or ", "", 0, "the alpha that is passed"),
    ),
    (
        "fractals.map_probabilities",
        """
        areas = np.abs(np.linalg.det(system[:, :, :2]))
        return areas / areas.sum()  # not compiled""",
        (1, ""),
        ("not compiled", "compiled", 0, "write out det A"),
        (":2]", ":]", 0, "first two columns"),
        (" / areas.sum()", "", 0, "sum to 1"),
    ),
    (
        "fractals.chaos_game",
        """
        steps, cdf = points // CHAIN_COUNT, np.cumsum(map_probabilities(system))
        path, p = np.zeros((20 + steps, CHAIN_COUNT, 2), float32), np.zeros((CHAIN_COUNT, 2, 1))
        for t in range(len(path)):
            uniforms = [hash_to_uniform(key, t * CHAIN_COUNT + i) for i in range(CHAIN_COUNT)]
            maps = system[np.searchsorted(cdf, uniforms)]
            p = maps[:, :, :2] @ p + maps[:, :, 2:]
            path[t] = p[..., 0]
        return path[20:, :, 0], path[20:, :, 1]""",
        (3, ""),
        (
            "path[20:, :, 0], path[20:, :, 1]",
            "path[:steps, :, 0], path[:steps, :, 1]",
            0,
            "start from sample_initial_points",
        ),
        ("hash_to_uniform(key, t * CHAIN_COUNT + i)", "np.random.rand()", 0, "the key alone"),
        (
            "np.cumsum(map_probabilities(system))",
            "[1 / 3, 2 / 3, 1]",
            0,
            "the probability that `map_probabilities` returns",
        ),
        (", float32", "", 0, "float32"),
    ),
    (
        "fractals.multi_label_loss",
        """
        p, w = logits.sigmoid(), targets.shape[1] / targets.sum(1, keepdim=True)
        return -(w * targets * p.log() + (1 - targets) * (1 - p).log()).mean()""",
        (1, "Note: The log of a sigmoid"),
        ("return", "return F.binary_cross_entropy(p, targets, weight=w * targets + 1 - targets) #", 1, ""),
        ("return", "return F.binary_cross_entropy(p, targets, weight=w) #", 0, "A positive weighs"),
        ("return", "return F.binary_cross_entropy_with_logits(p, targets, pos_weight=w) #", 0, "one sigmoid"),
        (", keepdim=True", "", 0, "keepdim=True"),
        ("-(w", "(w", 0, "minus sign"),
        ("(1 - p)", "(1 - p.detach())", 0, "Part of the gradient"),
    ),
    (
        "cfmvit.info_nce",
        """
        v, t = (x / x.norm(dim=1, keepdim=True) for x in (images, texts))
        e = torch.exp(v @ t.T * scale)
        return (-(e.diag() / e.sum(1)).log().mean() - (e.diag() / e.sum(0)).log().mean()) / 2""",
        (3, ""),
        (") / 2", ")", 2, "a factor of 2"),
        ("* scale", "/ scale", 0, "1/τ"),
        ("e.sum(0)", "e.sum(1)", 0, "One direction"),
        (", keepdim=True", "", 0, "keepdim=True"),
        ("* scale", "* scale.item()", 0, "No gradient reaches `scale`"),
        ("t.T", "t.detach().T", 0, "No gradient reaches `texts`"),
        ("e.sum(0)", "e.detach().sum(0)", 0, "Part of the gradient"),
    ),
    (
        "cfmvit.split_patches",
        """
        order, m = torch.stack([torch.randperm(n) for _ in range(batch_size)]), round(mask_ratio * n)
        return order[:, :m], order[:, m:]""",
        (1, ""),
        ("round(", "int(", 0, "not int"),
        ("range(batch_size)", "batch_size", 0, "the integer B"),
        ("order[:, :m], order[:, m:]", "order < m, order >= m", 0, "Return the indices"),
        ("randperm(n)", "randint(n, (n,))", 0, "exactly once"),
    ),
    (
        "cfmvit.reconstruction_loss",
        """
        f = target.detach()
        return (1 - (predicted * f).sum(-1) / (predicted.norm(dim=-1) * f.norm(dim=-1))).mean()""",
        (2, ""),
        ("return", "return 1 - F.cosine_similarity(predicted, f).mean() #", 0, "along the last axis"),
        ("f.norm", "target.norm", 0, "in its norm too"),
        ("predicted.norm", "predicted.detach().norm", 0, "Part of the gradient of `predicted`"),
    ),
    (
        "cfmvit.drop_positions",
        """
        x = positions.repeat(batch_size, 1, 1)
        x[torch.rand(batch_size) < p] = 0
        return x""",
        (1, ""),
        ("repeat(batch_size, 1, 1)", "expand(batch_size, -1, -1)", 0, "memory"),
        ("return x", "return positions * (torch.rand(batch_size) > p)", 0, "(B, 1, 1)"),
        ("return x", "return F.dropout(positions.repeat(batch_size, 1, 1), p)", 0, "all its positions or none"),
        ("< p", "> p", 0, "probability of dropping"),
        ("positions.", "positions.detach().", 0, "must backpropagate"),
    ),
    (
        "cfmvit.centerness",
        """
        x, y = (anchors[:, 0] + anchors[:, 2]) / 2, (anchors[:, 1] + anchors[:, 3]) / 2
        l, t, r, b = torch.stack([x - boxes[:, 0], y - boxes[:, 1], boxes[:, 2] - x, boxes[:, 3] - y]).relu()
        return torch.sqrt(torch.min(l, r) / torch.max(l, r) * torch.min(t, b) / torch.max(t, b))""",
        (1, ""),
        (".relu()", "", 0, "clamp on each axis"),
        ("torch.min(l, r)", "min(l, r)", 0, "torch.minimum"),
        ("torch.sqrt", "math.sqrt", 0, "those of torch"),
        ("torch.sqrt", "", 0, "the square root"),
    ),
    (
        "cfmvit.ensemble",
        """
        p, z = p_logits.softmax(-1), z_logits.softmax(-1)
        s = p ** (1 - weights) * z**weights
        return s / s.sum(-1, keepdim=True)""",
        (2, ""),
        (" / s.sum(-1, keepdim=True)", "", 1, "Now normalize"),
        (" / s.sum(-1, keepdim=True)", ".softmax(-1)", 0, "divide by their sum"),
        (", keepdim=True", "", 0, "keepdim=True"),
        ("z_logits.softmax(-1)", "z_logits", 0, "each need a softmax"),
        ("p ** (1 - weights) * z**weights", "p * (1 - weights) + z * weights", 0, "geometric"),
    ),
]


def get_solution(name, old="", new=""):
    """Return the first body for `name` in SOLUTIONS, with the text `old` replaced by `new`."""
    body = next(body for function, body, *_ in SOLUTIONS if function == name)
    assert not old or body.count(old) == 1, (name, old)
    return body.replace(old, new)


# Two submissions for mark.py, which between them have a mistake in every function: {function: (body, hint)}.
MISTAKES = {
    "vit.ViT.patches": ("return self.patch_embed(images).reshape(len(images), -1, self.dim)", "row-major"),
    "vit.ViT.embed": (
        get_solution("vit.ViT.embed", "x], dim=1) + self.pos_embed", "x + self.pos_embed[:, 1:]], dim=1)"),
        "CLS has a position",
    ),
    "vit.Attention.split": (
        "return self.qkv(x).unflatten(2, (self.num_heads, 3, -1)).transpose(1, 2).unbind(3)",
        "(3, heads, d)",
    ),
    "vit.Attention.weights": (
        get_solution("vit.Attention.weights", "q.shape[-1]", "(q.shape[1] * q.shape[-1])"),
        "width of one head",
    ),
    "vit.Attention.forward": (get_solution("vit.Attention.forward", ".transpose(1, 2)", ""), "(B, N, heads, d)"),
    "vit.Block.forward": (
        get_solution("vit.Block.forward", "self.mlp(self.norm2(z))", "self.norm2(self.mlp(z))"),
        "inside its branch",
    ),
    "dino.DINOHead.forward": (get_solution("dino.DINOHead.forward", "dim=1", "dim=0"), "L2-normalize"),
    "dino.teacher_targets": (get_solution("dino.teacher_targets", ".detach()", ""), "stop-gradient"),
    "dino.dino_loss": (get_solution("dino.dino_loss", " if i != j", ""), "its own target"),
    "dino.update_center": ("center.lerp_(batch_mean, momentum)", "weight of the old center"),
    "dino.update_teacher": (
        get_solution("dino.update_teacher", "momentum * t.data + (1 - momentum) * s.data", "t.lerp(s, momentum)"),
        "weight of the old teacher",
    ),
    "eval.mass_mask": (get_solution("eval.mass_mask", "order.argsort()", "order"), "undo the sorting"),
    "eval.propagate": (
        get_solution(
            "eval.propagate", ".abs() <= radius) & ((y[:, None] - y).abs()", ".abs() + (y[:, None] - y).abs()"
        ),
        "a square",
    ),
    "eval.jaccard": (get_solution("eval.jaccard", "np.logical_or(", "np.append("), "shared pixel once"),
    "eval.best_buddies": ("return torch.arange(len(cosines)), cosines.argmax(dim=1)", "mutual"),
    "fractals.sample_singular_values": (
        get_solution("fractals.sample_singular_values", "high - a - 2 * b", "high - a - b"),
        "must be alpha",
    ),
    "fractals.sample_system": (
        get_solution("fractals.sample_system", " @ R(rng.uniform(0, 2 * np.pi)) @ D", " @ D"),
        "on each side",
    ),
    "fractals.map_probabilities": (
        """
        areas = system[:, 0, 0] * system[:, 1, 1] - system[:, 0, 1] * system[:, 1, 0]
        return areas / areas.sum()""",
        "negative determinant",
    ),
    "fractals.multi_label_loss": (
        get_solution("fractals.multi_label_loss", "targets.sum(1, keepdim=True)", "targets.sum(1).mean()"),
        "in that image",
    ),
    "cfmvit.info_nce": (get_solution("cfmvit.info_nce", "e.sum(0)", "e.sum(1)"), "One direction"),
    "cfmvit.split_patches": (
        get_solution("cfmvit.split_patches", "torch.randperm(n)", "torch.arange(n)"),
        "its own random permutation",
    ),
    "cfmvit.reconstruction_loss": (get_solution("cfmvit.reconstruction_loss", ".detach()", ""), "stop-gradient"),
    "cfmvit.drop_positions": (get_solution("cfmvit.drop_positions", "return x", "return x / (1 - p)"), "not rescaled"),
    "cfmvit.centerness": (get_solution("cfmvit.centerness", ".relu()", ""), "two negatives"),
    "cfmvit.ensemble": (get_solution("cfmvit.ensemble", "p, z =", "z, p ="), "swapped"),
}
# The first two call functions that are wrong in MISTAKES. The last must be graded even though one before it hangs.
OTHER_MISTAKES = {
    "eval.descriptor_maps": (get_solution("eval.descriptor_maps", "FACETS.index(facet)", "0"), "come from norm1"),
    "fractals.chaos_game": (
        """
        xs, ys = np.zeros((2, points // CHAIN_COUNT, CHAIN_COUNT), float32)
        map_indices = sample_map_indices(np.cumsum(map_probabilities(system)), key, 0, len(xs))
        for t in range(1, len(xs)):
            xs[t], ys[t] = apply_map(system, map_indices[t], xs[t - 1, 0], ys[t - 1, 0])
        return xs, ys""",
        "its own draws",
    ),
    "dino.dino_loss": (
        get_solution("dino.dino_loss", "len(terms)", "len(terms) - torch.special.entr(targets).sum(-1).mean()"),
        "not the KL",
    ),
    "dino.update_center": ("import time; time.sleep(999)", "timed out"),
    "dino.update_teacher": ("teacher.lerp_(student, 1 - momentum)", "AttributeError at dino.py"),
}

# A pytest plugin that runs each grader once for each solution in solutions.json, so that one process grades them all.
PARAMETRIZE_PLUGIN = """
import inspect, json, pathlib, sys
import numba, pytest

def pytest_generate_tests(metafunc):
    name = metafunc.definition.get_closest_marker("grades").args[0]
    solutions = [x for x in json.loads(pathlib.Path("solutions.json").read_text()) if x[0] == name]
    metafunc.parametrize("install_solution", solutions, indirect=True)

@pytest.fixture(autouse=True)
def install_solution(request, monkeypatch):
    name, source = request.param
    module_name, *class_name, attribute = name.split(".")
    module, namespace = sys.modules[module_name], {}
    exec(compile(source, pathlib.Path(f"{module_name}.py").resolve(), "exec"), vars(module), namespace)
    function = numba.njit(namespace["solution"]) if "# compiled" in source else namespace["solution"]
    owner = getattr(module, *class_name) if class_name else module
    is_static = isinstance(inspect.getattr_static(owner, attribute), staticmethod)
    monkeypatch.setattr(owner, attribute, staticmethod(function) if is_static else function)
"""


def fill_stub(source, name, body):
    """Replace the stub of the function `name` by `body`, as a student does."""
    stub = f'raise NotImplementedError("{name}")'
    [line] = [line for line in source.splitlines() if line.strip() == stub]
    return source.replace(line, textwrap.indent(textwrap.dedent(body), line.removesuffix(stub)))


def write_submission(directory, mistakes):
    """Write the five modules, with the reference implementation of every function that is not in `mistakes`."""
    directory.mkdir(parents=True)
    for path in ROOT.glob("*.py"):
        source = path.read_text()
        for name, (body, _) in mistakes.items():
            if name.startswith(f"{path.stem}."):
                source = fill_stub(handout.stub_function(source, name), name, body)
        (directory / path.name).write_text(source)


def grade_solutions(directory, solutions):
    """Return (points, hint) for each (function, body), in the graders' order. All other functions are the reference."""
    handout.main([str(directory)])
    for module in directory.glob("*.py"):
        module.unlink()  # import those in ROOT instead, which have a numba cache
    sources = []
    for name, body in solutions:
        reference = handout.find_function((ROOT / f"{name.partition('.')[0]}.py").read_text(), name)
        sources.append((name, f"def solution({ast.unparse(reference.args)}):\n{textwrap.indent(body, '    ')}"))
    (directory / "solutions.json").write_text(json.dumps(sources))
    (directory / "parametrize_plugin.py").write_text(PARAMETRIZE_PLUGIN)
    command = [sys.executable, "-m", "pytest", "-p", "parametrize_plugin", "--record=record.jsonl"]
    subprocess.run(command, cwd=directory, env=os.environ | {"PYTHONPATH": str(ROOT)})
    lines = (directory / "record.jsonl").read_text().splitlines()[1::2]  # each grader writes a start and an end record
    return [(record["points"], record["hint"]) for record in map(json.loads, lines)]


def expand_solutions():
    """Yield (function, body, points, hint) for every solution and every variant in SOLUTIONS."""
    for name, body, expected, *variants in SOLUTIONS:
        yield name, body, *expected
        for old, new, points, hint in variants:
            assert body.count(old) == 1, (name, old)
            yield name, body.replace(old, new), points, hint


def test_every_graded_function_has_a_solution_and_a_mistake():
    assert list(dict.fromkeys(name for name, *_ in expand_solutions())) == FUNCTIONS
    assert MISTAKES.keys() | OTHER_MISTAKES.keys() == set(FUNCTIONS)


def test_pytest_in_a_handout_prints_points_and_hints(tmp_path):
    handout.main([str(tmp_path), "--functions", "dino.update_center", "dino.dino_loss"])
    path = tmp_path / "dino.py"
    path.write_text(
        fill_stub(path.read_text(), "dino.update_center", "center += (batch_mean - center) * (1 - momentum)")
    )
    process = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1 and "dino.dino_loss is not implemented" in process.stdout
    assert "1/1  dino.update_center\nTotal: 1 of 5 points" in process.stdout


@pytest.mark.extra
def test_solutions_and_variants_get_the_expected_points_and_hints(tmp_path):
    cases = list(expand_solutions())
    grades = grade_solutions(tmp_path, [(name, body) for name, body, *_ in cases])
    mismatches = []
    for (name, body, expected_points, expected_hint), (points, hint) in zip(cases, grades, strict=True):
        if points != expected_points or (expected_hint not in hint if expected_hint else hint):
            mismatches.append(f"{name} got {points} and {hint!r}, not {expected_points} and {expected_hint!r}:\n{body}")
    assert not mismatches, "\n\n".join(mismatches)


@pytest.fixture(scope="module")
def mark_rows(tmp_path_factory):
    """{student: row} of the CSV file that mark.py writes for five submissions."""
    root = tmp_path_factory.mktemp("mark")
    handout.main([str(root / "handout")])
    submissions = root / "submissions"
    shutil.copytree(root / "handout", submissions / "=stubs")  # a spreadsheet would read this name as a formula
    (submissions / "=stubs/graders/test_2_dino.py").write_text("")  # mark.py must use the handout's graders
    for name, mistakes in {"reference/nested": {}, "mistakes": MISTAKES, "other_mistakes": OTHER_MISTAKES}.items():
        write_submission(submissions / name, mistakes)
    (submissions / "other_mistakes/cfmvit.py").write_text("def (")
    (submissions / "archive.zip").touch()
    mark.main([str(root / "handout"), str(submissions), str(root / "marks.csv"), "--seconds", "30"])
    with (root / "marks.csv").open() as file:
        return {row["student"]: row for row in csv.DictReader(file)}


def parse_hints(row):
    return dict(line.split(": ", 1) for line in row["hints"].splitlines())


@pytest.mark.extra
@pytest.mark.slow
class TestMark:
    def test_reference_implementation_gets_full_points(self, mark_rows):
        assert mark_rows["reference"]["total"] == "50", mark_rows["reference"]

    def test_stubs_get_no_points(self, mark_rows):
        row = mark_rows["'=stubs"]
        assert row["total"] == "0" and row["hints"].count("is not implemented") == len(FUNCTIONS), row

    def test_archive_is_reported_without_a_total(self, mark_rows):
        assert mark_rows["archive.zip"]["total"] == "" and "not marked" in mark_rows["archive.zip"]["hints"]

    def test_each_mistake_gets_no_points_and_its_hint(self, mark_rows):
        for student, mistakes in {"mistakes": MISTAKES, "other_mistakes": OTHER_MISTAKES}.items():
            row = mark_rows[student]
            hints = parse_hints(row)
            for name, (_, expected_hint) in mistakes.items():
                assert row[name] == "0" and expected_hint in hints[name], (name, hints.get(name), row["seed"])

    def test_syntax_error_costs_only_its_own_module(self, mark_rows):
        row = mark_rows["other_mistakes"]
        assert row["eval.jaccard"] == "1" and "SyntaxError" in parse_hints(row)["cfmvit.ensemble"]
