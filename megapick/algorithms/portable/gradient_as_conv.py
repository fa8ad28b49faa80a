"""The input gradient of a transposed convolution, which is a plain convolution."""

import torch

from megapick.algorithms.common import derive
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.problem import Problem


class GradientAsConv(Rewrite):
    name = "gradient_as_conv"

    def supports(self, problem: Problem) -> bool:
        return problem.op == "conv_input_grad" and problem.geometry.transposed

    def subproblem(self, problem: Problem) -> Problem:
        rank = len(problem.geometry.stride)
        plain = problem.geometry._replace(transposed=False, output_padding=(0,) * rank)
        return derive(problem, "conv", plain, problem.operand(0), problem.weight, None)

    def around(self, problem: Problem, inner: Runner) -> Runner:
        def run(grad: torch.Tensor, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return inner(grad, weight, None)

        return run
