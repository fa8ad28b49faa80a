"""The work of the kernels for a weight's gradient. Each can give the bias's gradient as well."""

import functools
import math
import struct
from typing import Any, NamedTuple

import torch

from megapick.algorithms.compiled import blocking, library, shapes
from megapick.algorithms.compiled.blocking import (
    POINTER_BYTES,
    block_size,
    count_vectors,
    round_up,
    vector_bytes,
)
from megapick.algorithms.compiled.library import known_target
from megapick.algorithms.compiled.shapes import Conv
from megapick.algorithms.compiled.versions import version_of
from megapick.algorithms.compiled.winograd import Winograd
from megapick.core.algorithm import Algorithm
from megapick.core.operators.convolution import known_operands
from megapick.core.problem import Problem
from megapick.runtime.prepared import Operand, PreparedCall

_K_BLOCKS_IN_A_SPAN, _LONGEST_K_BLOCK = 128, 128
_MOST_SCRATCH_BYTES = 32 << 20
_FEWEST_DEPTHWISE = 4  # channels: they fill the lanes
# Of a section, whose sums stay in the cache with what they are made from.
_MOST_ROWS, _MOST_FILTERS, _PIXELS_AT_ONCE, _COPY_BYTES = 288, 256, 256, 512 << 10
_PIXELS_IN_DEPTHWISE_PATCH, _ELEMENTS_AT_ONCE = 1024, 9
_WINOGRAD_CHANNELS, _WINOGRAD_FILTERS, _TILES_AT_ONCE = 64, 96, 32
_FEWEST_FOR_WINOGRAD = 16
_POINTS, _LONGEST_RUN = 36, 16  # as in winograd.c


class _Division(NamedTuple):
    blocks: int  # sections of the weight
    patches: int  # of all the images; or Winograd's tiles
    patches_in_span: int  # at most
    scratch_bytes: int
    patch: tuple[int, int] = (1, 1)
    at_once: tuple[int, int, int] = (1, 1, 1)  # as in weight_gradient.h


def _inputs(problem: Problem) -> tuple[Operand, Operand]:
    places = known_operands(problem)
    image, features = (
        Operand(place, shapes.without_gaps(problem.operand(place)))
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

    @functools.cached_property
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
            and self._divide(_conv(problem)).scratch_bytes <= _MOST_SCRATCH_BYTES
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
        rows, vectors = channels * conv.filter_size, count_vectors(filters)
        pixels = at_once * down * across
        # Either axis may be filled up to an odd number of cache lines.
        copy = max(seen * (channels + 32 * (channels >= 64)), (seen + 32) * channels)
        scratch_bytes = blocking.scratch_bytes(
            *(vector_bytes(count * vectors) for count in (rows, 1, pixels)),
            *(POINTER_BYTES * rows, POINTER_BYTES * pixels, 4 * at_once * copy),
        )
        return _Division(
            _count_sections(conv, channels, filters),
            patches,
            at_once * _K_BLOCKS_IN_A_SPAN // math.ceil(pixels / _LONGEST_K_BLOCK),
            scratch_bytes,
            (down, across),
            (channels, filters, at_once),
        )

    def _phases(self, problem: Problem) -> list[dict[str, Any]]:
        conv = _conv(problem)
        division, work = self._divide(conv), conv.pixels * conv.weights
        threads = blocking.threads_for(problem, work)
        sharing = blocking.filter_splits(division.blocks, division.patches, threads)
        spans = round_up(math.ceil(division.patches / division.patches_in_span), sharing)
        spans = min(spans, division.patches)
        threads = min(threads, division.blocks * spans)
        fields = conv._asdict() | {
            "dtype": library.DTYPES.index(problem.dtype),
            "threads": threads,
            "steals_from": blocking.threads_to_steal_from(threads, work),
            "blocks": division.blocks,
            "splits": spans,
            "patch_height": division.patch[0],
            "patch_width": division.patch[1],
            "scratch_bytes": division.scratch_bytes,
        }
        return blocking.in_spans(fields, conv.weights + conv.groups * conv.filters)

    def workspace_bytes(self, problem: Problem) -> int:
        copied = (
            layout
            for place, layout, _ in _inputs(problem)
            if layout and not problem.operand(place).has_strides(layout.strides)
        )
        return library.scratch_bytes(self._phases(problem)) + problem.nbytes(*copied)

    def prepare(self, problem: Problem) -> PreparedCall:
        phases = self._phases(problem)
        details = struct.pack("3q", *self._divide(_conv(problem)).at_once)
        return PreparedCall(
            library.bind(self.name.removeprefix("c_"), phases, details=details),
            (*_inputs(problem), None, None),
            problem.output,
            library.scratch_bytes(phases),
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
        elements = round_up(conv.filter_size, _ELEMENTS_AT_ONCE)
        seen = conv.kernel[0] * conv.seen(1, down) * conv.seen(2, across)
        parts = map(vector_bytes, (elements, down * across, seen))
        return _Division(
            count_vectors(conv.groups),
            _count_patches(conv, down, across),
            _K_BLOCKS_IN_A_SPAN // math.ceil(down * across / _LONGEST_K_BLOCK),
            blocking.scratch_bytes(*parts, POINTER_BYTES * elements),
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
        target, tiles = known_target(), _count_patches(conv, 4, 4)
        channels = _in_vectors(conv.channels, _WINOGRAD_CHANNELS)
        filters = _in_vectors(conv.filters, _WINOGRAD_FILTERS)
        at_once, vectors = min(tiles, _TILES_AT_ONCE), count_vectors(filters)
        of_image = at_once * (count_vectors(channels) | 1)
        spectra = channels * vectors, of_image, at_once * target.most_vectors
        scratch_bytes = blocking.scratch_bytes(
            *(vector_bytes(_POINTS * (count | 1)) for count in spectra),
            *map(vector_bytes, (9 * channels, vectors)),
            *(POINTER_BYTES * channels, POINTER_BYTES * at_once),
            vector_bytes(6 * conv.seen(2, 4 * _LONGEST_RUN + 2)),
        )
        return _Division(
            _count_sections(conv, channels, filters),
            tiles,
            _TILES_AT_ONCE * _K_BLOCKS_IN_A_SPAN // 2,
            scratch_bytes,
            at_once=(channels, filters, at_once),
        )
