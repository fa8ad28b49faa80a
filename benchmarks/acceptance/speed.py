"""The parts that measure. Every figure is a speed-up over the row's first contender."""

import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import reported as reported_cases
import torch
import torch.nn.functional as F
from harness import Contender, interleaved, require_close

import megapick as mp
from megapick.tuning import ranking

from acceptance.common import Row, Rows, Run, Skip

# ResNet-50's layers: channels in, image size, channels out, kernel, stride.
LAYERS = [
    (3, 224, 64, 7, 2),
    (64, 56, 64, 3, 1),
    (64, 56, 256, 1, 1),
    (256, 56, 64, 1, 1),
    (128, 56, 128, 3, 2),
    (128, 28, 128, 3, 1),
    (512, 28, 1024, 1, 2),
    (256, 14, 256, 3, 1),
    (1024, 14, 256, 1, 1),
    (512, 7, 512, 3, 1),
    (512, 7, 2048, 1, 1),
]
# Tokens, features in, features out: BERT-base, then a 7B decoder prefilling and decoding.
PROJECTIONS = [
    (4096, 768, 2304),
    (4096, 768, 3072),
    (4096, 3072, 768),
    (2048, 4096, 4096),
    (2048, 4096, 11008),
    (16, 4096, 11008),
    (16, 11008, 4096),
]
DTYPES = (torch.bfloat16, torch.float32)  # the latter as TF32
TOLERANCE = 3e-2


def _start(run: Run, time_budget: float) -> None:
    mp.set_execution_strategy("PROFILE")
    mp.configure(time_budget=time_budget if run.on_gpu else 0.1)
    # By the older flags: TunableOp reads those, and raises if only the newer ones were set.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True


def _row(group: str, contenders: dict[str, Contender]) -> Row:
    start = time.perf_counter()
    report = mp.explain(contenders["megapick"].call)
    row = {"problem": str(report.problem), "chosen": report.chosen}
    row["tuning seconds"] = round(time.perf_counter() - start, 2)
    row["untried"] = sum(trial.status == "untried" for trial in report.trials)
    row["kernel and host us"] = {
        trial.name: [round(1e6 * (t or 0), 1) for t in (trial.kernel_seconds, trial.host_seconds)]
        for trial in [*report.trials[:1], *ranking.contenders(list(report.trials))[:2]]
    }
    timings, (peer, *_) = interleaved(contenders, rounds=9), contenders
    require_close(contenders["megapick"].call(), contenders[peer].call(), TOLERANCE)
    row[f"{peer} us"] = round(timings.pop(peer).seconds * 1e6, 1)
    speedups = {name: round(timing.speedup, 3) for name, timing in timings.items()}
    return row | {"group": f"{group}, over {peer}", "speed-ups": speedups}


@contextlib.contextmanager
def _cudnn_benchmark(limit: int) -> Iterator[None]:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, limit
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = False


def convolutions(run: Run) -> Rows:
    """Against `cudnn.benchmark=True`, channels last. torch adds a bias by a second kernel."""
    _start(run, time_budget=1.0)
    # torch keeps its plans by thread and not by flag, so each setting needs a thread of its own.
    threads = {10: ThreadPoolExecutor(1), 0: ThreadPoolExecutor(1)}

    def row(has_bias: bool, dtype: torch.dtype, layer: tuple[int, ...]) -> Row:
        channels, size, filters, kernel, stride = layer
        x = run.randn(32 if run.on_gpu else 1, channels, size, size, dtype=dtype, last=True)
        w = run.randn(filters, channels, kernel, kernel, dtype=dtype, last=True)
        arguments = (
            x,
            w,
            run.randn(filters, dtype=dtype) if has_bias else None,
            stride,
            kernel // 2,
        )
        theirs = partial(F.conv2d, *arguments)
        contenders = {"torch": Contender(theirs)}
        if run.on_gpu:
            contenders = {
                name: Contender(theirs, partial(_cudnn_benchmark, limit), threads[limit])
                for name, limit in [("benchmark", 10), ("benchmark_limit=0", 0)]
            }
        contenders["megapick"] = Contender(partial(mp.conv2d, *arguments))
        return _row("with bias" if has_bias else "no bias", contenders)

    return run.steps(row, product((False, True), DTYPES, LAYERS if run.on_gpu else LAYERS[-1:]))


@contextlib.contextmanager
def _tunable_op() -> Iterator[None]:
    torch.cuda.tunable.enable(True)
    try:
        yield
    finally:
        torch.cuda.tunable.enable(False)


def products(run: Run) -> Rows:
    """Against torch, with bias; TunableOp beside it."""
    _start(run, time_budget=2.0)
    if run.on_gpu:
        torch.cuda.tunable.set_filename(os.path.join(mp.get_settings().cache_dir, "tunable.csv"))

    def row(dtype: torch.dtype, sizes: tuple[int, int, int]) -> Row:
        tokens, ins, outs = sizes
        arguments = [run.randn(*s, dtype=dtype) for s in [(tokens, ins), (outs, ins), (outs,)]]
        contenders = {"torch": Contender(partial(F.linear, *arguments))}
        if run.on_gpu:
            contenders["TunableOp"] = Contender(partial(F.linear, *arguments), _tunable_op)
        contenders["megapick"] = Contender(partial(mp.linear, *arguments))
        return _row("with bias", contenders)

    return run.steps(row, product(DTYPES, PROJECTIONS if run.on_gpu else [(16, 256, 256)]))


def host_cost(run: Run) -> Rows:
    """Calls so small that only the host's work counts."""
    mp.set_execution_strategy("PROFILE")
    mp.configure(time_budget=0.2)
    image, matrix = run.randn(8, 8, 1, 1), run.randn(8, 8)

    def row(force: str, name: str) -> Row:
        mp.configure(force=force)
        operand = image if name == "conv2d" else matrix
        calls = (partial(getattr(home, name), operand, operand.clone()) for home in (F, mp))
        contenders = dict(zip(("torch", "megapick"), map(Contender, calls), strict=True))
        return _row(f"force={force}", contenders)

    forced = ("torch", "cu*" if run.on_gpu else "half_as_float32")
    return run.steps(row, product(forced, ("conv2d", "linear")))


def reported(run: Run) -> Rows:
    if run.cases is None:
        raise Skip("no --cases file was given")
    _start(run, time_budget=1.5)

    def row(case: dict[str, Any]) -> Row:
        torch.cuda.empty_cache()
        # A fault that was reported must not hide behind TF32's rounding.
        torch.backends.cudnn.allow_tf32 = case["kind"] == "slow"
        torch.backends.cuda.matmul.allow_tf32 = case["kind"] == "slow"
        try:
            return reported_cases.measure(case)
        except (Exception, SystemExit) as error:
            run.synchronize()  # raises if the context is ruined, and so the part starts anew
            return {
                "problem": f"{case['op']} {case['input']}",
                "ok": False,
                "error": repr(error)[:300],
            }

    return run.steps(row, zip(reported_cases.load(run.cases, run.device)))
