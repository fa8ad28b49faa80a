"""Running an assembled graph, as Python that `torch.fx` generates."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from megapick.core.device import Timer
from megapick.graph import chain, ir, memory
from megapick.runtime import torch_internals

Groups = list[list[Node]]  # each is one step: an operator, or a chain of C functions


class Program:
    def __init__(self, graph: Graph) -> None:
        ir.drop_constants_unused(graph)
        self._graph = graph
        self.operations = [node for node in graph.nodes if node.op == "call_function"]
        self._constants = list(map(ir.constant_of, graph.find_nodes(op="get_attr")))
        memory.gather_weights(self.operations)
        self._offsets, self.buffer_bytes = memory.place([*self.operations, graph.output_node()])
        self._groups: Groups = []
        for node in self.operations:
            if ir.info(node).c_call and self._groups and ir.info(self._groups[-1][0]).c_call:
                self._groups[-1].append(node)
            else:
                self._groups.append([node])
        self._forward = self._generate(self._groups)
        # Each set of steps has an arena of its own, and serves one call at a time.
        self._idle = [_named(self._steps(self._groups))]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            steps = self._idle.pop()
        except IndexError:
            steps = _named(self._steps(self._groups))
        outputs = self._forward(steps, self._constants, inputs)
        self._idle.append(steps)
        return list(outputs)

    def seconds_of_operations(self, inputs: Sequence[Any], timer: Timer, runs: int) -> list[float]:
        """Each one's best time in its place in the model."""
        groups = [[node] for node in self.operations]
        times: list[list[float]] = [[] for _ in groups]

        def timed(step: Callable[..., Any], own: list[float], /, *args: Any, **kwargs: Any) -> Any:
            result, seconds = timer.once(partial(step, *args, **kwargs))
            own.append(seconds)
            return result

        forward = self._generate(groups)
        steps = _named(
            [partial(timed, *pair) for pair in zip(self._steps(groups), times, strict=True)]
        )
        for _ in range(runs):
            forward(steps, self._constants, inputs)
        return list(map(min, times))

    def _steps(self, groups: Groups) -> list[Callable[..., Any]]:
        arena = memory.allocate(self.buffer_bytes)
        return [
            chain.Chain(group, arena, self._offsets)
            if ir.info(group[0]).c_call
            else _function_of(group[0])
            for group in groups
        ]

    def _generate(self, groups: Groups) -> Callable[..., Any]:
        """``forward(steps, constants, inputs)``, which lets go of each value after its last use."""
        code = Graph()
        steps, constants, inputs = map(code.placeholder, ("steps", "constants", "inputs"))
        values: dict[Node, Node] = {}

        def unpack(sequence: Node, nodes: Sequence[Node]) -> None:
            for index, node in enumerate(nodes):
                values[node] = code.call_function(operator.getitem, (sequence, index))

        unpack(inputs, self._graph.find_nodes(op="placeholder"))
        unpack(constants, self._graph.find_nodes(op="get_attr"))
        for index, group in enumerate(groups):
            node, name = group[0], f"step_{index}"
            if ir.info(node).c_call:
                sources = map(values.__getitem__, chain.sources_of(group))
                unpack(code.call_method(name, (steps, *sources)), chain.results_of(group))
            else:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = code.call_method(name, (steps, *args), dict(kwargs))
        code.output(map_arg(self._graph.output_node().args[0], values.__getitem__))
        return GraphModule({}, code).forward


def _named(steps: list[Callable[..., Any]]) -> SimpleNamespace:
    return SimpleNamespace(**{f"step_{index}": step for index, step in enumerate(steps)})


def _function_of(node: Node) -> Any:
    return torch_internals.bare_operator(node.target) if ir.operator_name(node) else node.target
