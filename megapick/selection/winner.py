"""A problem's own winner: from the store, or by a search."""

from collections.abc import Hashable
from dataclasses import replace

from megapick.core import state
from megapick.core.algorithm import Plan, Source, plan_name
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.state import Epoch, counters
from megapick.core.trial import TIMES, Limits, Mode, Trial
from megapick.errors import (
    CannotRunNow,
    reraise_if_fatal,
    summarise,
    suppress,
    warn_once,
)
from megapick.runtime import registry
from megapick.runtime.prepared import TOO_SHORT, Choice
from megapick.selection import by_rule, candidates, rankings
from megapick.selection.profiler import Profile
from megapick.tuning import memory, windows
from megapick.tuning.picking import OUT_OF_TIME

UNSTORED = "no winner could be stored or rebuilt"

# Choices that could not be stored, with the algorithms that were tried. Without them, a busy
# program that changes a setting for each request would tune for each request.
UNSTORED_CHOICES = state.Slot(dict[Hashable, tuple[list[Source], Choice]])

# The algorithm cache, by problem, whether the choice had to be reproducible, and mode.
CHOICES = state.Slot(dict[tuple[Problem, bool, Mode], Choice])


def stored(profile: Profile, accepts_unfinished: bool) -> Choice | None:
    if not (profile.entry.trials or profile.entry.pins):
        return None  # at once, since every new size asks
    found = _stored_plan(profile, accepts_unfinished)
    counters.store_hits += bool(found)
    return _built(profile, *found) if found else None


def tuned(profile: Profile) -> Choice:
    sources, request = registry.all_sources(), profile.request.key
    earlier = state.process[UNSTORED_CHOICES].pop(request, None)
    if earlier and earlier[0] == sources and not state.thread.is_explaining:
        choice = earlier[1]
    elif shortage := memory.shortage(profile.problem):
        warn_once("memory", f"the rule chooses for {profile.problem}, because {shortage}")
        choice = sticky_fallback(profile, shortage)
        choice.doubt = shortage
    else:
        choice = _built(profile, *_search(profile))
    if choice.doubt:
        state.remember(state.process[UNSTORED_CHOICES], request, (sources, choice))
    return choice


def without_running(problem: Problem, limits: Limits, epoch: Epoch) -> Choice | None:
    """The stored winner, if there is one."""
    profile = Profile(problem, limits, epoch.settings)
    winner = profile.winner
    plan = profile.pinned() if limits.reproducible else winner and winner.plan
    if not plan or any(t.plan == plan and _lacks_window_check(problem, t) for t in profile.trials):
        return None
    return _rebuilt(profile, plan, "stored")


def in_full(problem: Problem, limits: Limits, settings: Settings, again: bool = False) -> Choice:
    """The problem's own winner, whatever other sizes there are, and however long it takes."""
    profile = Profile(problem, limits, settings.in_full(), again=again)
    return _built(profile, *(_stored_plan(profile, accepts_unfinished=False) or _search(profile)))


def has_time_left(settings: Settings) -> bool:
    if counters.tuning_seconds < settings.total_time_budget:
        return True
    warn_once("total", "total_time_budget is spent, so nothing more is tuned in this process")
    return False


def _stored_plan(profile: Profile, accepts_unfinished: bool) -> tuple[Plan | None, str] | None:
    for outdated in profile.outdated_winners() if accepts_unfinished else ():
        _pass_to_successor(profile, *outdated)
    if not _verify_windows(profile):
        return None, UNSTORED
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


def _lacks_window_check(problem: Problem, trial: Trial) -> bool:
    return trial.is_verified and not trial.keeps_windows and windows.applies(problem, trial)


def _verify_windows(profile: Profile) -> bool:
    """Run the window check on a winner that a release before it stored. False if it cannot now."""
    while True:
        pin = profile.limits.reproducible and profile.pinned()
        best = next((t for t in profile.trials if t.plan == pin), None) if pin else profile.winner
        if not best or not _lacks_window_check(profile.problem, best):
            return True
        old = profile.entry.trials[best.plan]  # with its times not priced for a mode
        with profile.recording_crashes():
            new = by_rule.verified(profile.problem, old)
        if not (new.is_verified or new.status == "wrong"):
            return False
        profile.record(replace(old, keeps_windows=True) if new.is_verified else new)
        profile.save()


def _search(profile: Profile) -> tuple[Plan | None, str]:
    with profile.request.searching() as may_search:
        if not may_search:
            return None, UNSTORED
        profile.reload()
        if found := _stored_plan(profile, accepts_unfinished=False):
            counters.store_hits += 1
            return found
        profile.list_new_sources()
        profile.tune()
        return _settle(profile), "tuned in this process"


def pinned(profile: Profile, choice: Choice) -> Choice:
    """Store the choice for good. If another process was first, its choice is the one returned.

    It serves even if it cannot be stored, so every reader of the store must come to the same one.
    """
    plan = _pin(profile, choice.plan)
    if plan in (None, choice.plan):
        return choice
    return _built(profile, plan, "the stored reproducible winner")


def _pin(profile: Profile, plan: Plan) -> Plan | None:
    """Offer a winner, unless the class of this size has one. Returns the one that stands."""
    problem = profile.problem
    if problem.in_graph or profile.again:
        return profile.save(pin=plan)
    with rankings.locked(profile) as is_locked:
        ranking = rankings.load(profile)
        if ranking is None or not is_locked:
            return profile.save(pin=plan if is_locked else None)
    for trial in rankings.fitting(profile, ranking):
        if trial.is_torch or by_rule.verified(problem, trial).is_verified:
            return profile.save(pin=trial.plan)
    return profile.save(pin=candidates.by_rule(problem, profile.limits).plan)


def _built(profile: Profile, plan: Plan | None, why: str) -> Choice:
    if profile.is_disturbed:
        why += f", and not stored: {profile.doubt}"
    choice = (plan and _rebuilt(profile, plan, why)) or sticky_fallback(profile, UNSTORED)
    is_pinned = plan and profile.limits.reproducible
    choice.doubt = None if is_pinned else profile.doubt
    choice.is_provisional = profile.is_brief
    return choice


def sticky_fallback(profile: Profile, why: str) -> Choice:
    """The rule's choice, which under REPRODUCIBLE no later result replaces in this process."""
    profile.request.leave_to_rule()
    return by_rule.choose(profile.problem, profile.limits, why)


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
        return _pin(profile, plan)
    profile.save()
    if profile.doubt and (limits.reproducible or profile.is_disturbed):
        profile.request.warn_of_doubt(str(problem), profile.doubt)
    return None if limits.reproducible else plan


def _rebuilt(profile: Profile, plan: Plan, why: str) -> Choice | None:
    limits = profile.limits
    admitted = limits.admitted(profile.trials)
    if plan == TOO_SHORT:
        why += "; too short to make up for a launch from Python, so nothing else is tried"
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
