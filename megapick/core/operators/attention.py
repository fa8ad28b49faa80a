"""Scaled dot-product attention. Its operands are the query, the key, the value and the mask.

Each has four axes: batch, head, row, and then depth, or for the mask the keys.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from megapick.core.algorithm import Runner
from megapick.core.device import BackendFlags, Device
from megapick.core.operators.base import PIECE, ChannelAxis, Operator, Sizing
from megapick.core.problem import AttentionParams, Dtypes, Op, Problem, TensorSpec

HEADS_INSIDE = (0, 2, 1)  # the order in which the next product wants the result

_SPREAD_OF_SCORES = 2  # so that some keys matter far more than others
_SHARE_MASKED = 0.25

Shape = Sequence[int]
Tensor = torch.Tensor


def why_unfit(query: Shape, key: Shape, value: Shape, mask: Shape | None) -> str | None:
    """Broadcasting among the first three, which torch allows, is left to it."""
    if any(len(shape) != 4 or 0 in shape for shape in (query, key, value, mask or query)):
        return "an operand is empty, or does not have four axes"
    if (query[0], query[3]) != (key[0], key[3]) or query[1] % key[1]:
        return "the key does not fit the query"
    if tuple(key[:3]) != tuple(value[:3]):
        return "the value does not fit the key"
    pairs = zip(mask or (), (*query[:3], key[2]), strict=False)
    return None if all(own in (1, n) for own, n in pairs) else "the mask does not fit the scores"


def params_of(problem: Problem) -> AttentionParams:
    assert isinstance(problem.params, AttentionParams)
    return problem.params


def scale_of(problem: Problem) -> float:
    scale = params_of(problem).scale
    return problem.input.shape[-1] ** -0.5 if scale is None else scale


def sharers(problem: Problem) -> int:
    """How many heads have the same keys and values."""
    return problem.input.shape[1] // problem.weight.shape[1]


def _draw_mask(problem: Problem, mask: Tensor, generator: torch.Generator) -> None:
    is_masked = torch.rand(mask.shape, generator=generator, device=mask.device) < _SHARE_MASKED
    if params_of(problem).mask_replaces:
        mask.zero_().masked_fill_(is_masked, torch.finfo(mask.dtype).min)
        return
    spec = problem.operand(3)
    if spec.shape[2] > 1 and spec.strides[2]:
        # Kernels differ on a query that sees no key. torch gives it zeros.
        rows = is_masked if mask.dim() == 4 else is_masked.as_strided(spec.shape, spec.strides)
        rows[0, 0, 0] = True
    if mask.dtype == torch.bool:
        mask.copy_(~is_masked)
    else:
        mask.uniform_(-2, 2, generator=generator).masked_fill_(is_masked, -math.inf)


def without_blind_queries(output: Tensor, mask: Any) -> Tensor:
    """With zeros for the queries that see no key."""
    is_seen = mask if mask.dtype == torch.bool else mask > -math.inf
    return output.masked_fill(~is_seen.any(-1, keepdim=True), 0)


def as_from_softmax(
    run: Runner, problem: Problem, query: Tensor, key: Tensor, value: Tensor, mask: Any
) -> Tensor:
    """With NaN for a query that has no finite score, to which torch's attention gives zeros."""
    output = run(query, key, value, mask)
    is_zero = ~output.any(-1, keepdim=True)
    if output.is_cpu:
        if not is_zero.any():
            return output
        scores = query @ key.repeat_interleave(sharers(problem), 1).mT * scale_of(problem)
        is_blind = (scores if mask is None else scores + mask).amax(-1, keepdim=True).isinf()
    else:  # where asking would stall, and the scores of every call would cost what fusing saves
        is_blind = query.isinf().any(-1, keepdim=True) | key.isinf().any()
        if mask is not None:
            is_blind = is_blind | mask.amax(-1, keepdim=True).isinf()
    return output.masked_fill_(is_zero & is_blind, math.nan)


