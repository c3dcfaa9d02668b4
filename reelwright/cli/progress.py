"""Progress and notices on stderr."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from reelwright.cli.stdout import abandon
from shared.monitor import Monitor


@contextmanager
def _unless_stderr_fails() -> Iterator[None]:
    """Gives up on messages if they cannot be written. A log on a full disk must not stop a render."""
    try:
        yield
    except OSError:
        abandon(sys.stderr)


def say(text: str) -> None:
    """Prints a line on stderr without breaking a progress bar."""
    with _unless_stderr_fails():
        tqdm.write(text, file=sys.stderr)


@contextmanager
def terminal_monitor() -> Iterator[Monitor]:
    """A monitor that prints notices, and shows a progress bar for each stage in turn."""
    bar: tqdm | None = None

    @_unless_stderr_fails()
    def show(stage: str, done: int, total: int) -> None:
        nonlocal bar
        if bar is None or (bar.desc, bar.total) != (stage, total):
            close()
            bar = tqdm(desc=stage, total=total, initial=done, file=sys.stderr)
        bar.update(done - bar.n)

    @_unless_stderr_fails()
    def close() -> None:
        if bar is not None:
            bar.close()

    try:
        yield Monitor(on_progress=show, on_notice=lambda text: say(f"Notice: {text}"))
    finally:
        close()
