"""From the data of a file to a program. Nothing in it is trusted."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from megapick.algorithms.compiled import between, elementwise
from megapick.algorithms.compiled.elementwise import Instruction
from megapick.core.algorithm import Step
from megapick.core.operators import sizes
from megapick.core.operators.epilogue import ACTIVATIONS
from megapick.core.problem import (
    HALF_DTYPES,
    AttentionParams,
    Geometry,
    MatmulParams,
    Problem,
    TensorSpec,
)
from megapick.core.trial import Limits
from megapick.errors import FileError, suppress
from megapick.graph import ir
from megapick.graph.artifact.container import Reader
from megapick.graph.artifact.writing import TORCHS_CONSTANTS
from megapick.graph.execution.decisions import Decisions, Winner, spec_from
from megapick.graph.execution.program import Program
from megapick.graph.ir import Layer, Trait, Value, operators
from megapick.graph.ir.pointwise import Pointwise
from megapick.graph.ir.symbols import FUNCTIONS, Expression, Size, Symbols
from megapick.graph.ir.weights import Part, Recipe
from megapick.runtime import registry, torch_internals
from megapick.runtime.packing import Once
from megapick.store.fields import one_of, part, text, typed, whole

_CPU = torch.device("cpu")
_MOST_TERMS = 1 << 12  # of an expression, whose parts may be shared
_DTYPES = {
    name: getattr(torch, name)
    for name in [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ]
}
_small = whole(0, 1 << 20)
_integer = whole(-(1 << 63), 1 << 63)


def entry_of(table: list[Any], number: Any) -> Any:
    return table[whole(0, len(table) - 1)(number)]


class FromFile(Decisions):
    def __init__(
        self, file: Reader, limits: Limits, is_same_machine: bool, uses_packed: bool
    ) -> None:
        self.limits, self._file = limits, file
        self._is_same_machine, self._uses_packed = is_same_machine, uses_packed
        self.winners: dict[Node, Winner] = {}
        self.packed: dict[Node, dict[str, Any]] = {}
        self.plain_blocks: dict[Node, list[int]] = {}

    def winner(self, node: Node, problem: Problem) -> Winner:
        """A library's kernel was verified only on the machine and in the version that saved it."""
        saved = self.winners[node]
        plan = registry.successor(saved.plan)
        is_same = self._is_same_machine and plan == saved.plan
        if saved.operands and (is_same or registry.is_for_any_size(plan)):
            with suppress(registry.CannotRebuild):
                tuned = sizes.like(problem, list(saved.operands))
                trial = registry.trial_of(tuned, plan)
                if trial.is_torch or not self.limits.objection(trial):
                    return saved._replace(plan=plan)
        return Winner(plan, saved.refused)

    def plain_weight(self, node: Node) -> torch.Tensor:
        for number in self.plain_blocks[node]:
            self._file.checked(number)
        return super().plain_weight(node)

    def packed_weight(self, node: Node, packer: Once) -> torch.Tensor | None:
        number = self.packed[node].get(repr(packer.recipe))
        if number is None or not self._uses_packed:
            return None
        if self._file.length_of(number) != packer.nbytes:
            raise FileError(f"{self._file.path} is damaged: a packed weight has the wrong length")
        return self._file.checked(number)


