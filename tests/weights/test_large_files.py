import json
import sys

import psutil
import pytest

from shared.weights.checkpoint import map_tensors


@pytest.mark.skipif(sys.platform == "win32", reason="the file would not be sparse")
def test_a_checkpoint_larger_than_all_memory_can_be_mapped(tmp_path):
    rows = (psutil.virtual_memory().total + psutil.swap_memory().total) // 2048 + 2**20
    header = json.dumps({"a.weight": {"dtype": "F16", "shape": [rows, 1024], "data_offsets": [0, rows * 2048]}})
    with (tmp_path / "large.safetensors").open("wb") as file:
        file.write((256).to_bytes(8, "little") + header.ljust(256).encode())
        file.seek(264 + rows * 2048 - 2)
        file.write(b"\x00\x3c")
    assert map_tensors(tmp_path / "large.safetensors")["a.weight"][-1, -2:].tolist() == [0, 1]
