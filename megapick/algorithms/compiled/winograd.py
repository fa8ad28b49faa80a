"""The work of winograd.c."""

import functools
import math

from megapick.algorithms.compiled import blocking, gemm
from megapick.algorithms.compiled.blocking import Axis, Grid, count_vectors
from megapick.algorithms.compiled.contract import Constant, Stage
from megapick.algorithms.compiled.kernel import Kernel
from megapick.algorithms.compiled.shapes import Conv, Lowered, Triple
from megapick.core.problem import Problem

_FEWEST_FILTERS = 16  # in a group
_LEAST_K = 12  # of all pieces
_FEW_FILTERS = 128
_CACHED_SPECTRA_BYTES, _MOST_SPECTRA_BYTES, _FEWEST_TILES = 600 << 10, 8 << 20, 16  # of a block
_MOST_OF_DIRECT = 2 / 3  # of the multiplications. With more, the transforms take what is saved.
_MANY_CHANNELS, _MOST_WITH_MANY = 256, 0.85  # beside their GEMM, one axis's transforms are cheap
_MOST_OF_F43 = 1.2
_GAIN_FOR_STAGES = 1.25  # they take two more barriers, and pass their data between cores
_MOST_TILES_IN_STAGE = 144  # of a block, as in a GEMM
_TRANSFORMING_A_ROW = 0.75  # in products by a panel; each split of a block repeats it
_LARGEST_STRIDE, _LARGEST_K = 8, 1 << 13  # beyond them, a strip or a tile's spectrum is too large


def _has_few_channels(conv: Conv) -> bool:
    return conv.channels < Constant.FEW_CHANNELS


@functools.lru_cache(256)
def _cut(tile: Triple, taps: int, kernel: Triple, stride: Triple) -> tuple[int, int]:
    """A filter's pieces, and their points in all. A piece with no last tap is zero at one point."""
    axes = [
        [
            1 if side == 1 else side + taps - 1 - (tap + (taps - 1) * step >= size)
            for tap in range(size)
            if side == 1 or tap // step % taps == 0
        ]
        for side, size, step in zip(tile, kernel, stride, strict=True)
    ]
    return math.prod(map(len, axes)), math.prod(map(sum, axes))


