"""Scheduler a chosen algorithm for autograd, and running the choices for its gradients."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from megapick.core import state
from megapick.core.algorithm import Runner
from megapick.core.device import Reader
from megapick.core.operators import OPERATORS, onednn_faults
from megapick.core.operators.signatures import OpSignature
from megapick.core.problem import Geometry, MatmulParams, Problem
from megapick.core.state import Epoch
from megapick.core.trial import EAGER, Mode
from megapick.dispatch import call_cache, gradients
from megapick.dispatch.call_cache import LISTENERS, CachedCall
from megapick.runtime import layouts, torch_internals
from megapick.runtime.prepared import Choice
from megapick.runtime.torch_internals import (
    count_dispatch_modes,
    forward_ad_level,
    has_function_mode,
)
from megapick.strategy import Strategy
from megapick.tuning.closeness import same_bits

Tensor = torch.Tensor
Choices = tuple[Choice | None, ...]

_MOST_LAYOUTS = 16  # of one call's gradient

KEPT_CASTS = state.Slot(weakref.WeakValueDictionary[int, Any])  # storages, by the weight's id


class _Gradients(NamedTuple):
    """The gradients' choices, with all that they rest on and that the forward call leaves open."""

    guard: Callable[..., bool]  # of the incoming gradient and the saved tensors
    flags_and_addresses: list[Any]
    choices: Choices


@dataclass(slots=True)
class _Forward:
    choice: Choice
    epoch: Epoch  # backward uses its forward's strategy and settings
    mode: Mode
    cached: CachedCall | None
    saves_weight_first: bool
    flag_readers: tuple[Reader, ...]
    node_seconds: Callable[[], float]  # what this node costs the host, beyond torch's
    gradients: tuple[_Gradients, ...] = ()


def wants_own_gradients(choice: Choice, epoch: Epoch) -> bool:
    """Whether the call needs megapick's autograd node, or can do with torch's."""
    if not choice.is_torch or epoch.settings.force or onednn_faults.in_training(choice.problem):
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
    node_seconds: Callable[[], float] = float,
) -> Runner:
    """If the choices do not repay the node, `cached` goes back to torch's own, quicker autograd."""
    problem = choice.problem
    readers = problem.device.flag_readers(OPERATORS[problem.op].family)
    return partial(
        _Operator.apply,
        _Forward(choice, epoch, mode, cached, saves_weight_first, readers, node_seconds),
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
        # Under autocast the weight arrives as it is, so that many calls need not keep many casts.
        ctx.uncast, kept = None, weight
        if weight.dtype != problem.dtype:
            uncast, weight = weight, weight.to(problem.dtype)
            if weight.is_cpu:  # a GPU would stall on the comparison, so there backward casts again
                ctx.uncast, kept = uncast, _shared_cast(uncast, weight)
        if problem.op == "conv":
            ctx.save_for_backward(input, kept)
        else:
            _, for_input, for_weight, _ = ctx.needs_input_grad
            saved = (input if for_weight else None, kept if for_input else None)
            ctx.save_for_backward(*(saved[::-1] if forward.saves_weight_first else saved))
            if for_weight:
                weight = _folding(forward.choice, input, weight)
        output = forward.choice.run(input, weight, bias)
        return output if torch_internals.base_of(output) is None else output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), forward = grads, ctx.forward_call
        if grad is None:
            return None, None, None, None
        problem, needed = forward.choice.problem, ctx.needs_input_grad[1:]
        saved = [
            t if t is None or t.dtype == problem.dtype else t.to(problem.dtype)
            for t in ctx.saved_tensors
        ]
        if forward.saves_weight_first:
            saved.reverse()
        if torch.is_grad_enabled() and ctx.uncast is not None and saved[1] is not None:
            saved[1] = saved[1] + (ctx.uncast - ctx.uncast.detach()).to(
                problem.dtype
            )  # its history
        if grad.layout is not torch.strided:
            grad = grad.to_dense()
        backward = _observed_backward if state.process.observers else _backward
        if torch_internals.is_any_autocast_enabled():
            with torch_internals.autocast_disabled():
                return None, *backward(forward, grad, saved, needed)
        return None, *backward(forward, grad, saved, needed)


def _folding(choice: Choice, input: Tensor, matrix: Tensor) -> Tensor:
    """torch folds a strided batch into rows only for a matrix that requires a gradient.

    A cast weight has lost that mark, and would be copied for each of the batch.
    """
    if choice.is_torch and input.dim() > 2 == matrix.dim() and not input.is_contiguous():
        return matrix.detach().requires_grad_()
    return matrix


def _shared_cast(weight: Tensor, cast: Tensor) -> Tensor:
    """In the memory of an equal one, if an earlier call still keeps that for its backward pass."""
    casts, storage = state.process[KEPT_CASTS], cast.untyped_storage()
    if (earlier := casts.get(id(weight))) is not None and earlier.nbytes() == storage.nbytes():
        twin = cast.new_empty(0).set_(earlier, 0, cast.shape, cast.stride())
        if same_bits(twin, cast):
            return twin
    casts[id(weight)] = storage
    return cast


