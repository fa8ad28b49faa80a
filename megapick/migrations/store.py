"""Reading what releases 0.1.0 and 0.2.0 wrote to the profile store."""

from collections.abc import Collection
from typing import Any

from megapick.core.algorithm import Attributes
from megapick.core.trial import Trial

_NOISE_OF_A_LONE_SAMPLE = 0.1


def with_all_attributes(stored: dict[str, Any]) -> dict[str, Any]:
    """0.1.0 compiled for one shape at a time, and had one word for both."""
    return {"shape_specific": stored.get("compiled"), "on_request": False} | stored


def was_timed_on_first_call(trial: Trial) -> bool:
    """0.1.0 ran a slow candidate once, and kept that time."""
    return trial.is_verified and trial.repeats_bits is None


def was_timed_once(trial: Trial) -> bool:
    """0.1.0 stored no count of samples."""
    return trial.samples is None and trial.noise == _NOISE_OF_A_LONE_SAMPLE


def identity_of_users_algorithm(operator: str, attributes: Attributes, version: object) -> str:
    """Spelled as in 0.1.0, since its hash is the version that stored trials name."""
    declared = "Attributes(reproducible={}, transform={}, compiled=False)".format(*attributes)
    return f"[{operator!r}, {declared}, {version!r}]"


def is_same_graph(stored: dict[str, Any], own: dict[str, Any]) -> bool:
    """Both traced a model otherwise, and so stored its plan under another digest."""
    return stored | {"digest": own["digest"]} == own


def is_plan_of(plan: Any, nodes: Collection[str], layers: Collection[str]) -> bool:
    """Whether a `GraphPlan` is one of theirs, and speaks of these nodes and layers."""
    if plan.operands:  # which they did not note
        return False
    has_its_layers = bool(plan.merged) or all(layer in plan.rows for layer in layers)
    return has_its_layers and all(node in nodes for node in plan.channels_last + plan.merged)
