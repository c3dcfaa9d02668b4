"""Finishing as a stage of a job: what is delivered, what is checked first, and what a fault costs."""

import getpass
import json
import shutil
import subprocess
import sys
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from reelwright import Job, UserError
from reelwright.catalogue.finishing_weights import ESRGAN, RIFE
from reelwright.compare import compare
from reelwright.finishing.stage import Finisher
from reelwright.job.settings import CardSettings, Settings
from reelwright.output import read_job, read_record
from reelwright.runner import Runner
from shared.errors import Cancelled
from shared.finishing.rife_layout import LAYOUTS
from shared.finishing.upscaler_layout import X4PLUS
from shared.folders import DEFAULTS
from shared.monitor import Monitor
from tests.catalogue.stand_in_hub import StandInHub
from tests.finishing.finishing_files import SMALL, flags, music, place, probe, upscaler
from tests.measures import read_pngs
from tools.random_rife import random_weights
from tools.random_upscalers import write_upscaler

SMOOTH = {"output_fps": 32, "interpolator": "ffmpeg"}


def runner(**settings):
    return Runner(Settings(device="cpu", **settings))


def job(**options):
    return Job.parse(SMALL | options)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        (SMOOTH, (32, 32, 32, 10)),
        ({"output_fps": 29.97, "interpolator": "FFmpeg"}, (32, 32, Fraction(30000, 1001), 10)),
        ({"output_fps": 8}, (32, 32, 8, 3)),
        ({"output_size": "54x96"}, (54, 96, 16, 5)),
        (SMOOTH | {"output_size": "18x10"}, (18, 10, 32, 10)),
    ],
)
def test_the_video_has_exactly_the_asked_size_and_rate(cli, grey_renderer, options, shape):
    status, [line] = cli("generate", *flags(SMALL | options), "--audio", music())
    video = probe(line["output"])
    assert (status, video.shape) == (0, shape)
    assert video.sound_seconds == pytest.approx(video.seconds, abs=0.002)
    assert 0 < line["seconds"]["finish"] < line["seconds"]["total"]
    assert not any("download" in notice for notice in line["notices"])


def test_both_networks_run_and_the_sampled_frames_stay_in_the_clip(rife):
    plain = read_pngs(runner().generate(job(format="png")).output)
    smooth = runner().generate(job(format="png", output_fps=32, interpolator=rife))
    assert np.array_equal(read_pngs(smooth.output)[::2], plain)
    assert not np.array_equal(read_pngs(smooth.output)[1::2], plain)

    larger = {"format": "png", "output_size": "65x97", "output_fps": 32, "interpolator": rife}
    by_network, by_lanczos = (runner().generate(job(**larger, upscaler=name)) for name in (upscaler(), "lanczos"))
    assert read_pngs(by_network.output).shape == read_pngs(by_lanczos.output).shape == (10, 97, 65, 3)
    assert not np.array_equal(read_pngs(by_network.output), read_pngs(by_lanczos.output))
    assert "denoise" not in by_network.seconds, "another finishing needs no sampling"
    assert read_record(by_lanczos.output)["finishing"] == {"upscaler": "Lanczos", "interpolator": "RIFE 4.25 or 4.26"}


@pytest.mark.parametrize("options", [{}, {"metadata": "none"}, {"output_size": "32x32", "output_fps": 16}])
def test_a_job_whose_picture_stays_keeps_the_direct_path(grey_renderer, home, options):
    result = runner().generate(job(audio=music(), **options))
    assert "finish" not in result.seconds
    assert not (home / "cache/shots").exists()
    assert probe(result.output).sound_seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_size": "1081x1920"}, "even sides. Write 1082x1920"),
        ({"output_fps": 32, "interpolator": "rief"}, 'interpolator "rief" is not a known name.*rife'),
        ({"output_fps": 32, "interpolator": "4x tiny.safetensors"}, "interpolator: .*4x tiny"),
        ({"output_size": "64x64", "upscaler": "notes.pth"}, "upscaler: .*notes.pth"),
        ({"audio": "notes.pth"}, "audio: .*notes.pth"),
        ({"audio": "gone.mp3"}, "audio: .*gone.mp3"),
        ({"output_fps": 32, "interpolator": "rife"}, "rife_v4.26.safetensors.*--interpolator ffmpeg"),
        ({"output_size": "64x64", "upscaler": "esrgan"}, "RealESRGAN_x4plus.*--upscaler lanczos"),
    ],
)
def test_what_cannot_be_finished_is_refused_before_sampling(grey_renderer, options, message):
    upscaler()
    Path("notes.pth").write_text("not weights")
    with pytest.raises(UserError, match=message):
        runner().generate(job(**options))
    assert grey_renderer.prompts == []


