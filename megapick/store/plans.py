"""A plan: entries of the store in one file, to carry to other machines. It is only ever data."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from megapick.core.problem import LARGEST_TENSOR_BYTES
from megapick.store import files, lines
from megapick.store.entry import Entry
from megapick.store.fields import part, typed, whole
from megapick.store.files import Key, Store

KIND = "plan"
# Of a problem or a fingerprint, which need under 2 KiB. The store writes them out with indentation.
_LONGEST_DESCRIPTION = 64 << 10


def write(path: Path, entries: Iterable[tuple[Key, Entry]]) -> int:
    """In the order of their titles. Returns how many there were."""
    titled = sorted((key.title, json.dumps(files.as_data(key, entry))) for key, entry in entries)
    rows = [row for _, row in titled]
    contents = "\n".join([lines.header(KIND, files.FORMAT_VERSION), *rows, ""])
    if len(contents) > lines.LARGEST_FILE:
        raise OSError(f"it would pass the limit of {lines.LARGEST_FILE >> 20} MiB on a plan")
    if path.exists() and not path.is_file():
        path.write_text(contents, encoding="utf-8")  # such as a pipe, which must not be replaced
    else:
        files.replace_file(path.resolve(), contents)
    return len(rows)


def read(path: Path) -> Sequence[tuple[Key, Entry]]:
    return lines.read(path, KIND, files.FORMAT_VERSION, parse)


def parse(data: dict[str, Any]) -> tuple[Key, Entry]:
    for name in ("problem", "fingerprint"):
        part(data, name, _check_length)
    key = Key.from_data(data)
    part(data, "problem", files.digest)
    part(data, "problem", lambda problem: part(problem, "operands", _check_sizes, None))
    return key, Entry.from_data(data)


def _check_length(description: Any) -> None:
    if len(json.dumps(description)) > _LONGEST_DESCRIPTION:
        raise ValueError(f"longer than the limit of {_LONGEST_DESCRIPTION >> 10} KiB")


def _check_sizes(specs: Any) -> None:
    for spec in filter(None, specs):
        sizes = part(spec, "shape", lambda shape: list(map(whole(1), typed(shape, list)[:64])))
        if math.prod(sizes) > LARGEST_TENSOR_BYTES:
            raise ValueError(
                f"a tensor is larger than the limit of {LARGEST_TENSOR_BYTES >> 30} GiB"
            )


def merge(store: Store, key: Key, entry: Entry) -> int | None:
    """Returns how many of the store's own winners stay in place of the plan's; None on failure."""
    kept = 0

    def change(stored: Entry) -> None:
        nonlocal kept
        stored.absorb(entry)
        for limits, plans in entry.pins.items():
            own = stored.pins.setdefault(limits, [])
            kept += bool(own) and own[:1] != plans[:1]
            own += [plan for plan in plans if plan not in own]

    return None if store.update(key, change) is None else kept
