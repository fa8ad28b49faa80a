"""Timing in interleaved rounds, so that drift and noise fall on all candidates alike."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

from megapick.core.device import Sample, Timer
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.trial import TIMES, Limits, Mode, Trial
from megapick.errors import reraise_if_fatal
from megapick.runtime import registry
from megapick.store.crash_log import CrashLog
from megapick.tuning.disturbance import LONGEST_STALL, Steady
from megapick.tuning.picking import OUT_OF_TIME, pick, time_of
from megapick.tuning.verify import Call, after_exception

SLOW_CALL_SECONDS = 1.0  # one such call is a time; rounds of them would outlast any budget

# How far behind the leader a candidate's best round may be, by the number of rounds it has had.
_HOPELESS = {1: 3.0, 2: 1.8, 3: 1.4, 5: 1.2}
_HOPELESS_AT_ONCE = 6.0  # going by the rough time of its verification
_LEAST_ROUGH_SECONDS = 2e-3  # a shorter one may be mostly page faults, or a GPU's launch
_TORCH_HOPELESS = 3.0  # later, because every margin is measured against it
_FEWEST_FOR_NOISE = 3  # samples; of two, either may be the outlier
_SCATTERED = 1.5  # between a candidate's best and worst time, as after a virtual machine's stall
_ERROR_OF_MEDIAN = 1.25 * 1.48  # standard error of a median, from the median absolute deviation


@dataclass
class _Candidate:
    trial: Trial
    call: Call | None  # None once it is out of the race
    mode: Mode
    samples: dict[int, Trial] = field(default_factory=dict)  # each round's times
    disturbed: int = 0  # of those samples

    def add(self, round_: int, sample: Sample) -> None:
        cold, loop, host = sample
        self.samples[round_] = replace(
            self.trial,
            seconds=(max(cold, host or 0) + loop) / 2,
            loop_seconds=loop,
            kernel_seconds=None if host is None else cold,
            host_seconds=host,
        )

    @property
    def is_scattered(self) -> bool:
        return bool(self.samples) and max(self.times) > _SCATTERED * min(self.times)

    @property
    def is_slow(self) -> bool:
        return min(self.times, default=self.trial.seconds or 0) > SLOW_CALL_SECONDS

    def time_in(self, round_: int) -> float:
        return time_of(self.mode.priced(self.samples[round_]))

    @property
    def times(self) -> list[float]:
        return [self.time_in(round_) for round_ in self.samples]


class Race:
    def __init__(
        self,
        problem: Problem,
        timer: Timer,
        limits: Limits,
        settings: Settings,
        crash_log: CrashLog,
        rounds: int,
    ) -> None:
        """It has `rounds`, and while the times scatter, as many as `timed_runs`."""
        self._limits = limits
        self._problem = problem
        self._crash_log = crash_log
        self._timer = timer
        self._steady = Steady(timer, limits.reproducible)
        self._warmup_runs = settings.warmup_runs
        self._timed_runs = min(rounds, settings.timed_runs)
        self._most_rounds = settings.timed_runs
        self._candidates: list[_Candidate] = []
        self._round = 0
        self._shuffler = random.Random(0)

    def enter(self, trial: Trial, call: Call | None, deadline: float) -> None:
        """Add a verified candidate and time it once, so that a hopeless one leaves at once."""
        candidate = _Candidate(trial, call, self._limits.mode)
        self._candidates.append(candidate)
        if call is None:
            return
        assert trial.seconds is not None
        if self._timer.was_disturbed and not registry.runs_users_code(trial.plan):
            self._measure(candidate, deadline)  # the rough time says nothing
            self._drop_hopeless()
        elif trial.seconds > max(
            _HOPELESS_AT_ONCE * self.leading_time(), _doubt_in(candidate), _LEAST_ROUGH_SECONDS
        ):
            self._drop(candidate, trial.seconds)
        elif candidate.is_slow:
            candidate.add(self._round, Sample(trial.seconds, trial.seconds))
            self._drop_hopeless()
        elif self.now() + trial.seconds < deadline:
            # Verification's second run was the first warm-up.
            self._measure(candidate, deadline, warmups=self._warmup_runs - 1)
            self._drop_hopeless()

    def run(self, deadline: float) -> None:
        """Time those still racing, until each has had its rounds or the deadline passes."""
        for rounds in range(1, self._most_rounds):
            racing = self._racing()
            if rounds >= self._timed_runs and not any(one.is_scattered for one in racing):
                return
            if len(racing) < 2 and all(len(one.samples) >= _FEWEST_FOR_NOISE for one in racing):
                return
            self._round += 1
            for candidate in self._shuffler.sample(racing, len(racing)):
                if self.now() >= deadline:
                    return
                self._measure(candidate, deadline)
            self._drop_hopeless()

    def confirm(self) -> None:
        """Whatever the deadline, give the winner and torch the samples that a verdict needs."""
        fewest = min(_FEWEST_FOR_NOISE, self._timed_runs)
        while winner := pick(self._problem, self._limits, self.results()):
            pair = [
                one for one in self._racing() if one.trial.is_torch or one.trial.plan == winner.plan
            ]
            if all(len(candidate.samples) >= fewest for candidate in pair):
                break
            self._round += 1
            for candidate in pair:
                self._measure(candidate, math.inf)
            self._drop_hopeless()
        for candidate in self._racing():
            if len(candidate.samples) < fewest:
                candidate.trial = replace(candidate.trial, status="dropped", reason=OUT_OF_TIME)

    def retire_rivals(self) -> None:
        """Give all but torch the samples that a verdict needs, and let go of their memory."""
        fewest = min(_FEWEST_FOR_NOISE, self._timed_runs)
        while any(len(one.samples) < fewest and not one.trial.is_torch for one in self._racing()):
            self._round += 1
            for candidate in self._racing():
                self._measure(candidate, math.inf)
            self._drop_hopeless()
        self._round += 1
        for candidate in self._candidates:
            candidate.call = candidate.call if candidate.trial.is_torch else None

    def _racing(self) -> list[_Candidate]:
        """A slow one with no rival left has won, and is not worth waiting for again."""
        racing = [candidate for candidate in self._candidates if candidate.call]
        return [] if len(racing) == 1 and racing[0].is_slow else racing

    def _measure(self, candidate: _Candidate, deadline: float, warmups: int = 0) -> None:
        assert candidate.call is not None
        try:
            with self._crash_log.running(candidate.trial):
                for _ in range(warmups):
                    if self.now() < deadline:
                        self._timer.once(candidate.call)
                sample = partial(self._timer.sample, candidate.call)
                if registry.runs_users_code(candidate.trial.plan):  # which may sleep
                    candidate.add(self._round, sample())
                else:
                    candidate.add(self._round, self._steady(sample))
                    candidate.disturbed += self._timer.was_disturbed
        except Exception as error:
            reraise_if_fatal(error)
            candidate.trial, candidate.call = (
                after_exception(self._problem, candidate.trial, error),
                None,
            )
            candidate.samples.clear()

    @property
    def is_disturbed(self) -> bool:
        """Whether some candidate's median is a time that other work has made."""
        return any(0 < len(one.samples) <= 2 * one.disturbed for one in self._candidates)

    def now(self) -> float:
        """The clock of the budget, which stands still while the machine is busy."""
        return self._timer.now() - self._steady.waited

    def leading_time(self) -> float:
        """Among those that may win. One that verification rules out races on, for the report."""
        eligible = (
            one
            for one in self._candidates
            if one.trial.is_torch or not self._limits.objection(one.trial)
        )
        return min((median(one.times) for one in eligible if one.samples), default=math.inf)

    def _drop_hopeless(self) -> None:
        leading = self.leading_time()
        for candidate in self._candidates:
            if candidate.call and candidate.samples:
                factor = min(
                    f for rounds, f in _HOPELESS.items() if rounds <= len(candidate.samples)
                )
                if candidate.trial.is_torch:
                    # One disturbed round must not cost torch its place.
                    factor = _TORCH_HOPELESS * (1 if len(candidate.samples) > 1 else 3)
                if min(candidate.times) > max(factor * leading, _doubt_in(candidate)):
                    self._drop(candidate, min(candidate.times))

    def _drop(self, candidate: _Candidate, seconds: float) -> None:
        reason = f"{seconds / self.leading_time():.1f}x the leader's time"
        candidate.trial, candidate.call = (
            replace(candidate.trial, status="dropped", reason=reason),
            None,
        )

    def results(self) -> list[Trial]:
        baseline = next((one for one in self._candidates if one.trial.is_torch), None)
        return [_summarise(candidate, baseline) for candidate in self._candidates]


