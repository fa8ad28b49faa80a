"""Copies of a model, and telling whether a value gives access to a copy's weights."""

import contextlib
import copy
import functools
import gc
import itertools
import random
import threading
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from megapick.errors import suppress
from megapick.graph import ir
from megapick.runtime import torch_internals

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_PLAIN = (int, float, str, bytes, type(None), torch.dtype, torch.device)
_SHARED = (type, types.ModuleType, types.CodeType, types.BuiltinFunctionType)


def take(model: ModuleT) -> ModuleT:
    """A copy that records no gradient for its weights."""
    twin = copy_of(model, {})
    for parameter in twin.parameters():
        parameter.detach_().requires_grad_(False)
    return twin


@contextlib.contextmanager
def scratch_copy(model: ModuleT) -> Iterator[ModuleT]:
    """A copy for a call that the user has not made. Weights and generators are put back after it.

    It shares the model's weights, so that the programs which it gets serve the model too.
    """
    weights = [*model.parameters(), *model.buffers()]
    originals = [weight.detach().clone() for weight in weights]
    # Putting a generator back would make another thread draw the same numbers twice.
    is_alone = threading.active_count() == 1
    generators = random.getstate(), np.random.get_state()
    gpus = list({weight.device for weight in weights if weight.is_cuda})
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus, enabled=is_alone):
            yield copy_of(model, {id(weight): weight for weight in weights})
    finally:
        with torch.inference_mode():
            for weight, original in zip(weights, originals, strict=True):
                if _is_plain(weight) and ir.has_strides(weight) and not weight.equal(original):
                    weight.copy_(original)
        if is_alone:
            random.setstate(generators[0])
            np.random.set_state(generators[1])


def copy_of(model: ModuleT, memo: dict[int, Any]) -> ModuleT:
    with torch.inference_mode(False):
        # `deepcopy` refuses a computed weight, such as the one that `weight_norm` leaves.
        for module in model.modules():
            for value in (*vars(module).values(), *torch_internals.buffers_of(module).values()):
                if isinstance(value, torch.Tensor) and not value.is_leaf and id(value) not in memo:
                    memo[id(value)] = value.detach().clone()
        twin = copy.deepcopy(model, memo)
    # `deepcopy` shares functions, so a patched `forward` would go on calling the original layer.
    for module in twin.modules():
        for name, value in vars(module).items():
            if isinstance(value, types.FunctionType) and holds_any(value):
                vars(module)[name] = _rebound(value, memo)
            elif isinstance(value, types.MethodType) and type(value.__func__) is functools.partial:
                function = copy.deepcopy(value.__func__, memo)  # such as torchao's `extra_repr`
                vars(module)[name] = types.MethodType(function, value.__self__)
    return twin


def _rebound(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """With the copies in the place of the originals that its closure and defaults hold."""

    def twin_of(held: Any) -> Any:
        if isinstance(held, types.MethodType) and id(held.__self__) in memo:
            return types.MethodType(held.__func__, memo[id(held.__self__)])
        if isinstance(held, torch.Tensor | nn.Module):
            return memo.get(id(held), held)
        if isinstance(held, types.FunctionType) and held is not function and holds_any(held):
            return _rebound(held, memo)
        return held

    def cell_like(cell: types.CellType) -> types.CellType:
        with suppress(ValueError):  # it is empty
            if (held := twin_of(cell.cell_contents)) is not cell.cell_contents:
                return types.CellType(held)
        return cell

    closure = tuple(map(cell_like, function.__closure__ or ()))
    defaults = tuple(map(twin_of, function.__defaults__ or ()))
    twin = types.FunctionType(function.__code__, function.__globals__, None, defaults, closure)
    twin.__kwdefaults__ = {k: twin_of(v) for k, v in (function.__kwdefaults__ or {}).items()}
    if hasattr(function, "__wrapped__"):
        functools.update_wrapper(twin, function)
        vars(twin)["__wrapped__"] = twin_of(function.__wrapped__)
    return twin


def owns_all(model: nn.Module, tensors: list[torch.Tensor]) -> bool:
    """As parameters, buffers or attributes of its modules, and not through a global or a list."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    own = set(map(id, itertools.chain(model.parameters(), model.buffers(), attributes)))
    return own.issuperset(map(id, tensors))


def held_by(value: object) -> Iterator[torch.Tensor | nn.Module]:
    """The tensors and modules that it leads to, by attributes, items and closures."""
    seen, waiting = {id(value)}, [value]
    while waiting:
        one = waiting.pop()
        if isinstance(one, torch.Tensor | nn.Module):
            yield one
        if isinstance(one, (*_PLAIN, *_SHARED, torch.Tensor)):
            continue
        parts = gc.get_referents(one)
        if isinstance(one, types.FunctionType):  # but not its globals
            parts = [one.__closure__, one.__defaults__, one.__kwdefaults__]
        new = {id(part): part for part in parts if id(part) not in seen}
        seen.update(new)
        waiting += new.values()


def holds_any(value: object) -> bool:
    return not isinstance(value, _PLAIN) and next(held_by(value), None) is not None


def shares_nothing(one: object, other: object) -> bool:
    """Whether no module, and no tensor's memory, can be reached from both."""
    if torch_internals.WHY_UNSUPPORTED:
        return False
    ours, theirs = list(held_by(one)), list(held_by(other))
    if not set(map(id, ours)).isdisjoint(map(id, theirs)):
        return False
    return ir.storages([*filter(_is_plain, ours)]).isdisjoint(
        ir.storages([*filter(_is_plain, theirs)])
    )


def _is_plain(value: object) -> bool:
    return type(value) in torch_internals.PLAIN_TYPES
