"""A convolution whose windows do not overlap (1x1, or a patch embedding) as one `linear`."""

import math

import torch

from megapick.algorithms.common import derive, windows
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import MatmulParams, Problem, TensorSpec


class PatchesAsGemm(Rewrite):
    name = "patches_as_gemm"
    multiplies = True

    def supports(self, problem: Problem) -> bool:
        if not is_forward(problem) or problem.geometry.groups > 1 or any(problem.geometry.padding):
            return False
        axes = zip(
            problem.weight.shape[2:], problem.geometry.stride, problem.output.shape[2:], strict=True
        )
        return all(kernel <= stride or size == 1 for kernel, stride, size in axes)

    def subproblem(self, problem: Problem) -> Problem:
        filters = problem.weight.shape[0]
        depth = problem.weight.numel // filters
        patches = TensorSpec.dense((problem.output.numel // filters, depth))
        weight = TensorSpec.dense((filters, depth))
        return derive(
            problem, "matmul", MatmulParams(transposed=True), patches, weight, problem.bias
        )

    def tunes_inner(self, problem: Problem) -> bool:
        # Packing pays where the weight is large beside the patches.
        inner = self.subproblem(problem)
        return problem.device.kind != "cpu" or inner.weight.numel >= inner.input.numel

    def workspace_bytes(self, problem: Problem) -> int:
        return problem.nbytes(self.subproblem(problem).input, problem.output)

    def around(self, problem: Problem, inner: Runner) -> Runner:
        images, filters, *sizes = problem.output.shape
        kernel, rank = problem.weight.shape[2:], len(sizes)
        depth = problem.weight.shape[1] * math.prod(kernel)
        # A patch is flattened in the weight's own order, so that the weight is not copied.
        kernel_axes = range(2, 2 + rank)
        within = (1, *kernel_axes) if problem.weight.is_contiguous else (*kernel_axes, 1)
        order = (0, *range(2 + rank, 2 + 2 * rank), *within)

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            patches = windows(input, kernel, sizes, problem.geometry).permute(order)
            matrix = weight.permute(0, *within).reshape(filters, depth)
            rows = inner(patches.reshape(-1, depth), matrix, bias)
            return rows.view(images, *sizes, filters).movedim(-1, 1)

        return run
