"""Keeping the process-wide state of a trace away from other threads."""

import contextlib
import logging
import random
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """No other thread sees `is_compiling()`, has its generator rewound, or loses a warning."""
    thread = threading.get_ident()

    def is_elsewhere(_: object = None) -> bool:
        return threading.get_ident() != thread

    def only_elsewhere(function: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: function(*args) if is_elsewhere() else None

    pattern = types.SimpleNamespace(pattern="megapick's trace", match=lambda _: not is_elsewhere())
    ignore, filters = ("ignore", pattern, Warning, None, 0), warnings.filters
    with contextlib.ExitStack() as stack:
        session = ("_compile_session_context", contextlib.nullcontext)
        stack.enter_context(patch.object(torch.compiler, *session, create=True))
        # A trace draws nothing of the model's. Alone, Python's may be put back all the same.
        setters: list[Any] = [(torch.random, "set_rng_state"), (torch.cuda, "set_rng_state")]
        if threading.active_count() > 1:
            setters.append((random, "setstate"))
        for owner, name in setters:
            stack.enter_context(patch.object(owner, name, only_elsewhere(getattr(owner, name))))
        # A failing trace logs its whole stack, where the user is owed one warning.
        for name in (
            "_dynamo.convert_frame",
            "_dynamo.variables.tensor",
            "_subclasses.fake_tensor",
        ):
            logging.getLogger(f"torch.{name}").addFilter(is_elsewhere)
            stack.callback(logging.getLogger(f"torch.{name}").removeFilter, is_elsewhere)
        filters.insert(0, ignore)  # type: ignore[attr-defined]
        stack.callback(lambda: ignore in filters and filters.remove(ignore))  # type: ignore[attr-defined, comparison-overlap]
        yield


def keep_pythons_generator() -> None:
    """From torch 2.12 on, C++ rewinds it as soon as the frame's callback returns."""
    if torch.__version__ < "2.12" or threading.active_count() == 1:
        return
    thread, set_state = threading.get_ident(), random.setstate

    def skip_once(state: Any) -> None:
        if threading.get_ident() == thread:
            random.setstate = set_state
        else:
            set_state(state)

    random.setstate = skip_once
