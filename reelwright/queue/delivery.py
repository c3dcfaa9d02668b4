"""Copies finished work to the output folder. Doing it again after a kill adds no second copy."""

import filecmp
import shutil
from itertools import count
from pathlib import Path

from shared.errors import UserError
from shared.files import atomic


def deliver(source: Path, wanted: Path) -> Path:
    """Never replaces a file: a taken name gets a number."""
    stem, suffix = (source.name, "") if source.is_dir() else (source.stem, source.suffix)
    names = (wanted.with_name(f"{stem}({number}){suffix}") if number > 1 else wanted for number in count(1))
    try:
        target = next(name for name in names if not name.exists() or _same(source, name))
        if not target.exists():
            with atomic(target) as partial:
                (shutil.copytree if source.is_dir() else shutil.copyfile)(source, partial)
    except OSError as error:
        raise UserError(
            f'The video cannot be saved in "{wanted.parent}": {error.strerror or error}. It is kept at "{source}". '
            "Free some space or choose another folder, then retry: only the saving is done again."
        ) from error
    return target


def _same(source: Path, other: Path) -> bool:
    if source.is_dir():
        return all(_same(file, other / file.name) for file in source.iterdir())
    return other.is_file() and filecmp.cmp(source, other, shallow=False)
