"""PIL images as a job's inputs. Each is saved as a file, so that a job and its video's record hold only paths."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from reelwright.job.paths import File
from reelwright.job.schema import listed
from shared.files import atomic, is_file
from shared.folders import data_folder

if TYPE_CHECKING:
    from PIL.Image import Image


def listed_images(value: Any) -> Any:
    """Wraps a single image, or its path, in a list."""
    return [value] if _is_image(value) else listed(value)


def _as_path(value: Any) -> Any:
    """The file of a PIL image. Any other value stays as it is."""
    if hasattr(value, "shape"):
        raise ValueError("An array or a tensor is not an image. Convert it with PIL.Image.fromarray.")
    return _saved(value) if _is_image(value) else value


def _is_image(value: Any) -> bool:
    if isinstance(value, str | os.PathLike | list | tuple):
        return False
    from PIL.Image import Image  # would slow every dry run

    return isinstance(value, Image)


def _saved(image: "Image") -> Path:
    """Saves an image as a viewer would show it, in a PNG that is named after its pixels.

    A file that is already there is left alone, since its modification time is in the key of a job's saved work.
    """
    from shared.media import stills

    if not 0 < image.width * image.height <= stills.MAX_PIXELS:
        raise ValueError(f"The image is {image.width}x{image.height}. Give it 1 to {stills.MAX_PIXELS:,} pixels.")
    try:
        picture = stills.shown(image)
    except (OSError, ValueError, AssertionError) as error:  # Pillow asserts that an unread image's file is still open
        raise ValueError(
            f"The image cannot be read ({str(error) or 'its file is closed'}). Load it before its file closes, "
            "or give the file's path."
        ) from error
    digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).hexdigest()
    path = data_folder() / "images" / f"{digest[:16]}.png"
    if not is_file(path):
        try:
            with atomic(path) as partial:
                picture.save(partial, "PNG", compress_level=1)
        except OSError as error:
            raise ValueError(
                f'The image cannot be saved in "{path.parent}": {error}. Free disk space, or set REELWRIGHT_HOME.'
            ) from error
    return path


ImageFile = Annotated[File, BeforeValidator(_as_path)]
