"""What `torch.compile` records in place of a call: one of the operators of `custom_ops`."""

from typing import Any

import torch

from megapick.core.operators.signatures import OpSignature
from megapick.dispatch import operands
from megapick.runtime import torch_internals


def trace(
    signature: OpSignature, first: Any, second: Any, bias: Any, arguments: tuple[Any, ...]
) -> Any:
    call = None
    tensors = (first, second) if bias is None else (first, second, bias)
    if torch_internals.why_not_plain(*tensors) is None and _is_covered(first.device.type):
        cast = operands.cast((first, second, bias), operands.autocast_dtype(first.device.type))
        if operands.why_not_covered(cast, first.device.type) is None:
            call = signature.normalise(*cast, *arguments)
    if call is None:
        return signature.original(first, second, bias, *arguments)
    is_trained = torch.is_grad_enabled() and second.requires_grad
    is_weight = signature.constant == "untrained" or isinstance(second, torch.nn.Parameter)
    constant = is_weight and not is_trained and cast[1].dtype == second.dtype
    operator = torch.ops.megapick.conv if call.op == "conv" else torch.ops.megapick.matmul
    output = operator(operands.arranged(cast[0], call), cast[1], cast[2], constant, *call.params)
    return output.squeeze(0) if call.unbatched else output


def _is_covered(kind: str) -> bool:
    return kind == "cpu" or (kind == "cuda" and not torch.version.hip)
