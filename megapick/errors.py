"""The library's exceptions and warnings."""

import logging
import warnings
from collections.abc import Hashable
from typing import Any

import torch

logger = logging.getLogger("megapick")
logger.addHandler(logging.NullHandler())

# Dependencies that are imported at first use. Without one, megapick is not properly installed.
_IMPORTED_LATE = ("networkx", "platformdirs", "rich")

_already_warned: set[Hashable] = set()


class MegapickWarning(UserWarning):
    """Something went wrong, and the call was answered correctly all the same."""


class SettingError(ValueError, TypeError):
    """A setting has an unknown name, a wrong type or a bad value."""


class NotTunedError(RuntimeError):
    """A problem has no stored result, and ``on_miss="error"`` forbids tuning it."""


class FileError(ValueError):
    """A workload or a plan cannot be used. The message names the file, the line and the field."""


class DeviceLostError(RuntimeError):
    """A kernel has left a GPU unusable, as an illegal access does. The process must restart."""

    culprit: Any = None  # the `Trial` to blame, while it has yet to be recorded


class CannotRunNow(Exception):
    """An algorithm is sound, but torch has to answer this one call."""


def reraise_if_fatal(error: BaseException) -> None:
    """The first step of every fallback: some errors are the caller's to handle."""
    is_asked_for = isinstance(error, NotTunedError | SettingError | MegapickWarning)
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else None
    if is_asked_for or isinstance(error, DeviceLostError) or package in _IMPORTED_LATE:
        raise error


def warn_once(topic: Hashable, message: str) -> None:
    if topic in _already_warned:
        logger.info(message)
        return
    _already_warned.add(topic)
    warnings.warn(f"megapick: {printable(message)}", MegapickWarning, stacklevel=2)


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey: the text may be from a file."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The CPU allocator and the vendor libraries raise a plain RuntimeError.
    phrases = (
        "can't allocate memory",
        "out of memory",
        "bad_alloc",
        "alloc_failed",
        "allocation_failed",
    )
    return isinstance(error, RuntimeError) and any(p in str(error).lower() for p in phrases)


def summarise(error: BaseException) -> str:
    """One line that names an exception, for a report or a warning."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
