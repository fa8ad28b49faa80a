"""A batch in pieces, where a tensor is too large for the 32-bit offsets of a GPU's fast kernels."""

import math
from typing import Any

import torch

from megapick.algorithms.common import derive, spans
from megapick.core.algorithm import Rewrite, Runner
from megapick.core.problem import HALF_DTYPES, Problem, TensorSpec
from megapick.runtime import layouts

TOO_MANY_ELEMENTS = 1 << 31
# A sixteenth of that still fills any GPU, and a piece's output is a small workspace.
_PIECES_AT_THE_LIMIT = 16


def _batched_places(problem: Problem) -> tuple[int, ...]:
    """Of the operands that have a batch axis."""
    return (0, 1) if problem.is_gradient else (0,)


def _sample_elements(problem: Problem) -> int:
    """In the larger of the convolution's input and output."""
    output = problem.operand(0) if problem.is_gradient else problem.output
    return max(math.prod(spec.shape[1:]) for spec in (problem.input, output))


def _piece_size(problem: Problem) -> int:
    """One that divides the batch, if that takes at most twice as many pieces."""
    batch = problem.input.shape[0]
    most = max(1, TOO_MANY_ELEMENTS // _PIECES_AT_THE_LIMIT // _sample_elements(problem))
    fewest = math.ceil(batch / most)
    pieces = next((n for n in range(fewest, 2 * fewest + 1) if batch % n == 0), fewest)
    return math.ceil(batch / pieces)


def _piece_of(problem: Problem, spec: TensorSpec, size: int) -> TensorSpec:
    """A view where the tensor is dense, and otherwise a copy, whose offsets are small too."""
    shape = (size, *spec.shape[1:])
    if not (spec.is_contiguous or spec.is_channels_last):
        return TensorSpec.dense(shape, problem.output.has_channels_last_strides)
    step = size * spec.strides[0] * problem.dtype.itemsize
    return TensorSpec(shape, spec.strides, math.gcd(spec.alignment, step))


class SplitBatch(Rewrite):
    name = "split_batch"

    def supports(self, problem: Problem) -> bool:
        if problem.device.kind == "cpu" or not problem.is_conv:
            return False
        # Each piece's sum is rounded to the dtype, which torch's flags may forbid.
        sums_in_half = problem.op == "conv_weight_grad" and problem.dtype in HALF_DTYPES
        if sums_in_half and problem.flags.split_sums != "any":
            return False
        sample = _sample_elements(problem)
        return sample < TOO_MANY_ELEMENTS <= problem.input.shape[0] * sample

    def subproblem(self, problem: Problem) -> Problem:
        specs, size = list(problem.operands), _piece_size(problem)
        for place in _batched_places(problem):
            specs[place] = _piece_of(problem, problem.operand(place), size)
        return derive(problem, problem.op, problem.params, *specs)

    def workspace_bytes(self, problem: Problem) -> int:
        inner = self.subproblem(problem)
        is_padded = problem.input.shape[0] % inner.input.shape[0]
        copies = [
            inner.operand(place)
            for place in _batched_places(problem)
            if is_padded or inner.operand(place).strides != problem.operand(place).strides
        ]
        total = 8 * problem.output.numel if problem.op == "conv_weight_grad" else 0
        return problem.nbytes(inner.output, *copies) + total

    def around(self, problem: Problem, inner: Runner) -> Runner:
        piece, places = self.subproblem(problem), _batched_places(problem)
        size = piece.input.shape[0]
        all_samples = list(spans(problem.input.shape[0], size))

        def cut(tensor: torch.Tensor, spec: TensorSpec, samples: slice) -> torch.Tensor:
            """One algorithm serves all pieces, so a short last one is filled with zeros."""
            part = tensor[samples]
            if len(part) == size:
                return part
            padded = layouts.allocate(problem, spec).zero_()
            padded[: len(part)] = part
            return padded

        def run_piece(operands: tuple[Any, ...], samples: slice) -> torch.Tensor:
            parts = [cut(operands[place], piece.operand(place), samples) for place in places]
            return inner(*parts, *operands[len(parts) :])

        def joined(*operands: Any) -> torch.Tensor:
            output = layouts.allocate(problem, problem.output)
            for samples in all_samples:
                output[samples] = run_piece(operands, samples)[: samples.stop - samples.start]
            return output

        def summed(*operands: Any) -> torch.Tensor:
            wide = torch.promote_types(problem.dtype, torch.float32)
            total = run_piece(operands, all_samples[0]).to(wide)
            for samples in all_samples[1:]:
                total += run_piece(operands, samples)
            return total.to(problem.dtype)

        return summed if problem.op == "conv_weight_grad" else joined
