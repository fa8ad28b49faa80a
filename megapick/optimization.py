"""`optimize`, and the module that it returns."""

import inspect
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from megapick import state
from megapick.errors import summarise
from megapick.graph import snapshot
from megapick.graph.variant import Variant, is_plain_inference, make_variant, signature
from megapick.nn import convert
from megapick.report import GraphReport

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def optimize(
    model: nn.Module,
    example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    cuda_graph: bool = False,
) -> "OptimizedModule":
    """A new module for inference, tuned as a whole for inputs like these, under the strategy.

    It holds a snapshot of the weights, and `model` is left as it is. `example_inputs` is a tuple
    of arguments, a single tensor, or a mapping of keyword arguments.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    model = model.model if isinstance(model, OptimizedModule) else model
    for name, module in model.named_modules():
        if module.training:
            part = f"its module {name!r}" if name else "the model"
            raise ValueError(
                f"optimize is for inference, but {part} is in training mode, where BatchNorm and "
                "dropout cannot be folded: call model.eval() first, or train with convert(model)"
            )
    try:
        copy = snapshot.take(model)
    except Exception as error:
        raise TypeError(f"optimize needs a model that can be copied: {summarise(error)}") from error
    optimized = OptimizedModule(copy, cuda_graph)
    optimized.prepare(example_inputs, example_kwargs)
    return optimized


class OptimizedModule(nn.Module):
    """Inputs like a prepared example run its program. Any others run `model`, layer by layer."""

    def __init__(self, model: nn.Module, cuda_graph: bool = False) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._cuda_graph = cuda_graph
        # By signature. None stands for one that has to be optimized anew at its next call.
        self._variants: dict[Hashable, Variant | None] = {}
        self._converted: list[nn.Module] = []  # in a list, so that it is not a child
        self._report = GraphReport(type(model).__name__, "operators", "no example was prepared")
        self._forget()

    @property
    def report(self) -> GraphReport:
        """On the example that was optimized last."""
        return self._report

    def prepare(
        self, example_inputs: Any, example_kwargs: Mapping[str, Any] | None = None
    ) -> GraphReport:
        """Optimize for one more kind of input."""
        args, kwargs = self._in_order(*_as_arguments(example_inputs, example_kwargs), strict=True)
        variant = self._optimize(args, kwargs)
        if variant.report.chosen == "operators":
            # Tune now, on copies, since the model may write to its buffers or its inputs.
            leaves, structure = pytree.tree_flatten((args, kwargs))
            args, kwargs = pytree.tree_unflatten(snapshot.copies(leaves), structure)
            with torch.no_grad(), torch.random.fork_rng(variant.gpus):
                convert(snapshot.take(self.model))(*args, **kwargs)
        variant.warn()  # last, since a bad example deserves the model's own error instead
        return variant.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.model(*args, **kwargs)
        if kwargs:
            args, kwargs = self._in_order(args, kwargs)
        if self._watch is None or self._watch.sees_change():
            self._forget()
        assert self._watch is not None
        is_trained = torch.is_grad_enabled() and self._watch.sees_training()
        leaves, key = _flatten(args, kwargs)
        if key not in self._variants or is_trained or not is_plain_inference(leaves):
            return self._by_operators()(*args, **kwargs)
        variant = self._variants[key]
        if variant is None or not variant.is_current():
            with state.tuning_lock:
                variant = self._variants[key]
                if variant is None or not variant.is_current():
                    variant = self._optimize(args, kwargs)
                    variant.warn()
        if variant.program:
            return variant.run(leaves)
        model = self.model if variant.report.chosen == "plain" else self._by_operators()
        return model(*args, **kwargs)

    def _optimize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        name = type(self.model).__name__
        variant = make_variant(name, self.model, args, kwargs, self._cuda_graph)
        _, key = _flatten(args, kwargs)
        if key is not None:
            self._variants[key] = variant
        if variant.warning and variant.report.chosen == "operators":
            # The model itself, so that whatever state it keeps is kept in one place.
            self._converted[:] = [convert(self.model)]
        self._report = variant.report
        return variant

    def _by_operators(self) -> nn.Module:
        if not self._converted:
            self._converted.append(convert(snapshot.sharing_weights(self.model)))
        return self._converted[0]

    def _in_order(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], strict: bool = False
    ) -> Arguments:
        """One form for a call, whichever of its arguments were named."""
        forward = self.model.forward
        try:
            bound = inspect.signature(forward).bind(*args, **kwargs)
        except ValueError:  # it has no signature to go by
            return args, kwargs
        except TypeError as error:
            if strict and not self.model._forward_pre_hooks:
                raise TypeError(f"the example does not fit the model's forward: {error}") from None
            return args, kwargs
        # A decorator or a hook could tell the difference.
        is_seen = (
            hasattr(forward, "__wrapped__")
            or self.model._forward_pre_hooks
            or self.model._forward_hooks
        )
        return (args, kwargs) if is_seen else (bound.args, bound.kwargs)

    def _forget(self) -> None:
        """The weights have changed, and the programs hold folded copies of the old ones."""
        self._variants = {
            key: variant if variant and variant.report.chosen == "operators" else None
            for key, variant in self._variants.items()
        }
        is_converted = self._converted == [self.model]
        self._converted = [self.model] * is_converted
        self._watch: snapshot.Watch | None = snapshot.Watch(self.model)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._forget()
        return self

    def train(self, mode: bool = True) -> "OptimizedModule":
        """It stays in evaluation mode, so that it can be a frozen part of a model in training."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        forgotten: dict[str, Any] = {"_variants": dict.fromkeys(self._variants), "_watch": None}
        forgotten["_converted"] = [model for model in self._converted if model is self.model]
        report = GraphReport(self._report.title, "operators", "not called since it was copied")
        return super().__getstate__() | forgotten | {"_report": report}


def _as_arguments(inputs: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), {**inputs, **(kwargs or {})}
    if not isinstance(inputs, torch.Tensor | tuple | list):
        raise TypeError(f"example_inputs must be a tuple of arguments, not {type(inputs).__name__}")
    return (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs), dict(kwargs or {})


def _flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Hashable | None]:
    """The leaves of a call, and its key."""
    if not kwargs and all(type(argument) is torch.Tensor for argument in args):
        leaves, structure = args, ""
    else:
        flat, spec = pytree.tree_flatten((args, kwargs))
        leaves, structure = tuple(flat), repr(spec)
    kinds = signature(leaves)
    return leaves, None if kinds is None else (structure, kinds)
