"""The random generators outside torch that a model can reach, which optimizing must not advance."""

import contextlib
import functools
import pickle
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from megapick.errors import suppress

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator

_DEEPEST = 6
_LONGEST = 1000


def reachable_from(model: nn.Module) -> list[Generator]:
    """By attributes, hooks, closures and the globals that its code names."""
    found: list[Generator] = []
    seen: dict[int, object] = {}
    queue = deque((part, 0) for module in model.modules() for part in (module.forward, module))
    while queue:
        value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, torch.Tensor | random.SystemRandom):
            continue
        seen[id(value)] = value
        if isinstance(value, Generator):
            found += [value] * (value is not torch.default_generator)
        elif depth < _DEEPEST:
            queue.extend((part, depth + 1) for part in _parts(value))
    return found


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)[:_LONGEST]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.FunctionType):
        return _named_by(value)
    if isinstance(value, type | types.ModuleType):
        return []
    if callable(value) and hasattr(type(value), "__self__"):
        return [value.__self__, getattr(value, "__func__", None)]
    return list(getattr(value, "__dict__", {}).values())


def _named_by(function: types.FunctionType) -> list[Any]:
    parts = [function.__defaults__, vars(function)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            parts.append(cell.cell_contents)
    scopes = [] if str(function.__module__).startswith("torch.") else [function.__globals__]
    for scope in scopes:  # grows, as `np.random.rand` is followed
        named = [scope[name] for name in function.__code__.co_names if name in scope]
        parts += named
        inner = (vars(part) for part in named if isinstance(part, types.ModuleType))
        scopes += [one for one in inner if not any(one is other for other in scopes)]
    return parts


def state_of(generator: Generator) -> bytes:
    """Comparable, which NumPy's own form is not."""
    return pickle.dumps(_get_state(generator))


def _get_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextlib.contextmanager
def preserved(generators: list[Generator]) -> Iterator[None]:
    states = list(map(_get_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            if state_of(generator) != pickle.dumps(state):
                _set_state(generator, state)
