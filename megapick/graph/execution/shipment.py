"""A plan with its winners, as a saved model carries them to a machine with no store."""

from typing import Any, NamedTuple

from megapick.core.algorithm import Plan
from megapick.core.problem import Problem
from megapick.core.trial import Limits
from megapick.errors import reraise_if_fatal, summarise
from megapick.graph.planning.plan import GraphPlan, Subject
from megapick.runtime import registry
from megapick.runtime.prepared import Choice
from megapick.selection import by_rule
from megapick.store.files import differences
from megapick.tuning.brief import FAR_BEHIND

WHY = "saved with the model"


class DoesNotApply(Exception):
    """What was saved is for another machine, model or settings."""


class Winner(NamedTuple):
    plan: Plan
    refused: frozenset[str]  # the sources that failed or fell far behind, and serve no other shape

    @classmethod
    def of(cls, choice: Choice) -> "Winner":
        lost = (t for t in choice.report.trials if t.is_disqualified or t.reason == FAR_BEHIND)
        return cls(choice.plan, frozenset(trial.plan[0].source for trial in lost))


class Shipment(NamedTuple):
    made_for: dict[str, Any]
    plan: GraphPlan
    winners: dict[str, Winner]  # by the key of their node

    def check(self, subject: Subject) -> None:
        if unlike := differences(self.made_for, conditions_of(subject)):
            raise DoesNotApply("it was made for " + "; ".join(unlike))


def conditions_of(subject: Subject) -> dict[str, Any]:
    data = subject.as_data()
    return {**subject.device.fingerprint(), **data["switches"], "graph": data["digest"]}


def choice_of(problem: Problem, winner: Plan, limits: Limits) -> Choice:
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
        return Choice(problem, trial.plan, limits.reproducible, WHY, (trial,))
    except Exception as error:
        reraise_if_fatal(error)
        raise DoesNotApply(summarise(error)) from error
