"""Changing shapes: a layer's later sizes run what won at a nearby one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from megapick import by_rule, heuristic, registry, state
from megapick.choice import Choice
from megapick.errors import logger
from megapick.operators import sizes
from megapick.problem import Problem
from megapick.settings import Settings
from megapick.state import State
from megapick.trial import Limits, Trial
from megapick.tuning import ranking, spot_check
from megapick.tuning.isolation import isolated

_MOST_LENDERS = 64  # for one layer
_CALLS_IN_A_SEARCH = 100
_USUAL_SEARCH_SECONDS = 1.0
_DOUBT = 0.02  # added to a time's noise, since it was measured at another size


class Lender(NamedTuple):
    choice: Choice
    search_seconds: float  # 0 if it came from the store

    @property
    def is_in_use(self) -> bool:
        return self.choice.calls > 1


def offer(choice: Choice, epoch: State, search_seconds: float = 0.0) -> Choice:
    """Let other sizes borrow from a choice, if it rests on timings."""
    problem = choice.problem
    if choice.report.seconds and problem.weights != "fixed":
        for layer, _ in sizes.layers_of(problem):
            known = state.remember(epoch.layers, layer, {})
            known.pop(problem, None)
            state.remember(known, problem, Lender(choice, search_seconds), _MOST_LENDERS)
    return choice


def lenders(problem: Problem, epoch: State) -> tuple[list[Lender], bool]:
    """The layer's tuned sizes, nearest first, and whether they are as many as it is due."""
    found: dict[Problem, Lender] = {}
    for layer, factor in sizes.layers_of(problem):
        known = epoch.layers.get(layer, {})
        has_enough = len(known) >= factor * epoch.settings.tuned_sizes
        if factor == 1 or has_enough:
            found |= known
        if has_enough:
            break
    nearest = sorted(found, key=lambda other: sizes.distance(problem, other))
    return [found[other] for other in nearest], has_enough


def lender_behind(choice: Choice) -> Lender | None:
    if isinstance(choice, Loan) and choice.lender:
        return choice.lender
    return Lender(choice, 0.0) if choice.report.seconds else None


def borrow(problem: Problem, limits: Limits, nearest: list[Lender]) -> tuple[Lender | None, Choice]:
    """The nearest size's best algorithm that supports the problem and needs no compiler."""
    if nearest:
        lender = nearest[0].choice
        fit = [t for t in lender.report.trials if t.is_verified and not t.attributes.compiled]
        remaining = [replace(trial, noise=trial.noise + _DOUBT) for trial in fit]
        while best := ranking.winner(limits.admitted(remaining)):
            remaining.remove(best)
            try:
                plan = best.plan if best.is_torch else registry.lend(lender.problem, best.plan)
                trial = plan and registry.trial_of(problem, plan)
                if trial and limits.objection(trial) is None:
                    why = f"borrowed from {lender.problem}"
                    return nearest[0], Choice(
                        problem, trial.plan, limits.reproducible, why, (trial,)
                    )
            except Exception:
                logger.debug("%s cannot borrow %s", problem, best.name, exc_info=True)
    return None, by_rule.choose(problem, limits, "not tuned, and nothing could be borrowed")


def calls_to_repay(problem: Problem, nearest: list[Lender], settings: Settings) -> float:
    """How many calls take as long as a search would."""
    if not nearest:
        return math.inf
    other = nearest[0].choice
    seconds = (other.report.seconds or 0) * sizes.work(problem) / sizes.work(other.problem)
    search = max(lender.search_seconds for lender in nearest) or _USUAL_SEARCH_SECONDS
    # Whatever its size, a call has the overhead of the smallest.
    seconds = max(seconds, min(other.report.seconds or 1, 1e-5))
    return max(3, min(settings.time_budget, max(search, _CALLS_IN_A_SEARCH * seconds)) / seconds)


class Loan(Choice):
    """Runs another choice: checks its first call, and has it replaced after `calls` of them."""

    def __init__(
        self,
        choice: Choice,
        lender: Lender | None,
        keep: Callable[[Choice], Choice] | None,
        calls: float = math.inf,
        replacement: Callable[[], Choice | None] = lambda: None,
    ) -> None:
        self.problem, self.reproducible = choice.problem, choice.reproducible
        self.is_torch = False  # or the proxy would pass it by, and no call would be counted
        self.calls = 0
        self.lender = lender
        self._keep, self._due, self._replacement = keep, calls, replacement
        self._adopt(choice)

    def _adopt(self, choice: Choice) -> None:
        self._choice, self.plan, self.report = choice, choice.plan, choice.report

    def run(self, *operands: torch.Tensor | None) -> torch.Tensor:
        self.calls += 1
        if (self._keep or self.calls > self._due) and not self.problem.device.is_capturing():
            if keep := self._keep:
                return self._first_run(keep, operands)
            self._due = math.inf
            try:
                self._adopt(self._replacement() or self._choice)
            except Warning:  # raised at the user's wish
                raise
            except Exception:
                logger.info("tuning %s failed", self.problem, exc_info=True)
        return self._choice.run(*operands)

    def _first_run(
        self, keep: Callable[[Choice], Choice], operands: tuple[torch.Tensor | None, ...]
    ) -> torch.Tensor:
        first = choice = self._choice
        output = first.run(*operands)
        if self.lender and not first.is_torch:
            trial = self._checked(first.report.trials[0], operands, output)
            if not trial.is_verified:
                why = f"{trial.name} was borrowed, but is {trial.status} at this size"
                plan = heuristic.torch_trial(self.problem).plan
                choice = Choice(self.problem, plan, self.reproducible, why, (trial,))
        self._adopt(keep(choice))
        self._keep = None
        return output if self._choice is first else self._choice.run(*operands)

    def _checked(
        self, trial: Trial, operands: tuple[torch.Tensor | None, ...], output: torch.Tensor
    ) -> Trial:
        with isolated(self.problem.device):
            if spot_check.agrees_with_torch(
                self.problem, operands, output, trial.attributes.transform
            ):
                return replace(trial, status="ok")
        # The data may be to blame, so the full verification decides.
        return by_rule.verified(self.problem, trial)
