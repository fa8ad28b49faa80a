"""Recording a chosen algorithm for autograd."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from megapick.core.algorithm import Runner
from megapick.core.problem import Geometry, MatmulParams, Op
from megapick.core.state import Epoch
from megapick.core.trial import Mode
from megapick.dispatch import gradients, lookup
from megapick.runtime import layouts, torch_internals
from megapick.selection.choice import Choice

Tensor = torch.Tensor


class _Forward(NamedTuple):
    choice: Choice
    epoch: Epoch  # backward uses its forward's strategy and settings
    mode: Mode
    hand_back: Callable[[], None] | None


def recorded(
    choice: Choice, epoch: Epoch, mode: Mode, hand_back: Callable[[], None] | None
) -> Runner:
    """`hand_back` is called if torch wins every gradient, and its own autograd would be quicker."""
    return partial(_Operator.apply, _Forward(choice, epoch, mode, hand_back))


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_rule_for_gradients(choice: Choice) -> bool:
    """Whether HEURISTIC may prefer something to torch's backward, though not to its forward."""
    problem, flags = choice.problem, choice.problem.flags
    torch_repeats = problem.op == "matmul" or (flags.deterministic and not flags.benchmark)
    return problem.device.kind != "cpu" and choice.reproducible and not torch_repeats


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: _Forward, input: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.forward_call = forward
        ctx.set_materialize_grads(False)
        if forward.choice.problem.op == "conv":
            ctx.save_for_backward(input, weight)
        else:
            _, for_input, for_weight, _ = ctx.needs_input_grad
            ctx.save_for_backward(input if for_weight else None, weight if for_input else None)
        output = forward.choice.run(input, _cast(weight, forward.choice.problem.dtype), bias)
        return output if torch_internals.base_of(output) is None else output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), (choice, epoch, mode, hand_back) = grads, ctx.forward_call
        if grad is None:
            return None, None, None, None
        problem, made = choice.problem, []
        ordinary = _is_ordinary_backward(grad)

        def choose(
            op: Op, params: Geometry | MatmulParams, operands: Sequence[Any]
        ) -> Choice | None:
            if not ordinary or any(type(t) not in _KNOWN_TYPES for t in operands):
                return None
            made.append(lookup.choose(epoch, problem.device, op, params, operands, mode=mode))
            return made[-1]

        def multiply(left: Tensor, right: Tensor) -> Tensor:
            choice = choose("matmul", MatmulParams(), (left, right, None))
            return torch.matmul(left, right) if choice is None else choice.run(left, right, None)

        if ordinary and 0 in grad.stride():
            # The gradient of a sum is one expanded number, which every kernel would copy anyway.
            grad = layouts.laid_out(grad, problem.output)
        saved = [_cast(tensor, problem.dtype) for tensor in ctx.saved_tensors]
        needed = ctx.needs_input_grad[1:]
        with (
            torch_internals.autocast_disabled(),
            torch_internals.function_modes_suspended() if ordinary else nullcontext(),
        ):
            if isinstance(problem.params, MatmulParams):
                results = gradients.of_matmul(
                    problem.params, problem.operands, multiply, grad, saved, needed
                )
            else:
                results = gradients.of_convolution(problem, choose, grad, saved, needed)
        # Not under REPRODUCIBLE: torch's autograd may order a sum differently.
        if hand_back and made and not choice.reproducible and all(c.is_torch for c in made):
            hand_back()
        return None, *results


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    """Under autocast the weight arrives, and is saved, as it is."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


_KNOWN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def _is_ordinary_backward(grad: Tensor) -> bool:
    """False for double backward and batched or traced gradients, which torch's operators serve."""
    return not (
        torch.is_grad_enabled()
        or type(grad) is not Tensor
        or grad.layout is not torch.strided
        or grad.is_neg()
        or grad._is_zerotensor()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch_internals.has_watching_function_mode()
    )
