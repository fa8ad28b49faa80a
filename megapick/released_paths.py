"""The modules of earlier releases that a pickle can name, and that have moved since."""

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
    "graph.shipment": "graph.execution.shipment",
    "graph.variant": "graph.capture.variant",
    "interception": "dispatch.routing",
    "problem": "core.problem",
    "settings": "core.settings",
    "trial": "core.trial",
}
_RENAMED = {"Product": "MatmulParams", "Switches": "BackendFlags"}

for _old, _new in _MOVED.items():
    _names = vars(importlib.import_module(f"megapick.{_new}"))
    _alias = sys.modules[f"megapick.{_old}"] = types.ModuleType(f"megapick.{_old}")
    vars(_alias).update({name: value for name, value in _names.items() if name[0] != "_"})
    vars(_alias).update({old: _names[new] for old, new in _RENAMED.items() if new in _names})
    _parent, _, _last = _alias.__name__.rpartition(".")
    setattr(sys.modules[_parent], _last, _alias)
