"""The work of attention.c, attention_gradient.c and few_queries.c."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from megapick.algorithms.compiled import blocking, contract, library
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm
from megapick.core.caching import cached_property
from megapick.core.operators import attention, sizes
from megapick.core.problem import Problem, TensorSpec
from megapick.errors import OutsideGuardsError
from megapick.runtime.prepared import Operand, PreparedCall

_MOST_QUERIES = 4  # more fill enough of the lanes of attention.c
_KEYS_IN_A_SPAN = 256
_READING_A_NUMBER = 16  # from memory, in multiplications


def _readable(spec: TensorSpec) -> TensorSpec:
    """As it lies, unless its rows have gaps."""
    return spec if spec.strides[3] == 1 or spec.shape[3] == 1 else TensorSpec.dense(spec.shape)


def _strides(spec: TensorSpec | None) -> tuple[int, ...]:
    """By batch, head and row. An axis of one element is broadcast."""
    return tuple(spec.strides[axis] if spec and spec.shape[axis] > 1 else 0 for axis in range(3))


def _in_pairs(problem: Problem) -> bool:
    """Queries and keys are then read two numbers at a time."""
    strides = (*_strides(_readable(problem.input)), *_strides(_readable(problem.weight)))
    is_even = not any(size % 2 for size in (problem.input.shape[3], *strides))
    return problem.dtype == torch.bfloat16 and library.has("pairs") and is_even


def _details(problem: Problem, is_softmax: bool, in_pairs: bool) -> contract.Attention:
    params, (batch, heads, rows, depth) = attention.params_of(problem), problem.input.shape
    specs = [*(spec and _readable(spec) for spec in problem.operands), problem.output]
    return contract.Attention(
        batch=batch,
        heads=heads,
        sharers=attention.sharers(problem),
        queries=rows // 2 if problem.op == "attention_grad" else rows,
        keys=problem.weight.shape[2],
        depth=depth,
        width=problem.output.shape[3],
        step=tuple(map(_strides, specs)),
        is_causal=params.is_causal,
        is_bool_mask=params.has_bool_mask,
        mask_replaces=params.mask_replaces,
        is_softmax=is_softmax or params.mask_replaces,
        in_pairs=in_pairs,
        scale=attention.scale_of(problem),
    )


def _fields(problem: Problem, work: int) -> dict[str, int]:
    threads = blocking.threads_for(problem, work)
    return {
        "dtype": library.DTYPES.index(problem.dtype),
        "threads": threads,
        "steals_from": blocking.threads_to_steal_from(threads, work),
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionCall(PreparedCall):
    algorithm: "FusedAttention"
    problem: Problem
    is_softmax: bool

    def bound_to(self, problem: Problem) -> library.Bound:
        """The same kernel on other keys, values or mask."""
        given: Any = [spec and spec.shape for spec in problem.operands]
        if attention.why_unfit(*given) or not self.algorithm.supports(problem):
            raise OutsideGuardsError(f"{self.algorithm.name} cannot take {problem}")
        return self.algorithm.bound(problem, self.is_softmax)


class FusedAttention(Algorithm):
    name, function, op = "c_attention", "attention", "attention"
    files: tuple[str, ...] = ("gathered.h", "attention.c")
    takes_any_operator = is_for_any_size = True

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return version_of(self.files, [__name__, blocking.__name__])

    def supports(self, problem: Problem) -> bool:
        mask = problem.mask
        return (
            problem.op == self.op
            and problem.device.kind == "cpu"
            and not problem.flags.disabled_attention
            and problem.dtype in (torch.float32, torch.bfloat16)
            and (mask is None or mask.shape[3] == problem.weight.shape[2])
            and not library.why_missing()
        )

    def _phases(self, problem: Problem) -> list[dict[str, int]]:
        fields, (batch, heads, queries, _) = (
            _fields(problem, sizes.work(problem)),
            problem.input.shape,
        )
        # Each block of queries reads all the keys and values.
        most = library.known_target().most_vectors
        vectors = blocking.Axis(blocking.count_vectors(queries), most, overhead=1)
        return [
            fields | {"blocks": blocking.count_parts(fields["threads"], vectors, batch * heads)}
        ]

    def bound(self, problem: Problem, is_softmax: bool = False) -> library.Bound:
        details = _details(problem, is_softmax, self._is_in_pairs(problem))
        return library.bind(self.function, self._phases(problem), details)

    def _is_in_pairs(self, problem: Problem) -> bool:
        return _in_pairs(problem)

    def workspace_bytes(self, problem: Problem) -> int:
        copied = (spec for spec in problem.operands if spec and _readable(spec) != spec)
        return self.bound(problem).scratch_bytes + problem.nbytes(*copied)

    def prepare(self, problem: Problem, is_softmax: bool = False) -> PreparedCall:
        """`is_softmax`: for a graph's node that was written with one."""
        function, scratch_bytes = self.bound(problem, is_softmax)
        return AttentionCall(
            function,
            tuple(spec and Operand(i, _readable(spec)) for i, spec in enumerate(problem.operands)),
            problem.output,
            scratch_bytes,
            problem.dtype,
            problem.device.location,
            lambda other: self.prepare(other, is_softmax) if self.supports(other) else None,
            algorithm=self,
            problem=problem,
            is_softmax=is_softmax,
        )


class RoundingAttention(FusedAttention):
    """For float32 tensors that may be multiplied in bfloat16."""

    name = "c_attention_rounding"

    def supports(self, problem: Problem) -> bool:
        is_allowed = problem.precision == "bfloat16" and problem.dtype == torch.float32
        has_pairs = is_allowed and library.has("pairs") and problem.input.shape[3] % 2 == 0
        return has_pairs and super().supports(problem)

    def _is_in_pairs(self, problem: Problem) -> bool:
        return True


class AttentionGradient(FusedAttention):
    name, function, op = "c_attention_gradient", "attention_gradient", "attention_grad"
    files = (*FusedAttention.files, "attention_gradient.c")

    def supports(self, problem: Problem) -> bool:
        return problem.dtype == torch.float32 and super().supports(problem)

    def _phases(self, problem: Problem) -> list[dict[str, int]]:
        return [_fields(problem, sizes.work(problem))]


class FewQueries(FusedAttention):
    name, function = "c_few_queries", "few_queries"
    files = (*FusedAttention.files, "few_queries.c")

    def is_promising(self, problem: Problem) -> bool:
        return problem.input.shape[2] <= _MOST_QUERIES

    def _phases(self, problem: Problem) -> list[dict[str, int]]:
        read = problem.weight.numel + problem.operand(2).numel
        fields = _fields(problem, sizes.work(problem) + _READING_A_NUMBER * read)
        fields["splits"] = math.ceil(problem.weight.shape[2] / _KEYS_IN_A_SPAN)
        return blocking.in_spans(fields, problem.output.numel)
