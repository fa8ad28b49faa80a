"""Folding constants, and freeing the graph from the layouts that it was captured with."""

import sys
from typing import Any

from torch.fx import Graph, Node, map_arg

from megapick.graph import ir
from megapick.graph.ir import Trait, aten
from megapick.runtime import torch_internals


def simplify(graph: Graph) -> None:
    for node in graph.nodes:
        ir.info(node).eager_inputs = tuple(map(ir.value_of, node.args[:2]))
    for node in list(graph.nodes):
        if _can_fold(node):
            args, kwargs = map_arg((node.args, node.kwargs), ir.constant_of)
            with graph.inserting_before(node):
                ir.replace(node, ir.add_constant(graph, node.target(*args, **kwargs)))
        elif _changes_nothing(node) and not any(map(ir.reads_strides, node.users)):
            ir.replace(node, node.args[0])
        elif node.target in (aten.view.default, torch_internals.UNSAFE_VIEW):
            node.target = aten.reshape.default  # `view` fails in another layout
        elif node.target is aten.view_as.default:
            node.target = aten.reshape_as.default
        elif node.target is aten.cat.default and ir.value_of(node):
            _drop_empty_slices(node)
    ir.drop_unused(graph)
    ir.note_what_follows_from_sizes(graph)


def _changes_nothing(node: Node) -> bool:
    if ir.has(node, Trait.CAST) and (value := ir.value_of(node)):
        return value.is_like(ir.value_of(node.args[0]))
    if node.target is aten.slice.Tensor:  # as `x[:]` leaves
        return node.args[2:] == (0, sys.maxsize) and not node.kwargs
    return ir.has(node, Trait.COPY)


def _drop_empty_slices(cat: Node) -> None:
    """Such as the part of a head that rotary positions leave alone, where they turn all of it."""

    def is_empty(part: Any) -> bool:
        value, is_slice = ir.value_of(part), ir.operator_name(part) == "slice"
        return bool(
            is_slice
            and value
            and 0 in value.sizes
            and len(value.sizes) > 1
            and value.kind == ir.known_value(cat).kind
        )

    parts: Any = cat.args[0]
    if kept := [part for part in parts if not is_empty(part)]:
        cat.update_arg(0, kept)


def _can_fold(node: Node) -> bool:
    is_check = ir.operator_name(node).startswith("_assert")
    is_fixed = all(map(ir.is_constant, node.all_input_nodes))
    return ir.is_deterministic(node) and is_fixed and not is_check
