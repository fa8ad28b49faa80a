"""What `explain` and `stats` return."""

import re
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from megapick.core.algorithm import TORCH
from megapick.core.problem import Problem
from megapick.core.trial import LOSES_NANS, Trial
from megapick.errors import printable

_BAR, _KEY_OF_BARS = 24, "█ after, ░ saved"
ENOUGH_HELD_OUT = 4  # calls, for an error to be told
_WIDEST_COLUMN, _LONGEST_CELL = 120, 300  # a cell may be from a file


@dataclass(frozen=True)
class Stats:
    """What `stats` returns. Sub-problems count as part of their problem."""

    cached_choices: int  # entries in the algorithm cache now; the rest count since the start
    problems_profiled: int
    store_hits: int
    tuning_seconds: float


@dataclass(frozen=True, repr=False)
class Report:
    """What runs for one problem, and why. It prints as a table of the candidates.

    `chosen` names the algorithm, and `trials` has a `Trial` for each candidate. `problem` is None
    if the call goes to torch untouched, and `why` then gives the reason.
    """

    problem: Problem | None  # None for a call that goes to torch untouched
    chosen: str
    why: str
    trials: tuple[Trial, ...] = ()

    @property
    def seconds(self) -> float | None:
        return next((trial.seconds for trial in self.trials if trial.name == self.chosen), None)

    @property
    def torch_seconds(self) -> float | None:
        return next((trial.seconds for trial in self.trials if trial.is_torch), None)

    @property
    def seconds_without_nans(self) -> float | None:
        """The time under ``keep_nans=False``, if that is shorter."""
        times = [trial.seconds for trial in self.trials if trial.reason == LOSES_NANS]
        best = min(filter(None, times), default=None)
        return best if best and self.seconds and best < self.seconds else None

    def __repr__(self) -> str:
        heading = f"{self.problem or 'not covered'}\nchosen: {printable(self.chosen)} ({self.why})"
        if not self.trials:
            return heading
        rows = [
            (
                ("* " if trial.name == self.chosen else "  ") + trial.name,
                trial.status,
                format_seconds(trial.seconds),
                format_gain(self.torch_seconds, trial.seconds),
                "" if trial.error is None else f"{trial.error:.0e}",
                format_bytes(trial.workspace_bytes),
                trial.reason,
            )
            for trial in self.trials
        ]
        header = ("  algorithm", "status", "time", "vs torch", "error", "workspace", "reason")
        return "\n".join([heading, format_table(header, rows, "<<>>>><"), *_cost_of_nans([self])])


@dataclass(frozen=True, repr=False)
class ModelReport:
    """One report for each distinct problem that a model met, with how often it met it."""

    reports: tuple[Report, ...]
    calls: tuple[int, ...]

    def __repr__(self) -> str:
        rows = [
            (
                str(report.problem),
                str(calls),
                report.chosen,
                format_seconds(report.torch_seconds),
                format_seconds(report.seconds),
                format_gain(report.torch_seconds, report.seconds),
            )
            for report, calls in zip(self.reports, self.calls, strict=True)
        ]
        header = ("problem", "calls", "chosen", "torch", "time", "gain")
        return format_table(header, rows, align="<><>>>")


@dataclass(frozen=True)
class LayerReport:
    """One layer of a model or, with its name in brackets, all its operators of another kind."""

    name: str
    chosen: str
    seconds_before: float | None = None  # of the operators that it stands for
    seconds: float | None = None
    report: Report | None = None  # a layer's candidates

    @property
    def precision(self) -> str | None:
        """What it multiplies in: one that `optimize` takes, or else its dtype's name."""
        if not (self.report and (problem := self.report.problem)):
            return None
        is_rounded = problem.is_narrow or self.chosen.startswith("c_attention_rounding")
        return (is_rounded and problem.precision) or str(problem.dtype).removeprefix("torch.")


