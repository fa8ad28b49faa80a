"""Copies of a model and of tensors, and telling when weights have changed."""

import copy
import ctypes
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import xxhash
from torch import nn

from megapick import layouts
from megapick.problem import TensorSpec

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def tensors_of(model: nn.Module) -> Iterator[torch.Tensor]:
    for module in model.modules():
        held = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
        yield from (value for value in held if isinstance(value, torch.Tensor))


def take(model: ModuleT) -> ModuleT:
    """A copy that shares nothing with the model, and records no gradient for its weights."""
    with torch.inference_mode(False):
        # `deepcopy` refuses a computed weight, such as the one that `weight_norm` leaves.
        computed = {id(t): t.detach().clone() for t in tensors_of(model) if not t.is_leaf}
        return copy.deepcopy(model, computed).requires_grad_(False)


def sharing_weights(model: ModuleT) -> ModuleT:
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors_of(model)})


def plain_attributes(model: nn.Module) -> dict[str, object]:
    """The numbers, texts and lengths that a model could keep count in, unseen by a trace."""
    found: dict[str, object] = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, int | float | str):
                found[f"{path}.{name}".lstrip(".")] = repr(value)
            elif isinstance(value, list | dict) and name not in _OF_EVERY_MODULE:
                found[f"{path}.{name}".lstrip(".")] = len(value)
    return found


def exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, gaps and overlaps included."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return tensor.detach().clone()
    spec = TensorSpec(tuple(tensor.shape), tensor.stride())
    return tensor.detach().as_strided((spec.span,), (1,)).clone().as_strided(*spec[:2])


def versions(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Changes with every write that torch sees."""
    return list(map(operator.attrgetter("_version"), tensors))


def digest(tensors: Sequence[torch.Tensor]) -> bytes:
    """Changes with every write to these tensors, which are on the CPU."""
    hasher = xxhash.xxh3_128()
    for tensor in tensors:
        if tensor.numel():
            span = TensorSpec(tensor.shape, tensor.stride()).span * tensor.element_size()
            hasher.update((ctypes.c_char * span).from_address(layouts.address_of(tensor)))
    return hasher.digest()
