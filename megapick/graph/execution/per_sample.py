"""Under `batch_invariant`: torch's operators on one sample at a time.

torch's kernels order their sums by the shape, and round the tail of a vector otherwise.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.errors import warn_once
from megapick.graph import ir
from megapick.graph.ir import Trait
from megapick.graph.ir.pointwise import Pointwise

_WITH_BATCHED_OPERANDS = ("matmul", "bmm", "baddbmm", "scaled_dot_product_attention")


def invariant(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    value, name = ir.value_of(node), ir.operator_name(node)
    is_continuous = value and (value.dtype.is_floating_point or value.dtype.is_complex)
    if not (value and is_continuous and value.sizes) or ir.info(node).follows_from_sizes:
        return function
    if node.target is operator.getitem:
        return function
    if isinstance(node.target, Pointwise) or ir.has(node, Trait.POINTWISE):
        return function if ir.has(node, Trait.EXACT) else by_rows(function, splits_all=True)
    if ir.has(node, Trait.EXACT) or ir.layer_of(node) or ir.info(node).attention:
        return function
    if ir.has(node, Trait.PER_SAMPLE) and _keeps_first_axis(node):
        is_batched = name in _WITH_BATCHED_OPERANDS and len(value.sizes) > 2
        return by_rows(function, splits_all=is_batched)
    what = name or getattr(node.target, "__name__", str(node.target))
    warn_once(("invariant", what), f"batch_invariant does not cover {what}, which torch runs")
    return function


def _keeps_first_axis(node: Node) -> bool:
    input, given = ir.value_of(node.args[0]), ir.arguments(node)
    if not input or len(input.sizes) < 2 or input.sizes[0] != ir.known_value(node).sizes[0]:
        return False
    if ir.has(node, Trait.CONVOLUTION) and len(input.sizes) != len(
        ir.known_value(node.args[1]).sizes
    ):
        return False  # it is unbatched
    if ir.operator_name(node) == "addmm" or len(given.get("normalized_shape", ())) == len(
        input.sizes
    ):
        return False
    axes = given.get("dim", [-1])
    axes = [axes] if isinstance(axes, int) else axes
    return bool(axes) and all(axis % len(input.sizes) for axis in axes)


def by_rows(function: Callable[..., Any], splits_all: bool = False) -> Callable[..., Any]:
    """The first operand is split, or else all those that have a batch and are not broadcast."""

    def run(*operands: Any, **options: Any) -> torch.Tensor:
        tensors = [x for x in (operands if splits_all else operands[:1]) if torch.is_tensor(x)]
        rank = max(tensor.dim() for tensor in tensors)
        batch = max(len(tensor) for tensor in tensors if tensor.dim() == rank)
        split = {id(t) for t in tensors if t.dim() == rank and len(t) == batch}

        def sample(index: int) -> list[Any]:
            # Copies, since an address and a layout can change the order of a sum too.
            return [
                x[index : index + 1].clone(memory_format=torch.contiguous_format)
                if id(x) in split and (splits_all or not place)
                else x
                for place, x in enumerate(operands)
            ]

        if not batch:
            return function(*operands, **options)
        return torch.cat([function(*sample(index), **options) for index in range(batch)])

    return run


def attention_of_one(problem: Problem) -> Problem:
    specs = [s and s.dense((1, *s.shape[1:])) for s in problem.operands]
    return sizes.like(problem, specs)
