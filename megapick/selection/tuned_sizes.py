"""The sizes at which each layer has been timed, and what their times say of another size."""

import time
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from megapick.core import state
from megapick.core.algorithm import Plan
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.state import Epoch
from megapick.core.trial import PROXY_SECONDS, Limits, Trial
from megapick.errors import suppress
from megapick.runtime import registry
from megapick.runtime.prepared import TOO_SHORT, Choice
from megapick.selection import winner
from megapick.selection.profiler import Profile
from megapick.selection.size_classes import Ranking
from megapick.tuning import ranking

_MOST_TUNED_SIZES = 64  # for one layer
_DOUBT = 0.02  # added to a time's noise, since it was measured at another size
_MULTIPLICATIONS_IN_A_BYTE = 4  # that a CPU makes while it fetches one from memory
_FAR = 32  # times the work
# oneDNN generates code for each new size of a convolution. Sparing that is worth so much of a call,
# and no more, since a size may also come again and again.
_SETUP_SECONDS, _SETUP_SHARE = 1e-3, 0.08


class TunedSize(NamedTuple):
    choice: Choice
    search_seconds: float  # 0 if it came from the store


# By layer: the sizes at which it has been tuned, for its other sizes to reuse.
_TUNED = state.Slot(dict[Hashable, dict[Problem, TunedSize]])


def offer(choice: Choice, epoch: Epoch, search_seconds: float = 0.0) -> Choice:
    """Let other sizes reuse a choice, if it rests on timings."""
    problem = choice.problem
    if choice.report.seconds and not problem.in_graph:
        for layer, _ in sizes.layers_of(problem):
            known = state.remember(epoch.caches[_TUNED], layer, {})
            known.pop(problem, None)
            state.remember(known, problem, TunedSize(choice, search_seconds), _MOST_TUNED_SIZES)
    return choice


def tune(profile: Profile, epoch: Epoch) -> Choice:
    start = time.perf_counter()
    return offer(winner.tuned(profile), epoch, time.perf_counter() - start)


def near(problem: Problem, epoch: Epoch) -> tuple[list[TunedSize], bool]:
    """The layer's tuned sizes, nearest first, and whether they are as many as it is due."""
    found: dict[Problem, TunedSize] = {}
    has_enough = False
    for layer, factor in [] if problem.in_graph else sizes.layers_of(problem):
        known = epoch.caches[_TUNED].get(layer, {})
        has_enough = len(known) >= factor * epoch.settings.tuned_sizes
        if factor == 1 or has_enough:
            found |= known
        if has_enough:
            break
    nearest = sorted(found, key=partial(sizes.distance, problem)) if len(found) > 1 else found
    return [found[other] for other in nearest], has_enough


def is_far(problem: Problem, tuned: Problem) -> bool:
    return sizes.work(problem) > _FAR * sizes.work(tuned)


def ranking_for(
    problem: Problem, limits: Limits, tuned: Choice, is_rescaled: bool = True
) -> Ranking:
    """The algorithms that are built for no one shape, by their expected times, down to torch."""
    fit = (t for t in tuned.report.trials if t.is_verified and not t.attributes.shape_specific)
    is_rescaled |= problem.device.kind != "cpu"
    expected = (_at(problem if is_rescaled else tuned.problem, tuned.problem, t) for t in fit)
    remaining = limits.admitted(list(map(limits.mode.priced, expected)))
    is_timed = sizes.class_of(problem) == sizes.class_of(tuned.problem)
    baseline = next((trial for trial in remaining if trial.is_torch), None)
    if baseline and ranking.is_too_short(baseline, limits.mode):
        why = f"too short to make up for a launch from Python, going by {tuned.problem}"
        return Ranking([TOO_SHORT], why, True)
    seconds, plans = min(map(ranking.time_of, remaining), default=0.0), list[Plan]()
    may_tie = is_rescaled and problem.is_conv and not is_far(problem, tuned.problem)
    while best := ranking.winner(remaining):
        if best.is_torch and may_tie:
            best = _tied_kernel(best, remaining) or best
        remaining.remove(best)
        if best.is_torch:
            plans.append(best.plan)
            break
        with suppress(Exception):
            plans += filter(None, [registry.for_other_sizes(tuned.problem, best.plan)])
    return Ranking(plans, f"reused from {tuned.problem}", is_timed, seconds)


def _tied_kernel(baseline: Trial, trials: list[Trial]) -> Trial | None:
    """The fastest of our kernels, if it is about as fast as torch."""
    kernels = (trial for trial in trials if registry.is_for_any_size(trial.plan))
    kernel = min(kernels, key=ranking.time_of, default=None)
    torchs = ranking.time_of(baseline)
    most = torchs + min(_SETUP_SECONDS, _SETUP_SHARE * torchs)
    return kernel if kernel and ranking.time_of(kernel) + PROXY_SECONDS <= most else None


def _at(problem: Problem, tuned: Problem, trial: Trial) -> Trial:
    """The trial with the times that it is expected to take on `problem`."""
    assert trial.seconds is not None
    assert trial.loop_seconds is not None
    noise = trial.noise + _DOUBT
    if trial.kernel_seconds is not None:  # a GPU's kernels grow with the size, the host's time not
        seconds = trial.kernel_seconds * sizes.work(problem) / sizes.work(tuned)
        timed = replace(trial, seconds=seconds, loop_seconds=seconds)
        return replace(timed, kernel_seconds=seconds, noise=noise)
    sources = state.process.sources
    source = sources.get((None, trial.plan[0].source)) or sources[None, "torch"]

    def cost(one: Problem) -> float:
        fetching = _MULTIPLICATIONS_IN_A_BYTE * source.bytes_of_weight(one)
        return source.multiplications(one, sizes.work(one)) + fetching

    factor = cost(problem) / cost(tuned) if source.supports(problem) else 1.0
    seconds, loop_seconds = trial.seconds * factor, trial.loop_seconds * factor
    return replace(trial, seconds=seconds, loop_seconds=loop_seconds, noise=noise)
