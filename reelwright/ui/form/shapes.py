"""Turns the controls Shape and Resolution into a size."""

from math import sqrt

from reelwright.job.values import MAX_SIDE

SHAPES = ("landscape", "portrait", "square")
RESOLUTIONS = {"480p": (832, 480), "720p": (1280, 720)}
_WIDE = 16, 9


def size_for(
    shape: str, usual: tuple[int, int], picture: tuple[int, int] | None, multiple: int, keeps_short_side: bool = False
) -> str:
    """A size with about the area of `usual`. Without a `shape`, it has that of the input `picture`, if there is one.

    With `keeps_short_side`, a squarer shape has the short side of `usual`, and so a smaller area.
    """
    long, short = max(usual), min(usual)

    def in_shape(width: int, height: int) -> tuple[int, int]:
        sides = int(sqrt(long * short * width / height)), int(sqrt(long * short * height / width))
        if keeps_short_side and min(sides) >= short:
            return width * short // min(width, height), height * short // min(width, height)
        return sides

    landscape = (long, short) if long > 1.5 * short else in_shape(*_WIDE)
    own = in_shape(*picture) if picture else usual
    sides = {"landscape": landscape, "portrait": landscape[::-1], "square": in_shape(1, 1)}.get(shape, own)
    return "x".join(str(max(min(side, MAX_SIDE) // multiple, 1) * multiple) for side in sides)
