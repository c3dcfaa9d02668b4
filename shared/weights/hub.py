"""Files from the Hugging Face hub, kept as plain files under `root/owner/repo`."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from shared.errors import UserError
from shared.media.atomic import atomic
from shared.monitor import Monitor


class HubError(UserError):
    """The hub did not deliver."""


@dataclass(frozen=True)
class Source:
    repo: str
    path: str  # the file or folder to load, within the repo
    files: tuple[str, ...]  # glob patterns
    bytes: int  # approximate, so that a download's size can be stated offline
    revision: str | None = None

    def location(self, root: Path) -> Path:
        return root / self.repo / self.path

    def is_on_disk(self, root: Path) -> bool:
        try:
            sizes = json.loads(self._receipt(root).read_bytes())
        except (OSError, ValueError):
            return False
        return all(_size(root / self.repo / name) == size for name, size in sizes.items())

    def download(self, root: Path, monitor: Monitor) -> None:
        """Keeps the files that an earlier attempt finished."""
        from huggingface_hub import HfApi

        api, folder = HfApi(endpoint=os.environ.get("HF_ENDPOINT")), root / self.repo
        try:
            api.model_info(self.repo, revision=self.revision, timeout=20)  # fails at once, where the listing retries
            listing = list(api.list_repo_tree(self.repo, recursive=True, revision=self.revision))
        except Exception as error:  # the HTTP library, and so its errors, differ between huggingface_hub versions
            raise HubError(f"{self.repo} cannot be reached on {api.endpoint} ({_brief(error)}).") from error
        sizes = self._select({entry.path: entry.size for entry in listing if hasattr(entry, "size")})
        missing = {name: size for name, size in sizes.items() if _size(folder / name) != size}
        _require_room(folder, sum(missing.values()))
        for done, name in enumerate(missing):
            monitor.progress("download", done, len(missing))
            try:
                api.hf_hub_download(self.repo, name, revision=self.revision, local_dir=folder, force_download=True)
            except Exception as error:
                raise HubError(f'The download of "{name}" from {self.repo} stopped ({_brief(error)}).') from error
            monitor.progress("download", done + 1, len(missing))
        with atomic(self._receipt(root)) as partial:
            partial.write_text(json.dumps(sizes), encoding="utf-8")

    def _select(self, sizes: dict[str, int]) -> dict[str, int]:
        selected: dict[str, int] = {}
        for pattern in self.files:
            if not (matches := {name: size for name, size in sizes.items() if fnmatchcase(name, pattern)}):
                raise HubError(f'{self.repo} has no file like "{pattern}".')
            selected |= matches
        return selected

    def _receipt(self, root: Path) -> Path:
        """Lists a finished download's files and sizes, which the patterns alone cannot tell offline."""
        key = hashlib.sha256(json.dumps([self.files, self.revision]).encode()).hexdigest()[:16]
        return root / self.repo / ".receipts" / f"{key}.json"


def readable_size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _brief(error: Exception) -> str:
    return str(error.__cause__ or error).strip().split("\n")[0]


def _size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def _require_room(folder: Path, needed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < needed:
        raise UserError(
            f'The download needs {readable_size(needed)} in "{folder}", and {readable_size(free)} is free. Make room.'
        )
