"""A graph's program for one set of weights, one state of torch's flags and one example."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from megapick.core import state
from megapick.core.device import Device
from megapick.core.state import Epoch
from megapick.errors import OutsideGuardsError
from megapick.graph.execution.cuda_graph import Function
from megapick.graph.planning import summary
from megapick.graph.planning.planner import Outcome
from megapick.graph.planning.precision.choice import PrecisionChoice
from megapick.optimization.calibration import PrecisionState
from megapick.runtime import layouts, torch_internals
from megapick.runtime.observation import observed
from megapick.selection import selector
from megapick.strategy import Strategy


class Variant:
    def __init__(
        self,
        outcome: Outcome,
        inputs: Sequence[Any],
        lengths: tuple[int, ...],
        epoch: Epoch,
        devices: list[Device],
    ) -> None:
        """`lengths` are those of the example that it was tuned on."""
        self.outcome, self.report, self.lengths = outcome, outcome.report, lengths
        self._layouts = _layouts_of(inputs)
        self.precision: PrecisionState | None = None
        self.choice: PrecisionChoice | None = None  # which that had when this was planned
        self.epoch = self._allowed_in = epoch
        self._aligns_for = None  # so that the inputs' addresses do not change the bits
        if any(selector.wants_reproducible(epoch, device) for device in devices):
            self._aligns_for = max(devices, key=lambda device: device.alignment)

    def function_for(self, inputs: Sequence[Any]) -> Function | None:
        """None if the plain graph is to run."""
        outcome = self.outcome
        if (outcome.replay or outcome.why_one_shape) and _layouts_of(inputs) == self._layouts:
            return outcome.replay or outcome.program
        if outcome.why_one_shape:
            raise OutsideGuardsError(outcome.why_one_shape)
        return outcome.program

    def run(self, function: Function, inputs: Sequence[Any]) -> list[Any]:
        if torch_internals.has_function_mode():
            with torch_internals.function_modes_suspended():
                return self.run(function, inputs)
        # A graph has its casts written out.
        with torch.no_grad(), torch_internals.unrouted(), torch_internals.autocast_disabled():
            if device := self._aligns_for:
                inputs = [layouts.aligned(x, device) if torch.is_tensor(x) else x for x in inputs]
            if state.process.observers or torch_internals.is_profiler_on():
                function = partial(observed, self.report, function)
            return function(inputs)

    def is_allowed(self) -> bool:
        """A plan outlasts the strategy and settings that made it, unless new ones forbid it."""
        epoch = state.current
        if self.precision and (
            self.precision.is_refuted or self.precision.choice is not self.choice
        ):
            return False
        if epoch is not self._allowed_in:
            chosen = summary.chosen_trials(self.report) if self.outcome.program else []
            limits = epoch.limits(False)
            if not outlasts(self.epoch) or any(
                limits.objection(t) for t in chosen if not t.is_torch
            ):
                return False
            self._allowed_in = epoch
        return True


def outlasts(epoch: Epoch) -> bool:
    """Whether a plan from that epoch meets what the present one asks of all plans."""
    old, new = epoch.settings, state.current.settings
    if new.batch_invariant != old.batch_invariant or new.force not in (None, old.force):
        return False
    return Strategy.REPRODUCIBLE not in state.current.strategy & ~epoch.strategy


def _layouts_of(inputs: Sequence[Any]) -> list[Any]:
    return [(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs]


def flags_of(devices: list[Device]) -> Hashable:
    """But for the thread count, which only divides the work anew."""
    return tuple(
        (device.read_flags_but_threads(), device.disabled_attention()) for device in devices
    )


@contextlib.contextmanager
def undisturbed(devices: list[Device]) -> Iterator[None]:
    """The state that planning runs in, whatever the caller's."""
    with (
        contextlib.ExitStack() as stack,
        torch_internals.function_modes_suspended(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch_internals.unrouted(),
        torch_internals.autocast_disabled(),
    ):
        for device in devices:
            stack.enter_context(device.returning_memory())
        yield
