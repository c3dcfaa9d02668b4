"""The trash inside the output folder. Nothing leaves it unless a user restores it or deletes it for good."""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from reelwright.output.delivery import move_to_a_free_name
from reelwright.ui.gallery.folder import TRASH, File


def new_deletion(folder: Path) -> Path:
    """A new folder in the trash. It keeps a video apart from earlier ones of the same name."""
    (folder / TRASH).mkdir(parents=True, exist_ok=True)
    return Path(mkdtemp(dir=folder / TRASH, prefix=""))


def move_to_trash(file: File, deletion: Path) -> File:
    return File.at(file.path.rename(deletion / file.path.name), is_trashed=True)


def restore(file: File, folder: Path) -> File:
    """Moves a file back to the output folder. It gets a number if its name has been taken since."""
    restored = move_to_a_free_name(file.path, folder / file.path.name)
    tidy(file.path.parent)
    return File.at(restored, is_trashed=False)


def destroy(file: File) -> None:
    if file.path.is_dir() and not file.path.is_symlink():
        shutil.rmtree(file.path)
    else:
        file.path.unlink()
    tidy(file.path.parent)


def tidy(deletion: Path) -> None:
    """Removes a deletion's folder if it is empty."""
    with suppress(OSError):
        deletion.rmdir()
