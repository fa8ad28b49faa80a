"""Drawing into each layer what follows it: BatchNorm or other scaling, residual, activation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from megapick.core.problem import HALF_DTYPES, Geometry
from megapick.graph import ir
from megapick.graph.ir import Layer, Trait, aten
from megapick.graph.ir.symbols import are_fixed

Tensor = torch.Tensor

_PIECE = 1 << 17  # elements of a weight that are widened to float64 at once

# An operator, and its arguments after the first, that undo a view.
Inverse = tuple[Callable[..., Tensor], tuple[Any, ...]]


def fuse(graph: Graph, is_batch_invariant: bool = False) -> None:
    for node, layer in ir.layers(graph):
        # A term that is broadcast over the batch is a residual only at a batch of one, and in half
        # precision fusing it spares a rounding.
        takes_residual = not (is_batch_invariant and layer.weight.dtype in HALF_DTYPES)
        while _absorb_next(node, layer, takes_residual):
            pass
    ir.drop_unused(graph)


def _absorb_next(node: Node, layer: Layer, takes_residual: bool) -> bool:
    """Take in the layer's only user, looking through one view."""
    view = ir.only_user(node)
    inverse = _inverse(view, node) if view else None
    tail = view if view and inverse else node
    user = ir.only_user(tail)
    if user is None or layer.activation or not ir.operator_name(user):
        return False
    before, after = ir.known_value(tail), ir.value_of(user)
    if not before.is_like(after):
        return False

    if activation := _activation(user):
        layer.activation = activation
    elif len(node.args) > 1:
        return False  # only an activation can follow the residual
    elif not _fold(layer, _affine_at_any_size(user, tail, node), before.spec.shape, inverse):
        residual = _residual(user, tail)
        if residual is None or not takes_residual:
            return False
        if inverse:
            own, (target, arguments) = ir.known_value(node), inverse
            arguments = (ir.shape_argument(own, user),) if _is_reshape(tail) else arguments
            residual = ir.insert(user, target, own, residual, *arguments)
        node.args = (*node.args, residual)
        # The residual may be made after the layer was.
        user.prepend(node)
        if tail is not node:
            user.prepend(tail)
    ir.info(node).origins += ir.info(user).origins
    ir.info(user).origins = []
    ir.replace(user, tail)
    return True


def _is_reshape(node: Node) -> bool:
    return ir.has(node, Trait.RESHAPE)


def _inverse(view: Node, source: Node) -> Inverse | None:
    name = ir.operator_name(view)
    if _is_reshape(view) and ir.value_of(view):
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
    if other is source or not isinstance(other, Node):
        return None
    return other if ir.known_value(source).is_like(ir.value_of(other)) else None


def _affine_at_any_size(node: Node, view: Node, layer: Node) -> tuple[Tensor, Tensor] | None:
    """After a reshape, a constant might meet the channels only at the example's sizes."""
    found = affine(node, view)
    rank = max((t.dim() for t in found or () if t.numel() > 1), default=0)
    if not (rank and _is_reshape(view)):
        return found
    before, after = ir.known_value(layer).sizes, ir.known_value(view).sizes
    axis = ir.known_layer(layer).channel_axis
    keeps_channels = axis == 1 and before[:2] == after[:2]
    return found if keeps_channels or are_fixed([*before[axis:], *after[-rank:]]) else None


def affine(node: Node, source: Node) -> tuple[Tensor, Tensor] | None:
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
    """Take in a scale and a shift, if there is one finite value for each channel."""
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
    own_scale, own_shift = layer.scale_and_shift()
    scale, shift = own_scale * vectors[0], own_shift * vectors[0] + vectors[1]
    if not layer.quantized and _fold_into_weight(layer, scale, shift):
        return True
    scaling = torch.stack([scale, shift]).float()
    if layer.weight.dtype not in HALF_DTYPES or not scaling.isfinite().all():
        return False
    layer.bias = scaling
    return True


def _fold_into_weight(layer: Layer, scale: Tensor, shift: Tensor) -> bool:
    """In half precision only if that is exact: a second rounding would triple a ResNet's error."""
    whole, dtype = layer.weight.spec.shape, layer.weight.dtype
    by_channel: tuple[int, ...] = (whole[0], -1)
    factors = scale[:, None]
    if isinstance(layer.params, Geometry) and layer.params.transposed:
        groups = layer.params.groups
        by_channel = (groups, whole[0] // groups, whole[1], -1)
        factors = scale.reshape(groups, 1, -1, 1)
    scaled = layer.recipe.scaled(factors.to(torch.promote_types(dtype, torch.float32)), by_channel)
    bias = shift.to(dtype)
    if not bias.isfinite().all() or (dtype in HALF_DTYPES and (bias != shift).any()):
        return False
    if not _holds(
        scaled.make().reshape(by_channel), layer.recipe.make().reshape(by_channel), factors
    ):
        return False
    layer.recipe, layer.bias = scaled, bias.contiguous()
    return True


def _holds(scaled: Tensor, weight: Tensor, factors: Tensor) -> bool:
    """Whether each channel has kept its digits, with no overflow and no underflow."""
    axes = [axis for axis in range(weight.dim()) if axis not in (0, weight.dim() - 2)]
    norms, count = [], math.ceil(weight.numel() / _PIECE)
    for kept, own, by in zip(*(t.chunk(count) for t in (scaled, weight, factors)), strict=True):
        exact = own.double() * by
        norms.append([torch.linalg.vector_norm(t, dim=axes) for t in (kept - exact, exact)])
    (lost, size), eps = map(torch.cat, zip(*norms, strict=True)), torch.finfo(weight.dtype).eps
    if weight.dtype in HALF_DTYPES:
        return not lost.any()
    # Training leaves dead channels, which no output could tell from zero.
    return bool((lost <= 2 * eps * size.clamp(min=eps**2 * size.max())).all())
