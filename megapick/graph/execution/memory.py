"""The memory of a program's C functions: a block for the weights, and arenas for the results."""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megapick.algorithms.compiled.blocking import round_up
from megapick.core import state
from megapick.core.problem import TensorSpec
from megapick.errors import suppress
from megapick.runtime import packing, torch_internals
from megapick.runtime.devices.host_memory import allocate

_CACHE_LINE = 64
_CALLS_KEPT = 100  # for so many calls, an arena is kept though none of them needs it
LARGEST_OWNED = 256 << 10  # bytes of a constant that is copied though no kernel packs it

KEPT_WEIGHTS = state.Slot(weakref.WeakValueDictionary[bytes, Any])  # by their hash

_ARENAS = state.Slot(weakref.WeakValueDictionary[None, Any])  # the one pool of all programs


class WeightBlock:
    """Packed weights and small constants, one after the other."""

    def __init__(self, expected_bytes: int) -> None:
        self._expected_bytes = expected_bytes  # pages that are never written take no memory
        self._rests: list[torch.Tensor] = []  # a thread takes one out, so there is no lock

    def keep(self, packed: torch.Tensor) -> torch.Tensor:
        """The programs of one model have many weights in common, and hold those once."""
        known, digest = state.process[KEPT_WEIGHTS], packing.hash_of([packed])
        if (kept := known.get(digest)) is None:
            kept = known[digest] = self._append(packed)
        return kept

    def own(self, constant: Any) -> Any:
        """A copy of a small tensor, such as a bias, which nothing can then move during a call.

        A `multiprocessing.Queue` moves a model's weights on a thread of its own, at any time.
        """
        if type(constant) is not torch.Tensor or not torch_internals.is_dense(constant):
            return constant
        is_plain = constant.is_cpu and constant.is_floating_point() and constant.is_contiguous()
        if not is_plain or not 0 < constant.untyped_storage().nbytes() <= LARGEST_OWNED:
            return constant
        copy = self._append(constant).view(constant.dtype)
        return copy.as_strided(constant.shape, constant.stride())

    def _append(self, packed: torch.Tensor) -> torch.Tensor:
        size = round_up(packed.nbytes, _CACHE_LINE)
        rest = None
        with suppress(IndexError):
            rest = self._rests.pop()
        if rest is None or len(rest) < size:
            rest = allocate(max(size, self._expected_bytes))
        self._rests.append(rest[size:])
        return rest[: packed.nbytes].copy_(
            packed.as_strided((packed.numel(),), (1,)).view(torch.uint8)
        )


class Arena:
    """It serves one call at a time."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = round_up(nbytes, _CACHE_LINE)
        self._bytes = allocate(self.nbytes)
        self.address = self._bytes.data_ptr()
        self._typed: dict[torch.dtype, torch.Tensor] = {}
        self.written_bytes = 0  # the pages beyond take no memory
        self.needed_at = 0  # the last call that used a good part of those

    def view(self, spec: TensorSpec, dtype: torch.dtype, offset: int) -> torch.Tensor:
        if (typed := self._typed.get(dtype)) is None:
            typed = self._typed[dtype] = self._bytes.view(dtype)
        start = typed.storage_offset() + offset // dtype.itemsize
        return typed.as_strided(spec.shape, spec.strides, start)


class Arenas:
    """Those that no call is using. All programs share them, so an idle one keeps none to itself.

    Each step on the deque is atomic, so there is no lock for a fork to trip over.
    """

    def __init__(self) -> None:
        self._idle = deque[Arena]()  # the last one used comes last
        self._calls = 0

    @staticmethod
    def shared() -> "Arenas":
        """They go with the last program."""
        return state.process[_ARENAS].setdefault(None, Arenas())

    def take(self, nbytes: int) -> Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = Arena(nbytes)
        if arena.nbytes < nbytes:
            arena = Arena(2 * nbytes)  # with room, since each new one faults all its pages
        self._calls += 1
        if 2 * nbytes >= arena.written_bytes:
            arena.needed_at, arena.written_bytes = self._calls, max(arena.written_bytes, nbytes)
        return arena

    def give_back(self, arena: Arena) -> None:
        """What a large request, or a burst of requests, has left behind goes to the system."""
        oldest = self._calls - _CALLS_KEPT
        with suppress(IndexError):
            while self._idle and self._idle[0].needed_at < oldest:
                self._idle.popleft()
        if arena.needed_at >= oldest:
            self._idle.append(arena)

    def clear(self) -> None:
        self._idle.clear()


@dataclass(eq=False, slots=True)
class Buffer:
    """The result of a C function. It is needed from one step of a schedule to another."""

    nbytes: int
    offset: int = 0  # in the arena, or else in the whole
    whole: "Buffer | None" = None  # the concatenation that it is written into
    inputs: Sequence["Buffer"] = ()  # that it may overwrite, if nothing later needs them
    first: int = -1
    last: int = -1


def place(buffers: Iterable[Buffer], scratch_bytes: int) -> int:
    """Give each its offset, where an earlier one is done with. Scratch comes first.

    They come in the order of their first use. Returns the bytes that all take.
    """
    live: list[tuple[int, int, int]] = []
    total = start = round_up(scratch_bytes, _CACHE_LINE)
    for buffer in buffers:
        size = round_up(buffer.nbytes, _CACHE_LINE)
        live = sorted(span for span in live if span[2] >= buffer.first)
        # The lowest gap that fits, so that the same memory stays in the caches.
        offset = start
        for begin, end, _ in live:
            if begin - offset >= size:
                break
            offset = max(offset, end)
        # Better still, over an input: its cache lines are there already.
        if dead := next((one for one in buffer.inputs if one.last == buffer.first), None):
            offset = dead.offset
        live.append((offset, offset + size, buffer.last))
        buffer.offset, total = offset, max(total, offset + size)
    return total
