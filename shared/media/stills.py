"""Reads image files as phones and editors save them: with an EXIF rotation, a colour profile or transparency."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from shared.errors import UserError
from shared.files import is_file

MAX_PIXELS = 2**26  # a 64-megapixel photo fits
BACKGROUND = "white"
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif")
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")


class NotAnImageError(UserError):
    """The file is not in a supported image format."""


def read(path: Path) -> Image.Image:
    """The image, upright and in 8-bit sRGB."""
    with _opened(path) as image:
        return flattened(_to_eight_bits(ImageOps.exif_transpose(image)), image.info.get("icc_profile"))


def size(path: Path) -> tuple[int, int]:
    """The width and height as displayed."""
    with _opened(path) as image:
        # Pillow rotates a TIFF itself, and already reports the rotated size.
        is_sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_sideways else image.size


def is_still(path: Path) -> bool:
    """Whether the file is an image and not an animation. The extra pictures in an MPO or a TIFF are not frames."""
    try:
        with _opened(path) as image:
            return image.format in ("MPO", "TIFF") or not getattr(image, "is_animated", False)
    except NotAnImageError:
        return False


def flattened(image: Image.Image, profile: bytes | None = None) -> Image.Image:
    """The image as plain sRGB over the background, with no metadata left that could rotate or recolour it again."""
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    flat = Image.new("RGB", image.size, BACKGROUND)
    flat.paste(_to_srgb(image, profile), mask=alpha)
    return flat


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    image = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers too ignore a profile that is damaged or for another mode
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit and floating-point greyscale to 8 bits. Pillow's own conversion would clip it."""
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image, np.float32) * (255 if image.mode == "F" else 255 / 65535)
    return Image.fromarray(np.nan_to_num(values).round().clip(0, 255).astype(np.uint8))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Opens an image, checks its size, and turns Pillow's errors into messages."""
    if not is_file(path):
        raise UserError(f'"{path}" is not a file. Check its path.')
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(f'"{path}" has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.') from error
    except UnidentifiedImageError as error:
        raise NotAnImageError(f'"{path}" is not an image in {", ".join(_FORMATS)}. Save it as one.') from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(f'"{path}" is damaged or cannot be read ({error}). Save it again.') from error
