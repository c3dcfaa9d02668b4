import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from models.wan.config import TransformerConfig
from reelwright import Job, UserError
from reelwright.catalogue.definition import bundled_files, finetunes_folder, read_definitions
from reelwright.catalogue.model import find_model
from reelwright.job.settings import Settings
from reelwright.resolve.options import resolve
from shared.weights.header import read_shapes, weight_files
from tests.measures import DATA, manifest
from tools.hollow import write_hollow

# size, frames, fps, multiple, steps, shift, guidance, low-noise guidance, boundary, GB at 16 bits and at fp8
OFFICIAL = {
    "wan2.1-t2v-1.3b": ("832x480", 81, 16, 16, 50, 5, 5, None, None, 14.8, 14.8),
    "wan2.1-t2v-14b": ("1280x720", 81, 16, 16, 50, 5, 5, None, None, 40.5, 26.2),
    "wan2.1-i2v-14b-480p": ("832x480", 81, 16, 16, 40, 3, 5, None, None, 46.0, 29.6),
    "wan2.1-i2v-14b-720p": ("1280x720", 81, 16, 16, 40, 5, 5, None, None, 46.0, 29.6),
    "wan2.1-flf2v-14b": ("1280x720", 81, 16, 16, 50, 16, 5, None, None, 46.0, 29.6),
    "wan2.1-vace-1.3b": ("832x480", 81, 16, 16, 50, 16, 5, None, None, 16.2, 16.2),
    "wan2.1-vace-14b": ("1280x720", 81, 16, 16, 50, 16, 5, None, None, 46.6, 30.6),
    "wan2.2-ti2v-5b": ("1280x704", 121, 24, 32, 50, 5, 5, None, None, 22.8, 22.8),
    "wan2.2-t2v-a14b": ("1280x720", 81, 16, 16, 40, 12, 4, 3, 875, 69.1, 40.5),
    "wan2.2-i2v-a14b": ("1280x720", 81, 16, 16, 40, 5, 3.5, None, 900, 69.1, 40.5),
    "wan2.1-fun-inp-14b": ("832x480", 81, 16, 16, 50, 3, 6, None, None, 46.0, 46.0),
    "wan2.2-fun-inp-a14b": ("832x480", 81, 16, 16, 50, 5, 6, None, 900, 69.1, 40.5),
    "wan2.2-fun-vace-a14b": ("832x480", 81, 16, 16, 50, 12, 5, None, 875, 81.3, 46.6),
}
# The Fun models have the tensors of the models that they were trained from.
TRAINED_FROM = {
    "wan2.1-fun-inp-14b": "wan2.1-i2v-14b-480p",
    "wan2.2-fun-inp-a14b": "wan2.2-i2v-a14b",
    "wan2.2-fun-vace-a14b": "wan2.1-vace-14b",
}


@pytest.fixture
def folder(tiny_wan):
    return shutil.copytree(tiny_wan, Path("mine").absolute())


@pytest.fixture(autouse=True)
def without_leftovers(tmp_path):
    yield
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()


def published(name, naming="original"):
    return manifest(f"{name}.{naming}")["tensors"]


def hollow(path, shapes):
    """A file without data, from shapes or a manifest's name. Like a real one, it is stored as its name says."""
    formats = {"convrot": "rotated I8", "int8": "I8", "fp8": "F8_E4M3"}
    stored = next((stored for word, stored in formats.items() if word in Path(path).name), "F16")
    return write_hollow(Path(path).absolute(), published(shapes) if isinstance(shapes, str) else shapes, stored)


def define(path, **values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(values), encoding="utf-8-sig")
    return str(path)


def for_job(precision_chosen, folders, **options):
    job = Job(**{"prompt": "x", "model": "wan2.1-t2v-14b"} | options)
    return resolve(job, Settings(model_folders=folders), "cpu", find_model)[1].for_precision(precision_chosen)