class Winograd(Kernel):
    files = ("direct.c", "redo.h", "winograd.c")
    modules = (*Kernel.modules, gemm.__name__)
    transform = True
    writes_with_gaps = True

    def __init__(self, height: int, width: int, taps: int = 3) -> None:
        kind = f"f{width}{taps}" if height > 1 else "1d"
        self.name, self.packer = f"c_winograd_{kind}", f"pack_winograd_{kind}"
        self._tile, self._taps = (1, height, width), taps
        self._points = self._side(height) * self._side(width)

    def _side(self, tile: int) -> int:
        return tile + self._taps - 1 if tile > 1 else 1

    def _pieces(self, conv: Conv) -> int:
        return _cut(self._tile, self._taps, conv.kernel, conv.stride)[0]

    def _products(self, conv: Conv) -> int:
        """For a tile, a channel and a filter."""
        pieces, products = _cut(self._tile, self._taps, conv.kernel, conv.stride)
        return self._points * pieces if _has_few_channels(conv) else products

    def _tiles(self, conv: Conv) -> int:
        counts = (math.ceil(n / tile) for n, tile in zip(conv.out_size, self._tile, strict=True))
        return conv.images * math.prod(counts)

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        conv, *others = lowered.convs
        if others or max(conv.dilation) > 1:
            return False
        if conv.filters < _FEWEST_FILTERS or conv.stride[2] > _LARGEST_STRIDE:
            return False
        pieces = self._pieces(conv)
        if _has_few_channels(conv) and (conv.groups > 1 or pieces * conv.channels < _LEAST_K):
            return False
        is_row = self._tile[1] == conv.kernel[1] == 1
        is_cheap = is_row and min(conv.channels, conv.filters) >= _MANY_CHANNELS
        share = _MOST_WITH_MANY if is_cheap else _MOST_OF_DIRECT
        most = share * conv.filter_size * math.prod(self._tile)
        is_small = pieces == 1 or pieces * conv.groups * conv.channels <= _LARGEST_K
        return 0 < self._products(conv) <= most and is_small

    def is_promising(self, problem: Problem) -> bool:
        """The larger the tile, the larger the packed filters, and the more pixels they need."""
        (conv,), height = self.lowered(problem).convs, self._tile[1]
        if self._taps > 3:
            # Fewer pieces spare input transforms and packed filters, which is worth some products.
            usual = Winograd(4, 4)
            own, usuals = (one._products(conv) / math.prod(one._tile) for one in (self, usual))
            return self._pieces(conv) < usual._pieces(conv) and own <= _MOST_OF_F43 * usuals
        if conv.kernel == (1, 3, 3):
            most = 256 if problem.has_constant_weight else max(256, 2 * conv.filters)
            return height == 4 or (height == 2 and conv.pixels <= most)
        if height == 1:
            return conv.kernel[1] == 1 or 128 <= conv.pixels <= 1024
        return conv.kernel[1] > 1 and (conv.pixels >= 128 if height == 4 else conv.pixels <= 256)

    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        tiles, pieces = self._tiles(conv), self._pieces(conv)
        # Each block reads all the filters, so larger filters call for larger blocks.
        most = scale * (30 if pieces * conv.channels * conv.filters <= 128 * 128 else 60)
        # With few filters in pieces, the spectra are the larger, and had better stay in the cache.
        are_cached = pieces > 1 and conv.filters <= _FEW_FILTERS
        room = _CACHED_SPECTRA_BYTES if are_cached else _MOST_SPECTRA_BYTES
        spectrum_bytes = 4 * self._points * pieces * conv.groups * conv.channels
        most = min(most, scale * max(room / spectrum_bytes, _FEWEST_TILES))
        panels = blocking.panels_axis(conv, _TRANSFORMING_A_ROW)
        grid = blocking.divide(threads, blocking.rows_axis(tiles, most), panels)
        # For direct.c, which takes over where a filter's sums must be exact (redo.h).
        direct = gemm.Direct().divide(conv, threads, scale)
        return direct | grid._asdict()

    def phases(self, conv: Conv, fields: dict[str, int], is_compiled: bool) -> list[dict[str, int]]:
        threads, whole = fields["threads"], Grid(fields["blocks"], fields["splits"])
        if is_compiled or not self._gains_by_stages(conv, whole, threads):
            return [fields]
        tiles, panels = (
            blocking.rows_axis(self._tiles(conv), _MOST_TILES_IN_STAGE),
            blocking.panels_axis(conv),
        )
        grids = {
            Stage.PREPARING: blocking.divide(threads, tiles, Axis(count_vectors(conv.channels))),
            Stage.MULTIPLYING: blocking.divide(threads, tiles, panels, copies=self._points),
            Stage.FINISHING: blocking.divide(threads, tiles, Axis(panels.length)),
        }
        return [fields | grid._asdict() | {"stage": stage} for stage, grid in grids.items()]

    def _gains_by_stages(self, conv: Conv, whole: Grid, threads: int) -> bool:
        if conv.groups > 1 or self._pieces(conv) > 1 or _has_few_channels(conv):
            return False
        tiles = blocking.rows_axis(self._tiles(conv), _MOST_TILES_IN_STAGE)
        panels = blocking.panels_axis(conv, _TRANSFORMING_A_ROW)
        work = blocking.cost_of(Grid(tiles.fewest_parts, 1), 1, tiles, panels)
        # A row's products for a panel are as large as one term of that panel, and move twice.
        moving = 2 * panels.length * blocking.FETCHING_A_PANEL / conv.channels
        work += tiles.length * (blocking.FETCHING_A_ROW + moving)
        return blocking.cost_of(whole, threads, tiles, panels) > _GAIN_FOR_STAGES * work / threads
