"""Small pieces that several algorithms share."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from megapick.core import operators
from megapick.core.problem import Geometry, Op, Params, Problem, TensorSpec, Weights

FULL_PRECISION = (torch.float32, torch.float64)


def derive(
    problem: Problem,
    op: Op,
    params: Params,
    *operands: TensorSpec | None,
    dtype: torch.dtype | None = None,
    weights: Weights | None = None,
) -> Problem:
    """A sub-problem on the same device; by default, its weight is as constant as the problem's."""
    dtype, weights = dtype or problem.dtype, weights or problem.weights
    in_graph = problem.in_graph and weights == problem.weights
    return operators.make_problem(
        op, params, operands, dtype, problem.device, weights, in_graph=in_graph
    )


def single_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that walks all these axes as if they were one, if there is such."""
    axes = [(size, step) for size, step in zip(shape, strides, strict=True) if size > 1]
    for (_, outer), (size, inner) in itertools.pairwise(axes):
        if outer != size * inner:
            return None
    return axes[-1][1] if axes else 0


def merged(spec: TensorSpec, groups: Sequence[Sequence[int]]) -> TensorSpec:
    """What `reshape` gives when each group of axes becomes one: a view if it can, else a copy."""
    shape, strides = [], []
    for group in groups:
        sizes = [spec.shape[axis] for axis in group]
        shape.append(math.prod(sizes))
        strides.append(single_stride(sizes, [spec.strides[axis] for axis in group]))
    dense = TensorSpec.dense(shape)
    if None in strides:
        return dense
    steps = zip(shape, strides, dense.strides, strict=True)
    kept = tuple(own or 0 if size > 1 else usual for size, own, usual in steps)
    return TensorSpec(dense.shape, kept, spec.alignment)


def crop(tensor: torch.Tensor, sizes: Sequence[int], starts: Sequence[int] = ()) -> torch.Tensor:
    """A view of part of the last axes."""
    for index, size in enumerate(sizes):
        tensor = tensor.narrow(index - len(sizes), starts[index] if starts else 0, size)
    return tensor


def without_gaps(spec: TensorSpec) -> TensorSpec:
    """The layout for a copy: the same if it is dense, otherwise contiguous."""
    if spec.span == spec.numel and not spec.may_overlap:
        return TensorSpec(spec.shape, spec.strides)
    return TensorSpec.dense(spec.shape)


def copy_as(tensor: torch.Tensor, spec: TensorSpec, dtype: torch.dtype) -> torch.Tensor:
    copy = torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=tensor.device)
    return copy.copy_(tensor)


def padded(image: torch.Tensor, before: Sequence[int], spec: TensorSpec) -> torch.Tensor:
    """The image inside zeros, `before` them from the start of each spatial axis."""
    canvas = inside = image.new_empty_strided(spec.shape, spec.strides)
    for axis, start in enumerate(before, start=2):
        end = start + image.shape[axis]
        if start:
            inside.narrow(axis, 0, start).zero_()
        if end < spec.shape[axis]:
            inside.narrow(axis, end, spec.shape[axis] - end).zero_()
        inside = inside.narrow(axis, start, image.shape[axis])
    inside.copy_(image)
    return canvas


def windows(
    image: torch.Tensor, kernel: Sequence[int], sizes: Sequence[int], geometry: Geometry
) -> torch.Tensor:
    """A view (N, C, *kernel, *sizes) of the pixels under each kernel element, in a padded image."""
    steps = image.stride()[2:]
    return image.as_strided(
        (*image.shape[:2], *kernel, *sizes),
        (
            *image.stride()[:2],
            *(step * gap for step, gap in zip(steps, geometry.dilation, strict=True)),
            *(step * stride for step, stride in zip(steps, geometry.stride, strict=True)),
        ),
    )


def block_size(images: int, rows: int, rows_that_fit: int) -> tuple[int, int]:
    """Several whole images, or some rows of one, in blocks of nearly equal size."""
    if rows_that_fit >= rows:
        return _even(images, rows_that_fit // rows), rows
    return 1, _even(rows, max(1, rows_that_fit))


def _even(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most))


def spans(total: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, total)) for start in range(0, total, step))
