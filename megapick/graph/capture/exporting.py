"""Keeping `torch.export` honest and quiet in this thread, and out of the way of the others."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from torch.overrides import TorchFunctionMode

from megapick.core import state
from megapick.errors import logger, suppress
from megapick.graph.capture.effects import CannotCapture
from megapick.graph.ir.symbols import size_of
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


class _GuardedSqueezes(TorchFunctionMode):
    """Once ones are symbolic, export takes any symbolic axis for longer than one, with no guard."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in ("squeeze", "squeeze_") and _is_exporting():
            given = dict(zip(("input", "dim"), args, strict=False)) | kwargs
            tensor, dim = (
                given["input"],
                args[1:] if args[2:] else given.get("dim", given.get("axis")),
            )
            axes = range(tensor.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
            for axis in axes if tensor.dim() else ():
                length = tensor.shape[axis]
                if type(length) is not int and size_of(length) is not None and length == 1:
                    if name == "squeeze_":
                        raise CannotCapture("it squeezes in place an axis that may change")
                    tensor = tensor.select(axis, 0).unsqueeze(axis)  # now a plain 1
            if tensor is not given["input"]:
                return tensor.squeeze() if dim is None else tensor.squeeze(dim)
        return func(*args, **kwargs)


@contextlib.contextmanager
def exporting(is_symbolic: bool) -> Iterator[None]:
    guards = torch_internals.few_guards() if is_symbolic else contextlib.nullcontext()
    squeezes = _GuardedSqueezes() if is_symbolic else contextlib.nullcontext()
    with torch_internals.exporting_alone(), guards, squeezes, _quietly():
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
