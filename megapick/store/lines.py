"""JSON Lines as people save them: any line ending, a byte-order mark, blank lines, any case."""

import io
import itertools
import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from megapick.errors import FileError, reraise_if_fatal
from megapick.store import fields
from megapick.store.fields import MALFORMED, FieldError, part, typed, whole

T = TypeVar("T")

LARGEST_FILE = 128 << 20
# Each costs memory and time, however short. The largest file that megapick writes has fewer.
MOST_LINES = 1 << 20
LONGEST_LINE = 4 << 20
DEEPEST_NESTING = 12

_TEXT = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)')
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*(\{|\]?$)")


class Records(Sequence[T]):
    """Lines that have been checked. Each is parsed on demand, since objects take far more room."""

    def __init__(self, lines: list[bytes], parse: Callable[[dict[str, Any]], T]) -> None:
        self._lines, self._parse = lines, parse

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Records(self._lines[index], self._parse)
        return self._parse(decode(self._lines[index].decode()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def read(
    path: Path,
    kind: str,
    version: int,
    parse: Callable[[dict[str, Any]], T],
    identity: Callable[[T], Hashable] | None = None,
) -> Records[T]:
    """Check every line, and keep all but the headers: ``{"megapick": kind, "format": version}``.

    Of equal lines, or of those with an equal `identity`, the first is kept.
    """
    try:
        return Records(_checked(path, kind, version, parse, identity), parse)
    except OSError as error:
        reraise_if_fatal(error)
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        pass  # the traceback holds all that was read
    raise FileError(f"there is not enough memory to read {path}; split it into smaller files")


def header(kind: str, version: int) -> str:
    return json.dumps({"megapick": kind, "format": version})


def _checked(
    path: Path,
    kind: str,
    version: int,
    parse: Callable[[dict[str, Any]], T],
    identity: Callable[[T], Hashable] | None,
) -> list[bytes]:
    kept: dict[Hashable, bytes] = {}
    for line, number in _distinct_lines(path, kind).items():
        try:
            data = decode(line.decode())
            if part(data, "format", whole(1), version) > version:
                raise FieldError("format", f"{data['format']} is from a later release of megapick")
            if "megapick" not in data:
                record = parse(data)
                kept.setdefault(identity(record) if identity else line, line)
            else:
                _check_header(data, kind)
        except json.JSONDecodeError as error:
            complaint = f"not JSON at column {error.colno}: {error.msg}"
            raise FileError(f"{path}, line {number}: {complaint}") from None
        except MALFORMED as error:
            reraise_if_fatal(error)
            raise FileError(f"{path}, line {number}: {error}") from None
    return list(kept.values())


def _check_header(data: dict[str, Any], kind: str) -> None:
    if str(data["megapick"]).strip().lower() != kind:
        raise FieldError("megapick", f"this is a {data['megapick']!s:.20}, not a {kind}")
    for name, value in data.items():
        if isinstance(value, list | dict):  # which would be dropped in silence
            raise FieldError(name, f"is in the header, but a {kind} has a line for each problem")


def _distinct_lines(path: Path, kind: str) -> dict[bytes, int]:
    """In UTF-8, which is never wider than need be, and each with its first number."""
    numbers: dict[bytes, int] = {}
    for number, line in enumerate(_lines_of(path), start=1):
        if number > MOST_LINES:
            advice = "split it into smaller files"
            raise FileError(f"{path} has more lines than the limit of {MOST_LINES:,}; {advice}")
        # Files that were joined have marks and headers in the middle.
        text = line.lstrip("\ufeff").strip()
        if complaint := _why_not_json_lines(text, kind) or _why_too_long(line):
            raise FileError(f"{path}, line {number}: {complaint}")
        try:
            numbers.setdefault(text.encode(), number)
        except UnicodeEncodeError:
            raise FileError(f"{path}, line {number}: this is not UTF-8 text") from None
    numbers.pop(b"", None)
    return numbers


def _why_not_json_lines(text: str, kind: str) -> str | None:
    if _ARRAY_OF_OBJECTS.match(text):
        form, program = "is one JSON array", ".[]"
    elif text == "{":
        form, program = "object is spread over several lines", "."
    else:
        return None
    rule = f"a {kind} is JSON Lines, with one object to a line"
    return f"this {form}, but {rule}; convert it with: jq -c '{program}' FILE"


def _why_too_long(line: str) -> str | None:
    is_too_long = len(line.removesuffix("\n")) > LONGEST_LINE
    return f"longer than the limit of {LONGEST_LINE >> 20} MiB" if is_too_long else None


def _lines_of(path: Path) -> Iterator[str]:
    """One that is too long is cut short. Bytes that are not UTF-8 come as lone surrogates."""
    size, length = path.stat().st_size, 0  # a pipe or a device has no size to ask for
    with (
        path.open("rb") as file,
        io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape") as text,
    ):
        try:
            while line := text.readline(LONGEST_LINE + 1):
                length += len(line)
                if max(size, length) > LARGEST_FILE:
                    raise FileError(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB")
                yield line
        except UnicodeDecodeError as error:
            raise FileError(f"{path} is not UTF-8 text, nor {error.encoding}") from None


def decode(line: str) -> dict[str, Any]:
    """One object, with its keys in lower case."""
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
