"""Progress and notices on stderr."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from shared.monitor import Monitor


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


@contextmanager
def terminal_monitor() -> Iterator[Monitor]:
    """Shows a bar for each stage in turn."""
    bars: list[tqdm] = []

    def show(stage: str, done: int, total: int) -> None:
        if not bars or (bars[-1].desc, bars[-1].total) != (stage, total):
            close()
            bars.append(tqdm(desc=stage, total=total, initial=done, file=sys.stderr))
        bars[-1].update(done - bars[-1].n)

    def close() -> None:
        if bars:
            bars.pop().close()

    try:
        yield Monitor(on_progress=show, on_notice=lambda text: say(f"Notice: {text}"))
    finally:
        close()
