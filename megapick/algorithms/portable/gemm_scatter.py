"""A transposed convolution, or an input gradient, as one GEMM whose columns are then scattered."""

import itertools
import math

import torch

from megapick.algorithms.common import crop, derive, windows
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.operators.convolution import (
    known_operands,
    padded_shape,
    per_channel,
    solved_for,
)
from megapick.core.problem import MatmulParams, Problem, TensorSpec
from megapick.runtime import layouts

_LARGEST_KERNEL = 64  # each of its elements is a call
_LARGEST_COLUMNS_BYTES = 256 << 20


def _columns_shape(problem: Problem) -> tuple[int, int, int]:
    features = problem.operand(known_operands(problem)["features"]).shape
    return features[0], problem.weight.numel // features[1], math.prod(features[2:])


class GemmScatter(Rewrite):
    name = "gemm_scatter"
    multiplies = True

    def supports(self, problem: Problem) -> bool:
        return (
            problem.op != "matmul"
            and solved_for(problem) == "image"
            and problem.geometry.groups == 1
            and math.prod(problem.weight.shape[2:]) <= _LARGEST_KERNEL
            and math.prod(_columns_shape(problem)) * problem.dtype.itemsize
            <= _LARGEST_COLUMNS_BYTES
        )

    def subproblem(self, problem: Problem) -> Problem:
        images, rows, pixels = _columns_shape(problem)
        depth = problem.weight.shape[0]
        matrix = TensorSpec.dense((depth, rows)).swapped()
        features = TensorSpec.dense((images, depth, pixels))
        return derive(problem, "matmul", MatmulParams(), matrix, features, None, weights="changing")

    def workspace_bytes(self, problem: Problem) -> int:
        inner = self.subproblem(problem)
        return problem.nbytes(inner.output, inner.weight, problem.output)

    def around(self, problem: Problem, inner: Runner) -> Runner:
        geometry, kernel, known = (
            problem.geometry,
            problem.weight.shape[2:],
            known_operands(problem),
        )
        canvas_spec = TensorSpec.dense(padded_shape(problem.output.shape, geometry))
        every = (slice(None),) * 2
        offsets: list[tuple[slice | int, ...]] = [
            (*every, *offset) for offset in itertools.product(*map(range, kernel))
        ]

        def run(*operands: torch.Tensor) -> torch.Tensor:
            features, weight = operands[known["features"]], operands[known["filter"]]
            columns = inner(weight.flatten(1).t(), features.flatten(2), None)
            columns = columns.view(len(features), -1, *kernel, *features.shape[2:])
            canvas = layouts.allocate(problem, canvas_spec).zero_()
            targets = windows(canvas, kernel, features.shape[2:], geometry)
            for offset in offsets:
                targets[offset].add_(columns[offset])
            output = layouts.laid_out(
                crop(canvas, problem.output.shape[2:], geometry.padding), problem.output
            )
            return output.add_(per_channel(operands[2], len(kernel))) if problem.bias else output

        return run
