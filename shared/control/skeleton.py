"""Draws skeletons as VACE's preprocessor does: OpenPose's 18 joints and the face, with red and blue swapped."""

import colorsys
import math

import numpy as np
from PIL import Image, ImageDraw

from shared.control.pixels import canvas_size

Colour = tuple[int, int, int]

# Each joint lies midway between two COCO-WholeBody points. Only the neck's are not one and the same.
_JOINTS = [(0, 0), (5, 6), *((point, point) for point in (6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3))]
_LIMBS = [
    *((1, 2), (1, 5), (2, 3), (3, 4), (5, 6), (6, 7)),  # shoulders and arms
    *((1, 8), (8, 9), (9, 10), (1, 11), (11, 12), (12, 13)),  # trunk and legs
    *((1, 0), (0, 14), (14, 16), (0, 15), (15, 17)),  # neck and head
]
_FACE = slice(23, 91)
_LEAST_SCORE = 0.3
_LIMB_BRIGHTNESS = 0.6
_WHITE = (255, 255, 255)
# In pixels of the canvas:
_SHORT_SIDE = 1024
_SIDE_MULTIPLE = 64
_RADIUS = 4  # of a joint, and across a limb
_FACE_RADIUS = 3


def draw_skeletons(people: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A black frame of this width and height with the skeletons of keypoints [people, 133, (x, y, score)].

    They are drawn on a canvas of a fixed short side, so a line's share of the picture is the same at any size.
    """
    canvas = Image.new("RGB", canvas_size(size, _SHORT_SIDE, _SIDE_MULTIPLE))
    points = people * (canvas.width / size[0], canvas.height / size[1], 1)
    pairs = points[:, _JOINTS]
    places = pairs[..., :2].mean(2)  # [people, joints, 2]
    is_seen = pairs[..., 2].min(2) > _LEAST_SCORE

    pen = ImageDraw.Draw(canvas)
    for number, (start, end) in enumerate(_LIMBS):
        for joints in places[is_seen[:, start] & is_seen[:, end]]:
            _draw_limb(pen, joints[start], joints[end], _colour(number, _LIMB_BRIGHTNESS))
    for number in range(len(_JOINTS)):
        for place in places[is_seen[:, number], number]:
            _draw_disc(pen, place, _RADIUS, _colour(number))
    for x, y, score in points[:, _FACE].reshape(-1, 3):
        if score >= _LEAST_SCORE and min(x, y) >= 1:
            _draw_disc(pen, np.array([x, y]), _FACE_RADIUS, _WHITE)

    enlarges = math.prod(size) > math.prod(canvas.size)
    # Of Pillow's filters, Hamming comes nearest to the averaging over areas with which VACE shrinks its canvas.
    return np.asarray(canvas.resize(size, Image.Resampling.LANCZOS if enlarges else Image.Resampling.HAMMING))


def _colour(number: int, brightness: float = 1.0) -> Colour:
    """The hue of 20 degrees times the number, with red and blue swapped."""
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(number / 18, 1, brightness))
    return blue, green, red


def _draw_limb(pen: ImageDraw.ImageDraw, start: np.ndarray, end: np.ndarray, colour: Colour) -> None:
    """An ellipse from joint to joint. Its centre, length and angle are cut to whole pixels and degrees, as VACE's."""
    centre = complex(*np.trunc((start + end) / 2))
    span = complex(*(start - end))
    degrees = int(math.degrees(math.atan2(span.imag, span.real)))
    around = np.radians(np.arange(360))
    level = int(abs(span) / 2) * np.cos(around) + 1j * _RADIUS * np.sin(around)
    outline = np.round(centre + level * np.exp(1j * math.radians(degrees)))
    pen.polygon([(point.real, point.imag) for point in outline.tolist()], fill=colour, outline=colour)


def _draw_disc(pen: ImageDraw.ImageDraw, centre: np.ndarray, radius: int, colour: Colour) -> None:
    """The pixels within the radius. Pillow's own circle is half a pixel larger."""
    x, y = map(int, centre)
    for down in range(-radius, radius + 1):
        across = math.isqrt(radius**2 - down**2)
        pen.rectangle((x - across, y + down, x + across, y + down), fill=colour)
