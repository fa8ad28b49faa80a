"""Dividing a problem among caches and threads."""

import functools
import math
from typing import NamedTuple

from megapick.algorithms.compiled.contract import Stage
from megapick.algorithms.compiled.library import known_target
from megapick.algorithms.compiled.shapes import Conv
from megapick.core.problem import Problem

_PRODUCTS_PER_THREAD = 1 << 16  # below this, waking a thread costs more than it gives
_PRODUCTS_FOR_STEALING = 1 << 23  # a thread's. Below this, so does moving a task's data to another.
_MOST_STOLEN_FROM = 3
# Fetching a panel into the core costs as much as 16 more rows, and fetching a row as a quarter of
# a panel. The first also keeps a block from shrinking below a register tile.
FETCHING_A_PANEL, FETCHING_A_ROW = 16, 0.25


class Axis(NamedTuple):
    """One dimension of the work. A task costs the product of its sizes, each with its overhead."""

    length: int
    most: float = math.inf  # in one task, for the caches' sake
    overhead: float = 0  # what each part of it costs besides, as if it were so much longer

    @property
    def fewest_parts(self) -> int:
        return math.ceil(self.length / int(max(1, min(self.most, self.length))))

    def cost(self, parts: int) -> float:
        return math.ceil(self.length / parts) + self.overhead


class Grid(NamedTuple):
    """A task is one of the blocks of the first axis, by one of the splits of the second."""

    blocks: int
    splits: int


WHOLE = Axis(1)


def threads_for(problem: Problem, products: int) -> int:
    return max(1, min(problem.flags.threads, products // _PRODUCTS_PER_THREAD))


def threads_to_steal_from(threads: int, products: int) -> int:
    return (
        min(threads - 1, _MOST_STOLEN_FROM) if products >= threads * _PRODUCTS_FOR_STEALING else 0
    )


def round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


def count_vectors(floats: int) -> int:
    return math.ceil(floats / known_target().lanes)


def count_panels(conv: Conv) -> int:
    return conv.groups * math.ceil(count_vectors(conv.filters) / known_target().most_vectors)


def block_size(total: int, most: float) -> int:
    """Of near-equal blocks."""
    return math.ceil(total / Axis(total, most).fewest_parts)


@functools.lru_cache(1024)
def divide(threads: int, first: Axis, second: Axis = WHOLE, copies: int = 1) -> Grid:
    """The grid whose slowest thread is done first. It may leave threads idle.

    There are so many `copies` of the work, such as images, heads or groups.
    """
    fewest, grids = first.fewest_parts, []
    for splits in _useful_parts(second, threads):
        others = copies * splits
        # As many blocks as give no thread one more task, or else as give each the same number.
        filled = round_up(others * fewest, threads) // others
        even = round_up(fewest, threads // math.gcd(others, threads))
        grids += [Grid(min(blocks, first.length), splits) for blocks in (filled, even)]
    return min(grids, key=lambda grid: cost_of(grid, threads, first, second, copies))


def count_parts(threads: int, axis: Axis, copies: int) -> int:
    """For work that is cut along one axis."""
    return divide(threads, axis, copies=copies).blocks


def cost_of(grid: Grid, threads: int, first: Axis, second: Axis, copies: int = 1) -> float:
    """The slowest thread's."""
    turns = math.ceil(copies * grid.blocks * grid.splits / threads)
    return turns * first.cost(grid.blocks) * second.cost(grid.splits)


@functools.lru_cache(256)
def _useful_parts(axis: Axis, threads: int) -> tuple[int, ...]:
    """The counts worth trying: the least for each size of the largest part."""
    counts = range(axis.fewest_parts, min(axis.length, axis.fewest_parts + threads - 1) + 1)
    sizes = {math.ceil(axis.length / parts) for parts in counts}
    return tuple(sorted(math.ceil(axis.length / size) for size in sizes))


class Patches(NamedTuple):
    """Rectangles in the planes of the output."""

    patch_height: int
    patch_width: int
    splits: int


def divide_into_patches(
    threads: int,
    conv: Conv,
    most: float,
    overhead: float,
    second: Axis,
    copies: int = 1,
    step: int = 1,
) -> Patches:
    """As `divide`, where the first axis is a plane's pixels, with that `most` and `overhead`.

    A patch is whole rows, or else a part of one whose width is a multiple of `step`.
    """
    depth, height, width = conv.out_size
    planes = copies * conv.images * depth

    rows, in_row = Axis(height, most / width, overhead / width), Axis(width, most, overhead)
    whole = divide(threads, rows, second, planes)
    cut = divide(threads, in_row, second, planes * height)
    as_whole = width * cost_of(whole, threads, rows, second, planes)
    if width <= most and as_whole <= cost_of(cut, threads, in_row, second, planes * height):
        return Patches(math.ceil(height / whole.blocks), width, whole.splits)
    return Patches(1, min(width, round_up(math.ceil(width / cut.blocks), step)), cut.splits)


def rows_axis(rows: int, most: float) -> Axis:
    """Of a GEMM on packed panels."""
    return Axis(rows, most, FETCHING_A_PANEL)


def panels_axis(conv: Conv, row_cost: float = FETCHING_A_ROW) -> Axis:
    """`row_cost` is what each task spends on a row before it multiplies, such as to copy it."""
    return Axis(count_panels(conv), overhead=row_cost)


def in_spans(fields: dict[str, int], sums: int) -> list[dict[str, int]]:
    """The phases of a kernel whose sums, so many of them, are cut as in spans.h."""
    if fields["splits"] == 1:
        return [fields]
    is_brief = sums * fields["splits"] < _PRODUCTS_PER_THREAD
    adding = fields | {"threads": 1, "steals_from": 0} if is_brief else fields
    return [fields, adding | {"stage": Stage.FINISHING}]
