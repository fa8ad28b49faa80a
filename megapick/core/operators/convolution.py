"""Convolutions of any rank, plain or transposed, and their two gradients.

All six are one relation between an image (N, C, ...), a feature map (N, K, ...) and a filter
(K, C / groups, ...), solved for one of the three.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from megapick.core.algorithm import Runner
from megapick.core.device import Device
from megapick.core.operators import convolution_reference
from megapick.core.operators.base import ChannelAxis, Operator, Sizing, dtypes_of_layer, is_tiny
from megapick.core.problem import SAME_DTYPES, Dtypes, Geometry, Op, Problem, TensorSpec

Role = Literal["image", "features", "filter"]

_WINOGRAD_TILE = 4  # a shorter side leaves every tile partly empty


def roles(problem: Problem) -> tuple[Role, Role, Role]:
    """The role of each operand of a gradient problem; a forward problem uses the last two."""
    if problem.geometry.transposed:
        return "image", "features", "filter"
    return "features", "image", "filter"


def solved_for(problem: Problem) -> Role:
    result, source, filter_ = roles(problem)
    return {"conv": result, "conv_input_grad": source, "conv_weight_grad": filter_}[problem.op]


def known_operands(problem: Problem) -> dict[Role, int]:
    """Where the two tensors that are multiplied stand among the operands."""
    given = roles(problem) if problem.is_gradient else roles(problem)[1:]
    return {role: index for index, role in enumerate(given) if role != solved_for(problem)}


def is_forward(problem: Problem) -> bool:
    """Whether this is the forward pass of a convolution that is not transposed."""
    return problem.op == "conv" and not problem.geometry.transposed


def output_shape(
    input_shape: Sequence[int], weight_shape: Sequence[int], geometry: Geometry
) -> tuple[int, ...]:
    sizes = []
    for axis, (size, kernel) in enumerate(zip(input_shape[2:], weight_shape[2:], strict=True)):
        reach = geometry.dilation[axis] * (kernel - 1) + 1
        stride, border = geometry.stride[axis], 2 * geometry.padding[axis]
        if geometry.transposed:
            sizes.append((size - 1) * stride + reach - border + geometry.output_padding[axis])
        else:
            sizes.append((size + border - reach) // stride + 1)
    channels = weight_shape[1] * geometry.groups if geometry.transposed else weight_shape[0]
    return (input_shape[0], channels, *sizes)


def padded_shape(shape: Sequence[int], geometry: Geometry) -> tuple[int, ...]:
    sizes = (size + 2 * pad for size, pad in zip(shape[2:], geometry.padding, strict=True))
    return (*shape[:2], *sizes)


def gives_channels_last(
    input: TensorSpec, weight: TensorSpec, geometry: Geometry, dtype: torch.dtype, device: Device
) -> bool:
    if all(spec.strides == TensorSpec.dense(spec.shape).strides for spec in (input, weight)):
        return False
    image, filter_ = (
        torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=device.location)
        for spec in (input, weight)
    )
    return device.conv_memory_format(image, filter_, geometry) != torch.contiguous_format


class ImageKind(NamedTuple):
    """What sets a convolution's image apart from those of an ordinary size."""

    is_narrow: bool
    is_flat: bool  # along another axis than the last
    is_tiny: bool
    is_under_filter: bool  # not half as long. torch then skips the filter's rows over padding.


def image_kind(problem: Problem) -> ImageKind:
    image = (problem.output if is_forward(problem) else problem.input).shape[2:]
    *others, is_narrow = (side < _WINOGRAD_TILE for side in image)
    sides = zip(image, problem.weight.shape[2:], strict=True)
    return ImageKind(is_narrow, any(others), is_tiny(image), any(2 * n < k for n, k in sides))


class Convolution(Operator):
    family = "conv"

    def operand_dtypes(self, op: Op, params: Any, operands: Sequence[TensorSpec | None]) -> Dtypes:
        return dtypes_of_layer(operands[2]) if op == "conv" else SAME_DTYPES

    def sizing(self, problem: Problem) -> Sizing:
        is_dense = problem.input.is_contiguous or problem.input.is_channels_last
        kind = (is_dense, problem.output.has_channels_last_strides, *image_kind(problem))
        return Sizing(problem.weight, kind, (self.work(problem),))

    def output(
        self,
        op: Op,
        params: Geometry,
        operands: Sequence[TensorSpec | None],
        dtype: torch.dtype,
        device: Device,
    ) -> TensorSpec:
        input, weight = operands[:2] if op == "conv" else operands[1:3]
        assert input is not None
        assert weight is not None
        if op == "conv":
            shape = output_shape(input.shape, weight.shape, params)
        else:
            shape = input.shape if op == "conv_input_grad" else weight.shape
        return TensorSpec.dense(shape, gives_channels_last(input, weight, params, dtype, device))

    def torch_runner(self, problem: Problem) -> Runner:
        geometry = problem.geometry
        if problem.is_gradient:
            backward = torch.ops.aten.convolution_backward.default
            wanted = 0 if problem.op == "conv_input_grad" else 1
            mask = (wanted == 0, wanted == 1, False)
            return lambda *operands: backward(*operands, None, *geometry, mask)[wanted]
        return lambda input, weight, bias: torch.convolution(input, weight, bias, *geometry)

    def reference(
        self, problem: Problem, operands: Sequence[Any], kept_as: torch.dtype
    ) -> torch.Tensor:
        known = {role: operands[index] for role, index in known_operands(problem).items()}
        rest = (problem.output.shape[2:], problem.geometry, kept_as)
        match solved_for(problem):
            case "features":
                return convolution_reference.gather(known["image"], known["filter"], *rest)
            case "image":
                return convolution_reference.scatter(known["features"], known["filter"], *rest)
            case "filter":
                return convolution_reference.correlate(known["image"], known["features"], *rest)

    def reduction_length(self, problem: Problem) -> int:
        filters, channels, *kernel = problem.weight.shape
        match solved_for(problem):
            case "features":
                return channels * math.prod(kernel)
            case "image":
                return filters // problem.geometry.groups * math.prod(kernel)
            case "filter":
                return problem.operand(known_operands(problem)["features"]).numel // filters

    def channel_axis(self, problem: Problem) -> ChannelAxis | None:
        if problem.geometry.groups > 1:
            return None
        known = known_operands(problem)
        match solved_for(problem):
            case "features":
                return ChannelAxis(known["filter"], 0, 1)
            case "image":
                return ChannelAxis(known["filter"], 1, 1)
            case "filter":
                return ChannelAxis(known["features"], 1, 0)

    def broadcast_bias(self, problem: Problem, bias: torch.Tensor) -> torch.Tensor:
        return per_channel(bias, len(problem.geometry.stride)).expand(problem.output.shape)


def per_channel(bias: torch.Tensor, rank: int) -> torch.Tensor:
    return bias.view(-1, *[1] * rank)
