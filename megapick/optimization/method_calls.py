"""A call of one of the model's own methods, such as `generate`, which calls `forward` many times.

The model is checked once for all of those, unless code that could change it runs between them.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

_INSTALLED = frozenset(["site-packages", "dist-packages"])
_HARMLESS = frozenset([*sys.stdlib_module_names, "torch", "numpy"]) - {"functools"}


@dataclass
class MethodCall:
    began_at: int
    why_checked: str | None  # in each step: what may change the model meanwhile
    is_librarys: bool  # the method and the model are, and so none of the user's code runs
    steps: int = 0
    seen: dict[int, Any] = field(default_factory=dict)  # attributes that were searched for weights


def library_of(code: Any) -> str | None:
    """The installed package that a function or a class is from."""
    package = _package_of(code)
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package if _INSTALLED.intersection(Path(file).parts) else None


def users_code_in(arguments: Any, method: Any) -> str | None:
    """The name of a callback among the arguments, unless it is from the method's own library."""
    trusted = _HARMLESS | {library_of(method)}
    for one in _items_of(arguments):
        held = () if isinstance(one, nn.Module) else getattr(one, "__dict__", {})
        for code in (one, *filter(callable, _items_of(held))):
            if _package_of(code) not in trusted:
                return getattr(code, "__name__", type(code).__name__)
    return None


def _items_of(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _items_of(item)


def _package_of(code: Any) -> str:
    """Of a function, or of an object's class."""
    return (getattr(code, "__module__", None) or type(code).__module__).partition(".")[0]
