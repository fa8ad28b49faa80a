"""A choice that needs no timing: the rule's pick, or what `force` and `deny` ask for."""

from dataclasses import replace

from megapick.algorithms.rules import is_slow_path
from megapick.core import state
from megapick.core.algorithm import TORCH, Attributes
from megapick.core.problem import Problem
from megapick.core.trial import LOSES_NANS, Limits, Trial
from megapick.errors import logger, summarise, warn_once
from megapick.runtime import registry
from megapick.runtime.prepared import Choice
from megapick.selection import candidates
from megapick.tuning.isolation import isolated
from megapick.tuning.known_answer import KnownAnswer
from megapick.tuning.verify import verify


def choose(problem: Problem, limits: Limits, why: str, may_run: bool = True) -> Choice:
    pick = candidates.by_rule(problem, limits)
    requested = candidates.by_name(problem, limits.force) if limits.force and may_run else []
    if may_run and pick.is_torch and limits.objection(pick) == "denied":
        requested += [t for t in candidates.by_name(problem, "*") if t.attributes == Attributes()]
    requested = limits.admitted(requested)
    if may_run and _needs_verifying(problem, pick):
        requested, pick = [*requested, pick], candidates.torch_trial(problem)
    checked = []
    for trial in requested:
        checked.append(verified(problem, trial))
        if checked[-1].is_verified and limits.objection(checked[-1]) is None:
            pick = checked[-1]
            break
    warn_of_overrule(problem, limits, pick, checked)
    trials = tuple(checked if pick in checked else [pick, *checked])
    choice = Choice(problem, pick.plan, limits.reproducible, why, trials)
    choice.avoids_slow_path = is_slow_path(problem)
    return choice


def after_failure(problem: Problem, reproducible: bool, error: Exception) -> Choice:
    """torch, for a problem whose choosing has raised an error that is not fatal."""
    problem.device.raise_if_lost()
    why = f"choosing raised {summarise(error)}"
    logger.info("choosing for %s failed", problem, exc_info=error)
    warn_once("choosing", f"torch answers {problem}, because {why}")
    return Choice(problem, candidates.torch_trial(problem).plan, reproducible, why)


def _needs_verifying(problem: Problem, pick: Trial) -> bool:
    """The rules vouch for our kernels, for torch's products, and for eager's own convolution."""
    if pick.plan[-1].name != TORCH:
        return not registry.is_for_any_size(pick.plan[-1:])
    return problem.is_conv and not pick.is_torch


def verified(problem: Problem, trial: Trial) -> Trial:
    """Verify a candidate that no rule vouches for. Its rough time is thrown away."""

    def on_private_inputs() -> Trial:
        answer = KnownAnswer(problem)
        assert answer.operands[0] is not None
        return verify(problem, trial, answer, problem.device.timer(answer.operands[0], 0))[0]

    with state.tuning_lock, isolated(problem.device):
        trial = on_private_inputs()
    return replace(trial, seconds=None, loop_seconds=None)


def warn_of_overrule(problem: Problem, limits: Limits, pick: Trial, trials: list[Trial]) -> None:
    unfit = next((t for t in trials if t.name == limits.force and t.is_disqualified), None)
    hides_nans = [t for t in trials if limits.objection(t) == LOSES_NANS]
    if unfit is not None:
        message = f"{unfit.name} is forced but cannot serve {problem}: {unfit.reason}"
        warn_once(("forced", unfit.name), message)
    elif limits.is_forced(*hides_nans) and not limits.is_forced(pick):
        warn_once(("forced", limits.force), f"{limits.force} is forced, but {LOSES_NANS}")
    elif source := _source_without_forced_variation(problem, limits, [pick, *trials]):
        why = f"{source} does not offer it for {problem}; force {source!r} for what it does"
        warn_once(("forced", limits.force), f"{limits.force} is forced, but {why}")
    elif _is_forced_but_not_listed(problem, limits) and not limits.is_forced(pick):
        why = f"it is not listed for {problem}, where it cannot win"
        warn_once(("forced", limits.force), f"{limits.force} is forced, but {why}")
    elif pick.is_torch and limits.objection(pick) == "denied":
        warn_once("denied", f"torch is denied, but nothing else can serve {problem}")
    elif limits.reproducible and not pick.attributes.reproducible:
        advice = "set torch.backends.cudnn.deterministic, and not cudnn.benchmark"
        warn_once("irreproducible", f"no reproducible algorithm can serve {problem}; {advice}")


def _is_forced_but_not_listed(problem: Problem, limits: Limits) -> bool:
    if limits.force is None:
        return False
    name = limits.force.partition(":")[0]
    source = candidates.usable_sources(problem).get(name)
    return source is not None and not source.is_promising(problem)


def _source_without_forced_variation(
    problem: Problem, limits: Limits, trials: list[Trial]
) -> str | None:
    """A source's variations differ by problem, so `check_names` cannot know them."""
    source, _, variation = (limits.force or "").partition(":")
    if not variation or limits.is_forced(*trials) or not candidates.by_name(problem, source):
        return None
    return source
