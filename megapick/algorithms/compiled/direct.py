"""The knobs and sizes of direct.c."""

import math

from megapick.algorithms.compiled.kernel import Build, Template
from megapick.algorithms.compiled.shapes import as_conv
from megapick.algorithms.compiled.tiling import (
    Knobs,
    balanced,
    filter_splits,
    register_tiles,
    vectors,
)
from megapick.core.problem import Problem

_WIDEST_PATCH = 256
_LARGEST_WINDOW = 1 << 16  # beyond it a panel of filters leaves the cache, and BLAS does better


class CompiledDirect(Template):
    name = "c_direct"
    files = ("pixels.h", "direct.c")

    def covers(self, problem: Problem) -> bool:
        conv = as_conv(problem)
        if conv is None or math.prod(conv.weight.shape[1:]) > _LARGEST_WINDOW:
            return False
        if problem.op == "matmul":
            return False
        return problem.geometry.groups == 1 and conv.output.shape[1] >= 8

    def knobs(self, problem: Problem) -> list[list[Knobs]]:
        conv = as_conv(problem)
        assert conv is not None
        tiles = register_tiles(conv.output.shape[3], conv.output.shape[1])[:2]
        # Each patch reads all the filters, so larger filters call for larger patches.
        kibibytes = (32, 128) if conv.weight.numel <= 1 << 15 else (64, 256)
        return [tiles, [{"PATCH_KIB": size} for size in kibibytes]]

    def build(self, problem: Problem, knobs: Knobs) -> Build:
        conv, lanes, rows = as_conv(problem), vectors().lanes, knobs["ROWS"]
        assert conv is not None
        (images, filters, height, width), channels = conv.output.shape, conv.input.shape[1]
        threads, panel = conv.threads(problem), knobs["VECTORS"] * lanes
        pixels = max(rows, knobs["PATCH_KIB"] * 256 // (channels * math.prod(conv.stride)))
        # Only a single row is divided among the threads along its width.
        sharers = threads if images == height == 1 else 1
        groups, across = balanced(
            math.ceil(width / rows), min(pixels, _WIDEST_PATCH) // rows, sharers
        )
        patch_width = groups * rows
        patch_height, down = balanced(
            height, max(1, pixels // patch_width), threads if images == 1 else 1
        )
        panels = math.ceil(filters / panel)
        seen_height, seen_width = conv.seen(patch_height, patch_width)
        floats = (
            (channels + 16) * seen_height * seen_width
            + 16 * channels
            + panel * (patch_width + lanes)
        )
        splits = filter_splits(images * down * across, panels, threads)
        return Build(
            conv.macros()
            | {"PATCH_HEIGHT": patch_height, "PATCH_WIDTH": patch_width, "SPLITS": splits},
            threads,
            conv.operands,
            conv.given_input,
            scratch_bytes=4 * floats,
            packed_bytes=4 * panels * panel * math.prod(conv.weight.shape[1:]),
            packed_by=(conv.weight, panel, conv.input.strides[1] == 1),
        )
