"""The geometry of the interleaved kernels: what a tile sees, and which taps its pixels meet."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megapick.core.problem import TensorSpec

Offsets = list[tuple[int, int]]  # as in the contract

MOST_ELEMENTS = 1 << 29  # of an image, where the kernels count in 32 bits
_UNLIMITED = 1 << 30  # the channels: a task is told how many to take


class Extent(NamedTuple):
    """A tile's part of one axis of a tensor."""

    size: int
    start: int = 0  # of the first tile
    advance: int = 0  # to the next; 0 if there is only one


class ConvAxis(NamedTuple):
    """One spatial axis of a convolution from a source to a target."""

    source: int = 1
    target: int = 1
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    is_transposed: bool = False

    def halved(self, tile: int) -> int:
        """All tiles must meet the same taps, so a transposed one is a whole number of strides."""
        unit = self.stride if self.is_transposed else 1
        return min(tile, math.ceil(tile / 2 / unit) * unit)

    def written(self, tile: int) -> Extent:
        return Extent(tile, 0, tile if tile < self.target else 0)

    def seen(self, tile: int) -> Extent:
        """A whole side is held without its padding, and a part with all that it sees."""
        if tile == self.target:
            return Extent(self.source)
        reach = (self.kernel - 1) * self.dilation
        if not self.is_transposed:
            return Extent((tile - 1) * self.stride + reach + 1, -self.padding, tile * self.stride)
        start = math.ceil((self.padding - reach) / self.stride)
        last = (tile - 1 + self.padding) // self.stride
        return Extent(max(1, last - start + 1), start, tile // self.stride)

    def pixels_by_taps(self, tile: int) -> dict[tuple[tuple[int, int], ...], Offsets]:
        """The tile's pixels, by the taps that they meet. Both are `Offsets` along this axis."""
        seen, found = self.seen(tile), defaultdict(list)
        for pixel in range(tile):
            if self.is_transposed:
                place, phase = divmod(pixel + self.padding, self.stride)
            else:
                place, phase = pixel * self.stride - self.padding, 0
            place -= seen.start
            taps = _taps(self, phase)
            if taps and not (place + min(taps)[0] >= 0 and place + max(taps)[0] < seen.size):
                taps = tuple(tap for tap in taps if 0 <= place + tap[0] < seen.size)
            found[taps].append((place, pixel))
        return found


@functools.lru_cache(256)
def _taps(side: ConvAxis, phase: int) -> tuple[tuple[int, int], ...]:
    if not side.is_transposed:
        return tuple((tap * side.dilation, tap) for tap in range(side.kernel))
    shifts = ((phase - tap * side.dilation, tap) for tap in range(side.kernel))
    return tuple((shift // side.stride, tap) for shift, tap in shifts if shift % side.stride == 0)


class BoxAxis(NamedTuple):
    """As in the contract's `Box`."""

    size: int = 1
    limit: int = 1
    step: int = 0
    along: int = 0
    start: int = 0
    advance: int = 0
    has_channels: bool = False


class Box:
    """A tile of a dense tensor with three spatial axes, and some of its channels."""

    def __init__(
        self, tensor: TensorSpec, channels: int, extents: Sequence[Extent], lanes: int
    ) -> None:
        self._tensor = tensor
        whole = [BoxAxis(channels, tensor.shape[1], tensor.strides[1], has_channels=True)]
        for along, extent in enumerate(extents):
            limit, step = tensor.shape[2 + along], tensor.strides[2 + along]
            whole.append(BoxAxis(extent.size, limit, step, along, extent.start, extent.advance))
        self.axes: list[BoxAxis] = []  # innermost first
        self.own_steps = [0] * len(whole)  # of a channel, and of each spatial axis
        self._axis_steps: list[int] = []
        self.vectors = 1
        for index, axis in sorted(enumerate(whole), key=lambda pair: pair[1].step):
            if axis.size > 1 or axis.limit > 1 or axis.start or axis.advance:
                self._add(index, axis, lanes)

    def _add(self, index: int, axis: BoxAxis, lanes: int) -> None:
        run = self.axes[0] if len(self.axes) == 1 else None
        if run and run.size == run.limit and not (run.start or run.advance) and run.size % lanes:
            # One longer run wastes fewer lanes at its end.
            size, limit, start, advance = (
                run.size * value for value in (axis.size, axis.limit, axis.start, axis.advance)
            )
            self.axes[0] = BoxAxis(size, limit, 1, axis.along, start, advance, axis.has_channels)
        else:
            self.vectors |= 1  # an odd step spreads the runs over the cache's sets
            self.axes.append(axis if self.axes else axis._replace(step=1))
            self._axis_steps.append(self.vectors)
        self.own_steps[index] = self.vectors
        self.vectors *= axis.size

    @property
    def run(self) -> int:
        return self.axes[0].size if self.axes else 1

    @property
    def runs(self) -> int:
        return math.prod(axis.size for axis in self.axes[1:])

    def fields(self) -> dict[str, object]:
        """Of the contract's `Box`."""
        spare = 4 - len(self.axes)
        axes = [BoxAxis()] * spare + self.axes[::-1]
        axes = [axis._replace(limit=_UNLIMITED) if axis.has_channels else axis for axis in axes]
        fields: dict[str, object] = dict(zip(BoxAxis._fields[:-1], zip(*axes), strict=False))  # noqa: B905
        return fields | {
            "own_step": (*[0] * spare, *self._axis_steps[::-1]),
            "channel_axis": next((i for i, axis in enumerate(axes) if axis.has_channels), -1),
            "channel_step": self._tensor.strides[1],
            "own_channel_step": self.own_steps[0],
            "image_step": self._tensor.strides[0],
            "elements": self._tensor.numel,
            "vectors": self.vectors,
        }


def pixels_by_taps(
    sides: Sequence[ConvAxis], tile: Sequence[int], source: Box, target: Box
) -> Iterator[tuple[Offsets, Offsets]]:
    """Pixels of a tile, and the taps that they all meet, in the order of the filter."""
    tap_steps = TensorSpec.dense([side.kernel for side in sides]).strides
    by_side = [side.pixels_by_taps(size).items() for side, size in zip(sides, tile, strict=True)]
    for parts in itertools.product(*by_side):
        taps, pixels = zip(*parts, strict=True)
        yield (
            _combined(pixels, source.own_steps[1:], target.own_steps[1:]),
            _combined(taps, source.own_steps[1:], tap_steps),
        )


def _combined(
    by_side: Sequence[Offsets], source_steps: Sequence[int], own_steps: Sequence[int]
) -> Offsets:
    found = [(0, 0)]
    for offsets, source_step, own_step in zip(by_side, source_steps, own_steps, strict=True):
        found = [(a + x * source_step, b + y * own_step) for a, b in found for x, y in offsets]
    return found
