"""A model optimized for one kind of input."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from megapick.core import state
from megapick.core.device import Device
from megapick.core.state import Epoch
from megapick.errors import (
    SettingError,
    logger,
    reraise_if_fatal,
    summarise,
    suppress,
    warn_once,
)
from megapick.graph.capture.dry_run import Autocast, DryRun, gpus_among, locations_of
from megapick.graph.capture.effects import CannotCapture
from megapick.graph.capture.export import ANY_SHAPE, ONE_SHAPE, Captured, capture
from megapick.graph.capture.signature import signature
from megapick.graph.execution.cuda_graph import CannotReplay, Function, Replay
from megapick.graph.execution.shipment import Shipment
from megapick.graph.ir.symbols import OutsideGuards
from megapick.graph.planning import summary
from megapick.graph.planning.planner import Options, Planner
from megapick.report import GraphReport
from megapick.runtime import layouts, torch_internals
from megapick.runtime.devices import DEVICES
from megapick.runtime.observation import OPTIMIZING, observed, observing
from megapick.runtime.torch_internals import PLAIN_TYPES, pytree
from megapick.selection import selector
from megapick.strategy import Strategy


@dataclass
class Variant:
    """`report.chosen` says what serves: "optimized", "plain", or "operators" tuned one by one."""

    report: GraphReport
    epoch: Epoch
    locations: list[torch.device]
    flags: Hashable
    program: Function | None = None
    model: DryRun | None = None
    captured: Captured | None = None  # kept, so that other flags need no new export
    warning: str | None = None
    at_other_shapes: Function | str = ""  # or why nothing serves them
    shipment: Shipment | None = None
    aligns_for: Device | None = None  # so that the inputs' addresses do not change the bits
    _allowed_in: Epoch | None = None

    @property
    def enables_grad(self) -> bool:
        """Then it cannot serve a call in which anything requires a gradient."""
        return self.model is not None and self.model.effects.enables_grad

    def warn(self) -> None:
        if self.warning:
            warn_once(self.warning, self.warning)

    def run(self, leaves: Sequence[Any]) -> Any:
        """At the example's shape: the program, or else the plain model."""
        assert self.model is not None
        return self._run(self.program or self.model, leaves)

    def run_at_another_shape(self, leaves: Sequence[Any]) -> Any:
        """Raises `OutsideGuards` if the model has to answer, be it with an error of its own."""
        if isinstance(self.at_other_shapes, str):
            raise OutsideGuards(self.at_other_shapes)
        try:
            return self._run(self.at_other_shapes, leaves)
        except OutsideGuards:
            raise
        except Exception as error:
            reraise_if_fatal(error)
            for device in _devices(self.locations):
                device.raise_if_lost()
            raise OutsideGuards(f"its program raised {summarise(error)}") from error

    def _run(self, function: Function, leaves: Sequence[Any]) -> Any:
        assert self.model is not None
        if torch_internals.has_function_mode():
            with torch_internals.function_modes_suspended():
                return self._run(function, leaves)
        # A graph has its casts written out, and the plain model enters autocast itself.
        with torch.no_grad(), torch_internals.unrouted(), Autocast.left():
            if device := self.aligns_for:
                moved = {
                    id(x): layouts.aligned(x, device) for x in leaves if type(x) in PLAIN_TYPES
                }
                leaves = [moved.get(id(leaf), leaf) for leaf in leaves]
            if state.process.observers or torch_internals.is_profiler_on():
                function = partial(observed, self.report, function)
            return pytree.tree_unflatten(function(leaves), self.model.output_structure)

    def is_allowed(self) -> bool:
        """A plan outlasts the strategy and settings that made it, unless new ones forbid it."""
        epoch = state.current
        if epoch is not self.epoch and epoch is not self._allowed_in:
            if not self._is_allowed_in(epoch):
                return False
            self._allowed_in = epoch
        return True

    def _is_allowed_in(self, epoch: Epoch) -> bool:
        old, new = self.epoch.settings, epoch.settings
        if new.batch_invariant != old.batch_invariant or new.force not in (None, old.force):
            return False
        if Strategy.REPRODUCIBLE in epoch.strategy & ~self.epoch.strategy:
            return False
        chosen = summary.chosen_trials(self.report) if self.program else []
        limits = epoch.limits(False)
        return not any(limits.objection(trial) for trial in chosen if not trial.is_torch)


