"""The work of bands.c: which layers can run a few rows at a time, and how.

It changes no bit of any result, so it has no version.
"""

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


class Layer(NamedTuple):
    """A call of a kernel that has `runs_in_bands`. Its output is dense, with channels last."""

    function: CCall
    input: TensorSpec
    output: TensorSpec
    itemsize: int
    weight_bytes: int


def gains(run: Sequence[Layer], following: Layer, threads: int) -> bool:
    """Whether the last output of the run would leave a core's cache, and the weights can stay."""
    between = run[-1].output.numel * run[-1].itemsize / threads
    weights = sum(layer.weight_bytes for layer in (*run, following))
    return weights < _SHARE_OF_CACHE * cpu.l2_bytes() < between


def bind(run: Sequence[Layer], threads: int) -> library.Bound:
    bands: list[Band] = []
    ring, halo = 0, 0.0  # the last output is whole
    for layer in reversed(run):
        bands.insert(0, band := _band(layer, ring))
        arguments = band.arguments
        # The ring before this layer holds all the rows that one of its bands reads.
        reach = (arguments.kernel[1] - 1) * arguments.dilation[1] + 1
        seen = (band.rows - 1) * arguments.stride[1] + reach
        ring = 1 << (seen - 1).bit_length()
        if layer is not run[0]:
            arguments.in_ring = ring
            halo += (reach - 1) / layer.input.shape[2]
    images, _, height, _ = run[-1].output.shape
    # A block of rows computes its border again.
    blocks = blocking.count_parts(
        threads, blocking.Axis(height, overhead=halo * height / 2), images
    )
    fields = {"images": images, "layers": len(run), "blocks": blocks, "threads": threads}
    return library.bind("bands", [fields], *bands)


def _band(layer: Layer, ring: int) -> Band:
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
        ring=ring,
        row_bytes=width * channels * layer.itemsize,
        image_bytes=layer.input.strides[0] * layer.itemsize,
    )
