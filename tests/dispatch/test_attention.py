"""Attention, against float64 and against torch's own function."""

import contextlib
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import Net, assert_near, command, keep_only, setting
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import megapick as mp
from megapick import workload
from megapick.algorithms.cuda import attention as on_cuda
from megapick.core import operators, state
from megapick.core.problem import AttentionParams, TensorSpec
from megapick.dispatch import attention, attention_gradient, call_cache
from megapick.runtime.devices import DEVICES
from megapick.selection import by_rule, candidates


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(attention, "_FEWEST_QUERIES", 1)
    monkeypatch.setattr(attention, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(attention_gradient, "_FEWEST_QUERIES", 1)
    mp.configure(force="c_attention")


def heads(batch=2, count=4, rows=70, depth=32):
    """As a projection leaves them."""
    return torch.randn(batch, rows, count, depth).transpose(1, 2)


def exact(*operands, **options):
    wide = (t.double() if t is not None and t.is_floating_point() else t for t in operands)
    return F.scaled_dot_product_attention(*wide, **options)


def chosen(*operands, **options):
    return mp.explain(mp.scaled_dot_product_attention, *operands, **options).chosen


@given(
    sizes=st.tuples(*[st.integers(1, n) for n in (3, 3, 3, 70, 210, 70, 70)]),
    masking=st.sampled_from(["none", "causal", "bool", "float"]),
    repeated=st.tuples(*[st.booleans()] * 3),
    scale=st.sampled_from([None, 0.3, -0.1, 0.0]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_the_fused_kernel_agrees_with_float64(forced, sizes, masking, repeated, scale, dtype):
    batch, count, sharers, queries, keys, depth, width = sizes
    query = heads(batch, count * sharers, queries, depth).to(dtype)
    key, value = (heads(batch, count, keys, n).to(dtype) for n in (depth, width))
    shape = [1 if is_so else n for is_so, n in zip(repeated, query.shape, strict=False)]
    mask = torch.rand(*shape, keys) > 0.4 if masking in ("bool", "float") else None
    if masking == "float":
        mask = torch.randn(mask.shape).masked_fill(~mask, -math.inf).to(dtype)
    operands = (query, key, value, mask)
    options = {"is_causal": masking == "causal", "scale": scale, "enable_gqa": sharers > 1}
    assert chosen(*operands, **options) == "c_attention"
    result = mp.scaled_dot_product_attention(*operands, **options)
    allowed = 2e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(result.double(), exact(*operands, **options), atol=allowed, rtol=0)
    theirs = F.scaled_dot_product_attention(*operands, **options)
    assert TensorSpec(result.shape, result.stride()).has_strides(theirs.stride())


@pytest.mark.parametrize("as_floats", [False, True])
def test_a_query_that_sees_no_key_gets_zeros(forced, as_floats):
    mask = torch.ones(70, 70, dtype=torch.bool)
    mask[3] = False
    mask = torch.zeros(70, 70).masked_fill(~mask, -math.inf) if as_floats else mask
    result = mp.scaled_dot_product_attention(heads(), heads(), heads(), mask)
    assert not result[:, :, 3].any()
    assert result[:, :, 4].all()


@pytest.mark.parametrize("place", range(3))
def test_a_nan_reaches_the_outputs_that_it_does_in_float64(forced, place):
    operands = [heads(), heads(), heads()]
    operands[place][1, 2, 5, 7] = math.nan
    with sdpa_kernel(SDPBackend.MATH):
        expected = exact(*operands).isnan()
    assert torch.equal(mp.scaled_dot_product_attention(*operands).isnan(), expected)


def test_profile_races_the_kernel_with_torch():
    mp.set_execution_strategy("PROFILE")
    report = mp.explain(mp.scaled_dot_product_attention, heads(), heads(), heads())
    assert {t.name for t in report.trials if t.is_verified} == {"torch", "c_attention"}


def test_routed_calls_are_tuned_too():
    mp.set_execution_strategy("PROFILE")
    operands, before = (heads(), heads(), heads()), mp.stats().problems_profiled
    with mp.routing():
        result = F.scaled_dot_product_attention(*operands, is_causal=True)
    assert mp.stats().problems_profiled == before + 1
    torch.testing.assert_close(result, exact(*operands, is_causal=True).float())


def test_autocast_gives_bfloat16(forced):
    operands = heads(), heads(), heads()
    with torch.autocast("cpu"):
        result = mp.scaled_dot_product_attention(*operands)
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(result.double(), exact(*operands), atol=3e-2, rtol=0)


def test_a_mask_of_bools_stays_one_in_numpy(forced):
    operands = heads(), heads(), heads(), torch.rand(70, 70) > 0.5
    result = mp.scaled_dot_product_attention(*(t.numpy() for t in operands))
    np.testing.assert_allclose(result, exact(*operands).numpy(), atol=1e-5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda q, k, v: (q, k[..., :-1], v),
        lambda q, k, v: (q, k[:, :2], v[:, :2]),
        lambda q, k, v: (q, k.double(), v),
        lambda q, k, v: (q, k, v, torch.ones(3, 70, dtype=torch.bool)),
        lambda q, k, v: (q, k, v, torch.ones(70, 70, dtype=torch.long)),
    ],
)
def test_bad_arguments_get_torchs_error(forced, spoil):
    operands = spoil(heads(), heads(), heads())
    with pytest.raises(RuntimeError) as theirs:
        F.scaled_dot_product_attention(*operands)
    with pytest.raises(RuntimeError) as ours:
        mp.scaled_dot_product_attention(*operands)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("scale", [0.2, 1.0])
def test_a_recorded_call_can_be_tuned_offline(scale, tmp_path, capsys):
    operands, path = (heads(), heads(), heads(), torch.rand(70, 70) > 0.5), tmp_path / "work.jsonl"
    with mp.options(record=path):
        mp.scaled_dot_product_attention(*operands, scale=scale)
    assert json.loads(path.read_text().splitlines()[-1])["op"] == "attention"
    command(capsys, "tune", path)
    mp.clear_algorithm_cache()
    mp.set_execution_strategy("PROFILE")
    with mp.options(on_miss="error"):
        report = mp.explain(mp.scaled_dot_product_attention, *operands, scale=scale)
    assert report.seconds


@pytest.mark.parametrize("name", ["Flash", "Efficient", "Cudnn", "Math"])
def test_the_cuda_back_ends_are_called_as_their_schemas_ask(name):
    operands = [heads().half().to("meta") for _ in range(3)]
    operands.append(None if name == "Flash" else torch.ones(1, 1, 70, 70, device="meta") > 0)
    specs = [None if t is None else TensorSpec(tuple(t.shape), t.stride()) for t in operands]
    params = AttentionParams(scale=0.1, has_bool_mask=name != "Flash")
    cpu = DEVICES[torch.device("cpu")]
    problem = operators.make_problem("attention", params, specs, torch.float16, cpu)
    back_end = getattr(on_cuda, f"{name}Attention")()
    assert back_end.fits(problem)
    assert back_end.prepare(problem)(*operands).shape == problem.output.shape


@contextlib.contextmanager
def cudnn_attention_off():
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


@contextlib.contextmanager
def deterministic():
    """Without the filling of memory, which would make another problem by itself."""
    with setting(torch.utils.deterministic, "fill_uninitialized_memory", False):
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)


SWITCHES = {
    "the flag": cudnn_attention_off,
    "determinism": deterministic,
    "all but cuDNN": lambda: sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    ),
    "only math": lambda: sdpa_kernel(SDPBackend.MATH),
}


