"""What is done to a call's operands before they are a problem's: casts, padding, a batch axis."""

from typing import Any

import torch
import torch.nn.functional as F

from megapick.core.operators.signatures import Call
from megapick.core.problem import HALF_DTYPES

_CAST = (torch.float32, *HALF_DTYPES)
_FLOATS = (torch.float64, *_CAST)
_COMPLEX = (torch.complex64, torch.complex128)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def cast(operands: tuple[Any, ...], dtype: torch.dtype | None) -> tuple[Any, ...]:
    """What autocast does to the operands of all these functions."""
    if dtype is None:
        return operands
    return tuple(t.to(dtype) if t is not None and t.dtype in _CAST else t for t in operands)


def why_not_covered(
    operands: tuple[Any, ...], kind: str, may_be_complex: bool = False
) -> str | None:
    dtype = operands[0].dtype
    # torch has no integer products on a GPU.
    if dtype not in (_FLOATS + _INTEGERS + _COMPLEX * may_be_complex if kind == "cpu" else _FLOATS):
        return f"megapick has no algorithms for {dtype} on {kind}"
    for tensor in operands:
        if tensor is not None and tensor.dtype != dtype:
            return "the operands have different dtypes"
        if tensor is not None and tensor.numel() == 0:
            return "an operand is empty"
    return None


def arranged(input: torch.Tensor, call: Call) -> torch.Tensor:
    input = input.unsqueeze(0) if call.unbatched else input
    return F.pad(input, call.extra_padding) if call.extra_padding else input
