"""The work of attention.c."""

import functools
import math
import struct

import torch

from megapick.algorithms.compiled import blocking, library
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm
from megapick.core.operators import attention, sizes
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime.prepared import Operand, PreparedCall

_KEYS_AT_ONCE = 96  # as in attention.c


def _readable(spec: TensorSpec) -> TensorSpec:
    """As it lies, unless its rows have gaps."""
    return spec if spec.strides[3] == 1 or spec.shape[3] == 1 else TensorSpec.dense(spec.shape)


def _strides(spec: TensorSpec | None) -> list[int]:
    """By batch, head and row. An axis of one element is broadcast."""
    return [spec.strides[axis] if spec and spec.shape[axis] > 1 else 0 for axis in range(3)]


def _in_pairs(problem: Problem) -> bool:
    """Queries and keys are then read two numbers at a time."""
    strides = (*_strides(_readable(problem.input)), *_strides(_readable(problem.weight)))
    is_even = not any(size % 2 for size in (problem.input.shape[3], *strides))
    return problem.dtype == torch.bfloat16 and library.has("pairs") and is_even


def _scratch_bytes(problem: Problem) -> int:
    depth, width = problem.input.shape[3], problem.output.shape[3]
    panels = map(blocking.totals_bytes, (depth, _KEYS_AT_ONCE, width))
    widened = 4 * _KEYS_AT_ONCE * max(depth, width) * (problem.dtype != torch.float32)
    table = blocking.POINTER_BYTES * max(depth, width, _KEYS_AT_ONCE)
    return blocking.scratch_bytes(*panels, table, widened)


class FusedAttention(Algorithm):
    name = "c_attention"
    takes_any_operator = is_for_any_size = True

    @functools.cached_property
    def version(self) -> str:  # type: ignore[override]
        return version_of(("gathered.h", "attention.c"), [__name__])

    def supports(self, problem: Problem) -> bool:
        mask = problem.mask
        return (
            problem.op == "attention"
            and problem.device.kind == "cpu"
            and not problem.flags.disabled_attention
            and problem.dtype in (torch.float32, torch.bfloat16)
            and (mask is None or mask.shape[3] == problem.weight.shape[2])
            and not library.why_missing()
        )

    def workspace_bytes(self, problem: Problem) -> int:
        copied = (spec for spec in problem.operands if spec and _readable(spec) != spec)
        return problem.flags.threads * _scratch_bytes(problem) + problem.nbytes(*copied)

    def prepare(self, problem: Problem) -> PreparedCall:
        params, work = attention.params_of(problem), sizes.work(problem)
        specs = [spec and _readable(spec) for spec in problem.operands]
        batch, heads, queries, depth = problem.input.shape
        panels = math.ceil(blocking.count_vectors(queries) / library.known_target().most_vectors)
        threads = min(blocking.threads_for(problem, work), batch * heads * panels)
        fields = {
            "dtype": library.DTYPES.index(problem.dtype),
            "threads": threads,
            "steals_from": blocking.threads_to_steal_from(threads, work),
            "scratch_bytes": _scratch_bytes(problem),
        }
        details = struct.pack(
            "26qd",
            *(batch, heads, attention.sharers(problem)),
            *(queries, problem.weight.shape[2], depth, problem.output.shape[3]),
            *(step for spec in (*specs, problem.output) for step in _strides(spec)),
            *(
                params.is_causal,
                params.has_bool_mask,
                params.mask_replaces,
                _in_pairs(problem),
                attention.scale_of(problem),
            ),
        )
        return PreparedCall(
            library.bind("attention", [fields], details=details),
            tuple(spec and Operand(place, spec) for place, spec in enumerate(specs)),
            problem.output,
            threads * fields["scratch_bytes"],
            problem.dtype,
            problem.device.location,
            lambda other: self.prepare(other) if self.supports(other) else None,
        )
