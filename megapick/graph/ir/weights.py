"""How a layer's weight is made from the model's tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megapick.core.operators import narrow
from megapick.core.problem import Precision


class Part(NamedTuple):
    source: torch.Tensor
    # Each with the shape that the source is given for it: one factor for each output channel.
    scales: tuple[tuple[torch.Tensor, tuple[int, ...]], ...] = ()

    def make(self) -> torch.Tensor:
        weight = self.source
        for factors, shape in self.scales:
            weight = (weight.reshape(shape) * factors).to(weight.dtype).reshape(weight.shape)
        return weight


class Recipe(NamedTuple):
    """A folded or merged weight is made only to be packed, and so takes no memory of its own."""

    parts: tuple[Part, ...]  # one after the other along the first axis

    def make(self) -> torch.Tensor:
        parts = [part.make() for part in self.parts]
        return torch.cat(parts) if parts[1:] else parts[0]

    def scaled(self, factors: torch.Tensor, shape: tuple[int, ...]) -> "Recipe":
        (part,) = self.parts
        return Recipe((Part(part.source, (*part.scales, (factors, shape))),))


class NarrowWeight(NamedTuple):
    values: Tensor
    scale: Tensor  # these three as in `narrow.Scales`
    smoothing: Tensor
    blocks: Tensor
    means: Tensor  # of the input, on which its rounding errors cancel

    def dequantized(self) -> Tensor:
        """The float32 weight that it stands for."""
        weight = narrow.dequantized(self.values, self.blocks).mul_(
            by_filter(self.scale, self.values)
        )
        is_grouped = len(self.smoothing) != weight.shape[1]  # and so not smoothed
        return (
            weight if is_grouped else weight.mul_(narrow.by_channel(self.smoothing, weight.dim()))
        )


def by_filter(vector: Tensor, weight: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (weight.dim() - 1))


class Quantized(NamedTuple):
    """How the model itself stores a weight."""

    precision: Precision
    weight: NarrowWeight

    @classmethod
    def joined(cls, parts: Sequence["Quantized"]) -> "Quantized":
        """One after the other along the filters."""
        weights = [part.weight for part in parts]
        whole = weights[0]._replace(
            values=torch.cat([one.values for one in weights]),
            scale=torch.cat([one.scale for one in weights]),
            blocks=torch.cat([one.blocks for one in weights], 1),
        )
        return cls(parts[0].precision, whole)


def _dequantize(
    values: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype, rounds_input: bool
) -> Tensor:
    """Each scale serves an equal block. `rounds_input` only tells the passes what the model did."""
    down, across = scales.shape
    blocks = values.reshape(down, len(values) // down, across, -1).float()
    if zeros is not None:
        blocks = blocks - zeros.view(down, 1, across, 1)
    return (blocks * scales.view(down, 1, across, 1)).view(values.shape).to(dtype)


_library = torch.library.Library("megapick", "FRAGMENT")
_library.define(
    "dequantize(Tensor values, Tensor scales, Tensor? zeros, ScalarType dtype, bool rounds_input)"
    " -> Tensor"
)
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
DEQUANTIZE = torch.ops.megapick.dequantize.default
