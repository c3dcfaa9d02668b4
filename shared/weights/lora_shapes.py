"""What the shapes of an adapter's tensors say: the matrix that it was made for, and its memory. Needs no torch.

`Roles` holds the shapes of one change's tensors, by the roles that `lora_keys.py` gives them.
"""

from collections.abc import Mapping
from math import prod

from shared.weights.lora_keys import LOHA, LOKR, RANK_MULTIPLE

Shape = tuple[int, ...]
Roles = Mapping[str, Shape]

PIECE = 2**22  # numbers that a LoKr or LoHa works on at a time
_PIECE_BYTES = 16 * PIECE  # the last piece, and the next one's copies in fp32 before and after its rotation
_ALIGNMENT = 256  # bytes that a tensor may waste in a block's buffer


class BrokenChange(ValueError):
    """A change lacks one of its tensors, or they do not fit together."""


def made_for(roles: Roles) -> list[Shape]:
    """The matrix, as [outputs, inputs], that each of the change's products gives. A plain difference is no product."""
    matrices = []
    if roles.keys() & {"up", "down"}:
        matrices.append(_product(roles, "up", "down"))
    if roles.keys() & LOKR:
        outer, inner = _lokr_factor(roles, "lokr_w1"), _lokr_factor(roles, "lokr_w2")
        matrices.append((outer[0] * inner[0], outer[1] * inner[1]))
    if roles.keys() & LOHA:
        first = _product(roles, "hada_w1_a", "hada_w1_b")
        if first != _product(roles, "hada_w2_a", "hada_w2_b"):
            raise BrokenChange
        matrices.append(first)
    if prod(roles.get("alpha", ())) != 1 or not (matrices or "diff" in roles):
        raise BrokenChange
    return matrices


def stored_bytes(roles: Roles, target: Shape) -> int:
    """What a change adds to a block, at 16 bits."""
    if len(target) != 2:
        return 4 * prod(target) + _ALIGNMENT
    total = 0
    rank = roles["down"][0] if "down" in roles else 0
    if "diff" in roles:  # a whole matrix of differences is held as a product of full rank
        rank += min(target)
    if rank:
        padded_rank = rank + -rank % RANK_MULTIPLE
        # Two factors at 16 bits, and a scale in fp32 for each rank.
        total += padded_rank * (2 * sum(target) + 4) + 3 * _ALIGNMENT
    factors = [shape for role, shape in roles.items() if role in LOHA or role.startswith("lokr_w2")]
    if roles.keys() & LOKR:
        factors.append(_lokr_factor(roles, "lokr_w1"))  # it is small, so it is held multiplied out
    return total + sum(2 * prod(shape) + _ALIGNMENT for shape in factors)


def working_bytes(roles: Roles, target: Shape) -> int:
    """The temporaries of a change's LoKr or LoHa branch, at 16 bits. 0 if it has neither."""
    if roles.keys() & LOHA:
        rank = roles["hada_w1_b"][0] * roles["hada_w2_b"][0]
        return _PIECE_BYTES + 2 * (rank * sum(target) if loha_runs_as_low_rank(rank, target) else prod(target))
    return _PIECE_BYTES if roles.keys() & LOKR else 0


def loha_runs_as_low_rank(rank: int, matrix: Shape) -> bool:
    """Whether two factors of this rank take less memory and arithmetic than the whole matrix."""
    return rank * sum(matrix) < prod(matrix)


def _product(roles: Roles, up_role: str, down_role: str) -> Shape:
    """The shape of `up @ down`. A convolution's trailing axes count as inputs."""
    up, down = roles.get(up_role, ()), roles.get(down_role, ())
    if len(up) < 2 or len(down) < 2 or not prod(up[1:]) == down[0] > 0:
        raise BrokenChange
    return up[0], prod(down[1:])


def _lokr_factor(roles: Roles, role: str) -> Shape:
    """The shape of one of a LoKr's two factors, which is stored either whole or as a low-rank product."""
    if role not in roles:
        return _product(roles, f"{role}_a", f"{role}_b")
    shape = roles[role]
    if len(shape) < 2 or roles.keys() & {f"{role}_a", f"{role}_b"}:
        raise BrokenChange
    return shape[0], prod(shape[1:])
