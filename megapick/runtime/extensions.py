"""The two steps of a hit that are also written in C, since Python is slow on cold caches.

They are built at install only. `setup.py` reads this before torch is installed, so it imports
nothing of megapick's.
"""

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

HEADER = Path(__file__).with_name("stable_abi.h")
FIND = HEADER.parents[1] / "dispatch" / "find.c"
LAUNCH = HEADER.with_name("launch.c")


def source(path: Path) -> str:
    return f'{HEADER.read_text("utf-8")}#line 1 "{path.name}"\n{path.read_text("utf-8")}'


def built(path: Path) -> Path:
    """Named after the source, so that an edited one never runs a stale binary."""
    digest = hashlib.sha256(source(path).encode()).hexdigest()[:12]
    return path.with_name(f"{path.stem}-{digest}.so")


def load(
    path: Path, objects: tuple[object, ...], addresses: Sequence[int | None]
) -> Callable[..., Any]:
    """Its function, given the Python objects and torch's C functions that it uses. Or `OSError`."""
    bind = ctypes.PyDLL(str(built(path))).megapick_bind
    bind.argtypes, bind.restype = (ctypes.py_object, ctypes.c_void_p), ctypes.py_object
    return bind(objects, (ctypes.c_void_p * len(addresses))(*addresses))
