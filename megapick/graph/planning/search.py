"""Finding a graph's plan: by the rule, in the store, or by timing."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from megapick.algorithms.compiled import between
from megapick.core import state
from megapick.core.caching import cached_property
from megapick.core.state import Epoch, counters
from megapick.core.trial import Limits
from megapick.graph import ir
from megapick.graph.execution.cuda_graph import Function
from megapick.graph.execution.decisions import Winner
from megapick.graph.execution.lowering import problem_of
from megapick.graph.execution.program import Program
from megapick.graph.passes import layout, merging
from megapick.graph.planning import plan, summary
from megapick.graph.planning.costs import Costs, likely_channels_last
from megapick.graph.planning.plan import GraphPlan, Subject
from megapick.graph.planning.selecting import Selecting
from megapick.runtime.devices.host_memory import returning_memory
from megapick.selection import pins, winner
from megapick.store.files import open_store
from megapick.strategy import Strategy
from megapick.tuning import brief, progress
from megapick.tuning.picking import LEAST_MARGIN

if TYPE_CHECKING:
    from megapick.graph.planning.planner import Planner

_UNSTORED = "no plan could be stored"


class PlanSearch:
    def __init__(self, planner: "Planner", subject: Subject, epoch: Epoch, limits: Limits) -> None:
        self._planner, self._graph, self._subject = planner, planner.graph, subject
        self._epoch, self._limits = epoch, limits
        self._built: dict[str, Program] = {}

    @cached_property
    def outline(self) -> Subject:
        return Subject(self._planner.name, self._graph, with_sizes=False)

    def choose(self) -> tuple[GraphPlan, str]:
        """The size of a first call is chance, so it takes the first plan for its graph at any."""
        settings, limits = self._epoch.settings, self._limits
        if Strategy.PROFILE not in self._epoch.strategy:
            return self.by_rule(), "HEURISTIC"
        if limits.batch_invariant:
            return self.by_rule(), "by rule, since batch_invariant is set"
        subject = self._subject if self._planner.is_example else self.outline
        store, request = open_store(settings.cache_dir), pins.Request(subject, limits, settings)
        if request.is_left_to_rule:
            return self.by_rule(), _UNSTORED
        stored = plan.load(store, subject, limits)
        if not stored and self._planner.is_example:  # releases up to 0.2.0 planned only on one
            stored = plan.load_released(store, subject, limits, self._graph)
        if stored:
            counters.store_hits += 1
            return stored, "from the stored plan"
        if not settings.may_tune:
            if not settings.record and (stored := plan.load(store, subject, limits, True)):
                return stored, "from a plan that was stored for other algorithms"
            # The rule's layers are those that `record` writes, so they may have been tuned.
            return self.by_rule(), "no plan is stored, and none may be tuned"
        if not winner.has_time_left(settings):
            return self.by_rule(), "total_time_budget is spent"
        # The graph is timed under the lock, but one that was lowered starts no backward pass.
        with state.tuning_lock, request.searching() as may_search:
            if may_search and not (stored := plan.load(store, subject, limits)):
                problems = {problem_of(one, n, False) for n, one in ir.layers(self._graph)}
                with progress.expecting(len(problems)):
                    found, doubt = self._search()
                if doubt is None:
                    stored = plan.save(store, subject, limits, found)
                    if stored and self._planner.is_example:
                        plan.save(store, self.outline, limits, stored)
                else:
                    request.warn_of_doubt(f"the plan for {subject}", doubt)
                    if not limits.reproducible:
                        return found, f"tuned in this process, and not stored: {doubt}"
        if stored:
            return stored, "tuned in this process"
        request.leave_to_rule()
        return self.by_rule(), _UNSTORED

    def by_rule(self) -> GraphPlan:
        device, dtype = self._subject.device, ir.layers(self._graph)[0][1].weight.dtype
        is_last = likely_channels_last(device, dtype)
        images = [ir.key_of(node) for node in layout.images(self._graph) if is_last]
        is_in_c = device.kind == "cpu" and bool(between.allowed_kinds(self._limits))
        merged = [
            ir.key_of(group[0]) for group in merging.siblings(self._graph) if merging.pays(group)
        ]
        return GraphPlan(images, merged, compiles=is_in_c)

    @returning_memory()
    def _search(self) -> tuple[GraphPlan, str | None]:
        """The best plan, and why it must not be stored."""
        start, spent = time.perf_counter(), counters.tuning_seconds
        # A search that has begun is finished, since its plan is stored for good.
        unhurried = replace(self._epoch.settings, total_time_budget=math.inf)
        self._epoch = replace(self._epoch, settings=unhurried)
        costs = Costs(self._subject.device, self._epoch, self._limits)
        uniform = self.by_rule()
        planner, plans = self._planner, [uniform]
        # A brief search times the other layout only if the rule's loses.
        is_settled = False
        if brief.is_wanted(self._epoch.settings):
            before, *times = self._race(plans, costs)
            is_settled = times[0] * (1 + LEAST_MARGIN) <= before
        if not is_settled:
            last = layout.cheapest_layouts(self._graph, costs.of_node, costs.of_conversion)
            # The cut trusts many noisy times, so the rule's layouts get their turn too.
            if last != set(uniform.channels_last):
                plans.append(replace(uniform, channels_last=sorted(last)))
            before, *times = self._race(plans, costs)
        programs, best = list(map(self.build, plans)), times.index(min(times))
        with planner.reference.same_random_numbers():
            rows = summary.times(planner.original, programs[best], planner.inputs, costs.timer)
        counters.problems_profiled += 1
        counters.tuning_seconds = spent + time.perf_counter() - start
        choices = [summary.choices_of(program) for program in programs]
        found = replace(
            plans[best],
            keeps_plain=times[best] * (1 + LEAST_MARGIN) > before,
            seconds=[before, times[best]],
            rows=rows,
            operands={key: choice.problem.operands for key, choice in choices[best].items()},
        )
        doubts = (choice.doubt for some in choices for choice in some.values() if choice.doubt)
        return found, next(doubts, costs.doubt)

    def _race(self, plans: list[GraphPlan], costs: Costs) -> list[float]:
        """The time of the plain graph, and then of each plan."""
        planner, programs = self._planner, list(map(self.build, plans))
        rivals: list[Function] = [planner.reference, *programs]
        if planner.plain_replay:
            rivals = [planner.plain_replay, *map(planner.replay, programs)]
        with planner.reference.same_random_numbers():
            return costs.of_whole_calls([partial(one, planner.inputs) for one in rivals])

    def build(
        self, chosen: GraphPlan, known: dict[str, Winner] | None = None, why: str = ""
    ) -> Program:
        key = repr([chosen.channels_last, chosen.merged, chosen.compiles])
        built = self._built.get(key)
        # Another process may have been first to store a plan, from other sizes.
        tuned = built and {k: c.problem.operands for k, c in summary.choices_of(built).items()}
        if built is None or chosen.operands not in ({}, tuned):
            decisions = Selecting(chosen, self._epoch, self._limits, known or {}, why)
            built = self._built[key] = self._planner.build(chosen, decisions)
        return built