@pytest.mark.parametrize("id", OFFICIAL)
def test_a_definition_has_the_shapes_of_its_manifests_and_the_official_defaults(id):
    model = find_model(id)
    for naming in ("original", "diffusers"):
        assert TransformerConfig.from_shapes(published(TRAINED_FROM.get(id, id), naming)) == model.spec.config
    job, sizes = model.definition.defaults, [model.for_precision(kind).download_bytes() for kind in ("bf16", "fp8")]
    assert OFFICIAL[id] == (
        *(job.size, job.frames, model.fps, model.definition.size_multiple),
        *(job.steps, job.shift, job.guidance, job.guidance_low, job.boundary),
        *(round(size / 1e9, 1) for size in sizes),
    )
    base = TRAINED_FROM.get(id, id)
    prefix = "镜头切换，镜头晃动，" if "flf2v" in id else "镜头晃动，" if "2.1-i2v" in base else ""  # noqa: RUF001
    assert job.negative_prompt.startswith(prefix + "色调艳丽")


def test_every_manifest_has_a_definition_and_all_share_their_encoders():
    names = {path.name.removesuffix(".original.json.gz") for path in DATA.glob("manifests/wan*b*.original.json.gz")}
    distilled = {id for id in bundled_files() if "fastwan" in id or "turbowan" in id}
    assert names | TRAINED_FROM.keys() == OFFICIAL.keys()
    animate = "wan2.2-animate2-14b", "wan2.2-animate2-14b-distilled"  # see tests/animate/test_animate_files.py
    wan = {id for id in bundled_files() if id.startswith("wan")}
    assert OFFICIAL.keys() == wan - {"wan2.1-fun-inp-1.3b", *distilled, *animate}
    files = [find_model(id).locations for id in wan]
    counts = [len({one[part] for one in files}) for part in ("text_encoder", "tokenizer", "vae")]
    assert counts == [1, 1, 2]


@pytest.mark.parametrize(
    ("id", "shapes", "name"),
    [
        *((id, id, "tuned") for id in ("wan2.1-t2v-1.3b", "wan2.1-t2v-14b", "wan2.1-flf2v-14b", "wan2.1-vace-14b")),
        ("wan2.1-i2v-14b-480p", "wan2.1-i2v-14b-480p", "tuned"),
        ("wan2.1-i2v-14b-720p", "wan2.1-i2v-14b-480p", "tuned_720P"),
        ("wan2.1-fun-inp-14b", "wan2.1-i2v-14b-480p", "Wan2.1-Fun-InP-14B_fp8_e4m3fn"),
        ("wan2.1-i2v-14b-480p", "wan2.1-i2v-14b-480p", "funny_cats"),
        ("wan2.2-ti2v-5b", "wan2.2-ti2v-5b", "tuned_720p"),
        ("wan2.2-fastwan-5b", "wan2.2-ti2v-5b", "FastWan2.2"),
        ("wan2.1-t2v-14b", "wan2.1-t2v-14b", "high_detail"),
    ],
)
def test_a_single_file_takes_the_rest_from_the_model_that_it_is_like(id, shapes, name):
    file = hollow(f"{name}.safetensors", shapes)
    model, official = find_model(file.name), find_model(id)
    assert (model.spec.config, model.definition.defaults) == (official.spec.config, official.definition.defaults)
    assert model.locations == official.locations | {"transformer": file}
    assert id in model.notices[-1]


@pytest.mark.parametrize(
    ("high", "low"),
    [
        ("a_high_noise.safetensors", "a_low_noise.safetensors"),
        ("Wan2_2-HIGH_KJ.safetensors", "Wan2_2-LOW_KJ.safetensors"),
        ("HighNoise/A14B-HighNoise-Q8.safetensors", "LowNoise/A14B-LowNoise-Q8.safetensors"),
    ],
)
def test_either_expert_finds_the_other(high, low):
    files = hollow(high, "wan2.2-t2v-a14b"), hollow(low, "wan2.2-t2v-a14b")
    for model in (find_model(high), find_model(low)):
        assert (model.locations["transformer"], model.locations.get("transformer_low")) == files
        assert (model.definition.defaults.boundary, model.definition.defaults.shift) == (875, 12)


