"""`optimize`, and the module that it returns."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from megapick import parts
from megapick.core import state
from megapick.dispatch.routing import routing
from megapick.errors import NotTunedError, reraise_if_fatal, summarise, warn_once
from megapick.graph import probes, snapshot
from megapick.graph.aliases import Aliases, form_of
from megapick.graph.dry_run import rehearse
from megapick.graph.effects import OUTSIDE
from megapick.graph.planner import Options
from megapick.graph.signature import (
    Arguments,
    Key,
    any_requires_grad,
    distance,
    flatten,
    is_plain_inference,
    kind_of,
    specs_in,
)
from megapick.graph.symbols import OutsideGuards
from megapick.graph.variant import Variant, Variants, make_variant
from megapick.nn import convert
from megapick.report import GraphReport
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import pytree


def optimize(
    model: nn.Module,
    example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    cuda_graph: bool = False,
    tolerance: float | None = None,
    dynamic_shapes: Any = None,
) -> "OptimizedModule":
    """A new module for inference, tuned as a whole on this example, under the strategy.

    It holds a snapshot of the weights, and `model` is left as it is. `example_inputs` is a tuple
    of arguments, a single tensor, or a mapping of keyword arguments. `tolerance` is how far an
    output may be from the model's, as a share of its largest value. It serves inputs of other
    sizes too; `dynamic_shapes`, as `torch.export` takes it, narrows which.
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
    optimized.prepare(example_inputs, example_kwargs, dynamic_shapes=dynamic_shapes)
    optimized._is_exposed = bool(optimized._converted) or snapshot.share_state(model, copy)
    return optimized


