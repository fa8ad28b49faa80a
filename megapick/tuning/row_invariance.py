"""Whether a product gives a row the same bits wherever it stands, and whatever stands beside it."""

from collections.abc import Sequence
from typing import Any

import torch

from megapick.core.algorithm import Runner
from megapick.core.operators import matmul
from megapick.core.problem import Problem
from megapick.tuning.closeness import same_bits

# Enough rows to share the reading of the weight, and few enough to waste on a single one.
TILE_ROWS = 16


def is_tile(problem: Problem) -> bool:
    """Whether `batch_invariant` would cut products into problems like this."""
    is_by_one_matrix = problem.op == "matmul" and len(problem.weight.shape) <= 2
    has_its_rows = problem.input.shape[:-1] == (TILE_ROWS,) and problem.input.is_contiguous
    return is_by_one_matrix and has_its_rows and matmul.has_row_bias(problem)


def holds(run: Runner, operands: Sequence[Any]) -> bool:
    rows, weight, bias, *residual = operands

    def moved(change: Any) -> torch.Tensor:
        return run(change(rows), weight, bias, *map(change, residual))

    def alone(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor[:1], torch.zeros_like(tensor[1:])])

    # After a shift by one, each place has been compared with the next, and so with all.
    expected = moved(torch.clone)
    shifted = same_bits(moved(lambda tensor: tensor.roll(1, 0)), expected.roll(1, 0))
    return shifted and same_bits(moved(alone)[0], expected[0])
