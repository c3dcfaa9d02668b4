"""Recognises the files of Stable Video Infinity (SVI) by name. Their tensors are those of any other LoRA."""

import re
from pathlib import Path

_SVI = re.compile(r"(?<![a-z])svi(?:(?![a-z])|pro|v\d)|stable[-_ ]?video[-_ ]?infinity", re.IGNORECASE)
_PRO = re.compile(r"(?:(?<![a-z])|svi)pro(?![a-z])", re.IGNORECASE)


def is_svi(path: Path) -> bool:
    """Whether the name is that of an SVI file of any version."""
    return bool(_SVI.search(path.name))


def is_svi_pro(path: Path) -> bool:
    """Whether the name is that of an SVI 2 Pro file. Earlier versions were trained on other conditioning."""
    return is_svi(path) and bool(_PRO.search(path.name))
