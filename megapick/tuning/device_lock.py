"""One process on a machine times on a device at a time, whatever stores they use."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from megapick.core import state
from megapick.core.device import Device
from megapick.errors import logger, reraise_if_fatal, suppress

# A holder that has sent no heartbeat for so long is taken to hang, and is not waited for.
SILENCE_SECONDS = 15.0
_LONGEST_WAIT_SECONDS = 900.0  # for a holder that is alive; a job must not wait for ever

# By process and device: the heartbeat file of each lock that is held.
_HELD = state.Slot(dict[tuple[int, str], Path | None])


@contextlib.contextmanager
def hold(device: Device) -> Iterator[None]:
    """Re-entrant. Where there is no lock to be had, timing goes on without."""
    # The tuning lock comes first, so one thread at a time is here.
    held, key = state.process[_HELD], (os.getpid(), device.identity())
    with contextlib.ExitStack() as stack:
        if key not in held:
            try:
                held[key] = _wait_for(_folder() / key[1], stack)
            except (OSError, NotImplementedError) as error:
                reraise_if_fatal(error)
                logger.info("timing on %s without its lock: %s", device, error)
                held[key] = None
            stack.callback(held.pop, key)
        send_heartbeat(device)
        yield


def send_heartbeat(device: Device) -> None:
    if heartbeat := state.process[_HELD].get((os.getpid(), device.identity())):
        with suppress(OSError):
            heartbeat.touch()


def _wait_for(stem: Path, stack: contextlib.ExitStack) -> Path:
    """Returns the file whose time is the holder's heartbeat."""
    lock, heartbeat = FileLock(stem.with_suffix(".lock")), stem.with_suffix(".pulse")
    start = time.monotonic()
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.25, poll_interval=0.02)
        except Timeout:
            is_silent = time.time() - heartbeat.stat().st_mtime > SILENCE_SECONDS
            if is_silent or time.monotonic() - start > _LONGEST_WAIT_SECONDS:
                raise
    stack.callback(lock.release)
    return heartbeat


def _folder() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = Path(tempfile.gettempdir(), f"megapick-turns-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != user:
        raise PermissionError(f"{folder} belongs to another user")
    return folder
