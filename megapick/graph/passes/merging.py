"""Making one product of several that share an input, as an attention's three projections do."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from megapick.graph import ir
from megapick.graph.ir import Layer, aten
from megapick.graph.ir.weights import Quantized, Recipe


def siblings(graph: Graph) -> list[list[Node]]:
    groups = defaultdict(list)
    for node, layer in ir.layers(graph):
        if layer.op == "matmul" and len(node.args) == 1 and not layer.precision:
            stored = layer.quantized and layer.quantized.precision
            groups[node.args[0], layer.activation, stored].append(node)
    return [group for group in groups.values() if len(group) > 1]


def pays(group: list[Node]) -> bool:
    """A part of the merged result is not dense, so a layer that reads it would need a copy.

    It is not timed, so that all of a model's programs merge alike, and share their packed weights.
    """
    return not any(
        ir.layer_of(user) and user.args[0] is node for node in group for user in node.users
    )


def merged_layer(group: list[Node]) -> Layer:
    parts = list(map(ir.known_layer, group))
    widths, like = [part.weight.spec.shape[0] for part in parts], parts[0].weight
    bias = next((part.bias for part in parts if part.bias is not None), None)
    if any(part.is_scaled for part in parts):
        bias = torch.cat([part.scale_and_shift() for part in parts], 1).float()
    elif bias is not None:
        pairs = zip(parts, widths, strict=True)
        bias = torch.cat([bias.new_zeros(n) if p.bias is None else p.bias for p, n in pairs])
    stored = [part.quantized for part in parts if part.quantized]
    return replace(
        parts[0],
        weight=like.with_axes([(sum(widths), sum(widths)), like.axes[1]]),
        recipe=Recipe(tuple(one for part in parts for one in part.recipe.parts)),
        bias=bias,
        quantized=Quantized.joined(stored) if stored else None,
    )


def merge(group: list[Node]) -> None:
    first, layer = group[0], merged_layer(group)
    with first.graph.inserting_before(first):
        whole = first.graph.call_function(ir.layer, first.args)
    paths = [ir.info(first).path, *(ir.info(node).path.rpartition(".")[2] for node in group[1:])]
    rows = ir.known_value(first)
    value = rows.with_axes([*rows.axes[:-1], layer.weight.axes[0]])
    ir.set_info(whole, ir.Info(value, key=ir.key_of(first), path=" + ".join(paths), layer=layer))
    start = 0
    for node in group:
        part, width = ir.info(node), ir.known_layer(node).weight.spec.shape[0]
        ir.info(whole).origins += part.origins
        part.layer, part.origins = None, []
        node.target, node.args = aten.narrow.default, (whole, -1, start, width)
        start += width
