"""From tensors to a choice, with a shortcut that spares repeated calls the making of a problem."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

from megapick.core import operators, state
from megapick.core.device import Device
from megapick.core.problem import Geometry, MatmulParams, Op, Weights
from megapick.core.state import Epoch
from megapick.core.trial import EAGER, Mode
from megapick.runtime import layouts
from megapick.selection import selector
from megapick.selection.choice import Choice


@contextlib.contextmanager
def listening() -> Iterator[list[tuple[int, Choice]]]:
    """Collect the choice of every call, with the identity of the thread that made it."""
    token = object()
    heard = state.process.listeners[token] = []
    state.current.routes.clear()
    state.current.guesses.clear()
    try:
        yield heard
    finally:
        del state.process.listeners[token]


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """For a thread of megapick's own, whose calls are not the user's."""
    state.thread.is_internal = True
    try:
        yield
    finally:
        state.thread.is_internal = False


def _listening_to_this_thread() -> list[list[tuple[int, Choice]]]:
    is_heard = state.process.listeners and not state.thread.is_internal
    return list(state.process.listeners.copy().values()) if is_heard else []


def may_keep_shortcuts(device: Device) -> bool:
    return not _listening_to_this_thread() and not device.is_capturing()


def choose(
    epoch: Epoch,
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
