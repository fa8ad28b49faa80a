"""On a real GPU: random calls and models against float64, and what only a device can show."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from cases import convolutions, products
from graph import test_differential as differential
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near, command, counting, layout, randomised, run_python, setting
from torch import nn

import megapick as mp
from megapick.dispatch import call_cache
from megapick.selection import candidates

GPU = "cuda"

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::megapick.MegapickWarning"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
few = settings(max_examples=settings().max_examples // 4)


@pytest.fixture(autouse=True)
def without_tf32():
    with setting(torch.backends.cudnn, "allow_tf32", False):
        yield


def on_gpu(tensor):
    """With its strides and its offset, which `to` would not keep."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(GPU)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def randn(*shape, dtype=torch.float16):
    tensor = torch.randn(shape, device=GPU).to(dtype)
    return tensor.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else tensor


def gradients(function, tensors, grad):
    leaves = [t if t is None else t.detach().requires_grad_() for t in tensors]
    output = function(leaves)
    wanted = [leaf for leaf in leaves if leaf is not None]
    return [output.detach(), *torch.autograd.grad(output, wanted, grad.to(output))]


@pytest.mark.parametrize("cases", [convolutions(), products()], ids=["conv", "matmul"])
@given(data=st.data())
def test_every_candidate_agrees_with_float64(cases, data):
    case = data.draw(cases)
    tensors = [t if t is None else on_gpu(t) for t in case.tensors()]
    expected, torchs = case.in_float64(case.tensors()), case.torchs(*tensors, **case.options)
    problem = mp.explain(case.ours, *tensors, **case.options).problem
    by_source = {t.plan[0].source: t for t in reversed(candidates.by_name(problem, "*"))}
    for trial in by_source.values():
        with mp.options(force=trial.name), call_cache.listening() as heard:
            actual = case.ours(*tensors, **case.options)
        assert heard[0].choice.report.chosen == trial.name
        assert_near(actual.cpu(), expected)
        assert (actual.dtype, layout(actual)) == (torchs.dtype, layout(torchs)), trial.name


@pytest.mark.parametrize("cases", [convolutions(), products()], ids=["conv", "matmul"])
@given(data=st.data())
def test_the_vendors_gradients_agree_with_float64(cases, data):
    mp.configure(force="cu*")
    case = data.draw(cases)
    grad = torch.randn(case.in_float64(case.tensors()).shape).to(case.dtype)
    tensors = [t if t is None else on_gpu(t) for t in case.tensors()]
    doubles = [t if t is None else t.double() for t in case.tensors()]
    ours = gradients(lambda leaves: case.ours(*leaves, **case.options), tensors, grad)
    for actual, expected in zip(ours, gradients(case.in_float64, doubles, grad), strict=True):
        assert_near(actual.cpu(), expected)


@given(
    sizes=st.tuples(*[st.integers(1, n) for n in (3, 3, 2)], *[st.integers(64, 200)] * 2),
    depth=st.sampled_from([256, 264, 260, 64, 128]),
    masking=st.sampled_from(["none", "causal", "bool", "float"]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_every_attention_back_end_agrees_with_float64(sizes, depth, masking, dtype):
    batch, heads, sharers, queries, keys = sizes
    query, key, value = (
        torch.randn(4 * batch, rows, count, depth, device=GPU).to(dtype).transpose(1, 2)
        for rows, count in [(queries, heads * sharers), (keys, heads), (keys, heads)]
    )
    mask = torch.rand(queries, keys, device=GPU) > 0.4 if masking in ("bool", "float") else None
    if masking == "float":
        mask = torch.randn_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)
    operands = (query, key, value, mask)
    options = {"is_causal": masking == "causal", "enable_gqa": sharers > 1}
    wide = (t.double() if t is not None and t.is_floating_point() else t for t in operands)
    expected = F.scaled_dot_product_attention(*wide, **options)
    torchs = F.scaled_dot_product_attention(*operands, **options)
    problem = mp.explain(mp.scaled_dot_product_attention, *operands, **options).problem
    for trial in candidates.by_name(problem, "*"):
        with mp.options(force=trial.name), call_cache.listening() as heard:
            actual = mp.scaled_dot_product_attention(*operands, **options)
        assert heard[0].choice.report.chosen == trial.name
        assert_near(actual, expected)
        assert layout(actual) == layout(torchs), trial.name


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv2d(8, 16, 3), nn.GRU(16, 16, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, x):
        tokens = self.encoder(self.gru(self.conv(x).flatten(2).mT)[0])
        return torch.einsum("bic,bjc->bij", tokens, tokens)


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE_REPRODUCIBLE"])
def test_an_unedited_model_is_routed_forward_and_backward(strategy):
    mp.set_execution_strategy(strategy)
    mp.configure(force="cu*", effort="full", time_budget=0.05)
    model, x = Mixed().double().to(GPU), randn(2, 8, 7, 7, dtype=torch.float64)

    def results():
        output = model(x)
        return output, torch.autograd.grad(output.sin().sum(), list(model.parameters()))

    with mp.routing(), call_cache.listening() as heard:
        ours = results()
    chosen = {call.choice.report.chosen.partition(":")[0] for call in heard if call.choice}
    assert chosen >= {"cudnn", "cublaslt"}
    torch.testing.assert_close(ours, results())


@pytest.mark.parametrize("way", ["optimize", "replayed", "back end", "replayed back end"])
@few
@given(differential.MODELS, st.booleans())
def test_any_model(way, steps, is_last):
    mp.configure(force="cu*", frozen_weights=True)
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = differential.build(steps)
    wide, model = copy.deepcopy(model).double(), model.to(GPU)
    example, *others = (differential.inputs(size, is_last) for size in (1, 1e-3, 1, 8))
    with torch.no_grad():
        if "back end" in way:
            mode = "reduce-overhead" if "replayed" in way else "default"
            fast = torch.compile(model, backend="megapick", mode=mode)
            fast(*map(on_gpu, example))
        else:
            fast = mp.optimize(model, tuple(map(on_gpu, example)), cuda_graph=way == "replayed")
            assert fast.report.chosen == "optimized"
        results = [fast(*map(on_gpu, each)) for each in others]
        for (x, mask), outputs in zip(others, results, strict=True):
            theirs = model(on_gpu(x), on_gpu(mask))
            for ours, torchs, exact in zip(outputs, theirs, wide(x.double(), mask), strict=True):
                allowed = 2e-5 * exact.abs().max() + 8 * (torchs.cpu() - exact).abs().max()
                assert (ours.cpu() - exact).abs().max() <= allowed
                assert layout(ours) == layout(torchs)


def test_a_replay_keeps_nans_and_follows_new_weights():
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=0.2)
    block = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())
    model, x = randomised(block).to(GPU, torch.float16), randn(8, 64, 28, 28)
    with torch.no_grad():
        fast = mp.optimize(model, x, cuda_graph=True)
        fast.model[0].weight.mul_(2)
        model[0].weight.mul_(2)
        assert_near(fast(x), model(x))
        x[3, 5, 7, 7] = float("nan")
        assert fast(x)[3, :, 6:9, 6:9].isnan().all()


