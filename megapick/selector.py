"""From a problem to a choice, by the strategy."""

from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from megapick import heuristic, registry, state
from megapick.algorithm import TORCH, Attributes, Plan, plan_name
from megapick.choice import Choice
from megapick.counters import counters
from megapick.device import Device, Family
from megapick.errors import NotTunedError, SettingError, logger, summarise, warn_once
from megapick.operators import OPERATORS
from megapick.problem import Problem
from megapick.profiler import Profile
from megapick.state import State
from megapick.strategy import Strategy
from megapick.trial import Limits, Trial
from megapick.tuning import tuner
from megapick.tuning.audition import audition
from megapick.tuning.isolation import isolated
from megapick.tuning.verify import Specimen

# Reproducible requests that had to be answered by rule, and why. No clear empties this: the
# bits must not change later in the process.
_answered_by_rule: dict[tuple[Problem, Limits, Path | None], str] = {}


def wants_reproducible(epoch: State, device: Device, family: Family) -> bool:
    return Strategy.REPRODUCIBLE in epoch.strategy or device.read_switches(family)[0]


def select(problem: Problem, epoch: State) -> Choice:
    reproducible = wants_reproducible(epoch, problem.device, OPERATORS[problem.op].family)
    key = (problem, reproducible)
    if (choice := epoch.choices.get(key)) is not None:
        return choice
    limits = epoch.limits(reproducible)
    _check_names(limits)
    if problem.device.is_capturing():
        # Nothing may be timed or synchronised, and a later call must still get its tuning.
        return _safely(_without_running, problem, limits, epoch)
    if Strategy.PROFILE not in epoch.strategy:
        return state.remember(epoch.choices, key, _safely(_by_heuristic, problem, limits, epoch))
    with state.tuning_lock:
        if (choice := epoch.choices.get(key)) is None:
            choice = state.remember(
                epoch.choices, key, _safely(_by_profile, problem, limits, epoch)
            )
            logger.info("%s runs %s: %s", problem, choice.report.chosen, choice.report.why)
        return choice


def _safely(
    choose: Callable[[Problem, Limits, State], Choice],
    problem: Problem,
    limits: Limits,
    epoch: State,
) -> Choice:
    """Whatever goes wrong in choosing, the user's call is still answered."""
    try:
        return choose(problem, limits, epoch)
    except (NotTunedError, Warning):  # both are raised at the user's wish
        raise
    except Exception as error:
        why = f"choosing raised {summarise(error)}"
        logger.info("choosing for %s failed", problem, exc_info=True)
        warn_once("choosing", f"torch answers {problem}, because {why}")
        return Choice(problem, heuristic.torch_trial(problem).plan, limits.reproducible, why)


def _by_heuristic(problem: Problem, limits: Limits, epoch: State) -> Choice:
    return _by_rule(problem, limits, "HEURISTIC")


def _check_names(limits: Limits) -> None:
    """Checked here rather than in `configure`, since an algorithm may be registered later."""
    if limits.force is None and not limits.deny:
        return
    names = sorted({source.name for source in registry.all_sources()})

    def is_unknown(chain: str) -> bool:
        sources = (step.partition(":")[0] for step in chain.split(">"))
        return not all(any(fnmatchcase(name, source) for name in names) for source in sources)

    valid = f"the algorithms are {', '.join(names)}"
    if limits.force is not None and is_unknown(limits.force):
        raise SettingError(f"force={limits.force!r} names no algorithm; {valid}")
    for pattern in filter(is_unknown, limits.deny):
        warn_once(("deny", pattern), f"deny={pattern!r} names no algorithm; {valid}")


def _by_rule(problem: Problem, limits: Limits, why: str, may_run: bool = True) -> Choice:
    pick = heuristic.by_rule(problem, limits)
    requested = heuristic.by_name(problem, limits.force) if limits.force and may_run else []
    if may_run and pick.is_torch and limits.objection(pick) == "denied":
        requested += [t for t in heuristic.by_name(problem, "*") if t.attributes == Attributes()]
    requested = limits.admitted(requested)
    if may_run and pick.plan[-1].name != TORCH:
        # The rules vouch for rewrites onto torch's operators, not for a vendor's kernel.
        requested, pick = [*requested, pick], heuristic.torch_trial(problem)
    checked = []
    for trial in requested:
        checked.append(_checked(problem, trial))
        if checked[-1].is_verified and limits.objection(checked[-1]) is None:
            pick = checked[-1]
            break
    _warn_of_overrule(problem, limits, pick, checked)
    trials = tuple(checked if pick in checked else [pick, *checked])
    return Choice(problem, pick.plan, limits.reproducible, why, trials)


