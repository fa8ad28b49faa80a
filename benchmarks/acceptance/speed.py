"""The parts that measure. Every figure is a speed-up over the row's first contender."""

import contextlib
import os
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from harness import Contender, interleaved, require_close

import megapick as mp
from megapick.core import state
from megapick.core.device import RecordedGraph
from megapick.core.problem import Geometry, MatmulParams, Op, Params
from megapick.core.trial import REPLAY
from megapick.dispatch import call_cache
from megapick.runtime.devices import DEVICES
from megapick.tuning import picking

from acceptance.common import Row, Rows, Run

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
# Batch and whether it is replayed. At 32 most layers are over before an eager launch is.
BATCHES = [(256, False), (32, False), (32, True)]
# Batch, heads, tokens, depth and mask: BERT-base, a vision transformer, and a 7B decoder's prefill.
ATTENTIONS = [
    (32, 12, 512, 64, "padding"),
    (64, 12, 197, 64, None),
    (1, 32, 2048, 128, "causal"),
    (4, 32, 1024, 128, "rows"),
]
REPLAYED = 10  # calls in a graph, which share the cost of its launch
DTYPES = (torch.bfloat16, torch.float32)  # the latter as TF32
TOLERANCE = 3e-2


def _start(run: Run, time_budget: float) -> None:
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=time_budget if run.on_gpu else 0.1)
    # By the older flags: TunableOp reads those, and raises if only the newer ones were set.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True


def _row(group: str, contenders: dict[str, Contender]) -> Row:
    start = time.perf_counter()
    report = mp.explain(contenders["megapick"].call)
    return _search(report, start) | _timed(group, contenders)


def replayed_row(
    group: str, contenders: dict[str, Contender], op: Op, params: Params, operands: Sequence[Any]
) -> Row:
    """Each as a CUDA graph, megapick's with the choice that `cuda_graph=True` makes."""
    device, start = DEVICES[operands[0].device], time.perf_counter()
    with call_cache.explaining():  # or it would borrow another size's choice
        choice = call_cache.choose(state.current, device, op, params, operands, mode=REPLAY)
    search = _search(choice.report, start)

    def captured(contender: Contender) -> Contender:
        def record() -> RecordedGraph:
            with contender.scope():
                return device.record_graph(lambda: [contender.call() for _ in range(REPLAYED)])

        def replay() -> torch.Tensor:
            graph.replay()
            return graph.outputs[0]

        graph = contender.thread.submit(record).result() if contender.thread else record()
        return Contender(replay)

    contenders = contenders | {"megapick": Contender(partial(choice.run, *operands))}
    graphs = {name: captured(contender) for name, contender in contenders.items()}
    return search | _timed(f"{group}, replayed", graphs, REPLAYED)


def _search(report: mp.Report, start: float) -> Row:
    row = {"problem": str(report.problem), "chosen": report.chosen}
    row["tuning seconds"] = round(time.perf_counter() - start, 2)
    row["untried"] = sum(trial.status == "untried" for trial in report.trials)
    row["kernel and host us"] = {
        trial.name: [round(1e6 * (t or 0), 1) for t in (trial.kernel_seconds, trial.host_seconds)]
        for trial in [*report.trials[:1], *picking.contenders(list(report.trials))[:2]]
    }
    return row


def _timed(group: str, contenders: dict[str, Contender], calls: int = 1) -> Row:
    timings, (peer, *_) = interleaved(contenders, rounds=9), contenders
    require_close(contenders["megapick"].call(), contenders[peer].call(), TOLERANCE)
    row = {f"{peer} us": round(timings.pop(peer).seconds / calls * 1e6, 1)}
    speedups = {name: round(timing.speedup, 3) for name, timing in timings.items()}
    return row | {"group": f"{group}, over {peer}", "speed-ups": speedups}


