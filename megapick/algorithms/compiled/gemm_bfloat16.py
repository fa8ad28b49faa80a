"""gemm.c and direct.c in bfloat16. Two neighbouring channels count as if they were one float."""

import functools
import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from megapick.algorithms.compiled import gemm, library, shapes, targets
from megapick.algorithms.compiled.shapes import Lowered
from megapick.core.operators import matmul
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import MatmulParams, Problem, TensorSpec
from megapick.runtime import layouts


class GemmBfloat16(gemm.Gemm):
    name = "c_gemm_bfloat16"
    writes_with_gaps = False
    modules = (*gemm.Gemm.modules, gemm.__name__)

    def lower(self, problem: Problem) -> Lowered | None:
        return (
            _in_pairs(problem) if problem.dtype == torch.bfloat16 and library.has("pairs") else None
        )

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        if problem.op == "matmul":
            return problem.has_constant_weight
        return super().covers(problem, lowered)

    def for_packer(self, problem: Problem, weight: torch.Tensor) -> torch.Tensor:
        if problem.op == "matmul":
            return matmul.right_matrix(problem, weight).t().contiguous()
        return layouts.laid_out(weight, TensorSpec.dense(weight.shape, channels_last=True))


class DirectBfloat16(gemm.Direct):
    """For first layers: a zero fills up an odd number of channels to pairs."""

    name = "c_direct_bfloat16"
    writes_with_gaps = False
    modules = GemmBfloat16.modules

    def lower(self, problem: Problem) -> Lowered | None:
        is_plain = problem.op == "conv" and is_forward(problem) and problem.geometry.groups == 1
        if not (is_plain and problem.dtype == torch.bfloat16 and library.has("pairs")):
            return None
        pairs = _halved(problem.weight, 1)
        operands = (problem.input, pairs, *problem.operands[2:])
        lowered = shapes.lower(replace(problem, dtype=torch.float32, operands=operands))
        if lowered is None:
            return None
        (conv,) = lowered.convs
        return lowered._replace(convs=(conv._replace(channels=pairs.shape[1]),))

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        is_last = lowered.convs[0].out_channel == 1
        return is_last and super().covers(problem, lowered)

    def is_promising(self, problem: Problem) -> bool:
        """The copy goes number by number, so each pixel must be small, and be met many times."""
        (conv,) = self.lowered(problem).convs
        is_dense = max(conv.dilation) == 1 and conv.filter_size >= max(2, math.prod(conv.stride))
        fills_lanes = conv.filters >= targets.AVX512.lanes
        return is_dense and fills_lanes and conv.channels < gemm.FEWEST_CHANNELS

    def for_packer(self, problem: Problem, weight: torch.Tensor) -> torch.Tensor:
        return F.pad(weight.movedim(1, -1), (0, weight.shape[1] % 2)).contiguous()


@functools.lru_cache(64)
def _in_pairs(problem: Problem) -> Lowered | None:
    """The float32 problem with half the channels."""
    if problem.op == "matmul":
        sizes = matmul.as_gemm(problem)
        if sizes is None or sizes[1] % 2:
            return None
        (_, depth, columns), input = sizes, TensorSpec.dense(problem.input.shape)
        halves = (_halved(input, -1), TensorSpec.dense((columns, depth // 2)))
        problem = replace(problem, params=MatmulParams(transposed=True))
    elif is_forward(problem) and problem.input.is_channels_last:
        if problem.weight.shape[1] % 2:
            return None
        input = TensorSpec.dense(problem.input.shape, channels_last=True)
        halves = (_halved(input, 1), _halved(problem.weight, 1))
    else:
        return None
    operands = (*halves, *problem.operands[2:])
    lowered = shapes.lower(replace(problem, dtype=torch.float32, operands=operands))
    return lowered and lowered._replace(input=input)


def _halved(spec: TensorSpec, axis: int) -> TensorSpec:
    """Dense, with that axis innermost."""
    shape = list(spec.shape)
    shape[axis] = math.ceil(shape[axis] / 2)
    return TensorSpec.dense(shape, channels_last=axis == 1)
