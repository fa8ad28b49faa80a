"""What a class of sizes runs: a ranking of plans, of which each size takes the first that fits.

Under REPRODUCIBLE the first ranking stored stands, and a size's own pin comes before it. So that no
process runs the ranking where another is pinning something else, both are written under one lock,
a size's own pin follows any ranking that is there, and a reader looks at the ranking first.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from megapick.algorithms.compiled import library
from megapick.core import state
from megapick.core.algorithm import TORCH, Attributes, Plan, Step
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.state import counters
from megapick.core.trial import Limits, Trial, leads
from megapick.errors import logger, reraise_if_fatal, suppress
from megapick.runtime import registry
from megapick.runtime.prepared import TOO_SHORT, Choice
from megapick.selection import candidates
from megapick.selection.profiler import Profile
from megapick.store.entry import Entry
from megapick.tuning.picking import is_too_short, pick, time_of

TORCH_PLAN: Plan = (Step(TORCH, "1", TORCH),)


@dataclass(slots=True)
class Ranking:
    plans: list[Plan]
    why: str
    is_timed: bool  # at a size of this class, which then needs no search
    seconds: float = 0.0  # that a call is expected to take; 0 if that is not known
    is_in_doubt: bool = False  # then its times were not stored, and nor is it
    loaded_for: Problem | None = None  # if it came from the store
    used_seconds: float = 0.0
    leads: dict[str, float] = field(default_factory=dict)  # over torch, by a plan's first source
    leader: Choice | None = None  # the first plan, prepared for some size


def from_times(problem: Problem, limits: Limits, tuned: Choice) -> Ranking:
    """The algorithms that are built for no one size, fastest first, down to torch."""
    growth = sizes.work(problem) / sizes.work(tuned.problem)
    fit = (t for t in tuned.report.trials if t.is_verified and not t.attributes.shape_specific)
    remaining = limits.admitted([limits.mode.priced(_grown(trial, growth)) for trial in fit])
    baseline = next((trial for trial in remaining if trial.is_torch), None)
    if baseline and is_too_short(baseline, limits.mode):
        why = f"too short to make up for a launch from Python, going by {tuned.problem}"
        return Ranking([TOO_SHORT], why, is_timed=True)
    seconds, plans = min(map(time_of, remaining), default=0.0), list[Plan]()
    while best := pick(problem, limits, remaining):
        if best.is_torch:
            plans.append(best.plan)
            break
        remaining = [trial for trial in remaining if trial.plan != best.plan]
        with suppress(Exception):
            plans += filter(None, [registry.for_other_sizes(tuned.problem, best.plan)])
    is_timed = sizes.class_of(problem) == sizes.class_of(tuned.problem)
    why = f"reused from {tuned.problem}"
    return Ranking(
        plans, why, is_timed, seconds, bool(tuned.doubt), leads=leads(tuned.report.trials)
    )


def _grown(trial: Trial, factor: float) -> Trial:
    """With the times for so many times the work. The host's time for a GPU's call stays."""
    assert trial.seconds is not None
    assert trial.loop_seconds is not None
    if trial.kernel_seconds is None:
        return replace(
            trial, seconds=trial.seconds * factor, loop_seconds=trial.loop_seconds * factor
        )
    seconds = trial.kernel_seconds * factor
    return replace(trial, seconds=seconds, loop_seconds=seconds, kernel_seconds=seconds)


def load(profile: Profile) -> Ranking | None:
    stored = _in_entry(profile.store.load(sizes.class_of(profile.problem)), profile)
    counters.store_hits += bool(stored)
    return stored and replace(stored, loaded_for=profile.problem)


def _in_entry(entry: Entry, profile: Profile) -> Ranking | None:
    limits = profile.limits
    plans = entry.pins.get(limits.key)
    # A new or edited algorithm gets its trial, unless the bits must stay or nothing may be tuned.
    must_stay = limits.reproducible or not profile.settings.may_tune
    if not plans or not (must_stay or entry.listed >= registry.versions()):
        return None
    why = "stored for its class of sizes"
    return Ranking(plans, why, limits.key in entry.budgets, leads=leads(entry.trials.values()))


def save(profile: Profile, ranking: Ranking) -> Ranking | None:
    """Offer a ranking, and get back the one that stands; None if none could be stored."""
    subject, limits = sizes.class_of(profile.problem), profile.limits

    def offer(entry: Entry) -> None:
        if _in_entry(entry, profile) is None or (ranking.is_timed and not limits.reproducible):
            entry.pins[limits.key] = ranking.plans
            for plan in (*ranking.plans, TORCH_PLAN):  # with torch's time as the unit
                if lead := ranking.leads.get(plan[0].source):
                    entry.record([Trial(plan, Attributes(), 0, "ok", "", 1 / lead, 1 / lead)])
            if not limits.reproducible:
                entry.listed |= registry.versions()
            if ranking.is_timed:
                entry.budgets[limits.key] = 0.0  # the format's mark for it

    with locked(profile) as is_locked:
        entry = profile.store.update(subject, offer) if is_locked else None
    standing = None if entry is None else _in_entry(entry, profile)
    return ranking if standing and standing.plans == ranking.plans else standing


def locked(profile: Profile) -> contextlib.AbstractContextManager[bool]:
    return profile.store.machine_locked(profile.problem)


def fitting(profile: Profile, ranking: Ranking) -> Iterator[Trial]:
    """The plans that support this size, in today's versions. Raises if this process lacks one."""
    problem, limits = profile.problem, profile.limits
    sources = {source.name: source for source in state.process.sources.copy().values()}
    unfit = {registry.family_of(t.plan) for t in profile.entry.trials.values() if t.is_disqualified}
    for plan in ranking.plans:
        if unfit and registry.family_of(plan) in unfit:
            continue
        if plan[0].name == TORCH:
            trial = candidates.torch_trial(problem)
            yield Trial(plan, trial.attributes, 0) if plan == TOO_SHORT else trial
            continue
        for step in plan:
            source = sources.get(step.source)
            if source is None or (source.is_for_any_size and library.why_missing()):
                raise registry.CannotRebuild(f"{step.name} is not available")
        try:
            current = tuple(step._replace(version=sources[step.source].version) for step in plan)
            trial = registry.trial_of(problem, current)
        except Exception as error:
            reraise_if_fatal(error)
            logger.debug("%s cannot reuse %s", problem, plan[0].name, exc_info=True)
            continue
        if limits.objection(trial) is None and sources[plan[0].source].is_promising(problem):
            yield trial
