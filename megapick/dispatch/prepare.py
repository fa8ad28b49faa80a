"""A miss: choose the algorithm, and work out once all that must happen around it."""

from functools import partial
from typing import Any

import torch

from megapick.core import state
from megapick.core.algorithm import Runner
from megapick.core.device import Device, Reader
from megapick.core.operators.signatures import Call, OpSignature
from megapick.core.problem import Geometry, Weights
from megapick.core.state import Epoch
from megapick.core.trial import EAGER
from megapick.dispatch import alignment, autograd, call_cache, gradients, training_cost
from megapick.dispatch.call_cache import CachedCall, GuardedCall
from megapick.dispatch.operands import arranged, autocast_dtype, cast, why_not_covered
from megapick.runtime import layouts, torch_internals
from megapick.runtime.observation import observed
from megapick.runtime.torch_internals import base_of
from megapick.selection import selector

Tensor = torch.Tensor
Operands = tuple[Any, Any, Any]

_is_autocast = torch_internals.is_any_autocast_enabled
# torch is right for any call, so only another algorithm needs these.
_NOBODY_ELSE_INVOLVED = (
    (torch_internals.forward_ad_level, -1),
    (torch_internals.count_dispatch_modes, 0),
    (partial(getattr, state.thread, "in_users_algorithm"), False),
)


def prepare(
    epoch: Epoch,
    device: Device,
    signature: OpSignature,
    operands: Operands,
    arguments: tuple[Any, ...],
) -> tuple[GuardedCall, str | None]:
    """The call cache's entry for calls like this one, and why it is not covered, if it is not."""
    tensors = [tensor for tensor in operands if tensor is not None]
    arguments = tuple(list(a) if isinstance(a, list) else a for a in arguments)  # it may change
    cached = CachedCall(signature, arguments, signature.bound_to(arguments))
    reproducible = selector.wants_reproducible(epoch, device)
    flags = [(read, read()) for read in device.flag_readers(signature.family)]
    modes = [(read, read()) for read in _mode_readers(device, signature, tensors)]

    with torch_internals.unrouted():
        _choose(cached, epoch, device, operands, reproducible)

    guard = call_cache.guard_for(tensors)
    may_be_view = signature.constant == "parameter" and type(operands[1]) is Tensor
    views_parameter = _is_parameter(operands[1]) if may_be_view else None
    mask = device.alignment - 1 if reproducible or device.kind != "cpu" else 0
    addresses = tuple(0 if t is None else t.data_ptr() & mask for t in operands) if mask else ()
    if _is_routed() and not cached.why_not_covered:
        cached.run = partial(_unrouted, cached.run or cached.torchs)
    checked = state.shared((*flags, *modes, *(_NOBODY_ELSE_INVOLVED if cached.run else ())))
    if cached.choice and cached.choice.is_interim:
        # The entry expires with it, so the next call is prepared for the final choice.
        read_replacement = partial(getattr, cached.choice, "replaced_by")
        checked = (*checked, (read_replacement, None))
    answer = None if cached.why_not_covered else cached
    entry = GuardedCall(
        signature, arguments, guard, checked, views_parameter, mask, addresses, answer
    )
    return entry, cached.why_not_covered


def _mode_readers(device: Device, signature: OpSignature, tensors: list[Tensor]) -> list[Reader]:
    """Of the grad and autocast state, as far as it matters and the guard does not see it."""
    readers: list[Reader] = []
    if _cast_for(device, signature):
        readers.append(partial(torch.get_autocast_dtype, device.location.type))
    if any(tensor.requires_grad for tensor in tensors):
        readers.append(torch.is_grad_enabled)
        if signature.constant == "parameter" and _may_be_inside_autograd(signature):
            readers.append(torch_internals.is_inside_autograd)
        if torch.is_grad_enabled() and not _is_below_autograd(signature):
            readers.append(_are_saved_tensors_hooked)
    return readers


