"""What becomes of stdout or stderr once it cannot be written, as when it goes to a file on a full disk."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO


def abandon(stream: TextIO) -> None:
    """Discards all further output. Otherwise Python tries again at exit, prints the error and changes the status."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def full_disk_explained() -> Iterator[None]:
    """Ends the program with a message, and no traceback, if a disk is full where nothing else reports it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        abandon(sys.stdout)
        target = f'"{error.filename}"' if error.filename else "The output"
        sys.exit(f"Error: {target} cannot be written: {error.strerror}. Free some space, or write to another disk.")