class Decoder:
    def __init__(self, file: Reader) -> None:
        self._file = file
        self._expressions: list[Expression] = []
        self._terms: list[int] = []
        self._values: list[Value] = []
        part(file.header, "expressions", lambda data: list(map(self._add_expression, data)))
        part(file.header, "values", lambda data: list(map(self._add_value, data)))

    def _add_expression(self, data: Any) -> None:
        function, *operands = typed(data, list)
        terms = 1 + sum(entry_of(self._terms, x[0]) if type(x) is list else 1 for x in operands)
        if function not in FUNCTIONS or terms > _MOST_TERMS:
            raise ValueError(f"{function!r:.40} is no function of sizes, or has too many terms")
        self._expressions.append(Expression(function, tuple(map(self.size, operands))))
        self._terms.append(terms)

    def size(self, data: Any) -> Size:
        if type(data) is list:
            return entry_of(self._expressions, data[0])
        return data if type(data) is str or type(data) is int else _integer(data)

    def _add_value(self, data: Any) -> None:
        dtype, spec, lengths, steps = data
        lengths, steps = (
            tuple(map(self.size, lengths)),
            None if steps is None else tuple(map(self.size, steps)),
        )
        spec = spec_from(typed(spec, list))
        if spec is None or len(lengths) != len(spec.shape) or len(steps or lengths) != len(lengths):
            raise ValueError("a value's sizes do not fit its shape")
        self._values.append(Value(spec, _DTYPES[dtype], _CPU, lengths, steps))

    def value(self, number: Any) -> Value | None:
        return None if number is None else entry_of(self._values, number)

    def tensor(self, data: Any, is_checked: bool = True) -> torch.Tensor:
        number, name, layout = data
        dtype, spec = _DTYPES[name], spec_from(typed(layout, list))
        assert spec is not None
        if not spec.numel:
            return torch.empty(spec.shape, dtype=dtype, device=_CPU)
        if spec.span != spec.numel or self._file.length_of(number) != spec.numel * dtype.itemsize:
            raise ValueError(f"a tensor of the shape {spec.shape} does not fit its block")
        block = self._file.checked(number) if is_checked else self._file.unchecked(number)
        return block.view(dtype).as_strided(spec.shape, spec.strides)

    def symbols(self, data: Any) -> Symbols:
        inputs = part(
            data, "symbols", lambda all_: tuple(tuple(map(self.size, one)) for one in all_)
        )
        return Symbols(inputs, part(data, "guards", lambda all_: tuple(map(self.size, all_))))

    def program(self, data: Any, decisions: FromFile) -> Program:
        graph, nodes = Graph(), list[Node]()
        for number, one in enumerate(part(data, "nodes", lambda all_: typed(all_, list))):
            name = f"node {number}"
            nodes.append(
                part({name: one}, name, lambda own: self._node(own, graph, nodes, decisions))
            )
        if [node.op for node in nodes if node.op == "output"] != [nodes[-1].op]:
            raise ValueError("a program must end with its one output")
        ir.note_what_follows_from_sizes(graph)
        kinds = part(data, "kernels_between", lambda versions: typed(versions, dict))
        decisions.kinds_in_c = between.allowed_kinds(decisions.limits).intersection(kinds)
        decisions.is_one_chain = part(data, "is_one_chain", lambda flag: typed(flag, bool))
        return Program(graph, self.symbols(data), decisions)

    def _node(self, data: Any, graph: Graph, nodes: list[Node], decisions: FromFile) -> Node:
        def argument(value: Any) -> Any:
            if type(value) is list:
                return list(map(argument, value))
            if type(value) is not dict:
                return value
            return entry_of(nodes, value["node"]) if "node" in value else _constant(value["torch"])

        op, info = part(data, "op", text), ir.Info(self.value(data.get("value")))
        args = tuple(argument(typed(data.get("args", []), list)))
        kwargs = {
            key: argument(value) for key, value in typed(data.get("kwargs", {}), dict).items()
        }
        info.channels_last = part(data, "channels_last", lambda flag: typed(flag, bool), None)
        info.eager_inputs = tuple(map(self.value, data.get("eager_inputs", ())))
        target: Any
        if op == "constant":
            return ir.add_constant(graph, part(data, "tensor", self.tensor))
        if op == "input":
            return ir.set_info(graph.placeholder("input"), info)
        if op == "output":
            info.results = tuple(map(self.value, data.get("results", ())))
            for place, is_of_input, view, offset in data.get("outputs", ()):
                view = self.value(view)
                info.outputs.append(
                    ir.Output(_small(place), bool(is_of_input), view, self.size(offset))
                )
            return ir.set_info(graph.output(tuple(args[0])), info)
        if op == "size":
            target, info.size = ir.size, part(data, "size", self.size)
        elif op == "layer":
            target, info.layer = ir.layer, self._layer(data)
        elif op == "attention":
            target, info.attention = ir.attention, part(data, "params", _attention_params)
        elif op == "pointwise":
            target = self._pointwise(data, len(args), info.value)
        else:
            target = operator.getitem if op == "getitem" else _operator(op)
        node = ir.set_info(graph.create_node("call_function", target, args, kwargs, "node"), info)
        if op in ("layer", "attention"):
            if info.value is None or len(args) not in ((1, 2) if op == "layer" else (4,)):
                raise ValueError(f"a {op} has the wrong number of operands, or no value")
            decisions.winners[node] = part(data, "winner", _winner)
        if op == "layer":
            decisions.packed[node] = typed(data.get("packed", {}), dict)
            tensors = (
                one
                for source, scales in data["recipe"]
                for one in (source, *(s[0] for s in scales))
            )
            decisions.plain_blocks[node] = [number for number, *_ in tensors]
        return node

    def _layer(self, data: Any) -> Layer:
        def part_of(source: Any, scales: Any) -> Part:
            own = (
                (self.tensor(factors, False), tuple(map(_integer, shape)))
                for factors, shape in scales
            )
            return Part(self.tensor(source, False), tuple(own))

        recipe = Recipe(part(data, "recipe", lambda parts: tuple(part_of(*one) for one in parts)))
        sources = [one.source for one in recipe.parts]
        shape, dtype = (sum(map(len, sources)), *sources[0].shape[1:]), sources[0].dtype
        weight = Value(TensorSpec.dense(shape), dtype, _CPU, shape)
        geometry = part(data, "geometry", _geometry, None)
        bias = part(data, "bias", self.tensor, None)
        activation = part(data, "activation", one_of(*ACTIVATIONS), None)
        params = geometry or MatmulParams(transposed=True)
        layer = Layer("conv" if geometry else "matmul", params, weight, recipe, bias, activation)
        layer.is_channels_last_in_eager = bool(data.get("is_channels_last_in_eager"))
        filters = shape[1] * geometry.groups if geometry and geometry.transposed else shape[0]
        biases = [((filters,), dtype)] + [((2, filters), torch.float32)] * (dtype in HALF_DTYPES)
        if not (dtype.is_floating_point and weight.spec.numel) or (
            bias is not None and (bias.shape, bias.dtype) not in biases
        ):
            raise ValueError("a layer's weight and bias do not fit each other")
        return layer

    def _pointwise(self, data: Any, arguments: int, value: Value | None) -> Pointwise:
        inputs = tuple(
            self.tensor(one) if type(one) is list else whole(0, arguments - 1)(one)
            for one in typed(data["inputs"], list)
        )
        program = tuple(
            Instruction(_small(op), _small(first), _small(second), float(number))
            for op, first, second, number in data.get("program", ())
        )
        if value is None or not elementwise.is_valid(program, len(inputs)):
            raise ValueError("a pointwise program reads a value that it does not have")
        return Pointwise(program, inputs, value.dtype)


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    target = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    is_portable = operators.name_of(target) and Trait.PORTABLE in operators.traits_of(target)
    if not is_portable or torch_internals.schema_of(target).is_mutable:
        raise ValueError(f"{name!r:.60} is not an operator that a file may name")
    return target


