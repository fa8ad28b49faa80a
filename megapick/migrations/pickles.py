"""The modules, classes and fields that a release's pickle can name, and that have changed."""

import functools
import importlib
import sys
import types
from typing import Any

_MOVED = {
    "algorithm": "core.algorithm",
    "control": "api",
    "device": "core.device",
    "devices": "runtime.devices",
    "devices.cpu": "runtime.devices.cpu",
    "devices.cuda": "runtime.devices.cuda",
    "graph.plan": "graph.planning.plan",
    "graph.shipment": "graph.planning.tuned_plan",
    "graph.variant": "migrations.optimized_models",
    "optimization.part": "migrations.optimized_models",
    "optimization.splitting": "migrations.optimized_models",
    "interception": "dispatch.routing",
    "problem": "core.problem",
    "settings": "core.settings",
    "trial": "core.trial",
}
_RENAMED = {
    "Shipment": "TunedPlan",
    "Product": "MatmulParams",
    "Switches": "BackendFlags",
    "Bare": "Part",
}
_RENAMED_FIELDS = {"switches": "flags", "ignores_place": "row_invariant"}


def set_state(self: object, saved: dict[str, Any]) -> None:
    """The `__setstate__` of a dataclass whose fields have been renamed."""
    vars(self).update({_RENAMED_FIELDS.get(name, name): value for name, value in saved.items()})


def _find(module: str, name: str) -> object:
    """Only now is the module imported, since some take a second."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"megapick.{module}"), _RENAMED.get(name, name))


for _old, _new in _MOVED.items():
    _alias = sys.modules[f"megapick.{_old}"] = types.ModuleType(f"megapick.{_old}")
    vars(_alias)["__getattr__"] = functools.partial(_find, _new)
    _parent, _, _last = _alias.__name__.rpartition(".")
    if _parent in sys.modules:
        setattr(sys.modules[_parent], _last, _alias)
