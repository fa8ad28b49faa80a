"""What the tuner needs to know about each kind of problem."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from megapick.core.algorithm import Runner
from megapick.core.device import BackendFlags, Device, Family
from megapick.core.problem import SAME_DTYPES, Dtypes, Op, Problem, TensorSpec

PIECE = 1 << 21  # elements that are worked on at once, where a whole copy would be too large
_WIDEST_VECTOR = 16  # in float32 numbers
_WITH_SCALING = (None, None, torch.float32, None)


class ChannelAxis(NamedTuple):
    """Slice ``i`` of the output depends on slice ``i`` of one operand, and on no other slice."""

    operand: int
    operand_axis: int
    output_axis: int


class Sizing(NamedTuple):
    """A problem, split into what its layer fixes and what changes with the size of the input."""

    weight: TensorSpec | None  # None where it changes its size too
    kind: tuple[int, ...]  # all else that sets sizes apart, so that times of one misjudge another
    counts: tuple[int, ...]  # that grow with the input


def dtypes_of_layer(third: TensorSpec | None) -> Dtypes:
    """Two rows in the place of a bias are a `Problem.scaling`."""
    return _WITH_SCALING if third and len(third.shape) == 2 else SAME_DTYPES


def is_tiny(image: Sequence[int]) -> bool:
    """Whether it leaves a kernel's vectors mostly empty, however many such images there are."""
    return math.prod(image) < _WIDEST_VECTOR


class Operator(ABC):
    family: Family

    def flags(self, device: Device, dtype: torch.dtype) -> BackendFlags:
        """Those of torch's that bear on it, as they stand."""
        return device.flags(self.family, dtype)

    def operand_dtypes(self, op: Op, params: Any, operands: Sequence[TensorSpec | None]) -> Dtypes:
        return SAME_DTYPES

    def work(self, problem: Problem) -> int:
        """The number of multiplications, by the plain method."""
        return problem.output.numel * self.reduction_length(problem)

    @abstractmethod
    def sizing(self, problem: Problem) -> Sizing: ...

    def draw(
        self, problem: Problem, index: int, values: torch.Tensor, generator: torch.Generator
    ) -> bool:
        """Fill an operand, or its flat storage, for the verifier. False leaves that to it."""
        return False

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
