"""Candidates beyond those listed: variations on whichever are leading the race."""

import math
from collections.abc import Callable, Iterator, Mapping

from megapick.core.algorithm import Plan, Rewrite, Source
from megapick.core.problem import Problem
from megapick.core.trial import Limits, Trial
from megapick.errors import logger, reraise_if_fatal
from megapick.runtime import registry
from megapick.tuning import ranking
from megapick.tuning.search import best_first

_REWRITES_VARIED = 3
LEADERS_VARIED = 8  # many have no valid neighbour
_COMPILED_VARIATIONS = 4  # each costs a run of the compiler
_WORTH_VARYING_SECONDS = 50e-6  # below this, a call on a CPU is mostly overhead


def vary(
    problem: Problem,
    limits: Limits,
    is_full_search: bool,
    sources: Mapping[str, Source],
    known: set[Plan],
    results: Callable[[], list[Trial]],
    tuned_inside: Callable[[Rewrite], Trial | None],
) -> Iterator[Trial]:
    """The leaders' neighbours, and the leading rewrites with a tuned algorithm inside."""
    on_cpu = problem.device.kind == "cpu"
    found: dict[Plan, Trial] = {}
    compiled = 0

    def leaders(within: float) -> list[Trial]:
        admitted = limits.admitted(list(map(limits.mode.priced, results())))
        return [t for t in ranking.contenders(admitted, within) if not t.is_torch]

    def direct_leaders() -> list[Plan]:
        may_compile = compiled < _COMPILED_VARIATIONS or limits.op_compile
        # A kernel that is behind is not worth compiling again, as a listed engine is worth trying.
        close = [t for t in leaders(1.1) if may_compile and t.attributes.compiled]
        if not limits.op_compile and not problem.in_graph:
            torchs = min((ranking.time_of(t) for t in results() if t.is_torch), default=math.inf)
            close = [t for t in close if ranking.time_of(t) * (1 + ranking.LEAST_MARGIN) < torchs]
        trials = [t for t in leaders(1.5) if not t.attributes.compiled or t in close[:1]]
        return [trial.plan for trial in trials if not trial.plan[1:]][:LEADERS_VARIED]

    def neighbours(plan: Plan) -> Iterator[Plan]:
        source = sources[plan[0].source]
        if source.has_untested_neighbours and not is_full_search:
            return
        part = source.supported_part(problem)
        for neighbour in source.neighbours(part, plan[0]):
            trial = registry.new_trial(part, neighbour)
            if limits.objection(trial) is None:
                yield found.setdefault(trial.plan, trial).plan

    best = min(map(ranking.time_of, results()))
    is_settled = any(trial.name == limits.force for trial in results())
    if is_settled or (on_cpu and best < _WORTH_VARYING_SECONDS and not limits.op_compile):
        return
    try:
        # Rewrites first, and from further behind: they ran with an untuned algorithm inside.
        names = dict.fromkeys(t.plan[0].source for t in leaders(1.5 if on_cpu else 2.5))
        rewrites = [source for name in names if isinstance(source := sources[name], Rewrite)]
        for rewrite in [r for r in rewrites if r.tunes_inner(problem.unfused)][:_REWRITES_VARIED]:
            trial = tuned_inside(rewrite)
            if trial and trial.plan not in known and limits.objection(trial) is None:
                yield trial
        for plan in best_first(direct_leaders, neighbours, known):
            compiled += found[plan].attributes.compiled
            yield found[plan]
    except Exception as error:
        reraise_if_fatal(error)
        logger.info("varying the leaders for %s failed", problem, exc_info=True)