def _checked(problem: Problem, trial: Trial) -> Trial:
    """Verify a candidate that no rule vouches for. Its rough time is thrown away."""
    with state.tuning_lock, isolated(problem.device):
        specimen = Specimen(problem)
        assert specimen.operands[0] is not None
        timer = problem.device.timer(specimen.operands[0], 0)
        trial, _ = audition(problem, trial, specimen, timer, tuner.SLOW_CALL_SECONDS)
    return replace(trial, seconds=None, loop_seconds=None)


def _warn_of_overrule(problem: Problem, limits: Limits, pick: Trial, trials: list[Trial]) -> None:
    unfit = next((t for t in trials if t.name == limits.force and t.is_disqualified), None)
    if unfit is not None:
        message = f"{unfit.name} is forced but cannot serve {problem}: {unfit.reason}"
        warn_once(("forced", unfit.name), message)
    elif pick.is_torch and limits.objection(pick) == "denied":
        warn_once("denied", f"torch is denied, but nothing else can serve {problem}")
    elif limits.reproducible and not pick.attributes.reproducible:
        advice = "set torch.backends.cudnn.deterministic, and not cudnn.benchmark"
        warn_once("irreproducible", f"no reproducible algorithm can serve {problem}; {advice}")


def _without_running(problem: Problem, limits: Limits, epoch: State) -> Choice:
    if Strategy.PROFILE in epoch.strategy:
        profile = Profile(problem, limits, epoch.settings)
        winner = profile.winner
        plan = profile.pinned() if limits.reproducible else winner and winner.plan
        if plan and (choice := _rebuilt(profile, plan, "stored")):
            return choice
    return _by_rule(problem, limits, "not tuned before the graph capture", may_run=False)


def _by_profile(problem: Problem, limits: Limits, epoch: State) -> Choice:
    settings = epoch.settings
    request = (problem, limits, settings.cache_dir)
    if request in _answered_by_rule:
        return _by_rule(problem, limits, _answered_by_rule[request])

    profile = Profile(problem, limits, settings)
    plan = profile.pinned() if limits.reproducible else None
    if plan is None:
        profile.list_new_sources()
    if plan is not None:
        counters.store_hits += 1
        why = "the stored reproducible winner"
    elif not profile.missing() or (settings.on_miss != "tune" and profile.winner):
        counters.store_hits += 1
        plan, why = _settle(profile), "from stored timings"
    elif settings.on_miss == "error":
        raise NotTunedError(f"no result is stored for {problem}, and on_miss is 'error'")
    elif settings.on_miss == "heuristic":
        return _by_rule(problem, limits, "nothing is stored, and on_miss is 'heuristic'")
    elif not limits.reproducible or profile.store.can_write(problem):
        profile.tune()
        plan, why = _settle(profile), "tuned in this process"
    if plan is not None and (choice := _rebuilt(profile, plan, why)):
        return choice

    why = "no winner could be stored or rebuilt"
    if limits.reproducible:
        _answered_by_rule[request] = why
    return _by_rule(problem, limits, why)


def _settle(profile: Profile) -> Plan | None:
    """Store the results, and return the plan to run; None if it is left to the rules."""
    problem, limits = profile.problem, profile.limits
    winner = profile.winner
    if winner is None:
        winner = heuristic.torch_trial(problem)
        message = f"no candidate passed for {problem}, so torch runs; explain() has the reasons"
        warn_once(("unverified", profile.store.folder), message)
    else:
        _warn_of_overrule(problem, limits, winner, profile.trials)
    if not limits.reproducible:
        profile.save()
        return winner.plan
    if winner.attributes.reproducible and not profile.ran_out_of_memory:
        return profile.save(pin=winner.plan)
    profile.save()
    if profile.ran_out_of_memory:
        profile.store.warn(f"memory ran out while tuning {problem}, so no winner is stored")
    return None


def _rebuilt(profile: Profile, plan: Plan, why: str) -> Choice | None:
    limits = profile.limits
    admitted = limits.admitted(profile.trials)
    trials = tuple(
        trial
        if trial in admitted or trial.is_disqualified
        else replace(trial, status="excluded", reason=limits.objection(trial) or "not forced")
        for trial in profile.trials
    )
    try:
        return Choice(profile.problem, plan, limits.reproducible, why, trials)
    except Exception as error:
        problem = profile.problem
        profile.store.warn(f"cannot rebuild {plan_name(plan)} for {problem}: {summarise(error)}")
        return None
