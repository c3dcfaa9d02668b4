import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from reelwright import Job, UserError
from reelwright.catalogue.expert_files import named_expert
from reelwright.catalogue.local_files import list_loras, loras_folder
from reelwright.catalogue.model import find_model
from reelwright.job.settings import Settings, load_settings, save_settings
from reelwright.resolve.options import resolve
from reelwright.runner import checked
from shared.media.video import write_mp4

A14B, I2V, VACE, FIVE_B = "wan2.2-t2v-a14b", "wan2.1-i2v-14b-480p", "wan2.1-vace-1.3b", "wan2.2-ti2v-5b"


@pytest.fixture(autouse=True)
def media(isolated):
    Image.new("RGB", (96, 64)).save("start.png")
    write_mp4(Path("clip.mp4"), [np.zeros((64, 32, 3), np.uint8)] * 12, (32, 64), 8, "")


def resolved(model, folders=(), **options):
    """Also checks that a resolved job, as a queue or a video stores it, resolves to itself."""
    settings = Settings(model_folders=folders)
    job, _, notices = checked(Job.parse({"prompt": "a", "model": model} | options), settings, "cpu")
    assert resolve(Job.parse(json.loads(job.model_dump_json())), settings, "cpu", find_model)[0] == job
    return job, " ".join(notices)


def lora(path, width=5120):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    halves = {"A": np.zeros((1, width), np.float16), "B": np.zeros((width, 1), np.float16)}
    save_file({f"blocks.0.self_attn.q.lora_{half}.weight": value for half, value in halves.items()}, path)
    return str(path)


def brief(job):
    return [(Path(one.path).stem, one.strength, one.expert) for one in job.loras]


def test_lists_and_switches_are_flags(cli):
    files = lora("a b.safetensors", 1536), lora("c.safetensors", 1536)
    _, [line] = cli(
        *("generate", "a", "--model", VACE, "--lora", "a b.safetensors:0.8", "--loras", "c.safetensors:1,0.5"),
        *("--reference-image", "start.png", "--window-prompt", "one, two", "--window-prompt", "three"),
        *("--skip-layers", "9,10", "--skip-span", "0,0.5", "--cfg-zero-star", "--no-riflex", "--dry-run"),
    )
    assert line["error"] is None
    assert [(one["path"], one["strength"]) for one in line["job"]["loras"]] == [(files[0], 0.8), (files[1], [1, 0.5])]
    expected = {"window_prompts": ["one, two", "three"], "skip_layers": [9, 10], "skip_span": [0, 0.5]}
    expected |= {"cfg_zero_star": True, "riflex": False, "reference_images": [str(Path("start.png").absolute())]}
    assert {key: line["job"][key] for key in expected} == expected


def test_a_loras_short_form_and_its_steps():
    job = Job(loras=["C:\\x.safetensors", "C:\\x.safetensors:-.5", {"path": "y", "strength": [1, 0.5, 0]}])
    assert [(one.path, one.strength) for one in job.loras[:2]] == [("C:\\x.safetensors", s) for s in (1, -0.5)]
    assert [job.loras[2].strength_at(step, 6) for step in range(6)] == [1, 1, 0.5, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (A14B, {"image": "start.png"}, f"{A14B} takes no image.*wan2.2-i2v-a14b"),
        (FIVE_B, {"end_image": "start.png"}, "takes no end_image"),
        (I2V, {"image": "start.png", "control_video": "clip.mp4"}, f"takes no control_video.*{VACE}"),
        (I2V, {}, "needs an image to start from"),
        ("wan2.1-flf2v-14b", {"image": "start.png"}, "Give end_image"),
        (I2V, {"image": "start.png", "continue_from": "clip.mp4"}, "Remove one"),
        (VACE, {"control_mask": "start.png"}, "control_video"),
        (I2V, {"image": "gone.png"}, "image: .*gone.png.* is not a file"),
        (VACE, {"reference_images": ["start.png", "clip.mp4"]}, "reference_images: .*clip.mp4.* is not an image"),
        (VACE, {"reference_images": ["start.png"] * 9}, "at most 8"),
        (A14B, {"frames": 2001}, "1025 frames at most"),
        (FIVE_B, {"frames": 21, "window": 9, "overlap": 9}, "no new frames"),
        (FIVE_B, {"skip_layers": 30}, "no block 30"),
        (FIVE_B, {"skip_span": [0.9, 0.1]}, "start before it ends"),
        (FIVE_B, {"steps": 4, "cfg_zero_steps": 4}, "all 4 steps"),
        (A14B, {"loras": "x:1e9"}, "-100 to 100"),
        (A14B, {"loras": [{"path": "x", "strength": [float("nan")]}]}, "-100 to 100"),
        (A14B, {"loras": [{"path": "x", "expert": "hi"}]}, 'Did you mean "high"'),
        (A14B, {"loras": ["x"] * 33}, "at most 32"),
        (A14B, {"loras": "absent"}, 'lora "absent" is not a file.*--model-folder'),
        (A14B, {"loras": "start.png"}, "start.png"),
    ],
)
def test_what_cannot_run_is_refused_by_name(model, options, message):
    with pytest.raises(UserError, match=message):
        resolved(model, **options)


