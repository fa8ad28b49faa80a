"""What each input channel of a layer holds on the calibration: its size and its mean."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from megapick.graph.ir.symbols import Symbols
from megapick.graph.planning.precision.interpreter import by_pixels, run, sums_of


class Channels(NamedTuple):
    """Sums over the pixels of a layer's input, without the values that are not finite."""

    fourth_powers: Tensor  # of each value's share of its pixel's largest
    sums: Tensor
    squares: Tensor
    pixels: int

    def and_(self, other: "Channels") -> "Channels":
        return Channels(*map(operator.add, self, other))

    @property
    def sizes(self) -> Tensor:
        """Between the RMS and the largest, which would follow a single pixel."""
        return (self.fourth_powers / self.pixels) ** 0.25

    @property
    def means(self) -> Tensor:
        """Shrunk by their uncertainty, since one huge token can make up all of such a mean."""
        means = self.sums / self.pixels
        uncertainty = self.squares / self.pixels**2
        return (means * (1 - uncertainty / means.square()).clamp(min=0)).nan_to_num(0, 0, 0)


def measure(
    graph: Graph, symbols: Symbols, samples: Sequence[Sequence[Any]]
) -> dict[Node, Channels]:
    found: dict[Node, Channels] = {}

    def note(node: Node, input: Tensor, weight: Tensor) -> Tensor:
        if input.numel():
            pixels = by_pixels(node, input).nan_to_num(0, 0, 0)
            shares = (pixels / pixels.abs().amax(1, keepdim=True)).nan_to_num_(0)
            sums = shares.square_().square_().sum(0), pixels.sum(0), pixels.square_().sum(0)
            own = Channels(*sums, len(pixels))
            found[node] = found[node].and_(own) if node in found else own
        return sums_of(node, input, weight)

    for inputs in samples:
        run(graph, symbols, inputs, note)
    return found
