import json
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from test_wangp_samples import SAMPLES, START, guidances, high_steps, holds, strengths, told, wangps_timesteps

from reelwright import Job, UserError
from reelwright.catalogue.definition import read_definitions
from reelwright.cli.main import commands
from reelwright.wangp import read_jobs
from reelwright.wangp.architectures import ARCHITECTURES, COUNTERPARTS
from reelwright.wangp.options import WangpOptions
from shared.media.video import write_mp4
from shared.sampling.guidance import NAG_BLEND, NAG_LIMIT

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
RECORD = json.dumps({"type": "WanGP v12.60", "model_type": "t2v", "prompt": "猫", "seed": 5}, ensure_ascii=False)


def read(given=None, file="a.json", **keys):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(json.dumps({"model_type": "t2v", "prompt": "x"} | keys))
    return read_jobs(Path(file), given)


def touch(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).touch()
    return str(Path(name).absolute())


@in_one_folder
@given(st.sampled_from(["unipc", "euler", "dpm++"]), st.integers(1, 60), st.integers(1, 25), st.integers(0, 999))
@example("unipc", 4, 5, 937)
@example("unipc", 4, 5, 999)
def test_the_experts_change_at_the_same_step(solver, steps, shift, threshold):
    keys = {"sample_solver": solver, "num_inference_steps": steps, "flow_shift": shift, "switch_threshold": threshold}
    [item] = read(model_type="t2v_2_2", **keys)
    assert high_steps(item.job) == sum(time > threshold for time in wangps_timesteps(solver, steps, shift))


@in_one_folder
@given(
    st.sampled_from(["t2v", "i2v_2_2", "vace_14B"]),
    st.sampled_from([*WangpOptions.model_fields, "model", "settings_version", "tea_cache_setting", "loras_mult"]),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["URLs", "architecture"]), inner),
        max_leaves=3,
    ),
)
def test_any_value_gives_a_job_or_a_message(model, key, value):
    try:
        items = read(**{"model_type": model, "activated_loras": ["a"], key: value})
    except UserError as error:
        assert "limit" in str(error)
    else:
        assert all(item.job or item.error for item in items)


def test_a_threshold_that_cannot_be_met_is_said():
    [item] = read(model_type="t2v_2_2", sample_solver="euler", switch_threshold=1000)
    assert (high_steps(item.job), "first step" in told(item)["switch_threshold"]) == (1, True)


def test_three_phases():
    keys = {"guidance_phases": 3, "model_switch_phase": 2, "switch_threshold": 965, "switch_threshold2": 800}
    keys |= {"guidance_scale": 3.5, "guidance2_scale": 1, "guidance3_scale": 1, "num_inference_steps": 8}
    keys |= {"activated_loras": ["a", "b", "c"], "loras_multipliers": " 0;1;0  0;0;1 | 0.5;2 7"}
    [item] = read(model_type="t2v_2_2", flow_shift=5, **keys)  # timesteps 999, 972, 937, 892, 833, 749, 624, 416
    assert high_steps(item.job) == 5
    assert [(lora.path, lora.expert) for lora in item.job.loras] == [
        ("a", "high"),
        ("b", "low"),
        ("c", "high"),
        ("c", "low"),
    ]
    assert strengths(item.job, 5)["a"] == [0, 0, 1, 1, 1, 0, 0, 0]
    assert [lora.strength for lora in item.job.loras[2:]] == [0.5, 2]
    assert (guidances(item.job), told(item)) == ([3.5, 3.5, 1, 1, 1, 1, 1, 1], {})


@in_one_folder
@given(
    st.sampled_from(["t2v", "t2v_2_2"]),
    st.integers(1, 12),
    st.lists(st.sampled_from([1, 2.5, 4]), min_size=3, max_size=3),
    st.lists(st.integers(0, 998), min_size=2, max_size=2).map(sorted),
    st.sampled_from([(2, 1), (3, 1), (3, 2)]),
)
def test_every_step_has_its_phases_guidance(model, steps, scales, thresholds, phases):
    keys = dict(zip(["guidance_scale", "guidance2_scale", "guidance3_scale"], scales, strict=True))
    keys |= {"switch_threshold": thresholds[1], "switch_threshold2": thresholds[0], "num_inference_steps": steps}
    [item] = read(model_type=model, guidance_phases=phases[0], model_switch_phase=phases[1], flow_shift=5, **keys)
    expected = []
    for time in wangps_timesteps("unipc", steps, 5):
        in_third = phases[0] == 3 and time <= thresholds[0]
        expected.append(scales[2] if in_third else scales[1] if time <= thresholds[1] else scales[0])
    assert guidances(item.job) == expected


