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
# A task's time is counted in products of one row by one panel. Fetching a panel into the core takes
# so many, which also keeps a block from shrinking below a register tile.
FETCHING_A_PANEL = 16
FETCHING_A_ROW = 0.25  # likewise; it has a sixty-fourth of a panel's bytes


class Grid(NamedTuple):
    """A task is one of the blocks of rows, by one of the splits of the panels."""

    blocks: int
    splits: int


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


def count_blocks(total: int, most: float, threads: int) -> int:
    """How many near-equal blocks of at most `most`; if several, as many for each thread."""
    blocks = math.ceil(total / max(1, int(most)))
    return min(total, round_up(blocks, threads)) if blocks > 1 else 1


def block_size(total: int, most: float, threads: int = 1) -> int:
    return math.ceil(total / count_blocks(total, most, threads))


def divide(
    rows: int, most_rows: float, panels: int, threads: int, row_cost: float = FETCHING_A_ROW
) -> Grid:
    """The grid whose slowest thread is done first. It may leave threads idle.

    A block has at most `most_rows`, for the caches' sake. `row_cost` is what each task spends on a
    row before it multiplies, such as to copy or to transform it.
    """
    fewest = math.ceil(rows / max(1, int(most_rows)))

    def filled(splits: int) -> Grid:
        """With as many blocks as give no thread one more task."""
        turns = math.ceil(fewest * splits / threads)
        return Grid(min(rows, turns * threads // splits), splits)

    grids = map(filled, _useful_splits(panels, threads))
    return min(grids, key=lambda grid: cost_of(grid, rows, panels, threads, row_cost))


def splits_of(blocks: int, rows: int, panels: int, threads: int, row_cost: float) -> int:
    """The same, for so many blocks of `rows` each, as the patches of an image are."""

    def cost(splits: int) -> float:
        turns = math.ceil(blocks * splits / threads)
        return turns * task_cost(rows, math.ceil(panels / splits), row_cost)

    return min(_useful_splits(panels, threads), key=cost)


def cost_of(grid: Grid, rows: int, panels: int, threads: int, row_cost: float) -> float:
    """The slowest thread's."""
    turns = math.ceil(grid.blocks * grid.splits / threads)
    return turns * task_cost(
        math.ceil(rows / grid.blocks), math.ceil(panels / grid.splits), row_cost
    )


def task_cost(rows: int, panels: int, row_cost: float) -> float:
    return panels * (rows + FETCHING_A_PANEL) + rows * row_cost


@functools.lru_cache(256)
def _useful_splits(panels: int, threads: int) -> tuple[int, ...]:
    """Of those that give the largest share one size, the fewest."""
    sizes = {math.ceil(panels / splits) for splits in range(1, min(panels, threads) + 1)}
    return tuple(sorted(math.ceil(panels / size) for size in sizes))


def filter_splits(blocks: int, panels: int, threads: int) -> int:
    """Among how many tasks a block's filters are shared, where blocks alone leave threads idle."""
    return min(panels, threads // math.gcd(blocks, threads)) if blocks < 4 * threads else 1


def in_spans(fields: dict[str, int], sums: int) -> list[dict[str, int]]:
    """The phases of a kernel whose sums, so many of them, are cut as in spans.h."""
    if fields["splits"] == 1:
        return [fields]
    is_brief = sums * fields["splits"] < _PRODUCTS_PER_THREAD
    adding = fields | {"threads": 1, "steals_from": 0} if is_brief else fields
    return [fields, adding | {"stage": Stage.FINISHING}]
