"""What the graphs of one model have in common, and how a call is answered without a program."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megapick.core.state import Epoch
from megapick.dispatch.routing import routing
from megapick.errors import warn_once
from megapick.graph.planning.planner import Options
from megapick.graph.planning.tuned_plan import TunedPlan


class Declined(Exception):
    """No program answers this call. Nothing has run yet."""

    def __init__(self, why: str, warning: str | None = None, chosen: str = "operators") -> None:
        super().__init__(why)
        self.why, self.warning, self.chosen = why, warning, chosen

    def run(self, function: Callable[[], Any]) -> Any:
        """Call the plain graph or model in the program's place."""
        if self.chosen == "plain":
            output = function()
        else:
            with routing():
                output = function()
        # Last, since a bad input deserves the model's own error instead.
        if self.warning:
            warn_once(self.warning, self.warning)
        return output


class KnownPlan(NamedTuple):
    tuned_plan: TunedPlan
    epoch: Epoch | None  # in which it was made; None if it came in a pickle


@dataclass
class Owner:
    name: str
    options: Options
    is_private: bool = False  # whether no one else has been handed its weights
    edits: int = 0  # how often it may have changed all the same, as by `to` or a new attribute
    plans: list[KnownPlan] = field(default_factory=list)  # the latest first
    # The calls that no program has served, by how they were answered and why.
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)

    def expose(self) -> None:
        """Others may now reach its weights, so each call checks them."""
        self.is_private = False

    def seal(self) -> int | None:
        """While this is one number, the model's modules and weights are as they were."""
        return self.edits if self.is_private else None

    def answer_without_program(self, declined: Declined, function: Callable[[], Any]) -> Any:
        output = declined.run(function)
        self.fallbacks[declined.chosen, declined.why] += 1
        return output

    def by_operators(self, why: str) -> str:
        """The warning that it loses speed."""
        return f"{self.name} is tuned operator by operator, not as a whole: {why}"

    def keep_plan(self, tuned_plan: TunedPlan | None, epoch: Epoch) -> None:
        if tuned_plan and not any(known.tuned_plan is tuned_plan for known in self.plans):
            self.plans = [KnownPlan(tuned_plan, epoch), *self.plans]

    def forget_plan(self, tuned_plan: TunedPlan | None) -> None:
        self.plans = [known for known in self.plans if known.tuned_plan is not tuned_plan]
