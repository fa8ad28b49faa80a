"""Poisoned buffers between guard zones, which expose unwritten outputs and stray writes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megapick.core.problem import FULL_ALIGNMENT, TensorSpec
from megapick.runtime import layouts, torch_internals

# Signalling NaNs: reading one spoils a result, and even adding to one changes its bits.
_POISON = {
    torch.float64: (torch.int64, 0x7FF4 << 48),
    torch.float32: (torch.int32, 0x7FA0 << 16),
    torch.bfloat16: (torch.int16, 0x7FA0),
    torch.float16: (torch.int16, 0x7D00),
}
_POISON_FOR_THE_REST = (torch.uint8, 0xFF)

# Multiples of 256, so that what lies between is as aligned as a fresh allocation.
_GUARD_BYTES = {"cpu": 1 << 12, "cuda": 1 << 20}
_HELD_UNCHECKED = 32 << 20  # bytes of temporaries, which then are checked and let go
_ROW = 1 << 10  # words


class GuardedBuffer:
    def __init__(self, spec: TensorSpec, dtype: torch.dtype, location: torch.device) -> None:
        guard = _GUARD_BYTES[location.type]
        self._start = guard + spec.alignment % FULL_ALIGNMENT
        self._end = self._start + spec.span * dtype.itemsize
        self._word, self._poison = _POISON.get(dtype, _POISON_FOR_THE_REST)
        words = (self._end + guard) // self._word.itemsize
        self.bytes = torch.empty(words, dtype=self._word, device=location).view(torch.uint8)
        span = self.bytes[self._start : self._end].view(dtype)
        self.tensor = span.as_strided(spec.shape, spec.strides).detach()
        # The wide gaps of a slice are never touched, so that a CPU gives them no memory.
        # A stray write into one goes unseen.
        self._has_wide_gaps = spec.span > 2 * spec.numel + guard
        self.elements = layouts.distinct(self.tensor) if self._has_wide_gaps else span
        self.poison()

    def _zones(self) -> list[torch.Tensor]:
        return [self.bytes[: self._start], self.bytes[self._end :]]

    def poison(self) -> None:
        for part in self._zones() if self._has_wide_gaps else [self.bytes]:
            part.view(self._word).fill_(self._poison)

    def guards_are_intact(self) -> bool:
        return bool((torch.cat(self._zones()).view(self._word) == self._poison).all())

    def checksum(self) -> torch.Tensor:
        parts = (
            [*self._zones(), self.elements.contiguous()] if self._has_wide_gaps else [self.bytes]
        )
        return torch.cat(list(map(checksum, parts)))


def checksum(dense: torch.Tensor) -> torch.Tensor:
    """Stands in for a copy: the sums of the rows and the columns of its bits, on its own device."""
    bits = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    head = -bits.storage_offset() % 8
    rows = max(0, len(bits) - head) // (8 * _ROW)
    end = head + rows * 8 * _ROW
    parts = [bits[:head], bits[end:]]
    if rows:
        words = bits[head:end].view(torch.int64).view(rows, _ROW)
        # The top bits of an even number of words would cancel, as when all signs are flipped.
        parts += [sums.view(torch.uint8) for sums in (words.sum(0), words.sum(1), words.amax(1))]
    return torch.cat(parts)


_ALLOCATORS = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)
_PLAIN_KEYWORDS = {"size", "stride", "dtype", "device", "memory_format"}


class GuardedAllocations(TorchFunctionMode):
    """Swaps every `torch.empty` of this thread for a guarded buffer.

    Otherwise the allocator could hand a candidate the block that holds its rival's answer.
    """

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[tuple[GuardedBuffer, int]] = []  # each with its own views' count
        self._were_intact = True

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _ALLOCATORS or not kwargs.keys() <= _PLAIN_KEYWORDS:
            return func(*args, **kwargs)
        inherited = getattr(args[0], "device", None) if args else None
        asked = kwargs.get("device")
        location = torch.empty(0, device=inherited if asked is None else asked).device
        # On the meta device, which gives the strides and takes no memory.
        outline = func(*args, **kwargs | {"device": "meta"})
        if location.type not in _GUARD_BYTES or not outline.numel():
            return func(*args, **kwargs)
        spec = TensorSpec(tuple(outline.shape), outline.stride())
        if sum(len(buffer.bytes) for buffer, _ in self._buffers) > _HELD_UNCHECKED:
            self._release_dead()
        buffer = GuardedBuffer(spec, outline.dtype, location)
        self._buffers.append((buffer, torch_internals.users_of_storage(buffer.bytes)))
        return buffer.tensor.detach()

    def _release_dead(self) -> None:
        """Or a candidate that works block by block would hold all its blocks at once."""
        known, self._buffers = self._buffers, []
        for buffer, own in known:
            if torch_internals.users_of_storage(buffer.bytes) > own:
                self._buffers.append((buffer, own))
            else:
                self._were_intact &= buffer.guards_are_intact()

    def guards_are_intact(self) -> bool:
        """Lets go of the buffers."""
        known, self._buffers = self._buffers, []
        return self._were_intact and all(buffer.guards_are_intact() for buffer, _ in known)
