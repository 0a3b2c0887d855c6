import copy
import math

import pytest
import torch
from torch import nn

import dino


@pytest.mark.grades("dino.DINOHead.forward", 1)
def test_head_forward(is_close, check_gradients, feedback):
    head = dino.DINOHead(6, dino.DINOConfig(out_dim=9, hidden_dim=24, bottleneck_dim=8, fan_in_init=True))
    x = torch.randn(5, 6, requires_grad=True)
    feedback.error_hint = "self.mlp returns (n, bottleneck) for self.last_layer. To divide by norms, use keepdim=True."
    assert head(x).shape == (5, 9), "The shape must be (n, K): end with self.last_layer."
    assert not is_close(head(x).sum(dim=1), torch.ones(5)), "Return logits: the softmax of Eq. 1 comes later."
    head.last_layer.weight_v.data[:5] = head.mlp(x).detach()
    hint = "Outputs are cosines: L2-normalize each bottleneck vector, between self.mlp and self.last_layer."
    assert is_close(head(x).diagonal(), torch.ones(5)), hint
    check_gradients(lambda: head(x), features=x, mlp=head.mlp[0].weight, last_layer=head.last_layer.weight_v)


@pytest.mark.grades("dino.teacher_targets", 2)
def test_teacher_targets(rng, is_close, feedback):
    expected = torch.distributions.Dirichlet(torch.full((7,), 3.0)).sample((2, 5))
    temperature = rng.uniform(0.04, 0.3)
    logits = temperature * expected.log() + torch.rand(2, 5, 1)  # about as large as cosines
    center = torch.rand(7)
    feedback.error_hint = "The logits are (2, B, K), and the center is (K,). To divide by sums, use keepdim=True."
    uncentered = dino.teacher_targets(logits.clone(), torch.zeros(7), temperature)
    hint = "Each target must sum to 1 over K, the last axis. Algorithm 1 has dim=1 because its logits are (B, K)."
    assert is_close(uncentered.sum(dim=-1), torch.ones(2, 5)), hint
    assert is_close(uncentered, expected), "Sharpening divides the logits by the temperature."
    hint = "Do not add the center: Algorithm 1 subtracts it."
    assert not is_close(dino.teacher_targets(logits - center, center, temperature), expected), hint
    shifted = logits + center
    hint = "Subtract the center before dividing."
    assert is_close(dino.teacher_targets(shifted, center, temperature), expected), hint
    assert is_close(shifted, logits + center), "Do not modify the logits in place: the center is updated from them."
    hint = "The stop-gradient is missing: detach the logits, or the loss could move its own target."
    assert not dino.teacher_targets(shifted.requires_grad_(), center, temperature).requires_grad, hint


