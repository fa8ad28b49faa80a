"""Running a model for real, to see what a trace would miss: state that Python keeps or draws."""

import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from megapick.graph import snapshot
from megapick.graph.assembly import storages
from megapick.graph.capture import CannotCapture

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_DEEPEST = 4
_LONGEST = 1000


def rehearse(model: nn.Module, leaves: list[Any], structure: pytree.TreeSpec) -> list[Any]:
    """Raises if a graph cannot stand for the model. Returns the leaves of its output."""
    stand_in, draws = snapshot.sharing_weights(model), _generators()
    before = dict(_state(stand_in))
    for is_first in (True, False):
        arguments = pytree.tree_unflatten(leaves, structure)
        outputs = pytree.tree_leaves(stand_in(*arguments[0], **arguments[1]))
        left, form = pytree.tree_flatten(arguments)
        if form != structure or list(map(id, left)) != list(map(id, leaves)):
            raise CannotCapture("it changes a list or a dict among its inputs")
        if _generators() != draws:
            raise CannotCapture("it draws random numbers outside torch")
        after = dict(_state(stand_in))
        changed = [name for name in before | after if before.get(name) != after.get(name)]
        if not changed:
            break
        # A flag that is set once is harmless, but a tensor may have come from the input.
        tensors = [name for name in changed if isinstance(after.get(name), bytes)]
        if tensors or not is_first:
            raise CannotCapture(f"a call changes its attribute {(tensors or changed)[0]!r}")
        before = after
    return outputs


def share_memory(outputs: list[Any], others: list[Any]) -> bool:
    """With each other, or with any of the others."""
    held = [storage for output in outputs for storage in storages(output)]
    return len(set(held) - storages(others)) < len(held)


def _generators() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def _state(model: nn.Module) -> Iterator[tuple[str, object]]:
    for path, module in model.named_modules():
        # `weight_norm` and pruning compute a weight anew, by a hook, before every call.
        hooks = module._forward_pre_hooks.values()
        computed = {
            getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in hooks
        }
        for name, value in vars(module).items():
            if name not in _OF_EVERY_MODULE and name not in computed:
                yield from _contents(f"{path}.{name}".lstrip("."), value, _DEEPEST)


def _contents(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    """Tensors as a hash of their values, in bytes, and all else as text."""
    parts: list[tuple[object, object]] = []
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
            yield name, snapshot.digest([value.cpu()])
    elif isinstance(value, np.ndarray):
        yield name, value.tobytes()
    elif isinstance(value, int | float | str | np.generic | None):
        yield name, repr(value)
    elif isinstance(value, dict | list | tuple | set | deque):
        yield name, f"{len(value)} items"
        parts = list(value.items() if isinstance(value, dict) else enumerate(value))
    elif not callable(value):
        parts = list(getattr(value, "__dict__", {}).items())
    for key, part in parts[-_LONGEST:] if depth else ():
        yield from _contents(f"{name}.{key}", part, depth - 1)
