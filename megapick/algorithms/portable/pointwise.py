"""A 1x1 convolution on channels-first images: the filter times each image, with no reordering."""

import math

import torch

from megapick.core.algorithm import Algorithm, Runner
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import Problem


class PointwiseGemm(Algorithm):
    name = "pointwise_gemm"
    multiplies = True

    def supports(self, problem: Problem) -> bool:
        return (
            is_forward(problem)
            and math.prod(problem.weight.shape[2:]) == 1
            and problem.geometry.groups == 1
            and not any(problem.geometry.padding)
            and problem.output.is_contiguous
        )

    def workspace_bytes(self, problem: Problem) -> int:
        if problem.input.is_contiguous and set(problem.geometry.stride) == {1}:
            return 0
        pixels = problem.output.numel // problem.output.shape[1]
        return pixels * problem.input.shape[1] * problem.dtype.itemsize

    def prepare(self, problem: Problem) -> Runner:
        images, channels = problem.input.shape[:2]
        filters = problem.weight.shape[0]
        strided = set(problem.geometry.stride) != {1}
        kept = tuple(slice(None, None, stride) for stride in (1, 1, *problem.geometry.stride))

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            pixels = (input[kept] if strided else input).reshape(images, channels, -1)
            matrix = weight.reshape(filters, channels)
            if images == 1:
                if bias is None:
                    return torch.mm(matrix, pixels[0]).view(problem.output.shape)
                return torch.addmm(bias[:, None], matrix, pixels[0]).view(problem.output.shape)
            matrices = matrix.expand(images, -1, -1)
            if bias is None:
                return torch.bmm(matrices, pixels).view(problem.output.shape)
            return torch.baddbmm(bias[:, None], matrices, pixels).view(problem.output.shape)

        return run