@pytest.mark.parametrize(
    ("model", "options", "size", "frames"),
    [
        (I2V, {"image": "start.png"}, "768x512", 81),
        (FIVE_B, {"image": "start.png"}, "1152x768", 121),
        (I2V, {"image": "start.png", "size": "480x480"}, "480x480", 81),
        (I2V, {"continue_from": "clip.mp4"}, "32x64", 81),
        (VACE, {"control_video": "clip.mp4"}, "432x880", 21),
        (VACE, {"reference_images": "start.png"}, "832x480", 81),
        (VACE, {"video": "clip.mp4", "fps": 8, "frames": 81}, "432x880", 9),
    ],
)
def test_size_and_length_follow_the_input_unless_given(model, options, size, frames):
    job, _ = resolved(model, **options)
    assert (job.size, job.frames, job.strength) == (size, frames, 0.7 if "video" in options else None)


def test_the_multiple_comes_from_the_model():
    job, notices = resolved(FIVE_B, size="1280x720")
    assert (job.size, job.fps, resolved(A14B, size="1280x720")[0].size) == ("1280x704", 24, "1280x720")
    assert "1280x720 became 1280x704: the model needs sides that are multiples of 32" in notices


@pytest.mark.parametrize(
    ("model", "options", "expected", "notice"),
    [
        (FIVE_B, {"frames": 301}, (121, 1), ""),
        (FIVE_B, {"frames": 201, "riflex": True}, (201, 1), ""),
        (VACE, {"frames": 301, "window": 50, "overlap": 8}, (49, 9), "overlap 8 became 9"),
        (A14B, {"frames": 161}, (161, 1), ""),
        (FIVE_B, {"continue_from": "clip.mp4", "window_prompts": ["a", "b"]}, (121, 1), "for only the first 1"),
        (A14B, {"frames": 161, "window": 81}, (161, 1), "window has no effect"),
    ],
)
def test_windows(model, options, expected, notice):
    job, notices = resolved(model, **options)
    assert (job.window, job.overlap) == expected
    assert notice in notices if notice else not notices


def test_the_second_experts_guidance_follows_the_first_unless_given():
    options = ({}, {"guidance": 1}, {"guidance": 2, "guidance_low": 0})
    assert [resolved(A14B, **given)[0].guidance_low for given in options] == [3, 1, 0]
    job, notices = resolved(FIVE_B, guidance_low=2, strength=0.5)
    assert (job.guidance_low, job.boundary, job.strength) == (None, None, None)
    assert notices.count("has no effect") == 2


