import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from models.wan.config import TransformerConfig
from models.wan.names import with_official_names
from shared.errors import UserError
from shared.kernels.unpack import twin
from shared.kernels.unpack.types import PACKINGS
from shared.weights.checkpoint import map_tensors
from shared.weights.header import packed_block_bytes
from tests.measures import relative_error
from tests.weights.writers import CONFIG, WRITERS, expected_from, ggufs, load, note, output, quanto, random_weights
from tools.random_model import write_component
from tools.random_weights import random_blocks


@pytest.fixture
def file(tmp_path):
    return tmp_path / "vidéo 测试.weights"  # the contents tell the format, never the name


@pytest.mark.parametrize("kind", PACKINGS)
def test_random_blocks_unpack_as_gguf_does(kind, monkeypatch):
    monkeypatch.setattr(twin, "PIECE", 1024)
    packed = random_blocks(kind, 9, 512)
    expected = gguf.dequantize(packed.flatten(1).numpy(), gguf.GGMLQuantizationType[kind])
    assert torch.equal(twin.unpack(packed, torch.float32), torch.tensor(expected))


@pytest.mark.parametrize("layout", WRITERS)
def test_a_file_gives_the_output_of_its_dequantised_weights(file, layout):
    expected = expected_from(WRITERS[layout](file, random_weights()))
    assert TransformerConfig.from_path(file) == CONFIG
    for resident, pinned in [(2, 0), (0, 1)]:
        assert relative_error(output(load(file, "fp32", resident, pinned)), expected) < 1e-5


@pytest.mark.parametrize(
    "layout", ["kijai", "kijai-e5m2", "plain-e4m3", "quanto-int8", "gguf-k", "convrot", "mixed", "mixed-smoothed"]
)
@pytest.mark.parametrize(("precision", "limit"), [("bf16", 0.01), ("fp8", 0.04), ("int8", 0.015)])
@pytest.mark.slow
def test_a_quantised_file_runs_at_any_precision_from_any_place(file, layout, precision, limit):
    expected = expected_from(WRITERS[layout](file, random_weights()))
    resident = output(load(file, precision))
    assert relative_error(resident, expected) < limit
    assert torch.equal(output(load(file, precision, 0, 1)), resident)


@pytest.mark.parametrize("layout", ["scaled-older", "plain-e4m3", "gguf", "mixed"])
@pytest.mark.parametrize(
    "extras",
    [{"image_dim": 256, "image_positions": 6, "in_channels": 36}, {"control_channels": 96, "vace_layers": (0,)}],
)
def test_image_and_control_layers_are_read_too(file, layout, extras):
    expected = expected_from(WRITERS[layout](file, random_weights(replace(CONFIG, **extras))))
    assert relative_error(output(load(file, "fp32", 1, 1)), expected) < 1e-5


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        ("kijai", "fp8"),
        ("plain-e4m3", "fp8"),
        ("scaled-newer", "fp8"),
        ("quanto-int8", "int8"),
        ("gguf-k", "fp8"),
        ("comfy-int8", "int8"),
        ("convrot", "int8"),
        ("nvfp4", "bf16"),
        ("w6a8", "int8"),
    ],
)
def test_weights_are_used_as_stored_with_no_cache(file, home, layout, precision):
    WRITERS[layout](file, random_weights())
    stored = with_official_names(map_tensors(file))
    for places in [(2, 0), (0, 1)]:
        loaded = load(file, precision, *places)
        for index, block in enumerate(loaded.store.blocks):
            ours, theirs = block.tensors["ffn.0.weight"], stored[f"blocks.{index}.ffn.0.weight"]
            assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
    assert block.tensors["ffn.0.weight"].data_ptr() == loaded.sources[1].weights["ffn.0.weight"].data_ptr()
    assert not list(home.rglob("*.safetensors"))


@pytest.mark.parametrize("layout", ["gguf-k", "nvfp4", "w6a8", "mixed-smoothed"])
@pytest.mark.parametrize(("precision", "linear_bytes"), [("fp32", 4), ("int8", 1)])
def test_the_header_tells_the_size_of_a_packed_block(file, layout, precision, linear_bytes):
    WRITERS[layout](file, random_weights())
    largest = max(block.layout.bytes for block in load(file, precision).store.blocks)
    assert largest <= packed_block_bytes(file, linear_bytes) < 1.05 * largest


@pytest.mark.parametrize("layout", ["gguf-f16", "kijai", "pth", "convrot"])
def test_other_files_have_no_packed_blocks(file, layout):
    WRITERS[layout](file, random_weights())
    assert packed_block_bytes(file, 4) is None


