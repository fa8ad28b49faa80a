"""The command's arguments. The launcher reads this file alone, so it imports no torch."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
SIZES = ("input", "weight", "stride", "padding", "dilation", "output_padding")

_USUAL_STRATEGY = "default: $MEGENGINE_EXECUTION_STRATEGY, or else PROFILE"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from megapick.cli.common import tell

        tell(f"error: {message} (see `{self.prog} --help`)")
        sys.exit(BAD_INPUT)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        import megapick

        print(f"megapick {megapick.__version__}")
        parser.exit()


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """The result's `command` names a module of this package and its function."""
    parser = _Parser(
        prog="megapick", description="Run convolutions and products by the fastest algorithm."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")
    _add_program(commands, "run", "run a Python program with its convolutions and products tuned")
    profile = _add_program(
        commands, "profile", "run it, and show what that gained and what is left"
    )
    profile.add_argument(
        "--json", action="store_true", help="print JSON as the last line of stdout"
    )
    _add_tune(commands)
    _add_cache(commands)
    _add(commands, "report.report", "show what was chosen for each problem, why, and the gain")
    _add_explain(commands)
    _add(commands, "doctor.doctor", "check the devices, the libraries, the compiler and the store")
    return parser.parse_args(arguments)


def _add(commands: Any, command: str, help: str) -> argparse.ArgumentParser:
    name = command.partition(".")[2].rstrip("_")
    parser = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument(
        "--cache-dir", metavar="FOLDER", help="default: $MEGAPICK_CACHE_DIR, or your cache folder"
    )
    parser.set_defaults(command=command)
    return parser


def _add_program(commands: Any, name: str, help: str) -> argparse.ArgumentParser:
    usage = f"megapick {name} [option ...] (script.py | -m module) [argument ...]"
    parser = commands.add_parser(name, help=help, usage=usage, allow_abbrev=False)
    parser.add_argument(
        "--strategy", type=_strategy, help=f"such as PROFILE_REPRODUCIBLE ({_USUAL_STRATEGY})"
    )
    parser.add_argument(
        "--optimize", action="store_true", help="also optimize models as a whole, once that pays"
    )
    parser.add_argument(
        "--precision",
        choices=("bfloat16", "int8_weights", "int8"),
        help="the narrowest arithmetic for those models",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what to run, and its arguments")
    parser.set_defaults(command=f"run.{name}", refuse=parser.error)
    return parser


def _add_tune(commands: Any) -> None:
    parser = _add(commands, "tune.tune", "tune a workload's problems and store the results")
    parser.add_argument("workload", type=Path, help="as written by `record`, or by hand")
    parser.add_argument("--threads", type=int, help="default: as recorded, or else torch's")
    parser.add_argument("--time-budget", metavar="SECONDS", help="for each problem")
    parser.add_argument(
        "--again", action="store_true", help="measure afresh, and replace the stored results"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="under torchrun, the longest wait for another rank (default: 300)",
    )


def _add_cache(commands: Any) -> None:
    parser = commands.add_parser("cache", help="list, clear, export or import the stored results")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    _add(actions, "cache.list_", "list the stored problems")
    _add(actions, "cache.path", "print the folder of the store")
    _add(actions, "cache.clear", "delete the stored results and the compiled kernels")
    exporting = _add(actions, "cache.export", "write the stored results to a plan")
    importing = _add(actions, "cache.import_", "merge a plan into the store")
    for action in exporting, importing:
        action.add_argument("file", type=Path)


def _add_explain(commands: Any) -> None:
    parser = _add(commands, "explain.explain", "tune one problem and show all its candidates")
    parser.epilog = (
        "example: megapick explain conv2d --input 1,64,56,56 --weight 64,64,3,3 --padding 1"
    )
    parser.add_argument(
        "op", help="conv2d, conv_transpose1d, conv3d_input_grad, linear, matmul ..."
    )
    for name in SIZES:
        flag, is_shape = "--" + name.replace("_", "-"), name in SIZES[:2]
        parser.add_argument(flag, type=_sizes, required=is_shape, metavar="N,N,...")
    parser.add_argument("--groups", type=int)
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--activation", help="relu, gelu, silu ...")
    parser.add_argument("--layout", help="contiguous (default) or channels_last")
    parser.add_argument("--dtype", help="default: float32")
    parser.add_argument("--device", help="cpu (default) or cuda")
    parser.add_argument("--threads", type=int, help="default: torch's")
    parser.add_argument("--strategy", type=_strategy, help=_USUAL_STRATEGY)


def _sizes(text: str) -> list[int]:
    if not re.fullmatch(r"\d+([x,]\d+)*", text := text.lower().replace(" ", "").strip("[]()")):
        raise argparse.ArgumentTypeError(f"expected sizes such as 1,64,56,56, not {text!r}")
    return [int(size) for size in re.split("[x,]", text)]


def _strategy(text: str) -> object:
    from megapick.strategy import parse_strategy

    try:
        return parse_strategy(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
