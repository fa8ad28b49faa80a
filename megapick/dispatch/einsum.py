"""Contracting two tensors with the larger one left where it lies.

torch permutes each operand to (batch, kept, summed) and reshapes it. That copies an operand whose
axes lie in another order, which can take ten times as long as the product.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from megapick.core.problem import TensorSpec
from megapick.runtime import layouts, torch_internals
from megapick.runtime.devices import DEVICES

FEWEST_ELEMENTS = 1 << 18  # a smaller copy stays in the caches
_LEAST_SIDE = 8  # of the large operand's matrices
_LEAST_SHRINKING = 4  # from the large operand to partial sums


class Plan(NamedTuple):
    """``small @ large``, batched over the outer axes of the large operand. Axes go by label."""

    large: int  # which operand it is
    small_axes: str
    large_axes: str
    sizes: dict[str, int]
    outer: str  # of the large operand; those that the output lacks are summed afterwards
    rows: str  # of the small operand alone
    depth: str
    columns: str
    output_axes: str
    output: TensorSpec  # as torch lays it out

    def run(self, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        small = self._matrices(operands[1 - self.large], self.small_axes, self.rows, self.depth)
        large = self._matrices(operands[self.large], self.large_axes, self.depth, self.columns)
        result = torch.matmul(small, large)
        if summed := [i for i, axis in enumerate(self.outer) if axis not in self.output_axes]:
            result = result.sum(summed, dtype=result.dtype)
        axes = [a for a in self.outer + self.rows + self.columns if a in self.output_axes]
        result = result.reshape([self.sizes[axis] for axis in axes])
        return layouts.laid_out(result.permute(*map(axes.index, self.output_axes)), self.output)

    def _matrices(self, tensor: torch.Tensor, axes: str, down: str, across: str) -> torch.Tensor:
        order = [axes.index(axis) for axis in self.outer + down + across if axis in axes]
        batch = [self.sizes[axis] if axis in axes else 1 for axis in self.outer]
        sides = (math.prod(self.sizes[axis] for axis in side) for side in (down, across))
        return tensor.permute(order).reshape(*batch, *sides)


class Dots(NamedTuple):
    """Both operands have the same axes, so each output is one dot product."""

    order: tuple[int, ...]  # of the second operand's axes, to match the first's
    summed: tuple[int, ...]
    output_order: tuple[int, ...]
    output: TensorSpec

    def run(self, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        products = operands[0] * operands[1].permute(self.order)
        result = products.sum(self.summed, dtype=products.dtype)
        return layouts.laid_out(result.permute(self.output_order), self.output)


def plan_for(equation: str, operands: Sequence[torch.Tensor]) -> Plan | Dots | None:
    """None where torch's own way is as good, or is the only one."""
    if len(operands) != 2 or not all(type(t) in torch_internals.PLAIN_TYPES for t in operands):
        return None
    if torch_internals.why_not_plain(*operands) or not DEVICES[operands[0].device]:
        return None
    if max(t.numel() for t in operands) < FEWEST_ELEMENTS or operands[0].dtype != operands[1].dtype:
        return None
    if torch_internals.saved_tensors_hooks() and any(t.requires_grad for t in operands):
        return None  # a checkpoint may be recomputed unrouted, and must save the same tensors
    # Partial sums in half precision would be rounded twice.
    is_wide = operands[0].itemsize >= 4 and not torch_internals.is_any_autocast_enabled()
    return _plan(equation, tuple(TensorSpec(tuple(t.shape), t.stride()) for t in operands), is_wide)


