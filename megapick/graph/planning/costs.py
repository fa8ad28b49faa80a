"""The measurements that a plan is made from."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from megapick.core.device import Device, Timer
from megapick.core.problem import Problem, TensorSpec
from megapick.core.state import Epoch
from megapick.core.trial import REPLAY, Limits
from megapick.graph import ir
from megapick.graph.execution.lowering import problem_of
from megapick.graph.ir import Value
from megapick.selection import selector
from megapick.selection.profiler import Profile
from megapick.tuning import brief
from megapick.tuning.disturbance import BUSY, Steady

# Of `time_budget`, for the layout that seldom wins. A layer that takes it is then tuned in full.
_SHARE_FOR_A_QUICK_SEARCH = 0.1
_UNKNOWN_SECONDS = 1e3  # for a layer with no time, so that any other layout is cheaper
_LONG_RACE_SECONDS = 0.25  # no stall could have made a clear lead over so long


def likely_channels_last(device: Device, dtype: torch.dtype) -> bool:
    """The layout that oneDNN and the tensor cores work in."""
    is_narrow = dtype.itemsize == 2 or device.flags("conv", dtype).precision == "tf32"
    return device.kind == "cpu" or is_narrow


class Costs:
    def __init__(self, device: Device, epoch: Epoch, limits: Limits) -> None:
        self._epoch, self._limits = epoch, limits
        self.timer: Timer = device.timer(torch.empty(0, device=device.location), 0)
        self._is_brief = brief.is_wanted(epoch.settings)
        self._steady = Steady(self.timer, limits.reproducible)
        self.doubt: str | None = None  # why a plan that is made from these must not be stored
        self.of_conversion = functools.cache(self._of_conversion)
        self._quick_search = functools.cache(self._of_quick_search)

    def of_node(self, node: Node, channels_last: bool) -> float:
        layer = ir.layer_of(node)
        if layer is None:
            return self._of_operator(node, channels_last)
        problem = problem_of(layer, node, channels_last)
        if channels_last == likely_channels_last(problem.device, problem.dtype):
            return self._of_problem(problem)
        return self._quick_search(problem)

    def _of_problem(self, problem: Problem) -> float:
        choice = selector.select(problem, self._epoch, self._limits.mode)
        self.doubt = self.doubt or choice.doubt
        return choice.report.seconds or _UNKNOWN_SECONDS

    def _of_quick_search(self, problem: Problem) -> float:
        settings = self._epoch.settings
        quick = settings.with_budget(settings.time_budget * _SHARE_FOR_A_QUICK_SEARCH)
        profile = Profile(problem, self._limits, quick)
        profile.list_new_sources()
        if profile.missing():
            profile.tune()
        profile.save()
        self.doubt = self.doubt or profile.doubt
        return (profile.winner and profile.winner.seconds) or _UNKNOWN_SECONDS

    def _of_operator(self, node: Node, channels_last: bool) -> float:
        images = set(ir.image_inputs(node))

        def operand(source: Node) -> Any:
            if ir.is_constant(source):
                return ir.constant_of(source)
            if (value := ir.value_of(source)) is None:
                return ir.info(source).number
            return _ones(value, value.dense(channels_last and source in images))

        args, kwargs = map_arg((node.args, node.kwargs), operand)
        return self._best(lambda: node.target(*args, **kwargs))  # type: ignore[operator]

    def _of_conversion(self, value: Value) -> float:
        source, target = _ones(value, value.dense()), value.dense(len(value.spec.shape) > 2)
        return self._best(lambda: source.new_empty_strided(*target[:2]).copy_(source))

    def _best(self, call: Callable[[], torch.Tensor]) -> float:
        if self._limits.mode == REPLAY:
            return min(self.timer.sample(call).cold for _ in range(3))
        return min(self._seconds(call) for _ in range(3))

    def _seconds(self, call: Callable[[], Any]) -> float:
        return self._steady(lambda: self.timer.once(call)[1])

    def of_whole_calls(self, calls: list[Callable[[], Any]]) -> list[float]:
        """In interleaved rounds, and on the scale of the first call's median."""
        settings = self._epoch.settings
        rounds: list[list[float]] = []
        for call in calls * (settings.warmup_runs - 1):  # each has run once already
            self.timer.once(call)
        deadline, disturbed = self.timer.now() + settings.time_budget, 0
        while len(rounds) < settings.timed_runs and (
            len(rounds) < 3 or self.timer.now() < deadline
        ):
            timed = [(self._seconds(call), self.timer.was_disturbed) for call in calls]
            rounds.append([seconds for seconds, _ in timed])
            disturbed += any(was_disturbed for _, was_disturbed in timed)
            is_clear = all(plain > brief.CLEAR_LEAD * max(others) for plain, *others in rounds)
            is_enough = len(rounds) >= brief.ROUNDS or sum(map(sum, rounds)) > _LONG_RACE_SECONDS
            if self._is_brief and is_clear and is_enough and not disturbed:
                break
        if 2 * disturbed >= len(rounds):
            self.doubt = BUSY
        scale = statistics.median(times[0] for times in rounds)
        ratios = ([time / times[0] for time in times] for times in rounds)
        return [scale * statistics.median(own) for own in zip(*ratios, strict=True)]


def _ones(value: Value, spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(*spec[:2], dtype=value.dtype, device=value.location).fill_(1)
