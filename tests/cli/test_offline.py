"""Workloads, plans and the command."""

import io
import json
import os
import signal
import subprocess
import sys
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from cases import convolutions, products
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_near,
    command,
    conv_block,
    counting,
    randomised,
    run_python,
    setting,
    start_python,
)

import megapick as mp
from megapick import workload
from megapick.core import state
from megapick.dispatch import call_cache
from megapick.graph.planning.costs import Costs
from megapick.runtime.devices.cpu import Cpu
from megapick.store import lines, plans
from megapick.workload import recording
from megapick.workload.recording import RECORDINGS

CONV = '{"op": "conv2d", "input": [2, 4, 9, 9], "weight": [6, 4, 3, 3]}'
LINEAR = '{"op": "linear", "input": [3, 8], "weight": [5, 8], "bias": true, "dtype": "float64"}'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "workload.jsonl"


@pytest.fixture
def run(capsys):
    return lambda *arguments: command(capsys, *arguments)


@pytest.mark.filterwarnings("ignore:Using padding")
@given(st.one_of(convolutions(), products()), st.booleans())
def test_every_problem_is_read_back_as_it_was_recorded(case, trains):
    mp.set_execution_strategy("PROFILE")
    mp.configure(on_miss="heuristic")
    tensors = [t if t is None else t.requires_grad_(trains) for t in case.tensors()]
    with call_cache.listening() as heard:
        output = case.ours(*tensors, **case.options)
        if trains:
            output.sum().backward()
    for choice in filter(None, (call.choice for call in heard)):
        job = workload.parse(lines.decode(json.dumps(recording.describe(choice.problem))))
        with job.instantiated(frozen_weights=True) as problem:
            assert problem == choice.problem


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
def test_a_run_records_each_problem_once_and_tunes_nothing(strategy, path, conv):
    mp.set_execution_strategy(strategy)
    path.write_text(LINEAR)  # by hand, with no newline at the end
    with counting() as change:
        for _ in range(2):
            with mp.options(record=path):
                mp.conv2d(conv[0], conv[1].requires_grad_()).sum().backward()
            state.process[RECORDINGS].clear()  # as in a new process
    ops = [json.loads(line)["op"] for line in path.read_text().splitlines()]
    assert (ops, change.profiled) == (["linear", "conv2d", "conv2d_weight_grad"], 0)


def test_recording_never_spoils_another_file_or_the_call(path, conv):
    path.write_text("my notes")
    mp.configure(record=path)
    with pytest.warns(mp.MegapickWarning, match="not a workload"):
        assert_near(mp.conv2d(*conv), F.conv2d(*conv))
    assert path.read_text() == "my notes"


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
def test_record_tune_export_import_and_serve(strategy, path, tmp_path, conv, clock, run):
    clock.candidate("quick", 1e-4)
    model, image = randomised(conv_block()), torch.randn(1, 8, 5, 5)

    def job():
        with setting(torch.backends.mkldnn, "enabled", False):
            return mp.explain(mp.conv2d, *conv).chosen, mp.optimize(model, image).report.layers[
                0
            ].chosen

    with mp.options(record=path):
        assert job() == ("torch", "torch")
    code, out, err = run("tune", path)
    assert (code, torch.backends.mkldnn.enabled) == (0, True), err
    assert "tuned 3 problems" in out  # with the model's layer at a larger batch
    assert json.loads(run("tune", path, "--json")[1])["already_stored"] == 3
    assert run("cache", "export", tmp_path / "plan")[0] == 0

    mp.set_execution_strategy(strategy)
    mp.configure(cache_dir=tmp_path / "elsewhere", on_miss="error")
    with pytest.raises(mp.NotTunedError, match="conv2d 2x4x9x9 6x4x3x3"):
        job()
    assert run("cache", "import", tmp_path / "plan") == (0, "imported 3 problems\n", "")
    with counting() as change:
        assert job() == ("quick", "quick")
    assert change.profiled == 0


@pytest.mark.parametrize(
    "settings", [{"batch_invariant": True}, {"frozen_weights": True}, {"shared_batch_size": 8}]
)
def test_a_workload_is_tuned_under_the_settings_that_will_serve_it(
    settings, path, conv, clock, run
):
    def job():
        mp.conv2d(*conv)
        return mp.addmm(
            torch.ones(()), torch.ones(5, 3), torch.nn.Parameter(torch.ones(3, 2), False)
        )

    with mp.options(record=path):
        job()
    mp.configure(**settings)
    assert run("tune", path)[0] == 0
    mp.configure(on_miss="error")
    assert job().unique().tolist() == [4]


