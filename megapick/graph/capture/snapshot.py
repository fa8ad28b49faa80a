"""Copies of a model and of tensors, and telling when weights have changed."""

import copy
import enum
import inspect
import itertools
import logging
import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from megapick.runtime import layouts, packing, torch_internals

ModuleT = TypeVar("ModuleT", bound=nn.Module)

CONTAINERS = (dict, list, tuple, set, deque)

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_OPAQUE = (type, nn.Module, torch.Tensor, logging.Logger, ModuleType)
_DEEPEST = 4
_LONGEST = 1000


def weights_of(model: nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    yield from model.buffers()


def take(model: ModuleT) -> ModuleT:
    """A copy that shares nothing with the model, and records no gradient for its weights."""
    twin = _copy(model, {})
    for parameter in twin.parameters():
        parameter.detach_().requires_grad_(False)
    return twin


def sharing_weights(model: ModuleT) -> ModuleT:
    return _copy(model, {id(tensor): tensor for tensor in weights_of(model)})


def without_inference_tensors(model: ModuleT) -> ModuleT:
    """They have no version counter, so every call would have to hash them."""
    ordinary = {id(tensor): tensor for tensor in weights_of(model) if not tensor.is_inference()}
    return model if len(ordinary) == len(list(weights_of(model))) else _copy(model, ordinary)


def sharing_parameters(model: ModuleT) -> ModuleT:
    return _copy(model, {id(tensor): tensor for tensor in model.parameters()})


def share_state(model: nn.Module, twin: nn.Module) -> bool:
    """Whether copying has left them something in common that can change, such as a singleton."""
    theirs, ours = (_held_by(list(one.modules())) for one in (model, twin))
    common = (ours[name] for name in ours.keys() & theirs.keys())
    return any(
        isinstance(value, torch.Tensor | nn.Module) or _table_of(value) is not None
        for value in common
        if not isinstance(value, tuple | enum.Enum)
    )


def _held_by(modules: list[nn.Module]) -> dict[int, Any]:
    """By id: the modules' weights, attributes and hooks, and what those hold."""
    hooks = (torch_internals.forward_hooks, torch_internals.forward_pre_hooks)
    tables = (read(module) for module in modules for read in (own_attributes, *hooks))
    attributes = {id(value): value for table in tables for value in table.values()}
    held = {id(part): part for value in attributes.values() for _, part in contents("", value)}
    return {id(tensor): tensor for tensor in weights_of(modules[0])} | held


def computed_by_hooks(module: nn.Module) -> set[str]:
    """`weight_norm` and pruning compute a weight anew, by a hook, before every call."""
    hooks = torch_internals.forward_pre_hooks(module).values()
    return {getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in hooks}


def own_attributes(module: nn.Module) -> dict[str, Any]:
    left_out = _OF_EVERY_MODULE | computed_by_hooks(module)
    return {name: value for name, value in vars(module).items() if name not in left_out}


def contents(name: str, value: object, depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """The value, and what it holds, each with its path."""
    yield name, value
    table = _table_of(value)
    parts = list(table.items() if isinstance(table, dict) else enumerate(table or ()))
    for key, part in parts[-_LONGEST:] if depth else ():
        yield from contents(f"{name}.{key}", part, depth - 1)


def _table_of(value: object) -> Collection[Any] | None:
    if isinstance(value, CONTAINERS):
        return value
    if inspect.isroutine(value) or isinstance(value, _OPAQUE):
        return None
    return (
        _Slots(value)
        if hasattr(value, "__slots__") and value.__slots__
        else getattr(value, "__dict__", None)
    )


class _Slots(Collection[Any]):
    """The attributes of an object that has slots, as they are at any time."""

    def __init__(self, owner: object) -> None:
        members = inspect.getmembers(type(owner), inspect.ismemberdescriptor)
        self._owner, self._names = owner, [name for name, _ in members]

    def __iter__(self) -> Iterator[Any]:
        yield from (getattr(self._owner, name, None) for name in self._names)
        yield from getattr(self._owner, "__dict__", {}).values()

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, value: object) -> bool:
        return value in iter(self)


def _copy(model: ModuleT, shared: dict[int, Any]) -> ModuleT:
    with torch.inference_mode(False):
        # `deepcopy` refuses a computed weight, such as the one that `weight_norm` leaves.
        computed = {
            id(value): value.detach().clone()
            for module in model.modules()
            for value in (*vars(module).values(), *torch_internals.buffers_of(module).values())
            if isinstance(value, torch.Tensor) and not value.is_leaf
        }
        return copy.deepcopy(model, computed | shared)


def copies(leaves: Sequence[Any]) -> list[Any]:
    """Of the tensors among these. One that is there twice is copied once."""
    tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
    made = {id(t): _copy_of(t).requires_grad_(t.requires_grad) for t in tensors}
    return [made.get(id(leaf), leaf) for leaf in leaves]


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    has_strides = tensor.layout is torch.strided and not tensor.is_nested
    return layouts.exact_copy(tensor.detach()) if has_strides else tensor.detach().clone()


class _Tables:
    """Tells whether containers still hold the same objects, in the same order."""

    def __init__(self, tables: Iterable[Collection[Any]], volatile: Collection[int] = ()) -> None:
        tables = [table for table in tables if type(table) is not tuple]
        self._empty = [table for table in tables if not table]
        self._dicts = [table for table in tables if table and type(table) is dict]
        self._versions = list(map(torch_internals.dict_version, self._dicts))
        self._of_dicts = _Contents(self._dicts, volatile)
        self._of_others = _Contents((t for t in tables if t and type(t) is not dict), volatile)

    def differ(self) -> bool:
        """A model's call leaves the caches cold, so this reads as few objects as it can."""
        versions = list(map(torch_internals.dict_version, self._dicts))
        if any(self._empty) or (versions != self._versions and self._of_dicts.differ()):
            return True
        self._versions = versions
        return self._of_others.differ()


class _Contents:
    def __init__(self, tables: Iterable[Collection[Any]], volatile: Collection[int]) -> None:
        self._views = list(tables)
        self._views += [table.values() for table in self._views if isinstance(table, dict)]
        self._held = list(itertools.chain.from_iterable(self._views))
        self._volatile = {place for place, x in enumerate(self._held) if id(x) in volatile}

    def differ(self) -> bool:
        held = list(itertools.chain.from_iterable(self._views))
        if len(held) != len(self._held):
            return True
        if all(map(operator.is_, held, self._held)):
            return False
        for place, (new, old) in enumerate(zip(held, self._held, strict=True)):
            is_equal = type(new) is type(old) and isinstance(new, int | float | str) and new == old
            if not (new is old or is_equal or place in self._volatile):
                return True
        self._held = held
        return False


class ModelWatch:
    """Tells whether a model's modules, attributes, hooks or weights have changed."""

    def __init__(self, model: nn.Module) -> None:
        self.model, modules = model, list(model.modules())
        values = _held_by(modules)
        inner = (table for v in values.values() if (table := _table_of(v)) is not None)

        def tables(*names: str) -> list[dict[Any, Any]]:
            return [
                t for m in modules for name in names if isinstance(t := vars(m).get(name), dict)
            ]

        computed = {id(vars(m)[n]) for m in modules for n in computed_by_hooks(m) & vars(m).keys()}
        self._structure = _Tables(tables(*torch_internals.MODULE_STRUCTURE))
        self._state = _Tables(
            [*map(vars, modules), *tables(torch_internals.MODULE_BUFFERS), *inner], computed
        )
        self._weights = [
            tensor
            for tensor in values.values()
            if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
        ]
        self._watch = packing.HeldWatch(self._weights)
        self.is_blind = self._watch.is_blind
        self.is_in_training_mode = any(module.training for module in modules)

    def sees_new_structure(self) -> bool:
        """Other modules, parameters or hooks, which few models give themselves as they run."""
        return self._structure.differ()

    def sees_new_attributes(self) -> bool:
        return self._structure.differ() or self._state.differ()

    def sees_change(self) -> bool:
        if self.sees_new_attributes():
            return True
        return not self.is_blind and self._watch.sees_any_change()

    def requires_grad(self) -> bool:
        return any(map(operator.attrgetter("requires_grad"), self._weights))
