"""WanGP's interpolation, upscaling, sound, continued videos and SVI 2 Pro, as job keys."""

from pathlib import Path

import av
import numpy as np
import pytest
from test_wangp import read, touch
from test_wangp_models import definition, urls, write
from test_wangp_samples import START, holds, told

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import checked
from shared.media.inputs import load_video
from shared.media.sound_check import has_sound
from shared.media.sound_track import Segment
from shared.media.video import write_mp4
from tests.media.sound_files import clicks, sound_file

SVI = "i2v_2_2_svi2pro"
SVI_LORAS = [f"SVI_Wan2.2-I2V-A14B_{expert}_noise_lora_v2.0_pro.safetensors" for expert in ("high", "low")]
CONTINUED = {"model_type": "i2v_2_2", "image_prompt_type": "V", "video_source": "source.mp4"}


@pytest.fixture
def source():
    """A video of one second at 32 fps, with sound, whose frame n has the brightness 7n."""
    sound_file(Path("song.wav"), clicks([0.2], 1), "pcm_s16le")
    frames = [np.full((32, 64, 3), 7 * number, np.uint8) for number in range(32)]
    write_mp4(Path("source.mp4"), frames, (64, 32), 32, "", [Segment(1, Path("song.wav"))])
    return str(Path("source.mp4").absolute())


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"temporal_upsampling": "rife2"}, {"output_fps": 32, "interpolator": "rife"}),
        ({"temporal_upsampling": "RIFE4", "force_fps": "24"}, {"output_fps": 96, "fps": 24}),
        ({"temporal_upsampling": "rife*3", "model_type": "ti2v_2_2"}, {"output_fps": 72}),
        ({"temporal_upsampling": "rife2", "image_mode": 1}, {"output_fps": None}),
        ({"spatial_upsampling": "lanczos2"}, {"size": "832x480", "output_size": "1664x960", "upscaler": "lanczos"}),
        ({"spatial_upsampling": "lanczos*1.5"}, {"output_size": "1248x720"}),
        (
            {"spatial_upsampling": "lanczos2", "model_type": "i2v", "image_start": START},
            {"size": "768x512", "output_size": "1536x1024"},
        ),
        ({"postprocess_audio": "control"}, {"audio": "source"}),
        ({"settings_version": 2.4, "audio_prompt_type": "R"}, {"audio": "source"}),
        ({"settings_version": 2.4, "MMAudio_setting": 0, "audio_source": None}, {"audio": None}),
    ],
)
def test_finishing_settings_become_job_keys(keys, expected):
    [item] = read(**keys)
    holds(item.job, **expected)
    assert item.error is None and told(item).keys() <= {"resolution"}


def test_another_method_keeps_its_factor_and_is_named():
    [item] = read(temporal_upsampling="blend*2", spatial_upsampling="flashvsr2", MMAudio_setting=1)
    holds(item.job, output_fps=32, interpolator=None, output_size="1664x960", audio=None)
    kinds = {key: text.split(":")[0] for key, text in told(item).items()}
    assert kinds == {
        "temporal_upsampling": "changed",
        "spatial_upsampling": "changed",
        "postprocess_audio": "unsupported",
    }


def test_the_factors_apply_to_the_users_own_size_and_rate():
    keys = {"temporal_upsampling": "rife2", "spatial_upsampling": "lanczos2"}
    holds(read(Job(size="64x32", fps=10), **keys)[0].job, output_size="128x64", output_fps=20)
    holds(read(Job(output_size="1080x1920", output_fps=30), **keys)[0].job, output_size="1080x1920", output_fps=30)


@pytest.mark.parametrize("keys", [{"postprocess_audio": "custom"}, {"settings_version": 2.5}])
def test_a_sound_track_is_found_beside_the_settings_or_asked_for(keys):
    [item] = read(audio_source="song.mp3", **keys)
    assert "A sound track is needed" in item.error and "--audio" in item.error
    [item] = read(Job(audio="none"), audio_source="song.mp3", **keys)
    assert (item.error, item.job.audio) == (None, "none")
    song = touch("song.mp3")
    [item] = read(audio_source="song.mp3", **keys)
    assert (item.error, item.job.audio, told(item)) == (None, song, {})


