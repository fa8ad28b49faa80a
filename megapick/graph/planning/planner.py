"""From a captured graph to the program that serves it, by the strategy."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from megapick.core import state
from megapick.core.state import Epoch, counters
from megapick.core.trial import EAGER, REPLAY, Limits
from megapick.errors import NotTunedError, SettingError, suppress
from megapick.graph import ir
from megapick.graph.capture.export import Captured
from megapick.graph.execution import between, shipment
from megapick.graph.execution.cuda_graph import CannotReplay, Function, Replay
from megapick.graph.execution.program import Program
from megapick.graph.execution.shipment import Shipment, Winner
from megapick.graph.execution.solvers import problem_of
from megapick.graph.ir.symbols import OutsideGuards
from megapick.graph.passes import attention, fusion, layout, merging, patterns, recognise
from megapick.graph.passes.simplify import simplify
from megapick.graph.planning import plan, probes, summary
from megapick.graph.planning.comparison import Comparison, default_tolerance
from megapick.graph.planning.costs import Costs, likely_channels_last
from megapick.graph.planning.plan import GraphPlan
from megapick.report import GraphReport
from megapick.runtime.devices import DEVICES
from megapick.runtime.devices.cpu import sharing_ballast
from megapick.runtime.devices.host_memory import returning_memory
from megapick.selection import pins, selector, winner
from megapick.store.files import open_store
from megapick.strategy import Strategy
from megapick.tuning import brief, progress
from megapick.tuning.ranking import LEAST_MARGIN

_UNSTORED = "no plan could be stored"
_ROUNDING = ("ceil", "floor", "round", "sign", "trunc")


class Outcome(NamedTuple):
    program: Function | None  # None if the plain model serves, with no CUDA graph
    report: GraphReport
    warning: str | None = None
    at_other_shapes: Function | str = ""  # or why nothing serves them
    shipment: Shipment | None = None


class Options(NamedTuple):
    cuda_graph: bool = False
    tolerance: float | None = None

    @classmethod
    def checked(cls, cuda_graph: Any = False, tolerance: Any = None) -> "Options":
        is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
        if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
            raise SettingError(f"tolerance must be a number, zero or more, not {tolerance!r}")
        return cls(bool(cuda_graph), tolerance and float(tolerance))


class Planner:
    @returning_memory()
    def __init__(
        self, name: str, captured: Captured, example: Sequence[Any], options: Options
    ) -> None:
        self.name, self.captured, self.model = name, captured, captured.model
        self.graph, self._options = ir.copy_of(captured.graph), options
        simplify(self.graph)
        patterns.recognise_patterns(self.graph)
        attention.recognise_attention(self.graph)
        recognise.recognise_layers(self.graph)
        fusion.fuse(self.graph)
        for node, _ in ir.layers(self.graph) if self.model.autocast.dtypes else ():
            ir.info(node).may_be_untuned = True  # release 0.1.0 made no graph under autocast
        self._example = example
        self.why_not_replayed = ""
        self._probe_at_another_shape: probes.Probe | None = None

    @cached_property
    def _probes(self) -> list[probes.Probe]:
        """The model runs on all of them at once, before any packed weight takes memory."""
        found = probes.like(self._example, self.model)
        may_resize = probes.may_resize(self._example, self.model, self.captured.graph)
        if may_resize and not self.model.effects.draws:
            symbols = self.captured.symbols
            self._probe_at_another_shape = probes.at_another_shape(found[0], self.model, symbols)
        return found

    @property
    def inputs(self) -> list[Any]:
        """To record and time on. Not the example, whose values must not change the plan."""
        return self._probes[0].inputs

    @cached_property
    def comparison(self) -> Comparison:
        weights = {layer.weight.kind for _, layer in ir.layers(self.graph)}
        defaults = [
            default_tolerance(dtype, device.flags(family, dtype).precision)
            for dtype, location in weights
            if (device := DEVICES[location])
            for family in ("conv", "matmul")
        ]
        return Comparison(
            self.model, self._probes, max(defaults, default=0), self._options.tolerance
        )

    @cached_property
    def original(self) -> Program:
        """The operators as they were captured."""
        return self.build(self.captured.graph, GraphPlan(), state.current, Limits(), {})

    @returning_memory()
    def build(
        self,
        graph: Graph,
        plan: GraphPlan,
        epoch: Epoch,
        limits: Limits,
        winners: dict[str, Winner],
    ) -> Program:
        program = Program(graph, self.captured.symbols, plan, epoch, limits, winners)
        with self.model.same_random_numbers():
            program(self.inputs)
        return program

    def at_other_shapes(self, program: Program) -> Function | str:
        """The program, or why it is not trusted there."""
        if probe := self._probe_at_another_shape:
            with suppress(OutsideGuards):
                return self.comparison.difference_on(probe, program.rehearse) or program
        return program

    @cached_property
    def plain_replay(self) -> Replay | None:
        """Of the model, or of its graph if its Python waits for a value that export did without."""
        if not self._options.cuda_graph:
            return None
        try:
            return self.replay(self.model)
        except CannotReplay as error:
            if error.has_spoiled_a_capture:
                self.why_not_replayed = str(error)
                return None
        try:
            replay = self.replay(self.original)
            self.why_not_replayed = self.comparison.difference(replay) or ""
            return None if self.why_not_replayed else replay
        except CannotReplay as error:
            self.why_not_replayed = str(error)
            return None

    def replay(self, function: Function) -> Replay:
        with self.model.same_random_numbers():
            return Replay(function, self.inputs)

    @sharing_ballast()
    def solve(self, epoch: Epoch, shipped: Shipment | None) -> Outcome:
        outcome = self._solve(epoch, shipped)
        program = outcome.program
        if program and self.plain_replay:
            try:
                program = self.replay(program)
            except CannotReplay as error:
                self.why_not_replayed = str(error)
        warnings = [outcome.warning]
        if self._options.cuda_graph and not isinstance(
            program := program or self.plain_replay, Replay
        ):
            warnings.append(f"{self.name} runs without a CUDA graph: {self.why_not_replayed}")
        return outcome._replace(program=program, warning="; ".join(filter(None, warnings)))

    def _solve(self, epoch: Epoch, shipped: Shipment | None) -> Outcome:
        if not ir.layers(self.graph):
            why = "it has no convolution or product with constant weights"
            return Outcome(None, GraphReport(self.name, "plain", why))
        if shipped is None:
            return self._solve_anew(epoch)
        try:
            return _Attempt(self, epoch, shipped).outcome()
        except shipment.DoesNotApply as error:
            why = f"the plan that was saved with {self.name} does not serve here: {error}"
        if epoch.settings.on_miss != "error":
            outcome = self._solve_anew(epoch)
            return outcome._replace(warning="; ".join(filter(None, [why, outcome.warning])))
        if Strategy.PROFILE not in epoch.strategy:
            raise NotTunedError(f"{why}, and on_miss is 'error'")
        try:
            return self._solve_anew(epoch)
        except NotTunedError as error:
            raise NotTunedError(f"{why}, and {error}") from None

    def _solve_anew(self, epoch: Epoch) -> Outcome:
        first = _Attempt(self, epoch)
        outcome = first.outcome()
        if not (outcome.warning and first.has_transforms):
            return outcome
        # A model that amplifies rounding errors may still do with the exact algorithms.
        exact = Epoch(epoch.strategy, replace(epoch.settings, allow_transforms=False))
        second = _Attempt(self, exact).outcome()
        warning = f"{self.name} is optimized without Winograd and FFT: with them, {first.mismatch}"
        return second._replace(warning=second.warning or warning)


def _has_thresholds(graph: Graph) -> bool:
    """Whether what comes from a layer is compared, ranked or rounded."""
    after_layers: set[Node] = set()
    for node in graph.nodes:
        if ir.layer_of(node) or after_layers.intersection(node.all_input_nodes):
            after_layers.add(node)
            value = ir.value_of(node)
            is_discrete = value and not (value.dtype.is_floating_point or value.dtype.is_complex)
            if is_discrete or ir.operator_name(node) in _ROUNDING:
                return True
    return False


class _Attempt:
    def __init__(self, planner: Planner, epoch: Epoch, shipped: Shipment | None = None) -> None:
        self._planner, self._graph, self._shipped = planner, planner.graph, shipped
        weight = ir.layers(self._graph)[0][1].weight
        device = DEVICES[weight.location]
        assert device is not None
        self._device, self._dtype, self._epoch = device, weight.dtype, epoch
        mode = REPLAY if planner.plain_replay else EAGER
        self._limits = epoch.limits(selector.wants_reproducible(epoch, device), mode)
        self._subject = plan.Subject(planner.name, self._graph, device)
        self._built: dict[str, Program] = {}
        self.mismatch: str | None = None
        self.has_transforms = False

    def outcome(self) -> Outcome:
        chosen, why = self._choose()
        title = str(self._subject)
        if chosen.keeps_plain:
            why = f"the optimized one was not faster; {why}"
            report = summary.report(title, chosen, "plain", why)
            return Outcome(None, report, shipment=self._shipment(chosen, {}))
        program = self._build(chosen)
        report = summary.report(title, chosen, "optimized", why, program)
        self.has_transforms = any(t.attributes.transform for t in summary.chosen_trials(report))
        # Never stored, since it depends on the weights.
        # Extreme inputs make near ties, which rounding decides. There only the capture is compared.
        on_extremes = self._planner.original if _has_thresholds(self._graph) else None
        self.mismatch = self._planner.comparison.difference(program, on_extremes)
        if self.mismatch is None:
            winners = {ir.key_of(n): s.winner for n, s in program.solvers.items() if s.winner}
            others = self._planner.at_other_shapes(program)
            return Outcome(program, report, None, others, self._shipment(chosen, winners))
        why = f"optimized, {self.mismatch}"
        warning = f"the plain {self._planner.name} is kept: {why}"
        return Outcome(None, GraphReport(title, "plain", why), warning)

    def _shipment(self, chosen: GraphPlan, winners: dict[str, Winner]) -> Shipment | None:
        """None of what the rule chose, since it chooses the same again."""
        if self._shipped or Strategy.PROFILE not in self._epoch.strategy or not chosen.seconds:
            return self._shipped
        return Shipment(shipment.conditions_of(self._subject), chosen, winners)

    def _choose(self) -> tuple[GraphPlan, str]:
        settings, subject, limits = self._epoch.settings, self._subject, self._limits
        if self._shipped:
            self._shipped.check(subject)
            return self._shipped.plan, shipment.WHY
        if Strategy.PROFILE not in self._epoch.strategy:
            return self._by_rule(), "HEURISTIC"
        store, request = open_store(settings.cache_dir), pins.Request(subject, limits, settings)
        if request.is_left_to_rule:
            return self._by_rule(), _UNSTORED
        if stored := plan.load(store, subject, limits):
            counters.store_hits += 1
            return stored, "from the stored plan"
        if settings.record or settings.on_miss != "tune":
            if not settings.record and (stored := plan.load(store, subject, limits, True)):
                return stored, "from a plan that was stored for other algorithms"
            # The rule's layers are those that `record` writes, so they may have been tuned.
            return self._by_rule(), "no plan is stored, and none may be tuned"
        if not winner.has_time_left(settings):
            return self._by_rule(), "total_time_budget is spent"
        # The model is timed under the lock, but one that was captured starts no backward pass.
        with state.tuning_lock, request.searching() as may_search:
            if may_search and not (stored := plan.load(store, subject, limits)):
                problems = {problem_of(one, n, False) for n, one in ir.layers(self._graph)}
                with self._planner.model.same_random_numbers(), progress.expecting(len(problems)):
                    found, doubt = self._search()
                if doubt is None:
                    stored = plan.save(store, subject, limits, found)
                else:
                    request.warn_of_doubt(f"the plan for {subject}", doubt)
                    if not limits.reproducible:
                        return found, f"tuned in this process, and not stored: {doubt}"
        if stored:
            return stored, "tuned in this process"
        request.leave_to_rule()
        return self._by_rule(), _UNSTORED

    def _by_rule(self) -> GraphPlan:
        is_last = likely_channels_last(self._device, self._dtype)
        images = [ir.key_of(node) for node in layout.images(self._graph) if is_last]
        is_in_c = self._device.kind == "cpu" and between.are_allowed(self._limits)
        return GraphPlan(images, compiles=is_in_c)

    @returning_memory()
    def _search(self) -> tuple[GraphPlan, str | None]:
        """The best plan, and why it must not be stored."""
        start, spent = time.perf_counter(), counters.tuning_seconds
        # A search that has begun is finished, since its plan is stored for good.
        unhurried = replace(self._epoch.settings, total_time_budget=math.inf)
        self._epoch = replace(self._epoch, settings=unhurried)
        costs = Costs(self._device, self._epoch, self._limits)
        groups = filter(costs.merging_pays, merging.siblings(self._graph))
        uniform = replace(
            self._by_rule(),
            merged=[ir.key_of(group[0]) for group in groups],
        )
        planner, plans = self._planner, [uniform]
        # A brief search times the other layout only if the rule's loses.
        is_brief = brief.is_wanted(self._epoch.settings)
        before, *times = self._race(plans, costs) if is_brief else [0.0]
        if not times or times[0] * (1 + LEAST_MARGIN) > before:
            last = layout.cheapest_layouts(self._graph, costs.of_node, costs.of_conversion)
            # The cut trusts many noisy times, so the rule's layouts get their turn too.
            if last != set(uniform.channels_last):
                plans.append(replace(uniform, channels_last=sorted(last)))
            before, *times = self._race(plans, costs)
        programs = list(map(self._build, plans))
        best = times.index(min(times))
        rows = summary.times(planner.original, programs[best], planner.inputs, costs.timer)
        counters.problems_profiled += 1
        counters.tuning_seconds = spent + time.perf_counter() - start
        keeps_plain = times[best] * (1 + LEAST_MARGIN) > before
        found = replace(
            plans[best], keeps_plain=keeps_plain, seconds=[before, times[best]], rows=rows
        )
        choices = (solver.choice for one in programs for solver in one.solvers.values())
        return found, next((c.doubt for c in choices if c and c.doubt), costs.doubt)

    def _race(self, plans: list[GraphPlan], costs: Costs) -> list[float]:
        """The time of the plain model, and then of each plan."""
        planner, programs = self._planner, list(map(self._build, plans))
        rivals: list[Function] = [planner.model, *programs]
        if planner.plain_replay:
            rivals = [planner.plain_replay, *map(planner.replay, programs)]
        return costs.of_whole_calls([partial(one, planner.inputs) for one in rivals])

    def _build(self, chosen: GraphPlan) -> Program:
        key = repr([chosen.channels_last, chosen.merged, chosen.compiles])
        if key not in self._built:
            winners = self._shipped.winners if self._shipped else {}
            build = self._planner.build
            self._built[key] = build(self._graph, chosen, self._epoch, self._limits, winners)
        return self._built[key]