def test_a_graphs_plan_is_exported_and_reported(tmp_path, clock, run, monkeypatch):
    monkeypatch.setattr(Costs, "of_whole_calls", lambda self, calls: [2.0, 1.0, 1.0][: len(calls)])
    model, x = randomised(conv_block()), torch.randn(1, 8, 5, 5)
    mp.optimize(model, x)
    run("cache", "export", tmp_path / "plan")
    run("cache", "import", tmp_path / "plan", "--cache-dir", tmp_path / "elsewhere")
    with counting() as change:
        assert mp.optimize(model, x).report.why == "from the stored plan"
    assert change.profiled == 0
    rows = {row["problem"]: row for row in json.loads(run("report", "--json")[1])}
    row = rows["Sequential 1x8x5x5 float32 cpu"]
    assert (row["chosen"], row["gain"]) == ("optimized", 2)


def test_the_heaviest_comes_first_at_its_recorded_threads(path, clock, run):
    path.write_text(f'{LINEAR}\n{CONV[:-1]}, "threads": 3}}\n')
    threads = []
    clock.candidate(
        "mine", 1e-4, lambda *a: threads.append(torch.get_num_threads()) or F.conv2d(*a)
    )
    before = torch.get_num_threads()
    problems = json.loads(run("tune", path, "--json")[1])["problems"]
    assert [row["problem"].split()[0] for row in problems] == ["conv2d", "linear"]
    assert (set(threads), torch.get_num_threads()) == ({3}, before)


def test_tuning_resumes_after_ctrl_c(path, run):
    path.write_text(f"{CONV}\n{LINEAR}\n")
    process = start_python(f"""
        import signal, time
        from megapick import cli
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        mp.register("linear", name="hangs")(lambda *a: print(flush=True) or time.sleep(100))
        cli.main(["tune", {str(path)!r}])
    """)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False)
    summary = json.loads(run("tune", path, "--json")[1])
    assert (summary["already_stored"], summary["tuned"]) == (1, 1)


def shouting(data):
    if isinstance(data, dict):
        return {key.upper(): shouting(value) for key, value in reversed(data.items())}
    if isinstance(data, list):
        return list(map(shouting, data))
    return (
        data.upper()
        if data in ("conv", "conv2d", "linear", "float32", "float64", "cpu", "ok")
        else data
    )


