"""Copies of weights that are never stale, are bounded, and die with their weight.

`Watch` tells whether weights have changed, here and for the copies that graphs keep.
"""

import contextlib
import ctypes
import functools
import math
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch.optim.optimizer import register_optimizer_step_post_hook

from megapick.core import state
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import torch_internals
from megapick.runtime.devices import host_memory

Pack = Callable[[torch.Tensor], torch.Tensor]

_ASSUMED_MEMORY = 8 << 30  # on Windows
_IDLE_SECONDS = 60.0  # longer than any model's pass, so that its own weights never evict each other
_SECONDS_BETWEEN_SEARCHES_FOR_ROOM = 1.0  # each walks all the copies
_MOST_STEPPED = 1 << 16  # addresses of stepped parameters that are remembered

# Assigning to `.data` advances no counter, and a view keeps the address.
_MARKS: tuple[Callable[[torch.Tensor], object], ...] = (
    torch_internals.version_of,
    torch.Tensor.data_ptr,
    torch.Tensor.stride,
    torch.Tensor.numel,
)

_EXEMPT_FROM_LIMIT = state.Slot(weakref.WeakSet[Any])  # storages

# Read once, since the cgroups take a millisecond.
MEMORY_BYTES = state.Slot(lambda: host_memory.total_bytes() or _ASSUMED_MEMORY)


@dataclass(slots=True)
class _UncountedWrites:
    """Writes that advance no version counter, such as a fused optimiser's, each as a new token."""

    latest: object = None
    by_address: dict[int, object] = field(default_factory=dict)
    to_trained: object = None
    to_all: object = None


_WRITES = state.Slot(_UncountedWrites)


class NoRoomToPack(Exception):
    """`packed_limit` is reached, and packing on every call may be slower than torch."""


@dataclass(slots=True)
class PackedCopy:
    packed: torch.Tensor
    nbytes: int
    digest: bytes
    used_at: float = 0.0
    watch: "Watch | None" = None  # under `frozen_weights`, it spares the hash


# By the id of a weight's storage. Each step on these dicts is atomic, so there is no lock
# for a finalizer or a fork to trip over.
_COPIES = state.Slot(dict[int, dict[Hashable, PackedCopy]])


def hash_on_one_thread(weight: torch.Tensor) -> bytes:
    return hash_of([weight])


def packer(
    problem: Problem,
    recipe: Hashable,
    pack: Pack,
    nbytes: int,
    hash_weight: Callable[[torch.Tensor], bytes] = hash_on_one_thread,
) -> Pack:
    """Wrap `pack` so that it runs again only when the weight has changed.

    `recipe` names what `pack` does; problems with equal recipes share one copy.
    """
    if not problem.has_constant_weight:
        return pack
    if problem.weights == "fixed":
        return Once(recipe, pack, nbytes)
    frozen = problem.weights == "frozen"
    layout = frozenset([(recipe, problem.weight, problem.dtype)])  # which remembers its hash
    refused_at = -math.inf

    def finds_room(storage: torch.UntypedStorage) -> bool:
        nonlocal refused_at
        if storage in state.process[_EXEMPT_FROM_LIMIT]:
            return True
        if time.monotonic() < refused_at + _SECONDS_BETWEEN_SEARCHES_FOR_ROOM:
            return False
        if not (has_room := _make_room(nbytes)):
            refused_at = time.monotonic()
        return has_room

    def packed_copy(weight: torch.Tensor) -> torch.Tensor:
        storage = weight.untyped_storage()
        key = (layout, weight.storage_offset())
        copy = state.process[_COPIES].get(id(storage), {}).get(key)
        if frozen and copy and copy.watch and not copy.watch.sees_change_of(weight):
            copy.used_at = time.monotonic()
            return copy.packed
        if copy is None and not finds_room(storage):
            return _pack_unkept(pack, weight)
        watch = Watch([weight], trusts_torch=True) if frozen else None
        digest = hash_weight(weight)
        if copy is None or copy.digest != digest:
            start = time.perf_counter()
            with torch.inference_mode(False), torch.no_grad():
                packed = pack(weight)
            state.counters.packing_seconds += time.perf_counter() - start
            if not packed.is_mkldnn and packed.untyped_storage() is storage:
                return packed  # a mere view; keeping it would keep the weight alive
            copy = _copies_of(storage)[key] = PackedCopy(packed, nbytes, digest)
        copy.watch = watch
        copy.used_at = time.monotonic()
        return copy.packed

    return packed_copy


