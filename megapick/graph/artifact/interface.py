"""A call's arguments and its result as trees of data, in the place of the model's Python."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megapick.errors import OutsideGuardsError
from megapick.store.fields import text, typed

_VALUES = (type(None), bool, int, float, str)
_SEQUENCES = {"tuple": tuple, "list": list}


class CannotSave(ValueError):
    pass


class Record(dict[str, Any]):
    """Stands for a library's class, such as a `ModelOutput`. It is read by key, name or place."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def tree_of(value: Any, of_tensor: Callable[[torch.Tensor], Any], name: str) -> dict[str, Any]:
    def trees(items: Any) -> dict[str, Any]:
        return {key: tree_of(part, of_tensor, f"{name}.{key}") for key, part in items}

    if isinstance(value, torch.Tensor):
        return {"tensor": of_tensor(value)}
    if type(value) in _VALUES:
        return {"value": value}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"namedtuple": trees(zip(value._fields, value, strict=True))}
    if isinstance(value, tuple | list):
        return {
            "list" if isinstance(value, list) else "tuple": list(trees(enumerate(value)).values())
        }
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        is_plain = type(value) in (dict, collections.OrderedDict)
        return {"dict" if is_plain else "record": trees(value.items())}
    if dataclasses.is_dataclass(value):
        return {
            "record": trees((f.name, getattr(value, f.name)) for f in dataclasses.fields(value))
        }
    raise CannotSave(f"{name} is a {type(value).__name__}, which is not data")


def builder_of(tree: Any, of_tensor: Callable[[Any], Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """A function that makes the result. It passes its argument on to those for the tensors."""
    ((kind, data),) = typed(tree, dict).items()
    if kind == "tensor":
        return of_tensor(data)
    if kind == "value" and type(data) in _VALUES:
        return lambda _: data
    if kind in _SEQUENCES:
        parts = [builder_of(part, of_tensor) for part in typed(data, list)]
        return lambda tensors: _SEQUENCES[kind](part(tensors) for part in parts)
    fields = {text(key): builder_of(part, of_tensor) for key, part in typed(data, dict).items()}
    named: Any = kind == "namedtuple" and collections.namedtuple("Result", fields)
    make = {"dict": dict, "record": Record, "namedtuple": named}[kind]
    return lambda tensors: make(**{key: part(tensors) for key, part in fields.items()})


def match(tree: Any, value: Any, name: str, tensors: dict[int, tuple[Any, str]]) -> None:
    """Note each tensor and its name by its number. Raises unless all else is as in the tree."""
    ((kind, data),) = tree.items()
    if kind == "tensor":
        if not isinstance(value, torch.Tensor):
            raise OutsideGuardsError(f"{name} is {value!r:.40}, and must be a tensor")
        if (first := tensors.setdefault(data, (value, name)))[0] is not value:
            raise OutsideGuardsError(f"{name} must be the same tensor as {first[1]}")
    elif kind == "value":
        if type(value) is not type(data) or value != data:
            given = "a tensor" if isinstance(value, torch.Tensor) else f"{value!r:.40}"
            raise OutsideGuardsError(f"{name} is {given}, and must be {data!r:.40}")
    elif kind in ("dict", "record") and isinstance(value, Mapping):
        if differing := set(data).symmetric_difference(value):
            key = min(map(str, differing))
            how = "is missing" if key in data else "was not given when it was saved"
            raise OutsideGuardsError(f"{name}{'.' * bool(name)}{key} {how}")
        for key, part in data.items():
            match(part, value[key], f"{name}{'.' * bool(name)}{key}", tensors)
    elif (
        kind not in ("dict", "record")
        and isinstance(value, tuple | list)
        and len(value) == len(data)
    ):
        parts = data.values() if kind == "namedtuple" else data
        for index, (part, own) in enumerate(zip(parts, value, strict=True)):
            match(part, own, f"{name}[{index}]", tensors)
    else:
        raise OutsideGuardsError(f"{name} must be a {kind} of {len(data)}")
