"""The convolutions that oneDNN, and so torch, gets wrong, crashes on or never finishes.

Verification would not survive the last two, and torch goes unverified under HEURISTIC and at a new
size. The rules cover what random shapes turned up against float64, with some room around it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from megapick.core.algorithm import Runner
from megapick.core.operators import convolution
from megapick.core.operators.convolution import Role
from megapick.core.problem import HALF_DTYPES, Problem

_HAS_AVX512, _HAS_AMX = map(torch.cpu.get_capabilities().get, ("avx512_f", "amx_bf16"))


class _Axis(NamedTuple):
    size: int  # of the image
    outputs: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def has_unread_end(self) -> bool:
        return (self.outputs - 1) * self.stride + self.reach - self.padding < self.size


def is_faulty(problem: Problem) -> bool:
    return problem.is_conv and _is_faulty(problem, problem.dtype, convolution.solved_for(problem))


def in_training(problem: Problem) -> bool:
    """Whether the forward pass of this layer is faulty, or either gradient."""
    roles = convolution.roles(problem) if problem.is_conv else ()
    return any(_is_faulty(problem, problem.dtype, role) for role in roles)


def in_wider_dtype(problem: Problem, run: Runner) -> Runner:
    """torch's operator where it is sound, rounded once. float64 never reaches oneDNN."""
    is_sound = not _is_faulty(problem, torch.float32, convolution.solved_for(problem))
    dtype, spec = torch.float32 if is_sound else torch.float64, problem.output

    def widened(*operands: torch.Tensor | None) -> torch.Tensor:
        result = run(*(None if tensor is None else tensor.to(dtype) for tensor in operands))
        return result.new_empty_strided(spec.shape, spec.strides, dtype=problem.dtype).copy_(result)

    return widened


def _is_faulty(problem: Problem, dtype: torch.dtype, solved_for: Role) -> bool:
    if problem.device.kind != "cpu" or not problem.flags.vendor_enabled:
        return False
    is_forward = solved_for == "features" and dtype in (torch.float32, *HALF_DTYPES)
    if is_forward and (_steps_over(problem) or _one_grey_column(problem)):
        return True
    is_scatter = solved_for == "image" and dtype in (torch.float32, *HALF_DTYPES)
    if is_scatter and _many_long_filters(problem):
        return True
    is_half = dtype in HALF_DTYPES and bool(_HAS_AVX512)
    if not (is_half or (dtype == torch.float32 and solved_for == "filter")):
        return False
    specs = problem.operands if problem.is_gradient else (problem.output, *problem.operands)
    sizes = {
        role: spec.shape[2:]
        for role, spec in zip(convolution.roles(problem), specs, strict=False)
        if spec
    }
    stride, padding, dilation, *_ = problem.geometry
    shapes = (sizes["image"], sizes["features"], sizes["filter"])
    axes = list(map(_Axis, *shapes, stride, padding, dilation))
    if all(axis.kernel == 1 and not axis.padding for axis in axes):
        return solved_for == "filter" and not is_half and _pointwise_gradient(problem)
    if solved_for == "filter":
        return _gradient(axes) or (is_half and _half_gradient(problem, axes))
    if solved_for == "image":
        return bool(_HAS_AMX) and _amx_scatter(axes)
    if _hangs(problem, axes[-1]) or _one_channel(problem, axes):
        return True
    return bool(_HAS_AMX) and _amx_gather(problem, axes)


def _is_depthwise(problem: Problem) -> bool:
    filters, channels, *_ = problem.weight.shape
    return channels == 1 < filters == problem.geometry.groups


def _has_channels_last(problem: Problem) -> bool:
    """In torch's eyes, for which one odd stride is not enough."""
    details = (problem.geometry, problem.dtype, problem.device)
    return convolution.gives_channels_last(problem.input, problem.weight, *details)


def _is_degenerate(axes: Sequence[_Axis]) -> bool:
    """A strided filter that fits the width once, or one that overhangs a volume or misses rows."""
    *outer, width = axes
    is_one_column = width.stride > 1 and (width.outputs == 1 or width.size < width.stride)
    return is_one_column or any(a.size < (a.reach if outer[1:] else a.dilation) for a in outer)


def _steps_over(problem: Problem) -> bool:
    """A dilated filter whose stride is wider than the image may read nothing but padding."""
    stride, _, dilation, is_transposed, *_ = problem.geometry
    if dilation[-1] == 1:
        return False
    result = problem.operand(0) if problem.is_gradient else problem.output
    return (result if is_transposed else problem.input).shape[-1] < stride[-1]


def _one_grey_column(problem: Problem) -> bool:
    """One channel that counts as last, under a strided filter that fits the width once."""
    geometry = problem.geometry
    if problem.weight.shape[1] > 1 or geometry.stride[-1] == 1 or geometry.groups > 1:
        return False
    result = problem.operand(0) if problem.is_gradient else problem.output
    features = problem.input if geometry.transposed else result
    return features.shape[-1] == 1 and _has_channels_last(problem)


def _many_long_filters(problem: Problem) -> bool:
    """A strided scatter whose sum is cut into pieces writes outside its result."""
    filters, *_, width = problem.weight.shape
    stride, groups = problem.geometry.stride[-1], problem.geometry.groups
    return stride > 1 and width > 4 * stride and filters // groups * width >= 4096


def _hangs(problem: Problem, width: _Axis) -> bool:
    """It never finishes generating the code."""
    return _is_depthwise(problem) and problem.geometry.groups <= 16 and width.kernel >= 14


def _one_channel(problem: Problem, axes: Sequence[_Axis]) -> bool:
    """Filters with one channel each, that barely fit the image, or pad a side of one pixel."""
    is_thin = any(axis.size == 1 and axis.padding for axis in axes)
    has_one_channel = problem.weight.shape[1] == 1 and not _is_depthwise(problem)
    return has_one_channel and (is_thin or _is_degenerate(axes))


def _pointwise_gradient(problem: Problem) -> bool:
    is_strided = max(problem.geometry.stride) > 1
    return is_strided and problem.weight.shape[1] < 16 and _has_channels_last(problem)


def _gradient(axes: Sequence[_Axis]) -> bool:
    depth, width = axes[0], axes[-1]
    is_shallow = len(axes) == 3 and depth.size < depth.reach + depth.padding
    if is_shallow and depth.stride > 1 and depth.padding > 2:
        return True
    return width.stride > 1 and width.dilation > 1 and width.padding > max(width.kernel, 7)


def _half_gradient(problem: Problem, axes: Sequence[_Axis]) -> bool:
    *outer, width = axes
    dilates_rows = any(axis.dilation > 1 for axis in outer) and _has_channels_last(problem)
    if dilates_rows and (_is_depthwise(problem) or not _HAS_AMX):
        return True
    return _is_degenerate(axes) or width.padding > max(width.size, 15)


def _amx_scatter(axes: Sequence[_Axis]) -> bool:
    misses_rows = any(axis.size < axis.dilation for axis in axes[:-1])
    return misses_rows or (len(axes) == 3 and axes[0].has_unread_end)


def _amx_gather(problem: Problem, axes: Sequence[_Axis]) -> bool:
    channels = problem.weight.shape[1]
    row = channels * axes[-1].kernel
    fills_tiles = channels < 16 and channels % 2 == 0 and row > 32 and row % 32 == 0
    skips_rows = any(a.stride > max(1, a.kernel - bool(a.padding)) for a in axes[:-1])
    return fills_tiles or skips_rows or _is_degenerate(axes)
