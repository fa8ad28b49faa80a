"""Sizes as expressions in those of the inputs, and the guards under which a graph holds."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from megapick.core.problem import TensorSpec
from megapick.errors import reraise_if_fatal
from megapick.runtime import torch_internals

Size = Any  # an int, or one of SymPy's expressions


class OutsideGuards(Exception):
    """The graph does not stand for the model at this shape."""


def size_of(number: Any) -> Size | None:
    """Of an int in a trace. None if it depends on a tensor's values."""
    if not isinstance(number, torch.SymInt):
        return number
    expression = number.node.expr
    if expression.is_Integer:
        return int(expression)
    return expression if number.node.has_hint() else None


def in_example(number: Any) -> Any:
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.hint if is_symbolic else number


def are_fixed(sizes: Sequence[Size]) -> bool:
    return all(type(size) is int for size in sizes)


class Symbols:
    """Made from the leaves of a call as export saw them."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self._tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.example = [_in_example(leaves[index]) for index in self._tensors]
        numbers = [number for index in self._tensors for number in leaves[index].shape]
        symbolic = [number for number in numbers if isinstance(number, torch.SymInt)]
        self._axes = [
            torch_internals.symbol_of(n) if isinstance(n, torch.SymInt) else n for n in numbers
        ]
        self.sizes = [tuple(map(size_of, leaves[index].shape)) for index in self._tensors]
        self._code: dict[Size, Any] = {}
        self._guards = list(self._guards_of(symbolic[0])) if symbolic else []
        self._names = [
            str(axis) if getattr(axis, "is_Symbol", False) else "" for axis in self._axes
        ]

    def _guards_of(self, size: torch.SymInt) -> Iterator[tuple[str, Any]]:
        guards, values, ranges = torch_internals.conditions_on(size)
        texts = list(map(torch_internals.in_python, guards))
        for symbol in filter(ranges.__contains__, self._axes):
            if symbol in values:
                texts.append(f"{symbol} == {torch_internals.in_python(values[symbol])}")
            bounds = {">=": ranges[symbol].lower, "<=": ranges[symbol].upper}
            texts += [f"{symbol} {way} {n}" for way, n in bounds.items() if n.is_Integer]
        return ((text, compile(text, "<guard>", "eval")) for text in dict.fromkeys(texts))

    def code_of(self, size: Size) -> Any:
        if size not in self._code:
            self._code[size] = compile(torch_internals.in_python(size), "<size>", "eval")
        return self._code[size]

    def at(self, shapes: Sequence[Sequence[int]]) -> "Sizes":
        """For the shapes of a call's tensors."""
        numbers = [number for shape in shapes for number in shape]
        pairs = list(zip(self._names, numbers, strict=True))
        sizes = Sizes(self, {"math": math, "torch": torch, **dict(pairs)})
        if [tuple(shape) for shape in shapes] == [spec.shape for spec in self.example]:
            return sizes
        if 0 in numbers:
            raise OutsideGuards("an input is empty")
        for axis, number in zip(self._axes, numbers, strict=True):
            if sizes[axis] != number:
                raise OutsideGuards(f"it was captured with {sizes[axis]} in place of {number}")
        for text, code in self._guards:
            if not sizes.evaluate(code):
                given = ", ".join(f"{name} is {n}" for name, n in pairs if name in code.co_names)
                raise OutsideGuards(f"its capture needs {text:.120}, and {given}")
        return sizes


class Sizes(dict[Any, Any]):
    """The value of each size, or tuple of sizes, at one shape."""

    def __init__(self, symbols: Symbols, names: dict[str, Any]) -> None:
        self._symbols, self._names = symbols, names

    def __missing__(self, size: Any) -> Any:
        if type(size) is tuple:
            value: Any = tuple(map(self.__getitem__, size))
        else:
            value = size if type(size) is int else self.evaluate(self._symbols.code_of(size))
        self[size] = value
        return value

    def evaluate(self, code: Any) -> Any:
        try:
            return eval(code, self._names)  # printed from export's expressions, never from a file
        except (ArithmeticError, NameError, ValueError) as error:
            reraise_if_fatal(error)
            raise OutsideGuards(f"a size cannot be worked out: {error}") from None


def _in_example(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(map(in_example, tensor.shape)), tuple(map(in_example, tensor.stride())))
