"""How an optimized model gains from more threads.

Where the machine has the cores, real threads race OpenVINO and ONNX Runtime. Elsewhere the figure
is simulated: each thread's share of a phase runs in turn, and the longest shares are added up. That
counts only the C kernels, and leaves out work stealing, barriers and contention for memory.

With --crowded, more threads than cores really run. Set OMP_WAIT_POLICY=passive for that.
"""

import argparse
import contextlib
import ctypes
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peers
import torch
import zoo
from harness import Contender, describe_machine, fresh_store, interleaved, require_close
from models import after_a_pause

import megapick as mp
from megapick.algorithms.compiled import library, targets
from megapick.runtime import c_compiler
from megapick.runtime.devices import load

# It follows threads.h, and takes the place of its phases and of torch's pool.
SIMULATION = """
double critical_seconds, total_seconds, forks;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void time_shares(Tasks *run, Member *m, const Arguments *a, const Operands *o, char *scratch,
                        long tasks) {
    static int is_timing;
    if (is_timing) return run_phase(run, m, a, o, scratch, tasks);  // a layer inside a band
    double longest = 0;
    is_timing = 1;
    EACH(rank, a->threads) {
        const double start = now();
        const Scratch room = {(uintptr_t)scratch + a->shared_bytes, (uintptr_t)scratch};
        run(a, o, room, PART(tasks, rank, a->threads), PART(tasks, rank + 1, a->threads));
        const double seconds = now() - start;
        total_seconds += seconds, longest = MAX(longest, seconds);
    }
    critical_seconds += longest, is_timing = 0;
}
#define run_phase time_shares

static int32_t count_fork(int64_t first, int64_t end, int64_t grain, Worker *work, void *team) {
    forks++, work(first, end, team);
    return 0;
}
__attribute__((constructor)) static void use_no_pool(void) { megapick_parallel_for = count_fork; }
"""
MODELS = ("ResNet-50", "BERT-base", "MobileNetV2")


class Simulated(NamedTuple):
    critical_seconds: float
    total_seconds: float
    forks: float


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def simulating_library() -> ctypes.CDLL:
    after_threads = f'#line 1 "{targets.HEADERS[targets.HEADERS.index("threads.h") + 1]}"'
    source = targets.source().replace(after_threads, SIMULATION + after_threads)
    return c_compiler.load(source, [*targets.FLAGS, *library.known_target().flags])


def simulate(
    fast: torch.nn.Module, inputs: zoo.Inputs, built: ctypes.CDLL, count: int
) -> Simulated:
    """The best of several calls. A thread count's first call binds it to the library in use."""
    counters = [ctypes.c_double.in_dll(built, name) for name in Simulated._fields]
    runs = []
    with threads(count), mock.patch.object(library, "load", return_value=built):
        for _ in range(8):
            for counter in counters:
                counter.value = 0
            fast(*inputs)
            runs.append(Simulated(*(counter.value for counter in counters)))
    return min(runs[1:])


def race_peers(model: torch.nn.Module, fast: torch.nn.Module, inputs: zoo.Inputs) -> str:
    with tempfile.TemporaryDirectory() as folder:
        peers.export(model, [inputs], path := Path(folder, "model.onnx"))
        functions = {
            "megapick": fast,
            "OpenVINO": peers.openvino(path, torch.float32),
            "ONNX Runtime": peers.onnx_runtime(path),
        }
        for function in functions.values():
            require_close(function(*inputs), model(*inputs))
        calls = {who: partial(function, *inputs) for who, function in functions.items()}
        timings = interleaved({w: Contender(c, after_a_pause) for w, c in calls.items()}, 7, 0.15)
    return ", ".join(f"{who} {timing.seconds * 1e3:.2f} ms" for who, timing in timings.items())


def crowding(fast: torch.nn.Module, inputs: zoo.Inputs, count: int) -> float:
    call = partial(fast, *inputs)
    contenders = {"cores": Contender(call), "crowded": Contender(call, partial(threads, count))}
    return 1 / interleaved(contenders, 7, 0.15)["crowded"].speedup


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", default=MODELS, help="as zoo.py names them")
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument("--batch", type=int, default=1, help="times the model's usual one")
    parser.add_argument("--crowded", action="store_true")
    args = parser.parse_args()
    print(describe_machine())
    simulates = not args.crowded and max(args.threads) > load.cores()
    built = simulating_library() if simulates else None
    for name in args.models:
        model, (inputs, *_) = zoo.load(name)
        inputs = tuple(torch.cat([input] * args.batch) for input in inputs)
        with fresh_store():
            fast = mp.optimize(model, inputs)
            alone = built and simulate(fast, inputs, built, 1)
            for count in args.threads:
                if args.crowded:
                    result = f"{crowding(fast, inputs, count):.2f} times the time"
                elif count <= load.cores():
                    with threads(count):
                        result = race_peers(model, fast, inputs)
                else:
                    many = simulate(fast, inputs, built, count)
                    result = (
                        f"simulated {alone.total_seconds / many.critical_seconds:.1f}x, "
                        f"{many.total_seconds / alone.total_seconds:.2f} times the work, "
                        f"{many.forks:.0f} forks"
                    )
                expected = model(*inputs)
                with threads(count):
                    require_close(fast(*inputs), expected)
                print(f"{name}, {count} threads: {result}", flush=True)


if __name__ == "__main__":
    main()
