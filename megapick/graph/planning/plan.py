"""What was decided for a graph, and its place in the profile store."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch.fx import Graph, map_arg

from megapick.core.algorithm import TORCH, Attributes, Plan, Step
from megapick.core.device import Device
from megapick.core.operators import OPERATORS
from megapick.core.trial import Limits, Trial
from megapick.errors import reraise_if_fatal, summarise
from megapick.graph import ir
from megapick.runtime import registry
from megapick.selection import pins
from megapick.store.entry import Entry
from megapick.store.fields import MALFORMED, amount, typed
from megapick.store.files import Store

SOURCE = "graph"


@dataclass(frozen=True)
class GraphPlan:
    channels_last: list[str] = field(default_factory=list)  # nodes, by their keys
    merged: list[str] = field(default_factory=list)  # the first product of each merged group
    compiles: bool = False  # whether C functions may serve between the layers
    keeps_plain: bool = False
    # For the report: the whole model's time before and after, and the same for each row.
    seconds: list[float] = field(default_factory=list)
    rows: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def from_step(cls, step: Step) -> "GraphPlan":
        data = json.loads(step.config)

        def pair(times: Any) -> list[float]:
            before, after = map(amount, times)
            return [before, after]

        return cls(
            [typed(key, str) for key in data["channels_last"]],
            [typed(key, str) for key in data["merged"]],
            typed(data["compiles"], bool),
            typed(data["keeps_plain"], bool),
            pair(data["seconds"]),
            {key: pair(times) for key, times in data["rows"].items()},
        )


class Subject:
    """A fused graph as the store knows it: its operators and shapes, and no weight's values."""

    def __init__(self, name: str, graph: Graph, device: Device) -> None:
        self.device = device
        inputs = filter(None, map(ir.value_of, graph.find_nodes(op="placeholder")))
        shapes = ("x".join(map(str, value.spec.shape)) for value in inputs)
        dtype = ir.layers(graph)[0][1].weight.dtype
        text = "\n".join(_describe(node) for node in graph.nodes if ir.info(node).number is None)
        self._data = {
            "op": SOURCE,
            "title": " ".join([name, *shapes, str(dtype).removeprefix("torch."), device.kind]),
            "digest": hashlib.sha256(text.encode()).hexdigest()[:32],
            "device": device.kind,
            "switches": device.flags(OPERATORS["conv"].family, dtype).as_data(),
        }

    def __str__(self) -> str:
        return str(self._data["title"])

    def as_data(self) -> dict[str, Any]:
        return self._data


def _describe(node: torch.fx.Node) -> str:
    layer, value = ir.layer_of(node), ir.value_of(node)
    what: Any = (ir.operator_name(node) and node.target) or getattr(node.target, "__name__", "")
    if layer:
        what = (layer.params, layer.weight.spec.shape, layer.bias is None, layer.activation)
    given = map_arg((node.args, node.kwargs), _name_or_number)
    return f"{node.name} {what} {given} {value and (*value[:2], value.location.type)}"


def _name_or_number(node: torch.fx.Node) -> Any:
    number = ir.info(node).number
    return node.name if number is None else number


def _version() -> str:
    """Other algorithms make other layouts best."""
    sources = sorted((source.name, source.version) for source in registry.all_sources())
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:12]


def _standing(
    entry: Entry, limits: Limits, store: Store, of_any_version: bool = False
) -> GraphPlan | None:
    for step, *_ in entry.pins.get(limits.key, ()):
        try:
            if limits.reproducible or of_any_version or step.version == _version():
                return GraphPlan.from_step(step)
        except MALFORMED as error:
            reraise_if_fatal(error)
            store.warn(f"ignoring a damaged plan: {summarise(error)}")
    return None


def load(
    store: Store, subject: Subject, limits: Limits, of_any_version: bool = False
) -> GraphPlan | None:
    return _standing(store.load(subject), limits, store, of_any_version)


def save(store: Store, subject: Subject, limits: Limits, plan: GraphPlan) -> GraphPlan | None:
    """Offer a plan, and get back the first that was stored; None if none could be."""
    name = "plain" if plan.keeps_plain else "optimized"
    steps: Plan = (Step(SOURCE, _version(), name, json.dumps(asdict(plan))),)
    before, after = plan.seconds
    times = {(Step(TORCH, "1", TORCH),): before, steps: before if plan.keeps_plain else after}

    def add(entry: Entry) -> None:
        if pins.add_unless(_standing(entry, limits, store), entry, limits, steps):
            entry.record(Trial(p, Attributes(), 0, "ok", "", t, t) for p, t in times.items())

    if (stored := store.update(subject, add)) is not None:
        return _standing(stored, limits, store)
    if limits.reproducible:
        return None
    entry = store.load(subject)
    add(entry)
    store.remember(subject, entry)
    return plan
