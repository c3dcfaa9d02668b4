"""Paths as users type and paste them. Every key, flag and setting that takes a path has the type `File`."""

import os
import re
import reprlib
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from reelwright.job.documents import BACKSLASHES
from shared.files import exists

MAX_PATH = 4096
# Explorer's "Copy as path" adds double quotes, and a file dropped on a terminal gets single ones.
_QUOTED = re.compile("\"([^\"]*)\"|'([^']*)'|\u201c([^\u201d]*)\u201d")
# What JSON and TOML make of a backslash before these letters.
_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "\b": r"\b", "\f": r"\f", "\a": r"\a", "\v": r"\v", "\x1b": r"\e"}


def unquoted(text: str) -> str:
    """The text without the spaces and the pair of quotes around it."""
    text = text.strip()
    return text[1:-1] if _QUOTED.fullmatch(text) else text


def checked_path(value: Any) -> Any:
    """A path as unquoted text. Raises ValueError for characters that got into it by mistake."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        return value
    path = unquoted(value)
    if "\0" in path:
        raise ValueError(f"{reprlib.repr(path)} holds a zero byte, which no path can. Remove it.")
    escape = next((written for character, written in _ESCAPES.items() if character in path), None)
    if escape and not exists(path):
        raise ValueError(f"{reprlib.repr(path)} holds the control character {escape}. {BACKSLASHES}")
    return path


File = Annotated[str, Field(min_length=1, max_length=MAX_PATH), BeforeValidator(checked_path)]
