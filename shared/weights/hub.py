"""Files from the Hugging Face hub, kept as plain files under `root/owner/repo`."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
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
    """The hub did not deliver."""


@dataclass(frozen=True)
class HubSource:
    repo: str
    path: str  # the file or folder to load, within the repo
    files: tuple[str, ...]  # glob patterns
    bytes: int  # approximate, so that a download's size can be stated offline
    revision: str | None = None

    def location(self, root: Path) -> Path:
        return root / self.repo / self.path

    def is_on_disk(self, root: Path) -> bool:
        try:
            return not self.lacking(root, json.loads(self.receipt(root).read_bytes()))
        except (OSError, ValueError):
            return False

    def lacking(self, root: Path, sizes: dict[str, int]) -> dict[str, int]:
        return {name: size for name, size in sizes.items() if _size(root / self.repo / name) != size}

    def receipt(self, root: Path) -> Path:
        """Lists a finished download's files and sizes, which the patterns alone cannot tell offline."""
        key = hashlib.sha256(json.dumps([self.files, self.revision]).encode()).hexdigest()[:16]
        return root / self.repo / ".receipts" / f"{key}.json"


def download(sources: Sequence[HubSource], root: Path, monitor: Monitor) -> None:
    """Starts only if every file is on the hub and all fit the disk. Keeps those that an earlier attempt finished."""
    from huggingface_hub import HfApi

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    listings = {source: _listing(api, source) for source in sources}
    with _alone_in(root, monitor):
        for leftover in root.glob("*/*/.cache/huggingface/download/**/*.incomplete"):
            leftover.unlink()  # of a killed download, which the library neither resumes nor removes
        lacking = {source: source.lacking(root, sizes) for source, sizes in listings.items()}
        done, total = 0, sum(size for sizes in lacking.values() for size in sizes.values())
        _require_room(root, total)

        def report(count: int) -> None:
            monitor.on_progress(STAGE, -(-min(done + count, total) // MB), -(-total // MB))

        for source, sizes in lacking.items():
            for name, size in sizes.items():
                report(0)
                monitor.check()
                _fetch(api, source, name, root / source.repo, _counter(report, monitor.check))
                done += size
            with atomic(source.receipt(root)) as partial:
                partial.write_text(json.dumps(listings[source]), encoding="utf-8")
        report(0)


def readable_size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / MB:.1f} MB"


def _listing(api: "HfApi", source: HubSource) -> dict[str, int]:
    try:
        api.model_info(source.repo, revision=source.revision, timeout=20)  # fails at once, where the listing retries
        entries = list(api.list_repo_tree(source.repo, recursive=True, revision=source.revision))
    except Exception as error:  # the HTTP library, and so its errors, differ between huggingface_hub versions
        raise HubError(f"{source.repo} cannot be had from {api.endpoint} ({_brief(error)}).") from error
    sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
    selected: dict[str, int] = {}
    for pattern in source.files:
        if not (matches := {name: size for name, size in sizes.items() if fnmatchcase(name, pattern)}):
            raise HubError(f'{source.repo} has no file like "{pattern}".')
        selected |= matches
    return selected


def _fetch(api: "HfApi", source: HubSource, name: str, folder: Path, counter: type) -> None:
    (folder / name).unlink(missing_ok=True)  # it has the wrong size, and the library would trust it
    try:
        api.hf_hub_download(source.repo, name, revision=source.revision, local_dir=folder, tqdm_class=counter)
    except Cancelled:
        raise
    except Exception as error:
        raise HubError(f'The download of "{name}" from {source.repo} stopped ({_brief(error)}).') from error


def _counter(report: Callable[[int], None], check: Callable[[], None]) -> type:
    """The library tells of its bytes only through progress bars. Xet has two for a file, on threads of its own."""
    from tqdm import tqdm

    caller, most = get_ident(), 0

    class Counter(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            nonlocal most
            self.n += n or 0
            report(most := max(most, int(self.n)))
            if get_ident() == caller:
                check()

    return Counter


@contextmanager
def _alone_in(root: Path, monitor: Monitor) -> Iterator[None]:
    """The processes of several cards all want the same files: one fetches them, and the others then find them."""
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


def _brief(error: Exception) -> str:
    return str(error.__cause__ or error).strip().split("\n")[0]


def _size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def _require_room(root: Path, needed: int) -> None:
    if (free := shutil.disk_usage(root).free) < needed:
        raise UserError(
            f'The download needs {readable_size(needed)} in "{root}", and {readable_size(free)} is free. Make room, '
            "or set REELWRIGHT_HOME to a folder on a larger disk."
        )
