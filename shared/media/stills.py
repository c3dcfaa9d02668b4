"""Reads image files as phones and editors save them: with an EXIF rotation, a colour profile or transparency."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from shared.errors import UserError
from shared.files import is_file
from shared.media import srgb

MAX_PIXELS = 2**26  # a 64-megapixel photo fits
SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".webp",
    ".avif",
    ".heic",
    ".heif",
    ".hif",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
)
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
_ANIMATED_FORMATS = ("PNG", "WEBP", "AVIF", "GIF")  # the extra pictures of a HEIF, a TIFF or an MPO are not frames

register_heif_opener()


class NotAnImageError(UserError):
    """The file is not in a supported image format."""


def read(path: Path) -> Image.Image:
    """The image, upright and in 8-bit sRGB. An animation gives its first picture."""
    with opened(path) as image:
        if image.info.get("default_image") and is_animated(image):
            image.seek(1)  # an APNG's picture 0 is then only for viewers that cannot animate
        return shown(image)


def shown(image: Image.Image) -> Image.Image:
    """An open image's current picture, as a viewer shows it."""
    upright = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if not profile and (tags := image.info.get("nclx_profile")):
        return srgb.flattened_by_tags(upright, tags["color_primaries"], tags["transfer_characteristics"])
    return srgb.flattened(upright, profile)


def size(path: Path) -> tuple[int, int]:
    """The width and height as displayed."""
    with opened(path) as image:
        # Pillow rotates a TIFF itself, and already reports the rotated size.
        is_sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_sideways else image.size


def is_animated(image: Image.Image) -> bool:
    return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Opens an image, checks its size, and turns Pillow's errors into messages."""
    if not is_file(path):
        raise UserError(f'"{path}" is not a file. Check its path.')
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format == "HEIF" and (not image.info["primary"] or _is_cut_short(path)):
                raise OSError("part of the photo is missing")  # libheif would give one tile, or fill the rest in green
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(f'"{path}" has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.') from error
    except UnidentifiedImageError as error:
        raise NotAnImageError(f'"{path}" is not an image in {", ".join(_FORMATS)}. Save it as one.') from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UserError(f'"{path}" is damaged or cannot be read ({str(error).strip()}). Save it again.') from error


def _is_cut_short(path: Path) -> bool:
    """Whether a HEIF file ends within `mdat`, the box that holds its pixels."""
    with path.open("rb") as file:
        end = 0
        while len(header := file.read(16)) == 16:
            length, kind, long_length = struct.unpack(">I4sQ", header)
            end += long_length if length == 1 else length
            if end > path.stat().st_size:
                return True
            if kind == b"mdat" or end < file.tell() - 8:  # a length of 0 means the rest of the file
                return False
            file.seek(end)
    return False
