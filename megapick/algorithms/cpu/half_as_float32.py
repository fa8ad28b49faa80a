"""Half precision computed in float32 and rounded once, for processors that only emulate it."""

import torch

from megapick.algorithms.common import copy_as, derive, without_gaps
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.problem import HALF_DTYPES, Problem
from megapick.runtime import packing


class HalfAsFloat32(Rewrite):
    name = "half_as_float32"
    packs_weight = True

    def supports(self, problem: Problem) -> bool:
        if problem.device.kind != "cpu" or problem.dtype not in HALF_DTYPES:
            return False
        # torch's flags may let float32 run as bfloat16, which is narrower than float16.
        return problem.dtype == torch.bfloat16 or problem.flags.precision != "bf16"

    def subproblem(self, problem: Problem) -> Problem:
        specs = (spec and without_gaps(spec) for spec in problem.operands)
        return derive(problem, problem.op, problem.params, *specs, dtype=torch.float32)

    def workspace_bytes(self, problem: Problem) -> int:
        return 2 * problem.nbytes(problem.output, *filter(None, problem.operands))

    def around(self, problem: Problem, inner: Runner) -> Runner:
        first, second, third = self.subproblem(problem).operands
        assert first is not None
        assert second is not None
        pack = packing.packer(
            problem,
            self.name,
            lambda tensor: copy_as(tensor, second, torch.float32),
            2 * problem.nbytes(second),
        )

        def run(left: torch.Tensor, right: torch.Tensor, last: torch.Tensor | None) -> torch.Tensor:
            if last is not None and third is not None:
                last = copy_as(last, third, torch.float32)
            result = inner(copy_as(left, first, torch.float32), pack(right), last)
            return copy_as(result, problem.output, problem.dtype)

        return run
