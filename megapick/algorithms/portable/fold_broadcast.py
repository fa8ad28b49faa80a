"""Batch dimensions that only one operand varies along, folded into its rows or columns."""

import math
from typing import NamedTuple

import torch

from megapick.algorithms.common import derive, merged
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.problem import MatmulParams, Problem, TensorSpec


class _Axes(NamedTuple):
    """The batch axes, by which operands vary along them."""

    both: list[int]
    left: list[int]
    right: list[int]
    neither: list[int]


def _aligned(problem: Problem, spec: TensorSpec) -> TensorSpec:
    """With the output's rank, and size 1 along every batch axis that it is repeated on."""
    missing = len(problem.output.shape) - len(spec.shape)
    sizes = [size if step else 1 for size, step in zip(spec.shape, spec.strides, strict=True)]
    shape = (*[1] * missing, *sizes[:-2], *spec.shape[-2:])
    return TensorSpec(shape, (0,) * missing + spec.strides, spec.alignment)


def _axes(problem: Problem) -> _Axes:
    left, right = (_aligned(problem, spec).shape for spec in (problem.input, problem.weight))
    axes = _Axes([], [], [], [])
    for axis in range(len(left) - 2):
        axes[2 * (left[axis] == 1) + (right[axis] == 1)].append(axis)
    return axes


def repeated_elements(problem: Problem) -> int:
    """How many elements the operands have once both are expanded to the whole batch."""
    matrices = sum(math.prod(spec.shape[-2:]) for spec in (problem.input, problem.weight))
    return math.prod(problem.output.shape[:-2]) * matrices


def distinct_elements(problem: Problem) -> int:
    return sum(_aligned(problem, spec).numel for spec in (problem.input, problem.weight))


class FoldBroadcast(Rewrite):
    name = "fold_broadcast"

    def supports(self, problem: Problem) -> bool:
        # For a single matrix, torch folds by itself wherever that takes no copy.
        if problem.op != "matmul" or len(problem.input.shape) < 2 or len(problem.weight.shape) < 3:
            return False
        return repeated_elements(problem) > distinct_elements(problem)

    def _groups(self, problem: Problem) -> tuple[list[list[int]], list[list[int]]]:
        """For each operand, the axes that merge into its batch, its rows and its columns."""
        axes, rank = _axes(problem), len(problem.output.shape)
        left = [axes.both + axes.neither + axes.right, [*axes.left, rank - 2], [rank - 1]]
        right = [axes.both + axes.neither + axes.left, [rank - 2], [*axes.right, rank - 1]]
        if not axes.both:
            left, right = ([batch + rows, columns] for batch, rows, columns in (left, right))
        return left, right

    def subproblem(self, problem: Problem) -> Problem:
        operands = zip((problem.input, problem.weight), self._groups(problem), strict=True)
        left, right = (merged(_aligned(problem, spec), groups) for spec, groups in operands)
        return derive(problem, "matmul", MatmulParams(), left, right, None)

    def workspace_bytes(self, problem: Problem) -> int:
        return (distinct_elements(problem) + problem.output.numel) * problem.dtype.itemsize

    def around(self, problem: Problem, inner: Runner) -> Runner:
        axes, rank, shape = _axes(problem), len(problem.output.shape), problem.output.shape
        aligned = [_aligned(problem, spec) for spec in (problem.input, problem.weight)]
        orders = [[axis for group in groups for axis in group] for groups in self._groups(problem)]
        folded = self.subproblem(problem)
        produced = [*axes.neither, *axes.both, *axes.left, rank - 2, *axes.right, rank - 1]
        unfolded = [1 if axis in axes.neither else shape[axis] for axis in produced]
        back = [produced.index(axis) for axis in range(rank)]

        def fold(tensor: torch.Tensor, index: int) -> torch.Tensor:
            distinct = tensor.as_strided(aligned[index].shape, aligned[index].strides)
            return distinct.permute(orders[index]).reshape(folded.operand(index).shape)

        def run(input: torch.Tensor, other: torch.Tensor, bias: None) -> torch.Tensor:
            result = inner(fold(input, 0), fold(other, 1), None)
            return result.view(unfolded).permute(back).expand(shape)

        return run
