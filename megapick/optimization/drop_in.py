"""`OptimizedModule`: an instance of the model's own class, whose `forward` runs the programs."""

import copy
import functools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from megapick.core import state
from megapick.graph.planning.planner import Options
from megapick.graph.planning.tuned_plan import TunedPlan
from megapick.migrations import optimized_models
from megapick.optimization import examples, snapshot
from megapick.optimization.calibration import Precisions
from megapick.optimization.calls import Call
from megapick.optimization.method_calls import MethodCall, library_of, users_code_in
from megapick.optimization.owner import KnownPlan, Owner
from megapick.optimization.runner import ModelRunner
from megapick.report import GraphReport
from megapick.runtime import torch_internals

Self = TypeVar("Self", bound="OptimizedModule")

_SLOTS = ("_megapick_runner", "_megapick_forward", "_megapick_wrapper")
_OVERRIDDEN = frozenset(
    {*_SLOTS, "forward", "train", "_apply", "_load_from_state_dict", "__class__", "__repr__"}
    | {"__copy__", "__deepcopy__", "__reduce_ex__", "__setstate__"}
)
_UNLESS_THE_MODEL_HAS = frozenset({"prepare", "report", "plain"})  # which its methods may use
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)

_CLASSES = state.Slot(weakref.WeakValueDictionary[int, type])  # by the id of their base


class _Forward:
    """A wrapper that is assigned to it, such as Accelerate's, goes around the programs."""

    def __get__(self, instance: Any, kind: type) -> Any:
        if instance is None:  # `Trainer` reads the signature from the class
            return kind.__bases__[-1].forward  # type: ignore[attr-defined]
        return instance._megapick_wrapper or instance._megapick_forward

    def __set__(self, instance: Any, forward: Callable[..., Any] | None) -> None:
        wrapper = None if forward is instance._megapick_forward else forward
        object.__setattr__(instance, "_megapick_wrapper", wrapper)

    def __delete__(self, instance: Any) -> None:
        self.__set__(instance, None)


