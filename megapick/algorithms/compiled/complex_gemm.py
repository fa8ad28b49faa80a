"""A complex product as one real one, of twice the depth and twice the columns."""

from typing import Any

import torch

from megapick.algorithms.common import derive
from megapick.algorithms.compiled.packing_gemm import DoubleGemm, PackingGemm, rows_for_each_packing
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm, Runner
from megapick.core.caching import cached_property
from megapick.core.operators import matmul
from megapick.core.problem import MatmulParams, Problem, TensorSpec

_FEWEST_ROWS = 128  # that repay writing out the right operand
_KERNELS = {torch.complex64: PackingGemm(), torch.complex128: DoubleGemm()}


def _real(problem: Problem) -> Problem:
    *left, depth = problem.input.shape
    *batch, _, columns = matmul.right_spec(problem).shape
    specs = (
        TensorSpec.dense((*left, 2 * depth)),
        TensorSpec.dense((*batch, 2 * depth, 2 * columns)),
        problem.bias and TensorSpec.dense((2 * columns,)),
    )
    dtype = problem.dtype.to_real()
    return derive(problem, "matmul", MatmulParams(), *specs, dtype=dtype, weights="changing")


def _in_pairs(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.contiguous()).flatten(-2)


class ComplexGemm(Algorithm):
    name = "c_complex_gemm"
    takes_complex = is_for_any_size = True

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return version_of((), [__name__]) + "".join(one.version for one in _KERNELS.values())

    def supports(self, problem: Problem) -> bool:
        return (
            problem.dtype in _KERNELS
            and min(len(problem.input.shape), len(problem.weight.shape)) >= 2
            and matmul.has_row_bias(problem)
            and _KERNELS[problem.dtype].supports(_real(problem))
        )

    def algorithms(self, problem: Problem) -> list[Algorithm]:
        return [self]  # on few rows too, where only a race at that very size can tell

    def is_promising(self, problem: Problem) -> bool:
        return rows_for_each_packing(_real(problem)) >= _FEWEST_ROWS

    def workspace_bytes(self, problem: Problem) -> int:
        copies = problem.nbytes(problem.input, problem.weight, problem.weight)
        return copies + _KERNELS[problem.dtype].workspace_bytes(_real(problem))

    def prepare(self, problem: Problem) -> Runner:
        real = _real(problem)
        multiply = _KERNELS[problem.dtype].prepare(real)

        def run(left: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
            # Each number a + bi becomes the matrix [[a, b], [-b, a]].
            right = torch.view_as_real(matmul.right_matrix(problem, weight))
            blocks = right.new_empty((*right.shape[:-2], 2, *right.shape[-2:]))
            first, second = blocks.unbind(-3)
            first.copy_(right)
            torch.neg(first[..., 1], out=second[..., 0])
            second[..., 1].copy_(first[..., 0])
            bias = None if bias is None else _in_pairs(bias)
            output = multiply(_in_pairs(left), blocks.view(real.weight.shape), bias)
            return torch.view_as_complex(output.unflatten(-1, (-1, 2)))

        return run
