"""While a search waits, the job's own calls compare the rule's pick with our likeliest kernel.

That kernel needs no verifying, so no call is made that the job has not asked for.
"""

import statistics
import time

from torch import Tensor

from megapick.core.state import counters
from megapick.core.trial import Limits
from megapick.errors import suppress
from megapick.runtime import registry
from megapick.runtime.prepared import BYTES_PACKED_A_SECOND, Choice
from megapick.selection import candidates

_CALLS_OF_INCUMBENT, _CALLS_OF_CHALLENGER = (
    3,
    2,
)  # the first of each may load code, or fault in pages
_MOST_CALLS = 64  # whose times are kept
_PREPARING_SECONDS = 3e-3  # several times what it takes to list and prepare a kernel
_MARGIN = 1.15


class Duel:
    def __init__(self, incumbent: Choice, limits: Limits) -> None:
        self._incumbent, self._limits = incumbent, limits
        self._challenger: Choice | None = None
        self._incumbents_times: list[float] = []
        self._challengers_times: list[float] = []
        self._used_seconds = self._packing_seconds = 0.0
        self._weights: set[int] = set()  # layers share a problem, and each has its own to pack
        self.winner = incumbent if registry.is_for_any_size(incumbent.plan) else None

    @property
    def torch_seconds(self) -> float | None:
        """As the job itself would have run it: not its best, nor a first call's."""
        is_known = self._incumbent.is_torch and len(self._incumbents_times) >= _CALLS_OF_INCUMBENT
        return statistics.median(self._incumbents_times) if is_known else None

    def run(self, *operands: Tensor | None) -> Tensor:
        if self._incumbent.problem.has_constant_weight and operands[1] is not None:
            self._weights.add(operands[1].data_ptr())
        is_repaid = self._used_seconds >= self._packing_seconds * len(self._weights)
        choice = self._challenger if self._challenger and is_repaid else self._incumbent
        start, packing = time.perf_counter(), counters.packing_seconds
        output = choice.run(*operands)
        seconds = time.perf_counter() - start - (counters.packing_seconds - packing)
        if choice is self._incumbent:
            self._note_incumbents(seconds)
        else:
            self._note_challengers(choice, seconds)
        return output

    def _note_incumbents(self, seconds: float) -> None:
        self._used_seconds += seconds
        if len(self._incumbents_times) < _MOST_CALLS:
            self._incumbents_times.append(seconds)
        is_timed = len(self._incumbents_times) >= _CALLS_OF_INCUMBENT
        if is_timed and not self._challenger and self._used_seconds >= _PREPARING_SECONDS:
            self._challenger = self._likeliest_kernel()
            self.winner = None if self._challenger else self._incumbent

    def _note_challengers(self, challenger: Choice, seconds: float) -> None:
        self._challengers_times.append(seconds)
        if len(self._challengers_times) >= _CALLS_OF_CHALLENGER:
            has_won = _MARGIN * min(self._challengers_times) < min(self._incumbents_times)
            self.winner = challenger if has_won else self._incumbent
            challenger.compare_with(self.torch_seconds)

    def _likeliest_kernel(self) -> Choice | None:
        problem = self._incumbent.problem
        for source in candidates.usable_sources(problem).values():
            offered = candidates.offered(problem, source) if source.is_for_any_size else None
            for trial in self._limits.admitted(offered or []):
                with suppress(Exception):
                    self._packing_seconds = source.packed_bytes(problem) / BYTES_PACKED_A_SECOND
                    return Choice(
                        problem, trial.plan, False, "ahead in the job's own calls", (trial,)
                    )
        return None