def _observed_backward(forward: _Forward, *arguments: Any) -> Any:
    before, state.thread.differentiated = state.thread.differentiated, forward.choice.report
    try:
        return _backward(forward, *arguments)
    finally:
        state.thread.differentiated = before


def _backward(forward: _Forward, grad: Tensor, saved: list[Any], needed: Sequence[bool]) -> Any:
    problem, tensors = forward.choice.problem, [t for t in (grad, *saved) if t is not None]
    if torch.is_grad_enabled():
        return _by_torch(problem, grad, saved, needed)
    is_watched = has_function_mode() or count_dispatch_modes() or forward_ad_level() >= 0
    if not (is_watched or state.process[LISTENERS]):
        for guard, expected, choices in forward.gradients:
            if guard(*tensors) and _flags_and_addresses(forward, tensors) == expected:
                return _by_choices(forward, grad, saved, needed, choices)[0]

    # A saved-tensor hook may give back another shape, and kernels trust the shapes to fit.
    pairs = zip(saved, (problem.input, problem.weight), strict=True)
    is_as_saved = all(tensor is None or tensor.shape == spec.shape for tensor, spec in pairs)
    if torch_internals.why_not_plain(*tensors) or not is_as_saved:
        return _by_torch(problem, grad, saved, needed)
    with torch_internals.function_modes_suspended():
        results, choices = _by_choices(forward, grad, saved, needed, ())
        if call_cache.may_keep(problem.device):
            new = _Gradients(
                call_cache.guard_for(tensors), _flags_and_addresses(forward, tensors), choices
            )
            forward.gradients = (new, *forward.gradients[: _MOST_LAYOUTS - 1])
    # Not under REPRODUCIBLE: torch's autograd may order a sum differently.
    may_leave = any(choices) and not (forward.choice.reproducible or state.process.observers)
    if forward.cached and may_leave and not _repays_node(forward, choices):
        forward.cached.run = None
    return results


def _repays_node(forward: _Forward, choices: Choices) -> bool:
    """On a GPU each race has counted the node already. A choice with no times is trusted."""
    if onednn_faults.in_training(forward.choice.problem):
        return True
    ours = [choice for choice in (forward.choice, *choices) if choice and not choice.is_torch]
    savings = [choice.saving for choice in ours]
    if not ours or not all(savings) or forward.mode != EAGER or forward.epoch.settings.force:
        return bool(ours)
    return sum(savings) > forward.node_seconds()


def _flags_and_addresses(forward: _Forward, tensors: list[Tensor]) -> list[Any]:
    mask = forward.choice.problem.device.alignment - 1
    return [read() for read in forward.flag_readers] + [t.data_ptr() & mask for t in tensors]


def _by_torch(problem: Problem, grad: Tensor, saved: list[Any], needed: Sequence[bool]) -> Any:
    """For double backward and batched or traced gradients."""
    if isinstance(problem.params, MatmulParams):
        return gradients.of_matmul(
            problem.params, problem.operands, torch.matmul, grad, saved, needed
        )
    bias_shape = problem.bias and problem.bias.shape
    backward = partial(gradients.of_conv, problem.geometry, bias_shape, needed, ())
    if not onednn_faults.in_training(problem):
        return backward(grad, *saved)
    results = backward(*(tensor.double() for tensor in (grad, *saved)))  # which spares oneDNN
    return [None if result is None else result.to(problem.dtype) for result in results]


def _by_choices(
    forward: _Forward, grad: Tensor, saved: list[Any], needed: Sequence[bool], known: Choices
) -> tuple[Any, Choices]:
    """The gradients, and their choices, which are made now unless they are known."""
    problem, epoch, mode = forward.choice.problem, forward.epoch, forward.mode
    device, params = problem.device, problem.params
    is_routed = forward.cached is not None and forward.cached.signature.is_routed
    if 0 in grad.stride():
        # The gradient of a sum is one expanded number, which every kernel would copy anyway.
        grad = layouts.laid_out(grad, problem.output)
    with torch_internals.unrouted():
        if isinstance(params, Geometry):
            bias_shape = problem.bias and problem.bias.shape
            choices = known or gradients.choose_for_conv(
                epoch, device, params, (grad, *saved), needed, mode, is_routed
            )
            return gradients.of_conv(params, bias_shape, needed, choices, grad, *saved), choices
        assert isinstance(params, MatmulParams)
        made: list[Any] = []  # in the order of the products

        def multiply(left: Tensor, right: Tensor) -> Tensor:
            operands = (left, right, None)
            choice = (
                known[len(made)]
                if known
                else call_cache.choose(
                    epoch,
                    device,
                    "matmul",
                    MatmulParams(),
                    operands,
                    mode=mode,
                    is_routed=is_routed,
                )
            )
            assert choice is not None
            made.append(choice)
            return choice.run(left, right, None)

        results = gradients.of_matmul(params, problem.operands, multiply, grad, saved, needed)
        return results, tuple(made)
