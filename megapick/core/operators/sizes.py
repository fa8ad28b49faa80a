"""A problem apart from its batch and spatial sizes: its layer, its class, and other batches."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from megapick.core.device import BackendFlags, Device
from megapick.core.operators import OPERATORS, make_problem
from megapick.core.problem import (
    Op,
    Params,
    Precision,
    Problem,
    TensorSpec,
    Weights,
    params_as_data,
)


class SizeClass(NamedTuple):
    """The sizes of one layer whose work is within a factor of two. It is a subject of the store."""

    op: Op
    params: Params
    dtype: torch.dtype
    device: Device
    flags: BackendFlags
    weights: Weights
    activation: str | None
    precision: Precision | None
    weight: TensorSpec | None  # None where it changes its size too
    kind: tuple[int | None, ...]  # the operands' alignments, and then `Sizing.kind`
    octaves: tuple[int, ...]  # of the work, or of the batch, rows, depth and columns

    @property
    def layer(self) -> Hashable:
        """What all classes of its layer share."""
        return *self[:-1], len(self.octaves)  # a vector has one count less than a matrix

    def distance(self, other: "SizeClass") -> int:
        """In doublings, from another class of its layer."""
        return sum(abs(a - b) for a, b in zip(self.octaves, other.octaves, strict=True))

    def as_data(self) -> dict[str, Any]:
        return {
            "op": "sizes",
            "of": self.op,
            "params": params_as_data(self.params),
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": self.device.kind,
            "switches": self.flags.as_data(),
            "weights": self.weights,
            "activation": self.activation,
            **({"precision": self.precision} if self.precision else {}),
            "weight": self.weight and self.weight._asdict(),
            "layouts": self.kind,
            "octaves": self.octaves,
        }

    def __str__(self) -> str:
        weight = [f"by {'x'.join(map(str, self.weight.shape))}"] if self.weight else []
        size = " x ".join(f"2^{octave}" for octave in self.octaves)
        dtype = str(self.dtype).removeprefix("torch.")
        return " ".join([self.op, *weight, f"from {size} products", dtype, self.device.kind])


def class_of(problem: Problem) -> SizeClass:
    weight, kind, counts = OPERATORS[problem.op].sizing(problem)
    return SizeClass(
        problem.op,
        problem.params,
        problem.dtype,
        problem.device,
        problem.flags,
        problem.weights,
        problem.activation,
        problem.precision,
        weight,
        (*(spec and spec.alignment for spec in problem.operands), *kind),
        tuple(count.bit_length() - 1 for count in counts),
    )


def is_same_kind(one: Problem, other: Problem) -> bool:
    """Of two sizes of one layer: whether what suits one is likely to suit the other."""
    operator = OPERATORS[one.op]
    return operator.sizing(one).kind == operator.sizing(other).kind


def work(problem: Problem) -> int:
    """The number of multiplications, by the plain method."""
    return OPERATORS[problem.op].work(problem)


def at_batch(problem: Problem, batch: int) -> Problem | None:
    """None if the problem has that batch size already, or none at all, or if `batch` is 0."""
    shape, weight = problem.input.shape, problem.weight.shape
    if not batch or len(shape) < 2 or shape[0] == batch or not problem.is_product:
        return None
    batched = {0, 1} if problem.is_gradient else {0, 3}
    if problem.op == "matmul":
        # A matrix that lies by columns is how a weight's gradient arrives: its batch is the depth.
        if len(weight) > len(shape) or (
            len(shape) == 2
            and not problem.has_constant_weight
            and problem.input.strides[0] == 1
            and shape[0] > 1
        ):
            return None
        batched |= {1} if len(weight) == len(shape) > 2 and weight[0] > 1 else set()
        batched |= {2} if problem.bias and problem.bias.shape[:-1] == shape[:1] else set()
    specs = [
        _resized(spec, batch) if spec and index in batched else spec
        for index, spec in enumerate(problem.operands)
    ]
    return like(problem, specs)


def like(problem: Problem, operands: list[TensorSpec | None]) -> Problem:
    """The same operator on other operands."""
    details = (problem.dtype, problem.device, problem.weights, problem.activation, problem.in_graph)
    return make_problem(problem.op, problem.params, operands, *details, problem.precision)


def _resized(spec: TensorSpec, batch: int) -> TensorSpec:
    return TensorSpec.dense((batch, *spec.shape[1:]), has_channels_inside(spec))


def has_channels_inside(spec: TensorSpec) -> bool:
    """Whether a sample lies channels last, and not contiguously as well."""
    sample = TensorSpec((1, *spec.shape[1:]), spec.strides)
    return sample.is_channels_last and not sample.is_contiguous
