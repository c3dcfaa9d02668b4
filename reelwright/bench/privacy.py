"""Removes the user's name and folders from a report. Error messages and notices can contain them."""

import os
import re
from pathlib import Path

_FOLDERS = re.compile(
    r"""
    (?: (?<![\w.:/\\]) | (?<=\s-[IL]) )   # not within a word or an address, but after a compiler's flag
    (?: [A-Za-z]: | ~ )? [/\\]+           # the root
    (?: [^/\\"\n:]* [^/\\"\s:] [/\\]+ )+  # folders, whose names may have spaces inside
    """,
    re.VERBOSE,
)
_NAME_VARIABLES = "USER", "USERNAME", "LOGNAME"


def anonymous(text: str) -> str:
    """The text with each path cut down to its last part, and the user's name replaced."""
    text = _FOLDERS.sub(".../", text)
    names = {os.environ.get(variable, "") for variable in _NAME_VARIABLES}
    names.add(Path.home().name)
    names.discard("")
    for name in sorted(names, key=len, reverse=True):
        whole_word = rf"(?<![^\W_]){re.escape(name)}(?![^\W_])"  # an underscore also separates words
        text = re.sub(whole_word, "USER", text, flags=re.IGNORECASE)
    return text
