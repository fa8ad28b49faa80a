"""`megapick explain`: every candidate for one problem, given by flags."""

import argparse
import os
import re
from typing import Any

from megapick import offline, strategy, workload
from megapick.cli.common import add_command, parse_strategy, show
from megapick.core import state
from megapick.core.operators import epilogue
from megapick.errors import FileError
from megapick.report import Report
from megapick.selection import selector
from megapick.store.fields import FieldError
from megapick.strategy import Strategy

_SIZES = ("input", "weight", "stride", "padding", "dilation", "output_padding")
_FIELDS = (*_SIZES, "op", "groups", "bias", "activation", "layout", "dtype", "device", "threads")


def add_to(commands: Any) -> None:
    parser = add_command(
        commands, "explain", _explain, "tune one problem and show all its candidates"
    )
    parser.epilog = (
        "example: megapick explain conv2d --input 1,64,56,56 --weight 64,64,3,3 --padding 1"
    )
    parser.add_argument(
        "op", help="conv2d, conv_transpose1d, conv3d_input_grad, linear, matmul ..."
    )
    for name in _SIZES:
        flag, is_shape = "--" + name.replace("_", "-"), name in _SIZES[:2]
        parser.add_argument(flag, type=_sizes, required=is_shape, metavar="N,N,...")
    parser.add_argument("--groups", type=int)
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--activation", help=", ".join(epilogue.ACTIVATIONS))
    parser.add_argument("--layout", help="contiguous (default) or channels_last")
    parser.add_argument("--dtype", help="default: float32")
    parser.add_argument("--device", help="cpu (default) or cuda")
    parser.add_argument("--threads", type=int, help="default: torch's")
    parser.add_argument(
        "--strategy", type=parse_strategy, help=f"default: ${strategy.VARIABLE}, or else PROFILE"
    )


def _sizes(text: str) -> list[int]:
    if not re.fullmatch(r"\d+([x,]\d+)*", text := text.lower().replace(" ", "").strip("[]()")):
        raise argparse.ArgumentTypeError(f"expected sizes such as 1,64,56,56, not {text!r}")
    return [int(size) for size in re.split("[x,]", text)]


def _explain(parsed: argparse.Namespace) -> None:
    try:
        job = workload.parse({n: v for n in _FIELDS if (v := getattr(parsed, n)) is not None})
    except FieldError as error:
        name = error.field.partition(".")[0].replace("_", "-")
        complaint = (
            "does not apply to this operator"
            if "is unknown" in error.complaint
            else error.complaint
        )
        raise FileError(f"{'--' * (name != 'op')}{name}: {complaint}") from None
    if parsed.strategy or not os.environ.get(strategy.VARIABLE, "").strip():
        state.set_strategy(parsed.strategy or Strategy.PROFILE)
    epoch = state.current
    with offline.instantiated(job) as problem:
        if Strategy.PROFILE in epoch.strategy and epoch.settings.on_miss == "tune":
            reproducible = selector.wants_reproducible(epoch, problem.device)
            selector.check_names(epoch.limits(reproducible))
            report = offline.tune(problem, [epoch.limits(reproducible)]).report
        else:
            report = selector.select(problem, epoch).report
    show(parsed, as_data(report), repr(report))


def as_data(report: Report) -> dict[str, Any]:
    fields = ("name", "status", "seconds", "error", "workspace_bytes", "reason")
    return {
        "problem": str(report.problem),
        "chosen": report.chosen,
        "why": report.why,
        "trials": [{name: getattr(trial, name) for name in fields} for trial in report.trials],
    }
