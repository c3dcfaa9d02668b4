"""The files that users own, under the names that their publishers give them."""

import errno
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from reelwright import Job, UserError
from reelwright.catalogue import index
from reelwright.catalogue.definition import finetunes_folder, read_definition
from reelwright.catalogue.local_files import list_loras
from reelwright.catalogue.model import find_model
from reelwright.cli.main import commands
from reelwright.job.settings import Settings
from reelwright.resolve.options import resolve
from shared.weights import containers
from tests.catalogue.test_catalogue import define, hollow, published, without_leftovers  # noqa: F401
from tools.hollow import write_hollow

COMFY = Settings(model_folders="Comfy")
SMALL = "wan2.1-t2v-1.3b"
CLIP = {"visual.patch_embedding.weight": [1280, 3, 14, 14], "visual.cls_embedding": [1, 1, 1280]}

# By model and part: names from Comfy-Org, Kijai, QuantStack, city96, bullerwins and WanGP.
PUBLISHED_NAMES = {
    ("wan2.1-t2v-1.3b", "transformer"): """Wan2_1-T2V-1_3B_fp32 Wan2_1-T2V-1_3B_fp8_e4m3fn wan2.1_t2v_1.3B_bf16
        wan2.1_text2video_1.3B_mbf16 Wan2.1-T2V-1.3B-Q8_0.gguf""",
    ("wan2.1-t2v-14b", "transformer"): """Wan2_1-T2V-14B_fp8_e4m3fn Wan2_1-T2V-14B_fp8_e4m3fn_scaled_KJ
        wan2.1-t2v-14b-Q4_K_S.gguf wan2.1-t2v-14b-F16.gguf wan2.1_text2video_14B_quanto_mfp16_int8""",
    ("wan2.1-i2v-14b-480p", "transformer"): """Wan2_1-I2V-14B-480P_fp8_e5m2 wan2.1-i2v-14b-480p-Q5_1.gguf
        wan2.1_image2video_480p_14B_quanto_mbf16_int8 wan2.1_i2v_480p_14B_fp8_scaled""",
    ("wan2.1-i2v-14b-720p", "transformer"): "Wan2_1-I2V-14B-720P_fp8_e4m3fn wan2.1_image2video_720p_14B_mbf16",
    ("wan2.1-flf2v-14b", "transformer"): """wan2.1_FLF2V_720p_14B_quanto_mbf16_int8 Wan2_1-FLF2V-14B-720P_fp16
        wan2.1-flf2v-14b-720p-Q3_K_M.gguf""",
    ("wan2.1-vace-14b", "transformer"): "Wan2.1_14B_VACE-Q6_K.gguf wan2.1_Vace_14B_mbf16",
    ("wan2.2-ti2v-5b", "transformer"): """Wan2.2-TI2V-5B-Q4_K_M.gguf Wan2_2-TI2V-5B_fp8_e4m3fn_scaled_KJ
        wan2.2_text2video_5B_quanto_mbf16_int8""",
    ("wan2.2-fastwan-5b", "transformer"): "Wan2_2-TI2V-5B-FastWanFullAttn_bf16",
    ("wan2.2-i2v-a14b", "transformer"): """wan2.2_i2v_high_noise_14B_Q4_K_M.gguf Wan2_2-I2V-A14B-HIGH_bf16
        Wan2.2-I2V-A14B-HighNoise-Q2_K.gguf wan2.2_image2video_14B_high_quanto_mbf16_int8""",
    (
        "wan2.2-t2v-a14b",
        "transformer",
    ): "Wan2_2-T2V-A14B_HIGH_fp8_e4m3fn_scaled_KJ wan2.2_t2v_high_noise_14B_int8_convrot",
    (
        "wan2.2-t2v-a14b",
        "transformer_low",
    ): "Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ wan2.2_t2v_low_noise_14B_nvfp4_mixed",
    (SMALL, "text_encoder"): """umt5_xxl_fp8_e4m3fn_scaled umt5-xxl-enc-bf16 umt5-xxl-encoder-Q5_K_M.gguf
        models_t5_umt5-xxl-enc-quanto_int8 models_t5_umt5-xxl-enc-bf16.pth umt5_xxl_int8_convrot""",
    (SMALL, "vae"): "wan_2.1_vae Wan2_1_VAE_fp32 Wan2.1_VAE.pth",
    ("wan2.1-flf2v-14b", "image_encoder"): """clip_vision_h open-clip-xlm-roberta-large-vit-huge-14_visual_fp16
        models_clip_open-clip-xlm-roberta-large-vit-huge-14-bf16 CLIP-ViT-H-14-laion2B-s32B-b79K""",
}
# Files that have the shapes of that part, but other weights.
LOOK_ALIKES = {
    ("wan2.1-t2v-14b", "transformer"): """Wan14BT2VFusioniX_fp8 Wan2_1-MoviiGen1_1_fp8_e4m3fn model wan_14B_fp16
        wan2.1-t2v-14b-lightx2v-Q4_K_M.gguf wan2.2_t2v_low_noise_14B_fp16 Wan2_1-AccVideo-T2V-14B_fp8_e4m3fn""",
    ("wan2.1-i2v-14b-480p", "transformer"): "Wan2_1-I2V-14B-720P_fp8_e4m3fn Wan2.1-Fun-14B-InP wan2.1_i2v_14B_fp16",
    ("wan2.1-vace-14b", "transformer"): "Wan2.1_T2V_14B_FusionX_VACE-Q8_0.gguf Wan2.1_14B_VACE-CausVid-Q8_0.gguf",
    ("wan2.2-ti2v-5b", "transformer"): "Wan2.2-TI2V-5B-Turbo-Q8_0.gguf Wan2_2-TI2V-5B-FastWanFullAttn_bf16",
    ("wan2.2-i2v-a14b", "transformer"): """Wan2.2-I2V-A14B-HighNoise-lightx2v-Q4_K_M.gguf wan2.2_i2v_low_noise_14B_fp16
        wan2.2_i2v_A14b_high_noise_scaled_fp8_e4m3_lightx2v_4step_comfyui wan2.2_fun_inpaint_high_noise_14B_fp8_scaled
        smoothMixWan22I2V_highV20 wan2.2_i2v_high_noise_14B_fp16_v2 wan2.2_i2v_14B_fp16
        wan2.2_i2v_high_noise_14B_和风""",
}


