"""Winograd's F(2, 3) and F(4, 3): a 3x3 convolution in 2.25 or 4 times fewer products."""

import functools
import math

import numpy as np
import torch

from megapick.algorithms.common import FULL_PRECISION, block_size, padded, spans
from megapick.algorithms.portable import redo
from megapick.algorithms.portable.im2col import Im2col
from megapick.core.algorithm import Algorithm, Runner
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import layouts, packing

# For F(4, 3) these points lose fewer digits than the textbook's 0, +-1, +-2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_FEWEST_CHANNELS = 32  # below this, the transforms cost more than they save
_BLOCK_BYTES = 6 << 20
_FEWEST_TILES_AT_ONCE = 96  # keeps the GEMMs efficient
_NOISE = 64  # the rounding errors stay well under so many epsilons of a tile's largest product


@functools.cache
def transforms(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook matrices for the input, the filter and the output, along one axis."""

    def evaluation(coefficients: int) -> np.ndarray:
        at_points = np.vander(np.array(_POINTS[tile], float), coefficients, increasing=True)
        return np.vstack([at_points, np.eye(coefficients)[-1]])  # the last point is infinity

    return np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T


def _doubtful_pixels(outputs: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
    """Those with a filter under the noise or not finite, and those where all filters are quiet.

    The last axis is the filters', and `largest` is of each tile's products.
    """
    eps, magnitudes = torch.finfo(outputs.dtype).eps, outputs.abs()
    is_quiet = magnitudes.amax(-1) < 4 * eps**0.5 * largest.amax(-1)
    is_clear = magnitudes.sub_(largest, alpha=_NOISE * eps).amin(-1) >= 0
    return is_quiet | ~is_clear


class Winograd(Algorithm):
    version = "2"
    transform = True
    multiplies = yields_to_our_kernels = True

    def __init__(self, tile: int) -> None:
        self.name = f"winograd_f{tile}3"
        self._tile = tile
        self._points = (tile + 2) ** 2

    def supports(self, problem: Problem) -> bool:
        return (
            is_forward(problem)
            and problem.device.kind == "cpu"  # cuDNN brings its own
            and problem.dtype in FULL_PRECISION
            and problem.weight.shape[2:] == (3, 3)
            and problem.geometry.stride == problem.geometry.dilation == (1, 1)
            and problem.geometry.groups == 1
            and min(problem.weight.shape[:2]) >= _FEWEST_CHANNELS
        )

    def _tiles(self, problem: Problem) -> tuple[int, int]:
        height, width = problem.output.shape[2:]
        return math.ceil(height / self._tile), math.ceil(width / self._tile)

    def _tile_bytes(self, problem: Problem) -> int:
        return self._points * sum(problem.weight.shape[:2]) * problem.dtype.itemsize

    def _block(self, problem: Problem) -> tuple[int, int]:
        down, across = self._tiles(problem)
        at_once = max(_FEWEST_TILES_AT_ONCE, _BLOCK_BYTES // self._tile_bytes(problem))
        return block_size(problem.input.shape[0], down, at_once // across)

    def packed_bytes(self, problem: Problem) -> int:
        return problem.nbytes(problem.weight) // 9 * self._points

    def workspace_bytes(self, problem: Problem) -> int:
        images, rows = self._block(problem)
        down, across = self._tiles(problem)
        blocks = 2 * images * rows * across * self._tile_bytes(problem)
        canvas = images * (down * self._tile + 2) * (across * self._tile + 2)
        canvas_bytes = canvas * problem.input.shape[1] * problem.dtype.itemsize
        return self.packed_bytes(problem) + blocks + canvas_bytes

    def prepare(self, problem: Problem) -> Runner:
        tile, points = self._tile, self._points
        filters, channels = problem.weight.shape[:2]
        images, _, height, width = problem.output.shape
        down, across = self._tiles(problem)
        images_at_once, rows_at_once = self._block(problem)
        # The Kronecker square transforms both axes in one GEMM.
        into, of_filter, back = (
            torch.from_numpy(np.kron(matrix, matrix)).to(problem.dtype)
            for matrix in transforms(tile)
        )

        def transform_filter(weight: torch.Tensor) -> torch.Tensor:
            """Empty if a filter counts, and so must not be transformed."""
            if redo.counting_units(weight).any():
                return weight.new_empty(0)
            weights = weight.transpose(0, 1).reshape(-1, 9)
            return torch.mm(of_filter, weights.t()).view(points, channels, filters)

        pack = packing.packer(problem, self.name, transform_filter, self.packed_bytes(problem))

        directly = Im2col().prepare(problem)

        def convolve(
            strip: torch.Tensor, packed: torch.Tensor, weight: torch.Tensor
        ) -> torch.Tensor:
            """From rows of the padded image to rows of the output, both as (N, H, W, C)."""
            tiles = strip.unfold(1, tile + 2, tile).unfold(2, tile + 2, tile)
            spectrum = torch.mm(into, tiles.permute(4, 5, 0, 1, 2, 3).reshape(points, -1))
            spectrum = torch.bmm(spectrum.view(points, -1, channels), packed)
            result = torch.mm(back, spectrum.view(points, -1)).view(tile * tile, -1, filters)
            is_doubtful = _doubtful_pixels(result, spectrum.abs_().amax(0))

            def as_image(by_tile: torch.Tensor) -> torch.Tensor:
                split = by_tile.view(tile, tile, *tiles.shape[:3], -1).permute(2, 3, 0, 4, 1, 5)
                return split.reshape(len(strip), -1, across * tile, split.shape[-1])

            image = as_image(result)
            if is_doubtful.any():
                windows = strip.unfold(1, 3, 1).unfold(2, 3, 1)
                redo.sum_directly(image, as_image(is_doubtful)[..., 0], windows, weight)
            return image

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            packed = pack(weight)
            if not packed.numel():
                return directly(input, weight, bias)
            output = layouts.allocate(problem, problem.output)
            for batch in spans(images, images_at_once):
                shape = (batch.stop - batch.start, channels, down * tile + 2, across * tile + 2)
                canvas = TensorSpec.dense(shape, channels_last=True)
                image = padded(input[batch], problem.geometry.padding, canvas).movedim(1, -1)
                for rows in spans(height, rows_at_once * tile):
                    strip = image[:, rows.start : rows.start + rows_at_once * tile + 2]
                    result = convolve(strip, packed, weight)
                    if bias is not None:
                        result += bias
                    result = result[:, : rows.stop - rows.start, :width]
                    output[batch, :, rows] = result.movedim(-1, 1)
            return output

        return run
