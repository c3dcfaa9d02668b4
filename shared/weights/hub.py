"""The folder of downloads from the Hugging Face hub: what lies in it, and adding to it and removing from it.

root/owner/repo/...                  the files, under their names on the hub; each was checked before it got its name
root/owner/repo/.receipts/KEY.json   the names and sizes of one source's files
root/.partial/KEY/                   that source's unfinished files, under short names
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from math import ceil
from pathlib import Path, PureWindowsPath

from shared.errors import UserError
from shared.files import atomic, is_dir, is_file
from shared.folders import default_downloads
from shared.monitor import Monitor
from shared.weights.containers import UnreadableFile, is_whole
from shared.weights.hub_client import HubError, HubFile, delete_folder, fetch, list_files, without_length_limit

DOWNLOADING = "megabytes downloaded"
CHECKING = "megabytes checked"
MB = 10**6
_ANOTHER_FOLDER = "choose another folder with --download-dir, or as Download folder in the Settings tab"


@dataclass(frozen=True)
class HubSource:
    """The files of a hub repository that make up one part of a model. Nothing here needs the network."""

    repo: str
    path: str  # the file or folder to load, within the repo
    files: tuple[str, ...]  # glob patterns
    bytes: int  # approximate, so that a download's size can be stated offline
    revision: str | None = None

    def location(self, root: Path) -> Path:
        """Where it is, or will be once downloaded."""
        return self.home(root) / self.repo / self.path

    def home(self, root: Path) -> Path:
        """The download folder that serves it: `root`, unless only the default folder holds it."""
        default = default_downloads()
        if root != default and not self.is_whole_in(root) and self.is_whole_in(default):
            return default
        return root

    def is_on_disk(self, root: Path) -> bool:
        return self.is_whole_in(root) or self.is_whole_in(default_downloads())

    def is_whole_in(self, root: Path) -> bool:
        """Whether its download into this folder has finished, and no file has been cut short or lost its header."""
        sizes = self.sizes(root)
        return bool(sizes) and all(_seems_whole(file, size) for file, size in sizes.items())

    def bytes_to_fetch(self, root: Path) -> int:
        """How much a download into this folder has still to fetch. It is approximate until one has begun."""
        sizes = self.sizes(root)
        if not sizes:
            return self.bytes
        lacking = sum(size for file, size in sizes.items() if not _seems_whole(file, size))
        return max(lacking - total_size(self.partial_folder(root).glob("*")), 0)

    def files_in(self, root: Path) -> set[Path]:
        """The files that its download has put in this folder, finished or not."""
        return {file for file in [*self.sizes(root), *self.partial_folder(root).glob("*")] if is_file(file)}

    def sizes(self, root: Path) -> dict[Path, int]:
        """Its files and their sizes, according to the receipt. Empty if no download has begun."""
        try:
            listed = json.loads(self.receipt(root).read_bytes()).items()
        except (OSError, ValueError, AttributeError):
            return {}
        return {root / self.repo / name: size for name, size in listed if _stays_inside(name)}

    def receipt(self, root: Path) -> Path:
        """The file that lists its files and their sizes, which the patterns alone cannot tell offline."""
        return root / self.repo / ".receipts" / f"{_short_hash([self.files, self.revision])}.json"

    def partial_folder(self, root: Path) -> Path:
        return root / ".partial" / _short_hash([self.repo, self.files, self.revision])


def download(sources: Sequence[HubSource], root: Path, monitor: Monitor, verify: bool = False) -> None:
    """Downloads what is missing of the sources, and goes on where an earlier attempt stopped.

    It starts only if every file is on the hub and all of them fit on the disk.
    With `verify`, finished sources are compared with the hub's checksums too, and files that differ are replaced.
    """
    listings = {source: _listing(source, monitor) for source in sources}
    with _lock(root, monitor):
        lacking: dict[Path, tuple[HubFile, Path]] = {}  # by its place: the file, and its place while unfinished
        for source, files in list(listings.items()):
            _delete_library_leftovers(root / source.repo)
            if not verify and source.is_whole_in(root):  # another job fetched it while this one waited
                del listings[source]
                continue
            for file in files:
                place = root / file.repo / file.name
                if not _keep_if_right(file, place, monitor):
                    lacking[place] = file, _partial_file(source, file, root)
        needed = sum(file.size for file, _ in lacking.values()) - total_size(partial for _, partial in lacking.values())
        if problem := _lack_of_room(needed, root):
            raise UserError(problem)
        for source, files in listings.items():
            with atomic(source.receipt(root)) as receipt:
                receipt.write_text(json.dumps({file.name: file.size for file in files}), encoding="utf-8")
        _fetch_all(lacking, monitor)
        for source in listings:
            delete_folder(source.partial_folder(root))


def check_or_repair(check: Callable[[], object], source: HubSource | None, root: Path, monitor: Monitor) -> None:
    """Runs a check of a model's part. If a downloaded part fails, its damaged files are fetched again first."""
    try:
        check()
    except UserError as error:
        if source is None or isinstance(error, UnreadableFile):
            raise
        try:
            download([source], source.home(root), monitor, verify=True)
        except HubError as hub_error:
            raise UserError(f"{error} That was tried, but {hub_error}") from hub_error
        check()