def file_name(name):
    return name if name.endswith((".gguf", ".pth")) else f"{name}.safetensors"


def is_taken(name, id, part):
    return any(source.is_named(file_name(name)) for source in find_model(id).definition.sources[part])


def lora(path, width=5120, ending="lora_down.weight", layer="diffusion_model.blocks.0.self_attn.q"):
    return hollow(path, {f"{layer}.{ending}": [4, width], f"{layer}.lora_up.weight": [width, 4]})


def tokenizer(folder, last="<extra_id_299>"):
    define(Path(folder, "tokenizer.json"), added_tokens=[{"content": last}], model={"vocab": []})
    return Path(folder).absolute()


def listing(*flags):
    result = CliRunner().invoke(commands, ["models", "--model-folder", "Comfy", *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def line_of(name):
    return next(line for line in listing().stdout.splitlines() if name in line)


@pytest.fixture
def headers_read(spy):
    """The calls that parse a safetensors header."""
    return spy(containers, "_read_safetensors")


@pytest.mark.parametrize(("id", "part"), PUBLISHED_NAMES)
def test_every_publishers_name_is_known(id, part):
    names = PUBLISHED_NAMES[id, part].split()
    names += [names[0].upper().replace(".GGUF", ".gguf"), names[0].removesuffix(".gguf") + " (1)"]
    assert [name for name in names if not is_taken(name, id, part)] == []


@pytest.mark.parametrize(("id", "part"), LOOK_ALIKES)
def test_no_look_alike_passes_for_the_base(id, part):
    assert [name for name in LOOK_ALIKES[id, part].split() if is_taken(name, id, part)] == []


@pytest.mark.parametrize(
    ("id", "name", "stored"),
    [
        ("wan2.1-t2v-14b", "Wan2_1-T2V-14B_fp8_e4m3fn.safetensors", "F8_E4M3"),
        (SMALL, "Wan2_1-T2V-1_3B_fp32.safetensors", "F32"),
        ("wan2.2-i2v-a14b", "wan2.2_i2v_high_noise_14B_Q4_K_M.gguf", "Q4_K"),
    ],
)
def test_a_publishers_file_spares_its_download(id, name, stored):
    file = write_hollow(Path("Comfy/models/unet", name).absolute(), published(id), stored)
    assert find_model(id, COMFY).for_precision("fp8").locations["transformer"] == file


def test_the_header_says_the_format_and_the_model_whatever_the_name_does():
    file = write_hollow(Path("Comfy/wan2.1_t2v_14B_fp16.safetensors").absolute(), published(SMALL), "F8_E4M3")
    assert find_model("wan2.1-t2v-14b", COMFY).locations["transformer"] != file
    assert "quantised (fp8)" in find_model(SMALL, COMFY).download_notice()


def test_of_two_files_in_one_format_the_better_one_is_taken():
    files = {
        stored: write_hollow(Path(f"Comfy/wan2.1_t2v_1.3B_{name}").absolute(), published(SMALL), stored)
        for stored, name in {
            "BF16": "bf16.safetensors",
            "F32": "fp32.safetensors",
            "F8_E4M3": "fp8_e4m3fn.safetensors",
            "F8_E5M2": "fp8_e5m2.safetensors",
            "Q8_0": "Q8_0.gguf",
            "Q4_K": "Q4_K_M.gguf",
        }.items()
    }
    for file in files.values():
        assert find_model(SMALL, COMFY).locations["transformer"] == file
        file.unlink()


def test_a_wangp_install_needs_no_download():
    files = {
        "transformer": hollow("GP/ckpts/wan2.1_FLF2V_720p_14B_quanto_mbf16_int8.safetensors", "wan2.1-flf2v-14b"),
        "text_encoder": hollow("GP/ckpts/umt5-xxl/models_t5_umt5-xxl-enc-bf16.safetensors", "umt5-xxl"),
        "tokenizer": tokenizer("GP/ckpts/umt5-xxl"),
        "vae": hollow("GP/ckpts/Wan2.1_VAE.safetensors", "wan2.1-vae"),
        "image_encoder": hollow(
            "GP/ckpts/xlm-roberta-large/models_clip_open-clip-xlm-roberta-large-vit-huge-14-bf16.safetensors", CLIP
        ),
    }
    tokenizer("GP/ckpts/a-xlm-roberta-large", last="<mask>" * 100)
    model = find_model("wan2.1-flf2v-14b", Settings(model_folders="GP")).for_precision("int8")
    assert (model.locations, model.download_notice()) == (files, None)


def test_a_comfyui_install_needs_no_download():
    hollow("Comfy/models/diffusion_models/wan2.1_t2v_1.3B_fp16.safetensors", SMALL)
    hollow("Comfy/models/vae/wan_2.1_vae.safetensors", "wan2.1-vae")
    shapes = published("umt5-xxl", "diffusers") | {"spiece_model": [1000]}
    encoder = hollow("Comfy/models/text_encoders/umt5_xxl_fp16.safetensors", shapes)
    model = find_model(SMALL, COMFY)
    assert (model.locations["tokenizer"], model.download_notice()) == (encoder, None)
    model.spec.check_part("tokenizer", encoder)
    kijais = tokenizer("Comfy/custom_nodes/ComfyUI-WanVideoWrapper/configs/T5_tokenizer")
    assert find_model(SMALL, COMFY).locations["tokenizer"] == kijais


def test_a_repo_in_a_model_folder_serves_its_model_and_no_other():
    repo = Path("Comfy/diffusers/Wan2.2-T2V-A14B-Diffusers").absolute()
    for expert in ("transformer", "transformer_2"):
        hollow(repo / expert / "diffusion_pytorch_model.safetensors", published("wan2.2-t2v-a14b", "diffusers"))
        (repo / expert / "config.json").write_text("{}")
    files = find_model("wan2.2-t2v-a14b", COMFY).locations
    assert (files["transformer"], files["transformer_low"]) == (repo / "transformer", repo / "transformer_2")
    assert repo not in find_model("wan2.1-t2v-14b", COMFY).locations["transformer"].parents


def test_a_finetune_is_not_taken_for_its_base_but_is_named_and_usable_by_name():
    file = hollow("Comfy/models/diffusion_models/wan/Harbour v1.5.safetensors", SMALL)
    base = find_model(SMALL, COMFY)
    assert base.locations["transformer"] != file
    assert '"Harbour v1.5.safetensors" has this model\'s shapes' in base.download_notice()
    for name in ("harbour V1.5", "Harbour v1.5.safetensors", "wan\\Harbour v1.5.safetensors"):
        job, model, _ = resolve(Job(prompt="x", model=name), COMFY, "cpu", find_model)
        assert (job.model, model.locations["transformer"]) == (str(file), file)
    assert "1.3B text-to-video transformer. A finetune or a renamed file" in line_of("Harbour")
    with pytest.raises(UserError, match=r'Did you mean "Harbour v1\.5\.safetensors"'):
        find_model("Harbor v1.5.safetensors", COMFY)


def test_a_name_that_means_two_checkpoints_or_a_damaged_one_is_refused():
    files = [hollow(f"Comfy/{folder}/mix.safetensors", SMALL) for folder in "ab"]
    lora("Comfy/loras/mix.safetensors")
    with pytest.raises(UserError, match=r"could be .*a.mix.* or .*b.mix.*more of its path"):
        find_model("mix", COMFY)
    assert find_model("b/mix", COMFY).id == str(files[1])
    files[1].write_bytes(b"<html>")
    with pytest.raises(UserError, match="cut short"):
        find_model("b/mix", COMFY)


def test_both_experts_can_be_given_by_name():
    files = [hollow(f"Comfy/unet/{name}.safetensors", "wan2.2-t2v-a14b") for name in ("layout", "detail")]
    job = resolve(Job(prompt="x", model="layout", model_low="detail"), COMFY, "cpu", find_model)[0]
    assert [job.model, job.model_low] == list(map(str, files))


def test_a_renamed_encoder_is_used_with_a_notice_but_qwens_vae_is_not():
    encoder = hollow("Comfy/models/clip/my_t5.safetensors", "umt5-xxl")
    vae = hollow("Comfy/models/vae/qwen_image_vae.safetensors", "wan2.1-vae")
    model = find_model(SMALL, COMFY)
    assert model.locations["text_encoder"] == encoder
    assert f'"{encoder}" is used as the text encoder' in model.download_notice()
    assert model.locations["vae"] != vae
    own = hollow("Comfy/models/clip/umt5_xxl_fp8_e4m3fn_scaled.safetensors", published("umt5-xxl", "diffusers"))
    assert find_model(SMALL, COMFY).locations["text_encoder"] == own


def test_a_definition_that_names_its_own_files_gets_no_others():
    hollow("Comfy/wan2.1_t2v_1.3B_fp16.safetensors", SMALL)
    hub = {"repo": "me/harbour", "path": "harbour.safetensors", "bytes": 10**9}
    path = define("mine.json", base=SMALL, sources={"transformer": [hub, {"name": "harb*_v2.safetensors"}]})
    assert find_model(path, COMFY).locations["transformer"].name == "harbour.safetensors"
    copy = hollow("Comfy/harbour_v2.safetensors", SMALL)
    assert find_model(path, COMFY).locations["transformer"] == copy


@pytest.mark.parametrize(("task", "version"), [("i2v", "v1"), ("t2v", "v1.1")])
def test_comfyuis_lightning_loras_serve_the_preset(task, version):
    names = [f"wan2.2_{task}_lightx2v_4steps_lora_{version}_{expert}_noise" for expert in ("high", "low")]
    files = [lora(f"Comfy/models/loras/{name}.safetensors") for name in names]

    def paths(preset):
        job = Job(prompt="x", preset=preset, model="wan2.2-t2v-a14b")
        return [Path(lora.path) for lora in resolve(job, COMFY, "cpu", find_model)[0].loras]

    assert paths(f"lightning-{task}") == files
    assert not set(paths(f"lightx2v-{task}")) & set(files)  # those LoRAs have other weights
    assert f"high noise. Used by preset lightning-{task}" in line_of(names[0])
    files[1].write_bytes(files[1].read_bytes()[:-1])
    assert paths(f"lightning-{task}")[1].name == "low_noise_model.safetensors"


EXTRA_PATHS = """\
# my disks
comfyui:
    base_path: {base}
    is_default: true
    diffusion_models: |
        models/absent
        models\\big files

    loras: styles/
    upscale_models: other
a111:
"""


@pytest.mark.parametrize(
    ("base", "encoding", "newline"),
    [("../../disk", "utf-8", "\n"), ("~/disk/", "utf-8-sig", "\r\n"), ("$MODELS", "utf-16", "\r\n")],
)
def test_the_folders_of_extra_model_paths_are_searched(base, encoding, newline, tmp_path, monkeypatch):
    for variable, value in {"HOME": tmp_path, "USERPROFILE": tmp_path, "MODELS": tmp_path / "disk"}.items():
        monkeypatch.setenv(variable, str(value))
    file = hollow("disk/models/big files/wan2.1_t2v_1.3B_fp16.safetensors", SMALL)
    style = lora("disk/styles/wan/ink.safetensors")
    Path("Comfy/ComfyUI").mkdir(parents=True)
    Path("Comfy/ComfyUI/extra_model_paths.yaml").write_text(EXTRA_PATHS.format(base=base), encoding, newline=newline)
    assert find_model(SMALL, COMFY).locations["transformer"] == file
    assert list_loras(COMFY) == {"wan/ink.safetensors": style}
    assert "Passed over" not in listing().stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('comfyui:\n  base_path: "D:\\models\\wan"\n', "not valid YAML in line 2.*double quotes"),
        ("comfyui:\n\tvae: x\n", "not valid YAML in line 2"),
        ("vae: models/vae\n", "must have sections"),
        ("comfyui:\n  base_path: Q:\\AI\n  vae: vae\n", 'No folder of "comfyui".*"Q:.AI.vae"'),
        pytest.param("[" * 5000, "limit of 100", id="deep"),
        pytest.param("#" * 70_000, "limit of 65,536", id="long"),
    ],
)
def test_an_unusable_extra_model_paths_is_named_and_stops_nothing(text, message):
    file = hollow("Comfy/wan_2.1_vae.safetensors", "wan2.1-vae")
    Path("Comfy/extra_model_paths.yaml").write_text(text)
    model = find_model(SMALL, COMFY)
    assert model.locations["vae"] == file
    assert re.search(message, model.download_notice())
    assert re.search(message, listing().stdout)


