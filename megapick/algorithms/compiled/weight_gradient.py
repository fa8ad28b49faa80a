"""The work of the kernels for a weight's gradient. Each can give the bias's gradient as well."""

import functools
import math
from typing import NamedTuple

import torch

from megapick.algorithms.compiled import blocking, library, shapes
from megapick.algorithms.compiled.blocking import (
    block_size,
    count_vectors,
    round_up,
)
from megapick.algorithms.compiled.contract import AtOnce, Constant
from megapick.algorithms.compiled.library import known_target
from megapick.algorithms.compiled.shapes import Conv
from megapick.algorithms.compiled.versions import version_of
from megapick.algorithms.compiled.winograd import Winograd
from megapick.core.algorithm import Algorithm
from megapick.core.caching import cached_property
from megapick.core.operators.convolution import known_operands
from megapick.core.problem import Problem
from megapick.runtime.prepared import Operand, PreparedCall

_K_BLOCKS_IN_A_SPAN = 128
_PIXELS_FOR_A_SPAN = 256  # one more span takes as long as so many
_MOST_SEEN_BYTES = 32 << 20  # of the copy of a patch
_FEWEST_DEPTHWISE = 4  # channels: they fill the lanes
# Of a section, whose sums stay in the cache with what they are made from.
_MOST_ROWS, _MOST_FILTERS, _PIXELS_AT_ONCE, _COPY_BYTES = 288, 256, 256, 512 << 10
_PIXELS_IN_DEPTHWISE_PATCH = 1024
_WINOGRAD_CHANNELS, _WINOGRAD_FILTERS, _TILES_AT_ONCE = 64, 96, 32
_FEWEST_FOR_WINOGRAD = 16


class _Division(NamedTuple):
    blocks: int  # sections of the weight
    patches: int  # of all the images; or Winograd's tiles
    patches_in_span: int  # at most
    seen_bytes: int = 0
    patch: tuple[int, int] = (1, 1)
    at_once: tuple[int, int, int] = (1, 1, 1)  # the contract's `AtOnce`


def _inputs(problem: Problem) -> tuple[Operand, Operand]:
    places = known_operands(problem)
    image, features = (
        Operand(place, shapes.dense_image(problem.operand(place)))
        for place in (places["image"], places["features"])
    )
    return image, features


@functools.lru_cache(16)
def _conv(problem: Problem) -> Conv:
    image, features = (operand.layout for operand in _inputs(problem))
    assert image is not None
    assert features is not None
    return shapes.forward(problem.geometry, image, features, problem.output)


def _patch(conv: Conv, pixels: int) -> tuple[int, int]:
    """Whole rows, or a part of one."""
    _, height, width = conv.out_size
    return block_size(height, pixels / width), block_size(width, pixels)


def _count_patches(conv: Conv, down: int, across: int) -> int:
    depth, height, width = conv.out_size
    return conv.images * depth * math.ceil(height / down) * math.ceil(width / across)


def _count_sections(conv: Conv, channels: int, filters: int) -> int:
    return conv.groups * math.ceil(conv.channels / channels) * math.ceil(conv.filters / filters)


def _in_vectors(count: int, most: int) -> int:
    return min(count, round_up(block_size(count, most), known_target().lanes))


def _is_depthwise(conv: Conv) -> bool:
    return conv.channels == conv.filters == 1 and conv.groups >= _FEWEST_DEPTHWISE


