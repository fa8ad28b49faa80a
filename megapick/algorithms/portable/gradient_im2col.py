"""A weight gradient as GEMMs on unfolded windows, a block at a time."""

import math

import torch

from megapick.algorithms.common import FULL_PRECISION, block_size, padded, spans, windows
from megapick.core.algorithm import Algorithm, Runner
from megapick.core.operators.convolution import known_operands, padded_shape
from megapick.core.problem import Problem, TensorSpec

_BLOCK_BYTES = {"cpu": 8 << 20, "cuda": 256 << 20}
_LARGEST_ROW_BYTES = 256 << 20


def _specs(problem: Problem) -> tuple[TensorSpec, TensorSpec]:
    known = known_operands(problem)
    return problem.operand(known["image"]), problem.operand(known["features"])


def _row_bytes(problem: Problem) -> int:
    image, features = _specs(problem)
    depth = image.shape[1] * math.prod(problem.weight.shape[2:]) + features.shape[1]
    return depth * math.prod(features.shape[3:]) * problem.dtype.itemsize


def _block(problem: Problem) -> tuple[int, int]:
    images, _, rows, *_ = _specs(problem)[1].shape
    return block_size(images, rows, _BLOCK_BYTES[problem.device.kind] // _row_bytes(problem))


class GradientIm2col(Algorithm):
    name = "gradient_im2col"
    multiplies = True

    def supports(self, problem: Problem) -> bool:
        # The blocks are summed in the dtype, which half precision could not bear.
        return (
            problem.op == "conv_weight_grad"
            and problem.dtype in FULL_PRECISION
            and _row_bytes(problem) <= _LARGEST_ROW_BYTES
        )

    def workspace_bytes(self, problem: Problem) -> int:
        images, rows = _block(problem)
        canvas = padded_shape((images, *_specs(problem)[0].shape[1:]), problem.geometry)
        return images * rows * _row_bytes(problem) + problem.nbytes(TensorSpec.dense(canvas))

    def prepare(self, problem: Problem) -> Runner:
        geometry, known = problem.geometry, known_operands(problem)
        images, filters, *sizes = _specs(problem)[1].shape
        kernel, groups = problem.weight.shape[2:], geometry.groups
        images_at_once, rows_at_once = _block(problem)

        def run(*operands: torch.Tensor) -> torch.Tensor:
            image, features = operands[known["image"]], operands[known["features"]]
            total = image.new_zeros(groups, filters // groups, problem.weight.numel // filters)
            for batch in spans(images, images_at_once):
                part = image[batch]
                if any(geometry.padding):
                    canvas = TensorSpec.dense(padded_shape(part.shape, geometry))
                    part = padded(part, geometry.padding, canvas)
                unfolded = windows(part, kernel, sizes, geometry).movedim(0, 1 + len(kernel))
                for rows in spans(sizes[0], rows_at_once):
                    block = unfolded.narrow(2 + len(kernel), rows.start, rows.stop - rows.start)
                    left = features[batch, :, rows].transpose(0, 1).reshape(*total.shape[:2], -1)
                    total.baddbmm_(left, block.reshape(groups, total.shape[2], -1).mT)
            return total.view(problem.weight.shape)

        return run
