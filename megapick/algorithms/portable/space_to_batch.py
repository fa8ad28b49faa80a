"""A dilated convolution as a dense one on each of the interleaved sub-images."""

import math

import torch

from megapick.algorithms.common import crop, derive, padded
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.operators.convolution import is_forward, padded_shape
from megapick.core.problem import Geometry, Problem, TensorSpec
from megapick.runtime import layouts


def _sub_image_sizes(problem: Problem) -> list[int]:
    sizes = padded_shape(problem.input.shape, problem.geometry)[2:]
    return [math.ceil(n / gap) for n, gap in zip(sizes, problem.geometry.dilation, strict=True)]


class SpaceToBatch(Rewrite):
    name = "space_to_batch"

    def supports(self, problem: Problem) -> bool:
        if not is_forward(problem):
            return False
        return max(problem.geometry.dilation) > 1 and set(problem.geometry.stride) == {1}

    def subproblem(self, problem: Problem) -> Problem:
        images, channels = problem.input.shape[:2]
        gaps = problem.geometry.dilation
        shape = (images * math.prod(gaps), channels, *_sub_image_sizes(problem))
        batch = TensorSpec.dense(shape, problem.output.has_channels_last_strides)
        plain = Geometry.plain(len(gaps))._replace(groups=problem.geometry.groups)
        return derive(problem, "conv", plain, batch, problem.weight, problem.bias)

    def workspace_bytes(self, problem: Problem) -> int:
        inner = self.subproblem(problem)
        return 2 * problem.nbytes(inner.input, inner.output)

    def around(self, problem: Problem, inner: Runner) -> Runner:
        gaps, dense = problem.geometry.dilation, self.subproblem(problem)
        images, rank, last = (
            problem.input.shape[0],
            len(gaps),
            problem.output.has_channels_last_strides,
        )

        def whole(spec: TensorSpec) -> TensorSpec:
            sizes = (n * gap for n, gap in zip(spec.shape[2:], gaps, strict=True))
            return TensorSpec.dense((images, spec.shape[1], *sizes), last)

        def by_phase(image: torch.Tensor) -> torch.Tensor:
            """A view (N, *phases, C, *pixels of a sub-image)."""
            for axis in reversed(range(rank)):
                image = image.unflatten(2 + axis, (-1, gaps[axis]))
            return image.permute(0, *range(3, 3 + 2 * rank, 2), 1, *range(2, 2 + 2 * rank, 2))

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            batch = layouts.allocate(problem, dense.input)
            canvas = padded(input, problem.geometry.padding, whole(dense.input))
            batch.unflatten(0, (images, *gaps)).copy_(by_phase(canvas))
            output = layouts.allocate(problem, whole(dense.output))
            by_phase(output).copy_(inner(batch, weight, bias).unflatten(0, (images, *gaps)))
            if output.shape == problem.output.shape:
                return output
            return layouts.allocate(problem, problem.output).copy_(
                crop(output, problem.output.shape[2:])
            )

        return run
