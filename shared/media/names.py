"""File names for results."""

import re
import secrets
from datetime import datetime
from itertools import count
from pathlib import Path

MAX_HINT_BYTES = 60
MAX_NAME_BYTES = 160  # leaves room for a folder within Windows' 260 characters
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def unique_name(hint: str) -> str:
    """Sorts by time, recalls the hint, and is valid on every platform."""
    short = _cut("-".join(re.findall(r"[^\W_]+", hint.lower())), MAX_HINT_BYTES).strip("-")
    return f"{datetime.now():%Y%m%d-%H%M%S}_{short or 'video'}_{secrets.token_hex(4)}"


def safe_name(text: str) -> str:
    """As near to the text as every platform allows: never a path, and never hidden."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    name = _cut(re.sub(r'[\s<>:"/\\|?*]+', "_", printable).lstrip("._"), MAX_NAME_BYTES).rstrip("._")
    return f"_{name}" if _WINDOWS_DEVICE.match(name) else name or "video"


def free_path(folder: Path, name: str, suffix: str) -> Path:
    paths = (folder / f"{name}{f'({number})' if number > 1 else ''}{suffix}" for number in count(1))
    return next(path for path in paths if not path.exists())


def _cut(text: str, most_bytes: int) -> str:
    return text.encode()[:most_bytes].decode(errors="ignore")
