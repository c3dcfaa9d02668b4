"""H3 through the application: its licence, its limits, its plan, and the sound in its videos."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size

from models.h3.family import LICENCE
from models.h3.runtime import SoundVae
from models.h3.text import TextEncoder
from models.h3.transformer import H3Transformer
from reelwright import Engine, Job
from reelwright.bench.blocks import check_blocks
from reelwright.bench.clips import prepare_clip
from reelwright.catalogue.licence import LicenceNotAccepted
from reelwright.cli.main import commands
from reelwright.job.settings import CardSettings, save_settings
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.queue.worker import QueueWorker
from reelwright.render import resume
from reelwright.runner import Runner, checked
from shared.errors import Cancelled, UserError
from shared.memory.plan import GIB
from shared.monitor import Monitor
from tests.h3.jobs import frame_count, job_of, photo, runner_in, sound_of
from tests.measures import psnr, read_pngs
from tools.random_veda import write_predictor

SAMPLES_A_FRAME = 32000 / 24


@pytest.fixture
def runner(tmp_path):
    return runner_in(tmp_path / "out")


@pytest.fixture
def made_sounds(monkeypatch):
    """The samples that the sound VAE gives, call by call."""
    sounds, decode = [], SoundVae.decode

    def keep(vae, latents):
        sound = decode(vae, latents)
        sounds.append(sound.samples.clip(-1, 1))
        return sound

    monkeypatch.setattr(SoundVae, "decode", keep)
    return sounds


def likeness(sound, other):
    """The least correlation of a channel with its counterpart, over the length that both have."""
    length = min(sound.shape[1], other.shape[1])
    return min(np.corrcoef(ours[:length], theirs[:length])[0, 1] for ours, theirs in zip(sound, other, strict=True))


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "a cat", "--model"],
        ["generate", "a cat", "--dry-run", "--model"],
        ["batch", "prompts.txt", "--model"],
        ["compare", "a cat", "--sweep", "steps=4,8", "--model"],
        ["bench", "--model"],
        ["download"],
        ["download", "--verify"],
    ],
)
def test_nothing_is_fetched_or_planned_until_the_licence_is_accepted(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("a cat")
    monkeypatch.setattr("shared.weights.hub.download", pytest.fail)
    monkeypatch.setattr("reelwright.catalogue.model.download", pytest.fail)
    result = CliRunner().invoke(commands, [*command, "minimax-h3"])
    assert result.exit_code
    said = " ".join(f"{result.output} {result.exception}".split())
    for words in ("the USA, the EU, the UK or South Korea", LICENCE.url, "grants you no rights", "--accept-licence"):
        assert words in said


def test_a_users_own_copy_needs_the_licence_too_and_a_flag_or_a_saved_setting_accepts_it(tiny_h3):
    with pytest.raises(LicenceNotAccepted):
        Engine(device="cpu", accept_licences="another").plan(job_of(tiny_h3))
    dry_run = ["generate", "a cat", "--model", str(tiny_h3), "--size", "64x32", "--dry-run"]
    result = CliRunner().invoke(commands, [*dry_run, "--accept-licence", "MiniMax-H3"])
    assert result.exit_code == 0
    assert LICENCE.url in result.output
    assert CliRunner().invoke(commands, dry_run).exit_code  # the flag saves nothing
    save_settings(accept_licences=LICENCE.id)
    assert CliRunner().invoke(commands, dry_run).exit_code == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"guidance": 5}, "guidance distilled in"),
        ({"nag_scale": 5}, "Leave nag_scale out"),
        ({"fps": 16}, "set output_fps"),
        ({"frames": 400}, "362 frames .15 seconds. at most"),
        ({"sampler": "rcm"}, "Use euler"),
        ({"attention": "radial"}, "made for Wan"),
        ({"cache": "magcache"}, "no step cache"),
        ({"reference_images": ["cat.png"]}, "Ref2VA"),
        ({"video": "cat.mp4"}, "takes no video"),
        ({"precision": "fp16"}, "overflows fp16"),
    ],
)
def test_what_h3_cannot_do_is_refused_by_name(runner, tiny_h3, options, words):
    with pytest.raises(UserError, match=words):
        runner.prepare(job_of(tiny_h3, **options))


@pytest.mark.parametrize("options", [{}, {"seconds": 9}, {"shots": [{"seconds": 6}, {"seconds": 7}]}])
def test_a_resolved_job_resolves_to_itself_and_no_option_of_it_is_in_vain(runner, tiny_h3, options):
    job = runner.prepare(Job(model=str(tiny_h3), prompt="a cat", size="64x32", **options)).job
    again = runner.prepare(Job.parse(job.given()))
    assert again.job == job
    assert not [notice for notice in again.notices if "no effect" in notice]


def test_lengths_and_sides_move_to_those_that_h3_can_make(runner, tiny_h3):
    task = runner.prepare(job_of(tiny_h3, frames=121, size="850x480"))
    assert (task.job.frames, task.job.size) == (124, "864x480")
    assert "frames 121 became 124: the model needs 17n + 5 frames." in task.notices


@pytest.mark.parametrize("picture", [(192, 108), (108, 192), (100, 100), (160, 120), (90, 120), (400, 100)])
def test_a_picture_gets_the_canvas_that_diffusers_gives_it(runner, tmp_path, picture):
    height, width = resolve_canvas_size(*picture, canvas_multiple=32, short_edge=768, max_pixels=1344 * 768)
    job = Job(prompt="a cat", model="minimax-h3", image=photo(tmp_path / "cat.png", picture))
    assert checked(job, runner.settings, "cpu")[0].size == f"{width}x{height}"


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"preset": "h3-turbo"}, "768x1344"),
        ({"preset": "h3-turbo-8"}, "544x960"),
        ({"preset": "h3-turbo-8", "shots": [{}, {}]}, "544x960"),
        ({"preset": "h3-turbo-8", "size": "864x480"}, "864x480"),
    ],
)
def test_an_upright_picture_is_stretched_to_the_jobs_own_size_but_not_to_a_presets(runner, tmp_path, options, size):
    job = Job(prompt="a cat", image=photo(tmp_path / "cat.png", (108, 192)), **options)
    assert checked(job, runner.settings, "cpu")[0].size == size


def test_the_notice_of_a_negative_prompt_advises_nothing_that_h3_refuses(runner, tiny_h3):
    notices = runner.prepare(job_of(tiny_h3, negative_prompt="blur")).notices
    (notice,) = (notice for notice in notices if notice.startswith("negative_prompt has no effect"))
    assert "nag_scale" not in notice


@pytest.mark.parametrize("size", ["864x480", "1344x768"])
def test_the_real_model_is_planned_within_8_gib_of_vram_and_26_of_ram(size):
    settings = CardSettings(card="rtx4070", system="linux", vram=8, ram=26, accept_licences=LICENCE.id)
    task = Runner(settings).prepare(Job(model="minimax-h3", prompt="a cat", size=size))
    assert task.plan.memory.vram <= 8 * GIB
    assert task.plan.memory.ram <= 26 * GIB
    assert task.plan.memory.mapped == 0
    assert "pruned_int8_convrot" in task.model.locations["transformer"].name


def test_the_video_has_the_models_stereo_sound_and_finishing_keeps_it(runner, tiny_h3, made_sounds):
    video = runner.generate(job_of(tiny_h3)).output
    sound = sound_of(video)
    assert frame_count(video) == 22
    assert abs(sound.shape[1] - 22 * SAMPLES_A_FRAME) < 1024  # one packet of AAC
    assert likeness(sound, made_sounds[0]) > 0.9 > likeness(sound[::-1], made_sounds[0])
    finished = runner.generate(job_of(tiny_h3, output_size="128x64")).output
    assert np.array_equal(sound_of(finished), sound)
    assert sound_of(runner.generate(job_of(tiny_h3, output_size="128x64", audio="none")).output) is None
    assert len(made_sounds) == 2  # the last job reused the frames


@pytest.mark.slow
def test_each_shot_has_its_own_sound_under_its_own_frames_also_when_it_is_reused(runner, tiny_h3, made_sounds, home):
    job = job_of(tiny_h3, shots=[{"prompt": "a cat"}, {"prompt": "it runs"}])
    video = runner.generate(job).output
    sound = sound_of(video)
    assert frame_count(video) == 22 + 21  # the second starts from the last frame of the first
    join = round(22 * SAMPLES_A_FRAME)
    assert likeness(sound[:, :join], made_sounds[0]) > 0.9
    # A third of a sample lies between the two clocks, which costs a sound this bright some likeness.
    assert likeness(sound[:, join:], made_sounds[1][:, round(SAMPLES_A_FRAME) :]) > 0.9
    assert np.array_equal(sound_of(runner.generate(job).output), sound)
    assert len(made_sounds) == 2
    next(home.glob("cache/shots/*.wav")).unlink()
    assert np.array_equal(sound_of(runner.generate(job).output), sound)
    assert len(made_sounds) == 3


@pytest.mark.slow
def test_a_kept_source_keeps_its_sound_before_the_new_one(runner, tiny_h3, made_sounds):
    first = runner.generate(job_of(tiny_h3)).output
    longer = runner.generate(job_of(tiny_h3, continue_from=str(first), keep_source=True, seed=8)).output
    assert frame_count(longer) == 43
    join = round(22 * SAMPLES_A_FRAME)
    assert likeness(sound_of(longer)[:, :join], made_sounds[0]) > 0.9
    assert likeness(sound_of(longer)[:, join:], made_sounds[1][:, round(SAMPLES_A_FRAME) :]) > 0.9


@pytest.mark.parametrize(
    ("sampler", "stop", "passes_left"),
    [
        ("euler", ("denoise", 1), 2),
        pytest.param("unipc", ("denoise", 2), 1, marks=pytest.mark.slow),
        pytest.param("dpm++", ("decode", 0), 0, marks=pytest.mark.slow),
    ],
)
def test_a_job_resumes_to_the_same_video_and_sound(runner, tiny_h3, spy, monkeypatch, sampler, stop, passes_left):
    def on_progress(stage, done, total):
        if stage == stop[0] and done >= stop[1]:
            raise Cancelled

    monkeypatch.setattr(resume, "SAVE_EVERY", 0)
    job = job_of(tiny_h3, steps=3, sampler=sampler)
    expected = runner.generate(job).output.read_bytes()
    with pytest.raises(Cancelled):
        runner.generate(job, Monitor(on_progress))
    passes = spy(H3Transformer, "predict")
    assert runner.generate(job).output.read_bytes() == expected
    assert len(passes) == passes_left


@pytest.mark.slow
def test_one_prompt_with_another_image_is_encoded_again(runner, tiny_h3, tmp_path, spy):
    calls = spy(TextEncoder, "encode")
    for seed in (0, 1, 0):
        runner.generate(job_of(tiny_h3, steps=1, image=photo(tmp_path / "my café.png", (64, 32), seed)))
    assert len(calls) == 2


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_an_8_bit_job_passes_the_accuracy_check(runner, tiny_h3, precision):
    exact = runner.generate(job_of(tiny_h3, format="png"))
    job = job_of(tiny_h3, format="png", precision=precision, attention="int8")
    fast = runner.generate(job)
    assert any("from the exact path" in notice for notice in fast.notices)
    assert not any("too inaccurate" in notice for notice in fast.notices)
    assert 30 < psnr(read_pngs(fast.output), read_pngs(exact.output)) < 100


@pytest.mark.slow
def test_each_step_shows_a_preview(runner, tiny_h3, monkeypatch):
    monkeypatch.setattr("shared.media.preview.CLIPS", 1)
    monkeypatch.setattr("shared.media.preview.PATCH_LATENTS", 1)
    previews = []
    runner.generate(job_of(tiny_h3), Monitor(on_preview=previews.append))
    assert [preview.shape for preview in previews] == [(2, 4, 3)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sol", "veda"])
def test_a_sparse_mode_that_keeps_every_block_gives_the_dense_frames(runner, tiny_h3, tmp_path, mode):
    predictor = write_predictor(tmp_path / "veda.safetensors", layers=2, heads=2)
    definition = {"base": "minimax-h3", "folder": str(tiny_h3), "sources": {"veda_predictor": str(predictor)}}
    (tmp_path / "tiny.json").write_text(json.dumps(definition))
    job = partial(job_of, tmp_path / "tiny.json", size="256x192", format="png")
    dense = read_pngs(runner.generate(job(attention="int8")).output)
    every_block, few = (runner.generate(job(attention=mode, density=density)) for density in (1, 0.1))
    assert few.density < every_block.density == 1
    assert psnr(read_pngs(every_block.output), dense) > max(45, psnr(read_pngs(few.output), dense))


@pytest.mark.slow
def test_a_batch_makes_h3_and_wan_clips_in_turn(tiny_h3, tiny_wan, tmp_path):
    jobs = [job_of(tiny_h3), job_of(tiny_wan, frames=5), job_of(tiny_h3, prompt="a dog barks")]
    (tmp_path / "jobs.json").write_text(json.dumps([job.given() for job in jobs]))
    flags = ["--accept-licence", LICENCE.id, "--output-dir", str(tmp_path / "out"), "--device", "cpu"]
    result = CliRunner().invoke(commands, ["batch", str(tmp_path / "jobs.json"), *flags])
    assert result.exit_code == 0, result.output
    assert sorted(sound_of(video) is not None for video in tmp_path.glob("out/**/*.mp4")) == [False, True, True]


@pytest.mark.slow
def test_a_queued_job_is_delivered_with_its_sound(runner, tiny_h3, tmp_path):
    queue = Queue()
    queue.add(runner.prepare(job_of(tiny_h3, image=photo(tmp_path / "cat.png", (64, 32)))).job)
    lease = Lease(queue)
    worker = QueueWorker(lease, runner.settings)
    worker.start(lease.claim())
    worker.wait()
    (video,) = tmp_path.glob("out/*.mp4")
    assert sound_of(video).any()


@pytest.mark.slow
def test_a_queued_job_fails_if_the_licence_is_no_longer_accepted(runner, tiny_h3, tmp_path):
    queue = Queue()
    queue.add(runner.prepare(job_of(tiny_h3)).job)
    lease = Lease(queue)
    worker = QueueWorker(lease, runner_in(tmp_path / "out", accept_licences=()).settings)
    entry = lease.claim()
    worker.start(entry)
    worker.wait()
    assert "--accept-licence" in queue.get(entry.id).error
    assert not list(tmp_path.glob("out/*.mp4"))


@pytest.mark.slow
def test_streamed_blocks_give_the_frames_of_resident_ones(runner, tiny_h3):
    task = runner.prepare(job_of(tiny_h3, format="png", precision="int8"))
    resident = read_pngs(runner.run(task, Monitor()).output)
    from_disk = replace(task.plan, memory=replace(task.plan.memory, resident=0, mapped=2))
    assert np.array_equal(read_pngs(runner.run(task.with_plans([from_disk]), Monitor()).output), resident)


@pytest.mark.slow
def test_bench_measures_each_block_of_h3(runner, tiny_h3):
    task = prepare_clip(runner, Job(model=str(tiny_h3), size="64x32", steps=3))
    clip = runner.run(task, Monitor()).output
    (errors,) = check_blocks(task, clip, [task.plan.backends], Monitor())
    assert len(errors.blocks) == 2 * 3
    assert 0 < errors.worst.error < 0.05
