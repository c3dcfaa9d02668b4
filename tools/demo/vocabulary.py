"""Everything that the demo model can be asked for."""

from itertools import product

COLOURS = {"red": (230, 40, 40), "green": (40, 210, 60), "blue": (50, 90, 240), "yellow": (240, 220, 40)}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}  # (x, y), with y running down

WORDS = ("a", *COLOURS, *SHAPES, "moving", *DIRECTIONS)
SCENES = tuple(product(COLOURS, SHAPES, DIRECTIONS))
PROMPTS = tuple(f"a {colour} {shape} moving {direction}" for colour, shape, direction in SCENES)
