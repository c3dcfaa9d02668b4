"""Where the application's own files and the user's state live."""

import os
from pathlib import Path

import platformdirs

DEFAULTS = Path(__file__).resolve().parents[1] / "defaults"


def config_folder() -> Path:
    """The folder of the settings and the user's presets."""
    return _home() or platformdirs.user_config_path("reelwright", appauthor=False)


def data_folder() -> Path:
    """The folder of downloads, caches and the queue."""
    return _home() or platformdirs.user_data_path("reelwright", appauthor=False)


def default_downloads() -> Path:
    """The download folder unless the settings name another. What lies here is used even then."""
    return data_folder() / "models"


def user_path(text: str | Path) -> Path:
    """A path that a user typed, made absolute, with ~ expanded."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (pathlib raises on an unknown "~name")


def _home() -> Path | None:
    """The folder in REELWRIGHT_HOME, which replaces both of the platform's folders."""
    home = os.environ.get("REELWRIGHT_HOME")
    # In Windows' cmd, `set NAME="a folder"` keeps the quotes in the value.
    return user_path(home.strip('"')) if home else None
