"""The passes' view of a `torch.fx` graph, in which no node changes another's value."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from megapick.core.problem import Geometry, MatmulParams, Op, TensorSpec
from megapick.runtime import torch_internals
from megapick.runtime.prepared import Choice, PreparedCall
from megapick.runtime.torch_internals import pytree

aten = torch.ops.aten


class Value(NamedTuple):
    """A node's tensor as it was captured."""

    spec: TensorSpec
    dtype: torch.dtype
    location: torch.device

    @classmethod
    def of(cls, tensor: object) -> "Value | None":
        """None for anything but a dense tensor whose shape is known beforehand."""
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            return None
        if tensor.is_nested or any(type(n) is not int for n in (*tensor.shape, *tensor.stride())):
            return None
        return cls(TensorSpec(tuple(tensor.shape), tensor.stride()), tensor.dtype, tensor.device)

    def dense(self, channels_last: bool = False) -> TensorSpec:
        return TensorSpec.dense(self.spec.shape, channels_last)


class Output(NamedTuple):
    name: str  # as captured, since `y` and `y.clone()` may become one node
    value: Value | None = None  # in a real call, whose strides export's fake tensors may not have


@dataclass
class Layer:
    """A convolution or product with fixed weights. Its node takes an input and any residual."""

    op: Op
    params: Geometry | MatmulParams
    weight: torch.Tensor
    bias: torch.Tensor | None
    activation: str | None = None

    @property
    def channel_axis(self) -> int:
        return 1 if self.op == "conv" else -1

    @property
    def has_layouts(self) -> bool:
        return self.weight.dim() > 3


@dataclass(slots=True)
class Info:
    """All that is known of a node, besides its operator and arguments."""

    # From the capture on:
    value: Value | None = None
    constant: Any = None
    key: str | None = None  # what a plan calls this node and its copies, if not its name
    path: str = ""  # of the module that made it
    origins: list[str] = field(default_factory=list)  # the captured nodes whose work it does
    outputs: list[Output] = field(default_factory=list)  # of the output node
    # From its recognition until its assembly:
    layer: Layer | None = None
    # From the assembly on:
    choice: Choice | None = None  # of a layer
    c_call: PreparedCall | None = None  # if it is a C function, whose result lies in the arena
    replaces: str | None = None  # the operator that a C function between the layers stands for
    owners: set[Node] = field(default_factory=set)  # whose memory it shares, its own included
    overwrites_residual: bool = False
    is_copy: bool = False


def info(node: Node) -> Info:
    if "megapick" not in node.meta:
        node.meta["megapick"] = Info()
    return node.meta["megapick"]


def set_info(node: Node, new: Info) -> Node:
    """In place of all its metadata, which may hold fake tensors."""
    node.meta = {"megapick": new}
    return node


def make_c_call(node: Node, call: PreparedCall) -> None:
    node.target = info(node).c_call = call


def c_call_of(node: Node) -> PreparedCall:
    call = info(node).c_call
    assert call is not None
    return call


def layer(*operands: torch.Tensor) -> torch.Tensor:
    """The target of a layer's node, until a program puts an algorithm in its place."""
    raise TypeError("a layer has no algorithm until a program is built")


def layer_of(node: Node) -> Layer | None:
    return info(node).layer


def known_layer(node: Node) -> Layer:
    found = layer_of(node)
    assert found is not None
    return found


def layers(graph: Graph) -> list[tuple[Node, Layer]]:
    return [(node, found) for node in graph.nodes if (found := layer_of(node))]


def value_of(node: object) -> Value | None:
    return info(node).value if isinstance(node, Node) else None


def known_value(node: object) -> Value:
    value = value_of(node)
    assert value is not None
    return value


def is_constant(node: object) -> bool:
    return isinstance(node, Node) and node.op == "get_attr"


def constant_of(argument: object) -> Any:
    """The value of a constant's node. Any other argument is its own value."""
    return (
        info(argument).constant
        if isinstance(argument, Node) and is_constant(argument)
        else argument
    )


def add_constant(graph: Graph, value: object) -> Node:
    return set_info(graph.create_node("get_attr", "constant"), Info(Value.of(value), value))


def operator_name(node: Node) -> str:
    """Such as ``conv2d``, for any overload. Empty for whatever is not one of ATen's operators."""
    target = node.target
    is_aten = isinstance(target, torch_internals.OpOverload) and target.namespace == "aten"
    return target.overloadpacket.__name__ if is_aten else ""  # type: ignore[union-attr]


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def arguments(node: Node) -> dict[str, Any]:
    """The arguments of one of ATen's operators by name, defaults included."""
    declared = torch_internals.schema_of(node.target).arguments
    given = dict(zip((argument.name for argument in declared), node.args, strict=False))
    return {argument.name: argument.default_value for argument in declared} | given | node.kwargs


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def replace(node: Node, by: Node) -> None:
    info(by).origins += info(node).origins
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


def draws_random_numbers(graph: Graph) -> bool:
    return any(
        has_tag(node, torch.Tag.nondeterministic_seeded)
        and not (operator_name(node) and arguments(node).get("dropout_p") == 0)
        for node in graph.nodes
    )


def drop_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and (is_constant(node) or not node.is_impure()):
            graph.erase_node(node)
            node.meta.clear()  # it may hold a weight


def drop_constants_unused(graph: Graph) -> None:
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
            node.meta.clear()


def copy_of(graph: Graph) -> Graph:
    """With the same names. Layers and constants are shared."""
    copy = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copies[node] = copy.node_copy(node, copies.__getitem__)
        own = dataclasses.replace(info(node), origins=list(info(node).origins), key=key_of(node))
        set_info(copies[node], own)
    return copy


def key_of(node: Node) -> str:
    return info(node).key or node.name


def storages(value: Any) -> set[int]:
    tensors = [value] if isinstance(value, torch.Tensor) else pytree.tree_leaves(value)
    return {torch_internals.storage_id(t) for t in tensors if Value.of(t)}