class OptimizedModule(nn.Module):
    """What `optimize` returns: a module for inference, with its own copy of the model in `model`.

    Inputs like a prepared example, of any size, run its program, and any others run `model`, layer
    by layer. `prepare` adds another example, and `report` says what was chosen. Any other
    attribute or method is the model's.
    """

    _tolerance: float | None = None  # for one that release 0.1.0 saved
    _aliases: Aliases | None = None
    _watch_of_converted: snapshot.ModelWatch | None = None
    # Whether anything outside may have got hold of the model. Until then it cannot have changed,
    # and a call is spared the check, which is a tenth of a small model's time.
    _is_exposed = True
    _changes_left = 4  # each costs an export
    _tries_left = 8  # bounded, since a model may give itself a new parameter on every call

    def __init__(
        self, model: nn.Module, cuda_graph: bool = False, tolerance: float | None = None
    ) -> None:
        super().__init__()
        self.training = False
        self._cuda_graph, self._tolerance = Options.checked(cuda_graph, tolerance)
        self._variants: dict[Key, Variants] = {}  # by example
        self._forms: list[Arguments] = []  # how the examples were worded
        self._parts: dict[str, _Part] = {}  # by path, if the model cannot be captured whole
        self._converted: list[nn.Module] = []  # in a list, so that it is not a child
        self._report = GraphReport(type(model).__name__, "operators", "no example was prepared")
        self._watch: snapshot.ModelWatch | None = None
        self.model = model  # last, since it is given any new attribute that it has too

    @property
    def _modules(self) -> dict[str, Any]:
        """torch's way to the model's modules and weights."""
        vars(self)["_is_exposed"] = True
        return vars(self)["_modules"]

    @_modules.setter
    def _modules(self, modules: dict[str, Any]) -> None:
        vars(self)["_modules"] = modules

    @property
    def _model(self) -> Any:
        return vars(self)["_modules"]["model"]

    @property
    def report(self) -> GraphReport:
        """On the example that was optimized last."""
        return self._report

    def prepare(
        self,
        example_inputs: Any,
        example_kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
    ) -> GraphReport:
        """Optimize for one more kind of input, or tune for another size."""
        args, kwargs = self._in_order(*_as_arguments(example_inputs, example_kwargs), strict=True)
        with state.tuning_lock:
            self._fresh_watch()
            variant = self._optimize(args, kwargs, dynamic_shapes, in_parts=True)
            if dynamic_shapes is None:
                self._add_other_batches(variant, args, kwargs)
        if variant.report.chosen == "operators" and not variant.report.why.endswith(OUTSIDE):
            twin = parts.convert_the_rest(snapshot.take(self._model))
            rehearse(twin, args, kwargs)  # to tune now
        variant.warn()  # last, since a bad example deserves the model's own error instead
        return variant.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch_internals.is_tracing_for_compiler():
            return self.model(*args, **kwargs)
        if kwargs:
            args, kwargs = self._in_order(args, kwargs)
        leaves, key = flatten(args, kwargs)
        why = ""
        if key and (watch := self._watch_of_inference(leaves)):
            for example in [key] if key in self._variants else self._examples_like(key):
                if not (known := self._variants.get(example)):
                    continue  # another thread's call has taken its place
                variant = known.current() or self._renew(example, args, kwargs)
                if variant.report.chosen == "operators" or (
                    variant.enables_grad and (watch.requires_grad() or any_requires_grad(leaves))
                ):
                    break
                if not variant.program:  # the plain model may return a weight
                    self._is_exposed = True
                if example is key:
                    return variant.run(leaves)
                try:
                    return variant.run_at_another_shape(leaves)
                except OutsideGuards as error:
                    why = why or str(error)
            else:
                unlike = "" if why else self._why_unlike(key)
                if unlike and (call := self._as_an_example((args, kwargs), key)):
                    return self.forward(*call[0], **call[1])
                why = why or unlike
        output = self._by_operators(*args, **kwargs)
        if why:  # last, since a bad input deserves the model's own error instead
            message = f"{self._name} runs operator by operator on some inputs, since {why}"
            warn_once((self._name, "unlike"), f"{message}; `prepare` adds an example of them")
        return output

    @property
    def _name(self) -> str:
        return type(self._model).__name__

    def _examples_like(self, key: Key) -> list[Key]:
        """Those that differ from a call in sizes alone, the nearest first."""
        (structure, call), kind = key, kind_of(key[1])
        alike = [one for one in self._variants if one[0] == structure and kind_of(one[1]) == kind]
        if any(0 in part[0] for part in call if type(part) is tuple):
            return []
        return sorted(alike, key=lambda one: distance(one[1], call)) if alike[1:] else alike

    def _as_an_example(self, call: Arguments, key: Key) -> Arguments | None:
        aliases = self._aliases = self._aliases or Aliases(self._model)
        for other in aliases.rewordings(call, self._forms):
            known = flatten(*other)[1]
            if known and self._examples_like(known) and aliases.are_same(call, key, other, known):
                return other
        return None

    def _why_unlike(self, key: Key) -> str:
        """Nothing where no speed is lost."""
        has_program = any(not one.latest or one.latest.program for one in self._variants.values())
        if (
            not has_program
            or self._examples_like(key)
            or any(not s.numel for s in specs_in(key[1]))
        ):
            return ""
        return "their arguments, dtypes, number of axes or autocast are not those of an example"

    def _watch_of_inference(self, leaves: Any) -> snapshot.ModelWatch | None:
        """None if no program may serve this call."""
        is_refused = self._converted == [self._model] and not any(
            map(_is_whole, self._variants.values())
        )
        if is_refused and not self._deserves_another_try():
            return None  # nothing holds a copy, and the model may change itself on every call
        watch = self._fresh_watch()
        if watch.is_in_training_mode or not is_plain_inference(leaves):
            return None
        if torch.is_grad_enabled() and watch.requires_grad():
            return None
        if watch.is_blind:
            why = "its weights are inference tensors on a GPU, whose changes cannot be seen"
            warn_once("blind", f"{self._name} runs operator by operator: {why}")
            return None
        return watch

    def _renew(self, example: Key, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        """After a load or a change. The example itself is not kept, so the call stands in."""
        with state.tuning_lock:
            self._fresh_watch()
            if variant := self._variants.get(example, Variants()).current():
                return variant
            # All that are like it, so that no later call waits. The report is that of the last.
            others = [key for key in self._examples_like(example) if key != example]
            for key in (*(k for k in others if not self._variants[k].current()), example):
                call: Arguments | None = args, kwargs
                if flatten(args, kwargs)[1] != key:
                    call = probes.standing_in(self._model, (args, kwargs), specs_in(key[1]))
                if call is None and key == example:
                    rehearse(snapshot.take(self._model), args, kwargs)  # a bad call is no example
                    self._variants = {k: v for k, v in self._variants.items() if k != example}
                    call = args, kwargs
                with suppress(*[NotTunedError] * (key != example)):
                    variant = self._optimize(*call) if call else variant
        assert variant is not None
        variant.warn()
        return variant

    def _add_other_batches(self, first: Variant, args: Any, kwargs: Any) -> None:
        """Export often tells a batch of one from all others, and so do some models."""
        if self._cuda_graph or not (
            first.program and first.captured and callable(first.at_other_shapes)
        ):
            return
        leaves, structure = pytree.tree_flatten((args, kwargs))
        for other in probes.at_other_batches(leaves, first.captured.symbols):
            (args, kwargs), known = pytree.tree_unflatten(other, structure), Variants()
            key, options = flatten(args, kwargs)[1], Options(False, self._tolerance)
            with suppress(NotTunedError):
                if key and key not in self._variants:
                    variant = make_variant(self._name, self._model, args, kwargs, options, known)
                    if known.add(variant).program:
                        self._variants = self._variants | {key: known}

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
            self._converted = [parts.convert_the_rest(self._model)]
        self._report = variant.report
        return variant

    def _optimize_parts(self, args: tuple[Any, ...], kwargs: Any) -> None:
        calls = parts.first_calls(self._model, args, kwargs)
        for path, module in parts.outside_parts(self._model):
            if path in calls and (path in self._parts or "forward" not in vars(module)):
                part = self._parts.get(path) or _Part(module, self._tolerance)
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

    def _by_operators(self, /, *args: Any, **kwargs: Any) -> Any:
        self._is_exposed = True
        if self._converted != [self._model]:
            self._fresh_watch()  # which drops a copy of an older model
        if not (converted := self._converted):
            converted.append(convert(snapshot.sharing_weights(self._model)))
        model, watch = converted[0], self._watch_of_converted
        variants = (known.latest for known in self._variants.values())
        if all(one and one.report.chosen == "operators" for one in variants):
            return model(*args, **kwargs)
        if not watch or watch.model is not model or watch.sees_new_attributes():
            watch = self._watch_of_converted = snapshot.ModelWatch(model)
        output = model(*args, **kwargs)
        if watch.sees_new_attributes():
            self._adopt(model)
        return output

    def _adopt(self, changed: nn.Module) -> None:
        """A call has left a state in it, which the programs must see too."""
        with state.tuning_lock:
            self.model, self._converted = changed, [changed]
            self._changes_left -= 1
            if self._changes_left <= 0:
                self._variants = {}
                why = "its calls keep changing its attributes"
                warn_once((self._name, "state"), f"{self._name} runs operator by operator: {why}")

    def _fresh_watch(self) -> snapshot.ModelWatch:
        """If the model has changed, forget the programs, which hold copies of the old one."""
        watch = self._watch
        if watch and watch.model is self._model and not (self._is_exposed and watch.sees_change()):
            return watch
        with state.tuning_lock:
            if self._watch is watch or self._watch is None:
                fresh = snapshot.ModelWatch(self._model)
                tries_again = self._deserves_another_try() and not all(
                    map(_is_whole, self._variants.values())
                )
                self._tries_left -= tries_again
                self._variants = {
                    key: known.emptied() if tries_again or _is_whole(known) else known
                    for key, known in self._variants.items()
                }
                self._converted = [model for model in self._converted if model is self._model]
                self._aliases = None
                self._watch = fresh  # last, since other threads take it for leave to go on
            return self._watch

    def _deserves_another_try(self) -> bool:
        """What made a capture fail, such as a hook, may be gone."""
        watch = self._watch
        is_new = watch is not None and (
            watch.model is not self._model or watch.sees_new_structure()
        )
        return is_new and self._tries_left > 0

    def _in_order(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], strict: bool = False
    ) -> Arguments:
        """One form for a call, whichever of its arguments were named."""
        forward = self._model.forward
        try:
            bound = inspect.signature(forward).bind(*args, **kwargs)
        except ValueError as error:  # it has no signature to go by
            reraise_if_fatal(error)
            return args, kwargs
        except TypeError as error:
            if strict and not torch_internals.forward_pre_hooks(self._model):
                raise TypeError(f"the example does not fit the model's forward: {error}") from None
            return args, kwargs
        # A decorator or a hook could tell the difference.
        is_seen = (
            hasattr(forward, "__wrapped__")
            or torch_internals.forward_pre_hooks(self._model)
            or torch_internals.forward_hooks(self._model)
        )
        return (args, kwargs) if is_seen else (bound.args, bound.kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False):  # so that the new weights have version counters
            return super()._apply(*args, **kwargs)

    def train(self, mode: bool = True) -> "OptimizedModule":
        """It stays in evaluation mode, so that it can be a frozen part of a model in training."""
        return self

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            vars(self)["_is_exposed"] = True
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or name == "model" or name in vars(nn.Module()):
                raise
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model":
            self._is_exposed = True
        is_own = name == "model" or name in vars(self) or hasattr(type(self), name)
        if not is_own and hasattr(getattr(self, "model", None), name):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, given: dict[str, Any], prefix: str, *args: Any) -> None:
        """The keys may be the plain model's. That may have a part named `model` itself."""
        names = {key.removeprefix(prefix) for key in given if key.startswith(prefix)}
        plain = self._model.state_dict().keys()
        if len(names & plain) > len(names & {f"model.{name}" for name in plain}):
            given.update({f"{prefix}model.{name}": given.pop(prefix + name) for name in names})
        super()._load_from_state_dict(given, prefix, *args)

    def __copy__(self) -> "OptimizedModule":
        self._is_exposed, twin = True, type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        forgotten: dict[str, Any] = dict.fromkeys(("_watch", "_watch_of_converted", "_aliases"))
        forgotten["_converted"] = [model for model in self._converted if model is self._model]
        report = GraphReport(self._report.title, "operators", "not called since it was copied")
        return super().__getstate__() | forgotten | {"_report": report}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__({"_parts": {}, "_forms": []} | saved)
        self._variants = {key: known or Variants() for key, known in self._variants.items()}
        self.model = snapshot.without_inference_tensors(self._model)
        self._converted = [self._model] * len(self._converted)
        for path, module in self._model.named_modules():
            if isinstance(vars(module).get("forward"), parts.Forward) and path in self._parts:
                self._parts[path].attach(module)
        # What nothing else held when it was saved, nothing else in the file holds.
        self._is_exposed = saved.get("_is_exposed", True)