@dataclass(frozen=True, repr=False)
class PrecisionReport:
    """What `precision=` led to, and the error of the worst output against the plain model's.

    `rms_error` is a share of that output's RMS, and `largest_error` of its largest value. Both are
    from the `held_out_calls`, which the choice did not use; with none, from the calibration.
    """

    asked: str
    layers: dict[str, int]  # how many have each precision, or are "wide"
    sensitive: int  # how many of them are wider than their fastest, for the error's sake
    rms_error: float
    largest_error: float
    calibration_calls: int
    held_out_calls: int
    graphs: int  # that were calibrated apart, such as an encoder and a decoder

    def __repr__(self) -> str:
        layers = ", ".join(f"{count} {name}" for name, count in self.layers.items()) or "none"
        layers += f" ({self.sensitive} widened for the error)" if self.sensitive else ""
        error = f"{self.rms_error:.2%} RMS, at most {self.largest_error:.2%} of the largest value"
        error += f", in the worst of {self.graphs} graphs" if self.graphs > 1 else ""
        calls = f"chosen on {_calls(self.calibration_calls)}, "
        if self.held_out_calls:
            calls += f"measured on {self.held_out_calls} more"
        else:
            calls += "and measured on the same"
        calls += "; too few to be sure" if self.held_out_calls < ENOUGH_HELD_OUT else ""
        return f"precision {self.asked}, layers: {layers}\nerror: {error} ({calls})"


def _calls(count: int) -> str:
    return f"{count} call" + "s" * (count != 1)


@dataclass(frozen=True)
class TraceReport:
    """One way in which an optimized model has answered calls: a trace's program, or a fallback."""

    title: str
    chosen: str  # as in a `GraphReport`
    why: str  # it was traced, or no program served
    calls: int


@dataclass(frozen=True, repr=False)
class GraphReport:
    """What `optimize` made of a model. It prints as a table of its `layers`.

    `chosen` is "optimized", "plain" if the model itself runs, or "operators" if they are tuned one
    by one. `seconds_before` and `seconds` are the whole model's, if it was timed. `traces` says
    how the calls so far were answered, and `precision` what narrower arithmetic has cost.
    """

    title: str
    chosen: str  # "optimized", "plain", or "operators" if they are tuned one by one
    why: str
    seconds_before: float | None = None
    seconds: float | None = None
    layers: tuple[LayerReport, ...] = ()
    traces: tuple[TraceReport, ...] = ()
    precision: PrecisionReport | None = None

    @property
    def calls(self) -> int:
        """How many calls its programs have served."""
        return sum(trace.calls for trace in self.traces if trace.chosen == "optimized")

    def __repr__(self) -> str:
        lines = [self.title, f"chosen: {self.chosen} ({self.why})"]
        if self.seconds:
            before, after = map(format_seconds, (self.seconds_before, self.seconds))
            gain = format_gain(self.seconds_before, self.seconds)
            lines.append(f"plain {before}, optimized {after}: {gain}")
        if self.precision:
            lines.append(repr(self.precision))
        for one in self.traces:
            calls = _calls(one.calls)
            lines.append(printable(f"{calls} {_HOW_SERVED[one.chosen]}: {one.title} ({one.why})"))
        if self.layers:
            lines.append(_table_of_layers(self.layers, is_timed=bool(self.seconds)))
            lines += _cost_of_nans([row.report for row in self.layers if row.report])
            lines.append(_still_torchs(self.layers))
        width = shutil.get_terminal_size((_WIDEST_COLUMN, 0)).columns
        return "\n".join(
            textwrap.fill(line, width, subsequent_indent="  ")
            for line in "\n".join(lines).splitlines()
        )


_HOW_SERVED = {"optimized": "by a program", "plain": "by torch", "operators": "by operators"}


