"""What keeps a transform's results those of the direct sum, up to rounding.

A transform gives each output of a tile the rounding error of the largest, and any NaN, though its
own window may hold only zeros. The outputs that this could spoil are summed again directly.
"""

import torch

from megapick.core.operators.base import PIECE

DENOMINATOR = 256  # taps that are multiples of 1/256, as a binomial filter's are, sum exactly


def counting_units(weight: torch.Tensor) -> torch.Tensor:
    """For each filter that counts, what its taps are multiples of. Zero for the others.

    Such a filter has taps of whole 256ths, or of one magnitude. Programs test its sums with `==`.
    """
    taps = weight.abs().flatten(1)
    largest = taps.amax(1)
    is_whole = ((taps * DENOMINATOR).frac() == 0).all(1)
    is_uniform = ((taps == largest[:, None]) | (taps == 0)).all(1)
    return torch.where(is_whole, largest.sign(), largest * is_uniform).nan_to_num(0) / DENOMINATOR


def sum_directly(
    result: torch.Tensor, is_doubtful: torch.Tensor, windows: torch.Tensor, weight: torch.Tensor
) -> None:
    """The axes of `is_doubtful` lead in `result`, before the filters, and in `windows`."""
    matrix = weight.flatten(1)
    for places in is_doubtful.nonzero().split(max(1, PIECE // matrix.shape[1])):
        index = places.unbind(1)
        result[index] = (windows[index].flatten(1) @ matrix.t()).to(result.dtype)
