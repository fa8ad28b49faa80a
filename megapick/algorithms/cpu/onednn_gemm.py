"""oneDNN's inner product on a weight that was packed once."""

import math

import torch

from megapick.algorithms.cpu.libraries import ONEDNN_ACTIVATIONS, ONEDNN_RELUS, has_onednn
from megapick.core.algorithm import Algorithm, Runner, Step
from megapick.core.operators import matmul
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import layouts, packing
from megapick.runtime.torch_internals import library_operator


class OnednnPackedGemm(Algorithm):
    """oneDNN lays a weight out for one number of rows, and can use that copy for any other."""

    name = "onednn_packed_gemm"
    packs_weight = True
    activations = ONEDNN_ACTIVATIONS

    def __init__(self, tuned_shape: tuple[int, ...] = ()) -> None:
        self._tuned_shape = tuned_shape

    def _shape_to_pack_for(self, problem: Problem) -> tuple[int, ...]:
        return self._tuned_shape or problem.input.shape

    def for_other_sizes(self, problem: Problem, step: Step) -> Step:
        return step._replace(config="x".join(map(str, self._shape_to_pack_for(problem))))

    def rebuild(self, problem: Problem, step: Step) -> Algorithm:
        shape = tuple(int(size) for size in step.config.split("x") if size)
        if min(shape, default=1) < 1 or math.prod(shape) >= 1 << 40:
            raise ValueError(f"{step.name} has a shape out of range")
        return type(self)(shape)

    def fuses(self, problem: Problem) -> bool:
        return problem.activation in ((None,) if problem.residual else self.activations)

    def supports(self, problem: Problem) -> bool:
        return (
            matmul.as_gemm(problem) is not None
            and matmul.has_row_bias(problem)
            and problem.has_constant_weight
            and has_onednn(problem)
        )

    def workspace_bytes(self, problem: Problem) -> int:
        return problem.nbytes(problem.weight)

    def prepare(self, problem: Problem) -> Runner:
        gemm = matmul.as_gemm(problem)
        assert gemm is not None
        rows = TensorSpec.dense((gemm.rows, gemm.depth))
        usual_rows = math.prod(self._shape_to_pack_for(problem)[:-1])
        multiply = library_operator("mkldnn::linear_pointwise").default
        multiply_and_add = library_operator("mkldnn::linear_pointwise").binary
        activation = self.activations[problem.activation]
        sums = TensorSpec.dense((gemm.rows, gemm.columns))

        def reorder(weight: torch.Tensor) -> torch.Tensor:
            matrix = matmul.right_matrix(problem, weight).t()
            matrix = layouts.laid_out(matrix, TensorSpec.dense(matrix.shape))
            return library_operator("mkldnn::reorder_linear_weight")(matrix, usual_rows)

        recipe = (self.name, problem.params, usual_rows, problem.flags)
        pack = packing.packer(problem, recipe, reorder, problem.nbytes(problem.weight))

        def run(
            input: torch.Tensor,
            weight: torch.Tensor,
            bias: torch.Tensor | None,
            residual: torch.Tensor | None = None,
        ) -> torch.Tensor:
            input = layouts.laid_out(input.reshape(rows.shape), rows)
            bias = None if bias is None else bias.contiguous()
            if residual is None:
                output = multiply(input, pack(weight), bias, *activation)
            else:
                residual = layouts.laid_out(residual.reshape(sums.shape), sums)
                output = multiply_and_add(input, residual, pack(weight), bias, "add")
            return output.view(problem.output.shape)

        return run


class OnednnReluGemm(OnednnPackedGemm):
    name = "onednn_relu_gemm"
    activations = ONEDNN_RELUS

    def supports(self, problem: Problem) -> bool:
        return problem.activation in self.activations and super().supports(problem)
