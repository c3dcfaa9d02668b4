"""Which model a file is taken for, with the real shapes and the names that files are published under."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
from diffusers import WanAnimateTransformer3DModel
from safetensors.torch import save_file

from models.wan.config import TransformerConfig
from models.wan.loading import LoadedTransformer
from models.wan.transformer import WanTransformer
from reelwright.catalogue.model import find_model
from reelwright.job.settings import Settings
from reelwright.render.disk_caches import block_cache
from shared.errors import UserError
from shared.weights.precision import Precision
from tests.measures import manifest
from tools.hollow import write_hollow
from tools.random_animate import COMFY_METADATA, as_official, empty_transformer

BASE = "wan2.2-animate2-14b"
DISTILLED = "wan2.2-animate2-14b-distilled"
I2V = "wan2.1-i2v-14b-480p"


@cache
def shapes_in(naming):
    if naming == "diffusers":
        return {name: tuple(tensor.shape) for name, tensor in empty_transformer().state_dict().items()}
    shapes = manifest(f"{I2V}.original")["tensors"]
    return as_official(shapes) if naming == "official" else shapes


def published(name, naming="i2v", stored="BF16"):
    """A hollow file. ComfyUI's naming is that of I2V, with a note in the metadata."""
    metadata = COMFY_METADATA if naming == "comfy" else {}
    return str(write_hollow(Path("models", name).absolute(), shapes_in(naming), stored, metadata))


def definition(base, transformer):
    Path("mine.json").write_text(json.dumps({"base": base, "sources": {"transformer": transformer}}))
    return "mine.json"


@pytest.mark.parametrize("naming", ["official", "comfy", "diffusers"])
def test_all_three_namings_load_at_the_real_shapes(naming):
    assert len(shapes_in(naming)) == 1303
    path = published("renamed_base.safetensors", naming)
    spec = find_model(path).spec
    assert spec == find_model(BASE).spec

    meta = torch.device("meta")
    loaded = LoadedTransformer(Path(path), spec.config, Precision(torch.bfloat16, torch.bfloat16), meta, block_cache())
    assert len(loaded.sources) == 40
    assert all(source.weights.keys() == spec.config.block_shapes("blocks.0").keys() for source in loaded.sources)
    assert loaded.block(39, meta).cross_attn.takes_image


PUBLISHED = [
    ("wan_animate_2_bf16.safetensors", "official", "BF16", BASE),
    ("wan_animate_2_bf16_distillation.safetensors", "official", "BF16", DISTILLED),
    ("wan_animate_2_distill_int8_convrot.safetensors", "comfy", "rotated I8", DISTILLED),
    ("Wan2.2-Animate-2-14B-Q4_K_M.gguf", "i2v", "Q4_K", BASE),
    ("Wan-Animate-2-14B-TURBO-Q4_K_M.gguf", "i2v", "Q4_K", DISTILLED),
    pytest.param("wan_animate_2_int8_convrot.safetensors", "comfy", "rotated I8", BASE, marks=pytest.mark.slow),
    pytest.param("wan2.2_animate2_14B_mbf16.safetensors", "official", "BF16", BASE, marks=pytest.mark.slow),
    pytest.param(
        "wan2.2_animate2_14B_distilled_int8_convrot (1).safetensors", "official", "rotated I8", DISTILLED,
        marks=pytest.mark.slow,
    ),
]  # fmt: skip


@pytest.mark.parametrize(("name", "naming", "stored", "model"), PUBLISHED)
def test_a_published_file_serves_its_own_model_and_no_other(name, naming, stored, model):
    path = published(name, naming, stored)
    given = find_model(path)
    assert given.spec == find_model(model).spec
    assert given.definition.defaults == find_model(model).definition.defaults

    settings = Settings(model_folders=(str(Path(path).parent),))
    served = [id for id in (BASE, DISTILLED, I2V) if find_model(id, settings).locations["transformer"] == Path(path)]
    assert served == [model]


def test_an_image_to_video_file_stays_one():
    path = published("wan2.1_i2v_480p_14B_bf16.safetensors")
    assert find_model(path).spec.conditioning == "image"
    assert find_model(BASE, Settings(model_folders=(str(Path(path).parent),))).locations["transformer"] != Path(path)


@pytest.mark.parametrize(
    ("base", "name", "naming", "message"),
    [
        (I2V, "harbour.safetensors", "comfy", "is Animate 2, which has the shapes of image-to-video"),
        (BASE, "wan2.1_i2v_480p_14B_bf16.safetensors", "i2v", "is an image-to-video model by its name"),
        (BASE, "wan_animate_2_distill_bf16.safetensors", "comfy", "is distilled Animate 2 by its name"),
    ],
)
def test_a_definition_cannot_run_one_as_another(base, name, naming, message):
    with pytest.raises(UserError, match=message):
        find_model(definition(base, published(name, naming)))


def test_a_file_that_could_be_base_or_distilled_is_not_guessed_at():
    path = published("harbour.safetensors", "official")
    with pytest.raises(UserError, match='Put "base" or "distilled" in its name'):
        find_model(path)
    assert find_model(definition(DISTILLED, path)).spec == find_model(DISTILLED).spec


def test_the_bare_transformer_refuses_its_tensors():
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes_in("official").items()}
    with pytest.raises(UserError, match="Animate 2's, which needs a driving video"):
        WanTransformer.from_state_dict(tensors)


def test_the_first_animate_is_refused_by_name():
    with torch.device("meta"):
        diffusers_shapes = {
            name: t.shape for name, t in WanAnimateTransformer3DModel(num_layers=5).state_dict().items()
        }
    with pytest.raises(UserError, match="is the first Wan Animate"):
        TransformerConfig.from_shapes(diffusers_shapes)

    shapes = shapes_in("i2v") | {"pose_patch_embedding.weight": (5120, 16, 1, 2, 2)}
    path = write_hollow(Path("wan2.2_animate_14B_bf16.safetensors"), shapes)
    with pytest.raises(UserError, match=f"is the first Wan Animate.*--model {DISTILLED}"):
        find_model(str(path))

    lora = Path("wan2.2_animate_relighting_lora.safetensors")
    save_file({f"blocks.0.self_attn.o.lora_{half}.weight": torch.zeros(5120, 1) for half in "AB"}, lora)
    with pytest.raises(UserError, match="is for the first Wan Animate"):
        find_model(BASE).spec.inspect_lora(lora)
