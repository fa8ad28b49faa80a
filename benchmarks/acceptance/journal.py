"""How far a part has come, so that a new process can go on where a ruined one stopped."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "journal.json"
        saved = json.loads(self._path.read_text()) if self._path.exists() else [[], [], []]
        self.done: list[str] = saved[0]
        self.deaths: list[str] = saved[1]
        self._open: list[str] = saved[2]

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        """If this raises, or the process dies, the name stays open."""
        self._open.append(name)
        self._save()
        yield
        self.done.append(self._open.pop())
        self._save()

    def blame(self) -> str | None:
        """Count a death against the innermost open step, and return its name."""
        crashed_step, self._open = self._open[-1:], []
        self.deaths += crashed_step
        self._save()
        return next(iter(crashed_step), None)

    def _save(self) -> None:
        self._path.write_text(json.dumps([self.done, self.deaths, self._open]))
