"""Dividing a problem among registers, caches and threads."""

import math
from typing import NamedTuple

from megapick.core.problem import Problem
from megapick.runtime.devices.cpu import capabilities

Knobs = dict[str, int]

_PRODUCTS_PER_THREAD = 1 << 16  # below this, waking a thread costs more than it gives


class Vectors(NamedTuple):
    lanes: int
    registers: int


def vectors() -> Vectors:
    if capabilities().get("avx512_f"):
        return Vectors(16, 32)
    return Vectors(8, 16) if capabilities().get("architecture") == "x86_64" else Vectors(4, 32)


def threads_for(problem: Problem, products: int) -> int:
    return max(1, min(problem.flags.threads, products // _PRODUCTS_PER_THREAD))


def register_tiles(rows: int, columns: int) -> list[Knobs]:
    """Shapes of the block of sums in a GEMM's inner loop, by how much of the work is useful."""
    lanes, registers = vectors()

    def efficiency(tile: tuple[int, int]) -> float:
        height, width = tile
        filled = rows / round_up(rows, height) * columns / round_up(columns, width * lanes)
        sums = height * width
        # Two multipliers with four cycles of latency need eight sums.
        # Loads cost too, and a filter's come from further away than a pixel's.
        return filled * min(1, sums / 8) * sums / (sums + 0.3 * (height + 4 * width))

    tiles = [
        max(((h, width) for h in range(1, 17) if (h + 1) * width < registers), key=efficiency)
        for width in (1, 2, 3, 4)
    ]
    return [{"ROWS": h, "VECTORS": w} for h, w in sorted(tiles, key=efficiency, reverse=True)]


def round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


def balanced(total: int, most: int, threads: int) -> tuple[int, int]:
    """The size and number of even blocks of at most `most`; if several, alike for each thread."""
    blocks = math.ceil(total / most)
    size = math.ceil(total / (round_up(blocks, threads) if blocks > 1 else 1))
    return size, math.ceil(total / size)


def filter_splits(blocks: int, panels: int, threads: int) -> int:
    """Among how many tasks a block's filters are shared, where blocks alone leave threads idle."""
    return min(panels, threads // math.gcd(blocks, threads)) if blocks < 4 * threads else 1
