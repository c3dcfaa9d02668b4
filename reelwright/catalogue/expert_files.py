"""Files for the high-noise and the low-noise expert have the same shapes: only their names tell them apart."""

import re
from pathlib import Path

# "high" as a word of its own, or as in "HighNoise" and "WanHigh", but not as in "highway" or "slow".
_WORD = re.compile(r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[HL]))(?i:(high|low)(?:(?=[-_ .]?(noise))|(?![a-z])))")
OTHER = {"high": "low", "low": "high"}


def named_expert(file: Path) -> str | None:
    word = _word(file.name)
    return word[1].lower() if word else None


def names_noise(file: Path) -> bool:
    """Unlike a bare "low", which may be about the light, "low noise" can only mean the expert."""
    word = _word(file.name)
    return bool(word and word[2])


def are_pair(one: Path, other: Path) -> bool:
    alike = _blanked(one.name) == _blanked(other.name) and _blanked(one.parent.name) == _blanked(other.parent.name)
    return alike and {named_expert(one), named_expert(other)} == {"high", "low"}


def partner(file: Path) -> Path | None:
    """The other expert's file: beside this one, or in a folder named for the other expert."""
    if not named_expert(file):
        return None
    folders = sorted(file.parent.parent.glob("*/")) if _word(file.parent.name) else [file.parent]
    return next((other for folder in folders for other in sorted(folder.glob("*")) if are_pair(file, other)), None)


def _word(name: str) -> re.Match[str] | None:
    return max(_WORD.finditer(name), key=lambda word: (bool(word[2]), word.start()), default=None)


def _blanked(name: str) -> str:
    word = _word(name)
    return (f"{name[: word.start()]}/{name[word.end() :]}" if word else name).lower()