def test_the_listing_says_what_each_file_is_and_why_others_were_passed_over():
    shapes = published(SMALL)
    umt5 = published("umt5-xxl", "diffusers")
    t5 = {name: shape for name, shape in umt5.items() if "bias" not in name or "block.0." in name}
    hollow("Comfy/wan2.2_i2v_low_noise_14B_fp8_scaled.safetensors", "wan2.2-i2v-a14b")
    lora("Comfy/loras/ink.safetensors", width=1536, layer="lora_unet_blocks_0_cross_attn_k")
    lora("Comfy/loras/wink_high_noise.safetensors", ending="lora_A.default.weight")
    lora("Comfy/loras/flux.safetensors", layer="transformer.single_transformer_blocks.0.attn.to_q")
    hollow("Comfy/t5xxl_fp16.safetensors", t5)
    hollow("Comfy/fun.safetensors", shapes | {"patch_embedding.weight": [1536, 48, 1, 2, 2]})
    vace = published("wan2.1-vace-1.3b")
    hollow("Comfy/module.safetensors", {name: shape for name, shape in vace.items() if name.startswith("vace_")})
    with hollow("Comfy/[red]half.safetensors", shapes).open("r+b") as file:
        file.truncate(10**6)
    for number in range(6):
        hollow(f"Comfy/sdxl/{number}.safetensors", {"unet.weight": [4, 4]})

    text = listing("--model-folder", "typo").stdout
    for expected in (
        r"14.\d GB +fp8 +wan2\S+: 14B image-to-video transformer, low noise. Used by wan2.2-i2v-a14b",
        r"ink.safetensors: LoRA for 1.3B models. "
        r"Suits wan2.1-fun-inp-1.3b, wan2.1-t2v-1.3b, wan2.1-turbowan-1.3b, wan2.1-vace-1.3b\n",
        r"wink_high_noise.* LoRA for 14B models, high noise. Suits wan2.2-fun-inp-a14b, wan2.2-fun-vace-a14b, "
        r"wan2.2-i2v-a14b, wan2.2-t2v-a14b, wan2.2-turbowan-i2v-a14b\n",
        r'flux.safetensors": It is no part of a model',
        r't5xxl_fp16.safetensors": It is no part of a model',
        r'fun.safetensors" takes 48 channels',
        r'module.safetensors" is a VACE module',
        r'\[red\]half.safetensors" is cut short',
        r'6 files in ".*sdxl"',
        r'"typo" is not a folder',
    ):
        assert re.search(expected, text), expected

    result = listing("--json")
    lines = {line["id"]: line for line in map(json.loads, result.stdout.splitlines())}
    assert all(line.keys() >= {"name", "download_bytes", "fp8_download_bytes", "defaults"} for line in lines.values())
    files = [
        (file["part"], file["expert"], file["stored"], file["published"]) for file in lines["wan2.2-i2v-a14b"]["files"]
    ]
    assert files == [("transformer", "low", "fp8", True), ("lora", "high", "full", False)]
    assert "cut short" in result.stderr


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"lokr_w1": [8, 8], "lokr_w2_a": [384, 4], "lokr_w2_b": [4, 384], "alpha": []}, "LoRA for 5B models"),
        (
            {f"hada_w{n}_{side}": [4, 3072][::step] for n in "12" for side, step in (("a", -1), ("b", 1))},
            "for 5B models",
        ),
        ({"lora_down.weight": [4, 96], "lora_up.weight": [96, 4]}, "96-wide models. Suits no known model"),
        ({"lora_down.weight": [4, 3072], "lora_up.weight": [3072, 4], "dora_scale": [3072, 1]}, "DoRA"),
    ],
)
def test_each_kind_of_adapter_is_listed_with_its_size_or_its_refusal(tensors, expected):
    hollow(
        "Comfy/loras/ink.safetensors", {f"lycoris_blocks_0_attn1_to_q.{key}": shape for key, shape in tensors.items()}
    )
    assert expected in line_of("ink.safetensors")


