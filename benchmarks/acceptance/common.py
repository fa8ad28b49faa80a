"""What the parts share."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import megapick as mp

from acceptance.journal import Journal

Row = dict[str, Any]
Rows = Iterator[Row]


class Skip(Exception):
    """This part cannot run here."""


class Run:
    def __init__(
        self,
        device: str,
        cases: Path | None,
        models: list[str] | None = None,
        until: float = math.inf,
    ) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise SystemExit("there is no GPU; --device cpu tests the script itself")
        self.device = device
        self.on_gpu = device == "cuda"
        self.cases = cases
        self.models = models
        self.until = until  # when this part's share of the time ends
        self.journal = Journal(Path(mp.get_settings().cache_dir))
        self.half = torch.bfloat16
        # The log then ends with the name of a candidate that crashes.
        logging.basicConfig(format="%(message)s")
        logging.getLogger("megapick").setLevel(logging.DEBUG)
        # A quiet fall back to torch must not pass for success.
        warnings.simplefilter("error", mp.MegapickWarning)
        torch.manual_seed(0)
        if not self.on_gpu:
            warnings.filterwarnings("ignore", ".*stayed busy")

    def steps(self, work: Callable[..., Row], cases: Iterable[tuple[Any, ...]]) -> Rows:
        """A row for each case. One that ruins the process is tried again, without the cause."""
        for index, case in enumerate(cases):
            name = f"step {index}"
            if name not in self.journal.done:
                with self.journal.running(name):
                    is_hopeless = self.journal.deaths.count(name) >= 2
                    yield {"case": str(case)[:200], "ok": False} if is_hopeless else work(*case)

    def steps_in_time(self, work: Callable[..., Row], cases: Sequence[tuple[Any, ...]]) -> Rows:
        """For a list that is longer than the part's share of a whole run."""
        for row in self.steps(work, cases):
            yield row
            left = len(cases) - len(self.journal.done) - 1
            if left and time.time() > self.until:
                yield {"not reached": left}
                return

    def randn(
        self, *shape: int, dtype: torch.dtype | None = None, last: bool = False
    ) -> torch.Tensor:
        tensor = torch.randn(shape, device=self.device).to(dtype or self.half)
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if last else tensor

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
