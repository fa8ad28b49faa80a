"""Copies of a model and of tensors, and telling when weights have changed."""

import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from megapick import changes, layouts
from megapick.errors import reraise_if_fatal

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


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


def without_inference_tensors(model: ModuleT) -> ModuleT:
    """They have no version counter, so every call would have to hash them."""
    ordinary = {id(tensor): tensor for tensor in weights_of(model) if not tensor.is_inference()}
    return model if len(ordinary) == len(list(weights_of(model))) else _copy(model, ordinary)


def sharing_parameters(model: ModuleT) -> ModuleT:
    return _copy(model, {id(tensor): tensor for tensor in model.parameters()})


def computed_by_hooks(module: nn.Module) -> set[str]:
    """`weight_norm` and pruning compute a weight anew, by a hook, before every call."""
    hooks = module._forward_pre_hooks.values()
    return {getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in hooks}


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
    tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
    made = {id(t): _copy_of(t).requires_grad_(t.requires_grad) for t in tensors}
    return [made.get(id(leaf), leaf) for leaf in leaves]


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    has_strides = tensor.layout is torch.strided and not tensor.is_nested
    return layouts.exact_copy(tensor.detach()) if has_strides else tensor.detach().clone()


class ModelWatch:
    """Tells whether a model's modules, attributes, hooks or weights have changed."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._modules = model, list(model.modules())
        self._tables: list[dict[Any, Any]] = [
            table
            for module in self._modules
            for table in (vars(module), *(vars(module).get(name) for name in _TABLES))
            if isinstance(table, dict)
        ]
        self._copies = list(map(dict, self._tables))
        self._weights = [w for w in weights_of(model) if type(w) in (torch.Tensor, nn.Parameter)]
        self._weights += [
            v for m in self._modules for v in vars(m).values() if type(v) is torch.Tensor
        ]
        self._weights = [w for w in self._weights if w.layout is torch.strided]
        self._watch = changes.Watch(self._weights, trusts_torch=True)
        self.is_blind = self._watch.is_blind
        self.is_in_training_mode = any(module.training for module in self._modules)

    def sees_change(self) -> bool:
        try:
            is_rearranged = self._tables != self._copies  # by identity first, so this is quick
        except (RuntimeError, ValueError) as error:  # a new tensor or array is not True or False
            reraise_if_fatal(error)
            return True
        return is_rearranged or (not self.is_blind and self._watch.sees_change(self._weights))

    def requires_grad(self) -> bool:
        return any(map(operator.attrgetter("requires_grad"), self._weights))
