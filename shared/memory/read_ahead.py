"""Reads files into the operating system's page cache in the background, so that loading them later is fast."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from shared.memory.plan import MIB

PIECE = 16 * MIB


@contextmanager
def reading_ahead(files: Sequence[Path], limit: int) -> Iterator[None]:
    """Reads up to `limit` bytes of the files on a thread, which stops when the `with` block ends."""
    stop = Event()
    reader = Thread(target=read_through, args=(files, limit, stop), name="read-ahead")
    reader.start()
    try:
        yield
    finally:
        stop.set()
        reader.join()


def read_through(files: Sequence[Path], limit: int, stop: Event) -> int:
    """Reads and discards up to `limit` bytes, and returns how many. Errors are left for the real load to report."""
    piece = memoryview(bytearray(PIECE if files else 0))
    done = 0
    for path in files:
        with suppress(OSError), path.open("rb", buffering=0) as file:
            while done < limit and not stop.is_set():
                count = file.readinto(piece[: limit - done])
                if not count:
                    break
                done += count
    return done
