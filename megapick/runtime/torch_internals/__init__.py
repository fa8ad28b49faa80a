"""Every private name of torch's that megapick uses. A new torch can break only this package.

Each is also listed in `torch_names`, which looks for them all before any is bound here.
Those on the way of a cache hit are torch's own C functions: a wrapper would double their cost.
"""

import contextlib
import ctypes
import operator
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import dlpack

from megapick.errors import suppress, warn_once
from megapick.runtime import torch_names
from megapick.runtime.torch_names import MARKING_KEY
from megapick.runtime.torch_names import ROUTING_KEY as ROUTING_KEY

_missing = torch_names.missing()
# If this is set, each way into megapick hands its call to torch.
WHY_UNSUPPORTED = f"torch {torch.__version__} lacks {', '.join(_missing)}" if _missing else None

if TYPE_CHECKING or not WHY_UNSUPPORTED:
    _torch = torch
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    _torch = TorchDispatchMode = torch_names.Inert()
    _advice = "upgrade megapick, or install an earlier torch"
    warn_once("torch", f"{WHY_UNSUPPORTED}, so torch answers every call, untuned; {_advice}")

_C: Any = _torch._C
Tensor = torch.Tensor
pytree = _torch.utils._pytree
_python_dispatch = _torch.utils._python_dispatch
_forward_ad = _torch.autograd.forward_ad

# Tensors

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))

IMPL = "_cdata"
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
to_dlpack: Callable[[Tensor], object] = dlpack.to_dlpack  # type: ignore[attr-defined]
has_storage: Callable[[Tensor], bool] = _C._has_storage
# Inductor's, of two tuples and a dtype. It skips the dispatcher, and half of the time.
empty_on_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu
# A tensor on the same storage that is no view: by its sizes, strides and a further offset.
reinterpreted: Callable[..., Tensor] = _C._dynamo.guards._reinterpret_tensor


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def users_of_storage(tensor: Tensor) -> int:
    return holders_of(tensor.untyped_storage())


def holders_of(storage: torch.UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata)


def suggested_memory_format(tensor: Tensor) -> torch.memory_format:
    return _torch._prims_common.suggest_memory_format(tensor)


def conv_memory_format(input: Tensor, weight: Tensor, *geometry: Any) -> torch.memory_format:
    """Of the output, which depends on the back end that torch would pick. No tensor is read."""
    backend = _C._select_conv_backend(input, weight, None, *geometry)
    if input.dim() == 3:
        input, weight = input.contiguous().unsqueeze(2), weight.unsqueeze(2)
    return _C._conv_determine_backend_memory_format(input, weight, backend)


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """Dynamo's check, in one C call, that other tensors are just like these.

    It covers types, shapes, strides, dtypes, devices, `requires_grad`, and the dispatch keys of the
    tensors and of the thread: layout, autocast, inference mode, functorch, tracers and routing. It
    misses some dispatch modes, and is false of a tensor that is given twice. Never give it one
    whose `stride()` raises: it would let a C++ exception through Python's frames.
    """
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# Who else is involved in a call

# -1 outside `dual_level`.
forward_ad_level: Callable[[], int] = partial(getattr, _forward_ad, "_current_level")
has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
autocast_disabled: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableAutocast
set_grad_enabled = _C._set_grad_enabled  # as Dynamo's graphs call it
saved_tensors_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, True)


def why_not_plain(*tensors: Any) -> str | None:
    """The test for an ordinary call: dense values on one device, and nobody watching torch.

    Dynamo can trace it.
    """
    if WHY_UNSUPPORTED:
        return WHY_UNSUPPORTED
    is_eager = not torch.compiler.is_dynamo_compiling()
    # By the flag, because in torch 2.11 `is_exporting()` is true under any compilation.
    if not is_eager and _torch.compiler._is_exporting_flag:
        return "an exported program must run without megapick"
    if _C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if is_eager:
        if _C._is_tracing() or count_dispatch_modes() or has_watching_function_mode():
            return "a tracer or a mode expects torch's own operator"
        if _forward_ad._current_level >= 0:
            return "forward-mode differentiation is active"
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return f"an operand is a {type(tensor).__name__}"
        if tensor.layout != torch.strided or (is_eager and not is_dense(tensor)):
            return "an operand is sparse, nested, batched or lazily negated"
        if tensor.device != tensors[0].device:
            return "the operands are on different devices"
    return None


