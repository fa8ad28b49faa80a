"""From a program to the data of a file."""

import operator
from typing import Any

import torch
from torch.fx import Node

from megapick.algorithms.compiled import between, library
from megapick.algorithms.compiled.gemm_bfloat16 import has_pairs
from megapick.core.problem import TensorSpec
from megapick.graph import ir
from megapick.graph.artifact.container import Writer
from megapick.graph.artifact.interface import CannotSave
from megapick.graph.execution.decisions import Winner
from megapick.graph.execution.program import Program
from megapick.graph.execution.solvers import LayerSolver
from megapick.graph.ir import Trait, Value
from megapick.graph.ir.pointwise import Pointwise
from megapick.graph.ir.symbols import Expression, Size
from megapick.runtime import torch_internals

TORCHS_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def instruction_set() -> str:
    """That packed weights are made for."""
    target = None if library.why_missing() else library.target()
    return target.name + "+bfloat16" * has_pairs() if target else "none"


class Encoder:
    """Sizes, values and tensors stand once, in tables, and are named by their numbers there."""

    def __init__(self, file: Writer) -> None:
        self._file = file
        self._expressions: dict[Expression, int] = {}
        self._values: dict[Value, int] = {}
        self.tables: dict[str, list[Any]] = {"expressions": [], "values": []}

    def program(self, program: Program, winners: dict[str, Winner]) -> dict[str, Any]:
        nodes = [n for n in program.graph.nodes if n.users or n.op != "get_attr"]
        numbers = {node: number for number, node in enumerate(nodes)}
        return {
            "symbols": [list(map(self.size, sizes)) for sizes in program.symbols.inputs],
            "guards": list(map(self.size, program.symbols.guards)),
            "kernels_between": {
                k: between.step_of(k).version for k in sorted(program.decisions.kinds_in_c)
            },
            "is_one_chain": bool(program.first and program.first.closing_chain),
            "nodes": [self._node(node, numbers, program, winners) for node in nodes],
        }

    def _node(
        self, node: Node, numbers: dict[Node, int], program: Program, winners: dict[str, Winner]
    ) -> dict[str, Any]:
        info, target = ir.info(node), node.target
        data: dict[str, Any] = {
            "value": self.value(info.value),
            "args": self._argument(node.args, numbers),
            "kwargs": {k: self._argument(v, numbers) for k, v in node.kwargs.items()},
            "channels_last": info.channels_last,
        }
        if node.op == "placeholder":
            data |= {"op": "input"}
        elif node.op == "get_attr":
            data = {"op": "constant", "tensor": self.tensor(info.constant)}
        elif node.op == "output":
            outputs = [
                [*one[:2], self.value(one.view), self.size(one.offset)] for one in info.outputs
            ]
            data |= {
                "op": "output",
                "outputs": outputs,
                "results": list(map(self.value, info.results)),
            }
        elif info.size is not None:
            data = {"op": "size", "size": self.size(info.size)}
        elif info.layer or info.attention:
            data |= (
                self._layer(node, program)
                if info.layer
                else {"op": "attention", "params": info.attention}
            )
            plan, refused, operands = winners[ir.key_of(node)]
            data |= {"winner": [plan, sorted(refused), operands]}
        elif isinstance(target, Pointwise):
            inputs = [one if isinstance(one, int) else self.tensor(one) for one in target.inputs]
            data |= {"op": "pointwise", "program": target.program, "inputs": inputs}
        elif target is operator.getitem:
            data |= {"op": "getitem"}
        elif ir.has(node, Trait.PORTABLE):
            data |= {"op": f"{ir.operator_name(node)}.{torch_internals.overload_name(target)}"}
            if ir.has(node, Trait.CONVOLUTION | Trait.PORTABLE) or ir.has(node, Trait.UPSAMPLING):
                data |= {"eager_inputs": list(map(self.value, info.eager_inputs))}
        else:
            where = f", in {info.path}" if info.path else ""
            raise CannotSave(f"a file cannot hold the operator {target}{where}")
        return {key: value for key, value in data.items() if value not in (None, [], {})}

    def _layer(self, node: Node, program: Program) -> dict[str, Any]:
        layer, solver = ir.known_layer(node), program.solvers[node]
        assert isinstance(solver, LayerSolver)
        recipe = [
            [self.tensor(source), [[self.tensor(factors), shape] for factors, shape in scales]]
            for source, scales in layer.recipe.parts
        ]
        return {
            "op": "layer",
            "geometry": layer.params if layer.op == "conv" else None,
            "recipe": recipe,
            "bias": None if layer.bias is None else self.tensor(layer.bias),
            "activation": layer.activation,
            "is_channels_last_in_eager": layer.is_channels_last_in_eager,
            "packed": {repr(way): self._file.add(packed) for way, packed in solver.packed.items()},
        }

    def _argument(self, value: Any, numbers: dict[Node, int]) -> Any:
        if isinstance(value, Node):
            return {"node": numbers[value]}
        if isinstance(value, list | tuple):
            return [self._argument(part, numbers) for part in value]
        if isinstance(value, TORCHS_CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if value == torch.device("cpu"):
            return {"torch": "cpu"}
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise CannotSave(f"a file cannot hold the argument {value!r:.40}")

    def size(self, size: Size) -> Any:
        if not isinstance(size, Expression):
            return size
        if size not in self._expressions:
            operands = list(map(self.size, size.operands))
            self._expressions[size] = len(self._expressions)
            self.tables["expressions"].append([size.function, *operands])
        return [self._expressions[size]]

    def value(self, value: Value | None) -> int | None:
        if value is None:
            return None
        if value.location.type != "cpu":
            raise CannotSave(
                f"a file holds programs for the CPU, and this one uses {value.location}"
            )
        if value not in self._values:
            self._values[value] = len(self._values)
            sizes, steps = (
                some and list(map(self.size, some)) for some in (value.sizes, value.steps)
            )
            self.tables["values"].append([_name_of(value.dtype), value.spec, sizes, steps])
        return self._values[value]

    def tensor(self, tensor: Any) -> list[Any]:
        if not (ir.has_strides(tensor) and tensor.is_cpu):
            raise CannotSave("a file holds only dense tensors on the CPU")
        spec = TensorSpec(tuple(tensor.shape), tensor.stride())
        spec = TensorSpec.in_order(spec.shape, spec.order)
        dense = tensor.detach().resolve_conj().resolve_neg()
        if not spec.has_strides(dense.stride()):
            dense = dense.new_empty_strided(*spec[:2]).copy_(dense)
        return [self._file.add(dense), _name_of(tensor.dtype), spec]


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
