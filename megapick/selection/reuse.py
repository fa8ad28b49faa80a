"""Changing shapes: a layer's later sizes run what won at a nearby one."""

import math
import time
from dataclasses import replace
from typing import NamedTuple

import torch

from megapick.algorithms.rules import is_cliff
from megapick.core import state
from megapick.core.operators import sizes, torch_runner
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.state import Epoch
from megapick.core.trial import Limits, Trial
from megapick.errors import logger, reraise_if_fatal, summarise, warn_once
from megapick.runtime import prepared, registry
from megapick.runtime.prepared import TOO_SHORT, Choice
from megapick.selection import by_rule, candidates, winner
from megapick.selection.profiler import Profile
from megapick.tuning import ranking, spot_check
from megapick.tuning.isolation import isolated
from megapick.tuning.verify import after_exception

Operands = tuple[torch.Tensor | None, ...]

_CALLS_IN_USE = 2

_MOST_TUNED_SIZES = 64  # for one layer
_CALLS_IN_A_SEARCH = 100
_USUAL_SEARCH_SECONDS = 1.0
_ROUNDS_WHILE_CHANGING = 3
_DOUBT = 0.02  # added to a time's noise, since it was measured at another size


class TunedSize(NamedTuple):
    choice: Choice
    search_seconds: float  # 0 if it came from the store

    @property
    def is_in_use(self) -> bool:
        return self.choice.calls >= _CALLS_IN_USE


def offer(choice: Choice, epoch: Epoch, search_seconds: float = 0.0) -> Choice:
    """Let other sizes reuse a choice, if it rests on timings."""
    problem = choice.problem
    if choice.report.seconds and not problem.in_graph:
        for layer, _ in sizes.layers_of(problem):
            known = state.remember(epoch.tuned_sizes, layer, {})
            known.pop(problem, None)
            state.remember(known, problem, TunedSize(choice, search_seconds), _MOST_TUNED_SIZES)
    return choice


def tuned_and_offered(profile: Profile, epoch: Epoch) -> Choice:
    start = time.perf_counter()
    return offer(winner.tuned(profile), epoch, time.perf_counter() - start)


def tuned_briefly(profile: Profile, epoch: Epoch) -> Choice:
    """No earlier size came a second time, so this one gets a brief search that compiles nothing."""
    problem, limits, settings = profile.problem, profile.limits, epoch.settings
    if limits.op_compile:
        return tuned_and_offered(profile, epoch)
    brief = replace(settings, timed_runs=min(settings.timed_runs, _ROUNDS_WHILE_CHANGING))
    choice = tuned_and_offered(Profile(problem, replace(limits, op_compile=False), brief), epoch)
    if limits.reproducible and choice.doubt:
        return winner.sticky_fallback(profile, winner.UNSTORED)
    if limits.reproducible:
        return winner.pinned(profile, choice)
    if limits.op_compile is False:
        return choice
    calls = _calls_until_retuning(problem, tuned_sizes(problem, epoch)[0], settings)
    return ReusedChoice(choice, profile, epoch, calls)


def reused(profile: Profile, nearest: list[TunedSize], epoch: Epoch, is_for_good: bool) -> Choice:
    problem, limits = profile.problem, profile.limits
    if not nearest:
        return winner.sticky_fallback(profile, "total_time_budget is spent")
    if limits.reproducible and not (nearest := [one for one in nearest if not one.choice.doubt]):
        return winner.sticky_fallback(profile, winner.UNSTORED)
    unfit = {registry.family_of(t.plan) for t in profile.entry.trials.values() if t.is_disqualified}
    tuned, choice = _nearest_choice(problem, limits, nearest, unfit)
    if choice.is_too_short:
        return winner.pinned(profile, choice, is_for_good) if limits.reproducible else choice
    is_final = limits.reproducible or is_for_good
    calls = math.inf if is_final else _calls_until_retuning(problem, nearest, epoch.settings)
    return ReusedChoice(choice, profile, epoch, calls, tuned, is_for_good, needs_review=True)


def tuned_sizes(problem: Problem, epoch: Epoch) -> tuple[list[TunedSize], bool]:
    """The layer's tuned sizes, nearest first, and whether they are as many as it is due."""
    found: dict[Problem, TunedSize] = {}
    has_enough = False
    for layer, factor in [] if problem.in_graph else sizes.layers_of(problem):
        known = epoch.tuned_sizes.get(layer, {})
        has_enough = len(known) >= factor * epoch.settings.tuned_sizes
        if factor == 1 or has_enough:
            found |= known
        if has_enough:
            break
    nearest = sorted(found, key=lambda other: sizes.distance(problem, other))
    return [found[other] for other in nearest], has_enough


def tuned_size_behind(choice: Choice) -> TunedSize | None:
    if isinstance(choice, ReusedChoice) and choice.tuned:
        return choice.tuned
    return TunedSize(choice, 0.0) if choice.report.seconds else None


