"""While a search waits, the job's own calls compare the rule's pick with our likeliest kernel.

That kernel needs no verifying, so no call is made that the job has not asked for. The two take
turns, since a job's first calls can take twice as long as later ones.
"""

import math
import time
from dataclasses import dataclass

from torch import Tensor

from megapick.core.state import counters
from megapick.core.trial import Limits
from megapick.errors import suppress
from megapick.runtime import registry
from megapick.runtime.prepared import BYTES_PACKED_A_SECOND, Choice
from megapick.selection import candidates

_CALLS = 2  # of each at least, since the first may load code or fault in pages
_PREPARING_SECONDS = 3e-3  # several times what it takes to list and prepare a kernel
_SHORTEST_CALL = 1e-6  # seconds. Less another thread's packing, a time could be negative.
_MARGIN = 1.15


@dataclass
class _Side:
    choice: Choice
    calls: int = 0
    total_seconds: float = 0.0
    best_seconds: float = math.inf

    def run(self, *operands: Tensor | None) -> Tensor:
        start, packing = time.perf_counter(), counters.packing_seconds
        output = self.choice.run(*operands)
        seconds = time.perf_counter() - start - (counters.packing_seconds - packing)
        self.calls += 1
        self.total_seconds += seconds
        self.best_seconds = min(self.best_seconds, max(seconds, _SHORTEST_CALL))
        return output


class Duel:
    def __init__(self, incumbent: Choice, limits: Limits) -> None:
        self._incumbent, self._limits = _Side(incumbent), limits
        self._challenger: _Side | None = None
        self._is_challengers_turn = False
        self._packing_seconds = 0.0
        self._weights: set[int] = set()  # layers share a problem, and each has its own to pack
        self.winner = incumbent if registry.is_for_any_size(incumbent.plan) else None

    @property
    def torch_seconds(self) -> float | None:
        """Of its best call so far."""
        side = self._incumbent
        return side.best_seconds if side.choice.is_torch and side.calls else None

    def run(self, *operands: Tensor | None) -> Tensor:
        incumbent, challenger = self._incumbent, self._challenger
        if incumbent.choice.problem.has_constant_weight and operands[1] is not None:
            self._weights.add(operands[1].data_ptr())
        is_repaid = incumbent.total_seconds >= self._packing_seconds * len(self._weights)
        if challenger and self._is_challengers_turn and is_repaid:
            output, self._is_challengers_turn = challenger.run(*operands), False
            if challenger.calls >= _CALLS:
                self._decide(challenger)
            return output
        output, self._is_challengers_turn = incumbent.run(*operands), True
        is_due = incumbent.calls >= _CALLS and incumbent.total_seconds >= _PREPARING_SECONDS
        if is_due and not challenger:
            if kernel := self._likeliest_kernel():
                self._challenger = _Side(kernel)
            else:
                self.winner = incumbent.choice
        return output

    def _decide(self, challenger: _Side) -> None:
        has_failed = challenger.choice.is_torch
        if has_failed or _MARGIN * challenger.best_seconds >= self._incumbent.best_seconds:
            self.winner = self._incumbent.choice
            return
        if self.torch_seconds:
            challenger.choice.note_duel(self.torch_seconds, challenger.best_seconds)
        self.winner = challenger.choice

    def _likeliest_kernel(self) -> Choice | None:
        problem = self._incumbent.choice.problem
        for source in candidates.usable_sources(problem).values():
            offered = candidates.offered(problem, source) if source.is_for_any_size else None
            for trial in self._limits.admitted(offered or []):
                with suppress(Exception):
                    self._packing_seconds = source.packed_bytes(problem) / BYTES_PACKED_A_SECOND
                    return Choice(
                        problem, trial.plan, False, "ahead in the job's own calls", (trial,)
                    )
        return None
