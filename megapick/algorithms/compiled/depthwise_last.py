"""The knobs and sizes of depthwise_last.c."""

import math

from megapick.algorithms.compiled.kernel import Build, Template
from megapick.algorithms.compiled.shapes import as_conv
from megapick.algorithms.compiled.tiling import Knobs, round_up, vectors
from megapick.core.problem import Problem

_WIDEST_WINDOW = 64  # of a group of pixels, whose code is unrolled


class CompiledDepthwiseLast(Template):
    name = "c_depthwise_last"
    files = ("pixels.h", "depthwise_last.c")

    def covers(self, problem: Problem) -> bool:
        conv = as_conv(problem)
        if conv is None or problem.op == "matmul" or not 0 <= conv.padding[1] <= 8:
            return False
        return (
            conv.input.shape[1] == conv.output.shape[1] == problem.geometry.groups >= 4
            and conv.input.is_channels_last
            and conv.output.is_channels_last
            and conv.seen(1, 8)[1] <= _WIDEST_WINDOW
        )

    def knobs(self, problem: Problem) -> list[list[Knobs]]:
        conv = as_conv(problem)
        assert conv is not None
        width = conv.output.shape[3]
        sizes = (14, 8, 7) if vectors().registers > 16 else (8, 7)
        fitting = (n for n in sizes if conv.seen(1, n)[1] <= _WIDEST_WINDOW)
        return [[{"ROWS": n} for n in sorted(fitting, key=lambda n: round_up(width, n))[:2]]]

    def build(self, problem: Problem, knobs: Knobs) -> Build:
        conv = as_conv(problem)
        assert conv is not None
        channels, _, *kernel = conv.weight.shape
        return Build(
            conv.macros(),
            conv.threads(problem),
            conv.operands,
            conv.given_input,
            packed_bytes=4 * round_up(channels, vectors().lanes) * math.prod(kernel),
            packed_by=(conv.weight,),
        )
