"""A convolution or a product in a narrower precision than its dtype.

Its weight is bfloat16 or int8, with the filters first, and its third operand is the `Scales`:

    output = (input * smoothing) @ (weight * blocks) * scale + shift

What an algorithm may round:

    bfloat16                the smoothed input and the sums, to bfloat16
    int8_weights            the smoothed input and the scaled weight, to bfloat16
    int8_stored             nothing
    int8                    each pixel or row, to 256 levels that span just its own values and zero
    int8_symmetric          each row, with zero in the middle; this one it must, as torchao does

So nothing is clipped, and no sample depends on another.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megapick.core.algorithm import Runner
from megapick.core.device import Device
from megapick.core.operators import onednn_faults
from megapick.core.operators.base import Operator, Sizing
from megapick.core.problem import (
    SAME_DTYPES,
    Dtypes,
    Geometry,
    Op,
    Params,
    Precision,
    Problem,
    TensorSpec,
)

ON_INTEGERS = ("int8", "int8_symmetric")
IN_BLOCKS = ("int8_weights", "int8_stored")
BLOCK = 64  # there, so many weights of a filter share a scale
_LONGEST_INTEGER_SUM = 1 << 15  # of products of bytes, which 32 bits then hold


class Scales(NamedTuple):
    """They lie one after the other, in one float32 vector."""

    scale: Tensor  # for each filter
    shift: Tensor  # likewise
    smoothing: Tensor  # for each input channel
    blocks: Tensor  # for each block and filter; empty unless the weight is in blocks

    @classmethod
    def of(cls, problem: Problem, vector: Tensor) -> "Scales":
        shape = problem.weight.shape
        *rows, blocks = vector.split(_lengths(problem.precision, problem.params, shape))
        return cls(rows[0], rows[1], rows[2], blocks.view(-1, shape[0]))

    def as_vector(self) -> Tensor:
        return torch.cat([part.float().flatten() for part in self])


def _lengths(precision: Precision | None, params: Params, weight: Sequence[int]) -> list[int]:
    filters, channels, *_ = weight
    groups = params.groups if isinstance(params, Geometry) else 1
    blocks = math.ceil(channels / BLOCK) if precision in IN_BLOCKS else 0
    return [filters, filters, groups * channels, blocks * filters]


def spec_of_scales(precision: Precision, params: Params, weight: Sequence[int]) -> TensorSpec:
    return TensorSpec.dense([sum(_lengths(precision, params, weight))])


def spec_of_output(params: Params, wide: TensorSpec) -> TensorSpec:
    """A convolution's has its channels last, whatever torch would give."""
    return TensorSpec.dense(wide.shape, isinstance(params, Geometry))


def operand_dtypes(precision: Precision) -> Dtypes:
    return None, torch.bfloat16 if precision == "bfloat16" else torch.int8, torch.float32, None


