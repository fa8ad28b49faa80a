"""The decisions of a live program: the selector's, or those that a `TunedPlan` brings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch.fx import Node

from megapick.algorithms.compiled import between
from megapick.core import state
from megapick.core.algorithm import TORCH, Plan, Runner
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.state import Epoch
from megapick.core.trial import Limits
from megapick.errors import NotTunedError, OutsideGuardsError, suppress
from megapick.graph import ir
from megapick.graph.execution.decisions import Decisions, Meter, Winner
from megapick.graph.execution.lowering import plan_for_every_batch
from megapick.graph.planning import tuned_plan
from megapick.graph.planning.plan import GraphPlan
from megapick.runtime import registry
from megapick.runtime.prepared import Choice
from megapick.selection import by_rule, candidates, selector
from megapick.selection.profiler import Profile
from megapick.selection.rankings import Ranking
from megapick.selection.size_rule import SizeRule
from megapick.strategy import Strategy
from megapick.tuning.brief import FAR_BEHIND
from megapick.tuning.known_answer import compare_function
from megapick.tuning.verify import UnexpectedLayout


class _Account(NamedTuple):
    """Of the equal layers of a schedule, which run a borrowed ranking."""

    by_size: SizeRule
    ranking: Ranking
    plans: list[Plan]  # as the schedule has them
    layers: int
    share: float  # of the call's time, for each layer


def _charge(accounts: list[_Account], seconds: float) -> bool:
    for by_size, ranking, _, layers, share in accounts:
        by_size.charge(ranking, seconds * share, layers)
    has_new_plans = any(account.ranking.plans is not account.plans for account in accounts)
    return has_new_plans or accounts[0].by_size.is_outdated


class Selecting(Decisions):
    def __init__(
        self, plan: GraphPlan, epoch: Epoch, limits: Limits, given: dict[str, Winner], why: str
    ) -> None:
        """`why` is for the reports of the given winners."""
        self.limits = limits
        self.kinds_in_c = between.allowed_kinds(limits) if plan.compiles else frozenset()
        self._plan, self._epoch, self._given, self._why = plan, epoch, given, why
        self._decided: dict[Any, tuple[Choice, Winner]] = {}  # repeated blocks ask the same
        self.choices: dict[str, Choice] = {}
        self.winners: dict[str, Winner] = {}

    def winner(self, node: Node, problem: Problem) -> Winner:
        name, layer = ir.key_of(node), ir.layer_of(node)
        given = self._given.get(name)
        operands = (given and given.operands) or self._plan.operands.get(name)
        if operands and list(map(bool, operands)) == list(map(bool, problem.operands)):
            problem = sizes.like(problem, list(operands))
        is_as_in_eager = not layer or layer.is_channels_last_in_eager == bool(
            ir.info(node).channels_last
        )
        if (key := (problem, given, is_as_in_eager)) not in self._decided:
            choice = self._choice(problem, given)
            lost = (t for t in choice.report.trials if t.is_disqualified or t.reason == FAR_BEHIND)
            refused = given.refused if given else frozenset(t.plan[0].source for t in lost)
            is_checked = not self.limits.batch_invariant and (is_as_in_eager or _is_sound(choice))
            self._decided[key] = (
                choice,
                Winner(choice.plan, refused, problem.operands if is_checked else None),
            )
        self.choices[name], self.winners[name] = self._decided[key]
        return self.winners[name]

    def _choice(self, problem: Problem, given: Winner | None) -> Choice:
        if given:
            return tuned_plan.choice_of(problem, given.plan, self.limits, self._why)
        if not self.limits.batch_invariant:
            return selector.select(problem, self._epoch, self.limits.mode)
        trial = candidates.torch_trial(problem)
        if registry.is_for_any_size(plan := plan_for_every_batch(problem, self.limits)):
            with suppress(registry.CannotRebuild):
                trial = registry.trial_of(problem, plan)
        return Choice(problem, trial.plan, True, "the same for every batch", (replace(trial),))

    def plans(self, problem: Problem, tuned: Problem, winner: Winner) -> list[Plan]:
        """By the rule for sizes. No request waits for a far size, so it borrows at any distance."""
        own = super().plans(problem, tuned, winner)
        if not (by_size := self._size_rule(problem)):
            return own
        ranking = by_size.ranking() or by_size.borrow(math.inf) or Ranking(own, "", is_timed=False)
        return by_size.adopt(ranking).plans

    def meter(self, problems: Mapping[Problem, int]) -> Meter | None:
        total = sum(sizes.work(problem) * count for problem, count in problems.items())
        accounts = [
            _Account(by_size, ranking, ranking.plans, count, sizes.work(problem) / total)
            for problem, count in problems.items()
            if (by_size := self._size_rule(problem))
            and (ranking := by_size.ranking())
            and not ranking.is_timed
        ]
        return partial(_charge, accounts) if accounts else None

    def _size_rule(self, problem: Problem) -> SizeRule | None:
        """None where the program keeps to its own winners: under REPRODUCIBLE they are its pins."""
        epoch, limits = state.current, self.limits
        if Strategy.PROFILE not in epoch.strategy or limits != epoch.limits(False):
            return None
        return SizeRule(Profile(problem, limits, epoch.settings), epoch)

    def runner(self, problem: Problem) -> Runner:
        try:
            return selector.select(problem, self._epoch).run
        except NotTunedError as error:  # the model may find its own layers tuned
            raise OutsideGuardsError(str(error)) from None

    def verify_between(
        self,
        kernel: Runner,
        by_torch: Callable[..., Any],
        operands: Sequence[Any],
        places: list[int],
    ) -> str | None:
        return compare_function(kernel, by_torch, operands, places).complaint


def _is_sound(choice: Choice) -> bool:
    """The selector takes torch's operator on trust, which holds only in eager's layout."""
    problem = choice.problem
    if not problem.is_conv or choice.plan[0].name != TORCH:
        return True
    if any(trial.is_torch and trial.keeps_windows for trial in choice.report.trials):
        return True
    with suppress(UnexpectedLayout):
        return by_rule.verified(problem, candidates.torch_trial(problem)).is_verified
    return False
