"""Which program answers a call, and when programs are made anew or given up."""

import inspect
from abc import abstractmethod
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from megapick.core import state
from megapick.errors import NotTunedError, reraise_if_fatal, warn_once
from megapick.graph.capture import snapshot
from megapick.graph.capture.aliases import Aliases
from megapick.graph.capture.dry_run import rehearse
from megapick.graph.capture.signature import (
    Arguments,
    Key,
    any_requires_grad,
    distance,
    flatten,
    is_plain_inference,
    kind_of,
    specs_in,
)
from megapick.graph.capture.variant import Variant, Variants, make_variant
from megapick.graph.ir.symbols import OutsideGuards
from megapick.graph.planning import probes
from megapick.graph.planning.planner import Options
from megapick.nn import convert
from megapick.optimization.drop_in import DropIn
from megapick.report import GraphReport
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import pytree


class Serving(DropIn):
    _tolerance: float | None = None  # for one that release 0.1.0 saved
    _holds_users_model = False  # whose weights, unlike a snapshot's, mostly want gradients
    _aliases: Aliases | None = None
    _watch_of_converted: snapshot.ModelWatch | None = None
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
        self._converted: list[nn.Module] = []  # in a list, so that it is not a child
        self._report = GraphReport(type(model).__name__, "operators", "no example was prepared")
        self._watch: snapshot.ModelWatch | None = None
        self.model = model  # last, since it is given any new attribute that it has too

    @property
    def report(self) -> GraphReport:
        """On the example that was optimized last."""
        return self._report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch_internals.WHY_UNSUPPORTED or torch_internals.is_tracing_for_compiler():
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
            if self._holds_users_model:
                why = "its weights need gradients; call it under torch.no_grad()"
                warn_once((self._name, "grad"), f"{self._name} runs operator by operator: {why}")
            return None
        if watch.is_blind:
            why = "its weights are inference tensors on a GPU, whose changes cannot be seen"
            warn_once("blind", f"{self._name} runs operator by operator: {why}")
            return None
        return watch

    def _renew(self, example: Key, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        """After a load or a change. The example itself is not kept, so the call stands in."""
        with state.optimizing_lock:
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

    @abstractmethod
    def _optimize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        """Make the variant for this call, and keep it in `_variants`."""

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
        with state.optimizing_lock:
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
        with state.optimizing_lock:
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

    def __getstate__(self) -> dict[str, Any]:
        forgotten: dict[str, Any] = dict.fromkeys(("_watch", "_watch_of_converted", "_aliases"))
        forgotten["_converted"] = [model for model in self._converted if model is self._model]
        report = GraphReport(self._report.title, "operators", "not called since it was copied")
        return super().__getstate__() | forgotten | {"_report": report}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__({"_forms": []} | saved)
        self._variants = {key: known or Variants() for key, known in self._variants.items()}
        self.model = snapshot.without_inference_tensors(self._model)
        self._converted = [self._model] * len(self._converted)
        # What nothing else held when it was saved, nothing else in the file holds.
        self._is_exposed = saved.get("_is_exposed", True)


def _is_whole(variants: Variants) -> bool:
    """Whether the model is, or may turn out to be, more than operators tuned one by one."""
    latest = variants.latest
    return latest is None or latest.report.chosen != "operators" or not latest.warning