def test_the_listing_shows_what_has_been_downloaded():
    model = find_model(SMALL)
    source = model.missing_sources()[0]
    file = hollow(source.location(model.downloads), SMALL)
    receipt = source.receipt(model.downloads)
    receipt.parent.mkdir()
    receipt.write_text(json.dumps({source.path: file.stat().st_size}))
    assert "2.8 GB downloaded" in line_of(SMALL)
    lines = map(json.loads, listing("--json").stdout.splitlines())
    assert {line["id"]: line["disk_bytes"] for line in lines if line["disk_bytes"]} == {SMALL: file.stat().st_size}


def test_a_header_is_read_once_until_its_file_changes(headers_read):
    file = hollow("Comfy/mine.safetensors", "wan2.1-vae")
    first = line_of("mine")
    headers_read.clear()
    assert line_of("mine") == first
    assert (file,) not in headers_read
    hollow(file, "wan2.2-vae")
    assert "Wan 2.2 VAE" in line_of("mine")


@pytest.mark.parametrize("damage", ["", "[]", '{"version": 1, "entries": [5]}', "newer", "folder"])
def test_a_broken_cache_is_ignored(damage):
    hollow("Comfy/mine.safetensors", "wan2.1-vae")
    first = line_of("mine")
    cache = index.cache_file()
    if damage == "folder":
        cache.unlink()
        cache.mkdir()
    else:
        newer = cache.read_text().replace('"version":1', '"version":2').replace("Wan 2.1 VAE", "wrong")
        cache.write_text(newer if damage == "newer" else damage)
    assert line_of("mine") == first


