"""The knobs and sizes of few_rows.c."""

import math

import torch

from megapick.algorithms.compiled.kernel import Build, Template
from megapick.algorithms.compiled.tiling import Knobs, threads_for, vectors
from megapick.core.operators import matmul
from megapick.core.problem import HALF_DTYPES, Problem, TensorSpec

_MOST_ROWS = 32


class CompiledFewRows(Template):
    name = "c_few_rows"
    files = ("few_rows.c",)

    def covers(self, problem: Problem) -> bool:
        gemm = matmul.as_gemm(problem)
        if gemm is None or gemm.rows > _MOST_ROWS or not matmul.has_row_bias(problem):
            return False
        # A weight that lies the other way is transposed once, if it is constant.
        is_readable = matmul.right_spec(problem).strides[0] == 1 or problem.has_constant_weight
        return is_readable and problem.dtype in (torch.float32, *HALF_DTYPES)

    def knobs(self, problem: Problem) -> list[list[Knobs]]:
        gemm = matmul.as_gemm(problem)
        assert gemm is not None
        rows = math.ceil(gemm.rows / math.ceil(gemm.rows / (6 if vectors().registers > 16 else 3)))
        widths = (n for n in (4, 8, 2) if (rows + 1) * n < vectors().registers)
        columns = dict.fromkeys(min(n, gemm.columns) for n in widths)
        return [[{"ROWS": rows, "COLUMNS": n} for n in columns]]

    def build(self, problem: Problem, knobs: Knobs) -> Build:
        gemm, right = matmul.as_gemm(problem), matmul.right_spec(problem)
        assert gemm is not None
        if knobs["ROWS"] > gemm.rows or knobs["COLUMNS"] > gemm.columns:
            raise ValueError("the block is larger than the product")
        is_packed = right.strides[0] != 1
        macros = {
            "ALL_ROWS": gemm.rows,
            "ALL_COLUMNS": gemm.columns,
            "DEPTH": gemm.depth,
            "WEIGHT_STRIDE": gemm.depth if is_packed else right.strides[1],
            str(problem.dtype).removeprefix("torch.").upper(): True,
        }
        return Build(
            macros,
            threads_for(problem, 2 * math.prod(gemm)),
            (0, 1),
            TensorSpec.dense(problem.input.shape),
            packed_bytes=problem.nbytes(right) if is_packed else 0,
            packed_by=(problem.params,),
            rearrange=lambda weight: matmul.right_matrix(problem, weight).t().contiguous(),
        )
