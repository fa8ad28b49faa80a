"""A plan with its winners, as it outlasts a change of weights, and travels in a pickle."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from megapick.core.algorithm import Plan
from megapick.core.problem import Problem
from megapick.core.trial import Limits
from megapick.errors import reraise_if_fatal, summarise
from megapick.graph.execution.decisions import Winner
from megapick.graph.planning.plan import GraphPlan, Subject
from megapick.runtime import registry
from megapick.runtime.prepared import Choice
from megapick.selection import by_rule
from megapick.store.files import differences

WHY = "saved with the model"


class DoesNotApply(Exception):
    """What was saved is for another machine, model or settings."""


class TunedPlan(NamedTuple):
    made_for: dict[str, Any]
    plan: GraphPlan
    winners: dict[str, Winner]  # by the key of their node
    lengths: tuple[int, ...] = ()  # of the inputs that it was tuned on
    outline: str | None = None  # the digest of its graph without sizes, if its pickle has one

    def is_for(self, outline: Subject, keys: set[str]) -> bool:
        if self.outline is None:
            return keys.issuperset(self.winners)
        return self.outline == outline.as_data()["digest"]

    def why_unlike(self, subject: Subject) -> str:
        """The thread count does not count: the kernels divide their work anew."""
        own = {k: v for k, v in self.made_for.items() if k not in ("graph", "threads")}
        return "; ".join(differences(own, conditions_of(subject)))


def conditions_of(subject: Subject) -> dict[str, Any]:
    flags = {k: v for k, v in subject.as_data()["switches"].items() if k != "threads"}
    return subject.device.fingerprint() | flags


def distance(lengths: Sequence[int], others: Sequence[int]) -> float:
    """Between the sizes of two calls, in octaves."""
    return sum(abs(math.log2((a or 1) / (b or 1))) for a, b in zip(lengths, others, strict=False))


def choice_of(problem: Problem, winner: Plan, limits: Limits, why: str) -> Choice:
    try:
        trial = registry.trial_of(problem, registry.successor(winner))
        if not trial.is_torch and (objection := limits.objection(trial)):
            raise registry.CannotRebuild(f"{trial.name} is ruled out: {objection}")
        # An earlier release's verifier let a transform spread NaNs.
        is_in_doubt = trial.plan != winner or trial.attributes.transform
        if is_in_doubt and not registry.is_for_any_size(trial.plan):
            trial = by_rule.verified(problem, trial)
            if not trial.is_verified:
                raise registry.CannotRebuild(f"{trial.name} is {trial.status}: {trial.reason}")
        return Choice(problem, trial.plan, limits.reproducible, why, (trial,))
    except Exception as error:
        reraise_if_fatal(error)
        raise DoesNotApply(summarise(error)) from error
