"""What the tuner needs to know about each kind of problem."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from megapick.core.algorithm import Runner
from megapick.core.device import Device, Family
from megapick.core.problem import Op, Problem, TensorSpec

PIECE = 1 << 21  # elements that are worked on at once, where a whole copy would be too large


class ChannelAxis(NamedTuple):
    """Slice ``i`` of the output depends on slice ``i`` of one operand, and on no other slice."""

    operand: int
    operand_axis: int
    output_axis: int


class Operator(ABC):
    family: Family

    @abstractmethod
    def output(
        self,
        op: Op,
        params: Any,
        operands: Sequence[TensorSpec | None],
        dtype: torch.dtype,
        device: Device,
    ) -> TensorSpec:
        """The shape and memory format of torch's result."""

    @abstractmethod
    def torch_runner(self, problem: Problem) -> Runner:
        """torch's own operator, taking the first three operands."""

    @abstractmethod
    def reference(
        self, problem: Problem, operands: Sequence[Any], kept_as: torch.dtype
    ) -> torch.Tensor:
        """The result without its bias, from plain sums of products in float64, piece by piece.

        One operand may have been narrowed along the `channel_axis`.
        """

    @abstractmethod
    def reduction_length(self, problem: Problem) -> int:
        """How many products are summed into one output, at most."""

    @abstractmethod
    def channel_axis(self, problem: Problem) -> ChannelAxis | None: ...

    @abstractmethod
    def broadcast_bias(self, problem: Problem, bias: torch.Tensor) -> torch.Tensor:
        """A view of the bias with the output's shape."""
