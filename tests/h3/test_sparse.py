"""`sol` and `veda` on H3's sequence against plain formulas, and Veda's predictor file."""

import json
from itertools import product
from math import ceil, floor, inf, prod
from statistics import NormalDist

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from models.h3.config import TransformerConfig
from models.h3.contents import check_part, read_contents, variant_for
from models.h3.sparse import SolAttention, VedaAttention
from models.h3.veda_files import TilePlan, nearest_plan, read_plans
from shared.attention.sparse.sparsity import Sparsity, tiled_slots
from shared.attention.sparse.veda import Veda, kept_tiles
from shared.errors import UserError
from shared.kernels.int8_attention import twin
from tests.measures import relative_error
from tools.random_veda import write_predictor

CPU = torch.device("cpu")
HEADS = 3
CONFIG = TransformerConfig(layers=2, heads=HEADS)


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    torch.manual_seed(0)
    return write_predictor(tmp_path_factory.mktemp("veda") / "predictor.safetensors", 2, HEADS)


def inputs(grid, leading):
    """Q, K and V. Neighbours in the video are alike, so that blocks differ in their means."""
    torch.manual_seed(0)
    coarse = torch.randn(1, 3 * HEADS * 128, *(ceil(side / 3) for side in grid))
    smooth = torch.nn.functional.interpolate(coarse, grid).view(3, 1, HEADS, 128, -1).permute(0, 1, 4, 2, 3)
    means = torch.cat((torch.zeros(3, 1, leading, HEADS, 128), smooth), 2)
    return (0.7 * means + 0.7 * torch.randn(means.shape)).contiguous()


def masked(q, k, v, mask):
    return (q @ k.T / 128**0.5).masked_fill(~mask, -inf).softmax(1) @ v


def sol_formula(q, k, v, leading, density):
    """One head. An approximated key is replaced by the mean key of its block."""
    block = torch.arange(len(q)) // 64
    q_means, k_means = (torch.stack([rows.mean(0) for rows in x.split(64)]) for x in (q, k))
    deviation = (q_means.square() @ k_means.var(0, correction=0)).sqrt()
    threshold = q_means @ k_means.mean(0) + NormalDist().inv_cdf(1 - density) * deviation
    number = torch.arange(len(q_means))
    is_leading = 64 * number < leading
    exact = (q_means @ k_means.T > threshold[:, None]) | ((number - number[:, None]).abs() <= 1)
    exact |= is_leading | is_leading[:, None]
    logits = torch.where(exact[block][:, block], q @ k.T, q @ k_means[block].T)
    return (logits / 128**0.5).softmax(1) @ v, exact


def veda_mask(q, k, grid, leading, tile, matrices, density):
    """One head's mask of rows."""
    rows = leading + torch.arange(prod(grid)).view(grid)
    frames, heights, widths = (range(0, side, edge) for side, edge in zip(grid, tile, strict=True))
    boxes = [
        rows[t : t + tile[0], y : y + tile[1], x : x + tile[2]].flatten()
        for y, x, t in product(heights, widths, frames)
    ]

    def embedded(x, matrix):
        features = torch.stack([torch.cat((x[box].mean(0), x[box].amax(0), x[box].amin(0))) for box in boxes])
        return features[:, :128] + features @ matrix

    scores = (embedded(q, matrices[0]) @ embedded(k, matrices[1]).T).fill_diagonal_(inf)
    budget = max(density * ceil(prod(grid) / 128) ** 2 / len(boxes), 1)
    fraction = round(budget % 1, 12)
    mask = torch.zeros(len(q), len(q), dtype=torch.bool)
    mask[:leading] = mask[:, :leading] = True
    for number, box in enumerate(boxes):
        count = floor(budget) + (floor((number + 1) * fraction) > floor(number * fraction))
        for other in scores[number].argsort(descending=True)[:count]:
            mask[box[:, None], boxes[other]] = True
    return mask


@pytest.mark.parametrize(("grid", "leading"), [((7, 9, 13), 150), ((2, 1, 1), 3)])
def test_sol_follows_its_formula_with_exact_leading_rows(grid, leading):
    q, k, v = inputs(grid, leading)
    sol = SolAttention(Sparsity("sol", 0.16), grid, leading, CPU)
    attend = sol.prepare(0, k, v)
    out = torch.cat([attend(chunk, 128 * index) for index, chunk in enumerate(q.split(128, 1))], 1)
    computed = 0
    for head in range(HEADS):
        one = [x[0, :, head].double() for x in (q, k, v)]
        expected, exact = sol_formula(*one, leading, 0.16)
        dense = masked(*one, torch.tensor(True))
        computed += exact.sum()
        assert relative_error(out[0, :, head], expected) < 0.045
        assert relative_error(out[0, :leading, head], dense[:leading]) < 0.045
        assert grid[0] == 2 or relative_error(dense, expected) > 0.1
    assert sol.tally.tolist() == [computed, HEADS * exact.numel()]


