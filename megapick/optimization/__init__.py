"""`optimize`, and the module that it returns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from megapick.core import state
from megapick.errors import reraise_if_fatal, summarise
from megapick.graph.capture import snapshot
from megapick.graph.capture.aliases import form_of
from megapick.graph.capture.dry_run import rehearse
from megapick.graph.capture.effects import OUTSIDE
from megapick.graph.capture.signature import Arguments, flatten
from megapick.graph.capture.variant import Variant, Variants, make_variant
from megapick.graph.planning.planner import Options
from megapick.optimization import splitting
from megapick.optimization.part import Part
from megapick.optimization.serving import Serving
from megapick.report import GraphReport
from megapick.runtime.torch_internals import WHY_UNSUPPORTED


def optimize(
    model: nn.Module,
    example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    cuda_graph: bool = False,
    tolerance: float | None = None,
    dynamic_shapes: Any = None,
    copy: bool = True,
) -> "OptimizedModule":
    """A new module for inference, tuned as a whole on this example, under the strategy.

    It holds a snapshot of the weights, and `model` is left as it is. `example_inputs` is a tuple
    of arguments, a single tensor, or a mapping of keyword arguments. `tolerance` is how far an
    output may be from the model's, as a share of its largest value. It serves inputs of other
    sizes too; `dynamic_shapes`, as `torch.export` takes it, narrows which. `copy=False` saves
    the snapshot's memory: the result then holds `model` itself, and follows its changes.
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
        held = snapshot.take(model) if copy else model
    except Exception as error:
        reraise_if_fatal(error)
        raise TypeError(f"optimize needs a model that can be copied: {summarise(error)}") from error
    optimized = OptimizedModule(held, cuda_graph, tolerance)
    optimized._holds_users_model = not copy
    optimized.prepare(example_inputs, example_kwargs, dynamic_shapes=dynamic_shapes)
    is_shared = not copy or snapshot.share_state(model, held)
    optimized._is_exposed = is_shared or bool(optimized._converted)
    return optimized


class OptimizedModule(Serving):
    """What `optimize` returns: a module for inference, with its own copy of the model in `model`.

    Inputs like a prepared example, of any size, run its program, and any others run `model`, layer
    by layer. `prepare` adds another example, and `report` says what was chosen. Any other
    attribute or method is the model's.
    """

    _parts: dict[str, Part]  # by path, if the model cannot be captured whole

    def __init__(
        self, model: nn.Module, cuda_graph: bool = False, tolerance: float | None = None
    ) -> None:
        super().__init__(model, cuda_graph, tolerance)
        vars(self)["_parts"] = {}  # the model may have this name too

    def prepare(
        self,
        example_inputs: Any,
        example_kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
    ) -> GraphReport:
        """Optimize for one more kind of input, or tune for another size."""
        if WHY_UNSUPPORTED:
            self._report = GraphReport(self._name, "plain", WHY_UNSUPPORTED)
            return self._report
        args, kwargs = self._in_order(*_as_arguments(example_inputs, example_kwargs), strict=True)
        with state.optimizing_lock:
            self._fresh_watch()
            variant = self._optimize(args, kwargs, dynamic_shapes, in_parts=True)
            if dynamic_shapes is None:
                self._add_other_batches(variant, args, kwargs)
        if variant.report.chosen == "operators" and not variant.report.why.endswith(OUTSIDE):
            twin = splitting.convert_the_rest(snapshot.take(self._model))
            rehearse(twin, args, kwargs)  # to tune now
        variant.warn()  # last, since a bad example deserves the model's own error instead
        return variant.report

    def _optimize(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dynamic_shapes: Any = None,
        in_parts: bool = False,
    ) -> Variant:
        _, key = flatten(args, kwargs)
        options = Options(self._cuda_graph, self._tolerance)
        variants = key and dynamic_shapes is None and self._variants.get(key)
        variants = variants or Variants(None, dynamic_shapes)
        variant = make_variant(self._name, self._model, args, kwargs, options, variants)
        if key is not None:
            variants.add(variant)
            self._variants = self._variants | {key: variants}
            if (form := form_of(args, kwargs)) and repr(form) not in map(repr, self._forms):
                self._forms = [*self._forms, form]
        if variant.warning and variant.report.chosen == "operators":
            if in_parts and not variant.report.why.endswith(OUTSIDE):
                self._optimize_parts(args, kwargs)
            if self._parts:
                self._report_parts(variant)
            # The model itself, so that whatever state it keeps is kept in one place.
            self._converted = [splitting.convert_the_rest(self._model)]
        self._report = variant.report
        return variant

    def _optimize_parts(self, args: tuple[Any, ...], kwargs: Any) -> None:
        calls = splitting.first_calls(self._model, args, kwargs)
        for path, module in splitting.outside_parts(self._model):
            if path in calls and (path in self._parts or "forward" not in vars(module)):
                part = self._parts.get(path) or Part(module, self._tolerance)
                if part.takes_over(*calls[path]):
                    self._parts[path] = part

    def _report_parts(self, whole: Variant) -> None:
        why = f"{whole.report.why}; optimized in parts: {', '.join(self._parts)}"
        rows = [
            replace(row, name=f"{path}{row.name.removeprefix('part')}" if row.report else row.name)
            for path, part in self._parts.items()
            for row in part.report.layers
        ]
        whole.warning = f"{self._name} is optimized in parts, not as a whole: {whole.report.why}"
        whole.report = replace(whole.report, why=why, layers=tuple(rows))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__({"_parts": {}} | saved)
        for path, module in self._model.named_modules():
            if isinstance(vars(module).get("forward"), splitting.Forward) and path in self._parts:
                self._parts[path].attach(module)


def _as_arguments(inputs: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), {**inputs, **(kwargs or {})}
    if not isinstance(inputs, torch.Tensor | tuple | list):
        raise TypeError(f"example_inputs must be a tuple of arguments, not {type(inputs).__name__}")
    return (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs), dict(kwargs or {})
