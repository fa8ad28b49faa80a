"""Neighbouring elementwise operators as one short program, so that memory is passed once."""

from dataclasses import dataclass
from typing import Any

import torch

from megapick.algorithms.compiled import elementwise
from megapick.algorithms.compiled.elementwise import Instruction


@dataclass(frozen=True, eq=False)
class Pointwise:
    """The target of a node. Called, it follows its program with torch's operators."""

    program: tuple[Instruction, ...]
    inputs: tuple[int | torch.Tensor, ...]  # a place among the node's arguments, or a constant
    dtype: torch.dtype

    __name__ = "pointwise"

    def __call__(self, *arguments: Any) -> torch.Tensor:
        inputs = [arguments[one] if isinstance(one, int) else one for one in self.inputs]
        is_wide = any(tensor.dtype == torch.float64 for tensor in inputs)  # for the verifier
        values = [tensor.double() if is_wide else tensor.float() for tensor in inputs]
        result = elementwise.by_torch(self.program, values)
        return result if is_wide else result.to(self.dtype)