def test_a_file_that_the_system_refuses_is_not_called_damaged_nor_remembered(monkeypatch):
    file = hollow("Comfy/wan_2.1_vae.safetensors", "wan2.1-vae")
    real_open = Path.open

    def locked(path, *arguments, **keywords):
        if path == file:
            raise OSError(errno.EACCES, "The file is being used by another process")
        return real_open(path, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", locked)
        with pytest.raises(UserError, match="The system could not read"):
            find_model(SMALL, COMFY).download_notice()
        output = CliRunner().invoke(commands, ["models", "--model-folder", "Comfy"]).output
        assert "may be sound" in output
        assert "Download it again" not in output
    assert find_model(SMALL, COMFY).locations["vae"] == file


def test_a_file_added_or_removed_later_is_seen_by_the_same_process():
    download = find_model(SMALL, COMFY).locations["vae"]
    file = hollow("Comfy/new/wan_2.1_vae.safetensors", "wan2.1-vae")
    assert find_model(SMALL, COMFY).locations["vae"] == file
    shutil.rmtree("Comfy")
    assert find_model(SMALL, COMFY).locations["vae"] == download


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges there")
def test_a_file_that_links_lead_to_is_listed_once():
    hollow("Comfy/models/mine.safetensors", "wan2.1-vae")
    Path("Comfy/models/loop").symlink_to("..")
    assert listing().stdout.count("mine.safetensors") == 1


def test_listing_imports_no_torch(root):
    write_hollow(Path("Comfy/mine.gguf"), published(SMALL), "Q8_0")
    lora("Comfy/loras/ink.safetensors")
    command = [sys.executable, "-X", "importtime", root / "wgp.py", "models", "--model-folder", "Comfy"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "gguf Q8_0" in result.stdout
    assert not re.search(r"\| +(torch|gradio)$", result.stderr, re.MULTILINE)


def test_a_boundary_given_as_a_share_is_refused_where_it_would_count():
    def read(base, boundary):
        return read_definition(Path(define(finetunes_folder() / "a.json", base=base, defaults={"boundary": boundary})))

    with pytest.raises(UserError, match=r"would never run\. Write 875"):
        read("wan2.2-t2v-a14b", 0.875)
    assert read("wan2.2-t2v-a14b", 0).defaults.boundary == 0  # the high-noise expert alone, as asked
    assert read(SMALL, 0.875).defaults.steps == 50  # with one expert it has no effect