def is_dense(tensor: Tensor) -> bool:
    """Whether its memory holds just its values."""
    return tensor.layout is torch.strided and not (
        tensor.is_nested
        or tensor.is_neg()
        or tensor.is_conj()
        or tensor._is_zerotensor()
        or _C._functorch.is_legacy_batchedtensor(tensor)
    )


def has_watching_function_mode() -> bool:
    # The default device only affects new tensors, and algorithms always name theirs.
    modes = _torch.overrides._get_current_function_mode_stack() if has_function_mode() else ()
    return not all(isinstance(mode, _torch.utils._device.DeviceContext) for mode in modes)


@contextlib.contextmanager
def function_modes_suspended() -> Iterator[None]:
    """Take this thread's modes off the stack. New ones, such as the tuner's, still work."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


def is_checking_aliases() -> bool:
    """In a compiled graph's first call, torch has a mode that only looks at custom operators."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return [type(mode).__name__ for mode in modes] == ["_AnalyzeCustomOpInputOutputMode"]


dispatch_modes_suspended: Callable[[], Any] = _python_dispatch._disable_current_modes


def is_in_backward_pass() -> bool:
    """On a GPU that is one of the engine's threads, not the one that called `backward`."""
    return _C._current_graph_task_id() != -1


def is_inside_autograd() -> bool:
    """In a backward pass or a `Function.forward`, where grad mode is off though a model trains."""
    in_function = not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or is_in_backward_pass()


def is_tracing_for_compiler() -> bool:
    """Not `is_compiling`, which is true in every thread while one of them exports."""
    return torch.compiler.is_dynamo_compiling() or bool(_torch._guards.TracingContext.try_get())


# The dispatcher

# A key that torch leaves free, above autocast and autograd. A thread that includes it is routed,
# and one that excludes it is inside megapick. Autograd hands both on to a backward pass's workers.
_routing_key = _C._parse_dispatch_key(ROUTING_KEY)
# A dispatch mode excludes that key too, so megapick marks its own work by one that nothing uses.
_marking_key = _C._parse_dispatch_key(MARKING_KEY)

route_thread: Callable[[bool], None] = partial(
    _C._dispatch_tls_set_dispatch_key_included, _routing_key
)
_UNROUTED_KEYS = _C.DispatchKeySet(_routing_key) | _C.DispatchKeySet(_marking_key)
unrouted: Callable[[], Any] = partial(_C._ExcludeDispatchKeyGuard, _UNROUTED_KEYS)
_NOT_IN_ONE_MODE = _UNROUTED_KEYS | _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality)
is_thread_routed: Callable[[], bool] = partial(
    _C._dispatch_tls_is_dispatch_key_included, _routing_key
)
is_unrouted: Callable[[], bool] = partial(_C._dispatch_tls_is_dispatch_key_excluded, _marking_key)
is_below_autograd: Callable[[], bool] = partial(
    _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.AutogradFunctionality
)


