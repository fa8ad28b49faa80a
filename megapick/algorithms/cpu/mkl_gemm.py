"""MKL's GEMM on a weight that was packed once; plain GEMM packs it on every call."""

import torch

from megapick.algorithms.cpu.libraries import has_mkl
from megapick.core.algorithm import Algorithm, Runner, Step
from megapick.core.operators import matmul
from megapick.core.problem import Problem
from megapick.runtime import packing
from megapick.runtime.torch_internals import library_operator

# MKL reserves up to twice a padded matrix, and more whatever its size.
_FEWEST_PACKED_COLUMNS = 384
_PACKING_OVERHEAD = 12 << 20


class MklPackedGemm(Algorithm):
    name = "mkl_packed_gemm"
    packs_weight = True

    def supports(self, problem: Problem) -> bool:
        return (
            matmul.as_gemm(problem) is not None
            and matmul.has_row_bias(problem)
            and problem.has_constant_weight
            and problem.device.kind == "cpu"
            and problem.dtype == torch.float32
            and has_mkl()
        )

    def workspace_bytes(self, problem: Problem) -> int:
        depth, columns = matmul.right_spec(problem).shape
        padded = 2 * depth * max(columns, _FEWEST_PACKED_COLUMNS) * problem.dtype.itemsize
        return padded + _PACKING_OVERHEAD

    def for_other_sizes(self, problem: Problem, step: Step) -> None:
        """MKL packs for one number of rows."""

    def prepare(self, problem: Problem) -> Runner:
        gemm = matmul.as_gemm(problem)
        assert gemm is not None
        multiply = library_operator("mkl::mkl_linear").default

        def reorder(weight: torch.Tensor) -> torch.Tensor:
            matrix = matmul.right_matrix(problem, weight).t().contiguous()
            return library_operator("mkl::mkl_reorder_linear_weight")(matrix, gemm.rows)

        recipe = (self.name, problem.params, gemm.rows, problem.flags)
        pack = packing.packer(problem, recipe, reorder, self.workspace_bytes(problem))

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            matrix = weight if problem.is_linear else weight.t()
            input = input.reshape(gemm.rows, gemm.depth).contiguous()
            bias = None if bias is None else bias.contiguous()
            return multiply(input, pack(weight), matrix, bias, gemm.rows).view(problem.output.shape)

        return run
