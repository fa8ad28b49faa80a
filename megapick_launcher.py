"""The `megapick` command. It stands outside the package, whose import takes seconds for torch's."""

import importlib.util
import runpy
from pathlib import Path


def main() -> None:
    package = importlib.util.find_spec("megapick")
    assert package is not None
    grammar = Path(str(package.origin)).with_name("cli") / "grammar.py"
    runpy.run_path(str(grammar))["parse"]()  # which exits after any `--help`

    from megapick import cli

    cli.main()