def test_an_expert_without_a_partner():
    low = hollow("mix_low_noise.safetensors", "wan2.2-i2v-a14b")
    model = find_model(str(low))
    assert (model.locations.get("transformer_low"), model.locations["transformer"]) == (
        low,
        find_model("wan2.2-i2v-a14b").locations["transformer"],
    )
    merged = find_model(str(low.rename("merged.safetensors")))
    assert merged.locations.get("transformer_low") is None
    assert "runs every step alone" in merged.notices[0]


@pytest.mark.parametrize(
    ("id", "last"), [("wan2.2-i2v-a14b", "transformer_low"), ("wan2.1-i2v-14b-480p", "image_encoder")]
)
def test_files_come_in_the_order_that_saved_latents_are_keyed_by(id, last):
    assert list(find_model(id).locations) == ["transformer", "text_encoder", "tokenizer", "vae", last]


def test_a_model_with_other_inputs_is_refused():
    file = hollow("fun.safetensors", published("wan2.1-t2v-1.3b") | {"patch_embedding.weight": [1536, 48, 1, 2, 2]})
    with pytest.raises(UserError, match="takes 48 channels and makes 16"):
        find_model(str(file))


def test_a_folder_of_the_original_repos(tiny_wan):
    for expert in ("high", "low"):
        hollow(f"repo/{expert}_noise_model/diffusion_pytorch_model.safetensors", "wan2.2-i2v-a14b")
    hollow("repo/models_t5_umt5-xxl-enc-bf16.safetensors", "umt5-xxl")
    vae = hollow("repo/Wan2.1_VAE.safetensors", "wan2.1-vae")
    shutil.copytree(tiny_wan / "tokenizer", "repo/google/umt5-xxl")
    model = find_model("repo")
    assert (model.download_bytes(), model.definition.defaults.boundary) == (0, 900)
    assert (model.locations["transformer_low"].name, model.locations["vae"]) == ("low_noise_model", vae)
    vae.unlink()
    assert find_model("repo").download_bytes() == 507_600_000


def test_a_folder_of_unknown_shape_gets_wans_defaults(folder):
    model = find_model("mine")
    assert (model.id, model.definition.defaults.steps, model.vocabulary) == (str(folder), 50, None)
    assert (model.download_bytes(), model.definition.conditioning) == (0, "text")


def test_a_diffusers_folder_says_what_it_is(folder):
    define(folder / "model_index.json", expand_timesteps=True)
    assert (find_model("mine").definition.conditioning, find_model("mine").definition.size_multiple) == (
        "first_frame",
        16,
    )
    shutil.copytree(folder / "transformer", folder / "transformer_2")
    define(folder / "model_index.json", boundary_ratio=0.7)
    model = find_model("mine")
    assert (model.locations.get("transformer_low"), model.definition.defaults.boundary) == (
        folder / "transformer_2",
        700,
    )


def test_a_copy_of_the_demo_is_still_the_demo(root):
    shutil.copytree(root / "defaults/demo", "copy")
    copy, demo = find_model("copy"), find_model("demo")
    assert copy.definition.model_dump(exclude={"sources"}) == demo.definition.model_dump(exclude={"sources"})
    assert copy.locations["vae"] == Path("copy/vae").absolute()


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
    ("part", "shapes", "message"),
    [
        ("text_encoder", "umt5-xxl", "has width 4096.*has width 32"),
        ("vae", "wan2.2-vae", "takes 48 channels.*takes 16"),
        ("transformer_2", "wan2.1-t2v-1.3b", "transformer_low.*other shapes"),
    ],
)
def test_components_that_do_not_fit_are_refused(folder, part, shapes, message):
    shutil.rmtree(folder / part, ignore_errors=True)
    hollow(folder / part / "model.safetensors", shapes)
    with pytest.raises(UserError, match=message):
        find_model("mine")


