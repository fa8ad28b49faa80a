"""One configuration: compile it, check it on guarded copies of the arguments, and time it."""

import contextlib
import functools
import hashlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from megapick.algorithms.common import without_gaps
from megapick.algorithms.user import code_identity
from megapick.core import state
from megapick.core.caching import cached_property
from megapick.core.device import Device
from megapick.core.problem import TensorSpec
from megapick.dispatch import arrays
from megapick.errors import is_out_of_memory, is_passing, reraise_if_fatal, summarise, warn_once
from megapick.kernel_tuning.languages import Kernel
from megapick.runtime.devices import DEVICES
from megapick.tuning import closeness
from megapick.tuning.disturbance import BUSY, Steady
from megapick.tuning.guards import GuardedBuffer

_RELATIVE_TOLERANCE = 1e-5  # as in `numpy.allclose`, which also takes no NaN for right

# No later search has this check, so it repeats the attempt.
_NO_VERDICT = {"check": "the machine was at fault"}


def _failure(status: str, error: Exception) -> dict[str, Any]:
    is_no_verdict = is_passing(error) or is_out_of_memory(error)
    return {"status": status, "reason": summarise(error)} | (_NO_VERDICT if is_no_verdict else {})


class Evaluator:
    def __init__(
        self,
        kernel: Kernel,
        arguments: Sequence[Any],
        answer: Sequence[Any] | None,
        atol: float,
        verify: Callable[..., bool] | None,
        iterations: int,
        observers: Sequence[Any],
    ) -> None:
        if not isinstance(arguments, list | tuple):
            raise TypeError(f"arguments must be a list, not {type(arguments).__name__}")
        self._kernel, self._arguments = kernel, arguments
        self._tensors = [arrays.as_tensor(argument) for argument in arguments]
        self._answer, self._atol, self._verify = answer, atol, verify
        self._iterations, self._observers = iterations, observers
        if answer is not None and verify is None:
            self._check_answer(answer)

    def _check_answer(self, answer: Sequence[Any]) -> None:
        if len(answer) != len(self._arguments):
            raise ValueError("answer needs one entry for each argument; None for those not checked")
        for index, (expected, tensor) in enumerate(zip(answer, self._tensors, strict=True)):
            right = arrays.as_tensor(expected)
            if expected is not None and (
                right is None or tensor is None or right.numel() != tensor.numel()
            ):
                raise ValueError(
                    f"answer[{index}] and arguments[{index}] must be arrays of one size"
                )

    @property
    def signature(self) -> list[str]:
        """Whole numbers are sizes, and count by value; other values may be drawn anew each run."""

        def of_scalar(value: object) -> str:
            return (
                f"{type(value).__name__} {value}"
                if isinstance(value, Integral)
                else type(value).__name__
            )

        return [
            of_scalar(argument) if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"
            for argument, tensor in zip(self._arguments, self._tensors, strict=True)
        ]

    @property
    def check(self) -> str | None:
        """Names the way that results are checked, so that a verdict is reused only under it."""
        if self._verify is not None:
            code = hashlib.sha256(repr(list(code_identity(self._verify))).encode()).hexdigest()[:12]
            return f"verify {code}, atol {self._atol}"
        checked = [index for index, right in enumerate(self._answer or ()) if right is not None]
        return f"answer {checked}, atol {self._atol}" if checked else None

    @cached_property
    def _device(self) -> Device:
        location = self._kernel.location([t for t in self._tensors if t is not None])
        device = DEVICES[location]
        if device is None:
            raise RuntimeError(f"kernels cannot be timed on {location}")
        return device

    def device_name(self) -> str:
        fingerprint = self._device.fingerprint()
        return fingerprint.get("gpu") or fingerprint["processor"]

    def _guarded_copy(self, tensor: torch.Tensor) -> GuardedBuffer:
        spec = without_gaps(TensorSpec(tuple(tensor.shape), tensor.stride()))
        location = tensor.device if self._kernel.language == "Python" else self._device.location
        buffer = GuardedBuffer(spec, tensor.dtype, location)
        buffer.tensor.copy_(tensor)
        return buffer

    def evaluate(self, params: Mapping[str, Any]) -> dict[str, Any]:
        start = time.perf_counter()
        with torch.no_grad():
            result = self._attempt(params)
        return {"seconds": time.perf_counter() - start, "check": self.check} | result

    def _attempt(self, params: Mapping[str, Any]) -> dict[str, Any]:
        buffers = [
            None if t is None or not t.numel() else self._guarded_copy(t) for t in self._tensors
        ]
        copies = [
            b.tensor if b else t if t is not None else a
            for b, t, a in zip(buffers, self._tensors, self._arguments, strict=True)
        ]
        timer = self._device.timer(torch.empty(1, device=self._device.location), 0)
        try:
            bind = self._kernel.compile(params)
        except Exception as error:
            reraise_if_fatal(error)
            return _failure("compile_failed", error)
        call = bind(self._in_kind(copies) if self._kernel.language == "Python" else copies)
        try:
            timer.once(call)
        except Exception as error:
            reraise_if_fatal(error)
            self._device.raise_if_lost()  # or every later configuration would be blamed
            return _failure("run_failed", error)
        if not all(buffer.guards_are_intact() for buffer in buffers if buffer):
            return {"status": "wrong", "reason": "wrote outside its arguments"}
        if complaint := self._complaint(copies):
            return {"status": "wrong", "reason": complaint}

        may_sleep, sample = self._kernel.language == "Python", functools.partial(timer.sample, call)
        measure = sample if may_sleep else functools.partial(Steady(timer, False), sample)
        # Python may wait for a thread that needs the lock.
        alone = contextlib.nullcontext() if may_sleep else state.tuning_lock
        self._notify("register_configuration", dict(params))
        times, disturbed = [], 0
        for _ in range(self._iterations):
            self._notify("before_start")
            self._notify("after_start")
            try:
                with alone:
                    times.append(1e3 * measure().cold)
                disturbed += timer.was_disturbed and not may_sleep
            except Exception as error:
                reraise_if_fatal(error)
                self._device.raise_if_lost()
                return _failure("run_failed", error)
            self._notify("during")
            self._notify("after_finish")
        observed = {k: v for observer in self._observers for k, v in observer.get_results().items()}
        if 2 * disturbed >= len(times):
            warn_once(
                "tune_kernel", f"{BUSY}, so some times will be measured again by a later search"
            )
            observed |= _NO_VERDICT
        return {"time": statistics.median(times), "times": times, **observed}

    def _in_kind(self, copies: Sequence[Any]) -> list[Any]:
        return [arrays.like(old, new) for old, new in zip(self._arguments, copies, strict=True)]

    def _notify(self, event: str, *arguments: Any) -> None:
        for observer in self._observers:
            if hasattr(observer, event):
                getattr(observer, event)(*arguments)

    def _complaint(self, copies: Sequence[Any]) -> str | None:
        if self._verify is not None:
            is_right = self._verify(self._answer, self._in_kind(copies), atol=self._atol)
            return None if is_right else "verify returned False"
        for index, expected in enumerate(self._answer or ()):
            if (right := arrays.as_tensor(expected)) is not None:
                actual = copies[index].flatten()
                right = right.to(actual.device).flatten()
                pair = actual, right
                if actual.dtype != right.dtype or closeness.is_continuous(actual):
                    wide = torch.promote_types(actual.dtype, torch.float64)
                    pair = actual.to(wide), right.to(wide)
                is_close = closeness.errors(*pair, _RELATIVE_TOLERANCE) <= self._atol
                is_close &= ~actual.isnan()
                if not is_close.all():
                    at = int((~is_close).nonzero()[0])
                    found, wanted = actual[at].item(), right[at].item()
                    return f"arguments[{index}] has {found} at {at}, not {wanted}"
        return None
