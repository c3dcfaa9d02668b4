"""Each of WanGP's files plans on its own model, or is refused. The files here are written in the shapes of WanGP's."""

import json
from pathlib import Path

import pytest
from test_wangp import touch
from test_wangp_samples import START, guidances, high_steps, holds, told

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.plan.schedule import phases_of
from reelwright.runner import Runner
from reelwright.wangp import read_jobs
from reelwright.wangp.architectures import ARCHITECTURES
from tools.wangp_survey import shapes_of, write_header

SETTINGS = {"settings_version": 2.74, "prompt": "a harbour", "num_inference_steps": 4}
PROFILE = {"num_inference_steps": 4, "guidance_scale": 1}


def write(name, document):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(document))
    return Path(name)


def read(name, document, **given):
    touch("W/wgp.py")
    [item] = read_jobs(write(name, document), Job(image=START, **given))
    return item


def urls(*names):
    return [f"https://example.invalid/resolve/main/{name}.safetensors" for name in names]


def definition(architecture, **model):
    return {"model": {"name": "Mine", "architecture": architecture, **model}, "num_inference_steps": 4}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_settings_file_names_its_model_in_its_file_name(name):
    assert read(f"W/settings/{name}_settings.json", SETTINGS).job.model == ARCHITECTURES[name].model


@pytest.mark.parametrize("name", ["i2v_2_2_settings (1).json", "I2V_2_2_SETTINGS.JSON", "i2v_2_2_settings - Copy.json"])
def test_so_does_a_copy_of_it(cli, name):
    status, [line] = cli("batch", write(name, SETTINGS), "--image", START, "--dry-run", "--ram", "200")
    assert (status, line["job"]["model"], line["job"]["steps"]) == (0, "wan2.2-i2v-a14b", 4)


def test_a_stated_model_wins_over_the_file_name():
    assert read("i2v_2_2_settings.json", SETTINGS | {"model_type": "t2v"}).job.model == "wan2.1-t2v-14b"
    assert read("my_settings.json", SETTINGS, model="demo").job.model == "demo"


@pytest.mark.parametrize(
    ("name", "document", "given", "named"),
    [
        ("ltx2_22B_settings.json", SETTINGS, {}, "ltx2_22B"),
        ("W/settings/flux_settings.json", SETTINGS, {"model": "demo"}, "flux"),
        ("W/settings/i2v_2_2_multitalk_settings.json", SETTINGS, {}, "i2v_2_2_multitalk"),
        ("W/defaults/vace_14B_2_2.json", definition("vace_14B_2_2", URLs="t2v_2_2"), {}, "vace_14B_2_2"),
        ("W/profiles/qwen/Lightning.json", PROFILE, {"model": "demo"}, "qwen"),
        ("W/profiles/wan_2_2_ovi/FastWan.json", PROFILE, {"model": "wan2.2-ti2v-5b"}, "wan_2_2_ovi"),
        ("a.json", {"base_model_type": "vace_multitalk_14B", "model_filename": "text2video_14B"}, {}, "vace_multi"),
    ],
)
def test_other_families_are_refused_by_name(name, document, given, named):
    item = read(name, document, **given)
    assert item.job is None
    assert named in item.error and "not a Wan model that Reelwright runs" in item.error


def test_a_profile_needs_a_model_and_says_which():
    name = "W/profiles/wan_2_2/Lightning.json"
    assert "--model wan2.2-t2v-a14b or wan2.2-i2v-a14b" in read(name, PROFILE).error
    assert read(name, PROFILE, preset="portrait").error
    assert read(name, PROFILE, preset="lightning-i2v").error is None
    assert "made for wan2.2-t2v-a14b" in told(read(name, PROFILE, model="wan2.1-t2v-14b"))["model_type"]


def test_a_file_without_a_model_runs_on_the_default_one_unless_it_is_made_for_another():
    lset = {"loras": ["look.safetensors"], "loras_mult": "0.8"}
    for name, document in {"look.lset": lset, "plain.json": SETTINGS, "W/profiles/wan_1.3B/a.json": PROFILE}.items():
        item = read(name, document)
        assert (item.error, item.job.model) == (None, None)
    assert "--model" in read("pair.lset", lset | {"loras_mult": "1;0"}).error
    assert "choose one with --model" in read("my_settings.json", SETTINGS).error


