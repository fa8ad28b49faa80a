"""Which nodes work with channels last: the cheapest split of the graph, conversions included."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from megapick.graph import ir
from megapick.graph.ir import Trait, Value


def images(graph: Graph) -> list[Node]:
    """The nodes that can work in either layout: convolutions, and what passes their layout on."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if layer := ir.layer_of(node):
            is_image = layer.has_layouts
        else:
            is_image = ir.has(node, Trait.KEEPS_LAYOUT) and any(
                source in found for source in ir.image_inputs(node)
            )
        are_known = (ir.value_of(n) or ir.info(n).number is not None for n in node.all_input_nodes)
        if is_image and all(are_known):
            found[node] = None
    return list(found)


def cheapest_layouts(
    graph: Graph,
    seconds_of: Callable[[Node, bool], float],
    seconds_to_convert: Callable[[Value], float],
) -> set[str]:
    """The keys of the nodes that take channels last.

    With two layouts this is a minimum cut, so the answer is exact for the times given.
    """
    import networkx

    network = networkx.DiGraph()
    network.add_nodes_from([True, False])  # the two layouts: is it channels last?

    def charge(last: Node | bool, first: Node | bool, seconds: float) -> None:
        """Paid if the one has its channels last and the other has them first."""
        before = network.get_edge_data(last, first, {"capacity": 0})["capacity"]
        # In whole nanoseconds, since the algorithm is not exact in floating point.
        network.add_edge(last, first, capacity=before + round(seconds * 1e9))

    def charge_if_unlike(one: Node | bool, other: Node | bool, value: Value) -> None:
        if not value.dense().is_channels_last:
            charge(one, other, seconds_to_convert(value))
            charge(other, one, seconds_to_convert(value))

    free = dict.fromkeys(images(graph))
    for node in free:
        charge(node, False, seconds_of(node, True))
        charge(True, node, seconds_of(node, False))
        for source in ir.image_inputs(node):
            value = ir.known_value(source)
            is_fixed = ir.is_constant(source) or ir.info(source).follows_from_sizes
            if not is_fixed and not ir.is_stem_conv(node):
                side = source if source in free else value.spec.is_channels_last
                charge_if_unlike(side, node, value)
        for user in node.users:
            if user not in free:
                charge_if_unlike(node, _wants_channels_last(user, node), ir.known_value(node))
    _, (with_last, _) = networkx.minimum_cut(network, True, False)
    return {ir.key_of(node) for node in free if node in with_last}


def _wants_channels_last(user: Node, source: Node) -> bool:
    if ir.operator_name(user) == "permute":
        order: Any = user.args[1]
        return order[-1] % len(order) == 1
    if ir.operator_name(user) == "transpose":
        rank = len(ir.known_value(source).sizes)
        return {axis % rank for axis in user.args[1:]} == {1, rank - 1}  # type: ignore[operator]
    return ir.known_value(source).spec.is_channels_last
