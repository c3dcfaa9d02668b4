"""Letterboxing: a picture scaled to fit inside a frame, and centred on black."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # width, height


def fitted_size(picture: Size, frame: Size) -> Size:
    """The largest size of the picture's shape that fits inside the frame."""
    width, height = frame
    if picture[1] * width > height * picture[0]:
        return max(picture[0] * height // picture[1], 1), height
    return width, max(picture[1] * width // picture[0], 1)


def corner(content: Size, frame: Size) -> tuple[int, int]:
    """The left and top of centred content."""
    return (frame[0] - content[0]) // 2, (frame[1] - content[1]) // 2


def letterboxed(picture: "Image", frame: Size) -> "Image":
    from PIL import Image  # Pillow would slow the dry runs that need only sizes

    content = picture.resize(fitted_size(picture.size, frame), Image.Resampling.LANCZOS)
    canvas = Image.new("RGB", frame)
    canvas.paste(content, corner(content.size, frame))
    return canvas
