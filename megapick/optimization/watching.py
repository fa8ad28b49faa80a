"""Telling whether the weights that a graph's programs have copied are still the same."""

import enum
from collections.abc import Sequence

import torch
import xxhash

from megapick.algorithms.compiled import hashing, library
from megapick.runtime import packing

_address = torch.Tensor.data_ptr


class Trust(enum.Enum):
    PRIVATE = "no one else can write to them"
    COUNTERS = "the user has promised to write only in ways that torch counts"
    NONE = "anyone may write, in any way"


class WeightWatch:
    """It holds the weights' memory, so an equal address means the same memory."""

    def __init__(self, weights: Sequence[torch.Tensor], copied: Sequence[torch.Tensor]) -> None:
        """`copied` are those that a program does not read where they lie."""
        self._held = [weight.detach() for weight in weights]
        self._addresses = list(map(_address, weights))
        self.can_hash = all(weight.is_cpu for weight in copied)  # it would stall a GPU
        hashed = [weight.detach() for weight in copied] if self.can_hash else []
        in_c = not library.why_missing() and library.installed(library.known_target())
        self._large = [w for w in hashed if in_c and w.nbytes >= hashing.LARGE_BYTES]
        self._small = [
            packing.bytes_of(w) for w in hashed if not in_c or w.nbytes < hashing.LARGE_BYTES
        ]
        self._digest = self._hash()
        self._counters: packing.Watch | None = None
        if not self.can_hash:
            self._counters = packing.Watch(weights, trusts_torch=True)

    def sees_change(self, weights: Sequence[torch.Tensor], trust: Trust) -> bool:
        if list(map(_address, weights)) != self._addresses:
            return True
        if trust is not Trust.NONE and self._counters and not self._counters.sees_change(weights):
            return False
        if not self.can_hash:
            return True
        counters = None if trust is Trust.NONE else packing.Watch(weights, trusts_torch=True)
        has_changed = self._hash() != self._digest  # last, since it reads at those addresses
        self._counters = None if has_changed else counters
        return has_changed

    def replaced(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """The indices of those that are no parameters, and are now other tensors."""
        pairs = enumerate(zip(weights, self._addresses, strict=True))
        return [
            i
            for i, (w, old) in pairs
            if _address(w) != old and not isinstance(w, torch.nn.Parameter)
        ]

    def _hash(self) -> bytes:
        hasher = xxhash.xxh3_128()
        for part in self._small:
            hasher.update(part)
        for weight in self._large:
            hasher.update(hashing.hash_of(weight))
        return hasher.digest()
