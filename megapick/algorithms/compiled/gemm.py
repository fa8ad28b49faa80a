"""The two kernels on packed panels: gemm.c reads its input in place, and direct.c copies it."""

import math
import operator

import torch

from megapick.algorithms.compiled import blocking
from megapick.algorithms.compiled.kernel import Kernel
from megapick.algorithms.compiled.shapes import Conv, Lowered
from megapick.core.problem import Problem

FEWEST_CHANNELS = 8  # for a filter over 1x1, each of whose elements restarts the inner loop
_FEWEST_FILTERS = 4  # in a group: they fill the lanes
_LARGEST_WINDOW = 1 << 16  # beyond it the copy of a patch leaves the cache, and BLAS does better
_INPUT_BYTES = 384 << 10  # of a block, which is read again for each panel
_FEWEST_ROWS, _MOST_ROWS = 48, 144
_MOST_ROWS_IN_PATCH = 288  # neighbouring patches copy their common border twice
_MOST_POINTERS = 1 << 15
_COPYING_A_ROW = 2 * blocking.FETCHING_A_ROW


def _rows_in_block(conv: Conv, scale: float, most: int = _MOST_ROWS) -> float:
    """Each block reads all the filters, so it is as large as the caches allow."""
    fitting = _INPUT_BYTES / (4 * conv.channels * math.prod(conv.stride))
    rows = scale * min(max(fitting, _FEWEST_ROWS), most)
    return min(rows, max(8, _MOST_POINTERS / max(1, conv.filter_size)))


def without_skipped(conv: Conv) -> Conv:
    """A strided 1x1 filter as a plain one on the pixels that it meets, so no other is copied."""
    if any(conv.padding) or not conv.filter_size or (conv.in_channel != 1 and conv.stride[2] > 2):
        return conv
    sizes = tuple(
        math.ceil(n / stride) for n, stride in zip(conv.in_size, conv.stride, strict=True)
    )
    strides = tuple(step * stride for step, stride in zip(conv.in_stride, conv.stride, strict=True))
    return conv._replace(in_size=sizes, in_stride=strides, stride=(1, 1, 1))


def _without_padding(conv: Conv) -> tuple[Conv, ...]:
    """Where a 1x1 filter meets mostly padding: the bias everywhere, and then the rest again."""
    firsts, sizes = [], []
    for size, outputs, stride, padding in zip(
        conv.in_size, conv.out_size, conv.stride, conv.padding, strict=True
    ):
        firsts.append(max(0, math.ceil(padding / stride)))
        sizes.append(min(outputs, math.ceil((size + padding) / stride)) - firsts[-1])
    if min(sizes) < 1 or 3 * math.prod(sizes) > 2 * math.prod(conv.out_size):
        return (conv,)
    inside = conv._replace(
        out_start=conv.out_start + sum(map(operator.mul, firsts, conv.out_stride)),
        out_size=tuple(sizes),
        padding=tuple(map(operator.sub, conv.padding, map(operator.mul, firsts, conv.stride))),
    )
    return conv._replace(kernel=(0, 1, 1)), inside


def fills_lanes(conv: Conv) -> bool:
    return conv.groups == 1 or conv.filters >= _FEWEST_FILTERS


class _OnPanels(Kernel):
    packer = "pack_panels"
    writes_with_gaps = runs_in_bands = writes_once = True


class Gemm(_OnPanels):
    name, files = "c_gemm", ("gemm.c",)

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        if problem.op == "matmul":
            return problem.dtype == torch.float32 and problem.has_constant_weight
        conv = lowered.convs[0]
        return (
            lowered.input.is_channels_last
            and problem.output.is_channels_last
            and (conv.filter_size <= 1 or conv.channels >= FEWEST_CHANNELS)
            and fills_lanes(conv)
        )

    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        rows = blocking.rows_axis(conv.pixels, _rows_in_block(conv, scale))
        return blocking.divide(threads, rows, blocking.panels_axis(conv))._asdict()


class Direct(_OnPanels):
    name = "c_direct"
    files: tuple[str, ...] = ("direct.c",)

    def lower(self, problem: Problem) -> Lowered | None:
        lowered = super().lower(problem)
        if lowered is None or any(conv.filter_size != 1 for conv in lowered.convs):
            return lowered
        parts = (part for conv in lowered.convs for part in _without_padding(conv))
        return lowered._replace(convs=tuple(map(without_skipped, parts)))

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        conv = max(lowered.convs, key=lambda conv: conv.filter_size)
        is_too_wide = conv.channels * conv.filter_size > _LARGEST_WINDOW
        return problem.op != "matmul" and conv.filters >= _FEWEST_FILTERS and not is_too_wide

    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        most, panels = (
            _rows_in_block(conv, scale, _MOST_ROWS_IN_PATCH),
            blocking.panels_axis(conv, _COPYING_A_ROW),
        )
        return blocking.divide_into_patches(
            threads, conv, most, blocking.FETCHING_A_PANEL, panels
        )._asdict()
