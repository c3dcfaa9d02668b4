"""The sparse methods as their papers state them, on [heads, tokens, width] in the grid's own order, in fp64."""

from itertools import product
from math import ceil, floor, inf, log
from statistics import NormalDist

import torch


def means(x, blocks):
    return torch.stack([x[:, block].mean(1) for block in blocks], 1)


def number_of(blocks):
    """The block of each token."""
    numbers = torch.empty(sum(map(len, blocks)), dtype=torch.long)
    for number, block in enumerate(blocks):
        numbers[block] = number
    return numbers


def runs(tokens, size):
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


def masked(q, k, v, mask):
    return (q @ k.mT / q.shape[2] ** 0.5).masked_fill(~mask, -inf).softmax(2) @ v


def top(scores, count):
    return scores >= scores.sort(descending=True).values[..., count - 1 : count]


def sol(q, k, v, grid, density):
    def morton(token):
        t, y, x = token // (grid[1] * grid[2]), token // grid[2] % grid[1], token % grid[2]
        return sum((x >> b & 1) << 3 * b | (y >> b & 1) << 3 * b + 1 | (t >> b & 1) << 3 * b + 2 for b in range(10))

    blocks, s = runs(sorted(range(q.shape[1]), key=morton), 64), q.shape[2] ** -0.5
    q_i, k_j, of = means(q, blocks), means(k, blocks), number_of(blocks)
    spread = (s**2 * q_i**2 @ k_j.var(1, correction=0)[..., None] + 1e-6 * log(2) ** 2).sqrt()
    theta = s * q_i @ k_j.mean(1)[..., None] + NormalDist().inv_cdf(1 - density) * spread
    index = torch.arange(len(blocks))
    exact = (s * q_i @ k_j.mT > theta) | ((index[:, None] - index).abs() <= 1)
    near, far = (s * q @ k.mT).exp() * exact[:, of][..., of], (s * q @ k_j.mT).exp() * ~exact[:, of]
    sums, counts = torch.stack([v[:, block].sum(1) for block in blocks], 1), of.bincount()
    return (near @ v + far @ sums) / (near.sum(2) + (far * counts).sum(2))[..., None], exact


def sparge(q, k, v, grid, density):
    rows, columns = (runs(list(range(q.shape[1])), size) for size in (64, 128))
    scores = (means(q, rows) @ means(k - k.mean(1, keepdim=True), columns).mT / q.shape[2] ** 0.5).softmax(2)
    kept = top(scores, max(floor(density * len(columns)), 1))
    return masked(q, k, v, kept[:, number_of(rows)][..., number_of(columns)]), kept[..., torch.arange(len(rows)) // 2]


def vsa(q, k, v, grid, density, gate=0):
    cubes = {}
    for token, place in enumerate(product(*map(range, grid))):
        cubes.setdefault(tuple(axis // 4 for axis in place), []).append(token)
    blocks = list(cubes.values())
    coarse, of = (means(q, blocks) @ means(k, blocks).mT / q.shape[2] ** 0.5).softmax(2), number_of(blocks)
    kept = top(coarse, ceil(density * len(blocks)))
    return masked(q, k, v, kept[:, of][..., of]) + gate * (coarse @ means(v, blocks))[:, of], kept


def sla(q, k, v, grid, density):
    """The sparse branch."""
    rows, columns = (runs(list(range(q.shape[1])), size) for size in (128, 64))
    kept = top(means(q, rows) @ means(k - k.mean(1, keepdim=True), columns).mT, max(floor(density * len(columns)), 1))
    return masked(q, k, v, kept[:, number_of(rows)][..., number_of(columns)]), kept[:, torch.arange(len(columns)) // 2]


def sla_linear(q, k, v, weight, bias):
    similarity = q.softmax(-1) @ k.softmax(-1).mT
    return similarity @ v / (1e-5 + similarity.sum(-1, keepdim=True)) @ weight.T + bias


def radial_tiles(frames, n, gamma):
    tiles, place = torch.zeros(2 * [ceil(frames * n / 128)], dtype=torch.bool), torch.arange(n)
    for i, j in product(range(frames), repeat=2):
        d = abs(i - j)
        r = 2 ** n.bit_length() / 2 ** d.bit_length()
        on = ((place[:, None] - place).abs() <= max(gamma * r, 128)) & (r >= 128 or d % floor(128 / r) == 0)
        on |= d <= 1 or j == 0
        rows, columns = (i * n + place) // 128, (j * n + place) // 128
        for row, column in product(rows.unique(), columns.unique()):
            share = on[rows == row][:, columns == column].double().mean(0)
            tiles[row, column] |= (share > 1 / 3).sum() > 0.6 * (share > 0).sum()
    return tiles


def radial(q, k, v, grid, density):
    tiles, of = radial_tiles(grid[0], grid[1] * grid[2], 0.2), torch.arange(q.shape[1]) // 128
    return masked(q, k, v, tiles[of][:, of]), tiles[of[::64]][:, of[::64]]
