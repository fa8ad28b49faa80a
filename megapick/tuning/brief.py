"""A brief search: what a layer's first call gets, unless the user has asked for more."""

from collections import Counter

import torch

from megapick.core.operators import matmul
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.trial import Trial
from megapick.runtime import registry
from megapick.tuning.disturbance import LONGEST_STALL

LEFT_OUT = "left to a full search"
FAR_BEHIND = "far behind the leader, so verified only by a full search"
ROUNDS = 3  # the fewest that outvote one outlier
CLEAR_LEAD = 1.3  # over torch. With that, the unlikely candidates are not tried.

_CALLS = 25  # of torch's, or on a GPU of the leader's: the budget
_LEAST_SECONDS = 0.02  # so that a tiny problem still has its rivals tried
_FAR = 1.8  # times the leader's time, which further rounds seldom overturn
_LEAST_SIDE_AT_PEAK = 128  # from here on packing is a small part of a product's time


def is_wanted(settings: Settings) -> bool:
    if settings.effort:
        return settings.effort == "brief"
    # A brief search would leave out what each of these asks for.
    has_more_rounds = settings.timed_runs > Settings.timed_runs
    return not (settings.op_compile or has_more_rounds or registry.has_users_algorithms())


def turns(candidates: list[Trial]) -> list[int]:
    """For each, how many of its family come before it. A family seldom avoids its own slow path."""
    seen, found = Counter[tuple[str, ...]](), []
    for family in (registry.family_of(trial.plan) for trial in candidates):
        found.append(seen[family])
        seen[family] += 1
    return found


def is_near_peak(problem: Problem) -> bool:
    """Whether it is a product that any good kernel runs near the processor's peak."""
    gemm = matmul.as_gemm(problem)
    is_exact = problem.dtype == torch.float32 and problem.flags.precision == "ieee"
    return bool(gemm and is_exact and min(gemm) >= _LEAST_SIDE_AT_PEAK)


def far_behind(leading_seconds: float) -> float:
    """Beyond any stall. A quick loser is cheap to verify, and may lead at other sizes."""
    return _FAR * leading_seconds + LONGEST_STALL


def budget(call_seconds: float, settings: Settings) -> float:
    return min(max(_CALLS * call_seconds, _LEAST_SECONDS), settings.time_budget)
