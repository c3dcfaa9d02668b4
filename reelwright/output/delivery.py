"""Puts a finished clip into the output folder: whole or not at all, and never in the place of another."""

import filecmp
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from reelwright.output.drafts import Draft, new_draft, unsaved_folder
from shared.errors import UserError
from shared.files import atomic
from shared.media.names import unique_name

_RENAME_REPLACES = sys.platform != "win32"


def deliver(source: Path, wanted: Path, *, repeatable: bool = False) -> Path:
    """Copies a finished file or folder to `wanted`, and returns where it went.

    It never replaces anything: if the name is taken, it adds a number, as in "cat(2).mp4". With `repeatable`, an
    identical copy under one of those names counts as delivered, so a retry after a crash adds no second copy.
    """
    try:
        if repeatable and (earlier := _earlier_copy(source, wanted)):
            return earlier
        with new_draft() as draft:
            return _copy_to_a_free_name(source, wanted, draft)
    except OSError as error:
        message = _not_saved(wanted, error, source)
        if repeatable:
            message += " Mend that or choose another folder, then retry: only the saving is done again."
        raise UserError(message) from error


def deliver_draft(draft: Draft, wanted: Path) -> Path:
    """Like `deliver`, for a draft's finished clip. If that fails, the clip is moved to where it outlives the draft."""
    try:
        return _copy_to_a_free_name(draft.clip, wanted, draft)
    except OSError as error:
        suffix = _suffix(draft.clip, wanted)
        kept = unsaved_folder() / (unique_name(wanted.name.removesuffix(suffix)) + suffix)
        draft.clip.rename(kept)
        raise UserError(_not_saved(wanted, error, kept)) from error


def move_to_a_free_name(path: Path, wanted: Path) -> Path:
    """Renames a clip within its disk, and returns its new path. Like `deliver`, it replaces nothing."""
    with new_draft() as draft:
        name = next(name for name in _numbered_names(path, wanted) if _take_name(path, name, draft))
    path.unlink(missing_ok=True)  # it is still there if the name was taken by a hard link
    return name


def _not_saved(wanted: Path, error: OSError, kept: Path) -> str:
    return f'The video cannot be saved in "{wanted.parent}": {error.strerror or error}. It is kept at "{kept}".'


def _copy_to_a_free_name(source: Path, wanted: Path, draft: Draft) -> Path:
    hidden = draft.hidden_folder_in(wanted.parent) / "copy"
    with atomic(hidden) as partial:  # for its fsync: the copy must be on disk before it has a name
        copy = shutil.copytree if source.is_dir() else shutil.copyfile
        copy(source, partial)
    return next(name for name in _numbered_names(source, wanted) if _take_name(hidden, name, draft))


def _numbered_names(source: Path, wanted: Path) -> Iterator[Path]:
    """Yields "cat.mp4", "cat(2).mp4", "cat(3).mp4" and so on."""
    yield wanted
    suffix = _suffix(source, wanted)
    stem = wanted.name.removesuffix(suffix)
    for number in count(2):
        yield wanted.with_name(f"{stem}({number}){suffix}")


def _suffix(source: Path, wanted: Path) -> str:
    """A folder has no suffix, whatever dots its name holds."""
    return "" if source.is_dir() else wanted.suffix


def _take_name(path: Path, name: Path, draft: Draft) -> bool:
    """Gives `path` the name, unless that is taken. Of several processes that try one name, only one succeeds."""
    if os.path.lexists(name):
        return False
    try:
        if path.is_file() and _RENAME_REPLACES:
            _link_or_claim(path, name, draft)
        else:
            path.rename(name)  # no system renames a folder over a file, or over a folder that holds anything
    except FileExistsError:
        return False
    except OSError:
        if path.is_dir() and os.path.lexists(name):
            return False
        raise
    return True


def _link_or_claim(path: Path, name: Path, draft: Draft) -> None:
    """Gives a file the name, or raises `FileExistsError`, on a system whose rename would replace another file."""
    with suppress(OSError):
        name.hardlink_to(path)
        return
    # exFAT and some network disks have no hard links. There, an empty file holds the name for a moment.
    draft.claim(name)
    path.replace(name)


def _earlier_copy(source: Path, wanted: Path) -> Path | None:
    for name in takewhile(Path.exists, _numbered_names(source, wanted)):
        if _has_same_contents(source, name):
            return name
    return None


def _has_same_contents(source: Path, other: Path) -> bool:
    if source.is_dir():
        return all(_has_same_contents(file, other / file.name) for file in source.iterdir())
    return other.is_file() and filecmp.cmp(source, other, shallow=False)
