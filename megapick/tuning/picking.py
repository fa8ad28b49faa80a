"""From trials to a winner, and to the list of what still has to be timed."""

import math

from megapick.core import state
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.trial import PROXY_SECONDS, Limits, Mode, Trial
from megapick.migrations import store as migrations
from megapick.runtime import registry

LEAST_MARGIN = 0.03  # over torch; a smaller lead seldom repeats
_MOST_MARGIN = 0.5  # page faults make some times scatter so widely that no lead would count
_LAUNCH_FROM_PYTHON = 2.0  # what one costs the host at least, as a multiple of torch's call
_LONGEST_LAUNCH_SECONDS = 50e-6  # torch spends more only on many launches, which one could replace
_TIE = 1.02  # times this close are equal, and less memory wins
_OUTSIDE_CHAIN = 1.15  # a fresh output each time, which a timing loop gets for nothing
# Python on cold caches, and another fork. A kernel's time also has a launch that a chain spares.
_LEAVING_CHAIN_SECONDS = 100e-6
_LARGE_BATCH = 64  # under `batch_invariant` the winner must suit such a batch too
# A program takes so many more bytes only for so much more speed.
_MUCH_MEMORY, _WORTH_MUCH_MEMORY = 64 << 20, 1.2
CONTENDING = 1.5  # times the best; a second search can overturn so much
ROUGH_NOISE = 0.1  # assumed for a time that rests on too few samples to tell
OUT_OF_TIME = "time_budget ran out"
OUTCLASSED = "not worth trying beside our kernel"


def time_of(trial: Trial) -> float:
    return trial.seconds if trial.is_verified and trial.seconds is not None else math.inf


def pick(problem: Problem, limits: Limits, trials: list[Trial]) -> Trial | None:
    admitted = limits.admitted(list(map(limits.mode.priced, trials)))
    if limits.batch_invariant:
        # Any other would pay for a call and two copies with each piece of a batch.
        close = contenders(admitted)
        admitted = [trial for trial in close if _takes_any_batch(problem, trial)] or admitted
    if problem.in_graph and problem.device.kind == "cpu":
        admitted = [trial for trial in admitted if not _wastes_memory(trial, admitted)]
    return winner(admitted, problem.in_graph)


def _wastes_memory(trial: Trial, rivals: list[Trial]) -> bool:
    """Memory sets the pace on a huge weight, so a packed copy of it leads by chance or not much."""
    return any(
        rival.workspace_bytes + _MUCH_MEMORY < trial.workspace_bytes
        and _time_in_graph(rival) < _time_in_graph(trial) * _WORTH_MUCH_MEMORY
        for rival in rivals
    )


def _takes_any_batch(problem: Problem, trial: Trial) -> bool:
    if not registry.is_for_any_size(trial.plan):
        return False
    source = state.process.sources[None, trial.plan[0].source]
    return source.is_promising(sizes.at_batch(problem, _LARGE_BATCH) or problem)


def winner(trials: list[Trial], is_in_graph: bool = False) -> Trial | None:
    """The fastest verified candidate; torch, unless it is clearly beaten.

    A graph's layer needs no margin, because the graph has to win by one as a whole.
    """
    verified = [trial for trial in trials if trial.is_verified]
    if is_in_graph:
        return min(verified, key=_time_in_graph, default=None)
    baseline = next((trial for trial in verified if trial.is_torch), None)
    if baseline is not None:
        verified = [trial for trial in verified if _beats(trial, baseline)] or [baseline]
    if not verified:
        return None
    best = min(map(time_of, verified))
    tied = [trial for trial in verified if time_of(trial) <= best * _TIE]
    # Where the host's time hides several kernels, the shortest leaves most of the GPU free.
    shortest = min(trial.kernel_seconds or 0 for trial in tied)
    tied = [trial for trial in tied if (trial.kernel_seconds or 0) <= shortest * _TIE]
    return min(tied, key=lambda trial: (trial.workspace_bytes, time_of(trial)))


def _time_in_graph(trial: Trial) -> float:
    """Only our kernels run in a chain, write to its arena, and serve other sizes as they are."""
    is_chained = len(trial.plan) == 1 and registry.is_for_any_size(trial.plan)
    return (
        time_of(trial) if is_chained else time_of(trial) * _OUTSIDE_CHAIN + _LEAVING_CHAIN_SECONDS
    )


def _beats(trial: Trial, baseline: Trial) -> bool:
    margin = min(max(LEAST_MARGIN, 2 * trial.noise), _MOST_MARGIN)
    # A gain with a cold cache, or a quick kernel behind a slow call, must hold end to end too.
    proxy = PROXY_SECONDS if trial.host_seconds is None else 0  # on a GPU it is priced in
    holds_in_a_loop = (trial.loop_seconds or 0) + proxy <= (baseline.loop_seconds or 0)
    return holds_in_a_loop and time_of(trial) * (1 + margin) < time_of(baseline)


def is_too_short(baseline: Trial, mode: Mode) -> bool:
    """Whether torch's call on a GPU is over before Python could have launched another kernel."""
    if mode.name == "replay" or baseline.host_seconds is None:
        return False
    launch = min(baseline.host_seconds, _LONGEST_LAUNCH_SECONDS)
    return time_of(baseline) <= _LAUNCH_FROM_PYTHON * launch + mode.node_seconds


def contenders(trials: list[Trial], within: float = CONTENDING) -> list[Trial]:
    """Those near enough to the best that more care could put them first, fastest first."""
    ranked = sorted((trial for trial in trials if trial.is_verified), key=time_of)
    return [trial for trial in ranked if time_of(trial) <= within * time_of(ranked[0])]


def missing(admitted: list[Trial], known: list[Trial], searched: bool) -> list[Trial]:
    """What to time before choosing. `searched`: these limits have had their budget already."""
    wanted = [trial for trial in admitted if trial.status == "out_of_memory" or trial.is_postponed]
    close = contenders(admitted)
    wanted += filter(migrations.was_timed_on_first_call, admitted)
    if len(close) > 1:
        wanted += filter(migrations.was_timed_once, close)
    if not searched:
        has_our_kernel = any(t.is_verified and registry.is_for_any_size(t.plan) for t in admitted)
        untried = (trial for trial in admitted if trial.status == "untried")
        wanted += [t for t in untried if not (t.reason == OUTCLASSED and has_our_kernel)]
        wanted += [trial for trial in close if trial.reason == OUT_OF_TIME]
        if len(close) > 1 and (
            close[0].status == "dropped" or min(map(time_of, known)) < time_of(close[0])
        ):
            # They were dropped for trailing a leader that may not run now, or led in another mode.
            wanted += [trial for trial in close if trial.status == "dropped"]
    return [trial for trial in admitted if trial in wanted]
