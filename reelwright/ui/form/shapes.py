"""Turns the controls Shape and Resolution into a size."""

from math import sqrt

from reelwright.job.values import MAX_SIDE

SHAPES = ("landscape", "portrait", "square")
RESOLUTIONS = {"480p": (832, 480), "720p": (1280, 720)}
_WIDE = 16 / 9


def size_for(shape: str, usual: tuple[int, int], picture: tuple[int, int] | None, multiple: int) -> str:
    """A size with about the area of `usual`. Without a `shape`, it has that of the input `picture`, if there is one."""
    long, short = max(usual), min(usual)
    area = long * short
    landscape = (long, short) if long > 1.5 * short else _sides(_WIDE, area)
    own = _sides(picture[0] / picture[1], area) if picture else usual
    sides = {"landscape": landscape, "portrait": landscape[::-1], "square": _sides(1, area)}.get(shape, own)
    return "x".join(str(max(min(side, MAX_SIDE) // multiple, 1) * multiple) for side in sides)


def _sides(aspect: float, area: int) -> tuple[int, int]:
    return int(sqrt(area * aspect)), int(sqrt(area / aspect))
