import json
import runpy
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, start_python

import megapick as mp
from megapick.core.device import Sample
from megapick.kernel_tuning.languages import Launch, kernel_for
from megapick.runtime.devices.cpu import CpuTimer

SCALE = """
void scale(float *out, const float *in, float factor, int size) {
#if variant == 1
    this does not compile
#endif
    for (int i = 0; i < size + (variant == 3); i++) out[i] += in[i] * factor + (variant == 2);
}
"""


def tune_scale(kind=np.asarray, params=None, **options):
    values = np.arange(100, dtype=np.float32)
    arguments = [kind(np.zeros(100, np.float32)), kind(values), np.float32(2), 100]
    options = {"answer": [2 * values, None, None, None], "quiet": True} | options
    return arguments, *mp.tune_kernel(
        "scale", SCALE, 100, arguments, params or {"variant": [0]}, **options
    )


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_c_failures_are_recorded_and_left_out_and_the_arrays_stay_unchanged(kind):
    arguments, results, env = tune_scale(
        kind, {"variant": range(5)}, metrics={"a": "2 * time", "b": lambda p: p["a"] + 1}
    )
    assert [result["variant"] for result in results] == [0, 4]
    assert all(r["b"] == 2 * r["time"] + 1 > 1 and len(r["times"]) == 7 for r in results)
    assert [(f["variant"], f["status"]) for f in env["failures"]] == [
        (1, "compile_failed"),
        (2, "wrong"),
        (3, "wrong"),
    ]
    assert ["error" in env["failures"][0]["reason"], env["failures"][2]["reason"]] == [
        True,
        "wrote outside its arguments",
    ]
    assert env["best_config"] in results
    assert not arguments[0].any()


def test_a_source_file_cpp_and_a_generator(tmp_path):
    def run(source, **options):
        arguments, answer = [np.zeros(1, np.int64)], [np.array([6])]
        results, _ = mp.tune_kernel(
            "f", source, 1, arguments, {"n": [2, 3]}, answer=answer, quiet=True, **options
        )
        return [result["n"] for result in results]

    path = tmp_path / "kernel.cpp"
    path.write_bytes(
        b"\xef\xbb\xbf#include <vector>\r\n"
        b'extern "C" void f(long *o) { *o = std::vector<int>(2 * n).size(); }'
    )
    assert run(path) == run(str(path)) == [3]
    assert run(lambda p: f"void f(long *o) {{ *o = {3 * p['n']}; }}", lang="C") == [2]
    assert run(
        "void f(long *o) { *o = n + EXTRA; }", compiler_options=["-DEXTRA=4"], compiler="gcc"
    ) == [2]


def fill(out, x, y):
    if x == 4:
        raise MemoryError("too large")
    out[:] = x * y


def tune_fill(**options):
    options = {"quiet": True, "iterations": 1} | options
    return mp.tune_kernel(
        "fill", fill, 4, [np.zeros(4)], {"x": [1, 2, 3, 4], "y": [1, 2, 3]}, **options
    )


@pytest.mark.parametrize(
    "restrictions",
    [
        ["x * y == 6"],
        "x * y == 6",
        iter(["all(v > 0 for v in (x, y))", "x * y == 6"]),
        lambda p: p["x"] * p["y"] == 6,
        [lambda x, y: x * y == 6, "x > 0"],
    ],
)
def test_restrictions(restrictions):
    assert [(r["x"], r["y"]) for r in tune_fill(restrictions=restrictions)[0]] == [(2, 3), (3, 2)]


def test_a_python_kernel_with_verify_and_an_observer(capsys):
    class Observer:
        def register_configuration(self, params):
            self.runs = 0

        def after_finish(self):
            self.runs += 1

        def get_results(self):
            return {"runs": self.runs}

    def verify(answer, results, atol):
        return type(results[0]) is np.ndarray and results[0][0] == answer

    results, env = tune_fill(
        answer=3, verify=verify, observers=[Observer()], iterations=4, quiet=False
    )
    assert [(r["x"], r["y"], r["runs"]) for r in results] == [(1, 3, 4), (3, 1, 4)]
    assert env["failures"][-1]["reason"] == "MemoryError: too large"
    assert capsys.readouterr().out.startswith("fill: 2 timed, 10 failed; best: x=")


