"""Meeting torch's own calls, in code that nobody has edited, at torch's dispatcher.

`conv2d`, `linear`, `matmul` and `einsum` are composite: torch takes them apart, and may copy their
operands. They are met whole, as the same problems that megapick's functions make. The primitive
operators are met wherever they come from.

`routing` turns on a dispatch key of megapick's for one thread. No thread can do that for another,
so `enable` registers the same kernels at keys that all threads pass.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from megapick.core import state
from megapick.core.operators import signatures
from megapick.core.state import counters
from megapick.dispatch import call_cache
from megapick.dispatch.proxy import find
from megapick.dispatch.routed_operators import (
    COMPOSITE,
    COMPOSITE_FRONTS,
    PRIMITIVE,
    PRIMITIVE_FRONTS,
    Front,
    Operator,
)
from megapick.runtime import torch_internals
from megapick.runtime.observation import left_to_torch
from megapick.runtime.torch_internals import dispatcher, has_function_mode, is_unrouted, unrouted
from megapick.runtime.torch_internals.dispatcher import Kernel

# A routed call's overhead, as a multiple of its lookup: no clock sees the ways from and to C++.
_LOOKUPS, _LOOKUPS_BY_DISPATCHER = 2, 5
_LONGEST_HIT = 25e-6  # seconds


def _product_kernel(operator: Operator, key: str, is_for_process: bool) -> Kernel:
    overload, signature, bind, finish, needs_bare, beats_torch, with_factors = operator
    torch_in_parts = dispatcher.kernel_after(overload, key)  # which are routed in their turn
    torch_whole = dispatcher.shortcut_after(overload, key)
    is_primitive = operator not in COMPOSITE
    scaled = with_factors and _product_kernel(with_factors, key, is_for_process)
    must_be_bare = needs_bare or signature.is_bare  # with no autograd or autocast left to do
    signature = signatures.varied(
        signature if signature.constant == "never" else signatures.of_layer(signature),
        is_routed=True,
        is_primitive=is_primitive,
        is_bare=must_be_bare or (is_primitive and is_for_process),
    )
    # Quicker still than `torch_whole`, but under `enable` it would lead here again.
    may_call_public_function = not (is_for_process or finish)
    lookups_for_torch = _LOOKUPS if may_call_public_function else _LOOKUPS_BY_DISPATCHER

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if is_for_process and is_unrouted():
            return torch_whole(keys, *args, **kwargs)
        if is_for_process and not state.routing.is_enabled:  # a block may yet route its parts
            return torch_in_parts(keys, *args, **kwargs)
        if has_function_mode():  # which has seen the call already
            with torch_internals.function_modes_suspended():
                return kernel(keys, *args, **kwargs)
        if kwargs and scaled:
            return scaled(keys, *args, **kwargs)
        start, tuning = perf_counter(), counters.tuning_seconds
        bound = bind(*args, **kwargs)
        if must_be_bare and not is_for_process and _is_recorded_or_cast(*args, *kwargs.values()):
            bound = "autograd or autocast has yet to see it"
        if isinstance(bound, str):
            call_cache.tell_listeners(True, why_not=bound)
        else:
            first, second, bias, arguments = bound
            with unrouted():
                if cached := find(signature, first, second, bias, arguments):
                    run, lookup = cached.run, perf_counter() - start
                    if lookup > _LONGEST_HIT:  # a miss, whose tuning is counted apart
                        choosing = lookup - _LONGEST_HIT - (counters.tuning_seconds - tuning)
                        counters.seconds_saved -= max(0.0, choosing)
                        lookup = _LONGEST_HIT
                    counters.seconds_saved -= lookup * (_LOOKUPS if run else lookups_for_torch)
                    if beats_torch and not run and beats_torch(*args):
                        run = cached.torchs
                    if run:
                        result = run(first, second, bias)
                        return finish(result, *args, **kwargs) if finish else result
                    if may_call_public_function:
                        return cached.torchs(first, second, bias)
                    return torch_whole(keys, *args, **kwargs)
        if torch_internals.is_checking_aliases():  # or the first call would have other bits
            with torch_internals.dispatch_modes_suspended():
                return overload(*args, **kwargs)
        if state.process.observers:
            name = overload.overloadpacket.__name__
            return left_to_torch(name, torch_in_parts, keys, *args, **kwargs)
        return torch_in_parts(keys, *args, **kwargs)

    return kernel


def _is_recorded_or_cast(*arguments: Any) -> bool:
    if torch_internals.is_any_autocast_enabled():
        return True
    is_recording = torch.is_grad_enabled() and not torch_internals.is_below_autograd()
    return is_recording and any(getattr(value, "requires_grad", False) for value in arguments)


def _front_kernel(front: Front, key: str, is_for_process: bool) -> Kernel:
    overload, answer, is_brief = front
    torch_in_parts = dispatcher.kernel_after(overload, key)
    torch_whole = dispatcher.shortcut_after(overload, key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if is_for_process and (is_unrouted() or not state.routing.is_enabled):
            return torch_in_parts(keys, *args, **kwargs)
        if has_function_mode():  # which has seen the call already
            with torch_internals.function_modes_suspended():
                return kernel(keys, *args, **kwargs)
        # A listener must hear the reason, which `answer` gives.
        if is_brief and is_brief(*args) and not call_cache.is_anyone_listening():
            return torch_whole(keys, *args, **kwargs)
        if (result := answer(*args, **kwargs)) is not None:
            return result
        if state.process.observers:
            name = overload.overloadpacket.__name__
            return left_to_torch(name, torch_in_parts, keys, *args, **kwargs)
        return torch_in_parts(keys, *args, **kwargs)

    return kernel


def _kernels(
    composite_keys: list[str], primitive_key: str, is_for_process: bool
) -> Iterator[tuple[Any, str, Kernel]]:
    """Each with its overload and its key."""
    for key in composite_keys:
        for operator in COMPOSITE:
            yield operator.overload, key, _product_kernel(operator, key, is_for_process)
        for front in COMPOSITE_FRONTS:
            yield front.overload, key, _front_kernel(front, key, is_for_process)
    key = primitive_key
    for operator in PRIMITIVE:
        # `convolution` leads to `_convolution`, and a kernel for the process cannot be turned off.
        if not (is_for_process and operator.overload is torch.ops.aten.convolution.default):
            yield operator.overload, key, _product_kernel(operator, key, is_for_process)
    for front in PRIMITIVE_FRONTS:
        yield front.overload, key, _front_kernel(front, key, is_for_process)


def _register(composite_keys: list[str], primitive_key: str, is_for_process: bool) -> list[Any]:
    """Returns the library, and then what else must be held.

    A thread may still be in a kernel when the process exits.
    """
    # All are made first, since each looks up the kernel of torch's that it replaces.
    kernels = list(_kernels(composite_keys, primitive_key, is_for_process))
    library = torch.library.Library("aten", "IMPL")
    held: list[Any] = [library]
    for overload, key, kernel in kernels:
        torch_internals.hide_from_dynamo(kernel)
        library.impl(overload, kernel, key, with_keyset=True)
        dispatcher.forget_kernels_of(overload)
        if is_for_process:
            held.append(torch.library.get_kernel(overload, key))
    return held


def _register_for_threads() -> None:
    """For good, since they cost a thread nothing while it is not routed."""
    with state.change_lock:
        if not state.routing.for_threads:
            fallbacks = torch.library.Library("_", "IMPL")
            dispatcher.let_other_operators_pass(fallbacks)
            held = _register([torch_internals.ROUTING_KEY], torch_internals.ROUTING_KEY, False)
            state.routing.for_threads = [fallbacks, *held]


@contextlib.contextmanager
def routing() -> Iterator[None]:
    """Send torch's own convolutions, matrix products and attention through megapick, for a block.

    It covers this thread and the backward passes that it starts, whatever makes the call: Python,
    `einsum`, an RNN, TorchScript or compiled code. In training on a CPU it takes BatchNorm too.
    Other operators pay nothing. It also decorates a function. `enable` does the same for the whole
    process.

    >>> with mp.routing():
    ...     model(x).sum().backward()
    """
    if not (state.routing.for_threads or torch_internals.WHY_UNSUPPORTED):
        _register_for_threads()
    # Generators and coroutines end their blocks in any order, and even in another thread.
    blocks, token = state.thread.routing_blocks, object()
    if state.thread.was_routed is None:
        state.thread.was_routed = torch_internals.is_thread_routed()
    try:
        blocks.add(token)
        torch_internals.route_thread(True)
        yield
    finally:
        blocks.discard(token)
        if blocks is state.thread.routing_blocks and not blocks:
            torch_internals.route_thread(bool(state.thread.was_routed))
            state.thread.was_routed = None


def enable() -> None:
    """Route every thread of this process, present or future."""
    with state.change_lock:
        if not (state.routing.for_process or torch_internals.WHY_UNSUPPORTED):
            # Under inference mode, and inside a fused operator, autograd's keys are off.
            composite_keys = ["AutogradCPU", "AutogradCUDA", "BackendSelect"]
            state.routing.for_process = _register(composite_keys, "BackendSelect", True)
        state.routing.is_enabled = True
        state.current = replace(state.current, calls={})


def disable() -> None:
    """Undo `enable`."""
    with state.change_lock:
        state.routing.is_enabled = False
        state.current = replace(state.current, calls={})
        # torch cannot take a kernel away from under another thread. Left there, it does nothing.
        if state.routing.for_process and threading.active_count() == 1:
            dispatcher.remove_kernels(state.routing.for_process[0])
            state.routing.for_process = []
            for overload, *_ in (*COMPOSITE, *PRIMITIVE, *COMPOSITE_FRONTS, *PRIMITIVE_FRONTS):
                dispatcher.forget_kernels_of(overload)
