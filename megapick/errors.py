"""The library's exceptions and warnings."""

import contextlib
import dis
import inspect
import itertools
import logging
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Hashable, Iterator
from types import FrameType, TracebackType
from typing import Any

import torch

from megapick.core import state

logger = logging.getLogger("megapick")
logger.addHandler(logging.NullHandler())

# Dependencies that are imported at first use. Without one, megapick is not properly installed.
_IMPORTED_LATE = ("networkx", "platformdirs", "rich")

_LONGEST_CHAIN = 20


class MegapickWarning(UserWarning):
    """Something went wrong, and the call was answered correctly all the same."""


class SettingError(ValueError, TypeError):
    """A setting has an unknown name, a wrong type or a bad value."""


class NotTunedError(RuntimeError):
    """A problem has no stored result, and ``on_miss="error"`` forbids tuning it."""


class FileError(ValueError):
    """A workload, a plan or a saved program cannot be used. The message says where it is wrong."""


class OutsideGuardsError(ValueError):
    """A loaded program was not made for these arguments. The message names the one that differs."""


class DeviceLostError(RuntimeError):
    """A kernel has left a GPU unusable, as an illegal access does. The process must restart."""

    crashed_trial: Any = None  # the `Trial` to blame, while it has yet to be recorded


class CannotRunNow(Exception):
    """An algorithm is sound, but torch has to answer this one call."""


class PassingFault(Exception):
    """The machine's fault, such as a full disk, and so no verdict on an algorithm."""


def is_passing(error: BaseException) -> bool:
    """Triton, too, writes files and starts a compiler."""
    return isinstance(error, PassingFault | CannotRunNow | OSError | subprocess.SubprocessError)


def reraise_if_fatal(error: BaseException) -> None:
    """The first step of every fallback: some errors are the caller's to handle."""
    is_asked_for = isinstance(error, NotTunedError | SettingError | MegapickWarning)
    if is_asked_for or isinstance(error, DeviceLostError):
        raise error
    # Dynamo wraps whatever it catches, and gives the wrapper the same traceback.
    cause: BaseException | None = error
    innermost = None
    for _ in range(_LONGEST_CHAIN):
        if cause is None or _is_handled_outside(cause):
            break
        if _lacks_a_dependency(cause):
            raise cause
        if _is_interruption(cause):
            innermost = cause
        cause = cause.__cause__ or cause.__context__
    if innermost is not None:
        raise innermost


def _lacks_a_dependency(error: BaseException) -> bool:
    name = error.name if isinstance(error, ImportError) else None
    return (name or "").partition(".")[0] in _IMPORTED_LATE


def _is_handled_outside(error: BaseException) -> bool:
    """As when the caller, having caught a timeout, calls megapick from its ``except`` block."""
    catcher = error.__traceback__ and error.__traceback__.tb_frame
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    is_ours = catcher and str(catcher.f_globals.get("__name__")).startswith("megapick.")
    return not is_ours and any(frame is catcher for frame in callers)


def _is_interruption(error: BaseException) -> bool:
    """Whether it was raised by a signal handler, or set on this thread by another."""
    steps = list(_steps_of(error))
    if any(_handles_signal(step.tb_frame) for step in steps):
        return True
    # One that is set from outside can be only a class, and appears where nothing raises.
    if error.args or not steps or isinstance(error, MemoryError | StopIteration):
        return False
    last = steps[-1]
    return not dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]].startswith(
        ("RAISE", "RERAISE")
    )


def _steps_of(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step:
        yield step
        step = step.tb_next


def _handles_signal(frame: FrameType) -> bool:
    """By its arguments, since it may have been uninstalled: a signal, and the frame it stopped."""
    arguments = inspect.getargvalues(frame)
    values = [arguments.locals.get(name) for name in arguments.args]
    if type(more := arguments.locals.get(arguments.varargs or "")) is tuple:  # or it was rebound
        values += more
    if any(type(a) is int and type(b) is FrameType for a, b in itertools.pairwise(values)):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, but for what is the caller's: a `TimeoutError` is an `OSError`."""
    try:
        yield
    except kinds as error:
        reraise_if_fatal(error)


def warn_once(topic: Hashable, message: str) -> None:
    if topic in state.process.warned:
        logger.info(message)
        return
    state.process.warned.add(topic)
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
