import mmap
import re
import sys
from pathlib import Path

import pytest
import torch

from models.wan.config import TransformerConfig
from models.wan.family import WanSpec
from reelwright.catalogue.spec import fits
from shared.errors import UserError
from shared.memory.disk_cache import DiskCache
from shared.weights.checkpoint import map_tensors
from shared.weights.header import read_json
from tests.weights.writers import CONFIG, WRITERS, random_weights


def permissions_of_mappings(folder):
    return {line.split()[1] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's map")
@pytest.mark.parametrize("layout", ["convrot", "pth", "gguf"])
def test_files_and_cached_blocks_are_mapped_shared_and_read_only(tmp_path, layout):
    WRITERS[layout](tmp_path / "file", random_weights())
    tensors = map_tensors(tmp_path / "file")
    cached = DiskCache(tmp_path / "cache", 1, 2**30, mapped=True).put("key", tensors)
    assert cached.keys() == tensors.keys()
    assert permissions_of_mappings(tmp_path / "file") == permissions_of_mappings(tmp_path / "cache") == {"r--s"}


def test_the_product_uses_no_loader_that_maps_copy_on_write():
    root = Path(__file__).parents[2]
    for file in (file for package in ("shared", "models", "reelwright") for file in (root / package).rglob("*.py")):
        source = file.read_text(encoding="utf-8")
        assert not re.findall(r"safe_open|load_file|torch\.load\(|from_pretrained\((?!\s*None,)", source), file


def test_small_cache_entries_may_be_written_to(tmp_path):
    cache = DiskCache(tmp_path, 1, 2**20)
    cache.put("key", {"x": torch.ones(3)})["x"].add_(1)
    assert cache.get("key")["x"].add_(2).tolist() == [3, 3, 3]


def test_a_pickles_views_keep_their_offsets_and_strides(tmp_path):
    whole = torch.randn(6, 8)
    tensors = {"turned": whole.T, "part": whole[2:, 1::2], "one": torch.tensor(3), "none": torch.empty(0, 2)}
    torch.save(tensors | {"parameter": torch.nn.Parameter(whole.half())}, tmp_path / "file")
    torch.testing.assert_close(map_tensors(tmp_path / "file"), tensors | {"parameter": whole.half()}, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["comfy", "pth", "gguf"])
def test_a_refusal_by_the_system_is_neither_damage_nor_another_model(tmp_path, monkeypatch, layout):
    def refuse(*arguments, **options):
        raise OSError(1455, "The paging file is too small for this operation to complete")

    WRITERS[layout](file := tmp_path / "file", random_weights())
    message = "could not read.*paging file is too small.*may be sound"
    with monkeypatch.context() as patch:
        patch.setattr(mmap, "mmap", refuse)
        with pytest.raises(UserError, match=message):
            map_tensors(file)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)
        spec = WanSpec(CONFIG, "text")
        for read in (TransformerConfig.from_path, read_json, lambda path: fits(spec, "transformer", path)):
            with pytest.raises(UserError, match=message):
                read(file)
