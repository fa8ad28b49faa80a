"""Sparing the guards on the parts of a model that nobody can reach.

A small model has thousands, which would take a fifth of its call.
"""

import re
from typing import Any, Protocol

import torch

_IMMUTABLE = (torch.Tensor, int, float, str, tuple, type(None), torch.dtype, torch.device)
_OWN_DICT = re.compile(r"\.(__dict__|_modules|_parameters|_buffers|_\w+_hooks\w*)$")
_INTO_OWN_STATE = ("DictGetItem", "GetGenericDict", "TupleGetItem")


class Seal(Protocol):
    def now(self) -> int: ...

    def is_unchanged_since(self, time: int) -> bool: ...

    def only_its_library_ran_since(self, time: int) -> bool: ...


def spare_while_sealed(wrapper: Any, model: str, seal: Seal) -> None:
    """`wrapper` holds a trace's guards, and `model` is Dynamo's name for the model."""
    complete, sealed = wrapper.root, set[str]()
    for manager in complete.get_child_managers():
        if manager.get_source() == model:
            _is_sealed(manager, sealed)
    parts = tuple(f"{model}.{name}" for name in ("_modules", "_parameters", "_buffers"))
    spared = {source for source in sealed if source.startswith(parts)}
    few = complete.clone_manager(lambda manager: manager.get_source() not in spared)
    # Those of the arguments, and of the model's own attributes, such as a config.
    fewest = complete.clone_manager(
        lambda manager: not manager.get_source().startswith((*parts, "G"))
    )
    checked_at = -1

    def check(frame: Any) -> bool:
        nonlocal checked_at
        if seal.only_its_library_ran_since(checked_at):
            return fewest.check(frame)
        now = seal.now()
        if holds := (few if seal.is_unchanged_since(checked_at) else complete).check(frame):
            checked_at = now
        return holds

    wrapper.root, wrapper.check_verbose = type(complete)(), complete.check_verbose
    wrapper.root.add_lambda_guard(check, ["the guards"], None)


def _is_sealed(manager: Any, sealed: set[str]) -> bool:
    """Whether it and all below it guard only modules' own state. Adds the sources of such ones.

    A config, a list or a class's attribute is not a module's own: others may hold it too.
    """
    kind, source = manager.get_type_of_guarded_value(), manager.get_source()
    is_own_dict = issubclass(kind, dict) and bool(_OWN_DICT.search(source))
    if not (is_own_dict or issubclass(kind, (torch.nn.Module, *_IMMUTABLE))):
        return False
    children = zip(manager.get_accessors(), manager.get_child_managers(), strict=True)
    below = [
        type(accessor).__name__.startswith(_INTO_OWN_STATE) and _is_sealed(child, sealed)
        for accessor, child in children
    ]
    if hasattr(manager, "get_key_value_managers"):
        pairs = manager.get_key_value_managers().values()
        below += [_is_sealed(child, sealed) for pair in pairs for child in pair if child]
    if all(below):
        sealed.add(source)
    return all(below)
