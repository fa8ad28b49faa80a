"""The `megapick` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import megapick
from megapick.cli import cache, doctor, explain, report, run, tune
from megapick.cli.common import BAD_INPUT, FAILED, INTERRUPTED, Failure, tell
from megapick.errors import DeviceLostError, FileError, SettingError, summarise


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{message} (see `{self.prog} --help`)", BAD_INPUT)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _Parser(
        prog="megapick", description="Run convolutions and products by the fastest algorithm."
    )
    parser.add_argument("--version", action="version", version=f"megapick {megapick.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")
    for module in (run, tune, cache, report, explain, doctor):
        module.add_to(commands)
    parsed = parser.parse_args(arguments)
    if parsed.name == "run":
        parsed.command(parsed)  # the program's errors are its own
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(
                f"warning: {str(message).removeprefix('megapick: ')}"
            )
            if parsed.cache_dir is not None:
                megapick.configure(cache_dir=parsed.cache_dir)
            parsed.command(parsed)
            sys.stdout.flush()
    except (FileError, SettingError) as error:
        _fail(str(error), BAD_INPUT)
    except (Failure, DeviceLostError) as error:
        _fail(str(error), FAILED)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        tell("interrupted; what was finished is stored, and the same command resumes")
        sys.exit(INTERRUPTED)
    except Exception as error:
        _fail(summarise(error), FAILED)


def _fail(message: str, code: int) -> NoReturn:
    tell(f"error: {message}")
    sys.exit(code)
