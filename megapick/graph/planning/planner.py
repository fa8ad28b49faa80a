"""From a captured graph to the program that serves it: passes, a plan, and a comparison."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from megapick.algorithms.compiled import between
from megapick.core import state
from megapick.core.caching import cached_property
from megapick.core.operators import sizes
from megapick.core.problem import PRECISIONS, Precision
from megapick.core.state import Epoch
from megapick.core.trial import EAGER, REPLAY, Limits
from megapick.errors import NotTunedError, OutsideGuardsError, SettingError, suppress
from megapick.graph import ir
from megapick.graph.execution.cuda_graph import CannotReplay, Function, Replay
from megapick.graph.execution.decisions import Winner
from megapick.graph.execution.lowering import problem_of
from megapick.graph.execution.program import Program
from megapick.graph.passes import (
    attention,
    fusion,
    layout,
    merging,
    patterns,
    pointwise,
    prequantized,
    recognise,
)
from megapick.graph.passes.simplify import simplify
from megapick.graph.planning import probes, summary, tuned_plan
from megapick.graph.planning.comparison import Comparison, default_tolerance
from megapick.graph.planning.plan import GraphPlan, Subject
from megapick.graph.planning.reference import Captured
from megapick.graph.planning.search import PlanSearch
from megapick.graph.planning.selecting import Selecting
from megapick.graph.planning.tuned_plan import TunedPlan
from megapick.report import GraphReport
from megapick.runtime.devices import DEVICES
from megapick.runtime.devices.cpu import sharing_ballast
from megapick.runtime.devices.host_memory import returning_memory
from megapick.selection import selector
from megapick.strategy import Strategy

NO_LAYERS = "it has no convolution or product with constant weights"

# A real call waits while it is planned on, so only so much of its batch is. Kernels rank alike
# from there on.
_MOST_MULTIPLICATIONS = 1 << 32


class Outcome(NamedTuple):
    program: Program | None  # None if the plain graph serves
    report: GraphReport
    warning: str | None = None
    why_one_shape: str = ""  # if the program is not trusted at others
    tuned_plan: TunedPlan | None = None
    replay: Replay | None = None  # at the example's shape


class Options(NamedTuple):
    cuda_graph: bool = False
    tolerance: float | None = None
    precision: Precision | None = None

    @classmethod
    def checked(
        cls, cuda_graph: Any = False, tolerance: Any = None, precision: Any = None
    ) -> "Options":
        is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
        if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
            raise SettingError(f"tolerance must be a number, zero or more, not {tolerance!r}")
        if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
            valid = ", ".join(map(repr, PRECISIONS))
            raise SettingError(f"precision must be {valid} or None, not {precision!r}")
        return cls(bool(cuda_graph), tolerance and float(tolerance), precision)


def lengths_of(inputs: Sequence[Any]) -> tuple[int, ...]:
    return tuple(length for x in inputs if isinstance(x, torch.Tensor) for length in x.shape)


class Planner:
    @returning_memory()
    def __init__(
        self,
        name: str,
        captured: Captured,
        inputs: Sequence[Any],
        options: Options,
        is_example: bool,
    ) -> None:
        """`is_example`: the user gave these inputs to be tuned on, and they are no chance call."""
        self.name, self.captured, self.reference = name, captured, captured.reference
        self.is_example, self.options, self.example = is_example, options, list(inputs)
        self.lengths = lengths_of(inputs)
        ir.resize(captured.graph, captured.symbols.at(inputs))
        self.graph = ir.copy_of(captured.graph)
        prequantized.fold(self.graph)
        simplify(self.graph)
        patterns.recognise_patterns(self.graph)
        attention.recognise_attention(self.graph)
        recognise.recognise_layers(self.graph)
        fusion.fuse(self.graph, state.current.settings.batch_invariant)
        # First, so that a shared input is smoothed and rounded once.
        if options.precision or any(layer.quantized for _, layer in ir.layers(self.graph)):
            for group in filter(merging.pays, merging.siblings(self.graph)):
                merging.merge(group)
        self.wide_graph = self.graph
        self._may_vary = probes.may_vary(inputs, captured.graph)
        self.why_not_replayed = ""
        if not (is_example or options.cuda_graph) and self._may_vary:
            self.example = list(self.with_small_batch(self.example))
            for graph in self.graph, captured.graph:
                ir.resize(graph, captured.symbols.at(self.example))
        self.set_narrow_layers({}, ())  # those that the model has quantized itself

    def with_small_batch(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs themselves, unless they are much work and can be cut."""
        symbols = self.captured.symbols
        given = symbols.at(inputs)
        work = sum(
            sizes.work(problem_of(layer, node, False, given[ir.known_value(node.args[0]).sizes]))
            for node, layer in ir.layers(self.wide_graph)
        )
        batch = probes.batch_symbols(symbols, inputs)
        if work > _MOST_MULTIPLICATIONS and batch:
            fewer = max(2, given[batch[0]] * _MOST_MULTIPLICATIONS // work)
            with suppress(Exception), self.reference.same_random_numbers():
                cut = probes.at_sizes(inputs, symbols, dict.fromkeys(batch, fewer))
                self.reference(cut)  # an index may now be out of range
                return cut
        return inputs

    def set_narrow_layers(
        self, layers: Mapping[Node, ir.Layer], attentions: Collection[Node]
    ) -> None:
        """From now on it plans with these for the wide graph's layers, and those in bfloat16."""
        layers = {**prequantized.narrow_layers(self.wide_graph), **layers}
        if not (layers or attentions):
            self.graph = self.wide_graph
            return
        self.graph = ir.copy_of(self.wide_graph)
        for wide, node in zip(self.wide_graph.nodes, self.graph.nodes, strict=True):
            ir.info(node).layer = layers.get(wide) or ir.layer_of(wide)
            ir.info(node).attention_precision = "bfloat16" if wide in attentions else None

    @property
    def is_narrow(self) -> bool:
        return self.graph is not self.wide_graph

    @cached_property
    def _probes(self) -> tuple[list[probes.Probe], probes.Probe | None]:
        """The reference runs on all of them at once, before any packed weight takes memory."""
        found = probes.like(self.example, self.reference, self._may_vary)
        if not self._may_vary:
            return found, None
        return found, probes.at_another_shape(found[0], self.reference, self.captured.symbols)

    @property
    def inputs(self) -> list[Any]:
        """To record and time on. Not the example, whose values must not change the plan."""
        return self._probes[0][0].inputs

    @cached_property
    def comparison(self) -> Comparison:
        weights = {layer.weight.kind for _, layer in ir.layers(self.graph)}
        defaults = [
            default_tolerance(dtype, device.flags(family, dtype).precision)
            for dtype, location in weights
            if (device := DEVICES[location])
            for family in ("conv", "matmul")
        ]
        tolerance = None if self.is_narrow else self.options.tolerance
        return Comparison(self.reference, max(defaults, default=0), tolerance)

    @cached_property
    def original(self) -> Program:
        """The operators as they were captured."""
        graph = ir.copy_of(self.captured.graph)
        ir.note_what_follows_from_sizes(graph)
        return self._first_run(graph, Selecting(GraphPlan(), state.current, Limits(), {}, ""))

    @returning_memory()
    def build(self, plan: GraphPlan, decisions: Selecting) -> Program:
        graph = ir.copy_of(self.graph)
        for group in merging.siblings(graph):
            if ir.key_of(group[0]) in plan.merged:
                merging.merge(group)
        last = set(plan.channels_last)
        for node in layout.images(graph):
            ir.info(node).channels_last = ir.key_of(node) in last
        if between.POINTWISE in decisions.kinds_in_c:
            pointwise.fuse(graph)
        return self._first_run(graph, decisions)

    def _first_run(self, graph: Graph, decisions: Selecting) -> Program:
        """In which each layer gets its winner."""
        inputs, program = self.inputs, Program(graph, self.captured.symbols, decisions)
        with self.reference.same_random_numbers():
            program(inputs)
        return program

    @cached_property
    def plain_replay(self) -> Replay | None:
        if self.options.cuda_graph:
            try:
                return self.replay(self.reference)
            except CannotReplay as error:
                self.why_not_replayed = str(error)
        return None

    def replay(self, function: Function) -> Replay:
        """A graph that draws is replayed with torch's own generator, which it then advances."""
        return Replay(function, self.inputs)

    @sharing_ballast()
    def solve(self, epoch: Epoch, tuned_plans: Sequence[TunedPlan], is_saved: bool) -> Outcome:
        """`is_saved`: the tuned plans came in a pickle, and were not made in this process."""
        outcome = self._solve(epoch, tuned_plans, is_saved)
        if not self.options.cuda_graph:
            return outcome
        replay = self.plain_replay
        if outcome.program and replay:
            try:
                replay = self.replay(outcome.program)
            except CannotReplay as error:
                replay, self.why_not_replayed = None, str(error)
        why_not = (
            None if replay else f"{self.name} runs without a CUDA graph: {self.why_not_replayed}"
        )
        return _warning_too(outcome._replace(replay=replay), why_not)

    def tuned_plans_among(self, tuned_plans: Sequence[TunedPlan]) -> list[TunedPlan]:
        """Those for this graph, the nearest in size first."""
        if not tuned_plans or not ir.layers(self.graph):
            return []
        keys = set(map(ir.key_of, self.graph.nodes))
        outline = Subject(self.name, self.graph, with_sizes=False)
        own = (one for one in tuned_plans if one.is_for(outline, keys))
        return sorted(own, key=lambda one: tuned_plan.distance(one.lengths, self.lengths))

    def _solve(self, epoch: Epoch, tuned_plans: Sequence[TunedPlan], is_saved: bool) -> Outcome:
        if not ir.layers(self.graph):
            return Outcome(None, GraphReport(self.name, "plain", NO_LAYERS))
        if not tuned_plans:
            return self._solve_anew(epoch)
        subject = Subject(self.name, self.graph)
        fitting = [one for one in tuned_plans if not one.why_unlike(subject)]
        try:
            if not fitting:
                raise tuned_plan.DoesNotApply(
                    f"it was made for {tuned_plans[0].why_unlike(subject)}"
                )
            why = tuned_plan.WHY if is_saved else "as planned before"
            outcome = self._attempt(epoch, fitting[0], why)
            return self._solve_anew(epoch) if outcome.warning and not is_saved else outcome
        except tuned_plan.DoesNotApply as error:
            why = f"the plan that was saved with {self.name} does not serve here: {error}"
        if not is_saved:
            return self._solve_anew(epoch)
        if epoch.settings.on_miss != "error":
            return _warning_too(self._solve_anew(epoch), why)
        if Strategy.PROFILE not in epoch.strategy:
            raise NotTunedError(f"{why}, and on_miss is 'error'")
        try:
            return self._solve_anew(epoch)
        except NotTunedError as error:
            raise NotTunedError(f"{why}, and {error}") from None

    def _solve_anew(self, epoch: Epoch) -> Outcome:
        first = self._attempt(epoch)
        if not (first.warning and self._had_transforms):
            return first
        # A model that amplifies rounding errors may still do with the exact algorithms.
        second = self._attempt(
            Epoch(epoch.strategy, replace(epoch.settings, allow_transforms=False))
        )
        warning = (
            f"{self.name} is optimized without Winograd and FFT: with them, {first.report.why}"
        )
        return second._replace(warning=second.warning or warning)

    def _attempt(self, epoch: Epoch, known: TunedPlan | None = None, why: str = "") -> Outcome:
        subject = Subject(self.name, self.graph)
        mode = REPLAY if self.plain_replay else EAGER
        limits = epoch.limits(selector.wants_reproducible(epoch, subject.device), mode)
        search = PlanSearch(self, subject, epoch, limits)
        plan, why = (known.plan, why) if known else search.choose()
        self._had_transforms = False

        def with_winners(winners: dict[str, Winner]) -> TunedPlan | None:
            """Nothing that HEURISTIC chose, since it chooses the same again."""
            if known or Strategy.PROFILE not in epoch.strategy:
                return known
            digest = search.outline.as_data()["digest"]
            return TunedPlan(tuned_plan.conditions_of(subject), plan, winners, self.lengths, digest)

        if plan.keeps_plain:
            why = f"the optimized one was not faster; {why}"
            return Outcome(
                None, summary.report(str(subject), plan, "plain", why), tuned_plan=with_winners({})
            )
        program = search.build(plan, known.winners if known else {}, why)
        report = summary.report(str(subject), plan, "optimized", why, program)
        self._had_transforms = any(t.attributes.transform for t in summary.chosen_trials(report))
        # Never stored, since it depends on the weights.
        compared = self._wide_twin() if self.is_narrow else program
        if mismatch := self.comparison.difference(compared, self._probes[0]):
            warning = f"the plain {self.name} is kept: optimized, {mismatch}"
            return Outcome(None, GraphReport(str(subject), "plain", mismatch), warning)
        assert isinstance(program.decisions, Selecting)
        winners = program.decisions.winners
        return Outcome(program, report, None, self._why_one_shape(compared), with_winners(winners))

    def _wide_twin(self) -> Program:
        """It shows a fault of the passes, which a narrow program's own error could hide."""
        graph, self.graph = self.graph, self.wide_graph
        try:
            return self.untuned()
        finally:
            self.graph = graph

    def untuned(self) -> Program:
        """Quickly made, and with no trace in the store or a recording."""
        settings = replace(state.current.settings, record=None)
        return self.by_rule(Epoch(Strategy.HEURISTIC, settings))

    def accepts_example(self) -> bool:
        with suppress(Exception), self.reference.same_random_numbers():
            return self.reference(self.example) is not None
        return False

    def by_rule(self, epoch: Epoch) -> Program:
        """For a file, which has no plain graph to fall back on."""
        limits, plan = epoch.limits(False), GraphPlan(compiles=True)
        if ir.layers(self.graph):
            plan = PlanSearch(self, Subject(self.name, self.graph), epoch, limits).by_rule()
        return self.build(plan, Selecting(plan, epoch, limits, {}, ""))

    def difference_at_all_shapes(self, program: Program, live: Program) -> str | None:
        """From torch's operators; or if the `live` program is narrow, from that."""
        if ir.is_narrow(live.graph):
            with self.reference.same_random_numbers():
                own = [one._replace(outputs=live(one.inputs)) for one in self._probes[0]]
            # At another shape the two may take other kernels, whose last bits tip roundings.
            return self.comparison.difference(program, own)
        return self.comparison.difference(program, self._probes[0]) or self._why_one_shape(program)

    def _why_one_shape(self, program: Program) -> str:
        if probe := self._probes[1]:
            with suppress(OutsideGuardsError):
                return self.comparison.difference(program.dry_run, [probe]) or ""
        return ""


def _warning_too(outcome: Outcome, warning: str | None) -> Outcome:
    return outcome._replace(warning="; ".join(filter(None, [warning, outcome.warning])))
