"""The same convolution in the other memory layout, conversions included."""

import torch

from megapick.algorithms.common import derive
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import layouts, packing


def _flipped(problem: Problem, spec: TensorSpec | None) -> TensorSpec | None:
    if spec is None or len(spec.shape) == 1:
        return spec
    return TensorSpec.dense(spec.shape, not problem.output.has_channels_last_strides)


class OtherLayout(Rewrite):
    name = "other_layout"
    packs_weight = yields_to_our_kernels = True

    def supports(self, problem: Problem) -> bool:
        # torch's 1-d convolution undoes the layout of its input; cuDNN's engines do not.
        return problem.op != "matmul" and (
            len(problem.output.shape) > 3 or problem.device.kind != "cpu"
        )

    def subproblem(self, problem: Problem) -> Problem:
        specs = (_flipped(problem, spec) for spec in problem.operands)
        return derive(problem, problem.op, problem.params, *specs)

    def tunes_inner(self, problem: Problem) -> bool:
        # The CPU algorithms already convert to the layout that suits them.
        return problem.device.kind != "cpu"

    def workspace_bytes(self, problem: Problem) -> int:
        return problem.nbytes(problem.output, *filter(None, problem.operands))

    def around(self, problem: Problem, inner: Runner) -> Runner:
        # `inner` copies whatever is not laid out as the sub-problem says.
        spec = _flipped(problem, problem.weight)
        assert spec is not None
        if not problem.has_constant_weight or spec.has_strides(problem.weight.strides):
            return inner
        pack = packing.packer(
            problem, spec, lambda weight: layouts.laid_out(weight, spec), problem.nbytes(spec)
        )

        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            return inner(input, pack(weight), bias)

        return run
