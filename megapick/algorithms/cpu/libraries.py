"""What this build of torch, on this processor, offers of oneDNN and MKL."""

import functools

import torch

from megapick.problem import Problem


def has_onednn(problem: Problem) -> bool:
    return (
        problem.device.kind == "cpu"
        and problem.switches.vendor_enabled
        and _onednn_takes(problem.dtype)
    )


@functools.cache
def _onednn_takes(dtype: torch.dtype) -> bool:
    operators = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or not hasattr(operators, "_linear_pointwise"):
        return False
    if dtype == torch.bfloat16:
        return bool(operators._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return bool(operators._is_mkldnn_fp16_supported())
    return dtype == torch.float32


@functools.cache
def has_mkl() -> bool:
    return torch.backends.mkl.is_available() and hasattr(torch.ops.mkl, "_mkl_linear")


# oneDNN's name for each activation, its numbers, and its variant. Its ReLU and ReLU6 are left
# out, because they turn a NaN into zero.
ONEDNN_ACTIVATIONS: dict[str | None, tuple[str, tuple[float, ...], str]] = {
    None: ("none", (), ""),
    "gelu": ("gelu", (), "none"),
    "gelu_tanh": ("gelu", (), "tanh"),
    "silu": ("swish", (), ""),
    "hardswish": ("hardswish", (), ""),
}
