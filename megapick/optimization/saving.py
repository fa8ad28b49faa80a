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
from megapick.errors import OutsideGuardsError
from megapick.graph import ir
from megapick.graph.artifact import interface
from megapick.graph.artifact.container import Writer
from megapick.graph.artifact.interface import CannotSave
from megapick.graph.artifact.writing import Encoder, instruction_set
from megapick.graph.planning.selecting import Selecting
from megapick.optimization.drop_in import OptimizedModule, runner_of
from megapick.optimization.owner import Declined
from megapick.optimization.runner import Arguments, Call, Runner, Traced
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
        with state.optimizing_lock:
            _write(runner, temporary)
        temporary.replace(path)
    except (CannotSave, Declined) as error:
        raise ValueError(f"{runner.owner.name} cannot be saved: {error}") from None
    finally:
        temporary.unlink(missing_ok=True)


def _write(runner: Runner, path: Path) -> None:
    if runner.why_not_whole:
        raise CannotSave(f"it has a graph break: {runner.why_not_whole}")
    if torch_internals.forward_hooks(runner.model) or torch_internals.forward_pre_hooks(
        runner.model
    ):
        raise CannotSave("it has a hook of its own, which runs outside the graph")
    wholes = [one for one in runner.traced if one.is_whole]
    if not wholes:
        raise CannotSave("it has no program yet; call it, or prepare an example")
    file, entries = Writer(), dict[int, _Entry]()
    for traced in wholes:
        if traced.example is None:
            raise CannotSave("an argument is an object that holds tensors, such as a cache")
        entry = _Entry(runner, traced)
        entries.setdefault(id(entry.traced), entry)  # the model may have changed since a trace
    encoder, machine = Encoder(file), DEVICES[torch.device("cpu")]
    assert machine is not None
    programs = [entry.encoded(encoder) for entry in entries.values()]
    steps = (
        s for entry in entries.values() for w in entry.decisions.winners.values() for s in w.plan
    )
    limits = next(iter(entries.values())).decisions.limits
    header = {
        "name": runner.owner.name,
        "parameters": runner.positional_names,
        "defaults": _defaults(runner),
        "instruction_set": instruction_set(),
        "kernels": {s.source: s.version for s in steps if registry.is_for_any_size((s,))},
        "fingerprint": machine.fingerprint(),
        "limits": {name: getattr(limits, name) for name in _LIMITS},
        "programs": programs,
    }
    file.write(path, header | encoder.tables)
    loaded = loading.load(path)
    for entry in entries.values():
        entry.validate(loaded)


def _defaults(runner: Runner) -> dict[str, Any]:
    parameters = inspect.signature(runner.model.forward).parameters.values()
    return {
        p.name: p.default
        for p in parameters
        if type(p.default) in (type(None), bool, int, float, str)
    }


class _Entry:
    """One call of the model, in which its graph's inputs and outputs are told by their identity."""

    def __init__(self, runner: Runner, traced: Traced) -> None:
        assert traced.example is not None
        leaves, structure = pytree.tree_flatten(traced.example)
        self._runner, self._call = runner, pytree.tree_unflatten(layouts.copies(leaves), structure)
        with traced.autocast.entered(), torch.no_grad():
            self._result = runner(Call(self._call, intercept=self._run))
        if not hasattr(self, "traced"):
            raise CannotSave("it computes nothing")

    def _run(self, traced: Traced, arguments: Sequence[Any]) -> list[Any]:
        if traced.side_effects:
            raise CannotSave(f"a call has side effects on {', '.join(traced.side_effects[:5])}")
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

    def _by_name(self, call: Arguments) -> dict[str, Any]:
        (args, kwargs), names = call, self._runner.positional_names
        names = [*names, *(f"args[{i}]" for i in range(len(names), len(args)))]
        return _defaults(self._runner) | dict(zip(names, args, strict=False)) | kwargs

    def encoded(self, encoder: Encoder) -> dict[str, Any]:
        numbers: dict[int, int] = {}
        tensors: list[int | None] = []

        def of_argument(tensor: torch.Tensor) -> int:
            if id(tensor) not in numbers:
                numbers[id(tensor)] = len(tensors)
                tensors.append(encoder.value(ir.Value.of(tensor)))
            return numbers[id(tensor)]

        def of_input(input: Any) -> dict[str, Any]:
            if not isinstance(input, torch.Tensor):
                return {"number": input}
            return (
                {"argument": numbers[id(input)]}
                if id(input) in numbers
                else {"constant": encoder.tensor(input)}
            )

        def of_result(tensor: torch.Tensor) -> list[Any]:
            if id(tensor) in numbers:
                return [True, numbers[id(tensor)]]
            for place, output in enumerate(self._outputs):
                if output is tensor:
                    return [False, place]
            raise CannotSave("it returns a weight")

        arguments = interface.tree_of(self._by_name(self._call), of_argument, "the argument ")
        result = interface.tree_of(self._result, of_result, "the result")
        if any(type(leaf) in (int, torch.Size) for leaf in pytree.tree_leaves(self._result)):
            raise CannotSave("it returns a whole number, which may follow from a size")
        own = {
            "arguments": arguments,
            "tensors": tensors,
            "inputs": list(map(of_input, self._inputs)),
        }
        return own | {"result": result} | encoder.program(self.program, self.decisions.winners)

    def validate(self, loaded: loading.LoadedModule) -> None:
        """The file's program against torch's operators, on the example and on other inputs."""
        try:
            program = loaded.program_for(self._by_name(self._call))[0].program
        except OutsideGuardsError as error:
            raise CannotSave(f"the file would refuse its own example: {error}") from None
        with undisturbed([]):
            if mismatch := self._planner.difference_at_all_shapes(program):
                raise CannotSave(f"from the file, {mismatch}")
