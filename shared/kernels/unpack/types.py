"""The packed types. A packed matrix is uint8 [rows, blocks, bytes], and no two types share a block's size."""

from typing import NamedTuple

GROUP = 16  # in every type, this many neighbouring values share a scale


class Packing(NamedTuple):
    name: str
    values: int  # in a block
    bytes: int


PACKINGS = {
    packing.name: packing
    for packing in (
        Packing("Q8_0", 32, 34),
        Packing("Q5_1", 32, 24),
        Packing("Q5_0", 32, 22),
        Packing("Q4_1", 32, 20),
        Packing("Q4_0", 32, 18),
        Packing("Q6_K", 256, 210),
        Packing("Q5_K", 256, 176),
        Packing("Q4_K", 256, 144),
        Packing("Q3_K", 256, 110),
        Packing("Q2_K", 256, 84),
    )
}
BY_BYTES = {packing.bytes: packing for packing in PACKINGS.values()}
