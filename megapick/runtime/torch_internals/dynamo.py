"""Dynamo's private names: running a function under it, and reading what it has traced.

It takes a second to import, so only a trace imports this module.
"""

import builtins
import contextlib
import functools
import itertools
import math
import operator
import os
import re
import threading
import time
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import sympy
import torch

from megapick import errors
from megapick.errors import suppress
from megapick.runtime.torch_internals import guards, isolation

_MISSING: Exception | None = None  # in a later torch. Then no `Tracer` can be made.
try:
    from torch._C._dynamo import eval_frame
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo import config, convert_frame, exc, utils
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.hooks import Hooks
    from torch._dynamo.source import TensorPropertySource
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.types import ConvertFrameReturn
    from torch._dynamo.variables import (
        ConstantVariable,
        TensorVariable,
        TorchInGraphFunctionVariable,
        misc,
        user_defined,
    )
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.fx._lazy_graph_module import _LazyGraphModule
    from torch.fx.experimental import _config as shapes_config
    from torch.fx.experimental.sym_node import SymNode

    _lock = convert_frame.compile_lock
    # torch 2.11 has no regions.
    _set_region = getattr(eval_frame, "set_eval_frame_isolate_recompiles_id", lambda _: 0)
except (ImportError, AttributeError) as error:
    _MISSING = error

_C: Any = torch._C
_TORCHS_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(errors.__file__) + os.sep
_RECURRENT = (torch.rnn_tanh, torch.rnn_relu, torch.gru, torch.lstm)
_regions = itertools.count(1 << 20)  # apart from those of `torch.compile`

# Arithmetic on sizes can grow exponentially with a model's depth, as for "same" padding.
_MOST_TERMS, _MOST_SECONDS_FOR_AN_OPERATOR = 300, 3.0

# A child would inherit the lock, and the patches, of a trace that never ends there.
if hasattr(os, "register_at_fork") and not _MISSING:
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class SizesExplode(BaseException):
    """Not an `Exception`, which Dynamo would take for a graph break."""


@dataclass
class Trace:
    """What is asked of the trace of one frame, and what comes of it."""

    is_whole: bool  # then a graph break is an error, and so is a question that it cannot answer
    is_symbolic: bool  # or else only the axes that are marked are
    hides_grad_mode: bool = False  # the caller has gradients on, and the trace has not
    seal: guards.Seal | None = None  # of the model, which is the function's first argument
    asks_for_grad_mode: bool = False
    reads_strides: bool = False  # in Python, as `is_contiguous` does
    causes: list[str] = field(default_factory=list)  # why the earlier traces did not serve


Attempt = Callable[[Trace], None]  # traces the frame, or raises
Backend = Callable[[Any, list[Any]], Callable[..., Any]]


