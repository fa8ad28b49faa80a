"""A call of a norm's or a pooling's kernel, apart from its threads and its dtype."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megapick.algorithms.compiled import library
from megapick.core.problem import TensorSpec
from megapick.runtime.prepared import CCall

Shape = tuple[int, ...]
Given = dict[str, Any]  # an operator's arguments by name


class BetweenCall(NamedTuple):
    function: str
    fields: dict[str, Any]
    layout: TensorSpec  # of the input
    output: TensorSpec
    weight: Tensor | None = None
    bias: Tensor | None = None
    details: bytes = b""

    def bind(self, threads: int, dtype: torch.dtype) -> tuple[CCall, int]:
        """The function, and the bytes of its scratch."""
        fields = self.fields | {"threads": threads, "dtype": library.DTYPES.index(dtype)}
        # From what the threads have left in a shared scratch, one of them makes the output.
        phases = [fields, fields | {"threads": 1}] if "shared_bytes" in fields else [fields]
        function = library.bind(self.function, phases, details=self.details)
        return function, library.scratch_bytes(phases)
