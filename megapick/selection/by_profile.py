"""A choice under PROFILE: from the store, from a search, or reused from another size."""

import time
from dataclasses import replace
from functools import partial

from megapick.core import state
from megapick.core.algorithm import Plan, plan_name
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.state import Epoch, counters
from megapick.core.trial import TIMES, Limits, Trial
from megapick.errors import (
    CannotRunNow,
    NotTunedError,
    reraise_if_fatal,
    summarise,
    suppress,
    warn_once,
)
from megapick.runtime import registry
from megapick.runtime.prepared import TOO_SHORT, Choice
from megapick.selection import by_rule, candidates, reuse
from megapick.selection.profiler import Profile
from megapick.selection.reuse import ReusedChoice, TunedSize
from megapick.tuning import device_lock, memory
from megapick.tuning.ranking import OUT_OF_TIME

_UNSTORED = "no winner could be stored or rebuilt"
_ROUNDS_WHILE_CHANGING = 3


def choose(problem: Problem, limits: Limits, epoch: Epoch) -> Choice:
    settings = epoch.settings
    if _request(problem, limits, settings) in state.process.sticky_fallbacks:
        return by_rule.choose(problem, limits, "the rule chose first, and its bits must stay")
    profile = Profile(problem, limits, settings)
    may_tune = settings.on_miss == "tune" and not settings.record
    if plan_and_why := _stored(profile, accepts_unfinished=not may_tune):
        counters.store_hits += 1
        return reuse.offer(_built(profile, *plan_and_why), epoch)

    if not problem.in_graph and (shared := sizes.at_batch(problem, settings.shared_batch_size)):
        key = (shared, limits.reproducible, limits.mode)
        lent = state.remember(
            epoch.choices, key, epoch.choices.get(key) or choose(shared, limits, epoch)
        )
        if tuned := reuse.tuned_size_behind(lent):
            return _reused(profile, [tuned], epoch, is_for_good=True)
    if settings.on_miss == "error":
        raise NotTunedError(f"no result is stored for {problem}, and on_miss is 'error'")
    if settings.record:
        return by_rule.choose(problem, limits, "nothing is stored, and record is set")
    if settings.on_miss == "heuristic":
        return _sticky_fallback(profile, "nothing is stored, and on_miss is 'heuristic'")

    tuned_sizes, has_had_its_sizes = (
        ([], False) if problem.in_graph else reuse.tuned_sizes(problem, epoch)
    )
    if has_had_its_sizes or not has_time_left(settings):
        return _reused(profile, tuned_sizes, epoch, is_for_good=False)
    if tuned_sizes and not any(tuned.is_in_use for tuned in tuned_sizes) and not limits.force:
        return _while_changing(profile, epoch)
    return _tuned(profile, epoch)


def without_running(problem: Problem, limits: Limits, epoch: Epoch) -> Choice | None:
    """The stored winner, if there is one."""
    profile = Profile(problem, limits, epoch.settings)
    winner = profile.winner
    plan = profile.pinned() if limits.reproducible else winner and winner.plan
    return _rebuilt(profile, plan, "stored") if plan else None


def in_full(problem: Problem, limits: Limits, settings: Settings, again: bool = False) -> Choice:
    """The problem's own winner, whatever other sizes there are, and however long it takes."""
    profile = Profile(problem, limits, settings.in_full(), again=again)
    return _built(profile, *(_stored(profile, accepts_unfinished=False) or _search(profile)))


def reopen(problem: Problem, limits: Limits, settings: Settings) -> None:
    """Let a winner serve where the rule had to, though that changes the bits."""
    state.process.sticky_fallbacks.discard(_request(problem, limits, settings))


def has_time_left(settings: Settings) -> bool:
    if counters.tuning_seconds < settings.total_time_budget:
        return True
    warn_once("total", "total_time_budget is spent, so nothing more is tuned in this process")
    return False