@pytest.mark.grades("dino.dino_loss", 4)
def test_dino_loss(rng, is_close, check_gradients, feedback):
    V, B, K, temperature = rng.randint(4, 7), rng.randint(2, 3), rng.randint(8, 12), rng.uniform(0.05, 0.3)
    zero_logits = torch.zeros(V, B, K)
    targets = torch.eye(K)[:2, None].repeat(1, B, 1)  # the target of global view g is output g
    feedback.error_hint = "There are 2 targets and V views: take one pair at a time, in which each is (B, K)."
    uniform_loss = torch.as_tensor(dino.dino_loss(zero_logits.clone(), targets.clone(), temperature))
    assert uniform_loss.numel() == 1, "Return a scalar: the mean over images and pairs."
    assert uniform_loss > 0, "Cross-entropy is -Σ target · log p, with a minus sign and a logarithm."
    factor = uniform_loss.item() / math.log(K)  # 1 for a mean. A sum differs only by this factor, which is checked last

    def compute_loss(logits, targets):
        return torch.as_tensor(dino.dino_loss(logits.clone(), targets.clone(), temperature)).sum() / factor

    def compute_loss_drop(view, output, targets=targets):
        """Return how much lower the loss is if `view` raises ln p of `output` by 1, instead of an unused output's."""
        logits, control_logits = zero_logits.clone(), zero_logits.clone()
        logits[view, :, output] = control_logits[view, :, -1] = temperature
        return compute_loss(control_logits, targets) - compute_loss(logits, targets)

    hint = "A view is its own target: exclude those two pairs."
    assert is_close(compute_loss_drop(0, 0), 0) and is_close(compute_loss_drop(1, 1), 0), hint
    pair_weights = [compute_loss_drop(view, g) for g in range(2) for view in range(V) if view != g]
    assert min(pair_weights) > 1e-4, "Pair both targets with every other view, including the local ones."
    soft_targets = (torch.eye(K)[0] * 2 / 3 + torch.eye(K)[1] / 3).repeat(2, B, 1)
    hint = "The targets are probabilities already: use all K unchanged, with no softmax or argmax."
    assert is_close(compute_loss_drop(2, 0, soft_targets), 2 * compute_loss_drop(2, 1, soft_targets), 1e-5), hint
    hint = "Divide the student's logits by the temperature, apply just one softmax, and weight all pairs equally."
    assert is_close(torch.stack(pair_weights), [1 / len(pair_weights)] * len(pair_weights)), hint
    soft_targets = torch.randn(2, B, K).softmax(dim=2)
    hint = "It is the cross-entropy, not the KL divergence."
    assert is_close(compute_loss(zero_logits, soft_targets), math.log(K)), hint
    one_hot = torch.eye(K)[:B].repeat(V, 1, 1)  # every view of image b has output b
    hint = "Pair a target only with the views of its own image."
    assert is_close(compute_loss(20 * temperature * one_hot, one_hot[:2]), 0), hint
    logits = (temperature * torch.randn(V, B, K)).requires_grad_()
    check_gradients(lambda: compute_loss(logits, soft_targets), student_logits=logits)
    if not compute_loss(500 * temperature * one_hot, one_hot[:2]).isfinite():
        feedback.note = "The log of a softmax can be -inf when logits differ widely; log_softmax is stable."

    feedback.partial_points = 3
    assert is_close(factor, 1), (
        f"It is correct up to a factor of {factor:.3g}. Eq. 3 sums, but here a uniform student must score ln K: "
        "sum over K, and take the mean over images and over the 2·(V - 1) pairs."
    )


@pytest.mark.grades("dino.update_center", 1)
def test_update_center(rng, is_close):
    batch_mean, offset = torch.randn(2, 9)
    momentum = rng.uniform(0.7, 0.95)
    old_center = batch_mean + offset
    center = old_center.clone()
    dino.update_center(center, batch_mean.clone(), momentum)
    hint = "Update the center in place, as copy_ does: `center = ...` only rebinds the name."
    assert not is_close(center, old_center), hint
    hint = "batch_mean is already the mean over the batch, (K,): do not average it again."
    assert not is_close(center - momentum * old_center, (1 - momentum) * batch_mean.mean().expand(9)), hint
    assert is_close(center - batch_mean, momentum * offset), "`momentum` is the weight of the old center."


@pytest.mark.grades("dino.update_teacher", 2)
def test_update_teacher(rng, is_close, feedback):
    teacher, student = (nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 2))) for _ in range(2))
    momentum = rng.uniform(0.7, 0.95)
    old_teacher, old_student = copy.deepcopy([teacher, student])
    teacher.center = nn.Buffer(torch.ones(5))  # as in training
    teacher[1].running_mean, student[1].running_mean = nn.Buffer(torch.ones(5)), nn.Buffer(torch.zeros(5))
    feedback.error_hint = "Pair teacher.parameters() with student.parameters(). A state_dict also holds the buffers."
    dino.update_teacher(teacher.requires_grad_(False), student, momentum)
    assert is_close(torch.cat([*teacher.buffers()]), torch.ones(10)), "Average the parameters, not the buffers."
    hint = "The teacher must get no gradient: update it under torch.no_grad(), and keep its own tensors."
    assert not any(x.requires_grad for x in teacher.parameters()), hint
    assert all(x.requires_grad for x in student.parameters()), "The student must still get its gradient afterwards."
    theta_t, theta_s, old_theta_t, old_theta_s = (
        torch.cat([*map(torch.ravel, model.parameters())]) for model in (teacher, student, old_teacher, old_student)
    )
    assert is_close(theta_s, old_theta_s), "Do not modify the student."
    hint = "Update the teacher's tensors in place, as copy_ does: `=` only rebinds a name."
    assert not is_close(theta_t, old_theta_t), hint
    hint = "In every tensor, `momentum` is the weight of the old teacher."
    assert is_close(theta_t - theta_s, momentum * (old_theta_t - theta_s)), hint
