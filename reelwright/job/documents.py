"""Reads the text files that users write (job files, presets and settings), within limits on size and nesting."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shared.errors import UserError

MAX_BYTES = 4 * 2**20
MAX_NESTING = 8
MAX_JOBS = 10_000
BACKSLASHES = r'In quotes, a backslash starts an escape. Write a Windows path as "C:/Users/me" or "C:\\Users\\me".'

_TOML_STRING_OR_COMMENT = re.compile(
    r"""
      "{3} (?: [^"\\] | \\. | "(?!"") )*+ "{0,5}
    | '{3} (?: [^'] | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n] | \\. )*+ "?
    | ' [^'\n]*+ '?
    | \# [^\n]*+
    """,
    re.VERBOSE | re.DOTALL,
)
_DEEP_TOML_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_NESTING}}}")
_MISTAKES = {  # the usual reasons why a parser refuses a line, by what the line holds
    r"^\s*```": "Remove the ``` lines around it.",
    r"^\s*(//|/\*|#)": "JSON has no comments, and those of TOML start with #.",
    # A backslash that starts no escape, follows a drive's letter, or takes away the last quote of a line.
    r"""\\(?!["/bfnrt]|u[0-9a-fA-F]{4})|\b[A-Za-z]:\\|\\"[^"]*$""": BACKSLASHES,
    r"""(^[^"']*|[:=]\s*)[\xa0\u201c\u201d]""": "Retype its no-break spaces and curly quotes.",
}


class TooManyJobs(UserError):
    """A file expands to more than `MAX_JOBS` jobs."""

    def __init__(self, count: int) -> None:
        super().__init__(f"It makes {count:,} jobs. The limit is {MAX_JOBS:,} a file: split it.")


def check_count(jobs: int) -> None:
    """Refuses a file with no jobs, or with too many."""
    if jobs > MAX_JOBS:
        raise TooManyJobs(jobs)
    if not jobs:
        raise UserError("It holds 0 jobs. Add some.")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Puts the file's name in front of any `UserError` that is raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f'"{path}": {error}') from error


def read_text(path: Path) -> str:
    """Reads a text file of at most `MAX_BYTES`."""
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise UserError(f"The file cannot be read ({error.strerror}). Check its path.") from error


def decode(data: bytes) -> str:
    """Decodes UTF-8, or the UTF-16 that PowerShell writes. Refuses data that is too large or binary."""
    if len(data) > MAX_BYTES:
        raise UserError(f"The file is larger than the limit of {MAX_BYTES // 2**20} MiB. Split it.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UserError("The file is neither UTF-8 nor UTF-16 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError("The file holds zero bytes, so it is not plain text. Save it as UTF-8.")
    # Joining files leaves each one's byte order mark, and Windows' "copy a+b" adds an end-of-file mark.
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")


def lines_of(text: str) -> list[str]:
    """The text's lines, trimmed, with the line endings of any platform."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return [line.strip() for line in text.split("\n")]


def read_document(path: Path) -> Any:
    """Reads a TOML file if its name ends in .toml, and otherwise a JSON file."""
    return parse(read_text(path), is_toml=path.suffix.lower() == ".toml")


def parse(text: str, is_toml: bool = False) -> Any:
    """Parses JSON or TOML, and refuses repeated keys and deep nesting."""
    try:
        if is_toml and _has_deep_key(text):
            raise RecursionError
        document = tomllib.loads(text) if is_toml else json.loads(text, object_pairs_hook=_without_repeats)
        if _is_deeper(document, MAX_NESTING):
            raise RecursionError
    except RecursionError as error:
        raise UserError(f"Values are nested deeper than the limit of {MAX_NESTING} levels. Flatten them.") from error
    except ValueError as error:
        advice = _advice(error, text)
        raise UserError(f"The file is not valid {'TOML' if is_toml else 'JSON'}: {error}. {advice}") from error
    return document


def without_version(document: Any, newest: int) -> dict[str, Any]:
    """Checks a document's format version, and returns its other keys. No version means version 1."""
    if not isinstance(document, dict):
        raise UserError('Expected an object of keys and values, like {"key": "value"}.')
    version = str(document.get("version", 1)).removesuffix(".0")
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise UserError(f'"version" is the format version and must be a whole number, such as {newest}.')
    if int(version) > newest:
        raise UserError(
            f"It has format version {version}, and this Reelwright reads up to {newest}. Update Reelwright."
        )
    return {key: value for key, value in document.items() if key != "version"}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object. The json module alone would silently keep the last of a repeated key."""
    values = dict(pairs)
    if len(values) < len(pairs):
        key, count = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {key!r} is given {count} times")
    return values


def _has_deep_key(toml: str) -> bool:
    """Whether a dotted key has more than `MAX_NESTING` parts. tomllib's time and memory grow as their square."""
    return bool(_DEEP_TOML_KEY.search(_TOML_STRING_OR_COMMENT.sub("_", toml)))


def _advice(error: ValueError, text: str) -> str:
    """What to do about a parser's error, whose own words give its place but seldom its cause."""
    if not text.strip():
        return "It is empty."
    if isinstance(error, json.JSONDecodeError):
        before, after = text[: error.pos].rstrip(), text[error.pos :]
        if before.endswith(",") and after.startswith(("]", "}")):
            return "Remove the comma after the last item."
    if place := re.search(r"line (\d+),? column|at end of document", str(error)):
        line = text.split("\n")[int(place[1]) - 1] if place[1] else text.rstrip().rpartition("\n")[2]
        for pattern, advice in _MISTAKES.items():
            if re.search(pattern, line.replace("\\\\", "")):
                return advice
    return "Correct it."


def _is_deeper(value: Any, levels: int) -> bool:
    """Whether lists and objects are nested more than `levels` deep."""
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)
