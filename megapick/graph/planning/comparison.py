"""Whether a program's outputs are the model's."""

import math
from typing import Any

import torch

from megapick.errors import reraise_if_fatal, summarise, suppress
from megapick.graph.capture import snapshot
from megapick.graph.capture.dry_run import DryRun
from megapick.graph.execution.cuda_graph import Function
from megapick.graph.planning.probes import Probe
from megapick.runtime.torch_internals import pytree
from megapick.tuning.closeness import distance, is_continuous

# Of an output's largest value. A layer's rounding is far less, but a model has many layers.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# Past that, a program may be this many times as far from float64 as the model itself is,
_TIMES_THE_MODELS_ERROR = 8
# unless the model has lost so many digits that this would admit anything.
_MOST_TOLERANCES, _MOST_ERROR = 100, 0.25


def default_tolerance(dtype: torch.dtype, precision: str) -> float:
    narrower = {"tf32": torch.float16, "float16": torch.bfloat16, "bf16": torch.bfloat16}
    return _TOLERANCE[narrower.get(precision, dtype)]


class Comparison:
    """`tolerance` is the user's, and holds exactly; `default` is for the layers' arithmetic."""

    def __init__(
        self, model: DryRun, probes: list[Probe], default: float, tolerance: float | None
    ) -> None:
        self._model, self._probes = model, probes
        self._default, self._tolerance = default, tolerance
        self._in_float64: dict[str, list[Any] | None] = {}

    def difference(self, program: Function, on_extremes: Function | None = None) -> str | None:
        """The first output that is not equal within tolerance, in words."""
        for probe in self._probes:
            try:
                with self._model.same_random_numbers():
                    outputs = ((probe.is_extreme and on_extremes) or program)(probe.inputs)
            except (RuntimeError, IndexError) as error:
                reraise_if_fatal(error)
                return f"it raised {summarise(error)} on {probe.name}"
            if len(outputs) != len(probe.outputs):
                return f"there are {len(outputs)} outputs, not {len(probe.outputs)}"
            for index, output in enumerate(outputs):
                if complaint := self._complaint(output, probe, index):
                    return f"{self._name_of(index)} {complaint}, on {probe.name}"
        return None

    def difference_on(self, probe: Probe, program: Function) -> str | None:
        return Comparison(self._model, [probe], self._default, self._tolerance).difference(program)

    def _complaint(self, ours: Any, probe: Probe, index: int) -> str | None:
        theirs = probe.outputs[index]
        if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
            is_equal = type(ours) is type(theirs) and ours == theirs
            return None if is_equal else f"is {ours!r:.40}, not {theirs!r:.40}"
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return "has another shape or dtype"
        allowed = self._tolerance
        if allowed is None:
            allowed = max(self._default, _TOLERANCE.get(theirs.dtype, 0))
        error = distance(ours, theirs)
        if error <= (allowed if is_continuous(theirs) else 0):
            return None
        if (self._tolerance is None or probe.is_extreme) and (exact := self._exact(probe)):
            limit = _TIMES_THE_MODELS_ERROR * distance(theirs, exact[index])
            most = math.inf if probe.is_extreme else min(_MOST_TOLERANCES * allowed, _MOST_ERROR)
            is_near = math.isfinite(limit) and distance(ours, exact[index]) <= min(limit, most)
            # Further from the model, it is no rounding: in float64 the model does something else.
            if is_near and (error <= 2 * most or not is_continuous(theirs)):
                return None
        if is_continuous(theirs):
            return f"differs by {error:.1e} of its largest value, where {allowed:.0e} is allowed"
        # As when two classes tie in a few of a picture's pixels.
        return None if error <= allowed else f"has other values in {error:.1%} of its places"

    def _exact(self, probe: Probe) -> list[Any] | None:
        """The outputs in float64, if the model runs in it. Made only when there is doubt."""
        if probe.name not in self._in_float64:
            self._in_float64[probe.name] = None
            with suppress(Exception):
                if not self._model.effects.draws:
                    wide = {id(x): _widened(x) for x in probe.inputs}
                    inputs = [wide[id(x)] for x in probe.inputs]
                    args, kwargs = pytree.tree_unflatten(inputs, self._model.input_structure)
                    outputs = snapshot.take(self._model.model).double()(*args, **kwargs)
                    self._in_float64[probe.name] = pytree.tree_leaves(outputs)
        return self._in_float64[probe.name]

    def _name_of(self, index: int) -> str:
        with suppress(Exception):  # not every container names its parts
            path = self._model.output_paths()[index]
            return f"output{pytree.keystr(path)}" if path else "the output"
        return f"output {index}"


def _widened(leaf: Any) -> Any:
    return leaf.double() if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf
