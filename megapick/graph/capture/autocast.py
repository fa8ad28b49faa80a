"""The state of autocast, as a value."""

import contextlib
from typing import NamedTuple

import torch

from megapick.runtime import torch_internals


class Autocast(NamedTuple):
    dtypes: tuple[tuple[str, torch.dtype], ...] = ()  # by each type of device for which it is on

    @classmethod
    def current(cls) -> "Autocast":
        if not torch_internals.is_any_autocast_enabled():
            return cls()
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return cls(tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds))

    def entered(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for kind, dtype in self.dtypes:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        return stack
