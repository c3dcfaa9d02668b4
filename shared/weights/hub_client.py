"""The calls to huggingface_hub: listing a repository, and fetching one file. Each can be cancelled at once."""

import hashlib
import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from shared.errors import UserError
from shared.monitor import Monitor

T = TypeVar("T")

LISTING_SECONDS = 20.0  # how long the hub may be silent when it is asked for a listing
_POLL_SECONDS = 0.1
_HASHED_AT_A_TIME = 2**24  # bytes


class HubError(UserError):
    """The hub could not be reached, or did not deliver a file."""


@dataclass(frozen=True)
class HubFile:
    """A file as the hub lists it."""

    repo: str
    commit: str | None  # the one that was listed, so that a push meanwhile cannot change the file
    name: str
    size: int
    sha256: str | None  # listed for large files, which include all weights
    blob_id: str  # git's hash, which is all that a small file has

    @property
    def checksum(self) -> str:
        return self.sha256 or self.blob_id

    def matches(self, path: Path, on_bytes: Callable[[int], None]) -> bool:
        """Whether the file at `path` has the listed checksum. `on_bytes` is told how much has been read."""
        digest = hashlib.sha1(usedforsecurity=False) if len(self.checksum) == 40 else hashlib.sha256()
        if not self.sha256:
            digest.update(b"blob %d\0" % self.size)
        with path.open("rb") as stream:
            while chunk := stream.read(_HASHED_AT_A_TIME):
                digest.update(chunk)
                on_bytes(stream.tell())
        return digest.hexdigest() == self.checksum


def list_files(repo: str, revision: str | None, monitor: Monitor) -> list[HubFile]:
    """Every file of a repository. The hub redirects the old name of a renamed one, and the library follows."""
    from huggingface_hub import HfApi

    api = HfApi(endpoint=_endpoint())

    def ask() -> list[HubFile]:
        # `list_repo_tree` lists the same, but takes no timeout.
        info = api.model_info(repo, revision=revision, files_metadata=True, timeout=LISTING_SECONDS)
        files = []
        for entry in info.siblings or ():
            if entry.size is None or entry.blob_id is None:
                raise ValueError("it lists no sizes and checksums")
            sha256 = entry.lfs.sha256 if entry.lfs else None
            files.append(HubFile(repo, info.sha, entry.rfilename, entry.size, sha256, entry.blob_id))
        return files

    return _in_a_thread(ask, monitor.check, f"{repo} cannot be had from {api.endpoint}")


def fetch(file: HubFile, partial: Path, on_bytes: Callable[[int], None]) -> None:
    """Completes the file at `partial`. `on_bytes` is told how much is there, and stops the download if it raises.

    `hf_hub_download` deletes an unfinished file and starts anew. `http_get`, which it calls, can resume one.
    """
    from huggingface_hub import constants, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers

    if file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return _fetch_through_xet(file, partial, on_bytes)

    # Leaving this block closes the file, which ends the thread at its next write.
    with partial.open("ab") as stream:

        def transfer() -> None:
            url = hf_hub_url(file.repo, file.name, revision=file.commit, endpoint=_endpoint())
            options: dict[str, Any] = {"headers": build_hf_headers(), "tqdm_class": _silent_progress_bar([])}
            http_get(url, stream, resume_size=stream.tell(), expected_size=file.size, **options)

        def copy() -> None:
            with Path(str(cached)).open("rb") as original:
                original.seek(stream.tell())
                shutil.copyfileobj(original, stream)

        # Another program may have the file in the library's own cache. A wrong copy there gets one chance.
        cached = try_to_load_from_cache(file.repo, file.name, revision=file.commit)
        copied = partial.with_suffix(".copied")
        can_copy = isinstance(cached, str) and Path(cached).stat().st_size == file.size and not copied.exists()
        _in_a_thread(copy if can_copy else transfer, lambda: on_bytes(partial.stat().st_size), _stopped(file))
        if can_copy:
            copied.touch()
        stream.flush()
        os.fsync(stream.fileno())


def _fetch_through_xet(file: HubFile, partial: Path, on_bytes: Callable[[int], None]) -> None:
    """Fetches a file that is too large for the hub to serve over plain HTTP. This cannot resume."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils._xet import abort_xet_session  # what the library itself calls on Ctrl+C

    folder = partial.with_suffix(".xet")
    counts = [0]

    def transfer() -> str:
        return HfApi(endpoint=_endpoint()).hf_hub_download(
            file.repo, file.name, revision=file.commit, local_dir=folder, tqdm_class=_silent_progress_bar(counts)
        )

    delete_folder(folder)
    try:
        Path(_in_a_thread(transfer, lambda: on_bytes(max(counts)), _stopped(file))).replace(partial)
    except BaseException:
        abort_xet_session()
        raise
    finally:
        delete_folder(folder)


def delete_folder(folder: Path) -> None:
    """Deletes what it can of a folder, even where the library has made paths of over 260 characters in it."""
    shutil.rmtree(without_length_limit(folder), ignore_errors=True)


def without_length_limit(path: Path) -> Path:
    """The path in a form that Windows accepts at any length."""
    return Path(extended_form(str(path.resolve()))) if os.name == "nt" else path


def extended_form(path: str) -> str:
    """An absolute Windows path with the prefix that lifts the limit of 260 characters."""
    if path.startswith("\\\\?\\"):
        return path
    is_network_share = path.startswith("\\\\")
    return "\\\\?\\UNC" + path[1:] if is_network_share else "\\\\?\\" + path


def _in_a_thread(call: Callable[[], T], meanwhile: Callable[[], None], failure: str) -> T:
    """Returns `call()`, and runs `meanwhile` while it waits. If that raises, the call is abandoned.

    The library's calls block, for minutes if the network stalls. So they run where nobody has to wait for them.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    while not wait([outcome], timeout=_POLL_SECONDS).done:
        meanwhile()
    if error := outcome.exception():  # the HTTP library, and so its errors, differ between huggingface_hub versions
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        raise HubError(f"{failure} ({cause}).") from error
    return outcome.result()


def _silent_progress_bar(counts: list[int]) -> type:
    """A tqdm class that prints nothing. Each of its bars keeps its count of bytes in `counts`."""
    from tqdm import tqdm

    class ProgressBar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})
            self._index = len(counts)
            counts.append(0)

        def update(self, n: float | None = 1) -> None:
            counts[self._index] += int(n or 0)

    return ProgressBar


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT")


def _stopped(file: HubFile) -> str:
    return f'The download of "{file.name}" from {file.repo} stopped'