def test_time_is_in_milliseconds(monkeypatch):
    monkeypatch.setattr(CpuTimer, "sample", lambda self, call: Sample(0.25, 0.25))
    assert tune_fill()[0][0]["time"] == 250


@pytest.mark.parametrize("strategy", ["brute_force", "random_sample", "best_first"])
def test_budgets_and_seeds(strategy):
    def tried(**options):
        results, env = tune_fill(strategy=strategy, strategy_options=options)
        return [(r["x"], r["y"]) for r in results + env["failures"]]

    assert len(set(tried(max_fevals=5))) == 5
    assert len(set(tried(fraction=0.5))) == 6
    assert len(set(tried(max_fevals=99))) == len(tried(max_fevals=99)) == 12
    assert len(tried(time_limit=1e-9)) == 1
    if strategy == "random_sample":
        assert (
            tried(fraction=0.5, seed=1)
            == tried(fraction=0.5, seed=1)
            != tried(fraction=0.5, seed=2)
        )


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"objective": "energy"}, TypeError, "objective"),
        ({"strategy": "genetic_algorithm"}, ValueError, "random_sample"),
        ({"strategy_options": {"popsize": 3}}, ValueError, "popsize"),
        ({"strategy_options": {"fraction": 2}}, ValueError, "fraction"),
        ({"restrictions": ["z > 1"]}, ValueError, "'z > 1'"),
        ({"restrictions": ["x > 9"]}, ValueError, "no configuration"),
        ({"answer": []}, ValueError, "each argument"),
        ({"answer": [np.zeros(3)]}, ValueError, r"answer\[0\]"),
        ({"lang": "OpenCL"}, ValueError, "OpenCL"),
        ({"iterations": 0}, ValueError, "iterations"),
        ({"simulation_mode": True}, ValueError, "cache"),
    ],
)
def test_bad_arguments_are_named(options, error, complaint):
    with pytest.raises(error, match=complaint):
        tune_fill(**options)


def test_an_interrupted_search_resumes(tmp_path):
    ran, stop = [], [3, 3, 3]

    def kernel(out, x):
        if x in stop:
            stop.pop()
            raise KeyboardInterrupt
        ran.append(x)

    def search():
        return mp.tune_kernel(
            "k", kernel, 1, [np.zeros(1)], {"x": range(5)}, cache=tmp_path / "c", quiet=True
        )

    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            search()
    with (tmp_path / "c").open("a") as file:
        file.write('{"params": {"x": 4}, "resu')
    ran.clear()
    assert len(search()[0]) == len(search()[0]) == 5
    assert set(ran) == {3, 4}


def test_a_kernel_that_kills_the_process_is_given_up(tmp_path):
    code = f"""
        import numpy as np
        source = "void abort(void); void k(float *o) {{ if (x == 1) abort(); }}"
        cache = {str(tmp_path / "c")!r}
        _, env = mp.tune_kernel("k", source, 1, [np.zeros(1)], {{"x": [0, 1, 2]}}, cache=cache)
        print(env["failures"])
    """
    outputs = [start_python(code).communicate()[0] for _ in range(3)]
    assert outputs[:2] == ["", ""]
    assert "2 timed, 1 failed" in outputs[2]
    assert "died in it twice" in outputs[2]


def test_a_cache_of_another_kernel_or_device_is_refused_and_kept(tmp_path):
    path = tmp_path / "cache.json"
    tune_scale(cache=path)
    with pytest.raises(ValueError, match="another kernel_name: 'scale', not 'fill'"):
        tune_fill(cache=path)
    with pytest.raises(ValueError, match="another kernel:"):
        tune_scale(cache=path, compiler_options=["-O0"])
    header, *rest = path.read_text().splitlines()
    text = "\r\n\r\n".join([json.dumps(json.loads(header) | {"device_name": "Z80"}), *rest])
    path.write_bytes(text.encode("utf-8-sig"))
    with pytest.raises(ValueError, match="another device_name: 'Z80'"):
        tune_scale(cache=path)
    assert tune_scale(cache=path, simulation_mode=True)[2]["device_name"] == "Z80"
    assert path.read_bytes() == text.encode("utf-8-sig")
    path.write_text("my notes")
    with pytest.raises(ValueError, match="not a cache"):
        tune_scale(cache=path)