SAVED = {
    "a mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF and blank lines": lambda text: ("\n  \n" + text).replace("\n", "\r\n\r\n").encode(),
    "joined": lambda text: text.encode("utf-8-sig") * 2,
    "case and order": lambda text: "\n".join(
        json.dumps(shouting(json.loads(line))).replace(": true", ": True")
        for line in text.splitlines()
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_read_the_same_however_they_are_saved(form, path, tmp_path, conv, clock, run):
    clock.candidate("quick", 1e-4)
    path.write_text(f"{CONV}\n{LINEAR}\n")
    jobs, plan = workload.read(path), tmp_path / "plan"
    path.write_bytes(SAVED[form](path.read_text()))
    assert workload.read(path) == jobs
    run("tune", path)
    run("cache", "export", plan)
    plan.write_bytes(SAVED[form](plan.read_text()))
    assert run("cache", "import", plan, "--cache-dir", tmp_path / "elsewhere")[::2] == (0, "")
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(on_miss="error")
    report = mp.explain(mp.conv2d, *conv)
    assert (report.chosen, report.why) == ("quick", "the stored reproducible winner")


def with_fields(**fields):
    return json.dumps(json.loads(CONV) | fields)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (CONV[:30], "not JSON at column"),
        ("[1]", "expected an object"),
        ('{"op": "conv2d", "input": [1, 1, 1, 1]}', "field 'weight': is missing"),
        (with_fields(op="conv4d"), "field 'op': expected one of linear"),
        (with_fields(pading=1), "field 'pading': is unknown"),
        (with_fields(OP="linear"), "field 'OP': is given twice"),
        (with_fields(input=[2, 4, 9]), "field 'input': conv2d needs 4 axes"),
        (with_fields(input=[2, 4, 0, 9]), "field 'input': expected a whole number from 1"),
        (with_fields(input=[2, 5, 9, 9]), "field 'weight': [6, 4, 3, 3] does not fit"),
        (with_fields(input={"shape": [2, 4, 9, 9], "strides": [1]}), "field 'input.strides'"),
        (with_fields(stride=1.5), "field 'stride'"),
        (with_fields(stride=[1, 1, 1]), "field 'stride': needs one number, or 2"),
        (with_fields(bias=[7]), "field 'bias'"),
        (with_fields(dtype="int8"), "field 'dtype'"),
        (with_fields(threads=10**6), "field 'threads'"),
        (with_fields(switches={"precision": 3}), "field 'switches.precision'"),
        (with_fields(input=[10**5, 4, 10**5, 9]), "larger than the limit of 32 GiB"),
        (with_fields(padding=10**6, stride=10**6), "larger than the limit of 32 GiB"),
        (
            with_fields(input={"shape": [2, 4, 9, 9], "strides": [2**39, 1, 1, 1]}),
            "limit of 32 GiB",
        ),
        ('{"op": ' + "[" * 100_000, "nested deeper than the limit"),
        ('{"op": "' + "a" * (5 << 20), "longer than the limit"),
        ('{"megapick": "workload", "format": 2}', "later release"),
        ('{"megapick": "plan", "format": 1}', "this is a plan, not a workload"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_line_is_named_before_anything_is_tuned(line, complaint, path, run, store_dir):
    path.write_text(f"{LINEAR}\n\n{line}\n")
    code, out, err = run("tune", path)
    assert (code, out, err.count("\n"), store_dir.exists()) == (2, "", 1, False)
    assert "workload.jsonl, line 3: " in err
    assert complaint in err


def test_whole_numbers_may_have_a_point_and_an_empty_workload_is_remarked_on(path, run):
    path.write_text(f"{CONV}\n{with_fields(input=[2.0, 4.0, 9.0, 9.0], groups=1.0)}")
    assert len(workload.read(path)) == 1
    path.write_text("")
    assert "holds no problem" in run("tune", path)[2]


def test_a_huge_or_missing_file_is_refused(path, run):
    assert run("tune", path)[::2] == (
        2,
        f"megapick: error: cannot read {path}: No such file or directory\n",
    )
    with path.open("wb") as file:
        file.truncate(1 << 36)
    assert "larger than the limit of 128 MiB" in run("cache", "import", path)[2]


def test_what_cannot_be_tuned_here_fails_the_command_and_the_rest_is_kept(path, run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Cpu, "free_bytes", lambda self: 1 << 20)
    path.write_text(
        "\n".join([with_fields(device="cuda:1"), with_fields(input=[9999, 4, 9, 9]), LINEAR])
    )
    code, out, _ = run("tune", path, "--json")
    no_gpu, no_memory = json.loads(out)["failures"]
    assert (code, json.loads(out)["tuned"]) == (1, 1)
    assert ("NVIDIA GPU" in no_gpu, "1 MiB are free" in no_memory) == (True, True)


@pytest.fixture
def plan(tmp_path, conv, clock, run):
    """Exported from one store, with another in use."""
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("theirs", 1e-4)
    with mp.options(cache_dir=tmp_path / "theirs"):
        mp.conv2d(*conv)
        run("cache", "export", tmp_path / "plan")
    return tmp_path / "plan"


def test_an_import_keeps_the_stores_own_reproducible_winner(plan, conv, clock, run):
    clock.candidate("ours", 1e-5)
    mp.conv2d(*conv)
    assert "kept 1 earlier reproducible winner" in run("cache", "import", plan)[1]
    mp.clear_algorithm_cache()
    assert mp.explain(mp.conv2d, *conv).chosen == "ours"


def test_a_plan_for_another_machine_says_so_and_is_not_used(plan, conv, run):
    plan.write_text(plan.read_text().replace(str(torch.__version__), "1.0"))
    code, _, err = run("cache", "import", plan)
    assert code == 0
    assert "1 problem for other hardware or versions will not be used here: torch 1.0" in err
    assert [row["this_machine"] for row in json.loads(run("cache", "list", "--json")[1])] == [False]
    mp.configure(on_miss="error")
    with pytest.raises(mp.NotTunedError):
        mp.conv2d(*conv)


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"device": "cpu"', '"device": "../../outside"', "problem.device"),
        ('"seconds": 0.001', '"seconds": NaN', "trials.seconds"),
        ('"name": "theirs"', '"name": 7', "trials.plan.name"),
        ("[2, 4, 9, 9]", "[2000000, 4, 9000, 9000]", "problem.operands"),
    ],
)
def test_a_bad_plan_imports_nothing(old, new, field, plan, run, store_dir):
    header, line = plan.read_text().splitlines()
    plan.write_text("\n".join([header, line, line.replace(old, new)]))
    code, _, err = run("cache", "import", plan)
    assert (code, store_dir.exists()) == (2, False)
    assert f"line 3: field '{field}'" in err


def test_a_plans_text_is_printed_as_text(plan, run):
    text = "\\u001b[2J[bold]../x\\n"
    plan.write_text(
        plan.read_text()
        .replace("theirs", text)
        .replace("conv2d ", text)
        .replace(str(torch.__version__), text)
    )
    for arguments in [("cache", "import", plan), ("cache", "list"), ("report",)]:
        printed = "".join(run(*arguments)[1:])
        assert "\x1b" not in printed
        assert "\\x1b[2J[bold]../x\\n" in printed


def test_a_plan_and_a_store_whose_whole_numbers_have_points_are_found(plan, conv, run, store_dir):
    def with_points(text):
        return json.dumps(json.loads(text, parse_int=float))

    plan.write_text("\n".join(map(with_points, plan.read_text().splitlines())))
    run("cache", "import", plan)
    for path in store_dir.rglob("*.json"):
        path.write_text(with_points(path.read_text()))
    mp.configure(on_miss="error")
    assert mp.explain(mp.conv2d, *conv).chosen == "theirs"


@pytest.mark.parametrize("arguments", [("cache", "list"), ("report",)])
def test_a_long_or_accented_title_neither_floods_nor_fails(arguments, plan, run, monkeypatch):
    plan.write_text(plan.read_text().replace("conv2d ", "\\u00e9" + "x" * 100_000))
    run("cache", "import", plan)
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run(*arguments)[0] == 0
    assert b"\\xe9xxx" in out.buffer.getvalue()
    assert len(out.buffer.getvalue()) < 1000


def test_report_list_path_and_clear(plan, run, store_dir):
    run("cache", "import", plan)
    (row,) = json.loads(run("report", "--json")[1])
    assert (row["chosen"], row["why"], row["gain"]) == (
        "theirs",
        "pinned; the best of 2",
        pytest.approx(10),
    )
    assert "10.00x" in run("report")[1]
    assert "conv2d 2x4x9x9 6x4x3x3 float32 cpu" in run("cache", "list")[1]
    assert run("cache", "path")[1] == f"{store_dir}\n"
    (store_dir / "profiles" / "mine.txt").touch()
    assert run("cache", "clear")[1] == "removed 1 problem\n"
    assert (run("cache", "list", "--json")[1], (store_dir / "profiles" / "mine.txt").exists()) == (
        "[]\n",
        True,
    )


def test_explain_takes_a_problem_from_flags(run):
    flags = ["conv2d", "--input", "1x4x9x9", "--weight", "6,4,3,3", "--stride", "2", "--bias"]
    data = json.loads(run("explain", *flags, "--json")[1])
    assert data["problem"] == "conv2d 1x4x9x9 6x4x3x3 stride=2,2 +bias float32 cpu"
    assert next(trial for trial in data["trials"] if trial["name"] == data["chosen"])["seconds"] > 0
    assert "chosen: torch (HEURISTIC)" in run("explain", *flags, "--strategy", "heuristic")[1]
    assert run("explain", *flags, "--dtype", "float9")[2].startswith(
        "megapick: error: --dtype: expected"
    )


def test_doctor(run, tmp_path, monkeypatch):
    mp.configure(op_compile=None)
    code, out, _ = run("doctor", "--json")
    found = json.loads(out)
    assert (code, found["store"]["access"]) == (0, "writable")
    assert found["compiler"]["check"] == "builds and loads kernels"
    monkeypatch.setenv("CC", "false")
    code, out, err = run("doctor", "--cache-dir", f"{os.devnull}/store")
    assert (code, "unusable: Compile" in out, err.count("\n")) == (1, True, 1)


@pytest.mark.parametrize(
    "arguments", [[], ["frobnicate"], ["cache"], ["tune"], ["report", "--jsn"]]
)
def test_a_misuse_gets_one_line(arguments, run):
    code, out, err = run(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)


def test_a_bad_variable_gets_one_line():
    environment = os.environ | {"MEGAPICK_ON_MISS": "maybe"}
    arguments = [sys.executable, "-m", "megapick", "cache", "path"]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "MEGAPICK_ON_MISS must be one of" in done.stderr


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("kind", ["workload", "plan"])
def test_one_json_array_is_told_so_with_the_fix(kind, indent, path, plan, run):
    rows = plan.read_text().splitlines() if kind == "plan" else [CONV, LINEAR]
    path.write_text(json.dumps(list(map(json.loads, rows)), indent=indent), "utf-8-sig")
    code, _, err = run(*(["tune"] if kind == "workload" else ["cache", "import"]), path)
    assert code == 2
    assert f"line 1: this is one JSON array, but a {kind} is JSON Lines" in err
    assert "jq -c '.[]'" in err


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"[{','.join([CONV] * 80_000)}]", "line 1: this is one JSON array"),
        (f'{{"megapick": "workload"}}\n[{CONV},\n{LINEAR}]', "line 2: this is one JSON array"),
        (json.dumps(json.loads(CONV), indent=1), "line 1: this object is spread over several"),
        (f'{{"megapick": "workload", "problems": [{CONV}]}}', "'problems': is in the header"),
    ],
    ids=["longer than a line may be", "after a header", "indented", "inside the header"],
)
def test_other_json_is_not_taken_for_a_workload(text, complaint, path):
    path.write_text(text)
    with pytest.raises(mp.FileError, match=complaint):
        workload.read(path)


