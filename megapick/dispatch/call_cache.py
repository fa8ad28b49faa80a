"""The call cache: for each kind of call that has been met, what to check and what to run."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from megapick.core import operators, state
from megapick.core.device import Device, Reader
from megapick.core.operators.signatures import OpSignature
from megapick.core.problem import Op, Params, TensorSpec, Weights
from megapick.core.state import Epoch
from megapick.core.trial import EAGER, Mode
from megapick.runtime import layouts, torch_internals
from megapick.runtime.prepared import Choice
from megapick.selection import selector

_MOST_OF_ONE_SIZE = 32  # entries under one key, which a lookup tries in turn


@dataclass(slots=True, eq=False)
class CachedCall:
    signature: OpSignature
    arguments: tuple[Any, ...]
    torchs: Callable[..., Any]  # torch's own function, of the three operands
    choice: Choice | None = None
    run: Callable[..., Any] | None = None  # None where `torchs`, untouched, is best
    why_not_covered: str | None = None


class GuardedCall(NamedTuple):
    """What a call must be like for `cached` to answer it."""

    signature: OpSignature
    arguments: tuple[Any, ...]
    guard: Callable[..., bool]  # of the operands
    # What the guard cannot see: torch's flags, each with its value; whether the second operand is a
    # view of a Parameter; and the operands' addresses under a mask. None or 0 if it cannot matter.
    flags: tuple[tuple[Reader, Any], ...]
    views_parameter: bool | None
    address_mask: int
    addresses: tuple[int, ...]
    cached: CachedCall | None  # None if the call is not covered


def guard_for(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    if len(set(map(id, tensors))) == len(tensors):
        return torch_internals.tensor_guard(*tensors)
    guards = list(map(torch_internals.tensor_guard, tensors))  # as in `a @ a`
    return lambda *given: all(guard(one) for guard, one in zip(guards, given, strict=True))


def add(epoch: Epoch, key: Hashable, entry: GuardedCall) -> None:
    others = epoch.calls.pop(key, ())[: _MOST_OF_ONE_SIZE - 1]
    state.remember(epoch.calls, key, (entry, *others))


def may_keep(device: Device) -> bool:
    """Not while anyone listens, who must hear every call. So a hit pays nothing for them."""
    return not _listeners() and not device.is_capturing()


def choose(
    epoch: Epoch,
    device: Device,
    op: Op,
    params: Params,
    operands: Sequence[torch.Tensor | TensorSpec | None],
    weights: Weights = "changing",
    activation: str | None = None,
    mode: Mode = EAGER,
    is_routed: bool = False,
) -> Choice:
    """The choice for operands that are known to be valid, dense and not empty."""
    assert isinstance(operands[0], torch.Tensor)
    specs = [layouts.spec_of(t, device) if isinstance(t, torch.Tensor) else t for t in operands]
    dtype = operands[0].dtype
    problem = operators.make_problem(op, params, specs, dtype, device, weights, activation)
    works_for_explain = any(one.is_explaining for one in _listeners()) and _is_autograds(device)
    with explaining() if works_for_explain else contextlib.nullcontext():
        choice = selector.select(problem, epoch, mode)
    while choice.replaced_by:  # a search that waited may end by borrowing, which is interim too
        choice = choice.replaced_by
    tell_listeners(is_routed, choice)
    return choice


class Heard(NamedTuple):
    is_own: bool  # whether the listener's thread made it, or a backward pass on a GPU
    is_routed: bool
    routing_blocks: int
    choice: Choice | None
    why_not_covered: str | None


class Listener(NamedTuple):
    """With what autograd's threads cannot read in their own `state.thread`."""

    thread: int
    is_explaining: bool
    routing_blocks: set[object]
    heard: list[Heard]


LISTENERS = state.Slot(dict[object, Listener])  # see `explain`


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """The problems that this thread meets get a full search."""
    before, state.thread.is_explaining = state.thread.is_explaining, True
    try:
        yield
    finally:
        state.thread.is_explaining = before


@contextlib.contextmanager
def listening() -> Iterator[list[Heard]]:
    """Collect what becomes of every call, in any thread."""
    token, listeners, thread = object(), state.process[LISTENERS], state.thread
    listener = Listener(threading.get_ident(), thread.is_explaining, thread.routing_blocks, [])
    listeners[token] = listener
    state.current.calls.clear()
    try:
        yield listener.heard
    finally:
        del listeners[token]


def is_anyone_listening() -> bool:
    return bool(state.process.observers) or bool(state.process[LISTENERS])


def tell_listeners(
    is_routed: bool, choice: Choice | None = None, why_not: str | None = None
) -> None:
    if state.process.observers:
        state.thread.why_not_covered = why_not
    for listener in _listeners():
        is_own = listener.thread == threading.get_ident()
        blocks = len(state.thread.routing_blocks)
        if not is_own and _is_autograds(choice.problem.device if choice else None):
            is_own, blocks = True, blocks + len(listener.routing_blocks)
        listener.heard.append(Heard(is_own, is_routed, blocks, choice, why_not))


def _listeners() -> list[Listener]:
    return [] if state.thread.is_internal else list(state.process[LISTENERS].copy().values())


def _is_autograds(device: Device | None) -> bool:
    """Whether this thread runs a backward pass for another. A CPU's stays on its caller's."""
    return (device is None or device.kind != "cpu") and torch_internals.is_in_backward_pass()
