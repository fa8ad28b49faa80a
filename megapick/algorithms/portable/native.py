"""torch's own operator: the candidate to beat, and the one to fall back on."""

from megapick.core import operators
from megapick.core.algorithm import TORCH, Algorithm, Attributes, Runner
from megapick.core.operators import matmul
from megapick.core.operators.convolution import solved_for
from megapick.core.problem import Problem

_PACKING = 2.5  # a copy of the weight is written and read again, partly in the cache
_ROWS_THAT_ARE_PACKED_FOR = 16  # for fewer, some processors' BLAS reads the weight in place


class TorchOperator(Algorithm):
    name = TORCH
    takes_any_operator = takes_complex = takes_scaling = True

    def fuses(self, problem: Problem) -> bool:
        return True

    def supports(self, problem: Problem) -> bool:
        return True

    def attributes(self, problem: Problem) -> Attributes:
        if problem.device.kind == "cpu" or not problem.is_conv:
            return Attributes()
        # `cudnn.benchmark` picks anew in each process, and cuDNN's gradients may use atomics.
        flags = problem.flags
        repeats = flags.deterministic or solved_for(problem) == "features"
        return Attributes(reproducible=repeats and not flags.benchmark)

    def bytes_of_weight(self, problem: Problem) -> int:
        """BLAS packs on every call. In doubt it does not, where a rival would pay for a hash."""
        gemm = matmul.as_gemm(problem)
        fewest = 2 if problem.weights == "frozen" else _ROWS_THAT_ARE_PACKED_FOR
        is_packed = gemm and problem.has_constant_weight and gemm.rows >= fewest
        return int(super().bytes_of_weight(problem) * (_PACKING if is_packed else 1))

    def prepare(self, problem: Problem) -> Runner:
        return operators.torch_runner(problem)
