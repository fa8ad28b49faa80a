"""The search for one problem: verify and time candidates, then variations on the best."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from megapick.core import state
from megapick.core.algorithm import Plan
from megapick.core.operators import matmul
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.trial import TIMES, Limits, Trial
from megapick.runtime import packing, registry
from megapick.store.crash_log import CrashLog
from megapick.tuning import brief, device_lock, memory, pilot
from megapick.tuning.known_answer import KnownAnswer
from megapick.tuning.picking import OUT_OF_TIME, OUTCLASSED, pick, time_of
from megapick.tuning.progress import Progress
from megapick.tuning.race import SLOW_CALL_SECONDS, Race
from megapick.tuning.verify import STRAYED, Call, verify

WORTH_COMPILING_SECONDS = 100e-6  # a shorter call would need a million runs to repay it
TOO_QUICK = f"under {WORTH_COMPILING_SECONDS * 1e6:.0f} us, so compiled only with op_compile=True"

# Shares of the remaining budget; the rest is kept for the rounds.
_SHARE_FOR_VERIFYING = 0.7
_SHARE_FOR_VARIATIONS = 0.6


class Search:
    """Call `try_listed`, then `try_variation` while there are `seconds_left`, then `finish`."""

    def __init__(
        self,
        problem: Problem,
        limits: Limits,
        settings: Settings,
        untuned: Plan,
        progress: Progress,
        crash_log: CrashLog,
        likely: Sequence[Plan] | None = None,
    ) -> None:
        """`untuned` is what the rule would run, and so is tried whatever memory it takes.

        With `likely`, the search is brief: those plans are tried, and others only at need.
        """
        rounds = settings.timed_runs if likely is None else brief.ROUNDS
        self._likely = likely
        self.problem, self.limits, self.settings = problem, limits, settings
        self._untuned, self._progress, self._crash_log = untuned, progress, crash_log
        self._answer = KnownAnswer(problem)
        activation, weight = (
            self._answer.operands[0],
            self._answer.operands[1 + problem.is_gradient],
        )
        assert activation is not None
        assert weight is not None
        packing.exempt(weight)
        self._weight = weight
        self._timer = problem.device.timer(
            activation, problem.nbytes(problem.weight), matmul.is_one_row(problem)
        )
        self._race = Race(problem, self._timer, limits, settings, crash_log, rounds)
        self._listed: list[Trial] = []
        self._stored_baseline: Trial | None = None
        self._skipped: dict[Plan, str] = {}
        self._held_bytes = 0  # by the candidates that are still racing
        self._deadline = self._end_of_phase = math.inf

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._end_of_phase - self._race.now())

    @property
    def is_disturbed(self) -> bool:
        return self._race.is_disturbed

    def results(self) -> list[Trial]:
        return self._race.results()

    def try_listed(self, candidates: list[Trial], stored_baseline: Trial | None) -> None:
        """Verify each candidate and time it once.

        `stored_baseline` is torch's earlier trial, if torch is not a candidate this time. It races
        along so that the new times can be put on the scale of the stored ones.
        """
        self._stored_baseline = stored_baseline
        self._listed = sorted(filter(None, [stored_baseline, *candidates]), key=_torch_first)
        first, *rest = self._listed
        # The budget starts after the first is verified. When torch's own call outlasts the budget,
        # the others are needed most.
        verified = self._verify(first)
        self._deadline = self._race.now() + self.settings.time_budget
        self._race.enter(*verified, self._deadline)
        if self._likely is not None:
            self._try_briefly(rest, self._likely)
            return
        is_quick = self._race.leading_time() < WORTH_COMPILING_SECONDS
        if is_quick and not insists_on_compiling(self.settings):
            self._skipped = {trial.plan: TOO_QUICK for trial in rest if trial.attributes.compiled}
        self._start_phase(_SHARE_FOR_VERIFYING)
        for trial in rest:
            if trial.plan not in self._skipped and self.seconds_left:
                self._enter(trial)
        self._start_phase(_SHARE_FOR_VARIATIONS)

    def _try_briefly(self, candidates: list[Trial], likely: Sequence[Plan]) -> None:
        first, start = self._race.leading_time(), self._race.now()
        self._skipped = dict.fromkeys((trial.plan for trial in candidates), brief.LEFT_OUT)
        by_plan = {trial.plan: trial for trial in candidates}
        for plan in likely:
            if plan in by_plan and self._race.now() < self._deadline:
                self._enter(by_plan[plan])
        after_likely = self._race.now()
        turns = dict(zip(by_plan, brief.turns(candidates), strict=True))
        for plan in sorted((plan for plan in by_plan if plan not in likely), key=turns.__getitem__):
            if self.problem.device.kind == "cpu":
                is_open = self._may_win_on_cpu(by_plan[plan], first, start)
            else:
                is_open = self._may_win_on_gpu(by_plan[plan], after_likely)
            if is_open and self._race.now() < self._deadline:
                self._enter(by_plan[plan])
        self._end_of_phase = -math.inf  # no variations

    def _may_win_on_cpu(self, trial: Trial, first: float, start: float) -> bool:
        is_open = self._race.now() < start + brief.budget(first, self.settings)
        is_open &= self._race.leading_time() * brief.CLEAR_LEAD > first
        # Another library does not beat both torch and our kernel there.
        is_open &= not (brief.is_near_peak(self.problem) and self._has_timed_our_kernel())
        return is_open and not registry.is_for_any_size(trial.plan)  # of those, the rules know

    def _may_win_on_gpu(self, trial: Trial, start: float) -> bool:
        """A lead over torch says little on a slow path, so a slow leader keeps the search going."""
        end = start + brief.budget(self._race.leading_time(), self.settings)
        return self._race.now() < end and not trial.attributes.compiled

    def _has_timed_our_kernel(self) -> bool:
        return any(t.is_verified and registry.is_for_any_size(t.plan) for t in self.results())

    def try_variation(self, trial: Trial) -> None:
        if not self._crash_log.crashed([trial]):
            self._enter(trial)

    def finish(self) -> list[Trial]:
        """Time the candidates in rounds. Returns the trials of all, tried or not."""
        self._show("timing")
        self._race.run(self._deadline)
        self._race.confirm()
        results = self.results()
        tried = {trial.plan for trial in results}
        left_out = [
            replace(trial, status="untried", reason=self._skipped.get(trial.plan, OUT_OF_TIME))
            for trial in self._listed
            if trial.plan not in tried and not trial.is_verified
        ]
        if self._stored_baseline:
            results = _on_stored_scale(results, self._stored_baseline)
        return results + left_out

    def _start_phase(self, share: float) -> None:
        now = self._race.now()
        self._end_of_phase = now + share * max(self._deadline - now, 0.0)

    def _enter(self, trial: Trial) -> None:
        problem = self.problem
        if self._is_outclassed(trial):
            self._skipped[trial.plan] = OUTCLASSED
            return
        if memory.is_too_large(problem, self.limits, trial) and trial.plan != self._untuned:
            self._skipped[trial.plan] = memory.TOO_LARGE
            return
        if self._held_bytes and self._held_bytes + trial.workspace_bytes > memory.allowance(
            problem
        ):
            self._race.retire_rivals()
            packing.forget(self._weight)
            self._held_bytes = 0
        leading = self._seconds_to_beat(trial)
        if leading < math.inf and not self._passes_pilot(trial, leading):
            return
        self._held_bytes += memory.held_by(problem, trial)
        # A brief search verifies only those that could lead.
        most_seconds = math.inf if self._likely is None else brief.far_behind(leading)
        trial, call = self._verify(trial, most_seconds)
        if trial.seconds and trial.seconds > SLOW_CALL_SECONDS:
            # One of its two runs is free, or it would crowd out the rivals of a slow path.
            self._end_of_phase += trial.seconds
            self._deadline += trial.seconds
        self._race.enter(trial, call, self._deadline)

    def _is_outclassed(self, trial: Trial) -> bool:
        source = state.process.sources.get((None, trial.plan[0].source))
        if not (source and source.yields_to_our_kernels) or self.problem.dtype == torch.float64:
            return False
        leader = pick(self.problem, self.limits, self.results())
        return bool(leader and registry.is_for_any_size(leader.plan)) and not self.limits.force

    def _seconds_to_beat(self, trial: Trial) -> float:
        """Infinite for a candidate that is to be tried however slow it is."""
        if self.limits.force or trial.is_verified:
            return math.inf
        leader = pick(self.problem, self.limits, self.results())
        return time_of(leader) if leader else math.inf

    def _passes_pilot(self, trial: Trial, leading: float) -> bool:
        pieces = pilot.pieces(self.problem, leading)
        if not pieces or registry.is_for_any_size(trial.plan):  # our kernels have no slow paths
            return True
        with self._crash_log.running(trial):
            hopeless = pilot.is_hopeless(
                self.problem, trial, pieces, self._answer.operands, self._timer, leading
            )
        if self._answer.restore():
            self._race.enter(trial.disqualified("wrong", STRAYED), None, self._deadline)
            return False
        if hopeless:
            self._skipped[trial.plan] = pilot.HOPELESS
        return not hopeless

    def _verify(self, trial: Trial, most_seconds: float = math.inf) -> tuple[Trial, Call | None]:
        self._show(trial.name)
        with self._crash_log.running(trial):
            return verify(self.problem, trial, self._answer, self._timer, most_seconds)

    def _show(self, step: str) -> None:
        device_lock.send_heartbeat(self.problem.device)
        self._progress.show(step)


def insists_on_compiling(settings: Settings) -> bool:
    return bool(settings.op_compile or settings.force)


def _torch_first(trial: Trial) -> bool:
    return not trial.is_torch


def _on_stored_scale(results: list[Trial], stored: Trial) -> list[Trial]:
    fresh, *others = results
    factors = {
        name: getattr(stored, name) / getattr(fresh, name)
        for name in TIMES
        if getattr(stored, name) and getattr(fresh, name)
    }
    return [
        replace(trial, **{n: (time := getattr(trial, n)) and time * f for n, f in factors.items()})
        for trial in others
    ]
