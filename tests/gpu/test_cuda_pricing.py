"""What a call on a GPU pays for the host's time, and how far a search goes."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from support import assert_near, counting, is_vendors, listed, setting

import megapick as mp
from megapick import offline
from megapick.dispatch import training_cost
from megapick.runtime import torch_internals
from megapick.runtime.devices import cuda

pytestmark = pytest.mark.cudnn

US = 1e-6
STRATEGIES = ["PROFILE", "PROFILE_REPRODUCIBLE"]


@pytest.fixture(autouse=True)
def profiling():
    mp.set_execution_strategy("PROFILE")
    mp.configure(timed_runs=3)


def takes(gpu, torchs, ours):
    gpu.torch_seconds, gpu.cost = torchs * US, lambda identity: ours * US


@pytest.mark.parametrize(
    ("torchs", "ours", "host", "wins"),
    [(40, 38, 20, True), (40, 5, 38, False), (1000, 500, 900, True), (1000, 100, 1100, False)],
    ids=["hidden behind the kernel", "with the proxy's", "still shorter", "longer"],
)
def test_a_candidate_pays_the_longer_of_its_kernel_and_its_host(
    torchs, ours, host, wins, gpu, gemm
):
    takes(gpu, torchs, ours)
    gpu.host_seconds["launch"] = host * US
    for _ in range(2):  # the second time from the store
        report = mp.explain(mp.linear, *gemm)
        assert is_vendors(report) == wins
        rival = report.trials[1]
        assert (rival.kernel_seconds, rival.host_seconds) == pytest.approx((ours * US, host * US))
        mp.clear_algorithm_cache()


def test_of_kernels_that_the_host_hides_the_shortest_wins(gpu, gemm):
    gpu.cost = lambda knobs: (5 if knobs["SPLITK_NUM"] == 4 else 15) * US
    assert "split4" in mp.explain(mp.linear, *gemm).chosen


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("call", ["conv", "gemm"])
def test_a_short_call_goes_to_torch_with_no_search(call, strategy, gpu, layer, gemm):
    function, operands = (mp.conv2d, layer) if call == "conv" else (mp.linear, gemm)
    mp.set_execution_strategy(strategy)
    takes(gpu, 15, 1)
    report = mp.explain(function, *operands)
    assert ([trial.name for trial in report.trials], "too short" in report.why) == (["torch"], True)
    assert (gpu.queries, gpu.launches) == (0, [])
    gpu.timed = 0
    with mp.options(on_miss="error"):
        assert (mp.explain(function, *operands).chosen, gpu.timed) == ("torch", 0)
    with mp.options(deny="torch"):
        assert is_vendors(mp.explain(function, *operands))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("torchs", [300, 200_000])
def test_a_call_made_of_many_launches_is_not_short(torchs, strategy, gpu, gemm):
    mp.set_execution_strategy(strategy)
    takes(gpu, torchs, 50)
    gpu.host_seconds["torch"] = torchs * US
    assert is_vendors(mp.explain_model(mp.linear, *gemm).reports[0])


def node_of(gemm):
    x, w, b = (tensor.clone().requires_grad_() for tensor in gemm)
    output = mp.linear(x, w, b)
    output.sum().backward()
    assert_near(w.grad, x.sum(0).expand_as(w))
    return (
        "megapick"
        if isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction)
        else "torch"
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_in_training_a_call_must_repay_the_autograd_node_too(strategy, gpu, gemm):
    mp.set_execution_strategy(strategy)
    takes(gpu, 70, 30)
    with counting() as change:
        assert node_of(gemm) == "torch"
    assert (change.profiled, gpu.launches) == (1, [])
    assert is_vendors(mp.explain(mp.linear, *gemm))
    mp.clear_algorithm_cache()
    assert node_of(gemm) == "torch"


@pytest.mark.parametrize(("torchs", "later"), [(82, "torch"), (200, "megapick")])
def test_gradients_pay_for_the_node_as_well(torchs, later, gpu, gemm):
    takes(gpu, torchs, 30)
    assert [node_of(gemm), node_of(gemm)] == ["megapick", later]


def test_a_short_convolution_keeps_reproducible_gradients(gpu, layer):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    takes(gpu, 15, 1)

    def chosen():
        step = lambda: mp.conv2d(layer[0], layer[1].requires_grad_()).sum().backward()  # noqa: E731
        return [is_vendors(report) for report in mp.explain_model(step).reports]

    assert chosen() == [False, True]
    with setting(torch.backends.cudnn, "deterministic", True):
        assert chosen() == [False]


def test_a_smaller_size_does_not_reuse_a_launch_that_costs_too_much(gpu, gemm):
    mp.configure(tuned_sizes=1)
    takes(gpu, 100, 50)
    x, w, b = gemm
    reports = (mp.explain_model(mp.linear, x[:rows], w, b).reports for rows in (24, 20, 5, 2))
    chosen = [is_vendors(report) for (report,) in reports]
    assert chosen == [True, True, False, False]


def test_the_nodes_cost_is_measured_unseen_and_whatever_the_callers_state():
    training_cost.node_seconds.cache_clear()
    with torch.inference_mode(), torch.autocast("cpu"):
        report = mp.explain_model(training_cost.node_seconds)
    assert (report.reports, mp.stats().cached_choices) == ((), 0)
    assert training_cost.node_seconds() >= 0


def test_a_workload_is_tuned_for_training_too(gpu, gemm):
    takes(gpu, 70, 30)
    offline.tune(listed(mp.linear, *gemm)[0])
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    with counting() as change, mp.options(on_miss="error"):
        assert (node_of(gemm), is_vendors(mp.explain(mp.linear, *gemm))) == ("torch", True)
    assert change.profiled == 0


def has_run_neighbours(gpu):
    return any(launch[0]["SPLITK_NUM"] == 8 for launch in gpu.launches)


ASKING = {
    "explain": lambda gemm: mp.explain(mp.linear, *gemm),
    "effort": lambda gemm: mp.options(effort="full")(mp.linear)(*gemm),
    "tune": lambda gemm: offline.tune(listed(mp.linear, *gemm)[0]),
}


@pytest.mark.parametrize("way", ASKING)
def test_unlisted_neighbours_run_only_in_a_full_search(way, gpu, gemm):
    ASKING[way](gemm)
    assert has_run_neighbours(gpu)
    gpu.launches.clear()
    mp.linear(*gemm[:2])
    assert gpu.launches
    assert not has_run_neighbours(gpu)


@pytest.mark.parametrize("way", ["effort", "tune"])
def test_a_full_search_adds_them_to_an_ordinary_one_once(way, gpu, gemm):
    gpu.cost = lambda knobs: (100 if knobs["SPLITK_NUM"] == 8 else 500) * US
    mp.linear(*gemm)
    ASKING[way](gemm)
    mp.clear_algorithm_cache()
    gpu.timed = 0
    ASKING[way](gemm)
    assert ("split8" in mp.explain(mp.linear, *gemm).chosen, gpu.timed) == (True, 0)


def test_listing_counts_against_the_budget(gpu, layer):
    mp.configure(effort="full", time_budget=1)
    tried = []
    for seconds_for_a_query, operands in [(0, layer), (0.1, (layer[0][:1], *layer[1:]))]:
        gpu.now = lambda each=seconds_for_a_query: 0.01 * gpu.timed + each * gpu.queries
        mp.clear_algorithm_cache()
        tried.append(sum(t.is_verified for t in mp.explain(mp.conv2d, *operands).trials))
    assert tried[1] < 0.7 * tried[0]


def sampled(monkeypatch, host_seconds, kernel_seconds):
    """A sample of a call on a scripted stream, and how long it took to make."""
    clock = {"host": 0.0, "gpu": 0.0}

    def queue(seconds):
        clock["gpu"] = max(clock["gpu"], clock["host"]) + seconds

    def call():
        clock["host"] += host_seconds
        queue(kernel_seconds)

    class Event:
        def __init__(self, **_):
            self.synchronize = stream.synchronize

        def record(self, _):
            queue(0)
            self.time = clock["gpu"]

        def elapsed_time(self, end):
            return 1e3 * (end.time - self.time)

    stream = SimpleNamespace(synchronize=lambda: clock.update(host=max(clock.values())))
    fakes = {
        "current_stream": lambda _: stream,
        "get_device_properties": lambda _: SimpleNamespace(L2_cache_size=1024),
        "device": lambda _: contextlib.nullcontext(),
        "Event": Event,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch_internals, "cuda_spin", lambda cycles: queue(cycles / 2e9))
    monkeypatch.setattr(cuda, "time", SimpleNamespace(perf_counter=lambda: clock["host"]))
    return cuda.CudaTimer(torch.ones(4), 1 << 20).sample(call), clock["host"]


def test_the_timer_keeps_the_hosts_time_apart(monkeypatch):
    sample, _ = sampled(monkeypatch, 10 * US, 50 * US)
    assert sample == pytest.approx((50 * US, 50 * US, 10 * US), rel=0.02)


def test_the_timer_makes_a_long_call_of_many_launches_once(monkeypatch):
    sample, spent = sampled(monkeypatch, 0.9, 10 * US)
    assert (sample.loop, spent) == pytest.approx((0.9, 0.9), rel=0.01)
