"""From the data of a file to a program. Nothing in it is trusted."""

import operator
from functools import partial
from typing import Any, get_args

import torch
from torch.fx import Graph, Node

from megapick.algorithms.compiled import between, elementwise
from megapick.algorithms.compiled.elementwise import Instruction
from megapick.core.algorithm import Step
from megapick.core.operators import narrow
from megapick.core.operators.epilogue import ACTIVATIONS
from megapick.core.problem import (
    HALF_DTYPES,
    AttentionParams,
    Geometry,
    MatmulParams,
    Precision,
    Problem,
    TensorSpec,
)
from megapick.core.trial import Limits
from megapick.errors import FileError
from megapick.graph import ir
from megapick.graph.artifact.container import Reader
from megapick.graph.artifact.parsers import as_bool, as_dict, as_list, each, entry_of
from megapick.graph.artifact.writing import TORCHS_CONSTANTS
from megapick.graph.execution.decisions import Decisions, Winner, spec_from
from megapick.graph.execution.program import Program
from megapick.graph.ir import Layer, Trait, Value, operators
from megapick.graph.ir.pointwise import Pointwise
from megapick.graph.ir.symbols import FUNCTIONS, Expression, Size, Symbols
from megapick.graph.ir.weights import Part, Recipe
from megapick.runtime import registry, torch_internals
from megapick.runtime.packing import Once
from megapick.store.fields import one_of, part, text, whole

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
# Other layouts and dtypes, such as sparse and quantised ones, are not for a file to name.
_UNSAFE = {x for x in vars(torch).values() if isinstance(x, torch.layout | torch.dtype)}
_UNSAFE -= {torch.strided, *_DTYPES.values()}
_OPERAND_COUNTS = {"layer": (1, 2), "attention": (4,)}

_small = whole(0, 1 << 20)
_integer = whole(-(1 << 63), 1 << 63)


