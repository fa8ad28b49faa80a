"""Parsers for a header's fields, in the form that `store.fields.part` takes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from megapick.store.fields import typed, whole

T = TypeVar("T")


def as_bool(data: Any) -> bool:
    return typed(data, bool)


def as_list(data: Any) -> list[Any]:
    return typed(data, list)


def as_dict(data: Any) -> dict[str, Any]:
    return typed(data, dict)


def each(parse: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    """The parser of a sequence, from that of its items."""

    def parse_all(items: Any) -> tuple[T, ...]:
        return tuple(map(parse, items))

    return parse_all


def entry_of(table: Sequence[T], number: Any) -> T:
    """``table[number]``, where a negative number is refused too."""
    return table[whole(0, len(table) - 1)(number)]
