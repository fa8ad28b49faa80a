"""The programs of one module inside a model that cannot be captured whole."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from megapick.dispatch.routing import routing
from megapick.errors import NotTunedError, warn_once
from megapick.graph.capture.signature import (
    Key,
    flatten,
)
from megapick.graph.capture.variant import Variant, Variants, make_variant
from megapick.graph.planning.planner import Options
from megapick.optimization import splitting
from megapick.optimization.serving import Serving


class Part(Serving):
    _renewals_left = 8  # its owner may give it a new attribute before every call

    def __init__(self, module: nn.Module, tolerance: float | None) -> None:
        super().__init__(splitting.Bare(module), False, tolerance)

    @property
    def _module(self) -> Any:
        return self._model.part

    @property
    def _name(self) -> str:
        return type(self._module).__name__

    def attach(self, module: nn.Module) -> None:
        if module is not self._module:
            self.model = splitting.Bare(module)
        module.forward = splitting.Forward(module, self)

    def takes_over(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not self._variants:
            self.attach(self._module)
        with suppress(NotTunedError):  # release 0.1.0 recorded no parts
            self._fresh_watch()
            self._add_other_batches(self._optimize(args, kwargs), args, kwargs)
        if not any(one.latest and one.latest.program for one in self._variants.values()):
            del self._module.forward
        return "forward" in vars(self._module)

    def _optimize(self, args: Any, kwargs: Any) -> Variant:
        (_, key), options = flatten(args, kwargs), Options(False, self._tolerance)
        assert key is not None
        variants = self._variants.get(key) or Variants()
        why_not = "a module inside it has a hook" if splitting.has_inner_hooks(self._module) else ""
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