class WeightGradient(Algorithm):
    name = "c_weight_gradient"
    files: tuple[str, ...] = ("weight_gradient.c",)
    is_for_any_size = True

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        files = ("spans.h", "gathered.h", "weight_gradient.h", *self.files)
        return version_of(files, (__name__, shapes.__name__, blocking.__name__))

    def supports(self, problem: Problem) -> bool:
        return (
            problem.op == "conv_weight_grad"
            and problem.device.kind == "cpu"
            and problem.dtype in (torch.float32, torch.bfloat16)
            and len(problem.geometry.stride) <= 3
            and not library.why_missing()
            and self._covers(problem, _conv(problem))
            and self._divide(_conv(problem)).seen_bytes <= _MOST_SEEN_BYTES
        )

    def _covers(self, problem: Problem, conv: Conv) -> bool:
        return not _is_depthwise(conv)

    def _divide(self, conv: Conv) -> _Division:
        down, across = _patch(conv, _PIXELS_AT_ONCE)
        patches = _count_patches(conv, down, across)
        at_once = min(patches, _PIXELS_AT_ONCE // (down * across))
        seen = conv.kernel[0] * conv.seen(1, down) * conv.seen(2, across)
        fitting = min(_MOST_ROWS // conv.filter_size, _COPY_BYTES // (4 * seen * at_once))
        channels = block_size(conv.channels, fitting)
        filters = _in_vectors(conv.filters, _MOST_FILTERS)
        pixels = at_once * down * across
        return _Division(
            _count_sections(conv, channels, filters),
            patches,
            at_once * _K_BLOCKS_IN_A_SPAN // math.ceil(pixels / Constant.LONGEST_K_BLOCK),
            4 * at_once * seen * channels,
            (down, across),
            (channels, filters, at_once),
        )

    def _bound(self, problem: Problem) -> library.Bound:
        conv = _conv(problem)
        division, work = self._divide(conv), conv.pixels * conv.weights
        threads = blocking.threads_for(problem, work)
        # Each span's sums are written, and read again.
        overhead = _PIXELS_FOR_A_SPAN * division.patches / conv.pixels
        patches = blocking.Axis(division.patches, division.patches_in_span, overhead)
        spans = blocking.count_parts(threads, patches, division.blocks)
        fields = conv._asdict() | {
            "dtype": library.DTYPES.index(problem.dtype),
            "threads": threads,
            "steals_from": blocking.threads_to_steal_from(threads, work),
            "blocks": division.blocks,
            "splits": spans,
            "patch_height": division.patch[0],
            "patch_width": division.patch[1],
        }
        phases = blocking.in_spans(fields, conv.weights + conv.groups * conv.filters)
        return library.bind(self.name.removeprefix("c_"), phases, AtOnce(*division.at_once))

    def workspace_bytes(self, problem: Problem) -> int:
        copied = (
            layout
            for place, layout, _ in _inputs(problem)
            if layout and not problem.operand(place).has_strides(layout.strides)
        )
        return self._bound(problem).scratch_bytes + problem.nbytes(*copied)

    def prepare(self, problem: Problem) -> PreparedCall:
        function, scratch_bytes = self._bound(problem)
        return PreparedCall(
            function,
            (*_inputs(problem), None, None),
            problem.output,
            scratch_bytes,
            problem.dtype,
            problem.device.location,
            lambda other: self.prepare(other) if self.supports(other) else None,
            sums=() if problem.geometry.transposed else problem.weight.shape[:1],
        )


class OfDepthwise(WeightGradient):
    name, files = "c_depthwise_gradient", ("depthwise_gradient.c",)

    def _covers(self, problem: Problem, conv: Conv) -> bool:
        return _is_depthwise(conv)

    def _divide(self, conv: Conv) -> _Division:
        down, across = _patch(conv, _PIXELS_IN_DEPTHWISE_PATCH)
        seen = conv.kernel[0] * conv.seen(1, down) * conv.seen(2, across)
        return _Division(
            count_vectors(conv.groups),
            _count_patches(conv, down, across),
            _K_BLOCKS_IN_A_SPAN // math.ceil(down * across / Constant.LONGEST_K_BLOCK),
            4 * seen * known_target().lanes,
            (down, across),
        )


class OfWinograd(WeightGradient):
    name, files = "c_winograd_gradient", (*Winograd.files, "winograd_gradient.c")
    transform = True

    def _covers(self, problem: Problem, conv: Conv) -> bool:
        return (
            problem.dtype == torch.float32
            and (conv.kernel, conv.stride[1:], conv.dilation[1:]) == ((1, 3, 3), (1, 1), (1, 1))
            and min(conv.channels, conv.filters) >= _FEWEST_FOR_WINOGRAD
        )

    def _divide(self, conv: Conv) -> _Division:
        tiles = _count_patches(conv, 4, 4)
        channels = _in_vectors(conv.channels, _WINOGRAD_CHANNELS)
        filters = _in_vectors(conv.filters, _WINOGRAD_FILTERS)
        return _Division(
            _count_sections(conv, channels, filters),
            tiles,
            _TILES_AT_ONCE * _K_BLOCKS_IN_A_SPAN // 2,
            at_once=(channels, filters, min(tiles, _TILES_AT_ONCE)),
        )