def _constant(name: Any) -> Any:
    value = _CPU if name == "cpu" else vars(torch).get(text(name))
    if not isinstance(value, (torch.device, *TORCHS_CONSTANTS)) or value in _UNSAFE:
        raise ValueError(f"{name!r:.40} is not a constant that a file may name")
    return value


_UNSAFE = {x for x in vars(torch).values() if isinstance(x, torch.layout | torch.dtype)} - {
    torch.strided,
    *_DTYPES.values(),
}


def _geometry(data: Any) -> Geometry:
    stride, padding, dilation, transposed, output_padding, groups = data
    axes = [tuple(map(_small, one)) for one in (stride, padding, dilation, output_padding)]
    return Geometry(*axes[:3], typed(transposed, bool), axes[3], whole(1, 1 << 20)(groups))  # type: ignore[call-arg, arg-type]


def _attention_params(data: Any) -> AttentionParams:
    is_causal, scale, has_bool_mask, order, mask_replaces = data
    if sorted(order) != [0, 1, 2]:
        raise ValueError(f"{order!r:.40} is no order of three axes")
    scale = None if scale is None else float(scale)
    return AttentionParams(
        bool(is_causal), scale, bool(has_bool_mask), tuple(map(_small, order)), bool(mask_replaces)
    )


def _winner(data: Any) -> Winner:
    plan, refused, operands = data
    steps = tuple(Step(*map(text, step)) for step in plan)
    if not steps:
        raise ValueError("a winner has no algorithm")
    return Winner(
        steps, frozenset(map(text, refused)), operands and tuple(map(spec_from, operands))
    )
