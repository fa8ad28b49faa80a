"""Reading and writing entries. No failure here reaches the user's call."""

import contextlib
import copy
import functools
import hashlib
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from megapick.device import Device
from megapick.errors import summarise, warn_once
from megapick.settings import cache_folder
from megapick.store.entry import MALFORMED, Entry

FORMAT_VERSION = 1
LOCK_TIMEOUT_SECONDS = 10.0

_LARGEST_FILE = 16 << 20


class Subject(Protocol):
    """What an entry is about: a `Problem`, or a whole graph."""

    @property
    def device(self) -> Device: ...

    def as_data(self) -> dict[str, Any]: ...


class NewerFormat(Exception):
    """A file is from a later release, and must be left as it is."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock_timeout = LOCK_TIMEOUT_SECONDS
        # What could not be written, so that this process at least never times it again.
        self._unsaved: dict[Path, Entry] = {}

    def path_of(self, problem: Subject) -> Path:
        name = _digest(problem.as_data())
        machine = f"{problem.device.kind}-{_digest(problem.device.fingerprint())[:16]}"
        return self.folder / "profiles" / machine / name[:2] / f"{name}.json"

    def load(self, problem: Subject) -> Entry:
        """The problem's entry; an empty one if it is absent or cannot be read."""
        path = self.path_of(problem)
        try:
            entry = self._read(path, problem)
        except (OSError, NewerFormat) as error:
            self.warn(f"cannot read {path}: {summarise(error)}")
            entry = Entry()
        if path in self._unsaved:
            entry.absorb(self._unsaved[path])
            entry.pins = self._unsaved[path].pins | entry.pins
        return entry

    def update(self, problem: Subject, change: Callable[[Entry], None]) -> Entry | None:
        """Read, change and replace an entry under the lock. Returns None if that failed."""
        path = self.path_of(problem)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.parent / ".lock", timeout=self._lock_timeout):
                entry = self._read(path, problem)
                change(entry)
                _replace(path, json.dumps(_header(problem) | entry.as_data(), indent=1))
        except (OSError, NotImplementedError, NewerFormat) as error:
            if isinstance(error, Timeout):
                self._lock_timeout = min(self._lock_timeout, 0.1)  # wait out a hung holder once
            self.warn(f"cannot write {path}: {summarise(error)}")
            return None
        return entry

    def can_write(self, problem: Subject) -> bool:
        return self.update(problem, lambda entry: None) is not None

    def remember(self, problem: Subject, entry: Entry) -> None:
        """Keep in memory an entry that `update` could not write."""
        self._unsaved[self.path_of(problem)] = copy.deepcopy(entry)

    def _read(self, path: Path, problem: Subject) -> Entry:
        try:
            with path.open("rb") as file:
                data = json.loads(file.read(_LARGEST_FILE))
            if data["format"] > FORMAT_VERSION:
                raise NewerFormat(f"its format is {data['format']}, from a later release")
            if _digest({key: data[key] for key in _header(problem)}) != _digest(_header(problem)):
                raise ValueError("it describes another problem or machine")
            return Entry.from_data(data)
        except FileNotFoundError:
            return Entry()
        except MALFORMED as error:
            self.warn(f"ignoring the damaged file {path}: {summarise(error)}")
            return Entry()

    def warn(self, message: str) -> None:
        """One warning for a store, whatever goes wrong with it; the rest is logged."""
        warn_once(("store", self.folder), f"profile store: {message}")


@functools.cache
def store_at(folder: Path) -> Store:
    return Store(folder)


def open_store(cache_dir: Path | None) -> Store:
    return store_at(cache_folder(cache_dir))


def _header(problem: Subject) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "fingerprint": problem.device.fingerprint(),
        "problem": problem.as_data(),
    }


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def _replace(path: Path, text: str) -> None:
    """Readers take no lock, so they must see either the old file or the whole new one."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
