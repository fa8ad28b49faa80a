"""Convolution as a GEMM on unfolded windows, a block at a time so that memory is bounded."""

import math

import torch

from megapick.algorithms.common import block_size, padded, spans, windows
from megapick.core.algorithm import Algorithm, Runner
from megapick.core.operators.convolution import is_forward, padded_shape, per_channel
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import layouts

_BLOCK_BYTES = {"cpu": 4 << 20, "cuda": 256 << 20}
_LARGEST_ROW_BYTES = 256 << 20


def _row_bytes(problem: Problem) -> int:
    """The unfolded windows and the results of one row of one image's output."""
    depth = problem.input.shape[1] * math.prod(problem.weight.shape[2:])
    pixels = math.prod(problem.output.shape[3:])
    return (depth + problem.output.shape[1]) * pixels * problem.dtype.itemsize


def _block(problem: Problem) -> tuple[int, int]:
    # Every block reads the whole weight, so none should be smaller than that.
    budget = max(_BLOCK_BYTES[problem.device.kind], problem.nbytes(problem.weight))
    images, _, rows, *_ = problem.output.shape
    return block_size(images, rows, budget // _row_bytes(problem))


class Im2col(Algorithm):
    name = "im2col"
    multiplies = True

    def supports(self, problem: Problem) -> bool:
        return is_forward(problem) and _row_bytes(problem) <= _LARGEST_ROW_BYTES

    def workspace_bytes(self, problem: Problem) -> int:
        images, rows = _block(problem)
        canvas = padded_shape((images, *problem.input.shape[1:]), problem.geometry)
        extra = problem.nbytes(TensorSpec.dense(canvas)) if any(problem.geometry.padding) else 0
        return images * rows * _row_bytes(problem) + extra

    def prepare(self, problem: Problem) -> Runner:
        geometry, kernel = problem.geometry, problem.weight.shape[2:]
        images, _, *sizes = problem.output.shape
        images_at_once, rows_at_once = _block(problem)
        channels_last = not problem.output.is_contiguous
        multiply = _multiply_channels_last if channels_last else _multiply_channels_first

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            output = layouts.allocate(problem, problem.output)
            matrices = weight.movedim(1, -1) if channels_last else weight
            matrices = matrices.reshape(geometry.groups, len(weight) // geometry.groups, -1)
            for batch in spans(images, images_at_once):
                image = input[batch]
                if any(geometry.padding):
                    canvas = TensorSpec.dense(padded_shape(image.shape, geometry), channels_last)
                    image = padded(image, geometry.padding, canvas)
                unfolded = windows(image, kernel, sizes, geometry)
                for rows in spans(sizes[0], rows_at_once):
                    block = unfolded.narrow(2 + len(kernel), rows.start, rows.stop - rows.start)
                    target = output[batch, :, rows]
                    multiply(matrices, block, target)
                    if bias is not None:
                        target += per_channel(bias, len(kernel))
            return output

        return run


def _multiply_channels_first(
    matrices: torch.Tensor, block: torch.Tensor, target: torch.Tensor
) -> None:
    groups, filters, depth = matrices.shape
    columns = block.movedim(0, target.dim() - 1).reshape(groups, depth, -1)
    if groups == 1 and len(target) == 1:
        torch.mm(matrices[0], columns[0], out=target.view(filters, -1))
    else:
        by_filter = target.transpose(0, 1)
        by_filter.copy_(torch.bmm(matrices, columns).view(by_filter.shape))


def _multiply_channels_last(
    matrices: torch.Tensor, block: torch.Tensor, target: torch.Tensor
) -> None:
    groups, filters, depth = matrices.shape
    rank = target.dim() - 2
    kernel_axes, pixels = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    rows = block.unflatten(1, (groups, -1)).permute(1, 0, *pixels, *kernel_axes, 2)
    rows = rows.reshape(groups, -1, depth)
    by_pixel = target.movedim(1, -1).view(-1, groups, filters)
    if groups == 1:
        torch.mm(rows[0], matrices[0].t(), out=by_pixel[:, 0])
    else:
        by_pixel.copy_(torch.bmm(rows, matrices.mT).transpose(0, 1))
