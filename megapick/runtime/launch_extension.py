"""Finding and loading launch.c, which is built at install only.

`setup.py` reads this before torch is installed, so it imports nothing of megapick's.
"""

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).with_name("launch.c")


def binary() -> Path:
    """Named after the source, so that an edited one never runs a stale binary."""
    digest = hashlib.sha256(SOURCE.read_text("utf-8").encode()).hexdigest()[:12]
    return SOURCE.with_name(f"launch-{digest}.so")


def load(objects: tuple[object, ...], addresses: Sequence[int | None]) -> Callable[..., Any]:
    """Its function, given the Python objects and torch's C functions that it uses. Or `OSError`."""
    bind = ctypes.PyDLL(str(binary())).megapick_bind
    bind.argtypes, bind.restype = (ctypes.py_object, ctypes.c_void_p), ctypes.py_object
    return bind(objects, (ctypes.c_void_p * len(addresses))(*addresses))
