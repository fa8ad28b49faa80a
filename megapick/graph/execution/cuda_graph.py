"""A function of tensors as a CUDA graph, which launches all its kernels with one call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from megapick.errors import reraise_if_fatal, summarise
from megapick.runtime import layouts, torch_internals
from megapick.runtime.devices import DEVICES
from megapick.runtime.torch_internals import TorchDispatchMode, pytree

Function = Callable[[Sequence[Any]], list[Any]]

_MASKS = (torch.bool, torch.uint8)


class CannotReplay(Exception):
    """A replay would leave out something that the function does."""


class Replay:
    """The graph reads and writes fixed addresses, so calls take turns and get copies."""

    def __init__(self, function: Function, inputs: Sequence[Any]) -> None:
        self._function, self._inputs = function, layouts.copies(inputs)
        locations = {x.device for x in inputs if isinstance(x, torch.Tensor)}
        device = DEVICES[locations.pop()] if len(locations) == 1 else None
        if device is None or device.kind == "cpu":
            raise CannotReplay("its inputs are not all on one GPU")
        self._device = device
        try:
            # Asked first, since a capture that fails can leave the allocator in a bad state.
            with _OnOneGpu(device.location):
                function(self._inputs)
            self._graph = device.record_graph(partial(function, self._inputs))
        except (RuntimeError, ValueError) as error:
            reraise_if_fatal(error)
            device.raise_if_lost()
            raise CannotReplay(f"the capture raised {summarise(error)}") from error

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        if self._device.is_capturing():
            return self._function(inputs)
        with self._graph.exclusive_use():
            for fixed, given in zip(self._inputs, inputs, strict=True):
                if isinstance(fixed, torch.Tensor):
                    layouts.copy_into(fixed, given)
            self._graph.replay()
            return layouts.copies(self._graph.outputs)


class _OnOneGpu(TorchDispatchMode):
    """Refuses what the host would have to do again on every call."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch 2.11 can never again compile `torch.cond`, as it does in eager mode

    def __init__(self, location: torch.device) -> None:
        super().__init__()
        self._location = location

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given, made = (
            [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]
            for tree in [(args, kwargs), result]
        )
        reads_gpu = any(tensor.device == self._location for tensor in given)
        if made and made[0].device == self._location:
            if any(tensor.dim() and tensor.device != self._location for tensor in given):
                raise CannotReplay(f"{func} reads a tensor from another device")
        elif made and torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            raise CannotReplay(f"{func} draws random numbers on another device")
        elif made and reads_gpu:
            raise CannotReplay(f"{func} sends a tensor to another device")
        if reads_gpu and _waits_for_values(func, args):
            raise CannotReplay(f"{func} waits for a tensor's values")
        return result


def _waits_for_values(func: Any, args: Any) -> bool:
    if not isinstance(func, torch_internals.OpOverload):
        return func.name() in ("cond", "while_loop")
    if func is torch.ops.aten.index.Tensor:
        return _has_mask(args[1])
    if "index_put" in func.name():
        return _has_mask(args[1]) and not _is_masked_fill(*args[1:4])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))


def _has_mask(indices: Sequence[torch.Tensor | None]) -> bool:
    return any(index is not None and index.dtype in _MASKS for index in indices)


def _is_masked_fill(
    indices: Sequence[torch.Tensor | None], values: torch.Tensor, accumulate: bool = False
) -> bool:
    """torch runs ``x[mask] = 0`` so, with no need to count the mask."""
    masks = [index for index in indices if index is not None]
    is_number = values.is_cpu and values.numel() == 1
    return len(masks) == 1 and is_number and not accumulate
