"""A product in cuBLASLt's terms.

cuBLASLt is column-major, so it computes the transposed product: its A is our right operand.
"""

import math
from typing import NamedTuple

import torch

from megapick.algorithms.common import single_stride
from megapick.core.operators import matmul
from megapick.core.problem import FULL_ALIGNMENT, Problem, TensorSpec
from megapick.runtime.bindings.cublaslt import Gemm, Matrix
from megapick.runtime.bindings.cublaslt_constants import Compute, Data, Epilogue

DATA = {
    torch.float32: Data.R_32F,
    torch.float64: Data.R_64F,
    torch.float16: Data.R_16F,
    torch.bfloat16: Data.R_16BF,
}

# By activation: without a bias, and with one.
EPILOGUES = {
    None: (Epilogue.DEFAULT, Epilogue.BIAS),
    "relu": (Epilogue.RELU, Epilogue.RELU_BIAS),
    "gelu_tanh": (Epilogue.GELU, Epilogue.GELU_BIAS),
}


class Mapping(NamedTuple):
    gemm: Gemm
    # For each operand, the layout to expand and copy it to; None if it is passed as it is.
    copies: tuple[TensorSpec | None, ...]


def describe(problem: Problem) -> Mapping:
    left, right = problem.input, matmul.right_spec(problem)
    if len(left.shape) == 1:
        left = TensorSpec((1, *left.shape), (0, *left.strides), left.alignment)
    if len(right.shape) == 1:
        right = TensorSpec((*right.shape, 1), (*right.strides, 0), right.alignment)
    batch = matmul.broadcast(left.shape[:-2], right.shape[:-2])
    assert batch is not None
    (rows, depth), columns = left.shape[-2:], right.shape[-1]

    left_copy = right_copy = None
    b = _matrix(left, batch)
    if len(right.shape) == 2:
        # One tall product serves a shared right operand better than a batch of short ones.
        step = single_stride(left.shape[:-1], left.strides[:-1])
        tall = (math.prod(batch) * rows, depth)
        folded = None
        if step is not None:
            folded = _matrix(TensorSpec(tall, (step, left.strides[-1]), left.alignment), ())
        if folded is None and b is None:
            left_copy = TensorSpec.dense(problem.input.shape)
            folded = _matrix(TensorSpec.dense(tall), ())
        if folded is not None:
            b, batch, rows = folded, (), tall[0]
    elif b is None:
        left_copy = TensorSpec.dense((*batch, rows, depth))
        b = _matrix(left_copy, batch)

    a = _matrix(right, batch)
    if a is None:
        right_copy, a = _copy_of_right(problem, right, batch)
    d = _matrix(TensorSpec.dense((*batch, rows, columns)), batch)
    assert b is not None
    assert d is not None

    addends = [(spec, spec and not spec.is_contiguous) for spec in (problem.bias, problem.residual)]
    copies = [TensorSpec.dense(spec.shape) if spec and copied else None for spec, copied in addends]
    bias_alignment, c_alignment = (
        None if spec is None else FULL_ALIGNMENT if copied else spec.alignment
        for spec, copied in addends
    )
    epilogue = EPILOGUES[problem.activation][problem.bias is not None]
    types = (DATA[problem.dtype], _compute_type(problem))
    gemm = Gemm(*types, math.prod(batch), a, b, d, epilogue, c_alignment, bias_alignment)
    return Mapping(gemm, (left_copy, right_copy, *copies)[: len(problem.operands)])


def _copy_of_right(
    problem: Problem, right: TensorSpec, batch: tuple[int, ...]
) -> tuple[TensorSpec, Matrix]:
    if len(right.shape) > 2:
        copy = seen = TensorSpec.dense((*batch, *right.shape[-2:]))
    else:
        copy = TensorSpec.dense(problem.weight.shape)
        seen = copy.swapped() if problem.is_linear else TensorSpec.dense(right.shape)
    matrix = _matrix(seen, batch)
    assert matrix is not None
    return copy, matrix


def _compute_type(problem: Problem) -> Compute:
    if problem.dtype == torch.float64:
        return Compute.COMPUTE_64F
    is_tf32 = problem.flags.precision == "tf32"
    return Compute.COMPUTE_32F_FAST_TF32 if is_tf32 else Compute.COMPUTE_32F


def _matrix(spec: TensorSpec, batch: tuple[int, ...]) -> Matrix | None:
    """The transpose of a row-major operand, or None if it must be copied first."""
    own = [step if size > 1 else 0 for size, step in zip(spec.shape, spec.strides, strict=True)]
    batch_stride = single_stride(batch, ([0] * len(batch) + own[:-2])[len(own) - 2 :])
    (rows, columns), (down, across) = spec.shape[-2:], spec.strides[-2:]
    if batch_stride is None:
        return None
    # The stride of an axis of size 1 is arbitrary, so a valid one is made up.
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return Matrix(columns, rows, down if rows > 1 else columns, batch_stride, spec.alignment)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        leading = across if columns > 1 else rows
        return Matrix(rows, columns, leading, batch_stride, spec.alignment, transposed=True)
    return None
