"""Drawing into each layer what follows it: BatchNorm or other scaling, residual, activation."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from megapick.core.problem import Geometry
from megapick.graph import ir
from megapick.graph.ir import Layer, aten

Tensor = torch.Tensor

# An operator, and its arguments after the first, that undo a view.
Inverse = tuple[Callable[..., Tensor], tuple[Any, ...]]


def fuse(graph: Graph) -> None:
    for node in list(graph.nodes):
        _name_batch_norm(node)
    for node, layer in ir.layers(graph):
        while _absorb_next(node, layer):
            pass
    ir.drop_unused(graph)


def _name_batch_norm(node: Node) -> None:
    """A graph that was made functional has another operator for it, with three results."""
    if ir.operator_name(node) == "_native_batch_norm_legit_no_training":
        user = ir.only_user(node)
        if user and user.target is operator.getitem and user.args[1] == 0:
            node.target, ir.info(node).value = aten.batch_norm.default, ir.value_of(user)
            node.args = (*node.args[:5], False, *node.args[5:], torch.backends.cudnn.enabled)
            ir.replace(user, node)


def _absorb_next(node: Node, layer: Layer) -> bool:
    """Take in the layer's only user, looking through one view."""
    view = ir.only_user(node)
    inverse = _inverse(view, node) if view else None
    tail = view if view and inverse else node
    user = ir.only_user(tail)
    if user is None or layer.activation or not ir.operator_name(user):
        return False
    before, after = ir.known_value(tail), ir.value_of(user)
    if after is None or (after.spec.shape, *after[1:]) != (before.spec.shape, *before[1:]):
        return False

    if activation := _activation(user):
        layer.activation = activation
    elif len(node.args) > 1:
        return False  # only an activation can follow the residual
    elif not _fold(layer, _affine(user, tail), before.spec.shape, inverse):
        residual = _residual(user, tail)
        if residual is None:
            return False
        if inverse:
            with node.graph.inserting_before(user):
                residual = node.graph.call_function(inverse[0], (residual, *inverse[1]))
            ir.info(residual).value = ir.value_of(node)
        node.args = (*node.args, residual)
        # The residual may be made after the layer was.
        user.prepend(node)
        if tail is not node:
            user.prepend(tail)
    ir.info(node).origins += ir.info(user).origins
    ir.info(user).origins = []
    ir.replace(user, tail)
    return True


def _inverse(view: Node, source: Node) -> Inverse | None:
    name = ir.operator_name(view)
    if name in ("reshape", "flatten", "unflatten") and ir.value_of(view):
        return aten.reshape.default, (ir.known_value(source).spec.shape,)
    if name == "transpose":
        return aten.transpose.int, view.args[1:]
    if name == "permute":
        order: Any = view.args[1]
        axes = [axis % len(order) for axis in order]
        return aten.permute.default, ([axes.index(axis) for axis in range(len(axes))],)
    return None


def _activation(node: Node) -> str | None:
    name, given = ir.operator_name(node), ir.arguments(node)
    if name == "gelu":
        return "gelu_tanh" if given["approximate"] == "tanh" else "gelu"
    if name in ("hardtanh", "clamp", "clamp_min"):
        bounds: Any = given.get("min_val", given.get("min")), given.get("max_val", given.get("max"))
        return {(0, None): "relu", (0, 6): "relu6"}.get(bounds)
    return name if name in ("relu", "relu6", "silu", "hardswish") else None


def _residual(node: Node, source: Node) -> Node | None:
    if node.target is not aten.add.Tensor or ir.arguments(node)["alpha"] != 1:
        return None
    other = node.args[node.args[0] is source]
    value, own = ir.value_of(other), ir.known_value(source)
    if other is source or value is None or not isinstance(other, Node):
        return None
    return other if (value.spec.shape, *value[1:]) == (own.spec.shape, *own[1:]) else None


def _affine(node: Node, source: Node) -> tuple[Tensor, Tensor] | None:
    """The constants in ``node = source * scale + shift``, in float64."""
    name, given = ir.operator_name(node), ir.arguments(node)
    others = [other for other in node.all_input_nodes if other is not source]
    if not all(map(ir.is_constant, others)) or node.args.count(source) != 1:
        return None
    value = ir.known_value(source)

    def number(argument: object, default: float = 0.0) -> Tensor:
        constant = default if argument is None else ir.constant_of(argument)
        return torch.as_tensor(constant, dtype=torch.float64, device=value.location)

    is_first = node.args[0] is source
    if name == "batch_norm" and is_first and not given["training"]:
        scale = number(given["weight"], 1) / (number(given["running_var"]) + given["eps"]).sqrt()
        shift = number(given["bias"]) - number(given["running_mean"]) * scale
        shape = (-1, *[1] * (len(value.spec.shape) - 2))
        return scale.view(shape), shift.view(shape)
    if name not in ("mul", "div", "add", "sub") or not (is_first or name in ("mul", "add")):
        return None
    if given.get("alpha", 1) != 1 or given.get("rounding_mode"):
        return None
    other = number(node.args[is_first])
    if name in ("mul", "div"):
        return (other if name == "mul" else 1 / other), number(0)
    return number(1), (other if name == "add" else -other)


def _fold(
    layer: Layer,
    affine: tuple[Tensor, Tensor] | None,
    shape: tuple[int, ...],
    inverse: Inverse | None,
) -> bool:
    """Scale the weight and shift the bias, if there is one finite value for each channel."""
    vectors = []
    for constant in affine or ():
        spread = constant.expand(shape)
        spread = (inverse[0](spread, *inverse[1]) if inverse else spread).movedim(
            layer.channel_axis, 0
        )
        if any(
            size > 1 and step
            for size, step in zip(spread.shape[1:], spread.stride()[1:], strict=True)
        ):
            return False
        vectors.append(spread.as_strided(spread.shape[:1], spread.stride()[:1]))
    if not vectors or not all(vector.isfinite().all() for vector in vectors):
        return False
    scale, shift = vectors
    weight = layer.weight
    if isinstance(layer.params, Geometry) and layer.params.transposed:
        groups = layer.params.groups
        by_channel = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        factors = scale.reshape(groups, 1, -1, 1)
    else:
        by_channel, factors = weight.reshape(len(weight), -1), scale[:, None]
    wide = torch.promote_types(weight.dtype, torch.float32)
    scaled = (by_channel * factors.to(wide)).to(weight.dtype)
    bias = (shift if layer.bias is None else layer.bias * scale + shift).to(weight.dtype)
    if not (bias.isfinite().all() and _holds(scaled, by_channel, factors)):
        return False
    layer.weight, layer.bias = scaled.reshape(weight.shape), bias.contiguous()
    return True


def _holds(scaled: Tensor, weight: Tensor, factors: Tensor) -> bool:
    """Whether each channel has kept its digits, with no overflow and no underflow."""
    axes = [axis for axis in range(weight.dim()) if axis not in (0, weight.dim() - 2)]
    exact, eps = weight.double() * factors, torch.finfo(weight.dtype).eps
    lost, size = (torch.linalg.vector_norm(t, dim=axes) for t in (scaled - exact, exact))
    # Training leaves dead channels, which no output could tell from zero.
    return bool((lost <= 2 * eps * size.clamp(min=eps**2 * size.max())).all())