def test_a_task_whose_guidance_changes_runs_and_is_made_again_from_its_video(cli):
    keys = {"guidance_phases": 2, "switch_threshold": 950, "guidance_scale": 3, "guidance2_scale": 1}
    keys |= {"resolution": "32x32", "video_length": 5, "num_inference_steps": 2, "output_filename": "a_{cfg}"}
    read(**keys, prompt="a red circle")
    status, [line] = cli("batch", "a.json", "--model", "demo")
    assert (status, line["job"]["guidance"], Path(line["output"]).name) == (0, [3, 1], "a_3+1.mp4")
    assert cli("batch", line["output"], "--dry-run")[1][0]["job"]["guidance"] == [3, 1]


def macro(values, lines, variables=1):
    declarations = [f"{{v{number}}}=" + ",".join(values) for number in range(variables)]
    return "\n".join(["!" + ":".join(declarations), *lines])


@pytest.mark.parametrize(
    "text",
    [
        macro(['"a"'] * 3, ["x"] * 20_000, variables=10_000),
        macro(['""'] * 40_000, ["{v0}" * 27_000]),
        macro(['"a"'] * 30_000, ["{v0}"] * 22_000),
        macro(['"' + "a" * 100_000 + '"'], ["{v0}" * 32_000]),
    ],
    ids=["variables", "empty values", "lines", "long value"],
)
def test_a_huge_macro_is_refused_without_being_expanded(monkeypatch, text):
    monkeypatch.delattr("reelwright.wangp.prompts._repeated")
    assert "pass the limit" in read(prompt=text)[0].error


def test_a_flag_that_moves_the_phases_moves_the_loras_too():
    [item] = read_jobs(SAMPLES / "i2v_2_2_two_phase.json", Job(steps=12))
    assert high_steps(item.job) == 4
    assert strengths(item.job, 4)["harbour_look"] == [0.9] * 2 + [0.6] * 2 + [0.5] * 4 + [0.3] * 4


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"video_length": "2s", "force_fps": "24"}, {"frames": 49, "fps": 24}),
        ({"video_length": 101}, {"riflex": True}),
        ({"video_length": 101, "RIFLEx_setting": 2}, {"riflex": None}),
        ({"model_type": "TI2V_2_2"}, {"size": "1280x704", "frames": 121, "steps": 50, "riflex": None}),
        ({"model_type": "t2v_2_2"}, {"guidance": 4, "guidance_low": 3, "shift": 12}),
        ({"model_type": "t2v_2_2", "guidance_phases": 1}, {"boundary": 0}),
        ({"model_type": "t2v_fusionix", "model_filename": "FusioniX.safetensors"}, {"steps": 8, "guidance": 1}),
        ({"NAG_scale": 11, "cfg_star_switch": True}, {"nag_scale": 11, "cfg_zero_star": True}),
        ({"sample_solver": "lcm"}, {"sampler": "euler", "steps": 8}),
        ({"model_type": "vace_14B", "image_prompt_type": "V", "video_source": START}, {"frames": 85, "overlap": 5}),
        ({"image_mode": 1}, {"frames": 1, "format": "png"}),
        (
            {"video_prompt_type": "GUV", "video_guide": START, "denoising_strength": 0.6},
            {"video": START, "strength": 0.6},
        ),
        (
            {"model_type": "vace_14B", "video_prompt_type": "VA", "video_guide": START, "video_mask": START},
            {"control_mask": START},
        ),
        ({"model_type": "i2v", "image_prompt_type": "", "image_start": START}, {"image": None}),
        ({"output_filename": "{date(YYYY-MM-DD_HH-mm)} {cfg}"}, {"name": "{date:%Y-%m-%d_%H-%M} {guidance}"}),
        (
            {"prompt": "!enhanced!\r\n#!PROMPT!: a\r\nb [/new_shot]\r\n\r\nc", "multi_prompts_gen_type": 2},
            {"prompt": "b\n\nc"},
        ),
    ],
)
def test_settings_become_job_keys(keys, expected):
    [item] = read(**keys)
    holds(item.job, **expected)
    assert item.error is None


@pytest.mark.parametrize(
    "keys",
    [
        {"skip_steps_cache_type": "first_block"},
        {"apg_switch": 1},
        {"motion_amplitude": 1.2},
        {"self_refiner_setting": 1},
        {"spatial_upsampling": "vae1"},
        {"spatial_upsampling": "lanczos8"},
        {"temporal_upsampling": "smooth"},
        {"postprocess_audio": "mmaudio"},
        {"audio_source": "song.mp3"},
        {"film_grain_intensity": 0.1},
        {"prompt_enhancer": "T"},
        {"video_guide_outpainting": "10 0 0 0"},
        {"video_prompt_type": "I"},
        {"prompt": "a [/duration=48]"},
        {"flow_shfit": 3},
    ],
)
def test_what_is_left_out_is_said(keys):
    [item] = read(**keys)
    assert {key: text.split(":")[0] for key, text in told(item).items()} == dict.fromkeys(keys, "unsupported")


