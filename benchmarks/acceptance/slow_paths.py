"""Calls from public bug reports against torch on a GPU, and those of a file that you give."""

from functools import partial
from typing import Any

import reported as reported_cases
import torch

import megapick as mp

from acceptance.common import Row, Rows, Run, Skip


def _case(name: str, op: str, dtype: str, input: list[int], weight: list[int], **more: Any) -> Row:
    """In the format of benchmarks/reported.py."""
    case = {"name": name, "op": op, "dtype": dtype, "input": input, "weight": weight}
    return case | {"pass": "forward", "kind": "slow"} | more


# From the trackers of PyTorch and Transformers. The patch embedding's report gives no batch size.
SLOW_PATHS = [
    _case(
        "a long transposed convolution",
        "conv_transpose1d",
        "float32",
        [1, 64, 40000],
        [64, 32, 4],
        stride=2,
        padding=1,
    ),
    _case(
        "a patch embedding",
        "conv3d",
        "bfloat16",
        [4096, 3, 2, 16, 16],
        [1024, 3, 2, 16, 16],
        stride=[2, 16, 16],
    ),
    _case(
        "grouped, channels last",
        "conv2d",
        "float16",
        [100, 2048, 14, 14],
        [2048, 64, 3, 3],
        stride=2,
        padding=1,
        groups=32,
        memory_format="channels_last",
        **{"pass": "backward"},
    ),
    _case(
        "deterministic dilation",
        "conv2d",
        "float32",
        [32, 64, 32, 32],
        [64, 64, 3, 3],
        padding=2,
        dilation=2,
        deterministic=True,
    ),
    _case(
        "an odd number of rows",
        "matmul",
        "bfloat16",
        [15, 100000],
        [100000, 100],
        input_strides=[1, 15],
    ),
    _case("a 3-d convolution", "conv3d", "bfloat16", [8, 384, 3, 34, 34], [384, 384, 3, 3, 3]),
    _case("a large filter", "conv2d", "float32", [75, 1, 572, 572], [1, 1, 51, 51]),
    _case(
        "a batch of over 2^31 elements",
        "conv2d",
        "bfloat16",
        [64, 128, 513, 513],
        [128, 128, 3, 3],
        stride=2,
    ),
    _case(
        "wrong values on a large volume",
        "conv3d",
        "bfloat16",
        [1, 16, 124, 1282, 722],
        [16, 16, 1, 3, 3],
        kind="wrong",
    ),
]


def _row(run: Run, target: str | None, case: Row) -> Row:
    torch.cuda.empty_cache()
    # A fault that was reported must not hide behind TF32's rounding.
    is_slow = case["kind"] == "slow"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_slow
    torch.backends.cudnn.deterministic = case.get("deterministic", False)
    row = {"case": case.get("name") or f"{case['op']} {case['input']}"}
    try:
        row |= reported_cases.measure(case | {"device": run.device})
    except (Exception, SystemExit) as error:
        run.synchronize()  # raises if the context is ruined, and so the part starts anew
        return row | {"ok": False, "error": repr(error)[:300]}
    if "default" in row:
        row |= {"group": f"{case['kind']}, over torch", "speed-ups": {"megapick": row["default"]}}
    return row | {"target": target if is_slow else None}


def slow_paths(run: Run) -> Rows:
    """With the brief search that a first call gets."""
    mp.set_execution_strategy("PROFILE")
    return run.steps(
        partial(_row, run, "slow_paths"), zip(SLOW_PATHS if run.on_gpu else SLOW_PATHS[:1])
    )


def reported(run: Run) -> Rows:
    if run.cases is None:
        raise Skip("no --cases file was given")
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=1.5 if run.on_gpu else 0.1)
    return run.steps(partial(_row, run, None), zip(reported_cases.load(run.cases, run.device)))