class _Part(OptimizedModule):
    """A module inside a model that cannot be captured whole."""

    _renewals_left = 8  # its owner may give it a new attribute before every call

    def __init__(self, module: nn.Module, tolerance: float | None) -> None:
        super().__init__(parts.Bare(module), False, tolerance)

    @property
    def _module(self) -> Any:
        return self._model.part

    @property
    def _name(self) -> str:
        return type(self._module).__name__

    def attach(self, module: nn.Module) -> None:
        if module is not self._module:
            self.model = parts.Bare(module)
        module.forward = parts.Forward(module, self)

    def takes_over(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not self._variants:
            self.attach(self._module)
        with suppress(NotTunedError):  # release 0.1.0 recorded no parts
            self._fresh_watch()
            self._add_other_batches(self._optimize(args, kwargs), args, kwargs)
        if not any(one.latest and one.latest.program for one in self._variants.values()):
            del self._module.forward
        return "forward" in vars(self._module)

    def _optimize(self, args: Any, kwargs: Any, *_: Any, **__: Any) -> Variant:
        (_, key), options = flatten(args, kwargs), Options(False, self._tolerance)
        assert key is not None
        variants = self._variants.get(key) or Variants()
        why_not = "a module inside it has a hook" if parts.has_inner_hooks(self._module) else ""
        variant = make_variant(self._name, self._model, args, kwargs, options, variants, why_not)
        if variant.model and variant.model.returns_views:
            # The rest of the model may write to one output and read another.
            variant.program, variant.report = None, replace(variant.report, chosen="operators")
        self._variants = self._variants | {key: variants}
        self._report = variants.add(variant).report
        return variant

    def _renew(self, example: Key, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        self._renewals_left -= 1
        if not self._renewals_left:
            self._module.forward.optimized = None
            warn_once((self._name, "part"), f"torch runs {self._name}, since it keeps changing")
        return super()._renew(example, args, kwargs)

    def _by_operators(self, /, *args: Any, **kwargs: Any) -> Any:
        """Not a converted copy, since it has to stay in its owner."""
        with routing():
            return self._model(*args, **kwargs)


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