def room_warning(sources: Iterable[HubSource], root: Path) -> str | None:
    """A warning for the plan, if these downloads seem too large for the disk. Needs no network."""
    return _lack_of_room(sum(source.bytes_to_fetch(root) for source in sources), root)


def remove(sources: Collection[HubSource], kept: Collection[HubSource], root: Path, monitor: Monitor) -> None:
    """Deletes the files that these sources' downloads put in the folder, except those that `kept` have too."""
    if not any(is_file(source.receipt(root)) or is_dir(root / source.repo / ".cache") for source in sources):
        return
    with _lock(root, monitor):
        spared = {file for source in kept for file in source.files_in(root)}
        for source in sources:
            for file in [*(source.files_in(root) - spared), source.receipt(root)]:
                try:
                    file.unlink(missing_ok=True)
                except OSError as error:
                    raise UserError(
                        f'"{file}" cannot be deleted: {error.strerror}. Stop any job that uses it, and try again.'
                    ) from error
                _delete_empty_parents(file, root)
            delete_folder(source.partial_folder(root))
            _delete_library_leftovers(root / source.repo)


def readable_size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / MB:.1f} MB"


def total_size(files: Iterable[Path]) -> int:
    """The bytes of those of the files that exist."""
    return sum(_size(file) or 0 for file in files)


def _listing(source: HubSource, monitor: Monitor) -> list[HubFile]:
    """Asks the hub for the files that match the source's patterns."""
    files = [file for file in list_files(source.repo, source.revision, monitor) if _stays_inside(file.name)]
    selected = []
    for pattern in source.files:
        matches = [file for file in files if fnmatchcase(file.name, pattern)]
        if not matches:
            raise HubError(f'{source.repo} has no file like "{pattern}".')
        selected += matches
    return list(dict.fromkeys(selected))


def _keep_if_right(file: HubFile, place: Path, monitor: Monitor) -> bool:
    """Whether the file is already in its place. One with other contents is deleted."""
    if not is_file(place):
        return False
    if _is_right(file, place, monitor):
        return True
    monitor.notice(f'"{place}" differs from the file on the hub, so it is downloaded again.')
    place.unlink()
    return False


def _is_right(file: HubFile, path: Path, monitor: Monitor) -> bool:
    """Whether the file at `path` has the size and the checksum that the hub lists."""

    def report(count: int) -> None:
        monitor.progress(CHECKING, ceil(count / MB), ceil(file.size / MB))

    return _size(path) == file.size and file.matches(path, report)