class Tracer:
    """Runs a function under Dynamo, with a cache of its own.

    `on_frame` is given each frame that has no trace yet, and decides whether to attempt one.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        backend: Backend,
        on_frame: Callable[[types.CodeType, Attempt], None],
    ) -> None:
        if _MISSING:
            raise _MISSING
        # The cache belongs to the code object, and the traces' functions to its globals.
        self.code = function.__code__.replace()
        self._function = types.FunctionType(
            self.code, {"__name__": __name__, "__builtins__": builtins}
        )
        self._on_frame, self._region = on_frame, next(_regions)
        self._convert = convert_frame.convert_frame(backend, Hooks())
        self._filter = convert_frame.catch_errors_wrapper(self._attempt, Hooks())
        self._torchdynamo_orig_backend = backend  # by which a cached trace is known for this one's
        torch._dynamo.eval_frame.TorchPatcher.patch()

    def run(self, *arguments: Any) -> Any:
        before, region = eval_frame.set_eval_frame(None), _set_region(self._region)
        try:
            eval_frame.set_eval_frame(self)  # type: ignore[arg-type]
            return self._function(*arguments)
        finally:
            eval_frame.set_eval_frame(None)
            _set_region(region)
            eval_frame.set_eval_frame(before)

    def __call__(self, *frame_and_cache: Any) -> Any:
        return self._filter(*frame_and_cache)

    def _attempt(self, frame: Any, *cache: Any, **options: Any) -> Any:
        results = [ConvertFrameReturn(apply_to_code=False)]

        def attempt(trace: Trace) -> None:
            with isolation.contained(), _configured(trace):
                results.append(self._convert(frame, *cache, **options))
            if trace.seal and (guarded := results[-1].guarded_code):
                model = f"L[{frame.f_code.co_varnames[0]!r}]"
                guards.spare_while_sealed(guarded.guard_manager, model, trace.seal)

        self._on_frame(frame.f_code, attempt)
        if results[1:]:
            isolation.keep_pythons_generator()
        return results[-1]


@contextlib.contextmanager
def _configured(trace: Trace) -> Iterator[None]:
    settings = {
        "assume_static_by_default": not trace.is_symbolic,
        "automatic_dynamic_shapes": False,
        "specialize_float": True,  # so that an epsilon or a scale can be folded
        "capture_scalar_outputs": False,
        "capture_dynamic_output_shape_ops": False,
        "skip_nnmodule_hook_guards": False,
        # A write to `.data`, or `module.to`, leaves the dict that holds a tensor as it was.
        "skip_tensor_guards_with_matching_dict_tags": False,
        "suppress_errors": False,
        "error_on_recompile": False,
        "allow_rnn": True,
        "record_runtime_overhead": False,
    }
    if hasattr(config, "invalidate_compile_context_weakrefs"):  # not in 2.11
        settings["invalidate_compile_context_weakrefs"] = True  # they would stop `swap_tensors`
    explain = vars(convert_frame)["get_and_maybe_log_recompilation_reasons"]

    def noting(*args: Any, **kwargs: Any) -> list[str]:
        causes = explain(*args, **kwargs)
        trace.causes += [re.sub(r"^\S+: |\s+#.*", "", c.partition("\n")[0]) for c in causes]
        return causes

    before = utils._get_error_on_graph_break()
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(settings))
        stack.enter_context(shapes_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        for owner, name, value in (
            (convert_frame, "get_and_maybe_log_recompilation_reasons", noting),
            # The caller keeps count, since Dynamo would count other models of the same class.
            (convert_frame, "exceeds_recompile_limit", lambda *_: (False, "")),
            (TorchInGraphFunctionVariable, "call_function", _answering(trace)),
            (TensorVariable, "call_method", _noting_strides(trace)),
            (user_defined, "call_random_fn", _break_at_a_draw),
            (misc, "call_random_fn", _break_at_a_draw),
            (torch._meta_registrations, "div_rtn", operator.floordiv),  # 2.11's guards on parity
            (TensorPropertySource, "reconstruct", _read_property),
            (SymNode, "__init__", _bounded(SymNode.__init__)),
            (_C, "_select_conv_backend", functools.partial(_unguarded, _C._select_conv_backend)),
        ):
            stack.enter_context(patch.object(owner, name, value))
        stack.callback(utils._set_error_on_graph_break, before)
        utils._set_error_on_graph_break(trace.is_whole)
        yield


def _answering(trace: Trace) -> Callable[..., Any]:
    call_function = TorchInGraphFunctionVariable.call_function

    def answer(variable: Any, frame: Any, *args: Any) -> Any:
        file = frame.f_code.co_filename
        if any(variable.value is layer for layer in _RECURRENT) and not _is_one_step(args[0]):
            raise exc.Unsupported("it runs a recurrent layer over a sequence")
        if file.startswith(_TORCHS_FOLDER):
            # Otherwise `nn.TransformerEncoder` would leave other numbers in the padding than eager.
            if variable.value is torch.compiler.is_compiling and file.endswith("transformer.py"):
                return ConstantVariable.create(False)
        elif trace.is_whole and not file.startswith(_OWN_FOLDER):
            trace.asks_for_grad_mode |= variable.value is torch.is_grad_enabled
            is_misled = trace.asks_for_grad_mode and trace.hides_grad_mode
            if is_misled or variable.value is torch.get_num_threads:
                raise exc.Unsupported(f"it calls torch.{variable.value.__name__}")
        return call_function(variable, frame, *args)

    return answer


def _is_one_step(arguments: Any) -> bool:
    """Dynamo would unroll a sequence, and so need a trace for each length."""
    if len(arguments) != 9 or not isinstance(arguments[3], ConstantVariable):
        return False  # it is packed
    length = example_of(arguments[0].as_proxy().node).shape[int(arguments[8].as_python_constant())]
    return type(length) is int and length == 1


def _noting_strides(trace: Trace) -> Callable[..., Any]:
    call_method = TensorVariable.call_method

    def note(tensor: Any, frame: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        trace.reads_strides |= name in ("stride", "is_contiguous", "dim_order")
        return call_method(tensor, frame, name, *args, **kwargs)

    return note


def _read_property(source: Any, codegen: Any) -> None:
    """As ``x.size(2)``. Dynamo's own code makes three calls in Python for each open size."""
    axes = [] if source.idx is None else [codegen.create_load_const(source.idx)]
    codegen(source.base)
    codegen.load_method(source.prop.method_name())
    codegen.extend_output(axes)
    codegen.call_method(len(axes))


