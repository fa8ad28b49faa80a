"""How a layer's weight is made from the model's tensors."""

from typing import NamedTuple

import torch


class Part(NamedTuple):
    source: torch.Tensor
    # Each with the shape that the source is given for it: one factor for each output channel.
    scales: tuple[tuple[torch.Tensor, tuple[int, ...]], ...] = ()

    def make(self) -> torch.Tensor:
        weight = self.source
        for factors, by_channel in self.scales:
            weight = (weight.reshape(by_channel) * factors).to(weight.dtype).reshape(weight.shape)
        return weight


class Recipe(NamedTuple):
    """A folded or merged weight is made only to be packed, and so takes no memory of its own."""

    parts: tuple[Part, ...]  # one after the other along the first axis

    def make(self) -> torch.Tensor:
        parts = [part.make() for part in self.parts]
        return torch.cat(parts) if parts[1:] else parts[0]

    def scaled(self, factors: torch.Tensor, by_channel: tuple[int, ...]) -> "Recipe":
        (part,) = self.parts
        return Recipe((Part(part.source, (*part.scales, (factors, by_channel))),))
