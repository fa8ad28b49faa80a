"""The knobs and sizes of winograd.c."""

import math

import numpy as np

from megapick.algorithms.compiled.kernel import Build, Template
from megapick.algorithms.compiled.shapes import Conv, as_conv
from megapick.algorithms.compiled.tiling import (
    Knobs,
    balanced,
    filter_splits,
    register_tiles,
    round_up,
    vectors,
)
from megapick.algorithms.portable.winograd import transforms
from megapick.core.problem import Problem

_FEWEST_CHANNELS = 16


def _in_c(matrix: np.ndarray) -> str:
    rows = (", ".join(f"{value:.10g}" for value in row) for row in matrix.round(12))
    return "{" + ", ".join(f"{{{row}}}" for row in rows) + "}"


class CompiledWinograd(Template):
    files = ("pixels.h", "winograd.c")
    modules = (*Template.modules, transforms.__module__)
    transform = True

    def __init__(self, tile: int) -> None:
        self.name = f"c_winograd_f{tile}3"
        self._tile = tile

    def covers(self, problem: Problem) -> bool:
        conv = as_conv(problem)
        if conv is None or conv.weight.shape[2:] != (3, 3) or problem.geometry.groups > 1:
            return False
        if conv.stride + conv.dilation != (1,) * 4 or min(conv.weight.shape[:2]) < _FEWEST_CHANNELS:
            return False
        # Small tiles only win by their smaller filters, when there are few pixels to share them.
        return self._tile > 2 or self._tiles(conv) <= 64

    def _tiles(self, conv: Conv) -> int:
        images, _, *sizes = conv.output.shape
        return images * math.prod(math.ceil(size / self._tile) for size in sizes)

    def knobs(self, problem: Problem) -> list[list[Knobs]]:
        conv = as_conv(problem)
        assert conv is not None
        # Each block reads all the filters, so larger filters call for larger blocks.
        blocks = (28, 56, 14) if conv.weight.numel <= 9 * 128 * 128 else (56, 112, 28)
        tiles = self._tiles(conv)
        sizes = dict.fromkeys(min(block, tiles) for block in blocks)
        return [
            register_tiles(tiles, conv.output.shape[1])[:2],
            [{"TILES_AT_ONCE": n} for n in sizes],
        ]

    def build(self, problem: Problem, knobs: Knobs) -> Build:
        conv, lanes, side = as_conv(problem), vectors().lanes, self._tile + 2
        assert conv is not None
        threads, tiles, rows = conv.threads(problem), self._tiles(conv), knobs["ROWS"]
        groups, blocks = balanced(
            math.ceil(tiles / rows), math.ceil(knobs["TILES_AT_ONCE"] / rows), threads
        )
        panel = knobs["VECTORS"] * lanes
        channels, panels = (
            round_up(conv.input.shape[1], lanes),
            math.ceil(conv.output.shape[1] / panel),
        )
        splits = filter_splits(blocks, panels, threads)
        block = groups * rows
        floats = side**2 * (block * (channels + math.ceil(panels / splits) * panel) + 2 * lanes)
        floats += side * (block * self._tile + 2 + lanes) * lanes
        matrices = zip(("INTO", "FILTER", "BACK"), transforms(self._tile), strict=True)
        macros = {f"{name}_MATRIX": _in_c(matrix) for name, matrix in matrices}
        return Build(
            conv.macros() | macros | {"TILE": self._tile, "GROUPS": groups, "SPLITS": splits},
            threads,
            conv.operands,
            conv.given_input,
            scratch_bytes=4 * floats,
            packed_bytes=4 * side**2 * channels * panels * panel,
            packed_by=(conv.weight, panel),
        )
