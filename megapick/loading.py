"""`load`, and the module that it returns. Neither needs Dynamo, a store or a compiler."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from megapick.core.caching import cached_property
from megapick.core.problem import TensorSpec
from megapick.core.trial import Limits
from megapick.errors import FileError, OutsideGuardsError, reraise_if_fatal, summarise, warn_once
from megapick.graph import ir
from megapick.graph.artifact import interface
from megapick.graph.artifact.container import Reader
from megapick.graph.artifact.parsers import as_bool, as_dict, as_list, each, entry_of
from megapick.graph.artifact.reading import Decoder, FromFile
from megapick.graph.artifact.writing import instruction_set
from megapick.graph.execution.program import Program
from megapick.runtime import layouts, registry, torch_internals
from megapick.runtime.devices import DEVICES
from megapick.store.fields import FieldError, part, text, whole

_CPU = torch.device("cpu")


def load(path: str | os.PathLike[str]) -> "LoadedModule":
    """Open what `save` wrote, as a module for inference on the CPU.

    The file holds no code. Its weights are mapped, so processes that load it share their memory.
    Raises `FileError` if it is damaged.
    """
    if torch_internals.WHY_UNSUPPORTED:
        raise FileError(f"{path} cannot be run, since {torch_internals.WHY_UNSUPPORTED}")
    with _blaming(Path(path)):
        return LoadedModule(Reader(Path(path).absolute()))


@contextlib.contextmanager
def _blaming(path: Path, verdict: str = "is damaged") -> Iterator[None]:
    """Turns an unforeseen error into a `FileError`."""
    try:
        yield
    except Exception as error:
        reraise_if_fatal(error)
        if isinstance(error, FileError | OutsideGuardsError | OSError):
            raise
        why = str(error) if isinstance(error, FieldError) else summarise(error)
        raise FileError(f"{path} {verdict}: {why}") from error


class LoadedModule(nn.Module):
    """What `load` returns. It takes the arguments that the model was called with before `save`.

    It serves every size within their guards, and raises `OutsideGuardsError` for any other call.
    """

    def __init__(self, file: Reader) -> None:
        super().__init__()
        self.training = False
        header = file.header
        self._file, self._path = file, file.path
        self._name = part(header, "name", text)
        self._names = part(header, "parameters", _parameter_names)
        self._defaults = part(header, "defaults", as_dict)
        decoder = Decoder(file)
        limits = part(header, "limits", _limits)
        if why := _why_packed_again(header):
            advice = "save it on such a machine to start sooner, and to share its memory"
            message = f"{file.path} is packed again: it was saved for {why}; {advice}"
            warn_once(("repack", file.path), message)
        new_decisions = partial(_decisions, file, limits, uses_packed=not why)
        programs = part(header, "programs", as_list)
        self._entries = [_Entry(data, decoder, new_decisions) for data in programs]
        if not self._entries:
            raise ValueError("it has no program")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if twice := kwargs.keys() & interface.names_for(args, self._names):
            raise TypeError(f"{self._name} got multiple values for the argument {min(twice)!r}")
        autocast = interface.autocast_dtype()
        with (
            torch_internals.function_modes_suspended(),
            torch_internals.unrouted(),
            torch_internals.autocast_disabled(),
        ):
            given = interface.by_name(self._names, self._defaults, args, kwargs)
            entry, arguments, inputs = self._match(given, autocast)
            try:
                return entry.answer(inputs, arguments)
            except Exception as error:
                reraise_if_fatal(error)
                # Zero is a valid index. So if zeros fail too, the values are not to blame.
                with _blaming(self._path, "cannot run this call, and may be damaged"):
                    zeros = [torch.zeros_like(x) if torch.is_tensor(x) else x for x in inputs]
                    entry.answer(zeros, arguments)
                raise

    def program_for(self, given: dict[str, Any], autocast: str) -> Program:
        """The one that would answer a call with these arguments, which are all named."""
        entry, _, _ = self._match(given, autocast)
        return entry.program

    def _match(
        self, given: dict[str, Any], autocast: str
    ) -> tuple["_Entry", interface.Arguments, list[Any]]:
        """The first entry that accepts the call, the call's tensors, and the program's inputs."""
        refusals = []
        for entry in self._entries:
            try:
                with _blaming(self._path):
                    arguments, inputs = entry.accept(given, autocast)
                    _ = entry.program  # read here, where an error is the file's fault
                return entry, arguments, inputs
            except OutsideGuardsError as error:
                refusals.append(str(error))
        why = "; or ".join(dict.fromkeys(refusals))
        raise OutsideGuardsError(f"{self._name} was not saved for this call: {why}")

    def extra_repr(self) -> str:
        return f"{self._name}, from {self._path}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_again, (self._path, self._file.digest)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LoadedModule":
        return LoadedModule(self._file)


def _load_again(path: Path, digest: bytes) -> LoadedModule:
    loaded = load(path)
    if loaded._file.digest != digest:
        raise FileError(f"{path} has been replaced since the pickled module was loaded from it")
    return loaded


def _parameter_names(data: Any) -> list[str]:
    return [text(name) for name in as_list(data)]


def _limits(data: Any) -> Limits:
    return Limits(
        reproducible=part(data, "reproducible", as_bool),
        allow_transforms=part(data, "allow_transforms", as_bool),
        batch_invariant=part(data, "batch_invariant", as_bool),
        keep_nans=part(data, "keep_nans", as_bool),
        workspace_limit=part(data, "workspace_limit", _workspace_limit),
        deny=part(data, "deny", each(text)),
        op_compile=False,
    )


def _workspace_limit(data: Any) -> int | None:
    return None if data is None else whole(0, 1 << 62)(data)


def _why_packed_again(header: dict[str, Any]) -> str | None:
    """What the file's packed weights were made for, unless this process can use them."""
    made_for = part(header, "instruction_set", text)
    versions = part(header, "kernels", as_dict)
    if made_for != instruction_set():
        return f"{made_for}, and this is {instruction_set()}"
    sources = {source.name: source for source in registry.all_sources()}
    for name, version in versions.items():
        if name not in sources or sources[name].version != version:
            return "other versions of the kernels"
    return None


