"""What the graphs of one model have in common, and how a call is answered without a program."""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megapick.core import state
from megapick.core.state import Epoch
from megapick.dispatch.routing import routing
from megapick.errors import warn_once
from megapick.graph.planning.planner import Options
from megapick.graph.planning.tuned_plan import TunedPlan
from megapick.optimization.calibration import Precisions
from megapick.optimization.method_calls import MethodCall

_CLOCK = itertools.count(1)
_STEPS_BEFORE_WARNING = 8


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
    edited_at: int = 0  # when it may have changed all the same, as by `to` or a new attribute
    plans: list[KnownPlan] = field(default_factory=list)  # the latest first
    precisions: Precisions = field(default_factory=Precisions)
    # The calls that no program has served, by how they were answered and why.
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)

    # What stands in for its modules inside its methods, by their ids.
    parts: MutableMapping[int, Any] = field(default_factory=weakref.WeakValueDictionary)

    @staticmethod
    def now() -> int:
        return next(_CLOCK)

    @property
    def method_call(self) -> MethodCall | None:
        """The outermost on this thread."""
        return state.thread.method_calls.get(id(self))

    @contextlib.contextmanager
    def calling_method(self, name: str, call: MethodCall) -> Iterator[None]:
        state.thread.method_calls[id(self)] = call
        try:
            yield
        finally:
            del state.thread.method_calls[id(self)]
        is_hashed = not (self.is_private or state.current.settings.frozen_weights)
        if is_hashed and call.why_checked and call.steps > _STEPS_BEFORE_WARNING:
            why = f"{self.name}.{name} hashes the weights in each step, since {call.why_checked}"
            warn_once((self.name, name), f"{why}; set frozen_weights if nothing writes to them")

    def note_edit(self) -> None:
        self.edited_at = self.now()

    def expose(self) -> None:
        """Others may now reach its weights, so each outermost call checks them."""
        if self.is_private:
            self.is_private = False
            self.note_edit()

    def hand_out(self, what: str) -> None:
        """Exposes the weights to Python that may write to them even inside a method."""
        self.expose()
        if call := self.method_call:
            call.why_checked = call.why_checked or f"it reads {what}"

    def is_unchanged_since(self, time: int) -> bool:
        """Whether its modules and weights are known to be as they were then."""
        if time < self.edited_at:
            return False
        return self.is_private or self._is_within_one_call(time)

    def _is_within_one_call(self, time: int) -> bool:
        """Whether that time lies in the present call of a method, and nothing writes unseen."""
        call = self.method_call
        return call is not None and call.why_checked is None and call.began_at < time

    def only_its_library_ran_since(self, time: int) -> bool:
        """Whether globals and classes, too, are known to be as they were then."""
        return self.edited_at < time and self._is_within_one_call(time)

    def answer_without_program(self, declined: Declined, function: Callable[[], Any]) -> Any:
        self.note_edit()  # no trace says what the model's Python does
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
