"""Changing shapes: a size that was not tuned runs at once, on the ranking of its class."""

import contextlib
import math
import time
from collections.abc import Iterator

import torch

from megapick.algorithms.rules import is_cliff
from megapick.core import state
from megapick.core.algorithm import TORCH
from megapick.core.device import FetchedFlag
from megapick.core.operators import sizes, torch_runner
from megapick.core.operators.sizes import SizeClass
from megapick.core.state import Epoch, counters
from megapick.core.trial import Limits
from megapick.errors import reraise_if_fatal, summarise, suppress, warn_once
from megapick.report import Report
from megapick.runtime import prepared, registry
from megapick.runtime.prepared import Choice
from megapick.selection import by_rule, candidates, size_classes, tuned_sizes, winner
from megapick.selection.profiler import Profile
from megapick.selection.size_classes import Ranking
from megapick.selection.tuned_sizes import TunedSize
from megapick.tuning import spot_check
from megapick.tuning.isolation import plain_modes
from megapick.tuning.verify import after_exception

Operands = tuple[torch.Tensor | None, ...]

_CALLS_IN_A_SEARCH = 100
_USUAL_SEARCH_SECONDS = 1.0
_USE_PER_SEARCH = 5  # a class earns a search by running so many times as long
_PAUSE_PER_SEARCH = 10  # and the process then pauses, so that one request does not get many

_NEXT_SEARCH = state.Slot(lambda: -math.inf)  # the earliest time at which one may be bought

# By class of sizes and limits: what the sizes that were not tuned run.
_RANKINGS = state.Slot(dict[tuple[SizeClass, Limits], Ranking])


def at_once(profile: Profile, epoch: Epoch) -> Choice | None:
    """What most new sizes come to, by the shortest way: the leader of their class, resized."""
    problem, limits = profile.problem, profile.limits
    if problem.in_graph or limits.workspace_limit is not None or epoch.settings.shared_batch_size:
        return None
    ranking = epoch.caches[_RANKINGS].get((sizes.class_of(problem), limits))
    if not (ranking and ranking.leader) or profile.store.has(problem):
        return None
    choice = ranking.leader.resized(problem)
    return choice and _provisional(choice, profile, ranking, epoch)


def of_its_class(profile: Profile, epoch: Epoch) -> Choice | None:
    if profile.problem.in_graph:
        return None
    key = (sizes.class_of(profile.problem), profile.limits)
    if ranking := epoch.caches[_RANKINGS].get(key):
        return _choice(profile, ranking, epoch)
    if ranking := size_classes.load(profile):
        counters.store_hits += 1
        return _adopt(profile, ranking, epoch)
    return None


def of_nearest(profile: Profile, nearest: list[TunedSize], epoch: Epoch) -> Choice | None:
    """Give the class a ranking: from the nearest tuned size, or else from the nearest class.

    None if it needs a search of its own.
    """
    problem, limits = profile.problem, profile.limits
    if nearest:
        sure = [tuned for tuned in nearest if not tuned.choice.doubt]
        if limits.reproducible and not sure:
            return winner.sticky_fallback(profile, winner.UNSTORED)
        tuned = (sure or nearest)[0].choice
        ranking = tuned_sizes.ranking_for(problem, limits, tuned)
        if not is_cliff(tuned.problem):
            _put_cure_before_torch(profile, ranking)
        is_far = tuned_sizes.is_far(problem, tuned.problem)
        if is_far and problem.device.kind == "cpu" and _first_fitting(profile, ranking).is_torch:
            return None  # what lost to torch on so small a size may win many times over
        if not (sure and ranking.plans):
            return _choice(profile, ranking, epoch)
    elif not problem.in_graph and (other := _nearest_ranking(profile, epoch)):
        ranking = Ranking(other.plans, "reused from another class of sizes", False)
        _put_cure_before_torch(profile, ranking)
    else:
        return None
    standing = size_classes.save(profile, ranking)
    if standing is None and limits.reproducible:
        return winner.sticky_fallback(profile, winner.UNSTORED)
    return _adopt(profile, standing or ranking, epoch)


def of_shared_batch(profile: Profile, shared: Choice, epoch: Epoch) -> Choice | None:
    """Reuse the choice that was tuned at `shared_batch_size`. It is final, so no class is kept."""
    problem, limits = profile.problem, profile.limits
    if limits.reproducible and shared.doubt:
        return winner.sticky_fallback(profile, winner.UNSTORED)
    if shared.report.seconds:
        ranking = tuned_sizes.ranking_for(problem, limits, shared, is_rescaled=False)
    elif shared.is_provisional:  # it reuses another size itself
        plans = [shared.plan, candidates.torch_trial(problem).plan]
        ranking = Ranking(plans, f"reused from {shared.problem}", True)
    else:
        return None
    ranking.is_timed = True
    return _choice(profile, ranking, epoch, pins_itself=limits.reproducible)


