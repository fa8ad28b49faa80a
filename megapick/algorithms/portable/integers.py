"""An integer product in float64, on the calls whose values make that exact."""

import torch

from megapick.algorithms.common import copy_as, derive, without_gaps
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.operators import torch_runner
from megapick.core.problem import Problem

_LARGEST_EXACT = 2**53


def _magnitude(tensor: torch.Tensor) -> int:
    least, most = torch.aminmax(tensor)
    return max(-int(least), int(most))


class IntegersAsFloats(Rewrite):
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
