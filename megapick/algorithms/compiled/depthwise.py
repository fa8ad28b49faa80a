"""The work of depthwise.c."""

import math
from dataclasses import replace

import torch

from megapick.algorithms.compiled import blocking, shapes
from megapick.algorithms.compiled.blocking import Axis, block_size, round_up
from megapick.algorithms.compiled.contract import Constant
from megapick.algorithms.compiled.kernel import Kernel
from megapick.algorithms.compiled.shapes import Conv, Lowered
from megapick.core.problem import Problem
from megapick.runtime import layouts

_WIDEST_PATCH = 256
_FEWEST_CHANNELS = 4
_STARTING_A_ROW = 8  # as long as so many vectors of channels take; other cores wrote the rest


def _patch_width(conv: Conv) -> int:
    return round_up(block_size(conv.out_size[2], _WIDEST_PATCH), Constant.DEPTHWISE_TILE)


class Depthwise(Kernel):
    name, files, packer = "c_depthwise", ("depthwise.c",), "pack_depthwise"

    def lower(self, problem: Problem) -> Lowered | None:
        return shapes.lower(problem, may_space_out=not problem.output.is_channels_last)

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        conv = lowered.convs[0]
        return conv.channels == conv.filters == 1 and conv.groups >= _FEWEST_CHANNELS

    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        # With channels last, a short patch stays cached while its channels take their turns.
        most, across = scale * (16 if conv.in_channel == 1 else 128), _patch_width(conv)
        depth, height, width = conv.out_size
        strips = (
            conv.images * depth * math.ceil(width / across) * blocking.count_vectors(conv.groups)
        )
        blocks = blocking.count_parts(threads, Axis(height, most, conv.seen(1, 1)), strips)
        return {"patch_height": math.ceil(height / blocks), "patch_width": across}


class DepthwiseLast(Depthwise):
    name = "c_depthwise_last"
    has_blocks = False
    runs_in_bands = True

    def lower(self, problem: Problem) -> Lowered | None:
        """In bfloat16 too. Its strides count elements, and its filters are packed as floats."""
        is_narrow = problem.dtype == torch.bfloat16 and problem.is_conv
        return shapes.lower(replace(problem, dtype=torch.float32) if is_narrow else problem)

    def for_packer(self, problem: Problem, weight: torch.Tensor) -> torch.Tensor:
        spec = problem.weight
        if weight.dtype == torch.float32:
            return weight
        return layouts.copy_into(weight.new_empty_strided(*spec[:2], dtype=torch.float32), weight)

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        is_last = lowered.input.is_channels_last and problem.output.is_channels_last
        return is_last and super().covers(problem, lowered)

    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        (depth, height, width), across = conv.out_size, _patch_width(conv)
        rows = conv.images * depth * height * math.ceil(width / across)
        vectors = Axis(blocking.count_vectors(conv.groups), overhead=_STARTING_A_ROW)
        splits = blocking.count_parts(threads, vectors, rows)
        return {"patch_height": 1, "patch_width": across, "splits": splits}
