"""Candidates beyond those listed: variations on whichever are leading the race."""

from collections.abc import Iterator, Mapping

from megapick.core.algorithm import Plan, Rewrite, Source
from megapick.core.trial import Trial
from megapick.errors import logger, reraise_if_fatal
from megapick.runtime import registry
from megapick.tuning import picking
from megapick.tuning.best_first import best_first
from megapick.tuning.tuner import Search

_REWRITES_VARIED = 3  # each is a search of its own
REWRITES_WITHIN_ON_GPU = 2.5  # of the leader's time, since torch's kernel inside may be far off
LEADERS_VARIED = 8  # many have no valid neighbour


class Variations:
    def __init__(self, search: Search, sources: Mapping[str, Source], known: set[Plan]) -> None:
        self._search, self._sources, self._known = search, sources, known
        self._problem, self._limits = search.problem, search.limits
        self._on_cpu = self._problem.device.kind == "cpu"
        self._found: dict[Plan, Trial] = {}
        self._are_wanted = not any(trial.name == self._limits.force for trial in search.results())

    def is_new(self, trial: Trial) -> bool:
        return trial.plan not in self._known and self._limits.objection(trial) is None

    def leading_rewrites(self) -> list[Rewrite]:
        within = picking.CONTENDING if self._on_cpu else REWRITES_WITHIN_ON_GPU
        leaders = self._leaders(within) if self._are_wanted else []
        sources = (self._sources[name] for name in dict.fromkeys(t.plan[0].source for t in leaders))
        rewrites = [source for source in sources if isinstance(source, Rewrite)]
        return [r for r in rewrites if r.tunes_inner(self._problem.unfused)][:_REWRITES_VARIED]

    def neighbours(self) -> Iterator[Trial]:
        """Try each before asking for the next, which is a neighbour of whatever leads by then."""
        if not self._are_wanted:
            return
        try:
            for plan in best_first(self._direct_leaders, self._neighbours_of, self._known):
                yield self._found[plan]
        except Exception as error:
            reraise_if_fatal(error)
            logger.info("varying the leaders for %s failed", self._problem, exc_info=True)

    def _leaders(self, within: float) -> list[Trial]:
        admitted = self._limits.admitted(
            list(map(self._limits.mode.priced, self._search.results()))
        )
        return [trial for trial in picking.contenders(admitted, within) if not trial.is_torch]

    def _direct_leaders(self) -> list[Plan]:
        """A compiled one is built anew for each, so it must lead, and the user must have asked."""
        leaders = self._leaders(picking.CONTENDING)
        recompiled = leaders[:1] if self._limits.op_compile else []
        trials = [t for t in leaders if not t.attributes.compiled or t in recompiled]
        return [trial.plan for trial in trials if not trial.plan[1:]][:LEADERS_VARIED]

    def _neighbours_of(self, plan: Plan) -> Iterator[Plan]:
        source = self._sources[plan[0].source]
        if source.has_untested_neighbours and self._search.settings.effort != "full":
            return
        part = source.supported_part(self._problem)
        for neighbour in source.neighbours(part, plan[0]):
            trial = registry.new_trial(part, neighbour)
            if self._limits.objection(trial) is None:
                yield self._found.setdefault(trial.plan, trial).plan
