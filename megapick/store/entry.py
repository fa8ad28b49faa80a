"""What is known about one problem, and its form as data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from megapick.algorithm import Attributes, Plan, Step
from megapick.trial import Status, Trial

T = TypeVar("T")

# What reading data of the wrong form can raise.
MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError)


@dataclass
class Entry:
    trials: dict[Plan, Trial] = field(default_factory=dict)
    # The sources, by name and version, whose candidates are all among the trials.
    listed: set[tuple[str, str]] = field(default_factory=set)
    # By `Limits.key`: the largest budget that was spent, and the reproducible winners.
    # There are several winners only if an earlier one's algorithm has changed its version.
    budgets: dict[str, float] = field(default_factory=dict)
    pins: dict[str, list[Plan]] = field(default_factory=dict)

    def record(self, trials: Iterable[Trial]) -> None:
        """Take in results. A verdict is never replaced by ignorance, nor "wrong" by anything."""
        for trial in trials:
            known = self.trials.get(trial.plan)
            if known is None or _certainty(trial) >= _certainty(known):
                self.trials[trial.plan] = trial

    def absorb(self, other: "Entry") -> None:
        """Merge in what another process, or this one, has found. Pins stay as they are."""
        self.record(other.trials.values())
        if other.listed - self.listed:
            self.budgets.clear()  # there are new candidates, which no budget was spent on
        if not self.listed - other.listed:
            for key, budget in other.budgets.items():
                self.budgets[key] = max(budget, self.budgets.get(key, 0.0))
        self.listed |= other.listed

    def as_data(self) -> dict[str, Any]:
        return {
            "trials": [
                vars(trial)
                | {"plan": _plan_data(trial.plan), "attributes": trial.attributes._asdict()}
                for trial in self.trials.values()
            ],
            "listed": sorted(self.listed),
            "budgets": {key: min(budget, 1e9) for key, budget in self.budgets.items()},
            "pins": {key: [_plan_data(plan) for plan in plans] for key, plans in self.pins.items()},
        }

    @classmethod
    def from_data(cls, data: Any) -> "Entry":
        """Raises one of `MALFORMED` if the data has the wrong form."""
        trials = map(_trial, data["trials"])
        return cls(
            {trial.plan: trial for trial in trials},
            {(typed(name, str), typed(version, str)) for name, version in data["listed"]},
            {key: amount(budget) for key, budget in data["budgets"].items()},
            {key: [_plan(plan) for plan in plans] for key, plans in data["pins"].items()},
        )


def _certainty(trial: Trial) -> int:
    if trial.status == "wrong":
        return 2
    return 0 if trial.status in ("untried", "out_of_memory") else 1


def _plan_data(plan: Plan) -> list[dict[str, str]]:
    return [step._asdict() for step in plan]


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is not of type {kind.__name__}")
    return value


def amount(value: Any) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{value!r:.40} is not a finite amount")
    return float(value)


def _plan(data: Any) -> Plan:
    if not data:
        raise ValueError("a plan is empty")
    return tuple(Step(*(typed(step[name], str) for name in Step._fields)) for step in data)


def _trial(data: Any) -> Trial:
    def optional_amount(name: str) -> float | None:
        return None if data[name] is None else amount(data[name])

    trial = Trial(
        plan=_plan(data["plan"]),
        attributes=Attributes(*(typed(data["attributes"][n], bool) for n in Attributes._fields)),
        workspace_bytes=int(amount(data["workspace_bytes"])),
        status=data["status"],
        reason=typed(data["reason"], str),
        seconds=optional_amount("seconds"),
        loop_seconds=optional_amount("loop_seconds"),
        noise=amount(data["noise"]),
        error=optional_amount("error"),
        repeats_bits=None if data["repeats_bits"] is None else typed(data["repeats_bits"], bool),
    )
    if trial.status not in get_args(Status):
        raise ValueError(f"unknown status {trial.status!r:.40}")
    if trial.is_verified and not (trial.seconds and trial.loop_seconds):
        raise ValueError(f"{trial.name} is verified but has no time")
    return trial