def _put_cure_before_torch(profile: Profile, ranking: Ranking) -> None:
    if is_cliff(profile.problem):
        cure = candidates.by_rule(profile.problem, profile.limits).plan
        plans = [plan for plan in ranking.plans if plan[0].name != TORCH]
        ranking.plans = list(dict.fromkeys([*plans, cure, *ranking.plans]))


def _nearest_ranking(profile: Profile, epoch: Epoch) -> Ranking | None:
    own = sizes.class_of(profile.problem)
    apart = {
        sum(abs(a - b) for a, b in zip(own.octaves, other.octaves, strict=True)): ranking
        for (other, limits), ranking in epoch.caches[_RANKINGS].items()
        if own.weight and other._replace(octaves=own.octaves) == own and limits == profile.limits
    }
    return apart[min(apart)] if apart else None


def _adopt(profile: Profile, ranking: Ranking, epoch: Epoch) -> Choice:
    key = (sizes.class_of(profile.problem), profile.limits)
    ranking = state.remember(epoch.caches[_RANKINGS], key, ranking)
    if profile.limits.reproducible:
        profile.reload()  # this size may have been pinned just before its class
        if profile.pinned() and (own := winner.stored(profile, accepts_unfinished=True)):
            return own
    return _choice(profile, ranking, epoch)


def _choice(profile: Profile, ranking: Ranking, epoch: Epoch, pins_itself: bool = False) -> Choice:
    choice = _first_fitting(profile, ranking)
    if choice.is_too_short and pins_itself:
        return winner.pinned(profile, choice, is_alike_everywhere=True)
    is_resizable = choice.is_torch or registry.is_for_any_size(choice.plan)
    if is_resizable and ranking.plans[:1] == [choice.plan]:
        ranking.leader = choice
    return _provisional(choice, profile, ranking, epoch, pins_itself)


def _provisional(
    choice: Choice, profile: Profile, ranking: Ranking, epoch: Epoch, pins_itself: bool = False
) -> Choice:
    is_final = ranking.is_timed or profile.limits.reproducible
    if pins_itself or not is_final or _needs_check(choice):
        choice = ReusedChoice(choice, profile, ranking, epoch, pins_itself)
    choice.is_provisional = True
    return choice


def _first_fitting(profile: Profile, ranking: Ranking) -> Choice:
    problem, limits = profile.problem, profile.limits
    try:
        for trial in size_classes.fitting(profile, ranking):
            with suppress(Exception):  # as when cuDNN has no such engine for this size
                choice = Choice(problem, trial.plan, limits.reproducible, ranking.why, (trial,))
                choice.avoids_cliff = not choice.is_torch and is_cliff(problem)
                return choice
    except registry.CannotRebuild as error:
        profile.store.warn(f"cannot rebuild the choice for {problem}: {error}")
        return winner.sticky_fallback(profile, winner.UNSTORED)
    return by_rule.choose(problem, limits, "not tuned, and nothing could be reused")


def _needs_check(choice: Choice) -> bool:
    if choice.is_torch or registry.is_for_any_size(choice.plan):
        return False
    return not any(t.plan == choice.plan and t.is_verified for t in choice.report.trials)