def test_auto_falls_back_to_ffmpeg_and_says_so(grey_renderer):
    result = runner().generate(job(output_fps=32))
    assert any("RIFE could not be downloaded" in notice and "FFmpeg" in notice for notice in result.notices)
    assert read_record(result.output)["finishing"] == {"interpolator": "FFmpeg's filter"}
    assert "by FFmpeg's filter" in result.plan


def test_rife_is_announced_and_downloaded_once_before_sampling(grey_renderer, monkeypatch, rife):
    hub = StandInHub()
    hub.repos[RIFE.repo] = {RIFE.path: rife.read_bytes()}
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    grey_renderer.faults["fails"] = UserError("sampling")
    try:
        planned = runner().prepare(job(output_fps=32)).planned()
        assert "rife_v4.26.safetensors, a download of about 23.0 MB" in planned.notices[-1]
        assert hub.requests == []
        with pytest.raises(UserError, match="sampling"):
            runner().generate(job(prompt="fails", output_fps=32))
        assert hub.fetched() == ["rife_v4.26.safetensors"]
    finally:
        hub.close()
    assert runner().prepare(job(output_fps=32)).download_notices() == []


def test_the_networks_can_be_fetched_ahead_by_name_or_with_a_preset(cli, monkeypatch):
    Path("mine.json").write_text(json.dumps({"model": "demo", "output_size": "512x512", "upscaler": "esrgan"}))
    assert cli("download", "RIFE", "--dry-run")[1][0]["download_bytes"] == RIFE.bytes
    assert cli("download", "mine.json", "--dry-run")[1][0]["download_bytes"] == ESRGAN.bytes
    with closing(StandInHub()) as hub:
        hub.repos[ESRGAN.repo] = {ESRGAN.path: upscaler().read_bytes()}
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        assert cli("download", "esrgan")[0] == 0
    assert cli("download", "mine.json", "--dry-run")[1][0]["download_bytes"] == 0


@pytest.mark.parametrize(
    "name",
    [
        "ComfyUI/models/frame_interpolation/renamed.pth",
        "ComfyUI/custom_nodes/ComfyUI-Frame-Interpolation/ckpts/rife/rife49.pth",
        "ComfyUI/train_log/flownet.pkl",
        "Other disk/vfi/rife47.pth",
    ],
)
def test_the_users_own_rife_is_found_and_spares_the_download(name):
    torch.save({f"module.{key}": value for key, value in random_weights(LAYOUTS[-1]).items()}, place(name))
    place("ComfyUI/models/frame_interpolation/a_film_net.pth").write_text("another network")
    Path("ComfyUI/extra_model_paths.yaml").write_text("mine:\n  base_path: ../Other disk\n  frame_interpolation: vfi")
    for value in ("auto", "rife", Path(name).stem.upper()):
        task = runner(model_folders=["ComfyUI"]).prepare(job(output_fps=32, interpolator=value))
        assert (task.finishing.rife.file, task.download_notices()) == (place(name), [])
    assert task.job.interpolator == str(place(name))


def test_esrgan_is_the_users_copy_and_never_a_finetune_of_the_same_shape():
    finetune = write_upscaler(place("Comfy/models/upscale_models/4x-UltraSharp.safetensors"), X4PLUS)
    asked = job(output_size="64x64", upscaler="esrgan")
    assert runner(model_folders=["Comfy"]).prepare(asked).finishing.missing_sources() == [ESRGAN]
    copy = finetune.rename(finetune.with_stem("RealESRGAN_x4plus"))
    assert runner(model_folders=["Comfy"]).prepare(asked).finishing.upscaler.file == copy


