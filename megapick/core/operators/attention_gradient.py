"""The gradients of attention's query, key and value, which are all as deep as each other.

A problem has four operands and one output, so rows are stacked. The first operand has the queries
and then the output's gradient. The output has the gradients of the queries, the keys and the
values, for each of the query's heads.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from megapick.core.algorithm import Runner
from megapick.core.device import Device
from megapick.core.operators import attention
from megapick.core.operators.base import PIECE
from megapick.core.problem import AttentionParams, Op, Problem, TensorSpec

Tensor = torch.Tensor

_PRODUCTS = 5  # the scores, their gradient, and one for each result


def queries_in(stacked: Sequence[int]) -> tuple[int, ...]:
    """The shape of the queries alone."""
    return (*stacked[:2], stacked[2] // 2, *stacked[3:])


class AttentionGradient(attention.Attention):
    def output(
        self,
        op: Op,
        params: AttentionParams,
        operands: Sequence[Any],
        dtype: torch.dtype,
        device: Device,
    ) -> TensorSpec:
        batch, heads, queries, depth = queries_in(operands[0].shape)
        rows = queries + 2 * operands[1].shape[2]
        return TensorSpec.in_order((batch, heads, rows, depth), (*attention.HEADS_INSIDE, 3))

    def torch_runner(self, problem: Problem) -> Runner:
        params, output = attention.params_of(problem), problem.output
        attend: Any = partial(
            F.scaled_dot_product_attention, is_causal=params.is_causal, scale=params.scale
        )

        def run(stacked: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            query, grad = stacked.chunk(2, 2)
            shared = (t.repeat_interleave(attention.sharers(problem), 1) for t in (key, value))
            heads: Any = [t.detach().requires_grad_() for t in (query, *shared)]
            with torch.inference_mode(False), torch.enable_grad():
                attended = attend(*heads, mask)
                grads = torch.autograd.grad(attended, heads, grad)
            result = stacked.new_empty_strided(output.shape, output.strides)
            return torch.cat(grads, 2, out=result)

        return run

    def reference(self, problem: Problem, operands: Sequence[Any], kept_as: torch.dtype) -> Tensor:
        stacked, key, value, mask = operands
        (batch, heads, queries, _), keys = queries_in(stacked.shape), key.shape[2]
        total = stacked.new_zeros(problem.output.shape, dtype=torch.float64)
        of_queries, of_keys, of_values = total.split([queries, keys, keys], 2)
        mask = None if mask is None else mask.expand(batch, heads, queries, keys)
        shared = torch.arange(heads) // attention.sharers(problem)
        at_once, scale = max(1, PIECE // (heads * keys)), attention.scale_of(problem)
        for sample, start in itertools.product(range(batch), range(0, queries, at_once)):
            rows = (sample, slice(None), slice(start, start + at_once))
            query, grad = (half[rows].double() for half in stacked.chunk(2, 2))
            own_key, own_value = key[sample, shared].double(), value[sample, shared].double()
            own_mask = None if mask is None else mask[rows]
            weights = attention.weights_of(problem, query @ own_key.mT * scale, own_mask, start)
            of_weights = grad @ own_value.mT
            of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
            of_queries[rows] = of_scores @ own_key * scale
            of_keys[sample] += of_scores.mT @ query * scale
            of_values[sample] += weights.mT @ grad
        return total.to(kept_as)

    def reduction_length(self, problem: Problem) -> int:
        return max(problem.input.shape[2], problem.weight.shape[2]) + 2 * problem.input.shape[3]

    def work(self, problem: Problem) -> int:
        return _PRODUCTS * math.prod(queries_in(problem.input.shape)) * problem.weight.shape[2]

    def channel_axis(self, problem: Problem) -> None:
        return None
