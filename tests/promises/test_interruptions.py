"""An exception that the caller's own code raises in the middle of megapick's is the caller's."""

import ast
import ctypes
import os
import pkgutil
import signal
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_near, trials
from torch import nn

import megapick as mp


class SoftTimeLimit(Exception):
    pass


@pytest.fixture(params=[TimeoutError, RuntimeError, ValueError, SoftTimeLimit])
def timeout(request):
    """Once it is armed, `strike` has a signal handler raise `kind`."""

    class Timeout:
        kind, is_armed = request.param, True

        def strike(self):
            if self.is_armed:
                self.is_armed = False
                signal.raise_signal(signal.SIGINT)

        def before(self, function):
            return lambda *args, **kwargs: self.strike() or function(*args, **kwargs)

    def handler(*_):
        raise request.param("took too long")

    before = signal.signal(signal.SIGINT, handler)
    yield Timeout()
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("call", [1, 2, 4])
def test_while_tuning_it_blames_nobody(call, timeout, clock, conv):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("quick", lambda count: (count == call and timeout.strike()) or 1e-4)
    with pytest.raises(timeout.kind, match="took too long"):
        mp.conv2d(*conv)
    report = mp.explain(mp.conv2d, *conv)
    assert (report.chosen, trials(report)["torch"].is_verified) == ("quick", True)


def test_in_an_ordinary_call_the_algorithm_keeps_its_place(timeout, clock, conv):
    timeout.is_armed = False
    clock.candidate("quick", 1e-4, timeout.before(F.conv2d))
    mp.conv2d(*conv)
    timeout.is_armed = True
    with pytest.raises(timeout.kind, match="took too long"):
        mp.conv2d(*conv)
    assert mp.explain(mp.conv2d, *conv).chosen == "quick"


def test_it_is_not_taken_for_a_fault_of_the_disk(timeout, clock, conv, monkeypatch):
    monkeypatch.setattr(os, "fsync", timeout.before(os.fsync))
    with pytest.raises(timeout.kind, match="took too long"):
        mp.conv2d(*conv)


@pytest.mark.parametrize(
    "step",
    [
        "torch._dynamo.symbolic_convert.InstructionTranslator.run",
        "megapick.optimization.compiled_graph.lower",
    ],
)
def test_a_timeout_during_a_trace_reaches_the_caller(step, timeout, monkeypatch):
    monkeypatch.setattr(step, timeout.before(pkgutil.resolve_name(step)))
    model = nn.Linear(4, 3).eval()
    with pytest.raises(timeout.kind, match="took too long"):
        mp.optimize(model, torch.ones(4))
    assert mp.optimize(model, torch.ones(4)).report.chosen == "optimized"


def test_a_timeout_in_tune_kernel_reaches_the_caller(timeout, tmp_path):
    def tune():
        kernel = lambda x, size: timeout.strike()  # noqa: E731
        options = {"cache": tmp_path / "cache", "quiet": True}
        return mp.tune_kernel("k", kernel, 1, [torch.ones(1)], {"size": [1, 2]}, **options)

    with pytest.raises(timeout.kind, match="took too long"):
        tune()
    assert len(tune()[0]) == 2


def test_one_that_another_thread_sets_is_the_callers_too(clock, conv):
    def waits(*operands):
        thread, kind = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(SoftTimeLimit)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, kind)
        time.sleep(0.01)
        return F.conv2d(*operands)

    clock.candidate("quick", 1e-4, waits)
    with pytest.raises(SoftTimeLimit):
        mp.conv2d(*conv)


def test_a_timeout_that_was_caught_earlier_is_not_raised_again(timeout, clock, conv):
    clock.candidate("broken", 1e-4, lambda *_: 1 / 0)
    try:
        timeout.strike()
    except timeout.kind:
        output = mp.conv2d(*conv)
    assert_near(output, F.conv2d(*conv))


def test_every_broad_handler_lets_it_through():
    broad = {"Exception", "OSError", "RuntimeError", "ValueError", "MALFORMED"}

    def is_broad(node):
        return bool(broad & {name.id for name in ast.walk(node) if isinstance(name, ast.Name)})

    def swallows(node):
        if isinstance(node, ast.ExceptHandler):
            return is_broad(node.type) and "reraise_if_fatal(" not in ast.unparse(node.body[0])
        is_call = isinstance(node, ast.Call)
        return is_call and ast.unparse(node.func) == "contextlib.suppress" and is_broad(node)

    # The command has no caller, and these others only word an error, or pass it on themselves.
    exempt = {"cli", "settings.py", "api.py", "strategy.py", "fields.py", "distributed.py"}
    found = [
        f"{path.name}:{node.lineno}"
        for path in (ROOT / "megapick").rglob("*.py")
        if not exempt & set(path.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text()))
        if swallows(node)
    ]
    assert not found
