"""Fusing neighbouring pointwise operators, so that memory is passed once."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from megapick.algorithms.compiled import elementwise, library
from megapick.algorithms.compiled.contract import Operation
from megapick.algorithms.compiled.elementwise import Instruction
from megapick.graph import ir
from megapick.graph.ir.pointwise import Pointwise
from megapick.graph.passes import fusion

_MOST_OPERATORS = 16  # in one kernel, which keeps a row of each one's results in the cache
_DIRECT = {
    "mul": Operation.MULTIPLY,
    "maximum": Operation.MAXIMUM,
    "minimum": Operation.MINIMUM,
    "abs": Operation.MAGNITUDE,
    "sqrt": Operation.ROOT,
    "exp": Operation.EXP,
    "sigmoid": Operation.SIGMOID,
    "tanh": Operation.TANH,
    "sin": Operation.SINE,
    "cos": Operation.COSINE,
}
_BOUNDS = {"relu": (0, None), "relu6": (0, 6)}


class _Unfit(Exception):
    """The kernel cannot run these operators as one."""


class _Fusion:
    """Some operators, translated to the kernel's instructions."""

    def __init__(self, parts: list[Node]) -> None:
        given = (n for part in parts for n in part.all_input_nodes if n not in parts)
        self.sources = list(dict.fromkeys(given))
        self.inputs: list[int | torch.Tensor] = []  # a place among the sources, or a constant
        # Until the inputs are counted, theirs are the negative numbers.
        self._written: list[Instruction] = []
        self._values: dict[Node, int] = {}
        for part in parts:
            self._values[part] = self._translate(part)
        count = len(self.inputs)
        if not 0 < count <= elementwise.MOST_INPUTS:
            raise _Unfit

        def placed(value: int) -> int:
            return ~value if value < 0 else value + count

        self.program = tuple(
            Instruction(op, placed(a), b if op == Operation.ACTIVATION else placed(b), number)
            for op, a, b, number in self._written
        )

    def _write(self, operation: int, first: int = -1, second: int = -1, number: float = 0) -> int:
        self._written.append(Instruction(operation, first, second, number))
        return len(self._written) - 1

    def _input(self, input: int | torch.Tensor) -> int:
        self.inputs.append(input)
        return -len(self.inputs)

    def _read(self, argument: Any, dtypes: Sequence[torch.dtype] = elementwise.DTYPES) -> int:
        if isinstance(argument, Node) and argument in self._values:
            return self._values[argument]
        if (number := ir.number_of(argument)) is not None:
            return self._write(Operation.NUMBER, number=number)
        if not _is_covered(argument, dtypes):
            raise _Unfit
        self._values[argument] = self._input(self.sources.index(argument))
        return self._values[argument]

    def _with(self, operation: int, value: int, argument: Any) -> int:
        return self._write(operation, value, self._read(argument))

    def _clamped(self, value: int, low: Any, high: Any) -> int:
        value = value if low is None else self._with(Operation.MAXIMUM, value, low)
        return value if high is None else self._with(Operation.MINIMUM, value, high)

    def _translate(self, node: Node) -> int:
        name = ir.operator_name(node)
        if not name or not node.args or not ir.value_of(node.args[0]):
            raise _Unfit
        # Only to float32 are integers converted as the kernel does.
        is_converted = name in ("to", "_to_copy") and ir.known_value(node).dtype == torch.float32
        x = self._read(
            node.args[0], elementwise.READ_DTYPES if is_converted else elementwise.DTYPES
        )
        given, write = ir.arguments(node), self._write
        if name in _DIRECT:
            return write(_DIRECT[name], x, *map(self._read, node.args[1:]))
        if name in ("add", "sub", "rsub"):
            y = self._read(given["other"])
            x, y = (y, x) if name == "rsub" else (x, y)
            y = y if given["alpha"] == 1 else self._with(Operation.MULTIPLY, y, given["alpha"])
            return write(Operation.ADD if name == "add" else Operation.SUBTRACT, x, y)
        if name == "div" and not given.get("rounding_mode"):
            return self._with(Operation.DIVIDE, x, given["other"])
        if name == "neg":
            return self._with(Operation.MULTIPLY, x, -1)
        if name in ("rsqrt", "reciprocal"):
            divisor = write(Operation.ROOT, x) if name == "rsqrt" else x
            return write(Operation.DIVIDE, self._read(1), divisor)
        if name == "square" or (name == "pow" and ir.number_of(given["exponent"]) in (2, 3)):
            square = write(Operation.MULTIPLY, x, x)
            is_cube = ir.number_of(given.get("exponent")) == 3
            return write(Operation.MULTIPLY, square, x) if is_cube else square
        if name in ("gelu", "silu", "hardswish"):
            activation = f"{name}_tanh" if given.get("approximate") == "tanh" else name
            return write(Operation.ACTIVATION, x, library.ACTIVATIONS.index(activation))
        if name in ("clamp", "clamp_min", "clamp_max", "hardtanh", *_BOUNDS):
            bounds = (given.get(end, given.get(f"{end}_val")) for end in ("min", "max"))
            return self._clamped(x, *_BOUNDS.get(name, bounds))
        if name == "hardsigmoid":
            shifted = self._with(Operation.ADD, x, 3)
            return self._with(Operation.DIVIDE, self._clamped(shifted, 0, 6), 6)
        if name == "leaky_relu" and math.isfinite(
            ir.number_of(given["negative_slope"]) or math.inf
        ):
            below = self._with(
                Operation.MULTIPLY, self._clamped(x, None, 0), given["negative_slope"]
            )
            return write(Operation.ADD, self._clamped(x, 0, None), below)
        if name == "batch_norm" and (affine := fusion.affine(node, node.args[0])):  # type: ignore[arg-type]
            scale, shift = (self._input(constant.float()) for constant in affine)
            return write(Operation.ADD, write(Operation.MULTIPLY, x, scale), shift)
        if name in ("to", "_to_copy") and len(node.all_input_nodes) == 1:
            return self._with(Operation.MULTIPLY, x, 1) if self._written else x
        raise _Unfit


