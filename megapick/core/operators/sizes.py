"""A problem apart from its batch and spatial sizes: its layer, its class, and other batches."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from megapick.core.device import BackendFlags, Device
from megapick.core.operators import OPERATORS, make_problem, matmul
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import Op, Params, Problem, TensorSpec, Weights, params_as_data

# Unrelated products often share one size, so such a family gets more sizes tuned at once.
_LOOSE = 4
# Smaller images leave a kernel's vectors and tiles mostly empty, however many there are. So times
# measured above these sizes say nothing of those below.
_LEAST_SIDE, _FEWEST_PIXELS = 4, 16


def layers_of(problem: Problem) -> list[tuple[Hashable, int]]:
    """The layers that the problem may belong to, each with a factor on `tuned_sizes`."""
    common = (
        problem.op,
        problem.params,
        problem.dtype,
        problem.device,
        problem.flags,
        problem.weights,
        problem.activation,
        tuple(spec is None for spec in problem.operands),
    )
    if problem.op == "attention":
        return [((*common, *_heads_of(problem)), 1)]
    if problem.is_norm:
        return [((*common, problem.weight, _is_tiny(problem.input.shape[2:])), 1)]
    if problem.is_conv:
        return [((*common, problem.weight, *_layouts_of_conv(problem)), 1)]
    layers: list[tuple[Hashable, int]] = [((*common, problem.weight, is_one_row(problem)), 1)]
    if not problem.has_constant_weight:
        # In attention and in a weight's gradient, the right operand grows with the sequence too.
        right = matmul.right_spec(problem)
        kind = (len(right.shape), right.strides[-1] == 1, problem.input.strides[-1] == 1)
        shared = (*problem.input.shape[-2:-1], *right.shape[-2:])  # rows, depth and columns
        layers += [((*common, kind, *size), _LOOSE) for size in enumerate(shared)]
    return layers


def is_one_row(problem: Problem) -> bool:
    """BLAS has another routine for it, which only streams the weight: a decoder's usual call."""
    is_by_weight = problem.op == "matmul" and problem.has_constant_weight
    return is_by_weight and problem.input.numel == problem.input.shape[-1]


def _heads_of(problem: Problem) -> tuple[int, ...]:
    """All of an attention's shapes but the batch and the lengths."""
    return *problem.input.shape[1::2], *problem.operand(2).shape[1::2]


class ImageKind(NamedTuple):
    """What sets a convolution's image apart from those of an ordinary size."""

    is_narrow: bool
    is_flat: bool  # along another axis than the last
    is_tiny: bool
    is_under_filter: bool  # not half as long. torch then skips the filter's rows over padding.


def image_kind(problem: Problem) -> ImageKind:
    image = (problem.output if is_forward(problem) else problem.input).shape[2:]
    *others, is_narrow = (side < _LEAST_SIDE for side in image)
    sides = zip(image, problem.weight.shape[2:], strict=True)
    return ImageKind(is_narrow, any(others), _is_tiny(image), any(2 * n < k for n, k in sides))


def _layouts_of_conv(problem: Problem) -> tuple[bool, ...]:
    is_dense = problem.input.is_contiguous or problem.input.is_channels_last
    return is_dense, problem.output.has_channels_last_strides, *image_kind(problem)


def _is_tiny(image: tuple[int, ...]) -> bool:
    return math.prod(image) < _FEWEST_PIXELS


class SizeClass(NamedTuple):
    """The sizes of one layer that lie within a factor of two. The store knows it as a subject."""

    op: Op
    params: Params
    dtype: torch.dtype
    device: Device
    flags: BackendFlags
    weights: Weights
    activation: str | None
    weight: TensorSpec | None  # None where it changes its size too
    layouts: tuple[int | None, ...]
    octaves: tuple[int, ...]  # of the work, or of the batch, rows, depth and columns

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
            "weight": self.weight and self.weight._asdict(),
            "layouts": self.layouts,
            "octaves": self.octaves,
        }

    def __str__(self) -> str:
        weight = [f"by {'x'.join(map(str, self.weight.shape))}"] if self.weight else []
        size = " x ".join(f"2^{octave}" for octave in self.octaves)
        dtype = str(self.dtype).removeprefix("torch.")
        return " ".join([self.op, *weight, f"from {size} products", dtype, self.device.kind])


def class_of(problem: Problem) -> SizeClass:
    weight, counts = problem.weight, [work(problem)]
    layouts = [spec and spec.alignment for spec in problem.operands]
    is_growing = problem.op == "matmul" and not problem.has_constant_weight
    if problem.is_conv:
        layouts += _layouts_of_conv(problem)
    elif problem.is_norm:
        layouts.append(_is_tiny(problem.input.shape[2:]))
    elif problem.op == "attention":
        layouts += _heads_of(problem)
        is_growing, counts = True, [*problem.input.shape[::2], weight.shape[2]]
    elif is_growing:
        right = matmul.right_spec(problem)
        layouts += [len(right.shape), right.strides[-1] == 1, problem.input.strides[-1] == 1]
        sides = [*problem.input.shape[-2:-1], *right.shape[-2:]]
        counts = [max(1, counts[0] // math.prod(sides)), *sides]
    elif is_one_row(problem):
        layouts.append(True)
    return SizeClass(
        problem.op,
        problem.params,
        problem.dtype,
        problem.device,
        problem.flags,
        problem.weights,
        problem.activation,
        None if is_growing else weight,
        tuple(layouts),
        tuple(count.bit_length() - 1 for count in counts),
    )


def work(problem: Problem) -> int:
    """The number of multiplications, by the plain method."""
    return problem.output.numel * OPERATORS[problem.op].reduction_length(problem)


def distance(one: Problem, other: Problem) -> float:
    return abs(math.log(work(one) / work(other)))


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
    return make_problem(problem.op, problem.params, operands, *details)


def _resized(spec: TensorSpec, batch: int) -> TensorSpec:
    return TensorSpec.dense((batch, *spec.shape[1:]), has_channels_inside(spec))


def has_channels_inside(spec: TensorSpec) -> bool:
    """Whether a sample lies channels last, and not contiguously as well."""
    sample = TensorSpec((1, *spec.shape[1:]), spec.strides)
    return sample.is_channels_last and not sample.is_contiguous
