"""`save`: an optimized model's programs, as a file that needs none of its Python."""

import inspect
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megapick import loading
from megapick.core import state
from megapick.errors import OutsideGuardsError, suppress
from megapick.graph import ir
from megapick.graph.artifact import interface
from megapick.graph.artifact.container import Writer
from megapick.graph.artifact.interface import CannotSave
from megapick.graph.artifact.writing import Encoder, instruction_set
from megapick.graph.planning.selecting import Selecting
from megapick.optimization import snapshot
from megapick.optimization.calls import Arguments, Call, Purpose
from megapick.optimization.drop_in import OptimizedModule, runner_of, wrapper_of
from megapick.optimization.owner import Declined
from megapick.optimization.runner import ModelRunner
from megapick.optimization.tracing import Traced
from megapick.optimization.variant import undisturbed
from megapick.runtime import layouts, registry, torch_internals
from megapick.runtime.devices import DEVICES
from megapick.runtime.torch_internals import pytree

_LIMITS = (
    "reproducible",
    "allow_transforms",
    "batch_invariant",
    "keep_nans",
    "workspace_limit",
    "deny",
)


def save(model: OptimizedModule, path: str | os.PathLike[str]) -> None:
    """Write the programs of an optimized model, for `load`.

    The file serves the kinds of call that the model has been prepared for or has answered, at every
    size within their guards. It is checked against the model before it takes the place of `path`.
    Raises `ValueError`, with the cause, for a model with graph breaks or side effects.
    """
    if not isinstance(model, OptimizedModule):
        raise TypeError(f"save takes what optimize returned, not a {type(model).__name__}")
    runner, path = runner_of(model), Path(path)
    # Other processes may have the old file mapped, so it is replaced and never written to.
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        if wrapper_of(model) or type(runner.model).__call__ is not torch.nn.Module.__call__:
            raise CannotSave(
                "a wrapper of its forward, or its own __call__, runs outside the graph"
            )
        with state.optimizing_lock:
            _write(runner, temporary)
        temporary.replace(path)
    except (CannotSave, Declined) as error:
        raise ValueError(f"{runner.owner.name} cannot be saved: {error}") from None
    finally:
        temporary.unlink(missing_ok=True)


def _write(runner: ModelRunner, path: Path) -> None:
    entries = _entries_of(runner)
    file = Writer()
    encoder = Encoder(file)
    programs = [entry.encoded(encoder) for entry in entries]
    machine = DEVICES[torch.device("cpu")]
    assert machine is not None
    limits = entries[0].decisions.limits
    header = {
        "name": runner.owner.name,
        "parameters": runner.signature.positional,
        "defaults": _defaults(runner),
        "instruction_set": instruction_set(),
        "kernels": _kernel_versions(entries),
        "fingerprint": machine.fingerprint(),
        "limits": {name: getattr(limits, name) for name in _LIMITS},
        "programs": programs,
    }
    file.write(path, header | encoder.tables)
    loaded = loading.load(path)
    for entry in entries:
        entry.validate(loaded)


def _entries_of(runner: ModelRunner) -> list["_Entry"]:
    """One for each program that answers an example now."""
    model = runner.model
    if torch_internals.forward_hooks(model) or torch_internals.forward_pre_hooks(model):
        raise CannotSave("it has a hook of its own, which runs outside the graph")
    wholes = [traced for traced in runner.traces.made if traced.is_whole]
    entries: dict[int, _Entry] = {}
    for traced in wholes:
        if traced.example is None:
            raise CannotSave("an argument is an object that holds tensors, such as a cache")
        if not _still_takes(model, traced):
            continue
        entry = _Entry(runner, traced)
        # If the model has changed since, a later trace answers an earlier one's example too.
        entries.setdefault(id(entry.traced), entry)
    if entries:
        return list(entries.values())
    for why in runner.traces.breaks.values():
        raise CannotSave(f"it has a graph break: {why}")
    raise CannotSave("it has no program yet; call it, or prepare an example")


def _still_takes(model: torch.nn.Module, traced: Traced) -> bool:
    """Its example, which it no longer does after `double()`, for instance."""
    args, kwargs = _copy_of_example(traced)
    with suppress(Exception), snapshot.scratch_copy(model) as twin, traced.autocast.entered():
        twin.forward(*args, **kwargs)
        return True
    return False


