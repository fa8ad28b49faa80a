"""cuDNN engines that are known to be faulty: torch's list, and the user's errata file."""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from megapick.errors import reraise_if_fatal, warn_once
from megapick.runtime.bindings.cudnn_graph import Config, Convolution

VARIABLE = "CUDNN_ERRATA_JSON_FILE"

_OPERATIONS = {"y": "ConvFwd", "x": "ConvBwdData", "w": "ConvBwdFilter"}


class Rule(NamedTuple):
    operation: str
    engine: int
    first_version: int = 0
    end_version: int = -1  # the first without the fault; -1 if there is none yet
    capability: tuple[int, int] | None = None  # None for every GPU
    knobs: tuple[str, ...] = ()  # such as "k2=1"; all must match


# What torch 2.11 to 2.14 bar in their own convolutions.
_OF_TORCH = (
    Rule("ConvFwd", 23, 90800, 91500),
    Rule("ConvBwdData", 23),
    Rule("ConvFwd", 5, 92301, 92400, (8, 6)),
    Rule("ConvFwd", 58, 92300, capability=(12, 0)),
    Rule("ConvBwdData", 63, 92300, capability=(12, 0)),
    Rule("ConvBwdFilter", 63, 92300, capability=(12, 0)),
)


def bars(conv: Convolution, config: Config, version: int, capability: tuple[int, int]) -> bool:
    # An engine's number holds for one pattern of operations, which cudnn-frontend names so.
    fused = ["Add"] * (len(conv.tensors) - 3) + ["ReluFwd"] * conv.relu
    operation = "_".join([_OPERATIONS[conv.unknown], *fused])
    return any(
        (rule.operation, rule.engine) == (operation, config.engine)
        and rule.first_version <= version
        and (rule.end_version < 0 or version < rule.end_version)
        and rule.capability in (None, capability)
        and all(knob in config.tag for knob in rule.knobs)
        for rule in (*_OF_TORCH, *_users_rules(os.environ.get(VARIABLE)))
    )


def fingerprint() -> dict[str, str]:
    """The file changes what torch runs as well, so timings hold only for its contents."""
    contents = _contents(os.environ.get(VARIABLE))
    return {} if contents is None else {VARIABLE: hashlib.sha256(contents).hexdigest()[:16]}


@functools.cache
def _contents(path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        reraise_if_fatal(error)
        warn_once(VARIABLE, f"{VARIABLE} is ignored: cannot read {path}: {error.strerror}")
        return None


@functools.cache
def _users_rules(path: str | None) -> list[Rule]:
    contents = _contents(path)
    try:
        return [] if contents is None else list(map(_rule, json.loads(contents)["rules"]))
    except (ValueError, TypeError, KeyError) as error:
        reraise_if_fatal(error)
        raise ValueError(f"{VARIABLE} ({path}) is not a list of errata: {error!r}") from None


def _rule(data: dict[str, Any]) -> Rule:
    """A rule for certain shapes bars its engine for all, as it does in torch."""
    operation, engine = str(data["operation"]), int(data["engine"])
    versions = int(data.get("cudnn_version_start", 0)), int(data.get("cudnn_version_end", -1))
    knobs = data.get("knob", [])
    return Rule(
        operation,
        engine,
        *versions,
        None,
        (knobs,) if isinstance(knobs, str) else tuple(map(str, knobs)),
    )