class ReusedChoice(Choice):
    """Runs another choice. It checks that before its first call, and counts its class's time."""

    def __init__(
        self, choice: Choice, profile: Profile, ranking: Ranking, epoch: Epoch, pins_itself: bool
    ) -> None:
        self.problem, self.reproducible = choice.problem, choice.reproducible
        self.is_torch = False  # or the proxy would pass it by
        self._profile, self._ranking, self._epoch = profile, ranking, epoch
        self._pins_itself, self._plans = pins_itself, ranking.plans
        self._is_checked = not (pins_itself or _needs_check(choice))
        self._check: _SpotCheck | None = None  # that a GPU is still working on
        if ranking.price is None:
            ranking.price = self._price_of_search(ranking.seconds)
        self._run_instead(choice)

    def _run_instead(self, choice: Choice) -> None:
        self._choice, self.plan, self.saving = choice, choice.plan, choice.saving

    @property
    def report(self) -> Report:  # type: ignore[override]
        return self._choice.report

    def _price_of_search(self, call_seconds: float) -> float:
        nearest, _ = tuned_sizes.near(self.problem, self._epoch)
        search = max((one.search_seconds for one in nearest), default=0) or _USUAL_SEARCH_SECONDS
        expected = max(search, _CALLS_IN_A_SEARCH * call_seconds)
        return _USE_PER_SEARCH * min(expected, self._profile.settings.time_budget)

    def _is_search_due(self) -> bool:
        ranking = self._ranking
        if self.reproducible or ranking.is_timed or ranking.used_seconds < (ranking.price or 0):
            return False
        settings = self._epoch.settings
        may_tune = settings.on_miss == "tune" and not settings.record
        return may_tune and time.monotonic() >= state.process[_NEXT_SEARCH]

    def _needs_review(self) -> bool:
        is_outdated = self._ranking.plans is not self._plans
        return not self._is_checked or bool(self._check) or is_outdated or self._is_search_due()

    def run(self, *operands: torch.Tensor | None) -> torch.Tensor:
        ranking = self._ranking
        if self._needs_review():
            if not self.problem.device.is_capturing():
                self._review(operands)
            if not self._is_checked:
                return torch_runner(self.problem)(*operands)
        start = time.perf_counter()
        output = self._choice.run(*operands)
        # The clock sees only the launch of a GPU's kernel.
        ranking.used_seconds += max(time.perf_counter() - start, ranking.seconds)
        return output

    def run_with_sums(self, *operands: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        if self._needs_review() and not self.problem.device.is_capturing():
            self._review(operands)
        if not self._is_checked:
            return None
        start = time.perf_counter()
        both = self._choice.run_with_sums(*operands)
        self._ranking.used_seconds += time.perf_counter() - start
        return both

    def _review(self, operands: Operands) -> None:
        profile, ranking = self._profile, self._ranking
        with state.tuning_lock:
            try:
                with profile.recording_crashes():
                    if self._is_checked and self._is_search_due():
                        self._buy_search()
                    elif ranking.plans is not self._plans:
                        self._consider(_first_fitting(profile, ranking), operands)
                    elif not (self._is_checked or self._check):
                        self._consider(self._choice, operands)
                    # Under REPRODUCIBLE, which call gets which bits may not depend on timing.
                    if self._check and (self.reproducible or self._check.is_over()):
                        self._accept(self._check.survivor())
            except Exception as error:
                reraise_if_fatal(error)
                self.problem.device.raise_if_lost()
                why = f"choosing raised {summarise(error)}"
                warn_once("choosing", f"torch answers {self.problem}, because {why}")
                self._run_instead(_torch_choice(self, why))
                self._is_checked, self._check = True, None
            self._plans = ranking.plans

    def _consider(self, choice: Choice, operands: Operands) -> None:
        if _needs_check(choice):
            self._check = _SpotCheck(choice, operands)
        else:
            self._accept(choice)

    def _accept(self, choice: Choice) -> None:
        if self._pins_itself:
            choice = winner.pinned(self._profile, choice, is_alike_everywhere=True)
        self._run_instead(choice)
        self._is_checked, self._check = True, None

    def _buy_search(self) -> None:
        ranking, limits, start = self._ranking, self._profile.limits, time.monotonic()
        ranking.is_timed = True
        if not winner.has_time_left(self._epoch.settings):
            return
        profile = Profile(self.problem, limits, self._epoch.settings)
        choice = tuned_sizes.tune(profile, self._epoch)
        self._run_instead(choice)
        self._check = None
        if plans := tuned_sizes.ranking_for(self.problem, limits, choice).plans:
            ranking.plans, ranking.why, ranking.leader = plans, f"reused from {self.problem}", None
            if not choice.doubt:
                size_classes.save(profile, ranking)
        end = time.monotonic()
        state.process[_NEXT_SEARCH] = end + _PAUSE_PER_SEARCH * (end - start)


class _SpotCheck:
    """Of a reused choice at a new size. A GPU works on it while the caller goes on."""

    def __init__(self, choice: Choice, operands: Operands) -> None:
        problem = choice.problem
        self._choice = choice
        self._trial = next(trial for trial in choice.report.trials if trial.plan == choice.plan)
        self._agrees: FetchedFlag | None = None
        with plain_modes(problem.device), self._failing_on_error():
            # Not by `choice.run`, which lets torch answer for an algorithm that fails.
            run = prepared.build(problem, choice.plan)
            agrees = spot_check.agrees_with_torch(problem, self._trial, run, operands)
            self._agrees = problem.device.fetch(agrees)

    @contextlib.contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reraise_if_fatal(error)
            self._agrees = None
            after_exception(self._choice.problem, self._trial, error)

    def is_over(self) -> bool:
        with self._failing_on_error():
            return self._agrees is None or self._agrees.is_ready()
        return True

    def survivor(self) -> Choice:
        """The choice if it is right at this size, or else torch. In doubt, float64 decides."""
        with self._failing_on_error():
            if self._agrees and self._agrees.wait():
                return self._choice
        trial = by_rule.verified(self._choice.problem, self._trial)
        why = f"{trial.name} was reused, but at this size is {trial.status}: {trial.reason}"
        return self._choice if trial.is_verified else _torch_choice(self._choice, why)


def _torch_choice(instead_of: Choice, why: str) -> Choice:
    trial = candidates.torch_trial(instead_of.problem)
    return Choice(instead_of.problem, trial.plan, instead_of.reproducible, why, (trial,))