def test_caches_apply_where_the_model_has_constants_and_radial_as_wangp_runs_it():
    [item] = read(skip_steps_cache_type="mag", override_attention="radial")
    holds(item.job, cache="magcache", attention="radial", radial_decay=1, dense_steps=0, dense_layers=0)
    [item] = read(model_type="t2v_2_2", skip_steps_cache_type="tea")
    assert item.job.cache is None and told(item)["skip_steps_cache_type"].startswith("unsupported")


def test_neutral_values_are_not_mentioned():
    neutral = {"motion_amplitude": 1, "video_guide_outpainting": "#10 0 0 0", "video_guide_outpainting_ratio": "1:1"}
    [item] = read(**neutral, skip_steps_multiplier=2, mask_expand=5, NAG_tau=2, sampler_solver="euler", apg_switch=0)
    assert (told(item), item.job.sampler) == ({}, "unipc")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prompt": "{a|b}"}, "no macro declares"),
        ({"prompt": '! {a}="x" "y"\n{a}'}, "cannot be read"),
        ({"activated_loras": ["a"], "loras_multipliers": "1;0"}, "has 2 phases"),
        ({"activated_loras": ["a"], "loras_multipliers": "one"}, "not made of numbers"),
        ({"output_filename": "{sede}"}, "{sede} is unknown"),
        ({"model_type": "ti2v_2_2", "image_prompt_type": "S", "image_start": "gone.png"}, '"gone.png" is not found'),
        ({"model_type": "vace_14B", "video_prompt_type": "LV", "video_guide": START}, "already shows the flow"),
    ],
)
def test_a_task_that_cannot_run_says_why(keys, message):
    assert message in read(**keys)[0].error


def test_repeats_and_images_fan_out():
    shutil.copy(START, "b.png")
    keys = {"model_type": "i2v", "prompt": "one\n\ntwo", "image_start": [START, "b.png"], "seed": 3}
    assert [item.job.seed for item in read(**keys, repeat_generation=2)] == [3, None] * 4
    paired = [(item.job.prompt, Path(item.job.image).name) for item in read(**keys, multi_images_gen_type=1)]
    assert paired == [("one", "start.png"), ("two", "b.png")]


def test_files_are_found_in_the_installation_around_the_settings():
    _, lora, weights = map(touch, ["W/wgp.py", "W/loras/wan/sub/a b.safetensors", "W/ckpts/mine_int8.safetensors"])
    Path("W/finetunes").mkdir()
    urls = ["https://example.invalid/mine.safetensors", "https://example.invalid/mine_int8.safetensors"]
    Path("W/finetunes/mine.json").write_text(
        json.dumps({"model": {"architecture": "t2v", "URLs": urls}, "flow_shift": 2})
    )
    [item] = read(
        file="W/settings/a.json", model_type="mine", activated_loras=["https://example.invalid/a%20b.safetensors|sub"]
    )
    assert (item.job.model, item.job.shift, item.job.loras[0].path, told(item)) == (weights, 2, lora, {})


def test_without_looking_around_no_other_file_is_opened():
    read(model_type="i2v", image_start=START)
    [item] = read_jobs(Path("a.json"), look_around=False)
    assert (item.job.image, item.job.size, "is not found" in item.error) == (None, "832x480", True)


def test_a_guidance_flag_serves_both_experts():
    holds(read(Job(guidance=2), model_type="t2v_2_2")[0].job, guidance=2, guidance_low=None)


def test_every_model_is_one_of_ours():
    assert {architecture.model for architecture in ARCHITECTURES.values()} | {*COUNTERPARTS.values()} <= {
        *read_definitions()
    }


def test_nag_is_applied_whole_only_at_our_fixed_values():
    assert told(read(NAG_scale=5, NAG_tau=NAG_LIMIT, NAG_alpha=NAG_BLEND)[0]) == {}
    assert told(read(NAG_scale=5)[0]).keys() == {"NAG_tau", "NAG_alpha"}


def test_an_imported_task_runs_to_a_video(cli):
    keys = {"model_type": "ti2v_2_2", "image_prompt_type": "S", "image_start": START, "resolution": "96x64"}
    keys |= {"video_length": 9, "sliding_window_size": 5, "num_inference_steps": 2, "force_fps": "8"}
    read(**keys, prompt="a red circle\na blue square", multi_prompts_gen_type="W", output_filename="{frames}")
    assert cli("batch", "a.json", "--model", "demo")[0] == 0
    with av.open("outputs/9.mp4") as video:
        stream = video.streams.video[0]
        assert (stream.width, stream.height, stream.frames, stream.average_rate) == (96, 64, 9, 8)


