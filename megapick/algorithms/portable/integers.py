"""Integer products, for which torch's `matmul` has only a plain loop."""

import torch

from megapick.algorithms.common import copy_as, derive, without_gaps
from megapick.algorithms.cpu.libraries import has_quick_int_mm
from megapick.core.algorithm import Algorithm, Rewrite, Runner
from megapick.core.operators import matmul, torch_runner
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import torch_internals
from megapick.runtime.layouts import laid_out

_LARGEST_EXACT = 2**53


def _magnitude(tensor: torch.Tensor) -> int:
    least, most = torch.aminmax(tensor)
    return max(-int(least), int(most))


class IntMm(Algorithm):
    name = "int_mm"

    def supports(self, problem: Problem) -> bool:
        gemm = matmul.as_gemm(problem)
        is_fit = problem.dtype == torch.int8 and gemm is not None and min(gemm[1:]) > 1
        return is_fit and problem.device.kind == "cpu" and has_quick_int_mm()

    def workspace_bytes(self, problem: Problem) -> int:
        return problem.input.numel + problem.weight.numel + 4 * problem.output.numel

    def prepare(self, problem: Problem) -> Runner:
        def run(
            input: torch.Tensor, other: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            rows = input.reshape(-1, input.shape[-1])
            rows, right = (
                laid_out(rows, TensorSpec.dense(rows.shape)),
                matmul.right_matrix(problem, other),
            )
            right = right if right.t().is_contiguous() else right.contiguous()
            # The cast wraps, as torch's sums do.
            output = torch_internals.INT_MM(rows, right).to(torch.int8).view(problem.output.shape)
            return output if bias is None else output.add_(bias)

        return run


class IntegersAsFloats(Rewrite):
    """In float64, on the calls whose values make that exact."""

    name = "integers_as_floats"

    def supports(self, problem: Problem) -> bool:
        return problem.op == "matmul" and not problem.dtype.is_floating_point

    def subproblem(self, problem: Problem) -> Problem:
        left, right = without_gaps(problem.input), without_gaps(problem.weight)
        return derive(
            problem,
            "matmul",
            problem.params,
            left,
            right,
            None,
            dtype=torch.float64,
            weights="changing",
        )

    def workspace_bytes(self, problem: Problem) -> int:
        return 8 * (problem.input.numel + problem.weight.numel + 2 * problem.output.numel)

    def around(self, problem: Problem, inner: Runner) -> Runner:
        floats, exactly = self.subproblem(problem), torch_runner(problem)

        def run(
            input: torch.Tensor, other: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            # This bounds every partial sum, in whatever order it is formed.
            if _magnitude(input) * _magnitude(other) * input.shape[-1] > _LARGEST_EXACT:
                return exactly(input, other, bias)
            left = copy_as(input, floats.input, torch.float64)
            right = copy_as(other, floats.weight, torch.float64)
            # By way of int64, so that an overflow wraps as it does in torch.
            output = inner(left, right, None).long().to(problem.dtype)
            return output if bias is None else output.add_(bias)

        return run
