"""The passes' view of a `torch.fx` graph, in which no node changes another's value."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from megapick.core.problem import AttentionParams, Geometry, MatmulParams, Op, Precision, TensorSpec
from megapick.graph.ir import operators
from megapick.graph.ir import symbols as symbols
from megapick.graph.ir.operators import Trait as Trait
from megapick.graph.ir.pointwise import Pointwise
from megapick.graph.ir.symbols import Size, Sizes
from megapick.graph.ir.weights import Quantized, Recipe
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
    strides: tuple[Size, ...] | None = None  # None if it is dense in the order of `spec`

    @classmethod
    def of(cls, tensor: Any) -> "Value | None":
        """Of a real tensor. None unless it is dense."""
        if not has_strides(tensor):
            return None
        shape, strides = tuple(tensor.shape), tensor.stride()
        return cls(TensorSpec(shape, strides), tensor.dtype, tensor.device, shape, strides)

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
        if self.strides is not None:
            spec = TensorSpec(shape, sizes[self.strides])
            if self.spec.may_overlap or not spec.may_overlap:
                return spec
        return (
            self.spec if shape == self.spec.shape else TensorSpec.in_order(shape, self.spec.order)
        )

    def is_like(self, other: "Value | None") -> bool:
        """In dtype, device and shape: not as a batch of one is like a broadcast axis."""
        if other is None or (self.spec.shape, self.kind) != (other.spec.shape, other.kind):
            return False
        triples = zip(self.spec.shape, self.sizes, other.sizes, strict=True)
        return all(n != 1 or (type(a) is int) == (type(b) is int) for n, a, b in triples)


class Output(NamedTuple):
    """One of the output node's arguments, or a view of one or of an input."""

    place: int
    is_of_input: bool = False
    view: Value | None = None
    offset: Size = 0  # of the view, in elements


@dataclass
class Layer:
    """A convolution or product with fixed weights. Its node takes an input and any residual."""

    op: Op
    params: Geometry | MatmulParams
    weight: Value
    recipe: Recipe
    bias: torch.Tensor | None  # or with two rows, what `Problem.scaling` describes
    activation: str | None = None
    is_channels_last_in_eager: bool = False
    # With one, the recipe makes the narrow weight, and the bias is the vector of its `Scales`.
    precision: Precision | None = None
    quantized: Quantized | None = None  # what its recipe's weight is made from, in the model

    @property
    def is_scaled(self) -> bool:
        return self.bias is not None and self.bias.dim() == 2

    @property
    def kind(self) -> Hashable:
        """All but its values."""
        bias = None if self.bias is None else self.bias.shape
        weight = self.weight.spec.shape, self.weight.kind, self.precision
        return self.params, weight, bias, self.activation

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
    quantized: Quantized | None = None  # what that constant is made from
    number: Any = None  # in the example, of one that is worked out from sizes
    size: Size | None = None  # of a node that only reads a size
    key: str | None = None  # what a plan calls this node and its copies, if not its name
    path: str = ""  # of the module that made it
    origins: list[str] = field(default_factory=list)  # the captured nodes whose work it does
    outputs: list[Output] = field(default_factory=list)  # of the output node
    results: tuple[Value | None, ...] = ()  # likewise: its arguments, with eager's strides
    # Its first two arguments as eager gave them, since a `contiguous()` between may be gone.
    eager_inputs: tuple[Value | None, ...] = (None, None)
    follows_from_sizes: bool = False  # then it is a constant at each shape
    is_replaced: bool = False  # of an input: the model stores another tensor in its place
    layer: Layer | None = None
    attention: AttentionParams | None = None
    is_softmax: bool = False  # that attention was written by hand, and so has its NaNs
    attention_precision: Precision | None = None
    channels_last: bool | None = None  # None where the plan leaves the layout open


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


def is_narrow(graph: Graph) -> bool:
    infos = map(info, graph.nodes)
    return any(one.attention_precision or (one.layer and one.layer.precision) for one in infos)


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
    return operators.name_of(node.target)


def has(node: Node, trait: Trait) -> bool:
    return bool(operator_name(node)) and trait in operators.traits_of(node.target)


def reads_strides(node: Node) -> bool:
    """Whether the node's inputs must lie as they did when it was captured."""
    is_ours = node.target in (operator.getitem, layer, attention, size)
    if node.op != "call_function" or is_ours or isinstance(node.target, Pointwise):
        return False
    # Nothing is known of other libraries' operators.
    return not operator_name(node) or has(node, Trait.READS_STRIDES)


def sources_of_values(node: Node) -> list[Node]:
    """Its inputs, but for a tensor that only lends it a shape or a dtype."""
    lender = 1 if has(node, Trait.LIKE_SECOND) else 0 if has(node, Trait.LIKE_FIRST) else None
    if lender is None or not value_of(node) or node.args.count(node.args[lender]) > 1:
        return node.all_input_nodes
    return [source for source in node.all_input_nodes if source is not node.args[lender]]


def is_deterministic(node: Node) -> bool:
    is_known = node.target is operator.getitem or bool(operator_name(node))
    return is_known and not is_random(node)


def is_random(node: Node) -> bool:
    is_seeded = has_tag(node, torch.Tag.nondeterministic_seeded)
    return is_seeded and not (operator_name(node) and arguments(node).get("dropout_p") == 0)


def note_what_follows_from_sizes(graph: Graph) -> None:
    for node in graph.nodes:
        is_fixed = all(
            is_constant(n) or info(n).follows_from_sizes for n in sources_of_values(node)
        )
        is_size = info(node).size is not None
        info(node).follows_from_sizes = is_size or (is_fixed and is_deterministic(node))


def image_inputs(node: Node) -> Iterator[Node]:
    """The inputs that have to be in the node's layout."""
    own = value_of(node)
    for source in node.all_input_nodes:
        value = value_of(source)
        if own and value and len(value.spec.shape) == len(own.spec.shape):
            yield source


def is_stem_conv(node: Node) -> bool:
    """Whether it is a first layer, which can read a few planes as fast as a copy of them could."""
    source = node.all_input_nodes[0]
    value = known_value(source)
    has_few_planes = value.spec.is_contiguous and value.spec.shape[1:2] <= (4,)
    is_image = source.op == "placeholder" and has_few_planes and value.location.type == "cpu"
    return is_image and layer_of(node) is not None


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
    return any(map(is_random, graph.nodes))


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


def resize(graph: Graph, sizes: Sizes) -> None:
    """Make these sizes the example's."""
    for known in map(info, graph.nodes):
        known.value = known.value and known.value._replace(spec=known.value.at(sizes))
        known.number = None if known.size is None else sizes[known.size]


def key_of(node: Node) -> str:
    return info(node).key or node.name


def storages(value: Any) -> set[int]:
    tensors = [value] if isinstance(value, torch.Tensor) else pytree.tree_leaves(value)
    return {torch_internals.storage_id(t) for t in tensors if has_strides(t)}


def has_strides(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
