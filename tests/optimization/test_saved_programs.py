"""`save` and `load`: a program as a file, which serves without the model's Python."""

import collections
import copy
import json
import pickle
import random
import struct
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import xxhash
from support import Net, assert_near, conv_block, layout, randomised, run_python
from torch import nn

import megapick as mp
from megapick import loading
from megapick.runtime.devices.cpu import Cpu

Pair = collections.namedtuple("Pair", "scores pooled")


def convnet():
    tail = nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, groups=16), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return randomised(nn.Sequential(conv_block(16), *tail, nn.Linear(16, 5)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, tokens, mask=None, scale=1.0):
        x = self.table(tokens)
        heads = (f(x).unflatten(2, (2, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads, mask[:, None, None] > 0)
        y = self.norm(x + F.gelu(mixed.transpose(1, 2).flatten(2))) * scale
        return {"pair": Pair(y, y[:, 0]), "given": [tokens, None]}


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, 1 + length // 2 :] = 0
    return torch.randint(50, (batch, length)), mask


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.megapick"


@pytest.fixture
def saved_convnet(path):
    model = convnet()
    mp.save(mp.optimize(model, torch.randn(2, 16, 12, 12)), path)
    return model


@pytest.fixture
def saved_encoder(path):
    model = randomised(Encoder())
    mp.save(mp.optimize(model, text(2, 9)), path)
    return model


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_it_serves_every_size(dtype, strategy, path):
    model = convnet().to(dtype)
    with mp.execution_strategy(strategy):
        mp.save(mp.optimize(model, torch.randn(2, 16, 12, 12, dtype=dtype)), path)
    loaded, wide = mp.load(path), copy.deepcopy(model).double()
    for shape in (2, 16, 12, 12), (1, 16, 31, 10), (19, 16, 9, 14):
        x = torch.randn(shape, dtype=dtype)
        for given in x, x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT:
            assert_near(loaded(given), wide(x.double()))


def test_arguments_and_results_keep_their_form(saved_encoder, path):
    loaded = mp.load(path)
    for batch, length in (2, 9), (1, 70), (5, 3):
        tokens, mask = text(batch, length)
        expected = saved_encoder(tokens, mask)["pair"]
        for result in loaded(tokens, mask), loaded(mask=mask, tokens=tokens, scale=1.0):
            pair, (given, nothing) = result["pair"], result["given"]
            assert_near(pair.scores, expected.scores)
            assert (given is tokens, nothing) == (True, None)
            assert layout(pair.pooled) == layout(expected.pooled)
            assert pair.pooled.data_ptr() == pair.scores.data_ptr()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda f, t, m: f(t), "mask is None, and must be a tensor"),
        (lambda f, t, m: f(t, m, scale=2.0), "scale is 2.0, and must be 1.0"),
        (lambda f, t, m: f(t, m, colour=1), "colour was not given when it was saved"),
        (lambda f, t, m: f(t.int(), m), "tokens is torch.int32 .* must be torch.int64"),
        (lambda f, t, m: f(t[0], m), "tokens is .* 1 axes"),
        (lambda f, t, m: f(t, m[:, :5]), r"mask.shape\[1\]"),
        (lambda f, t, m: f(t[:, :1], m[:, :1]), r"tokens.shape\[1\] = 1"),
        (lambda f, t, m: f(t.to("meta"), m), "tokens must be a plain tensor on the CPU"),
    ],
)
def test_outside_its_guards_it_names_the_argument(call, complaint, saved_encoder, path):
    with pytest.raises(mp.OutsideGuardsError, match=complaint):
        call(mp.load(path), *text(2, 9))


def test_an_index_out_of_range_raises_as_in_the_model(saved_encoder, path):
    tokens, mask = text(2, 9)
    with pytest.raises(IndexError):
        mp.load(path)(tokens + 50, mask)


def test_a_branch_on_a_size_is_a_guard_until_the_other_side_is_prepared(path):
    model = Net(lambda m, x: m.f(x) if len(x) > 4 else -m.f(x), f=nn.Linear(8, 8)).eval()
    fast, small = mp.optimize(model), torch.randn(3, 8)
    fast(torch.randn(6, 8))
    mp.save(fast, path)
    first = mp.load(path)
    fast.prepare(small)
    mp.save(fast, path)
    assert_near(mp.load(path)(small), model(small))
    with pytest.raises(mp.OutsideGuardsError, match=r"shape\[0\] = 3"):
        first(small)
    assert_near(first(x := torch.randn(9, 8)), model(x))  # the old file was not written to


