"""The operator proxy: from a call to its route, in as few steps as can be.

A real model evicts this code from the processor's caches between calls, so every distinct call
into torch here costs a microsecond or more. Hence two tiers: a guess, which one call to torch's
own tensor guard confirms, and behind it a look-up by the call's whole signature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from megapick.core import state
from megapick.core.device import Device
from megapick.core.operators.signatures import OpSignature, are_well_typed, weightless
from megapick.core.state import Epoch
from megapick.dispatch import arrays, custom_ops, lookup
from megapick.dispatch.routes import (
    TO_TORCH,
    autocast_dtype,
    gradient_needs,
    is_parameter,
    make_route,
)
from megapick.errors import reraise_if_fatal
from megapick.runtime import torch_internals
from megapick.runtime.devices import DEVICES
from megapick.selection.selector import wants_reproducible

Tensor = torch.Tensor

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))

_is_compiling = torch.compiler.is_dynamo_compiling
_has_function_mode = torch_internals.has_function_mode
_TensorGuards: Any = getattr(getattr(torch._C._dynamo, "guards", None), "TensorGuards", None)


@dataclass(slots=True)
class _Known:
    """One signature of a call, and its route."""

    signature: OpSignature
    arguments: tuple[Any, ...]
    device: Device
    flags: tuple[Any, ...]
    circumstances: tuple[Any, ...]
    has_bias: bool
    # Whether `guard` leaves any of the circumstances open.
    is_circumstantial: bool
    heeds_alignment: bool
    route: Any = None
    # Checks types, shapes, strides, dtypes, devices, `requires_grad`, and the dispatch keys of the
    # tensors and of this thread: layout, autocast, inference mode, functorch, tracers and modes.
    guard: Callable[..., bool] | None = None


def dispatch(
    signature: OpSignature, first: Any, second: Any, bias: Any, arguments: tuple[Any, ...] = ()
) -> Tensor:
    if _is_compiling():
        return custom_ops.trace(signature, first, second, bias, arguments)
    if _has_function_mode():
        if torch_internals.has_watching_function_mode():
            return signature.original(first, second, bias, *arguments)
        with torch_internals.function_modes_suspended():
            return dispatch(signature, first, second, bias, arguments)
    known = state.current.guesses.get(id(second))
    try:
        is_right = (
            known is not None
            and known.signature is signature
            and known.has_bias is (bias is not None)
            and (known.guard(first, second) if bias is None else known.guard(first, second, bias))
            and known.arguments == arguments
            and known.flags == known.device.read_flags(signature.family)
            and (
                not known.is_circumstantial
                or known.circumstances
                == _circumstances(
                    known.device, signature, known.heeds_alignment, first, second, bias
                )
            )
        )
    except (ValueError, RuntimeError) as error:  # an argument is an array
        reraise_if_fatal(error)
        is_right = False
    if not is_right:
        return _dispatch_by_signature(signature, first, second, bias, arguments)
    assert known is not None
    # torch is right for any call, so the remaining checks are made only before another runs.
    if known.route is TO_TORCH or _is_watched() or not are_well_typed(arguments):
        return signature.original(first, second, bias, *arguments)
    return known.route(first, second, bias)


def _circumstances(
    device: Device,
    signature: OpSignature,
    heeds_alignment: bool,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
) -> tuple[Any, ...]:
    mask = device.alignment - 1
    return (
        gradient_needs(first, second, bias),
        torch_internals.is_any_autocast_enabled() and autocast_dtype(device.location.type),
        signature.has_weight or is_parameter(second),
        heeds_alignment
        and (
            first.data_ptr() & mask,
            second.data_ptr() & mask,
            bias is None or bias.data_ptr() & mask,
        ),
    )


def _is_watched() -> bool:
    """Whether someone expects to see torch's own function called, unknown to the dispatcher."""
    return forward_ad._current_level >= 0 or state.thread.in_users_algorithm


def _is_ordinary(tensors: tuple[Any, ...]) -> bool:
    """Whether these are plain values on one device, and nothing intercepts torch's operators."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or _is_watched()
    ):
        return False
    return all(
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and tensor.device == tensors[0].device
        for tensor in tensors
    )


def _dispatch_by_signature(
    signature: OpSignature, first: Any, second: Any, bias: Any, arguments: tuple[Any, ...]
) -> Any:
    if any(type(argument) is list for argument in arguments):
        tuples = tuple(tuple(a) if type(a) is list else a for a in arguments)
        return dispatch(signature, first, second, bias, tuples)
    operands = (first, second, bias)
    if not isinstance(first, Tensor) and (library := arrays.library_of(operands)):
        # Each call wraps the weight in a new tensor, which no packed copy could outlive.
        signature = weightless(signature)
        return arrays.call(
            library, lambda a, b, c: dispatch(signature, a, b, c, arguments), operands
        )

    tensors = operands[:2] if bias is None else operands
    if _is_ordinary(tensors) and are_well_typed(arguments) and (device := DEVICES[first.device]):
        route = _look_up(state.current, device, signature, operands, arguments)
        if route is not TO_TORCH:
            return route(*operands)
    return signature.original(*operands, *arguments)


def _look_up(
    epoch: Epoch,
    device: Device,
    signature: OpSignature,
    operands: tuple[Any, Any, Any],
    arguments: tuple[Any, ...],
) -> Any:
    _, second, bias = operands
    tensors = operands[:2] if bias is None else operands
    flags = device.read_flags(signature.family)
    heeds_alignment = device.kind != "cpu" or wants_reproducible(epoch, device)
    circumstances = _circumstances(device, signature, heeds_alignment, *operands)
    layouts = tuple([(t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors])
    kind = (type(second), second.is_inference())
    key = (signature, arguments, device, flags, circumstances, layouts, kind)

    known: _Known | None = epoch.routes.get(key)
    if known is None:
        is_circumstantial = (
            heeds_alignment
            or any(tensor.requires_grad for tensor in tensors)
            or autocast_dtype(device.location.type) is not None
            or not (signature.has_weight or type(second) is torch.nn.Parameter)
        )
        new = _Known(
            signature,
            arguments,
            device,
            flags,
            circumstances,
            bias is not None,
            is_circumstantial,
            heeds_alignment,
        )
        new.route = make_route(
            epoch, device, signature, operands, arguments, lambda: setattr(new, "route", TO_TORCH)
        )
        if not lookup.may_keep_shortcuts(device):
            return new.route
        known = state.remember(epoch.routes, key, new)

    if _TensorGuards is not None:
        if known.guard is None or not known.guard(*tensors):
            known.guard = _guard_for(tensors)
        epoch.guesses.pop(id(second), None)
        state.remember(epoch.guesses, id(second), known, state.MOST_WEIGHTS)
    return known.route


def _guard_for(tensors: tuple[Tensor, ...]) -> Callable[..., bool]:
    def guard(*group: Tensor) -> Callable[..., bool]:
        return _TensorGuards(*group, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    if tensors[0] is not tensors[1]:
        return guard(*tensors)
    # One guard refuses to see the same tensor twice, as in `a @ a`.
    of_first, of_rest = guard(tensors[0]), guard(*tensors[1:])
    return lambda first, *rest: of_first(first) and of_rest(*rest)
