"""How far a narrow program's outputs are from the model's, over several calls."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megapick.core.problem import Precision
from megapick.store.fields import whole
from megapick.tuning.closeness import distance, is_continuous

# Of the RMS error. The last is a cosine of 0.995.
DEFAULT_LIMITS: dict[Precision, float] = {"bfloat16": 0.03, "int8_weights": 0.05, "int8": 0.1}
SHORTEST_CENTRED = 8


class Squares(NamedTuple):
    """Sums over one output."""

    error: float = 0.0
    size: float = 0.0
    # The same about each row's mean, since logits may share an offset that dwarfs their spread.
    centred_error: float = 0.0
    centred_size: float = 0.0

    def normalised(self) -> "Squares":
        """So that a call with large outputs does not hide the error of one with small ones."""
        error, size, centred_error, centred_size = self
        plain = (error / size, 1) if size else (error, 0)
        return Squares(
            *plain, *((centred_error / centred_size, 1) if centred_size else (centred_error, 0))
        )

    @property
    def rms(self) -> float:
        return max(_root(self.error, self.size), _root(self.centred_error, self.centred_size))


def _root(error: float, size: float) -> float:
    return error and (math.sqrt(error / size) if size else math.inf)


class Errors(NamedTuple):
    calls: int = 0
    largest: float = 0.0  # in any output, as a share of its largest value
    squares: tuple[Squares, ...] = ()

    @classmethod
    def of_call(cls, ours: Sequence[Any], theirs: Sequence[Any]) -> "Errors":
        pairs = [pair for pair in zip(ours, theirs, strict=True) if torch.is_tensor(pair[1])]
        largest = max((distance(*pair) for pair in pairs), default=0.0)
        return cls(1, largest, tuple(_squares(*pair) for pair in pairs))

    @classmethod
    def from_data(cls, data: Any) -> "Errors":
        calls, largest, squares = data
        sums = tuple(Squares(*map(float, one)) for one in squares)
        return cls(whole(0)(calls), float(largest), sums)

    def and_(self, other: "Errors") -> "Errors":
        pairs = zip_longest(self.squares, other.squares, fillvalue=Squares())
        squares = tuple(Squares(*map(sum, zip(*pair, strict=True))) for pair in pairs)
        return Errors(self.calls + other.calls, max(self.largest, other.largest), squares)

    @property
    def rms(self) -> float:
        """Of the worst output, as a share of its own RMS."""
        return max((one.rms for one in self.squares), default=0.0)


class Limit(NamedTuple):
    amount: float
    is_of_largest: bool  # as the user's `tolerance` is; the default is of the RMS error

    def measure(self, errors: Errors) -> float:
        return errors.largest if self.is_of_largest else errors.rms


def _squares(ours: Tensor, theirs: Tensor) -> Squares:
    if ours.shape != theirs.shape:
        return Squares(1, 0)
    if not is_continuous(theirs):  # so that its `rms` is the share that differs
        return Squares(distance(ours, theirs) ** 2 * theirs.numel(), theirs.numel())
    if theirs.is_complex():
        ours, theirs = (torch.view_as_real(one.resolve_conj()) for one in (ours, theirs))
    # What no layer has touched, such as a masked logit or a cache's old rows, would hide the rest.
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    error, size = ((ours.double() - theirs).where(differs, 0), theirs.double().where(differs, 0))
    if not error.isfinite().all():
        return Squares(1, 0)
    sums = [error.square().sum(), size.square().sum()]
    if theirs.dim() and theirs.shape[-1] >= SHORTEST_CENTRED:
        counts = differs.sum(-1, keepdim=True)
        for one in error, size:
            mean = (one.sum(-1, keepdim=True) / counts).where(counts >= SHORTEST_CENTRED, 0)
            sums.append((one - mean).where(differs, 0).square().sum())
    squares = Squares(*map(float, sums))
    # A few numbers may all be near zero by chance, so those count by their size.
    return squares.normalised() if theirs.numel() >= SHORTEST_CENTRED else squares
