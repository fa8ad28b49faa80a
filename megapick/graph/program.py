"""Running an assembled graph. Consecutive C functions are one call, with no Python between them."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from megapick.core.device import Timer
from megapick.graph import ir, memory
from megapick.runtime import c_compiler, layouts, torch_internals

Values = dict[Node, Any]
Step = Callable[[Values], None]

_DRIVER = """
typedef void Kernel(void *, void *, void *, void *, void *, void *);
void run(void **row, long rows) {
    for (; rows--; row += 7) ((Kernel *)row[0])(row[1], row[2], row[3], row[4], row[5], row[6]);
}
"""
_ROW = 7
_COLUMNS_OF_ARGUMENTS = (1, 4)  # the input's and the residual's


class Program:
    def __init__(self, graph: Graph) -> None:
        ir.drop_constants_unused(graph)
        *self._order, self._output = (n for n in graph.nodes if n.op in ("call_function", "output"))
        self._inputs = graph.find_nodes(op="placeholder")
        self._constants = {n: ir.constant_of(n) for n in graph.nodes if ir.is_constant(n)}
        memory.gather_weights(self._order)
        self._offsets, self.buffer_bytes = memory.place([*self._order, self._output])
        self._last_user = {s: n for n in (*self._order, self._output) for s in n.all_input_nodes}
        # Each set of steps has a buffer of its own, and serves one call at a time.
        self._idle = [self._steps(is_chained=True)]

    @property
    def operations(self) -> list[Node]:
        return self._order

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            steps = self._idle.pop()
        except IndexError:
            steps = self._steps(is_chained=True)
        values = self._start(inputs)
        for step in steps:
            step(values)
        outputs = map_arg(self._output.args[0], values.__getitem__)
        self._idle.append(steps)
        return list(outputs)

    def _start(self, inputs: Sequence[Any]) -> Values:
        return self._constants | dict(zip(self._inputs, inputs, strict=True))

    def seconds_of_operations(self, inputs: Sequence[Any], timer: Timer, runs: int) -> list[float]:
        """Each one's best time in its place in the model."""
        steps, times = self._steps(is_chained=False), []
        for _ in range(runs):
            values = self._start(inputs)
            times.append([timer.once(partial(step, values))[1] for step in steps])  # type: ignore[arg-type]
        return [min(own) for own in zip(*times, strict=True)]

    def _steps(self, is_chained: bool) -> list[Step]:
        buffer = memory.allocate(self.buffer_bytes)
        steps: list[Step] = []
        for is_launch, group in itertools.groupby(self._order, lambda node: "launch" in node.meta):
            if not is_launch:
                steps += map(self._call, group)
            elif is_chained:
                steps.append(self._chain(list(group), buffer))
            else:
                steps += (self._chain([node], buffer) for node in group)
        return steps

    def _done_after(self, group: list[Node]) -> list[Node]:
        sources = {source for node in group for source in node.all_input_nodes}
        return [source for source in sources.difference(group) if self._last_user[source] in group]

    def _call(self, node: Node) -> Step:
        function: Any = node.target
        if isinstance(function, torch_internals.OpOverload) and function.namespace == "aten":
            function = torch_internals.bare_operator(function)
        arguments, done = (node.args, node.kwargs), self._done_after([node])

        def call(values: Values) -> None:
            args, kwargs = map_arg(arguments, values.__getitem__)
            values[node] = function(*args, **kwargs)
            for source in done:
                del values[source]

        return call

    def _chain(self, group: list[Node], buffer: torch.Tensor) -> Step:
        base = buffer.data_ptr()
        table = (ctypes.c_void_p * (_ROW * len(group)))()
        foreign = []  # tensors from elsewhere, whose addresses are filled in on every call
        for start, node in zip(itertools.count(0, _ROW), group):
            launch = node.meta["launch"]
            weight, bias = (t if t is None else t.data_ptr() for t in (launch.weight, launch.bias))
            row = [launch.address, None, weight, bias, None, base + self._offsets[node], base]
            table[start : start + _ROW] = row
            specs = (launch.input, node.meta["spec"])
            for source, column, spec in zip(node.args, _COLUMNS_OF_ARGUMENTS, specs, strict=False):
                if source in group:
                    table[start + column] = base + self._offsets[source]  # type: ignore[index]
                else:
                    foreign.append((start + column, source, spec))
        results = {n: self._view(n, buffer) for n in group if not set(n.users).issubset(group)}
        done, run = self._done_after(group), c_compiler.load(_DRIVER, ["-O2"]).run
        run.argtypes, run.restype = [ctypes.c_void_p, ctypes.c_long], None

        def call(values: Values) -> None:
            held = [buffer]
            for slot, source, spec in foreign:
                held.append(layouts.as_output(values[source], spec))  # type: ignore[index]
                table[slot] = layouts.address_of(held[-1])
            run(table, len(group))
            values.update(results)
            for source in done:
                del values[source]

        return call

    def _view(self, node: Node, buffer: torch.Tensor) -> torch.Tensor:
        elements = buffer.narrow(0, self._offsets[node], memory.nbytes(node))
        spec = node.meta["spec"]
        return elements.view(ir.known_value(node.args[0]).dtype).as_strided(*spec[:2])
