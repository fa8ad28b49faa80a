"""Making one product of several that share an input, as an attention's three projections do."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from megapick.graph import ir
from megapick.graph.ir import Layer, aten


def siblings(graph: Graph) -> list[list[Node]]:
    groups = defaultdict(list)
    for node, layer in ir.layers(graph):
        if layer.op == "matmul" and len(node.args) == 1:
            groups[node.args[0], layer.activation].append(node)
    return [group for group in groups.values() if len(group) > 1]


def merged_layer(group: list[Node]) -> Layer:
    parts = list(map(ir.known_layer, group))
    biases = [p.weight.new_zeros(len(p.weight)) if p.bias is None else p.bias for p in parts]
    bias = torch.cat(biases) if any(part.bias is not None for part in parts) else None
    return replace(parts[0], weight=torch.cat([part.weight for part in parts]), bias=bias)


def merge(group: list[Node]) -> None:
    first, layer = group[0], merged_layer(group)
    with first.graph.inserting_before(first):
        whole = first.graph.call_function(ir.layer, first.args)
    paths = [ir.info(first).path, *(ir.info(node).path.rpartition(".")[2] for node in group[1:])]
    ir.set_info(whole, ir.Info(key=ir.key_of(first), path=" + ".join(paths), layer=layer))
    start = 0
    for node in group:
        part, width = ir.info(node), len(ir.known_layer(node).weight)
        ir.info(whole).origins += part.origins
        part.layer, part.origins = None, []
        node.target, node.args = aten.narrow.default, (whole, -1, start, width)
        start += width
