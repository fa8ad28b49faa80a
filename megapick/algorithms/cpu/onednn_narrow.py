"""Narrow layers by oneDNN, which alone uses AMX. torch's operators do the rest, pass by pass."""

import torch
from torch import Tensor

from megapick.algorithms.common import derive
from megapick.algorithms.cpu.libraries import has_onednn
from megapick.core.algorithm import Algorithm, Rewrite, Runner
from megapick.core.operators import narrow
from megapick.core.problem import Problem
from megapick.runtime import packing
from megapick.runtime.devices.cpu import capabilities


class OnednnInt8(Algorithm):
    """For products, and 1x1 convolutions: oneDNN has no scale for each pixel of a window."""

    name = "onednn_int8"
    takes_narrow = packs_weight = True

    def supports(self, problem: Problem) -> bool:
        is_product = problem.op == "matmul" or (
            problem.is_conv
            and problem.weight.numel == problem.weight.shape[0] * problem.weight.shape[1]
            and problem.output.shape[2:] == problem.input.shape[2:]
            and not any(problem.geometry.padding)
        )
        # Without these its sums of pairs saturate.
        has_quads = any(map(capabilities().get, ("avx512_vnni", "avx_vnni")))
        is_fit = problem.precision == "int8" and is_product and has_quads
        return is_fit and has_onednn(narrow.wide(problem))

    def is_promising(self, problem: Problem) -> bool:
        return bool(capabilities().get("amx_int8"))

    def prepare(self, problem: Problem) -> Runner:
        filters, depth = problem.weight.shape[:2]
        axis, multiply = 1 if problem.is_conv else -1, torch.ops.onednn.qlinear_pointwise
        ones, zeros = (
            torch.ones(filters, dtype=torch.float32),
            torch.zeros(filters, dtype=torch.long),
        )

        def reorder(weight: Tensor) -> Tensor:
            matrix = weight.reshape(filters, depth).contiguous()
            return torch.ops.onednn.qlinear_prepack(matrix, None)

        def add_up(weight: Tensor) -> Tensor:
            return weight.flatten(1).sum(1).float()

        packed = packing.packer(problem, self.name, reorder, problem.weight.numel)
        sums = packing.packer(problem, (self.name, "sums"), add_up, 4 * filters)

        def run(input: Tensor, weight: Tensor, vector: Tensor) -> Tensor:
            scales, pixels = narrow.Scales.of(problem, vector), input.movedim(axis, -1)
            rows = pixels.reshape(-1, depth) * scales.smoothing
            lowest, highest = rows.amin(1, True).clamp_(max=0), rows.amax(1, True).clamp_(min=0)
            step = highest / 255 - lowest / 255 + torch.finfo(torch.float32).tiny
            zero = (-lowest / step).round_()
            levels = rows.div_(step).round_().add_(zero).clamp_(max=255).to(torch.uint8)
            as_floats: tuple[object, ...] = (None, 1.0, 0, torch.float32, "none", [], "")
            result = multiply(levels.contiguous(), 1.0, 0, packed(weight), ones, zeros, *as_floats)
            step += step - step  # an infinity has no level, and so becomes a NaN
            result.addcmul_(zero, sums(weight), value=-1).mul_(step)
            result = torch.addcmul(scales.shift, result, scales.scale).to(problem.dtype)
            return result.view(*pixels.shape[:-1], filters).movedim(-1, axis)

        return run


class AsBfloat16(Rewrite):
    """The layer as one of a bfloat16 model, whose sums are rounded too."""

    name = "as_bfloat16"
    takes_narrow = True

    def supports(self, problem: Problem) -> bool:
        return problem.is_narrow and problem.precision == "bfloat16"

    def is_promising(self, problem: Problem) -> bool:
        return bool(capabilities().get("amx_bf16"))

    def subproblem(self, problem: Problem) -> Problem:
        operands = (problem.input, problem.weight, None)
        return derive(problem, problem.op, problem.params, *operands, dtype=torch.bfloat16)

    def around(self, problem: Problem, inner: Runner) -> Runner:
        def run(input: Tensor, weight: Tensor, vector: Tensor) -> Tensor:
            scales = narrow.Scales.of(problem, vector)
            scale, shift, smoothing = (narrow.by_channel(one, weight.dim()) for one in scales[:3])
            sums = inner((input * smoothing).bfloat16(), weight, None)
            return torch.addcmul(shift, sums, scale)

        return run
