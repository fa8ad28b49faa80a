"""Sizes as expressions in those of the inputs, and the guards under which a graph holds."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from megapick.errors import OutsideGuardsError, reraise_if_fatal

_LARGEST_EXPONENT = 64  # so that a file cannot ask for a number that fills the memory


class Expression(NamedTuple):
    function: str  # a key of `FUNCTIONS`
    operands: tuple[Any, ...]

    def __str__(self) -> str:
        operands = [f"({x})" if isinstance(x, Expression) else str(x) for x in self.operands]
        if self.function.isidentifier() and self.function not in ("and", "or"):
            return f"{self.function}({', '.join(map(str, self.operands))})"
        return f" {self.function} ".join(operands) or str(self.function == "and")


Size = int | str | Expression  # a text is the name of a symbol


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > _LARGEST_EXPONENT or abs(base) > 2**64:
        raise OverflowError("the power is too large")
    return (Fraction(base) if type(base) is int else base) ** exponent


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "//": operator.floordiv,
    "%": operator.mod,
    "/": operator.truediv,
    "**": _power,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *conditions: all(conditions),
    "or": lambda *conditions: any(conditions),
    "not": operator.not_,
    "where": lambda condition, yes, no: yes if condition else no,
    "fraction": Fraction,
    **{function.__name__: function for function in (abs, float, max, min, round)},
    **{f.__name__: f for f in (math.ceil, math.floor, math.trunc, math.sqrt, math.log, math.log2)},
}


def are_fixed(sizes: Sequence[Size]) -> bool:
    return all(type(size) is int for size in sizes)


def names_in(size: Size) -> Iterator[str]:
    if isinstance(size, Expression):
        for operand in size.operands:
            yield from names_in(operand)
    elif isinstance(size, str):
        yield size


class Symbols(NamedTuple):
    """Where each symbol of a graph comes from, and what its trace took for granted."""

    # For each input: a tensor's lengths and then its strides, or a number itself.
    inputs: tuple[tuple[Size, ...], ...]
    guards: tuple[Size, ...]

    def at(self, inputs: Sequence[Any]) -> "Sizes":
        """For inputs that are known to be within the guards."""
        sizes = Sizes()
        for expressions, input in zip(self.inputs, inputs, strict=True):
            for expression, number in zip(expressions, _numbers_of(input), strict=True):
                if type(expression) is str:
                    sizes.setdefault(expression, number)
        return sizes

    def checked_at(self, inputs: Sequence[Any], names: Sequence[str]) -> "Sizes":
        """`names` are the inputs', for the error."""
        sizes, meanings = self.at(inputs), dict[Size, str]()
        for expressions, input, name in zip(self.inputs, inputs, names, strict=True):
            lengths = input.shape if isinstance(input, torch.Tensor) else [input]
            for axis, (expression, length) in enumerate(zip(expressions, lengths, strict=False)):
                what = f"{name}.shape[{axis}]" if isinstance(input, torch.Tensor) else name
                meanings.setdefault(expression, what)
                if sizes[expression] != length:
                    raise OutsideGuardsError(f"{what} is {length}, and must be {sizes[expression]}")
        for guard in self.guards:
            if not sizes[guard]:
                symbols = dict.fromkeys(names_in(guard))
                given = (f"{s} is {meanings.get(s, 'a stride')} = {sizes[s]}" for s in symbols)
                raise OutsideGuardsError(f"it needs {guard!s:.120}, where {' and '.join(given)}")
        return sizes


def _numbers_of(input: Any) -> Sequence[Any]:
    return (*input.shape, *input.stride()) if isinstance(input, torch.Tensor) else [input]


class Sizes(dict[Any, Any]):
    """The value of each size, or tuple of sizes, at one shape."""

    def __missing__(self, size: Any) -> Any:
        if type(size) is tuple:
            value: Any = tuple(map(self.__getitem__, size))
        elif type(size) is int:
            value = size
        elif type(size) is str:
            raise OutsideGuardsError(f"no input gives the size {size}")
        else:
            value = self._evaluate(size)
        self[size] = value
        return value

    def _evaluate(self, expression: Expression) -> Any:
        try:
            value = FUNCTIONS[expression.function](*self[expression.operands])
        except (ArithmeticError, TypeError) as error:
            reraise_if_fatal(error)
            raise OutsideGuardsError(f"a size cannot be worked out: {error}") from None
        return int(value) if type(value) is Fraction and value.denominator == 1 else value