def in_one_mode() -> contextlib.ExitStack:
    """Dynamo's guards then see the same keys under `no_grad`, `inference_mode` and `routing`."""
    stack = contextlib.ExitStack()
    stack.callback(set_grad_enabled, torch.is_grad_enabled())
    set_grad_enabled(False)
    stack.enter_context(_C._ExcludeDispatchKeyGuard(_NOT_IN_ONE_MODE))
    stack.enter_context(_C._IncludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView))
    return stack


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """With all that it calls. `torch.compiler.disable` would import Dynamo, and slow each call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# The fast paths of the transformer layers, which count on autocast for their inner operators.
FUSED_ATTENTION = _torch.ops.aten._native_multi_head_attention.default
FUSED_TRANSFORMERS = (_torch.ops.aten._transformer_encoder_layer_fwd.default, FUSED_ATTENTION)
# The convolution behind all others, and the product with an activation of the transformer layers.
CONVOLUTION = _torch.ops.aten._convolution.default
ADDMM_ACTIVATION = _torch.ops.aten._addmm_activation.default
INT_MM = _torch.ops.aten._int_mm.default  # of bytes, with sums of 32 bits

ATTENTION_BACK_ENDS = {
    "flash_attention": _torch.ops.aten._scaled_dot_product_flash_attention.default,
    "efficient_attention": _torch.ops.aten._scaled_dot_product_efficient_attention.default,
    "cudnn_attention": _torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    "math_attention": _torch.ops.aten._scaled_dot_product_attention_math.default,
}


def attention_back_end(*args: Any, **kwargs: Any) -> str:
    """The one that torch would pick for a call."""
    return _C._SDPBackend(_torch._fused_sdp_choice(*args, **kwargs)).name


# Backend flags, and the libraries


def flag_reader(name: str) -> Callable[[], Any]:
    """Such as ``cudnn_benchmark``. The public properties raise on some mixes of flags."""
    return getattr(_C, f"_get_{name}")


def flag_writer(name: str) -> Callable[..., None]:
    return getattr(_C, f"_set_{name}")


def precision_reader(backend: str, family: str) -> Callable[[], str]:
    return partial(_C._get_fp32_precision_getter, backend, family)


def precision_writer(backend: str, family: str) -> Callable[[str], None]:
    return partial(_C._set_fp32_precision_setter, backend, family)


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile`, or by its own `compile`."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def library_operator(name: str) -> Any:
    """Such as ``mkldnn::linear_pointwise``. None if this build of torch lacks it."""
    library, _, name = name.partition("::")
    return getattr(getattr(torch.ops, library), f"_{name}", None)


def address_of(name: str) -> int | None:
    """A function of torch's stable C interface. Raises `OSError` if megapick cannot call it."""
    if WHY_UNSUPPORTED:
        raise OSError(WHY_UNSUPPORTED)
    try:
        # Except on Windows, looking a name up in a library also searches those that it depends on.
        function = ctypes.CDLL(_C.__file__)[name]
    except AttributeError:
        raise OSError(f"torch's function {name} cannot be found on this system") from None
    if name.startswith("aoti_torch_get_") and not _handles_point_to_cdata():  # these take one
        why = f"torch {torch.__version__} has changed its tensor handles"
        slower = "kernels are launched from Python, some microseconds slower"
        warn_once("handles", f"{slower}, since {why}")
        raise OSError(why)
    return ctypes.cast(function, ctypes.c_void_p).value


def _handles_point_to_cdata() -> bool:
    """stable_abi.h counts on it, though the stable ABI does not promise it."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_in = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    tensor = torch.empty(0, device="cpu")
    with suppress(Exception):
        # A handle of torch's own making is safe to read, as a made-up one is not to pass.
        capsule = _C._aoti.unsafe_alloc_void_ptr_from_tensor(tensor)
        first_word = ctypes.c_void_p.from_address(pointer_in(capsule, None)).value
        _C._aoti.alloc_tensor_by_stealing_from_void_ptr(capsule)  # which frees the handle
        return first_word == getattr(tensor, IMPL)
    return False


# A build without CUDA has none of these.
cuda_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
cuda_exchange_device: Any = getattr(_C, "_cuda_exchangeDevice", None)
cuda_restore_device: Any = getattr(_C, "_cuda_maybeExchangeDevice", None)
cuda_spin: Callable[[int], None] = _torch.cuda._sleep

# Operators, modules and export

OpOverload = _torch._ops.OpOverload
HigherOrderOperator = _torch._ops.HigherOrderOperator
ITEM = _torch.ops.aten._local_scalar_dense.default
UNSAFE_VIEW = _torch.ops.aten._unsafe_view.default

schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")
overload_name: Callable[[Any], str] = operator.attrgetter("_overloadname")
bare_operator: Callable[[Any], Callable[..., Any]] = operator.attrgetter("_op")

buffers_of: Callable[[Any], dict[str, Any]] = operator.attrgetter("_buffers")
forward_hooks: Callable[[Any], dict[int, Any]] = operator.attrgetter("_forward_hooks")
forward_pre_hooks: Callable[[Any], dict[int, Any]] = operator.attrgetter("_forward_pre_hooks")


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or global_hooks())


def global_hooks() -> tuple[int, ...]:
    """The numbers of those that run for every module. Dynamo does not notice a new one."""
    hooks = _torch.nn.modules.module._global_forward_hooks
    return (*hooks, *_torch.nn.modules.module._global_forward_pre_hooks)


def after_pre_hooks(module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments that a call would give its `forward`."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    return args, kwargs


# Profiling

is_profiler_on: Callable[[], bool] = _C._autograd._profiler_enabled
# Unlike `record_function` it calls no operator, which a mode or a tracer would see.
profiler_range: Callable[[str], Any] = _C._profiler._RecordFunctionFast


def modules_being_called() -> list[torch.nn.Module]:
    """In this thread, from the innermost outwards."""
    call = getattr(_torch.nn.Module._call_impl, "__code__", None)
    return [f.f_locals["self"] for f, _ in traceback.walk_stack(None) if f.f_code is call]
