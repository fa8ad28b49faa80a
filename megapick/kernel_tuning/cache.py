"""A search's results as JSON Lines: a header, then a line as each attempt begins and ends."""

import collections
import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megapick.errors import DeviceLostError, reraise_if_fatal
from megapick.store.fields import number

FORMAT_VERSION = 1

# Once may have been a kill from outside.
_CRASHES_BEFORE_GIVING_UP = 2


class Cache:
    def __init__(self, path: str | Path | None, identity: dict[str, Any], read_only: bool) -> None:
        self.identity = json.loads(_dump(identity))
        self._path = None if path is None else Path(path)
        self._records: dict[str, dict[str, Any]] = {}
        self._unfinished: collections.Counter[str] = collections.Counter()
        text = ""
        if self._path is not None and self._path.exists():
            text = self._path.read_text(encoding="utf-8-sig", errors="replace")
        if text.strip():
            self._read([line for line in text.splitlines() if line.strip()])
        elif read_only:
            raise ValueError(f"{path} is empty, so it cannot be replayed")
        else:
            self._append({"format": FORMAT_VERSION, **self.identity})
        if not read_only and text and not text.endswith("\n"):
            self._write("\n")  # a kill cut the last line short

    def _read(self, lines: list[str]) -> None:
        header = _parse(lines[0])
        if not isinstance(header.get("format"), int | float) or "device_name" not in header:
            raise ValueError(f"{self._path} is not a cache that tune_kernel wrote")
        if header["format"] > FORMAT_VERSION:
            raise ValueError(f"{self._path} is from a later release of megapick")
        for name, value in self.identity.items():
            if header.get(name) != value:
                raise ValueError(
                    f"{self._path} is for another {name}: {header.get(name)!r}, not {value!r}"
                )
        self.identity = header
        for line in map(_parse, lines[1:]):
            key, result = _key(line.get("params")), line.get("result")
            if isinstance(result, dict) and ("reason" in result or _is_timed(result)):
                self._records[key] = result
            self._unfinished[key] += {"began": 1, "interrupted": -1}.get(str(line.get("event")), 0)

    def get(self, params: Mapping[str, Any]) -> dict[str, Any] | None:
        key = _key(params)
        if key not in self._records and self._unfinished[key] >= _CRASHES_BEFORE_GIVING_UP:
            return {"status": "run_failed", "reason": "the process died in it twice"}
        return self._records.get(key)

    def put(self, params: Mapping[str, Any], result: dict[str, Any]) -> dict[str, Any]:
        self._append({"params": params, "result": result})
        return result

    @contextlib.contextmanager
    def attempting(self, params: Mapping[str, Any]) -> Iterator[None]:
        self._append({"params": params, "event": "began"})
        try:
            yield
        except DeviceLostError as error:
            self.put(params, {"status": "run_failed", "reason": str(error)})
            error.args = (f"{error}, after the configuration {dict(params)}",)
            raise
        except BaseException:
            self._append({"params": params, "event": "interrupted"})
            raise

    def _append(self, line: Mapping[str, Any]) -> None:
        self._write(_dump(line) + "\n")

    def _write(self, text: str) -> None:
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(text)


def _is_timed(result: Mapping[str, Any]) -> bool:
    times = (result.get(name) for name in ("time", "seconds"))
    return all(isinstance(time, int | float) and 0 <= time < math.inf for time in times)


def _key(params: object) -> str:
    return json.dumps(json.loads(_dump(params), parse_float=number), sort_keys=True)


def _dump(data: object) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    return json.dumps(data, default=plain)


def _parse(line: str) -> dict[str, Any]:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError) as error:
        reraise_if_fatal(error)
        return {}
    return data if isinstance(data, dict) else {}
