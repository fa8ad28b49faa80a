"""From a routed call of `batch_norm` in training to what runs it, and its gradients."""

import math
from typing import Any

import torch

from megapick.core import state
from megapick.core.problem import NormParams, Op
from megapick.core.state import Epoch
from megapick.dispatch import autograd, call_cache
from megapick.runtime import torch_internals
from megapick.runtime.devices import DEVICES
from megapick.runtime.prepared import Choice

Tensor = torch.Tensor

_NOT_TRAINING = "it is not training"
_FEWEST_ELEMENTS = 1 << 17  # fewer do not repay an autograd node in Python


def normalise(
    input: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor | None:
    """None if torch is to answer."""
    running = () if mean is None and variance is None else (mean, variance)
    why_not = _why_not_covered(input, (weight, bias), running, eps) if training else _NOT_TRAINING
    if why_not:
        state.thread.why_not_covered = why_not
        return None
    epoch = state.current
    with torch_internals.unrouted():
        choice = _choose(epoch, "batch_norm", eps, (input, weight, bias))
        if not autograd.wants_own_gradients(choice, epoch):
            return None
        return _BatchNorm.apply(input, weight, bias, mean, variance, momentum, eps, choice, epoch)


def _why_not_covered(
    input: Any, affine: tuple[Any, ...], running: tuple[Any, ...], eps: float
) -> str | None:
    vectors = (*affine, *running)
    if any(vector is None for vector in vectors):
        return "it has no weight or no bias"
    if why_not := torch_internals.why_not_plain(input, *vectors):
        return why_not
    if not input.is_cpu or any(t.dtype != torch.float32 for t in (input, *vectors)):
        return "it is not in float32 on a CPU"
    if input.numel() < _FEWEST_ELEMENTS or state.thread.in_users_algorithm:
        return "it is too brief to repay a choice"
    if not input.is_contiguous() or math.prod(input.shape[2:]) == 1:
        return "its channels are last"
    are_usual = all(t.shape == input.shape[1:2] and t.is_contiguous() for t in vectors)
    are_usual &= not any(t.is_inference() for t in (input, *vectors))
    if not (are_usual and 0 < eps < 1) or any(t.requires_grad for t in running):
        return "its arguments are invalid, or of a rare form"
    return None


def _choose(epoch: Epoch, op: Op, eps: float, operands: tuple[Tensor, ...]) -> Choice:
    """With no call cache: posing the problem is nothing beside a training step of this size."""
    device = DEVICES[operands[0].device]
    assert device is not None
    return call_cache.choose(epoch, device, op, NormParams(eps), operands, is_routed=True)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, *others: Any) -> Tensor:
        *running, momentum, ctx.eps, choice, ctx.epoch = others
        ctx.set_materialize_grads(False)
        if both := choice.run_with_sums(input, weight, bias):
            output, (mean, scale, variance) = both
            for kept, new in zip(running, (mean, variance), strict=True):
                if kept is not None:
                    # Unseen by the version counter, as in torch, so that a layer may run twice.
                    kept.data.mul_(1 - momentum).add_(new, alpha=momentum)
        else:
            output, mean, scale = torch.native_batch_norm(
                input, weight, bias, running[0], running[1], True, momentum, ctx.eps
            )
        # What torch saves, in its order: a checkpoint may be recomputed outside `routing`.
        ctx.save_for_backward(input, *running, weight, mean, scale)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), needed, unused = grads, ctx.needs_input_grad[:3], (None,) * 6
        if grad is None:
            return None, None, None, *unused
        input, _, _, weight, mean, scale = ctx.saved_tensors
        # A hook, or a cast of the layer, may have put other tensors in the place of those saved.
        is_plain = not _why_not_covered(input, (weight, mean, scale), (), ctx.eps)
        is_plain = (
            is_plain and not torch_internals.why_not_plain(grad) and grad.shape == input.shape
        )
        if is_plain and needed[0] and not torch.is_grad_enabled():
            with torch_internals.unrouted(), torch_internals.function_modes_suspended():
                factors = torch.stack((weight, mean, scale))
                operands = input.contiguous(), factors, grad.contiguous()
                choice = _choose(ctx.epoch, "batch_norm_grad", ctx.eps, operands)
                if both := choice.run_with_sums(*operands):
                    return both[0], *(row.clone() for row in both[1]), *unused
        torchs = torch.ops.aten.native_batch_norm_backward.default
        return *torchs(grad, input, weight, None, None, mean, scale, True, ctx.eps, needed), *unused
