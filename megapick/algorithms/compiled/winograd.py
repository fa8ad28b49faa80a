"""The work of winograd.c."""

import math

from megapick.algorithms.compiled import blocking
from megapick.algorithms.compiled.blocking import count_vectors, vector_bytes
from megapick.algorithms.compiled.kernel import Kernel
from megapick.algorithms.compiled.shapes import Conv, Lowered
from megapick.core.problem import Problem

_FEWEST_CHANNELS = 16
_STRIP_VECTORS, _FILTERS_AT_ONCE = 6 * 66, 128  # as in winograd.c


class Winograd(Kernel):
    files = ("winograd.c",)
    transform = True

    def __init__(self, tile: int) -> None:
        self.name, self.packer = f"c_winograd_f{tile}3", f"pack_winograd_f{tile}3"
        self._tile, self._points = tile, (tile + 2) ** 2

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        conv, *others = lowered.phases
        if others or conv.kernel != (1, 3, 3) or len(problem.weight.shape) != 4 or conv.groups > 1:
            return False
        is_plain = problem.geometry.stride == conv.dilation[1:] == (1, 1)
        return is_plain and min(conv.channels, conv.filters) >= _FEWEST_CHANNELS

    def is_promising(self, problem: Problem) -> bool:
        """Small tiles only win by their smaller filters, when few pixels share them."""
        return self._tile > 2 or problem.output.numel <= 256 * problem.output.shape[1]

    def multiplications(self, problem: Problem, directly: int) -> float:
        sizes = problem.output.shape[2:]
        tiles = math.prod(math.ceil(size / self._tile) for size in sizes)
        return directly * tiles * self._points / (9 * math.prod(sizes))

    def packed_floats(self, conv: Conv) -> int:
        return blocking.panel_floats(conv) // 9 * self._points

    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        tiles = conv.images * math.prod(math.ceil(size / self._tile) for size in conv.out_size)
        # Each block reads all the filters, so larger filters call for larger blocks.
        most = scale * (30 if conv.weights <= 9 * 128 * 128 else 60)
        blocks = blocking.count_blocks(tiles, most, threads)
        rows = math.ceil(tiles / blocks)
        spectra = rows * (count_vectors(conv.channels) | 1) + 1
        products = rows * count_vectors(min(conv.filters, _FILTERS_AT_ONCE)) + 1
        scratch_bytes = blocking.scratch_bytes(
            vector_bytes(self._points * spectra),
            vector_bytes(self._points * products),
            blocking.totals_bytes(rows),
            blocking.POINTER_BYTES * rows,
            vector_bytes(_STRIP_VECTORS),
        )
        splits = blocking.filter_splits(blocks, blocking.count_panels(conv), threads)
        return {"blocks": blocks, "splits": splits, "scratch_bytes": scratch_bytes}