@pytest.mark.parametrize(
    ("multiplier", "high", "low"), [("1;1", 1, 1), ("1,0.8;0.5", (1, 0.8, 0, 0), (0, 0, 0.5, 0.5))]
)
def test_a_loras_name_does_not_overrule_its_multiplier(multiplier, high, low):
    task = {"model_type": "i2v_2_2", "switch_threshold": 900, "activated_loras": ["wink_high_e50.safetensors"]}
    loras = read("a.json", SETTINGS | task | {"loras_multipliers": multiplier}).job.loras
    assert [(lora.expert, lora.strength) for lora in loras] == [("high", high), ("low", low)]


def test_a_three_phase_profile_guides_only_its_first_steps(cli):
    profile = {"num_inference_steps": 8, "guidance_scale": 3.5, "guidance2_scale": 1, "guidance3_scale": 1}
    profile |= {"switch_threshold": 960, "switch_threshold2": 810, "guidance_phases": 3, "model_switch_phase": 2}
    path = write("W/profiles/wan_2_2/Three.json", profile | {"flow_shift": 4, "sample_solver": "euler"})
    _, [line] = cli("batch", path, "--model", "wan2.2-t2v-a14b", "--prompt", "x", "--dry-run", "--ram", "200")
    job = Job.parse(line["job"])  # the timesteps are 1000, 960.04, 909, 842, 750, 616, 402 and 4
    assert (guidances(job), high_steps(job)) == ([3.5, 3.5, 1, 1, 1, 1, 1, 1], 4)


@pytest.mark.parametrize(
    ("document", "model"),
    [
        (definition("i2v", URLs=urls("wan2.1_image2video_720p_14B_quanto_mbf16_int8")), "wan2.1-i2v-14b-720p"),
        (definition("i2v", URLs="i2v_720p"), "wan2.1-i2v-14b-720p"),
        (definition("i2v", URLs=urls("wan2.1_image2video_480p_14B_mbf16")), "wan2.1-i2v-14b-480p"),
        (definition("t2v_2_2", URLs="t2v_2_2", URLs2=urls("wan2.2_text2video_14B_low_mbf16")), "wan2.2-t2v-a14b"),
        (definition("vace_14B", URLs="t2v", modules=["vace_14B"]), "wan2.1-vace-14b"),
        (definition("vace_1.3B", URLs="t2v_1.3B", modules=[urls("wan2.1_Vace_1_3B_module")]), "wan2.1-vace-1.3b"),
    ],
)
def test_stock_weights_are_known_by_their_files_not_by_the_architecture(document, model):
    item = read("W/defaults/a.json", document)
    assert (item.job.model, item.job.model_low, item.error) == (model, None, None)
    assert not [key for key in told(item) if key.startswith("model")]


def test_a_finetune_with_two_experts_gets_both_of_its_files():
    high, low = touch("W/ckpts/mineH_int8.safetensors"), touch("W/ckpts/other.safetensors")
    mine = definition("i2v_2_2", URLs=urls("mineH", "mineH_int8"), URLs2=urls("other"))
    holds(read("W/finetunes/mine.json", mine).job, model=high, model_low=low, steps=4)
    holds(read("W/settings/mine_settings.json", SETTINGS).job, model=high, model_low=low)
    holds(read("W/settings/mine_settings.json", SETTINGS, model="demo").job, model="demo", model_low=None)
    [item] = read_jobs(write("elsewhere/a.json", {"model_type": "mine"}), model_folders=["W"])
    holds(item.job, model=high, model_low=low)


@pytest.mark.parametrize(("keys", "experts"), [(("URLs", "URLs2"), [0, 0, 1, 1]), (("URLs",), [0, 0, 0, 0])])
def test_its_plan_loads_those_files_whatever_they_are_called(keys, experts):
    files = {key: Path(f"W/ckpts/{name}.safetensors").absolute() for key, name in zip(keys, "ab", strict=False)}
    touch("W/wgp.py")
    for file in files.values():
        write_header(file, shapes_of("wan2.2-i2v-a14b"))
    mine = definition("i2v_2_2", **{key: urls(file.stem) for key, file in files.items()})
    item = read("W/finetunes/mine.json", mine | {"switch_threshold": 900}, prompt="x")
    task = Runner(Settings(device="cpu", ram=200)).prepare(item.job)
    assert [path for part, path in task.model.locations.items() if part.startswith("transformer")] == [*files.values()]
    assert [phase.expert for phase in phases_of(task.job) for _ in phase.steps] == experts