def _stored(profile: Profile, accepts_unfinished: bool) -> tuple[Plan | None, str] | None:
    for outdated in profile.outdated_winners() if accepts_unfinished else ():
        _pass_to_successor(profile, *outdated)
    if profile.limits.reproducible and (plan := profile.pinned()):
        return plan, "the stored reproducible winner"
    if not profile.entry.trials:
        return None
    profile.list_new_sources()
    if profile.missing() and not (accepts_unfinished and profile.winner):
        return None
    return _settle(profile), "from stored timings"


def _pass_to_successor(profile: Profile, old: Trial, plan: Plan) -> None:
    """Where nothing may be timed, a winner's new version is verified, and keeps the old times."""
    with suppress(registry.CannotRebuild, ValueError, KeyError), profile.recording_crashes():
        new = by_rule.verified(profile.problem, registry.trial_of(profile.problem, plan))
        if new.is_verified:
            times = {name: getattr(old, name) for name in (*TIMES, "noise", "samples")}
            new = replace(new, **times, status="dropped", reason=OUT_OF_TIME)
        profile.record(new)
        profile.save()


def _search(profile: Profile) -> tuple[Plan | None, str]:
    if profile.limits.reproducible and not profile.store.can_write(profile.problem):
        return None, _UNSTORED
    with device_lock.hold(profile.problem.device):
        # Whoever had the last turn may have tuned this very problem.
        profile.reload()
        if found := _stored(profile, accepts_unfinished=False):
            counters.store_hits += 1
            return found
        if state.thread.is_explaining:
            profile.settings = profile.settings.in_full()
        profile.list_new_sources()
        profile.tune()
        return _settle(profile), "tuned in this process"


def _tuned(profile: Profile, epoch: Epoch) -> Choice:
    start, sources = time.perf_counter(), registry.all_sources()
    request = _request(profile.problem, profile.limits, profile.settings)
    earlier = state.process.unstored.pop(request, None)
    if earlier and earlier[0] == sources and not state.thread.is_explaining:
        choice = earlier[1]
    elif shortage := memory.shortage(profile.problem):
        warn_once("memory", f"the rule chooses for {profile.problem}, because {shortage}")
        choice = _sticky_fallback(profile, shortage)
        choice.doubt = shortage
    else:
        choice = _built(profile, *_search(profile))
    if choice.doubt:
        state.remember(state.process.unstored, request, (sources, choice))
    return reuse.offer(choice, epoch, time.perf_counter() - start)


def _while_changing(profile: Profile, epoch: Epoch) -> Choice:
    """No earlier size came a second time, so this one gets a brief search that compiles nothing."""
    problem, limits, settings = profile.problem, profile.limits, epoch.settings
    if limits.op_compile:
        return _tuned(profile, epoch)
    rounds = min(settings.timed_runs, _ROUNDS_WHILE_CHANGING)
    brief = Profile(
        problem, replace(limits, op_compile=False), replace(settings, timed_runs=rounds)
    )
    choice = _tuned(brief, epoch)
    if limits.reproducible:
        return _sticky_fallback(profile, _UNSTORED) if choice.doubt else _pinned(profile, choice)
    if limits.op_compile is False:
        return choice
    calls = reuse.calls_until_retuning(problem, reuse.tuned_sizes(problem, epoch)[0], settings)
    return ReusedChoice(choice, None, None, calls, partial(_retuned, problem, limits, epoch))


def _reused(
    profile: Profile, tuned_sizes: list[TunedSize], epoch: Epoch, is_for_good: bool
) -> Choice:
    problem, limits, settings = profile.problem, profile.limits, epoch.settings
    if not tuned_sizes:
        return _sticky_fallback(profile, "total_time_budget is spent")
    if limits.reproducible and not (
        tuned_sizes := [one for one in tuned_sizes if not one.choice.doubt]
    ):
        return _sticky_fallback(profile, _UNSTORED)
    unfit = {registry.family_of(t.plan) for t in profile.entry.trials.values() if t.is_disqualified}
    tuned, choice = reuse.borrow(problem, limits, tuned_sizes, unfit)
    if choice.is_too_short:
        return _pinned(profile, choice, is_for_good) if limits.reproducible else choice

    def keep(operands: reuse.Operands) -> Choice:
        with profile.recording_crashes():
            checked = reuse.checked(choice, operands) if tuned else choice
        return _pinned(profile, checked, is_for_good) if limits.reproducible else checked

    if limits.reproducible or is_for_good:
        return ReusedChoice(choice, tuned, keep)
    calls = reuse.calls_until_retuning(problem, tuned_sizes, settings)
    return ReusedChoice(choice, tuned, keep, calls, partial(_retuned, problem, limits, epoch))


