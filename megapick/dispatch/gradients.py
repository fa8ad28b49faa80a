"""The gradients of each operator, as problems of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from megapick.core.problem import Geometry, MatmulParams, Op, Problem, TensorSpec
from megapick.selection.choice import Choice

Tensor = torch.Tensor
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

# Finds the choice for a problem on these operands. None stands for torch, under autograd.
Chooser = Callable[[Op, Geometry | MatmulParams, Sequence[Any]], Choice | None]

_CONV_GRADIENTS: tuple[Op, Op] = ("conv_input_grad", "conv_weight_grad")


def of_convolution(
    problem: Problem, choose: Chooser, grad: Tensor, saved: Sequence[Tensor], needed: Sequence[bool]
) -> Gradients:
    geometry, operands = problem.geometry, (grad, *saved)
    ours: list[Tensor | None] = [None, None, None]
    for index, op in enumerate(_CONV_GRADIENTS):
        choice = choose(op, geometry, operands) if needed[index] else None
        if choice is not None and not choice.is_torch:
            ours[index] = choice.run(*operands)
    left = [wanted and done is None for wanted, done in zip(needed, ours, strict=True)]
    if left[0] or left[1]:
        # In one call, as torch's autograd makes it.
        sizes = problem.bias and problem.bias.shape
        theirs = torch.ops.aten.convolution_backward.default(*operands, sizes, *geometry, left)
        ours = [new if wanted else old for wanted, new, old in zip(left, theirs, ours, strict=True)]
    elif left[2]:
        ours[2] = grad.sum([0, *range(2, grad.dim())])
    return ours[0], ours[1], ours[2]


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
