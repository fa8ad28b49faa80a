"""A route: all that happens around the chosen algorithm for one kind of call, worked out once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from megapick.core.algorithm import Runner
from megapick.core.device import Device
from megapick.core.operators.signatures import Call, OpSignature
from megapick.core.problem import HALF_DTYPES, Weights
from megapick.core.state import Epoch
from megapick.core.trial import EAGER
from megapick.dispatch import alignment, autograd, lookup, training_cost
from megapick.runtime import layouts, torch_internals
from megapick.selection import reuse
from megapick.selection.choice import Choice
from megapick.selection.selector import wants_reproducible
from megapick.strategy import Strategy

Tensor = torch.Tensor

# The route of a call that torch's own function answers best, arguments untouched.
TO_TORCH = object()

_FLOATS = (torch.float64, torch.float32, *HALF_DTYPES)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def gradient_needs(first: Tensor, second: Tensor, bias: Tensor | None) -> tuple[bool, bool] | None:
    """None if nothing is recorded; else: is the weight trained, and are saved tensors hooked?"""
    if torch.is_grad_enabled() and (
        second.requires_grad or first.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return second.requires_grad, autograd.saved_tensors_are_hooked()
    return None


def is_parameter(tensor: Tensor) -> bool:
    return (
        type(tensor) is torch.nn.Parameter
        or type(torch_internals.base_of(tensor)) is torch.nn.Parameter
    )


def have_a_covered_dtype(operands: tuple[Any, ...], kind: str) -> bool:
    """One that all share, with none of them empty. torch has no integer products on a GPU."""
    dtype = operands[0].dtype
    if dtype not in (_FLOATS + _INTEGERS if kind == "cpu" else _FLOATS):
        return False
    return all(t is None or (t.dtype == dtype and t.numel() > 0) for t in operands)


def constant_weights(epoch: Epoch, weight: Tensor) -> Weights:
    # An inference tensor has no version counter to go by.
    return "frozen" if epoch.settings.frozen_weights and not weight.is_inference() else "hashed"


def make_route(
    epoch: Epoch,
    device: Device,
    signature: OpSignature,
    operands: tuple[Any, ...],
    arguments: tuple[Any, ...],
    hand_back: Callable[[], None],
) -> Any:
    """A runner for the call's three operands, or `TO_TORCH`."""
    cast_to = autocast_dtype(device.location.type)
    first, second, bias = cast(operands, cast_to)
    if not have_a_covered_dtype((first, second, bias), device.kind):
        return TO_TORCH
    call = signature.normalise(first, second, bias, *arguments)
    if call is None:
        return TO_TORCH

    needs = gradient_needs(*operands)
    is_trained, is_hooked = needs or (False, False)
    if is_hooked and call.op == "matmul":
        # A checkpoint may be recomputed where a mode sends the call to torch, and must then find
        # the same tensors saved. A convolution saves what torch's does; a product does not.
        return TO_TORCH
    weights: Weights = "changing"
    if second is operands[1] and not is_trained and (signature.has_weight or is_parameter(second)):
        weights = constant_weights(epoch, second)
    mode = training_cost.mode_for(device, epoch) if needs else EAGER
    reproducible = wants_reproducible(epoch, device)
    must_align = reproducible and not all(layouts.is_aligned(t, device) for t in operands)
    if must_align and device.kind != "cpu":  # where addresses are part of the problem
        first, second, bias = (layouts.aligned(t, device) for t in (first, second, bias))
    given = (arranged(first, call), second, bias)
    choice = lookup.choose(epoch, device, call.op, call.params, given, weights, mode=mode)

    if must_align and not needs and cast_to is None and layouts.is_aligned(operands[0], device):
        must_align = alignment.matters(choice, given)

    def torchs(*operands: Any) -> Tensor:
        return signature.original(*operands, *arguments)

    run: Runner = choice.run
    wants_gradients = Strategy.PROFILE in epoch.strategy or epoch.settings.record
    tunes_gradients = (wants_gradients and not choice.is_too_short) or not choice.is_torch
    is_recorded = needs and (tunes_gradients or autograd.has_rule_for_gradients(choice))
    aligns_gradient = reproducible and bool(needs)
    if choice.is_torch and not is_recorded:
        if not (must_align or aligns_gradient):
            is_lender = choice.report.seconds and choice.calls < reuse.CALLS_IN_USE
            return _counting(choice, torchs, hand_back) if is_lender else TO_TORCH
        run = torchs
    else:
        if is_recorded:
            run = autograd.recorded(choice, epoch, mode, hand_back if choice.is_torch else None)
        if call.unbatched or call.extra_padding:
            run = _with_arranging(run, call)
        # Autograd can keep the Parameter itself, where each call would otherwise keep a cast of it.
        keeps_weight = bool(is_recorded) and not is_hooked and is_parameter(operands[1])
        run = run if cast_to is None else _with_casting(run, cast_to, keeps_weight)
    run = alignment.with_aligned_gradient(run, device) if aligns_gradient else run
    return alignment.around(run, choice) if must_align else run


def _counting(choice: Choice, run: Runner, hand_back: Callable[[], None]) -> Runner:
    """Whether a size comes again decides how the layer's next size is tuned."""

    def count_and_run(*operands: Any) -> Tensor:
        choice.calls += 1
        if choice.calls >= reuse.CALLS_IN_USE:
            hand_back()
        return run(*operands)

    return count_and_run


def cast(operands: tuple[Any, ...], dtype: torch.dtype | None) -> tuple[Any, ...]:
    """What autocast does to the operands of all these functions."""
    if dtype is None:
        return operands
    return tuple(t.to(dtype) if t is not None and t.dtype in _FLOATS[1:] else t for t in operands)


def _with_casting(run: Runner, dtype: torch.dtype, keeps_weight: bool) -> Runner:
    def cast_and_run(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch_internals.autocast_disabled():
            input, bias = cast((input, bias), dtype)
            return run(input, weight if keeps_weight else cast((weight,), dtype)[0], bias)

    return cast_and_run


def arranged(input: Tensor, call: Call) -> Tensor:
    input = input.unsqueeze(0) if call.unbatched else input
    return F.pad(input, call.extra_padding) if call.extra_padding else input


def _with_arranging(run: Runner, call: Call) -> Runner:
    def arrange_and_run(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = run(arranged(input, call), weight, bias)
        return output.squeeze(0) if call.unbatched else output

    return arrange_and_run
