"""BatchNorm in training, which takes its statistics from the batch, and its input's gradient.

The first has the operands (input, weight, bias). The second has (input, factors, grad_output),
where the factors are three rows: the weight, the mean and the inverse standard deviation.
"""

from collections.abc import Sequence
from typing import Any

import torch

from megapick.core.algorithm import Runner
from megapick.core.device import Device
from megapick.core.operators.base import PIECE, Operator, Sizing, is_tiny
from megapick.core.problem import NormParams, Op, Problem, TensorSpec


def eps_of(problem: Problem) -> float:
    assert isinstance(problem.params, NormParams)
    return problem.params.eps


def operand_shapes(op: Op, input: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return (input, input[1:2], input[1:2]) if op == "batch_norm" else (input, (3, input[1]), input)


class BatchNorm(Operator):
    family = "conv"

    def sizing(self, problem: Problem) -> Sizing:
        return Sizing(problem.weight, (is_tiny(problem.input.shape[2:]),), (self.work(problem),))

    def draw(
        self, problem: Problem, index: int, values: torch.Tensor, generator: torch.Generator
    ) -> bool:
        """With a mean that is not zero, so that each term of the formulas counts."""
        values.uniform_(*((0.5, 1.5) if index == 1 else (-1, 3)), generator=generator)
        return True

    def output(
        self, op: Op, params: Any, operands: Sequence[Any], dtype: torch.dtype, device: Device
    ) -> TensorSpec:
        return TensorSpec.dense(operands[0].shape)

    def torch_runner(self, problem: Problem) -> Runner:
        eps = eps_of(problem)

        def forward(input: Any, weight: Any, bias: Any) -> torch.Tensor:
            return torch.native_batch_norm(input, weight, bias, None, None, True, 0.0, eps)[0]

        def backward(input: Any, factors: Any, grad: Any) -> Any:
            weight, mean, scale = factors
            return torch.ops.aten.native_batch_norm_backward.default(
                grad, input, weight, None, None, mean, scale, True, eps, [True] * 3
            )[0]

        return forward if problem.op == "batch_norm" else backward

    def reference(
        self, problem: Problem, operands: Sequence[Any], kept_as: torch.dtype
    ) -> torch.Tensor:
        shape = problem.input.shape
        input = operands[0].reshape(*shape[:2], -1)
        total = input.new_empty(input.shape, dtype=kept_as)
        at_once = max(1, PIECE // 8 // input[:, 0].numel())
        for start in range(0, shape[1], at_once):
            part = slice(start, start + at_once)
            x, factors = input[:, part].double(), operands[1][..., part, None].double()
            if problem.op == "batch_norm":
                x = x - _mean(x)
                scale = (_mean(x * x) + eps_of(problem)).rsqrt()
                total[:, part] = x * (scale * factors) + operands[2][part, None]
            else:
                weight, mean, scale = factors
                x, grad = (x - mean) * scale, operands[2].reshape(input.shape)[:, part].double()
                total[:, part] = (grad - _mean(grad) - x * _mean(grad * x)) * (scale * weight)
        return total.view(shape)

    def reduction_length(self, problem: Problem) -> int:
        """The long sums must be as good as exact. This stands for the few steps after them."""
        return 16

    def channel_axis(self, problem: Problem) -> None:
        return None

    def broadcast_bias(self, problem: Problem, bias: torch.Tensor) -> torch.Tensor:
        raise TypeError("the reference of a BatchNorm has its bias already")


def _mean(values: torch.Tensor) -> torch.Tensor:
    return values.mean((0, 2), keepdim=True)
