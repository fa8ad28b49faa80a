"""The `megapick` command."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import megapick
from megapick.cli import grammar
from megapick.cli.common import Failure, tell
from megapick.cli.grammar import BAD_INPUT, FAILED, INTERRUPTED
from megapick.errors import DeviceLostError, FileError, SettingError, summarise


def main(arguments: Sequence[str] | None = None) -> None:
    parsed = grammar.parse(arguments)
    module, function = parsed.command.split(".")
    command = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    if module == "run":
        command(parsed)  # the program's errors are its own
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
            command(parsed)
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