@dataclass
class Once:
    """For a prepared algorithm that only ever sees one weight, and owns the copy.

    A graph's layers share prepared algorithms, so they call `pack` and keep their own copies.
    """

    recipe: Hashable
    pack: Pack
    nbytes: int
    packed: torch.Tensor | None = None

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        if self.packed is None:
            self.packed = self.pack(weight)
        return self.packed


def _pack_unkept(pack: Pack, weight: torch.Tensor) -> torch.Tensor:
    if not state.thread.packs_without_room:
        raise NoRoomToPack
    with torch.inference_mode(False), torch.no_grad():
        return pack(weight)


def _copies_of(storage: torch.UntypedStorage) -> dict[Hashable, PackedCopy]:
    if id(storage) not in state.process[_COPIES]:
        weakref.finalize(storage, state.process[_COPIES].pop, id(storage), None).atexit = False
    return state.process[_COPIES].setdefault(id(storage), {})


def _all_copies() -> list[tuple[dict[Hashable, PackedCopy], Hashable, PackedCopy]]:
    return [
        (copies, key, copy)
        for copies in state.process[_COPIES].copy().values()
        for key, copy in copies.copy().items()
    ]


def _make_room(nbytes: int, idle_seconds: float = _IDLE_SECONDS) -> bool:
    """Evict idle copies only: a model that cycles through too many would defeat plain LRU."""
    excess = packed_bytes() + nbytes - _limit()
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
    before, state.thread.packs_without_room = state.thread.packs_without_room, True
    try:
        yield
    finally:
        state.thread.packs_without_room = before


def exempt(weight: torch.Tensor) -> None:
    """From the limit: a full cache must not slow a candidate whose time will be stored."""
    state.process[_EXEMPT_FROM_LIMIT].add(weight.untyped_storage())


def packed_bytes() -> int:
    return sum(copy.nbytes for _, _, copy in _all_copies())


def _limit() -> int:
    if (given := state.current.settings.packed_limit) is not None:
        return given
    return state.process[MEMORY_BYTES] // 4


def apply_settings() -> None:
    """Apply the limit. `frozen_weights` may be new, so every weight is hashed once more."""
    _make_room(0, idle_seconds=0)
    for _, _, copy in _all_copies():
        copy.watch = None


def forget(weight: torch.Tensor | None = None) -> None:
    """Drop the copies of one weight, or of all."""
    if weight is None:
        _distrust_all()
    for storage, copies in state.process[_COPIES].copy().items():
        if weight is None or storage == id(weight.untyped_storage()):
            copies.clear()


