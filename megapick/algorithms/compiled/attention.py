"""The work of attention.c."""

import torch

from megapick.algorithms.compiled import blocking, contract, library
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm
from megapick.core.caching import cached_property
from megapick.core.operators import attention, sizes
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime.prepared import Operand, PreparedCall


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


def _bound(problem: Problem, is_softmax: bool = False) -> library.Bound:
    params, work = attention.params_of(problem), sizes.work(problem)
    batch, heads, queries, depth = problem.input.shape
    threads = blocking.threads_for(problem, work)
    # Each block of queries reads all the keys and values.
    vectors = blocking.Axis(blocking.count_vectors(queries), library.known_target().most_vectors, 1)
    fields = {
        "dtype": library.DTYPES.index(problem.dtype),
        "threads": threads,
        "steals_from": blocking.threads_to_steal_from(threads, work),
        "blocks": blocking.count_parts(threads, vectors, batch * heads),
    }
    specs = [*(spec and _readable(spec) for spec in problem.operands), problem.output]
    details = contract.Attention(
        batch=batch,
        heads=heads,
        sharers=attention.sharers(problem),
        queries=queries,
        keys=problem.weight.shape[2],
        depth=depth,
        width=problem.output.shape[3],
        step=tuple(map(_strides, specs)),
        is_causal=params.is_causal,
        is_bool_mask=params.has_bool_mask,
        mask_replaces=params.mask_replaces,
        is_softmax=is_softmax or params.mask_replaces,
        in_pairs=_in_pairs(problem),
        scale=attention.scale_of(problem),
    )
    return library.bind("attention", [fields], details)


class FusedAttention(Algorithm):
    name = "c_attention"
    takes_any_operator = is_for_any_size = True

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return version_of(("gathered.h", "attention.c"), [__name__, blocking.__name__])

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
        return _bound(problem).scratch_bytes + problem.nbytes(*copied)

    def prepare(self, problem: Problem, is_softmax: bool = False) -> PreparedCall:
        """`is_softmax`: for a graph's node that was written with one."""
        function, scratch_bytes = _bound(problem, is_softmax)
        return PreparedCall(
            function,
            tuple(spec and Operand(i, _readable(spec)) for i, spec in enumerate(problem.operands)),
            problem.output,
            scratch_bytes,
            problem.dtype,
            problem.device.location,
            lambda other: self.prepare(other) if self.supports(other) else None,
        )