@pytest.mark.parametrize("vram", [4, 6, 8, 24])
def test_the_plan_states_the_stage_and_keeps_it_within_the_budget(vram):
    card = Runner(CardSettings(card="rtx4090", vram=vram))
    options = {"size": "480x832", "output_size": "1080x1920", "output_fps": 32, "upscaler": "esrgan"}
    task = card.prepare(job(**options, audio=music()))
    assert task.finishing.rife
    assert 0 < task.finishing.peak_bytes + card.machine.budget.context <= vram * 2**30
    plan = task.planned().plan
    assert "Finishing: 480x832 at 16 fps to 1080x1920 at 32 fps, 10 frames, by " in plan
    assert "Sound: My song (final).mp3" in plan
    assert "a download of about 89.9 MB" in task.planned().notices[-1]


def test_rife_that_does_not_fit_is_replaced_under_auto_and_otherwise_refused():
    card = Runner(CardSettings(card="rtx4090", vram=2))
    options = {"output_size": "3840x2160", "output_fps": 32, "upscaler": upscaler()}
    assert any("RIFE does not fit" in notice for notice in card.prepare(job(**options)).notices)
    with pytest.raises(UserError, match=r"Finishing at 3840x2160 .* needs"):
        card.prepare(job(**options, interpolator="rife"))


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ({"output_size": "36x64"}, "the crop keeps the middle 56%"),
        ({"output_size": "16x16", "upscaler": "esrgan"}, "upscaler has no effect: nothing is enlarged"),
        ({"output_fps": 8, "interpolator": "rife"}, "interpolator has no effect"),
    ],
)
def test_a_deep_crop_and_an_idle_network_are_named(options, notice):
    notices = runner().prepare(job(**options)).planned().notices
    assert sum(notice in text for text in notices) == 1
    assert not any("download" in text for text in notices)


def test_a_dry_run_imports_no_torch(root, rife):
    options = SMALL | {"output_fps": 32, "interpolator": rife, "output_size": "64x64", "upscaler": upscaler()}
    words = ["generate", *flags(options), "--audio", music(), "--dry-run", "--device", "cpu"]
    run = subprocess.run([sys.executable, "-X", "importtime", root / "wgp.py", *words], capture_output=True, text=True)
    assert "Finishing: 32x32" in run.stdout
    assert " torch\n" not in run.stderr


@pytest.mark.parametrize("fault", [UserError("no"), RuntimeError("CUDA error"), Cancelled(), KeyboardInterrupt()])
def test_a_fault_in_finishing_costs_no_sampling(grey_renderer, fault):
    seen = []

    def fail_midway(stage, done, total):
        seen.append((stage, done, total))
        if done == 4:
            raise fault

    monitor = Monitor(on_progress=fail_midway)
    with pytest.raises(type(fault)):
        runner().generate(job(**SMOOTH, seed=7), monitor)
    assert seen == [("finish", done, 10) for done in range(5)]
    assert isinstance(fault, KeyboardInterrupt) or "--seed 7" in monitor.notices[-1]
    assert list(Path("outputs").iterdir()) == []
    again = runner().generate(job(output_fps=24, interpolator="ffmpeg", audio=music(), seed=7))
    assert (probe(again.output).shape, len(grey_renderer.prompts)) == ((32, 32, 24, 8), 1)


