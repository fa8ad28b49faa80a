"""The search for one problem: verify and time candidates, then variations on the best."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from megapick.core.algorithm import Plan
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.trial import TIMES, Limits, Trial
from megapick.runtime import packing
from megapick.tuning import memory, ranking
from megapick.tuning.known_answer import KnownAnswer
from megapick.tuning.race import SLOW_CALL_SECONDS, Noting, Race
from megapick.tuning.ranking import OUT_OF_TIME
from megapick.tuning.verify import Call, verify

WORTH_COMPILING_SECONDS = 100e-6
TOO_QUICK = "under 100 us, so compiled only with op_compile=True"

# Shares of the remaining budget; the rest is kept for the rounds.
_SHARE_FOR_VERIFYING = 0.7
_SHARE_FOR_VARIATIONS = 0.6

# Given a way to see the results so far, and the seconds it may take, yields further candidates.
Variations = Callable[[Callable[[], list[Trial]], float], Iterator[Trial]]


def tune(
    problem: Problem,
    candidates: list[Trial],
    baseline: Trial | None,
    by_rule: Plan,
    variations: Variations,
    limits: Limits,
    settings: Settings,
    show: Callable[[str], None],
    running: Noting,
) -> tuple[list[Trial], bool]:
    """Try the candidates within the budget. Returns their trials, and whether it was disturbed.

    `baseline` is torch's earlier trial, if torch is not a candidate this time. It races along
    so that the new times can be put on the scale of the stored ones. `by_rule` is what would run
    untuned, and so is tried whatever memory it takes.
    """
    answer = KnownAnswer(problem)
    activation, weight = answer.operands[0], answer.operands[1 + problem.is_gradient]
    assert activation is not None
    assert weight is not None
    packing.exempt(weight)
    timer = problem.device.timer(activation, problem.nbytes(problem.weight))
    race = Race(problem, timer, limits, settings, running)
    queue = sorted([baseline, *candidates] if baseline else candidates, key=_torch_first)

    def try_out(trial: Trial) -> tuple[Trial, Call | None]:
        show(trial.name)
        with running(trial):
            return verify(problem, trial, answer, timer)

    # The budget starts after the first candidate is verified. When torch's own call outlasts
    # the budget, the others are needed most.
    first = try_out(queue[0])
    deadline = race.now() + settings.time_budget
    race.enter(*first, deadline)

    skipped, held = {}, 0
    if race.leading_time() < WORTH_COMPILING_SECONDS and not insists_on_compiling(settings):
        skipped = {trial.plan: TOO_QUICK for trial in queue[1:] if trial.attributes.compiled}

    def admit(trials: Iterator[Trial], until: float) -> None:
        nonlocal deadline, held
        while race.now() < until and (trial := next(trials, None)):
            if memory.is_too_large(problem, limits, trial) and trial.plan != by_rule:
                skipped[trial.plan] = memory.TOO_LARGE
                continue
            if held and held + trial.workspace_bytes > memory.allowance(problem):
                race.retire_rivals()
                packing.forget(weight)
                held = 0
            held += memory.held_by(problem, trial)
            trial, call = try_out(trial)
            if trial.seconds and trial.seconds > SLOW_CALL_SECONDS:
                # One of its two runs is free, or it would crowd out the cure for a cliff.
                until, deadline = until + trial.seconds, deadline + trial.seconds
            race.enter(trial, call, deadline)
            del call  # which may hold a packed weight

    def share(fraction: float) -> float:
        return fraction * max(deadline - race.now(), 0.0)

    admit((t for t in queue[1:] if t.plan not in skipped), race.now() + share(_SHARE_FOR_VERIFYING))
    allowance = share(_SHARE_FOR_VARIATIONS)
    admit(variations(race.results, allowance), race.now() + allowance)
    show("timing")
    race.run(deadline)
    race.confirm(lambda results: ranking.pick(problem, limits, results))

    results = race.results()
    tried = {trial.plan for trial in results}
    left_out = [
        replace(trial, status="untried", reason=skipped.get(trial.plan, OUT_OF_TIME))
        for trial in queue
        if trial.plan not in tried and not trial.is_verified
    ]
    results = _on_stored_scale(results, baseline) if baseline else results
    return results + left_out, race.is_disturbed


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
