"""A log of the candidate that is running. One that outlives its process shows a crash."""

import contextlib
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from megapick.core.trial import Trial
from megapick.errors import reraise_if_fatal, suppress
from megapick.store.files import digest, make_folder

_DEATHS_BEFORE_SKIPPING = 2  # once may have been a kill from outside
_BLANK = b" " * len(digest(None))


class CrashLog:
    """For one search of the problem whose entry is at `path`. It never fails the search."""

    def __init__(self, path: Path) -> None:
        self._own = path.with_suffix(f".{uuid.uuid4().hex}.note")
        self._pattern = f"{path.stem}.*.note"
        self._abandoned: dict[Path, bytes] = {}
        self._descriptor: int | None = None
        self._held = contextlib.ExitStack()

    def __enter__(self) -> "CrashLog":
        with suppress(OSError):
            for path in self._own.parent.glob(self._pattern):
                with suppress(OSError), contextlib.ExitStack() as stack:
                    if _take(path, stack):
                        self._abandoned[path] = path.read_bytes()[: len(_BLANK)]
            make_folder(self._own.parent)
            _take(self._own, self._held)
            self._descriptor = os.open(self._own, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        return self

    def __exit__(self, exception: object, *_: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._held.close()
        # Once a search has ended, its entry holds the verdicts.
        for note in (self._own, *(self._abandoned if exception is None else ())):
            for path in (note, note.with_suffix(".alive")):
                with suppress(OSError):
                    path.unlink()

    def crashed(self, trials: Iterable[Trial]) -> list[Trial]:
        """The trials to skip, as failed. Never torch: it runs whenever nothing else does."""
        deaths = Counter(self._abandoned.values())
        return [
            trial.disqualified(
                "failed", f"killed the process (it died {count} times in this trial)"
            )
            for trial in (trials if deaths else ())
            if not trial.is_torch and (count := deaths[_mark(trial)]) >= _DEATHS_BEFORE_SKIPPING
        ]

    @contextlib.contextmanager
    def running(self, trial: Trial) -> Iterator[None]:
        self._write(_mark(trial))
        try:
            yield
        finally:
            self._write(_BLANK)

    def _write(self, mark: bytes) -> None:
        # The page cache outlives the process, so there is no need to wait for the disk.
        if self._descriptor is not None:
            with suppress(OSError):
                os.lseek(self._descriptor, 0, os.SEEK_SET)
                os.write(self._descriptor, mark)


def _mark(trial: Trial) -> bytes:
    return digest(trial.plan).encode()


def _take(note: Path, stack: contextlib.ExitStack) -> bool:
    """Lock a note until the stack is closed. False if its process is alive and holds it."""
    try:
        stack.enter_context(FileLock(note.with_suffix(".alive"), timeout=0))
    except (OSError, NotImplementedError) as error:  # there may be no locks here
        reraise_if_fatal(error)
        return not isinstance(error, Timeout)
    return True