def _copy_of_example(traced: Traced) -> Arguments:
    leaves, structure = pytree.tree_flatten(traced.example)
    return pytree.tree_unflatten(layouts.copies(leaves), structure)


def _kernel_versions(entries: list["_Entry"]) -> dict[str, str]:
    versions = {}
    for entry in entries:
        for winner in entry.decisions.winners.values():
            for step in winner.plan:
                if registry.is_for_any_size((step,)):
                    versions[step.source] = step.version
    return versions


def _defaults(runner: ModelRunner) -> dict[str, Any]:
    parameters = inspect.signature(runner.model.forward).parameters.values()
    return {p.name: p.default for p in parameters if type(p.default) in interface.PLAIN_VALUES}


class _Entry:
    """A program, with the call that it answers.

    It calls the model on a trace's example, with `_run` in the graph's place. Identity then tells
    which arguments are the graph's inputs, and which parts of the result are its outputs.
    """

    def __init__(self, runner: ModelRunner, traced: Traced) -> None:
        self._runner, self._call = runner, _copy_of_example(traced)
        with traced.autocast.entered(), torch.no_grad():
            self._autocast = interface.autocast_dtype()
            self._result = runner(Call(self._call, Purpose.SAVE, self._run))
        if not hasattr(self, "traced"):  # `_run` was never called
            raise CannotSave("it computes nothing")

    def _run(self, traced: Traced, arguments: Sequence[Any]) -> list[Any]:
        if traced.side_effects:
            raise CannotSave(f"a call has side effects on {', '.join(traced.side_effects[:5])}")
        if traced.graph.writes:
            raise CannotSave("a call writes to an input or a buffer")
        variant, self._inputs = traced.graph.variant_for(arguments)
        if variant.outcome.why_one_shape:
            raise CannotSave(f"at other sizes {variant.outcome.why_one_shape}")
        with undisturbed([]):
            weights = traced.graph.weight_sets.find(arguments)
            self._planner = traced.graph.planner(arguments, weights, is_example=True)
            program = variant.outcome.program or self._planner.by_rule(state.current)
            self._outputs = program(self._planner.example)
        self.traced, self.program = traced, program
        assert isinstance(program.decisions, Selecting)
        self.decisions = program.decisions
        return self._outputs

    def _arguments_by_name(self) -> dict[str, Any]:
        args, kwargs = self._call
        runner = self._runner
        return interface.by_name(runner.signature.positional, _defaults(runner), args, kwargs)

    def encoded(self, encoder: Encoder) -> dict[str, Any]:
        numbers: dict[int, int] = {}  # of the arguments' tensors, by their identity
        tensors: list[int | None] = []

        def of_argument(tensor: torch.Tensor) -> int:
            if id(tensor) not in numbers:
                numbers[id(tensor)] = len(tensors)
                tensors.append(encoder.value(ir.Value.of(tensor)))
            return numbers[id(tensor)]

        def of_input(input: Any) -> dict[str, Any]:
            if not isinstance(input, torch.Tensor):
                return {"number": input}
            if id(input) in numbers:
                return {"argument": numbers[id(input)]}
            return {"constant": encoder.tensor(input)}

        def of_result(tensor: torch.Tensor) -> list[Any]:
            """Whether it is an argument, and its number among those or among the outputs."""
            if id(tensor) in numbers:
                return [True, numbers[id(tensor)]]
            for place, output in enumerate(self._outputs):
                if output is tensor:
                    return [False, place]
            raise CannotSave("it returns a weight")

        arguments = interface.tree_of(self._arguments_by_name(), of_argument, "the argument ")
        result = interface.tree_of(self._result, of_result, "the result", is_result=True)
        call = {
            "arguments": arguments,
            "autocast": self._autocast,
            "reads_strides": self.traced.reads_strides,
            "tensors": tensors,
            "inputs": list(map(of_input, self._inputs)),
            "result": result,
        }
        return call | encoder.program(self.program, self.decisions.winners)

    def validate(self, loaded: loading.LoadedModule) -> None:
        """The file's program against torch's operators, on the example and on other inputs."""
        try:
            program = loaded.program_for(self._arguments_by_name(), self._autocast)
        except OutsideGuardsError as error:
            raise CannotSave(f"the file would refuse its own example: {error}") from None
        with undisturbed([]):
            if mismatch := self._planner.difference_at_all_shapes(program, self.program):
                raise CannotSave(f"from the file, {mismatch}")
