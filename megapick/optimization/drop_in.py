"""`OptimizedModule`: an instance of the model's own class, whose `forward` runs the programs."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from megapick.core import state
from megapick.graph.planning.planner import Options
from megapick.graph.planning.shipment import Shipment
from megapick.optimization import examples, released, snapshot
from megapick.optimization.owner import KnownPlan, Owner
from megapick.optimization.runner import Call, Runner
from megapick.report import GraphReport
from megapick.runtime import torch_internals

Self = TypeVar("Self", bound="OptimizedModule")

_OWN = frozenset(
    "forward prepare report plain train _apply _load_from_state_dict _runner _forward "  # noqa: SIM905
    "__class__ __copy__ __deepcopy__ __reduce_ex__ __setstate__ __repr__".split()
)
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)
_own = object.__getattribute__


class _Forward:
    """The model's `forward` by its signature, on the class too, where `Trainer` looks for it."""

    def __get__(self, instance: Any, kind: type) -> Any:
        if instance is None:
            return kind.__mro__[2].forward  # type: ignore[attr-defined]
        return instance._forward

    def __set__(self, instance: Any, forward: Callable[..., Any]) -> None:
        """A wrapper, such as Accelerate's, goes around the programs."""
        object.__setattr__(instance, "_forward", forward)

    def __delete__(self, instance: Any) -> None:
        self.__set__(instance, _forward_of(_own(instance, "_runner")))


class OptimizedModule(nn.Module):
    """What `optimize` returns: a module for inference that stands in for the model.

    It is an instance of the model's class, with the same attributes, methods and `state_dict`.
    `plain` is the model that it runs, `prepare` adds an example, and `report` says what was chosen.
    """

    __slots__ = ("_forward", "_runner")
    _runner: Runner

    forward = _Forward()

    @property
    def report(self) -> GraphReport:
        """On the example that was optimized last, and on how all calls have been answered."""
        return self._runner.report

    @property
    def plain(self) -> nn.Module:
        """The model itself, or its snapshot. The programs follow any change to it."""
        self._runner.owner.is_private = False
        return self._runner.model

    def prepare(
        self,
        example_inputs: Any,
        example_kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
    ) -> GraphReport:
        """Trace and tune now for one more kind of input, or tune for another size."""
        example = examples.as_arguments(example_inputs, example_kwargs)
        example = torch_internals.after_pre_hooks(self, *example)
        if not torch_internals.WHY_UNSUPPORTED:
            examples.prepare(self._runner, example, dynamic_shapes)
        return self.report

    def train(self: Self, mode: bool = True) -> Self:
        """It stays in evaluation mode, so that it can be a frozen part of a model in training."""
        return self

    def _apply(self: Self, *args: Any, **kwargs: Any) -> Self:
        runner = self._runner
        with torch.inference_mode(False):  # so that the new weights have version counters
            runner.model._apply(*args, **kwargs)
        runner.owner.edits += 1
        return self

    def _load_from_state_dict(self, given: dict[str, Any], prefix: str, *args: Any) -> None:
        released.strip_model_prefix(given, prefix, self.plain)
        self.plain._load_from_state_dict(given, prefix, *args)

    def __getattribute__(self, name: str) -> Any:
        """A snapshot's weights need no check until something leads to them."""
        if name in _OWN or torch.compiler.is_dynamo_compiling():
            return super().__getattribute__(name)
        runner = _own(self, "_runner")
        value = getattr(runner.model, name)
        if type(value) is types.MethodType and value.__self__ is runner.model:
            return types.MethodType(value.__func__, self)  # so that `generate` calls the programs
        if runner.owner.is_private and name not in _HOOKS and snapshot.holds_any(value):
            runner.owner.is_private = False
        return value

    def __getattr__(self, name: str) -> Any:
        if name == "model":
            return self.plain
        if name in ("_runner", "_forward"):
            raise AttributeError(name)
        return getattr(self._runner.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        runner = self._runner
        if name == "forward":
            object.__setattr__(self, name, value)
            return
        runner.owner.is_private &= not snapshot.holds_any(value)
        if name == "model" and isinstance(value, nn.Module) and not hasattr(runner.model, name):
            _become(self, value, Owner(type(value).__name__, runner.owner.options))
        else:
            setattr(runner.model, name, value)
            runner.owner.edits += 1

    def __delattr__(self, name: str) -> None:
        if name == "forward":
            object.__delattr__(self, name)
        else:
            delattr(self._runner.model, name)
            self._runner.owner.edits += 1

    def __repr__(self) -> str:
        return repr(self._runner.model)

    def __copy__(self) -> "OptimizedModule":
        return _restore(*_state_of(self)._replace(model=self.plain, is_private=False))

    def __deepcopy__(self, memo: dict[int, Any]) -> "OptimizedModule":
        own = _state_of(self)
        twin = snapshot.copy_of(own.model, memo)
        is_private = own.is_private and not snapshot.in_common(twin, own.model)
        return _restore(*own._replace(model=twin, is_private=is_private))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore, tuple(_state_of(self))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        own = _State(*released.optimized_module(saved))
        _become(self, own.model, own.owner())


# Dynamo may look into it, but must not trace it as a frame of its own, which would never end.
torch_internals.hide_from_dynamo(OptimizedModule.__getattribute__)


class _State(NamedTuple):
    """What a copy or a pickle takes along. It has no program: a trace needs the model's Python."""

    model: nn.Module
    options: tuple[Any, ...]
    shipments: list[Shipment]
    is_private: bool  # what nothing else held before, nothing else in the pickle holds

    def owner(self) -> Owner:
        plans = [KnownPlan(shipment, None) for shipment in self.shipments]
        name = type(self.model).__name__
        return Owner(name, Options(*self.options), self.is_private, plans=plans)


def _state_of(module: OptimizedModule) -> _State:
    model, owner = runner_of(module).model, runner_of(module).owner
    shipments = [known.shipment for known in owner.plans]
    return _State(model, tuple(owner.options), shipments, owner.is_private)


def stand_in_for(model: nn.Module, owner: Owner) -> OptimizedModule:
    module = object.__new__(OptimizedModule)
    _become(module, model, owner)
    return module


def runner_of(module: OptimizedModule) -> Runner:
    return _own(module, "_runner")


def _restore(model: nn.Module, *rest: Any) -> OptimizedModule:
    """Pickles name this function."""
    return stand_in_for(model, _State(model, *rest).owner())


def _become(module: OptimizedModule, model: nn.Module, owner: Owner) -> None:
    runner = Runner(model, owner)
    for name, value in {
        "__class__": _class_for(type(model)),
        "__dict__": vars(model),
        "_runner": runner,
        "_forward": _forward_of(runner),
    }.items():
        object.__setattr__(module, name, value)


def _class_for(kind: type) -> type:
    known = state.process.optimized_classes
    if (made := known.get(id(kind))) is None:
        names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
        made = known[id(kind)] = type(kind)(kind.__name__, (OptimizedModule, kind), names)
    return made


def _forward_of(runner: Runner) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch_internals.WHY_UNSUPPORTED or torch_internals.is_tracing_for_compiler():
            return runner.model.forward(*args, **kwargs)
        return runner(Call(runner.in_order(args, kwargs)))

    return functools.update_wrapper(forward, runner.model.forward, updated=())