@pytest.mark.parametrize(("model", "overlap"), [("i2v_2_2", 1), ("vace_14B", 5), (SVI, 5)])
def test_a_continued_video_holds_its_source_and_as_many_new_frames_as_in_wangp(source, model, overlap):
    [item] = read(**CONTINUED | {"model_type": model, "video_length": 49})
    holds(item.job, continue_from=source, keep_source=True, overlap=overlap, frames=48 + overlap)
    assert "video_source" not in told(item) and item.job.loras is not None


def test_a_task_is_delivered_as_one_finished_file(cli, source):
    task = CONTINUED | {"prompt": "a red circle", "video_length": 9, "num_inference_steps": 2, "resolution": "64x32"}
    task |= {"keep_frames_video_source": "8", "temporal_upsampling": "rife2", "spatial_upsampling": "lanczos1.5"}
    task |= {"postprocess_audio": "custom", "audio_source": "song.wav"}
    status, [line] = cli("batch", write("task.json", task), "--model", "demo", "--interpolator", "ffmpeg")
    assert status == 0
    with av.open(line["output"]) as container:
        [video], [sound] = container.streams.video, container.streams.audio
        assert (video.width, video.height, video.average_rate, video.frames) == (96, 48, 32, 2 * (8 + 8))
        assert float(sound.duration * sound.time_base) == pytest.approx(1, abs=1 / 32)


@pytest.mark.parametrize(("keep", "given"), [("9", False), (-7, False), (" 9", True)])
def test_kept_frames_of_the_source_are_counted_at_the_models_rate(source, keep, given):
    flags = Job(continue_from=source) if given else None
    [item] = read(flags, **CONTINUED, keep_frames_video_source=keep)
    kept = load_video(item.job.continue_from, 16)
    assert kept.mean((1, 2, 3)) == pytest.approx(load_video(source, 16)[:9].mean((1, 2, 3)), abs=2)
    assert has_sound(Path(item.job.continue_from))
    assert read(flags, **CONTINUED, keep_frames_video_source=keep)[0].job == item.job


def test_kept_frames_that_are_all_or_none(source):
    assert read(**CONTINUED, keep_frames_video_source="99")[0].job.continue_from == source
    assert "leaves none of the 16 frames" in read(**CONTINUED, keep_frames_video_source="-16")[0].error
    assert "is not a number" in read(**CONTINUED, keep_frames_video_source="1:9")[0].error


def test_an_svi_task_plans_with_its_conditioning_and_downloads_its_loras():
    [item] = read(model_type=SVI, image_start=START, video_length=157, sliding_window_overlap=4)
    job, model, _ = checked(item.job, Settings(device="cpu"), "cpu")
    holds(job, model="wan2.2-i2v-a14b", svi=True, window=81, overlap=5, guidance=3.5, colour_match=0)
    loras = [(Path(lora.path).name, lora.expert, lora.strength) for lora in job.loras]
    assert loras == [(SVI_LORAS[0], "high", 1), (SVI_LORAS[1], "low", 1)]
    assert (model.spec.conditioning, len(model.loras)) == ("svi", 2)
    assert told(item)["sliding_window_overlap"] == "changed: 4 became 5."


def test_an_svi_finetune_has_its_own_weights_and_the_installations_loras():
    weights = [touch(f"ckpts/mine{expert}.safetensors") for expert in ("HIGH", "LOW")]
    loras = [touch(f"loras/wan/{name}") for name in SVI_LORAS]
    mine = definition(SVI, URLs=urls("mineHIGH"), URLs2=urls("mineLOW"), loras=SVI, loras_multipliers=SVI)
    write("finetunes/mine.json", mine | {"switch_threshold": 900})
    [item] = read(model_type="mine", image_start=START)
    holds(item.job, model=weights[0], model_low=weights[1], svi=True)
    assert [(lora.path, lora.expert) for lora in item.job.loras] == list(zip(loras, ("high", "low"), strict=True))


def test_svi_has_one_anchor_and_no_end_image(source):
    anchors = {"model_type": SVI, "video_prompt_type": "KI", "image_refs": [START, touch("second.png")]}
    [item] = read(**CONTINUED | anchors)
    holds(item.job, image=START, continue_from=source, size="896x448")
    assert told(item)["image_refs"].startswith("changed: the first")
    [item] = read(**anchors, image_prompt_type="SE", image_start=START, image_end=START)
    holds(item.job, image=START, end_image=None)
    assert told(item)["image_refs"].startswith("unsupported") and told(item)["image_end"].startswith("unsupported")
