"""The knobs and sizes of gemm.c."""

import math

from megapick.algorithms.compiled.kernel import Build, Template
from megapick.algorithms.compiled.shapes import Conv, as_conv
from megapick.algorithms.compiled.tiling import (
    Knobs,
    balanced,
    filter_splits,
    register_tiles,
    vectors,
)
from megapick.problem import Problem

_FEWEST_CHANNELS = 8  # for a filter with several taps: each tap starts the inner loop anew
_MOST_POINTERS = 9  # one for each row, and they must stay in registers


def _pixels(conv: Conv) -> int:
    return conv.output.numel // conv.output.shape[1]


class CompiledGemm(Template):
    name = "c_gemm"
    files = ("pixels.h", "gemm.c")

    def covers(self, problem: Problem) -> bool:
        conv = as_conv(problem)
        if conv is None or not (conv.input.is_channels_last and conv.output.is_channels_last):
            return False
        if problem.op == "matmul":
            return problem.has_constant_weight and _pixels(conv) > 1
        is_deep = conv.is_pointwise or conv.input.shape[1] >= _FEWEST_CHANNELS
        return problem.geometry.groups == 1 and is_deep and min(conv.padding) >= 0

    def knobs(self, problem: Problem) -> list[list[Knobs]]:
        conv = as_conv(problem)
        assert conv is not None
        # Rows that lie a power of two apart share a set of the cache, which has few ways.
        is_free = conv.is_pointwise and conv.input.shape[1] % 256
        tiles = register_tiles(_pixels(conv), conv.output.shape[1], 16 if is_free else _MOST_POINTERS)
        terms = math.prod(conv.weight.shape[1:])
        depths = dict.fromkeys(balanced(terms, most, 1)[0] for most in (512, 128))
        # Each block reads all the filters, so larger filters call for larger blocks.
        kibibytes = (16, 64) if conv.weight.numel <= 1 << 15 else (384, 96)
        return [
            tiles[:2],
            [{"DEPTH": depth} for depth in depths],
            [{"BLOCK_KIB": size} for size in kibibytes],
        ]

    def build(self, problem: Problem, knobs: Knobs) -> Build:
        conv, rows = as_conv(problem), knobs["ROWS"]
        assert conv is not None
        threads, panel = conv.threads(problem), knobs["VECTORS"] * vectors().lanes
        panels = math.ceil(conv.output.shape[1] / panel)
        most = max(1, knobs["BLOCK_KIB"] * 256 // (knobs["DEPTH"] * rows))
        all_groups = math.ceil(_pixels(conv) / rows)
        # Threads that divide the pixels must each read all the filters, and the other way round.
        if panels % threads or conv.input.numel > conv.weight.numel:
            most = min(most, math.ceil(all_groups / threads))
        groups, blocks = balanced(all_groups, most, threads)
        return Build(
            conv.macros() | {"GROUPS": groups, "SPLITS": filter_splits(blocks, panels, threads)},
            threads,
            conv.operands,
            conv.given_input,
            packed_bytes=4 * panels * panel * math.prod(conv.weight.shape[1:]),
            packed_by=(conv.weight, panel),
        )
