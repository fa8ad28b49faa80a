"""Telling whether weights have changed, for everything that keeps a copy made from them."""

import ctypes
import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import xxhash
from torch.optim.optimizer import register_optimizer_step_post_hook

from megapick.core.problem import TensorSpec

_MOST_STEPPED = 1 << 16

# Assigning to `.data` advances no counter, and a view keeps the address.
_MARKS: tuple[Callable[[torch.Tensor], object], ...] = (
    operator.attrgetter("_version"),
    torch.Tensor.data_ptr,
    torch.Tensor.stride,
    torch.Tensor.numel,
)

# Writes that advance no version counter, such as a fused optimiser's. Each holds a token that is
# new with each write: to anything, to the storage at an address, to any trained tensor, and to all.
_writes = types.SimpleNamespace(latest=None, at={}, trained=None, everywhere=None)


class Watch:
    """Sees replaced tensors, optimisers' steps, and writes by any of torch's operators.

    Without `trusts_torch` it hashes every byte, and so sees writes through `.data` or NumPy too.
    It keeps no tensor alive. With `are_held`, the caller shows it the same objects every time.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], trusts_torch: bool, are_held: bool = False
    ) -> None:
        _watch_optimisers()
        is_counted = [trusts_torch and _counts_writes(tensor) for tensor in tensors]
        self._counted = [index for index, is_so in enumerate(is_counted) if is_so]
        self._hashed = [index for index, is_so in enumerate(is_counted) if not is_so]
        # A hash would stall a GPU, so there a change can never be ruled out.
        self.is_blind = not all(_can_hash(tensors[index]) for index in self._hashed)
        self._latest = _writes.latest
        counted = [tensors[index] for index in self._counted]
        # `.data` and NumPy views have counters of their own, so the owner has to be the same.
        self._owners = [] if are_held else [weakref.ref(_owner(tensor)) for tensor in counted]
        self._uncounted_writes = _uncounted_writes(counted)
        self._marks = self._marks_of(tensors, counted)

    def _marks_of(self, tensors: Sequence[torch.Tensor], counted: list[torch.Tensor]) -> object:
        hashed = [] if self.is_blind else [tensors[index] for index in self._hashed]
        return [list(map(mark, counted)) for mark in _MARKS], hashed and digest(hashed)

    def sees_change(self, tensors: Sequence[torch.Tensor]) -> bool:
        counted = [tensors[index] for index in self._counted]
        for owner, tensor in zip(self._owners, counted, strict=False):
            if owner() is not tensor and owner() is not _owner(tensor):
                return True
        if (latest := _writes.latest) is not self._latest:
            if _uncounted_writes(counted) != self._uncounted_writes:
                return True
            self._latest = latest
        return self.is_blind or self._marks_of(tensors, counted) != self._marks


def _owner(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _counts_writes(tensor: torch.Tensor) -> bool:
    """An inference tensor has no counter, and BatchNorm does not advance that of its statistics."""
    return not (tensor.is_inference() or (tensor.is_cpu and may_be_statistics(tensor)))


def may_be_statistics(tensor: torch.Tensor) -> bool:
    is_buffer = not isinstance(_owner(tensor), torch.nn.Parameter)
    return is_buffer and tensor.dim() == 1 and tensor.is_floating_point()


def _can_hash(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided


def digest(tensors: Iterable[torch.Tensor]) -> bytes:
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
    is_trained = any(_owner(tensor).requires_grad for tensor in tensors)
    steps = [_writes.at.get(tensor.untyped_storage().data_ptr()) for tensor in tensors]
    return [_writes.everywhere, is_trained and _writes.trained, *steps]


def distrust_all() -> None:
    """Every watch that goes by version counters sees a change."""
    _writes.at = {}
    _writes.everywhere = _writes.latest = object()


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_post_hook(_note_step)


def _note_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
    token = object()
    if torch.compiler.is_dynamo_compiling():
        _writes.trained = token  # no more than this, or the step's graph would break
    else:
        if len(_writes.at) > _MOST_STEPPED:
            distrust_all()
        for group in optimiser.param_groups:
            for weight in group["params"]:
                is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter)
                is_stepped = weight.requires_grad or weight.grad is not None
                if is_plain and is_stepped and weight.layout is torch.strided:
                    _writes.at[weight.untyped_storage().data_ptr()] = token
    _writes.latest = token
