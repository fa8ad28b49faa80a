"""A packed weight is never stale."""

import copy
import gc
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_near

import megapick as mp
from megapick.algorithms import rules
from megapick.algorithms.compiled import hashing
from megapick.core.algorithm import Algorithm
from megapick.runtime import packing, registry

PACKERS = {
    "winograd_f43": ("conv", torch.float32),
    "onednn_packed_conv": ("conv", torch.float32),
    "other_layout": ("conv", torch.float32),
    "half_as_float32>winograd_f23": ("conv", torch.bfloat16),
    "pretransposed": ("linear", torch.float32),
    "mkl_packed_gemm": ("linear", torch.float32),
    "onednn_packed_gemm": ("linear", torch.float32),
}


@pytest.fixture(params=PACKERS)
def packed(request):
    """A layer that has been called once, so that its weight is packed, and its input."""
    kind, dtype = PACKERS[request.param]
    if kind == "conv":
        layer, x = mp.Conv2d(32, 32, 3, dtype=dtype), torch.randn(1, 32, 8, 8).to(dtype)
    else:
        layer, x = mp.Linear(48, 40, dtype=dtype), torch.randn(5, 48).to(dtype)
    with torch.no_grad():
        available = registry.sources_for(mp.explain(layer, x).problem)
        if request.param.partition(">")[0] not in available:
            pytest.skip("this build of torch lacks the library")
        mp.configure(force=request.param)
        assert mp.explain(layer, x).chosen == request.param
    assert packing.packed_bytes() > 0
    return layer, x


@torch.no_grad()
def assert_fresh(layer, x):
    plain = torch.conv2d if x.dim() == 4 else torch.nn.functional.linear
    assert_near(layer(x), plain(x.double(), layer.weight.double(), layer.bias.double()))


def bits(tensor):
    return tensor.detach().view(torch.int16 if tensor.element_size() == 2 else torch.int32)


def fused_step(layer):
    layer.weight.grad = torch.randn_like(layer.weight)
    torch.optim.AdamW([layer.weight], lr=0.5, fused=True).step()


def through_numpy(layer):
    bits(layer.weight).numpy()[...] = bits(torch.randn_like(layer.weight)).numpy()


def through_dlpack(layer):
    torch.from_dlpack(layer.weight.detach().__dlpack__()).neg_()


def regrown(layer):
    storage = layer.weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    layer.weight.data.normal_()


def round_trip(layer):
    dtype = layer.weight.dtype
    layer.to(torch.float64).weight.data.neg_()
    layer.to(dtype)


SEEN_BY_TORCH = {
    "in place": lambda layer: layer.weight.detach().neg_(),
    "state dict": lambda layer: layer.load_state_dict(
        {k: -v for k, v in layer.state_dict().items()}
    ),
    "assigned data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "new parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight.data)),
    "to": round_trip,
    "fused optimiser": fused_step,
}
UNSEEN = {
    "data": lambda layer: layer.weight.data.neg_(),
    "last element": lambda layer: layer.weight.data.view(-1)[-1].add_(5),
    "numpy": through_numpy,
    "dlpack": through_dlpack,
    "resized": regrown,
}


@pytest.mark.parametrize("change", SEEN_BY_TORCH | UNSEEN)
def test_no_change_is_missed_by_default(packed, change):
    (SEEN_BY_TORCH | UNSEEN)[change](packed[0])
    assert_fresh(*packed)


@pytest.mark.parametrize("change", SEEN_BY_TORCH)
def test_frozen_weights_follow_the_version_counter(packed, change):
    mp.configure(frozen_weights=True)
    assert_fresh(*packed)
    SEEN_BY_TORCH[change](packed[0])
    assert_fresh(*packed)


def test_a_view_taken_before_the_first_call_is_watched_too():
    values = np.random.default_rng(0).standard_normal((40, 48), dtype=np.float32)
    x, w = torch.randn(5, 48), torch.from_numpy(values)
    mp.configure(force="pretransposed")
    before = mp.linear(x, w)
    values *= -1
    assert_near(mp.linear(x, w), -before)


@pytest.mark.parametrize("frozen", [False, True])
def test_inference_tensors_are_hashed_for_want_of_a_version(frozen):
    mp.configure(force="pretransposed", frozen_weights=frozen)
    with torch.inference_mode():
        x, w = torch.randn(5, 48), torch.randn(40, 48)
        before = mp.linear(x, w)
        assert_near(mp.linear(x, w.neg_()), -before)


def test_one_tensors_version_does_not_vouch_for_another():
    mp.configure(force="pretransposed", frozen_weights=True)
    x, w = torch.randn(5, 48), torch.randn(40, 48)
    before = mp.linear(x, w.data)
    assert_near(mp.linear(x, w.neg_().data), -before)


def test_a_copy_packed_in_inference_mode_serves_outside_it(packed):
    mp.configure(frozen_weights=True)
    mp.clear_algorithm_cache()
    with torch.inference_mode():
        assert_fresh(*packed)
    assert_fresh(*packed)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_of_a_layer_are_independent(packed, clone):
    layer, x = packed
    twin = clone(layer)
    assert type(twin) is type(layer)
    twin.weight.data.neg_()
    assert_fresh(twin, x)
    assert_fresh(layer, x)


