"""Headers that state impossible sizes, and GGUF files whose converter reshaped tensors."""

import json
import struct
import zipfile
from dataclasses import replace

import gguf
import pytest
import torch

from models.wan.config import TransformerConfig
from shared.errors import UserError
from shared.weights.checkpoint import map_tensors
from shared.weights.gguf_file import read_gguf_vocabulary
from shared.weights.header import read_header
from tests.measures import relative_error
from tests.weights.writers import CONFIG, WRITERS, expected_from, load, output, random_weights

HUGE = 2**40
STRING, ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
EVERY_LAYER = replace(CONFIG, dim=512, layers=1, heads=4, image_dim=32, image_positions=6, in_channels=36)


def gguf_start(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def name(text):
    return struct.pack("<Q", len(text)) + text.encode()


def safetensors_start(table):
    text = table if isinstance(table, str) else json.dumps(table)
    return name(text)


def tensor(shape, size, key="a"):
    return safetensors_start({key: {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}})


IMPOSSIBLE = {
    "tensors": (gguf_start(tensors=HUGE), "1,099,511,627,776 tensors"),
    "keys": (gguf_start(keys=HUGE), "metadata keys"),
    "name": (gguf_start(keys=1) + struct.pack("<Q", 2**22), "bytes in a name"),
    "string": (gguf_start(keys=1) + name("a") + struct.pack("<IQ", STRING, 2**63), "bytes in a string"),
    "array": (gguf_start(keys=1) + name("a") + struct.pack("<IIQ", ARRAY, 0, HUGE), "items in an array"),
    "strings": (gguf_start(keys=1) + name("a") + struct.pack("<IIQ", ARRAY, STRING, 2**21), "items in an array"),
    "axes": (gguf_start(tensors=1) + name("a") + struct.pack("<I", 2**31), "axes"),
    "axis": (gguf_start(tensors=1) + name("a") + struct.pack("<IQIQ", 1, HUGE, 0, 0), "incomplete"),
    "alignment": (gguf_start(keys=1) + name("general.alignment") + struct.pack("<II", 4, 0), "alignment of 0"),
    "safetensors-table": (struct.pack("<Q", HUGE), "header is incomplete"),
    "safetensors-nesting": (safetensors_start("[" * 100_000), "recursion"),
    "safetensors-axes": (tensor([2**39] * 100_000, 1), "impossible shape"),
    "safetensors-axis": (tensor([0, 2**70], 0), "impossible shape"),
    "safetensors-bytes": (tensor([2**39], 2**39), "incomplete"),
    "safetensors-marker": (tensor([2**22], 2**22, "a.comfy_quant"), "too long for a marker"),
}


@pytest.mark.parametrize("case", IMPOSSIBLE)
def test_an_impossible_count_or_length_is_refused_where_it_is_stated(tmp_path, case):
    start, message = IMPOSSIBLE[case]
    with (tmp_path / "file").open("wb") as file:
        file.write(start)
        file.truncate(2**24)  # zeros, which parse as endless empty entries
    with pytest.raises(UserError, match=f"{message}.*Download it again"):
        read_header(tmp_path / "file")


def test_an_impossible_length_in_a_pickle_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x04\x8e" + struct.pack("<Q", 2**60))
    with pytest.raises(UserError, match="Download it again"):
        read_header(tmp_path / "file")


def test_gguf_tensors_are_those_that_the_gguf_library_reads(tmp_path):
    WRITERS["gguf"](tmp_path / "file", random_weights(), vocabulary=100)
    tables = read_header(tmp_path / "file").entries, map_tensors(tmp_path / "file")
    for theirs in gguf.GGUFReader(tmp_path / "file").tensors:
        entry, ours = (table[theirs.name] for table in tables)
        assert entry.type == theirs.tensor_type.name
        assert ours.view(torch.uint8).numpy().tobytes() == theirs.data.tobytes()


@pytest.mark.parametrize("pieces", [0, 100])
def test_a_ggufs_vocabulary_is_read(tmp_path, pieces):
    WRITERS["gguf"](tmp_path / "file", {"a.bias": torch.ones(4)}, vocabulary=pieces)
    assert read_gguf_vocabulary(tmp_path / "file") == [(f"piece{index}", 0.5) for index in range(pieces)]


def converted(path, weights, reshape):
    """Writes a GGUF file that records no true shapes. Returns the real values."""
    writer, real = gguf.GGUFWriter(path, "wan"), {}
    writer.add_custom_alignment(64)
    for key, weight in weights.items():
        values = reshape(key, weight).contiguous().numpy()
        kind = gguf.GGMLQuantizationType["F16" if values.shape[-1] % 32 else "Q8_0"]
        data = gguf.quantize(values, kind)
        writer.add_tensor(key, data, raw_dtype=kind)
        real[key] = torch.tensor(gguf.dequantize(data, kind)).reshape(weight.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return real


RESHAPES = {
    "outer-axes-folded": lambda key, t: t.flatten(0, 1) if t.ndim == 5 else t,
    "no-axes-of-one": lambda key, t: t.squeeze(),
    "convolution-as-matrix": lambda key, t: t.flatten(1) if t.ndim > 2 else t,
    "always-four-axes": lambda key, t: t.squeeze()[(None,) * (4 - t.squeeze().ndim)],
    "rows-of-256": lambda key, t: t if t.numel() % 256 else t.reshape(-1, 256),
}


@pytest.mark.parametrize("reshape", RESHAPES)
def test_a_gguf_whose_tensors_differ_only_by_a_reshape_loads(tmp_path, reshape):
    real = converted(tmp_path / "file", random_weights(EVERY_LAYER), RESHAPES[reshape])
    assert TransformerConfig.from_path(tmp_path / "file") == EVERY_LAYER
    loaded = load(tmp_path / "file", "fp32", 0, 1)
    assert loaded.sources[0].weights["ffn.0.weight"].dtype == torch.uint8  # still packed
    assert relative_error(output(loaded), expected_from(real)) < 1e-5


@pytest.mark.parametrize(
    ("key", "turn"),
    [
        ("blocks.1.ffn.0.weight", lambda t: t.T),
        ("blocks.1.ffn.2.weight", lambda t: t.T),  # which has rows of 256
        ("blocks.1.modulation", lambda t: t[0].T),
        ("patch_embedding.weight", lambda t: t.flatten(1).T),
        ("patch_embedding.weight", lambda t: t[:, :, 0].permute(0, 2, 3, 1)),
    ],
)
def test_a_transposed_tensor_is_no_reshape(tmp_path, key, turn):
    converted(tmp_path / "file", random_weights(), lambda name, t: turn(t) if name == key else t)
    with pytest.raises(UserError, match=r"wrong shape|Width 64"):
        TransformerConfig.from_path(tmp_path / "file")


def test_skipping_extras_keeps_a_marked_layers_bias(tmp_path):
    weights = {"layer.weight": torch.randn(64, 64), "layer.bias": torch.randn(64)}
    real = WRITERS["comfy-int8"](tmp_path / "file", weights, extra="weight_peak")
    assert real.keys() == weights.keys() and torch.equal(real["layer.bias"], weights["layer.bias"])
