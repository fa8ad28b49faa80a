"""A problem as the forward convolutions that the kernels compute."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch

from megapick.core.operators import matmul
from megapick.core.operators.convolution import known_operands, solved_for
from megapick.core.problem import Geometry, Problem, TensorSpec

Triple = tuple[int, ...]

_MOST_PHASES, _MOST_SPACING = 64, 4


class Conv(NamedTuple):
    """The part of the contract's `Arguments` that describes the problem."""

    images: int
    groups: int
    channels: int
    filters: int
    in_image: int
    in_channel: int
    out_image: int
    out_channel: int
    weight_group: int
    weight_filter: int
    weight_channel: int
    out_start: int
    weight_start: int
    in_size: Triple
    out_size: Triple
    kernel: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
    in_stride: Triple
    out_stride: Triple
    weight_stride: Triple
    spacing: Triple

    @property
    def pixels(self) -> int:
        return self.images * math.prod(self.out_size)

    @property
    def filter_size(self) -> int:
        return math.prod(self.kernel)

    @property
    def weights(self) -> int:
        return self.groups * self.filters * self.channels * self.filter_size

    @property
    def packed_by(self) -> tuple[object, ...]:
        """All that a packed weight depends on: no size of the input."""
        counts = (self.groups, self.channels, self.filters, self.kernel, self.stride)
        strides = (self.weight_group, self.weight_filter, self.weight_channel, self.weight_stride)
        return (*counts, *strides, self.weight_start)

    def seen(self, axis: int, outputs: int) -> int:
        """The input that so many neighbouring outputs see."""
        reach = (self.kernel[axis] - 1) * self.dilation[axis] + 1
        return (outputs - 1) * self.stride[axis] + reach


class _Axis(NamedTuple):
    out_start: int = 0
    weight_start: int = 0
    in_size: int = 1
    out_size: int = 1
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    in_stride: int = 0
    out_stride: int = 0
    weight_stride: int = 0
    spacing: int = 1


class Lowered(NamedTuple):
    convs: tuple[Conv, ...]  # a strided transposed convolution is several
    operands: tuple[int, int]  # where the input and the weight stand among the problem's
    input: TensorSpec  # the layout that the kernels read


@functools.lru_cache(64)
def lower(problem: Problem, may_space_out: bool = False) -> Lowered | None:
    """Forward passes, input gradients, transposed convolutions and products with one matrix."""
    if problem.op == "matmul":
        return _from_product(problem)
    geometry, known = problem.geometry, known_operands(problem)
    is_transposed = solved_for(problem) == "image"
    if problem.dtype != torch.float32 or "filter" not in known or len(geometry.stride) > 3:
        return None
    if is_transposed and math.prod(geometry.stride) > _MOST_PHASES:
        return None
    operands = (known["features" if is_transposed else "image"], known["filter"])
    input = dense_image(problem.operand(operands[0]))
    convs = _convs(geometry, input, problem.output, problem.weight, is_transposed, may_space_out)
    return Lowered(convs, operands, input) if any(conv.filter_size for conv in convs) else None


def dense_image(image: TensorSpec) -> TensorSpec:
    """Dense, with the channels first or last as they are."""
    return TensorSpec.dense(image.shape, image.strides[1] == 1 and not image.is_contiguous)


def forward(
    geometry: Geometry, image: TensorSpec, features: TensorSpec, weight: TensorSpec
) -> Conv:
    return _convs(geometry, image, features, weight, is_transposed=False)[0]


def _convs(
    geometry: Geometry,
    input: TensorSpec,
    output: TensorSpec,
    weight: TensorSpec,
    is_transposed: bool,
    may_space_out: bool = False,
) -> tuple[Conv, ...]:
    groups, (down, across) = geometry.groups, weight.strides[:2]
    channels = input.shape[1]
    common = (
        *(input.shape[0], groups, channels // groups, output.shape[1] // groups),
        *(input.strides[0], input.strides[1] if channels > 1 else 1, *output.strides[:2]),
        weight.shape[0] // groups * down,
        *((across, down) if is_transposed else (down, across)),
    )
    specs = (input, output, weight)
    shapes, strides = [spec.shape[2:] for spec in specs], [spec.strides[2:] for spec in specs]
    axes = [_Axis(0, 0, *axis) for axis in zip(*shapes, *geometry[:3], *strides, strict=True)]
    if all((a.kernel, a.stride, a.padding, a.in_size) == (1, 1, 0, a.out_size) for a in axes):
        pixels = math.prod(input.shape[2:])
        axes = [axes[-1]._replace(in_size=pixels, out_size=pixels)]
    if not is_transposed:
        return (_conv(common, tuple(axes)),)
    if may_space_out and 1 < axes[-1].stride <= _MOST_SPACING:
        # Phases would write every other number. This wastes products instead, on the zeros between.
        axes[-2:] = [axis._replace(stride=1, spacing=axis.stride) for axis in axes[-2:]]
    convs = [_conv(common, phase) for phase in itertools.product(*map(_phases, axes))]
    met = [conv for conv in convs if conv.filter_size]
    if len(met) == len(convs) or input.strides[1] == 1:
        return tuple(convs)
    # For the same reason, the bias goes to all outputs at once, and the other phases overwrite it.
    return (_conv(common, tuple(axis._replace(kernel=0, stride=1) for axis in axes)), *met)


def _phases(axis: _Axis) -> list[_Axis]:
    """Outputs a stride apart meet the same elements of the filter, as in a plain convolution."""
    stride, gap = axis.stride, axis.stride // math.gcd(axis.stride, axis.dilation)
    phases = []
    for first in range(min(stride, axis.out_size)):
        shift = first + axis.padding
        met = [k for k in range(axis.kernel) if (shift - k * axis.dilation) % stride == 0]
        last = met[-1] if met else 0
        phases.append(
            axis._replace(
                out_start=first * axis.out_stride,
                weight_start=last * axis.weight_stride,
                out_size=math.ceil((axis.out_size - first) / stride),
                kernel=len(met),
                stride=1,
                padding=(last * axis.dilation - shift) // stride,
                dilation=gap * axis.dilation // stride,
                out_stride=stride * axis.out_stride,
                weight_stride=-gap * axis.weight_stride,
            )
        )
    return phases


def _conv(common: tuple[int, ...], axes: tuple[_Axis, ...]) -> Conv:
    out_starts, weight_starts, *triples = zip(*[_Axis()] * (3 - len(axes)), *axes, strict=True)
    fields: list[Any] = [*common, sum(out_starts), sum(weight_starts), *triples]
    conv = Conv(*fields)
    return conv if conv.filter_size else conv._replace(kernel=(0, 1, 1))  # only the bias


def _from_product(problem: Problem) -> Lowered | None:
    gemm = matmul.as_gemm(problem)
    if gemm is None or not matmul.has_row_bias(problem):
        return None
    rows, depth, columns = gemm
    common = (1, 1, depth, columns, 0, 1, 0, 1, 0, *matmul.right_spec(problem).strides[::-1])
    axis = _Axis(in_size=rows, out_size=rows, in_stride=depth, out_stride=columns)
    return Lowered((_conv(common, (axis,)),), (0, 1), TensorSpec.dense(problem.input.shape))
