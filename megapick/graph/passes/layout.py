"""Which nodes work with channels last: the cheapest split of the graph, conversions included."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from megapick.graph import ir
from megapick.graph.ir import Value
from megapick.graph.ir.symbols import Sizes

# Besides the pointwise operators, these keep the layout of their input.
_KEEPING_LAYOUT = (
    "adaptive_avg_pool",
    "avg_pool",
    "batch_norm",
    "cat",
    "constant_pad_nd",
    "group_norm",
    "hardswish",
    "leaky_relu",
    "max_pool",
    "pad",
    "pixel_shuffle",
    "prelu",
    "upsample_",
)


def images(graph: Graph) -> list[Node]:
    """The nodes that can work in either layout: convolutions, and what passes their layout on."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if layer := ir.layer_of(node):
            is_image = layer.has_layouts
        else:
            is_image = _keeps_layout(node) and any(source in found for source in image_inputs(node))
        are_known = (ir.value_of(n) or ir.info(n).number is not None for n in node.all_input_nodes)
        if is_image and all(are_known):
            found[node] = None
    return list(found)


def _keeps_layout(node: Node) -> bool:
    is_listed = ir.operator_name(node).startswith(_KEEPING_LAYOUT)
    return is_listed or ir.has_tag(node, torch.Tag.pointwise)


def is_stem_conv(node: Node) -> bool:
    """Whether it is a first layer, which can read a few planes as fast as a copy of them could."""
    source = node.all_input_nodes[0]
    value = ir.known_value(source)
    is_image = (
        source.op == "placeholder" and value.spec.is_contiguous and value.spec.shape[1:2] <= (4,)
    )
    return is_image and ir.layer_of(node) is not None and value.location.type == "cpu"


def image_inputs(node: Node) -> Iterator[Node]:
    """The inputs that have to be in the node's layout."""
    own = ir.value_of(node)
    for source in node.all_input_nodes:
        value = ir.value_of(source)
        if own and value and len(value.spec.shape) == len(own.spec.shape):
            yield source


def needs_eager_layout(node: Node, sizes: Sizes) -> bool:
    """Whether one of torch's operators might give other values in another layout.

    oneDNN has faults that eager's layout does not meet. And where an upsampled size has been
    rounded, torch's kernels for the two layouts pick different pixels.
    """
    if "upsample_" not in ir.operator_name(node):
        return ir.is_convolution(node)
    given = ir.arguments(node)
    scales = given.get("scale_factors") or [given[n] for n in given if n.startswith("scales")]
    before, after = ir.value_of(node.args[0]), ir.value_of(node)
    if before is None or after is None or any(isinstance(scale, Node) for scale in scales):
        return True
    axes = zip(scales, sizes[before.sizes][2:], sizes[after.sizes][2:], strict=False)
    return any(scale and old * scale != new for scale, old, new in axes)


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
        for source in image_inputs(node):
            value = ir.known_value(source)
            is_fixed = ir.is_constant(source) or ir.info(source).follows_from_sizes
            if not is_fixed and not is_stem_conv(node):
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
