"""Tuning a workload's problems ahead of the run that needs them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from megapick.core import state
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.state import counters
from megapick.core.trial import EAGER, REPLAY, Limits
from megapick.dispatch import training_cost
from megapick.report import Report
from megapick.runtime import torch_internals
from megapick.selection import batch_invariance, selector, winner
from megapick.selection.profiler import Profile
from megapick.tuning import memory
from megapick.tuning.disturbance import BUSY
from megapick.workload.job import Job


class Result(NamedTuple):
    report: Report
    was_stored: bool  # whether nothing had to be timed


@contextlib.contextmanager
def instantiated(job: Job) -> Iterator[Problem]:
    """The problem that a run of this job would look up."""
    if why := torch_internals.WHY_UNSUPPORTED:
        raise RuntimeError(f"nothing can be tuned, since {why}")
    settings = state.current.settings
    with (
        state.tuning_lock,
        torch_internals.unrouted(),
        torch_internals.function_modes_suspended(),
        job.instantiated(settings.frozen_weights) as problem,
    ):
        if settings.batch_invariant and batch_invariance.covers(problem):
            problem = batch_invariance.piece_of(problem)
        shared = not problem.in_graph and sizes.at_batch(problem, settings.shared_batch_size)
        yield shared or problem


def all_limits(problem: Problem | None = None) -> list[Limits]:
    """A workload is tuned for PROFILE with and without REPRODUCIBLE, and on a GPU for each mode
    that the problem can meet. All but the first cost little. The last is eager and reproducible.
    """
    epoch, kinds = state.current, [EAGER]
    selector.check_names(epoch.limits(False))
    if problem and problem.device.kind != "cpu":
        kinds.append(REPLAY if problem.in_graph else training_cost.training())
    loose = [] if epoch.settings.batch_invariant else [epoch.limits(False, m) for m in kinds]
    return loose + [epoch.limits(True, mode) for mode in reversed(kinds)]


def is_tuned(problem: Problem) -> bool:
    settings = state.current.settings.in_full()
    profiles = [Profile(problem, limits, settings) for limits in all_limits(problem)]
    profiles[0].list_new_sources()
    return bool(profiles[-1].pinned()) and not profiles[0].missing()


def tune(problem: Problem, limits: list[Limits] | None = None, again: bool = False) -> Result:
    """With `again`, what is stored is replaced, reproducible winners included."""
    if shortage := memory.shortage(problem):
        raise MemoryError(shortage)
    settings, before = replace(state.current.settings, record=None), counters.problems_profiled
    reports: list[Report] = []
    for each in limits or all_limits(problem):
        choice = winner.in_full(problem, each, settings, again and not reports)
        if choice.doubt == BUSY or (choice.doubt and each.reproducible):
            raise RuntimeError(choice.doubt)
        reports.append(choice.report)
    # One problem, though a second set of limits may have had some candidates timed again.
    counters.problems_profiled = min(counters.problems_profiled, before + 1)
    return Result(reports[0], counters.problems_profiled == before)
