"""From tensors to a choice, with a shortcut that spares repeated calls the making of a problem."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

from megapick.core import operators
from megapick.core.device import Device
from megapick.core.problem import Geometry, MatmulParams, Op, Weights
from megapick.core.trial import EAGER, Mode
from megapick.runtime import layouts
from megapick.selection import selector, state
from megapick.selection.choice import Choice
from megapick.selection.state import State

# While anyone listens, no shortcut is kept, so that every call is seen. The hit path pays nothing.
_listeners: dict[object, list[tuple[int, Choice]]] = {}
_own_threads: set[int] = set()


@contextlib.contextmanager
def listening() -> Iterator[list[tuple[int, Choice]]]:
    """Collect the choice of every call, with the identity of the thread that made it."""
    token = object()
    heard = _listeners[token] = []
    state.current.routes.clear()
    state.current.guesses.clear()
    try:
        yield heard
    finally:
        del _listeners[token]


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """For a thread of megapick's own, whose calls are not the user's."""
    _own_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _own_threads.discard(threading.get_ident())


def _listening_to_this_thread() -> list[list[tuple[int, Choice]]]:
    is_heard = _listeners and threading.get_ident() not in _own_threads
    return list(_listeners.copy().values()) if is_heard else []


def may_keep_shortcuts(device: Device) -> bool:
    return not _listening_to_this_thread() and not device.is_capturing()


def choose(
    epoch: State,
    device: Device,
    op: Op,
    params: Geometry | MatmulParams,
    operands: Sequence[torch.Tensor | None],
    weights: Weights = "changing",
    activation: str | None = None,
    mode: Mode = EAGER,
) -> Choice:
    """The choice for operands that are known to be valid, dense and not empty."""
    assert operands[0] is not None
    dtype = operands[0].dtype
    specs = tuple(
        [None if tensor is None else layouts.spec_of(tensor, device) for tensor in operands]
    )
    flags = device.read_flags(operators.OPERATORS[op].family)
    key = (op, params, specs, dtype, device, flags, weights, activation, mode)
    choice: Choice | None = epoch.routes.get(key)
    if choice is None:
        problem = operators.make_problem(op, params, specs, dtype, device, weights, activation)
        choice = selector.select(problem, epoch, mode)
        if may_keep_shortcuts(device):
            state.remember(epoch.routes, key, choice)
    for heard in _listening_to_this_thread():
        heard.append((threading.get_ident(), choice))
    return choice
