"""Keeping `torch.export` quiet in this thread, and out of the way of the others."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from megapick.core import state
from megapick.errors import logger, suppress
from megapick.runtime import torch_internals


def _is_exporting() -> bool:
    return state.thread.export_output is not None


class _Stderr:
    """Holds back what the exporting thread writes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return (state.thread.export_output if _is_exporting() else self._stream).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _InThisThread:
    """Stands for the pattern of a warning filter, which is only ever asked to `match`."""

    pattern = "megapick is exporting in this thread"

    def match(self, text: str) -> bool:
        return _is_exporting()


def _is_from_elsewhere(record: logging.LogRecord) -> bool:
    return not _is_exporting()


@contextlib.contextmanager
def exporting(is_symbolic: bool) -> Iterator[None]:
    ones = torch_internals.ones_are_symbolic() if is_symbolic else contextlib.nullcontext()
    with torch_internals.exporting_alone(), ones, _quietly():
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failing export prints its whole graph, where the user is owed one warning."""
    shapes = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    ignore: Any = ("ignore", _InThisThread(), Warning, None, 0)
    filters: Any = warnings.filters
    stderr = sys.stderr
    state.thread.export_output, own = io.StringIO(), _Stderr(stderr)
    try:
        shapes.addFilter(_is_from_elsewhere)
        filters.insert(0, ignore)
        sys.stderr = stderr and own
        yield
    finally:
        if sys.stderr is own:
            sys.stderr = stderr
        with suppress(ValueError):
            filters.remove(ignore)
        shapes.removeFilter(_is_from_elsewhere)
        chatter, state.thread.export_output = state.thread.export_output, None
        logger.debug("torch.export wrote: %s", chatter.getvalue())