def _break_at_a_draw(*_: Any) -> None:
    """Dynamo would freeze a `random.Random`, and draw before a graph that may yet decline."""
    raise exc.Unsupported("it draws Python's random numbers")


def _bounded(initialise: Callable[..., None]) -> Callable[..., None]:
    thread, nodes, deadline = threading.get_ident(), -1, math.inf

    @functools.cache
    def count_terms(expression: Any) -> int:
        return 1 + sum(map(count_terms, getattr(expression, "args", ())))

    def initialise_or_stop(node: Any, expression: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal nodes, deadline
        initialise(node, expression, *args, **kwargs)
        if threading.get_ident() != thread or not getattr(expression, "args", ()):
            return
        with contextlib.suppress(AttributeError):  # outside a frame
            output = InstructionTranslator.current_tx().output
            if len(output.graph.nodes) != nodes or output.should_exit:
                nodes = len(output.graph.nodes)
                deadline = time.thread_time() + _MOST_SECONDS_FOR_AN_OPERATOR
            if time.thread_time() > deadline or count_terms(expression) > _MOST_TERMS:
                raise SizesExplode

    return initialise_or_stop


def _unguarded(select: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """A fake convolution asks which back end torch would take, only to tell its output's layout.

    The sizes at which that changes, such as a batch of 16, would all become guards.
    """
    mode = getattr(input, "fake_mode", None)
    if mode is None or mode.shape_env is None:
        return select(input, *args, **kwargs)
    # There the operands are on no device, which leaves the guards of its checks of shapes.
    with torch._subclasses.fake_tensor.in_kernel_invocation_manager(mode):
        select(input, *args, **kwargs)
    with mode.shape_env.suppress_guards():
        return select(input, *args, **kwargs)


def why_failed(error: BaseException) -> str:
    """One line, with the place in the user's code."""
    error = getattr(error, "inner_exception", error)  # of a back end
    stack = getattr(error, "real_stack", None) or ()
    frames = [frame for frame in stack if not frame.filename.startswith(_OWN_FOLDER)]
    place = f", at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return str(error).strip().partition("\n")[0][:200] + place


# For a back end, while Dynamo waits for it


def drop_guard_on_global_state() -> None:
    """It covers the thread count. The caller tells the other states apart itself."""
    own = InstructionTranslator.current_tx().output.guards.inner
    for guard in [guard for guard in own if guard.create_fn is GuardBuilder.GLOBAL_STATE]:
        own.discard(guard)


def first_argument() -> Any:
    frame = InstructionTranslator.current_tx().output.root_tx
    return frame.f_locals[frame.f_code.co_varnames[0]]


def side_effects() -> list[str]:
    """What the trace changes of the objects that were there before it, by Dynamo's names."""
    output = InstructionTranslator.current_tx().output
    effects, names = output.side_effects, []
    for variable in effects._get_modified_vars():
        if isinstance(variable.mutation_type, ValueMutationExisting):
            names.append(_name_of(variable))
        elif isinstance(variable.mutation_type, AttributeMutationExisting):
            stores = effects.store_attr_mutations.get(variable, {"": None})
            owner = getattr(variable, "value", None)
            changed = (key for key, value in stores.items() if not _is_as_before(owner, key, value))
            names += [f"{_name_of(variable)}.{key}" for key in changed]
    return names


def _name_of(variable: Any) -> str:
    with suppress(AttributeError, NotImplementedError):
        return variable.source.name
    return "an object"


def _is_as_before(owner: object, name: str, stored: Any) -> bool:
    """Libraries set a context variable around a call, and then set it back."""
    is_constant = isinstance(stored, ConstantVariable)
    return is_constant and getattr(owner, name, ...) is stored.value


def finish(module: torch.fx.GraphModule) -> None:
    """Generate its code. A lazy one does at its first call, which then prints any traceback."""
    _LazyGraphModule.force_recompile(module)


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def set_example(node: torch.fx.Node, example: Any) -> None:
    node.meta["example_value"] = example


def source_of(placeholder: torch.fx.Node) -> str:
    source = placeholder.meta["grapharg"].source
    return source.name if source else placeholder.name


def module_path_of(node: torch.fx.Node) -> str:
    path, _ = list(node.meta.get("nn_module_stack", {}).values() or [("", "")])[-1]
    return path


def is_weight(placeholder: torch.fx.Node, example: Any) -> bool:
    """Whether a module holds it, and its sizes are fixed."""
    source, fake = placeholder.meta["grapharg"].source, example_of(placeholder)
    is_held = isinstance(example, torch.nn.Parameter) or hasattr(
        example, "_dynamo_static_input_type"
    )
    is_held |= bool(source and source.guard_source.is_unspecialized_nn_module())
    is_number = placeholder.meta["grapharg"].pass_arg_as_tensor
    return is_held and not is_number and not fake._has_symbolic_sizes_strides


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


@contextlib.contextmanager
def lowering(fake_mode: Any) -> Iterator[None]:
    """Below autograd, a dispatch mode is shown operators before they are decomposed."""
    keys = _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality)
    keys |= _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    allows_real = patch.object(fake_mode, "allow_non_fake_inputs", True)
    with _C._ExcludeDispatchKeyGuard(keys), allows_real, fake_mode, enable_python_dispatcher():
        yield


@contextlib.contextmanager
def as_in_a_trace() -> Iterator[None]:
    """Inside a dispatch mode, where autocast is done with."""
    with _C._DisableAutocast(), enable_python_dispatcher():
        yield


def conditions(shape_env: Any, symbols: set[Any]) -> Iterator[Any]:
    """What the trace took for granted of these symbols. Any others are taken at their values."""
    values = shape_env.backed_var_to_val
    symbols_in_order = sorted(symbols, key=str)
    assumed = [shape_env.replace(guard.expr) for guard in shape_env.guards]
    for condition in assumed + [sympy.Eq(s, shape_env.replace(s)) for s in symbols_in_order]:
        if condition.free_symbols & symbols:
            yield condition.xreplace({s: values[s] for s in condition.free_symbols - symbols})
    for symbol in symbols_in_order:
        bounds = shape_env.var_to_range[symbol]
        for relation, bound in (sympy.Ge, bounds.lower), (sympy.Le, bounds.upper):
            if bound.is_Integer:
                yield relation(symbol, bound, evaluate=False)


@contextlib.contextmanager
def batch_marked(arguments: Any) -> Iterator[None]:
    """Each tensor's first axis may change. The marks are attributes, and come off again."""
    tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(x)]
    before = [dict(vars(tensor)) for tensor in tensors]
    try:
        for tensor in tensors:
            if tensor.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        yield
    finally:
        for tensor, attributes in zip(tensors, before, strict=True):
            tensor.__dict__ = attributes


def mark_axes(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
    """Those that may change, as `torch.export` is told them. Raises if they do not fit the call."""
    from torch.export import dynamic_shapes as export

    def mark(path: Any, tensor: Any, axes: Any) -> None:
        for axis, dim in axes.items() if isinstance(axes, dict) else enumerate(axes or ()):
            if not (dim is None or isinstance(dim, int) or dim == export.Dim.STATIC):
                torch._dynamo.maybe_mark_dynamic(tensor, range(tensor.dim())[axis])

    with suppress(AttributeError):  # a collection, by tensors
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    given: Any = export._combine_args(model, args, kwargs)
    export._check_dynamic_shapes(given, dynamic_shapes)
    if not isinstance(dynamic_shapes, dict):
        given = type(dynamic_shapes)(given.values())
    export._tree_map_with_path(mark, given, dynamic_shapes, tree_name="inputs")
