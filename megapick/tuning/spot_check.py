"""A cheap check of an algorithm that was verified at another size, against torch."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from megapick.core.algorithm import Runner
from megapick.core.operators import OPERATORS, torch_runner
from megapick.core.operators.base import ChannelAxis
from megapick.core.problem import Problem
from megapick.core.trial import Trial
from megapick.tuning import windows
from megapick.tuning.closeness import tolerance
from megapick.tuning.guards import GuardedBuffer


def agrees_with_torch(
    problem: Problem, trial: Trial, run: Runner, operands: Sequence[Any]
) -> torch.Tensor:
    """On random data, but with the call's own constant weight, which is packed already.

    False also if that cannot tell. The call's data will not do: padding is all zeros.
    The verdict stays on the device, and nothing here waits for it.
    """
    location = problem.device.location
    if not problem.dtype.is_floating_point:
        return torch.zeros((), dtype=torch.bool, device=location)
    generator = torch.Generator(location).manual_seed(0x5EED)
    buffers = {
        index: GuardedBuffer(spec, problem.dtype_of(index), location)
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
    actual, expected = _beside_torch(problem, run, operands, generator)
    after = torch.cat([buffer.checksum() for buffer in buffers.values()])
    # With a NaN, an infinity or nothing but zeros, this comparison is false.
    allowed = sum(tolerance(problem, trial.attributes.transform)) * expected.abs().max()
    agrees = ((actual - expected).abs().max() < allowed) & (before == after).all()

    if windows.applies(problem, trial):
        marked = operands[windows.factors(problem)[0]]
        marked.index_put_(windows.scattered(problem, marked.shape), marked.new_full((), math.nan))
        actual, expected = _beside_torch(problem, run, operands, generator)
        agrees &= (actual.isfinite() | ~expected.isfinite()).all()
    return agrees


def _beside_torch(
    problem: Problem, run: Runner, operands: list[Any], generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    output = run(*operands)
    if output.dtype != problem.dtype:
        raise TypeError(f"it returned {output.dtype}")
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

        operands = [operands[0], summed(operands[1], axis.operand_axis), summed(operands[2], 0)]
        output = summed(output, axis.output_axis)
    wide = torch.promote_types(problem.dtype, torch.float32)
    return output.to(wide), torch_runner(problem)(*operands).to(wide)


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