def test_a_text_encoder_with_a_tensor_missing_is_refused(folder):
    shapes = read_shapes(folder / "text_encoder")
    del shapes["encoder.block.0.layer.0.SelfAttention.q.weight"]
    hollow(weight_files(folder / "text_encoder")[0], shapes)
    with pytest.raises(UserError, match=r"lacks.*SelfAttention\.q"):
        find_model("mine")


def test_the_download_is_the_smallest_that_serves_the_precision():
    names = {kind: for_job(kind, ()).locations["transformer"].stem for kind in ("fp8", "int8", "bf16", "fp32")}
    full, scaled = "wan2.1_t2v_14B_fp16", "wan2.1_t2v_14B_fp8_scaled"
    assert names == {"fp8": scaled, "int8": scaled, "bf16": full, "fp32": full}
    for id in OFFICIAL:
        assert len({find_model(id).for_precision(kind).download_bytes() for kind in ("fp8", "int8")}) == 1


def test_only_organisations_are_downloaded_from():
    sources = [part for definition in read_definitions().values() for part in definition.sources.values()]
    owners = {candidate.repo.split("/")[0] for part in sources for candidate in part if candidate.repo}
    for_wan = {"Wan-AI", "alibaba-pai", "Comfy-Org", "FastVideo", "QuantStack", "TurboDiffusion"}
    assert owners == for_wan | {"MiniMaxAI", "OpenVDN", "Veda-Sparse"}


@pytest.mark.parametrize("task", ["i2v", "t2v"])
def test_rotated_int8_files_are_found_and_preferred_at_int8(task):
    id = f"wan2.2-{task}-a14b"
    files = {
        kind: [hollow(f"Comfy/wan2.2_{task}_{expert}_noise_14B_{kind}.safetensors", id) for expert in ("high", "low")]
        for kind in ("int8_convrot", "fp8_scaled", "fp16")
    }
    stem = f"Comfy/wan2.2_{'image' if task == 'i2v' else 'text'}2video_14B"
    files["plain"] = [hollow(f"{stem}_{expert}_quanto_mbf16_int8.safetensors", id) for expert in ("high", "low")]
    text = hollow("Comfy/umt5_xxl_int8_convrot.safetensors", published("umt5-xxl", "diffusers"))
    photo = {"image": str(Path("photo.png").absolute())} if task == "i2v" else {}
    Image.new("RGB", (64, 64)).save("photo.png")

    def experts(precision):
        model = for_job(precision, "Comfy", model=id, **photo)
        assert model.locations["text_encoder"] == text
        assert "_14B_" not in model.download_notice()
        return [model.locations["transformer"], model.locations.get("transformer_low")]

    assert experts("fp8") == files["fp8_scaled"]
    for kind in ("int8_convrot", "fp16", "fp8_scaled", "plain"):
        assert experts("int8") == files[kind]
        for file in files[kind]:
            file.unlink()


def test_a_better_file_in_a_comfyui_install_wins_over_a_download():
    files = [
        hollow("Comfy/models/diffusion_models/wan/WAN2.1_t2v_14B_bf16.safetensors", "wan2.1-t2v-14b"),
        hollow("Comfy/models/text_encoders/umt5_xxl_fp16.safetensors", published("umt5-xxl", "diffusers")),
        hollow("Comfy/models/vae/wan_2.1_vae.safetensors", "wan2.1-vae"),
    ]
    model = for_job("fp8", "Comfy")
    assert [model.locations["transformer"], model.locations["text_encoder"], model.locations["vae"]] == files
    assert [source.path for source in model.missing_sources()] == ["tokenizer"]
    with files[0].open("r+b") as file:
        file.truncate(10**6)
    assert for_job("fp8", "Comfy").locations["transformer"].stem == "wan2.1_t2v_14B_fp8_scaled"


