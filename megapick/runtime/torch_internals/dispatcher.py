"""Having kernels in torch's dispatcher, and handing a call on from one of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from megapick.runtime.torch_internals import (
    _C,
    _UNROUTED_KEYS,
    ROUTING_KEY,
    _forward_ad,
    _routing_key,
    _torch,
    unrouted,
)

Kernel = Callable[..., Any]  # takes the call's dispatch keys, and then the operator's arguments

_CPU_KEY = _C.DispatchKey.CPU
# Those that have kernels of ours. Autograd's turn ADInplaceOrView off for what lies below, or a
# result that a kernel has transposed would count as a view.
_KEYS_ABOVE_CPU = (
    _C.DispatchKeySet(_routing_key)
    | _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality)
    | _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    | _C.DispatchKeySet(_C.DispatchKey.BackendSelect)
)


def let_other_operators_pass(library: torch.library.Library) -> None:
    """At no cost. Operators such as `torch.cond` have a table of their own."""
    library.fallback(torch.library.fallthrough_kernel, ROUTING_KEY)
    _torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_routing_key)
    for higher_order in _torch._ops._higher_order_ops.values():
        higher_order.fallthrough(_routing_key)


def kernel_after(overload: Any, key: str) -> Kernel:
    """What torch would run with no kernel of ours at `key`. The operators it calls are routed."""
    below = _C._dispatch_keyset_full_after(_C._parse_dispatch_key(key))
    replaced = torch.library.get_kernel(overload, key) if key.startswith("Autograd") else None
    redispatch = overload._handle.redispatch_boxed
    # A tracer turns it on, for the Python forms of operators, which take symbolic sizes.
    has_python_dispatcher = partial(
        _C._dispatch_tls_is_dispatch_key_included, _C.DispatchKey.PythonDispatcher
    )

    def torchs(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if replaced is not None:
            if has_python_dispatcher():
                return overload.decompose(*args, **kwargs)
            return replaced.call_boxed(keys, *args, **kwargs)
        if key == ROUTING_KEY and has_python_dispatcher():
            with unrouted(), _C.DisableTorchFunction():
                return overload._op(*args, **kwargs)
        return redispatch(keys & below, *args, **kwargs)

    return torchs


def shortcut_after(overload: Any, key: str) -> Kernel:
    """`kernel_after` for a call that torch keeps whole, so that its parts need not be routed.

    Plain inference on a CPU goes by torch's Python function, which parses its arguments several
    times as fast as a redispatch, with every key off that could lead into Python again. So it is
    not for an operator that may return a view of its input.
    """
    torchs, function = kernel_after(overload, key), _python_function(overload)
    keys_off = _UNROUTED_KEYS if key == ROUTING_KEY else _KEYS_ABOVE_CPU
    other_keys = ~(_KEYS_ABOVE_CPU | _C.DispatchKeySet(_CPU_KEY)).raw_repr()

    def shortcut(keys: Any, *args: Any, **kwargs: Any) -> Any:
        needs_autograd = torch.is_grad_enabled() or _forward_ad._current_level >= 0
        if needs_autograd or keys.raw_repr() & other_keys:
            return torchs(keys, *args, **kwargs)
        with (
            _C._ExcludeDispatchKeyGuard(keys_off),
            _C._IncludeDispatchKeyGuard(_CPU_KEY),  # for allocations, with BackendSelect off
            _C.DisableTorchFunction(),  # a subclass or a mode has seen the call already
        ):
            return function(*args, **kwargs)

    return shortcut if function else torchs


def _python_function(overload: Any) -> Any:
    """As torch made it, since a program may have patched the public name. None if there is none."""
    name = overload.overloadpacket.__name__
    owners = (_C._VariableFunctions, _C._nn, _C.TensorBase)
    return next((getattr(owner, name) for owner in owners if hasattr(owner, name)), None)


def forget_kernels_of(overload: Any) -> None:
    """The Python dispatcher remembers which keys have one."""
    overload._dispatch_cache.clear()


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()
