"""File names for results."""

import re
import secrets
from datetime import datetime

MAX_HINT_BYTES = 60


def unique_name(hint: str) -> str:
    """Sorts by time, recalls the hint, and is valid on every platform."""
    words = "-".join(re.findall(r"[^\W_]+", hint.lower()))
    short = words.encode()[:MAX_HINT_BYTES].decode(errors="ignore").strip("-")
    return f"{datetime.now():%Y%m%d-%H%M%S}_{short or 'video'}_{secrets.token_hex(4)}"
