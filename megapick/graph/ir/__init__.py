"""The passes' view of a `torch.fx` graph, in which no node changes another's value."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from megapick.core.problem import AttentionParams, Geometry, MatmulParams, Op, TensorSpec
from megapick.graph.ir.symbols import Size, Sizes, in_example, size_of
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import pytree

aten = torch.ops.aten

Axis = tuple[int, Size]  # its length in the example, and at any shape


class Value(NamedTuple):
    """A node's tensor as it was captured."""

    spec: TensorSpec  # in the example
    dtype: torch.dtype
    location: torch.device
    sizes: tuple[Size, ...]
    steps: tuple[Size, ...] | None = None  # its strides; None if it is dense in the order of `spec`

    @classmethod
    def of(cls, tensor: Any) -> "Value | None":
        """None for anything but a dense tensor whose shape follows from those of the inputs."""
        if not has_strides(tensor):
            return None
        numbers = (tensor.shape, tensor.stride())
        sizes, steps = (tuple(map(size_of, some)) for some in numbers)
        if any(size is None for size in (*sizes, *steps)):
            return None
        shape, strides = (tuple(map(in_example, some)) for some in numbers)
        return cls(TensorSpec(shape, strides), tensor.dtype, tensor.device, sizes, steps)

    @property
    def kind(self) -> tuple[torch.dtype, torch.device]:
        return self.dtype, self.location

    @property
    def axes(self) -> list[Axis]:
        return list(zip(self.spec.shape, self.sizes, strict=True))

    def with_axes(self, axes: Sequence[Axis]) -> "Value":
        spec = TensorSpec.dense([length for length, _ in axes])
        return Value(spec, *self.kind, tuple(size for _, size in axes))

    def dense(self, channels_last: bool = False) -> TensorSpec:
        return TensorSpec.dense(self.spec.shape, channels_last)

    def at(self, sizes: Sizes) -> TensorSpec:
        shape = sizes[self.sizes]
        if shape == self.spec.shape:
            return self.spec
        if self.steps is not None:
            spec = TensorSpec(shape, sizes[self.steps])
            if self.spec.may_overlap or not spec.may_overlap:
                return spec
        return TensorSpec.in_order(shape, self.spec.order)

    def is_like(self, other: "Value | None") -> bool:
        """In dtype, device and shape: not as a batch of one is like a broadcast axis."""
        if other is None or (self.spec.shape, self.kind) != (other.spec.shape, other.kind):
            return False
        triples = zip(self.spec.shape, self.sizes, other.sizes, strict=True)
        return all(n != 1 or (type(a) is int) == (type(b) is int) for n, a, b in triples)


class Output(NamedTuple):
    name: str  # as captured, since `y` and `y.clone()` may become one node
    value: Value | None = None  # in a real call, whose strides export's fake tensors may not have


@dataclass
class Layer:
    """A convolution or product with fixed weights. Its node takes an input and any residual."""

    op: Op
    params: Geometry | MatmulParams
    weight: Value
    # Folded and merged weights are made when they are packed, and so take no memory of their own.
    make_weight: Callable[[], torch.Tensor]
    bias: torch.Tensor | None  # or with two rows, what `Problem.scaling` describes
    activation: str | None = None
    is_channels_last_in_eager: bool = False

    @property
    def is_scaled(self) -> bool:
        return self.bias is not None and self.bias.dim() == 2

    def scale_and_shift(self) -> torch.Tensor:
        """What it does to each channel's sums, as two rows of float64."""
        if self.bias is not None and self.is_scaled:
            return self.bias.double()
        params, (filters, in_group, *_) = self.params, self.weight.spec.shape
        if isinstance(params, Geometry) and params.transposed:
            filters = in_group * params.groups
        ones = torch.ones(filters, dtype=torch.float64, device=self.weight.location)
        return torch.stack([ones, 0 * ones if self.bias is None else self.bias.double()])

    @property
    def channel_axis(self) -> int:
        return 1 if self.op == "conv" else -1

    @property
    def has_layouts(self) -> bool:
        """With one spatial axis, only our kernels on a CPU gain from channels last."""
        return len(self.weight.sizes) > (2 if self.weight.location.type == "cpu" else 3)


@dataclass(slots=True)
class Info:
    """All that is known of a node, besides its operator and arguments."""

    value: Value | None = None
    constant: Any = None
    number: Any = None  # in the example, of one that is worked out from sizes
    size: Size | None = None  # of a node that only reads a size
    key: str | None = None  # what a plan calls this node and its copies, if not its name
    path: str = ""  # of the module that made it
    origins: list[str] = field(default_factory=list)  # the captured nodes whose work it does
    outputs: list[Output] = field(default_factory=list)  # of the output node
    # Its first two arguments as eager gave them, since a `contiguous()` between may be gone.
    eager_inputs: tuple[Value | None, ...] = (None, None)
    follows_from_sizes: bool = False  # then it is a constant at each shape
    layer: Layer | None = None
    attention: AttentionParams | None = None
    # Release 0.1.0 did not recognise it, so a workload that was recorded then lacks its problem.
    may_be_untuned: bool = False


def info(node: Node) -> Info:
    if "megapick" not in node.meta:
        node.meta["megapick"] = Info()
    return node.meta["megapick"]


def set_info(node: Node, new: Info) -> Node:
    """In place of all its metadata, which may hold fake tensors."""
    node.meta = {"megapick": new}
    return node


def layer(*operands: torch.Tensor) -> torch.Tensor:
    """The target of a layer's node."""
    raise TypeError("only a program has an algorithm for a layer")


def attention(*operands: torch.Tensor | None) -> torch.Tensor:
    """The target of a node that takes a query, a key, a value and a mask or None."""
    raise TypeError("only a program has an algorithm for attention")


def size() -> int:
    """The target of a node that stands for `Info.size`."""
    raise TypeError("only a program knows a size")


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


def insert(user: Node, target: Callable[..., Any], value: Value | None, *args: Any) -> Node:
    """A new node before `user`."""
    with user.graph.inserting_before(user):
        node = user.graph.call_function(target, args)
    is_fixed = all(is_constant(n) or info(n).follows_from_sizes for n in node.all_input_nodes)
    return set_info(node, Info(value, path=info(user).path, follows_from_sizes=is_fixed))


def shape_argument(value: Value, user: Node) -> tuple[int | Node, ...]:
    def argument(length: int, expression: Size) -> int | Node:
        if type(expression) is int:
            return length
        node = insert(user, size, None)
        info(node).number, info(node).size = length, expression
        return node

    return tuple(argument(*axis) for axis in value.axes)


def number_of(argument: object) -> float | None:
    """Of a number, or a constant tensor of no axes."""
    found = constant_of(argument)
    if isinstance(found, torch.Tensor) and not found.dim() and not found.is_complex():
        return float(found)
    return float(found) if isinstance(found, int | float) else None


def operator_name(node: Node) -> str:
    """Such as ``conv2d``, for any overload. Empty for whatever is not one of ATen's operators."""
    target = node.target
    is_aten = isinstance(target, torch_internals.OpOverload) and target.namespace == "aten"
    return target.overloadpacket.__name__ if is_aten else ""  # type: ignore[union-attr]


def is_convolution(node: Node) -> bool:
    return bool(re.fullmatch(r"conv(_transpose)?[123]d|convolution", operator_name(node)))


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
    return {torch_internals.storage_id(t) for t in tensors if has_strides(t)}


def has_strides(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