class Watch:
    """Sees replaced tensors, optimisers' steps, and writes by any of torch's operators.

    Without `trusts_torch` it hashes every byte, and so sees writes through `.data` or NumPy too.
    It keeps no tensor alive.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], trusts_torch: bool) -> None:
        _watch_optimisers()
        is_counted = [trusts_torch and _counts_writes(tensor) for tensor in tensors]
        self._counted = [index for index, is_so in enumerate(is_counted) if is_so]
        self._hashed = [index for index, is_so in enumerate(is_counted) if not is_so]
        # A hash would stall a GPU, so there a change can never be ruled out.
        self.is_blind = not all(_can_hash(tensors[index]) for index in self._hashed)
        self._latest = state.process[_WRITES].latest
        counted = [tensors[index] for index in self._counted]
        # `.data` and NumPy views have counters of their own, so the owner has to be the same.
        self._owners = [weakref.ref(_owner(tensor)) for tensor in counted]
        self._uncounted_writes = _uncounted_writes(counted)
        self._marks = self._marks_of(tensors, counted)
        self._of_one = is_counted == [True] and _marks_of_one(tensors[0])

    def _marks_of(self, tensors: Sequence[torch.Tensor], counted: list[torch.Tensor]) -> object:
        hashed = [] if self.is_blind else [tensors[index] for index in self._hashed]
        # Equal bytes in another storage are a change too: a program may go on reading the old one.
        places = [(torch_internals.storage_id(t), t.storage_offset()) for t in hashed]
        return [list(map(mark, counted)) for mark in _MARKS], places, hashed and hash_of(hashed)

    def sees_change(self, tensors: Sequence[torch.Tensor]) -> bool:
        counted = [tensors[index] for index in self._counted]
        for owner, tensor in zip(self._owners, counted, strict=False):
            if owner() is not tensor and owner() is not _owner(tensor):
                return True
        if self._sees_uncounted_write(counted) or self.is_blind:
            return True
        return self._marks_of(tensors, counted) != self._marks

    def _sees_uncounted_write(self, counted: list[torch.Tensor]) -> bool:
        if (latest := state.process[_WRITES].latest) is not self._latest:
            if _uncounted_writes(counted) != self._uncounted_writes:
                return True
            self._latest = latest
        return False

    def sees_change_of(self, tensor: torch.Tensor) -> bool:
        """For a watch of one tensor, on every eager call."""
        is_as_before = self._owners and self._owners[0]() is tensor
        is_as_before = is_as_before and self._of_one == _marks_of_one(tensor)
        if is_as_before and state.process[_WRITES].latest is self._latest:
            return False
        return self.sees_change([tensor])


def _marks_of_one(tensor: torch.Tensor) -> tuple[object, ...]:
    return torch_internals.version_of(tensor), tensor.data_ptr(), tensor.stride(), tensor.numel()


def _owner(tensor: torch.Tensor) -> torch.Tensor:
    base = torch_internals.base_of(tensor)
    return tensor if base is None else base


def _counts_writes(tensor: torch.Tensor) -> bool:
    """An inference tensor has no counter, and BatchNorm does not advance that of its statistics."""
    return not (tensor.is_inference() or (tensor.is_cpu and may_be_statistics(tensor)))


def may_be_statistics(tensor: torch.Tensor) -> bool:
    is_buffer = not isinstance(_owner(tensor), torch.nn.Parameter)
    return is_buffer and tensor.dim() == 1 and tensor.is_floating_point()


def _can_hash(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided


def hash_of(tensors: Iterable[torch.Tensor]) -> bytes:
    """Of all the bytes of these tensors, which are on the CPU."""
    hasher = xxhash.xxh3_128()
    for tensor in tensors:
        hasher.update(bytes_of(tensor))
    return hasher.digest()


def bytes_of(tensor: torch.Tensor) -> Any:
    """By address, because `.numpy()` would forbid resizing the tensor ever after."""
    size = tensor.nbytes
    if size and not tensor.is_contiguous():
        size = TensorSpec(tensor.shape, tensor.stride()).span * tensor.itemsize
    if (
        size
        and tensor.storage_offset() * tensor.itemsize + size > tensor.untyped_storage().nbytes()
    ):
        raise RuntimeError("the weight's storage has been freed")
    return (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b""


def _uncounted_writes(tensors: list[torch.Tensor]) -> list[object]:
    writes = state.process[_WRITES]
    is_trained = any(_owner(tensor).requires_grad for tensor in tensors)
    steps = [writes.by_address.get(tensor.untyped_storage().data_ptr()) for tensor in tensors]
    return [writes.to_all, is_trained and writes.to_trained, *steps]


def _distrust_all() -> None:
    """Every watch that goes by version counters sees a change."""
    writes = state.process[_WRITES]
    writes.by_address = {}
    writes.to_all = writes.latest = object()


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_post_hook(_note_step)


def _note_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
    writes, token = state.process[_WRITES], object()
    if torch.compiler.is_dynamo_compiling():
        writes.to_trained = token  # no more than this, or the step's graph would break
    else:
        if len(writes.by_address) > _MOST_STEPPED:
            _distrust_all()
        for group in optimiser.param_groups:
            for weight in group["params"]:
                is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter)
                is_stepped = weight.requires_grad or weight.grad is not None
                if is_plain and is_stepped and weight.layout is torch.strided:
                    writes.by_address[weight.untyped_storage().data_ptr()] = token
    writes.latest = token
