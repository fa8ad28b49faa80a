"""How well work is divided among threads, by counting and with no clock."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megapick.algorithms.compiled import blocking


def divide(rows, most, panels, threads):
    panels = blocking.Axis(panels, overhead=blocking.FETCHING_A_ROW)
    return blocking.divide(threads, blocking.rows_axis(rows, most), panels)


def slowest_thread(rows, panels, threads, grid):
    """Its products, and the rows and panels that it fetches, as threads.h deals the tasks out."""

    def part(total, index, parts):
        return total * (index + 1) // parts - total * index // parts

    tasks = [
        (part(rows, block, grid.blocks), part(panels, split, grid.splits))
        for block in range(grid.blocks)
        for split in range(grid.splits)
    ]
    count = len(tasks)
    shares = (tasks[count * i // threads : count * (i + 1) // threads] for i in range(threads))
    return max(sum(r * p + 16 * p + r / 4 for r, p in share) for share in shares)


@given(st.integers(1, 400), st.integers(8, 144), st.integers(1, 12), st.integers(1, 64))
def test_no_grid_is_much_better(rows, most, panels, threads):
    grid = divide(rows, most, panels, threads)
    assert math.ceil(rows / grid.blocks) <= most
    assert grid.blocks <= rows
    assert grid.splits <= panels
    others = (
        grid._replace(blocks=blocks, splits=splits)
        for blocks in range(math.ceil(rows / most), min(rows, 70) + 1)
        for splits in range(1, panels + 1)
    )
    best = min(slowest_thread(rows, panels, threads, other) for other in others)
    assert slowest_thread(rows, panels, threads, grid) <= 1.3 * best


@pytest.mark.parametrize(("rows", "panels"), [(49, 8), (128, 12), (196, 4), (3136, 4)])
@pytest.mark.parametrize("threads", [2, 16, 32])
def test_common_layers_keep_their_register_tiles_whole(rows, panels, threads):
    grid = divide(rows, 144, panels, threads)
    assert rows // grid.blocks >= 6
    assert grid.blocks * grid.splits >= 0.9 * threads


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 40), st.integers(1, 64))
def test_copies_of_the_work_are_divided_nearly_as_well_as_can_be(rows, columns, copies, threads):
    axes = blocking.Axis(rows, 20, 2), blocking.Axis(columns, 30, 1)

    def slowest(blocks, splits):
        size = (math.ceil(rows / blocks) + 2) * (math.ceil(columns / splits) + 1)
        return math.ceil(copies * blocks * splits / threads) * size

    grid = blocking.divide(threads, *axes, copies)
    assert rows / grid.blocks <= 20
    assert columns / grid.splits <= 30
    others = itertools.product(
        range(math.ceil(rows / 20), rows + 1), range(math.ceil(columns / 30), columns + 1)
    )
    assert slowest(*grid) <= 1.3 * min(slowest(*other) for other in others)
