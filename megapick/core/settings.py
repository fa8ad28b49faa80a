"""The settings, and how their values are read from Python and from the environment."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from megapick.errors import SettingError, warn_once

PREFIX = "MEGAPICK_"

_BYTES_IN = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _BYTES_IN |= {_letter: 1024**_power, f"{_letter}ib": 1024**_power, f"{_letter}b": 1000**_power}

_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def _switch(value: object) -> bool:
    if isinstance(value, str | int) and (word := str(value).strip().lower()) in _TRUTH:
        return _TRUTH[word]
    raise ValueError("true or false")


def _size(value: object) -> int:
    if isinstance(value, Real | str) and not isinstance(value, bool):
        match = re.fullmatch(
            r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)\s*([a-z]*)", str(value).strip().lower()
        )
        if match and match[2] in _BYTES_IN:
            return int(float(match[1]) * _BYTES_IN[match[2]])
    raise ValueError("a number of bytes, or text such as '512MiB' or '2GB'")


def _seconds(value: object) -> float:
    if isinstance(value, Real | str) and not isinstance(value, bool):
        try:
            seconds = float(value)
        except ValueError:
            seconds = math.nan
        if seconds >= 0:
            return seconds
    raise ValueError("a number of seconds, zero or more")


def _share(value: object) -> float:
    try:
        return _seconds(value)
    except ValueError:
        raise ValueError("a share of the time, zero or more") from None


def _count_from(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        text = str(value).strip() if isinstance(value, Integral | str) else ""
        if text.isdecimal() and int(text) >= least:
            return int(text)
        raise ValueError(f"a whole number, {least} or more")

    return parse


def _path(value: object) -> Path:
    if isinstance(value, str | os.PathLike) and str(value).strip() and "\0" not in str(value):
        # Absolute, so that a later chdir does not move the store.
        return Path(os.path.abspath(os.path.expanduser(value)))
    raise ValueError("a path")


def _name(value: object) -> str:
    if isinstance(value, str) and value.strip():
        return value.strip()
    raise ValueError("the name of an algorithm")


def _names(value: object) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else () if value is None else value
    if isinstance(names, Iterable):
        listed = list(names)
        if all(isinstance(name, str) for name in listed):
            return tuple(sorted({name.strip() for name in listed} - {""}))
    raise ValueError("names of algorithms, as a list or joined by commas")


def _one_of(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if isinstance(value, str) and value.strip().lower() in words:
            return value.strip().lower()
        raise ValueError("one of " + ", ".join(map(repr, words)))

    return parse


def _setting(default: object, parse: Callable[[object], object]) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    """One value for each setting; docs/reference/settings.md says what they do."""

    cache_dir: Path | None = _setting(None, _path)
    workspace_limit: int | None = _setting(None, _size)
    packed_limit: int | None = _setting(None, _size)
    effort: str | None = _setting(None, _one_of("brief", "full"))
    time_budget: float = _setting(5.0, _seconds)
    total_time_budget: float = _setting(1800.0, _seconds)
    tuning_share: float | None = _setting(None, _share)
    warmup_runs: int = _setting(1, _count_from(0))
    timed_runs: int = _setting(9, _count_from(1))
    allow_transforms: bool = _setting(True, _switch)
    deny: tuple[str, ...] = _setting((), _names)
    force: str | None = _setting(None, _name)
    op_compile: bool | None = _setting(None, _switch)
    on_miss: str = _setting("tune", _one_of("tune", "heuristic", "error"))
    record: Path | None = _setting(None, _path)
    tuned_sizes: int = _setting(1, _count_from(1))
    shared_batch_size: int = _setting(0, _count_from(0))
    batch_invariant: bool = _setting(False, _switch)
    frozen_weights: bool = _setting(False, _switch)
    keep_nans: bool = _setting(True, _switch)

    @property
    def may_tune(self) -> bool:
        return self.on_miss == "tune" and not self.record

    def in_full(self) -> "Settings":
        return dataclasses.replace(self, effort="full")

    def with_budget(self, seconds: float) -> "Settings":
        return dataclasses.replace(self, time_budget=seconds)

    def changed(self, changes: Mapping[str, object]) -> "Settings":
        """A copy with these values checked and applied."""
        parsed = {name: _parse(name, value, label=name) for name, value in changes.items()}
        return dataclasses.replace(self, **parsed)


_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def _parse(name: str, value: object, label: str) -> Any:
    if name not in _FIELDS:
        raise SettingError(f"unknown setting {name!r}; the settings are {', '.join(_FIELDS)}")
    if value is None and _FIELDS[name].default is None:
        return None
    try:
        return _FIELDS[name].metadata["parse"](value)
    except ValueError as expected:
        raise SettingError(f"{label} must be {expected}, not {value!r}") from None


def cache_folder(cache_dir: Path | None) -> Path:
    if cache_dir is not None:
        return cache_dir
    try:
        import platformdirs
    except ImportError as error:
        advice = (
            "megapick needs platformdirs to find its cache: install it, or set MEGAPICK_CACHE_DIR"
        )
        raise ModuleNotFoundError(advice, name="platformdirs") from error
    with contextlib.suppress(RuntimeError, KeyError):
        if (folder := platformdirs.user_cache_path("megapick", appauthor=False)).is_absolute():
            return folder
    # With no home: a place that cannot be written, rather than a folder called "~" right here.
    return Path(os.devnull, "no-home-so-set-cache_dir")


def settings_from_environment(environment: Mapping[str, str]) -> Settings:
    known = {PREFIX + name.upper(): name for name in _FIELDS}
    values = {}
    for variable, text in environment.items():
        if variable in known and text.strip():
            values[known[variable]] = _parse(known[variable], text, label=variable)
        elif variable.startswith(PREFIX) and variable not in known:
            # Not an error: it may be meant for another release on the same machine.
            warn_once(variable, f"{variable} is ignored; the variables are {', '.join(known)}")
    return Settings(**values)
