"""The knobs and sizes of gemm.c."""

import math

from megapick.algorithms.compiled.kernel import Build, Template
from megapick.algorithms.compiled.shapes import Conv, as_conv
from megapick.algorithms.compiled.tiling import (
    Knobs,
    balanced,
    filter_splits,
    round_up,
    vectors,
)
from megapick.core.problem import Problem

_FEWEST_CHANNELS = 8  # for a kernel over 1x1, each of whose elements restarts the inner loop
_MOST_PASSES = 32  # each rounds the sums that wait in the output


def _pixels(conv: Conv) -> int:
    return conv.output.numel // conv.output.shape[1]


def _tiles(conv: Conv) -> list[Knobs]:
    """Shapes of the block of sums, by the share of their instructions that do useful work."""
    (lanes, registers), filters = vectors(), conv.output.shape[1]
    # A window needs a pointer for each row. Rows a power of two apart share a set of the cache.
    tallest = 16 if conv.is_pointwise and conv.input.shape[1] % 256 else 8
    tiles = [(min(tallest, (registers - 1) // width - 1), width) for width in (1, 2, 3, 4)]

    def useful(tile: tuple[int, int]) -> float:
        sums, filled = math.prod(tile), filters / round_up(filters, tile[1] * lanes)
        return filled * sums / (sums + sum(tile) + 2)

    return [{"ROWS": h, "VECTORS": w} for h, w in sorted(tiles, key=useful, reverse=True)]


class CompiledGemm(Template):
    name = "c_gemm"
    files = ("pixels.h", "gemm.c")

    def covers(self, problem: Problem) -> bool:
        conv = as_conv(problem)
        if conv is None or not (conv.input.is_channels_last and conv.output.is_channels_last):
            return False
        if problem.op == "matmul":
            return problem.has_constant_weight and _pixels(conv) > 1
        is_deep = conv.weight.shape[2:] == (1, 1) or conv.input.shape[1] >= _FEWEST_CHANNELS
        return problem.geometry.groups == 1 and is_deep and min(conv.padding) >= 0

    def knobs(self, problem: Problem) -> list[list[Knobs]]:
        conv = as_conv(problem)
        assert conv is not None
        terms = math.prod(conv.weight.shape[1:])
        depths = dict.fromkeys(balanced(terms, most, 1)[0] for most in (512, 128))
        # Each block reads all the filters, so larger filters call for larger blocks.
        kibibytes = (32, 128) if conv.weight.numel <= 1 << 15 else (384, 96)
        return [
            _tiles(conv)[:2],
            [{"DEPTH": depth} for depth in depths],
            [{"BLOCK_KIB": size} for size in kibibytes],
        ]

    def build(self, problem: Problem, knobs: Knobs) -> Build:
        conv, rows = as_conv(problem), knobs["ROWS"]
        assert conv is not None
        threads, panel = conv.threads(problem), knobs["VECTORS"] * vectors().lanes
        panels = math.ceil(conv.output.shape[1] / panel)
        depth = max(knobs["DEPTH"], math.ceil(math.prod(conv.weight.shape[1:]) / _MOST_PASSES))
        most = max(1, knobs["BLOCK_KIB"] * 256 // (depth * rows))
        all_groups = math.ceil(_pixels(conv) / rows)
        # Threads that divide the pixels must each read all the filters, and the other way round.
        if panels % threads or conv.input.numel > conv.weight.numel:
            most = min(most, math.ceil(all_groups / threads))
        groups, blocks = balanced(all_groups, most, threads)
        splits = filter_splits(blocks, panels, threads)
        return Build(
            conv.macros()
            | {"DEPTH": depth, "GROUPS": groups, "SPLITS": splits, "PLAIN_POINTERS": True},
            threads,
            conv.operands,
            conv.given_input,
            packed_bytes=4 * panels * panel * math.prod(conv.weight.shape[1:]),
            packed_by=(conv.weight, panel),
        )
