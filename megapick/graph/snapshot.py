"""Copies of a model and of tensors, and telling when weights have changed."""

import copy
import ctypes
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import xxhash
from torch import nn

from megapick import layouts
from megapick.problem import TensorSpec

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def weights_of(model: nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    yield from model.buffers()


def take(model: ModuleT) -> ModuleT:
    """A copy that shares nothing with the model, and records no gradient for its weights."""
    twin = _copy(model, {})
    for parameter in twin.parameters():
        parameter.detach_().requires_grad_(False)
    return twin


def sharing_weights(model: ModuleT) -> ModuleT:
    return _copy(model, {id(tensor): tensor for tensor in weights_of(model)})


def _copy(model: ModuleT, shared: dict[int, Any]) -> ModuleT:
    with torch.inference_mode(False):
        # `deepcopy` refuses a computed weight, such as the one that `weight_norm` leaves.
        computed = {
            id(value): value.detach().clone()
            for module in model.modules()
            for value in (*vars(module).values(), *module._buffers.values())
            if isinstance(value, torch.Tensor) and not value.is_leaf
        }
        return copy.deepcopy(model, computed | shared)


def copies(leaves: Sequence[Any]) -> list[Any]:
    """Of the tensors among these. One that is there twice is copied once."""
    made = {id(leaf): exact_copy(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)}
    return [made.get(id(leaf), leaf) for leaf in leaves]


def exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, gaps and overlaps included."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return tensor.detach().clone()
    spec = TensorSpec(tuple(tensor.shape), tensor.stride())
    return tensor.detach().as_strided((spec.span,), (1,)).clone().as_strided(*spec[:2])


class Watch:
    """Tells whether a model's weights were replaced, or written to in a way that torch sees."""

    def __init__(self, model: nn.Module) -> None:
        tables: Any = (
            table for module in model.modules() for table in (module._parameters, module._buffers)
        )
        self._tables = [table for table in tables if table]
        self._held = self._tensors()  # so that no id is used again
        self._versioned = [t for t in self._held if t is not None and not t.is_inference()]
        self._versions = versions(self._versioned)

    def _tensors(self) -> list[Any]:
        return list(
            itertools.chain.from_iterable(map(operator.methodcaller("values"), self._tables))
        )

    def sees_change(self) -> bool:
        is_replaced = any(map(operator.is_not, self._held, self._tensors()))
        return is_replaced or self._versions != versions(self._versioned)

    def sees_training(self) -> bool:
        return any(map(operator.attrgetter("requires_grad"), self._versioned))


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
