"""Whether a program's outputs are the model's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megapick.errors import reraise_if_fatal, summarise, suppress
from megapick.graph.execution.cuda_graph import Function
from megapick.graph.planning.probes import Probe
from megapick.graph.planning.reference import Reference
from megapick.tuning.closeness import distance, is_continuous

# Of an output's largest value. A layer's rounding is far less, but a model has many layers.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# Past that, a program may be this many times as far from float64 as the model itself is,
_TIMES_THE_MODELS_ERROR = 8
# unless the model has lost so many digits that this would admit anything.
_MOST_TOLERANCES, _MOST_ERROR = 100, 0.25
_TIMES_IN_HALF = 2
# An element is measured against its own size plus the median's, with so many times the tolerance.
_ROOM_FOR_AN_ELEMENT = 30
_MOST_COMPARED = 1 << 18  # elements of an output, which bounds the time and the memory


def default_tolerance(dtype: torch.dtype, precision: str) -> float:
    narrower = {"tf32": torch.float16, "float16": torch.bfloat16, "bf16": torch.bfloat16}
    return _TOLERANCE[narrower.get(precision, dtype)]


class Comparison:
    """`tolerance` is the user's, and holds exactly; `default` is for the layers' arithmetic."""

    def __init__(self, reference: Reference, default: float, tolerance: float | None) -> None:
        self._reference, self._default, self._tolerance = reference, default, tolerance
        self._in_float64: dict[str, list[Any] | None] = {}

    def difference(self, program: Function, probes: Sequence[Probe]) -> str | None:
        """The first output that is not equal within tolerance, in words."""
        for probe in probes:
            try:
                with self._reference.same_random_numbers():
                    outputs = program(probe.inputs)
            except (RuntimeError, IndexError) as error:
                reraise_if_fatal(error)
                return f"it raised {summarise(error)} on {probe.name}"
            for index, output in enumerate(outputs):
                if complaint := self._complaint(output, probe, index):
                    name = f"output {index}" if outputs[1:] else "the output"
                    return f"{name} {complaint}, on {probe.name}"
        return None

    def _complaint(self, ours: Any, probe: Probe, index: int) -> str | None:
        theirs = probe.outputs[index]
        if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
            is_equal = type(ours) is type(theirs) and ours == theirs
            return None if is_equal else f"is {ours!r:.40}, not {theirs!r:.40}"
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return "has another shape or dtype"
        allowed, measure = self._tolerance, distance
        if allowed is None:
            allowed, measure = max(self._default, _TOLERANCE.get(theirs.dtype, 0)), _strict_distance
        error = measure(ours, theirs)
        if error <= (allowed if is_continuous(theirs) else 0):
            return None
        exact = None if self._tolerance is not None else self._exact(probe)
        if exact and self._is_rounding(ours, theirs, exact[index], allowed):
            return None
        if not is_continuous(theirs):
            # As when two classes tie in a few of a picture's pixels.
            return None if error <= allowed else f"has other values in {error:.1%} of its places"
        if error > distance(ours, theirs):
            return f"has an element that differs by {error * _ROOM_FOR_AN_ELEMENT:.1e} of its size"
        return f"differs by {error:.1e} of its largest value, where {allowed:.0e} is allowed"

    def _is_rounding(self, ours: Tensor, theirs: Tensor, exact: Tensor, allowed: float) -> bool:
        own_error, models_error = (_strict_distance(one, exact) for one in (ours, theirs))
        if not (
            math.isfinite(models_error) and own_error <= _TIMES_THE_MODELS_ERROR * models_error
        ):
            return False
        # In half precision a deep model can lose all its digits on one input.
        if (
            self._default >= _TOLERANCE[torch.float16]
            and own_error <= _TIMES_IN_HALF * models_error
        ):
            return True
        # Further from the model, it is no rounding: in float64 the model does something else.
        most = min(_MOST_TOLERANCES * allowed, _MOST_ERROR)
        is_near = distance(ours, theirs) <= 2 * most or not is_continuous(theirs)
        return is_near and distance(ours, exact) <= most

    def _exact(self, probe: Probe) -> list[Any] | None:
        """The outputs in float64, if the graph runs in it. Made only when there is doubt."""
        if probe.name not in self._in_float64:
            self._in_float64[probe.name] = None
            with suppress(Exception), self._reference.same_random_numbers():
                self._in_float64[probe.name] = self._reference.in_float64(probe.inputs)
        return self._in_float64[probe.name]


def _strict_distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """By element too, since one huge value, such as a masked logit, would hide all others."""
    whole = distance(actual, expected)
    if not (expected.is_floating_point() and expected.numel() and math.isfinite(whole)):
        return whole
    step = 1 + expected.numel() // _MOST_COMPARED | 1
    actual, expected = (
        t.reshape(-1)[::step].double().nan_to_num(0, 0, 0) for t in (actual, expected)
    )
    sizes = expected.abs()
    if not (typical := float(sizes[sizes > 0].median().nan_to_num(0))):
        return whole
    return max(
        whole, float(((actual - expected).abs() / (sizes + typical)).max()) / _ROOM_FOR_AN_ELEMENT
    )
