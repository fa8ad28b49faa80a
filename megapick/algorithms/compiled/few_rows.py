"""The work of few_rows.c."""

import torch

from megapick.algorithms.compiled import hashing, library
from megapick.algorithms.compiled.kernel import Kernel
from megapick.algorithms.compiled.library import Fields
from megapick.algorithms.compiled.shapes import Conv, Lowered
from megapick.core.operators import matmul
from megapick.core.problem import Problem
from megapick.runtime import packing
from megapick.runtime.prepared import Operand

# On more rows `c_gemm` wins, and soonest where its packed weight needs no check.
_MOST_ROWS_IF_PACKED, _MOST_ROWS = 8, 32
_HUGE_BYTES = 64 << 20  # a graph may rather read such a weight in place than pack it


def _lies_by_rows(problem: Problem) -> bool:
    return matmul.right_spec(problem).strides[0] == 1


def _has_panels(problem: Problem) -> bool:
    is_in_pairs = problem.dtype == torch.bfloat16 and library.has("pairs")
    return problem.dtype == torch.float32 or (is_in_pairs and problem.input.shape[-1] % 2 == 0)


class FewRows(Kernel):
    name, files = "c_few_rows", ("few_rows.c",)
    has_blocks = False

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        # A weight that lies the other way is transposed once, if it is constant.
        return problem.op == "matmul" and (_lies_by_rows(problem) or problem.has_constant_weight)

    def is_promising(self, problem: Problem) -> bool:
        spares_memory = _lies_by_rows(problem) and problem.nbytes(problem.weight) >= _HUGE_BYTES
        if problem.in_graph and _has_panels(problem) and not spares_memory:
            return False  # the panels that more rows need stream as fast
        is_packed = problem.dtype == torch.float32 and problem.weights in ("frozen", "fixed")
        most = _MOST_ROWS_IF_PACKED if is_packed else _MOST_ROWS
        return problem.input.numel <= most * problem.input.shape[-1]

    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        step = conv.weight_filter if conv.weight_channel == 1 else conv.channels
        return {"weight_filter": step}

    def packed_bytes(self, problem: Problem) -> int:
        return 0 if _lies_by_rows(problem) else problem.nbytes(problem.weight)

    def weight_operand(self, problem: Problem, phases: list[Fields]) -> Operand:
        def transposed(weight: torch.Tensor) -> torch.Tensor:
            return matmul.right_matrix(problem, weight).t().contiguous()

        if _lies_by_rows(problem):
            return Operand(1)
        recipe, nbytes = (self.name, problem.params), self.packed_bytes(problem)
        kept = packing.packer(problem, recipe, transposed, nbytes, hashing.hasher_for(problem))
        return Operand(1, convert=kept)