def test_best_first_beats_random_on_a_recorded_search():
    search = runpy.run_path(str(ROOT / "benchmarks/search.py"))["search"]
    recording = Path(__file__).with_name("recorded_search.jsonl")

    def best(strategy, **options):
        results, _ = search(
            recording, simulation_mode=True, strategy=strategy, strategy_options=options
        )
        return min(result["time"] for result in results)

    for budget in (15, 30, 60):
        guided, random = (
            statistics.mean(best(strategy, max_fevals=budget, seed=seed) for seed in range(40))
            for strategy in ("best_first", "random_sample")
        )
        assert guided < random


def test_the_grid_follows_kernel_tuners_rules():
    params = {"block_size_x": 32, "rows": 4, "tile": 2}
    assert Launch((1000, 30), (None, None, None), None).grid(params) == [32, 30, 1]
    launch = Launch(
        (1000, "rows * 8"), (["block_size_x", "tile"], None, None), ["block_size_x", "rows"]
    )
    assert (launch.grid(params), launch.block(params)) == ([16, 8, 1], [32, 4, 1])
    assert Launch(1000, ([], None, None), None).grid({}) == [1000, 1, 1]


@pytest.mark.cudnn
def test_the_cuda_example_compiles_for_an_h100():
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    source = runpy.run_path(str(ROOT / "examples/tune_cuda_kernel.py"))["SOURCE"]
    kernel = kernel_for("add", source, None, Launch(1000, (None,) * 3, None), 0, None, [])
    program = nvrtc.createProgram(
        kernel.with_macros({"block_size_x": 64, "per_thread": 4}), "k.cu", [], []
    )
    nvrtc.addNameExpression(program, "add")
    nvrtc.compileProgram(program, ["-arch=sm_90"])
    assert kernel.language == "CUDA"
    assert nvrtc.getLoweredName(program, "add").encode() in nvrtc.getCUBIN(program)


def test_the_example_registers_its_tuned_kernel():
    example = runpy.run_path(str(ROOT / "examples/tune_c_kernel.py"))
    example["register"]({"height": 2, "width": 32})
    mp.configure(force="mine")
    assert mp.explain(mp.matmul, torch.randn(4, 512), torch.randn(512, 512)).chosen == "mine"


@pytest.mark.parametrize("damage", ["NaN", "Infinity", "null", '"n/a"', "-1"])
def test_a_cached_time_that_is_no_time_is_measured_again(damage, tmp_path):
    path = tmp_path / "cache.json"
    tune_fill(cache=path)
    path.write_text(path.read_text().replace('"time":', f'"time": {damage}, "was":'))
    assert all(0 < result["time"] < 1e6 for result in tune_fill(cache=path)[0])


def test_a_header_beside_the_source_is_found_and_never_stale(tmp_path):
    (tmp_path / "k.c").write_text('#include "v.h"\nvoid k(float *o) { *o = V; }')
    for value in (1, 2):
        (tmp_path / "v.h").write_text(f"#define V {value}")
        arguments, answer = [np.zeros(1, np.float32)], [np.array([value])]
        assert mp.tune_kernel("k", tmp_path / "k.c", 1, arguments, {"x": [0]}, answer=answer)[0]


def test_a_cached_verdict_holds_only_under_the_same_check_and_sizes(tmp_path):
    assert len(tune_fill(cache=tmp_path / "a")[0]) == 9
    assert len(tune_fill(cache=tmp_path / "a", answer=[np.full(4, 6.0)])[0]) == 2
    mp.tune_kernel("k", lambda n, x: 0, 1, [np.int32(8)], {"x": [0]}, cache=tmp_path / "b")
    with pytest.raises(ValueError, match="int32 8"):
        mp.tune_kernel("k", lambda n, x: 0, 1, [np.int32(1)], {"x": [0]}, cache=tmp_path / "b")


def test_a_cache_whose_whole_numbers_have_points_is_replayed(tmp_path):
    path = tmp_path / "cache.json"
    timed = tune_fill(cache=path)[0]
    lines = (
        json.dumps(json.loads(line, parse_int=float)) for line in path.read_text().splitlines()
    )
    path.write_text("\n".join(lines))
    assert tune_fill(cache=path, simulation_mode=True)[0] == timed


def test_a_nan_is_never_a_right_answer():
    nans = np.full(1, np.nan, np.float32)
    source, options = "void k(float *x) {}", {"answer": [nans], "quiet": True}
    results, env = mp.tune_kernel("k", source, 1, [nans], {"n": [1]}, **options)
    assert (results, len(env["failures"])) == ([], 1)
