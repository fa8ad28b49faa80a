"""While a search waits, the job's own calls compare the rule's pick with our likeliest kernel.

That kernel needs no verifying, so no call is made that the job has not asked for. The
incumbent runs before it and once more after it, since a job's first calls can take twice as long.
"""

import statistics
import time
from collections import deque

from torch import Tensor

from megapick.core.state import counters
from megapick.core.trial import Limits
from megapick.errors import suppress
from megapick.runtime import registry
from megapick.runtime.prepared import BYTES_PACKED_A_SECOND, Choice
from megapick.selection import candidates

_CALLS = 2  # of each in a row, since the first may load code or fault in pages
_MOST_CALLS = 64  # whose times are kept
_PREPARING_SECONDS = 3e-3  # several times what it takes to list and prepare a kernel
_SHORTEST_CALL = 1e-6  # seconds
_MARGIN = 1.15


class Duel:
    def __init__(self, incumbent: Choice, limits: Limits) -> None:
        self._incumbent, self._limits = incumbent, limits
        self._challenger: Choice | None = None
        self._incumbents_times = deque[float](maxlen=_MOST_CALLS)
        self._challengers_times: list[float] = []
        self._used_seconds = self._packing_seconds = 0.0
        self._weights: set[int] = set()  # layers share a problem, and each has its own to pack
        self.winner = incumbent if registry.is_for_any_size(incumbent.plan) else None

    @property
    def torch_seconds(self) -> float | None:
        """As the job itself would have run it."""
        is_known = self._incumbent.is_torch and len(self._incumbents_times) >= _CALLS
        return statistics.median(self._incumbents_times) if is_known else None

    def run(self, *operands: Tensor | None) -> Tensor:
        if self._incumbent.problem.has_constant_weight and operands[1] is not None:
            self._weights.add(operands[1].data_ptr())
        is_repaid = self._used_seconds >= self._packing_seconds * len(self._weights)
        is_due = is_repaid and len(self._challengers_times) < _CALLS
        choice = self._challenger if self._challenger and is_due else self._incumbent
        start, packing = time.perf_counter(), counters.packing_seconds
        output = choice.run(*operands)
        seconds = time.perf_counter() - start - (counters.packing_seconds - packing)
        seconds = max(seconds, _SHORTEST_CALL)  # another thread's packing is counted too
        if choice is self._incumbent:
            self._note_incumbents(seconds)
        else:
            self._challengers_times.append(seconds)
        return output

    def _note_incumbents(self, seconds: float) -> None:
        self._used_seconds += seconds
        self._incumbents_times.append(seconds)
        if self._challenger:
            if len(self._challengers_times) >= _CALLS:
                self._decide(self._challenger)
        elif len(self._incumbents_times) >= _CALLS and self._used_seconds >= _PREPARING_SECONDS:
            self._challenger = self._likeliest_kernel()
            self.winner = None if self._challenger else self._incumbent

    def _decide(self, challenger: Choice) -> None:
        incumbents, challengers = min(self._incumbents_times), min(self._challengers_times)
        if self._incumbent.is_torch:
            challenger.note_duel(incumbents, challengers)
        self.winner = challenger if _MARGIN * challengers < incumbents else self._incumbent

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
