"""A cheap check of one real call, for an algorithm that was verified at another size."""

from collections.abc import Sequence
from typing import Any

import torch

from megapick.operators import OPERATORS, torch_runner
from megapick.problem import Problem
from megapick.tuning.verify import tolerance


def agrees_with_torch(
    problem: Problem, operands: Sequence[Any], output: torch.Tensor, transform: bool
) -> bool:
    """False if it does not, or if these operands cannot tell."""
    if output.dtype != problem.dtype or not operands[0].abs().max() > 0:
        return False
    axis = OPERATORS[problem.op].channel_axis(problem)
    is_linear = not (problem.is_gradient or problem.is_fused)
    is_by_channel = (
        problem.bias is None or problem.bias.shape == (output.shape[axis.output_axis],)
        if axis and is_linear
        else False
    )
    if axis and is_by_channel and problem.dtype in (torch.float32, torch.float64):
        # A random sum of the channels is one channel's work for torch, yet every output is in it.
        generator = torch.Generator(output.device).manual_seed(0x5EED)
        factors = output.new_empty(output.shape[axis.output_axis]).uniform_(
            1, 2, generator=generator
        )
        factors[::2] *= -1

        def summed(tensor: torch.Tensor, along: int) -> torch.Tensor:
            return (tensor.movedim(along, -1) @ factors).unsqueeze(along)

        input, weight, bias = operands
        operands = (
            input,
            summed(weight, axis.operand_axis),
            None if bias is None else summed(bias, 0),
        )
        output = summed(output, axis.output_axis)
    expected = torch_runner(problem)(*operands)
    if not problem.dtype.is_floating_point:
        return torch.equal(output, expected)
    size = float(expected.abs().max())
    return float((output - expected).abs().max()) < sum(tolerance(problem, transform)) * size