class OptimizedModule(nn.Module):
    """What `optimize` returns: a module for inference that stands in for the model.

    It is an instance of the model's class, with the same attributes, methods and `state_dict`.
    `plain` is the model that it runs, `prepare` adds an example, and `report` says what was chosen.
    """

    __slots__ = _SLOTS
    forward = _Forward()

    @property
    def report(self) -> GraphReport:
        """On the example that was optimized last, and on how all calls have been answered."""
        return runner_of(self).report

    @property
    def plain(self) -> nn.Module:
        """The model itself, or its snapshot. The programs follow any change to it."""
        return _exposed_model(self)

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
            examples.prepare(runner_of(self), example, dynamic_shapes)
        return runner_of(self).report

    def train(self: Self, mode: bool = True) -> Self:
        """It stays in evaluation mode, so that it can be a frozen part of a model in training."""
        runner = runner_of(self)
        if runner.owner.parts.get(id(runner.model)) is self:  # the model's own method asks
            runner.model.train(mode)
            runner.owner.note_edit()
        return self

    def _apply(self: Self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Self:
        runner = runner_of(self)
        if getattr(fn, "__module__", None) != nn.Module.__module__:  # it may keep the weights
            runner.owner.hand_out("its weights")
        with torch.inference_mode(False):  # so that the new weights have version counters
            runner.model._apply(fn, *args, **kwargs)
        runner.owner.note_edit()
        return self

    def _load_from_state_dict(self, given: dict[str, Any], prefix: str, *args: Any) -> None:
        model = _exposed_model(self)
        optimized_models.strip_model_prefix(given, prefix, model)
        model._load_from_state_dict(given, prefix, *args)

    def __getattribute__(self, name: str) -> Any:
        """A snapshot's weights need no check until something leads to them."""
        if name in _OVERRIDDEN or torch.compiler.is_dynamo_compiling():
            return super().__getattribute__(name)
        runner = runner_of(self)
        if name in _UNLESS_THE_MODEL_HAS and not hasattr(runner.model, name):
            return super().__getattribute__(name)
        value = getattr(runner.model, name)
        if value is runner.model:
            return self
        if type(value) is types.MethodType and value.__self__ is runner.model:
            function = value.__func__
            is_own = not (name.startswith("_") or hasattr(nn.Module, name))
            if is_own and not runner.owner.method_call and library_of(function):
                function = _as_method_call(function)
            return types.MethodType(function, self)  # so that `generate` calls the programs
        return value if name in _HOOKS else _handed_out(runner, name, value)

    def __getattr__(self, name: str) -> Any:
        return _exposed_model(self) if name == "model" else getattr(runner_of(self).model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        runner = runner_of(self)
        if name == "forward":
            object.__setattr__(self, name, value)
        elif name == "model" and isinstance(value, nn.Module) and not hasattr(runner.model, name):
            # There `model` is the whole model, as it is when it is read.
            _become(self, value, Owner(type(value).__name__, runner.owner.options))
        else:
            value = _without_stand_in(runner.owner, value)
            if snapshot.holds_any(value):
                runner.owner.hand_out(name)
            setattr(runner.model, name, value)
            runner.owner.note_edit()

    def __delattr__(self, name: str) -> None:
        if name == "forward":
            object.__delattr__(self, name)
        else:
            delattr(runner_of(self).model, name)
            runner_of(self).owner.note_edit()

    def __repr__(self) -> str:
        return repr(runner_of(self).model)

    def __copy__(self) -> "OptimizedModule":
        _exposed_model(self)
        return _restore(*_state_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "OptimizedModule":
        own = _state_of(self)
        model = snapshot.copy_of(own.model, memo)
        is_private = own.is_private and snapshot.shares_nothing(model, own.model)
        twin = memo[id(self)] = _restore(*own._replace(model=model, is_private=is_private))
        twin.forward = copy.deepcopy(own.wrapper, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore, tuple(_state_of(self))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        own = _State(*optimized_models.optimized_module(saved))
        _become(self, own.model, own.owner())


_NO_STAND_IN = (OptimizedModule, torch.jit.ScriptModule, torch.fx.GraphModule)

# Dynamo may look into it, but must not trace it as a frame of its own, which would never end.
torch_internals.hide_from_dynamo(OptimizedModule.__getattribute__)


class _State(NamedTuple):
    """What a copy or a pickle takes along. It has no program: a trace needs the model's Python."""

    model: nn.Module
    options: tuple[Any, ...]
    tuned_plans: list[TunedPlan]
    is_private: bool  # what nothing else held before, nothing else in the pickle holds
    wrapper: Callable[..., Any] | None = None
    precisions: dict[str, Any] | None = None

    def owner(self) -> Owner:
        plans = [KnownPlan(tuned_plan, None) for tuned_plan in self.tuned_plans]
        name = type(self.model).__name__
        options, precisions = Options(*self.options), Precisions.from_data(self.precisions)
        return Owner(name, options, self.is_private, plans=plans, precisions=precisions)


def _state_of(module: OptimizedModule) -> _State:
    model, owner = runner_of(module).model, runner_of(module).owner
    tuned_plans = [known.tuned_plan for known in owner.plans]
    rest = owner.is_private, wrapper_of(module), owner.precisions.as_data()
    return _State(model, tuple(owner.options), tuned_plans, *rest)


def _restore(*fields: Any) -> OptimizedModule:
    """Pickles name this function."""
    own = _State(*fields)
    module = stand_in_for(own.model, own.owner())
    module.forward = own.wrapper
    return module


def stand_in_for(model: nn.Module, owner: Owner) -> OptimizedModule:
    module = object.__new__(OptimizedModule)
    _become(module, model, owner)
    return module


def runner_of(module: OptimizedModule) -> ModelRunner:
    return object.__getattribute__(module, "_megapick_runner")


def wrapper_of(module: OptimizedModule) -> Callable[..., Any] | None:
    """What has been assigned to its `forward`."""
    return object.__getattribute__(module, "_megapick_wrapper")


def _exposed_model(module: OptimizedModule) -> nn.Module:
    runner_of(module).owner.hand_out("its plain model")
    return runner_of(module).model


def call_method(
    module: OptimizedModule, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """A library's, of the model's class."""
    return _as_method_call(function)(module, *args, **kwargs)


def _as_method_call(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(module: OptimizedModule, *args: Any, **kwargs: Any) -> Any:
        owner = runner_of(module).owner
        if owner.method_call or torch.compiler.is_compiling():
            return function(module, *args, **kwargs)
        callback = users_code_in((args, kwargs), function)
        if wrapper_of(module) or torch_internals.has_forward_hooks(runner_of(module).model):
            callback = "a hook"
        if library_of(type(runner_of(module).model)) != library_of(function):
            callback = "a subclass's methods"
        call = MethodCall(owner.now(), callback and f"it runs {callback}")
        with owner.calling_method(function.__name__, call):
            result = function(module, *args, **kwargs)
        return _without_stand_in(owner, result)

    return method


def _handed_out(runner: ModelRunner, name: str, value: Any) -> Any:
    """Inside a method, a child has a stand-in too, so that an encoder runs its own programs."""
    owner = runner.owner
    if (call := owner.method_call) is None:
        if owner.is_private and snapshot.holds_any(value):
            owner.expose()
        return value
    if isinstance(value, nn.Module) and not isinstance(value, _NO_STAND_IN):
        if (part := owner.parts.get(id(value))) is None:
            part = owner.parts[id(value)] = stand_in_for(value, owner)
        runner.parts[name] = runner_of(part), part
        return part
    if id(value) not in call.seen:
        if snapshot.holds_any(value):
            owner.hand_out(name)
        call.seen[id(value)] = value
    return value


def _without_stand_in(owner: Owner, value: Any) -> Any:
    is_part = isinstance(value, OptimizedModule) and any(value is p for p in owner.parts.values())
    return _exposed_model(value) if is_part else value


def _become(module: OptimizedModule, model: nn.Module, owner: Owner) -> None:
    runner = ModelRunner(model, owner)
    for name, value in {
        "__class__": _class_for(type(model)),
        "__dict__": vars(model),
        "_megapick_runner": runner,
        "_megapick_forward": _forward_of(runner),
        "_megapick_wrapper": None,
    }.items():
        object.__setattr__(module, name, value)


def _class_for(kind: type) -> type:
    known = state.process[_CLASSES]
    if (made := known.get(id(kind))) is None:
        names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
        # As when a `Sequential` is sliced: `type(self)(...)` makes a plain model.
        names["__new__"] = lambda _, *args, **kwargs: kind(*args, **kwargs)
        made = known[id(kind)] = type(kind)(kind.__name__, (OptimizedModule, kind), names)
    return made


def _forward_of(runner: ModelRunner) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch_internals.WHY_UNSUPPORTED or torch_internals.is_tracing_for_compiler():
            return runner.model.forward(*args, **kwargs)
        return runner(Call(runner.signature.normalised(args, kwargs)))

    functools.update_wrapper(forward, runner.model.forward, updated=())
    # The signature in the place of `__wrapped__`, which would lead to the weights.
    del vars(forward)["__wrapped__"]
    vars(forward)["__signature__"] = runner.signature.python
    return forward
