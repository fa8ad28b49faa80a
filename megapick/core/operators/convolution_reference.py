"""Convolution in float64, by bands of rows, weight by weight, sharing no candidate's code."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from megapick.core.operators.base import PIECE
from megapick.core.problem import Geometry

Tensor = torch.Tensor

_LARGE_KERNEL = 100
_LEADING = (slice(None),) * 3  # the axes before the spatial ones, once channels are split by group


class _Band(NamedTuple):
    """Views of a few rows of the feature map and of the pixels that they see, split by group."""

    image: Tensor
    features: Tensor
    borders: list[tuple[int, int]]  # the padding around those pixels

    def padded(self) -> Tensor:
        return F.pad(self.image.double(), [pad for pair in self.borders[::-1] for pad in pair])

    def inside(self, padded: Tensor) -> Tensor:
        sizes = zip(self.borders, self.image.shape[3:], strict=True)
        return padded[(*_LEADING, *(slice(pad, pad + size) for (pad, _), size in sizes))]


def gather(
    image: Tensor, filter_: Tensor, sizes: Sequence[int], geometry: Geometry, kept_as: torch.dtype
) -> Tensor:
    """The feature map."""
    features = image.new_empty((len(image), len(filter_), *sizes), dtype=kept_as)
    weights, kernel = _by_group(filter_, 0, geometry), filter_.shape[2:]
    for band in _bands(image, features, kernel, geometry):
        if filter_.shape[1] == 1 and kernel.numel() >= _LARGE_KERNEL:
            band.features.copy_(_gather_by_fft(band, weights, geometry))
            continue
        sums = band.features.new_zeros(band.features.shape, dtype=torch.float64)
        for offset, window in _windows(band.padded(), kernel, sums.shape[3:], geometry):
            _add_product(sums, weights[offset].double(), window)
        band.features.copy_(sums)
    return features


def _gather_by_fft(band: _Band, weights: Tensor, geometry: Geometry) -> Tensor:
    """For a large filter on single channels, where each element would be a pass through memory."""
    padded, sizes = band.padded(), band.features.shape[3:]
    axes, lengths = tuple(range(-len(sizes), 0)), padded.shape[3:]
    dilated = padded.new_zeros((*weights.shape[:2], *_reach(weights.shape[3:], geometry)))
    dilated[tuple(slice(None, None, gap) for gap in (1, 1, *geometry.dilation))] = weights[:, :, 0]
    spectrum = (
        torch.fft.rfftn(padded, lengths, axes) * torch.fft.rfftn(dilated, lengths, axes).conj()
    )
    kept = [slice(0, size * step, step) for size, step in zip(sizes, geometry.stride, strict=True)]
    return torch.fft.irfftn(spectrum, lengths, axes)[(*_LEADING, *kept)]


def scatter(
    features: Tensor,
    filter_: Tensor,
    sizes: Sequence[int],
    geometry: Geometry,
    kept_as: torch.dtype,
) -> Tensor:
    """The image."""
    shape = (len(features), geometry.groups * filter_.shape[1], *sizes)
    image = features.new_zeros(shape, dtype=kept_as)
    weights, kernel = _by_group(filter_, 0, geometry).transpose(1, 2), filter_.shape[2:]
    for band in _bands(image, features, kernel, geometry):
        padded, source = band.padded(), band.features.double()
        for offset, window in _windows(padded, kernel, source.shape[3:], geometry):
            _add_product(window, weights[offset].double(), source)
        band.image.copy_(band.inside(padded))
    return image


def correlate(
    image: Tensor, features: Tensor, sizes: Sequence[int], geometry: Geometry, kept_as: torch.dtype
) -> Tensor:
    """The filter."""
    groups = geometry.groups
    shape = (groups, features.shape[1] // groups, image.shape[1] // groups, *sizes)
    weights = image.new_zeros(shape, dtype=kept_as)
    for band in _bands(image, features, sizes, geometry):
        source = band.features.double()
        for offset, window in _windows(band.padded(), sizes, source.shape[3:], geometry):
            weights[offset] += torch.einsum("ngkp,ngcp->gkc", source.flatten(3), window.flatten(3))
    return weights.flatten(0, 1)


def _add_product(total: Tensor, matrices: Tensor, source: Tensor) -> None:
    """``total[n, g, i] += sum(matrices[g, i, j] * source[n, g, j] for j)``, at every position."""
    if matrices.shape[2] == 1:
        total.addcmul_(matrices.reshape(*matrices.shape, *[1] * (source.dim() - 4)), source)
    else:
        total += torch.einsum("gij,ngj...->ngi...", matrices, source)


def _by_group(tensor: Tensor, axis: int, geometry: Geometry) -> Tensor:
    return tensor.unflatten(axis, (geometry.groups, -1))


def _reach(kernel: Sequence[int], geometry: Geometry) -> list[int]:
    return [gap * (size - 1) + 1 for gap, size in zip(geometry.dilation, kernel, strict=True)]


def _bands(
    image: Tensor, features: Tensor, kernel: Sequence[int], geometry: Geometry
) -> Iterator[_Band]:
    sample = max(image[0].numel(), features[0].numel())
    height, samples = features.shape[2], max(1, PIECE // sample)
    (step, *_), (pad, *pads), (reach, *_) = (
        geometry.stride,
        geometry.padding,
        _reach(kernel, geometry),
    )
    rows = max(1, reach // step, height * PIECE // sample)
    image, features = _by_group(image, 1, geometry), _by_group(features, 1, geometry)
    for first, row in itertools.product(range(0, len(image), samples), range(0, height, rows)):
        own = features[first : first + samples, :, :, row : row + rows]
        top, extent = row * step - pad, (own.shape[3] - 1) * step + reach
        seen = image[first : first + samples, :, :, max(top, 0) : max(top + extent, 0)]
        above = min(max(-top, 0), extent)
        borders = [(above, extent - above - seen.shape[3]), *zip(pads, pads, strict=True)]
        yield _Band(seen, own, borders)


def _windows(
    padded: Tensor, kernel: Sequence[int], sizes: Sequence[int], geometry: Geometry
) -> Iterator[tuple[tuple[slice | int, ...], Tensor]]:
    """The index of each kernel element, with the pixels that it meets."""
    for offset in itertools.product(*map(range, kernel)):
        pixels = [
            slice(at * gap, at * gap + (size - 1) * step + 1, step)
            for at, gap, size, step in zip(
                offset, geometry.dilation, sizes, geometry.stride, strict=True
            )
        ]
        yield (*_LEADING, *offset), padded[(*_LEADING, *pixels)]