def _with_replaced_scores(
    scale: float, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """torch's own operator adds its mask, and so lets a hidden key's NaN through."""
    return torch.where(mask == 0, query @ key.mT * scale, mask).softmax(-1) @ value


def _causal_with_mask(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """torch takes one or the other. Only a graph makes such a problem, and with a boolean mask."""
    if mask.is_cpu and mask.all():
        return attend(query, key, value)
    is_earlier = mask.new_ones(query.shape[2], key.shape[2]).tril()
    return attend(query, key, value, mask & is_earlier, is_causal=False)


def weights_of(problem: Problem, scores: Tensor, mask: Tensor | None, first_query: int) -> Tensor:
    """For the references: the softmax of some queries' masked scores, by head."""
    if mask is not None and params_of(problem).mask_replaces:
        scores = scores.where(mask == 0, mask)
    elif mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if params_of(problem).is_causal:
        is_later = torch.ones_like(scores[0], dtype=torch.bool).triu(first_query + 1)
        scores = scores.masked_fill(is_later, -math.inf)
    return scores.softmax(-1).nan_to_num(0)


class Attention(Operator):
    family = "matmul"

    def flags(self, device: Device, dtype: torch.dtype) -> BackendFlags:
        return super().flags(device, dtype)._replace(disabled_attention=device.disabled_attention())

    def operand_dtypes(self, op: Op, params: Any, operands: Sequence[TensorSpec | None]) -> Dtypes:
        return None, None, None, torch.bool if params.has_bool_mask else None

    def sizing(self, problem: Problem) -> Sizing:
        batch, heads, queries, depth = problem.input.shape
        _, shared_heads, keys, width = problem.operand(2).shape
        return Sizing(None, (heads, depth, shared_heads, width), (batch, queries, keys))

    def draw(
        self, problem: Problem, index: int, values: Tensor, generator: torch.Generator
    ) -> bool:
        if index == 3:
            _draw_mask(problem, values, generator)
        elif index < 2:
            spread = (abs(scale_of(problem)) or 1) * problem.input.shape[-1] ** 0.5
            bound = (3 * _SPREAD_OF_SCORES / spread) ** 0.5
            values.uniform_(-bound, bound, generator=generator)
        return index != 2

    def output(
        self,
        op: Op,
        params: AttentionParams,
        operands: Sequence[Any],
        dtype: torch.dtype,
        device: Device,
    ) -> TensorSpec:
        shape = (*operands[0].shape[:3], operands[2].shape[3])
        return TensorSpec.in_order(shape, (*params.order, 3))

    def torch_runner(self, problem: Problem) -> Runner:
        params, output = params_of(problem), problem.output
        options: dict[str, Any] = {"is_causal": params.is_causal, "scale": params.scale}
        options["enable_gqa"] = sharers(problem) > 1

        attend = partial(F.scaled_dot_product_attention, **options)
        if params.mask_replaces:
            attend = partial(_with_replaced_scores, scale_of(problem))
        elif params.is_causal and problem.mask:
            attend = partial(_causal_with_mask, attend)

        def run(*operands: Any) -> torch.Tensor:
            result = attend(*operands)
            if output.has_strides(result.stride()):
                return result.as_strided(output.shape, output.strides)
            return result.new_empty_strided(output.shape, output.strides).copy_(result)

        return run

    def reference(
        self, problem: Problem, operands: Sequence[Any], kept_as: torch.dtype
    ) -> torch.Tensor:
        query, key, value, mask = operands
        (batch, heads, queries, _), keys = query.shape, key.shape[2]
        total = query.new_empty((batch, heads, queries, value.shape[3]), dtype=kept_as)
        mask = None if mask is None else mask.expand(batch, heads, queries, keys)
        shared = torch.arange(heads, device=query.device) // sharers(problem)
        at_once = max(1, PIECE // (heads * keys))
        for sample, start in itertools.product(range(batch), range(0, queries, at_once)):
            rows = (sample, slice(None), slice(start, start + at_once))
            scores = query[rows].double() @ key[sample, shared].double().mT * scale_of(problem)
            weights = weights_of(problem, scores, None if mask is None else mask[rows], start)
            total[rows] = weights @ value[sample, shared].double()
        return total

    def reduction_length(self, problem: Problem) -> int:
        """The scores' products are shared out among the outputs."""
        (keys, depth), width = problem.weight.shape[2:], problem.output.shape[3]
        return keys + math.ceil(keys * depth / width)

    def channel_axis(self, problem: Problem) -> ChannelAxis | None:
        return ChannelAxis(2, -1, -1)

    def broadcast_bias(self, problem: Problem, bias: torch.Tensor) -> torch.Tensor:
        raise TypeError("attention has no bias")
