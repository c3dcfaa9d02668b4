"""Reads a compiled kernel's machine code (SASS) with the disassembler that Triton ships."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from triton import knobs

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*)([^;]*);")


def instructions(kernel):
    """Each as (address, opcode, operands)."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    return [(int(address, 16), opcode, operands) for address, opcode, operands in INSTRUCTION.findall(listing)]


def matrix_loops(kernel):
    """How often each opcode occurs in each loop that uses the matrix unit, in the order of the code."""
    code, loops = instructions(kernel), []
    for end, opcode, operands in code:
        if opcode.startswith("BRA") and (start := int(re.search(r"0x\w+", operands)[0], 16)) < end:
            loops.append(Counter(opcode for address, opcode, _ in code if start <= address <= end))
    return [loop for loop in loops if any("MMA" in opcode for opcode in loop)]
