"""A problem as the forward 2-d convolution that the C templates compute."""

import math
from typing import NamedTuple

import torch

from megapick.algorithms.compiled.tiling import threads_for
from megapick.core.operators import matmul
from megapick.core.operators.convolution import known_operands, solved_for
from megapick.core.problem import Problem, TensorSpec


class Conv(NamedTuple):
    """Each spec has four axes. The weight's strides are negative where it is read flipped."""

    input: TensorSpec
    weight: TensorSpec
    output: TensorSpec
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    operands: tuple[int, int]
    given_input: TensorSpec  # `input` with the problem's own axes

    @property
    def is_pointwise(self) -> bool:
        return self.weight.shape[2:] == self.stride == (1, 1) and self.padding == (0, 0)

    def threads(self, problem: Problem) -> int:
        return threads_for(problem, self.output.numel * math.prod(self.weight.shape[1:]))

    def seen(self, height: int, width: int) -> tuple[int, ...]:
        """The size of the input that a patch of so many outputs sees."""
        axes = zip((height, width), self.stride, self.weight.shape[2:], self.dilation, strict=True)
        return tuple((size - 1) * step + (kernel - 1) * gap + 1 for size, step, kernel, gap in axes)

    def macros(self) -> dict[str, int]:
        backwards = zip(self.weight.shape, self.weight.strides, strict=True)
        groups = {
            "IMAGES CHANNELS HEIGHT WIDTH": self.input.shape,
            "FILTERS OUT_HEIGHT OUT_WIDTH": self.output.shape[1:],
            "KERNEL_H KERNEL_W": self.weight.shape[2:],
            "STRIDE_H STRIDE_W PAD_H PAD_W": self.stride + self.padding,
            "DILATION_H DILATION_W": self.dilation,
            "IN_N IN_C IN_H IN_W": self.input.strides,
            "OUT_N OUT_C OUT_H OUT_W": self.output.strides,
            "WEIGHT_K WEIGHT_C WEIGHT_H WEIGHT_W": self.weight.strides,
            "WEIGHT_START": [sum((1 - size) * step for size, step in backwards if step < 0)],
        }
        return {
            name: value
            for names, values in groups.items()
            for name, value in zip(names.split(), values, strict=True)
        }


def as_conv(problem: Problem) -> Conv | None:
    """For float32: forward passes, stride-1 input gradients, and products with one matrix."""
    if problem.dtype != torch.float32:
        return None
    if problem.op == "matmul":
        return _from_product(problem)
    geometry, known = problem.geometry, known_operands(problem)
    is_flipped = solved_for(problem) == "image"
    if (
        len(geometry.stride) > 2
        or "filter" not in known
        or (is_flipped and max(geometry.stride) > 1)
    ):
        return None
    operands = (known["features" if is_flipped else "image"], known["filter"])
    source = problem.operand(operands[0])
    given = TensorSpec.dense(source.shape, source.strides[1] == 1 and not source.is_contiguous)
    weight, lift = _lifted(problem.weight), 2 - len(geometry.stride)
    stride, dilation = (1,) * lift + geometry.stride, (1,) * lift + geometry.dilation
    padding = (0,) * lift + geometry.padding
    if is_flipped:
        weight = weight.swapped(0, 1) if geometry.groups == 1 else weight
        weight = weight._replace(strides=(*weight.strides[:2], *(-s for s in weight.strides[2:])))
        axes = zip(weight.shape[2:], dilation, padding, strict=True)
        padding = tuple(gap * (width - 1) - pad for width, gap, pad in axes)
    input, output = _lifted(given), _lifted(problem.output)
    if weight.shape[2:] == stride == (1, 1) and padding == (0, 0):
        input, output = _as_one_row(input), _as_one_row(output)
    return Conv(input, weight, output, stride, padding, dilation, operands, given)


def _from_product(problem: Problem) -> Conv | None:
    gemm = matmul.as_gemm(problem)
    if gemm is None or not matmul.has_row_bias(problem):
        return None
    right = matmul.right_spec(problem).swapped()
    return Conv(
        TensorSpec.dense((1, gemm.depth, 1, gemm.rows), channels_last=True),
        TensorSpec((*right.shape, 1, 1), (*right.strides, 0, 0)),
        TensorSpec.dense((1, gemm.columns, 1, gemm.rows), channels_last=True),
        (1, 1),
        (0, 0),
        (1, 1),
        (0, 1),
        TensorSpec.dense(problem.input.shape),
    )


def _lifted(spec: TensorSpec) -> TensorSpec:
    if len(spec.shape) == 4:
        return spec
    return TensorSpec((*spec.shape[:2], 1, spec.shape[2]), (*spec.strides[:2], 0, spec.strides[2]))


def _as_one_row(spec: TensorSpec) -> TensorSpec:
    images, channels, height, width = spec.shape
    return TensorSpec.dense((images, channels, 1, height * width), spec.strides[1] == 1)