def test_it_needs_no_model_dynamo_store_or_compiler(saved_convnet, path, tmp_path):
    x = torch.randn(3, 16, 20, 11)
    torch.save((x, saved_convnet(x).detach()), tmp_path / "call.pt")
    code = f"""
import sys, warnings
warnings.simplefilter("error", mp.MegapickWarning)
mp.set_execution_strategy("PROFILE")
x, expected = torch.load({str(tmp_path / "call.pt")!r})
assert mp.load({str(path)!r})(x).allclose(expected, atol=1e-4)
print(*(name in sys.modules for name in ("torch._dynamo", "sympy", "megapick.optimization")))
"""
    printed = run_python(code, MEGAPICK_CACHE_DIR=str(tmp_path / "empty"), PATH="")
    assert printed.split() == ["False"] * 3
    assert not (tmp_path / "empty").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_its_weights_are_the_files_pages_which_processes_share(path):
    model, x = nn.Sequential(nn.Linear(2048, 2048)).eval(), torch.randn(32, 2048)
    mp.save(mp.optimize(model, x), path)
    code = f"""
def private():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) << 10

x = torch.randn(32, 2048)
before, loaded = private(), mp.load({str(path)!r})
loaded(x), loaded(x[:20])
print(private() - before, [l.split()[1] for l in open("/proc/self/maps") if "model.mega" in l])
"""
    grown, permissions = run_python(code).split()
    assert int(grown) < model[0].weight.nbytes / 2
    assert permissions == "['r--s']"


def test_on_another_instruction_set_it_packs_again_and_says_so_once(
    saved_convnet, path, monkeypatch
):
    monkeypatch.setattr(loading, "instruction_set", lambda: "another")
    monkeypatch.setattr(Cpu, "fingerprint", lambda self: {"processor": "another"})
    with pytest.warns(mp.MegapickWarning, match="packed again.*this is another"):
        mp.load(path)
    assert_near(mp.load(path)(x := torch.randn(2, 16, 9, 9)), saved_convnet(x))


def test_a_pickle_of_it_names_the_file(saved_convnet, path):
    data = pickle.dumps(mp.load(path))
    assert len(data) < 1000
    assert_near(pickle.loads(data)(x := torch.randn(2, 16, 9, 9)), saved_convnet(x))


def test_a_changed_weight_is_what_is_saved(path):
    model, x = convnet().requires_grad_(False), torch.randn(2, 16, 12, 12)
    fast = mp.optimize(model, x, copy=False)
    model[0][0].weight.data.neg_()
    mp.save(fast, path)
    assert_near(mp.load(path)(x), model(x))


def test_what_topk_returns_keeps_its_names(path):
    model, x = Net(lambda m, x: m.f(x).topk(2), f=nn.Linear(8, 8)).eval(), torch.randn(3, 8)
    mp.save(mp.optimize(model, x), path)
    assert torch.equal(mp.load(path)(x).indices, model(x).indices)


class Joining(nn.Linear):
    def forward(self, table, **more):
        return super().forward(torch.cat([*table.values(), *more.values()], 1))


def test_the_order_of_keys_is_a_guard(path):
    model, (a, b, c, d) = Joining(8, 4).eval(), torch.randn(4, 3, 2)
    mp.save(mp.optimize(model, ({"a": a, "b": b},), {"c": c, "d": d}), path)
    loaded, table = mp.load(path), {"a": a, "b": b}
    assert_near(loaded(c=c, d=d, table=table), model(table, c=c, d=d))
    for call in {"table": {"b": b, "a": a}, "c": c, "d": d}, {"table": table, "d": d, "c": c}:
        with pytest.raises(mp.OutsideGuardsError, match="must be in the order"):
            loaded(**call)


def test_autocast_is_a_guard(path):
    model, x = nn.Linear(32, 8).eval(), torch.randn(3, 32)
    mp.save(fast := mp.optimize(model, x), path)
    with torch.autocast("cpu"):
        with pytest.raises(mp.OutsideGuardsError, match="autocast is bfloat16, and must be off"):
            mp.load(path)(x)
        fast(x)
    mp.save(fast, path)
    for is_on in False, True:
        with torch.autocast("cpu", enabled=is_on):
            torch.testing.assert_close(mp.load(path)(x), model(x))


