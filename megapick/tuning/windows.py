"""Whether an output depends on its own window alone, as in the direct sum.

Random operands cannot tell. Winograd and FFT are right on those, yet they spread a NaN over a
tile, and turn the zeros and the counts of a mask into numbers that are merely close.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from megapick.core.algorithm import Plan, Runner
from megapick.core.operators import OPERATORS, convolution
from megapick.core.problem import Problem
from megapick.core.trial import Trial
from megapick.runtime import layouts, prepared, registry

_MOST_MARKS = 1 << 16  # more would find no more, and take long to place


def applies(problem: Problem, trial: Trial) -> bool:
    """Whether a candidate needs this check.

    Tests cover our kernels and the built-in products. An eager call of torch's is what the user
    had, whatever it does.
    """
    if not (problem.is_product and problem.dtype.is_floating_point) or problem.is_narrow:
        return False
    if any(problem.operand(index).may_overlap for index in factors(problem)):
        return False
    if not problem.is_conv:
        return registry.runs_users_code(trial.plan)
    return problem.in_graph if trial.is_torch else not registry.is_for_any_size(trial.plan)


def factors(problem: Problem) -> tuple[int, int]:
    """The operand that is marked, and the one that it is multiplied by."""
    if not problem.is_conv:
        return 0, 1
    known = convolution.known_operands(problem)
    marked = known.pop("image" if "image" in known else "features")
    (other,) = known.values()
    return marked, other


def scattered(problem: Problem, shape: Sequence[int]) -> tuple[torch.Tensor, ...]:
    """An index of so few elements that about half of the windows hold none."""
    length = OPERATORS[problem.op].reduction_length(problem)
    count = min(math.ceil(math.prod(shape) / (2 * length)), _MOST_MARKS)
    location = problem.device.location
    generator = torch.Generator(location).manual_seed(0x5EED)
    return tuple(torch.randint(n, (count,), generator=generator, device=location) for n in shape)


class Windows:
    """A few marked elements among zeros, and how many of them each output's window holds."""

    def __init__(self, problem: Problem, operands: Sequence[Any]) -> None:
        self._problem, self._random = problem, operands
        self._marked, self._other = factors(problem)
        self._places = scattered(problem, problem.operand(self._marked).shape)
        operator, counting = OPERATORS[problem.op], self._operands(1, filter_of_ones=False)
        ones = operands[self._other].new_ones(()).expand(problem.operand(self._other).shape)
        # All channels count alike, so one stands for the rest.
        axis = operator.channel_axis(problem)
        counting[self._other] = ones.narrow(axis.operand_axis, 0, 1) if axis else ones
        counts = operator.reference(problem, counting, torch.float32)
        self._counts = counts.round().to(problem.dtype)  # the reference may use an FFT

    def complaint(self, plan: Plan, run: Runner, may_transform: bool) -> str | None:
        """`run` has met the random operands, and may have packed their weight for good."""
        is_outside = self._counts == 0
        if (is_outside & ~run(*self._operands(math.nan, filter_of_ones=False)).isfinite()).any():
            return "spreads a NaN to outputs whose windows do not hold it"
        if not may_transform:
            return None
        if (is_outside & (run(*self._operands(1, filter_of_ones=False)) != 0)).any():
            return "is not zero where a window holds only zeros"
        if self._problem.activation in (None, "relu"):  # which leave a count as it is
            counted = prepared.build(self._problem, plan)(*self._operands(1, filter_of_ones=True))
            if (counted != self._counts).any():
                return "does not count a mask exactly with a filter of ones"
        return None

    def _operands(self, mark: float, filter_of_ones: bool) -> list[Any]:
        """With no bias and no residual to speak of, so that a window of zeros gives zero."""
        problem, operands = self._problem, list(self._random)
        for index, like in enumerate(operands):
            is_unread = problem.is_gradient and index not in (self._marked, self._other)
            if like is not None and not is_unread and (filter_of_ones or index != self._other):
                operands[index] = like.new_empty_strided(like.shape, like.stride())
                layouts.distinct(operands[index]).fill_(1 if index == self._other else 0)
        operands[self._marked][self._places] = mark
        if problem.scaling:
            operands[2][0] = 1  # a scale of one, and a shift of zero
        return operands
