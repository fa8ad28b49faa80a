"""A model optimized for one kind of input, and the test of whether a call is of that kind."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from megapick import modes, state
from megapick.device import Device
from megapick.devices import DEVICES
from megapick.errors import (
    logger,
    reraise_if_fatal,
    summarise,
    warn_once,
)
from megapick.graph import nodes, snapshot, summary
from megapick.graph.capture import CannotCapture, capture
from megapick.graph.planner import Planner
from megapick.graph.rehearsal import rehearse, share_memory
from megapick.graph.replay import Replay
from megapick.report import GraphReport
from megapick.state import State
from megapick.strategy import Strategy

_PLAIN_TENSORS = (torch.Tensor, nn.Parameter)
_PLAIN_VALUES = (int, float, bool, str, type(None), torch.dtype, torch.device)


def signature(leaves: Sequence[Any]) -> Hashable | None:
    """All that a program takes for granted about its inputs. None if it cannot be told."""
    parts: list[Hashable] = []
    for leaf in leaves:
        if type(leaf) in _PLAIN_TENSORS and leaf.layout is torch.strided:
            if leaf.is_nested or leaf.is_neg() or leaf.is_conj():
                return None
            parts.append((leaf.shape, leaf.stride(), leaf.dtype, leaf.device))
        elif type(leaf) in _PLAIN_VALUES:
            parts.append(repr(leaf))
        else:
            return None
    # A model may ask whether two arguments are the same tensor, and export takes them for one.
    first: dict[int, int] = {}
    twins = [first.setdefault(id(x), len(first)) for x in leaves if type(x) in _PLAIN_TENSORS]
    return *parts, *twins


def is_plain_inference(leaves: Sequence[Any]) -> bool:
    """Whether no gradient is recorded, and nothing recasts or watches torch's operators."""
    return not (
        torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or (torch._C._is_torch_function_mode_enabled() and not modes.all_are_transparent())
        or (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in leaves))
    )


@dataclass
class Variant:
    """`report.chosen` says what serves: "optimized", "plain", or "operators" tuned one by one."""

    report: GraphReport
    epoch: State
    circumstances: list[tuple[Any, ...]]
    locations: list[torch.device]
    program: Callable[[Sequence[Any]], list[Any]] | None = None
    structure: pytree.TreeSpec | None = None
    returns_views: bool = False  # the model does; the program returns copies
    warning: str | None = None

    @property
    def gpus(self) -> list[torch.device]:
        return [location for location in self.locations if location.type == "cuda"]

    def warn(self) -> None:
        if self.warning:
            warn_once(self.warning, self.warning)

    def run(self, leaves: Sequence[Any]) -> Any:
        assert self.program is not None
        assert self.structure is not None
        if torch._C._is_torch_function_mode_enabled():
            with modes.suspended():
                return self.run(leaves)
        with torch.no_grad():
            return pytree.tree_unflatten(self.program(leaves), self.structure)

    def is_current(self) -> bool:
        """A plan outlasts the strategy and settings that made it, unless new ones forbid it."""
        epoch = state.current
        if self.circumstances != _switches(self.locations):
            return False
        return epoch is self.epoch or self._is_allowed_under(epoch)

    def _is_allowed_under(self, epoch: State) -> bool:
        old, new = self.epoch.settings, epoch.settings
        if new.batch_invariant != old.batch_invariant or new.force not in (None, old.force):
            return False
        if Strategy.REPRODUCIBLE in epoch.strategy & ~self.epoch.strategy:
            return False
        chosen = summary.chosen_trials(self.report) if self.program else []
        limits = epoch.limits(False)
        return not any(limits.objection(trial) for trial in chosen if not trial.is_torch)


def _devices(locations: list[torch.device]) -> list[Device]:
    return [device for at in locations if (device := DEVICES[at])]


def _switches(locations: list[torch.device]) -> list[tuple[Any, ...]]:
    return [device.read_switches("conv") for device in _devices(locations)]


@contextlib.contextmanager
def _undisturbed(locations: list[torch.device]) -> Iterator[None]:
    with (
        contextlib.ExitStack() as stack,
        state.tuning_lock,
        modes.suspended(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        for device in _devices(locations):
            stack.enter_context(device.returning_memory())
        yield


def make_variant(
    name: str, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], cuda_graph: bool
) -> Variant:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [x for x in (*leaves, *snapshot.weights_of(model)) if isinstance(x, torch.Tensor)]
    locations, epoch = list({tensor.device for tensor in tensors}), state.current
    variant = Variant(GraphReport(name, "operators", ""), epoch, _switches(locations), locations)

    if epoch.settings.batch_invariant:
        # Another batch size would miss the program, and get other bits.
        variant.report = GraphReport(name, "operators", "batch_invariant is set")
        return variant

    def plain() -> list[Any]:
        return pytree.tree_leaves(model(*args, **kwargs))

    try:
        with _undisturbed(locations):
            if signature(leaves) is None:
                raise CannotCapture("an input is not a dense tensor, a number, a text or None")
            graph, variant.structure = capture(model, args, kwargs)
            # Only where it is needed, since it rewinds other threads too.
            with torch.random.fork_rng(variant.gpus, enabled=nodes.draws_random_numbers(graph)):
                expected = rehearse(model, leaves, structure)
            variant.returns_views = share_memory(expected, tensors)
            outcome = Planner(name, graph, leaves, plain, expected).solve(epoch)
            variant.program, variant.report, mismatch = outcome
            if outcome.program and cuda_graph:
                variant.program = _replayed(name, outcome.program, leaves)
    except Exception as error:
        reraise_if_fatal(error)
        for device in _devices(locations):
            device.raise_if_lost()
        logger.info("optimizing %s failed", name, exc_info=True)
        why = str(error) if isinstance(error, CannotCapture) else f"it raised {summarise(error)}"
        variant.program, variant.report = None, GraphReport(name, "operators", why)
        variant.warning = f"{name} is tuned operator by operator, not as a whole: {why}"
        return variant
    if mismatch:
        variant.warning = f"the plain {name} is kept: optimized, {mismatch}"
    return variant


def _replayed(name: str, program: Any, leaves: Sequence[Any]) -> Any:
    try:
        return Replay(program, leaves)
    except (ValueError, RuntimeError) as error:
        warn_once((name, "replay"), f"{name} runs without a CUDA graph: {summarise(error)}")
        return program
