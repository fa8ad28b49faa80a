"""From the trace's sizes, which are SymPy's expressions, to the IR's, which are plain data."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch

from megapick.core.problem import TensorSpec
from megapick.errors import suppress
from megapick.graph.ir import Value, has_strides
from megapick.graph.ir.symbols import Expression, Size
from megapick.runtime.torch_internals import dynamo

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# For each of the IR's functions, the names of SymPy's and torch's classes that stand for it.
_CLASSES = {
    "+": "Add",
    "*": "Mul",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "/": "IntTrueDiv FloatTrueDiv",
    "**": "Pow PowByNatural FloatPow",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "and": "And BooleanTrue",
    "or": "Or BooleanFalse",
    "not": "Not",
    "where": "Where",
    "abs": "Abs",
    "float": "ToFloat",
    "max": "Max",
    "min": "Min",
    "round": "RoundToInt",
    "ceil": "CeilToInt ceiling",
    "floor": "FloorToInt floor",
    "trunc": "TruncToInt",
    "sqrt": "OpaqueUnaryFn_sqrt",
    "log": "OpaqueUnaryFn_log",
    "log2": "OpaqueUnaryFn_log2",
}
_FUNCTIONS = {name: function for function, names in _CLASSES.items() for name in names.split()}


class CannotLower(Exception):
    """A graph of Dynamo's does something that no program can stand for."""


class SizeReader:
    """Symbols are named in the order that they are met, so equal graphs get equal names."""

    def __init__(self) -> None:
        self._known: dict[Any, Size] = {}
        self.hints: dict[str, int] = {}

    def size_of(self, number: Any) -> Size:
        if not isinstance(number, SYMBOLIC):
            return number
        if not number.node.has_hint():
            raise CannotLower("a size depends on a tensor's values")
        size = self._convert(number.node.expr)
        if type(size) is str:
            self.hints[size] = hint_of(number)
        return size

    def value_of(self, tensor: Any) -> Value | None:
        if not has_strides(tensor):
            return None
        numbers = (tensor.shape, tensor.stride())
        sizes, symbolic_strides = (tuple(map(self.size_of, some)) for some in numbers)
        shape, strides = (tuple(map(hint_of, some)) for some in numbers)
        return Value(
            TensorSpec(shape, strides), tensor.dtype, tensor.device, sizes, symbolic_strides
        )

    def sizes_of_input(self, input: Any) -> tuple[Size, ...]:
        """Call it before lowering, which may find two symbols equal and keep only one."""
        numbers = (*input.shape, *input.stride()) if torch.is_tensor(input) else (input,)
        return tuple(map(self.size_of, numbers))

    def guards(self, shape_env: Any) -> tuple[Size, ...]:
        """Call it after lowering, which adds some."""
        return tuple(dict.fromkeys(self._guards(shape_env))) if shape_env else ()

    def _guards(self, shape_env: Any) -> Iterator[Size]:
        own = {symbol for symbol, size in self._known.items() if type(size) is str}
        for condition in dynamo.conditions(shape_env, own):
            guard = None
            with suppress(CannotLower):
                guard = self._convert(condition)
            if guard is not None:
                yield guard
            else:  # it is known to hold at these sizes alone
                names = (self._convert(symbol) for symbol in condition.free_symbols)
                yield from (Expression("==", (name, self.hints[str(name)])) for name in names)

    def _convert(self, expression: Any) -> Size:
        if expression not in self._known:
            self._known[expression] = self._convert_anew(expression)
        return self._known[expression]

    def _convert_anew(self, expression: Any) -> Size:
        if expression.is_Symbol:
            return f"s{sum(type(size) is str for size in self._known.values())}"
        if expression.is_Integer:
            return int(expression)
        if expression.is_Rational:
            return Expression("fraction", (int(expression.p), int(expression.q)))
        if expression.is_Float:
            ratio = Fraction(float(expression)).as_integer_ratio()
            return Expression("float", (Expression("fraction", ratio),))
        if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
            raise CannotLower(f"a size is worked out by {type(expression).__name__}")
        operands = list(map(self._convert, expression.args))
        if function in ("+", "*", "max", "min", "and", "or"):
            operands.sort(key=repr)  # SymPy's order goes by the trace's names
        return Expression(function, tuple(operands))


def hint_of(number: Any) -> Any:
    return number.node.hint if isinstance(number, SYMBOLIC) else number
