"""A product computed as the transpose of the transposed product; BLAS treats the two unlike."""

import torch

from megapick.core.algorithm import Algorithm, Runner
from megapick.core.operators import matmul
from megapick.core.problem import Problem
from megapick.runtime import layouts


class Swapped(Algorithm):
    name = "swapped"
    yields_to_our_kernels = True

    def supports(self, problem: Problem) -> bool:
        return matmul.as_gemm(problem) is not None

    def workspace_bytes(self, problem: Problem) -> int:
        return problem.nbytes(problem.output)

    def prepare(self, problem: Problem) -> Runner:
        depth = problem.input.shape[-1]

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            right = matmul.right_matrix(problem, weight)
            result = (
                torch.mm(right.t(), input.reshape(-1, depth).t()).t().view(problem.output.shape)
            )
            if bias is None:
                return result
            return torch.add(result, bias, out=layouts.allocate(problem, problem.output))

        return run
