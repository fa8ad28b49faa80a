"""The work of batch_norm.c."""

import math

import torch

from megapick.algorithms.compiled import blocking, contract, library
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm
from megapick.core.caching import cached_property
from megapick.core.operators import batch_norm
from megapick.core.problem import Problem
from megapick.runtime.prepared import Operand, PreparedCall


class BatchNorm(Algorithm):
    name = "c_batch_norm"
    takes_any_operator = is_for_any_size = True

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return version_of(("norms.c", "batch_norm.c"), [__name__])

    def supports(self, problem: Problem) -> bool:
        return (
            problem.is_norm
            and problem.device.kind == "cpu"
            and problem.dtype == torch.float32
            and not library.why_missing()
        )

    def prepare(self, problem: Problem) -> PreparedCall:
        images, channels, *image = problem.input.shape
        threads = blocking.threads_for(problem, problem.input.numel)
        fields = {
            "images": images,
            "channels": channels,
            "in_size": (1, 1, math.prod(image)),
            "threads": threads,
        }
        input, weight, last = (Operand(place, problem.operand(place)) for place in range(3))
        eps = contract.Norm(batch_norm.eps_of(problem))
        return PreparedCall(
            library.bind(problem.op, [fields], eps).function,
            (input, weight, None, last),
            problem.output,
            0,
            problem.dtype,
            problem.device.location,
            lambda other: self.prepare(other) if self.supports(other) else None,
            sums=(3 if problem.op == "batch_norm" else 2, channels),
        )
