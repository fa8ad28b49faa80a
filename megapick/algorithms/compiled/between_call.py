"""A call of a norm's or a pooling's kernel, apart from its threads and its dtype."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megapick.algorithms.compiled import blocking, library
from megapick.algorithms.compiled.contract import Norm, Stage
from megapick.core.problem import TensorSpec

Shape = tuple[int, ...]
Given = dict[str, Any]  # an operator's arguments by name


class BetweenCall(NamedTuple):
    function: str
    fields: dict[str, Any]
    layout: TensorSpec  # of the input
    output: TensorSpec
    weight: Tensor | None = None
    bias: Tensor | None = None
    epsilon: float = 0.0
    is_staged: bool = False  # the threads make partial sums, and then one finishes
    split: blocking.Axis = blocking.WHOLE  # what may be divided further
    copies: int = 1  # the tasks, before that is cut

    def bind(self, threads: int, dtype: torch.dtype) -> library.Bound:
        fields = self.fields | {"threads": threads, "dtype": library.DTYPES.index(dtype)}
        fields["splits"] = blocking.count_parts(threads, self.split, self.copies)
        phases = [fields]
        if self.is_staged:
            phases = [
                fields | {"stage": Stage.PREPARING},
                fields | {"stage": Stage.FINISHING, "threads": 1},
            ]
        return library.bind(self.function, phases, Norm(self.epsilon))
