"""The work of packing_gemm.c and double_gemm.c."""

import functools
import math
from typing import NamedTuple

import torch

from megapick.algorithms.common import single_stride
from megapick.algorithms.compiled import blocking, contract, library
from megapick.algorithms.compiled.blocking import Axis, round_up
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm
from megapick.core.caching import cached_property
from megapick.core.operators import matmul, sizes
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime.prepared import Operand, PreparedCall

_BATCH_AXES = 3
_LONGEST_CHUNK, _CHUNKS_IN_A_SPAN = 1024, 16  # the order of a sum follows from these and its length
_LONGEST_DOUBLE_CHUNK = 192
_MOST_ROWS, _MOST_COLUMNS = 1536, 512  # in a block
_MOST_ROWS_TO_ROUND = 576  # whose sums wait in the scratch
_ROWS_AT_ONCE = 96
_FEWEST_ROWS = 8  # that repay packing the right operand, unless a race at that size says otherwise
_PACKING_COST, _FETCHING_COST = 24, 8  # of a number, in multiplications
# For a phase that packs the right operand once.
_GAIN_FOR_SHARING, _MOST_SHARED_BYTES = 1.05, 32 << 20


class _BatchAxis(NamedTuple):
    """Of the batch."""

    size: int = 1
    left: int = 0
    right: int = 0


class _Product(NamedTuple):
    batch: list[_BatchAxis]
    rows: int
    depth: int
    columns: int
    left: tuple[int, int]  # the strides from line to line, and from term to term
    right: tuple[int, int]


def _readable(spec: TensorSpec) -> TensorSpec:
    is_so = 1 in spec.strides[-2:] or 1 in spec.shape[-2:]
    return spec if is_so else TensorSpec.dense(spec.shape)


def _strides(line: int, terms: int, term: int) -> tuple[int, int]:
    """An axis of one element may be said to have a step of 1."""
    if term == 1 or (terms == 1 and line != 1):
        return line, 1
    return 1, term


def _lower(problem: Problem) -> _Product | None:
    if min(len(problem.input.shape), len(problem.weight.shape)) < 2:
        return None
    left, right = _readable(problem.input), _readable(problem.weight)
    right = right.swapped() if problem.is_linear else right
    *batch, rows, columns = problem.output.shape
    depth, row_stride = left.shape[-1], left.strides[-2]

    def step(spec: TensorSpec, axis: int) -> int:
        return spec.strides[axis] if len(spec.shape) >= -axis and spec.shape[axis] > 1 else 0

    axes: list[_BatchAxis] = []
    for axis, size in enumerate(batch, start=-2 - len(batch)):
        inner = _BatchAxis(size, step(left, axis), step(right, axis))
        if axes and axes[-1][1:] == (size * inner.left, size * inner.right):
            inner = inner._replace(size=size * axes.pop().size)
        axes += [inner] if inner.size > 1 else []
    if axes and not axes[-1].right and left.strides[-1] == 1:
        # One right matrix serves these, so they are more rows.
        merged = single_stride((axes[-1].size, rows), (axes[-1].left, row_stride))
        if merged is not None:
            rows, row_stride = rows * axes.pop().size, merged
    if len(axes) > _BATCH_AXES:
        return None
    return _Product(
        [_BatchAxis()] * (_BATCH_AXES - len(axes)) + axes,
        *(rows, depth, columns),
        _strides(row_stride, depth, left.strides[-1]),
        _strides(right.strides[-1], depth, right.strides[-2]),
    )


def rows_for_each_packing(problem: Problem) -> int:
    product = _lower(problem)
    return product.rows if product else 0


def _block(
    product: _Product, most_rows: int, copies: int, threads: int, may_share: bool
) -> tuple[int, int, bool]:
    """The rows and columns of a task, and whether the right operand is best packed beforehand."""
    lanes = library.known_target().lanes
    vectors = blocking.count_vectors(product.columns)
    columns = Axis(vectors, _MOST_COLUMNS / lanes, _PACKING_COST / lanes)

    def best(cost_of_right: int) -> tuple[blocking.Grid, float]:
        rows = Axis(product.rows, most_rows, cost_of_right)
        grid = blocking.divide(threads, rows, columns, copies)
        return grid, blocking.cost_of(grid, threads, rows, columns, copies)

    (alone, cost_alone), (shared, cost_shared) = best(_PACKING_COST), best(_FETCHING_COST)
    cost_shared += copies * _PACKING_COST * vectors / threads
    is_shared = may_share and cost_alone > _GAIN_FOR_SHARING * cost_shared
    blocks, splits = shared if is_shared else alone
    return math.ceil(product.rows / blocks), lanes * math.ceil(vectors / splits), is_shared


