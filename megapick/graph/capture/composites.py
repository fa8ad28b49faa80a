"""Operators that hide layers from the passes, written out in plainer ones."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from megapick.graph.capture import recurrent
from megapick.runtime.torch_internals import FUSED_TRANSFORMERS

Tensor = torch.Tensor

_BY_KEYS = 1  # the kind of mask that has a batch and keys. The others end in queries and keys.


def of(operator: Any) -> Callable[..., Any] | None:
    if operator in FUSED_TRANSFORMERS:
        return (_encoder_layer, _attention)[FUSED_TRANSFORMERS.index(operator)]
    own: dict[str, Any] = {"megapick::conv": _convolution, "megapick::matmul": _product}
    return (own | recurrent.COMPOSITES).get(operator.name())


def _convolution(input: Tensor, weight: Tensor, bias: Any, _: bool, *geometry: Any) -> Tensor:
    return torch.convolution(input, weight, bias, *geometry)


def _product(input: Tensor, other: Tensor, bias: Any, _: bool, transposed: bool) -> Tensor:
    if transposed:
        return F.linear(input, other, bias)
    return torch.matmul(input, other) if bias is None else torch.addmm(bias, input, other)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_kind: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The fast path of `nn.MultiheadAttention`, which takes any mask for a boolean one."""
    if query is key is value:
        parts = list(F.linear(query, in_weight, in_bias).chunk(3, -1))
    else:
        parts = list(map(F.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = query @ key.transpose(-2, -1) * (width // heads) ** -0.5
    if mask is not None:
        is_hidden = mask.to(torch.bool)
        is_hidden = is_hidden[:, None, None] if mask_kind == _BY_KEYS else is_hidden
        scores = scores.masked_fill(is_hidden, -math.inf)
    weights = scores.softmax(-1)
    output = F.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not needs_weights:
        return output, None  # type: ignore[return-value]
    return output, weights.mean(1) if averages_weights else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (uses_gelu, is_norm_first, epsilon) = arguments[:4], arguments[4:7]
    first_norm, second_norm, widening, narrowing = (arguments[i : i + 2] for i in (7, 9, 11, 13))
    mask, mask_kind = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *widening)), *narrowing)

    for block, norm in (attend, first_norm), (feed_forward, second_norm):
        if is_norm_first:
            x = x + block(F.layer_norm(x, (width,), *norm, eps=epsilon))  # type: ignore[misc]
        else:
            x = F.layer_norm(x + block(x), (width,), *norm, eps=epsilon)  # type: ignore[misc]
    return x
