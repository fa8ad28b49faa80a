"""The sources of algorithms that this process knows, and the plans made of them."""

from collections.abc import Iterator

from megapick.core import state
from megapick.core.algorithm import TORCH, Algorithm, Plan, Rewrite, Source
from megapick.core.problem import Problem
from megapick.core.trial import Trial
from megapick.errors import reraise_if_fatal, summarise, suppress, warn_once
from megapick.runtime.c_compiler import CompilerFault


class CannotRebuild(Exception):
    """A stored plan names an algorithm that this process does not have."""


def add(source: Source, operator: str | None = None) -> None:
    if operator is not None and (None, source.name) in state.process.sources:
        raise ValueError(f"{source.name!r} is the name of a built-in algorithm")
    state.process.sources[operator, source.name] = source


def remove(name: str, operator: str | None = None) -> None:
    if state.process.sources.pop((operator, name), None) is None:
        raise ValueError(f"no algorithm {name!r} is registered for {operator!r}")


def has_users_algorithms() -> bool:
    return any(operator is not None for operator, _ in state.process.sources.copy())


def runs_users_code(plan: Plan) -> bool:
    return any((None, step.source) not in state.process.sources for step in plan)


def is_for_any_size(plan: Plan) -> bool:
    sources = (state.process.sources.get((None, step.source)) for step in plan)
    return all(source and source.is_for_any_size for source in sources)


def successor(plan: Plan) -> Plan:
    """A stored plan, with each built-in algorithm in its present version."""
    sources = (state.process.sources.get((None, step.source)) for step in plan)
    pairs = zip(plan, sources, strict=True)
    return tuple(step._replace(version=(source or step).version) for step, source in pairs)


def all_sources() -> list[Source]:
    """In the order of trial: torch, then users' own, then the rest as they were added."""
    sources = state.process.sources.copy()
    ranked = sorted(sources.items(), key=lambda kv: (kv[0][1] != TORCH, kv[0][0] is None))
    return [source for _, source in ranked]


def versions() -> set[tuple[str, str]]:
    """Each source's name and version."""
    return {(source.name, source.version) for source in all_sources()}


def sources_for(problem: Problem, name: str | None = None) -> dict[str, Source]:
    """Of that name, if one is given: asking all takes longer than a small call."""
    named = (source for source in all_sources() if name in (None, source.name))
    return {source.name: source for source in named if _supports(source, problem)}


def _supports(source: Source, problem: Problem) -> bool:
    if not (problem.is_product or source.takes_any_operator):
        return False
    if problem.dtype.is_complex and not source.takes_complex:
        return False
    if problem.is_narrow and not source.takes_narrow:
        return False
    allowed = ("ieee", problem.flags.precision)
    if source.multiplies and problem.flags.product_precision not in allowed:
        return False
    try:
        return bool(source.supports(source.supported_part(problem)))
    except Exception as error:
        reraise_if_fatal(error)
        message = f"{source.name} is left out: its supports() raised {summarise(error)}"
        warn_once(("supports", source.name), message)
        return False


def walk(problem: Problem, plan: Plan) -> Iterator[tuple[Problem, Problem, Algorithm]]:
    """Each step's problem, the part that it supports, and its algorithm."""
    for depth, step in enumerate(plan, start=1):
        named = [one for one in state.process.sources.copy().values() if one.name == step.source]
        source = next((source for source in named if _supports(source, problem)), None)
        if source is None or source.version != step.version:
            raise CannotRebuild(f"{step.name} (version {step.version}) is not available")
        part = source.supported_part(problem)
        algorithm = source.rebuild(part, step)
        if isinstance(algorithm, Rewrite) != (depth < len(plan)):
            raise CannotRebuild(f"the steps after {step.name} do not fit it")
        yield problem, part, algorithm
        if isinstance(algorithm, Rewrite):
            problem = algorithm.subproblem(part)


def new_trial(problem: Problem, algorithm: Algorithm, inner: Trial | None = None) -> Trial:
    """An untried candidate; a rewrite takes on the attributes and memory of its `inner`."""
    plan, attributes = (algorithm.step,), algorithm.attributes(problem)
    workspace = 0
    with suppress(CompilerFault):  # a kernel that cannot be built now does not run either
        workspace = algorithm.workspace_bytes(problem)
    if inner is None:
        return Trial(plan, attributes, workspace)
    return Trial(
        plan + inner.plan, attributes.combined(inner.attributes), workspace + inner.workspace_bytes
    )


def for_other_sizes(problem: Problem, plan: Plan) -> Plan | None:
    """A plan of this problem's, for the same layer at other sizes."""
    pairs = zip(walk(problem, plan), plan, strict=True)
    steps = [algorithm.for_other_sizes(part, step) for (_, part, algorithm), step in pairs]
    return None if None in steps else tuple(filter(None, steps))


def family_of(plan: Plan) -> tuple[str, ...]:
    sources = {source.name: source for source in all_sources()}
    return tuple(sources[s.source].family(s) if s.source in sources else s.name for s in plan)


def trial_of(problem: Problem, plan: Plan) -> Trial:
    """The plan as an untried candidate. Raises if it does not support the problem."""
    trial = None
    for _, part, algorithm in reversed(list(walk(problem, plan))):
        trial = new_trial(part, algorithm, trial)
    assert trial is not None
    return Trial(plan, trial.attributes, trial.workspace_bytes)
