"""Finding what a model has written out by hand: activations and RMSNorm."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from megapick.graph import ir
from megapick.graph.ir import Trait, aten

_ACTIVATIONS: list[tuple[Callable[..., torch.Tensor], dict[str, Any]]] = [
    (aten.gelu.default, {"approximate": "none"}),
    (aten.gelu.default, {"approximate": "tanh"}),
    (aten.silu.default, {}),
    (aten.hardswish.default, {}),
]
_LONGEST_ACTIVATION = 12  # in operators; GELU by tanh, written out, takes up to nine
_DIGITS_OF_CONSTANTS = 2e-7  # such as 0.7978845608, or 1.41421356


def recognise_patterns(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.users and ir.value_of(node) and not ir.info(node).follows_from_sizes:
            if ir.operator_name(node) in ("mul", "div"):
                _name_activation(node)
            if ir.operator_name(node) in ("mul", "div"):
                _name_rms_norm(node)
    ir.drop_unused(graph)


def become(
    node: Node, target: Callable[..., Any], parts: list[Node], *args: Any, **kwargs: Any
) -> None:
    """Let the node do the work of these others as well."""
    for part in parts:
        if part is not node:
            ir.info(node).origins += ir.info(part).origins
    node.target, node.args, node.kwargs = target, args, kwargs


def _name_activation(last: Node) -> None:
    """By its values and not its form, since there are dozens of ways to write GELU."""
    value, parts = ir.known_value(last), [last]
    while len(parts) <= _LONGEST_ACTIVATION:
        sources = {n for part in parts for n in part.all_input_nodes if ir.number_of(n) is None}
        sources -= set(parts)
        if not all(value.is_like(ir.value_of(source)) for source in sources) or not sources:
            return
        latest = max(sources)
        if len(sources) == 1 and len(parts) > 1 and (activation := _activation_of(latest, parts)):
            become(last, activation[0], parts, latest, **activation[1])
            return
        if not ir.has(latest, Trait.IN_ACTIVATIONS) or not set(parts).issuperset(latest.users):
            return
        parts.insert(0, latest)


def _activation_of(
    source: Node, parts: list[Node]
) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    wide: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    far = torch.logspace(-12, 38, 101, **wide)
    points = torch.cat([torch.linspace(-12, 12, 1000, **wide), far, -far])
    values = {source: points}

    def value_of(node: Node) -> Any:
        return values[node] if node in values else torch.tensor(ir.number_of(node), **wide)

    for part in parts:
        args, kwargs = map_arg((part.args, part.kwargs), value_of)
        values[part] = part.target(*args, **kwargs)  # type: ignore[operator]
    for function, options in _ACTIVATIONS:
        errors = (values[parts[-1]] - function(points, **options)).abs()
        if (errors <= _DIGITS_OF_CONSTANTS * points.abs()).all():
            return function, options
    return None


def inner(node: object, *names: str) -> Node | None:
    """The node, if it is one of these operators and has one user."""
    is_named = isinstance(node, Node) and ir.operator_name(node) in names
    return node if is_named and ir.only_user(node) and ir.value_of(node) else None  # type: ignore[arg-type, return-value]


def _name_rms_norm(node: Node) -> None:
    """``x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps)``, and any weight that follows."""
    value, is_product = ir.known_value(node), ir.operator_name(node) == "mul"
    for source, factor in (node.args[:2], node.args[1::-1])[: 1 + is_product]:
        root = inner(factor, "rsqrt" if is_product else "sqrt")
        total = root and inner(root.args[0], "add")
        mean = total and inner(total.args[0], "mean")
        square = mean and inner(mean.args[0], "pow", "square", "mul")
        if not (root and total and mean and square and value.is_like(ir.value_of(source))):
            continue
        power = {"pow": (2,), "square": (), "mul": (source,)}[ir.operator_name(square)]
        over, epsilon = ir.arguments(mean), ir.number_of(total.args[1])
        is_last = list(over.get("dim") or ()) in ([-1], [len(value.sizes) - 1])
        if square.args != (source, *power) or not (is_last and over["keepdim"]) or node.kwargs:
            continue
        if epsilon is None or total.kwargs or over["dtype"] or type(value.sizes[-1]) is not int:
            continue
        parts, weight = [square, mean, total, root, node], None
        if (user := ir.only_user(node)) and user.target is aten.mul.Tensor:
            other = user.args[user.args[0] is node]
            if ir.is_constant(other) and value.with_axes(value.axes[-1:]).is_like(
                ir.value_of(other)
            ):
                node, weight = user, other
        become(node, aten.rms_norm.default, parts, source, [value.sizes[-1]], weight, epsilon)
        return
