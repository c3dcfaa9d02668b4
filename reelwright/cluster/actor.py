"""The Ray actor.

This module is sent to each host as code, and imports nothing of ours at the top. So it can report that Reelwright is
missing there, or is another version.
"""

import hashlib
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def release() -> tuple[str, str] | None:
    """Identifies this host's Reelwright by its folder and a hash of its source. None if it is not installed.

    The version number would not do, since different checkouts can share one.
    """
    digest = hashlib.sha256()
    folders = []
    for package in ("reelwright", "models", "shared"):
        spec = find_spec(package)
        if not spec or not spec.origin:
            return None
        folder = Path(spec.origin).parent
        folders.append(folder)
        for name in sorted(file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*.py")):
            digest.update(name.encode() + (folder / name).read_bytes().replace(b"\r\n", b"\n"))
    return str(folders[0].parent), digest.hexdigest()


class Actor:
    """A thin wrapper that creates a `ClusterWorker` in `open`, and forwards the other calls to it."""

    def __init__(self, threads: str, folder: str | None = None, homes: dict[str, str] | None = None) -> None:
        os.environ.update(homes or {}, OMP_NUM_THREADS=threads)
        os.chdir(folder or ".")

    def release(self) -> tuple[str, str] | None:
        return release()

    def open(self, *arguments: Any) -> Any:
        """Creates the worker, and returns the description of its machine."""
        from reelwright.cluster.worker import ClusterWorker

        self._worker = ClusterWorker(*arguments)
        return self._worker.runner.machine

    def plan(self, remote_job: Any) -> Any:
        return self._worker.plan(remote_job)

    def make(self, number: int, remote_job: Any) -> Any:
        return number, self._worker.make(remote_job)

    def status(self) -> Any:
        return self._worker.status()

    def close(self) -> None:
        self._worker.close()