@pytest.mark.parametrize(("grid", "leading", "layer"), [((7, 9, 15), 150, 1), ((2, 1, 1), 64, 0)])
def test_veda_follows_its_formula(predictor, monkeypatch, grid, leading, layer):
    monkeypatch.setattr("models.h3.sparse.HEADS_AT_ONCE", 1 + layer)
    q, k, v = inputs(grid, leading)
    out = VedaAttention(Sparsity("veda", 0.6), grid, leading, CPU, predictor).prepare(layer, k, v)(q.clone(), 0)
    stored = load_file(predictor)
    names = f"layers.{layer}.proj_q", f"layers.{layer}.proj_k"
    for head, tile in enumerate(nearest_plan(read_plans(predictor)[1], grid).tiles[layer]):
        one = [x[0, :, head].double() for x in (q, k, v)]
        matrices = [
            (stored[name][head].float() * stored[f"{name}.__scale"][head]).bfloat16().double() for name in names
        ]
        expected = masked(*one, veda_mask(*one[:2], grid, leading, tile, matrices, 0.6))
        assert relative_error(out[0, :, head], expected) < 0.045
        if grid[0] > 2:  # the tolerance tells the predictor's choice from that of the means alone
            untrained = veda_mask(*one[:2], grid, leading, tile, [0 * matrix for matrix in matrices], 0.6)
            assert relative_error(masked(*one, untrained), expected) > 0.1


@pytest.mark.parametrize("tile", [(4, 4, 8), (1, 8, 16), (32, 2, 2)])
def test_every_row_has_one_slot_and_the_slots_are_known_without_torch(tile):
    veda = Veda(Sparsity("veda"), (37, 15, 27), CPU, tile, leading=70)
    assert veda.order[veda.places].equal(torch.arange(70 + 37 * 15 * 27))
    assert len(veda.order) == 128 + tiled_slots((37, 15, 27), tile)
    assert veda.sizes.min() > 0


def test_a_fraction_of_a_tile_is_spread_over_the_query_tiles():
    assert kept_tiles(0.23, 1280, 10).tolist() == [2, 2, 2, 3, 2, 2, 3, 2, 2, 3]
    assert kept_tiles(0.01, 1280, 10).tolist() == [1] * 10
    assert kept_tiles(1, 1280, 20).tolist() == [20] * 20


@pytest.mark.parametrize(
    ("grid", "planned", "tile"),
    [
        ((37, 15, 27), (37, 24, 42), (2, 4, 16)),
        ((87, 24, 42), (102, 24, 42), (2, 4, 16)),
        ((102, 42, 24), (37, 42, 24), (2, 4, 16)),
        ((37, 32, 24), (37, 32, 24), (2, 16, 4)),
    ],
)
def test_the_plan_with_the_nearest_aspect_and_length_is_taken(grid, planned, tile):
    plans = tuple(TilePlan(one, (((2, 4, 16),),)) for one in [(37, 24, 42), (102, 24, 42), (37, 42, 24), (37, 24, 32)])
    assert nearest_plan(plans, grid) == (planned, ((tile,),))


def test_a_predictor_is_known_by_its_contents(predictor):
    (contents,) = read_contents(predictor)
    assert (contents.part, contents.variant) == ("veda_predictor", variant_for("veda_predictor", CONFIG))
    check_part("veda_predictor", predictor, CONFIG)
    with pytest.raises(UserError, match="another size"):
        check_part("veda_predictor", predictor, TransformerConfig())


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"layers.0.count_gain": torch.ones(HEADS)}, {}, "later kind"),
        ({}, {"format": "miowtion-veda-predictor-v2"}, "later kind"),
        ({}, {"format": "pt"}, "not a Veda predictor"),
        ({}, {"tile_conditions": "true"}, "for references"),
        ({}, {"plans": "{}"}, "there are none"),
        ({}, {"plans": json.dumps({"a": {"shapes": ["4x4x4"], "head_shape": []}})}, "does not hold 128"),
        ({}, {"num_heads": "2"}, "does not cover every head"),
        ({"layers.1.proj_k.__scale": torch.ones(1)}, {}, "wrong shape"),
    ],
)
def test_a_predictor_that_cannot_be_run_is_refused(predictor, tmp_path, tensors, metadata, cause):
    with safe_open(predictor, "pt") as file:
        save_file(load_file(predictor) | tensors, tmp_path / "other.safetensors", file.metadata() | metadata)
    with pytest.raises(UserError, match=cause):
        check_part("veda_predictor", tmp_path / "other.safetensors", CONFIG)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["sol", "veda"])
def test_the_kernels_match_their_twins(predictor, mode):
    grid, leading, device = (7, 18, 26), 150, torch.device("cuda")
    q, k, v = inputs(grid, leading).to(device, torch.bfloat16)
    given = Sparsity(mode, 0.3), grid, leading, device
    attention = SolAttention(*given) if mode == "sol" else VedaAttention(*given, predictor)
    out = attention.prepare(1, k, v)(q.clone(), 0)
    for method in [attention._method] if mode == "sol" else attention._methods.values():
        method.kernels = twin
    assert relative_error(out, attention.prepare(1, k, v)(q.clone(), 0)) < 0.06  # each rounds to FP8 in its own way
