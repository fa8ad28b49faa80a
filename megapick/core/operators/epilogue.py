"""What a fused problem does after its convolution or product: add a residual, then activate."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from megapick.core.algorithm import Runner
from megapick.core.problem import Problem

# Each may overwrite its argument.
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu_,
    "relu6": partial(F.relu6, inplace=True),
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_tanh": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "silu": partial(F.silu, inplace=True),
    "hardswish": partial(F.hardswish, inplace=True),
}


def finish(problem: Problem, output: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    if residual is not None:
        output.add_(residual)
    return ACTIVATIONS[problem.activation](output) if problem.activation else output


def after(run: Runner, problem: Problem) -> Runner:
    """A runner for a fused problem, from one for its first three operands."""

    def run_and_finish(
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return finish(problem, run(input, weight, bias), residual)

    return run_and_finish
