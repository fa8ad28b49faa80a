"""torch's back ends for attention on a GPU, each called by its own operator, so no flag changes."""

import math
from typing import Any

import torch

from megapick.core.algorithm import Algorithm, Runner
from megapick.core.operators import attention
from megapick.core.problem import HALF_DTYPES, Problem
from megapick.runtime.torch_internals import ATTENTION_BACK_ENDS

_MULTIPLE = 8  # of the depth, and of the stride of a mask's rows


def _additive(mask: torch.Tensor, query: torch.Tensor, keys: int) -> torch.Tensor:
    """As the fused back ends take a mask: numbers, in aligned rows, for every head."""
    rows = query.new_zeros((*mask.shape[:3], math.ceil(keys / _MULTIPLE) * _MULTIPLE))[..., :keys]
    rows.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else rows.copy_(mask)
    return rows.expand(*query.shape[:3], keys)


class _BackEnd(Algorithm):
    takes_any_operator = True

    def supports(self, problem: Problem) -> bool:
        return (
            problem.op == "attention"
            and problem.device.kind == "cuda"
            and self.name.removesuffix("_attention") not in problem.flags.disabled_attention
            and not attention.params_of(problem).mask_replaces
            and not (attention.params_of(problem).is_causal and problem.mask)
            and self.fits(problem)
        )

    def fits(self, problem: Problem) -> bool:
        """What all the fused back ends need. They read sixteen bytes at a time."""
        return all(
            spec.strides[3] == 1
            and spec.alignment == 16
            and not any(n % _MULTIPLE for n in (spec.shape[3], *spec.strides[:3]))
            for spec in map(problem.operand, range(3))
        )

    def workspace_bytes(self, problem: Problem) -> int:
        mask = problem.mask
        return problem.dtype.itemsize * (mask.numel if mask else 0)

    def options(self, problem: Problem) -> dict[str, Any]:
        return {"compute_log_sumexp": False}

    def prepare(self, problem: Problem) -> Runner:
        operator, params = ATTENTION_BACK_ENDS[self.name], attention.params_of(problem)
        options = self.options(problem) | {"is_causal": params.is_causal, "scale": params.scale}
        takes_mask = self.name != FlashAttention.name

        def run(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any) -> Any:
            bias = None if mask is None else _additive(mask, query, key.shape[2])
            return operator(query, key, value, *[bias] * takes_mask, **options)[0]

        return run


class FlashAttention(_BackEnd):
    name = "flash_attention"

    def fits(self, problem: Problem) -> bool:
        (queries, depth), keys = problem.input.shape[2:], problem.weight.shape[2]
        # Its causal mask starts from the last key, and torch's from the first.
        is_square = queries == keys or not attention.params_of(problem).is_causal
        is_plain = problem.mask is None and depth == problem.output.shape[3] <= 256
        return super().fits(problem) and problem.dtype in HALF_DTYPES and is_plain and is_square

    def options(self, problem: Problem) -> dict[str, Any]:
        return {}


class EfficientAttention(_BackEnd):
    name = "efficient_attention"

    def fits(self, problem: Problem) -> bool:
        is_plain = problem.dtype != torch.float64 and attention.sharers(problem) == 1
        return super().fits(problem) and is_plain


class CudnnAttention(_BackEnd):
    name = "cudnn_attention"

    def fits(self, problem: Problem) -> bool:
        is_narrow = max(problem.input.shape[3], problem.output.shape[3]) <= 128
        is_plain = problem.dtype in HALF_DTYPES and problem.weight.shape[2] > 1
        return super().fits(problem) and is_narrow and is_plain


class MathAttention(_BackEnd):
    name = "math_attention"

    def fits(self, problem: Problem) -> bool:
        return True

    def workspace_bytes(self, problem: Problem) -> int:
        scores = math.prod(problem.input.shape[:3]) * problem.weight.shape[2]
        return 3 * scores * max(4, problem.dtype.itemsize)

    def options(self, problem: Problem) -> dict[str, Any]:
        return {"enable_gqa": attention.sharers(problem) > 1}
