"""Watching the operators of one real call for what a graph cannot stand for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from megapick.graph.ir import storages
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import TorchDispatchMode

_CHECKING_VALUES = ("bernoulli", "binary_cross_entropy", "multinomial", "poisson", "searchsorted")
OUTSIDE = "a tensor outside it"


class CannotCapture(Exception):
    """The model is not a function of its inputs that a graph can hold."""


class Effects(TorchDispatchMode):
    """Raises before an operator writes to anything older than the call, so nothing is harmed."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch 2.11 can never again compile `torch.cond`, as it does in eager mode

    def __init__(self, inputs: Sequence[Any], weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        names = {f"input {index}": leaf for index, leaf in enumerate(inputs)} | dict(weights)
        self._names = {storage: name for name, t in names.items() for storage in storages(t)}
        self._made: set[int] = set()
        self.from_inputs = storages(inputs)  # and all that is computed from them
        self.reads_values = False  # of those, into Python
        self.draws = False  # from torch's default generator
        self.enables_grad = False
        self.makes_indices = False  # or probabilities, of floats: then not every value is valid
        self.complaint: str | None = None  # kept, since the model may catch what is raised

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch_internals.OpOverload):
            names = (argument.name for argument in torch_internals.schema_of(func).arguments)
            for complaint in self._complaints(func, dict(zip(names, args, strict=False)) | kwargs):
                self.complaint = complaint
                raise CannotCapture(complaint)
        result = func(*args, **kwargs)
        self.makes_indices |= _makes_indices(func, args, result)
        given = set() if func is torch.ops.aten.lift_fresh.default else storages((args, kwargs))
        made = storages(result) - given
        self._made |= made
        if given & self.from_inputs:
            self.from_inputs |= storages(result)
            self.reads_values |= func is torch_internals.ITEM
        else:
            self.from_inputs -= made  # a dead storage's name is used again
        return result

    def _complaints(self, func: Any, given: dict[str, Any]) -> Iterator[str]:
        if "nested" in func.__name__:
            yield "it makes nested tensors, as nn.TransformerEncoder does of a padding mask"
        if given.get("generator") is not None:
            yield "it draws random numbers from a generator of its own"
        if torch.is_grad_enabled():
            self.enables_grad = True
            if any(getattr(value, "requires_grad", False) for value in given.values()):
                yield "it records a gradient inside enable_grad"
        is_attention = "attention" in func.__name__ or "scaled_dot_product" in func.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.draws |= bool(given.get("dropout_p", not is_attention))
        written = [
            a.name
            for a in torch_internals.schema_of(func).arguments
            if a.alias_info and a.alias_info.is_write
        ]
        if given.get("training"):  # BatchNorm's schema does not admit to these
            written += ["running_mean", "running_var"]
        for storage in storages([given.get(name) for name in written]) - self._made:
            yield f"it has a side effect on {self._names.get(storage, OUTSIDE)}"


def _makes_indices(func: Any, args: Any, result: Any) -> bool:
    name = func.__name__.partition(".")[0]
    if name in ("_to_copy", "copy_", "bucketize") and not result.is_floating_point():
        floats = (x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point())
        return result.dtype != torch.bool and next(floats, None) is not None
    return name in _CHECKING_VALUES or isinstance(result, float)
