"""The packed weight formats. A GGUF matrix is uint8 [rows, blocks, bytes], and `bytes` identifies its type."""

from typing import NamedTuple

GROUP = 16  # in every GGUF type, this many neighbouring values share a scale


class Packing(NamedTuple):
    """One of GGUF's quantised types."""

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


class ComfyPacking(NamedTuple):
    """One of ComfyUI's packed formats. Unlike GGUF, they keep the codes and their scales in separate tensors."""

    name: str  # the `format` in a file's marker
    bits: int  # of a weight's code
    padding: int  # both sides of the matrix are padded to a multiple of this
    is_int8: bool  # it unpacks to rotated INT8 with a scale for each row


COMFY_PACKINGS = {
    packing.name: packing
    for packing in (
        ComfyPacking("mxfp8", bits=8, padding=32, is_int8=False),
        ComfyPacking("nvfp4", bits=4, padding=16, is_int8=False),
        ComfyPacking("convrot_w4a4", bits=4, padding=1, is_int8=True),
        ComfyPacking("asym_w4a8_int8", bits=4, padding=1, is_int8=True),
        ComfyPacking("w6a8_int8", bits=6, padding=1, is_int8=True),
    )
}
