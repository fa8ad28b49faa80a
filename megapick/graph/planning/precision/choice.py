"""The precisions that were chosen for one set of weights, and their place in the profile store."""

import json
import re
from typing import Any, NamedTuple

from megapick.core.algorithm import Step
from megapick.core.device import Device
from megapick.core.problem import PRECISIONS
from megapick.core.trial import Limits
from megapick.errors import reraise_if_fatal, summarise
from megapick.graph.passes.quantization import LayerChoice
from megapick.graph.planning.precision.errors import Errors, Limit
from megapick.selection import pins
from megapick.store.entry import Entry
from megapick.store.fields import MALFORMED, amount, text, typed, whole
from megapick.store.files import Store

SOURCE = "precision"


class PrecisionChoice(NamedTuple):
    layers: dict[str, LayerChoice | None]  # by the hash of their weights; None for a wide one
    limit: Limit
    errors: Errors  # on the calls that it was made from
    round: int = 0  # how many choices before it have failed on other calls
    sensitive: tuple[str, ...] = ()  # the layers that are wider for the error's sake

    @classmethod
    def from_data(cls, data: Any) -> "PrecisionChoice":
        layers, (limit, is_of_largest), errors, round, sensitive = data
        return cls(
            {key: one and _layer_choice(*one) for key, one in typed(layers, dict).items()},
            Limit(amount(limit), typed(is_of_largest, bool)),
            Errors.from_data(errors),
            whole(0)(round),
            tuple(map(text, sensitive)),
        )


def _layer_choice(precision: Any, smoothing: Any, means: Any) -> LayerChoice:
    if not re.fullmatch("[0-9a-f]*", text(smoothing) + text(means)):
        raise ValueError("a layer's smoothing or means are not hexadecimal")
    return LayerChoice(PRECISIONS[PRECISIONS.index(precision)], smoothing, means)


class Subject(NamedTuple):
    name: str
    device: Device
    digest: str  # of the weights, the request, the calibration and the round

    def __str__(self) -> str:
        return f"the precisions of {self.name}"

    def as_data(self) -> dict[str, Any]:
        return {"op": SOURCE, "digest": self.digest, "device": self.device.kind}


def _standing(entry: Entry, limits: Limits, store: Store) -> PrecisionChoice | None:
    for step, *_ in entry.pins.get(limits.key, ()):
        try:
            return PrecisionChoice.from_data(json.loads(step.config))
        except MALFORMED as error:
            reraise_if_fatal(error)
            store.warn(f"ignoring a damaged choice of precisions: {summarise(error)}")
    return None


def load(store: Store, subject: Subject, limits: Limits) -> PrecisionChoice | None:
    return _standing(store.load(subject), limits, store)


def save(store: Store, subject: Subject, limits: Limits, own: PrecisionChoice) -> PrecisionChoice:
    """Offer a choice, and get back the first that was stored."""
    steps = (Step(SOURCE, "1", SOURCE, json.dumps(own)),)

    def add(entry: Entry) -> None:
        pins.add_unless(_standing(entry, limits, store), entry, limits, steps)

    entry = store.update(subject, add)
    return (entry and _standing(entry, limits, store)) or own
