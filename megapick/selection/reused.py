"""An eager call at a size that was not tuned: the first plan of a ranking that fits it."""

import contextlib
import time
from collections.abc import Iterator

import torch

from megapick.algorithms.rules import is_slow_path
from megapick.core import state
from megapick.core.device import FetchedFlag
from megapick.core.operators import torch_runner
from megapick.core.trial import Trial
from megapick.errors import reraise_if_fatal, suppress
from megapick.report import Report
from megapick.runtime import prepared, registry
from megapick.runtime.prepared import Choice
from megapick.selection import by_rule, candidates, rankings, winner
from megapick.selection.profiler import Profile
from megapick.selection.rankings import Ranking
from megapick.selection.size_rule import SizeRule
from megapick.tuning import spot_check
from megapick.tuning.isolation import plain_modes
from megapick.tuning.verify import after_exception

Tensor = torch.Tensor
Operands = tuple[Tensor | None, ...]


def choice(by_size: SizeRule, ranking: Ranking) -> Choice:
    found = _checked_first(by_size.profile, ranking)
    if not (ranking.is_timed or by_size.profile.limits.reproducible):
        found = _Borrowed(found, by_size, ranking)
    found.is_provisional = True
    return found


def pinned_choice(by_size: SizeRule, ranking: Ranking) -> Choice:
    """Stored as this size's own. A pin runs with no further check, so it is verified in full."""
    found = _first_fitting(by_size.profile, ranking)
    if _needs_check(found):
        found = _verified(found)
    return winner.pinned(by_size.profile, found)


def _checked_first(profile: Profile, ranking: Ranking) -> Choice:
    found = _first_fitting(profile, ranking)
    return _Unchecked(found, profile) if _needs_check(found) else found


def _first_fitting(profile: Profile, ranking: Ranking) -> Choice:
    problem, limits = profile.problem, profile.limits
    # Where every request has a new size, preparing a kernel from nothing takes much of its time.
    may_resize = limits.workspace_limit is None and not profile.entry.trials
    if may_resize and ranking.leader and (resized := ranking.leader.resized(problem)):
        return resized
    try:
        for trial in rankings.fitting(profile, ranking):
            with suppress(Exception):  # as when cuDNN has no such engine for this size
                found = Choice(problem, trial.plan, limits.reproducible, ranking.why, (trial,))
                found.lead = ranking.leads.get(trial.plan[0].source)
                found.avoids_slow_path = not found.is_torch and is_slow_path(problem)
                if ranking.plans[0] == found.plan and not _needs_check(found):
                    ranking.leader = found
                return found
    except registry.CannotRebuild as error:
        profile.store.warn(f"cannot rebuild the choice for {problem}: {error}")
        return winner.sticky_fallback(profile, winner.UNSTORED)
    return by_rule.choose(problem, limits, "not tuned, and nothing could be reused")


def _needs_check(choice: Choice) -> bool:
    if choice.is_torch or registry.is_for_any_size(choice.plan):
        return False
    return not any(t.plan == choice.plan and t.is_verified for t in choice.report.trials)


class Wrapper(Choice):
    """Runs another choice, which it may replace, and watches its calls."""

    is_torch = False  # or the proxy would pass it by
    is_interim = True

    def __init__(self, inner: Choice) -> None:
        self.problem, self.reproducible = inner.problem, inner.reproducible
        self._run_instead(inner)

    def _run_instead(self, inner: Choice) -> None:
        self._inner, self.plan, self.saving = inner, inner.plan, inner.saving

    def _retire_for(self, final: Choice) -> None:
        """The proxy then goes straight to that one, or to torch if that has won."""
        self._run_instead(final)
        self.replaced_by = final

    @property
    def report(self) -> Report:  # type: ignore[override]
        return self._inner.report


class _Borrowed(Wrapper):
    """Charges its time to its class, and follows the class's new ranking once there is one."""

    def __init__(self, inner: Choice, by_size: SizeRule, ranking: Ranking) -> None:
        super().__init__(inner)
        self._by_size, self._ranking, self._plans = by_size, ranking, ranking.plans

    def run(self, *operands: Tensor | None) -> Tensor:
        start = time.perf_counter()
        output = self._inner.run(*operands)
        self._charge(time.perf_counter() - start)
        return output

    def run_with_sums(self, *operands: Tensor) -> tuple[Tensor, Tensor] | None:
        start = time.perf_counter()
        both = self._inner.run_with_sums(*operands)
        self._charge(time.perf_counter() - start)
        return both

    def _charge(self, seconds: float) -> None:
        ranking = self._ranking
        # The clock sees only the launch of a GPU's kernel.
        own = self._by_size.charge(ranking, max(seconds, ranking.seconds))
        if own or (ranking.plans is not self._plans and not self.problem.device.is_capturing()):
            self._plans = ranking.plans
            self._retire_for(own or _checked_first(self._by_size.profile, ranking))


class _Unchecked(Wrapper):
    """An algorithm that no test covers at every size. torch answers until it has been checked."""

    def __init__(self, inner: Choice, profile: Profile) -> None:
        super().__init__(inner)
        self._profile, self._is_checked = profile, False
        self._check: _SpotCheck | None = None  # that a GPU is still working on

    def run(self, *operands: Tensor | None) -> Tensor:
        if self._is_checked or self._review(operands):
            return self._inner.run(*operands)
        return torch_runner(self.problem)(*operands)

    def run_with_sums(self, *operands: Tensor) -> tuple[Tensor, Tensor] | None:
        is_checked = self._is_checked or self._review(operands)
        return self._inner.run_with_sums(*operands) if is_checked else None

    def _review(self, operands: Operands) -> bool:
        """Start the check, or look at its verdict. Returns whether there is one now."""
        if self.problem.device.is_capturing():
            return False
        with state.tuning_lock:
            if not self._is_checked and (survivor := self._survivor(operands)):
                self._retire_for(survivor)
                self._is_checked, self._check = True, None
        return self._is_checked

    def _survivor(self, operands: Operands) -> Choice | None:
        try:
            with self._profile.recording_crashes():
                self._check = self._check or _SpotCheck(self._inner, operands)
                # Under REPRODUCIBLE, which call gets which bits may not depend on timing.
                is_over = self.reproducible or self._check.is_over()
                return self._check.survivor() if is_over else None
        except Exception as error:
            reraise_if_fatal(error)
            return by_rule.after_failure(self.problem, self.reproducible, error)


class _SpotCheck:
    """Of a reused choice at a new size. A GPU works on it while the caller goes on."""

    def __init__(self, choice: Choice, operands: Operands) -> None:
        problem = choice.problem
        self._choice = choice
        self._trial = _trial_of(choice)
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
        return _verified(self._choice)


def _verified(choice: Choice) -> Choice:
    """The choice if float64 bears it out at this size, or else torch."""
    trial = by_rule.verified(choice.problem, _trial_of(choice))
    why = f"{trial.name} was reused, but at this size is {trial.status}: {trial.reason}"
    return choice if trial.is_verified else _torch_choice(choice, why)


def _trial_of(choice: Choice) -> Trial:
    return next(trial for trial in choice.report.trials if trial.plan == choice.plan)


def _torch_choice(instead_of: Choice, why: str) -> Choice:
    trial = candidates.torch_trial(instead_of.problem)
    return Choice(instead_of.problem, trial.plan, instead_of.reproducible, why, (trial,))