class Variants:
    """For one kind of input: a variant for each state of torch's flags, threads included."""

    def __init__(self, shipment: Shipment | None = None, dynamic_shapes: Any = None) -> None:
        self.shipment, self.dynamic_shapes = shipment, dynamic_shapes
        self._is_loaded = shipment is not None
        self._by_flags: dict[Hashable, Variant] = {}
        self.latest: Variant | None = None

    def current(self) -> Variant | None:
        if self.latest is None:
            return None
        variant = self._by_flags.get(_flags(self.latest.locations))
        return variant if variant and variant.is_allowed() else None

    def add(self, variant: Variant) -> Variant:
        self._by_flags[variant.flags] = self.latest = variant
        if not self._is_loaded or variant.shipment:
            self._is_loaded &= variant.shipment is self.shipment
            self.shipment = variant.shipment
        return variant

    def emptied(self) -> "Variants":
        """For a model that has changed."""
        return Variants(self.loaded, self.dynamic_shapes)

    @property
    def loaded(self) -> Shipment | None:
        return self.shipment if self._is_loaded else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Variants, (self.shipment, self.dynamic_shapes)

    @property
    def captured(self) -> Captured | None:
        found = self.latest and self.latest.captured
        return found if found and found.default_dtype == torch.get_default_dtype() else None


def _devices(locations: list[torch.device]) -> list[Device]:
    return [device for at in locations if (device := DEVICES[at])]


def _flags(locations: list[torch.device]) -> Hashable:
    flags = [(d.read_flags("conv"), d.disabled_attention()) for d in _devices(locations)]
    return torch.get_default_dtype(), *flags


@contextlib.contextmanager
def undisturbed(locations: list[torch.device]) -> Iterator[None]:
    with (
        contextlib.ExitStack() as stack,
        state.optimizing_lock,
        torch_internals.unrouted(),
        torch_internals.function_modes_suspended(),
        torch.inference_mode(False),
        torch.no_grad(),
        Autocast.left(),
    ):
        for device in _devices(locations):
            stack.enter_context(device.returning_memory())
        yield


@observing(OPTIMIZING)
def make_variant(
    name: str,
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    known: Variants,
    why_not: str = "",
) -> Variant:
    """`known` has what was captured, or saved, for this kind of input."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    locations, epoch = locations_of(model, leaves), state.current
    variant = Variant(GraphReport(name, "operators", ""), epoch, locations, _flags(locations))

    if any(selector.wants_reproducible(epoch, device) for device in _devices(locations)):
        variant.aligns_for = max(_devices(locations), key=lambda device: device.alignment)

    if epoch.settings.batch_invariant:
        # Another batch size would miss the program, and get other bits.
        variant.report = GraphReport(name, "operators", "batch_invariant is set")
        return variant

    autocast = Autocast.current()
    try:
        with undisturbed(locations):
            if why_not:
                raise CannotCapture(why_not)
            if signature(leaves) is None:
                raise CannotCapture("an input is not a dense tensor, a number, a text or None")
            if captured := known.captured:
                variant.model = captured.model
                _plan(variant, name, captured, leaves, options, known)
                return variant
            variant.model = DryRun(model, leaves, structure, gpus_among(locations), autocast)
            try:
                shapes = ANY_SHAPE if known.dynamic_shapes is None else known.dynamic_shapes
                captured = capture(model, variant.model, leaves, shapes)
                _plan(variant, name, captured, leaves, options, known)
            except (CannotCapture, OutsideGuards) as error:
                captured = capture(model, variant.model, leaves, ONE_SHAPE)
                if known.dynamic_shapes is not None:
                    raise SettingError(f"dynamic_shapes does not fit {name}: {error}") from error
                captured = captured._replace(why_one_shape=f"with symbolic sizes, {error}")
                _plan(variant, name, captured, leaves, options, known)
    except Exception as error:
        reraise_if_fatal(error)
        for device in _devices(locations):
            device.raise_if_lost()
        logger.info("optimizing %s failed", name, exc_info=True)
        why = str(error) if isinstance(error, CannotCapture) else f"it raised {summarise(error)}"
        _do_without_graph(variant, name, why, leaves, options)
    return variant


def _plan(
    variant: Variant,
    name: str,
    captured: Captured,
    leaves: list[Any],
    options: Options,
    known: Variants,
) -> None:
    outcome = Planner(name, captured, leaves, options).solve(variant.epoch, known.loaded)
    variant.captured, variant.shipment = captured, outcome.shipment
    variant.program, variant.report, variant.warning = outcome[:3]
    variant.at_other_shapes = outcome.at_other_shapes and (
        captured.why_one_shape or outcome.at_other_shapes
    )


def _do_without_graph(
    variant: Variant, name: str, why: str, leaves: list[Any], options: Options
) -> None:
    if options.cuda_graph and variant.model:
        with suppress(CannotReplay), undisturbed(variant.locations):
            with variant.model.same_random_numbers():
                variant.program = Replay(variant.model, leaves)
            variant.report = GraphReport(name, "plain", why)
            variant.warning = f"the plain {name} is replayed as a CUDA graph, not optimized: {why}"
            return
    how = "not as a whole or as a CUDA graph" if options.cuda_graph else "not as a whole"
    variant.report = GraphReport(name, "operators", why)
    variant.warning = f"{name} is tuned operator by operator, {how}: {why}"
