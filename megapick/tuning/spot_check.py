"""A cheap check of an algorithm that was verified at another size: one call, against torch."""

from collections.abc import Sequence
from typing import Any

import torch

from megapick.algorithm import Runner
from megapick.operators import OPERATORS, torch_runner
from megapick.operators.base import ChannelAxis
from megapick.problem import Problem
from megapick.tuning.verify import same_bits, tolerance


def agrees_with_torch(
    problem: Problem, run: Runner, operands: Sequence[Any], transform: bool
) -> bool:
    """On random data, but with the call's own constant weight, which is packed already.

    False also if that cannot tell. The call's data will not do: padding is all zeros.
    """
    if not problem.dtype.is_floating_point:
        return False
    location = problem.device.location
    generator = torch.Generator(location).manual_seed(0x5EED)

    def noise(count: int, least: float) -> torch.Tensor:
        values = torch.empty(count, dtype=problem.dtype, device=location)
        return values.uniform_(least, 1, generator=generator)

    drawn = {
        index: noise(spec.span + spec.alignment % 16, -1)
        for index, spec in enumerate(problem.operands)
        if spec and not (index == 1 and problem.has_constant_weight)
    }
    pristine = [values.clone() for values in drawn.values()]
    operands = list(operands)
    for index, values in drawn.items():
        shape, strides, alignment = problem.operand(index)
        operands[index] = values.as_strided(shape, strides, alignment % 16 // values.itemsize)
    output = run(*operands)
    if output.dtype != problem.dtype or not all(map(same_bits, drawn.values(), pristine)):
        return False

    if axis := _axis_to_sum(problem):
        # A random sum of the channels is one channel's work for torch, yet every output is in it.
        factors = noise(output.shape[axis.output_axis], 0.5)
        factors[::2] *= -1

        def summed(tensor: Any, along: int) -> Any:
            return (
                None if tensor is None else (tensor.movedim(along, -1) @ factors).unsqueeze(along)
            )

        operands[1:] = summed(operands[1], axis.operand_axis), summed(operands[2], 0)
        output = summed(output, axis.output_axis)
    expected = torch_runner(problem)(*operands)
    size = float(expected.abs().max())
    return float((output - expected).abs().max()) < sum(tolerance(problem, transform)) * size


def _axis_to_sum(problem: Problem) -> ChannelAxis | None:
    axis = OPERATORS[problem.op].channel_axis(problem)
    if not axis or problem.is_gradient or problem.is_fused or problem.dtype.itemsize < 4:
        return None
    channels = problem.output.shape[axis.output_axis]
    return axis if problem.bias is None or problem.bias.shape == (channels,) else None
