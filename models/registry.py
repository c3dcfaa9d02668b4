"""The model families, by the name that a definition gives as its `family`."""

from models.family import Family
from models.h3.family import H3
from models.wan.family import Wan

DEFAULT_FAMILY = "wan"
FAMILIES: dict[str, Family] = {"wan": Wan(), "h3": H3()}
