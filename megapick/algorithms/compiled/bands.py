"""The work of bands.c: which layers can run a few rows at a time, and how.

It changes no bit of any result, so it has no version.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from megapick.algorithms.compiled import blocking, library
from megapick.algorithms.compiled.contract import Arguments, Band
from megapick.core.problem import TensorSpec
from megapick.runtime.devices import cpu
from megapick.runtime.prepared import CCall

_PIXELS_IN_A_BAND = 96  # enough to repay a call of a kernel, and a pass over its weight
# For a result, and for the weights. The rings and the other operands need the rest.
_SHARE_OF_CACHE = 1 / 4
_MOST_WORK = 1.15  # over that of the layers one by one


class Layer(NamedTuple):
    """A call of a kernel that has `runs_in_bands`. Its output is dense, with channels last."""

    function: CCall
    input: TensorSpec
    output: TensorSpec
    itemsize: int
    weight_bytes: int


def gains(run: Sequence[Layer], following: Layer, threads: int) -> bool:
    """Whether the run's last result would leave a core's cache, and bands would keep it there."""
    longer, room = [*run, following], _SHARE_OF_CACHE * cpu.l2_bytes()
    between = run[-1].output.numel * run[-1].itemsize / threads
    if not sum(layer.weight_bytes for layer in longer) < room < between:
        return False
    bands = _bands(longer)
    ring_bytes = sum(band.ring * band.row_bytes for band in bands)
    _, work = _division(longer, bands, threads)
    return ring_bytes <= cpu.l2_bytes() and work <= _MOST_WORK


def bind(run: Sequence[Layer], threads: int) -> library.Bound:
    bands, images = _bands(run), run[0].output.shape[0]
    blocks, _ = _division(run, bands, threads)
    fields = {"images": images, "layers": len(run), "blocks": blocks, "threads": threads}
    return library.bind("bands", [fields], *bands)


def _seen_rows(band: Band, rows: int) -> int:
    arguments = band.arguments
    return (rows - 1) * arguments.stride[1] + (arguments.kernel[1] - 1) * arguments.dilation[1] + 1


def _bands(run: Sequence[Layer]) -> list[Band]:
    bands = list(map(_band, run))
    for band, following in itertools.pairwise(bands):
        # A ring holds all the rows that one band of the next layer reads.
        rows = _seen_rows(following, following.rows)
        band.ring = following.arguments.in_ring = 1 << (rows - 1).bit_length()
    return bands


def _division(run: Sequence[Layer], bands: list[Band], threads: int) -> tuple[int, float]:
    """The blocks of an image's rows, and the slowest thread's work over an even share.

    Each block computes its border again, in all but the last layer.
    """
    images, _, height, _ = run[-1].output.shape

    def work(rows: int) -> int:
        total = 0
        for layer, band in zip(reversed(run), reversed(bands), strict=True):
            rows = min(rows, layer.output.shape[2])
            total += rows * layer.output.shape[3] * layer.weight_bytes
            rows = _seen_rows(band, rows)
        return total

    border = height * work(1) / work(height) - 1
    blocks = blocking.count_parts(threads, blocking.Axis(height, overhead=border), images)
    slowest = math.ceil(images * blocks / threads) * work(math.ceil(height / blocks))
    return blocks, slowest * threads / (images * work(height))


def _band(layer: Layer) -> Band:
    arguments = Arguments.from_buffer_copy(layer.function.arguments)
    images, channels, height, width = layer.output.shape
    most_pixels = math.ceil(images * height * width / max(1, arguments.blocks))
    if tuple(arguments.out_size) != (1, height, width):  # a 1x1 filter sees one long row
        arguments.in_size = arguments.out_size = (1, height, width)
        across_in, across_out = arguments.in_stride[2], arguments.out_stride[2]
        arguments.in_stride = (0, width * across_in, across_in)
        arguments.out_stride = (0, width * across_out, across_out)
    arguments.images = arguments.threads = arguments.splits = 1
    arguments.steals_from = 0
    return Band(
        arguments=arguments,
        rows=math.ceil(_PIXELS_IN_A_BAND / width),
        most_pixels=most_pixels,
        row_bytes=width * channels * layer.itemsize,
        image_bytes=layer.input.strides[0] * layer.itemsize,
    )
