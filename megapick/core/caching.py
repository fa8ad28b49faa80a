"""`functools.cached_property` as it is from Python 3.12 on."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that all instances share, which a forked child may find held."""

        def __init__(self, function: Any) -> None:
            super().__init__(function)
            self.lock = contextlib.nullcontext()
