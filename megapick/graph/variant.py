"""A model optimized for one kind of input, and the test of whether a call is of that kind."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph

from megapick.core import state
from megapick.core.device import Device
from megapick.core.state import Epoch
from megapick.errors import (
    logger,
    reraise_if_fatal,
    summarise,
    suppress,
    warn_once,
)
from megapick.graph import snapshot, summary
from megapick.graph.capture import capture
from megapick.graph.dry_run import DryRun
from megapick.graph.effects import CannotCapture
from megapick.graph.planner import Options, Planner
from megapick.graph.replay import CannotReplay, Function, Replay
from megapick.report import GraphReport
from megapick.runtime import layouts, torch_internals
from megapick.runtime.devices import DEVICES
from megapick.runtime.torch_internals import PLAIN_TYPES, pytree
from megapick.selection import selector
from megapick.strategy import Strategy

_PLAIN_VALUES = (int, float, bool, str, type(None), torch.dtype, torch.device)


def signature(leaves: Sequence[Any]) -> Hashable | None:
    """All that a program takes for granted about its inputs. None if it cannot be told."""
    parts: list[Hashable] = []
    for leaf in leaves:
        if type(leaf) in PLAIN_TYPES and torch_internals.is_dense(leaf):
            parts.append((leaf.shape, leaf.stride(), leaf.dtype, leaf.device))
        elif type(leaf) in _PLAIN_VALUES:
            parts.append(repr(leaf))
        else:
            return None
    # A model may ask whether two arguments are the same tensor, and export takes them for one.
    first: dict[int, int] = {}
    twins = [first.setdefault(id(x), len(first)) for x in leaves if type(x) in PLAIN_TYPES]
    return *parts, *twins


def is_plain_inference(leaves: Sequence[Any]) -> bool:
    """Whether no gradient is recorded, and nothing recasts or watches torch's operators."""
    return not (
        torch_internals.is_any_autocast_enabled()
        or torch_internals.why_not_plain()
        or (torch.is_grad_enabled() and any_requires_grad(leaves))
    )


def any_requires_grad(leaves: Sequence[Any]) -> bool:
    return any(getattr(leaf, "requires_grad", False) for leaf in leaves)


class Captured(NamedTuple):
    model: DryRun
    graph: Graph
    default_dtype: torch.dtype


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
    aligns_for: Device | None = None  # so that the inputs' addresses do not change the bits

    @property
    def enables_grad(self) -> bool:
        """Then it cannot serve a call in which anything requires a gradient."""
        return self.model is not None and self.model.effects.enables_grad

    def warn(self) -> None:
        if self.warning:
            warn_once(self.warning, self.warning)

    def run(self, leaves: Sequence[Any]) -> Any:
        """The program, or else the plain model."""
        assert self.model is not None
        if torch_internals.has_function_mode():
            with torch_internals.function_modes_suspended():
                return self.run(leaves)
        with torch.no_grad(), torch_internals.unrouted():
            if device := self.aligns_for:
                moved = {
                    id(x): layouts.aligned(x, device) for x in leaves if type(x) in PLAIN_TYPES
                }
                leaves = [moved.get(id(leaf), leaf) for leaf in leaves]
            outputs = (self.program or self.model)(leaves)
            return pytree.tree_unflatten(outputs, self.model.output_structure)

    def is_allowed(self) -> bool:
        """A plan outlasts the strategy and settings that made it, unless new ones forbid it."""
        epoch = state.current
        if epoch is self.epoch:
            return True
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

    def __init__(self) -> None:
        self._by_flags: dict[Hashable, Variant] = {}
        self.latest: Variant | None = None

    def current(self) -> Variant | None:
        if self.latest is None:
            return None
        variant = self._by_flags.get(_flags(self.latest.locations))
        return variant if variant and variant.is_allowed() else None

    def add(self, variant: Variant) -> Variant:
        self._by_flags[variant.flags] = self.latest = variant
        return variant

    @property
    def captured(self) -> Captured | None:
        found = self.latest and self.latest.captured
        return found if found and found.default_dtype == torch.get_default_dtype() else None


def _devices(locations: list[torch.device]) -> list[Device]:
    return [device for at in locations if (device := DEVICES[at])]


def _flags(locations: list[torch.device]) -> Hashable:
    return torch.get_default_dtype(), *[d.read_flags("conv") for d in _devices(locations)]


def gpus_among(locations: list[torch.device]) -> list[torch.device]:
    return [location for location in locations if location.type == "cuda"]


@contextlib.contextmanager
def _undisturbed(locations: list[torch.device]) -> Iterator[None]:
    with (
        contextlib.ExitStack() as stack,
        state.tuning_lock,
        torch_internals.unrouted(),
        torch_internals.function_modes_suspended(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch_internals.autocast_disabled(),
    ):
        for device in _devices(locations):
            stack.enter_context(device.returning_memory())
        yield


def make_variant(
    name: str,
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    captured: Captured | None = None,
) -> Variant:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [x for x in (*leaves, *snapshot.weights_of(model)) if isinstance(x, torch.Tensor)]
    locations, epoch = list({tensor.device for tensor in tensors}), state.current
    variant = Variant(GraphReport(name, "operators", ""), epoch, locations, _flags(locations))

    if any(selector.wants_reproducible(epoch, device) for device in _devices(locations)):
        variant.aligns_for = max(_devices(locations), key=lambda device: device.alignment)

    if epoch.settings.batch_invariant:
        # Another batch size would miss the program, and get other bits.
        variant.report = GraphReport(name, "operators", "batch_invariant is set")
        return variant

    try:
        with _undisturbed(locations):
            if signature(leaves) is None:
                raise CannotCapture("an input is not a dense tensor, a number, a text or None")
            if captured is None:
                variant.model = DryRun(model, leaves, structure, gpus_among(locations))
                graph = capture(model, variant.model, leaves)
                captured = Captured(variant.model, graph, torch.get_default_dtype())
            variant.model, variant.captured = captured.model, captured
            planner = Planner(name, captured.graph, captured.model, leaves, options)
            variant.program, variant.report, variant.warning = planner.solve(epoch)
    except Exception as error:
        reraise_if_fatal(error)
        for device in _devices(locations):
            device.raise_if_lost()
        logger.info("optimizing %s failed", name, exc_info=True)
        why = str(error) if isinstance(error, CannotCapture) else f"it raised {summarise(error)}"
        _do_without_graph(variant, name, why, leaves, options)
    return variant


def _do_without_graph(
    variant: Variant, name: str, why: str, leaves: list[Any], options: Options
) -> None:
    if options.cuda_graph and variant.model:
        with suppress(CannotReplay), _undisturbed(variant.locations):
            with variant.model.same_random_numbers():
                variant.program = Replay(variant.model, leaves)
            variant.report = GraphReport(name, "plain", why)
            variant.warning = f"the plain {name} is replayed as a CUDA graph, not optimized: {why}"
            return
    how = "not as a whole or as a CUDA graph" if options.cuda_graph else "not as a whole"
    variant.report = GraphReport(name, "operators", why)
    variant.warning = f"{name} is tuned operator by operator, {how}: {why}"
