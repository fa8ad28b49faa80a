"""Folding constants, and freeing the graph from the layouts that it was captured with."""

import operator
import re

import torch
from torch.fx import Graph, Node, map_arg

from megapick.graph import ir
from megapick.graph.ir import aten
from megapick.runtime import torch_internals

# They change a layout or an identity, and no value.
_COPIES = frozenset(("alias", "clone", "contiguous", "detach", "lift_fresh_copy"))


def simplify(graph: Graph) -> None:
    for node in graph.nodes:
        ir.info(node).eager_inputs = tuple(map(ir.value_of, node.args[:2]))
    for node in list(graph.nodes):
        if _can_fold(node):
            args, kwargs = map_arg((node.args, node.kwargs), ir.constant_of)
            with graph.inserting_before(node):
                ir.replace(node, ir.add_constant(graph, node.target(*args, **kwargs)))
        elif _changes_nothing(node) and not any(map(reads_strides, node.users)):
            ir.replace(node, node.args[0])
        elif node.target in (aten.view.default, torch_internals.UNSAFE_VIEW):
            node.target = aten.reshape.default  # `view` fails in another layout
        elif node.target is aten.view_as.default:
            node.target = aten.reshape_as.default
    ir.drop_unused(graph)
    for node in graph.nodes:
        ir.info(node).follows_from_sizes = _follows_from_sizes(node)


def reads_strides(node: Node) -> bool:
    """Whether the node's inputs must lie as they did when it was captured."""
    if node.op != "call_function" or node.target in (operator.getitem, ir.layer, ir.attention):
        return False
    name = ir.operator_name(node)
    return (
        not name  # nothing is known of other libraries' operators
        or "strided" in name
        or name.startswith("view_as_complex")
        or node.target is aten.view.dtype
    )


def sources_of_values(node: Node) -> list[Node]:
    """Its inputs, but for a tensor that only lends it a shape or a dtype."""
    name = ir.operator_name(node)
    lender = 1 if name.endswith("_as") else 0 if re.fullmatch("new_.*|.*_like", name) else None
    if lender is None or not ir.value_of(node) or node.args.count(node.args[lender]) > 1:
        return node.all_input_nodes
    return [source for source in node.all_input_nodes if source is not node.args[lender]]


def _changes_nothing(node: Node) -> bool:
    name = ir.operator_name(node)
    if name in ("to", "_to_copy", "type_as") and (value := ir.value_of(node)):
        return value.is_like(ir.value_of(node.args[0]))
    return name in _COPIES


def _is_deterministic(node: Node) -> bool:
    is_known = node.target is operator.getitem or bool(ir.operator_name(node))
    return is_known and not ir.has_tag(node, torch.Tag.nondeterministic_seeded)


def _can_fold(node: Node) -> bool:
    is_check = ir.operator_name(node).startswith("_assert")
    is_fixed = all(map(ir.is_constant, node.all_input_nodes))
    return _is_deterministic(node) and is_fixed and not is_check


def _follows_from_sizes(node: Node) -> bool:
    sources = sources_of_values(node)
    is_fixed = all(ir.is_constant(n) or ir.info(n).follows_from_sizes for n in sources)
    return is_fixed and (_is_deterministic(node) or ir.info(node).number is not None)
