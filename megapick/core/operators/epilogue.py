"""What a fused problem does after its convolution or product: scale, add a residual, activate."""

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
    """A runner for a fused problem, from one for the unfused problem."""
    if problem.scaling:
        run = _then_scaled(run, problem)

    def run_and_finish(
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return finish(problem, run(input, weight, bias), residual)

    return run_and_finish


def _then_scaled(run: Runner, problem: Problem) -> Runner:
    """By BatchNorm, torch's only operator that does it in float32 and in one pass."""
    channels, location = problem.operand(2).shape[1], problem.device.location
    mean = torch.zeros(channels, dtype=torch.float32, device=location)
    variance = torch.ones_like(mean)

    def run_and_scale(
        input: torch.Tensor, weight: torch.Tensor, scaling: torch.Tensor
    ) -> torch.Tensor:
        sums, (scale, shift) = run(input, weight, None), scaling
        by_channel = sums if problem.is_conv else sums.reshape(-1, channels)
        if by_channel.dim() == 3:
            by_channel = by_channel.unsqueeze(2)  # or it would not keep channels last
        scaled = torch.native_batch_norm(by_channel, scale, shift, mean, variance, False, 0.0, 0.0)
        return scaled[0].view(sums.shape)

    return run_and_scale
