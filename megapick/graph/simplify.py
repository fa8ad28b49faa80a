"""Folding constants, and freeing the graph from the layouts that it was captured with."""

import operator

import torch
from torch.fx import Graph, Node, map_arg

from megapick.graph import ir
from megapick.graph.ir import aten
from megapick.runtime import torch_internals

# They change a layout or an identity, and no value.
_COPIES = frozenset(("alias", "clone", "contiguous", "detach", "lift_fresh_copy"))


def simplify(graph: Graph) -> None:
    for node in list(graph.nodes):
        if _can_fold(node):
            args, kwargs = map_arg((node.args, node.kwargs), ir.constant_of)
            with graph.inserting_before(node):
                ir.replace(node, ir.add_constant(graph, node.target(*args, **kwargs)))
        elif ir.operator_name(node) in _COPIES and not any(map(reads_strides, node.users)):
            ir.replace(node, node.args[0])
        elif node.target in (aten.view.default, torch_internals.UNSAFE_VIEW):
            node.target = aten.reshape.default  # `view` fails in another layout
        elif node.target is aten.view_as.default:
            node.target = aten.reshape_as.default
    ir.drop_unused(graph)


def reads_strides(node: Node) -> bool:
    """Whether the node's inputs must lie as they did when it was captured."""
    if node.op != "call_function" or node.target is operator.getitem or ir.layer_of(node):
        return False
    name = ir.operator_name(node)
    return (
        not name  # nothing is known of other libraries' operators
        or "strided" in name
        or name.startswith("view_as_complex")
        or node.target is aten.view.dtype
    )


def _can_fold(node: Node) -> bool:
    name = ir.operator_name(node)
    return (
        (node.target is operator.getitem or bool(name and not name.startswith("_assert")))
        and not ir.has_tag(node, torch.Tag.nondeterministic_seeded)
        and all(map(ir.is_constant, node.all_input_nodes))
    )
