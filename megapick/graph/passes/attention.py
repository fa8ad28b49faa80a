"""Finding attention: torch's operator, and a softmax between two products."""

import itertools
import math
from typing import Any

import torch
from torch.fx import Graph, Node

from megapick.core.operators.attention import HEADS_INSIDE, why_unfit
from megapick.core.problem import AttentionParams
from megapick.graph import ir
from megapick.graph.ir import aten
from megapick.graph.passes.masks import implicit_form
from megapick.graph.passes.patterns import become, inner
from megapick.graph.passes.recognise import FLOATS
from megapick.runtime.devices import DEVICES

_AS_GOOD_AS_MASKED = -1e9  # models mask with this or less, and softmax then gives exactly 0


def recognise_attention(graph: Graph) -> None:
    masks: dict[Any, Node] = {}  # a model's blocks share theirs
    for node in list(graph.nodes):
        name = ir.operator_name(node)
        if not ir.value_of(node) or ir.info(node).follows_from_sizes:
            continue
        if name == "scaled_dot_product_attention":
            _of_torch(node, masks)
        elif name in ("matmul", "bmm"):
            _by_hand(node, masks)
    ir.drop_unused(graph)


def _of_torch(node: Node, masks: dict[Any, Any]) -> None:
    given = ir.arguments(node)
    operands = [given[name] for name in ("query", "key", "value", "attn_mask")]
    is_causal, scale = given["is_causal"], given["scale"]
    if given["dropout_p"] or isinstance(scale, Node) or isinstance(is_causal, Node):
        return
    if _fit(node, operands, given["enable_gqa"]) and not (is_causal and operands[3]):
        if (mask := operands[3]) is not None:
            if mask not in masks:
                masks[mask] = implicit_form(mask, node)
            is_causal, operands[3] = masks[mask]
        _make(node, operands, AttentionParams(is_causal, scale), [])


def _by_hand(node: Node, masks: dict[Any, Node]) -> None:
    softmax = inner(node.args[0], "softmax", "_softmax")
    rank = len(ir.known_value(node).sizes)
    if softmax is None or softmax.args[1] not in (-1, rank - 1):
        return
    scores, parts, scale = ir.known_value(softmax), [softmax], 1.0
    source: Any = softmax.args[0]
    mask = fill = None
    if masking := inner(source, "masked_fill"):
        source, mask, fill = *masking.args[:2], ir.number_of(masking.args[2])
        if not (fill and fill <= _AS_GOOD_AS_MASKED and ir.value_of(mask)):
            return
        parts.append(masking)
    while not fill and (masking := inner(source, "add")):  # a mask, and a bias for the positions
        source, term = masking.args[:2]
        if not _leads_to_scores(source):
            source, term = term, source
        value = ir.value_of(term)
        if ir.arguments(masking)["alpha"] != 1 or not (value and value.sizes):
            return
        if value.kind != scores.kind:
            return
        if mask and (mask, term) not in masks:
            masks[mask, term] = _sum(node, mask, term)
        mask = masks[mask, term] if mask else term
        parts.append(masking)
    while (scaling := inner(source, "mul", "div")) and not scaling.kwargs:
        if not (factor := ir.number_of(scaling.args[1])) or not math.isfinite(factor):
            return
        scale *= factor if ir.operator_name(scaling) == "mul" else 1 / factor
        source = scaling.args[0]
        parts.append(scaling)
    product = inner(source, "matmul", "bmm")
    if product is None or not all(scores.is_like(ir.value_of(n)) for n in (*parts, product)):
        return
    query, columns = product.args
    if not (value := ir.value_of(columns)) or len(value.sizes) != rank or rank < 3:
        return
    swapped = value.with_axes([*value.axes[:-2], *value.axes[:-3:-1]])
    key = ir.insert(node, aten.transpose.int, swapped, columns, -2, -1)
    operands = [query, key, node.args[1], mask]
    if _fit(node, operands, may_share_keys=False):
        if fill:
            if (name := (mask, scores.dtype, fill)) not in masks:
                masks[name] = _filled(node, mask, fill)
            operands[3] = masks[name]
        params = AttentionParams(False, scale, mask_replaces=bool(fill))
        ir.info(_make(node, operands, params, [*parts, product])).is_softmax = True


