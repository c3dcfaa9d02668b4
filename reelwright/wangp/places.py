"""Where the files that settings name may lie."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from shared.errors import UserError
from shared.files import is_file

_LEVELS = 3  # from loras/wan/ up to the installation


@dataclass(frozen=True)
class Places:
    roots: tuple[Path, ...]

    @classmethod
    def around(cls, file: Path) -> "Places":
        """Beside the file, then the WanGP installation that it lies in, where WanGP's relative paths start."""
        folders = file.absolute().parents[:_LEVELS]
        return cls((folders[0], *(folder for folder in folders[1:] if (folder / "wgp.py").is_file())))

    def find(self, name: str, *subfolders: str) -> Path | None:
        paths = (root / folder / local_name(name) for root in self.roots for folder in ("", *subfolders))
        return next((path for path in paths if is_file(path)), None)

    def attachment(self, name: str) -> Path:
        if not (path := self.find(name)):
            raise UserError(f'"{name}" is not found beside the settings.')
        return path


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def local_name(name: str) -> str:
    """WanGP keeps a download under the last part of its URL, and `URL|sub` in that folder."""
    if not is_url(name):
        return name.replace("\\", "/")
    url, _, folder = name.partition("|")
    file = unquote(url.partition("?")[0].rpartition("/")[2])
    return f"{folder}/{file}" if folder else file
