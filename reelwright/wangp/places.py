"""Finds the files that WanGP's settings name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from shared.errors import UserError
from shared.files import is_file
from shared.folders import user_path

_LEVELS = 3  # from loras/wan/ up to the installation


@dataclass(frozen=True)
class Places:
    """The folders in which to look."""

    roots: tuple[Path, ...]
    model_folders: tuple[Path, ...] = ()  # the user's, of which one may be a WanGP installation

    @classmethod
    def around(cls, file: Path, model_folders: Sequence[str] = ()) -> "Places":
        """The file's own folder, then the WanGP installation that holds it, since relative paths start there."""
        folders = file.absolute().parents[:_LEVELS]
        installations = (folder for folder in folders[1:] if (folder / "wgp.py").is_file())
        return cls((folders[0], *installations), tuple(map(user_path, model_folders)))

    def for_models(self) -> "Places":
        """Where to look for a finetune's definition and weights: in the model folders too."""
        return Places(self.roots + self.model_folders)

    def find(self, name: str, *subfolders: str) -> Path | None:
        """The first file of that name, directly in a root or in one of these subfolders."""
        paths = (root / folder / local_name(name) for root in self.roots for folder in ("", *subfolders))
        return next((path for path in paths if is_file(path)), None)

    def attachment(self, name: str) -> Path:
        """An image or video that a task names. Raises `UserError` if it is not found."""
        if not (path := self.find(name)):
            raise UserError(f'"{name}" is not found beside the settings.')
        return path


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def local_name(name: str) -> str:
    """The path under which WanGP keeps a file: for a URL its last part, and for "URL|sub" that part in sub/."""
    if not is_url(name):
        return name.replace("\\", "/")
    url, _, folder = name.partition("|")
    file = unquote(url.partition("?")[0].rpartition("/")[2])
    return f"{folder}/{file}" if folder else file
