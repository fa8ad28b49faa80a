"""Whether a program's outputs are the model's."""

from collections.abc import Sequence
from typing import Any

import torch

# Of an output's largest value. A layer's rounding is far less, but a model has many layers.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def tolerance(dtype: torch.dtype, precision: str) -> float:
    narrower = {"tf32": torch.float16, "float16": torch.bfloat16, "bf16": torch.bfloat16}
    return _TOLERANCE[narrower.get(precision, dtype)]


def difference(actual: Sequence[Any], expected: Sequence[Any], allowed: float) -> str | None:
    """The first output that is not equal within tolerance, in words."""
    if len(actual) != len(expected):
        return f"there are {len(actual)} outputs, not {len(expected)}"
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
            if type(ours) is not type(theirs) or ours != theirs:
                return f"output {index} is {ours!r:.40}, not {theirs!r:.40}"
        elif (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"output {index} has another shape or dtype"
        elif not (theirs.is_floating_point() or theirs.is_complex()):
            if not torch.equal(ours, theirs):
                return f"output {index} has other values"
        elif theirs.numel():
            size = float(theirs.abs().nan_to_num(0, 0, 0).max())
            limit = max(allowed, _TOLERANCE.get(theirs.dtype, 0)) * size
            if not torch.allclose(ours, theirs, rtol=0, atol=limit, equal_nan=True):
                error = float((ours - theirs).abs().max()) / (size or 1)
                return f"output {index} differs by {error:.1e} of its largest value"
    return None