def _shuffled(*axes: Sequence[Any]) -> list[tuple[Any, ...]]:
    """So that a part that runs out of time has still seen every kind of row."""
    cases = list(product(*axes))
    return random.Random(0).sample(cases, len(cases))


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

    def row(
        batching: tuple[int, bool], dtype: torch.dtype, layer: tuple[int, ...], has_bias: bool
    ) -> Row:
        (batch, is_replayed), (channels, size, filters, kernel, stride) = batching, layer
        x = run.randn(batch, channels, size, size, dtype=dtype, last=True)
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
        group = f"batch {batch}, {'with bias' if has_bias else 'no bias'}"
        if is_replayed:
            geometry = Geometry.plain(2)._replace(stride=(stride,) * 2, padding=(kernel // 2,) * 2)
            measured = replayed_row(group, contenders, "conv", geometry, arguments[:3])
        else:
            measured = _row(group, contenders)
        return measured | {"target": "convolutions"}

    batches, layers = (BATCHES, LAYERS) if run.on_gpu else ([(1, False)], LAYERS[-1:])
    cases = _shuffled(batches, DTYPES, layers)
    return run.steps_in_time(row, [(*case, bias) for case in cases for bias in (True, False)])


@contextlib.contextmanager
def _tunable_op() -> Iterator[None]:
    torch.cuda.tunable.enable(True)
    try:
        yield
    finally:
        torch.cuda.tunable.enable(False)


def products(run: Run) -> Rows:
    """Against TunableOp, with bias; torch beside it."""
    _start(run, time_budget=2.0)
    if run.on_gpu:
        torch.cuda.tunable.set_filename(os.path.join(mp.get_settings().cache_dir, "tunable.csv"))

    def row(is_replayed: bool, dtype: torch.dtype, sizes: tuple[int, int, int]) -> Row:
        tokens, ins, outs = sizes
        arguments = [run.randn(*s, dtype=dtype) for s in [(tokens, ins), (outs, ins), (outs,)]]
        theirs = partial(F.linear, *arguments)
        contenders = {"TunableOp": Contender(theirs, _tunable_op)} if run.on_gpu else {}
        contenders["torch"] = Contender(theirs)
        contenders["megapick"] = Contender(partial(mp.linear, *arguments))
        if is_replayed:
            params = MatmulParams(transposed=True)
            measured = replayed_row("with bias", contenders, "matmul", params, arguments)
        else:
            measured = _row("with bias", contenders)
        return measured | {"target": "products"}

    replays, sizes = ((False, True), PROJECTIONS) if run.on_gpu else ((False,), [(16, 256, 256)])
    return run.steps_in_time(row, _shuffled(replays, DTYPES, sizes))


def attention(run: Run) -> Rows:
    """Against the back end that torch picks."""
    _start(run, time_budget=1.0)

    def row(batch: int, heads: int, tokens: int, depth: int, masking: str | None) -> Row:
        operands = [run.randn(batch, tokens, heads, depth).transpose(1, 2) for _ in "qkv"]
        shape = {"padding": (batch, 1, 1, tokens), "rows": (tokens, tokens)}.get(masking)
        mask = shape and run.randn(*shape) < 1
        calls = (
            partial(home.scaled_dot_product_attention, *operands, mask, 0.0, masking == "causal")
            for home in (F, mp)
        )
        return _row(
            "attention", dict(zip(("torch", "megapick"), map(Contender, calls), strict=True))
        )

    return run.steps(row, ATTENTIONS if run.on_gpu else [(2, 4, 128, 64, "padding")])


def host_cost(run: Run) -> Rows:
    """Calls so small that only the host's work counts."""
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=0.2)
    image, matrix = run.randn(8, 8, 1, 1), run.randn(8, 8)

    def row(force: str, name: str) -> Row:
        mp.configure(force=force)
        operand = image if name == "conv2d" else matrix
        calls = (partial(getattr(home, name), operand, operand.clone()) for home in (F, mp))
        contenders = dict(zip(("torch", "megapick"), map(Contender, calls), strict=True))
        return _row(f"force={force}", contenders) | {"forced": True}

    forced = ("torch", "cu*" if run.on_gpu else "half_as_float32")
    return run.steps(row, product(forced, ("conv2d", "linear")))
