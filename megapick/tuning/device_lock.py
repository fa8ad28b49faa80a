"""The processes on a machine take turns at timing on a device, whatever stores they use."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from megapick.core import state
from megapick.core.device import Device
from megapick.errors import logger, reraise_if_fatal, suppress

# A holder that has shown no sign of life for so long is taken to hang, and is not waited for.
SILENCE_SECONDS = 15.0
_LONGEST_WAIT_SECONDS = 900.0


@contextlib.contextmanager
def hold(device: Device) -> Iterator[Callable[[], None]]:
    """Re-candidate. Yields a function that gives a sign of life. Without a lock, timing goes on."""
    # The tuning lock comes first, so one thread at a time is here.
    held, key = state.process.device_locks, (os.getpid(), device.identity())
    if key in held:
        held[key]()
        yield held[key]
        return
    with contextlib.ExitStack() as stack:
        try:
            held[key] = _wait_for(_folder() / key[1], stack)
        except (OSError, NotImplementedError) as error:
            reraise_if_fatal(error)
            logger.info("timing on %s without its lock: %s", device, error)
            held[key] = lambda: None
        stack.callback(held.pop, key)
        yield held[key]


def _wait_for(stem: Path, stack: contextlib.ExitStack) -> Callable[[], None]:
    lock, heartbeat = FileLock(stem.with_suffix(".lock")), stem.with_suffix(".pulse")
    start = time.monotonic()

    def beat() -> None:
        with suppress(OSError):
            heartbeat.write_bytes(b".")

    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.25, poll_interval=0.02)
        except Timeout:
            is_silent = time.time() - heartbeat.stat().st_mtime > SILENCE_SECONDS
            if is_silent or time.monotonic() - start > _LONGEST_WAIT_SECONDS:
                raise
    stack.callback(lock.release)
    beat()
    return beat


def _folder() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = Path(tempfile.gettempdir(), f"megapick-turns-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != user:
        raise PermissionError(f"{folder} belongs to another user")
    return folder
