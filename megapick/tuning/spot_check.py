"""A cheap check of an algorithm that was verified at another size: one call, against torch."""

from collections.abc import Sequence
from typing import Any

import torch

from megapick.core.algorithm import Runner
from megapick.core.operators import OPERATORS, torch_runner
from megapick.core.operators.base import ChannelAxis
from megapick.core.problem import Problem
from megapick.tuning.closeness import distance, tolerance
from megapick.tuning.guards import GuardedBuffer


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
    buffers = {
        index: GuardedBuffer(spec, problem.dtype, location)
        for index, spec in enumerate(problem.operands)
        if spec
        and not (index == 1 and problem.has_constant_weight)
        and not (index == 3 and problem.mask)
    }
    operands = list(operands)
    for index, buffer in buffers.items():
        buffer.elements.uniform_(-1, 1, generator=generator)
        operands[index] = buffer.tensor
    before = torch.cat([buffer.checksum() for buffer in buffers.values()])
    output = run(*operands)
    after = torch.cat([buffer.checksum() for buffer in buffers.values()])
    if output.dtype != problem.dtype or not torch.equal(before, after):
        return False

    if axis := _axis_to_sum(problem):
        # A random sum of the channels is one channel's work for torch, yet every output is in it.
        factors = output.new_empty(output.shape[axis.output_axis]).uniform_(
            0.5, 1, generator=generator
        )
        factors[::2] *= -1

        def summed(tensor: Any, along: int) -> Any:
            return (
                None if tensor is None else (tensor.movedim(along, -1) @ factors).unsqueeze(along)
            )

        operands[1:] = summed(operands[1], axis.operand_axis), summed(operands[2], 0)
        output = summed(output, axis.output_axis)
    expected = torch_runner(problem)(*operands)
    is_telling = bool(expected.isfinite().all() and expected.any())
    return is_telling and distance(output, expected) < sum(tolerance(problem, transform))


def _axis_to_sum(problem: Problem) -> ChannelAxis | None:
    axis = OPERATORS[problem.op].channel_axis(problem)
    if (
        not axis
        or problem.op not in ("conv", "matmul")
        or problem.is_fused
        or problem.dtype.itemsize < 4
    ):
        return None
    channels = problem.output.shape[axis.output_axis]
    return axis if problem.bias is None or problem.bias.shape == (channels,) else None
