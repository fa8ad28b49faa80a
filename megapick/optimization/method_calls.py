"""A call of a library's method of the model, such as `generate`, which calls `forward` many times.

The model is checked once for all of those, unless code that could change it runs between them.
A method that the user has written is such code, so each of its calls of `forward` stands alone.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_INSTALLED = frozenset(["site-packages", "dist-packages"])
_PLAIN = (str, bytes, int, float, range, Tensor)
# A `partial` may wrap any function.
_HARMLESS = frozenset([*sys.stdlib_module_names, "torch", "numpy"]) - {"functools"}


@dataclass
class MethodCall:
    began_at: int
    why_checked: str | None  # in each step: what may change the model meanwhile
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
    waiting, seen = [(arguments, False)], set[int]()
    for one, is_attribute in waiting:
        if isinstance(one, nn.Parameter | Optimizer):
            return f"with {type(one).__name__} at hand"
        if id(one) in seen or isinstance(one, _PLAIN):
            continue
        seen.add(id(one))
        # A trusted object may hold another library's data, as a tokenizer does.
        is_data = is_attribute and not callable(one) and library_of(one) is not None
        if isinstance(one, Iterator) or not (is_data or _package_of(one) in trusted):
            return getattr(one, "__name__", type(one).__name__)
        if isinstance(one, Mapping | Sequence | AbstractSet):
            items = one.values() if isinstance(one, Mapping) else one
            waiting += [(item, is_attribute) for item in items]
        elif isinstance(one, nn.Module):
            children = one.children() if _package_of(one) == "torch" else ()
            waiting += [(child, True) for child in children]
        elif not (is_data or isinstance(one, type | ModuleType)):
            waiting += [(held, True) for held in getattr(one, "__dict__", {}).values()]
    return None


def _package_of(code: Any) -> str:
    """Of a function, or of an object's class."""
    return (getattr(code, "__module__", None) or type(code).__module__).partition(".")[0]
