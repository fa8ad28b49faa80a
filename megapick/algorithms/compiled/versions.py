"""A kernel's version: a hash of its code, which no comment or blank line changes."""

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from megapick.algorithms.compiled import contract, targets

# Each matches a string too, as its group, so that what looks like a comment inside one stays.
_COMMENTS_IN_C = re.compile(r'("(?:\\.|[^"\\\n])*")|//.*')
_COMMENTS_IN_PYTHON = re.compile(r'"""[^"]*(?:"(?!"")[^"]*)*"""|("(?:\\.|[^"\\\n])*")|#.*')


def version_of(files: tuple[str, ...], modules: Iterable[str]) -> str:
    """Other C, or other Python around it, makes a kernel that must be verified anew."""
    paths = [targets.FOLDER / name for name in (*targets.HEADERS, *files)]
    paths += [Path(inspect.getfile(sys.modules[name])) for name in modules]
    return targets.digest(contract.declarations(), *map(_digest_of_code, paths))


@functools.cache
def _digest_of_code(path: Path) -> str:
    comments = _COMMENTS_IN_PYTHON if path.suffix == ".py" else _COMMENTS_IN_C
    code = "".join(filter(None, comments.split(path.read_text("utf-8"))))
    lines = filter(None, map(str.rstrip, code.splitlines()))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
