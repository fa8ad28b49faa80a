"""A module that takes the place of a model: its attributes, methods and weights."""

from typing import Any, TypeVar

import torch
from torch import nn

Self = TypeVar("Self", bound="DropIn")


class DropIn(nn.Module):
    # Whether anything outside may have got hold of the model. Until then it cannot have changed,
    # and a call is spared the check, which is a tenth of a small model's time.
    _is_exposed = True

    @property
    def _modules(self) -> dict[str, Any]:
        """torch's way to the model's modules and weights."""
        vars(self)["_is_exposed"] = True
        return vars(self)["_modules"]

    @_modules.setter
    def _modules(self, modules: dict[str, Any]) -> None:
        vars(self)["_modules"] = modules

    @property
    def _model(self) -> Any:
        return vars(self)["_modules"]["model"]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False):  # so that the new weights have version counters
            return super()._apply(*args, **kwargs)

    def train(self: Self, mode: bool = True) -> Self:
        """It stays in evaluation mode, so that it can be a frozen part of a model in training."""
        return self

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            vars(self)["_is_exposed"] = True
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or name == "model" or name in vars(nn.Module()):
                raise
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model":
            self._is_exposed = True
        is_own = name == "model" or name in vars(self) or hasattr(type(self), name)
        if not is_own and hasattr(getattr(self, "model", None), name):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, given: dict[str, Any], prefix: str, *args: Any) -> None:
        """The keys may be the plain model's. That may have a part named `model` itself."""
        names = {key.removeprefix(prefix) for key in given if key.startswith(prefix)}
        plain = self._model.state_dict().keys()
        if len(names & plain) > len(names & {f"model.{name}" for name in plain}):
            given.update({f"{prefix}model.{name}": given.pop(prefix + name) for name in names})
        super()._load_from_state_dict(given, prefix, *args)

    def __copy__(self: Self) -> Self:
        self._is_exposed, twin = True, type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin
