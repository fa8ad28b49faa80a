"""C functions for what lies between the layers."""

import ctypes
from typing import Any

import torch
from torch.fx import Node

from megapick import layouts
from megapick.algorithm import Launch
from megapick.problem import TensorSpec

_Function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)


def call(
    launch: Launch, spec: TensorSpec, input: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor:
    output = input.new_empty_strided(spec.shape, spec.strides)
    scratch = input.new_empty(launch.scratch_bytes + 1, dtype=torch.uint8)
    tensors = (input, launch.weight, launch.bias, residual, output, scratch)
    _Function(launch.address)(*[t if t is None else layouts.address_of(t) for t in tensors])
    return output


def substitute(node: Node, values: dict[Node, Any]) -> None:
    pass