def attention_block():
    """A model is optimized only if it has a layer. This one changes nothing."""
    layer = torch.nn.Linear(32, 32, bias=False)
    torch.nn.init.eye_(layer.weight)
    attend = F.scaled_dot_product_attention
    return Net(lambda self, *operands: self.layer(attend(*operands)), layer=layer).eval()


@pytest.fixture
def cudnn_calls(gpu, monkeypatch):
    """cuDNN's attention is forced, and torch's on the host computes for it."""
    calls = []

    def operator(*operands, compute_log_sumexp, **options):
        calls.append(1)
        return [F.scaled_dot_product_attention(*operands, **options)]

    monkeypatch.setitem(on_cuda.ATTENTION_BACK_ENDS, "cudnn_attention", operator)
    keep_only("torch")
    state.process.sources[None, "cudnn_attention"] = on_cuda.CudnnAttention()
    mp.configure(force="cudnn_attention")
    return calls


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("is_optimized", "strategy"),
    [(False, "HEURISTIC"), (False, "PROFILE_REPRODUCIBLE"), (True, "HEURISTIC")],
)
@pytest.mark.parametrize("switch", SWITCHES)
def test_cudnn_attention_stops_when_it_is_turned_off(switch, is_optimized, strategy, cudnn_calls):
    mp.set_execution_strategy(strategy)
    operands, attend = tuple(heads().half() for _ in range(3)), mp.scaled_dot_product_attention
    if is_optimized:
        attend = mp.optimize(attention_block().half(), operands)

    def runs_cudnn():
        cudnn_calls.clear()
        assert_near(attend(*operands), exact(*operands))
        return bool(cudnn_calls)

    assert (runs_cudnn(), runs_cudnn()) == (True, True)
    with SWITCHES[switch]():
        assert not runs_cudnn()
    assert runs_cudnn()