class FromFile(Decisions):
    """A program's winners and packed weights as the file has them. `Decoder` fills it."""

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
        if is_same or registry.is_for_any_size(plan):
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
    """The reverse of `writing.Encoder`. It reads the header's tables at once."""

    def __init__(self, file: Reader) -> None:
        self._file = file
        self._expressions: list[Expression] = []
        self._terms: list[int] = []  # how many each expression has
        self._values: list[Value] = []
        part(file.header, "expressions", each(self._add_expression))
        part(file.header, "values", each(self._add_value))

    def _add_expression(self, data: Any) -> None:
        function, *operands = as_list(data)
        terms = 1 + sum(map(self._terms_of, operands))
        if function not in FUNCTIONS or terms > _MOST_TERMS:
            raise ValueError(f"{function!r:.40} is no function of sizes, or has too many terms")
        self._expressions.append(Expression(function, self._sizes(operands)))
        self._terms.append(terms)

    def _terms_of(self, size: Any) -> int:
        return entry_of(self._terms, size[0]) if type(size) is list else 1

    def size(self, data: Any) -> Size:
        if type(data) is list:
            return entry_of(self._expressions, data[0])
        return data if type(data) is str or type(data) is int else _integer(data)

    def _sizes(self, data: Any) -> tuple[Size, ...]:
        return tuple(map(self.size, data))

    def _add_value(self, data: Any) -> None:
        dtype, layout, lengths, strides = data
        lengths = self._sizes(lengths)
        strides = None if strides is None else self._sizes(strides)
        spec = spec_from(as_list(layout))
        if (
            spec is None
            or len(lengths) != len(spec.shape)
            or len(strides or lengths) != len(lengths)
        ):
            raise ValueError("a value's sizes do not fit its shape")
        self._values.append(Value(spec, _DTYPES[dtype], _CPU, lengths, strides))

    def value(self, number: Any) -> Value | None:
        return None if number is None else entry_of(self._values, number)

    def tensor(self, data: Any, *, is_checked: bool = True) -> torch.Tensor:
        number, name, layout = data
        dtype, spec = _DTYPES[name], spec_from(as_list(layout))
        assert spec is not None
        if not spec.numel:
            return torch.empty(spec.shape, dtype=dtype, device=_CPU)
        if spec.span != spec.numel or self._file.length_of(number) != spec.numel * dtype.itemsize:
            raise ValueError(f"a tensor of the shape {spec.shape} does not fit its block")
        block = self._file.checked(number) if is_checked else self._file.unchecked(number)
        return block.view(dtype).as_strided(spec.shape, spec.strides)

    def symbols(self, data: Any) -> Symbols:
        return Symbols(part(data, "symbols", each(self._sizes)), part(data, "guards", self._sizes))

    def program(self, data: Any, decisions: FromFile) -> Program:
        graph, nodes = Graph(), list[Node]()
        add_node = partial(self._add_node, graph=graph, earlier=nodes, decisions=decisions)
        for number, node_data in enumerate(part(data, "nodes", as_list)):
            name = f"node {number}"  # as a field, so that an error says which node
            nodes.append(part({name: node_data}, name, add_node))
        if [node.op for node in nodes if node.op == "output"] != [nodes[-1].op]:
            raise ValueError("a program must end with its one output")
        ir.note_what_follows_from_sizes(graph)
        kinds = part(data, "kernels_between", as_dict)
        decisions.kinds_in_c = between.allowed_kinds(decisions.limits).intersection(kinds)
        decisions.is_one_chain = part(data, "is_one_chain", as_bool)
        return Program(graph, self.symbols(data), decisions)

    def _add_node(self, data: Any, graph: Graph, earlier: list[Node], decisions: FromFile) -> Node:
        op = part(data, "op", text)
        info = ir.Info(self.value(data.get("value")))
        args, kwargs = _arguments(data, earlier)
        info.channels_last = part(data, "channels_last", as_bool, None)
        info.eager_inputs = tuple(map(self.value, data.get("eager_inputs", ())))
        if op == "constant":
            return ir.add_constant(graph, part(data, "tensor", self.tensor))
        if op == "input":
            return ir.set_info(graph.placeholder("input"), info)
        if op == "output":
            info.results = tuple(map(self.value, data.get("results", ())))
            info.outputs.extend(map(self._output, data.get("outputs", ())))
            return ir.set_info(graph.output(tuple(args[0])), info)
        target = self._target(op, data, len(args), info)
        node = ir.set_info(graph.create_node("call_function", target, args, kwargs, "node"), info)
        if op in _OPERAND_COUNTS:
            if info.value is None or len(args) not in _OPERAND_COUNTS[op]:
                raise ValueError(f"a {op} has the wrong number of operands, or no value")
            decisions.winners[node] = part(data, "winner", _winner)
        if op == "layer":
            decisions.packed[node] = as_dict(data.get("packed", {}))
            decisions.plain_blocks[node] = _blocks_of(data["recipe"])
        return node

    def _output(self, data: Any) -> ir.Output:
        place, is_of_input, view, offset = data
        return ir.Output(_small(place), bool(is_of_input), self.value(view), self.size(offset))

    def _target(self, op: str, data: Any, argument_count: int, info: ir.Info) -> Any:
        """What a node calls. The parameters of the IR's own operators go into `info`."""
        if op == "size":
            info.size = part(data, "size", self.size)
            return ir.size
        if op == "layer":
            info.layer = self._layer(data, info.value)
            return ir.layer
        if op == "attention":
            info.attention = part(data, "params", _attention_params)
            info.is_softmax = part(data, "is_softmax", bool)
            if part(data, "precision", one_of("bfloat16"), None):
                info.attention_precision = "bfloat16"
            return ir.attention
        if op == "pointwise":
            return self._pointwise(data, argument_count, info.value)
        if op == "getitem":
            return operator.getitem
        return _aten_operator(op)

    def _layer(self, data: Any, output: Value | None) -> Layer:
        recipe = Recipe(part(data, "recipe", each(self._recipe_part)))
        sources = [one.source for one in recipe.parts]
        shape = (sum(map(len, sources)), *sources[0].shape[1:])
        precision: Any = part(data, "precision", one_of(*get_args(Precision)), None)
        dtype = output.dtype if precision and output else sources[0].dtype
        weight = Value(TensorSpec.dense(shape), dtype, _CPU, shape)
        geometry = part(data, "geometry", _geometry, None)
        bias = part(data, "bias", self.tensor, None)
        activation = part(data, "activation", one_of(*ACTIVATIONS), None)
        params = geometry or MatmulParams(transposed=True)
        layer = Layer("conv" if geometry else "matmul", params, weight, recipe, bias, activation)
        layer.is_channels_last_in_eager = bool(data.get("is_channels_last_in_eager"))
        layer.precision = precision
        if precision:
            _check_narrow(layer, precision)
        else:
            _check_weight_and_bias(weight, bias, geometry)
        return layer

    def _recipe_part(self, data: Any) -> Part:
        """`FromFile.plain_weight` checks its hashes, since a packed weight may leave it unread."""
        source, scales = data
        return Part(self.tensor(source, is_checked=False), tuple(map(self._scale, scales)))

    def _scale(self, data: Any) -> tuple[torch.Tensor, tuple[int, ...]]:
        factors, shape = data
        return self.tensor(factors, is_checked=False), tuple(map(_integer, shape))

    def _pointwise(self, data: Any, argument_count: int, value: Value | None) -> Pointwise:
        inputs = tuple(
            self.tensor(one) if type(one) is list else whole(0, argument_count - 1)(one)
            for one in as_list(data["inputs"])
        )
        program = tuple(
            Instruction(_small(op), _small(first), _small(second), float(number))
            for op, first, second, number in data.get("program", ())
        )
        if value is None or not elementwise.is_valid(program, len(inputs)):
            raise ValueError("a pointwise program reads a value that it does not have")
        return Pointwise(program, inputs, value.dtype)


