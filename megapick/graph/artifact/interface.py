"""A call's arguments and its result as trees of data, in the place of the model's Python."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from megapick.errors import OutsideGuardsError
from megapick.graph.artifact.parsers import as_bool, as_dict, as_list
from megapick.store.fields import text, whole

PLAIN_VALUES = (type(None), bool, int, float, str)

_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = ("dict", "record")


class CannotSave(ValueError):
    pass


class Argument(NamedTuple):
    """A tensor of a call."""

    tensor: torch.Tensor
    name: str  # for errors, such as ``batch.mask``


Arguments = dict[int, Argument]  # by their numbers in the tree
Builder = Callable[[list[Any], Arguments], Any]  # of a result, from a program's outputs


class Record(dict[str, Any]):
    """Stands for a library's class, such as a `ModelOutput`. It is read by key, name or place."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def by_name(
    names: list[str], defaults: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """One form for a call, whichever of its arguments were named or left out."""
    given = defaults | dict(zip(names_for(args, names), args, strict=True)) | kwargs
    declared = {name: given[name] for name in (*names, *defaults) if name in given}
    return declared | given  # those for a ``**kwargs`` stay in their order, which may matter


def autocast_dtype() -> str:
    """The part of a call that is no argument. A program has its casts written out."""
    is_on = torch.is_autocast_enabled("cpu")
    return str(torch.get_autocast_dtype("cpu")).removeprefix("torch.") if is_on else "off"


def names_for(args: tuple[Any, ...], names: list[str]) -> list[str]:
    """Those that go to a ``*args`` are named by their places."""
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(len(args))]


def tree_of(
    value: Any, of_tensor: Callable[[torch.Tensor], Any], name: str, is_result: bool = False
) -> dict[str, Any]:
    """``{kind: data}``, where `of_tensor` gives a tensor's data. `name` is for errors."""

    def trees(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        return {key: tree_of(item, of_tensor, f"{name}.{key}", is_result) for key, item in items}

    if isinstance(value, torch.Tensor):
        return {"tensor": of_tensor(value)}
    if type(value) in PLAIN_VALUES:
        if is_result and value is not None:
            raise CannotSave(
                f"{name} is {value!r:.40}, which is no tensor and may follow from a size"
            )
        return {"value": value}
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        return {"namedtuple": trees(zip(fields, value, strict=True))}  # also what `topk` returns
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: list(trees(enumerate(value)).values())}
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        kind = "dict" if type(value) in (dict, collections.OrderedDict) else "record"
        return {kind: trees(value.items())}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {"record": trees((key, getattr(value, key)) for key in names)}
    raise CannotSave(f"{name} is a {type(value).__name__}, which is not data")


def builder_of(tree: Any) -> Builder:
    """A function that makes the result, so that the tree is checked once and not in each call."""
    ((kind, data),) = as_dict(tree).items()
    if kind == "tensor":
        return _tensor_builder(data)
    if kind == "value" and data is None:
        return lambda outputs, arguments: None
    if kind in _SEQUENCES:
        return _sequence_builder(kind, data)
    return _fields_builder(kind, data)


def _tensor_builder(data: Any) -> Builder:
    is_argument, number = as_bool(data[0]), whole(0)(data[1])

    def build(outputs: list[Any], arguments: Arguments) -> Any:
        return arguments[number].tensor if is_argument else outputs[number]

    return build


def _sequence_builder(kind: str, data: Any) -> Builder:
    items = [builder_of(tree) for tree in as_list(data)]

    def build(outputs: list[Any], arguments: Arguments) -> Any:
        return _SEQUENCES[kind](build_item(outputs, arguments) for build_item in items)

    return build


def _fields_builder(kind: str, data: Any) -> Builder:
    fields = {text(key): builder_of(tree) for key, tree in as_dict(data).items()}
    make = _class_for(kind, list(fields))

    def build(outputs: list[Any], arguments: Arguments) -> Any:
        return make(**{key: build_field(outputs, arguments) for key, build_field in fields.items()})

    return build


def _class_for(kind: str, fields: list[str]) -> Any:
    if kind == "namedtuple":
        return collections.namedtuple("Result", fields)
    return {"dict": dict, "record": Record}[kind]


def match(tree: Any, value: Any, name: str, found: Arguments) -> None:
    """Add the value's tensors to `found`. Raises unless all else is as in the tree."""
    ((kind, data),) = tree.items()
    is_mapping = kind in _MAPPINGS
    if kind == "tensor":
        _match_tensor(data, value, name, found)
    elif kind == "value":
        _match_value(data, value, name)
    elif is_mapping and isinstance(value, Mapping):
        _match_mapping(data, value, name, found)
    elif not is_mapping and isinstance(value, tuple | list) and len(value) == len(data):
        trees = data.values() if kind == "namedtuple" else data
        for index, (subtree, item) in enumerate(zip(trees, value, strict=True)):
            match(subtree, item, f"{name}[{index}]", found)
    else:
        raise OutsideGuardsError(f"{name} must be a {kind} of {len(data)}")


def _match_tensor(number: int, value: Any, name: str, found: Arguments) -> None:
    if not isinstance(value, torch.Tensor):
        raise OutsideGuardsError(f"{name} is {value!r:.40}, and must be a tensor")
    for other, (tensor, its_name) in found.items():
        if tensor is value and other != number:  # the model may ask whether they are one
            raise OutsideGuardsError(f"{name} must be another tensor than {its_name}")
    first = found.setdefault(number, Argument(value, name))
    if first.tensor is not value:
        raise OutsideGuardsError(f"{name} must be the same tensor as {first.name}")


def _match_value(saved: Any, value: Any, name: str) -> None:
    if type(value) is not type(saved) or value != saved:
        given = "a tensor" if isinstance(value, torch.Tensor) else f"{value!r:.40}"
        raise OutsideGuardsError(f"{name} is {given}, and must be {saved!r:.40}")


def _match_mapping(trees: Any, value: Mapping[Any, Any], name: str, found: Arguments) -> None:
    prefix = f"{name}." if name else ""
    if differing := set(trees).symmetric_difference(value):
        key = min(map(str, differing))
        how = "is missing" if key in trees else "was not given when it was saved"
        raise OutsideGuardsError(f"{prefix}{key} {how}")
    if list(trees) != list(value):
        raise OutsideGuardsError(
            f"the keys of {name or 'the call'} must be in the order {[*trees]}"
        )
    for key, tree in trees.items():
        match(tree, value[key], f"{prefix}{key}", found)
