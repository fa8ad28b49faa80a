"""From a program to the data of a file."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from megapick.algorithms.compiled import between, library
from megapick.core.problem import TensorSpec
from megapick.graph import ir
from megapick.graph.artifact.container import Writer
from megapick.graph.artifact.interface import PLAIN_VALUES, CannotSave
from megapick.graph.execution.decisions import Winner
from megapick.graph.execution.lowering import LayerLowering
from megapick.graph.execution.program import Program
from megapick.graph.ir import Trait, Value
from megapick.graph.ir.pointwise import Pointwise
from megapick.graph.ir.symbols import Expression, Size
from megapick.graph.ir.weights import Part
from megapick.runtime import torch_internals

TORCHS_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def instruction_set() -> str:
    """The name of the one that weights are packed for in this process."""
    target = None if library.why_missing() else library.target()
    if not target:
        return "none"
    return f"{target.name}+bfloat16" if library.has("pairs") else target.name


class Encoder:
    """Sizes, values and tensors stand once, in tables, and are named by their numbers there."""

    def __init__(self, file: Writer) -> None:
        self._file = file
        self._expressions: dict[Expression, int] = {}
        self._values: dict[Value, int] = {}
        self.tables: dict[str, list[Any]] = {"expressions": [], "values": []}

    def program(self, program: Program, winners: dict[str, Winner]) -> dict[str, Any]:
        nodes = [node for node in program.graph.nodes if node.users or node.op != "get_attr"]
        numbers = {node: number for number, node in enumerate(nodes)}
        kinds_in_c = sorted(program.decisions.kinds_in_c)
        return {
            "symbols": [self._sizes(sizes) for sizes in program.symbols.inputs],
            "guards": self._sizes(program.symbols.guards),
            "kernels_between": {kind: between.step_of(kind).version for kind in kinds_in_c},
            "is_one_chain": bool(program.first and program.first.closing_chain),
            "nodes": [self._node(node, numbers, program, winners) for node in nodes],
        }

    def _node(
        self, node: Node, numbers: dict[Node, int], program: Program, winners: dict[str, Winner]
    ) -> dict[str, Any]:
        info = ir.info(node)
        common = {
            "value": self.value(info.value),
            "args": self._argument(node.args, numbers),
            "kwargs": {key: self._argument(value, numbers) for key, value in node.kwargs.items()},
            "channels_last": info.channels_last,
        }
        data: dict[str, Any]
        if node.op == "placeholder":
            data = common | {"op": "input"}
        elif node.op == "get_attr":
            data = {"op": "constant", "tensor": self.tensor(info.constant)}
        elif node.op == "output":
            data = common | self._output(info)
        elif info.size is not None:
            data = {"op": "size", "size": self.size(info.size)}
        elif info.layer:
            data = common | self._layer(node, program) | _winner(node, winners)
        elif info.attention:
            data = (
                common
                | {"op": "attention", "params": info.attention, "is_softmax": info.is_softmax}
                | {"precision": info.attention_precision}
                | _winner(node, winners)
            )
        elif isinstance(node.target, Pointwise):
            data = common | self._pointwise(node.target)
        elif node.target is operator.getitem:
            data = common | {"op": "getitem"}
        else:
            data = common | self._aten_operator(node)
        return {key: value for key, value in data.items() if value not in (None, [], {})}

    def _output(self, info: ir.Info) -> dict[str, Any]:
        outputs = [
            [output.place, output.is_of_input, self.value(output.view), self.size(output.offset)]
            for output in info.outputs
        ]
        return {"op": "output", "outputs": outputs, "results": list(map(self.value, info.results))}

    def _pointwise(self, target: Pointwise) -> dict[str, Any]:
        inputs = [one if isinstance(one, int) else self.tensor(one) for one in target.inputs]
        return {"op": "pointwise", "program": target.program, "inputs": inputs}

    def _aten_operator(self, node: Node) -> dict[str, Any]:
        info = ir.info(node)
        if not ir.has(node, Trait.PORTABLE):
            where = f", in {info.path}" if info.path else ""
            raise CannotSave(f"a file cannot hold the operator {node.target}{where}")
        overload = torch_internals.overload_name(node.target)
        data: dict[str, Any] = {"op": f"{ir.operator_name(node)}.{overload}"}
        if ir.has(node, Trait.CONVOLUTION) or ir.has(node, Trait.UPSAMPLING):
            data["eager_inputs"] = list(map(self.value, info.eager_inputs))
        return data

    def _layer(self, node: Node, program: Program) -> dict[str, Any]:
        layer, lowering = ir.known_layer(node), program.lowerings[node]
        assert isinstance(lowering, LayerLowering)
        return {
            "op": "layer",
            "geometry": layer.params if layer.op == "conv" else None,
            "recipe": [self._part(part) for part in layer.recipe.parts],
            "bias": None if layer.bias is None else self.tensor(layer.bias),
            "activation": layer.activation,
            "precision": layer.precision,
            "is_channels_last_in_eager": layer.is_channels_last_in_eager,
            "packed": {
                repr(way): self._file.add(packed) for way, packed in lowering.packed.items()
            },
        }

    def _part(self, part: Part) -> list[Any]:
        source = self.tensor(part.source)
        return [source, [[self.tensor(factors), shape] for factors, shape in part.scales]]

    def _argument(self, value: Any, numbers: dict[Node, int]) -> Any:
        if isinstance(value, Node):
            return {"node": numbers[value]}
        if isinstance(value, list | tuple):
            return [self._argument(part, numbers) for part in value]
        if isinstance(value, TORCHS_CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if value == torch.device("cpu"):
            return {"torch": "cpu"}
        if type(value) in PLAIN_VALUES:
            return value
        raise CannotSave(f"a file cannot hold the argument {value!r:.40}")

    def size(self, size: Size) -> Any:
        if not isinstance(size, Expression):
            return size
        if size not in self._expressions:
            operands = self._sizes(size.operands)
            self._expressions[size] = len(self._expressions)
            self.tables["expressions"].append([size.function, *operands])
        return [self._expressions[size]]

    def _sizes(self, sizes: Iterable[Size]) -> list[Any]:
        return [self.size(size) for size in sizes]

    def value(self, value: Value | None) -> int | None:
        if value is None:
            return None
        if value.location.type != "cpu":
            why = f"a file holds programs for the CPU, and this one uses {value.location}"
            raise CannotSave(why)
        if value not in self._values:
            self._values[value] = len(self._values)
            sizes = self._sizes(value.sizes)
            strides = None if value.strides is None else self._sizes(value.strides)
            self.tables["values"].append([_name_of(value.dtype), value.spec, sizes, strides])
        return self._values[value]

    def tensor(self, tensor: Any) -> list[Any]:
        if not (ir.has_strides(tensor) and tensor.is_cpu):
            raise CannotSave("a file holds only dense tensors on the CPU")
        given = TensorSpec(tuple(tensor.shape), tensor.stride())
        spec = TensorSpec.in_order(given.shape, given.order)  # with no gaps, and no overlap
        dense = tensor.detach().resolve_conj().resolve_neg()
        if not spec.has_strides(dense.stride()):
            dense = dense.new_empty_strided(spec.shape, spec.strides).copy_(dense)
        return [self._file.add(dense), _name_of(tensor.dtype), spec]


def _winner(node: Node, winners: dict[str, Winner]) -> dict[str, Any]:
    plan, refused, operands = winners[ir.key_of(node)]
    return {"winner": [plan, sorted(refused), operands]}


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
