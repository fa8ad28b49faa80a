"""`optimize` on the CUDA path, with and without `cuda_graph`."""

import contextlib
import copy
import threading
import types
import warnings

import pytest
import torch
from support import Net, assert_near, conv_block, is_vendors, randomised
from torch import nn

import megapick as mp
from megapick.graph.planning.reference import Reference
from megapick.runtime.devices.cuda_graph import CaptureFailed, CudaGraph

pytestmark = pytest.mark.cudnn

US = 1e-6
IMAGE = (2, 8, 10, 10)


@pytest.fixture(autouse=True)
def profiling():
    mp.set_execution_strategy("PROFILE")
    mp.configure(timed_runs=3)


def assert_replays(gpu, optimized, model, shape):
    inputs, before = [torch.randn(shape) for _ in range(3)], gpu.replays
    outputs = [optimized(inputs[0]), optimized(inputs[1])]
    with torch.inference_mode():
        outputs.append(optimized(inputs[2]))
    assert gpu.replays == before + 3
    for x, output in zip(inputs, outputs, strict=True):
        assert_near(output, model(x))


def test_a_replay_is_ranked_by_its_kernels_alone(gpu):
    gpu.torch_seconds, gpu.cost = 20 * US, lambda identity: 10 * US
    gpu.host_seconds["launch"] = 50 * US
    model, x = nn.Linear(32, 40).eval(), torch.randn(24, 32)
    assert mp.optimize(model, x).report.chosen == "plain"
    optimized = mp.optimize(model, x, cuda_graph=True)
    assert is_vendors(optimized.report.layers[0].report)
    assert_replays(gpu, optimized, model, x.shape)
    mp.clear_algorithm_cache()
    assert mp.optimize(model, x).report.chosen == "plain"  # each way keeps its own plan


@pytest.mark.parametrize("model", [nn.Linear(32, 40), nn.Softmax(1)], ids=["slower", "no layer"])
def test_a_plain_model_gets_a_graph_too(model, gpu):
    gpu.torch_seconds = 20 * US
    optimized = mp.optimize(model.eval(), torch.randn(24, 32), cuda_graph=True)
    assert optimized.report.chosen == "plain"
    assert_replays(gpu, optimized, model, (24, 32))


def test_each_piece_of_a_model_that_branches_gets_a_cuda_graph(gpu):
    model = Net(lambda m, x: m.f(x if x.sum() > 0 else -x), f=nn.Linear(32, 40)).eval()
    x = torch.rand(24, 32)
    with pytest.warns(mp.MegapickWarning, match="piece by piece"):
        optimized = mp.optimize(model, x, cuda_graph=True)
    for input in x, -x, 2 * x, -3 * x:
        before = gpu.replays
        assert_near(optimized(input), model(input))
    assert gpu.replays == before + 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.f(x).index_put_([x[:, 0] > 0.5], m.f.bias),
        lambda m, x: m.f(x).index_put([x[:, 0] > 0.5], x[0, 0], accumulate=True),
    ],
    ids=["a write through a mask", "a sum through a mask"],
)
def test_a_model_that_waits_for_values_is_never_replayed_and_says_so(forward, gpu):
    model, x = Net(forward, f=nn.Linear(32, 40)).eval(), torch.rand(24, 32)
    with pytest.warns(mp.MegapickWarning, match="CUDA graph"):
        optimized = mp.optimize(model, x, cuda_graph=True)
    assert_near(optimized(-x), model(-x))
    assert not gpu.graphs


def test_a_number_written_through_a_mask_is_replayed(gpu):
    def forward(model, x):
        y = model.f(x)
        y[y > 0] = 0.5
        return y

    model = Net(forward, f=nn.Linear(32, 40)).eval()
    optimized = mp.optimize(model, torch.randn(24, 32), cuda_graph=True)
    assert_replays(gpu, optimized, model, (24, 32))


def test_a_capture_that_fails_is_not_made_again(gpu):
    attempts = []

    def record_graph(call):
        attempts.append(call)
        raise CaptureFailed("operation failed due to a previous error during capture")

    gpu.record_graph = record_graph
    model, x = nn.Linear(32, 40).eval(), torch.randn(24, 32)
    with pytest.warns(mp.MegapickWarning, match="without a CUDA graph.*previous error"):
        optimized = mp.optimize(model, x, cuda_graph=True)
    assert len(attempts) == 1
    assert_near(optimized(x), model(x))


def test_inside_the_callers_capture_the_kernels_are_launched(gpu):
    model, x = randomised(conv_block()), torch.randn(IMAGE)
    optimized = mp.optimize(model, x, cuda_graph=True)
    outer = gpu.record_graph(lambda: [optimized(x)])
    x.normal_()
    outer.replay()
    assert_near(outer.outputs[0], model(x))


def test_the_back_end_replays_under_reduce_overhead(gpu):
    mp.configure(frozen_weights=True)
    model = nn.Linear(32, 40).eval()
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="megapick", mode="reduce-overhead")
    with torch.no_grad():
        for x in torch.randn(2, 24, 32):
            before = gpu.replays
            assert_near(compiled(x), model(x))
    assert gpu.replays == before + 1


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
def test_one_weight_at_many_sizes_is_verified_at_each(strategy, gpu):
    mp.set_execution_strategy(strategy)
    mp.configure(tuned_sizes=1, force="cublaslt")
    gpu.cost = lambda identity: 10 * US
    model = Net(lambda m, x: [m.f(x[: 8 * n].sin()) for n in (1, 2, 3, 4)], f=nn.Linear(32, 40))
    optimized = mp.optimize(model.eval(), torch.randn(32, 32))
    reports = [row.report for row in optimized.report.layers if row.report]
    assert [is_vendors(report) and report.seconds is not None for report in reports] == [True] * 4


