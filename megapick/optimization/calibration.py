"""A model's precisions: chosen once for all traces of the same weights, and checked on other calls.

A call that the choice was not made from is held out: it measures the error. If it takes the error
of all such calls over the limit, it joins the calibration, and the choice is refuted. The programs
of a refuted choice are no longer allowed, and the next one to be planned chooses again.
"""

import hashlib
import json
import weakref
from collections import Counter
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from megapick.core.problem import PRECISIONS
from megapick.core.state import Epoch
from megapick.errors import suppress, warn_once
from megapick.graph.execution.cuda_graph import Function
from megapick.graph.planning.planner import Planner
from megapick.graph.planning.precision import choice as choices
from megapick.graph.planning.precision.choice import PrecisionChoice, Subject
from megapick.graph.planning.precision.errors import Errors, Limit
from megapick.graph.planning.precision.layers import ATTENTION, Layers, Weights
from megapick.graph.planning.precision.search import PrecisionSearch, Sample
from megapick.graph.planning.reference import Reference
from megapick.report import ENOUGH_HELD_OUT, PrecisionReport
from megapick.runtime import layouts, packing
from megapick.runtime.devices import DEVICES
from megapick.selection import selector
from megapick.store.files import open_store
from megapick.strategy import Strategy


def digest_of(inputs: Sequence[Any]) -> bytes:
    tensors = [x.contiguous() for x in inputs if torch.is_tensor(x) and x.is_cpu]
    return packing.hash_of(tensors)


@dataclass
class PrecisionState:
    """Of one set of weights."""

    choice: PrecisionChoice | None = None
    is_final: bool = False  # it is from the user's `calibration`, so no real call changes it
    held_out: Errors = field(default_factory=Errors)
    is_refuted: bool = False  # so the next program chooses again
    limit: Limit | None = None  # for a piece of a model whose whole was over the usual one
    # The digests of the inputs that it was chosen on, and of the held-out ones.
    used: set[bytes] = field(default_factory=set)
    checked: set[bytes] = field(default_factory=set)
    weights: Weights = field(default_factory=dict)

    @property
    def is_narrow(self) -> bool:
        return self.choice is not None and any(self.choice.layers.values())

    def wants(self, inputs: Sample) -> bool:
        """Whether a real call should be checked."""
        return self.held_out.calls < ENOUGH_HELD_OUT and self.is_narrow and self._is_new(inputs)

    def _is_new(self, inputs: Sample) -> bool:
        return (digest := digest_of(inputs)) not in self.used and digest not in self.checked

    def refute(self, limit: Limit | None = None) -> None:
        self.is_refuted, self.limit = True, limit or self.limit

    def holds_on(self, inputs: Sample, program: Function, reference: Reference) -> bool:
        assert self.choice is not None
        if not self._is_new(inputs):
            return True
        outputs = None
        with suppress(Exception), reference.same_random_numbers():
            outputs = program(inputs), reference(inputs)
        if outputs is None:
            return True  # a bad call, which raises again when it is answered
        errors = Errors.of_call(*outputs)
        self.checked.add(digest_of(inputs))
        self.held_out = self.held_out.and_(errors)
        return self.choice.limit.measure(self.held_out) <= self.choice.limit.amount