def _choose(
    cached: CachedCall, epoch: Epoch, device: Device, operands: Operands, reproducible: bool
) -> None:
    """Fill in `choice` and `run`, or else `why_not_covered`."""
    signature = cached.signature
    cast_to = _cast_for(device, signature)
    first, second, bias = cast(operands, cast_to)
    needs_grad = _needs_grad(signature, operands)
    may_be_complex = signature.family == "matmul" and not needs_grad
    cached.why_not_covered = why_not_covered((first, second, bias), device.kind, may_be_complex)
    if cached.why_not_covered:
        return
    call = signature.normalise(first, second, bias, *cached.arguments)
    if call is None:
        cached.why_not_covered = "its shapes or arguments are invalid, or of a rare form"
        return
    if call.more_operands:
        every = (*operands, *call.more_operands)
        choice = cached.choice = call_cache.choose(
            epoch, device, call.op, call.params, every, is_routed=signature.is_routed
        )
        cached.run = None if choice.is_torch else choice.run
        return
    is_hooked = needs_grad and _are_saved_tensors_hooked()
    # A checkpoint may be recomputed by torch, and must then find the same tensors saved.
    saves_weight_first = False
    if is_hooked and call.op == "matmul":
        if not signature.is_primitive:
            cached.why_not_covered = "only routing tunes a product under saved-tensor hooks"
            return
        saves_weight_first = autograd.torch_saves_weight_first(
            signature, first.dim(), bias is not None
        )

    as_cast = (first, second, bias)  # a cast is a new tensor, and so aligned
    must_align = reproducible and not all(layouts.is_aligned(t, device) for t in as_cast)
    if must_align and device.kind != "cpu":  # where addresses are part of the problem
        first, second, bias = (layouts.aligned(t, device) for t in (first, second, bias))
    given = (arranged(first, call), second, bias)
    if call.op == "conv_input_grad":
        _choose_gradients(cached, epoch, device, call, given, must_align)
        return

    weights = _weights(epoch, signature, second) if second is operands[1] else "changing"
    mode = training_cost.mode_for(device, epoch) if needs_grad else EAGER
    choice = cached.choice = call_cache.choose(
        epoch, device, call.op, call.params, given, weights, None, mode, signature.is_routed
    )
    if must_align and not (needs_grad or cast_to) and layouts.is_aligned(operands[0], device):
        must_align = alignment.matters(choice, given)

    if state.process.observers and choice.is_native:
        cached.run = cached.torchs = partial(observed, choice.report, cached.torchs)

    # From the algorithm outwards.
    run: Runner = choice.run
    is_recorded = needs_grad and autograd.wants_own_gradients(choice, epoch)
    if choice.is_native and not is_recorded:
        if not (must_align or (reproducible and needs_grad)):
            return
        run = cached.torchs
    else:
        if is_recorded:
            run = autograd.recorded(
                choice, epoch, mode, cached, saves_weight_first, training_cost.node_seconds
            )
        if call.unbatched or call.extra_padding:
            run = partial(_arranging, run, call)
        if cast_to:
            # Autograd can keep the Parameter itself, where each call would keep a cast of it.
            keeps_weight = is_recorded and not is_hooked and _is_parameter(operands[1])
            run = partial(_casting, run, dtype=cast_to, keeps_weight=keeps_weight)
        elif _is_autocast():
            run = partial(_casting, run)
    if reproducible and needs_grad:
        run = alignment.with_aligned_gradient(run, device)
    if must_align:
        run = alignment.around(
            run, choice, (_is_parameter(operands[0]), _is_parameter(operands[1]))
        )
    cached.run = run


def _choose_gradients(
    cached: CachedCall, epoch: Epoch, device: Device, call: Call, given: Operands, must_align: bool
) -> None:
    assert isinstance(call.params, Geometry)
    bias_shape, *_, needed = cached.arguments
    is_routed = cached.signature.is_routed
    choices = gradients.choose_for_conv(epoch, device, call.params, given, needed, EAGER, is_routed)
    backward = partial(gradients.of_conv, call.params, bias_shape, needed, choices)
    if must_align:
        cached.run = lambda *operands: backward(*(layouts.aligned(t, device) for t in operands))
    elif state.process.observers or not all(choice.is_native for choice in choices if choice):
        cached.run = backward
    if cached.run and _is_autocast():
        cached.run = partial(_casting, cached.run)


def _cast_for(device: Device, signature: OpSignature) -> torch.dtype | None:
    return None if signature.is_bare else autocast_dtype(device.location.type)


def _is_below_autograd(signature: OpSignature) -> bool:
    """Any function may be called by a fused operator's kernel, and so lie below it too."""
    return signature.is_bare or torch_internals.is_below_autograd()


def _may_be_inside_autograd(signature: OpSignature) -> bool:
    return signature.is_primitive or _is_below_autograd(signature)


def _needs_grad(signature: OpSignature, operands: Operands) -> bool:
    is_recording = torch.is_grad_enabled() and not _is_below_autograd(signature)
    return is_recording and any(t is not None and t.requires_grad for t in operands)


def _are_saved_tensors_hooked() -> bool:
    return torch_internals.saved_tensors_hooks() is not None


def _is_parameter(tensor: Tensor) -> bool:
    return torch.nn.Parameter in (type(tensor), type(base_of(tensor)))


def _weights(epoch: Epoch, signature: OpSignature, weight: Tensor) -> Weights:
    """Whether the weight counts as constant follows from the call alone, never from history."""
    rule = signature.constant
    is_training = torch.is_grad_enabled() or (
        _may_be_inside_autograd(signature) and torch_internals.is_inside_autograd()
    )
    if rule == "never" or (rule == "parameter" and not _is_parameter(weight)):
        return "changing"
    if rule != "always" and weight.requires_grad and is_training:
        return "changing"
    # An inference tensor has no version counter to go by.
    return "frozen" if epoch.settings.frozen_weights and not weight.is_inference() else "hashed"


def _is_routed() -> bool:
    """Whether the algorithm's own calls of torch would come back here."""
    is_on = state.routing.is_enabled or torch_internals.is_thread_routed()
    return is_on and not torch_internals.is_unrouted()


def _unrouted(run: Runner, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    with torch_internals.unrouted():
        return run(first, second, bias)


def _casting(
    run: Runner,
    input: Any,
    weight: Any,
    bias: Any,
    dtype: torch.dtype | None = None,
    keeps_weight: bool = True,
) -> Tensor:
    """With autocast off, and with its casts if a dtype is given."""
    with torch_internals.autocast_disabled():
        input, bias = cast((input, bias), dtype)
        return run(input, weight if keeps_weight else cast((weight,), dtype)[0], bias)


def _arranging(run: Runner, call: Call, input: Tensor, weight: Tensor, bias: Any) -> Tensor:
    output = run(arranged(input, call), weight, bias)
    return output.squeeze(0) if call.unbatched else output
