"""The speed that the GPU back end aims for, and how the measured rows stand against it."""

import statistics
from typing import Any

# For the rows that name it: the geometric mean of megapick's speed-up over their first contender.
TARGETS = {"slow_paths": 10.0, "convolutions": 1.1, "products": 1.05}
FLOOR = 0.97  # for every row, except where an algorithm is forced


def verdicts(rows: list[dict[str, Any]]) -> list[str]:
    gains = [
        (gain, row)
        for row in rows
        for who, gain in row.get("speed-ups", {}).items()
        if who.startswith("megapick") and not row.get("forced")
    ]
    lines = []
    for name, wanted in TARGETS.items():
        if own := [gain for gain, row in gains if row.get("target") == name]:
            mean = statistics.geometric_mean(own)
            lines.append(f"{name}, {wanted}x: {_verdict(mean, wanted)} on {len(own)} rows")
        else:
            lines.append(f"{name}, {wanted}x: not measured")
    if not gains:
        return [*lines, f"nothing under {FLOOR}x: not measured"]
    # Where plain torch is a second contender, and quicker than the first, the floor is set by it.
    floors = [(gain / max(1, row["speed-ups"].get("torch", 1)), row) for gain, row in gains]
    worst, row = min(floors, key=lambda pair: pair[0])
    where = f"{row.get('problem') or row.get('model') or 'a step'} ({row['group']})"
    return [*lines, f"nothing under {FLOOR}x: {_verdict(worst, FLOOR)} on {where}"]


def _verdict(gain: float, wanted: float) -> str:
    return f"{'met' if gain >= wanted else 'MISSED'}, with {gain:.3f}x"
