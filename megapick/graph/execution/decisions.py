"""What planning hands to execution, or a file does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from megapick.core.algorithm import Plan, Runner
from megapick.core.operators import sizes, torch_runner
from megapick.core.problem import LARGEST_TENSOR_BYTES, Problem, TensorSpec
from megapick.core.trial import Limits
from megapick.graph import ir
from megapick.runtime.packing import Once
from megapick.store.fields import whole

# It is told each call's seconds, and says whether `plans` may answer anew for any of its layers.
Meter = Callable[[float], bool]


class Winner(NamedTuple):
    plan: Plan
    refused: frozenset[str]  # the sources that failed or fell far behind, and serve no other shape
    # At which it was verified. At any others, only a kernel for any size runs.
    operands: tuple[TensorSpec | None, ...] | None = None


def spec_from(data: Any) -> TensorSpec | None:
    """From JSON, which holds a spec as a list of its fields."""
    if data is None:
        return None
    shape, strides, alignment = data
    spec = TensorSpec(
        tuple(map(whole(0), shape)), tuple(map(whole(0), strides)), whole(1, 16)(alignment)
    )
    if len(shape) != len(strides) or spec.numel > LARGEST_TENSOR_BYTES:
        raise ValueError(f"no tensor has the shape {shape!r:.60} and the strides {strides!r:.60}")
    return spec


class Decisions(ABC):
    limits: Limits
    kinds_in_c: frozenset[str]  # of the nodes between the layers, as `between` names them
    is_one_chain = False  # whether it is known before a first call that no Python reads C's results

    @abstractmethod
    def winner(self, node: Node, problem: Problem) -> Winner:
        """Of a layer or an attention. It is asked once, with the problem of the first call."""

    def plans(self, problem: Problem, tuned: Problem, winner: Winner) -> list[Plan]:
        """For a size that is not the winner's, best first. After them the rule chooses."""
        return [winner.plan] if self.limits.force or sizes.is_same_kind(problem, tuned) else []

    def meter(self, problems: Mapping[Problem, int]) -> Meter | None:
        """For a call in which so many layers of each of these ran on `plans`."""
        return None

    def runner(self, problem: Problem) -> Runner:
        """For a layer at a size that none of our kernels takes."""
        return torch_runner(problem)

    def plain_weight(self, node: Node) -> torch.Tensor:
        return ir.known_layer(node).recipe.make()

    def packed_weight(self, node: Node, packer: Once) -> torch.Tensor | None:
        """If it need not be packed again."""
        return None

    def verify_between(
        self,
        kernel: Runner,
        by_torch: Callable[..., Any],
        operands: Sequence[Any],
        places: list[int],
    ) -> str | None:
        """What is wrong with a kernel between the layers, if anything."""
        return None