@pytest.mark.cudnn
def test_only_attention_with_a_back_end_off_has_another_key(gpu, gemm, tmp_path):
    operands, path = [heads().half() for _ in range(3)], tmp_path / "work.jsonl"
    mp.configure(record=path)

    def problems():
        attention = mp.explain(mp.scaled_dot_product_attention, *operands).problem
        return attention, mp.explain(mp.linear, *gemm).problem

    usual = problems()
    with cudnn_attention_off():
        without = problems()
    assert "disabled_attention" not in usual[0].as_data()["switches"]
    assert without[0].as_data()["switches"]["disabled_attention"] == ("cudnn",)
    assert without[1] == usual[1]
    assert on_cuda.FlashAttention().supports(without[0])
    with replace(workload.read(path)[-1], kind="cpu").instantiated(False) as problem:
        assert problem == without[0]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_on_a_cpu_sdpa_kernel_is_obeyed_and_cudnns_flag_is_of_no_account(forced):
    operands = heads(), heads(), heads()
    optimized = mp.optimize(attention_block(), operands)
    assert "c_attention" in [layer.chosen for layer in optimized.report.layers]
    with cudnn_attention_off():
        assert chosen(*operands) == "c_attention"
    with sdpa_kernel(SDPBackend.MATH):
        assert chosen(*operands) == "torch"
        assert_near(optimized(*operands), exact(*operands))
    assert "c_attention" not in [layer.chosen for layer in optimized.report.layers]


@torch.no_grad()
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("shape", [(), (70, 70), (4, 70, 70), (2, 1, 70, 70)], ids=str)
def test_any_kind_of_mask_gives_torchs_values_and_strides(forced, shape, requires_grad):
    query = torch.randn(2, 70, 4, 32).transpose(1, 2)
    operands = (query, query, query, torch.randn(shape).requires_grad_(requires_grad))
    try:
        expected = F.scaled_dot_product_attention(*operands)
    except IndexError:
        with pytest.raises(IndexError):
            mp.scaled_dot_product_attention(*operands)
    else:
        actual = mp.scaled_dot_product_attention(*operands)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0, check_stride=True)


def gradients(attend, operands, grad, **options):
    leaves = [t.detach().requires_grad_() for t in operands[:3]]
    output = attend(*leaves, *operands[3:], **options)
    return output, *torch.autograd.grad(output, leaves, grad.to(output.dtype))


