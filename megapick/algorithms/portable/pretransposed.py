"""A product with a constant weight, kept in the orientation that it did not come in."""

import torch

from megapick.core.algorithm import Algorithm, Runner
from megapick.core.operators import matmul, torch_runner
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import layouts, packing


class Pretransposed(Algorithm):
    name = "pretransposed"
    packs_weight = yields_to_our_kernels = True

    def supports(self, problem: Problem) -> bool:
        gemm = matmul.as_gemm(problem)
        return gemm is not None and problem.has_constant_weight and min(gemm[1:]) > 1

    def workspace_bytes(self, problem: Problem) -> int:
        return problem.nbytes(problem.weight)

    def prepare(self, problem: Problem) -> Runner:
        spec = TensorSpec.dense(problem.weight.shape)
        if problem.weight.strides[1] == 1:
            spec = TensorSpec.dense(spec.shape[::-1]).swapped()
        pack = packing.packer(
            problem, spec, lambda weight: layouts.laid_out(weight, spec), problem.nbytes(spec)
        )
        multiply = torch_runner(problem)

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            return multiply(input, pack(weight), bias)

        return run