def _retuned(problem: Problem, limits: Limits, epoch: Epoch) -> Choice | None:
    with state.tuning_lock:
        if has_time_left(epoch.settings):
            return _tuned(Profile(problem, limits, epoch.settings), epoch)
    return None


def _pinned(profile: Profile, choice: Choice, is_alike_everywhere: bool = False) -> Choice:
    """Store the choice for good. If another process was first, its choice is the one returned."""
    plan = profile.save(pin=choice.plan)
    # With a shared batch size, every reader of a read-only store comes to the same choice.
    if plan == choice.plan or (plan is None and is_alike_everywhere):
        return choice
    return _built(profile, plan, "the stored reproducible winner")


def _built(profile: Profile, plan: Plan | None, why: str) -> Choice:
    if profile.is_disturbed:
        why += f", and not stored: {profile.doubt}"
    choice = (plan and _rebuilt(profile, plan, why)) or _sticky_fallback(profile, _UNSTORED)
    is_pinned = plan and profile.limits.reproducible
    choice.doubt = None if is_pinned else profile.doubt
    return choice


def _sticky_fallback(profile: Profile, why: str) -> Choice:
    """The rule's choice, which under REPRODUCIBLE no later result replaces in this process."""
    if profile.limits.reproducible:
        state.process.sticky_fallbacks.add(
            _request(profile.problem, profile.limits, profile.settings)
        )
    return by_rule.choose(profile.problem, profile.limits, why)


def _request(problem: Problem, limits: Limits, settings: Settings) -> int:
    return hash((problem, limits, settings.cache_dir, settings.on_miss))


def _settle(profile: Profile) -> Plan | None:
    """Store the results, and return the plan to run; None if it is left to the rules."""
    problem, limits = profile.problem, profile.limits
    winner = profile.winner
    if winner is None:
        winner = candidates.torch_trial(problem)
        message = f"no candidate passed for {problem}, so torch runs; explain() has the reasons"
        warn_once(("unverified", profile.store.folder), message)
    else:
        by_rule.warn_of_overrule(problem, limits, winner, profile.trials)
    plan = TOO_SHORT if winner.is_torch and profile.is_too_short else winner.plan
    if limits.reproducible and winner.attributes.reproducible and not profile.doubt:
        return profile.save(pin=plan)
    profile.save()
    if limits.reproducible and profile.doubt:
        outcome = "no winner is stored, and the rule chooses for the life of this process"
        warn_once("unpinned", f"while {problem} was tuned, {profile.doubt}; {outcome}")
    elif profile.is_disturbed:
        outcome = "its result serves this process, and is not stored"
        warn_once("disturbed", f"while {problem} was tuned, {profile.doubt}; {outcome}")
    return None if limits.reproducible else plan


def _rebuilt(profile: Profile, plan: Plan, why: str) -> Choice | None:
    limits = profile.limits
    admitted = limits.admitted(profile.trials)
    if plan == TOO_SHORT:
        why += "; too short to repay a launch from Python, so nothing else is tried"
    trials = tuple(
        trial
        if trial in admitted or trial.is_disqualified
        else replace(trial, status="excluded", reason=limits.objection(trial) or "not forced")
        for trial in profile.trials
    )
    try:
        return Choice(profile.problem, plan, limits.reproducible, why, trials)
    except Exception as error:
        reraise_if_fatal(error)
        name, problem = plan_name(plan), profile.problem
        if isinstance(error, CannotRunNow):
            warn_once(("run", name), f"{name} cannot serve {problem} now: {error}")
        else:
            profile.store.warn(f"cannot rebuild {name} for {problem}: {summarise(error)}")
        return None