def test_bytes_that_are_not_text_are_found_by_their_line(path):
    path.write_bytes(f"{CONV}\n".encode() * 500 + b'{"op": "\xe9"}')
    with pytest.raises(mp.FileError, match="line 501: this is not UTF-8"):
        workload.read(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_very_many_short_lines_are_refused_in_little_memory(path):
    code = f"""
        import resource, warnings
        from pathlib import Path
        from megapick import cli, workload

        def leave_room(size):
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + size, resource.RLIM_INFINITY))

        path, sys.stderr = Path({str(path)!r}), sys.stdout
        path.write_bytes('{{"\U0001f600": 0}}\\n'.encode() + b"{{}}\\n" * (40 << 20))
        warnings.showwarning = lambda message, *_: print(message)
        leave_room(300 << 20)
        for arguments in (["tune"], ["cache", "import"]):
            with contextlib.suppress(SystemExit):
                cli.main([*arguments, str(path)])
        with mp.options(record=path):
            mp.mm(torch.ones(2, 2), torch.ones(2, 2))
        with path.open("w") as file:
            file.writelines(f"{{number:1000}}x\\n".replace(" ", "0") for number in range(50_000))
        leave_room(10 << 20)
        try:
            workload.read(path)
        except mp.FileError as error:
            print(error)
    """
    prelude = "import contextlib, sys, torch, megapick as mp\n"
    *refusals, last = run_python(code, prelude=prelude).splitlines()
    assert ["more lines than the limit of 1,048,576" in line for line in refusals] == [True] * 3
    assert "not enough memory to read" in last


def test_a_plan_is_held_as_text_and_not_as_objects(plan):
    header, line = plan.read_text().splitlines()
    rows = (line.replace("conv2d ", f"conv2d {number} ") for number in range(300))
    plan.write_text("\n".join([header, *rows, line, line]))
    tracemalloc.start()
    try:
        entries = plans.read(plan)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len({key.title for key, _ in entries}) == len(entries) == 301
    assert held < 2 * plan.stat().st_size


@pytest.mark.parametrize("field", ["problem", "fingerprint"])
def test_a_description_that_would_swell_in_the_store_is_refused(field, plan, run):
    data = json.loads(plan.read_text().splitlines()[1])
    data[field] |= dict.fromkeys(map(str, range(10_000)), "")
    plan.write_text(json.dumps(data))
    assert f"field '{field}': longer than the limit of 64 KiB" in run("cache", "import", plan)[2]


def test_a_plan_for_many_machines_does_not_flood(plan, run):
    line = plan.read_text().splitlines()[1]
    plan.write_text("\n".join(line.replace(str(torch.__version__), str(n)) for n in range(30)))
    _, out, err = run("cache", "import", plan, "--json")
    assert (json.loads(out)["for_other_machines"], err.count("\n")) == (30, 11)
