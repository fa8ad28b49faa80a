"""Giving each node its algorithm and its layout, while running the graph once on real inputs.

The run shows what no schema promises: each tensor's strides, and whose memory it shares.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from megapick.core import operators
from megapick.core.algorithm import Runner
from megapick.core.problem import Problem, TensorSpec
from megapick.core.state import Epoch
from megapick.core.trial import Mode
from megapick.graph import ir, placement, simplify, small_kernels
from megapick.graph.ir import Layer, Value, info, storages
from megapick.runtime import layouts, prepared
from megapick.runtime.devices import DEVICES
from megapick.runtime.prepared import PreparedCall
from megapick.selection import selector


def problem_of(layer: Layer, node: Node, channels_last: bool) -> Problem:
    input = ir.known_value(node.args[0])
    device = DEVICES[input.location]
    assert device is not None
    specs = [
        input.dense(channels_last and not placement.is_stem_conv(node)),
        TensorSpec.dense(layer.weight.shape, channels_last),
        None if layer.bias is None else TensorSpec.dense(layer.bias.shape),
    ]
    make = partial(operators.make_problem, layer.op, layer.params)
    if len(node.args) > 1:
        specs.append(make(specs, input.dtype, device).output)
    return make(specs, input.dtype, device, "fixed", layer.activation, in_graph=True)


class Assembly:
    """Afterwards every node of `graph` can be called."""

    def __init__(
        self,
        graph: Graph,
        channels_last: Collection[str],
        epoch: Epoch,
        mode: Mode,
        may_compile: bool,
    ) -> None:
        self.graph = graph
        self._images = set(placement.images(graph))
        self._channels_last = channels_last
        self._epoch, self._mode = epoch, mode
        self._may_compile = may_compile
        self._values: dict[Node, Any] = {}
        self._done: set[Node] = set()
        self._conversions: dict[tuple[Node, TensorSpec], Node] = {}

    def run(self, inputs: Sequence[Any]) -> None:
        remaining = iter(inputs)
        for node in list(self.graph.nodes):
            if node.op == "output":
                break
            if node.op == "call_function":
                self._prepare(node)
                self._evaluate(node)
            else:
                info(node).owners = {node}
                self._values[node] = (
                    ir.constant_of(node) if ir.is_constant(node) else next(remaining)
                )
            self._values = {
                n: v
                for n, v in self._values.items()
                if n.op != "call_function" or not self._done.issuperset(n.users)
            }
        self._prepare_outputs(node)

    def _prepare(self, node: Node) -> None:
        is_last = ir.key_of(node) in self._channels_last and node in self._images
        if layer := ir.layer_of(node):
            self._prepare_layer(node, layer, is_last)
            return
        if simplify.reads_strides(node):
            for source in node.all_input_nodes:
                value = ir.value_of(source)
                if value and source.op == "call_function" and not value.spec.may_overlap:
                    node.replace_input_with(source, self._as_captured(source, value, node))
        elif node in self._images:
            for source in list(placement.image_inputs(node)):
                spec = ir.known_value(source).dense(is_last)
                node.replace_input_with(source, self._laid_out(source, spec, node))
        if self._may_compile:
            small_kernels.substitute(node, self._values)

    def _prepare_layer(self, node: Node, layer: Layer, is_last: bool) -> None:
        problem = problem_of(layer, node, is_last)
        specs = (problem.input, problem.residual)
        node.args = tuple(map(partial(self._laid_out, user=node), node.args, specs))
        choice = info(node).choice = selector.select(problem, self._epoch, self._mode).own_copy()
        fit = layouts.fitter(problem)
        weight = fit(layer.weight, problem.weight)
        bias = None if layer.bias is None else fit(layer.bias, problem.operand(2))
        info(node).layer = None
        if isinstance(choice.runner, PreparedCall) and choice.runner.is_c_function:
            ir.make_c_call(node, choice.runner.with_constants(weight, bias))
            return
        solve: Runner = choice.run
        if self._may_overwrite_residual(node) and (
            into := prepared.build_overwriting(problem, choice.plan)
        ):
            solve, info(node).overwrites_residual = into, True

        def run(input: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
            if residual is None:
                return solve(fit(input, problem.input), weight, bias)
            return solve(fit(input, problem.input), weight, bias, fit(residual, problem.operand(3)))

        node.target = run

    def _may_overwrite_residual(self, node: Node) -> bool:
        """Whether it is an earlier layer's own result, which nothing will read again."""
        for residual in node.all_input_nodes[1:]:
            sharers = (other for other in self._values if residual in info(other).owners)
            is_layers = bool(info(residual).choice and not info(residual).c_call)
            is_last_user = self._done.issuperset(residual.users.keys() - {node})
            return is_layers and is_last_user and list(sharers) == [residual]
        return False

    def _prepare_outputs(self, output: Node) -> None:
        """Each has the strides that the model gave it, and memory that nothing else will use."""
        taken: set[Node] = set()
        results: dict[str, Any] = {}
        outputs: list[ir.Output] = info(output).outputs
        sources: Any = output.args[0]
        for (name, real), source in zip(outputs, sources, strict=True):
            if name in results or not isinstance(source, Node):
                continue
            spec = real.spec if real and ir.value_of(source) else None
            result = source
            if spec and self._values[source].stride() != spec.strides:
                is_dense = not spec.may_overlap
                lay_out = partial(layouts.laid_out if is_dense else _copy, spec=spec)
                result = self._insert(lay_out, source, output)
            owners = info(result).owners
            is_shared = any(n in taken or n.op != "call_function" or info(n).c_call for n in owners)
            if is_shared and isinstance(self._values[result], torch.Tensor):
                result = self._insert(
                    partial(_copy, spec=spec) if spec else torch.clone, result, output
                )
            taken |= info(result).owners
            results[name] = result
        output.args = (tuple(map(results.get, (name for name, _ in outputs), sources)),)

    def _as_captured(self, source: Node, value: Value, user: Node) -> Node:
        """A copy, too, where the user might keep hold of a buffer that is used again."""
        result = self._laid_out(source, value.spec, user)
        if any(info(owner).c_call for owner in info(result).owners):
            return self._insert(partial(_copy, spec=value.spec), result, user)
        return result

    def _laid_out(self, source: Node, spec: TensorSpec, user: Node) -> Node:
        if self._values[source].stride() == spec.strides:
            return source
        if ir.is_constant(source):
            with self.graph.inserting_before(user):
                copy = ir.add_constant(self.graph, layouts.laid_out(self._values[source], spec))
            info(copy).owners, self._values[copy] = {copy}, ir.constant_of(copy)
            return copy
        if self._conversions.get((source, spec)) not in self._values:
            convert = partial(layouts.laid_out, spec=spec)
            self._conversions[source, spec] = self._insert(convert, source, user)
        return self._conversions[source, spec]

    def _insert(self, function: Callable[..., Any], source: Node, user: Node) -> Node:
        with self.graph.inserting_before(user):
            node = self.graph.create_node("call_function", function, (source,), name="copy")
        ir.set_info(node, ir.Info(ir.value_of(source), is_copy=True))
        self._evaluate(node)
        return node

    def _evaluate(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        result = self._values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        self._done.add(node)
        own = set() if info(node).overwrites_residual else storages(result)
        shared = [source for source in node.all_input_nodes if own & storages(self._values[source])]
        owners = set().union(*(info(source).owners for source in shared)) or {node}
        if ir.value_of(node) is None and ir.operator_name(node):
            # Its shape may depend on the data, and with that whether it is a view.
            owners = owners.union(*(info(source).owners for source in node.all_input_nodes))
        info(node).owners = owners


def _copy(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return layouts.copy_into(tensor.new_empty_strided(spec.shape, spec.strides), tensor)
