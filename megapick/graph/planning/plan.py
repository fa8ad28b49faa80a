"""What was decided for a graph, and its place in the profile store."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from torch.fx import Graph, Node, map_arg

from megapick.core.algorithm import TORCH, Attributes, Plan, Step
from megapick.core.device import Device
from megapick.core.operators import OPERATORS
from megapick.core.problem import TensorSpec
from megapick.core.trial import Limits, Trial
from megapick.errors import reraise_if_fatal, summarise
from megapick.graph import ir
from megapick.graph.execution.decisions import spec_from
from megapick.graph.passes import layout
from megapick.migrations import store as migrations
from megapick.runtime import registry
from megapick.runtime.devices import DEVICES
from megapick.selection import pins
from megapick.store.entry import Entry
from megapick.store.fields import MALFORMED, amount, typed
from megapick.store.files import Key, Store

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
    # Of each layer's problem when it was tuned, so that a first call at another size finds it.
    operands: dict[str, tuple[TensorSpec | None, ...]] = field(default_factory=dict)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(vars(GraphPlan()) | saved)  # a pickle may lack the newer fields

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
            {key: tuple(map(spec_from, specs)) for key, specs in data.get("operands", {}).items()},
        )


class Subject:
    """A fused graph as the store knows it: its operators and shapes, and no weight's values."""

    def __init__(self, name: str, graph: Graph, with_sizes: bool = True) -> None:
        """Without sizes it is an outline, of just the nodes that a plan speaks of.

        A model's traces, such as those for a batch of one and of more, mostly have one outline.
        """
        dtype, location = ir.layers(graph)[0][1].weight.kind
        device = DEVICES[location]
        assert device is not None
        self.device: Device = device
        inputs = filter(None, map(ir.value_of, graph.find_nodes(op="placeholder")))
        shapes = ["x".join(map(str, v.spec.shape)) for v in inputs] if with_sizes else ["any size"]
        text = "\n".join(_descriptions(graph) if with_sizes else _outline(graph))
        self._data = {
            "op": SOURCE,
            "title": " ".join([name, *shapes, str(dtype).removeprefix("torch."), device.kind]),
            "digest": hashlib.sha256(text.encode()).hexdigest()[:32],
            "device": device.kind,
            "switches": device.flags(OPERATORS["conv"].family, dtype).as_data(),
        }

    def __str__(self) -> str:
        return re.sub(r"((?: \d[\dx]*){4})(?: \d[\dx]*)+", r"\1 ...", str(self._data["title"]))

    def as_data(self) -> dict[str, Any]:
        return self._data


def _descriptions(graph: Graph) -> Iterator[str]:
    def name_or_size(argument: Node) -> Any:
        known = ir.info(argument)
        return argument.name if known.size is None else known.number

    for node in graph.nodes:
        if ir.info(node).size is None:
            given, value = map_arg((node.args, node.kwargs), name_or_size), ir.value_of(node)
            yield f"{node.name} {_work_of(node)} {given} {value and (value.spec, value.dtype)}"


def _outline(graph: Graph) -> Iterator[str]:
    images = set(layout.images(graph))
    for node in graph.nodes:
        if node in images or node.target in (ir.layer, ir.attention):
            value = ir.value_of(node)
            kind = value and (len(value.sizes), value.dtype)
            yield f"{node.name} {_work_of(node)} {len(node.all_input_nodes)} {kind}"


def _work_of(node: Node) -> Any:
    if layer := ir.layer_of(node):
        work = layer.params, layer.weight.spec.shape, layer.bias is None, layer.activation
        return (*work, layer.precision) if layer.precision else work
    if precision := ir.info(node).attention_precision:
        return ir.info(node).attention, precision
    return ir.info(node).attention or ir.operator_name(node) or getattr(node.target, "__name__", "")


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


def load_released(store: Store, subject: Subject, limits: Limits, graph: Graph) -> GraphPlan | None:
    own, nodes = Key.of(subject), set(map(ir.key_of, graph.nodes))
    layers = [ir.key_of(node) for node, _ in ir.layers(graph)]
    for key, entry in store.entries(own.machine):
        if migrations.is_same_graph(key.problem, own.problem):
            plan = _standing(entry, limits, store, of_any_version=True)
            if plan and migrations.is_plan_of(plan, nodes, layers):
                return plan
    return None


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
