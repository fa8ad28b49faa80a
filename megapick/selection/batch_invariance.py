"""`batch_invariant`: every batch is cut into equal pieces, and one algorithm serves them all.

A convolution's piece is one image. A product's is a tile of rows, filled up with zeros, if its
algorithm is seen to treat all rows alike, and otherwise one row. Our own kernels sum in one order
whatever the batch, so they take it whole.
"""

from dataclasses import replace
from typing import Any

import torch

from megapick.core.operators import matmul, sizes
from megapick.core.problem import Problem, TensorSpec
from megapick.core.trial import Limits
from megapick.errors import suppress
from megapick.runtime import layouts, registry
from megapick.runtime.prepared import Choice
from megapick.tuning import row_invariance
from megapick.tuning.isolation import isolated
from megapick.tuning.known_answer import KnownAnswer


def covers(problem: Problem) -> bool:
    is_by_one_matrix = problem.op == "matmul" and len(problem.weight.shape) <= 2
    is_plain = not (problem.is_integer or problem.is_fused)
    return is_plain and (problem.op == "conv" or is_by_one_matrix)


def piece_of(problem: Problem, rows: int = row_invariance.TILE_ROWS) -> Problem:
    input, weight, bias = problem.input, problem.weight, problem.bias
    if problem.op == "conv":
        spec = TensorSpec.dense((1, *input.shape[1:]), sizes.has_channels_inside(input))
        return sizes.like(problem, [spec, weight, bias])
    # Any other bias is added afterwards.
    bias = bias if matmul.has_row_bias(problem) else None
    return sizes.like(problem, [TensorSpec.dense((rows, input.shape[-1])), weight, bias])


def treats_rows_alike(piece: Choice) -> bool:
    device = piece.problem.device
    if piece.problem.op == "conv" or registry.is_for_any_size(piece.plan):
        return True
    if piece.is_row_invariant is None and not device.is_capturing():  # then nothing can be checked
        with isolated(device):
            piece.is_row_invariant = row_invariance.holds(
                piece.run, KnownAnswer(piece.problem).operands
            )
    return piece.is_row_invariant is not False


def whole(problem: Problem, piece: Choice, limits: Limits) -> Choice | None:
    """The piece's algorithm on the whole batch, if that is known to give the same bits."""
    if registry.is_for_any_size(piece.plan):
        with suppress(registry.CannotRebuild):
            trial = registry.trial_of(problem, piece.plan)
            if not (trial.attributes.shape_specific or limits.objection(trial)):
                why = f"as for {piece.problem}: {piece.report.why}"
                return Choice(problem, piece.plan, True, why, (trial,))
    return None


class InPieces(Choice):
    def __init__(self, problem: Problem, piece: Choice) -> None:
        self.problem, self.plan, self._piece = problem, piece.plan, piece
        self.is_torch, self.reproducible = False, True
        size = piece.problem.input.shape[0]
        self.report = replace(
            piece.report, problem=problem, why=f"{piece.report.why}; {size} at a time"
        )

    def run(self, *operands: Any) -> torch.Tensor:
        input, weight, bias = operands
        is_bias_apart = bias is not None and self._piece.problem.bias is None
        spec = self._piece.problem.input
        result = output = layouts.allocate(self.problem, self.problem.output)
        if self.problem.op == "matmul":
            input = input.reshape(-1, input.shape[-1])
            output = output.view(len(input), *self._piece.problem.output.shape[1:])
        # Always a copy: the alignment of an address can change the order of a library's sums.
        piece = layouts.allocate(self.problem, spec)
        for samples, place in zip(input.split(len(piece)), output.split(len(piece)), strict=True):
            piece[: len(samples)] = samples
            if len(samples) < len(piece):
                piece[len(samples) :] = 0
            place.copy_(
                self._piece.run(piece, weight, None if is_bias_apart else bias)[: len(samples)]
            )
        return result.add_(bias) if is_bias_apart else result
