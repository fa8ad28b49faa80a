"""`megapick cache`: looking at the store, emptying it, and carrying it elsewhere as a plan."""

import argparse
import shutil
from collections import Counter
from typing import Any

from megapick.cli.common import Failure, count, differences, show, store, tell
from megapick.errors import FileError, printable
from megapick.report import format_table
from megapick.store import plans

_MOST_MACHINES_NAMED = 10


def list_(parsed: argparse.Namespace) -> None:
    rows: list[dict[str, Any]] = [
        {
            "problem": key.title,
            "this_machine": not differences(key),
            "timed": sum(trial.is_verified for trial in entry.trials.values()),
            "candidates": len(entry.trials),
            "pinned": len(entry.pins),
            "file": str(store().path_of(key)),
        }
        for key, entry in store().entries()
    ]
    rows.sort(key=lambda row: row["problem"])
    cells = [
        (
            r["problem"],
            "this" if r["this_machine"] else "other",
            f"{r['timed']} of {r['candidates']}",
            str(r["pinned"]),
        )
        for r in rows
    ]
    table = format_table(("problem", "machine", "timed", "pinned"), cells, "<<>>")
    show(parsed, rows, table if rows else "the store is empty")


def path(parsed: argparse.Namespace) -> None:
    show(parsed, {"path": str(store().folder)}, str(store().folder))


def clear(parsed: argparse.Namespace) -> None:
    removed = len(store().paths())
    # Only what megapick made: the folder may hold other things.
    made = [*store().profiles.glob("cpu-" + "?" * 16), *store().profiles.glob("cuda-" + "?" * 16)]
    try:
        for folder in (*made, *(store().folder / "kernels").glob("[0-9a-f][0-9a-f]")):
            shutil.rmtree(folder)
    except OSError as error:
        raise Failure(f"cannot clear {store().folder}: {error}") from None
    show(parsed, {"removed": removed}, f"removed {count(removed, 'problem')}")


def export(parsed: argparse.Namespace) -> None:
    try:
        number = plans.write(parsed.file, store().entries())
    except OSError as error:
        raise Failure(f"cannot write {parsed.file}: {error.strerror or error}") from None
    text = f"exported {count(number, 'problem')} to {printable(str(parsed.file))}"
    show(parsed, {"exported": number}, text)


def import_(parsed: argparse.Namespace) -> None:
    entries, kept = plans.read(parsed.file), 0
    if not entries and not parsed.file.stat().st_size:
        raise FileError(f"{parsed.file} is empty, so it is not a plan")
    foreign: Counter[str] = Counter()
    for key, entry in entries:
        own = plans.merge(store(), key, entry)
        if own is None:
            raise Failure(store().last_fault)
        kept += own
        if unlike := "; ".join(differences(key)):
            is_named = unlike in foreign or len(foreign) < _MOST_MACHINES_NAMED
            foreign[unlike if is_named else "of yet other kinds"] += 1
    for unlike, number in foreign.items():
        what = count(number, "problem")
        tell(f"warning: {what} for other hardware or versions will not be used here: {unlike}")
    text = f"imported {count(len(entries), 'problem')}"
    text += f"; kept {count(kept, 'earlier reproducible winner')}" * bool(kept)
    data = {"imported": len(entries), "kept_winners": kept, "for_other_machines": foreign.total()}
    show(parsed, data, text)
