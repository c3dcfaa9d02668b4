"""How long work took on this machine before, from which a plan estimates its own time."""

import json
from contextlib import suppress
from math import log
from pathlib import Path

from shared.files import atomic
from shared.folders import data_folder

VERSION = 1
FURTHEST = log(30)  # work this much larger or smaller says nothing


def estimate(kind: str, operations: int) -> float | None:
    """Seconds, scaled from the timed work of that kind that is nearest in size."""
    timed = [(int(size), seconds) for size, seconds in _read().get(kind, {}).items()]
    size, seconds = min(timed, key=lambda pair: abs(log(pair[0] / operations)), default=(0, 0.0))
    return seconds * operations / size if size and abs(log(size / operations)) <= FURTHEST else None


def record(kind: str, operations: int, seconds: float) -> None:
    """Keeps the best time, since a first run also compiles."""
    timings = _read()
    sizes = timings.setdefault(kind, {})
    if seconds < sizes.get(str(operations), float("inf")):
        sizes[str(operations)] = seconds
        with suppress(OSError), atomic(_file()) as partial:
            partial.write_text(json.dumps(timings), encoding="utf-8")


def _file() -> Path:
    return data_folder() / "cache" / f"timings-v{VERSION}.json"


def _read() -> dict[str, dict[str, float]]:
    try:
        timings: dict[str, dict[str, float]] = json.loads(_file().read_bytes())
    except (OSError, ValueError):
        return {}
    return timings