def test_the_original_repos_shards_and_config(tmp_path, monkeypatch):
    monkeypatch.setattr("tools.random_model.SHARD_BYTES", 2**21)
    folder = tmp_path / "low_noise_model"
    write_component(folder, "diffusion_pytorch_model", {"num_heads": 2}, CONFIG.shapes(), torch.float32, "cpu")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    weights = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    assert relative_error(output(load(folder)), expected_from(weights)) < 1e-6
    (folder / "config.json").write_text(json.dumps({"num_heads": 4}), encoding="utf-8-sig")
    assert TransformerConfig.from_path(folder).heads == 4
    shards[1].unlink()
    with pytest.raises(UserError, match=f"{shards[1].name}.* is missing"):
        TransformerConfig.from_path(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_scale_2": torch.ones(())}, "NVFP4"),
        ({"weight_global_scale": torch.ones(())}, "NVFP4"),
        ({"weight_correction": torch.ones(512)}, "corrected w4a8"),
        ({"pre_quant_scale": torch.ones(255)}, "not one number for each input"),
        ({"weight_scale": torch.ones(4, 2)}, "block-scaled"),
        ({"weight_scale": torch.ones(1, 256)}, "block-scaled"),
        ({"comfy_quant": note({"format": "mxfp8"})}, 'as mxfp8, but its "weight" is I8'),
        ({"comfy_quant": note({"format": "svdquant_w4a4"})}, "svdquant_w4a4"),
        ({"comfy_quant": note({"format": "float8_e4m3fn", "convrot": True})}, "rotated float8_e4m3fn"),
        ({"comfy_quant": note({"format": "int8_tensorwise", "quarot": True})}, "quarot"),
        ({"comfy_quant": note({"quarot": True})}, "names no format"),
        ({"comfy_quant": note({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 128})}, "power of 4"),
        ({"comfy_quant": note({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 1024})}, "divides"),
        ({"comfy_quant": note({"format": "w6a8_int8"})}, "lacks.*weight_s_rel"),
        ({"comfy_quant": note([])}, "describes its quantisation"),
        ({"weight": torch.zeros(512, 256, dtype=torch.uint8)}, "U8"),
        ({"zero_point": torch.ones(1)}, "1 unknown.*zero_point"),
    ],
)
def test_an_unknown_layout_is_refused_by_name(file, change, message):
    WRITERS["lightx2v-int8"](file.with_suffix(""), random_weights())
    save_file(load_file(file.with_suffix("")) | {f"blocks.1.ffn.0.{name}": t for name, t in change.items()}, file)
    with pytest.raises(UserError, match=message):
        TransformerConfig.from_path(file)


def test_types_that_cannot_be_unpacked_are_refused_by_name(file):
    ggufs(file, random_weights(), ["TQ2_0"])
    with pytest.raises(UserError, match="as TQ2_0"):
        TransformerConfig.from_path(file)
    quanto(file, {"blocks.0.ffn.0.weight": torch.randn(256, 256)}, "qint4")
    with pytest.raises(UserError, match="quanto int4"):
        TransformerConfig.from_path(file)


@pytest.mark.parametrize(
    ("contents", "message"), [({"path": Path("x")}, "more than plain tensors"), ({"epoch": 3}, "not a flat table")]
)
def test_a_pickle_may_hold_only_tensors(file, contents, message):
    torch.save(contents, file)
    with pytest.raises(UserError, match=message):
        map_tensors(file)


@pytest.mark.parametrize("layout", ["comfy", "pth", "gguf", "gguf-f16"])
def test_a_file_cut_short_is_named_with_the_remedy(file, layout):
    WRITERS[layout](file, random_weights())
    whole = file.read_bytes()
    for length in (0, 6, 30, 1000, len(whole) // 2, len(whole) - 64):
        file.write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"{file.name}.*cut short.*Download it again"):
            TransformerConfig.from_path(file)


def test_headers_are_read_without_torch(tmp_path):
    for layout in ("pth", "gguf", "mixed"):
        WRITERS[layout](tmp_path / layout, random_weights())
    script = """
import pathlib, sys
import models.wan.lora, models.wan.text_config, models.wan.vae.config
from models.wan.config import TransformerConfig
print([TransformerConfig.from_path(file).dim for file in pathlib.Path(sys.argv[1]).iterdir()], "torch" in sys.modules)
"""
    command = [sys.executable, "-c", script, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.strip() == "[256, 256, 256] False", done.stderr
