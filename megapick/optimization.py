"""`optimize`, and the module that it returns."""

import inspect
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from megapick.core import state
from megapick.errors import reraise_if_fatal, summarise, warn_once
from megapick.graph import generators, snapshot
from megapick.graph.effects import OUTSIDE
from megapick.graph.planner import Options
from megapick.graph.variant import (
    Variant,
    Variants,
    any_requires_grad,
    gpus_among,
    is_plain_inference,
    make_variant,
    signature,
)
from megapick.nn import convert
from megapick.report import GraphReport
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def optimize(
    model: nn.Module,
    example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    cuda_graph: bool = False,
    tolerance: float | None = None,
) -> "OptimizedModule":
    """A new module for inference, tuned as a whole for inputs like these, under the strategy.

    It holds a snapshot of the weights, and `model` is left as it is. `example_inputs` is a tuple
    of arguments, a single tensor, or a mapping of keyword arguments. `tolerance` is how far an
    output may be from the model's, as a share of its largest value.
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
        reraise_if_fatal(error)
        raise TypeError(f"optimize needs a model that can be copied: {summarise(error)}") from error
    optimized = OptimizedModule(copy, cuda_graph, tolerance)
    optimized.prepare(example_inputs, example_kwargs)
    return optimized


class OptimizedModule(nn.Module):
    """What `optimize` returns: a module for inference, with its own copy of the model in `model`.

    Inputs like a prepared example run its program, and any others run `model`, layer by layer.
    `prepare` adds another kind of input, and `report` says what was chosen.
    """

    _tolerance: float | None = None  # for one that release 0.1.0 saved
    _tries_left = 8  # bounded, since a model may give itself a new parameter on every call

    def __init__(
        self, model: nn.Module, cuda_graph: bool = False, tolerance: float | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._cuda_graph, self._tolerance = Options.checked(cuda_graph, tolerance)
        self._variants: dict[Hashable, Variants] = {}  # by signature
        self._converted: list[nn.Module] = []  # in a list, so that it is not a child
        self._report = GraphReport(type(model).__name__, "operators", "no example was prepared")
        self._watch: snapshot.ModelWatch | None = None

    @property
    def report(self) -> GraphReport:
        """On the example that was optimized last."""
        return self._report

    def prepare(
        self, example_inputs: Any, example_kwargs: Mapping[str, Any] | None = None
    ) -> GraphReport:
        """Optimize for one more kind of input."""
        args, kwargs = self._in_order(*_as_arguments(example_inputs, example_kwargs), strict=True)
        with state.tuning_lock:
            self._fresh_watch()
            variant = self._optimize(args, kwargs)
        if variant.report.chosen == "operators" and not variant.report.why.endswith(OUTSIDE):
            # Tune now, on copies, since the model may write to its buffers or its inputs.
            leaves, structure = pytree.tree_flatten((args, kwargs))
            args, kwargs = pytree.tree_unflatten(snapshot.copies(leaves), structure)
            twin = convert(snapshot.take(self.model))
            with (
                torch.no_grad(),
                torch.random.fork_rng(gpus_among(variant.locations)),
                generators.preserved(generators.reachable_from(twin)),
            ):
                twin(*args, **kwargs)
        variant.warn()  # last, since a bad example deserves the model's own error instead
        return variant.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch_internals.is_tracing_for_compiler():
            return self.model(*args, **kwargs)
        if kwargs:
            args, kwargs = self._in_order(args, kwargs)
        leaves, key = _flatten(args, kwargs)
        variant = self._variant_for(args, kwargs, leaves, key)
        if variant is None or variant.report.chosen == "operators":
            return self._by_operators()(*args, **kwargs)
        return variant.run(leaves)

    def _variant_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], leaves: Any, key: Hashable | None
    ) -> Variant | None:
        is_refused = self._converted == [self.model] and not any(
            map(_is_whole, self._variants.values())
        )
        if is_refused and not self._deserves_another_try():
            return None  # nothing holds a copy, and the model may change itself on every call
        watch = self._fresh_watch()
        if key not in self._variants or watch.is_in_training_mode or not is_plain_inference(leaves):
            return None
        if torch.is_grad_enabled() and watch.requires_grad():
            return None
        if watch.is_blind:
            why = "its weights are inference tensors on a GPU, whose changes cannot be seen"
            warn_once("blind", f"{type(self.model).__name__} runs operator by operator: {why}")
            return None
        if (variant := self._variants[key].current()) is None:
            with state.tuning_lock:
                self._fresh_watch()
                variant = self._variants[key].current() or self._optimize(args, kwargs)
            variant.warn()
        is_recorded = variant.enables_grad and (watch.requires_grad() or any_requires_grad(leaves))
        return None if is_recorded else variant

    def _optimize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        _, key = _flatten(args, kwargs)
        name, options = type(self.model).__name__, Options(self._cuda_graph, self._tolerance)
        variants = self._variants.get(key) or Variants()
        variant = make_variant(name, self.model, args, kwargs, options, variants.captured)
        if key is not None:
            variants.add(variant)
            self._variants = self._variants | {key: variants}
        if variant.warning and variant.report.chosen == "operators":
            # The model itself, so that whatever state it keeps is kept in one place.
            self._converted = [convert(self.model)]
        self._report = variant.report
        return variant

    def _by_operators(self) -> nn.Module:
        if not (converted := self._converted):
            converted.append(convert(snapshot.sharing_weights(self.model)))
        return converted[0]

    def _fresh_watch(self) -> snapshot.ModelWatch:
        """If the model has changed, forget the programs, which hold copies of the old one."""
        watch = self._watch
        if watch and watch.model is self.model and not watch.sees_change():
            return watch
        with state.tuning_lock:
            if self._watch is watch or self._watch is None:
                fresh = snapshot.ModelWatch(self.model)
                tries_again = self._deserves_another_try() and not all(
                    map(_is_whole, self._variants.values())
                )
                self._tries_left -= tries_again
                self._variants = {
                    key: Variants() if tries_again or _is_whole(known) else known
                    for key, known in self._variants.items()
                }
                self._converted = [model for model in self._converted if model is self.model]
                self._watch = fresh  # last, since other threads take it for leave to go on
            return self._watch

    def _deserves_another_try(self) -> bool:
        """What made a capture fail, such as a hook, may be gone."""
        watch = self._watch
        is_new = watch is not None and (watch.model is not self.model or watch.sees_new_structure())
        return is_new and self._tries_left > 0

    def _in_order(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], strict: bool = False
    ) -> Arguments:
        """One form for a call, whichever of its arguments were named."""
        forward = self.model.forward
        try:
            bound = inspect.signature(forward).bind(*args, **kwargs)
        except ValueError as error:  # it has no signature to go by
            reraise_if_fatal(error)
            return args, kwargs
        except TypeError as error:
            if strict and not torch_internals.forward_pre_hooks(self.model):
                raise TypeError(f"the example does not fit the model's forward: {error}") from None
            return args, kwargs
        # A decorator or a hook could tell the difference.
        is_seen = (
            hasattr(forward, "__wrapped__")
            or torch_internals.forward_pre_hooks(self.model)
            or torch_internals.forward_hooks(self.model)
        )
        return (args, kwargs) if is_seen else (bound.args, bound.kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False):  # so that the new weights have version counters
            return super()._apply(*args, **kwargs)

    def train(self, mode: bool = True) -> "OptimizedModule":
        """It stays in evaluation mode, so that it can be a frozen part of a model in training."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        forgotten: dict[str, Any] = {"_variants": dict.fromkeys(self._variants), "_watch": None}
        forgotten["_converted"] = [model for model in self._converted if model is self.model]
        report = GraphReport(self._report.title, "operators", "not called since it was copied")
        return super().__getstate__() | forgotten | {"_report": report}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        self._variants = {key: Variants() for key in self._variants}
        self.model = snapshot.without_inference_tensors(self.model)
        self._converted = [self.model] * len(self._converted)


def _is_whole(variants: Variants) -> bool:
    """Whether the model is, or may turn out to be, more than operators tuned one by one."""
    latest = variants.latest
    return latest is None or latest.report.chosen != "operators" or not latest.warning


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
