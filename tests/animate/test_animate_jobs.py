"""Whole tiny Animate 2 jobs: what the model is shown, and the engine's features."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from models.wan import denoise
from models.wan.animate.cache import HostCache
from models.wan.conditioning.pixels import signed
from models.wan.names import with_official_names
from models.wan.transformer import WanTransformer
from reelwright.job.settings import Settings
from reelwright.plan.planner import Plan
from reelwright.render import resume
from reelwright.render.encoders import Encoders
from reelwright.runner import Runner
from shared.media.inputs import load_video
from shared.memory.driving_cache import DrivingCache
from shared.monitor import Monitor
from shared.sampling.levels import noise_levels
from shared.weights.checkpoint import map_tensors
from tests.measures import psnr, read_pngs, relative_error
from tests.media.sound_files import click_times, clicks, played, video_with_sound
from tests.render.test_resuming import stop
from tools.random_animate import as_official
from tools.random_weights import random_lora


def test_each_window_is_shown_its_own_driving_frames_and_a_short_one_is_padded_backwards(make, saved, footage, spy):
    videos = spy(Encoders, "encode_video")
    images = spy(Encoders, "encode_images")
    streams = spy(denoise, "DrivingStream")
    frames, latents = make(driving_video=saved(footage[:37]), frames=None, seconds="source", window=33, steps=1)
    assert len(frames) == 37
    assert [window.shape[1] for window in latents] == [9, 2]

    first, last = (torch.stack(list(call[1])) for call in videos[2::3])  # after the image, and the grey clip
    assert first.equal(signed(footage[:33]))
    assert last.equal(signed(footage[[*range(32, 37), *range(35, 11, -1)]]))  # 29 frames
    for call, start in zip(images, (0, 32), strict=True):
        assert np.array_equal(call[1], footage[[-1, start]])
    assert [(call[1].slots, call[1].bias, call[3]) for call in streams] == [
        ((9, 6), -1.3, (10, 2, 3)),
        ((9, 6), -1.3, (9, 2, 3)),
    ]


def test_the_inputs_keep_their_own_shapes_on_black_and_the_bars_are_cut(runner, job_for, saved, spy, monkeypatch):
    videos = spy(Encoders, "encode_video")
    decoded = []
    decode = Encoders.decode
    monkeypatch.setattr(Encoders, "decode", lambda *given: (decoded.append(f) or f for f in decode(*given)))
    image = np.full((54, 128, 3), 255, np.uint8)
    video = np.full((5, 120, 54, 3), 255, np.uint8)
    result = runner.generate(job_for(image=saved(image), driving_video=saved(video), size="64x32", steps=1))

    character, driving = (next(iter(videos[index][1]))[..., 0] for index in (0, 2))
    assert character.equal(torch.nn.functional.pad(torch.ones(27, 64), (0, 0, 2, 3), value=-1))
    assert driving.equal(torch.nn.functional.pad(torch.ones(35, 16), (0, 0, 14, 15), value=-1))
    assert np.array_equal(read_pngs(result.output), np.stack(decoded)[:, 3:29])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_streaming_with_any_cache_changes_no_frame_of_a_long_guided_job(job_for, tiny_animate, tmp_path, device):
    runner = Runner(Settings(device=device, output_dir=str(tmp_path)))
    on_card = {}
    if device == "cuda":
        model = tiny_animate(distilled=True, num_layers=3, dim=256, ffn_dim=512)
        on_card = {"model": str(model), "precision": "int8", "attention": "int8"}
    task = runner.prepare(job_for(frames=9, guidance=3, skip_layers=[1], **on_card))
    result = runner.run(task, Monitor())
    assert result.attention == task.job.attention

    plan = task.plan
    memory = replace(plan.memory, resident=0, pinned=plan.needs.blocks, together=True)
    needs = replace(plan.needs, driving_cache=DrivingCache(in_ram=True, recomputed=1))
    streamed = runner.run(replace(task, plan=replace(plan, memory=memory, needs=needs)), Monitor())
    assert psnr(read_pngs(streamed.output), read_pngs(result.output)) > 60


@pytest.mark.slow
def test_a_job_resumes_in_its_second_window_to_the_same_bits(runner, job_for, spy, monkeypatch):
    monkeypatch.setattr(resume, "SAVE_EVERY", 0)
    job = job_for(frames=9, sampler="lcm")
    expected = read_pngs(runner.generate(job).output)
    stop(runner, job, after=3)
    passes = spy(WanTransformer, "predict")
    assert np.array_equal(read_pngs(runner.generate(job).output), expected)
    assert len(passes) == 1


def test_lcm_draws_fresh_noise_on_the_levels_of_euler():
    levels = noise_levels("lcm", 6, 5)
    assert levels.sampler == "renoise"
    assert levels.sigmas == pytest.approx([5 * step / (6 + 4 * step) for step in range(6, -1, -1)])


@pytest.mark.slow
def test_after_an_oom_a_job_goes_on_with_another_cache(make, spy, monkeypatch):
    def smaller(plan):
        return replace(plan, needs=replace(plan.needs, driving_cache=DrivingCache(in_ram=True)))

    expected, _ = make(steps=3)
    monkeypatch.setattr(Plan, "smaller", smaller)
    reads = spy(HostCache, "get")
    spy(WanTransformer, "predict", fails=[2])
    assert np.array_equal(make(steps=3)[0], expected)
    assert len(reads) == 3  # each block, in the last step


@pytest.mark.slow
@pytest.mark.parametrize("rename", [dict, as_official], ids=["I2V's names", "official names"])
def test_a_lora_acts_on_both_streams_as_its_merged_weights_do(make, tiny_animate, tmp_path, rename):
    folder = tiny_animate(distilled=True, num_layers=3)
    weights = {name: t.clone() for name, t in with_official_names(map_tensors(folder / "transformer")).items()}
    lora = random_lora({name: tensor.shape for name, tensor in weights.items()}, rank=8)
    lora = {name.removeprefix("diffusion_model."): tensor for name, tensor in lora.items()}
    save_file(rename(lora), "look.safetensors")
    for name in (name.removesuffix(".alpha") for name in lora if name.endswith(".alpha")):
        up, down = (lora[f"{name}.lora_{half}.weight"].float() for half in ("up", "down"))
        weights[f"{name}.weight"] += up @ down / 8
    save_file(rename(weights), "merged.safetensors")
    (tmp_path / "merged.json").write_text(
        f'{{"base": "wan2.2-animate2-14b-distilled", "folder": "{folder.as_posix()}", '
        '"transformer": {"dim": 32, "ffn_dim": 48, "heads": 2, "layers": 3, "in_channels": 36, "text_dim": 32, '
        '"image_dim": 32}, "sources": {"transformer": "merged.safetensors"}}'
    )
    (expected,) = make(model="merged.json")[1]
    assert relative_error(make(loras=["look.safetensors"])[1][0], expected) < 1e-4
    assert relative_error(make()[1][0], expected) > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_8_bits_stay_near_the_exact_result(make, precision):
    (expected,) = make()[1]
    assert 0 < relative_error(make(precision=precision, attention="int8")[1][0], expected) < 0.1


@pytest.mark.slow
def test_the_driving_prompt_and_video_both_act(make, saved, footage):
    (usual,) = make()[1]
    for change in ({"driving_prompt": "the grass"}, {"driving_video": saved(footage[9:18])}):
        assert relative_error(make(**change)[1][0], usual) > 1e-4


def test_a_preset_makes_a_clip_with_the_videos_sound_from_the_command_line(cli, tiny_animate, footage):
    Image.fromarray(footage[0]).save("me & cat.png")
    video_with_sound("dance.mp4", list(footage[:12]), 30, clicks([0.2], 0.4))
    model = tiny_animate(distilled=True)
    inputs = "--image", "me & cat.png", "--driving-video", "dance.mp4"
    small = "--size", "48x32", "--steps", 1, "--window", 9
    status, (result,) = cli("generate", "a cat", "--preset", "animate", "--model", model, *inputs, *small)
    assert status == 0
    assert len(load_video(result["output"], 24)) == 9
    assert click_times(played(result["output"])[0]) == pytest.approx([0.2], abs=1 / 24)


@pytest.mark.slow
def test_shots_each_have_their_own_driving_video(make, saved, footage):
    first, second = saved(footage[:5]), saved(footage[5:10])
    frames, _ = make(driving_video=None, shots=[{"driving_video": first}, {"driving_video": second, "cut": True}])
    assert len(frames) == 10
    assert np.array_equal(frames[:5], make(driving_video=first)[0])
