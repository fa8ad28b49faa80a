"""A layer's weight in a narrower precision, after its input's outliers have been smoothed.

A few channels of a transformer's activations are far larger than the rest, and would take all of a
row's levels. Smoothing makes such a channel smaller, and its weights larger by the same factor.

The weights' rounding errors times the input's mean would shift all pixels alike, which no pooling
averages out. The layer's shift takes that back.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megapick.core.operators import narrow
from megapick.core.problem import Precision
from megapick.graph.ir import Layer
from megapick.graph.ir.weights import NarrowWeight, Part, Recipe, by_channel, by_filter

_PIECE = 1 << 18  # elements of a weight that are worked on at once, so that they stay in cache
_LARGEST_BYTE = 127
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
    if choice.means:
        means.copy_(torch.frombuffer(bytearray.fromhex(choice.means), dtype=torch.bfloat16))
    rounded = _rounded(weight, choice, means)
    return rounded._replace(drift=sums_of_means(rounded.dequantized().sub_(weight), means))


def _rounded(weight: Tensor, choice: LayerChoice, means: Tensor) -> NarrowWeight:
    ones, no_blocks = torch.ones(len(weight), dtype=torch.float32), torch.empty(0, len(weight))
    halvings = [int(digit, 16) for digit in choice.smoothing] or [0] * len(means)
    smoothing = 0.5 ** torch.tensor(halvings, dtype=torch.float32)
    if choice.precision == "bfloat16":
        return NarrowWeight(weight.bfloat16(), ones, torch.ones_like(smoothing), no_blocks, means)
    smoothed = (piece / by_channel(smoothing, weight) for piece in _pieces(weight))
    if choice.precision == "int8":
        values, scale = map(torch.cat, zip(*map(_in_one_block, smoothed), strict=True))
        return NarrowWeight(values, scale, smoothing, no_blocks, means)
    values, blocks = map(torch.cat, zip(*map(_in_blocks, smoothed), strict=True))
    return NarrowWeight(values, ones, smoothing, blocks.t(), means)


def _in_one_block(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes, and a scale for each index of the first axis."""
    scale = weight.abs().flatten(1).amax(1) / _LARGEST_BYTE
    scale.clamp_(min=torch.finfo(torch.float32).tiny)
    return (weight / by_filter(scale, weight)).round_().to(torch.int8), scale


def _in_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    filters, depth = weight.shape
    values, scales = _in_one_block(
        F.pad(weight, (0, -depth % narrow.BLOCK)).reshape(-1, narrow.BLOCK)
    )
    return values.view(filters, -1)[:, :depth], scales.view(filters, -1)


def narrowed(layer: Layer, precision: Precision, weight: NarrowWeight) -> Layer:
    scale, shift = layer.scale_and_shift()
    shift = shift - scale * weight.drift
    scales = narrow.Scales(scale * weight.scale, shift, weight.smoothing, weight.blocks)
    recipe = Recipe((Part(weight.values),))
    return replace(
        layer, recipe=recipe, bias=scales.as_vector(), precision=precision, quantized=None
    )