def _nearest_choice(
    problem: Problem, limits: Limits, nearest: list[TunedSize], unfit: set[tuple[str, ...]]
) -> tuple[TunedSize | None, Choice]:
    """The nearest size's best algorithm that supports the problem and is built for no one shape."""
    if nearest:
        tuned = nearest[0].choice
        fit = [t for t in tuned.report.trials if t.is_verified and not t.attributes.shape_specific]
        scale = sizes.work(problem) / sizes.work(tuned.problem)
        remaining = [
            limits.mode.priced(_at_another_size(trial, scale))
            for trial in fit
            if not unfit or registry.family_of(trial.plan) not in unfit
        ]
        baseline = next((trial for trial in limits.admitted(remaining) if trial.is_torch), None)
        if baseline and ranking.is_too_short(baseline, limits.mode):
            why = f"too short to make up for a launch from Python, going by {tuned.problem}"
            return None, Choice(problem, TOO_SHORT, limits.reproducible, why)
        while best := ranking.winner(limits.admitted(remaining)):
            remaining.remove(best)
            try:
                plan = (
                    best.plan
                    if best.is_torch
                    else registry.for_other_sizes(tuned.problem, best.plan)
                )
                trial = plan and registry.trial_of(problem, plan)
                if trial and limits.objection(trial) is None:
                    why = f"reused from {tuned.problem}"
                    choice = Choice(problem, trial.plan, limits.reproducible, why, (trial,))
                    choice.avoids_cliff = is_cliff(problem)
                    return nearest[0], choice
            except Exception as error:
                reraise_if_fatal(error)
                logger.debug("%s cannot reuse %s", problem, best.name, exc_info=True)
    return None, by_rule.choose(problem, limits, "not tuned, and nothing could be reused")


def _at_another_size(trial: Trial, scale: float) -> Trial:
    """A GPU's kernels grow with the size, and the host's time does not."""
    trial = replace(trial, noise=trial.noise + _DOUBT)
    if trial.kernel_seconds is None:
        return trial
    seconds = trial.kernel_seconds * scale
    return replace(trial, seconds=seconds, loop_seconds=seconds, kernel_seconds=seconds)


def _calls_until_retuning(problem: Problem, nearest: list[TunedSize], settings: Settings) -> float:
    """How many calls take as long as a search would."""
    if not nearest:
        return math.inf
    other = nearest[0].choice
    seconds = (other.report.seconds or 0) * sizes.work(problem) / sizes.work(other.problem)
    search = max(tuned.search_seconds for tuned in nearest) or _USUAL_SEARCH_SECONDS
    # Whatever its size, a call has the overhead of the smallest.
    seconds = max(seconds, min(other.report.seconds or 1, 1e-5))
    return max(3, min(settings.time_budget, max(search, _CALLS_IN_A_SEARCH * seconds)) / seconds)


class ReusedChoice(Choice):
    """Runs another choice: checks it before its first call, and is tuned itself after `calls`."""

    def __init__(
        self,
        choice: Choice,
        profile: Profile,
        epoch: Epoch,
        calls: float,
        tuned: TunedSize | None = None,
        is_for_good: bool = False,
        needs_review: bool = False,
    ) -> None:
        self.problem, self.reproducible = choice.problem, choice.reproducible
        self.is_torch = False  # or the proxy would pass it by, and it would never be reviewed
        self.calls = 0
        self.tuned = tuned
        self._profile, self._epoch, self._due = profile, epoch, calls
        self._is_for_good, self._needs_review = is_for_good, needs_review
        self._adopt(choice)

    def _adopt(self, choice: Choice) -> None:
        self._choice, self.plan, self.report = choice, choice.plan, choice.report

    def run(self, *operands: torch.Tensor | None) -> torch.Tensor:
        self.calls += 1
        if self._needs_review or self.calls > self._due:
            if not self.problem.device.is_capturing():
                self._review(operands)
            elif self._needs_review:
                return torch_runner(self.problem)(*operands)
        return self._choice.run(*operands)

    def _review(self, operands: Operands) -> None:
        profile, settings, choice = self._profile, self._epoch.settings, self._choice
        with state.tuning_lock:
            try:
                if self._needs_review:
                    with profile.recording_crashes():
                        choice = _checked(choice, operands) if self.tuned else choice
                    if profile.limits.reproducible:
                        choice = winner.pinned(profile, choice, self._is_for_good)
                    self._adopt(choice)
                elif self.calls > self._due:
                    self._due = math.inf
                    if winner.has_time_left(settings):
                        afresh = Profile(self.problem, profile.limits, settings)
                        self._adopt(tuned_and_offered(afresh, self._epoch))
            except Exception as error:
                reraise_if_fatal(error)
                self.problem.device.raise_if_lost()
                why = f"choosing raised {summarise(error)}"
                warn_once("choosing", f"torch answers {self.problem}, because {why}")
                self._adopt(_torchs(self, why))
            self._needs_review = False


def _checked(choice: Choice, operands: Operands) -> Choice:
    """A reused choice if it is right at this size, and otherwise torch."""
    if choice.is_torch:
        return choice
    problem, (trial,) = choice.problem, choice.report.trials
    with isolated(problem.device):
        try:
            # Not by `choice.run`, which lets torch answer for an algorithm that fails.
            run = prepared.build(problem, trial.plan)
            agrees = spot_check.agrees_with_torch(
                problem, run, operands, trial.attributes.transform
            )
            problem.device.synchronize()
            if agrees:
                return choice
        except Exception as error:
            reraise_if_fatal(error)
            after_exception(problem, trial, error)
    trial = by_rule.verified(problem, trial)
    why = f"{trial.name} was reused, but at this size is {trial.status}: {trial.reason}"
    return choice if trial.is_verified else _torchs(choice, why)


def _torchs(instead_of: Choice, why: str) -> Choice:
    trial = candidates.torch_trial(instead_of.problem)
    return Choice(instead_of.problem, trial.plan, instead_of.reproducible, why, (trial,))
