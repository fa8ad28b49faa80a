"""KV caches that grow in place.

A cache has room after its last row, and its storage knows where that room begins. Only a tensor
that ends just there may take it, and only once. So a cache that was cropped, reordered or continued
before is copied, and no row that anyone holds is ever written.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megapick.core import state
from megapick.graph import ir
from megapick.runtime import torch_internals

_LEAST_ROOM, _SHARE_OF_ROOM = 64, 1 / 4  # in rows, and of those that it has
_ROOM = "megapick_room"  # an attribute of a storage: where its spare rows begin, and how many


@dataclass(slots=True)
class _Shared:
    """A storage that a cache has grown in."""

    storage: torch.UntypedStorage
    longer: Tensor
    holders_before: int
    new_holders: int = 0
    outputs: Sequence[Any] = ()  # of the program


def _end_of(tensor: Tensor, axis: int, length: int) -> tuple[Any, ...]:
    strides = tensor.stride()
    return tensor.storage_offset() + length * strides[axis], axis, strides, tensor.dtype


def extended(old: Tensor, axis: int, count: int, keeps_room: bool) -> Tensor:
    """With so many more rows, which are yet to be written."""
    shape, shared = list(old.shape), state.thread.grown_caches
    length = shape[axis]
    shape[axis] += count
    if keeps_room and shared is not None:
        storage = old.untyped_storage()
        start, rows = vars(storage).pop(_ROOM, (None, 0))  # in one step, for other threads' sake
        if rows >= count and start == _end_of(old, axis, length):
            holders = torch_internals.holders_of(storage)
            longer = torch_internals.reinterpreted(old, tuple(shape), old.stride(), 0)
            vars(storage)[_ROOM] = _end_of(old, axis, shape[axis]), rows - count
            shared.append(_Shared(storage, longer, holders))
            return longer
    rows = max(_LEAST_ROOM, int(_SHARE_OF_ROOM * shape[axis])) if keeps_room else 0
    whole = old.new_empty([*shape[:axis], shape[axis] + rows, *shape[axis + 1 :]])
    whole.narrow(axis, 0, length).copy_(old)
    whole.narrow(axis, shape[axis], rows).zero_()  # `torch.save` writes all of a storage
    vars(whole.untyped_storage())[_ROOM] = _end_of(whole, axis, shape[axis]), rows
    return torch_internals.reinterpreted(whole, tuple(shape), whole.stride(), 0)


def note_outputs(outputs: Sequence[Any]) -> None:
    """Of a program that has just run."""
    for one in state.thread.grown_caches or ():
        if not one.outputs:
            one.outputs = outputs
            one.new_holders = torch_internals.holders_of(one.storage) - one.holders_before


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    """Around a model's call, in which the model lets go of its shorter caches.

    If someone still holds one afterwards, the longer one moves out. So, as in eager, a write to one
    never shows in the other.
    """
    outer, state.thread.grown_caches = state.thread.grown_caches, (grown := list[_Shared]())
    try:
        yield
    finally:
        state.thread.grown_caches = outer
        for one in grown:
            # Any holder but the program's outputs and the storage's own object is a shorter cache.
            if torch_internals.holders_of(one.storage) > one.new_holders + 1:
                _move_out(one)


def _move_out(shared: _Shared) -> None:
    copy, own = shared.storage.clone(), ir.storages(shared.longer)
    if room := vars(shared.storage).pop(_ROOM, None):
        vars(copy)[_ROOM] = room
    for tensor in [x for x in (shared.longer, *shared.outputs) if ir.storages(x) == own]:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
