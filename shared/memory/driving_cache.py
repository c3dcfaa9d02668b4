"""The plan's choice for a model that keeps each block's view of a driving video from step to step."""

from typing import NamedTuple


class DrivingCache(NamedTuple):
    """Where that cache lives, and how much of it is given up to save memory. The result is the same for all choices."""

    in_ram: bool = False  # otherwise on the device
    recomputed: int = 0  # how many of the first blocks are left out of it, and so run on the driving video in each pass
