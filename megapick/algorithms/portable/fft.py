"""Convolution with a large kernel by FFT, in overlapping tiles so that memory is bounded.

It works in float64, since every output of a tile gets the rounding error of the tile's largest.
It is for the CPU: a GPU would have to be waited for to learn whether any output needs mending.
"""

import itertools
import math
from collections.abc import Sequence

import torch

from megapick.algorithms.common import FULL_PRECISION, block_size, crop, padded, spans, windows
from megapick.algorithms.portable import redo
from megapick.core.algorithm import Algorithm, Runner
from megapick.core.operators.convolution import is_forward, per_channel
from megapick.core.problem import Geometry, Problem, TensorSpec
from megapick.runtime import layouts, packing

_SMALLEST_KERNEL = 48
_WIDE = torch.float64
_BLOCK_BYTES = 4 << 20
_LARGEST_SPECTRUM_BYTES = 256 << 20
# As shares of the largest value that an output of the tile could have.
_NOISE = 2.0**-48  # the rounding errors stay under this
_QUIET = {torch.float32: 2.0**-30, _WIDE: 2.0**-24}  # under this, they cost too many digits


def _quick_length(least: int) -> int:
    """The next length with no prime factor above 5."""
    return next(n for n in itertools.count(least + least % 2, 2) if pow(30, 64, n) == 0)


def _tile_lengths(problem: Problem) -> list[int]:
    """About four kernels long, which wastes a quarter on overlap, and all equally full."""
    lengths = []
    for width, size in zip(problem.weight.shape[2:], problem.output.shape[2:], strict=True):
        tiles = max(1, round(size / max(3 * width, 32)))
        lengths.append(_quick_length(math.ceil(size / tiles) + width - 1))
    return lengths


def _spectrum_bytes(problem: Problem) -> int:
    return math.prod([*problem.weight.shape[:2], *_tile_lengths(problem)]) * _WIDE.itemsize


def _sees_only_zeros(tiles: torch.Tensor, kernel: Sequence[int]) -> torch.Tensor:
    """For each output of tiles (N, G, C, T, *pixels), from running counts along each axis."""
    counts = (tiles != 0).any(2)
    for axis, width in enumerate(kernel, start=3):
        totals = counts.cumsum(axis)
        before = (totals - counts.long()).narrow(axis, 0, totals.shape[axis] - width + 1)
        counts = totals.narrow(axis, width - 1, before.shape[axis]) - before
    return counts == 0


def _mend(result: torch.Tensor, tiles: torch.Tensor, weight: torch.Tensor, groups: int) -> None:
    """`result` is (N, K, T, *outputs of a tile), and `tiles` is (N, C, T, *pixels)."""
    kernel, pixels = weight.shape[2:], tuple(range(4, result.dim() + 1))
    result, tiles = result.unflatten(1, (groups, -1)), tiles.unflatten(1, (groups, -1))
    gains = weight.abs().flatten(1).sum(1, dtype=_WIDE).view(groups, -1, 1, *[1] * len(kernel))
    largest = tiles.abs().amax(pixels, keepdim=True).amax(2, keepdim=True) * gains
    # In float32, the final cast removes this noise.
    if weight.dtype == _WIDE and (units := redo.counting_units(weight).view_as(gains)).any():
        whole = (result / units).round_() * units  # NaN for a filter that does not count
        result.copy_(whole.where((result - whole).abs() <= _NOISE * largest, result))
    magnitudes, least = result.abs(), _QUIET[weight.dtype] * largest
    if (magnitudes.amin(pixels, keepdim=True) - least).amin() >= 0:
        return
    is_doubtful = ~(magnitudes - least >= 0).all(2)
    if gains.isfinite().all():
        is_zero = _sees_only_zeros(tiles, kernel)
        result.masked_fill_(is_zero.unsqueeze(2), 0)
        is_doubtful &= ~is_zero
    seen = tiles
    for axis, width in zip(pixels, kernel, strict=True):
        seen = seen.unfold(axis, width, 1)
    result, seen = result.movedim(2, -1), seen.movedim(2, -1 - len(kernel))
    filters = weight.unflatten(0, (groups, -1))
    for group in is_doubtful.transpose(0, 1).flatten(1).any(1).nonzero().flatten().tolist():
        redo.sum_directly(result[:, group], is_doubtful[:, group], seen[:, group], filters[group])


