"""Downloads from the Hugging Face hub. Files are kept as plain files under `root/owner/repo`."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import ceil
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING, Any

from shared.errors import Cancelled, UserError
from shared.files import atomic
from shared.monitor import Monitor

if TYPE_CHECKING:
    from huggingface_hub import HfApi

STAGE = "megabytes downloaded"
MB = 10**6


class HubError(UserError):
    """The hub could not be reached, or did not deliver a file."""


@dataclass(frozen=True)
class HubSource:
    """The files of a hub repository that make up one part of a model."""

    repo: str
    path: str  # the file or folder to load, within the repo
    files: tuple[str, ...]  # glob patterns
    bytes: int  # approximate, so that a download's size can be stated offline
    revision: str | None = None

    def location(self, root: Path) -> Path:
        return root / self.repo / self.path

    def is_on_disk(self, root: Path) -> bool:
        """Whether a download has finished and all its files still have their sizes. Needs no network."""
        try:
            return not self.lacking(root, json.loads(self.receipt(root).read_bytes()))
        except (OSError, ValueError):
            return False

    def lacking(self, root: Path, sizes: dict[str, int]) -> dict[str, int]:
        """Those of the files in `sizes` that are missing on disk, or have another size there."""
        return {name: size for name, size in sizes.items() if _size(root / self.repo / name) != size}

    def receipt(self, root: Path) -> Path:
        """The file that lists a finished download's files and sizes, which the patterns alone cannot tell offline."""
        key = hashlib.sha256(json.dumps([self.files, self.revision]).encode()).hexdigest()[:16]
        return root / self.repo / ".receipts" / f"{key}.json"


def download(sources: Sequence[HubSource], root: Path, monitor: Monitor) -> None:
    """Downloads what is missing of the sources, and keeps the files that an earlier attempt finished.

    It starts only if every file is on the hub and all of them fit on the disk.
    """
    from huggingface_hub import HfApi

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    listings = {source: _listing(api, source) for source in sources}
    with _download_lock(root, monitor):
        for leftover in root.glob("*/*/.cache/huggingface/download/**/*.incomplete"):
            leftover.unlink()  # left by a killed download, which the library neither resumes nor removes
        lacking = {source: source.lacking(root, sizes) for source, sizes in listings.items()}
        total = sum(size for sizes in lacking.values() for size in sizes.values())
        done = 0
        _require_room(root, total)

        def report(bytes_of_file: int) -> None:
            downloaded = min(done + bytes_of_file, total)
            monitor.on_progress(STAGE, ceil(downloaded / MB), ceil(total / MB))

        for source, sizes in lacking.items():
            for name, size in sizes.items():
                report(0)
                monitor.check()
                _fetch(api, source, name, root / source.repo, _progress_bar_class(report, monitor.check))
                done += size
            with atomic(source.receipt(root)) as partial:
                partial.write_text(json.dumps(listings[source]), encoding="utf-8")
        report(0)


def readable_size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / MB:.1f} MB"


def _listing(api: "HfApi", source: HubSource) -> dict[str, int]:
    """Asks the hub for the name and size of each file that matches the source's patterns."""
    try:
        api.model_info(source.repo, revision=source.revision, timeout=20)  # fails fast; the listing would retry
        entries = list(api.list_repo_tree(source.repo, recursive=True, revision=source.revision))
    except Exception as error:  # the HTTP library, and so its errors, differ between huggingface_hub versions
        raise HubError(f"{source.repo} cannot be had from {api.endpoint} ({_first_line(error)}).") from error
    sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
    selected: dict[str, int] = {}
    for pattern in source.files:
        matches = {name: size for name, size in sizes.items() if fnmatchcase(name, pattern)}
        if not matches:
            raise HubError(f'{source.repo} has no file like "{pattern}".')
        selected |= matches
    return selected


def _fetch(api: "HfApi", source: HubSource, name: str, folder: Path, progress_bar: type) -> None:
    (folder / name).unlink(missing_ok=True)  # it has the wrong size, and the library would trust it
    try:
        api.hf_hub_download(source.repo, name, revision=source.revision, local_dir=folder, tqdm_class=progress_bar)
    except Cancelled:
        raise
    except Exception as error:
        raise HubError(f'The download of "{name}" from {source.repo} stopped ({_first_line(error)}).') from error


def _progress_bar_class(report: Callable[[int], None], check: Callable[[], None]) -> type:
    """A tqdm class that passes the downloaded bytes to `report`: the library offers no other way to follow them.

    The Xet downloader has two bars for a file, so the larger count is taken. It updates them on threads of its own,
    where `check` must not raise.
    """
    from tqdm import tqdm

    calling_thread = get_ident()
    most = 0

    class ProgressBar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            nonlocal most
            self.n += n or 0
            most = max(most, int(self.n))
            report(most)
            if get_ident() == calling_thread:
                check()

    return ProgressBar


@contextmanager
def _download_lock(root: Path, monitor: Monitor) -> Iterator[None]:
    """Lets one process download at a time. Workers on several GPUs want the same files, and need them only once."""
    from filelock import FileLock, Timeout

    lock = FileLock(root / ".lock")
    try:
        root.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(Timeout):
                lock.acquire(timeout=0.2)
                break
            monitor.notice("Another job is downloading, so this one waits for it.")
            monitor.check()
        yield
    except OSError as error:
        raise UserError(f'Models cannot be saved in "{root}": {error}. Set REELWRIGHT_HOME to another.') from error
    finally:
        lock.release()


def _first_line(error: Exception) -> str:
    return str(error.__cause__ or error).strip().split("\n")[0]


def _size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def _require_room(root: Path, needed: int) -> None:
    free = shutil.disk_usage(root).free
    if free < needed:
        raise UserError(
            f'The download needs {readable_size(needed)} in "{root}", and {readable_size(free)} is free. Make room, '
            "or set REELWRIGHT_HOME to a folder on a larger disk."
        )