def fuse(graph: Graph) -> None:
    for last in reversed(graph.nodes):
        parts = [last]
        if not last.users or not _is_covered(last) or (pointwise := _fusion_of(parts)) is None:
            continue
        refused: set[Node] = set()
        while len(parts) < _MOST_OPERATORS and (sources := set(pointwise.sources) - refused):
            source = max(sources)
            larger = _may_join(source, parts) and _fusion_of([source, *parts])
            if larger:
                pointwise, parts = larger, [source, *parts]
            refused.add(source)
        ir.info(last).origins = [name for part in parts for name in ir.info(part).origins]
        last.target = Pointwise(
            pointwise.program, tuple(pointwise.inputs), ir.known_value(last).dtype
        )
        last.args, last.kwargs = tuple(pointwise.sources), {}
        for part in reversed(parts[:-1]):
            graph.erase_node(part)


def _fusion_of(parts: list[Node]) -> _Fusion | None:
    try:
        return None if ir.info(parts[0]).follows_from_sizes else _Fusion(parts)
    except _Unfit:
        return None


def _is_covered(node: object, dtypes: Sequence[torch.dtype] = elementwise.DTYPES) -> bool:
    value = ir.value_of(node)
    return bool(value and value.dtype in dtypes and value.location.type == "cpu")


def _may_join(source: Node, parts: list[Node]) -> bool:
    """Not one that is broadcast, which would be computed many times, or rounded on purpose."""
    if not _is_covered(source) or not set(parts).issuperset(source.users):
        return False
    own, whole = ir.known_value(source), ir.known_value(parts[-1])
    is_rounded = own.dtype != torch.float32 and own.dtype != whole.dtype
    return not is_rounded and whole.is_like(own._replace(dtype=whole.dtype))