def _doubt_in(candidate: _Candidate) -> float:
    """A time that stalls alone may have made. Only the likely winners get the benefit of it."""
    is_likely = candidate.trial.is_torch or registry.is_for_any_size(candidate.trial.plan)
    return LONGEST_STALL if is_likely and len(candidate.samples) < _FEWEST_FOR_NOISE else 0.0


def _summarise(candidate: _Candidate, baseline: _Candidate | None) -> Trial:
    if not candidate.samples:
        return candidate.trial
    shared = [r for r in candidate.samples if baseline and r in baseline.samples]
    if baseline is candidate or len(shared) < _FEWEST_FOR_NOISE:
        baseline = None

    def typical(name: str) -> float | None:
        own, torchs = _series(candidate, name), _series(baseline, name) if baseline else {}
        if both := own.keys() & torchs:
            # Ratios within a round cancel whatever slowed the whole machine during it.
            return median(own[r] / torchs[r] for r in both) * median(torchs.values())
        return median(own.values()) if own else None

    relative = (
        [candidate.time_in(r) / baseline.time_in(r) for r in shared]
        if baseline
        else candidate.times
    )
    noise = candidate.trial.noise
    if len(relative) >= _FEWEST_FOR_NOISE:
        deviation = median(abs(math.log(ratio / median(relative))) for ratio in relative)
        noise = _ERROR_OF_MEDIAN * deviation / math.sqrt(len(relative))
    times: dict[str, Any] = {name: typical(name) for name in TIMES}
    return replace(candidate.trial, **times, noise=noise, samples=len(candidate.samples))


def _series(candidate: _Candidate, name: str) -> dict[int, float]:
    return {r: time for r, sample in candidate.samples.items() if (time := getattr(sample, name))}
