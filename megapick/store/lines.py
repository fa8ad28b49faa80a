"""JSON Lines as people save them: any line ending, a byte-order mark, blank lines, any case."""

import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from megapick.errors import FileError, reraise_if_fatal
from megapick.store import fields
from megapick.store.fields import MALFORMED, FieldError, part, typed, whole

T = TypeVar("T")

LARGEST_FILE = 128 << 20
LONGEST_LINE = 4 << 20
DEEPEST_NESTING = 12

_TEXT = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)')


def read(path: Path, kind: str, version: int, parse: Callable[[dict[str, Any]], T]) -> list[T]:
    """Parse every line but the headers, which say ``{"megapick": kind, "format": version}``."""
    results = []
    for number, line in enumerate(re.split(r"\r\n?|\n", _contents(path)), start=1):
        # Files that were joined have marks and headers in the middle.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            data = decode(line)
            if part(data, "format", whole(1), version) > version:
                raise FieldError("format", f"{data['format']} is from a later release of megapick")
            if "megapick" not in data:
                results.append(parse(data))
            elif str(data["megapick"]).lower() != kind:
                raise FieldError("megapick", f"this is a {data['megapick']!s:.20}, not a {kind}")
        except json.JSONDecodeError as error:
            complaint = f"not JSON at column {error.colno}: {error.msg}"
            raise FileError(f"{path}, line {number}: {complaint}") from None
        except MALFORMED as error:
            reraise_if_fatal(error)
            raise FileError(f"{path}, line {number}: {error}") from None
    return results


def header(kind: str, version: int) -> str:
    return json.dumps({"megapick": kind, "format": version})


def _contents(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # A pipe or a device has no size to ask for.
            is_too_large = path.stat().st_size > LARGEST_FILE
            data = b"" if is_too_large else file.read(LARGEST_FILE + 1)
    except OSError as error:
        reraise_if_fatal(error)
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    if is_too_large or len(data) > LARGEST_FILE:
        raise FileError(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(f"{path}, line {line}: this is not UTF-8 text") from None


def decode(line: str) -> dict[str, Any]:
    """One object, with its keys in lower case."""
    if len(line) > LONGEST_LINE:
        raise ValueError(f"longer than the limit of {LONGEST_LINE >> 20} MiB")
    pieces = _TEXT.split(line)
    pieces[::2] = [piece.lower().replace("nan", "NaN") for piece in pieces[::2]]  # as in `True`
    brackets = re.findall(r"[][{}]", "".join(pieces[::2]))
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if any(depth > DEEPEST_NESTING for depth in depths):
        raise ValueError(f"nested deeper than the limit of {DEEPEST_NESTING}")
    data = json.loads(
        "".join(pieces), object_pairs_hook=_with_lower_keys, parse_float=fields.number
    )
    return typed(data, dict)


def _with_lower_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key.lower() in data:
            raise FieldError(key, "is given twice")
        data[key.lower()] = value
    return data