@pytest.mark.parametrize("has_indices", [False, True])
def test_another_shape_is_compared_unless_an_index_could_end_the_process(
    has_indices, gpu, monkeypatch
):
    shapes, call = set(), Reference.__call__

    def noting(reference, inputs):
        shapes.add(inputs[0].shape)
        return call(reference, inputs)

    def forward(model, x):
        return model.f(x[torch.tensor([0, 23])] if has_indices else x)

    monkeypatch.setattr(Reference, "__call__", noting)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    mp.optimize(Net(forward, f=nn.Linear(32, 40)).eval())(torch.randn(24, 32))
    assert shapes == {(24, 32), (24 if has_indices else 25, 32)}


@pytest.fixture
def log(monkeypatch):
    """Of the calls that reach a scripted `torch.cuda`."""
    log = []

    def running(name):
        return lambda *_: log.append(name)

    @contextlib.contextmanager
    def within(name):
        log.append(name)
        yield
        log.append(f"end of {name}")

    event = types.SimpleNamespace(**{n: running(n) for n in ("record", "wait", "synchronize")})
    fakes = {
        "device": lambda _: contextlib.nullcontext(),
        "stream": lambda _: within("side stream"),
        "graph": lambda *_, **__: within("capture"),
        "Stream": lambda: types.SimpleNamespace(wait_stream=running("join")),
        "current_stream": lambda: None,
        "Event": lambda: event,
        "CUDAGraph": lambda: types.SimpleNamespace(replay=running("replay")),
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: log.append(f"mode {mode}"),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return log


def test_a_graph_is_captured_on_a_side_stream_and_replays_wait_for_each_other(log):
    graph = CudaGraph(torch.device("cpu"), lambda: log.append("call"))
    with graph.exclusive_use():
        graph.replay()
    del graph
    assert ", ".join(log) == (
        "join, side stream, call, mode warn, call, mode 0, capture, call, end of capture, "
        "end of side stream, record, wait, replay, record, synchronize"
    )


def synchronizing(log):
    if log[-1] == "mode warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


def test_a_call_that_synchronizes_is_refused_before_its_capture(log):
    with pytest.raises(RuntimeError, match="synchronizes"):
        CudaGraph(torch.device("cpu"), lambda: synchronizing(log))
    assert log[2:] == ["mode warn", "mode 0"]


def test_another_thread_may_synchronize_meanwhile(log, recwarn):
    def call():
        other = threading.Thread(target=synchronizing, args=(log,))
        other.start()
        other.join()

    CudaGraph(torch.device("cpu"), call)
    assert ("end of capture" in log, len(recwarn)) == (True, 0)


def test_an_error_within_the_capture_is_told_apart(log):
    with pytest.raises(CaptureFailed, match="ZeroDivisionError"):
        CudaGraph(torch.device("cpu"), lambda: 1 / (log[-1] != "capture"))


def test_on_a_cpu_it_warns_and_works():
    mp.set_execution_strategy("HEURISTIC")
    model = randomised(conv_block())
    with pytest.warns(mp.MegapickWarning, match="without a CUDA graph"):
        optimized = mp.optimize(model, x := torch.randn(IMAGE), cuda_graph=True)
    assert_near(optimized(x), model(x))


def pretrained(name):
    transformers = pytest.importorskip("transformers")
    if name == "ResNet-50":
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        return model, lambda: torch.randn(2, 3, 32, 32)
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    return model, lambda: torch.randint(1000, 9000, (2, 6))


@pytest.mark.model
@pytest.mark.parametrize("name", ["ResNet-50", "BERT"])
@pytest.mark.parametrize(
    "settings", [{}, {"effort": "full", "time_budget": 1, "keep_nans": False}], ids=str
)
def test_a_pretrained_model_matches_eager_on_the_vendors_kernels(settings, name, gpu):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(timed_runs=1, warmup_runs=0, **settings)
    gpu.now = lambda: 0.15 * gpu.timed  # so that a search has time for a few engines
    gpu.cost = lambda identity: 5 * US  # the stand-in takes the whole plain model for one kernel
    model, make = pretrained(name)
    twin, x = mp.convert(copy.deepcopy(model)), make()

    def gradients(model):
        output = model(x)[0]
        weights = [weight for weight in model.parameters() if weight.dim() > 1][:-1]
        return output, *torch.autograd.grad(output[..., 0].sum(), weights)

    found = []
    reports = mp.explain_model(lambda: found.extend(gradients(twin))).reports
    assert all(map(is_vendors, reports))
    assert len(reports) >= 9
    for actual, expected in zip(found, gradients(model), strict=True):
        assert (actual - expected).norm() <= 2e-3 * expected.norm()

    optimized, other = mp.optimize(model, x, cuda_graph=True), make()
    assert optimized.report.chosen == "optimized"
    layers = [row.report for row in optimized.report.layers if row.report]
    assert all(is_vendors(report) for report in layers if report.problem.op != "attention")
    replays = gpu.replays
    assert_near(optimized(other)[0], model(other)[0])
    assert gpu.replays == replays + 1