def _table_of_layers(layers: Sequence[LayerReport], is_timed: bool) -> str:
    """The layers of repeated blocks share a row, with the sum of their times."""
    is_narrow = any(
        one.report and one.report.problem and one.report.problem.precision for one in layers
    )
    groups: dict[tuple[str, ...], list[LayerReport]] = {}
    for one in layers:
        computes = _outline(one.report.problem) if one.report and one.report.problem else ""
        name = re.sub(r"\b\d+\b", "*", one.name)
        key = (name, computes, *[one.precision or ""] * is_narrow, one.chosen.partition(":")[0])
        groups.setdefault(key, []).append(one)
    header, rows, times = ["layer", "computes", *["precision"] * is_narrow, "chosen"], [], []
    for (_, *words), group in groups.items():
        pieces = zip(*(one.name.split(".") for one in group), strict=True)
        name = ".".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)
        pair = sum(r.seconds_before or 0 for r in group), sum(r.seconds or 0 for r in group)
        words += [format_seconds(seconds or None) for seconds in pair] * is_timed
        rows.append([f"{name} ({len(group)}x)" if group[1:] else name, *words])
        times.append(pair)
    header += ["before", "after"] * is_timed
    widths = [max(map(len, column)) + 2 for column in zip(header, *rows, strict=True)]
    room = shutil.get_terminal_size((_WIDEST_COLUMN, 0)).columns - sum(widths[1:])
    for_names = min(widths[0], _BAR)
    if room < for_names + is_timed * len(_KEY_OF_BARS):  # what a layer computes goes first
        room += widths[1]
        for row in header, *rows:
            del row[1]
    align = "<" * (len(header) - 2 * is_timed) + ">>" * is_timed
    if is_timed and room - for_names >= len(_KEY_OF_BARS):
        bar = min(_BAR, max(len(_KEY_OF_BARS), room - widths[0]))
        scale, room, align = bar / (max(map(max, times)) or 1), room - bar, align + "<"
        header.append(_KEY_OF_BARS)
        for row, (before, after) in zip(rows, times, strict=True):
            row.append(("█" * round(after * scale)).ljust(round(before * scale), "░"))
    longest = max(room - 2, len(header[0]))
    for row in rows:  # the end of a name tells most
        row[0] = row[0] if len(row[0]) <= longest else "…" + row[0][1 - longest :]
    return format_table(header, rows, align)


def _still_torchs(layers: Sequence[LayerReport]) -> str:
    theirs = [row for row in layers if TORCH in row.chosen.split()]
    names = [row.name.strip("()") for row in theirs if not row.report]
    if count := len(theirs) - len(names):
        names.insert(0, f"{count} layer" + "s" * (count > 1))
    seconds = sum(row.seconds or 0 for row in theirs if row.chosen == TORCH)
    listed = printable(", ".join(dict.fromkeys(names))) or "nothing"
    return f"still torch's: {listed}" + (f" ({format_seconds(seconds)})" if seconds else "")


def _cost_of_nans(reports: Sequence[Report]) -> list[str]:
    saved = sum(
        r.seconds - r.seconds_without_nans for r in reports if r.seconds and r.seconds_without_nans
    )
    return [f"keep_nans=False would save {format_seconds(saved)}"] if saved else []


def _outline(problem: Problem) -> str:
    words = [problem.label, "x".join(map(str, problem.weight.shape))]
    words += ["last"] * problem.output.has_channels_last_strides
    words += [f"+{name}" for name in (problem.residual and "add", problem.activation) if name]
    return " ".join(words)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    rows = [list(map(_cell, row)) for row in rows]
    columns = zip(header, *rows, strict=True)
    widths = [max(len(cell) for cell in cells if len(cell) <= _WIDEST_COLUMN) for cells in columns]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        ).rstrip()
        for row in (header, *rows)
    )


def _cell(text: str) -> str:
    text = printable(text[: _LONGEST_CELL + 1])
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def format_gain(before: float | None, after: float | None) -> str:
    return f"{before / after:.2f}x" if before and after else ""


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
