"""`sol` and `veda` on H3's packed sequence. In both, the rows before the video are exact, as queries and as keys.

Each is a `models.h3.attention.SparseMethod`.
"""

from pathlib import Path

import torch
from torch import Tensor

from models.h3.attention import Attend
from models.h3.veda_files import HEADS_AT_ONCE, SCALE, nearest_plan, read_plans
from shared.attention.sparse.sol import SolInOrder
from shared.attention.sparse.sparsity import Grid, Sparsity
from shared.attention.sparse.veda import Predictor, Veda
from shared.weights.mapping import map_as_stored
from shared.weights.stored import moved


class SolAttention:
    """Sol-Attn as its authors run it on H3: the rows keep their order."""

    whole_queries = False

    def __init__(self, sparsity: Sparsity, grid: Grid, leading: int, device: torch.device) -> None:
        """`leading` is the number of rows before the video's."""
        self._method = SolInOrder(sparsity, grid, device, leading)
        self.tally = self._method.tally

    def prepare(self, layer: int, k: Tensor, v: Tensor) -> Attend:
        return self._method.prepare(k, v)


class VedaAttention:
    """Veda with its trained predictor, which plans each head's shape of tile. The result overwrites the queries."""

    whole_queries = True

    def __init__(self, sparsity: Sparsity, grid: Grid, leading: int, device: torch.device, predictor: Path) -> None:
        """`leading` is the number of rows before the video's."""
        plan = nearest_plan(read_plans(predictor)[1], grid)
        self.tally = torch.zeros(2, dtype=torch.int64, device=device)
        # It stays on the device: an upload for each layer would have to wait behind that of the next block.
        self._weights = {name: moved(tensor, device) for name, tensor in map_as_stored(predictor).items()}
        shapes = {tile for layer in plan.tiles for tile in layer}
        self._methods = {tile: Veda(sparsity, grid, device, tile, leading) for tile in shapes}
        for method in self._methods.values():
            method.tally = self.tally
        self._groups = [_group_heads(layer, device) for layer in plan.tiles]

    def prepare(self, layer: int, k: Tensor, v: Tensor) -> Attend:
        def attend(q: Tensor, offset: int) -> Tensor:
            for tile, heads in self._groups[layer]:
                matrices = (self._matrix(f"layers.{layer}.proj_{side}")[heads] for side in "qk")
                _attend_in_place(self._methods[tile], Predictor(*matrices), heads, q, k, v)
            return q

        return attend

    def _matrix(self, name: str) -> Tensor:
        """A matrix in fp32. One that is stored in FP8 is rounded to bf16 first, as its authors round it."""
        matrix = self._weights[name].float()
        scale = self._weights.get(name + SCALE)
        return matrix if scale is None else (matrix * scale[:, None, None]).bfloat16().float()


def _group_heads(tiles: tuple[Grid, ...], device: torch.device) -> list[tuple[Grid, Tensor]]:
    """A layer's heads in groups that share a shape of tile."""
    groups = []
    for tile in sorted(set(tiles)):
        heads = torch.tensor([head for head, own in enumerate(tiles) if own == tile], device=device)
        groups += [(tile, group) for group in heads.tensor_split(-(-len(heads) // HEADS_AT_ONCE))]
    return groups


def _attend_in_place(method: Veda, predictor: Predictor, heads: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Puts those heads into the method's order, attends, and writes the result over their queries."""
    assert method.order is not None
    _, _, all_heads, width = q.shape
    vectors = (method.order[:, None] * all_heads + heads).flatten()

    def words(x: Tensor) -> Tensor:
        """Each head's vector as a row of 8-byte words, which indexing moves faster than 2-byte numbers."""
        return x.view(-1, width).view(torch.int64)

    def gathered(x: Tensor) -> Tensor:
        return words(x).index_select(0, vectors).view(x.dtype).view(1, -1, len(heads), width)

    attend = method.prepare(gathered(k), gathered(v), predictor)
    # A padded slot repeats a token of its block, so both write that token's result.
    words(q).index_copy_(0, vectors, words(attend(gathered(q), 0)))