def test_loras_are_found_by_name_in_every_lora_folder():
    own = lora(loras_folder() / "Look.safetensors")
    comfy, wangp = lora("Comfy/models/loras/wan/push.safetensors"), lora("GP/loras/wan/camera/push.sft")
    lora("Comfy/models/checkpoints/other.safetensors")
    save_settings(model_folders=["Comfy", "GP"])
    assert list(list_loras(load_settings())) == ["Look.safetensors", "wan/push.safetensors", "wan/camera/push.sft"]
    job, _ = resolved(A14B, ["Comfy", "GP"], loras=["look", "push.safetensors", "camera\\push"])
    assert [one.path for one in job.loras] == [own, comfy, wangp]
    for name, message in {"push": "Give more of its path", "looks": 'Did you mean "Look.safetensors"'}.items():
        with pytest.raises(UserError, match=message):
            resolved(A14B, ["Comfy", "GP"], loras=name)
    with pytest.raises(UserError, match=r"Look.*width 5120.*1536"):
        resolved(VACE, loras="look")


def test_names_tell_the_expert():
    names = {"a_high_noise": "high", "A14B-LOW": "low", "WanHighNoise": "high", "lownoise": "low", "v2Low": "low"}
    names |= {"slow_push": None, "highway": None, "LOWER": None, "glow": None, "high_noise_low_light": "high"}
    assert {name: named_expert(Path(f"{name}.safetensors")) for name in names} == names


def test_high_and_low_loras_are_paired_with_a_notice():
    names = ("a_HIGH", "a_LOW", "b_high", "b_low", "c_low_noise", "low_light")
    files = {name: lora(f"{name}.safetensors") for name in names}
    job, notices = resolved(A14B, loras=[files[name] + ":0.5" for name in names if name != "b_low"])
    experts = ["high", "low", "high", "low", "low", None]
    assert brief(job) == [(name, 0.5, expert) for name, expert in zip(names, experts, strict=True)]
    assert '"b_low.safetensors" was added' in notices
    assert '"low_light.safetensors" has no partner' in notices
    assert brief(resolved(A14B, loras={"path": files["b_high"], "expert": "low"})[0]) == [("b_high", 1, "low")]
    assert brief(resolved("wan2.1-t2v-14b", loras=files["b_high"])[0]) == [("b_high", 1, None)]


def test_the_loras_of_a_definition_a_preset_and_a_job_add_up():
    lora("tuned/own.safetensors")
    Path("tuned/m.json").write_text(json.dumps({"base": A14B, "defaults": {"loras": ["own.safetensors:0.3"]}}))
    job, _ = resolved("tuned/m.json", preset="lightning-t2v", loras=lora("style.safetensors"))
    pair = [(f"{expert}_noise_model", 1, expert) for expert in ("high", "low")]
    assert brief(job) == [("own", 0.3, None), *pair, ("style", 1, None)]
    assert (job.steps, job.shift, job.guidance, job.guidance_low, job.sampler) == (4, 5, 1, 1, "euler")
    assert brief(resolved("tuned/m.json", loras="tuned/own.safetensors:0")[0]) == [("own", 0, None)]


def test_a_presets_lora_is_downloaded_only_if_it_is_not_owned():
    def download(preset):
        model = resolve(Job(prompt="a", preset=preset), Settings(), "cpu", find_model)[1]
        return model.download_bytes() - find_model(model.id).download_bytes()

    assert download("lightx2v-2.1-t2v") == 630e6
    lora(loras_folder() / "fast/wan2.1_t2v_14b_lora_rank64_lightx2v_4step.safetensors")
    lora(loras_folder() / "another/high_noise_model.safetensors")
    assert (download("lightx2v-2.1-t2v"), download("lightning-t2v")) == (0, 2460e6)


def test_a_dry_run_with_media_and_loras_imports_no_torch(root):
    flags = ["--model", VACE, "--control-video", "clip.mp4", "--lora", lora("a.safetensors", 1536), "--device", "cpu"]
    command = [sys.executable, "-X", "importtime", root / "wgp.py", "generate", "a", *flags, "--dry-run"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "shared.media.clips" in imports
    assert "torch" not in imports
