"""oneDNN's convolution on a weight that was reordered once; torch reorders it on every call."""

import torch

from megapick.algorithms.cpu.libraries import ONEDNN_ACTIVATIONS, ONEDNN_RELUS, has_onednn
from megapick.core.algorithm import Algorithm, Runner, Step
from megapick.core.operators import epilogue, onednn_faults
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import layouts, packing
from megapick.runtime.torch_internals import library_operator


class OnednnPackedConv(Algorithm):
    name = "onednn_packed_conv"
    packs_weight = True
    activations = ONEDNN_ACTIVATIONS

    def fuses(self, problem: Problem) -> bool:
        return len(problem.output.shape) > 3 or problem.residual is None

    def supports(self, problem: Problem) -> bool:
        is_covered = is_forward(problem) and problem.has_constant_weight
        return is_covered and has_onednn(problem) and not onednn_faults.is_faulty(problem)

    def workspace_bytes(self, problem: Problem) -> int:
        converted = [s for s in (problem.input, problem.output) if not s.is_channels_last]
        return problem.nbytes(problem.weight, *converted)

    def for_other_sizes(self, problem: Problem, step: Step) -> None:
        """oneDNN's layout follows the image's size, and converting another can take 30 calls."""

    def prepare(self, problem: Problem) -> Runner:
        return self._runner(problem, keeps_residual=True)

    def prepare_overwriting(self, problem: Problem) -> Runner | None:
        return self._runner(problem, False) if problem.output.is_channels_last else None

    def _runner(self, problem: Problem, keeps_residual: bool) -> Runner:
        stride, padding, dilation, _, _, groups = problem.geometry
        is_1d = len(stride) == 1
        shape = problem.input.shape
        if is_1d:
            stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
            shape = (*shape[:2], 1, shape[2])
        arguments = (padding, stride, dilation, groups)
        # Exact strides: oneDNN can crash on odd ones in dimensions of size 1.
        image = TensorSpec.dense(shape, channels_last=True)
        convolve = library_operator("mkldnn::convolution_pointwise").default
        # Even after a copy, adding into the residual is quicker than oneDNN's other way to add.
        add_into = library_operator("mkldnn::convolution_pointwise_").binary
        # After a residual, torch lets oneDNN apply nothing but its ReLU.
        may_fuse = problem.residual is None or problem.activation == "relu"
        is_fused = may_fuse and problem.activation in self.activations
        activation = self.activations[problem.activation] if is_fused else ONEDNN_ACTIVATIONS[None]
        after_sum = (activation[0] if is_fused else None, (), None)
        features = TensorSpec.dense(problem.output.shape, channels_last=True)

        def reorder(weight: torch.Tensor) -> torch.Tensor:
            weight = weight.unsqueeze(2) if is_1d else weight
            weight = layouts.laid_out(weight, TensorSpec.dense(weight.shape))
            return library_operator("mkldnn::reorder_convolution_weight")(weight, *arguments, shape)

        recipe = (self.name, arguments, shape, problem.flags)
        pack = packing.packer(problem, recipe, reorder, problem.nbytes(problem.weight))

        def run(
            input: torch.Tensor,
            weight: torch.Tensor,
            bias: torch.Tensor | None,
            residual: torch.Tensor | None = None,
        ) -> torch.Tensor:
            input = layouts.laid_out(input.unsqueeze(2) if is_1d else input, image)
            bias = None if bias is None else bias.contiguous()
            if residual is not None:
                sums = layouts.laid_out(residual, features)
                if keeps_residual and sums.data_ptr() == residual.data_ptr():
                    sums = layouts.allocate(problem, features).copy_(residual)
                output = add_into(
                    sums, input, pack(weight), bias, *arguments, "add", None, *after_sum
                )
            else:
                output = convolve(input, pack(weight), bias, *arguments, *activation)
            output = output if is_fused else epilogue.finish(problem, output, None)
            return output.squeeze(2) if is_1d else output

        return run


class OnednnReluConv(OnednnPackedConv):
    name = "onednn_relu_conv"
    activations = ONEDNN_RELUS

    def supports(self, problem: Problem) -> bool:
        fusable = ("relu",) if problem.residual else self.activations
        return problem.activation in fusable and super().supports(problem)
