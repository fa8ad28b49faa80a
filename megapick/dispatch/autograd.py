"""Recording a chosen algorithm for autograd, and running the choices for its gradients."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from megapick.core import state
from megapick.core.algorithm import Runner
from megapick.core.device import Reader
from megapick.core.operators import OPERATORS
from megapick.core.operators.signatures import OpSignature
from megapick.core.problem import MatmulParams, Problem
from megapick.core.state import Epoch
from megapick.core.trial import Mode
from megapick.dispatch import call_cache, gradients
from megapick.dispatch.call_cache import CachedCall
from megapick.runtime import layouts, torch_internals
from megapick.runtime.prepared import Choice
from megapick.strategy import Strategy

Tensor = torch.Tensor
Choices = tuple[Choice | None, ...]

_MOST_LAYOUTS = 16  # of one call's gradient


@dataclass(slots=True)
class _Forward:
    choice: Choice
    epoch: Epoch  # backward uses its forward's strategy and settings
    mode: Mode
    cached: CachedCall | None
    saves_weight_first: bool
    flag_readers: tuple[Reader, ...]
    # The gradients' choices, by all that the forward call leaves open.
    gradients: dict[Hashable, Choices] = field(default_factory=dict)


def wants_own_gradients(choice: Choice, epoch: Epoch) -> bool:
    """Whether the call needs megapick's autograd node, or can do with torch's."""
    if not choice.is_torch:
        return True
    if (Strategy.PROFILE in epoch.strategy or epoch.settings.record) and not choice.is_too_short:
        return True
    # HEURISTIC may prefer something to torch's backward, though not to its forward.
    problem, flags = choice.problem, choice.problem.flags
    torch_repeats = problem.op == "matmul" or (flags.deterministic and not flags.benchmark)
    return problem.device.kind != "cpu" and choice.reproducible and not torch_repeats


def recorded(
    choice: Choice,
    epoch: Epoch,
    mode: Mode,
    cached: CachedCall | None,
    saves_weight_first: bool = False,
) -> Runner:
    """If torch wins every gradient too, `cached` goes back to torch's own, quicker autograd."""
    problem = choice.problem
    readers = problem.device.flag_readers(OPERATORS[problem.op].family)
    return partial(
        _Operator.apply, _Forward(choice, epoch, mode, cached, saves_weight_first, readers)
    )


def torch_saves_weight_first(signature: OpSignature, rank: int, has_bias: bool) -> bool:
    """Seen on a miniature of `mm`, `addmm` or `bmm`, since torch does not promise an order."""
    input, weight, bias = (
        torch.ones((1, rows, columns)[-rank:], device="cpu", requires_grad=True)
        for rows, columns in ((2, 3), (3, 4), (2, 4))
    )
    shapes: list[torch.Size] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda t: t):
        signature.original(input, weight, bias if has_bias else None)
    return shapes[0] == weight.shape


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: _Forward, input: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.forward_call, problem = forward, forward.choice.problem
        ctx.set_materialize_grads(False)
        if problem.op == "conv":
            ctx.save_for_backward(input, weight)
        else:
            _, for_input, for_weight, _ = ctx.needs_input_grad
            saved = (input if for_weight else None, weight if for_input else None)
            ctx.save_for_backward(*(saved[::-1] if forward.saves_weight_first else saved))
        output = forward.choice.run(input, _cast(weight, problem.dtype), bias)
        return output if torch_internals.base_of(output) is None else output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), forward = grads, ctx.forward_call
        if grad is None:
            return None, None, None, None
        problem, needed = forward.choice.problem, ctx.needs_input_grad[1:]
        saved = [_cast(tensor, problem.dtype) for tensor in ctx.saved_tensors]
        if forward.saves_weight_first:
            saved.reverse()
        tensors = [grad, *[tensor for tensor in saved if tensor is not None]]
        with torch_internals.autocast_disabled():
            if torch.is_grad_enabled() or torch_internals.why_not_plain(*tensors):
                return None, *_by_torch(problem, grad, saved, needed)
            with torch_internals.unrouted():
                if not torch_internals.has_function_mode():
                    return None, *_by_choices(forward, tensors, saved, needed)
                with torch_internals.function_modes_suspended():
                    return None, *_by_choices(forward, tensors, saved, needed)


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    """Under autocast the weight arrives, and is saved, as it is."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _by_torch(problem: Problem, grad: Tensor, saved: list[Any], needed: Sequence[bool]) -> Any:
    """For double backward and batched or traced gradients."""
    if isinstance(problem.params, MatmulParams):
        return gradients.of_matmul(
            problem.params, problem.operands, torch.matmul, grad, saved, needed
        )
    bias_shape = problem.bias and problem.bias.shape
    return gradients.ConvBackward(problem.params, bias_shape, needed).run(grad, *saved)


def _by_choices(
    forward: _Forward, tensors: list[Tensor], saved: list[Any], needed: Sequence[bool]
) -> Any:
    problem, epoch, mode, cached = (
        forward.choice.problem,
        forward.epoch,
        forward.mode,
        forward.cached,
    )
    device, params, mask = problem.device, problem.params, problem.device.alignment - 1
    if 0 in tensors[0].stride():
        # The gradient of a sum is one expanded number, which every kernel would copy anyway.
        tensors[0] = layouts.laid_out(tensors[0], problem.output)
    grad, is_routed = tensors[0], cached is not None and cached.signature.is_routed
    key = (
        needed,
        *[(tensor.stride(), tensor.data_ptr() & mask) for tensor in tensors],
        *[read() for read in forward.flag_readers],
    )
    known = None if state.process.listeners else forward.gradients.get(key)

    if isinstance(params, MatmulParams):
        made: list[Any] = []  # in the order of the products

        def multiply(left: Tensor, right: Tensor) -> Tensor:
            choose = partial(call_cache.choose, epoch, device, mode=mode, is_routed=is_routed)
            operands = (left, right, None)
            made.append(known[len(made)] if known else choose("matmul", MatmulParams(), operands))
            return made[-1].run(*operands)

        results = gradients.of_matmul(params, problem.operands, multiply, grad, saved, needed)
        choices = tuple(made)
    else:
        bias_shape = problem.bias and problem.bias.shape
        if known:
            return gradients.ConvBackward(params, bias_shape, needed, known).run(grad, *saved)
        backward = gradients.ConvBackward.choose(
            epoch, device, params, tensors, bias_shape, needed, mode, is_routed
        )
        results, choices = backward.run(grad, *saved), backward.choices

    if known is None and call_cache.may_keep(device):
        state.remember(forward.gradients, key, choices, _MOST_LAYOUTS)
        is_all_torch = all(choice.is_torch for choice in (forward.choice, *choices) if choice)
        # Not under REPRODUCIBLE: torch's autograd may order a sum differently.
        if cached and is_all_torch and any(choices) and not forward.choice.reproducible:
            cached.run = None
    return results
