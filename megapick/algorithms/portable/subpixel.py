"""A transposed convolution, or an input gradient, as one plain convolution and a pixel shuffle.

With stride s, every s-th output meets the same weights. Each such phase is a small convolution.
"""

import math

import torch

from megapick.algorithms.common import crop, derive
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.operators.convolution import known_operands, per_channel, solved_for
from megapick.core.problem import Geometry, Problem, TensorSpec
from megapick.runtime import layouts, packing


def _phase_kernel(problem: Problem) -> list[int]:
    pairs = zip(problem.weight.shape[2:], problem.geometry.stride, strict=True)
    return [kernel_size // stride for kernel_size, stride in pairs]


def _borders(problem: Problem) -> tuple[list[int], list[int]]:
    """Along each axis: the inner convolution's padding, and where our output starts in its own."""
    features = problem.operand(known_operands(problem)["features"]).shape[2:]
    geometry, paddings, starts = problem.geometry, [], []
    for axis, kernel_size in enumerate(_phase_kernel(problem)):
        stride, pad = geometry.stride[axis], geometry.padding[axis]
        last_needed = (pad + problem.output.shape[2 + axis] - 1) // stride
        paddings.append(max(0, kernel_size - 1 - pad // stride, last_needed - features[axis] + 1))
        starts.append(pad - (kernel_size - 1 - paddings[-1]) * stride)
    return paddings, starts


class Subpixel(Rewrite):
    name = "subpixel"
    packs_weight = True

    def supports(self, problem: Problem) -> bool:
        if problem.op == "matmul" or solved_for(problem) != "image":
            return False
        # Taps of zero that filled up a phase would carry a NaN beyond its window.
        pairs = zip(problem.weight.shape[2:], problem.geometry.stride, strict=True)
        is_divisible = all(kernel_size % stride == 0 for kernel_size, stride in pairs)
        return is_divisible and set(problem.geometry.dilation) == {1}

    def subproblem(self, problem: Problem) -> Problem:
        features, geometry = problem.operand(known_operands(problem)["features"]), problem.geometry
        phases = problem.output.shape[1] * math.prod(geometry.stride)
        weight = TensorSpec.dense(
            (phases, features.shape[1] // geometry.groups, *_phase_kernel(problem))
        )
        plain = Geometry.plain(len(geometry.stride))
        plain = plain._replace(padding=tuple(_borders(problem)[0]), groups=geometry.groups)
        return derive(problem, "conv", plain, features, weight, None)

    def workspace_bytes(self, problem: Problem) -> int:
        inner = self.subproblem(problem)
        return 2 * problem.nbytes(inner.weight, inner.output)

    def around(self, problem: Problem, inner: Runner) -> Runner:
        strides, groups, phased = (
            problem.geometry.stride,
            problem.geometry.groups,
            self.subproblem(problem),
        )
        rank, kernel_size, known = len(strides), _phase_kernel(problem), known_operands(problem)
        images, channels, *sizes = problem.output.shape
        starts = _borders(problem)[1]

        def split_into_phases(weight: torch.Tensor) -> torch.Tensor:
            pairs = [size for pair in zip(kernel_size, strides, strict=True) for size in pair]
            split = weight.reshape(groups, -1, weight.shape[1], *pairs)
            tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
            split = split.flip(*tap_axes).permute(0, 2, *phase_axes, 1, *tap_axes)
            return layouts.laid_out(split.reshape(phased.weight.shape), phased.weight)

        recipe = (self.name, strides, groups)
        pack = packing.packer(problem, recipe, split_into_phases, problem.nbytes(phased.weight))
        shuffle = (0, 1, *(2 + axis + half for axis in range(rank) for half in (rank, 0)))
        enlarged = [n * s for n, s in zip(phased.output.shape[2:], strides, strict=True)]

        def run(*operands: torch.Tensor) -> torch.Tensor:
            result = inner(operands[known["features"]], pack(operands[known["filter"]]), None)
            result = result.unflatten(1, (channels, *strides)).permute(shuffle)
            output = crop(result.reshape(images, channels, *enlarged), sizes, starts)
            if output.numel() < result.numel():
                output = layouts.allocate(problem, problem.output).copy_(output)
            return output.add_(per_channel(operands[2], rank)) if problem.bias else output

        return run
