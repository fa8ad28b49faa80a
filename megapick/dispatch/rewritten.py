"""Operators for which torch has a slow path, written with others that are routed or quick.

Each takes the operator's arguments, and gives None where torch's own is as good, or must raise.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megapick.core import state
from megapick.runtime import torch_internals

_FEWEST_PRODUCTS = 1 << 20
_MOST_PARTIAL_SUMS = 1 << 22  # of a bilinear layer, at once
_MOST_RECORDED_PIECES, _LEAST_WIDTH = 16, 32
_FEWEST_STEPS = 10  # of an LSTM for each length, which costs a call of oneDNN's
_BY_KEYS = 1  # the kind of mask that has a batch and keys. The others end in queries and keys.


def _may_rewrite(*tensors: Tensor | None) -> bool:
    """On a CPU, and in one dtype that is not about to be cast or rounded twice."""
    given = [one for one in tensors if one is not None]
    if torch_internals.why_not_plain(*given) or torch_internals.is_any_autocast_enabled():
        return False
    if torch_internals.saved_tensors_hooks() and any(one.requires_grad for one in given):
        return False  # a checkpoint may be recomputed unrouted, and must save the same tensors
    is_wide = given[0].dtype in (torch.float32, torch.float64)
    # Which way is taken depends on the batch.
    is_free = not state.current.settings.batch_invariant
    return is_free and is_wide and given[0].is_cpu and all(t.dtype == given[0].dtype for t in given)


def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """One product by the whole weight, where torch makes two for each output."""
    if not _may_rewrite(left, right, weight, bias) or weight.dim() != 3 or not left.dim():
        return None
    outputs, height, width = weight.shape
    fits = (left.shape[-1], right.shape) == (height, (*left.shape[:-1], width))
    if not fits or (bias is not None and bias.shape != (outputs,)):
        return None
    if width < min(height, _LEAST_WIDTH):  # there would be nearly as many partial sums as products
        return None
    rows, step = left.numel() // max(1, height), _MOST_PARTIAL_SUMS // max(1, outputs * height)
    is_recorded = torch.is_grad_enabled() and left.requires_grad  # and would keep all partial sums
    if (
        rows * weight.numel() < _FEWEST_PRODUCTS
        or not step
        or (is_recorded and rows > _MOST_RECORDED_PIECES * step)
    ):
        return None
    matrix, parts = weight.reshape(-1, width), []
    pieces = (one.reshape(rows, -1).split(step) for one in (left, right))
    for first, second in zip(*pieces, strict=True):
        partial_sums = F.linear(second, matrix).view(-1, outputs, height)
        parts.append(torch.bmm(partial_sums, first.unsqueeze(2)))
    output = torch.cat(parts).view(*left.shape[:-1], outputs)
    return output.clone() if bias is None else output + bias


def packed_lstm(
    data: Tensor,
    batch_sizes: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
) -> Any:
    """By oneDNN, for each run of steps with one batch size. torch would go step by step."""
    directions, each = 1 + is_bidirectional, 4 if has_biases else 2
    is_onednns = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_usual = len(weights) == layers * directions * each and not (dropout and is_training)
    if not (is_onednns and is_usual and _may_rewrite(data, *states, *weights)):
        return None
    runs = [(size, len(list(same))) for size, same in itertools.groupby(batch_sizes.tolist())]
    if (
        data.dtype != torch.float32
        or data.dim() != 2
        or len(batch_sizes) < _FEWEST_STEPS * len(runs)
    ):
        return None
    if not runs or runs != sorted(runs, reverse=True) or sum(map(math.prod, runs)) != len(data):
        return None
    if any(one.shape[:2] != (layers * directions, runs[0][0]) for one in states):
        return None
    pieces = data.split([size * steps for size, steps in runs])
    inputs = [one.reshape(steps, size, -1) for one, (size, steps) in zip(pieces, runs, strict=True)]
    finals = []
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = weights[index * each : (index + 1) * each]
            first = [one[index : index + 1] for one in states]
            output, *last = _one_way(inputs, first, own, is_training, bool(index % directions))
            outputs.append(output)
            finals.append(last)
        inputs = [
            torch.cat(pair, 2) if pair[1:] else pair[0] for pair in zip(*outputs, strict=True)
        ]
    hidden, cell = map(torch.cat, zip(*finals, strict=True))
    return torch.cat([one.flatten(0, 1) for one in inputs]), hidden, cell


def _one_way(
    inputs: list[Tensor],
    states: list[Tensor],
    weights: Sequence[Tensor],
    is_training: bool,
    is_backward: bool,
) -> tuple[list[Tensor], Tensor, Tensor]:
    """One layer's outputs for each run, and its last states. The longest sequences come first."""
    outputs = []
    options: Any = (len(weights) == 4, 1, 0.0, is_training, False, False)  # one layer, one way
    for input in reversed(inputs) if is_backward else inputs:
        batch = input.shape[1]
        active = [one[:, :batch] for one in states]
        output, *new = torch.lstm(
            input.flip(0) if is_backward else input, active, [*weights], *options
        )
        outputs.append(output.flip(0) if is_backward else output)
        states = [torch.cat([own, old[:, batch:]], 1) for own, old in zip(new, states, strict=True)]
    return outputs[::-1] if is_backward else outputs, states[0], states[1]


def masked_self_attention(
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
) -> Any:
    """The fast path of the transformer layers, whose masked softmax takes one number at a time."""
    if mask is None or mask_kind is None or needs_weights or not (query is key is value):
        return None
    if not _may_rewrite(query, in_weight, in_bias, out_weight, out_bias) or query.dim() != 3:
        return None
    batch, length, _ = query.shape
    shapes = [(length, length), (batch, length), (batch, heads, length, length)]
    if mask.shape not in shapes[mask_kind : mask_kind + 1] or not mask.is_cpu or width % heads:
        return None
    if query.numel() * length < _FEWEST_PRODUCTS or in_weight.shape != (3 * width, width):
        return None
    is_seen = mask.logical_not()  # it takes any mask for a boolean one
    is_seen = is_seen[:, None, None] if mask_kind == _BY_KEYS else is_seen
    parts = F.linear(query, in_weight, in_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(parts[0], parts[1], parts[2], is_seen)
    # torch's fast path gives NaN where every key is hidden.
    attended.masked_fill_(is_seen.view(torch.uint8).amax(-1, keepdim=True) == 0, math.nan)
    return F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), None