def _leads_to_scores(node: Any) -> bool:
    if step := inner(node, "add", "mul", "div"):
        return any(map(_leads_to_scores, step.args))
    return bool(inner(node, "matmul", "bmm"))


def _sum(user: Node, one: Any, other: Any) -> Node:
    backwards = (reversed(ir.known_value(term).axes) for term in (one, other))
    pairs = itertools.zip_longest(*backwards, fillvalue=(1, 1))
    axes = [max(pair, key=lambda axis: (axis[0], type(axis[1]) is not int)) for pair in pairs]
    return ir.insert(user, aten.add.Tensor, ir.known_value(one).with_axes(axes[::-1]), one, other)


def _filled(user: Node, is_masked: Any, fill: float) -> Node:
    """Zero for a key that is seen, and for one that is hidden the score that it gets."""
    value, dtype = ir.known_value(is_masked), ir.known_value(user).dtype
    value = value.with_axes(value.axes)._replace(dtype=dtype)
    zeros = ir.insert(user, aten.to.dtype, value, is_masked, dtype)
    return ir.insert(user, aten.masked_fill.Scalar, value, zeros, is_masked, fill)


def _fit(node: Node, operands: list[Any], may_share_keys: bool) -> bool:
    result = ir.known_value(node)
    given = [ir.value_of(operand) for operand in operands if operand is not None]
    values = [value for value in given if value]
    if values != given or result.dtype not in FLOATS or not DEVICES[result.location]:
        return False
    if any(len(v.sizes) != len(result.sizes) or v.kind != result.kind for v in values[:3]):
        return False
    if any(v.kind not in (result.kind, (torch.bool, result.location)) for v in values[3:]):
        return False
    query, key, value, *mask = ((1,) * (4 - len(v.sizes)) + v.spec.shape for v in values)
    is_fit = why_unfit(query, key, value, mask[0] if mask else None) is None
    return is_fit and len(result.sizes) > 2 and (may_share_keys or query[1] == key[1])


def _before_repeating(node: Any) -> Node | None:
    """The keys or values, of which each head was repeated for the queries' heads that share it."""
    repeated, swaps = ir.known_value(node).sizes, 0
    while node.target is aten.transpose.int and {axis % 4 for axis in node.args[1:]} == {2, 3}:
        node, swaps = node.args[0], swaps + 1
    expansion = node.args[0] if ir.operator_name(node) == "reshape" and not swaps % 2 else None
    if expansion is None or ir.operator_name(expansion) != "expand":
        return None
    wider = expansion.args[0]
    if ir.operator_name(wider) != "unsqueeze" or wider.args[1] != 2:
        return None
    own, expanded = ir.known_value(wider.args[0]).sizes, ir.known_value(expansion).sizes
    only_repeats = len(own) == 4 and expanded[:2] + expanded[3:] == own
    return (
        wider.args[0] if only_repeats and repeated[:1] + repeated[2:] == own[:1] + own[2:] else None
    )


def _make(node: Node, operands: list[Any], params: AttentionParams, parts: list[Node]) -> Node:
    """With three axes, the first counts as the heads."""
    result = ir.known_value(node)
    keys, values = map(_before_repeating, operands[1:3])
    if keys and values and result.location.type == "cpu" and not params.mask_replaces:
        is_alike = ir.known_value(keys).sizes[1] == ir.known_value(values).sizes[1]
        operands[1:3] = [keys, values] if is_alike else operands[1:3]
    whole = node
    if len(result.sizes) == 3:
        whole = ir.insert(node, ir.attention, result.with_axes([(1, 1), *result.axes]))
        ir.info(whole).follows_from_sizes = False
        ir.info(whole).origins, ir.info(node).origins = ir.info(node).origins, []
        become(node, aten.select.int, [], whole, 0, 0)
    for place, operand in enumerate(operands):
        while operand and len((value := ir.known_value(operand)).sizes) < 4:
            wider = value.with_axes([(1, 1), *value.axes])
            operand = operands[place] = ir.insert(whole, aten.unsqueeze.default, wider, operand, 0)
    become(whole, ir.attention, parts, *operands)
    has_bool_mask = bool(operands[3]) and ir.known_value(operands[3]).dtype == torch.bool
    ir.info(whole).attention = params._replace(has_bool_mask=has_bool_mask, order=HEADS_INSIDE)
    return whole
