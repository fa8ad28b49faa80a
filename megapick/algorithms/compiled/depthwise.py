"""The knobs and sizes of depthwise.c."""

import math

from megapick.algorithms.compiled.kernel import Build, Template
from megapick.algorithms.compiled.shapes import as_conv
from megapick.algorithms.compiled.tiling import Knobs, balanced, round_up, vectors
from megapick.core.problem import Problem

_WIDEST_PATCH = 256


class CompiledDepthwise(Template):
    name = "c_depthwise"
    files = ("pixels.h", "depthwise.c")

    def covers(self, problem: Problem) -> bool:
        conv = as_conv(problem)
        if conv is None or problem.op == "matmul":
            return False
        return conv.input.shape[1] == conv.output.shape[1] == problem.geometry.groups >= 4

    def knobs(self, problem: Problem) -> list[list[Knobs]]:
        conv = as_conv(problem)
        assert conv is not None
        _, _, height, width = conv.output.shape
        rows = sorted((8, 7, 14, 4), key=lambda n: round_up(width, n) / min(n, 7))[:2]
        # With channels last, a short patch stays cached while its channels take their turns.
        bands: tuple[int, ...] = (16, height) if conv.input.strides[1] == 1 else (height, 16)
        bands = tuple(dict.fromkeys(min(band, height) for band in bands))
        return [[{"ROWS": n} for n in rows], [{"BAND": band} for band in bands]]

    def build(self, problem: Problem, knobs: Knobs) -> Build:
        conv, lanes, rows = as_conv(problem), vectors().lanes, knobs["ROWS"]
        assert conv is not None
        (images, channels, height, width), threads = conv.output.shape, conv.threads(problem)
        patch_width = rows * balanced(math.ceil(width / rows), _WIDEST_PATCH // rows, 1)[0]
        tasks = images * math.ceil(channels / lanes)
        band = min(knobs["BAND"], math.ceil(height / (threads // math.gcd(tasks, threads))))
        reach, seen_width = conv.seen(1, patch_width)
        ring = reach * (seen_width + lanes) + patch_width + lanes + math.prod(conv.weight.shape[2:])
        return Build(
            conv.macros()
            | {"PATCH_HEIGHT": balanced(height, band, 1)[0], "PATCH_WIDTH": patch_width},
            threads,
            conv.operands,
            conv.given_input,
            scratch_bytes=4 * lanes * ring,
        )
