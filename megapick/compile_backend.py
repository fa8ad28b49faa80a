"""`torch.compile(backend="megapick")`: the programs of `optimize`, for each graph of Dynamo's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from megapick.errors import SettingError
from megapick.graph.planning.planner import Options
from megapick.optimization.compiled_graph import CompiledGraph, plain_name
from megapick.optimization.owner import Owner
from megapick.runtime import torch_internals

_MODES = (None, "default", "reduce-overhead")


def _options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode not in _MODES:
        raise SettingError(
            f"the megapick back end has no mode {mode!r}: it takes 'default' and "
            "'reduce-overhead', and tunes as mp.set_execution_strategy says"
        )
    if unknown := sorted(set(options or ()) - set(Options._fields)):
        raise SettingError(
            f"the megapick back end has no option {unknown[0]!r}: it takes "
            f"{', '.join(Options._fields)}, and mp.configure takes the settings"
        )
    return Options.checked(**{"cuda_graph": mode == "reduce-overhead", **(options or {})})


def compile_graph(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    owner = Owner("a compiled graph", _options(mode, options))
    if torch_internals.WHY_UNSUPPORTED:
        return graph
    compiled = CompiledGraph(owner, graph, examples, plain_name)
    if not compiled.unpacked.places:
        return compiled
    return lambda *arguments: compiled(*compiled.unpacked.arguments(arguments))