def test_a_video_names_only_one_expert_so_that_name_must_lead_to_the_other():
    record = {"model_type": "mine", "base_model_type": "i2v_2_2"}
    assert "no definition at hand" in read("a.json", record | {"model_filename": urls("mine")[0]}).error
    assert read("a.json", record | {"model_filename": urls("mine_high_noise")[0]}).error is None


def test_a_model_folder_gives_a_queue_its_finetunes(cli):
    write("W/finetunes/mine.json", definition("t2v_1.3B", URLs="t2v_1.3B") | {"flow_shift": 2})
    path = write("elsewhere/a.json", [{"id": 1, "params": {"model_type": "mine", "prompt": "x"}}])
    flags = ["--dry-run", "--ram", "200"]
    assert cli("batch", path, *flags)[0] == 1
    _, [line] = cli("batch", path, *flags, "--model-folder", "W")
    assert (line["job"]["model"], line["job"]["shift"]) == ("wan2.1-t2v-1.3b", 2)


def test_a_finetune_may_replace_one_expert_or_have_only_one():
    high, low = touch("W/ckpts/wan2.2_text2video_14B_high_quanto_mbf16_int8.safetensors"), touch("W/ckpts/a.gguf")
    item = read("W/finetunes/a.json", definition("t2v_2_2", URLs="t2v_2_2", URLs2=["ckpts\\a.gguf"]))
    holds(item.job, model=high, model_low=low)
    holds(read("W/finetunes/b.json", definition("t2v_2_2", URLs=[low])).job, model=low, model_low="none", boundary=None)


def test_a_finetune_with_a_defaults_name_is_merged_over_it():
    weights = touch("W/ckpts/mine.safetensors")
    holds(read("W/finetunes/i2v_720p.json", {"model": {"URLs": urls("mine")}}).job, model=weights, shift=7)
    assert read("W/a.json", {"model_type": "i2v_720p"}).job.model == weights


def test_a_video_of_a_finetune_names_its_weights_or_its_loras():
    record = {"model_type": "mine", "base_model_type": "i2v", "model_filename": urls("mine")[0]}
    weights = touch("W/ckpts/mine.safetensors")
    assert read("W/outputs/a.json", record).job.model == weights
    record["model_filename"] = urls("wan2.1_image2video_720p_14B_mbf16")[0]
    assert "no definition at hand" in read("W/outputs/a.json", record).error
    item = read("W/outputs/a.json", record | {"transformer_loras_filenames": ["quick.safetensors"]})
    assert (item.job.model, item.job.loras[0].path, item.error) == ("wan2.1-i2v-14b-720p", "quick.safetensors", None)


@pytest.mark.parametrize(
    ("document", "named"),
    [
        (definition("t2v", URLs=urls("merged_4step")), "merged_4step.safetensors"),
        (definition("t2v_2_2", URLs=urls("mergedH"), URLs2=urls("mergedL")), "mergedH.safetensors"),
        (definition("t2v", URLs="gone"), "no definition at hand"),
        (definition("t2v", URLs="a"), "no definition at hand"),  # refers to itself
        (definition("t2v", URLs="t2v", modules=[urls("talking")]), "adds modules"),
        (definition("vace_14B", URLs=urls("there"), modules=["vace_14B"]), "in one file"),
        ({"model_type": "t2v_fusionix"}, "no definition at hand"),
    ],
)
def test_a_finetune_is_never_planned_on_its_base(cli, document, named):
    touch("there.safetensors")
    flags = ["--prompt", "x", "--dry-run", "--ram", "200"]
    status, [line] = cli("batch", write("a.json", document), *flags)
    assert (status, line["status"]) == (1, "failed")
    assert named in line["error"]
    assert cli("batch", "a.json", *flags, "--model", "wan2.1-t2v-14b")[0] == 0
