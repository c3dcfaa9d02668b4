"""Which expert each LoRA serves, and LoRAs that do not suit the model or the settings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from reelwright import Job, UserError
from reelwright.catalogue.local_files import loras_folder
from reelwright.catalogue.model import find_model
from reelwright.job.files import read_preset
from reelwright.job.settings import Settings
from reelwright.resolve.options import resolve
from shared.folders import default_downloads
from shared.weights.hub import HubSource

A14B, ONE_EXPERT = "wan2.2-t2v-a14b", "wan2.1-t2v-14b"


def own(*names):
    halves = {"A": np.zeros((1, 5120), np.float16), "B": np.zeros((5120, 1), np.float16)}
    for name in names:
        path = loras_folder() / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({f"blocks.0.self_attn.q.lora_{half}.weight": value for half, value in halves.items()}, path)
    return list(names)


def experts(loras, model=A14B, **options):
    """Each LoRA's name and expert, and the notices. Also checks that the job's record resolves to the same job."""
    job, _, notices = resolve(Job(prompt="a", model=model, loras=loras, **options), Settings(), "cpu", find_model)
    assert resolve(Job.parse(json.loads(job.model_dump_json())), Settings(), "cpu", find_model)[0] == job
    return [(Path(lora.path).stem, lora.expert) for lora in job.loras], " ".join(notices)


@pytest.mark.parametrize(
    "names", [("wink_high_e50", "wink_low_e70"), ("Walk-H-e80", "Walk-L-e80"), ("spin_HN", "spin_LN")]
)
def test_each_file_of_a_pair_serves_its_expert_and_brings_the_other(names):
    high, low = own(*names)
    for given in ([high, low], [high], [low]):
        assert dict(experts(given)[0]) == {high: "high", low: "low"}
        assert len(experts(given)[0]) == 2


def test_folders_tell_the_experts_of_files_with_one_name():
    own("high_noise_model/wink", "low_noise_model/wink")
    assert experts(["high_noise_model/wink"])[0] == [("wink", "high"), ("wink", "low")]


def test_look_alikes_serve_both_experts_and_bring_nothing():
    own("low_angle", "LowRes", "low_poly")
    names = own("high_angle", "HighRes", "high_poly", "sky_high", "highway")
    assigned, notices = experts(names)
    assert assigned == [(name, None) for name in names]
    assert notices.count("use --lora-high or --lora-low") == 4


def test_a_clear_name_needs_no_partner():
    assigned, notices = experts(own("wink_high_e50"))
    assert assigned == [("wink_high_e50", "high")]
    assert "--lora-low names one" in notices


def test_two_possible_partners_are_refused_until_one_is_given():
    high, low, _ = own("wink_high_e50", "wink_low_e60", "wink_low_e70")
    with pytest.raises(UserError, match=r"could be.*low_e60.*low_e70.*--lora-high and --lora-low"):
        experts([high])
    assert experts([high, low])[0] == [(high, "high"), (low, "low")]


@pytest.mark.parametrize("names", [("wink_{}_v1", "wink_{}_v2"), ("lightx2v_{}_1030", "Lightning_4steps_{}")])
def test_the_halves_of_two_related_pairs_bring_no_partners(names):
    own(*(name.format(expert) for name in names for expert in ("high", "low")))
    high, low = names[0].format("high"), names[1].format("low")
    assert experts([high, low])[0] == [(high, "high"), (low, "low")]


def test_the_flags_overrule_names_with_a_notice(cli):
    own("wink_high_e50", "wink_low_e70", "plain")
    flags = "--lora-low", "wink_high_e50", "--lora", "plain:1;0"
    _, [line] = cli("generate", "a", "--model", A14B, *flags, "--dry-run")
    assigned = {(Path(lora["path"]).stem, lora["expert"]) for lora in line["job"]["loras"]}
    assert assigned == {("wink_high_e50", "low"), ("plain", "high")}
    assert "although its name says high" in experts([{"path": "wink_high_e50", "expert": "low"}])[1]


def test_experts_on_a_model_with_one_are_never_dropped_in_silence():
    own("plain", "wink_high_noise")
    for name, given in {"plain": "plain:1;0", "wink_high_noise": "wink_high_noise"}.items():
        assigned, notices = experts([given], ONE_EXPERT)
        assert assigned == [(name, None)]
        assert f'has one expert, so lora "{name}.safetensors" serves every step' in notices
    assert experts(["plain:1;1"], ONE_EXPERT)[0] == [("plain", None)]
    for options in ({"loras": ["plain:1;0.5"]}, {"loras": [], "preset": "lightning-t2v"}):
        with pytest.raises(UserError, match="has one expert, so both would act on every step"):
            experts(model=ONE_EXPERT, **options)


@pytest.mark.parametrize("model", ["wan2.1-t2v-1.3b", "wan2.2-ti2v-5b"])
@pytest.mark.parametrize("preset", ["lightning-i2v", "lightx2v-t2v", "lightx2v-2.1-t2v"])
def test_a_presets_loras_for_another_size_are_refused_before_their_download(model, preset):
    with pytest.raises(UserError, match=f'"{preset}" are made for .* do not fit {model}'):
        experts([], model, preset=preset)


def test_a_presets_loras_for_another_task_get_one_notice():
    Image.new("RGB", (64, 64)).save("photo.png")
    image_job = {"model": "wan2.2-i2v-a14b", "image": "photo.png"}
    assert experts([], preset="lightning-t2v", **image_job)[1].count("which is text to video") == 1
    assert experts([], preset="lightning-i2v")[1].count("which is image to video") == 1
    for preset in ("lightning-i2v", "lightx2v-2.1-i2v"):
        assert "made for" not in experts([], preset=preset, **image_job)[1]


def test_a_presets_loras_are_found_under_comfyuis_names():
    names = own(*(f"wan2.2_t2v_lightx2v_4steps_lora_v1.1_{expert}_noise" for expert in ("high", "low")))
    assert experts([], preset="lightning-t2v")[0] == [(names[0], "high"), (names[1], "low")]


def test_a_finished_download_keeps_its_place_in_the_job_when_comfyui_has_a_copy(monkeypatch):
    downloaded = experts([], preset="lightning-t2v")[0]
    names = own(*(f"wan2.2_t2v_lightx2v_4steps_lora_v1.1_{expert}_noise" for expert in ("high", "low")))
    for name, lora in zip(names, read_preset("lightning-t2v")[0].loras, strict=True):
        file = default_downloads() / lora.repo / lora.path
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(loras_folder() / f"{name}.safetensors", file)
    monkeypatch.setattr(HubSource, "is_whole_in", lambda source, root: source.path.endswith("_noise_model.safetensors"))
    assert experts([], preset="lightning-t2v")[0] == downloaded


def test_two_few_step_presets_get_a_notice():
    assert "distil the same expert" in experts([], preset=["lightning-t2v", "lightx2v-t2v"])[1]
    assert "distil" not in experts([], preset=["lightning-t2v", "portrait"])[1]


def test_a_distilling_lora_gets_a_notice_unless_the_settings_suit_it():
    distilling, other = own("lightx2v_T2V_14B_cfg_step_distill_v2_lora_rank64_bf16", "lightning_strike")
    assert "Try --steps 4 --guidance 1" in experts([distilling])[1]
    assert "Try" not in experts([distilling], steps=4, guidance=1)[1] + experts([other, f"{distilling}:0"])[1]
