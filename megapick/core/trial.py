"""The record of one candidate on one problem, and the limits that decide who may run."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from megapick.core.algorithm import TORCH, Attributes, Plan, Step, plan_name
from megapick.migrations import pickles

Status = Literal[
    "ok",  # verified and timed
    "dropped",  # verified, and too slow to be worth timing in full
    "wrong",
    "failed",  # it raised
    "out_of_memory",
    "untried",
    "excluded",  # in reports only: the store keeps what is known of it
]

PROXY_SECONDS = 3e-6  # the checks that the proxy makes before any algorithm but torch's
TIMES = ("seconds", "loop_seconds", "kernel_seconds", "host_seconds")
POSTPONED = (
    "postponed: "  # starts the reason of one that a fault of the machine kept from its trial
)
LOSES_NANS = "its activation turns a NaN into a number, and keep_nans is on"


@dataclass(frozen=True)
class Trial:
    """One candidate's result on one problem, as in `Report.trials`.

    `name` is the algorithm's, and `status` says how far it got: "ok" is verified and timed.
    `seconds` is its time, `error` its distance from float64, `workspace_bytes` the memory that it
    needs, and `reason` why it was left out.
    """

    plan: Plan
    attributes: Attributes
    workspace_bytes: int
    status: Status = "untried"
    reason: str = ""
    seconds: float | None = None  # median over rounds of the mean of the cold and loop times
    loop_seconds: float | None = None
    noise: float = 0.0  # standard error of its time relative to torch's
    error: float | None = None  # largest distance from float64, over the size of the outputs
    repeats_bits: bool | None = None
    # Whether a row's bits are the same anywhere in a tile, beside any other rows.
    row_invariant: bool | None = None
    samples: int | None = None  # how many times it was timed; None if that was not recorded
    keeps_nans: bool | None = None  # whether its fused activation passes a NaN on, as torch's does
    # On a GPU the two run side by side, and `seconds` is about the longer.
    kernel_seconds: float | None = None
    host_seconds: float | None = None
    keeps_windows: bool | None = None  # True once NaNs, zeros and counts were seen to stay in place

    __setstate__ = pickles.set_state

    @property
    def name(self) -> str:
        return plan_name(self.plan)

    @property
    def is_torch(self) -> bool:
        return self.plan[0].name == TORCH

    @property
    def is_verified(self) -> bool:
        return self.status in ("ok", "dropped")

    @property
    def is_disqualified(self) -> bool:
        return self.status in ("wrong", "failed")

    @property
    def is_postponed(self) -> bool:
        return self.status == "untried" and self.reason.startswith(POSTPONED)

    def disqualified(self, status: Status, reason: str) -> "Trial":
        """The same candidate with this verdict, and with no time."""
        return Trial(
            self.plan, self.attributes, self.workspace_bytes, status, reason, error=self.error
        )


def matches(pattern: str, step: Step) -> bool:
    return step.source == pattern or fnmatchcase(step.name, pattern)


class Mode(NamedTuple):
    """How calls reach a GPU, which decides how much of the host's time they pay."""

    name: Literal["eager", "training", "replay"] = "eager"
    node_seconds: float = 0.0  # in training: what megapick's autograd node takes beyond torch's

    def priced(self, trial: Trial) -> Trial:
        """The trial with the times that it would take in this mode."""
        if not (trial.seconds and trial.loop_seconds) or trial.host_seconds is None:
            return trial
        if self.name == "replay":
            return replace(trial, seconds=trial.kernel_seconds, loop_seconds=trial.kernel_seconds)
        host = trial.host_seconds + (0 if trial.is_torch else PROXY_SECONDS + self.node_seconds)
        return replace(
            trial, seconds=max(trial.seconds, host), loop_seconds=max(trial.loop_seconds, host)
        )


EAGER, REPLAY = Mode(), Mode("replay")


@dataclass(frozen=True)
class Limits:
    """The strategy and the settings, as far as they narrow and rank the candidates."""

    reproducible: bool = False
    allow_transforms: bool = True
    workspace_limit: int | None = None
    deny: tuple[str, ...] = ()
    force: str | None = None
    op_compile: bool | None = None
    batch_invariant: bool = False
    keep_nans: bool = True
    mode: Mode = EAGER

    @property
    def key(self) -> str:
        """Names these limits in the store. Defaults are left out, so fields can be added."""
        return _key_of(self)

    def objection(self, trial: Trial) -> str | None:
        """Why this candidate may not run, if it may not. `force` is applied afterwards."""
        steps = [trial.plan[0], *(step for step in trial.plan[1:] if step.name != TORCH)]
        if trial.name in self.deny or any(matches(p, step) for p in self.deny for step in steps):
            return "denied"
        if trial.attributes.transform and not self.allow_transforms:
            return "a transform, and allow_transforms is off"
        if trial.attributes.compiled and self.op_compile is False:
            return "compiled, and op_compile is off"
        if trial.attributes.on_request and not self.op_compile:
            return "compiled for one size, which only op_compile=True asks for"
        if self.workspace_limit is not None and trial.workspace_bytes > self.workspace_limit:
            return f"needs more than workspace_limit ({self.workspace_limit} bytes)"
        if self.reproducible and not trial.attributes.reproducible:
            return "not declared reproducible"
        if self.reproducible and trial.repeats_bits is False:
            return "not reproducible: two runs gave different bits"
        if self.batch_invariant and trial.row_invariant is False:
            return "not batch-invariant: a row's bits depend on its place or its neighbours"
        # torch is exempt because it is what would run in any case.
        unchecked = trial.is_verified and trial.repeats_bits is None and not trial.is_torch
        if self.reproducible and unchecked:
            return "too slow to run twice, so not known to be reproducible"
        # Last, so that this reason is given only where it is the only one.
        if self.keep_nans and trial.keeps_nans is False:
            return LOSES_NANS
        return None

    def is_forced(self, *trials: Trial) -> bool:
        """Whether `force` names any of them."""
        force = self.force
        return force is not None and any(
            t.name == force or matches(force, t.plan[0]) for t in trials
        )

    def admitted(self, trials: list[Trial]) -> list[Trial]:
        """The candidates that may run: the forced ones alone, while any of them is fit."""
        allowed = [trial for trial in trials if self.objection(trial) is None]
        if self.force is None:
            return allowed
        fit = [trial for trial in allowed if not trial.is_disqualified]
        return (
            [trial for trial in fit if trial.name == self.force]
            or [trial for trial in fit if matches(self.force, trial.plan[0])]
            or allowed
        )


@functools.lru_cache(16)
def _key_of(limits: Limits) -> str:
    defaults = vars(Limits())
    changed = {k: v for k, v in sorted(vars(limits).items()) if v != defaults[k]}
    if limits.mode != EAGER:
        changed["mode"] = limits.mode.name
    return json.dumps(changed).lower()


def leads(trials: Iterable[Trial]) -> dict[str, float]:
    """torch's time over that of each source's best.

    torch is given the shorter of its two times: a race leaves its buffers colder than a job does.
    """
    best: dict[str, float] = {}
    for trial in trials:
        source, loop = trial.plan[0].source, trial.loop_seconds if trial.is_torch else None
        if trial.seconds:
            best[source] = min(filter(None, (trial.seconds, loop, best.get(source))))
    return {source: best[TORCH] / best[source] for source in best} if TORCH in best else {}
