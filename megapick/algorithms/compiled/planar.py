"""The work of planar.c."""

import math

from megapick.algorithms.compiled import blocking
from megapick.algorithms.compiled.kernel import Kernel
from megapick.algorithms.compiled.library import Fields, known_target
from megapick.algorithms.compiled.shapes import Conv, Lowered
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime.prepared import Operand

_FEWEST_FILTERS = 4  # in a group: they share the work of packing
_LARGEST_K = 4096  # beyond it a single panel leaves the cache
_PACKED_BYTES = 384 << 10  # of a patch
_FEWEST_PIXELS, _MOST_PIXELS = 128, 1024
_MOST_FILTERS = 96  # in a block
_PACKING_A_PIXEL = 16  # as long as so many filters take


class Planar(Kernel):
    name, files, packer = "c_planar", ("planar.c",), "pack_rows"

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        conv = max(lowered.convs, key=lambda conv: conv.filter_size)
        return (
            problem.is_conv
            and lowered.input.is_contiguous
            and problem.output.is_contiguous
            and conv.filters >= _FEWEST_FILTERS
            and conv.channels * conv.filter_size <= _LARGEST_K
        )

    def is_promising(self, problem: Problem) -> bool:
        """The lanes run along a plane's pixels. In a chain no launch hides how few they are."""
        return (
            not problem.in_graph or math.prod(problem.output.shape[2:]) >= known_target().lanes / 2
        )

    def weight_operand(self, problem: Problem, phases: list[Fields]) -> Operand:
        if is_forward(problem):
            return Operand(1, TensorSpec.dense(problem.weight.shape))
        return super().weight_operand(problem, phases)

    def packed_bytes(self, problem: Problem) -> int:
        return 0 if is_forward(problem) else super().packed_bytes(problem)

    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        k_size = conv.channels * conv.filter_size
        most = scale * min(max(_PACKED_BYTES / max(1, 4 * k_size), _FEWEST_PIXELS), _MOST_PIXELS)
        filters, lanes = (
            blocking.Axis(conv.filters, overhead=_PACKING_A_PIXEL),
            known_target().lanes,
        )
        patches = blocking.divide_into_patches(
            threads, conv, most, lanes, filters, conv.groups, step=lanes
        )
        blocks = blocking.round_up(math.ceil(conv.filters / _MOST_FILTERS), patches.splits)
        return patches._asdict() | {"blocks": min(conv.filters, blocks)}
