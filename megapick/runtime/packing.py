"""Packed copies of weights that are never stale, are bounded, and die with their weight."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch

from megapick.core.problem import Problem
from megapick.runtime import changes

Pack = Callable[[torch.Tensor], torch.Tensor]

_IDLE_SECONDS = 60.0
_SECONDS_BETWEEN_SEARCHES_FOR_ROOM = 1.0


class NoRoomToPack(Exception):
    """`packed_limit` is reached, and packing on every call may be slower than torch."""


@dataclass(slots=True)
class _Copy:
    packed: torch.Tensor
    nbytes: int
    digest: bytes
    used_at: float = 0.0
    watch: changes.Watch | None = None  # under `frozen_weights`, it spares the hash


class _Thread(threading.local):
    must_pack = False


# By the id of the weight's storage. Each step on these dicts is atomic, so there is no lock
# for a finalizer or a fork to trip over.
_copies: dict[int, dict[Hashable, _Copy]] = {}
_on_trial: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_limit = 0  # set with the settings
_thread = _Thread()


def packer(problem: Problem, recipe: Hashable, pack: Pack, nbytes: int) -> Pack:
    """Wrap `pack` so that it runs again only when the weight has changed.

    `recipe` names what `pack` does; problems with equal recipes share one copy.
    """
    if not problem.has_constant_weight:
        return pack
    if problem.weights == "fixed":
        return _once(pack)
    frozen = problem.weights == "frozen"
    layout = (recipe, problem.weight, problem.dtype)
    refused_at = -math.inf

    def finds_room(storage: torch.UntypedStorage) -> bool:
        nonlocal refused_at
        if storage in _on_trial:
            return True
        if time.monotonic() < refused_at + _SECONDS_BETWEEN_SEARCHES_FOR_ROOM:
            return False
        if not (has_room := _make_room(nbytes)):
            refused_at = time.monotonic()
        return has_room

    def packed_copy(weight: torch.Tensor) -> torch.Tensor:
        storage = weight.untyped_storage()
        key = (layout, weight.storage_offset())
        copy = _copies.get(id(storage), {}).get(key)
        if frozen and copy and copy.watch and not copy.watch.sees_change([weight]):
            copy.used_at = time.monotonic()
            return copy.packed
        if copy is None and not finds_room(storage):
            return _pack_unkept(pack, weight)
        watch = changes.Watch([weight], trusts_torch=True) if frozen else None
        digest = changes.digest([weight])
        if copy is None or copy.digest != digest:
            with torch.inference_mode(False), torch.no_grad():
                packed = pack(weight)
            if not packed.is_mkldnn and packed.untyped_storage() is storage:
                return packed  # a mere view; keeping it would keep the weight alive
            copy = _copies_of(storage)[key] = _Copy(packed, nbytes, digest)
        copy.watch = watch
        copy.used_at = time.monotonic()
        return copy.packed

    return packed_copy


def _once(pack: Pack) -> Pack:
    """For a prepared algorithm that only ever sees one weight, and owns the copy."""
    packed: list[torch.Tensor] = []

    def packed_copy(weight: torch.Tensor) -> torch.Tensor:
        if not packed:
            packed.append(pack(weight))
        return packed[0]

    return packed_copy


def _pack_unkept(pack: Pack, weight: torch.Tensor) -> torch.Tensor:
    if not _thread.must_pack:
        raise NoRoomToPack
    with torch.inference_mode(False), torch.no_grad():
        return pack(weight)


def _copies_of(storage: torch.UntypedStorage) -> dict[Hashable, _Copy]:
    if id(storage) not in _copies:
        weakref.finalize(storage, _copies.pop, id(storage), None).atexit = False
    return _copies.setdefault(id(storage), {})


def _all_copies() -> list[tuple[dict[Hashable, _Copy], Hashable, _Copy]]:
    return [
        (copies, key, copy)
        for copies in _copies.copy().values()
        for key, copy in copies.copy().items()
    ]


def _make_room(nbytes: int, idle_seconds: float = _IDLE_SECONDS) -> bool:
    """Evict idle copies only: a model that cycles through too many would defeat plain LRU."""
    excess = packed_bytes() + nbytes - _limit
    if excess > 0:
        idle_since = time.monotonic() - idle_seconds
        for copies, key, copy in sorted(_all_copies(), key=lambda found: found[2].used_at):
            if excess > 0 and copy.used_at <= idle_since:
                copies.pop(key, None)
                excess -= copy.nbytes
    return excess <= 0


@contextlib.contextmanager
def even_without_room() -> Iterator[None]:
    """Pack for one call, where a full cache would raise `NoRoomToPack`."""
    before, _thread.must_pack = _thread.must_pack, True
    try:
        yield
    finally:
        _thread.must_pack = before


def exempt(weight: torch.Tensor) -> None:
    """From the limit: a full cache must not slow a candidate whose time will be stored."""
    _on_trial.add(weight.untyped_storage())


def packed_bytes() -> int:
    return sum(copy.nbytes for _, _, copy in _all_copies())


def reconfigure(limit: int) -> None:
    """Apply the limit. `frozen_weights` may be new, so every weight is hashed once more."""
    global _limit
    _limit = limit
    _make_room(0, idle_seconds=0)
    for _, _, copy in _all_copies():
        copy.watch = None


def forget(weight: torch.Tensor | None = None) -> None:
    """Drop the copies of one weight, or of all."""
    if weight is None:
        changes.distrust_all()
    for storage, copies in _copies.copy().items():
        if weight is None or storage == id(weight.untyped_storage()):
            copies.clear()