@functools.lru_cache(256)
def _plan(
    equation: str, specs: tuple[TensorSpec, TensorSpec], may_sum_twice: bool
) -> Plan | Dots | None:
    labels = _parse(equation, [len(spec.shape) for spec in specs])
    if labels is None:
        return None
    *inputs, output = labels
    which = int(specs[1].numel > specs[0].numel)
    large, small, spec = inputs[which], inputs[1 - which], specs[which]
    sizes = dict(zip(small, specs[1 - which].shape, strict=True))
    if any(sizes.setdefault(axis, n) != n for axis, n in zip(large, spec.shape, strict=True)):
        return None  # one is broadcast
    if spec.may_overlap or spec.span != spec.numel or not all(sizes.values()):
        return None

    def kind(axis: str) -> str:
        return "summed" if axis not in output else "batch" if axis in small else "kept"

    def size(axes: str) -> int:
        return math.prod(sizes[axis] for axis in axes)

    by_stride = sorted(large, key=lambda axis: -spec.strides[large.index(axis)])
    in_memory = "".join(axis for axis in by_stride if sizes[axis] > 1)
    runs = [(name, "".join(axes)) for name, axes in itertools.groupby(in_memory, kind)]
    inner = dict(runs[-2:])
    is_reshaped_in_place = len(runs) == len(dict(runs)) and all(
        axes == "".join(sorted(axes, key=None if name == "summed" else output.index))
        for name, axes in runs
    )
    is_summed_outside = "summed" in dict(runs[:-1]) and runs[-1][0] == "batch"
    if set(large) == set(small) and is_summed_outside and may_sum_twice:
        return _dots(equation, specs, labels, tuple(sizes[axis] for axis in output))
    if is_reshaped_in_place or inner.keys() != {"kept", "summed"}:
        return None
    depth, columns = inner["summed"], inner["kept"]
    outer = "".join(axis for axis in by_stride if axis not in depth + columns)
    rows = "".join(axis for axis in small if axis not in large)
    # The small operand may be copied for each matrix of the large one.
    if min(size(depth), size(columns)) < _LEAST_SIDE or _LEAST_SHRINKING * size(rows) > size(
        columns
    ):
        return None
    has_partial_sums = any(sizes[axis] > 1 and axis not in output for axis in outer)
    if has_partial_sums and not (may_sum_twice and _LEAST_SHRINKING * size(rows) <= size(depth)):
        return None
    layout = _torchs_layout(equation, specs, tuple(sizes[axis] for axis in output))
    return Plan(which, small, large, sizes, outer, rows, depth, columns, output, layout)


def _dots(
    equation: str, specs: Sequence[TensorSpec], labels: list[str], shape: tuple[int, ...]
) -> Dots:
    first, second, output = labels
    kept = [axis for axis in first if axis in output]
    return Dots(
        tuple(map(second.index, first)),
        tuple(index for index, axis in enumerate(first) if axis not in output),
        tuple(map(kept.index, output)),
        _torchs_layout(equation, specs, shape),
    )


def _parse(equation: str, ranks: list[int]) -> list[str] | None:
    """The axes of both operands and of the output. None unless it is a plain, valid contraction."""
    term = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
    match = re.fullmatch(f"{term},{term}(?:->{term})?", equation.replace(" ", ""))
    if match is None:
        return None
    *inputs, output = match.groups()
    hidden = [
        rank - len(axes) + 3 if "..." in axes else 0
        for axes, rank in zip(inputs, ranks, strict=True)
    ]
    ellipsis = "".join(chr(0x100 + index) for index in range(max(hidden)))
    if output is None:
        named = "".join(inputs).replace(".", "")
        output = "..." + "".join(sorted(axis for axis in named if named.count(axis) == 1))
    first, second = (
        axes.replace("...", ellipsis[len(ellipsis) - count :])
        for axes, count in zip(inputs, hidden, strict=True)
    )
    labels = [first, second, output.replace("...", ellipsis)]
    is_plain = all(len(set(axes)) == len(axes) for axes in labels) and all(
        sum(axis in axes for axes in labels) > 1 for axis in "".join(labels)
    )
    return labels if is_plain and [len(first), len(second)] == ranks else None


def _torchs_layout(
    equation: str, specs: Sequence[TensorSpec], shape: tuple[int, ...]
) -> TensorSpec:
    """The order of the output's axes does not depend on their sizes, so a miniature shows it."""
    with torch_internals.unrouted():
        small = [torch.ones([min(n, 2) for n in spec.shape], device="cpu") for spec in specs]
        order = torch.einsum(equation, *small).stride()
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (order[axis], -axis)):
        strides[axis], step = step, step * shape[axis]
    return TensorSpec(shape, tuple(strides))
