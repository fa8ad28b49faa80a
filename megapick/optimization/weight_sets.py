"""The weights that a graph has been called with, each set with the programs made from it."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from megapick.core import state
from megapick.graph import ir
from megapick.graph.capture.to_aten import Lowered
from megapick.graph.execution.memory import LARGEST_OWNED
from megapick.optimization.calibration import PrecisionState
from megapick.optimization.owner import Declined, Owner
from megapick.optimization.variant import Variant
from megapick.optimization.watching import Trust, WeightWatch
from megapick.runtime import packing

_MOST_SETS = 256  # of weights that one graph serves, as a model's repeated blocks are


@dataclass
class WeightSet:
    constants: list[int]  # places among the graph's arguments
    inputs: list[int]  # those of the program's inputs
    watch: WeightWatch
    checked_at: int  # on the clock of its owner
    is_private: bool  # when it was made
    changes: int  # in successive calls
    variants: dict[Hashable, list[Variant]] = field(default_factory=dict)  # by torch's flags
    references: list[Any] = field(default_factory=list)  # weak ones, whose callbacks drop the set
    precision: PrecisionState | None = None  # under `precision=`
    samples: list[Sequence[Any]] = field(default_factory=list)  # inputs that it was chosen on


class WeightSets:
    def __init__(self, owner: Owner, lowered: Lowered, examples: Sequence[Any] | None) -> None:
        """Dynamo shares the graph of a part among the instances of its class.

        Their parameters tell them apart. `examples` is None for a graph that has one model.
        """
        self._owner, self._lowered = owner, lowered
        self._key_places: list[int] = []
        if examples is not None:
            places = lowered.weights
            parameters = [p for p in places if isinstance(examples[p], torch.nn.Parameter)]
            self._key_places = parameters or places[:1]
        self.known: dict[tuple[int, ...], WeightSet] = {}
        # The places of tensors that a module writes to, or replaces in each call.
        self._states = set(lowered.written)

    def find(self, arguments: Sequence[Any]) -> WeightSet:
        """A new set, with no program yet, if a weight has changed."""
        owner, places = self._owner, self._lowered.weights
        key = tuple([id(arguments[place]) for place in self._key_places])
        known = self.known.get(key)
        # Another process can write to shared memory, where a queue moves what it sends.
        first = arguments[places[0]] if places and owner.is_private else None
        if first is not None and first.is_cpu and first.is_shared():
            owner.expose()
        if known and owner.is_unchanged_since(known.checked_at):
            return known
        now = owner.now()
        trust = Trust.COUNTERS if state.current.settings.frozen_weights else Trust.NONE
        if owner.is_private:
            trust = Trust.PRIVATE
        if known and self._is_unchanged(known, arguments, trust):
            known.changes, known.checked_at = 0, now
            return known
        with state.optimizing_lock:
            if self.known.get(key) is not known:
                return self.find(arguments)  # another thread has seen to it
            new = self._new_set(arguments, known, trust)
            self._keep(key, new, arguments)
            return new

    @staticmethod
    def _is_unchanged(known: WeightSet, arguments: Sequence[Any], trust: Trust) -> bool:
        # Without a hash, nothing tells what became of the constants of a private model.
        if not known.watch.can_hash and (trust is Trust.NONE or known.is_private):
            return False
        return not known.watch.sees_change([arguments[p] for p in known.constants], trust)

    def _new_set(self, arguments: Sequence[Any], old: WeightSet | None, trust: Trust) -> WeightSet:
        now = self._owner.now()
        weights, changes = self._lowered.weights, old.changes + 1 if old else 0
        if trust is Trust.NONE and not all(arguments[place].is_cpu for place in weights):
            why = "its weights on a GPU cannot be checked for changes; set frozen_weights"
            raise Declined(why, self._owner.by_operators(why))
        if old and changes > 1:
            replaced = old.watch.replaced([arguments[place] for place in old.constants])
            self._states.update(old.constants[index] for index in replaced)
        written = ir.storages([arguments[place] for place in self._lowered.written])
        constants = [
            place
            for place in weights
            if place not in self._states
            and _is_watchable(arguments[place], trust)
            and written.isdisjoint(ir.storages(arguments[place]))
        ]
        in_place = _large_tables(self._lowered)
        copied = [arguments[place] for place in constants if place not in in_place]
        return WeightSet(
            constants,
            self._lowered.inputs + [place for place in weights if place not in constants],
            WeightWatch([arguments[place] for place in constants], copied),
            now,
            trust is Trust.PRIVATE,
            changes if old and old.constants == constants else 0,
        )

    def _keep(self, key: tuple[int, ...], new: WeightSet, arguments: Sequence[Any]) -> None:
        sets = weakref.ref(self)

        def forget(_: object) -> None:
            if alive := sets():
                alive.known.pop(key, None)

        new.references = [weakref.ref(arguments[place], forget) for place in self._key_places]
        self.known.pop(key, None)
        state.remember(self.known, key, new, _MOST_SETS)


def _is_watchable(weight: torch.Tensor, trust: Trust) -> bool:
    """On a GPU nothing tells of a write to BatchNorm's statistics, or to an inference tensor."""
    is_uncounted = packing.may_be_statistics(weight) or weight.is_inference()
    return weight.is_cpu or trust is Trust.PRIVATE or not is_uncounted


def _large_tables(lowered: Lowered) -> set[int]:
    """The places of the embeddings that a program reads where they lie, and so need no hash."""
    placeholders = lowered.graph.find_nodes(op="placeholder")
    inputs, weights = placeholders[: len(lowered.inputs)], placeholders[len(lowered.inputs) :]
    from_inputs = {node for node in inputs if ir.value_of(node)}
    for node in lowered.graph.nodes:
        if node.op == "call_function" and not from_inputs.isdisjoint(ir.sources_of_values(node)):
            from_inputs.add(node)
    tables = set()
    for place, node in zip(lowered.weights, weights, strict=True):
        value = ir.known_value(node)
        # A lookup at constant indices is done once, and its result is kept.
        is_looked_up = all(
            ir.operator_name(user) == "embedding" and user.args[1] in from_inputs
            for user in node.users
        )
        if is_looked_up and value.spec.numel * value.dtype.itemsize > LARGEST_OWNED:
            tables.add(place)
    return tables
