"""Reading data that may have any form, with errors that name the field."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# What reading data of the wrong form can raise.
MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError)

_REQUIRED: Any = object()
_IN_WORDS = {bool: "true or false", str: "text", list: "a list", dict: "an object"}


class FieldError(ValueError):
    def __init__(self, field: str, complaint: str) -> None:
        super().__init__(f"field {field!r:.80}: {complaint}")
        self.field, self.complaint = field, complaint


def part(data: Any, name: str, parse: Callable[[Any], T], default: T = _REQUIRED) -> T:
    """``parse(data[name])``."""
    if name not in typed(data, dict):
        if default is _REQUIRED:
            raise FieldError(name, "is missing")
        return default
    try:
        return parse(data[name])
    except FieldError as error:
        raise FieldError(f"{name}.{error.field}", error.complaint) from None
    except MALFORMED as error:
        raise FieldError(name, str(error)) from None


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {_IN_WORDS[kind]}, not {value!r:.40}")
    return value


def text(value: object) -> str:
    return typed(value, str)


def amount(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ValueError(f"expected a finite number, zero or more, not {value!r:.40}")
    return float(value)


def number(text: str) -> int | float:
    """For JSON's floats. A spreadsheet or pandas writes 3 as 3.0, which must name the same key."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 1 << 53 else value


def whole(least: int, most: int = 1 << 40) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise ValueError(f"expected a whole number from {least} to {most}, not {value!r:.40}")
        return int(value)

    return parse


def one_of(*words: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in words:
            raise ValueError(f"expected one of {', '.join(words)}, not {value!r:.40}")
        return value.strip().lower()

    return parse


def only(data: Any, names: tuple[str, ...]) -> None:
    for name in typed(data, dict):
        if name not in names:
            raise FieldError(name, f"is unknown; the fields here are {', '.join(names)}")
