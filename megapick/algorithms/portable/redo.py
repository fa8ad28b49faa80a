"""What keeps a transform's results those of the direct sum, up to rounding.

A transform gives each output of a tile the rounding error of the largest, and any NaN, though its
own window may hold only zeros. The outputs that this could spoil are summed again directly.
"""

import torch

from megapick.core.operators.base import PIECE

PARTS = 256  # of one. A filter of whole parts, such as a binomial one, has exact sums.


def is_whole(weight: torch.Tensor) -> torch.Tensor:
    """For each filter."""
    return ((weight * PARTS).frac() == 0).flatten(1).all(1)


def any_filter_counts(weight: torch.Tensor) -> bool:
    """Whether one is whole, or has one magnitude besides zero. Programs test its sums with `==`."""
    taps = weight.abs().flatten(1)
    largest = taps.amax(1, keepdim=True)
    is_uniform = ((taps == largest) | (taps == 0)).all(1)
    return bool(((is_whole(weight) | is_uniform) & (largest[:, 0] > 0)).any())


def sum_directly(
    result: torch.Tensor, is_doubtful: torch.Tensor, windows: torch.Tensor, weight: torch.Tensor
) -> None:
    """The axes of `is_doubtful` lead in `result`, before the filters, and in `windows`."""
    matrix = weight.flatten(1)
    for places in is_doubtful.nonzero().split(max(1, PIECE // matrix.shape[1])):
        index = places.unbind(1)
        result[index] = (windows[index].flatten(1) @ matrix.t()).to(result.dtype)
