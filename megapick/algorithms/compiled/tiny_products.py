"""The work of tiny_products.c."""

import math

import torch

from megapick.algorithms.common import without_gaps
from megapick.algorithms.compiled import blocking, contract, library, tiles
from megapick.algorithms.compiled.contract import Constant
from megapick.algorithms.compiled.tiles import Box, Extent
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm
from megapick.core.caching import cached_property
from megapick.core.operators import sizes
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime.prepared import Operand, PreparedCall

_MOST_NUMBERS = 1024  # in the three matrices of one product
_NUMBERS_IN_A_TILE = 384  # so that a task's vectors stay in the nearest cache
_SMALLEST_BATCH = 256


def _readable(spec: TensorSpec) -> TensorSpec:
    """Matrix after matrix, each by rows or by columns as it lies."""
    swapped = without_gaps(spec).swapped()
    return swapped.swapped() if swapped.is_contiguous else TensorSpec.dense(spec.shape)


def _numbers(problem: Problem) -> list[int]:
    return [math.prod(spec.shape[-2:]) for spec in (problem.input, problem.weight, problem.output)]


class TinyProducts(Algorithm):
    name = "c_tiny_products"
    is_for_any_size = True

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return version_of(("interleaving.h", "tiny_products.c"), (__name__, tiles.__name__))

    def supports(self, problem: Problem) -> bool:
        if problem.op != "matmul" or problem.device.kind != "cpu" or problem.bias:
            return False
        left, right = problem.input.shape, problem.weight.shape
        return (
            len(left) > 2
            and left[:-2] == right[:-2]
            and left[-1] <= Constant.LONGEST_K_BLOCK
            and sum(_numbers(problem)) <= _MOST_NUMBERS
            and max(_numbers(problem)) * math.prod(left[:-2]) < tiles.MOST_ELEMENTS
            and problem.dtype in (*library.FLOATS, torch.float64)
            and problem.output.is_contiguous
            and not library.why_missing()
        )

    def is_promising(self, problem: Problem) -> bool:
        return math.prod(problem.input.shape[:-2]) >= _SMALLEST_BATCH

    def _bound(self, problem: Problem) -> library.Bound:
        count, numbers = math.prod(problem.input.shape[:-2]), _numbers(problem)
        lanes = library.known_target().lanes * 4 // max(4, problem.dtype.itemsize)
        tile = max(1, min(_NUMBERS_IN_A_TILE // sum(numbers), count // lanes))
        extents = (Extent(1), Extent(1), Extent(tile, 0, tile))
        first, second, result = (
            Box(TensorSpec.dense((1, size, 1, 1, count), True), size, extents, lanes)
            for size in numbers
        )
        left, right = _readable(problem.input), _readable(problem.weight)
        product = contract.Product(
            batch=(1, 1, tile),
            rows=left.shape[-2],
            depth=left.shape[-1],
            columns=right.shape[-1],
            left=contract.Strides(*left.strides[-2:], (0, 0, first.own_steps[-1])),
            right=contract.Strides(*right.swapped().strides[-2:], (0, 0, second.own_steps[-1])),
        )
        source, other, target = (contract.Box(**box.fields()) for box in (first, second, result))
        work = sizes.work(problem) + lanes * count * sum(numbers)  # most of it is moving them
        threads = blocking.threads_for(problem, work)
        fields = {
            "images": 1,
            "dtype": library.DTYPES.index(problem.dtype),
            "threads": threads,
            "steals_from": blocking.threads_to_steal_from(threads, work),
        }
        tiling = contract.Tiling(source, target, (1, 1, math.ceil(count / tile)))
        return library.bind("tiny_products", [fields], tiling, other, product)

    def workspace_bytes(self, problem: Problem) -> int:
        operands = (problem.input, problem.weight)
        copied = (spec for spec in operands if not spec.has_strides(_readable(spec).strides))
        return self._bound(problem).scratch_bytes + problem.nbytes(*copied)

    def prepare(self, problem: Problem) -> PreparedCall:
        function, scratch_bytes = self._bound(problem)
        left, right = (Operand(place, _readable(problem.operand(place))) for place in range(2))
        return PreparedCall(
            function,
            (left, right, None, None),
            problem.output,
            scratch_bytes,
            problem.dtype,
            problem.device.location,
        )
