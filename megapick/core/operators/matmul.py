"""Matrix products: `matmul`, `mm`, `bmm`, `addmm` and `linear` are one operator."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from megapick.core.algorithm import Runner
from megapick.core.device import Device
from megapick.core.operators.base import PIECE, ChannelAxis, Operator, Sizing, dtypes_of_layer
from megapick.core.problem import SAME_DTYPES, Dtypes, MatmulParams, Op, Problem, TensorSpec


class Gemm(NamedTuple):
    """The sizes of a product whose right operand is a single matrix."""

    rows: int
    depth: int
    columns: int


def as_gemm(problem: Problem) -> Gemm | None:
    if problem.op != "matmul" or len(problem.weight.shape) != 2:
        return None
    return Gemm(math.prod(problem.input.shape[:-1]), *right_spec(problem).shape)


def has_row_bias(problem: Problem) -> bool:
    """Whether the bias, if there is one, is a value for each column, as in `linear`."""
    return problem.bias is None or problem.bias.shape == problem.output.shape[-1:]


def is_one_row(problem: Problem) -> bool:
    """BLAS has another routine for it, which only streams the weight: a decoder's usual call."""
    is_by_weight = problem.op == "matmul" and problem.has_constant_weight
    return is_by_weight and problem.input.numel == problem.input.shape[-1]


def right_spec(problem: Problem) -> TensorSpec:
    """The right operand as (..., depth, columns)."""
    return problem.weight.swapped() if problem.is_linear else problem.weight


def right_matrix(problem: Problem, weight: torch.Tensor) -> torch.Tensor:
    return weight.t() if problem.is_linear else weight


def broadcast(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...] | None:
    # torch.broadcast_shapes would import sympy, which takes most of a second.
    rank = max(len(left), len(right))
    pairs = list(zip(*((1,) * (rank - len(s)) + tuple(s) for s in (left, right)), strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def output_shape(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...] | None:
    """The shape of ``left @ right``, or None if they cannot be multiplied."""
    if not left or not right or left[-1] != right[max(len(right) - 2, 0)]:
        return None
    batch = broadcast(left[:-2], right[:-2])
    if batch is None:
        return None
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """The three have one rank. The longest axis of the largest is halved until all are small."""
    tensors, batch = (total, left, right), "abcdefghijlopqrstuvwxyz"[: total.dim() - 2]
    axes = [batch + own for own in ("mn", "mk", "kn")]
    largest, names = max(zip(tensors, axes, strict=True), key=lambda pair: pair[0].numel())
    if largest.numel() <= PIECE:
        # einsum does not expand a broadcast operand, as matmul would.
        wide = torch.promote_types(total.dtype, torch.float64)
        total += torch.einsum("...mk,...kn->...mn", left.to(wide), right.to(wide))
        return
    name = names[largest.shape.index(max(largest.shape))]
    halves = [
        tensor.chunk(2, own.index(name)) if name in own else [tensor]
        for tensor, own in zip(tensors, axes, strict=True)
    ]
    for side in (0, -1):
        _add_product(*(half[side] for half in halves))


class Matmul(Operator):
    family = "matmul"

    def operand_dtypes(self, op: Op, params: Any, operands: Sequence[TensorSpec | None]) -> Dtypes:
        return dtypes_of_layer(operands[2]) if params.transposed else SAME_DTYPES

    def sizing(self, problem: Problem) -> Sizing:
        if problem.has_constant_weight:
            return Sizing(
                problem.weight, (True,) if is_one_row(problem) else (), (self.work(problem),)
            )
        # In attention and in a weight's gradient, the right operand grows with the sequence too.
        right = right_spec(problem)
        kind = (len(right.shape), right.strides[-1] == 1, problem.input.strides[-1] == 1)
        sides = (*problem.input.shape[-2:-1], *right.shape[-2:])  # rows, depth and columns
        batch = max(1, self.work(problem) // math.prod(sides))
        return Sizing(None, kind, (batch, *sides))

    def output(
        self,
        op: Op,
        params: MatmulParams,
        operands: Sequence[TensorSpec | None],
        dtype: torch.dtype,
        device: Device,
    ) -> TensorSpec:
        left, right = operands[:2]
        assert left is not None
        assert right is not None
        shape = output_shape(left.shape, right.shape[::-1] if params.transposed else right.shape)
        assert shape is not None
        return TensorSpec.dense(shape)

    def torch_runner(self, problem: Problem) -> Runner:
        if problem.is_linear:
            return F.linear
        if problem.bias is None:
            return lambda input, other, bias: torch.matmul(input, other)
        return lambda input, other, bias: torch.addmm(bias, input, other)

    def reference(
        self, problem: Problem, operands: Sequence[Any], kept_as: torch.dtype
    ) -> torch.Tensor:
        left, right = operands[0], right_matrix(problem, operands[1])
        shape = output_shape(left.shape, right.shape)
        assert shape is not None
        rank = max(left.dim(), right.dim(), 2)
        right = right[:, None] if right.dim() == 1 else right
        left, right = (tensor[(None,) * (rank - tensor.dim())] for tensor in (left, right))
        total = left.new_zeros(output_shape(left.shape, right.shape) or (), dtype=kept_as)
        _add_product(total, left, right)
        return total.view(shape)

    def reduction_length(self, problem: Problem) -> int:
        return problem.input.shape[-1]

    def channel_axis(self, problem: Problem) -> ChannelAxis | None:
        if len(problem.weight.shape) == 1:
            return None
        return ChannelAxis(1, 0 if problem.is_linear else -1, -1)

    def broadcast_bias(self, problem: Problem, bias: torch.Tensor) -> torch.Tensor:
        return bias.expand(problem.output.shape)
