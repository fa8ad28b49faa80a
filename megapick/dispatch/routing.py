"""Sending torch's own calls, in code that nobody has edited, through the proxy."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import _get_current_function_mode_stack

from megapick.core.operators import signatures
from megapick.core.operators.signatures import OpSignature, weightless
from megapick.dispatch.proxy import dispatch
from megapick.runtime import torch_internals

Tensor = torch.Tensor

_Call = tuple[OpSignature, Any, Any, Any, tuple[Any, ...]]

# In code written for torch, a weight that is not a Parameter is most likely computed on each call.
_LINEAR = weightless(signatures.LINEAR)


def _conv(
    signature: OpSignature,
    /,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> _Call:
    return signature, input, weight, bias, (stride, padding, dilation, groups)


def _conv_transpose(
    signature: OpSignature,
    /,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> _Call:
    return signature, input, weight, bias, (stride, padding, output_padding, groups, dilation)


def _linear(input: Any, weight: Any, bias: Any = None) -> _Call:
    return _LINEAR, input, weight, bias, ()


def _matmul(input: Any, other: Any) -> _Call:
    return signatures.MATMUL, input, other, None, ()


def _mm(signature: OpSignature, /, input: Any, mat2: Any) -> _Call:
    return signature, input, mat2, None, ()


def _addmm(input: Any, mat1: Any, mat2: Any) -> _Call:
    return signatures.ADDMM, mat1, mat2, input, ()


# From the arguments of torch's function to those of `dispatch`; TypeError if they do not fit.
_BINDERS: dict[Any, Callable[..., _Call]] = {
    **{e.original: partial(_conv, weightless(e)) for e in signatures.CONV.values()},
    **{
        e.original: partial(_conv_transpose, weightless(e))
        for e in signatures.CONV_TRANSPOSE.values()
    },
    F.linear: _linear,
    torch.matmul: _matmul,
    torch.linalg.matmul: _matmul,
    Tensor.matmul: _matmul,  # `a @ b` arrives as this
    torch.mm: partial(_mm, signatures.MM),
    Tensor.mm: partial(_mm, signatures.MM),
    torch.bmm: partial(_mm, signatures.BMM),
    Tensor.bmm: partial(_mm, signatures.BMM),
    torch.addmm: _addmm,
    Tensor.addmm: _addmm,
}


class _Routing(torch_internals.Transparent):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Every call into torch passes here, so the common case comes first and does the least.
        if func not in _BINDERS:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if types:
            return func(*args, **kwargs)
        try:
            call = _BINDERS[func](*args, **kwargs)
        except TypeError:  # `out=`, `alpha=` and the like
            return func(*args, **kwargs)
        return dispatch(*call)


_torchs_has_torch_function = torch.overrides.has_torch_function


def _has_torch_function(args: Any) -> bool:
    """The transformer layers leave their fast path under any mode, which changes padded outputs."""
    if torch.compiler.is_dynamo_compiling() or torch_internals.has_watching_function_mode():
        return _torchs_has_torch_function(args)
    stack = _get_current_function_mode_stack()
    with torch_internals.function_modes_suspended():
        has_others = any(not isinstance(mode, _Routing) for mode in stack)
        return has_others or _torchs_has_torch_function(args)


_open_blocks: list[object] = []
_blocks_lock = threading.Lock()


@contextlib.contextmanager
def _keeping_fast_paths() -> Iterator[None]:
    token = object()
    with _blocks_lock:
        # TorchScript knows its built-in functions by identity.
        torch.jit._builtins._register_builtin(_has_torch_function, "aten::has_torch_function")
        _open_blocks.append(token)
        torch.overrides.has_torch_function = _has_torch_function
    try:
        yield
    finally:
        with _blocks_lock:
            _open_blocks.remove(token)
            if not _open_blocks:
                torch.overrides.has_torch_function = _torchs_has_torch_function


@contextlib.contextmanager
def routing() -> Iterator[None]:
    """Send this thread's calls of torch's convolutions and products through megapick."""
    if any(isinstance(mode, _Routing) for mode in _get_current_function_mode_stack()):
        yield
        return
    with _keeping_fast_paths(), _Routing():
        yield


def route_for_good() -> None:
    """Route this thread, and every thread started from now on, until the process ends."""
    _lasting.enter_context(routing())
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def routed_bootstrap(thread: threading.Thread) -> None:
        with _Routing():
            bootstrap(thread)

    # `run` would miss the subclasses that override it.
    threading.Thread._bootstrap_inner = routed_bootstrap  # type: ignore[attr-defined]


_lasting = contextlib.ExitStack()