def test_what_the_models_python_asks_of_its_tensors_is_a_guard(path):
    forward = lambda m, x, y: m.f(x + y) * (2 + (x is y) + x.is_contiguous())  # noqa: E731
    x, y = torch.randn(2, 8, 8)
    mp.save(mp.optimize(Net(forward, f=nn.Linear(8, 8)).eval(), (x, y)), path)
    for call, complaint in ((x, x), "another tensor than"), ((x.t(), y), "must have the strides"):
        with pytest.raises(mp.OutsideGuardsError, match=complaint):
            mp.load(path)(*call)


def test_a_copy_is_never_of_a_file_that_has_replaced_its_own(saved_convnet, path):
    loaded, x = mp.load(path), torch.randn(2, 16, 9, 9)
    mp.save(mp.optimize(convnet(), x), path)
    assert_near(copy.deepcopy(loaded)(x), saved_convnet(x))
    with pytest.raises(mp.FileError, match="has been replaced"):
        pickle.loads(pickle.dumps(loaded))


def test_an_example_that_the_model_no_longer_takes_is_left_out(path):
    model, x = nn.Linear(8, 4).eval(), torch.randn(3, 8)
    fast = mp.optimize(model, x).double()
    fast(x.double())
    mp.save(fast, path)
    assert_near(mp.load(path)(x.double()), model.double()(x.double()))


class Doubling(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_what_runs_around_forward_is_refused(path):
    x = torch.ones(2, 8)
    wrapped = mp.optimize(nn.Linear(8, 8).eval(), x)
    wrapped.forward = lambda x, inner=wrapped.forward: 2 * inner(x)
    for fast in wrapped, copy.deepcopy(wrapped), mp.optimize(Doubling(8, 8).eval(), x):
        with pytest.raises(ValueError, match="runs outside the graph"):
            mp.save(fast, path)


def counts(m, x):
    m.seen = getattr(m, "seen", []) or [0]
    return m.f(x)


@pytest.mark.parametrize(
    ("forward", "complaint"),
    [
        (lambda m, x: m.f(x if x.sum() > 0 else -x), "graph break.*test_saved_programs.py"),
        (counts, "side effects on seen"),
        (lambda m, x: m.f(x.mul_(2)), "writes to"),
        (lambda m, x: m.f(x) + torch.rand(8), "cannot hold the operator aten.rand"),
        (lambda m, x: (m.f(x), x.shape[0]), "result.1 is 2, which is no tensor"),
        (lambda m, x: {"half": len(x) / 2, "y": m.f(x)}, "result.half is 1.0"),
        (lambda m, x: (m.f(x), len(x) > 4), "result.1 is False"),
        (lambda m, x: (m.f(x), range(3)), "range, which is not data"),
    ],
)
@pytest.mark.filterwarnings("ignore:megapick")
def test_what_is_no_program_is_refused_by_name_and_the_old_file_stays(forward, complaint, path):
    path.write_bytes(b"old")
    fast = mp.optimize(Net(forward, f=nn.Linear(8, 8)).eval(), torch.ones(2, 8))
    with pytest.raises(ValueError, match=complaint):
        mp.save(fast, path)
    assert ([*path.parent.glob("*model*")], path.read_bytes()) == ([path], b"old")


def test_save_needs_an_optimized_model_with_a_program(path):
    with pytest.raises(TypeError, match="what optimize returned"):
        mp.save(convnet(), path)
    with pytest.raises(ValueError, match="no program yet"):
        mp.save(mp.optimize(convnet()), path)


def test_a_file_that_would_be_wrong_is_not_kept(path, monkeypatch):
    fast = mp.optimize(convnet(), torch.randn(2, 16, 12, 12))
    monkeypatch.setattr("megapick.graph.artifact.reading.one_of", lambda *_: lambda name: "gelu")
    with pytest.raises(ValueError, match="from the file, the output"):
        mp.save(fast, path)
    assert not path.exists()


# Damaged and hostile files

PREFIX = struct.Struct("<8sQQ16s")


def split(path):
    data = path.read_bytes()
    end = PREFIX.size + PREFIX.unpack_from(data)[2]
    return json.loads(data[PREFIX.size : end]), data[end + -end % 65536 :]


def join(path, header, blocks, version=1):
    """With the right hash, as a hostile writer would give it."""
    header = json.dumps(header).encode()
    start = PREFIX.pack(b"megapick", version, len(header), xxhash.xxh3_128_digest(header)) + header
    path.unlink(missing_ok=True)
    path.write_bytes(start + bytes(-len(start) % 65536) + blocks)


def test_a_damaged_file_is_refused_or_answers_right(saved_convnet, path):
    data, x = path.read_bytes(), torch.randn(2, 16, 12, 12)
    generator, expected, refused = random.Random(0), saved_convnet(x), 0
    places = [*range(0, 48, 4), *(generator.randrange(65536, len(data)) for _ in range(30))]
    for place in places:
        for damaged in data[:place], data[:place] + bytes([data[place] ^ 64]) + data[place + 1 :]:
            path.unlink()
            path.write_bytes(damaged)
            try:
                assert_near(mp.load(path)(x), expected)
            except mp.FileError as error:
                refused += str(path) in str(error)
    assert refused > len(places)


def test_a_later_format_and_a_pickle_are_told_apart(saved_convnet, path):
    join(path, *split(path), version=2)
    with pytest.raises(mp.FileError, match=r"format 2.*upgrade megapick"):
        mp.load(path)
    path.unlink()
    torch.save(saved_convnet, path)
    with pytest.raises(mp.FileError, match=r"not a program that megapick\.save wrote"):
        mp.load(path)


@pytest.mark.parametrize("name", ["from_file.default", "add_.Tensor", "_unsafe_index.Tensor"])
def test_a_file_names_only_operators_that_touch_nothing_else(name, saved_encoder, path):
    header, blocks = split(path)
    next(node for node in header["programs"][0]["nodes"] if "." in node["op"])["op"] = name
    join(path, header, blocks)
    with pytest.raises(mp.FileError, match="not an operator that a file may name"):
        mp.load(path)(*text(2, 9))


def leaves_of(tree):
    for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(part, dict | list):
            yield from leaves_of(part)


def mutated(value, generator):
    if type(value) is int and generator.random() < 0.8:
        near = [value + 1, value - 1, 2 * value, 16 * value, value + 16, generator.randrange(40)]
        return generator.choice([*near, 0, -1, 1 << 20, 1 << 31, 1 << 62])
    if isinstance(value, list) and value and generator.random() < 0.6:
        return generator.choice([value[1:], value[:-1], value[::-1], value + value[-1:]])
    if isinstance(value, str) and generator.random() < 0.7:
        return generator.choice(["s0", "s1", "s2", "float64", "bfloat16", "int64", "bool", "layer"])
    return generator.choice([None, True, False, [], {}, "", 0.5, float("nan"), [0], {"node": 0}])


def fuzz(path, calls, rounds, seed=0):
    """Returns how often each thing happened. A bad read would end the process."""
    path, generator, outcomes = Path(path), random.Random(seed), collections.Counter()
    header, blocks = split(path)
    for _ in range(rounds):
        hostile = copy.deepcopy(header)
        for owner, key in generator.sample(list(leaves_of(hostile)), generator.choice([1, 1, 3])):
            owner[key] = mutated(owner[key], generator)
        join(path, hostile, blocks)
        try:
            loaded = mp.load(path)
            for call in calls * 2:
                loaded(*call)
            outcomes["answered"] += 1
        except Exception as error:
            outcomes[type(error).__name__] += 1
    return outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="limits its memory")
