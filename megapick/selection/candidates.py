"""Choosing by rule: the candidates of a problem, and the pick among them that needs no timing."""

from collections.abc import Iterator
from dataclasses import replace

from megapick.algorithms.rules import preferred_sources
from megapick.core import state
from megapick.core.algorithm import TORCH, Algorithm, Rewrite, Source
from megapick.core.problem import Problem
from megapick.core.trial import Limits, Trial, matches
from megapick.errors import reraise_if_fatal, summarise, warn_once
from megapick.runtime import registry

DEEPEST_REWRITE = 3  # each level multiplies the candidates

# The rewrites that led to a sub-problem. None is applied twice, so there are no cycles.
Ancestors = tuple[str, ...]


def usable_sources(
    problem: Problem, ancestors: Ancestors = (), named: str | None = None
) -> dict[str, Source]:
    return {
        name: source
        for name, source in registry.sources_for(problem, named).items()
        if name not in ancestors
        and not (isinstance(source, Rewrite) and len(ancestors) >= DEEPEST_REWRITE)
    }


def inner_limits(limits: Limits, outer_bytes: int) -> Limits:
    """The limits on a sub-problem. `force` and a ban on torch apply to the outermost step."""
    remaining = limits.workspace_limit
    return replace(
        limits,
        force=None,
        deny=tuple(pattern for pattern in limits.deny if pattern != TORCH),
        workspace_limit=None if remaining is None else max(0, remaining - outer_bytes),
    )


def offered(problem: Problem, source: Source, ancestors: Ancestors = ()) -> list[Trial] | None:
    """A source's candidates, each rewrite with the rule's pick inside it. None if that fails."""
    problem = source.supported_part(problem)
    try:
        return [
            trial
            for algorithm in source.algorithms(problem)
            for trial in _with_inner(problem, algorithm, ancestors)
        ]
    except Exception as error:
        reraise_if_fatal(error)
        message = f"{source.name} is left out: listing it for {problem} raised {summarise(error)}"
        warn_once(("listing", source.name), message)
        return None


def _with_inner(problem: Problem, algorithm: Algorithm, ancestors: Ancestors) -> Iterator[Trial]:
    if not isinstance(algorithm, Rewrite):
        yield registry.new_trial(problem, algorithm)
        return
    subproblem = algorithm.subproblem(problem)
    inner = by_rule(subproblem, Limits(), (*ancestors, algorithm.name))
    yield registry.new_trial(problem, algorithm, inner)
    if not inner.is_torch:
        # Also plainly, in case the limits exclude what the rule put inside.
        yield registry.new_trial(problem, algorithm, torch_trial(subproblem))


def torch_trial(problem: Problem) -> Trial:
    source = state.process.sources[None, TORCH]
    assert isinstance(source, Algorithm)
    return registry.new_trial(problem, source)


def by_rule(problem: Problem, limits: Limits, ancestors: Ancestors = ()) -> Trial:
    """The first candidate that the rules prefer and the limits allow, or else torch."""
    limits = replace(limits, allow_transforms=False)
    for name in preferred_sources(problem, limits):
        source = usable_sources(problem, ancestors, name).get(name)
        for trial in (source and offered(problem, source, ancestors)) or ():
            if limits.objection(trial) is None:
                return trial
    return torch_trial(problem)


def by_name(problem: Problem, name: str, ancestors: Ancestors = ()) -> list[Trial]:
    """The candidates called `name`, which may be a pattern, or a chain such as ``outer>inner``."""
    outer, _, inner = name.partition(">")
    found = []
    for source in usable_sources(problem, ancestors).values():
        if not inner:
            trials = offered(problem, source, ancestors) or ()
            found += [trial for trial in trials if matches(outer, trial.plan[0])]
        elif isinstance(source, Rewrite) and source.name == outer:
            part = source.supported_part(problem)
            inside = by_name(source.subproblem(part), inner, (*ancestors, outer))
            found += [registry.new_trial(part, source, trial) for trial in inside]
    return found
