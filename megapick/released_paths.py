"""The modules of earlier releases that a pickle can name, and that have moved since."""

import functools
import importlib
import sys
import types

_MOVED = {
    "algorithm": "core.algorithm",
    "control": "api",
    "device": "core.device",
    "devices": "runtime.devices",
    "devices.cpu": "runtime.devices.cpu",
    "devices.cuda": "runtime.devices.cuda",
    "graph.plan": "graph.planning.plan",
    "graph.shipment": "graph.planning.shipment",
    "graph.variant": "optimization.released_pickles",
    "optimization.part": "optimization.released_pickles",
    "optimization.splitting": "optimization.released_pickles",
    "interception": "dispatch.routing",
    "problem": "core.problem",
    "settings": "core.settings",
    "trial": "core.trial",
}
_RENAMED = {"Product": "MatmulParams", "Switches": "BackendFlags", "Bare": "Part"}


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
