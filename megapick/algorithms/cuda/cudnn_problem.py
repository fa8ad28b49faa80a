"""A problem in cuDNN's terms."""

from typing import Literal

import torch

from megapick.core.operators.convolution import Role, is_forward, known_operands, solved_for
from megapick.core.problem import FULL_ALIGNMENT, Problem, TensorSpec
from megapick.runtime.bindings.cudnn_constants import Data
from megapick.runtime.bindings.cudnn_graph import Convolution

DATA = {
    torch.float32: Data.FLOAT,
    torch.float64: Data.DOUBLE,
    torch.float16: Data.HALF,
    torch.bfloat16: Data.BFLOAT16,
}

_LETTERS: dict[Role, Literal["x", "w", "y"]] = {"image": "x", "filter": "w", "features": "y"}
_BIAS, _RESIDUAL = 2, 3


def can_fuse(problem: Problem) -> bool:
    """Whether the whole problem fits the one pattern that has precompiled engines."""
    return is_forward(problem) and problem.bias is not None and problem.activation in (None, "relu")


def operand_order(problem: Problem, fused: bool) -> list[int | None]:
    """For each of cuDNN's pointers, the operand that it points to; None is the output."""
    known = known_operands(problem)
    order = [known.get(role) for role in _LETTERS]
    if fused:
        order += [_RESIDUAL, _BIAS] if problem.residual else [_BIAS]
    return order


def as_given(problem: Problem, index: int | None) -> TensorSpec:
    """An operand as cuDNN gets it: dense, and in the output's layout, which all engines take."""
    if index is None:
        return problem.output
    spec = problem.operand(index)
    last = len(spec.shape) > 1 and problem.output.has_channels_last_strides
    dense = TensorSpec.dense(spec.shape, last)
    is_copied = not spec.has_strides(dense.strides)
    return dense._replace(alignment=FULL_ALIGNMENT if is_copied else spec.alignment)


def copied_bytes(problem: Problem, fused: bool) -> int:
    indices = [index for index in operand_order(problem, fused) if index is not None]
    return problem.nbytes(
        *(
            problem.operand(index)
            for index in indices
            if not problem.operand(index).has_strides(as_given(problem, index).strides)
        )
    )


def describe(problem: Problem, fused: bool) -> Convolution:
    geometry, last = problem.geometry, problem.output.has_channels_last_strides
    # Like torch, pass a 1-d convolution as 2-d: that is what cuDNN's engines are tested on.
    lift = (1,) * (len(geometry.stride) == 1)

    def tensor(index: int | None) -> TensorSpec:
        spec = as_given(problem, index)
        shape = (
            (1, *spec.shape, *[1] * len(geometry.stride)) if len(spec.shape) == 1 else spec.shape
        )
        lifted = TensorSpec.dense((*shape[:2], *lift, *shape[2:]), last)
        return lifted._replace(alignment=spec.alignment)

    x, w, y = map(tensor, operand_order(problem, fused=False))
    return Convolution(
        _LETTERS[solved_for(problem)],
        DATA[problem.dtype],
        x,
        w,
        y,
        stride=lift + geometry.stride,
        padding=(0,) * len(lift) + geometry.padding,
        dilation=lift + geometry.dilation,
        residual=tensor(_RESIDUAL) if fused and problem.residual else None,
        bias=tensor(_BIAS) if fused else None,
        relu=fused and problem.activation == "relu",
    )
