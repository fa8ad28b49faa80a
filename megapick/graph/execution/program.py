"""A finished graph, for any shape that its guards allow."""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from megapick.algorithms.compiled.between import POINTWISE
from megapick.core import state
from megapick.core.device import Timer
from megapick.errors import OutsideGuardsError, suppress
from megapick.graph import ir
from megapick.graph.execution import between, growth, per_sample
from megapick.graph.execution.builder import Builder, constant
from megapick.graph.execution.decisions import Decisions
from megapick.graph.execution.lowering import AttentionLowering, LayerLowering, Lowering, Shared
from megapick.graph.execution.memory import Arena, Arenas, WeightBlock
from megapick.graph.execution.open_sizes import OpenSizes
from megapick.graph.execution.schedule import Schedule
from megapick.graph.execution.scheduler import Operation, Scheduler
from megapick.graph.ir.symbols import Symbols
from megapick.runtime import torch_internals
from megapick.runtime.devices.host_memory import returning_memory

_MOST_SHAPES = 256  # whose schedules are kept; each takes memory, and milliseconds to make again
# Only a report shows the steps' times, so they get little of a search.
_MOST_RUNS_FOR_STEPS, _SECONDS_FOR_STEPS = 3, 0.1
_MOST_HELD_BYTES = 64 << 20  # of the constants that follow from shapes, such as masks


