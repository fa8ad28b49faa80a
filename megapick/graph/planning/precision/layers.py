"""The parts of a graph that can be narrower, under names that all traces of a model share."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.fx import Node

from megapick.algorithms.compiled import library
from megapick.graph import ir
from megapick.graph.ir.weights import NarrowWeight
from megapick.graph.passes import quantization
from megapick.graph.passes.quantization import LayerChoice
from megapick.graph.planning.planner import Planner
from megapick.runtime import packing

# A layer's key is the hash of its weight. Attentions have none, and so are all chosen as one.
ATTENTION = "attention"

Weights = dict[tuple[str, LayerChoice], NarrowWeight]


class Layers:
    def __init__(self, planner: Planner, weights: Weights) -> None:
        """`weights` holds the narrow ones that have been made, for other traces too."""
        self.planner, self._weights = planner, weights
        self.nodes: dict[str, list[Node]] = defaultdict(list)
        for node, layer in ir.layers(planner.wide_graph):
            if key := _key_of(layer):
                self.nodes[key].append(node)
        self.attentions = [
            node
            for node in planner.wide_graph.find_nodes(op="call_function", target=ir.attention)
            if ir.known_value(node).kind == (torch.float32, torch.device("cpu"))
            and library.has("pairs")
        ]

    def layer(self, key: str) -> ir.Layer:
        return ir.known_layer(self.nodes[key][0])

    def weight(self, key: str, choice: LayerChoice) -> NarrowWeight:
        if (key, choice) not in self._weights:
            self._weights[key, choice] = quantization.narrow_weight(self.layer(key), choice)
        return self._weights[key, choice]

    def apply(self, chosen: Mapping[str, LayerChoice | None]) -> None:
        """To the planner's graph."""
        layers = {}
        for key, nodes in self.nodes.items():
            if choice := chosen.get(key):
                weight = self.weight(key, choice)
                for node in nodes:
                    layer = ir.known_layer(node)
                    layers[node] = quantization.narrowed(layer, choice.precision, weight)
        self.planner.set_narrow_layers(layers, self.attentions if chosen.get(ATTENTION) else ())


def _key_of(layer: ir.Layer) -> str | None:
    if layer.weight.location.type != "cpu" or layer.quantized:
        return None
    weight = layer.recipe.make()
    if not all(end.isfinite() for end in weight.aminmax()):
        return None
    kind = repr((layer.params, weight.shape, weight.stride(), weight.dtype))
    return packing.hash_of([weight, torch.tensor(list(kind.encode()))]).hex()
