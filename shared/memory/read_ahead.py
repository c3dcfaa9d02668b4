"""Bringing files into the system's cache while other work goes on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from shared.memory.plan import MIB

PIECE = 16 * MIB


@contextmanager
def reading_ahead(files: Sequence[Path], limit: int) -> Iterator[None]:
    """A thread reads up to `limit` bytes, for as long as the block lasts."""
    over = Event()
    reader = Thread(target=read_through, args=(files, limit, over), name="read-ahead")
    reader.start()
    try:
        yield
    finally:
        over.set()
        reader.join()


def read_through(files: Sequence[Path], limit: int, over: Event) -> int:
    """Returns how many bytes it read. Whoever needs a file that cannot be read will report it."""
    piece, done = memoryview(bytearray(PIECE if files else 0)), 0
    for path in files:
        with suppress(OSError), path.open("rb", buffering=0) as file:
            while done < limit and not over.is_set() and (count := file.readinto(piece[: limit - done])):
                done += count
    return done