def covers(precision: Precision, params: Params, weight: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether such a layer can be a narrow problem."""
    if dtype != torch.float32 and (dtype != torch.bfloat16 or precision == "bfloat16"):
        return False
    if precision in ON_INTEGERS and weight[1] > _LONGEST_INTEGER_SUM:
        return False
    if not isinstance(params, Geometry):
        return params == (True,) and len(weight) == 2
    # A pixel's one step would carry a NaN from one group to the others.
    fits_groups = precision == "bfloat16" or (precision == "int8" and params.groups == 1)
    return fits_groups and not params.transposed


def like(problem: Problem, precision: Precision) -> Problem | None:
    """A wide layer's problem in that precision, if it can be."""
    input, weight, _, *residual = problem.operands
    if not covers(precision, problem.params, problem.weight.shape, problem.dtype):
        return None
    scales = spec_of_scales(precision, problem.params, problem.weight.shape)
    output, dtypes = spec_of_output(problem.params, problem.output), operand_dtypes(precision)
    operands = (input, weight, scales, *[output] * len(residual))
    return replace(
        problem, operands=operands, output=output, operand_dtypes=dtypes, precision=precision
    )


def wide(problem: Problem) -> Problem:
    """Its sums alone, in float32 throughout."""
    return replace(
        problem,
        operands=(problem.input, problem.weight, None),
        dtype=torch.float32,
        activation=None,
        operand_dtypes=SAME_DTYPES,
        precision=None,
    )


def by_channel(vector: Tensor, rank: int) -> Tensor:
    """Shaped to be broadcast over the input, the weight or the output of a layer of that rank."""
    return vector.view(-1, *[1] * (rank - 2))


def dequantized(weight: Tensor, blocks: Tensor) -> Tensor:
    """In float32, and without the scale of each filter."""
    if not len(blocks):
        return weight.float()
    return weight * blocks.t().repeat_interleave(BLOCK, 1)[:, : weight.shape[1]]


def _on_symmetric_levels(rows: Tensor) -> Tensor:
    """The largest value lies between two levels, so the verifier cannot draw around this."""
    step = (rows.abs().amax(-1, keepdim=True) / 127.5).clamp(min=torch.finfo(torch.float32).eps)
    return (rows * (1 / step)).round().clamp(max=127) * step


def _factors(problem: Problem, input: Tensor, weight: Tensor, vector: Tensor) -> list[Tensor]:
    """The two that are multiplied, in float32, and then the sums' scale and shift."""
    scales = Scales.of(problem, vector)
    scale, shift, smoothing = (by_channel(one, weight.dim()) for one in scales[:3])
    input = input * smoothing
    if problem.precision == "int8_symmetric":
        input = _on_symmetric_levels(input)
    return [input, dequantized(weight, scales.blocks), scale, shift]


class Narrow(Operator):
    def __init__(self, inner: Operator) -> None:
        self._inner, self.family = inner, inner.family

    def torch_runner(self, problem: Problem) -> Runner:
        """It widens the weight in each call."""
        sums = wide(problem)
        run = self._inner.torch_runner(sums)
        if onednn_faults.is_faulty(sums):
            run = onednn_faults.in_wider_dtype(sums, run)

        def scaled(input: Tensor, weight: Tensor, vector: Tensor) -> Tensor:
            *factors, scale, shift = _factors(problem, input, weight, vector)
            result = run(*factors, None)
            output = input.new_empty_strided(problem.output.shape, problem.output.strides)
            return output.copy_(result.mul_(scale).add_(shift))

        return scaled

    def reference(self, problem: Problem, operands: Sequence[Any], kept_as: torch.dtype) -> Tensor:
        """With the shift, which is no bias to the verifier."""
        *factors, scale, shift = _factors(problem, *operands[:3])
        return self._inner.reference(wide(problem), factors, kept_as) * scale + shift

    def draw(
        self, problem: Problem, index: int, values: Tensor, generator: torch.Generator
    ) -> bool:
        """Bytes over their whole range, and powers of two, so that no rounding changes a number."""
        spec = problem.operand(index)
        tensor = values.as_strided(spec.shape, spec.strides)
        if index == 0:
            axis = 1 if problem.is_conv else -1
            pixels = _drawn_pixels(tensor.movedim(axis, -1).shape, generator)
            tensor.movedim(axis, -1).copy_(pixels / _smoothing(pixels.shape[-1]))
        elif index == 1:
            noise = torch.empty(math.ceil(len(values) / 8), dtype=torch.int64)  # eight bytes a draw
            noise.random_(-(1 << 63), None, generator=generator)
            values.copy_(noise.view(torch.int8)[: len(values)])
        elif index == 2:
            scales = Scales.of(problem, tensor)
            size = 1 / (100 * self.reduction_length(problem) ** 0.5)
            scales.scale.uniform_(size / 2, size, generator=generator)[::3] *= -1
            scales.shift.uniform_(-1, 1, generator=generator)
            scales.smoothing.copy_(_smoothing(len(scales.smoothing)))
            scales.blocks.copy_(_powers_of_two(scales.blocks.shape, generator))
        return index < 3

    def channel_axis(self, problem: Problem) -> None:
        return None  # a multiple of a byte is no byte

    def sizing(self, problem: Problem) -> Sizing:
        return self._inner.sizing(problem)

    def output(
        self, op: Op, params: Any, operands: Sequence[Any], dtype: torch.dtype, device: Device
    ) -> TensorSpec:
        return self._inner.output(op, params, operands, dtype, device)

    def reduction_length(self, problem: Problem) -> int:
        return self._inner.reduction_length(problem)

    def broadcast_bias(self, problem: Problem, bias: Tensor) -> Tensor:
        return self._inner.broadcast_bias(problem, bias)


def _powers_of_two(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return 2.0 ** torch.randint(-1, 2, tuple(shape), generator=generator)


def _smoothing(channels: int) -> Tensor:
    return 2.0 ** (torch.arange(channels) % 3 - 1)


def _drawn_pixels(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Each is on its own 256 levels, and reaches both ends."""
    each = (*shape[:-1], 1)
    levels = torch.randint(256, tuple(shape), generator=generator, dtype=torch.int16)
    levels[..., 0], levels[..., -1] = 0, 255
    zero_points = torch.randint(256, each, generator=generator, dtype=torch.int16)
    return (levels - zero_points) * (_powers_of_two(each, generator) / 64)
