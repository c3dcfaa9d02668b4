"""The one reader of text that users write: job files, presets and settings."""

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


class TooManyJobs(UserError):
    def __init__(self, count: int) -> None:
        super().__init__(f"It makes {count:,} jobs. The limit is {MAX_JOBS:,} a file: split it.")


def check_count(jobs: int) -> None:
    if jobs > MAX_JOBS:
        raise TooManyJobs(jobs)
    if not jobs:
        raise UserError("It holds 0 jobs. Add some.")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Names the file in any error about its contents."""
    try:
        yield
    except UserError as error:
        raise UserError(f'"{path}": {error}') from error


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise UserError(f"The file cannot be read ({error.strerror}). Check its path.") from error


def decode(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise UserError(f"The file is larger than the limit of {MAX_BYTES // 2**20} MiB. Split it.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError("The file is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError("The file holds zero bytes, so it is not plain text. Save it as UTF-8.")
    return text


def lines_of(text: str) -> list[str]:
    """Trimmed, whichever platform ended them."""
    return [line.strip() for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]


def read_document(path: Path) -> Any:
    """TOML if the name says so, else JSON."""
    return parse(read_text(path), is_toml=path.suffix.lower() == ".toml")


def parse(text: str, is_toml: bool = False) -> Any:
    try:
        document = tomllib.loads(text) if is_toml else json.loads(text, object_pairs_hook=_without_repeats)
        if _is_deeper(document, MAX_NESTING):
            raise RecursionError
    except RecursionError as error:
        raise UserError(f"Values are nested deeper than the limit of {MAX_NESTING} levels. Flatten them.") from error
    except ValueError as error:
        raise UserError(f"The file is not valid {'TOML' if is_toml else 'JSON'}: {error}. Correct it.") from error
    return document


def without_version(document: Any, newest: int) -> dict[str, Any]:
    """A document that states no version is taken as version 1."""
    if not isinstance(document, dict):
        raise UserError('Expected an object of keys and values, like {"key": "value"}.')
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version := str(document.get("version", 1)).removesuffix(".0")):
        raise UserError(f'"version" is the format version and must be a whole number, such as {newest}.')
    if int(version) > newest:
        raise UserError(
            f"It has format version {version}, and this Reelwright reads up to {newest}. Update Reelwright."
        )
    return {key: value for key, value in document.items() if key != "version"}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        key, count = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {key!r} is given {count} times")
    return values


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)
