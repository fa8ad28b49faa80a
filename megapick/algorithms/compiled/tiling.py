"""Dividing a convolution into the interleaved kernels' tasks, by a model of what each costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from megapick.algorithms.compiled.blocking import block_size, round_up
from megapick.algorithms.compiled.contract import Constant
from megapick.algorithms.compiled.tiles import Box, ConvAxis
from megapick.core.caching import cached_property
from megapick.core.problem import TensorSpec

_MOST_BYTES, _FEWEST_BYTES = 384 << 10, 24 << 10  # of a task's scratch
_CHANNELS_AT_ONCE = 32
_BLOCKS_IN_A_SPAN, _PIXELS_IN_A_SPAN = 32, 8192  # of a weight's gradient, in each lane
# In cycles, roughly:
_MULTIPLYING = 0.6  # a vector
_MOVING = 5  # a vector, between the tensor and the scratch
_STARTING_A_RUN = 60
_STARTING_A_TASK = 1500
_ADDING_LANES = 5  # of one sum of a weight's gradient
_CROWDING = 0.15  # how much slower a task is that takes all of `_MOST_BYTES`

_MOST_SUMS = 128  # added one after another; more would lose digits that float32 has


class Convolution(NamedTuple):
    """A convolution with three spatial axes, or its weight's gradient."""

    source: TensorSpec
    target: TensorSpec
    sides: tuple[ConvAxis, ...]
    groups: int
    is_gradient: bool
    lanes: int
    vector_bytes: int
    widest: int  # filters in a register tile
    threads: int

    @property
    def channels(self) -> int:
        return self.source.shape[1] // self.groups

    @property
    def filters(self) -> int:
        return self.target.shape[1] // self.groups

    @property
    def taps(self) -> int:
        return math.prod(side.kernel for side in self.sides)

    @property
    def width(self) -> int:
        return block_size(self.filters, self.widest)

    @property
    def channels_in_a_sum(self) -> int:
        """It follows from the layer alone, so that neither the batch nor the size changes a bit."""
        if self.source.strides[1] == 1:
            return self.channels if self.channels < 2 * _CHANNELS_AT_ONCE else _CHANNELS_AT_ONCE
        most = min(_CHANNELS_AT_ONCE, max(4, Constant.LONGEST_K_BLOCK // self.taps))
        return block_size(self.channels, most)

    @property
    def taps_in_a_sum(self) -> int:
        return max(1, Constant.LONGEST_K_BLOCK // self.channels_in_a_sum)

    @property
    def channels_in_a_subtotal(self) -> int:
        """How many are summed before the running sum is moved to the total."""
        return self.channels_in_a_sum * max(1, _MOST_SUMS // self._sums_over_taps)

    @property
    def is_accurate_in_float32(self) -> bool:
        subtotals = math.ceil(self.channels / self.channels_in_a_subtotal)
        return max(self._sums_over_taps, subtotals) <= _MOST_SUMS

    @property
    def _sums_over_taps(self) -> int:
        return math.ceil(self.taps / self.taps_in_a_sum)

    @property
    def window_bytes(self) -> int:
        """Of the scratch, for what the smallest tile sees."""
        reaches = (max((s.kernel - 1) * s.dilation + 1, s.stride) for s in self.sides)
        return math.prod(reaches) * self.channels_in_a_sum * self.vector_bytes


@dataclass(frozen=True)
class Tiling:
    """What one task takes at a time."""

    work: Convolution
    tile: tuple[int, ...]
    groups: int
    filters: int
    channels: int

    @cached_property
    def source(self) -> Box:
        extents = list(map(ConvAxis.seen, self.work.sides, self.tile))
        return Box(self.work.source, self.groups * self.channels, extents, self.work.lanes)

    @cached_property
    def target(self) -> Box:
        extents = list(map(ConvAxis.written, self.work.sides, self.tile))
        return Box(self.work.target, self.groups * self.filters, extents, self.work.lanes)

    @property
    def tiles(self) -> tuple[int, ...]:
        sizes = zip(self.work.sides, self.tile, strict=True)
        return tuple(math.ceil(side.target / size) for side, size in sizes)

    @cached_property
    def lane_blocks(self) -> int:
        return math.ceil(self.work.source.shape[0] * math.prod(self.tiles) / self.work.lanes)

    @property
    def filter_cuts(self) -> int:
        work = self.work
        return math.ceil(work.groups / self.groups) * math.ceil(work.filters / self.filters)

    @property
    def channel_cuts(self) -> int:
        return math.ceil(self.work.channels / self.channels)

    @property
    def weights(self) -> int:
        return self.groups * self.filters * self.channels * self.work.taps

    @property
    def spans(self) -> int:
        """Of a weight's gradient: short enough for its digits, and as many for each thread."""
        threads = self.work.threads
        even = threads // math.gcd(threads, self.filter_cuts * self.channel_cuts)
        longest = min(_BLOCKS_IN_A_SPAN, _PIXELS_IN_A_SPAN / math.prod(self.tile))
        fewest = math.ceil(self.lane_blocks / longest)
        return min(self.lane_blocks, round_up(fewest, even))

    @cached_property
    def nbytes(self) -> int:
        totals = self.weights if self.work.is_gradient else 0
        return (self.source.vectors + self.target.vectors + totals) * self.work.vector_bytes

    @cached_property
    def cycles(self) -> float:
        """Of the slowest thread."""
        work = self.work
        skipped = math.prod(side.stride for side in work.sides if side.is_transposed)
        multiplying = _MULTIPLYING * self.weights * math.prod(self.tile) / skipped
        source, target = (
            box.runs * (_STARTING_A_RUN + _MOVING * round_up(box.run, work.lanes))
            for box in (self.source, self.target)
        )
        if work.is_gradient:
            tasks = self.spans * self.filter_cuts * self.channel_cuts
            block = _STARTING_A_TASK + source + target + multiplying
            task = math.ceil(self.lane_blocks / self.spans) * block + _ADDING_LANES * self.weights
        else:
            tasks = self.lane_blocks * self.filter_cuts
            task = _STARTING_A_TASK + self.channel_cuts * (source + multiplying) + target
        crowding = 1 + _CROWDING * min(1, self.nbytes / _MOST_BYTES)
        return math.ceil(tasks / work.threads) * task * crowding

    def halved(self) -> Iterator["Tiling"]:
        """In each of the ways that it can be."""
        work = self.work
        for axis, (side, size) in enumerate(zip(work.sides, self.tile, strict=True)):
            if (half := side.halved(size)) < size:
                yield replace(self, tile=(*self.tile[:axis], half, *self.tile[axis + 1 :]))
        if self.groups > 1:
            yield replace(self, groups=_half(self.groups, work.lanes))
            return
        if self.filters > work.width:
            yield replace(self, filters=round_up(math.ceil(self.filters / 2), work.width))
        if work.is_gradient and self.channels > 1:
            yield replace(self, channels=_half(self.channels, work.lanes))


def _half(count: int, lanes: int) -> int:
    return round_up(math.ceil(count / 2), lanes if count > lanes else 1)


def best_for(work: Convolution) -> Tiling:
    """Halves whatever costs least, again and again, and takes the best on the way that fits."""
    channels = work.channels if work.is_gradient else work.channels_in_a_sum
    groups = work.groups if channels == work.channels else 1
    whole = tuple(side.target for side in work.sides)
    path = [Tiling(work, whole, groups, work.filters, channels)]
    while path[-1].nbytes > _FEWEST_BYTES:
        smaller = [one for one in path[-1].halved() if one.nbytes < path[-1].nbytes]
        if not smaller:
            break
        path.append(min(smaller, key=lambda one: one.cycles))
    return min(path, key=lambda one: one.cycles * max(1, one.nbytes / _MOST_BYTES))
