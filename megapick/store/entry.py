"""What is known about one problem, and its form as data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from megapick.core.algorithm import Attributes, Plan, Step
from megapick.core.trial import Status, Trial
from megapick.migrations import store as migrations
from megapick.store.fields import amount, part, text, typed, whole

T = TypeVar("T")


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
        """Add results. "untried" never replaces a result, and nothing replaces "wrong"."""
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

    def forget(self, keeps_pins: bool) -> None:
        """All but that an algorithm was wrong, which may show only now and then."""
        self.trials = {plan: t for plan, t in self.trials.items() if t.status == "wrong"}
        self.listed, self.budgets, self.pins = set(), {}, self.pins if keeps_pins else {}

    def as_data(self) -> dict[str, Any]:
        return {
            "trials": list(map(_trial_data, self.trials.values())),
            "listed": sorted(self.listed),
            "budgets": {key: min(budget, 1e9) for key, budget in self.budgets.items()},
            "pins": {key: [_plan_data(plan) for plan in plans] for key, plans in self.pins.items()},
        }

    @classmethod
    def from_data(cls, data: Any) -> "Entry":
        """Raises a ValueError that names the field, if the data has the wrong form."""
        trials = part(data, "trials", lambda trials: list(map(_trial, typed(trials, list))))
        return cls(
            {trial.plan: trial for trial in trials},
            part(data, "listed", lambda pairs: {(text(name), text(v)) for name, v in pairs}),
            part(data, "budgets", lambda budgets: {k: amount(v) for k, v in budgets.items()}),
            part(data, "pins", lambda pins: {k: list(map(_plan, v)) for k, v in pins.items()}),
        )


def _certainty(trial: Trial) -> int:
    if trial.status == "wrong":
        return 2
    return 0 if trial.status in ("untried", "out_of_memory") else 1


def _plan_data(plan: Plan) -> list[dict[str, str]]:
    return [step._asdict() for step in plan]


def _trial_data(trial: Trial) -> dict[str, Any]:
    data = vars(trial) | {"plan": _plan_data(trial.plan), "attributes": trial.attributes._asdict()}
    data["ignores_place"] = data.pop("row_invariant")
    return data


def _plan(data: Any) -> Plan:
    if not data:
        raise ValueError("a plan is empty")
    return tuple(Step(*(part(step, name, text) for name in Step._fields)) for step in data)


def _trial(data: Any) -> Trial:
    def flag(value: Any) -> bool:
        return typed(value, bool)

    def attributes(data: Any) -> Attributes:
        complete = migrations.with_all_attributes(typed(data, dict))
        return Attributes(*(part(complete, name, flag) for name in Attributes._fields))

    def optional(name: str, parse: Callable[[Any], T]) -> T | None:
        return part(data, name, lambda value: None if value is None else parse(value), None)

    trial = Trial(
        plan=part(data, "plan", _plan),
        attributes=part(data, "attributes", attributes),
        workspace_bytes=int(part(data, "workspace_bytes", amount)),
        status=part(data, "status", text).lower(),  # type: ignore[arg-type]
        reason=part(data, "reason", text),
        seconds=optional("seconds", amount),
        loop_seconds=optional("loop_seconds", amount),
        noise=part(data, "noise", amount),
        error=optional("error", amount),
        repeats_bits=optional("repeats_bits", flag),
        row_invariant=optional("ignores_place", flag),
        keeps_nans=optional("keeps_nans", flag),
        keeps_windows=optional("keeps_windows", flag),
        kernel_seconds=optional("kernel_seconds", amount),
        host_seconds=optional("host_seconds", amount),
        samples=optional("samples", whole(0)),
    )
    if trial.status not in get_args(Status):
        raise ValueError(f"unknown status {trial.status!r:.40}")
    if trial.is_verified and not (trial.seconds and trial.loop_seconds):
        raise ValueError(f"{trial.name} is verified but has no time")
    if trial.host_seconds is not None and not trial.kernel_seconds:
        raise ValueError(f"{trial.name} has the host's time but not its kernels'")
    return trial