def _arguments(data: Any, earlier: list[Node]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(_argument(value, earlier) for value in as_list(data.get("args", [])))
    kwargs = as_dict(data.get("kwargs", {}))
    return args, {key: _argument(value, earlier) for key, value in kwargs.items()}


def _argument(data: Any, earlier: list[Node]) -> Any:
    if type(data) is list:
        return [_argument(item, earlier) for item in data]
    if type(data) is not dict:
        return data
    return entry_of(earlier, data["node"]) if "node" in data else _constant(data["torch"])


def _blocks_of(recipe: Any) -> list[int]:
    """The numbers of those that a layer's plain weight is made from."""
    tensors = []
    for source, scales in recipe:
        tensors += [source, *(factors for factors, _shape in scales)]
    return [number for number, _dtype, _layout in tensors]


def _check_weight_and_bias(
    weight: Value, bias: torch.Tensor | None, geometry: Geometry | None
) -> None:
    shape, dtype = weight.spec.shape, weight.dtype
    filters = shape[1] * geometry.groups if geometry and geometry.transposed else shape[0]
    forms: list[tuple[tuple[int, ...], torch.dtype]] = [((filters,), dtype)]
    if dtype in HALF_DTYPES:
        forms.append(((2, filters), torch.float32))  # a scale and a shift, for the sums
    bias_fits = bias is None or (bias.shape, bias.dtype) in forms
    if not (dtype.is_floating_point and weight.spec.numel and bias_fits):
        raise ValueError("a layer's weight and bias do not fit each other")


def _check_narrow(layer: Layer, precision: Precision) -> None:
    (part, *others), shape = layer.recipe.parts, layer.weight.spec.shape
    _, dtype, *_ = narrow.operand_dtypes(precision)
    is_fit = not (others or part.scales) and part.source.dtype == dtype and part.source.numel()
    if not (is_fit and narrow.covers(precision, layer.params, shape, layer.weight.dtype)):
        raise ValueError(f"a layer's weight does not fit the precision {precision}")
    scales = narrow.spec_of_scales(precision, layer.params, shape)
    if layer.bias is None or (layer.bias.shape, layer.bias.dtype) != (scales.shape, torch.float32):
        raise ValueError("a layer's weight and scales do not fit each other")


def _aten_operator(name: str) -> Any:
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


def _geometry(data: Any) -> Geometry:
    stride, padding, dilation, transposed, output_padding, groups = data
    per_axis = each(_small)
    return Geometry(
        stride=per_axis(stride),
        padding=per_axis(padding),
        dilation=per_axis(dilation),
        transposed=as_bool(transposed),
        output_padding=per_axis(output_padding),
        groups=whole(1, 1 << 20)(groups),
    )


def _attention_params(data: Any) -> AttentionParams:
    is_causal, scale, has_bool_mask, order, mask_replaces = data
    if sorted(order) != [0, 1, 2]:
        raise ValueError(f"{order!r:.40} is no order of three axes")
    return AttentionParams(
        is_causal=bool(is_causal),
        scale=None if scale is None else float(scale),
        has_bool_mask=bool(has_bool_mask),
        order=tuple(map(_small, order)),
        mask_replaces=bool(mask_replaces),
    )


def _winner(data: Any) -> Winner:
    plan, refused, operands = data
    steps = tuple(Step(*map(text, step)) for step in plan)
    if not steps:
        raise ValueError("a winner has no algorithm")
    if operands:
        operands = tuple(map(spec_from, operands))
    return Winner(steps, frozenset(map(text, refused)), operands)