@pytest.mark.parametrize(("id", "version"), [("wan2.1-t2v-14b", "1"), ("wan2.2-ti2v-5b", "2")])
def test_kijais_encoder_and_vae_spare_a_download(id, version):
    text = hollow("Comfy/umt5-xxl-enc-bf16.safetensors", "umt5-xxl")
    vae = hollow(f"Comfy/Wan2_{version}_VAE_bf16.safetensors", f"wan2.{version}-vae")
    files = for_job("bf16", "Comfy", model=id).locations
    assert (files["text_encoder"], files["vae"]) == (text, vae)


def test_a_coarser_file_is_used_with_a_notice_unless_precision_was_asked_for():
    file = hollow("Wan2GP/ckpts/wan2.1_text2video_14B_quanto_mbf16_int8.safetensors", "wan2.1-t2v-14b")
    model = for_job("bf16", "Wan2GP")
    assert model.locations["transformer"] == file
    assert "quantised (int8)" in model.download_notice()
    assert "quantised" not in for_job("int8", "Wan2GP").download_notice()
    for options in ({"precision": "bf16"}, {"quality": "exact"}):
        assert for_job("bf16", "Wan2GP", **options).locations["transformer"].stem == "wan2.1_t2v_14B_fp16"


def test_a_finetune_overrides_its_base(cli):
    high = hollow(finetunes_folder() / "weights/high.safetensors", "wan2.2-t2v-a14b")
    low = {"repo": "me/harbour", "path": "low[1].safetensors", "bytes": 10**9}
    sources = {"transformer": "weights/high.safetensors", "transformer_low": low}
    path = define(
        finetunes_folder() / "Harbour.json", base="WAN2.2-t2v-a14b", sources=sources, defaults={"guidance": 1}
    )
    for model in (find_model("harbour"), find_model(path)):
        assert (model.locations["transformer"], model.locations["transformer_low"].name) == (high, "low[1].safetensors")
        defaults = model.definition.defaults
        assert (defaults.guidance, defaults.guidance_low, defaults.shift) == (1, None, 12)
    assert [line["download_bytes"] for line in cli("models")[1] if line["id"] == "harbour"] == [12_924_437_459]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"version": 2}, "Update Reelwright"),
        ({"base": "wan2.2-t2v-14b"}, "Did you mean"),
        ({"base": "bad"}, "not the id of another model"),
        ({"sourses": {}}, 'Did you mean "sources"'),
        ({"sources": []}, "must be an object"),
        ({"sources": {"vae": None}}, "lacks a path in sources.vae"),
        ({"sources": {"vea": "x"}}, "sources.vea"),
        ({"sources": {"vae": 5}}, "Expected keys and values"),
        ({"sources": {"vae": {"repo": "../..", "path": "x", "bytes": 1}}}, "not a hub id"),
        ({"sources": {"vae": {"repo": "a/b", "path": "../x", "bytes": 1}}}, "not within the repo"),
        ({"sources": {"vae": {"repo": "a/b", "path": "x"}}}, 'needs "bytes"'),
        ({"sources": {"transformer": "gone.safetensors"}}, "gone.safetensors"),
        ({"sources": {"transformer_low": "x"}}, "lacks defaults.boundary"),
        ({"defaults": {"steps": 0}}, "steps"),
        ({"conditioning": "vace"}, 'made for "text"'),
        ({"conditioning": "vase"}, 'Did you mean "vace"'),
        ({"family": "wann"}, 'family "wann" is unknown. Did you mean "wan"'),
        ({"transformer": {"dim": 1536}}, "transformer.ffn_dim is missing"),
        ({"transformer": {"dim": 128, "ffn_dim": 8, "heads": 1, "layers": 1, "blocks": 1}}, "transformer.blocks"),
        ({"sources": {"vae": "D:\new\vae.pth"}}, "a backslash starts an escape. Write a Windows path as"),
        ({"folder": "nowhere"}, "not a folder"),
    ],
)
def test_a_bad_finetune_is_explained_and_spoils_no_other(values, message):
    define(finetunes_folder() / "bad.json", **{"base": "wan2.1-t2v-1.3b"} | values)
    with pytest.raises(UserError, match=message):
        find_model("bad")
    assert read_definitions().keys() >= bundled_files().keys()
