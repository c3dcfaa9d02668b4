"""File names for results."""

import re
import secrets
import unicodedata
from datetime import datetime

MAX_HINT_BYTES = 60
MAX_NAME_BYTES = 160  # leaves room for a folder within Windows' 260 characters
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def unique_name(hint: str) -> str:
    """A name made of the time, the hint's first words and a random suffix. It is valid on every platform."""
    short = _cut("-".join(_words(hint.lower())), MAX_HINT_BYTES).strip("-")
    return f"{datetime.now():%Y%m%d-%H%M%S}_{short or 'video'}_{secrets.token_hex(4)}"


def safe_name(text: str) -> str:
    """The text as a file name that every platform allows. It is never a path, and never a hidden file."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    allowed = re.sub(r'[\s<>:"/\\|?*]+', "_", printable).lstrip("._")
    name = _cut(allowed, MAX_NAME_BYTES).rstrip("._")
    if _WINDOWS_DEVICE.match(name):
        return f"_{name}"
    return name or "video"


def _words(text: str) -> list[str]:
    """The runs of letters and digits, with the marks on them: Thai and Hindi write their vowels as marks."""
    kept = [" "]
    for letter in unicodedata.normalize("NFC", text):
        is_mark_on_letter = unicodedata.category(letter).startswith("M") and kept[-1] != " "
        kept.append(letter if letter.isalnum() or is_mark_on_letter else " ")
    return "".join(kept).split()


def _cut(text: str, most_bytes: int) -> str:
    """Shortens the text to so many bytes of UTF-8, without splitting a character."""
    return text.encode()[:most_bytes].decode(errors="ignore")