@functools.lru_cache(16)
def _bound(name: str, problem: Problem, target: object) -> library.Bound:
    """Kept for each target, since a new size asks twice: for its memory, and to be prepared."""
    product, work = _lower(problem), sizes.work(problem)
    assert product is not None
    is_narrow, is_double = problem.dtype == torch.bfloat16, problem.dtype == torch.float64
    in_pairs, threads = is_narrow and library.has("pairs"), blocking.threads_for(problem, work)
    longest = _LONGEST_DOUBLE_CHUNK if is_double else _LONGEST_CHUNK << in_pairs
    chunk = round_up(blocking.block_size(product.depth, longest), 2)
    chunks, matrices = math.ceil(product.depth / chunk), math.prod(a.size for a in product.batch)
    spans = 1 if is_double else math.ceil(chunks / _CHUNKS_IN_A_SPAN)
    sums_wait = is_narrow and chunks > 1
    most_rows = _MOST_ROWS_TO_ROUND if sums_wait else _MOST_ROWS
    right_bytes = 4 * matrices * product.depth * product.columns
    may_share = not is_double and right_bytes <= _MOST_SHARED_BYTES
    rows, columns, is_shared = _block(product, most_rows, matrices * spans, threads, may_share)
    fields = {
        "dtype": 0 if is_double else library.DTYPES.index(problem.dtype),
        "threads": threads,
        "steals_from": blocking.threads_to_steal_from(threads, work),
        "splits": spans,
    }
    counts, lefts, rights = zip(*product.batch, strict=True)
    details = contract.Product(
        batch=counts,
        rows=product.rows,
        depth=product.depth,
        columns=product.columns,
        left=contract.Strides(*product.left, lefts),
        right=contract.Strides(*product.right, rights),
        block_rows=rows,
        block_columns=columns,
        rows_at_once=min(rows, _ROWS_AT_ONCE),
        chunk=chunk,
        in_pairs=in_pairs,
        is_packed_first=is_shared,
    )
    phases = blocking.in_spans(fields, problem.output.numel)
    if is_shared:
        phases.insert(0, fields | {"stage": contract.Stage.PREPARING})
    return library.bind(name.removeprefix("c_"), phases, details)


class PackingGemm(Algorithm):
    name = "c_packing_gemm"
    files: tuple[str, ...] = ("spans.h", "packing_gemm.c")
    is_for_any_size = True

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return version_of(self.files, (__name__, blocking.__name__))

    def supports(self, problem: Problem) -> bool:
        return (
            problem.op == "matmul"
            and problem.device.kind == "cpu"
            and self._covers(problem)
            and matmul.has_row_bias(problem)
            and _lower(problem) is not None
            and not library.why_missing()
        )

    def _covers(self, problem: Problem) -> bool:
        # One constant matrix is packed once, by the other kernels.
        is_packed_once = problem.has_constant_weight and matmul.as_gemm(problem)
        return problem.dtype in (torch.float32, torch.bfloat16) and not is_packed_once

    def algorithms(self, problem: Problem) -> list[Algorithm]:
        return [self]  # on few rows too, where only a race at that very size can tell

    def is_promising(self, problem: Problem) -> bool:
        return rows_for_each_packing(problem) >= _FEWEST_ROWS

    def _resized(self, problem: Problem) -> PreparedCall | None:
        is_fit = self.supports(problem) and self.is_promising(problem)
        return self.prepare(problem) if is_fit else None

    def workspace_bytes(self, problem: Problem) -> int:
        copied = (spec for spec in (problem.input, problem.weight) if _readable(spec) != spec)
        return _bound(self.name, problem, library.target()).scratch_bytes + problem.nbytes(*copied)

    def prepare(self, problem: Problem) -> PreparedCall:
        function, scratch_bytes = _bound(self.name, problem, library.target())
        return PreparedCall(
            function,
            (
                Operand(0, _readable(problem.input)),
                Operand(1, _readable(problem.weight)),
                problem.bias and Operand(2, TensorSpec.dense(problem.bias.shape)),
                None,
            ),
            problem.output,
            scratch_bytes,
            problem.dtype,
            problem.device.location,
            self._resized,
        )


class DoubleGemm(PackingGemm):
    name, files = "c_double_gemm", (*PackingGemm.files, "double_gemm.c")

    def _covers(self, problem: Problem) -> bool:
        return problem.dtype == torch.float64
