"""A graph under a plan, for any shape that its guards allow."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from megapick.core import state
from megapick.core.device import Timer
from megapick.core.problem import TensorSpec
from megapick.core.state import Epoch
from megapick.core.trial import Limits
from megapick.errors import suppress
from megapick.graph import ir
from megapick.graph.execution import between
from megapick.graph.execution.memory import Arena, Arenas, WeightBlock
from megapick.graph.execution.schedule import Schedule
from megapick.graph.execution.scheduler import Operation, Recording, constant
from megapick.graph.execution.shipment import Winner
from megapick.graph.execution.solvers import (
    AttentionSolver,
    Context,
    LayerSolver,
    Shared,
    Solver,
    spec_of,
)
from megapick.graph.ir.symbols import OutsideGuards, Sizes, Symbols
from megapick.graph.passes import layout, merging, pointwise, simplify
from megapick.graph.planning.plan import GraphPlan
from megapick.runtime import torch_internals
from megapick.runtime.devices.host_memory import returning_memory

_MOST_SHAPES = 256
_MOST_HELD_BYTES = 64 << 20  # of the constants that follow from shapes, such as masks


class Program:
    """Its first call must be at the example's shape, where its layers make their choices."""

    def __init__(
        self,
        graph: Graph,
        symbols: Symbols,
        plan: GraphPlan,
        epoch: Epoch,
        limits: Limits,
        winners: Mapping[str, Winner],
    ) -> None:
        graph = ir.copy_of(graph)
        for group in merging.siblings(graph):
            if ir.key_of(group[0]) in plan.merged:
                merging.merge(group)
        last = set(plan.channels_last)
        layouts = {n: ir.key_of(n) in last for n in layout.images(graph)}
        self._may_use_c = plan.compiles and between.are_allowed(limits)
        weights = (layer.weight for _, layer in ir.layers(graph))
        block = WeightBlock(sum(w.spec.numel * w.dtype.itemsize for w in weights))
        if self._may_use_c:
            for node in graph.find_nodes(op="get_attr"):
                if not any(map(simplify.reads_strides, node.users)):
                    ir.info(node).constant = block.own(ir.constant_of(node))
            pointwise.fuse_formulas(graph)
        self._context = Context(epoch, limits, block, winners)
        self.symbols, self._output = symbols, graph.output_node()
        self._inputs = graph.find_nodes(op="placeholder")
        used = (node for node in graph.find_nodes(op="get_attr") if node.users)
        self._constants = {node: constant(ir.constant_of(node)) for node in used}
        self._kinds: dict[Hashable, Node] = {}
        self._operations = [
            self._operation(node, layouts.get(node))
            for node in graph.nodes
            if node.op == "call_function"
        ]
        self.solvers = {one.node: one.solver for one in self._operations if one.solver}
        self.example: Schedule | None = None
        self._example_key: Hashable = None
        self._schedules: dict[Hashable, Schedule] = {}  # the last one used comes last
        self._refusals: dict[Hashable, str] = {}
        self._reads_strides = any(one.reads_strides and one.value for one in self._operations)
        self._arenas = Arenas.shared()
        steps = (one for one in self._operations if not ir.info(one.node).follows_from_sizes)
        is_opaque = any(one.reads_strides for one in steps)
        # Such a step may not run twice for one call.
        self._may_have_effects = is_opaque or ir.draws_random_numbers(graph)

    def _operation(self, node: Node, channels_last: bool | None) -> Operation:
        solver: Solver | None = None
        if ir.layer_of(node):
            solver = LayerSolver(node, self._context, bool(channels_last))
        elif ir.info(node).attention:
            solver = AttentionSolver(node, self._context)
        elif self._may_use_c:
            solver = between.solver_for(node, channels_last)
        name = ir.operator_name(node)
        return Operation(
            node,
            ir.info(node),
            ir.value_of(node),
            name,
            torch_internals.bare_operator(node.target) if name else node.target,  # type: ignore[arg-type]
            node.all_input_nodes,
            simplify.sources_of_values(node),
            None if solver or channels_last is not None else self._kind_of(node),
            [source for source in node.all_input_nodes if max(source.users) is node],
            solver,
            channels_last,
            list(layout.image_inputs(node)) if name and channels_last is not None else [],
            solver is None and simplify.reads_strides(node),
        )

    def _kind_of(self, node: Node) -> Node | None:
        """None unless it is one of torch's operators on a tensor, sizes and plain arguments."""
        others = [n for n in node.all_input_nodes if ir.info(n).size is None]
        is_on_one = others == list(node.args[:1]) == simplify.sources_of_values(node)[:1]
        if not (ir.operator_name(node) and others and is_on_one):
            return None
        arguments = map_arg((node.args[1:], node.kwargs), lambda n: [ir.info(n).size])
        return self._kinds.setdefault((node.target, repr(arguments)), node)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Raises `OutsideGuards` for a shape that it cannot serve."""
        key = tuple([(x.shape, x.stride()) for x in inputs if isinstance(x, torch.Tensor)])
        if key == self._example_key and self.example:
            return self._run(self.example, inputs)
        if schedule := self._schedules.pop(key, None):
            self._schedules[key] = schedule
            return self._run(schedule, inputs)
        if self.example is None:
            outputs, self.example = self._record(inputs, Shared())
            self._example_key = key
            return outputs
        if refusal := self._refusals.get(key):
            raise OutsideGuards(refusal)
        try:
            self._check_layouts(inputs)
            outputs, schedule = self._deferring_c(inputs) or self._record(inputs, Shared())
        except OutsideGuards as error:
            state.remember(self._refusals, key, str(error), _MOST_SHAPES)
            raise
        self._keep(key, schedule)
        return outputs

    def _deferring_c(self, inputs: Sequence[Any]) -> tuple[list[Any], Schedule] | None:
        """None if Python reads a C function's result, and so has met memory that nothing wrote."""
        if not (self.example and self.example.closing_chain) or self._may_have_effects:
            return None
        recording = Recording(self._sizes_of(inputs), Shared(), self._may_use_c, True, True)
        with suppress(Exception):  # an error that is not due to that comes again
            outputs, schedule = self._run_recording(recording, inputs)
            if chain := schedule.closing_chain:
                arena = self._arenas.take(schedule.arena_bytes)
                chain(recording.values, arena)
                self._arenas.give_back(arena)
                return outputs, schedule
        return None

    def _check_layouts(self, inputs: Sequence[Any]) -> None:
        """The strides of the model's outputs follow from the order of its inputs' axes."""
        specs = [spec_of(x) for x in inputs if isinstance(x, torch.Tensor)]
        for (shape, strides, _), example in zip(specs, self.symbols.example, strict=True):
            steps = [strides[axis] for axis in example.order if shape[axis] > 1 and strides[axis]]
            is_dense = TensorSpec.in_order(shape, example.order).has_strides(strides)
            if steps != sorted(steps, reverse=True) or (self._reads_strides and not is_dense):
                raise OutsideGuards("an input lies otherwise than the example's")

    def rehearse(self, inputs: Sequence[Any]) -> list[Any]:
        """As a later call at this shape would answer, with no schedule kept."""
        shared = Shared()
        shared.is_rehearsal = True
        self._arenas.clear()  # to make room; the next call allocates an arena again
        with returning_memory():
            _, schedule = self._record(inputs, shared)
        return schedule.run(inputs, Arena(schedule.arena_bytes))

    def _record(
        self, inputs: Sequence[Any], shared: Shared, chains: bool = True
    ) -> tuple[list[Any], Schedule]:
        recording = Recording(self._sizes_of(inputs), shared, self._may_use_c, chains)
        return self._run_recording(recording, inputs)

    def _sizes_of(self, inputs: Sequence[Any]) -> Sizes:
        return self.symbols.at([x.shape for x in inputs if isinstance(x, torch.Tensor)])

    def _run_recording(
        self, recording: Recording, inputs: Sequence[Any]
    ) -> tuple[list[Any], Schedule]:
        leaves = dict(zip(self._inputs, inputs, strict=True))
        return recording.run(leaves, self._constants, self._operations, self._output)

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
        self, inputs: Sequence[Any], timer: Timer, runs: int
    ) -> list[tuple[Node | None, float]]:
        """The best time of each step in its place in the model. A copy has no node."""
        _, schedule = self._record(inputs, Shared(), chains=False)
        times: list[list[float]] = [[] for _ in schedule.steps]

        def timed(step: Callable[..., Any], own: list[float], *args: Any) -> None:
            own.append(timer.once(partial(step, *args))[1])

        pairs = zip(schedule.steps, times, strict=True)
        schedule.steps = [(partial(timed, step, own), rest) for (step, rest), own in pairs]
        for _ in range(runs):
            self._run(schedule, inputs)
        return [(node, min(own)) for (node, _), own in zip(schedule.work, times, strict=True)]