@pytest.mark.parametrize(
    ("saved", "calls"),
    [
        ("saved_convnet", "[(torch.randn(2, 16, 12, 12),), (torch.randn(1, 16, 9, 20),)]"),
        ("saved_encoder", "[text(2, 9), text(1, 20)]"),
    ],
    ids=["convnet", "encoder"],
)
def test_a_hostile_header_gets_a_clear_error_and_no_crash(saved, calls, path, request):
    request.getfixturevalue(saved)
    code = f"""
import json, resource, warnings
from optimization.test_saved_programs import fuzz, text
warnings.simplefilter("ignore")
resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
print(json.dumps(fuzz({str(path)!r}, {calls}, 400)))
"""
    outcomes = json.loads(run_python(code))
    assert outcomes.keys() == {"answered", "FileError", "OutsideGuardsError"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.filterwarnings("ignore:.*it is not listed")  # for a batch of one
@torch.no_grad()
def test_interleaved_layers_keep_their_bias_and_activation_at_other_sizes(dtype, path):
    mp.configure(force="c_interleaved")
    layers = nn.Conv1d(4, 8, 3), nn.ReLU(), nn.ConvTranspose1d(8, 8, 4, 2, groups=8), nn.GELU()
    model, x = nn.Sequential(*layers).eval().to(dtype), torch.randn(64, 4, 300, dtype=dtype)
    optimized = mp.optimize(model, (x,))
    assert "c_interleaved" in str(optimized.report)
    mp.save(optimized, path)
    for run in (optimized, mp.load(path)):
        for other in (x, x[:50, :, :280], x[:2, :, :9]):
            assert_near(run(other), model(other).double())