def _decisions(file: Reader, limits: Limits, uses_packed: bool) -> FromFile:
    machine = DEVICES[_CPU]
    assert machine is not None
    is_same_machine = file.header.get("fingerprint") == machine.fingerprint()
    return FromFile(file, limits, is_same_machine, uses_packed)


class _Input(NamedTuple):
    """One of a program's: a tensor of the call, or else a constant."""

    argument: int | None = None  # the tensor's number
    constant: torch.Tensor | int | None = None


class _Entry:
    """A program, with the call that it answers. Its nodes are read when it is first needed."""

    def __init__(self, data: Any, decoder: Decoder, new_decisions: Callable[[], FromFile]) -> None:
        self._data, self._decoder, self._new_decisions = data, decoder, new_decisions
        self._symbols = decoder.symbols(data)
        self._tree = part(data, "arguments", as_dict)
        self._autocast = part(data, "autocast", text)
        self._reads_strides = part(data, "reads_strides", as_bool)
        self._values: tuple[Any, ...] = part(data, "tensors", each(decoder.value))
        self._inputs = part(data, "inputs", each(self._parse_input))
        self._build_result = part(data, "result", interface.builder_of)

    def _parse_input(self, data: Any) -> _Input:
        ((kind, content),) = as_dict(data).items()
        if kind == "argument":
            entry_of(self._values, content)  # raises if there is none
            return _Input(argument=content)
        if kind == "constant":
            return _Input(constant=self._decoder.tensor(content))
        return _Input(constant=whole(-(1 << 62), 1 << 62)(content))

    @cached_property
    def program(self) -> Program:
        return self._decoder.program(self._data, self._new_decisions())

    def answer(self, inputs: list[Any], arguments: interface.Arguments) -> Any:
        with torch.no_grad():
            return self._build_result(self.program(inputs), arguments)

    def accept(self, given: dict[str, Any], autocast: str) -> tuple[interface.Arguments, list[Any]]:
        """The call's tensors, and the program's inputs. Raises for a call outside its guards."""
        if autocast != self._autocast:
            raise OutsideGuardsError(f"autocast is {autocast}, and must be {self._autocast}")
        arguments: interface.Arguments = {}
        interface.match(self._tree, given, "", arguments)
        used = {input.argument for input in self._inputs if input.argument is not None}
        for number, (tensor, name) in arguments.items():
            _check(tensor, name, entry_of(self._values, number), is_fixed=number not in used)
        inputs, names = [], []
        for input in self._inputs:
            if input.argument is None:
                inputs.append(input.constant)
                names.append("a constant")
            else:
                tensor, name = arguments[input.argument]
                order = self._values[input.argument].spec.order
                spec = TensorSpec.in_order(tensor.shape, order)
                if self._reads_strides and not spec.has_strides(tensor.stride()):
                    why = "since the model's Python reads them"
                    raise OutsideGuardsError(f"{name} must have the strides {spec.strides}, {why}")
                inputs.append(layouts.laid_out(tensor.detach(), spec))
                names.append(name)
        self._symbols.checked_at(inputs, names)
        return arguments, inputs


def _check(tensor: torch.Tensor, name: str, saved: ir.Value, is_fixed: bool) -> None:
    """`is_fixed`: the program does not read it, but the model's Python may have read its shape."""
    why = torch_internals.why_not_plain(tensor)
    if why or not tensor.is_cpu:
        why = why or f"it is on {tensor.device}"
        raise OutsideGuardsError(f"{name} must be a plain tensor on the CPU, and {why}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise OutsideGuardsError(f"{name} needs a gradient, which a program does not record")
    if (tensor.dtype, tensor.dim()) != (saved.dtype, len(saved.sizes)):
        given = f"{tensor.dtype} with {tensor.dim()} axes"
        wanted = f"{saved.dtype} with {len(saved.sizes)}"
        raise OutsideGuardsError(f"{name} is {given}, and must be {wanted}")
    if is_fixed and tensor.shape != saved.spec.shape:
        raise OutsideGuardsError(
            f"{name} has the shape {tuple(tensor.shape)}, and must have {saved.spec.shape}"
        )
