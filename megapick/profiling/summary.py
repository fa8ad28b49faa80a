"""What `profile` gives, and its table."""

import shutil
import textwrap
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from megapick.report import format_gain, format_seconds, format_table

_BAR, _MOST_ROWS, _MOST_REASONS = 16, 10, 3
_NARROWEST_TEXT = 12


@dataclass(frozen=True)
class CallReport:
    """All the calls of one problem, or of one optimized model."""

    problem: str
    layers: list[str]
    calls: int
    chosen: str
    seconds: float
    torch_seconds: float | None  # that torch would have taken, if the two were compared
    why_torch: str | None  # None unless torch ran it


@dataclass(frozen=True)
class Advice:
    change: str
    text: str
    seconds: float  # that it could save at most


@dataclass(repr=False)
class RunReport:
    """What `profile` found. It prints as a table, and `as_data` gives the same for JSON.

    `seconds` is the wall time, divided into `tuned_seconds`, `untuned_seconds` (in operators that
    torch ran), `tuning_seconds` and `other_seconds`. `operators` lists the calls, heaviest first.
    """

    seconds: float = 0.0
    tuning_seconds: float = 0.0
    operators: list[CallReport] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)

    @property
    def tuned_seconds(self) -> float:
        return sum(row.seconds for row in self.operators if not row.why_torch)

    @property
    def untuned_seconds(self) -> float:
        return sum(row.seconds for row in self.operators if row.why_torch)

    @property
    def other_seconds(self) -> float:
        known = self.tuned_seconds + self.untuned_seconds + self.tuning_seconds
        return max(0.0, self.seconds - known)  # threads can overlap

    @property
    def saved_seconds(self) -> float:
        return sum(row.torch_seconds - row.seconds for row in self.operators if row.torch_seconds)

    @property
    def payback_seconds(self) -> float | None:
        """Of such work, after which the savings equal the tuning. None if nothing is saved."""
        if self.saved_seconds <= 0:
            return None
        return self.tuning_seconds * (self.seconds - self.tuning_seconds) / self.saved_seconds

    def as_data(self) -> dict[str, Any]:
        names = ("tuned", "untuned", "other", "saved", "payback")
        return {f"{n}_seconds": getattr(self, f"{n}_seconds") for n in names} | asdict(self)

    def __repr__(self) -> str:
        if not self.seconds:
            return "the profile is still running"
        width = shutil.get_terminal_size((120, 0)).columns
        notes = [self._verdict(), *self._reasons()]
        notes += [f"up to {format_seconds(one.seconds)} more: {one.text}" for one in self.advice]
        wrapped = (textwrap.fill(note, width, subsequent_indent="  ") for note in notes)
        return "\n".join([self._table(width), "", *wrapped])

    def _table(self, width: int) -> str:
        def times(seconds: float, torchs: float | None = None) -> list[str]:
            bar = ("█" * round(_BAR * seconds / self.seconds))[:_BAR]
            saved = min(_BAR, round(_BAR * (torchs or 0) / self.seconds))
            cells = format_seconds(seconds), format_seconds(torchs), format_gain(torchs, seconds)
            return [*cells, bar.ljust(saved, "░")]

        def part(title: str, seconds: float, torchs: float | None = None) -> list[str]:
            return [title, "", "", "", *times(seconds, torchs)]

        def call(row: CallReport) -> list[str]:
            chosen = row.chosen.replace(":any_size", "")
            cells = times(row.seconds, None if row.why_torch else row.torch_seconds)
            return [f"  {row.problem}", _names(row.layers), str(row.calls), chosen, *cells]

        def heaviest(is_torchs: bool) -> list[list[str]]:
            return [call(r) for r in self.operators[:_MOST_ROWS] if bool(r.why_torch) == is_torchs]

        tuned = self.tuned_seconds
        header = ["", "layers", "calls", "algorithm", "time", "torch", "gain", "█ spent ░ saved"]
        rows = [
            part("tuned operators", tuned, tuned + self.saved_seconds or None),
            *heaviest(False),
            part("operators left to torch", self.untuned_seconds),
            *heaviest(True),
            part("tuning", self.tuning_seconds),
            part("everything else", self.other_seconds),
            part("wall time", self.seconds),
        ]
        widths = [max(map(len, column)) + 2 for column in zip(header, *rows, strict=True)]
        room = width - sum(widths[2:]) - 2
        for_layers = max(len(header[1]), min(widths[1] - 2, max(room // 3, room - widths[0])))
        for_problems = max(_NARROWEST_TEXT, room - for_layers)
        for row in rows:  # a problem's start tells most, and a name's end
            row[0] = row[0] if len(row[0]) <= for_problems else row[0][: for_problems - 1] + "…"
            row[1] = row[1] if len(row[1]) <= for_layers else "…" + row[1][1 - for_layers :]
        return format_table(header, rows, "<<><>>><")

    def _verdict(self) -> str:
        saved, tuning, payback = self.saved_seconds, self.tuning_seconds, self.payback_seconds
        unknown = sum(row.seconds for row in self.operators if row.torch_seconds is None)
        text = f"{'saved' if saved >= 0 else 'lost'} {format_seconds(abs(saved))} against torch"
        if unknown:
            text += f", apart from {format_seconds(unknown)} of calls that were not compared"
        if not tuning:
            return text
        if payback is None:
            return f"{text}; the tuning does not pay back"
        verb = "has paid" if saved >= tuning else "pays"
        return f"{text}; the tuning {verb} back after {format_seconds(payback)} of such work"

    def _reasons(self) -> list[str]:
        seconds = defaultdict[str, float](float)
        for row in self.operators:
            if row.why_torch:
                seconds[row.why_torch] += row.seconds
        heaviest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MOST_REASONS]
        return [f"left to torch for {format_seconds(seconds[why])}: {why}" for why in heaviest]


def _names(layers: list[str]) -> str:
    return f"{layers[0]} +{len(layers) - 1}" if layers[1:] else "".join(layers)