def test_a_profile_sets_only_what_it_states():
    keys = {
        "num_inference_steps": 4,
        "guidance_phases": 2,
        "activated_loras": ["a", "b"],
        "loras_multipliers": "1;0 0;1|",
    }
    [item] = read(model_type=None, prompt=None, **keys)
    assert item.job == Job(steps=4, loras=[{"path": "a", "expert": "high"}, {"path": "b", "expert": "low"}])


def mkv(path):
    with av.open(path, "w") as container:
        container.metadata["DESCRIPTION"] = RECORD
        stream = container.add_stream("ffv1", rate=16, width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode()])


def png(path):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("comment", RECORD)
    Image.new("RGB", (8, 8)).save(path, pnginfo=text)


def jpeg(path):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9286] = b"UNICODE\0" + RECORD.encode("utf-16-le")
    Image.new("RGB", (8, 8)).save(path, exif=exif)


def mp4(path, comment=RECORD + " " * 50_000):
    write_mp4(Path(path), [np.zeros((16, 16, 3), np.uint8)], (16, 16), 16, comment)


@pytest.mark.parametrize(("name", "write"), [("a.MP4", mp4), ("a.mkv", mkv), ("a.png", png), ("a.jpg", jpeg)])
def test_outputs_give_their_settings(cli, name, write):
    write(name)
    status, [line] = cli("batch", name, "--dry-run", "--ram", "200")
    assert (status, line["job"]["model"], line["job"]["prompt"], line["job"]["seed"]) == (0, "wan2.1-t2v-14b", "猫", 5)


def test_a_video_without_settings_is_refused_unless_it_has_a_sidecar():
    mp4("a.mp4", json.dumps({"_wangp_metadata_reserved": True}))
    with pytest.raises(UserError, match=r"a\.mp4.*no settings"):
        read_jobs(Path("a.mp4"))
    Path("a.json").write_text(RECORD, encoding="utf-8")
    assert read_jobs(Path("a.mp4"))[0].job.prompt == "猫"


def test_an_archive_gives_only_its_members_and_is_left_alone(home):
    tasks = [{"params": {"model_type": "i2v", "image_start": name}} for name in (START, "../up.png")]
    with zipfile.ZipFile("q.zip", "w") as archive:
        archive.writestr("queue.json", json.dumps(tasks))
        archive.write(START, "../up.png")
    before = Path("q.zip").read_bytes()
    outside, odd = read_jobs(Path("q.zip"))
    assert (outside.job.image, "not in the archive" in outside.error) == (None, True)
    assert Path(odd.job.image).resolve().parent.parent == home / "imported"
    assert Path("q.zip").read_bytes() == before
    Path("q.zip").write_bytes(before[:200])
    with pytest.raises(UserError, match="not a readable queue"):
        read_jobs(Path("q.zip"))


def root(*arguments):
    return CliRunner().invoke(commands, [*map(str, arguments)], catch_exceptions=False)


def test_process_runs_a_file_every_time(grey_renderer):
    Path("a.json").write_text(json.dumps([{"prompt": "one"}, {"prompt": "two", "steps": 0}]))
    flags = ["--process", "a.json", "--output-dir", "out", "--attention", "sdpa", "--profile", "4.5", "--gpu", "cpu"]
    planned = root(*flags, "--dry-run", "--json")
    assert (planned.exit_code, json.loads(planned.stdout.splitlines()[0])["job"]["attention"]) == (1, "sdpa")
    assert not Path("out").exists()
    assert [root(*flags).exit_code for _ in range(2)] == [1, 1]
    assert len(list(Path("out").iterdir())) == 2
    assert [root(*more).exit_code for more in (["--dry-run"], ["--process", "a.json", "models"])] == [2, 2]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("auto", "127.0.0.1", 7860, False, None, False)),
        ("--listen --password p --gpu 1", ("cuda:1", "0.0.0.0", 7860, False, "p", False)),
        ("--server-name localhost --server-port 9 --share --open-browser", ("auto", "localhost", 9, True, None, True)),
    ],
)
def test_the_server_flags_reach_the_page(monkeypatch, flags, expected):
    calls = []
    page = SimpleNamespace(serve=lambda settings, *rest: calls.append((settings.device, *rest)))
    monkeypatch.setitem(sys.modules, "reelwright.ui.app", page)
    assert (root(*flags.split()).exit_code, calls) == (0, [expected])
