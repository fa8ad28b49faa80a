"""The operator proxy: from a call to what runs it, in as few steps as can be.

A real model evicts this code from the processor's caches between calls, so every distinct call into
torch costs a microsecond or more. Add nothing to a hit without running `benchmarks/overhead.py`.
"""

from collections.abc import Hashable
from typing import Any

import torch

from megapick.core import state
from megapick.core.operators.signatures import OpSignature, are_well_typed, of_layer
from megapick.dispatch import arrays, call_cache, tracing
from megapick.dispatch.call_cache import CachedCall
from megapick.dispatch.prepare import prepare
from megapick.errors import reraise_if_fatal
from megapick.runtime import torch_internals
from megapick.runtime.devices import DEVICES
from megapick.runtime.observation import left_to_torch
from megapick.runtime.torch_internals import (
    PLAIN_TYPES,
    base_of,
    has_function_mode,
)

Parameter = torch.nn.Parameter

_BIASES = PLAIN_TYPES | {type(None)}
_is_compiling = torch.compiler.is_dynamo_compiling


def dispatch(
    signature: OpSignature, first: Any, second: Any, bias: Any, arguments: tuple[Any, ...] = ()
) -> Any:
    """Answer a call of one of megapick's functions or layers."""
    if _is_compiling():
        return tracing.trace(signature, first, second, bias, arguments)
    if has_function_mode():
        return _under_function_mode(signature, (first, second, bias), arguments)
    cached = find(signature, first, second, bias, arguments)
    if cached is None:
        return _uncovered(signature, (first, second, bias), arguments)
    return (cached.run or cached.torchs)(first, second, bias)


def find(
    signature: OpSignature, first: Any, second: Any, bias: Any, arguments: tuple[Any, ...]
) -> CachedCall | None:
    """The entry of the call cache, which is made on a miss. None if the call is not covered."""
    if not (type(first) in PLAIN_TYPES and type(second) in PLAIN_TYPES and type(bias) in _BIASES):
        return _miss(signature, first, second, bias, arguments, None)
    key = None  # a call whose facts cannot be read or hashed is not cached
    try:
        # `stride` raises for the sparse and nested tensors that a guard must not be given.
        facts = (
            (first.device, first.dtype, first.shape, first.stride()),
            (second.device, second.dtype, second.shape, second.stride()),
            None if bias is None else (bias.device, bias.dtype, bias.shape, bias.stride()),
        )
        entries = state.current.calls.get(facts, ())
        key = facts
        for entry in entries:
            its_signature, its_arguments, guard, flags, views, mask, addresses, cached = entry
            if its_signature is not signature:
                continue
            if not (guard(first, second) if bias is None else guard(first, second, bias)):
                continue
            if its_arguments != arguments:
                continue
            if arguments and not (signature.is_primitive or are_well_typed(arguments)):
                continue
            if views is not None and views is not (type(base_of(second)) is Parameter):
                continue
            if mask and addresses != (
                first.data_ptr() & mask,
                second.data_ptr() & mask,
                0 if bias is None else bias.data_ptr() & mask,
            ):
                continue
            for read, value in flags:
                if read() != value:
                    break
            else:
                return cached
    except (ValueError, TypeError, RuntimeError) as error:
        # An argument is an array, a size is symbolic, or an operand is sparse.
        reraise_if_fatal(error)
    return _miss(signature, first, second, bias, arguments, key)


def _miss(
    signature: OpSignature,
    first: Any,
    second: Any,
    bias: Any,
    arguments: tuple[Any, ...],
    key: Hashable,
) -> CachedCall | None:
    if state.thread.in_users_algorithm:
        return None
    operands = (first, second, bias)
    why_not = torch_internals.why_not_plain(*(operands[:2] if bias is None else operands))
    if not (why_not or signature.is_primitive or are_well_typed(arguments)):
        why_not = "an argument has the wrong type"
    if not why_not and (device := DEVICES[first.device]):
        epoch = state.current
        entry, why_not = prepare(epoch, device, signature, operands, arguments)
        needs_reason = state.process.observers and not entry.cached
        if key is not None and call_cache.may_keep(device) and not needs_reason:
            call_cache.add(epoch, key, entry)
        if entry.cached:
            return entry.cached
    why_not = why_not or f"megapick has no algorithms for the device {first.device}"
    call_cache.tell_listeners(signature.is_routed, why_not=why_not)
    return None


def _under_function_mode(
    signature: OpSignature, operands: tuple[Any, Any, Any], arguments: tuple[Any, ...]
) -> Any:
    if torch_internals.has_watching_function_mode():
        call_cache.tell_listeners(False, why_not=torch_internals.why_not_plain())
        return signature.original(*operands, *arguments)
    with torch_internals.function_modes_suspended():
        return dispatch(signature, *operands, arguments)


def _uncovered(
    signature: OpSignature, operands: tuple[Any, Any, Any], arguments: tuple[Any, ...]
) -> Any:
    if not isinstance(operands[0], torch.Tensor) and (library := arrays.library_of(operands)):
        with arrays.as_tensors(library, operands) as (first, second, bias):
            # Each call wraps the weight in a new tensor, which no packed copy could outlive.
            output = dispatch(of_layer(signature), first, second, bias, arguments)
            return arrays.from_tensor(library, output)
    if state.process.observers:
        return left_to_torch(signature.family, signature.original, *operands, *arguments)
    return signature.original(*operands, *arguments)
