"""A lock between processes, on any file system."""

import contextlib
import errno
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from megapick.errors import reraise_if_fatal

_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
_ABANDONED_SECONDS = 5.0


@contextlib.contextmanager
def locked(path: Path, timeout: float) -> Iterator[bool]:
    """For a few milliseconds of I/O. Yields False if the holder hangs."""
    lock: BaseFileLock | None
    try:
        try:
            lock = FileLock(path)
            lock.acquire(timeout, poll_interval=0.01)
        except (NotImplementedError, OSError) as error:
            reraise_if_fatal(error)
            if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
                raise
            lock = _by_creating_a_file(path.with_suffix(".held"), timeout)
    except Timeout:
        lock = None
    try:
        yield lock is not None
    finally:
        if lock is not None:
            lock.release()


def _by_creating_a_file(path: Path, timeout: float) -> BaseFileLock:
    """Such a lock outlives a holder that is killed, so an old one is taken over."""
    lock, deadline = SoftFileLock(path), time.monotonic() + timeout
    while True:
        try:
            lock.acquire(min(timeout, 0.5), poll_interval=0.01)
            return lock
        except Timeout:
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
                    continue
            if time.monotonic() > deadline:
                raise
