"""Sizes padded with zeros to whole 16-byte words, without which a GPU uses no tensor cores."""

import math

import torch

from megapick.algorithms.common import crop, derive
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.operators import matmul
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import FULL_ALIGNMENT, Problem, TensorSpec
from megapick.runtime import layouts


def _grown(problem: Problem, index: int) -> TensorSpec | None:
    """A product grows along both axes of a matrix; a convolution along its channels."""
    if (spec := problem.operands[index]) is None:
        return None
    step = FULL_ALIGNMENT // problem.dtype.itemsize
    axes = (1,) if problem.op == "conv" and index == 0 else (0, 1)
    shape = [math.ceil(n / step) * step if axis in axes else n for axis, n in enumerate(spec.shape)]
    return TensorSpec.dense(shape, len(shape) > 2 and problem.output.has_channels_last_strides)


class PaddedSizes(Rewrite):
    name = "padded_sizes"

    def supports(self, problem: Problem) -> bool:
        # On a CPU no size is so much friendlier that it repays the copies.
        if problem.device.kind == "cpu" or problem.dtype == torch.float64:
            return False
        if problem.op == "matmul":
            fits = len(problem.input.shape) == len(problem.weight.shape) == 2
            fits = fits and matmul.has_row_bias(problem)
        else:
            fits = is_forward(problem) and problem.geometry.groups == 1
        step = FULL_ALIGNMENT // problem.dtype.itemsize
        rows = problem.input.strides if problem.op == "matmul" else ()
        sizes = (*problem.weight.shape[:2], *(stride for stride in rows if stride > 1))
        return fits and any(size % step for size in sizes)

    def subproblem(self, problem: Problem) -> Problem:
        return derive(problem, problem.op, problem.params, *(_grown(problem, i) for i in range(3)))

    def workspace_bytes(self, problem: Problem) -> int:
        inner = self.subproblem(problem)
        return problem.nbytes(inner.output, *filter(None, inner.operands))

    def around(self, problem: Problem, inner: Runner) -> Runner:
        specs = self.subproblem(problem).operands

        def grow(tensor: torch.Tensor | None, spec: TensorSpec | None) -> torch.Tensor | None:
            if tensor is None or spec is None or tensor.shape == spec.shape:
                return tensor
            grown = layouts.allocate(problem, spec).zero_()
            crop(grown, tensor.shape).copy_(tensor)
            return grown

        def run(*operands: torch.Tensor | None) -> torch.Tensor:
            result = inner(*map(grow, operands, specs))
            if result.shape == problem.output.shape:
                return result
            return layouts.allocate(problem, problem.output).copy_(
                crop(result, problem.output.shape)
            )

        return run
