"""Hidden working folders, each owned by one process, so that another can tell which were left by a kill.

The owner holds a lock on a file in its folder. Every system frees a lock when its holder dies.
"""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_SUFFIX = ".work"
_OWNER = "owner.lock"


@contextmanager
def owned_folder(parent: Path) -> Iterator[Path]:
    """Yields a new folder in `parent`, which is abandoned when the context ends. Nothing here deletes it."""
    folder = parent / f".{secrets.token_hex(8)}{_SUFFIX}"
    with ExitStack() as stack:
        with _lock_of(parent):
            folder.mkdir(parents=True)
            stack.enter_context(FileLock(folder / _OWNER, thread_local=False))
        yield folder


def abandoned_folders(parent: Path) -> list[Path]:
    """The folders in `parent` that have no owner any more. They never get one again."""
    abandoned = []
    with suppress(OSError):
        if folders := sorted(parent.glob(f".*{_SUFFIX}")):
            with _lock_of(parent):
                abandoned = [folder for folder in folders if not _may_have_an_owner(folder)]
    return abandoned


def _may_have_an_owner(folder: Path) -> bool:
    try:
        with FileLock(folder / _OWNER, timeout=0):
            return False
    except OSError:  # filelock's Timeout is one
        return True


def _lock_of(parent: Path) -> FileLock:
    """The lock that keeps a folder from being taken for abandoned between its creation and its owner's lock."""
    return FileLock(parent.with_name(f"{parent.name}.lock"))
