"""Running a model for real, to see what a trace would miss: its state, and side effects."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from megapick.graph.capture import generators, snapshot
from megapick.graph.capture.effects import CannotCapture, Effects
from megapick.graph.ir import Value, storages
from megapick.graph.planning import sound_reference
from megapick.runtime import packing, torch_internals
from megapick.runtime.devices.host_memory import returning_memory
from megapick.runtime.torch_internals import pytree


class Autocast(NamedTuple):
    dtypes: tuple[tuple[str, torch.dtype], ...] = ()  # by each type of device for which it is on

    @classmethod
    def current(cls) -> "Autocast":
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return cls(tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds))

    @classmethod
    def left(cls) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for kind, _ in cls.current().dtypes if torch_internals.is_any_autocast_enabled() else ():
            stack.enter_context(torch.autocast(kind, enabled=False))
        return stack

    def entered(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for kind, dtype in self.dtypes:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        return stack


class DryRun:
    """Two calls of a copy of the model. Raises if a graph cannot stand for it.

    Afterwards it is that copy, as a function from the leaves of a call to those of the output.
    """

    def __init__(
        self,
        model: nn.Module,
        leaves: Sequence[Any],
        structure: pytree.TreeSpec,
        gpus: list[torch.device],
        autocast: Autocast,
    ) -> None:
        self.autocast = autocast
        self.model = snapshot.sharing_parameters(model)
        self.input_structure, self._gpus = structure, gpus
        self._reachable = generators.reachable_from(self.model)
        leaves = snapshot.copies(leaves)
        weights = dict([*self.model.named_parameters(), *self.model.named_buffers()])
        weights |= {name: v for name, v in _attributes(self.model) if isinstance(v, torch.Tensor)}
        effects = Effects(leaves, weights)
        self._sound = sound_reference.SoundConvolutions(autocast.entered)
        start = self._torch_states()
        try:
            with generators.preserved(self._reachable):
                output = self._call_twice(leaves, effects)
        finally:
            # Only where it is needed, since it rewinds other threads too.
            if effects.draws or self._seeds() != [seed for _, seed, _ in start]:
                for generator, _, state in start:
                    generator.set_state(state)
        self.effects = effects
        outputs, self.output_structure = pytree.tree_flatten(output)
        given = set(map(id, [*leaves, *weights.values()]))
        if any(
            Value.of(x) and x.requires_grad and x.is_leaf and id(x) not in given for x in outputs
        ):
            raise CannotCapture("it asks for an output's gradient")
        self.output_values = list(map(Value.of, outputs))
        self.returns_views = _share_memory(outputs, [*leaves, *weights.values()])

    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        args, kwargs = pytree.tree_unflatten(leaves, self.input_structure)
        with torch.no_grad(), self.autocast.entered(), self._sound.if_needed():
            return pytree.tree_leaves(self.model(*args, **kwargs))

    def output_paths(self) -> list[pytree.KeyPath]:
        output = pytree.tree_unflatten([0] * len(self.output_values), self.output_structure)
        return [path for path, _ in pytree.tree_flatten_with_path(output)[0]]

    def same_random_numbers(self) -> Any:
        """A context in which every run draws what the one before drew."""
        return torch.random.fork_rng(self._gpus, enabled=self.effects.draws)

    def _call_twice(self, leaves: list[Any], effects: Effects) -> Any:
        seeds, before = self._seeds(), dict(_state(self.model))
        try:
            with effects, self._sound:
                self._call(leaves)
        finally:
            if effects.complaint:
                raise CannotCapture(effects.complaint)
        drawn, between = self._torch_states(), dict(_state(self.model))
        # A flag that is set once is harmless, but a tensor may have come from the input.
        _require_equal(before, between, of_tensors_only=not effects.reads_values)
        # By where it came from as well, since an example of zeros leaves a state of zeros.
        for name, value in _attributes(self.model):
            if isinstance(value, torch.Tensor) and storages(value) & effects.from_inputs:
                raise CannotCapture(f"a call changes its attribute {name!r}")
        with self._sound.if_needed():
            output = self._call(leaves)
        _require_equal(between, dict(_state(self.model)), of_tensors_only=False)
        is_stuck = all(torch.equal(generator.get_state(), state) for generator, _, state in drawn)
        if self._seeds() != seeds or (effects.draws and is_stuck):
            raise CannotCapture("it seeds torch's random generator")
        return output

    @returning_memory()
    def _call(self, leaves: list[Any]) -> Any:
        arguments, draws = pytree.tree_unflatten(leaves, self.input_structure), self._draws()
        with torch.no_grad(), self.autocast.entered():
            output = self.model(*arguments[0], **arguments[1])
        left, form = pytree.tree_flatten(arguments)
        if form != self.input_structure or list(map(id, left)) != list(map(id, leaves)):
            raise CannotCapture("it changes a list or a dict among its inputs")
        if self._draws() != draws:
            raise CannotCapture("it draws random numbers outside torch")
        return output

    def _draws(self) -> list[bytes]:
        shared: list[Any] = [random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
        return list(map(generators.state_of, [*shared, *self._reachable]))

    def _torch_states(self) -> list[tuple[torch.Generator, int, torch.Tensor]]:
        own = [
            torch.default_generator,
            *(torch.cuda.default_generators[g.index] for g in self._gpus),
        ]
        return [(generator, generator.initial_seed(), generator.get_state()) for generator in own]

    def _seeds(self) -> list[int]:
        return [seed for _, seed, _ in self._torch_states()]


def locations_of(model: nn.Module, leaves: Sequence[Any]) -> list[torch.device]:
    held = (*leaves, *snapshot.weights_of(model))
    return list({one.device for one in held if isinstance(one, torch.Tensor)})


def gpus_among(locations: list[torch.device]) -> list[torch.device]:
    return [location for location in locations if location.type == "cuda"]


def rehearse(twin: nn.Module, args: Any, kwargs: Any) -> Any:
    """One call on copies, since the model may write to its inputs."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    args, kwargs = pytree.tree_unflatten(snapshot.copies(leaves), structure)
    with (
        torch.no_grad(),
        torch.random.fork_rng(gpus_among(locations_of(twin, leaves))),
        generators.preserved(generators.reachable_from(twin)),
    ):
        return twin(*args, **kwargs)


def _require_equal(
    before: dict[str, object], after: dict[str, object], of_tensors_only: bool
) -> None:
    for name in before | after:
        is_changed = before.get(name) != after.get(name)
        if is_changed and (isinstance(after.get(name), bytes) or not of_tensors_only):
            raise CannotCapture(f"a call changes its attribute {name!r}")


def _share_memory(outputs: list[Any], others: list[Any]) -> bool:
    """With each other, or with any of the others."""
    held = [storage for output in outputs for storage in storages(output)]
    return len(set(held) - storages(others)) < len(held)


def _attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        for name, value in (
            snapshot.own_attributes(module) | torch_internals.buffers_of(module)
        ).items():
            yield from snapshot.contents(f"{path}.{name}".lstrip("."), value)


def _state(model: nn.Module) -> Iterator[tuple[str, object]]:
    """Tensors as a hash of their values, in bytes, and all else as text."""
    for name, value in _attributes(model):
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
            yield name, packing.hash_of([value.cpu()])
        elif isinstance(value, np.ndarray):
            yield name, value.tobytes()
        elif isinstance(value, int | float | str | np.generic | None):
            yield name, repr(value)
        elif isinstance(value, snapshot.CONTAINERS):
            yield name, f"{len(value)} items"
