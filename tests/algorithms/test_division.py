"""How well work is divided among threads, by counting and with no clock."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megapick.algorithms.compiled import blocking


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
    grid = blocking.divide(rows, most, panels, threads)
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
    grid = blocking.divide(rows, 144, panels, threads)
    assert rows // grid.blocks >= 6
    assert grid.blocks * grid.splits >= 0.9 * threads
