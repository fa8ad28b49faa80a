"""A prepared algorithm, as the algorithm cache holds it."""

from functools import cached_property

import torch

from megapick.algorithms.rules import preferred_sources
from megapick.core.algorithm import TORCH, Plan, Step, plan_name
from megapick.core.operators import torch_runner
from megapick.core.problem import Problem
from megapick.core.state import counters
from megapick.core.trial import Limits, Trial
from megapick.errors import (
    is_out_of_memory,
    is_passing,
    reraise_if_fatal,
    summarise,
    warn_once,
)
from megapick.report import Report
from megapick.runtime import packing, registry

# torch's operator for a call that is too short to tune, and so with torch's own autograd.
TOO_SHORT: Plan = (Step(TORCH, "1", TORCH, "too short"),)

_BYTES_PACKED_A_SECOND = 1e9  # into fresh pages, on a slow machine


class Choice:
    is_too_short = False
    is_row_invariant: bool | None = None  # found out when `batch_invariant` asks
    doubt: str | None = None  # why it was not stored as the problem's answer

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        reproducible: bool,
        why: str,
        trials: tuple[Trial, ...] = (),
    ) -> None:
        self.problem = problem
        self.plan = plan
        self.report = Report(problem, plan_name(plan), why, trials)
        self.is_torch = plan[0].name == TORCH
        self.is_too_short = plan == TOO_SHORT
        self.reproducible = reproducible
        self.calls = 0  # those that the proxy did not hand straight to torch
        self._runner = registry.build(problem, plan)
        before, after = self.report.torch_seconds, self.report.seconds
        self._saving = before - after if before and after else 0.0

    def own_copy(self) -> "Choice":
        """For a fixed weight, whose packed form stays with the prepared algorithm."""
        report = self.report
        copy = Choice(self.problem, self.plan, self.reproducible, report.why, report.trials)
        copy.doubt = self.doubt
        return copy

    def run(self, *operands: torch.Tensor | None) -> torch.Tensor:
        self.calls += 1
        counters.seconds_saved += self._saving
        try:
            return self._runner(*operands)
        except packing.NoRoomToPack:
            return self._run_without_room(*operands)
        except Exception as error:
            reraise_if_fatal(error)
            if self.is_torch:
                raise
            self.problem.device.raise_if_lost()  # any earlier kernel may be to blame
            self._note_failure(error)
        # Outside the handler, whose traceback would hold on to the failed call's memory.
        return torch_runner(self.problem)(*operands)

    def _run_without_room(self, *operands: torch.Tensor | None) -> torch.Tensor:
        advice = "so some weights are packed on every call, or left to torch"
        warn_once("packed_limit", f"packed_limit is reached, {advice}")
        if not self._is_worth_packing_each_call:
            return torch_runner(self.problem)(*operands)
        with packing.even_without_room():
            return self.run(*operands)

    @cached_property
    def _is_worth_packing_each_call(self) -> bool:
        if self.reproducible:
            return True
        if self._saving:
            return self._saving > self.problem.nbytes(self.problem.weight) / _BYTES_PACKED_A_SECOND
        return next(preferred_sources(self.problem, Limits())) != TORCH  # a known cliff

    def _note_failure(self, error: Exception) -> None:
        name = self.report.chosen
        why = f"{name} raised {summarise(error)}"
        warn_once(("run", name), f"torch answers {self.problem}, because {why}")
        if not is_out_of_memory(error) and not is_passing(error):
            self._runner, self.is_torch, self._saving = torch_runner(self.problem), True, 0.0
            self.report = Report(self.problem, TORCH, why, self.report.trials)
