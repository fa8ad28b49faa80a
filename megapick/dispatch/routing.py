"""Meeting torch's own calls, in code that nobody has edited, at torch's dispatcher.

`conv2d`, `linear`, `matmul` and `einsum` are composite: torch takes them apart, and may copy their
operands. They are met whole, as the same problems that megapick's functions make. The primitive
operators are met wherever they come from.

`routing` turns on a dispatch key of megapick's for one thread. No thread can do that for another,
so `enable` registers the same kernels at keys that all threads pass.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from megapick.algorithms.cpu.libraries import has_quick_int_mm
from megapick.core import state
from megapick.core.operators import signatures
from megapick.core.operators.signatures import OpSignature
from megapick.dispatch import attention, batch_norm, call_cache, einsum
from megapick.dispatch.proxy import find
from megapick.runtime import torch_internals
from megapick.runtime.devices import DEVICES
from megapick.runtime.observation import left_to_torch
from megapick.runtime.torch_internals import has_function_mode, is_unrouted, unrouted

Tensor = torch.Tensor
aten = torch.ops.aten

Bound = tuple[Any, Any, Any, tuple[Any, ...]]  # first, second, bias, and the other arguments


class _Operator(NamedTuple):
    overload: Any
    signature: OpSignature
    bind: Callable[..., Bound | str]  # from the operator's arguments; text says why not
    finish: Callable[..., Tensor] | None = None  # takes the algorithm's result, and the keywords


def _conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Bound:
    return input, weight, bias, (stride, padding, dilation, groups)


def _conv_transpose(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Bound:
    return input, weight, bias, (stride, padding, output_padding, groups, dilation)


def _convolution(input: Any, weight: Any, bias: Any, *geometry: Any) -> Bound:
    return input, weight, bias, geometry


def _traced_convolution(input: Any, weight: Any, bias: Any, *arguments: Any) -> Bound | str:
    *geometry, _, deterministic, _, allows_tf32 = arguments
    if input.is_cuda and (deterministic or not allows_tf32) and (gpu := DEVICES[input.device]):
        flags = gpu.flags("conv", input.dtype)
        if (deterministic and not flags.deterministic) or (
            not allows_tf32 and flags.precision == "tf32"
        ):
            return "it was traced under stricter flags of cuDNN's"
    return input, weight, bias, tuple(geometry)


def _conv_backward(grad: Any, input: Any, weight: Any, *arguments: Any) -> Bound:
    return grad, input, weight, arguments


def _product(input: Any, other: Any, bias: Any = None, *, out: Any = None) -> Bound | str:
    if out is not None:
        shape = (*input.shape[:-1], *other.shape[-1:])
        if type(out) is not Tensor or not torch_internals.is_dense(out):
            return "out is not a plain tensor"
        if (out.shape, out.dtype, out.device) != (shape, input.dtype, input.device):
            return "out has to be resized, or does not fit"
    return input, other, bias, ()


def _int_mm(input: Any, other: Any) -> Bound | str:
    is_valid = input.dtype == other.dtype == torch.int8 and input.is_cpu and other.is_cpu
    if not is_valid or has_quick_int_mm():
        return "torch's own kernel is oneDNN's or cuBLAS's"
    return input.int(), other.int(), None, ()


def _addmm(
    bias: Any, input: Any, other: Any, *, beta: Any = 1, alpha: Any = 1, out: Any = None, **_: Any
) -> Bound | str:
    if beta != 1 or alpha != 1:
        return "alpha or beta is given"
    return _product(input, other, bias, out=out)


def _addmm_activation(bias: Any, input: Any, other: Any, **options: Any) -> Bound | str:
    if _is_on_gpu(input) and not state.current.settings.batch_invariant:
        return "on a GPU torch fuses its activation, which would take a pass of its own"
    return _addmm(bias, input, other, **options)


def _is_on_gpu(tensor: Tensor) -> bool:
    device = DEVICES[tensor.device]
    return device is not None and device.kind == "cuda"


def _into(result: Tensor, out: Tensor, **_: Any) -> Tensor:
    return out.copy_(result)


def _activated(result: Tensor, use_gelu: bool = False, **_: Any) -> Tensor:
    if not use_gelu:
        return result.relu_()
    # As torch does, since cuBLASLt has only the one form.
    return aten.gelu_(result, approximate="tanh" if _is_on_gpu(result) else "none")


_COMPOSITE = [
    *(
        _Operator(overload, signatures.CONV[rank], _conv)
        for rank, packet in enumerate((aten.conv1d, aten.conv2d, aten.conv3d), start=1)
        for overload in (packet.default, packet.padding)
    ),
    _Operator(aten.conv_transpose1d.default, signatures.CONV_TRANSPOSE[1], _conv_transpose),
    _Operator(aten.conv_transpose2d.input, signatures.CONV_TRANSPOSE[2], _conv_transpose),
    _Operator(aten.conv_transpose3d.input, signatures.CONV_TRANSPOSE[3], _conv_transpose),
    _Operator(aten.linear.default, signatures.LINEAR, _product),
    _Operator(aten.matmul.default, signatures.MATMUL, _product),
]
_PRIMITIVE = [
    _Operator(aten.convolution.default, signatures.CONVOLUTION, _convolution),
    _Operator(torch_internals.CONVOLUTION, signatures.CONVOLUTION, _traced_convolution),
    _Operator(aten.convolution_backward.default, signatures.CONV_BACKWARD, _conv_backward),
    _Operator(aten.mm.default, signatures.MM, _product),
    _Operator(torch_internals.INT_MM, signatures.MM, _int_mm),
    _Operator(aten.bmm.default, signatures.BMM, _product),
    _Operator(aten.addmm.default, signatures.ADDMM, _addmm),
    _Operator(aten.mm.out, signatures.MM, _product, _into),
    _Operator(aten.bmm.out, signatures.BMM, _product, _into),
    _Operator(aten.addmm.out, signatures.ADDMM, _addmm, _into),
    _Operator(torch_internals.ADDMM_ACTIVATION, signatures.ADDMM, _addmm_activation, _activated),
]


def _kernel(operator: _Operator, key: str, is_for_process: bool) -> Callable[..., Any]:
    overload, signature, bind, finish = operator
    torchs = torch_internals.kernel_after(overload, key)
    is_primitive = operator in _PRIMITIVE
    # These have neither a gradient nor a cast of megapick's.
    must_be_bare = finish is not None or signature.is_bare
    signature = signatures.varied(
        signature if signature.constant == "never" else signatures.of_layer(signature),
        is_routed=True,
        is_primitive=is_primitive,
        is_bare=must_be_bare or (is_primitive and is_for_process),
    )
    # torch's Python function is the quickest way back, where it does not lead here again.
    returns_by_python = not (is_for_process or finish)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if is_for_process and (is_unrouted() or not state.routing.is_enabled):
            return torchs(keys, *args, **kwargs)
        if has_function_mode():  # which has seen the call already
            with torch_internals.function_modes_suspended():
                return kernel(keys, *args, **kwargs)
        bound = bind(*args, **kwargs)
        if must_be_bare and not is_for_process and _is_recorded_or_cast(*args, *kwargs.values()):
            bound = "autograd or autocast has yet to see it"
        if type(bound) is tuple:
            first, second, bias, arguments = bound
            with unrouted():
                if cached := find(signature, first, second, bias, arguments):
                    if run := cached.run:
                        result = run(first, second, bias)
                        return finish(result, **kwargs) if finish else result
                    if returns_by_python:
                        return cached.torchs(first, second, bias)
                    return torchs(keys, *args, **kwargs)
        else:
            call_cache.tell_listeners(True, why_not=str(bound))
        if torch_internals.is_checking_aliases():  # or the first call would have other bits
            with torch_internals.dispatch_modes_suspended():
                return overload(*args, **kwargs)
        if state.process.observers:
            return left_to_torch(overload.overloadpacket.__name__, torchs, keys, *args, **kwargs)
        return torchs(keys, *args, **kwargs)  # still routed, so its primitives are met

    torch_internals.hide_from_dynamo(kernel)
    return kernel


def _is_recorded_or_cast(*arguments: Any) -> bool:
    if torch_internals.is_any_autocast_enabled():
        return True
    is_recording = torch.is_grad_enabled() and not torch_internals.is_below_autograd()
    return is_recording and any(getattr(value, "requires_grad", False) for value in arguments)


def _einsum(equation: str, operands: list[Tensor], **_: Any) -> Tensor | None:
    plan = einsum.plan_for(equation, operands)
    return plan.run(operands) if plan else None


# Each has a front of its own, which gives None where torch is to answer.
_FRONTS: dict[Any, Callable[..., Tensor | None]] = {
    aten.einsum.default: _einsum,
    aten.batch_norm.default: batch_norm.normalise,
    aten.scaled_dot_product_attention.default: partial(attention.attend, True),
}


def _front_kernel(overload: Any, key: str, is_for_process: bool) -> Callable[..., Any]:
    torchs, front = torch_internals.kernel_after(overload, key), _FRONTS[overload]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if is_for_process and (is_unrouted() or not state.routing.is_enabled):
            return torchs(keys, *args, **kwargs)
        if has_function_mode():  # which has seen the call already
            with torch_internals.function_modes_suspended():
                return kernel(keys, *args, **kwargs)
        result = front(*args, **kwargs)
        if result is None and state.process.observers:
            return left_to_torch(overload.overloadpacket.__name__, torchs, keys, *args, **kwargs)
        return torchs(keys, *args, **kwargs) if result is None else result

    torch_internals.hide_from_dynamo(kernel)
    return kernel


def _register(composite_keys: list[str], primitive_key: str, is_for_process: bool) -> list[Any]:
    """Returns what must be held. A thread may still be in a kernel when the process exits."""
    # `convolution` leads to `_convolution`, and a kernel for the process cannot be turned off.
    primitives = _PRIMITIVE[1:] if is_for_process else _PRIMITIVE
    kernels = [
        *(
            (op.overload, primitive_key, _kernel(op, primitive_key, is_for_process))
            for op in primitives
        ),
        *(
            (op.overload, key, _kernel(op, key, is_for_process))
            for op in _COMPOSITE
            for key in composite_keys
        ),
        *(
            (overload, key, _front_kernel(overload, key, is_for_process))
            for overload in _FRONTS
            for key in composite_keys
        ),
    ]
    library = torch.library.Library("aten", "IMPL")
    held: list[Any] = [library]
    for overload, key, kernel in kernels:
        library.impl(overload, kernel, key, with_keyset=True)
        torch_internals.forget_kernels_of(overload)
        if is_for_process:
            held.append(torch.library.get_kernel(overload, key))
    return held


def _register_for_threads() -> None:
    """For good, since they cost a thread nothing while it is not routed."""
    with state.change_lock:
        if not state.routing.for_threads:
            fallbacks = torch.library.Library("_", "IMPL")
            torch_internals.let_other_operators_pass(fallbacks)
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
    """Route every thread of this process, present or future, until `disable` is called.

    The strategy stays as it is, so set PROFILE too if you want tuning.

    >>> mp.set_execution_strategy("PROFILE")
    >>> mp.enable()
    """
    with state.change_lock:
        if not (state.routing.for_process or torch_internals.WHY_UNSUPPORTED):
            # Under inference mode, and inside a fused operator, autograd's keys are off.
            composite_keys = ["AutogradCPU", "AutogradCUDA", "BackendSelect"]
            state.routing.for_process = _register(composite_keys, "BackendSelect", True)
        state.routing.is_enabled = True
        state.current = replace(state.current, calls={})


def disable() -> None:
    """Undo `enable`. `routing`, and megapick's own functions and layers, go on working."""
    with state.change_lock:
        state.routing.is_enabled = False
        state.current = replace(state.current, calls={})
        # torch cannot take a kernel away from under another thread. Left there, it does nothing.
        if state.routing.for_process and threading.active_count() == 1:
            torch_internals.remove_kernels(state.routing.for_process[0])
            state.routing.for_process = []
            for overload in (*(op.overload for op in _COMPOSITE + _PRIMITIVE), *_FRONTS):
                torch_internals.forget_kernels_of(overload)
