"""Veda's predictor file, whose header plans a shape of tile for each head at several sizes of clip. Needs no torch."""

import json
from math import log, prod
from pathlib import Path
from typing import Any, NamedTuple

from models.h3.config import TransformerConfig
from shared.attention.sparse.sparsity import TILE, Grid
from shared.errors import UserError
from shared.memo import remembered
from shared.weights.containers import Header
from shared.weights.header import Shapes, differences, read_header

PART = "veda_predictor"
FORMAT = "miowtion-veda-predictor-v1"
SCALE = ".__scale"  # ends the name of an FP8 matrix's factor for each head
HEADS_AT_ONCE = 16  # which bounds the reordered copies of Q, K and V
_LATER_TENSORS = ".so_q", ".so_k", ".count_gain"
_WAY_OUT = "Use Veda-Sparse's T2VA predictor for H3."


class PredictorSize(NamedTuple):
    """The transformer that a predictor was trained for."""

    layers: int
    heads: int
    head_width: int

    @classmethod
    def of(cls, config: TransformerConfig) -> "PredictorSize":
        return cls(config.layers, config.heads, config.head_width)


class TilePlan(NamedTuple):
    """The tiles that suit each head, for one size of clip."""

    grid: Grid
    tiles: tuple[tuple[Grid, ...], ...]  # by layer and head

    def transposed(self) -> "TilePlan":
        """The plan with rows and columns swapped."""
        return TilePlan(_swapped(self.grid), tuple(tuple(map(_swapped, layer)) for layer in self.tiles))


def is_predictor(header: Header) -> bool:
    return header.metadata.get("format", "").startswith("miowtion-veda-predictor")


@remembered
def read_plans(path: Path) -> tuple[PredictorSize, tuple[TilePlan, ...]]:
    """Raises `UserError` unless the file is a whole predictor of the kind that Reelwright runs."""
    header = read_header(path)
    if not is_predictor(header):
        raise UserError(f'"{path}" is not a Veda predictor. {_WAY_OUT}')
    if header.metadata["format"] != FORMAT or any(name.endswith(_LATER_TENSORS) for name in header.entries):
        raise UserError(f'"{path}" is a later kind of Veda predictor, which Reelwright does not run. {_WAY_OUT}')
    if header.metadata.get("tile_conditions") == "true":
        raise UserError(f'"{path}" is a Veda predictor for references, which Reelwright does not run. {_WAY_OUT}')
    try:
        size = PredictorSize(*(int(header.metadata[key]) for key in ("num_layers", "num_heads", "head_dim")))
        plans = tuple(_plan(stated, size) for stated in json.loads(header.metadata["plans"]).values())
        if not plans:
            raise ValueError("there are none")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f'The plans of tiles in "{path}" cannot be read: {error}. Download it again.') from error
    found = {name: entry.shape for name, entry in header.entries.items()}
    if mismatches := differences(found, _shapes(size, header)):
        raise UserError(f'"{path}" is not a whole Veda predictor. Tensors: {mismatches}. Download it again.')
    return size, plans


def nearest_plan(plans: tuple[TilePlan, ...], grid: Grid) -> TilePlan:
    """The plan with the nearest aspect, and then the nearest length. A transposed one stands in if it is nearer."""

    def aspect_distance(other: Grid) -> float:
        return round(abs(log(other[2] / other[1] * grid[1] / grid[2])), 6)

    def distance(plan: TilePlan) -> tuple[float, int, int]:
        return aspect_distance(plan.grid), abs(plan.grid[0] - grid[0]), plan.grid[0]

    nearest = min(plans, key=distance)
    turned = min((plan.transposed() for plan in plans), key=distance)
    return turned if aspect_distance(turned.grid) < aspect_distance(nearest.grid) else nearest


def _plan(stated: dict[str, Any], size: PredictorSize) -> TilePlan:
    shapes = [_grid(text.split("x")) for text in stated["shapes"]]
    tiles = tuple(tuple(shapes[index] for index in layer) for layer in stated["head_shape"])
    if any(prod(shape) != TILE for shape in shapes):
        raise ValueError(f"a tile does not hold {TILE} tokens")
    if len(tiles) != size.layers or any(len(layer) != size.heads for layer in tiles):
        raise ValueError("a plan does not cover every head")
    return TilePlan(_grid(stated["grid"]), tiles)


def _grid(sides: list[str]) -> Grid:
    frames, rows, columns = map(int, sides)
    if min(frames, rows, columns) < 1:
        raise ValueError(f"{sides} is no size")
    return frames, rows, columns


def _swapped(grid: Grid) -> Grid:
    return grid[0], grid[2], grid[1]


def _shapes(size: PredictorSize, header: Header) -> Shapes:
    shapes: Shapes = {}
    for name in (f"layers.{layer}.proj_{side}" for layer in range(size.layers) for side in "qk"):
        shapes[name] = size.heads, 3 * size.head_width, size.head_width
        if name in header.entries and header.entries[name].type == "F8_E4M3":
            shapes[name + SCALE] = (size.heads,)
    return shapes