def test_a_row_has_the_same_bits_in_any_batch():
    mp.set_execution_strategy("PROFILE")
    mp.configure(batch_invariant=True, effort="full", time_budget=0.2)
    x, w = randn(70, 4096), randn(512, 4096)
    whole = mp.linear(x, w)
    assert_near(whole, F.linear(x.double(), w.double()))
    assert all(torch.equal(mp.linear(x[i:j], w), whole[i:j]) for i, j in [(0, 1), (3, 20), (1, 70)])


def test_a_search_gives_its_memory_back():
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=0.5)
    x, w = randn(64, 128, 56, 56), randn(128, 128, 3, 3)
    F.conv2d(x, w), F.linear(x, x[0, 0])  # cuBLAS keeps a workspace
    before = torch.cuda.memory_reserved()
    with counting() as change:
        mp.conv2d(x, w)
    assert change.profiled == 1
    assert torch.cuda.memory_reserved() <= before + 2 * x.nbytes


def test_a_candidate_that_ruins_the_context_is_skipped_after_a_restart():
    code = """
        @mp.register("matmul", name="reckless", version="1")
        def reckless(a, b):
            return a[torch.full((1,), len(a), device=a.device)] @ b

        mp.set_execution_strategy("PROFILE")
        mp.configure(effort="full", time_budget=0.2, force="reckless")
        a = torch.ones(64, 64, device="cuda")
        try:
            print(mp.matmul(a, a.clone()).mean().item())
        except mp.DeviceLostError as error:
            print(error)
    """
    assert "while reckless was tried" in run_python(code)
    assert run_python(code) == "64.0"


def test_a_recorded_workload_is_tuned_and_then_served(tmp_path, capsys):
    workload, x, w = tmp_path / "workload.jsonl", randn(32, 64, 56, 56), randn(64, 64, 3, 3)
    with mp.options(record=workload):
        mp.conv2d(x, w, randn(64))
    code, _, errors = command(capsys, "tune", workload, "--time-budget", 0.3)
    assert code == 0, errors
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(on_miss="error")
    assert_near(mp.conv2d(x, w, b := randn(64)), F.conv2d(x.double(), w.double(), b.double()))
    code, output, _ = command(capsys, "doctor", "--json")
    assert (code, torch.cuda.get_device_name() in json.dumps(json.loads(output))) == (0, True)


def test_ranks_tune_beside_nccl(tmp_path):
    workload = tmp_path / "workload.jsonl"
    with mp.options(record=workload):
        mp.linear(randn(2048, 2048), randn(2048, 2048))
    code = f"""
        import torch.distributed as dist
        dist.init_process_group("nccl", "file://{tmp_path}/group", rank=0, world_size=1)
        mp.configure(effort="full", time_budget=0.2)
        mp.distributed.tune("{workload}")
        print(mp.stats().problems_profiled)
        dist.destroy_process_group()
    """
    assert run_python(code, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo").endswith("1")