def _partial_file(source: HubSource, file: HubFile, root: Path) -> Path:
    """Where a file lies while unfinished. The checksum is in its name, so that two versions are never joined."""
    return source.partial_folder(root) / _short_hash([file.name, file.checksum])


def _fetch_all(lacking: dict[Path, tuple[HubFile, Path]], monitor: Monitor) -> None:
    """Fetches each file, checks it, and moves it to its place."""
    total = sum(file.size for file, _ in lacking.values())
    done = 0

    def report(bytes_of_file: int) -> None:
        monitor.progress(DOWNLOADING, ceil(min(done + bytes_of_file, total) / MB), ceil(total / MB))

    for place, (file, partial) in lacking.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        partial.parent.mkdir(parents=True, exist_ok=True)
        if total_size([partial]) > file.size:
            partial.unlink()
        for is_last_try in (False, True):
            report(total_size([partial]))
            fetch(file, partial, report)
            report(file.size)
            if _is_right(file, partial, monitor):
                break
            partial.unlink()
            if is_last_try:
                raise HubError(
                    f'"{file.name}" from {file.repo} arrived twice with another checksum than the hub lists. '
                    "A proxy, or the mirror in HF_ENDPOINT, may hold a damaged copy."
                )
            monitor.notice(f'"{file.name}" arrived damaged, so it is downloaded again.')
        partial.replace(place)
        done += file.size


@contextmanager
def _lock(root: Path, monitor: Monitor) -> Iterator[None]:
    """Lets one process change the folder at a time. Workers on several GPUs want the same files, and only once."""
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
        raise UserError(f'Models cannot be saved in "{root}": {error}. Mend that, or {_ANOTHER_FOLDER}.') from error
    finally:
        lock.release()


def _delete_library_leftovers(repo_folder: Path) -> None:
    """Deletes the unfinished files that a killed `hf_hub_download` left. It never resumes or removes them itself."""
    for leftover in without_length_limit(repo_folder).glob(".cache/huggingface/download/**/*.incomplete"):
        with suppress(OSError):  # it only wastes space, so it must not stop a download
            leftover.unlink()


def _delete_empty_parents(file: Path, root: Path) -> None:
    with suppress(OSError):  # raised by the first folder that is not empty
        for folder in file.relative_to(root).parents[:-1]:
            (root / folder).rmdir()


def _lack_of_room(needed: int, root: Path) -> str | None:
    """Says so if `needed` more bytes do not fit in the folder, which may not exist yet."""
    existing = next((folder for folder in (root, *root.parents) if is_dir(folder)), root)
    try:
        free = shutil.disk_usage(existing).free
    except OSError as error:
        return f'The download folder "{root}" cannot be reached ({error.strerror}). Connect it, or {_ANOTHER_FOLDER}.'
    if free >= needed:
        return None
    return (
        f'The download does not fit on the disk: it needs {readable_size(needed)} in "{root}", and '
        f'{readable_size(free)} is free. Make room, as with "models --remove ID", or {_ANOTHER_FOLDER}.'
    )


def _seems_whole(file: Path, size: int) -> bool:
    """A quick check of a finished file: it has its size and, if it holds weights, a header that can be parsed."""
    if _size(file) != size:
        return False
    try:
        return file.suffix not in (".safetensors", ".sft", ".gguf") or _has_header(file, file.stat().st_mtime_ns)
    except UnreadableFile:  # the system's failure, not damage; whoever loads the file reports it
        return True


@lru_cache(maxsize=256)
def _has_header(file: Path, modified: int) -> bool:
    """Whether a weights file's header can be parsed. `modified` only serves as part of the cache's key."""
    return is_whole(file)


def _stays_inside(name: str) -> bool:
    """Whether a name from the hub stays inside its repo's folder, on every system."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts and ":" not in name


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _size(file: Path) -> int | None:
    return file.stat().st_size if is_file(file) else None
