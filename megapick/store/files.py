"""Reading and writing entries. No failure here reaches the user's call."""

import contextlib
import copy
import functools
import hashlib
import json
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from megapick.core import state
from megapick.core.device import Device
from megapick.core.settings import cache_folder
from megapick.errors import reraise_if_fatal, summarise, suppress, warn_once
from megapick.store.entry import Entry
from megapick.store.fields import MALFORMED, number, one_of, part, text, typed
from megapick.store.locks import locked

T = TypeVar("T")

FORMAT_VERSION = 1
LOCK_TIMEOUT_SECONDS = 10.0

_LARGEST_FILE = 16 << 20
_RETRY_PAUSES = (0.001, 0.004, 0.015, 0.05, 0.1, 0.3, 0.5)  # in seconds
_in_order = json.JSONEncoder(sort_keys=True, allow_nan=False).encode


class Subject(Protocol):
    """What an entry is about: a `Problem`, a class of sizes, or a whole graph."""

    @property
    def device(self) -> Device: ...

    def as_data(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Key:
    """A subject as data, which may be for another machine."""

    title: str
    problem: dict[str, Any]
    fingerprint: dict[str, str]

    @classmethod
    def of(cls, subject: "Subject | Key") -> "Key":
        if isinstance(subject, Key):
            return subject
        return cls(str(subject), subject.as_data(), subject.device.fingerprint())

    @classmethod
    def from_data(cls, data: Any) -> "Key":
        part(data, "problem", lambda problem: part(problem, "device", one_of("cpu", "cuda")))
        fingerprint = part(
            data, "fingerprint", lambda f: {k: text(v) for k, v in typed(f, dict).items()}
        )
        return cls(part(data, "title", text), data["problem"], fingerprint)

    @property
    def kind(self) -> str:
        return self.problem["device"].strip().lower()

    @property
    def machine(self) -> str:
        return f"{self.kind}-{_digest_of_items(tuple(self.fingerprint.items()))[:16]}"

    @property
    def place(self) -> str:
        """Made of hashes, so that no data can name a file."""
        name = digest(self.problem)
        return f"{self.machine}/{name[:2]}/{name}.json"


def differences(theirs: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    """Between two fingerprints, in words."""
    theirs, ours = ({name.lower(): str(v) for name, v in one.items()} for one in (theirs, ours))
    names = [n for n in ours | theirs if ours.get(n, "").lower() != theirs.get(n, "").lower()]
    return [f"{n} {theirs.get(n)!s:.60}, not {ours.get(n)!s:.60}" for n in names]


class NewerFormat(Exception):
    """A file is from a later release, and must be left as it is."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.profiles = folder / "profiles"
        self.last_fault = ""
        self._lock_timeout = LOCK_TIMEOUT_SECONDS
        # What could not be written, so that this process at least never times it again.
        self._unsaved: dict[Path, Entry] = {}

    def path_of(self, subject: Subject | Key) -> Path:
        return self.profiles / _place_of(subject)

    def load(self, subject: Subject | Key) -> Entry:
        """The subject's entry; an empty one if it is absent or cannot be read."""
        # Every new size asks, and `pathlib` is slow.
        if not (self._unsaved or os.access(f"{self.profiles}/{_place_of(subject)}", os.F_OK)):
            return Entry()
        path = self.path_of(subject)
        found = self._try_reading(path)
        entry = found[1] if found else Entry()
        if path in self._unsaved:
            entry.absorb(self._unsaved[path])
            entry.pins |= copy.deepcopy(self._unsaved[path].pins)
        return entry

    def paths(self, machine: str = "*") -> list[Path]:
        return sorted(self.profiles.glob(f"{machine}/*/*.json"))

    def entries(self, machine: str = "*") -> Iterator[tuple[Key, Entry]]:
        """All that hold a result, by default for any machine."""
        for found in map(self._try_reading, self.paths(machine)):
            if found and (found[1].trials or found[1].pins):
                yield found

    def update(self, subject: Subject | Key, change: Callable[[Entry], None]) -> Entry | None:
        """Read, change and replace an entry under the lock. Returns None if that failed."""
        key = Key.of(subject)
        path = self.path_of(key)
        try:
            make_folder(path.parent)
            with locked(path.parent / ".lock", self._lock_timeout) as is_locked:
                _, entry = self._read(path) or (key, Entry())
                pins = copy.deepcopy(entry.pins)
                change(entry)
                if not is_locked:
                    # Timings are worth keeping, but only the lock can say whose winner was first.
                    entry.pins = pins
                replace_file(path, json.dumps(as_data(key, entry), indent=1))
        except (OSError, NewerFormat) as error:
            reraise_if_fatal(error)
            self.warn(f"cannot write {path}: {summarise(error)}")
            return None
        if not is_locked:
            self._note_timeout(path.parent)
        return entry if is_locked else None

    @contextlib.contextmanager
    def machine_locked(self, subject: Subject) -> Iterator[bool]:
        """For writes to one entry that depend on another. Take it before any entry's lock."""
        folder = self.profiles / Key.of(subject).machine
        with contextlib.ExitStack() as held:
            try:
                make_folder(folder)
                is_locked = held.enter_context(locked(folder / ".lock", self._lock_timeout))
                if not is_locked:
                    self._note_timeout(folder)
            except OSError as error:
                reraise_if_fatal(error)
                self.warn(f"cannot write {folder}: {summarise(error)}")
                is_locked = False
            yield is_locked

    def _note_timeout(self, folder: Path) -> None:
        self._lock_timeout = min(self._lock_timeout, 0.1)  # wait out a hung holder once
        self.warn(f"Timeout: another process holds the lock of {folder}")

    def can_write(self, subject: Subject | Key) -> bool:
        return self.update(subject, lambda entry: None) is not None

    def remember(self, subject: Subject | Key, entry: Entry) -> None:
        """Keep in memory an entry that `update` could not write."""
        self._unsaved[self.path_of(subject)] = copy.deepcopy(entry)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def is_unsaved(self, subject: Subject | Key) -> bool:
        return self.path_of(subject) in self._unsaved

    def _try_reading(self, path: Path) -> tuple[Key, Entry] | None:
        try:
            return self._read(path)
        except (OSError, NewerFormat) as error:
            reraise_if_fatal(error)
            self.warn(f"cannot read {path}: {summarise(error)}")
            return None

    def _read(self, path: Path) -> tuple[Key, Entry] | None:
        try:
            with _patiently(lambda: path.open("rb")) as file:
                data = json.loads(file.read(_LARGEST_FILE), parse_float=number)
            if data["format"] > FORMAT_VERSION:
                raise NewerFormat(f"its format is {data['format']}, from a later release")
            key = Key.from_data(data)
            if self.path_of(key) != path:
                raise ValueError("it describes another problem or machine")
            return key, Entry.from_data(data)
        except FileNotFoundError:
            return None
        except MALFORMED as error:
            reraise_if_fatal(error)
            self.warn(f"ignoring the damaged file {path}: {summarise(error)}")
            return None

    def warn(self, message: str) -> None:
        """One warning for a store, whatever goes wrong with it; the rest is logged."""
        self.last_fault = message
        warn_once(("store", self.folder), f"profile store: {message}")


_STORES = state.Slot(dict[Path, Store])


def _place_of(subject: Subject | Key) -> str:
    if not isinstance(subject, Key):  # a new size comes this way, and needs no title
        subject = Key("", subject.as_data(), subject.device.fingerprint())
    return subject.place


def open_store(cache_dir: Path | None) -> Store:
    """One object for each folder, since it holds what could not be written."""
    folder, stores = cache_folder(cache_dir), state.process[_STORES]
    return stores.get(folder) or stores.setdefault(folder, Store(folder))


def as_data(key: Key, entry: Entry) -> dict[str, Any]:
    return {"format": FORMAT_VERSION} | vars(key) | entry.as_data()


def digest(data: object) -> str:
    """The same for any letter case and order of keys, and for 1.0 as for 1, as files are read."""
    text = _in_order(data)
    if text != text.lower() or ".0" in text:
        text = _in_order(json.loads(text.lower(), parse_float=number))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.lru_cache(maxsize=16)
def _digest_of_items(items: tuple[tuple[str, str], ...]) -> str:
    return digest(dict(items))


def make_folder(path: Path) -> None:
    """`exist_ok` would swallow any `OSError`, a caller's timeout too."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(path)


def replace_file(path: Path, contents: str) -> None:
    """Readers take no lock, so they must see either the old file or the whole new one."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        _patiently(lambda: draft.replace(path))
    finally:
        with suppress(OSError):
            draft.unlink(missing_ok=True)


def _patiently(attempt: Callable[[], T]) -> T:
    """Windows refuses to replace a file that is open, and to open one that is being replaced."""
    for pause in _RETRY_PAUSES if sys.platform == "win32" else ():
        try:
            return attempt()
        except PermissionError:
            time.sleep(pause)
    return attempt()
