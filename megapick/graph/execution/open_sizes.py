"""The sizes that a schedule leaves open, so that a new length of a KV cache is no new shape.

A step of generation appends a row to its cache, and attends to all of it. Those nodes, and any
that make a mask for them, are open: they take their sizes in each call. The rest is scheduled once.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from megapick.graph import ir
from megapick.graph.ir import Trait
from megapick.graph.ir.symbols import Size, Symbols, names_in


class Append(NamedTuple):
    """A `cat` of a cache and its new rows."""

    axis: int
    keeps_room: bool  # or else the model returns it, and it lies as in eager


class OpenSizes:
    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        self.appends = _appends(graph)
        self.nodes: set[Node] = set()
        self.varying: set[Node] = set()  # whose sizes, strides or number differ from call to call
        self._closed = _closed_symbols(graph, symbols, self.appends)
        if self.appends:
            self._find_nodes(graph)
        if not all(map(_can_be_open, self.nodes)):
            self.appends, self.nodes, self.varying = {}, set(), set()
            self._closed = _all_symbols(symbols)
        if self.nodes:
            self._unmark_constants(graph)
        self._note_inputs(graph, symbols)

    def _unmark_constants(self, graph: Graph) -> None:
        """What follows from an open size is no constant of a schedule."""
        for node in graph.nodes:
            sources = ir.sources_of_values(node)
            is_fixed = all(ir.is_constant(n) or ir.info(n).follows_from_sizes for n in sources)
            ir.info(node).follows_from_sizes &= is_fixed and node not in self.nodes

    def _is_open(self, sizes: Iterable[Size]) -> bool:
        return not self._closed.issuperset(_symbols_in(sizes))

    def _find_nodes(self, graph: Graph) -> None:
        varying = self.varying
        for node in graph.nodes:
            info, value = ir.info(node), ir.value_of(node)
            if info.size is not None:
                varies = self._is_open([info.size])
            else:
                inherits = (value is None or is_view(node)) and not varying.isdisjoint(
                    node.all_input_nodes
                )
                varies = (
                    node in self.appends or inherits or self._is_open(value.sizes if value else ())
                )
            if node.op == "output":
                # An output that is a view needs eager's strides, so then no size stays open.
                if any(output.view for output in info.outputs):
                    self.nodes.add(node)
            elif varies or not varying.isdisjoint(node.all_input_nodes):
                self.nodes.add(node)
            if varies:
                varying.add(node)

    def _note_inputs(self, graph: Graph, symbols: Symbols) -> None:
        self._whole: list[int] = []  # the inputs that have no open size
        axes: dict[Size, tuple[int, int]] = {}  # where the others give a closed one
        inputs = zip(graph.find_nodes(op="placeholder"), symbols.inputs, strict=True)
        for place, (node, expressions) in enumerate(inputs):
            value = ir.value_of(node)
            sizes = value.sizes if value else expressions
            if not self._is_open(sizes):
                self._whole.append(place)
            elif value:
                axes |= {
                    size: (place, axis) for axis, size in enumerate(sizes) if size in self._closed
                }
        self._axes = list(axes.values())

    def key(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Equal for the inputs that one schedule serves."""
        whole = (inputs[place] for place in self._whole)
        return (
            *[(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in whole],
            *[inputs[place].shape[axis] for place, axis in self._axes],
        )


def is_view(node: Node) -> bool:
    """Whether it is one at every size; `reshape` and `to` may copy."""
    may_copy = ir.has(node, Trait.RESHAPE) or ir.has(node, Trait.CAST) or ir.has(node, Trait.COPY)
    return bool(ir.operator_name(node)) and node.target.is_view and not may_copy  # type: ignore[union-attr]


def _appends(graph: Graph) -> dict[Node, Append]:
    of_layers, found = _symbols_of_layers(graph), {}
    for node in graph.find_nodes(op="call_function", target=ir.aten.cat.default):
        parts: Any = node.args[0]
        whole, *values = map(ir.value_of, (node, *parts))
        if whole is None or len(values) != 2 or not all(values) or len(whole.sizes) < 3:
            continue
        old, new = map(ir.known_value, parts)
        axis = ir.arguments(node)["dim"] % len(whole.sizes)
        is_convolved = any((one := ir.layer_of(n)) and one.op == "conv" for n in node.users)
        is_alike = old.kind == new.kind == whole.kind and len(new.sizes) == len(whole.sizes)
        if not is_alike or is_convolved or axis in (0, len(whole.sizes) - 1):
            continue
        if old.sizes == (0,):  # as a cache begins
            found[node] = Append(axis, keeps_room=True)
        elif parts[0].op == "placeholder":
            length, is_replaced = set(names_in(old.sizes[axis])), ir.info(parts[0]).is_replaced
            is_growing = is_replaced or (length and length.isdisjoint(of_layers))
            if is_growing and length.isdisjoint(_symbols_in(new.sizes)):
                found[node] = Append(axis, keeps_room=is_replaced)
    return found


def _closed_symbols(graph: Graph, symbols: Symbols, appends: dict[Node, Append]) -> set[str]:
    """The batch, the new rows and whatever else the layers depend on, but for a cache's length."""
    lengths: list[Size] = []
    of_new_rows: list[Size] = []
    for node, append in appends.items():
        old, new = map(ir.known_value, node.args[0])  # type: ignore[arg-type]
        lengths += old.sizes[append.axis : append.axis + 1]
        of_new_rows += new.sizes
    if not lengths:
        return _all_symbols(symbols)
    return (_symbols_of_layers(graph) - _symbols_in(lengths)) | _symbols_in(of_new_rows)


def _can_be_open(node: Node) -> bool:
    """Not one whose inputs must lie as in the trace."""
    is_image = ir.has(node, Trait.CONVOLUTION) or ir.has(node, Trait.UPSAMPLING)
    return node.op != "output" and not (is_image or ir.reads_strides(node))


def _symbols_in(sizes: Iterable[Size]) -> set[str]:
    return {name for size in sizes for name in names_in(size)}


def _all_symbols(symbols: Symbols) -> set[str]:
    return _symbols_in(size for sizes in symbols.inputs for size in sizes)


def _symbols_of_layers(graph: Graph) -> set[str]:
    nodes = (one for node, _ in ir.layers(graph) for one in (node, node.args[0]))
    return _symbols_in(size for node in nodes for size in ir.known_value(node).sizes)
