"""The errors that the guard has measured, kept on disk. Imports no torch."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from shared.errors import UserError
from shared.files import atomic
from shared.folders import data_folder

VERSION = 1  # raise it when the guard measures something else


def saved_error(key: object) -> float | None:
    return _read().get(_digest(key))


def save_error(key: object, error: float) -> None:
    _write(_read() | {_digest(key): error})


def forget_errors() -> None:
    """Each checkpoint's next job then measures them again."""
    _write({})


def _file() -> Path:
    return data_folder() / "cache" / "guard.json"


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _read() -> dict[str, float]:
    """A damaged file, or one of another version, only costs new measurements."""
    with suppress(OSError, AttributeError, KeyError, TypeError, ValueError):
        document = json.loads(_file().read_bytes())
        if document["version"] == VERSION:
            return {digest: float(error) for digest, error in document["errors"].items()}
    return {}


def _write(errors: dict[str, float]) -> None:
    try:
        with atomic(_file()) as partial:
            partial.write_text(json.dumps({"version": VERSION, "errors": errors}, indent=1), encoding="utf-8")
    except OSError as error:
        raise UserError(f'"{_file()}" cannot be written: {error}. Set REELWRIGHT_HOME to a writable folder.') from error
