"""Serving a call that is worded otherwise than an example, if the model does the same for both.

Libraries name some arguments and add others, such as ``return_dict=True``, that change nothing.
"""

import inspect
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from megapick.errors import suppress
from megapick.graph.capture import snapshot
from megapick.graph.capture.dry_run import Autocast, DryRun, gpus_among, locations_of
from megapick.graph.capture.signature import Arguments, Key, kind_of, signature
from megapick.graph.capture.variant import undisturbed
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import pytree

_MOST_CHECKS = 32  # each takes four calls of the model
_READING = ("tolist", "numpy", "__array__", "__dlpack__", "equal", "allclose", "is_nonzero")


def form_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """With `...` for each tensor. None if an argument is a container."""
    if signature([*args, *kwargs.values()]) is None:
        return None
    return pytree.tree_map_only(torch.Tensor, lambda _: ..., (args, kwargs))


class Aliases:
    """For a model that does not change."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameters: list[inspect.Parameter] = []
        with suppress(ValueError):  # it has no signature
            self._parameters += inspect.signature(model.forward).parameters.values()
        self._are_same: dict[Hashable, bool] = {}

    def rewordings(self, call: Arguments, forms: list[Arguments]) -> Iterator[Arguments]:
        """The call's tensors, in each form that has the same ones by name."""
        if form_of(*call) is None:
            return
        tensors = {name: a for name, a in self._named(call).items() if isinstance(a, torch.Tensor)}
        for form in forms:
            named = self._named(form)
            if {n for n, a in named.items() if a is ...} == tensors.keys():
                values, count = list((named | tensors).values()), len(form[0])
                yield tuple(values[:count]), dict(zip(form[1], values[count:], strict=True))

    def are_same(self, call: Arguments, key: Key, other: Arguments, other_key: Key) -> bool:
        # An argument with another value may matter at some sizes only, as a greatest length does.
        is_reworded = self._given(call) == self._given(other)
        memo = tuple((k[0], kind_of(k[1])) if is_reworded else k for k in (key, other_key))
        if memo not in self._are_same and len(self._are_same) < _MOST_CHECKS:
            self._are_same[memo] = False
            with suppress(Exception):  # the model will raise it again
                self._are_same[memo] = _does_the_same(self._model, call, other, is_reworded)
        return self._are_same.get(memo, False)

    def _named(self, call: Arguments) -> dict[Any, Any]:
        names = [p.name for p in self._parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        named = dict(zip(itertools.chain(names, itertools.count()), call[0], strict=False))
        return {} if named.keys() & call[1] else named | call[1]

    def _given(self, call: Arguments) -> dict[Any, str]:
        defaults = {p.name: p.default for p in self._parameters}
        named = self._named(call).items()
        plain = {n: a for n, a in named if not isinstance(a, torch.Tensor)}
        return {n: repr(a) for n, a in plain.items() if a is not defaults.get(n, ...)}


def _does_the_same(model: nn.Module, call: Arguments, other: Arguments, is_reworded: bool) -> bool:
    leaves, structure = pytree.tree_flatten(call)
    locations, autocast = locations_of(model, leaves), Autocast.current()
    with undisturbed(locations):
        # It raises if the call writes to an input or a weight.
        dry_run = DryRun(model, leaves, structure, gpus_among(locations), autocast)
        twin, outside, traces = snapshot.sharing_parameters(model), _Names(), []
        for args, kwargs in (other, call):
            watch = snapshot.ModelWatch(twin)
            with dry_run.same_random_numbers(), autocast.entered(), _Reads() as reads:
                with _Trace(outside) as trace:
                    output = twin(*args, **kwargs)
                traces.append([*trace.steps, trace.describe(output)])
    # Python could compare a tensor's values with the argument, and decide otherwise next time.
    may_branch = not is_reworded and (dry_run.effects.reads_values or reads.are_any)
    return traces[0] == traces[1] and not (may_branch or watch.sees_change())


class _Reads(TorchFunctionMode):
    """Of a tensor's values by Python, where no operator is called."""

    are_any = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.are_any |= getattr(func, "__name__", "") in _READING
        return func(*args, **(kwargs or {}))


class _Names(WeakIdKeyDictionary):
    """A number for each tensor, which is never used again."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count()

    def of(self, tensor: torch.Tensor) -> int:
        return self.setdefault(tensor, next(self._numbers))


class _Trace(torch_internals.TorchDispatchMode):
    """Every operator, with its numbers and where its tensors came from."""

    def __init__(self, outside: _Names) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self._outside, self._made = outside, _Names()

    def describe(self, values: Any) -> Any:
        leaves, structure = pytree.tree_flatten(values)
        return structure, list(map(self._name, leaves))

    def _name(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        return self._made[leaf] if leaf in self._made else ~self._outside.of(leaf)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_literal = func is torch.ops.aten.lift_fresh.default  # from `torch.tensor`
        given = (args[0].dtype, args[0].tolist()) if is_literal else (args, kwargs)
        self.steps.append((func, self.describe(given)))
        result = func(*args, **(kwargs or {}))
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self._made.of(leaf)
        return result
