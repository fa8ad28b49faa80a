"""What this build of torch, on this processor, offers of oneDNN and MKL."""

import functools
from collections.abc import Mapping

import torch

from megapick.core.problem import Problem
from megapick.runtime.devices.cpu import capabilities
from megapick.runtime.torch_internals import library_operator


def has_onednn(problem: Problem) -> bool:
    return (
        problem.device.kind == "cpu"
        and problem.flags.vendor_enabled
        and _onednn_takes(problem.dtype)
    )


@functools.cache
def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not library_operator("mkldnn::linear_pointwise"):
        return False
    if dtype == torch.bfloat16:
        return bool(library_operator("mkldnn::is_mkldnn_bf16_supported")())
    if dtype == torch.float16:
        return bool(library_operator("mkldnn::is_mkldnn_fp16_supported")())
    return dtype == torch.float32


def has_quick_int_mm() -> bool:
    """torch hands `_int_mm` to oneDNN only where no sum can saturate. Elsewhere it is a loop."""
    return bool(torch.backends.mkldnn.enabled and capabilities().get("avx512_vnni"))


@functools.cache
def has_mkl() -> bool:
    return torch.backends.mkl.is_available() and bool(library_operator("mkl::mkl_linear"))


# oneDNN's name for each activation, its numbers, and its variant.
Activations = Mapping[str | None, tuple[str, tuple[float, ...], str]]
ONEDNN_ACTIVATIONS: Activations = {
    None: ("none", (), ""),
    "gelu": ("gelu", (), "none"),
    "gelu_tanh": ("gelu", (), "tanh"),
    "silu": ("swish", (), ""),
    "hardswish": ("hardswish", (), ""),
}
# These turn a NaN into zero, so they make candidates of their own, for `keep_nans=False`.
ONEDNN_RELUS: Activations = {"relu": ("relu", (), ""), "relu6": ("hardtanh", (0.0, 6.0), "")}
