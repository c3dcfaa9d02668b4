import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from models.wan.config import TransformerConfig
from reelwright import UserError
from reelwright.catalogue import find_model
from reelwright.components import require_text_to_video
from shared.weights.header import read_shapes, weight_files


@pytest.fixture
def folder(tiny_wan):
    return shutil.copytree(tiny_wan, Path("mine").absolute())


def manifest_config(root, name):
    manifest = json.loads(gzip.decompress((root / f"tests/data/manifests/{name}.original.json.gz").read_bytes()))
    return TransformerConfig.from_shapes(manifest["tensors"])


@pytest.mark.parametrize(("id", "size"), [("wan2.1-t2v-1.3b", "832x480"), ("wan2.1-t2v-14b", "1280x720")])
def test_a_single_file_takes_the_rest_from_the_definition_with_its_shapes(root, monkeypatch, id, size):
    Path("tuned.safetensors").touch()
    monkeypatch.setattr(TransformerConfig, "from_path", lambda path: manifest_config(root, id))
    monkeypatch.setattr("reelwright.catalogue._config", lambda definition: definition.transformer)
    model, official = find_model("tuned.safetensors"), find_model(id)
    assert model.config == official.config
    assert model.definition.defaults.size == size
    assert model.locations == replace(official.locations, transformer=Path("tuned.safetensors").absolute())
    assert 11e9 < model.download_bytes() < 12e9


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("wan2.1-i2v-14b-480p", "image-to-video"),
        ("wan2.2-i2v-a14b", "image-to-video"),
        ("wan2.1-vace-1.3b", "VACE"),
        ("wan2.2-ti2v-5b", "TI2V"),
    ],
)
def test_other_variants_are_refused_by_name(root, name, kind):
    with pytest.raises(UserError, match=kind):
        require_text_to_video(Path(name), manifest_config(root, name))


def test_a_folder_of_unknown_shape_gets_wans_defaults(folder):
    model = find_model("mine")
    assert (model.id, model.definition.defaults.steps, model.vocabulary) == (str(folder), 50, None)
    assert model.download_bytes() == 0


def test_a_copy_of_the_demo_is_still_the_demo(root):
    shutil.copytree(root / "defaults/demo", "copy")
    assert find_model("copy").definition == find_model("demo").definition


def test_two_experts_are_refused(folder):
    (folder / "transformer_2").mkdir()
    with pytest.raises(UserError, match="two experts"):
        find_model("mine")


@pytest.mark.parametrize("part", ["transformer", "text_encoder", "vae"])
def test_a_file_cut_short_is_named(folder, part):
    file = weight_files(folder / part)[0]
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(UserError, match=f"{part}.{file.name}.*Download it again"):
        find_model("mine")


def test_a_missing_component_is_named(folder):
    shutil.rmtree(folder / "tokenizer")
    with pytest.raises(UserError, match="lacks tokenizer/"):
        find_model("mine")


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("text_encoder", {"encoder.block.0.layer.0.SelfAttention.q.weight": None}, "lacks.*SelfAttention.q"),
        ("text_encoder", {"shared.weight": (4, 7), "encoder.embed_tokens.weight": None}, "has width 7"),
        ("vae", {"decoder.conv_in.weight": (4, 7, 3, 3, 3)}, "takes 7 channels"),
    ],
)
def test_components_that_do_not_fit_are_refused(folder, part, changes, message):
    shapes = read_shapes(folder / part) | changes
    for file in (folder / part).glob("*.safetensors*"):
        file.unlink()
    tensors = {name: np.zeros(shape, np.float16) for name, shape in shapes.items() if shape}
    save_file(tensors, folder / part / "model.safetensors")
    with pytest.raises(UserError, match=message):
        find_model("mine")