@dataclass
class Precisions:
    """A model's, by the digest of their weights. Each lives as long as a program of those does."""

    known: MutableMapping[str, PrecisionState] = field(default_factory=weakref.WeakValueDictionary)
    pickled: dict[str, Any] = field(default_factory=dict)  # as `as_data` gave them
    of_whole: Errors | None = None  # of a model with graph breaks, on held-out calls
    of_calls: str = ""  # the digest of the user's `calibration`, while that is in use

    def choose_and_apply(
        self, planner: Planner, samples: list[Sample], epoch: Epoch
    ) -> PrecisionState:
        """Gives the planner its narrow layers. With no `samples`, its example becomes the first."""
        digest = planner.reference.digest_of_weights()
        own = self.known.setdefault(digest, self._unpickled(digest) or PrecisionState())
        layers = Layers(planner, own.weights)
        if own.choice is None or own.is_refuted:
            samples[:] = samples or [layouts.copies(planner.example)]
            own.choice = self._choose(layers, samples, digest, own, epoch)
            self.of_whole = None
            own.is_refuted, own.held_out, own.checked = False, Errors(), set()
            own.is_final = bool(self.of_calls)
            if not (own.is_narrow or any(one.is_narrow for one in self.known.values())):
                _warn_of_no_gain(planner, own.choice)
        layers.apply(own.choice.layers)
        for key, choice in list(own.weights):
            if own.choice.layers.get(key) != choice:
                del own.weights[key, choice]
        if layers.nodes.keys() - own.choice.layers.keys():
            warn_once(
                (planner.name, "new layers"),
                f"some layers of {planner.name} stay wide "
                "in some calls, since the calibration fused them in another way",
            )
        return own

    def _choose(
        self, layers: Layers, samples: list[Sample], digest: str, own: PrecisionState, epoch: Epoch
    ) -> PrecisionChoice:
        planner, before, device = layers.planner, own.choice, DEVICES[torch.device("cpu")]
        assert device is not None
        limits = epoch.limits(selector.wants_reproducible(epoch, device))
        round = before.round + 1 if before else 0
        request = repr((digest, sorted(layers.nodes), planner.options, self.of_calls, round))
        subject = Subject(planner.name, device, hashlib.sha256(request.encode()).hexdigest()[:32])
        # Another process's second choice answers its own calls, and not those that failed here.
        is_shared = bool(self.of_calls) or not before
        is_stored = is_shared and (limits.reproducible or Strategy.PROFILE in epoch.strategy)
        store = open_store(epoch.settings.cache_dir) if is_stored else None
        if store and (stored := choices.load(store, subject, limits)):
            own.used.update(map(digest_of, samples if self.of_calls else ()))
            return stored
        own.used.update(map(digest_of, samples))
        # Graphs with some layers in common, as a decoder's first and later steps, then share them.
        made = [one.choice for one in (*self.known.values(), own) if one.choice]
        known = {key: layer for one in made for key, layer in one.layers.items()}
        measures_again = before is not None and len(samples) > before.errors.calls
        found = PrecisionSearch(layers, samples, epoch, limits).run(
            known, measures_again, own.limit
        )
        found = found._replace(round=round)
        return choices.save(store, subject, limits, found) if store else found

    def as_data(self) -> dict[str, Any]:
        """For a copy or a pickle of the model."""
        own = {k: [v.choice, v.is_final, v.held_out] for k, v in self.known.items() if v.choice}
        return json.loads(json.dumps({"choices": self.pickled | own, "of_whole": self.of_whole}))

    @classmethod
    def from_data(cls, data: dict[str, Any] | None) -> "Precisions":
        if data is None:
            return cls()
        of_whole = data["of_whole"] and Errors.from_data(data["of_whole"])
        return cls(pickled=data["choices"], of_whole=of_whole)

    def _unpickled(self, digest: str) -> PrecisionState | None:
        if digest not in self.pickled:
            return None
        choice, is_final, held_out = self.pickled[digest]
        errors = Errors.from_data(held_out)
        return PrecisionState(PrecisionChoice.from_data(choice), is_final, errors)

    def report(self, asked: str) -> PrecisionReport | None:
        """With the worst error of the model's graphs."""
        chosen = [(one.choice, one.held_out) for one in self.known.values() if one.choice]
        if not chosen:
            return None
        layers = {key: one for choice, _ in chosen for key, one in choice.layers.items()}
        counts = Counter(one and one.precision for key, one in layers.items() if key != ATTENTION)
        errors = [held_out if held_out.calls else choice.errors for choice, held_out in chosen]
        errors = [self.of_whole] if self.of_whole else errors
        return PrecisionReport(
            asked=asked,
            layers={
                name or "wide": counts[name] for name in (*PRECISIONS[::-1], None) if counts[name]
            },
            sensitive=len({key for choice, _ in chosen for key in choice.sensitive}),
            rms_error=max(one.rms for one in errors),
            largest_error=max(one.largest for one in errors),
            calibration_calls=min(choice.errors.calls for choice, _ in chosen),
            held_out_calls=min(held_out.calls for _, held_out in chosen),
            graphs=len(errors),
        )


def _warn_of_no_gain(planner: Planner, choice: PrecisionChoice) -> None:
    why = "none of its layers can be narrower, or would be faster so on this processor"
    if choice.sensitive:
        why = f"narrower layers put the error over {choice.limit.amount:.2g}; raise `tolerance`"
    message = f"{planner.name} gains nothing from precision={planner.options.precision!r}"
    warn_once(message, f"{message}, since {why}")