class Program:
    """A function from a list of inputs to a list of outputs. Its caller checks the guards."""

    def __init__(self, graph: Graph, symbols: Symbols, decisions: Decisions) -> None:
        self.graph, self.symbols, self.decisions = graph, symbols, decisions
        self._may_use_c = POINTWISE in decisions.kinds_in_c
        weights = (layer.weight for _, layer in ir.layers(graph))
        self._block = WeightBlock(sum(w.spec.numel * w.dtype.itemsize for w in weights))
        used = [node for node in graph.find_nodes(op="get_attr") if node.users]
        for node in used if decisions.kinds_in_c else ():
            if not any(map(ir.reads_strides, node.users)):
                ir.info(node).constant = self._block.own(ir.constant_of(node))
        self._constants = {node: constant(ir.constant_of(node)) for node in used}
        self._inputs, self._output = graph.find_nodes(op="placeholder"), graph.output_node()
        self._open = OpenSizes(graph, symbols)
        self._kinds: dict[Hashable, Node] = {}
        self._operations = [self._operation(n) for n in graph.nodes if n.op == "call_function"]
        self.lowerings = {one.node: one.lowering for one in self._operations if one.lowering}
        self.first: Schedule | None = None
        self._schedules: dict[Hashable, Schedule] = {}  # the last one used comes last
        self._refusals: dict[Hashable, str] = {}
        self._arenas = Arenas.shared()
        steps = (one for one in self._operations if not one.info.follows_from_sizes)
        is_opaque = any(one.reads_strides for one in steps)
        # Such a step may not run twice for one call.
        self._may_have_effects = is_opaque or ir.draws_random_numbers(graph)

    def _operation(self, node: Node) -> Operation:
        lowering: Lowering | None
        if ir.layer_of(node):
            lowering = LayerLowering(node, self.decisions, self._block)
        elif ir.info(node).attention:
            lowering = AttentionLowering(node, self.decisions)
        else:
            lowering = between.lowering_for(node, self.decisions)
        name, channels_last = ir.operator_name(node), ir.info(node).channels_last
        function: Any = torch_internals.bare_operator(node.target) if name else node.target
        if self.decisions.limits.batch_invariant:
            function = per_sample.invariant(node, function)
        return Operation(
            node=node,
            info=ir.info(node),
            value=ir.value_of(node),
            name=name,
            function=function,
            inputs=node.all_input_nodes,
            sources=ir.sources_of_values(node),
            kind=None if lowering or channels_last is not None else self._kind_of(node),
            finished=[source for source in node.all_input_nodes if max(source.users) is node],
            lowering=lowering,
            channels_last=channels_last,
            images=list(ir.image_inputs(node)) if name and channels_last is not None else [],
            reads_strides=lowering is None and ir.reads_strides(node),
            is_open=node in self._open.nodes,
            append=self._open.appends.get(node),
        )

    def _kind_of(self, node: Node) -> Node | None:
        """None unless it is one of torch's operators on a tensor, sizes and plain arguments."""
        others = [n for n in node.all_input_nodes if ir.info(n).size is None]
        is_on_one = others == list(node.args[:1]) == ir.sources_of_values(node)[:1]
        if not (ir.operator_name(node) and others and is_on_one):
            return None
        arguments = map_arg((node.args[1:], node.kwargs), lambda n: [ir.info(n).size])
        return self._kinds.setdefault((node.target, repr(arguments)), node)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Raises `OutsideGuardsError` for a shape that it cannot serve."""
        key = torch.get_num_threads(), self._open.key(inputs)
        start = time.perf_counter()
        if schedule := self._schedules.pop(key, None):
            self._schedules[key] = schedule
            outputs = self._run(schedule, inputs)
        else:
            outputs, schedule = self._first_call(key, inputs)
        if schedule.meter and schedule.meter(time.perf_counter() - start):
            self._schedules.pop(key, None)
        if self._open.appends:
            growth.note_outputs(outputs)
        return outputs

    def _first_call(self, key: Hashable, inputs: Sequence[Any]) -> tuple[list[Any], Schedule]:
        if refusal := self._refusals.get(key):
            raise OutsideGuardsError(refusal)
        try:
            outputs, schedule = self._deferring_c(inputs) or self._record(inputs, Shared())
        except OutsideGuardsError as error:
            state.remember(self._refusals, key, str(error), _MOST_SHAPES)
            raise
        self.first = self.first or schedule
        self._keep(key, schedule)
        return outputs, schedule

    def _deferring_c(self, inputs: Sequence[Any]) -> tuple[list[Any], Schedule] | None:
        """None if Python reads a C function's result, and so has met memory that nothing wrote."""
        is_one_chain = bool(self.first.closing_chain) if self.first else self.decisions.is_one_chain
        if not is_one_chain or self._may_have_effects:
            return None
        builder = Builder(self._may_use_c, chains=True, defers_c=True)
        with suppress(Exception):  # an error that is not due to that comes again
            outputs, schedule = self._schedule(inputs, Shared(), builder)
            if chain := schedule.closing_chain:
                arena = self._arenas.take(schedule.arena_bytes)
                chain(builder.values, arena)
                self._arenas.give_back(arena)
                return outputs, schedule
        return None

    def dry_run(self, inputs: Sequence[Any]) -> list[Any]:
        """As a later call at this shape would answer, with no schedule kept."""
        shared = Shared()
        shared.is_dry_run = True
        self._arenas.clear()  # to make room; the next call allocates an arena again
        with returning_memory():
            _, schedule = self._record(inputs, shared)
        return schedule.run(inputs, Arena(schedule.arena_bytes))

    def _record(
        self, inputs: Sequence[Any], shared: Shared, chains: bool = True
    ) -> tuple[list[Any], Schedule]:
        return self._schedule(inputs, shared, Builder(self._may_use_c, chains=chains))

    def _schedule(
        self, inputs: Sequence[Any], shared: Shared, builder: Builder
    ) -> tuple[list[Any], Schedule]:
        leaves = dict(zip(self._inputs, inputs, strict=True))
        outputs, schedule = Scheduler(self.symbols, shared, builder).run(
            leaves, self._constants, self._operations, self._output, self._open.varying
        )
        schedule.meter = self.decisions.meter(shared.untuned)
        return outputs, schedule

    def _keep(self, key: Hashable, schedule: Schedule) -> None:
        held, kept = 0, self._schedules
        kept[key] = schedule
        for age, (other, one) in enumerate(reversed(kept.copy().items())):
            held += one.held_bytes
            if age and (age >= _MOST_SHAPES or held > _MOST_HELD_BYTES):
                kept.pop(other, None)

    def _run(self, schedule: Schedule, inputs: Sequence[Any]) -> list[Any]:
        arena = self._arenas.take(schedule.arena_bytes)
        outputs = schedule.run(inputs, arena)
        self._arenas.give_back(arena)
        return outputs

    def seconds_of_work(
        self, inputs: Sequence[Any], timer: Timer
    ) -> list[tuple[Node | None, float]]:
        """The best time of each step in its place in the model. A copy has no node."""
        _, schedule = self._record(inputs, Shared(), chains=False)
        times: list[list[float]] = [[] for _ in schedule.steps]

        def timed(step: Callable[..., Any], own: list[float], *args: Any) -> None:
            own.append(timer.once(partial(step, *args))[1])

        pairs = zip(schedule.steps, times, strict=True)
        schedule.steps = [(partial(timed, step, own), rest) for (step, rest), own in pairs]
        deadline = timer.now() + _SECONDS_FOR_STEPS
        for _ in range(_MOST_RUNS_FOR_STEPS):
            self._run(schedule, inputs)
            if timer.now() > deadline:
                break
        return [(node, min(own)) for (node, _), own in zip(schedule.work, times, strict=True)]
