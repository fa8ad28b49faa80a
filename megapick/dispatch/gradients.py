"""The gradients of each operator, as problems of their own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from megapick.core import state
from megapick.core.device import Device
from megapick.core.problem import Geometry, MatmulParams, Op, TensorSpec
from megapick.core.state import Epoch
from megapick.core.trial import Mode
from megapick.dispatch import call_cache
from megapick.runtime.prepared import Choice

Tensor = torch.Tensor
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

_CONV_GRADIENTS: tuple[Op, Op] = ("conv_input_grad", "conv_weight_grad")


def choose_for_conv(
    epoch: Epoch,
    device: Device,
    geometry: Geometry,
    operands: Sequence[Tensor],
    needed: Sequence[bool],
    mode: Mode,
    is_routed: bool,
) -> tuple[Choice | None, ...]:
    """For the input's gradient and the weight's, from ``(grad_output, input, weight)``."""
    choose = partial(call_cache.choose, epoch, device, mode=mode, is_routed=is_routed)
    wanted = zip(_CONV_GRADIENTS, needed, strict=False)
    return tuple(choose(op, geometry, operands) if is_needed else None for op, is_needed in wanted)


def of_conv(
    geometry: Geometry,
    bias_shape: Sequence[int] | None,
    needed: Sequence[bool],
    choices: Sequence[Choice | None],
    *operands: Tensor,
) -> Gradients:
    """torch computes those that have no choice."""
    results: list[Tensor | None] = [None, None, None]
    left = list(needed)
    for index, choice in enumerate(choices):
        if choice and index and left[2] and (both := choice.run_with_sums(*operands)):
            results[1:], left[1:] = both, (False, False)
        elif choice and (not choice.is_native or state.process.observers):
            results[index], left[index] = choice.run(*operands), False
    if left[0] or left[1]:
        # In one call, as torch's autograd makes it. For the bias oneDNN computes the weight's too.
        mask = (left[0], left[1], left[1] and left[2])
        torchs = torch.ops.aten.convolution_backward.default(*operands, bias_shape, *geometry, mask)
        results = [torchs[index] if mask[index] else results[index] for index in range(3)]
    if left[2] and not left[1]:
        results[2] = operands[0].sum([0, *range(2, operands[0].dim())])
    return results[0], results[1], results[2]


def of_matmul(
    params: MatmulParams,
    specs: Sequence[Any],
    multiply: Callable[[Tensor, Tensor], Tensor],
    grad: Tensor,
    saved: Sequence[Any],
    needed: Sequence[bool],
) -> Gradients:
    """Of the saved input and other, each may be None unless its partner needs a gradient."""
    (input, other), input_shape, other_shape = saved, specs[0].shape, specs[1].shape

    def multiply_like(spec: TensorSpec, left: Tensor, right: Tensor) -> Tensor:
        """A column-major matrix gets a column-major gradient, which needs no copy to be added."""
        if left.dim() == right.dim() == 2 and spec.strides == (1, spec.shape[0]):
            return multiply(right.mT, left.mT).mT
        return multiply(left, right)

    if grad.dim() > 2 == len(other_shape) and (needed[0] or needed[1]):
        grad = grad.contiguous()  # once for both products, which fold the batch into rows
    grad_input = grad_other = None
    grad_bias = grad.sum_to_size(specs[2].shape) if needed[2] else None
    # Vectors become matrices, as matmul itself treats them.
    grad = grad.unsqueeze(-1) if len(other_shape) == 1 else grad
    grad = grad.unsqueeze(-2) if len(input_shape) == 1 else grad
    if needed[0]:
        right = other.unsqueeze(-1) if len(other_shape) == 1 else other
        grad_input = multiply_like(specs[0], grad, right if params.transposed else right.mT)
        grad_input = grad_input.sum_to_size(input_shape)
    if needed[1]:
        left = input.unsqueeze(0) if len(input_shape) == 1 else input
        if len(other_shape) <= 2:
            # One matrix served the whole batch, so its gradient is one product over all rows.
            left, grad = left.reshape(-1, left.shape[-1]), grad.reshape(-1, grad.shape[-1])
        if params.transposed:
            grad_other = multiply_like(specs[1], grad.mT, left)
        elif len(other_shape) == 1:
            grad_other = multiply(left.mT, grad).squeeze(-1)
        else:
            grad_other = multiply_like(specs[1], left.mT, grad).sum_to_size(other_shape)
    return grad_input, grad_other, grad_bias
