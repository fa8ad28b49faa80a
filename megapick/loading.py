"""`load`, and the module that it returns. Neither needs Dynamo, a store or a compiler."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from megapick.core.problem import TensorSpec
from megapick.core.trial import Limits
from megapick.errors import FileError, OutsideGuardsError, reraise_if_fatal, summarise, warn_once
from megapick.graph import ir
from megapick.graph.artifact import interface
from megapick.graph.artifact.container import Reader
from megapick.graph.artifact.reading import Decoder, FromFile, entry_of
from megapick.graph.artifact.writing import instruction_set
from megapick.graph.execution.program import Program
from megapick.runtime import layouts, registry, torch_internals
from megapick.runtime.devices import DEVICES
from megapick.store.fields import FieldError, part, text, typed, whole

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
        header, self.training = file.header, False
        self._path, self._name = file.path, part(header, "name", text)
        self._names = part(header, "parameters", lambda names: list(map(text, typed(names, list))))
        self._defaults = part(header, "defaults", lambda values: typed(values, dict))
        decoder, machine = Decoder(file), DEVICES[_CPU]
        assert machine is not None
        limits = part(header, "limits", _limits)
        made_for = part(header, "instruction_set", text)
        versions = {source.name: source for source in registry.all_sources()}
        kernels = part(header, "kernels", lambda known: typed(known, dict))
        is_same = made_for == instruction_set()
        is_current = all(n in versions and versions[n].version == v for n, v in kernels.items())
        if not (is_same and is_current):
            why = (
                "other versions of the kernels"
                if is_same
                else f"{made_for}, and this is {instruction_set()}"
            )
            advice = "save it on such a machine to start sooner, and to share its memory"
            warn_once(
                ("repack", file.path),
                f"{file.path} is packed again: it was saved for {why}; {advice}",
            )

        def decisions() -> FromFile:
            is_same_machine = header.get("fingerprint") == machine.fingerprint()
            return FromFile(file, limits, is_same_machine, is_same and is_current)

        programs = part(header, "programs", lambda programs: typed(programs, list))
        self._entries = [_Entry(data, decoder, decisions) for data in programs]
        if not self._entries:
            raise ValueError("it has no program")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        names = [*self._names, *(f"args[{i}]" for i in range(len(self._names), len(args)))]
        if twice := kwargs.keys() & names[: len(args)]:
            raise TypeError(f"{self._name} got multiple values for the argument {min(twice)!r}")
        with (
            torch_internals.function_modes_suspended(),
            torch_internals.unrouted(),
            torch_internals.autocast_disabled(),
        ):
            given = self._defaults | dict(zip(names, args, strict=False)) | kwargs
            entry, tensors, inputs = self.program_for(given)
            try:
                return entry.answer(inputs, tensors)
            except Exception as error:
                reraise_if_fatal(error)
                # Zero is a valid index. So if zeros fail too, the values are not to blame.
                with _blaming(self._path, "cannot run this call, and may be damaged"):
                    zeros = [torch.zeros_like(x) if torch.is_tensor(x) else x for x in inputs]
                    entry.answer(zeros, tensors)
                raise

    def program_for(self, given: dict[str, Any]) -> tuple["_Entry", dict[int, Any], list[Any]]:
        """With the call's tensors, and the program's inputs."""
        refusals = []
        for entry in self._entries:
            try:
                with _blaming(self._path):
                    tensors, inputs = entry.accept(given)
                    assert entry.program
                return entry, tensors, inputs
            except OutsideGuardsError as error:
                refusals.append(str(error))
        why = "; or ".join(dict.fromkeys(refusals))
        raise OutsideGuardsError(f"{self._name} was not saved for this call: {why}")

    def extra_repr(self) -> str:
        return f"{self._name}, from {self._path}"

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self._path,)


def _limits(data: Any) -> Limits:
    flags = ("reproducible", "allow_transforms", "batch_invariant", "keep_nans")
    return Limits(
        **{name: part(data, name, lambda flag: typed(flag, bool)) for name in flags},  # type: ignore[arg-type]
        workspace_limit=part(
            data, "workspace_limit", lambda n: n if n is None else whole(0, 1 << 62)(n)
        ),
        deny=part(data, "deny", lambda names: tuple(map(text, names))),
        op_compile=False,
    )


class _Entry:
    """A program, with the call that it answers. Its nodes are read when it is first needed."""

    def __init__(self, data: Any, decoder: Decoder, decisions: Callable[[], FromFile]) -> None:
        self._data, self._decoder, self._decisions = data, decoder, decisions
        self._symbols = decoder.symbols(data)
        self._arguments = part(data, "arguments", lambda tree: typed(tree, dict))
        self._tensors = part(data, "tensors", lambda values: list(map(decoder.value, values)))
        self._inputs = part(data, "inputs", lambda inputs: list(map(self._input, inputs)))
        self._build_result = part(
            data, "result", lambda tree: interface.builder_of(tree, self._result)
        )

    def _input(self, data: Any) -> tuple[str, Any]:
        ((kind, own),) = typed(data, dict).items()
        if kind == "argument":
            entry_of(self._tensors, own)
            return kind, own
        return "constant", self._decoder.tensor(own) if kind == "constant" else whole(
            -(1 << 62), 1 << 62
        )(own)

    def _result(self, data: Any) -> Callable[[Any], Any]:
        is_argument, place = typed(data[0], bool), whole(0)(data[1])
        return lambda both: both[1][place][0] if is_argument else both[0][place]

    @cached_property
    def program(self) -> Program:
        return self._decoder.program(self._data, self._decisions())

    def answer(self, inputs: list[Any], tensors: dict[int, Any]) -> Any:
        with torch.no_grad():
            return self._build_result((self.program(inputs), tensors))

    def accept(self, given: dict[str, Any]) -> tuple[dict[int, Any], list[Any]]:
        """The call's tensors with their names, and the program's inputs."""
        tensors: dict[int, tuple[Any, str]] = {}
        interface.match(self._arguments, given, "", tensors)
        used = {own for kind, own in self._inputs if kind == "argument"}
        for number, (tensor, name) in tensors.items():
            _check(tensor, name, entry_of(self._tensors, number), is_fixed=number not in used)
        inputs, names = [], []
        for kind, own in self._inputs:
            input, name = tensors[own] if kind == "argument" else (own, "a constant")
            if kind == "argument":
                order = self._tensors[own].spec.order
                input = layouts.laid_out(input.detach(), TensorSpec.in_order(input.shape, order))
            inputs.append(input)
            names.append(name)
        self._symbols.checked_at(inputs, names)
        return tensors, inputs


def _check(tensor: torch.Tensor, name: str, saved: ir.Value, is_fixed: bool) -> None:
    """`is_fixed`: the program does not read it, but the model's Python may have read its shape."""
    if torch_internals.why_not_plain(tensor) or not tensor.is_cpu:
        why = torch_internals.why_not_plain(tensor) or f"it is on {tensor.device}"
        raise OutsideGuardsError(f"{name} must be a plain tensor on the CPU, and {why}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise OutsideGuardsError(f"{name} needs a gradient, which a program does not record")
    if (tensor.dtype, tensor.dim()) != (saved.dtype, len(saved.sizes)):
        own, wanted = (
            f"{tensor.dtype} with {tensor.dim()}",
            f"{saved.dtype} with {len(saved.sizes)}",
        )
        raise OutsideGuardsError(f"{name} is {own} axes, and must be {wanted}")
    if is_fixed and tensor.shape != saved.spec.shape:
        raise OutsideGuardsError(
            f"{name} has the shape {tuple(tensor.shape)}, and must have {saved.spec.shape}"
        )
