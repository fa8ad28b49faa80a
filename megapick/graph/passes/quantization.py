"""A layer's weight in a narrower precision, after its input's outliers have been smoothed.

A few channels of a transformer's activations are far larger than the rest, and would take all of a
row's levels. Smoothing makes such a channel smaller, and its weights larger by the same factor.

The weights' rounding errors times the input's mean would shift all pixels alike, which no pooling
averages out. So a few weights are rounded the other way, until that drift is gone. A correction of
the bias would do the same on the calibration, but would drown an input that is far smaller.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megapick.core.operators import narrow
from megapick.core.problem import Precision
from megapick.graph.ir import Layer
from megapick.graph.ir.weights import NarrowWeight, Part, Recipe, by_filter

_PIECE = 1 << 18  # elements of a weight that are worked on at once, so that they stay in cache
_LARGEST_BYTE = 127
_TRIES_AGAINST_DRIFT = 2
_MOST_HALVINGS = 15  # one hexadecimal digit


class LayerChoice(NamedTuple):
    precision: Precision
    # In hexadecimal, for each input channel. Both may be empty.
    smoothing: str = ""  # how often it is halved, which rounds nothing
    means: str = ""  # as bfloat16


def _pieces(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(math.ceil(_PIECE / weight[0].numel()))


def smoothing_for(weight: Tensor, of_input: Tensor) -> str:
    """Splits the spread between the two evenly, as SmoothQuant does. `of_input` by channel."""
    of_weight = torch.zeros_like(of_input)
    for piece in _pieces(weight):
        sizes = piece.abs().reshape(*piece.shape[:2], -1).amax(2).float()
        shares = (sizes / sizes.amax(1, keepdim=True)).nan_to_num_(0)  # each filter has a scale
        torch.maximum(of_weight, shares.amax(0), out=of_weight)
    # A channel that was quiet in the calibration may not be so later.
    ratios = of_input.clamp(min=of_input.median()) / of_weight.clamp(min=of_weight.median() / 4)
    octaves = ratios.log2() / 2
    if not octaves.isfinite().all():
        return ""
    halvings = (octaves - octaves.median()).round()
    halvings = (halvings - halvings.min()).clamp(max=_MOST_HALVINGS)
    return "".join(f"{count:x}" for count in halvings.int().tolist())


def means_as_text(means: Tensor) -> str:
    return means.bfloat16().view(torch.uint8).numpy().tobytes().hex()


def sums_of_means(weight: Tensor, means: Tensor) -> Tensor:
    """Each filter's, on an input that has these in every pixel."""
    groups = len(means) // weight.shape[1]
    summed = weight.flatten(2).sum(2) if weight.dim() > 2 else weight
    return (summed.unflatten(0, (groups, -1)) @ means.view(groups, -1, 1)).flatten()


def narrow_weight(layer: Layer, choice: LayerChoice) -> NarrowWeight:
    weight = layer.recipe.make()
    means = torch.zeros(weight.shape[1] * getattr(layer.params, "groups", 1), dtype=torch.float32)
    if choice.means and len(means) == weight.shape[1]:
        means.copy_(torch.frombuffer(bytearray.fromhex(choice.means), dtype=torch.bfloat16))
    halvings = [int(digit, 16) for digit in choice.smoothing] or [0] * len(means)
    smoothing = 0.5 ** torch.tensor(halvings, dtype=torch.float32)
    own, own_means = (
        narrow.by_channel(one[: weight.shape[1]], weight.dim())
        for one in (smoothing, means * smoothing)
    )
    rounding = {"bfloat16": _in_bfloat16, "int8": _by_filters}.get(choice.precision, _by_blocks)
    parts = (rounding((piece / own).contiguous(), own_means) for piece in _pieces(weight))
    values, scale, blocks = map(torch.cat, zip(*parts, strict=True))
    return NarrowWeight(values, scale, smoothing, blocks.t(), means)


# Each of the next three gives the narrow values, each filter's scale, and its blocks' scales.


def _in_bfloat16(weight: Tensor, means: Tensor) -> tuple[Tensor, ...]:
    values = _without_drift(weight, means, lambda one: one.bfloat16().float()).bfloat16()
    return values, weight.new_ones(len(weight)), weight.new_empty(len(weight), 0)


def _by_filters(weight: Tensor, means: Tensor) -> tuple[Tensor, ...]:
    scale = _scales(weight.flatten(1))
    return _bytes(weight, by_filter(scale, weight), means), scale, weight.new_empty(len(weight), 0)


def _by_blocks(weight: Tensor, means: Tensor) -> tuple[Tensor, ...]:
    filters, depth = weight.shape
    blocks = _scales(F.pad(weight, (0, -depth % narrow.BLOCK)).view(filters, -1, narrow.BLOCK))
    steps = blocks.repeat_interleave(narrow.BLOCK, 1)[:, :depth]
    return _bytes(weight, steps, means), weight.new_ones(filters), blocks


def _scales(blocks: Tensor) -> Tensor:
    return (blocks.abs().amax(-1) / _LARGEST_BYTE).clamp_(min=torch.finfo(torch.float32).tiny)


def _bytes(weight: Tensor, steps: Tensor, means: Tensor) -> Tensor:
    def nearest(values: Tensor) -> Tensor:
        return (values / steps).round_().clamp_(-_LARGEST_BYTE, _LARGEST_BYTE).mul_(steps)

    return _without_drift(weight, means, nearest).div_(steps).round_().to(torch.int8)


def _without_drift(weight: Tensor, means: Tensor, nearest: Callable[[Tensor], Tensor]) -> Tensor:
    """Rounds a weight that has been moved, along the means, by the drift of the try before."""
    means = means.expand(weight.shape[1:]).flatten()
    best, moved = nearest(weight), weight
    drift = least = (best - weight).flatten(1) @ means
    for _ in range(_TRIES_AGAINST_DRIFT if 0 < (size := float(means @ means)) < math.inf else 0):
        moved = torch.addr(moved.flatten(1), drift, means, alpha=-1 / size).view(weight.shape)
        rounded = nearest(moved)
        drift = (rounded - weight).flatten(1) @ means
        is_better = drift.abs() < least.abs()
        best, least = (
            rounded.where(by_filter(is_better, weight), best),
            drift.where(is_better, least),
        )
    return best


def narrowed(layer: Layer, precision: Precision, weight: NarrowWeight) -> Layer:
    scale, shift = layer.scale_and_shift()
    scales = narrow.Scales(scale * weight.scale, shift, weight.smoothing, weight.blocks)
    recipe = Recipe((Part(weight.values),))
    return replace(
        layer, recipe=recipe, bias=scales.as_vector(), precision=precision, quantized=None
    )
