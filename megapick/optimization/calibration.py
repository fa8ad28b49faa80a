"""A model's precisions: chosen once for all traces of the same weights, and checked on other calls.

A call that the choice was not made from is held out: it measures the error. If that is over the
limit, the call joins the calibration, and the choice is made again.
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
from megapick.errors import warn_once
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

_MOST_WATCHED_CALLS = 16  # real ones, since a loop may repeat one input for ever


def digest_of(inputs: Sequence[Any]) -> bytes:
    tensors = [x.contiguous() for x in inputs if torch.is_tensor(x) and x.is_cpu]
    return packing.hash_of(tensors)


@dataclass
class Calibration:
    """Of one set of weights."""

    choice: PrecisionChoice | None = None
    is_final: bool = False  # it is from the user's `calibration`, so no real call changes it
    held_out: Errors = field(default_factory=Errors)
    is_refuted: bool = False  # so the next program chooses again
    limit: Limit | None = None  # for a piece of a model whose whole was over the usual one
    watched: int = 0  # calls
    # The digests of the inputs that it was chosen on, and of the held-out ones.
    used: set[bytes] = field(default_factory=set)
    checked: set[bytes] = field(default_factory=set)
    weights: Weights = field(default_factory=dict)

    @property
    def is_narrow(self) -> bool:
        return self.choice is not None and any(self.choice.layers.values())

    @property
    def wants_calls(self) -> bool:
        """Whether real calls should still be checked."""
        is_unsure = self.held_out.calls < ENOUGH_HELD_OUT and self.watched < _MOST_WATCHED_CALLS
        return is_unsure and self.is_narrow

    def holds_on(self, inputs: Sample, program: Function, reference: Reference) -> bool:
        assert self.choice is not None
        self.watched += 1
        if (digest := digest_of(inputs)) in self.used or digest in self.checked:
            return True
        with reference.same_random_numbers():
            errors = Errors.of_call(program(inputs), reference(inputs))
        self.checked.add(digest)
        self.held_out = self.held_out.and_(errors)
        limit = self.choice.limit
        # A few small outputs alone may be near zero by chance.
        is_judged_alone = self.held_out.calls >= ENOUGH_HELD_OUT or errors.rms > 2 * limit.amount
        judged = self.held_out if is_judged_alone else self.held_out.and_(self.choice.errors)
        return limit.measure(judged) <= limit.amount


@dataclass
class Calibrations:
    """A model's, by the digest of their weights. Each lives as long as a program of those does."""

    known: MutableMapping[str, Calibration] = field(default_factory=weakref.WeakValueDictionary)
    pickled: dict[str, Any] = field(default_factory=dict)  # as `as_data` gave them
    of_whole: Errors | None = None  # of a model with graph breaks, on held-out calls
    of_calls: str = ""  # the digest of the user's `calibration`, while that is in use

    def narrow(self, planner: Planner, samples: list[Sample], epoch: Epoch) -> Calibration:
        """Gives the planner its narrow layers. With no `samples`, its example becomes the first."""
        digest = planner.reference.digest_of_weights()
        own = self.known.setdefault(digest, self._unpickled(digest) or Calibration())
        layers = Layers(planner, own.weights)
        if own.choice is None or own.is_refuted:
            samples[:] = samples or [layouts.copies(planner.example)]
            own.choice = self._choose(layers, samples, digest, own, epoch)
            own.is_refuted, own.held_out, own.checked = False, Errors(), set()
            own.is_final = bool(self.of_calls)
            own.used.update(map(digest_of, samples))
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
        self, layers: Layers, samples: list[Sample], digest: str, own: Calibration, epoch: Epoch
    ) -> PrecisionChoice:
        planner, before, device = layers.planner, own.choice, DEVICES[torch.device("cpu")]
        assert device is not None
        limits = epoch.limits(selector.wants_reproducible(epoch, device))
        round = before.round + 1 if before else 0
        request = repr((digest, sorted(layers.nodes), planner.options, self.of_calls, round))
        subject = Subject(planner.name, device, hashlib.sha256(request.encode()).hexdigest()[:32])
        is_stored = limits.reproducible or Strategy.PROFILE in epoch.strategy
        store = open_store(epoch.settings.cache_dir) if is_stored else None
        if store and (stored := choices.load(store, subject, limits)):
            return stored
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
        return self.pickled | {
            digest: json.loads(json.dumps([one.choice, one.is_final, one.held_out]))
            for digest, one in self.known.items()
            if one.choice
        }

    def _unpickled(self, digest: str) -> Calibration | None:
        if digest not in self.pickled:
            return None
        choice, is_final, held_out = self.pickled[digest]
        errors = Errors.from_data(held_out)
        return Calibration(PrecisionChoice.from_data(choice), is_final, errors)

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
            sensitive=max(choice.sensitive for choice, _ in chosen),
            rms_error=max(one.rms for one in errors),
            largest_error=max(one.largest for one in errors),
            calibration_calls=min(choice.errors.calls for choice, _ in chosen),
            held_out_calls=min(held_out.calls for _, held_out in chosen),
            graphs=len(errors),
        )


def _warn_of_no_gain(planner: Planner, choice: PrecisionChoice) -> None:
    why = "no narrower layer would be faster: that takes float32 or bfloat16 on a CPU"
    if choice.sensitive:
        why = f"narrower layers put the error over {choice.limit.amount:.2g}; raise `tolerance`"
    message = f"{planner.name} gains nothing from precision={planner.options.precision!r}"
    warn_once(message, f"{message}, since {why}")
