"""From a captured graph to the program that serves it, by the strategy."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from megapick import by_profile, selector
from megapick.counters import counters
from megapick.devices import DEVICES
from megapick.graph import (
    comparison,
    fusion,
    merging,
    nodes,
    placement,
    plan,
    recognise,
    small_kernels,
    summary,
)
from megapick.graph.assembly import Assembly
from megapick.graph.costs import Costs, likely_channels_last
from megapick.graph.plan import GraphPlan
from megapick.graph.program import Program
from megapick.graph.simplify import simplify
from megapick.report import GraphReport
from megapick.state import State
from megapick.store.files import open_store
from megapick.strategy import Strategy
from megapick.tuning import turns
from megapick.tuning.ranking import LEAST_MARGIN

# Reproducible requests whose plan could not be stored. The bits must not change later.
_answered_by_rule: set[tuple[str, Path]] = set()


class Outcome(NamedTuple):
    program: Program | None  # None if the plain model serves
    report: GraphReport
    mismatch: str | None = None


class Planner:
    """`plain` runs the model itself on `inputs`, and `expected` are the leaves of its output."""

    def __init__(
        self,
        name: str,
        captured: Graph,
        inputs: Sequence[Any],
        plain: Callable[[], list[Any]],
        expected: list[Any],
    ) -> None:
        self._name, self._captured, self._inputs, self._plain = name, captured, inputs, plain
        self._expected = expected
        self._graph = nodes.copy_of(captured)
        simplify(self._graph)
        recognise.recognise_layers(self._graph)
        fusion.fuse(self._graph)

    def solve(self, epoch: State) -> Outcome:
        layers = nodes.layers(self._graph)
        if not layers:
            why = "it has no convolution or product with constant weights"
            return Outcome(None, GraphReport(self._name, "plain", why))
        outcome = _Attempt(self, epoch).outcome()
        chosen = summary.chosen_trials(outcome.report)
        if outcome.mismatch and any(trial.attributes.transform for trial in chosen):
            # A model that amplifies rounding errors may still do with the exact algorithms.
            exact = State(epoch.strategy, replace(epoch.settings, allow_transforms=False))
            return _Attempt(self, exact).outcome()
        return outcome


class _Attempt:
    def __init__(self, planner: Planner, epoch: State) -> None:
        self._graph, self._captured = planner._graph, planner._captured
        self._inputs, self._plain = planner._inputs, planner._plain
        self._expected = planner._expected
        weight = nodes.layers(self._graph)[0][1].weight
        device = DEVICES[weight.device]
        assert device is not None
        self._device, self._dtype, self._epoch = device, weight.dtype, epoch
        self._limits = epoch.limits(selector.wants_reproducible(epoch, device, "conv"))
        self._subject = plan.Subject(planner._name, self._graph, device)
        self._built: dict[str, tuple[Program, list[Any]]] = {}

    def outcome(self) -> Outcome:
        chosen, why = self._choose()
        report = partial(summary.report, str(self._subject), chosen)
        if chosen.keeps_plain:
            return Outcome(None, report("plain", f"the optimized one was not faster; {why}"))
        program, outputs = self._build(chosen)
        allowed = max(
            comparison.tolerance(
                layer.weight.dtype, self._device.switches(family, self._dtype).precision
            )
            for _, layer in nodes.layers(self._graph)
            for family in ("conv", "matmul")
        )
        # Never stored, since it depends on the weights.
        mismatch = comparison.difference(outputs, self._expected, allowed)
        if mismatch:
            return Outcome(None, report("plain", f"optimized, {mismatch}", program), mismatch)
        return Outcome(program, report("optimized", why, program))

    def _choose(self) -> tuple[GraphPlan, str]:
        settings, subject, limits = self._epoch.settings, self._subject, self._limits
        if Strategy.PROFILE not in self._epoch.strategy:
            return self._by_rule(), "HEURISTIC"
        store = open_store(settings.cache_dir)
        request = (repr([subject.as_data(), limits]), store.folder)
        if request not in _answered_by_rule:
            if stored := plan.load(store, subject, limits):
                counters.store_hits += 1
                return stored, "from the stored plan"
            if settings.record or settings.on_miss != "tune":
                # The rule's layers are those that `record` notes, so they may have been tuned.
                return self._by_rule(), "no plan is stored, and none may be tuned"
            if not by_profile.has_time_left(settings):
                return self._by_rule(), "total_time_budget is spent"
            if not limits.reproducible or store.can_write(subject):
                with turns.turn_on(self._device):
                    stored = plan.load(store, subject, limits)  # by whoever had the last turn
                    with self._same_random_numbers():
                        stored = stored or plan.save(store, subject, limits, self._search())
                if stored:
                    return stored, "tuned in this process"
        _answered_by_rule.add(request)
        return self._by_rule(), "no plan could be stored"

    def _by_rule(self) -> GraphPlan:
        is_last = likely_channels_last(self._device, self._dtype)
        return GraphPlan([nodes.key_of(node) for node in placement.images(self._graph) if is_last])

    def _search(self) -> GraphPlan:
        start, spent = time.perf_counter(), counters.tuning_seconds
        # A search that has begun is finished, since its plan is stored for good.
        unhurried = replace(self._epoch.settings, total_time_budget=math.inf)
        self._epoch = replace(self._epoch, settings=unhurried)
        costs = Costs(self._device, self._epoch, self._limits)
        groups = filter(costs.merging_pays, merging.siblings(self._graph))
        uniform = replace(
            self._by_rule(),
            merged=[nodes.key_of(group[0]) for group in groups],
            compiles=small_kernels.are_allowed(self._limits),
        )
        last = placement.cheapest_layouts(self._graph, costs.of_node, costs.of_conversion)
        # The cut trusts many noisy times, so the rule's layouts get their turn too.
        plans = [uniform]
        if last != set(uniform.channels_last):
            plans.append(replace(uniform, channels_last=sorted(last)))
        programs = [self._build(candidate)[0] for candidate in plans]
        calls = [partial(program, self._inputs) for program in programs]
        before, *times = costs.of_whole_calls([self._plain, *calls])
        best = times.index(min(times))
        original = Program(self._assembly(nodes.copy_of(self._captured), GraphPlan())[0])
        rows = summary.times(original, programs[best], self._inputs, costs.timer)
        counters.problems_profiled += 1
        counters.tuning_seconds = spent + time.perf_counter() - start
        keeps_plain = times[best] * (1 + LEAST_MARGIN) > before
        return replace(
            plans[best], keeps_plain=keeps_plain, seconds=[before, times[best]], rows=rows
        )

    def _build(self, chosen: GraphPlan) -> tuple[Program, list[Any]]:
        key = repr([chosen.channels_last, chosen.merged, chosen.compiles])
        if key not in self._built:
            graph = nodes.copy_of(self._graph)
            for group in merging.siblings(graph):
                if nodes.key_of(group[0]) in chosen.merged:
                    merging.merge(group)
            graph, outputs = self._assembly(graph, chosen)
            self._built[key] = Program(graph), outputs
        return self._built[key]

    def _assembly(self, graph: Graph, chosen: GraphPlan) -> tuple[Graph, list[Any]]:
        choose = partial(selector.select, epoch=self._epoch)
        assembly = Assembly(graph, set(chosen.channels_last), choose, chosen.compiles)
        with self._same_random_numbers():
            return graph, assembly.run(self._inputs)

    def _same_random_numbers(self) -> Any:
        """So that every first run of a program draws what the model drew for `expected`."""
        location = self._device.location
        gpus = [location] if location.type == "cuda" else []
        return torch.random.fork_rng(gpus, enabled=nodes.draws_random_numbers(self._graph))