class Fft(Algorithm):
    name = "fft"
    packs_weight = True
    version = "3"
    multiplies = True
    transform = True

    def supports(self, problem: Problem) -> bool:
        return (
            is_forward(problem)
            and problem.device.kind == "cpu"
            and problem.dtype in FULL_PRECISION
            and set(problem.geometry.stride + problem.geometry.dilation) == {1}
            and math.prod(problem.weight.shape[2:]) >= _SMALLEST_KERNEL
            and _spectrum_bytes(problem) <= _LARGEST_SPECTRUM_BYTES
        )

    def _tiling(self, problem: Problem) -> tuple[list[int], list[int]]:
        """Along each axis: the outputs that a tile yields, and the number of tiles."""
        kernel, sizes = problem.weight.shape[2:], problem.output.shape[2:]
        yields = [n - width + 1 for n, width in zip(_tile_lengths(problem), kernel, strict=True)]
        return yields, [math.ceil(size / step) for size, step in zip(sizes, yields, strict=True)]

    def packed_bytes(self, problem: Problem) -> int:
        return _spectrum_bytes(problem)

    def _row_bytes(self, problem: Problem) -> int:
        channels = problem.input.shape[1] + problem.output.shape[1]
        tiles = math.prod(self._tiling(problem)[1][1:])
        return 2 * channels * tiles * math.prod(_tile_lengths(problem)) * _WIDE.itemsize

    def _block(self, problem: Problem) -> tuple[int, int]:
        fit = _BLOCK_BYTES // self._row_bytes(problem)
        return block_size(problem.input.shape[0], self._tiling(problem)[1][0], fit)

    def workspace_bytes(self, problem: Problem) -> int:
        images, rows = self._block(problem)
        canvas = 2 * images * problem.nbytes(problem.input) // problem.input.shape[0]
        return _spectrum_bytes(problem) + images * rows * self._row_bytes(problem) + canvas

    def prepare(self, problem: Problem) -> Runner:
        geometry, lengths = problem.geometry, _tile_lengths(problem)
        images, _, *sizes = problem.output.shape
        rank, groups, (yields, counts) = len(sizes), geometry.groups, self._tiling(problem)
        images_at_once, rows_at_once = self._block(problem)
        extent = [
            n + (count - 1) * step for n, count, step in zip(lengths, counts, yields, strict=True)
        ]
        tiling = Geometry.plain(rank)._replace(stride=tuple(yields))
        axes = tuple(range(-rank, 0))
        # From (N, K, *tile counts, *pixels of a tile) to tile, pixel, tile, pixel...
        interleaving = (0, 1, *(2 + axis + half for axis in range(rank) for half in (0, rank)))

        def transform_filter(weight: torch.Tensor) -> torch.Tensor:
            # Conjugated, since torch's convolution is a correlation.
            spectrum = torch.fft.rfftn(weight.to(_WIDE), lengths, axes).conj().resolve_conj()
            return spectrum.unflatten(0, (groups, -1))

        pack = packing.packer(
            problem, (self.name, groups, *lengths), transform_filter, _spectrum_bytes(problem)
        )

        def convolve(
            tiles: torch.Tensor, filters: torch.Tensor, weight: torch.Tensor
        ) -> torch.Tensor:
            in_a_row = tiles.flatten(2, 1 + rank)
            spectra = torch.fft.rfftn(in_a_row.to(_WIDE), lengths, axes)
            spectra = spectra.unflatten(1, (groups, 1, -1))
            if filters.shape[2] == 1:
                mixed = spectra[:, :, :, 0] * filters
            else:
                mixed = torch.einsum("ngct...,gkc...->ngkt...", spectra[:, :, 0], filters)
            result = crop(torch.fft.irfftn(mixed.flatten(1, 2), lengths, axes), yields)
            _mend(result, in_a_row, weight, groups)
            result = result.unflatten(2, tiles.shape[2 : 2 + rank])
            merged = [n * step for n, step in zip(tiles.shape[2 : 2 + rank], yields, strict=True)]
            return result.permute(interleaving).reshape(*result.shape[:2], *merged)

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            filters, output = pack(weight), layouts.allocate(problem, problem.output)
            for batch in spans(images, images_at_once):
                canvas = TensorSpec.dense((*input[batch].shape[:2], *extent))
                tiles = windows(
                    padded(input[batch], geometry.padding, canvas), lengths, counts, tiling
                )
                tiles = tiles.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
                for rows in spans(counts[0], rows_at_once):
                    target = output[batch, :, rows.start * yields[0] : rows.stop * yields[0]]
                    result = convolve(tiles[:, :, rows], filters, weight)
                    target.copy_(crop(result, target.shape[2:]))
            return output if bias is None else output.add_(per_channel(bias, rank))

        return run
