"""Whether this torch has the private names that `torch_internals` relies on.

Those that only a trace needs are not listed: their modules take a second to import, and `optimize`
warns and goes operator by operator when a trace raises.
"""

import importlib
import operator
from typing import Any

import torch

from megapick.errors import suppress

# Of the flags that the devices read and set.
_FLAGS = """
    deterministic_algorithms deterministic_fill_uninitialized_memory mkldnn_deterministic
    mkldnn_enabled cudnn_deterministic cudnn_enabled cudnn_benchmark cublas_allow_fp16_accumulation
    cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
"""
_OF_CUDA_BUILDS = "_cuda_getCurrentRawStream _cuda_exchangeDevice _cuda_maybeExchangeDevice"

# By their owner's path from `torch`.
_BY_OWNER = {
    "": "_fused_sdp_choice _guards.TracingContext.try_get _prims_common.suggest_memory_format",
    "_C": """
        _has_storage _storage_Use_Count _select_conv_backend _conv_determine_backend_memory_format
        _is_torch_function_mode_enabled _len_torch_function_stack _pop_torch_function_stack
        _push_on_torch_function_stack _len_torch_dispatch_stack DisableTorchFunction _is_tracing
        _is_any_autocast_enabled _DisableAutocast _set_grad_enabled _is_fwd_grad_enabled
        _current_graph_task_id _are_functorch_transforms_active _functorch.is_legacy_batchedtensor
        _autograd._top_saved_tensors_default_hooks _autograd._profiler_enabled
        _profiler._RecordFunctionFast _parse_dispatch_key _dispatch_keyset_full_after
        _dispatch_tls_set_dispatch_key_included _dispatch_tls_is_dispatch_key_included
        _dispatch_tls_is_dispatch_key_excluded _ExcludeDispatchKeyGuard
        _IncludeDispatchKeyGuard DispatchKey.ADInplaceOrView DispatchKey.BackendSelect
        DispatchKey.CPU DispatchKeySet.raw_repr _VariableFunctions _nn TensorBase
        DispatchKey.AutogradFunctionality DispatchKey.PythonDispatcher _SDPBackend
        _get_fp32_precision_getter _set_fp32_precision_setter
    """,
    "_C._dynamo.guards": "_empty_strided_cpu _reinterpret_tensor TensorGuards.check",
    "_C._dynamo.eval_frame": "_FrameAction.SKIP _FrameExecStrategy set_code_exec_strategy",
    "_ops": """
        OpOverload HigherOrderOperator _higher_order_ops
        _HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS
    """,
    "ops.aten": """
        _convolution.default _addmm_activation.default _int_mm.default _local_scalar_dense.default
        _unsafe_view.default _transformer_encoder_layer_fwd.default
        _native_multi_head_attention.default _scaled_dot_product_flash_attention.default
        _scaled_dot_product_efficient_attention.default _scaled_dot_product_cudnn_attention.default
        _scaled_dot_product_attention_math.default
    """,
    "ops.aten.mm.default": "_op _schema _overloadname _dispatch_cache _handle.redispatch_boxed",
    "Tensor": "_base _cdata _version _is_zerotensor",
    "UntypedStorage": "_cdata",
    "autograd.forward_ad": "_current_level",
    "compiler": "_is_exporting_flag",
    "cuda": "_sleep",
    "library.Library": "_destroy",
    "nn": """
        Module._call_impl ConvTranspose2d._output_padding
        Conv1d._conv_forward Conv2d._conv_forward Conv3d._conv_forward
    """,
    "overrides": "_get_current_function_mode_stack",
    "utils._device": "DeviceContext",
    "utils._python_dispatch": """
        TorchDispatchMode _get_current_dispatch_mode_stack _disable_current_modes
    """,
    "nn.modules.module": "_global_forward_hooks _global_forward_pre_hooks",
    "utils._pytree": """
        KeyPath TreeSpec keystr tree_flatten tree_flatten_with_path tree_leaves tree_map_only
        tree_unflatten
    """,
}
_OF_MODULES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")

ROUTING_KEY, MARKING_KEY = "TESTING_ONLY_GenericMode", "FPGA"


def required() -> list[str]:
    """As paths from `torch`."""
    names = [f"{owner}.{name}" for owner, own in _BY_OWNER.items() for name in own.split()]
    names += [f"_C._{verb}_{flag}" for flag in _FLAGS.split() for verb in ("get", "set")]
    if torch.version.cuda:
        names += [f"_C.{name}" for name in _OF_CUDA_BUILDS.split()]
    return [name.removeprefix(".") for name in names]


def missing() -> list[str]:
    with suppress(ImportError):  # the only module that torch does not import itself
        importlib.import_module("torch.utils._device")
    names = [f"torch.{path}" for path in required() if not _has(torch, path)]
    names += [
        f"torch.nn.Module.{name}" for name in _OF_MODULES if not _has(torch.nn.Module(), name)
    ]
    if names:
        return names
    return [f"the dispatch key {key}" for key in (ROUTING_KEY, MARKING_KEY) if not _is_key(key)]


def _has(owner: object, path: str) -> bool:
    with suppress(Exception):
        return operator.attrgetter(path)(owner) is not None
    return False


def _is_key(name: str) -> bool:
    with suppress(Exception):
        return torch._C._parse_dispatch_key(name) is not None
    return False


class Inert:
    """Stands for every private name once one is missing, so that megapick's modules still import.

    It is false, has every attribute, and does nothing as a function, a context or a base class.
    """

    def __getattr__(self, name: str) -> "Inert":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return self

    __or__ = __ror__ = __enter__ = __call__

    def __exit__(self, *exception: object) -> None:
        return None

    def __bool__(self) -> bool:
        return False

    def __mro_entries__(self, bases: object) -> tuple[()]:
        return ()
