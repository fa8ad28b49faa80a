"""Appending the problems that a run meets to a workload."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megapick import workload
from megapick.core import state
from megapick.core.device import BackendFlags
from megapick.core.problem import AttentionParams, Geometry, NormParams, Problem, TensorSpec
from megapick.errors import reraise_if_fatal, summarise, warn_once
from megapick.store import lines
from megapick.workload.operands import ATTENTION_OPERANDS


@dataclass
class Seen:
    """A file as far as it has been read. Other processes may be appending too."""

    offset: int = 0
    lines: set[int] = field(default_factory=set)


RECORDINGS = state.Slot(dict[Path, Seen])


def record(problem: Problem, path: Path, frozen_weights: bool) -> None:
    try:
        _append(json.dumps(describe(problem, frozen_weights)).encode(), path)
    except (OSError, ValueError) as error:
        reraise_if_fatal(error)
        warn_once(("record", path), f"cannot record to {path}: {summarise(error)}")


def _append(line: bytes, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if path not in state.process[RECORDINGS] or size < state.process[RECORDINGS][path].offset:
            state.process[RECORDINGS][path] = Seen()
        seen = state.process[RECORDINGS][path]
        file.seek(0)
        start = file.read(min(size, 4096))
        if (
            start.strip() and not start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
        ) or b"\0" in start:
            raise ValueError("it is not a workload: one JSON object to a line, in UTF-8")
        file.seek(seen.offset)
        news = file.read(min(size - seen.offset, lines.LARGEST_FILE))
        if len(seen.lines) + max(news.count(b"\n"), news.count(b"\r")) > lines.MOST_LINES:
            raise ValueError(f"it has more lines than the limit of {lines.MOST_LINES:,}")
        seen.lines.update(map(hash, news.splitlines()))
        seen.offset += news.rfind(b"\n") + 1
        if hash(line) not in seen.lines:
            header = lines.header(workload.KIND, workload.FORMAT_VERSION).encode() + b"\n"
            before = header if not size else b"\n" if news and not news.endswith(b"\n") else b""
            # In one write, so that the lines of several processes do not mix.
            if file.write(before + line + b"\n") < len(before + line):
                file.truncate(size)
                raise OSError("the disk is full")


def describe(problem: Problem, frozen_weights: bool = True) -> dict[str, Any]:
    """The problem as a line of a workload, without what goes without saying."""
    data: dict[str, Any] = {"op": problem.label}
    is_last = problem.is_conv and problem.output.has_channels_last_strides

    def tensor(spec: TensorSpec) -> Any:
        usual = TensorSpec.dense(spec.shape, is_last and len(spec.shape) > 2)
        return spec.shape if spec == usual else spec._asdict()

    names: tuple[str, ...] = ("input", "weight", "bias", "residual")
    if problem.is_gradient:
        names = ("grad_output", "input", "weight")
    elif problem.is_attention:
        names = ATTENTION_OPERANDS
    elif problem.is_norm:
        names = ("input",)
    data |= {
        name: tensor(spec) for name, spec in zip(names, problem.operands, strict=False) if spec
    }
    if problem.scaling:
        del data["bias"]
        data["scale"] = True
    if problem.precision:
        data.pop("bias", None)  # the scales, whose length follows from the rest
        data["precision"] = problem.precision
    if isinstance(problem.params, Geometry):
        plain = Geometry.plain(len(problem.params.stride))
        data |= _unlike(problem.params, plain._replace(transposed=problem.params.transposed))
    elif isinstance(problem.params, AttentionParams | NormParams):
        data |= _unlike(problem.params, type(problem.params)())
    data |= {"layout": "channels_last"} if is_last else {}
    data |= {"activation": problem.activation} if problem.activation else {}
    data |= {"dtype": str(problem.dtype).removeprefix("torch."), "device": problem.device.kind}
    is_up_to_the_setting = problem.weights == "hashed" and not frozen_weights
    data |= {"weights": "constant" if is_up_to_the_setting else problem.weights}
    data |= {"threads": problem.flags.threads} if problem.flags.threads else {}
    return data | {"switches": _unlike(problem.flags._replace(threads=0), BackendFlags())}


def _unlike(values: Any, usual: Any) -> dict[str, Any]:
    return {
        name: value for name, value in values._asdict().items() if value != getattr(usual, name)
    }
