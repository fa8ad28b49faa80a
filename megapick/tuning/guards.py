"""Poisoned buffers between guard zones, which expose unwritten outputs and stray writes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megapick.problem import FULL_ALIGNMENT, TensorSpec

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


class GuardedBuffer:
    def __init__(self, spec: TensorSpec, dtype: torch.dtype, location: torch.device) -> None:
        guard = _GUARD_BYTES[location.type]
        self._start = guard + spec.alignment % FULL_ALIGNMENT
        self._end = self._start + spec.span * dtype.itemsize
        self._word, self._poison = _POISON.get(dtype, _POISON_FOR_THE_REST)
        words = (self._end + guard) // self._word.itemsize
        self.bytes = torch.full((words,), self._poison, dtype=self._word, device=location).view(
            torch.uint8
        )
        self.elements = self.bytes[self._start : self._end].view(dtype)
        self.tensor = self.elements.as_strided(spec.shape, spec.strides).detach()

    def guards_are_intact(self) -> bool:
        zones = torch.cat([self.bytes[: self._start], self.bytes[self._end :]])
        return bool((zones.view(self._word) == self._poison).all())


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
        self._buffers: list[GuardedBuffer] = []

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
        location = torch.empty(0, device=kwargs.get("device") or inherited).device
        # On the meta device, which gives the strides and takes no memory.
        outline = func(*args, **kwargs | {"device": "meta"})
        if location.type not in _GUARD_BYTES or not outline.numel():
            return func(*args, **kwargs)
        spec = TensorSpec(tuple(outline.shape), outline.stride())
        self._buffers.append(GuardedBuffer(spec, outline.dtype, location))
        return self._buffers[-1].tensor

    def guards_are_intact(self) -> bool:
        return all(buffer.guards_are_intact() for buffer in self._buffers)