def test_a_kill_in_finishing_costs_no_sampling(grey_renderer, root):
    script = f"""
import os, sys
sys.path.insert(0, {str(root)!r})
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Monitor, Runner
from tests.fake_renderer import FakeRenderer
FakeRenderer().install()
die = Monitor(on_progress=lambda stage, done, total: done == 4 and os._exit(9))
Runner(Settings(device="cpu")).generate(Job.parse({SMALL | SMOOTH}), die)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    result = runner().generate(job(**SMOOTH))
    assert (list(Path("outputs").iterdir()), grey_renderer.prompts) == ([Path("outputs", result.output.name)], [])


def test_running_out_of_memory_is_explained(grey_renderer, rife, spy):
    spy(Finisher, "write_all", fails=[1])
    with pytest.raises(UserError, match="out of memory while finishing"):
        runner().generate(job(output_fps=32, interpolator=rife))


@pytest.mark.parametrize("format", ["mp4", "png"])
@pytest.mark.parametrize("metadata", ["full", "no-paths", "none"])
def test_a_batch_skips_finished_jobs_until_their_files_change(cli, grey_renderer, format, metadata):
    options = {"output_fps": 8, "output_size": "64x64", "upscaler": upscaler().name, "format": format}
    Path("jobs.json").write_text(json.dumps([SMALL | options | {"metadata": metadata}]))
    assert [cli("batch", "jobs.json")[1][0]["status"] for _ in range(2)] == ["done", "skipped"]
    upscaler()
    assert cli("batch", "jobs.json")[1][0]["status"] == "done"


def test_a_batch_makes_a_job_again_when_its_track_changes(cli, grey_renderer):
    Path("jobs.json").write_text(json.dumps([SMALL | {"audio": music()}]))
    assert [cli("batch", "jobs.json")[1][0]["status"] for _ in range(2)] == ["done", "skipped"]
    music(seconds=3)
    assert cli("batch", "jobs.json")[1][0]["status"] == "done"


def test_a_comparison_samples_every_run_and_measures_before_finishing(grey_renderer):
    for _ in range(2):
        comparison = compare(runner(), job(**SMOOTH, output_size="64x64"), {"precision": ["bf16", "fp32"]}, Monitor())
    assert len(grey_renderer.prompts) == 4
    assert [probe(row.result.output).shape for row in comparison.rows] == [(64, 64, 32, 10)] * 2
    assert probe(comparison.video).shape[2:] == (16, 5)


def test_frames_can_be_streamed_without_a_file(grey_renderer):
    own, frames = runner(), []
    own.stream(own.prepare(job(**SMOOTH, output_size="48x64")), Monitor(), frames.append)
    assert np.stack(frames).shape == (10, 64, 48, 3)
    assert not Path("outputs").exists()


@pytest.fixture
def private_job(tmp_path, rife):
    """A job that names a file in every place that takes one."""
    from safetensors.torch import save_file

    from reelwright.catalogue.model import find_model
    from tools.random_weights import random_lora

    shutil.copytree(DEFAULTS / "demo", "my model")
    Path("definition.json").write_text(json.dumps({"base": "demo", "folder": "my model"}))
    Path("look.json").write_text('{"guidance": 2}')
    Image.new("RGB", (32, 32)).save("photo.png")
    for name in ("style", "motion"):
        save_file(random_lora(find_model("demo").spec.config.shapes(), 2), f"{name}.safetensors")
    shots = [{"loras": ["motion.safetensors"]}, {"image": "photo.png", "prompt": "a blue square"}]
    files = {"model": "definition.json", "preset": tmp_path / "look.json", "loras": ["style.safetensors"]}
    return files | {"shots": shots, "output_fps": 8, "interpolator": rife, "upscaler": upscaler(), "name": "{image}"}


def contents(path):
    return b"".join(file.read_bytes() for file in (path.iterdir() if path.is_dir() else [path]))


@pytest.mark.parametrize("format", ["mp4", "png"])
def test_metadata_decides_what_a_published_file_tells(grey_renderer, private_job, tmp_path, format):
    options = private_job | {"format": format, "audio": music() if format == "mp4" else None}
    full, no_paths, none = (runner().generate(job(**options, metadata=m)).output for m in (None, "no-paths", "none"))
    assert tmp_path.name.encode() in contents(full)
    for secret in (tmp_path.name, tmp_path.parent.name, getpass.getuser()):
        assert secret.encode() not in contents(no_paths) + contents(none)
    assert "/" not in json.dumps(read_record(no_paths))
    published = read_job(no_paths)
    assert {lora.path for lora in published.all_loras} == {"style.safetensors", "motion.safetensors"}
    assert (published.model, published.shots[1].image, published.seed) == ("definition.json", "photo.png", 1)
    assert read_record(none) is None
    assert b"circle" not in contents(none)
