"""Tells the high-noise expert's files from the low-noise expert's by name, since their tensors' shapes are equal."""

import re
from pathlib import Path

# Matches "high" as a word of its own, or as in "HighNoise" and "WanHigh", but not in "highway". Likewise "low".
# Group 1 is that word, and group 2 is "noise" if it follows.
_EXPERT_WORD = re.compile(r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[HL]))(?i:(high|low)(?:(?=[-_ .]?(noise))|(?![a-z])))")
OTHER_EXPERT = {"high": "low", "low": "high"}


def named_expert(file: Path) -> str | None:
    """The expert that a file's name mentions: "high", "low" or None."""
    word = _expert_word(file.name)
    return word[1].lower() if word else None


def mentions_noise(file: Path) -> bool:
    """Whether the name says "high noise" or "low noise". A bare "low" could mean something else, like low light."""
    word = _expert_word(file.name)
    return bool(word and word[2])


def are_pair(one: Path, other: Path) -> bool:
    """Whether the names of two files, and of their folders, differ only in "high" and "low"."""
    return (
        _without_expert(one.name) == _without_expert(other.name)
        and _without_expert(one.parent.name) == _without_expert(other.parent.name)
        and {named_expert(one), named_expert(other)} == {"high", "low"}
    )


def partner(file: Path) -> Path | None:
    """The other expert's file: beside this one, or in a folder named for the other expert."""
    if not named_expert(file):
        return None
    folders = sorted(file.parent.parent.glob("*/")) if _expert_word(file.parent.name) else [file.parent]
    for folder in folders:
        for other in sorted(folder.glob("*")):
            if are_pair(file, other):
                return other
    return None


def _expert_word(name: str) -> re.Match[str] | None:
    """The last "high" or "low" in a name. One that is followed by "noise" wins over any that is not."""
    return max(_EXPERT_WORD.finditer(name), key=lambda word: (bool(word[2]), word.start()), default=None)


def _without_expert(name: str) -> str:
    """The name in lower case, with a slash in place of its "high" or "low"."""
    if word := _expert_word(name):
        name = f"{name[: word.start()]}/{name[word.end() :]}"
    return name.lower()
