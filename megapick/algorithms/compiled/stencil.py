"""The work of stencil.c."""

import math

from megapick.algorithms.compiled import blocking
from megapick.algorithms.compiled.blocking import Axis, block_size
from megapick.algorithms.compiled.kernel import Kernel
from megapick.algorithms.compiled.library import Fields, known_target
from megapick.algorithms.compiled.shapes import Conv, Lowered
from megapick.core.problem import Problem
from megapick.runtime.prepared import Operand

_MOST_FILTERS = 7  # in a group. Each reads all that the group sees.
_LARGEST_K = 1 << 14
_SEEN_BYTES, _MOST_SEEN_BYTES = 24 << 10, 16 << 20  # of a patch's copy
_FEWEST_PIXELS, _WIDEST_PATCH, _PIXELS_IN_A_TASK = 256, 2048, 1 << 14
_GROUPS_AT_ONCE = 8


def _seen_bytes(conv: Conv, height: int, width: int) -> int:
    """Of one group."""
    return 4 * conv.channels * conv.kernel[0] * conv.seen(1, height) * conv.seen(2, width + 1)


def _patch(conv: Conv, scale: float) -> tuple[int, int]:
    _, height, width = conv.out_size
    across = min(width, blocking.round_up(block_size(width, _WIDEST_PATCH), known_target().lanes))
    fitting = _SEEN_BYTES / (4 * conv.channels * max(1, conv.kernel[0]) * math.prod(conv.stride))
    # Neighbouring patches copy their common border twice.
    rows = max(max(fitting, _FEWEST_PIXELS) / across, 2 * (conv.seen(1, 1) - 1))
    return block_size(height, scale * rows), across


class Stencil(Kernel):
    name, files = "c_stencil", ("planar.c", "stencil.c")

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        conv = max(lowered.convs, key=lambda conv: conv.filter_size)
        return (
            problem.is_conv
            and lowered.input.is_contiguous
            and problem.output.is_contiguous
            and conv.filters <= _MOST_FILTERS
            and conv.channels * conv.filter_size <= _LARGEST_K
            and _seen_bytes(conv, *_patch(conv, 1)) <= _MOST_SEEN_BYTES
        )

    def weight_operand(self, problem: Problem, phases: list[Fields]) -> Operand:
        return Operand(self.lowered(problem).operands[1])

    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        (down, across), (depth, height, width) = _patch(conv, scale), conv.out_size
        # Whole planes go in blocks, since a task first makes its tables.
        most = _PIXELS_IN_A_TASK / (down * across) if (down, across) == (height, width) else 1
        groups, rows = (
            Axis(conv.groups, most, overhead=0.5),
            Axis(height, down, conv.seen(1, 1) / 2),
        )
        strips = conv.images * depth * math.ceil(width / across)
        blocks, splits = blocking.divide(threads, groups, rows, strips)
        down = math.ceil(height / splits)
        seen_bytes = _seen_bytes(conv, down, across)
        fitting = min(_SEEN_BYTES // max(1, seen_bytes), math.ceil(conv.groups / blocks))
        at_once = max(1, min(_GROUPS_AT_ONCE, fitting))
        return {
            "patch_height": down,
            "patch_width": across,
            "blocks": blocks,
            "groups_at_once": at_once,
        }
