"""The actor. It is sent to its host as code and imports nothing of ours at first, so it can say what is amiss there."""

import hashlib
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def release() -> tuple[str, str] | None:
    """Where Reelwright is, and a digest of its code: checkouts differ under one version number."""
    digest, folders = hashlib.sha256(), []
    for package in ("reelwright", "models", "shared"):
        if not (spec := find_spec(package)) or not spec.origin:
            return None
        folders.append(folder := Path(spec.origin).parent)
        for name in sorted(file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*.py")):
            digest.update(name.encode() + (folder / name).read_bytes().replace(b"\r\n", b"\n"))
    return str(folders[0].parent), digest.hexdigest()


class Actor:
    def __init__(self, threads: str, folder: str | None = None, homes: dict[str, str] | None = None) -> None:
        os.environ.update(homes or {}, OMP_NUM_THREADS=threads)
        os.chdir(folder or ".")

    def release(self) -> tuple[str, str] | None:
        return release()

    def open(self, *arguments: Any) -> Any:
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