@pytest.mark.parametrize(("frozen", "hashes"), [(False, 3), (True, 0)])
def test_an_unchanged_weight_is_not_packed_again(frozen, hashes, monkeypatch):
    x, w, packs, hashed = torch.randn(5, 48), torch.randn(40, 48), [], []
    mp.configure(frozen_weights=frozen)
    problem = mp.explain(mp.linear, x, w).problem
    pack = packing.packer(problem, "test", lambda weight: packs.append(1) or -weight, 1)
    pack(w)
    digest = packing.hash_of
    monkeypatch.setattr(packing, "hash_of", lambda b: hashed.append(1) or digest(b))
    for _ in range(3):
        pack(w)
    assert (len(packs), len(hashed)) == (1, hashes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_weights_hash_sees_any_bit_and_any_order(dtype):
    weight = torch.randn(400_003).to(dtype)[1:]  # not aligned, and not in whole blocks
    block, seen = hashing.BLOCK_BYTES // dtype.itemsize, {hashing.hash_of(weight)}
    places = [0, 1, block - 1, block, len(weight) // 2, len(weight) // block * block - 1, -1]
    for place in places:
        bits(weight)[place] ^= 1
        seen.add(hashing.hash_of(weight))
    for shift in (1, 2, block):
        whole = weight[: 2 * block]
        seen.add(hashing.hash_of(torch.cat([whole.roll(shift), weight[2 * block :]])))
    assert len(seen) == 1 + len(places) + 3
    assert hashing.hash_of(weight.clone()) == hashing.hash_of(weight)


def test_a_write_to_a_large_weight_is_seen():
    layer, x = mp.Linear(700, 333), torch.randn(40, 700)
    mp.configure(force="c_gemm")
    for row in (0, 170, 332):
        assert_fresh(layer, x)
        layer.weight.detach().numpy()[row, -1] += 1
    assert_fresh(layer, x)


def test_copies_die_with_their_weight(packed):
    packed[0].weight = None
    gc.collect()
    assert packing.packed_bytes() == 0


@pytest.mark.filterwarnings("ignore:.*packed_limit is reached")
@pytest.mark.parametrize("strategy", ["HEURISTIC", "REPRODUCIBLE"])
def test_copies_are_bounded(strategy):
    x, weights = torch.randn(1, 32, 8, 8), [torch.randn(32, 32, 3, 3) for _ in range(6)]
    mp.set_execution_strategy(strategy)
    mp.configure(force="winograd_f43")
    unbounded = [mp.conv2d(x, w) for w in weights]
    mp.configure(packed_limit=400_000)
    for w, winograds in zip(weights, unbounded, strict=True):
        assert_near(mp.conv2d(x, w), winograds)
        assert strategy == "HEURISTIC" or torch.equal(mp.conv2d(x, w), winograds)
        assert 0 < packing.packed_bytes() <= 400_000


def test_whether_a_weight_is_constant_follows_from_the_call():
    def weights(function, *operands):
        return mp.explain(function, *operands).problem.weights

    x, w = torch.randn(4, 8), torch.nn.Parameter(torch.randn(8, 8))
    normed = mp.convert(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(8, 8)))
    assert weights(mp.linear, x, w) == "changing"
    with torch.no_grad():
        assert weights(mp.linear, x, w) == weights(mp.linear, x, w.data) == "hashed"
        assert weights(mp.matmul, x, w) == weights(mp.matmul, x, w.t()) == "hashed"
        assert weights(mp.matmul, x, w.data) == weights(normed, x) == "changing"
        with torch.autocast("cpu"):
            assert weights(mp.linear, x, w) == "changing"


@pytest.mark.parametrize("force", [None, "pretransposed"])
def test_a_full_cache_never_brings_back_a_slow_path(force, monkeypatch):
    monkeypatch.setattr(rules, "capabilities", lambda: {"architecture": "x86_64"})
    x, w = torch.randn(64, 128).half(), torch.randn(96, 128).half()
    mp.configure(packed_limit=0, force=force)
    with pytest.warns(mp.MegapickWarning, match="packed_limit is reached"):
        assert mp.explain(mp.linear, x, w).chosen.startswith(force or "half_as_float32")
    with torch.profiler.profile(record_shapes=True) as profile:
        mp.linear(x, w)
    assert any(
        e.name == "aten::copy_" and math.prod(e.input_shapes[0]) == w.numel()
        for e in profile.events()
    )
    assert packing.packed_bytes() == 0


@pytest.mark.filterwarnings("ignore:.*packed_limit is reached")
@pytest.mark.parametrize(("saving", "is_packed"), [(1e-5, False), (1e-2, True)])
def test_with_a_full_cache_a_winner_packs_if_that_pays(saving, is_packed, clock):
    packs = []

    class Packing(Algorithm):
        name = "packing"

        def supports(self, problem):
            return True

        def prepare(self, problem):
            pack = packing.packer(problem, "test", lambda w: packs.append(1) or -w, 1 << 10)
            return lambda x, w, b: clock.charge(1e-5) or -F.linear(x, pack(w), b)

    registry.add(Packing())
    clock.torch_seconds = 1e-5 + saving
    mp.configure(packed_limit=0)
    assert mp.explain(mp.linear, torch.randn(4, 256), torch.randn(256, 256)).chosen == "packing"
    assert len(packs) == 1 + is_packed