@given(
    sizes=st.tuples(*[st.integers(1, n) for n in (3, 3, 3, 140, 210, 70)]),
    masking=st.sampled_from(["none", "causal", "bool", "float"]),
    repeated=st.tuples(*[st.booleans()] * 3),
    scale=st.sampled_from([None, 0.3, -0.1]),
    is_routed=st.booleans(),
)
def test_the_gradients_agree_with_float64(forced, sizes, masking, repeated, scale, is_routed):
    mp.configure(force="c_attention*")
    batch, count, sharers, queries, keys, depth = sizes
    query, grad = (heads(batch, count * sharers, queries, depth) for _ in range(2))
    shape = [1 if is_so else n for is_so, n in zip(repeated, query.shape, strict=False)]
    mask = torch.rand(*shape, keys) > 0.4 if masking in ("bool", "float") else None
    if masking == "float":
        mask = torch.randn(mask.shape).masked_fill(~mask, -math.inf)
    operands = query, heads(batch, count, keys, depth), heads(batch, count, keys, depth), mask
    options = {"is_causal": masking == "causal", "scale": scale, "enable_gqa": True}
    home, scope = (F, mp.routing()) if is_routed else (mp, contextlib.nullcontext())
    with scope, call_cache.listening() as heard:
        ours = gradients(home.scaled_dot_product_attention, operands, grad, **options)
    assert [one.choice.report.chosen for one in heard] == ["c_attention", "c_attention_gradient"]
    with sdpa_kernel(SDPBackend.MATH):  # the fused one gives NaN if causal with a negative scale
        wanted = gradients(exact, operands, grad, **options)
    for actual, expected in zip(ours, wanted, strict=True):
        torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=5e-5)


def test_a_row_hidden_by_the_least_float_has_float64s_gradients(forced):
    mp.configure(force="c_attention*")
    mask = torch.zeros(70, 70)
    mask[:5] = torch.finfo(torch.float32).min  # as transformers pads on the left
    operands, grad = (heads(), heads(), heads(), mask), heads()
    with call_cache.listening() as heard:
        ours = gradients(mp.scaled_dot_product_attention, operands, grad)
    assert [one.choice.report.chosen for one in heard] == ["c_attention", "c_attention_gradient"]
    with sdpa_kernel(SDPBackend.MATH):
        wanted = gradients(exact, operands, grad)
    for actual, expected in zip(ours, wanted, strict=True):
        torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=5e-5)


def test_a_gradient_is_recorded_and_verified(forced, tmp_path):
    mp.configure(record=tmp_path / "work.jsonl", force=None)
    operands = *(heads() for _ in range(3)), torch.rand(70, 70) > 0.3
    with call_cache.listening() as heard:
        gradients(mp.scaled_dot_product_attention, operands, heads())
    problem = heard[-1].choice.problem
    assert workload.read(tmp_path / "work.jsonl")[-1].operands == problem.operands
    (trial,) = candidates.by_name(problem, "c_*")
    assert by_rule.verified(problem, trial).is_verified


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_may_be_recomputed_unrouted(forced, is_reentrant):
    operands, grad = [heads().requires_grad_() for _ in range(3)], heads()
    with mp.routing():
        output = checkpoint(F.scaled_dot_product_attention, *operands, use_reentrant=is_reentrant)
    output.backward(grad)
    assert_near(operands[1].grad, gradients(exact, operands, grad)[2])


def test_a_masks_gradient_and_the_second_order_are_torchs(forced):
    query, mask = heads().requires_grad_(), torch.randn(70, 70, requires_grad=True)
    ours, torchs = (
        torch.autograd.grad(
            home.scaled_dot_product_attention(query, query, query, mask).sum(), mask
        )
        for home in (mp, F)
    )
    assert torch.equal(*ours, *torchs)
    output = mp.scaled_dot_product_attention(query, query, query)
    (first,) = torch.autograd.grad(output.square().sum(), query, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        first.sum().backward()


@pytest.mark.parametrize("batch", [1, 2])
def test_gradients_lie_as_torchs_and_outlast_a_write_to_the_mask(forced, batch):
    def run(home):
        torch.manual_seed(0)
        leaves, mask = [heads(batch).requires_grad_() for _ in range(3)], torch.rand(70, 70) > 0.3
        output = home.scaled_dot_product_attention(*leaves, mask)
        mask.fill_(True)
        return [one.detach_() for one in torch.autograd.grad(output, leaves, heads(batch))]

    for ours, torchs in zip(run(mp), run(F), strict=True):
        assert ours.stride() == torchs.stride()
        assert_near(ours, torchs.double())
