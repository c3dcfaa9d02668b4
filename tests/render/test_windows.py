import errno

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.wan.conditioning.pixels import signed
from models.wan.transformer import WanTransformer
from reelwright import Job
from reelwright.job.options import ResolvedJob
from reelwright.plan.schedule import windows_of
from reelwright.render.encoders import Encoders
from reelwright.render.inputs import InputMedia
from shared.errors import UserError
from shared.media.colour import matched
from shared.media.video import write_mp4
from shared.monitor import Monitor
from shared.sampling.solver import Solver
from tests.measures import psnr, read_pngs
from tools.demo.clips import ClipPainter, to_frames
from tools.demo.score import LIT_LEVEL, PROMPTS, score


@given(st.integers(0, 60), st.integers(0, 5), st.integers(1, 20))
def test_windows_give_every_frame_once(length, overlap, advance):
    sizes = {"frames": 4 * length + 1, "overlap": 4 * overlap + 1, "window": 4 * (overlap + advance) + 1}
    job = ResolvedJob.model_construct(prompt="a", **sizes)
    windows = windows_of(job)
    assert [frame for w in windows for frame in range(w.start + w.lead, w.start + w.frames)] == [*range(job.frames)]
    assert all(w.frames % 4 == 1 and w.lead < w.frames <= job.window for w in windows)


@pytest.mark.parametrize(("name", "overlap"), [("i2v", 1), ("i2v", 5), ("ti2v", 1), ("vace", 5)])
def test_a_later_window_is_the_clip_before_it_continued(make, saved, clip, name, overlap):
    both = {"window": 9, "overlap": overlap, "steps": 2}
    end = {} if name == "ti2v" else {"end_image": saved(clip[1])}
    prompts = ["a cat", "a red dog"]
    long = make(name, frames=18 - overlap, image=saved(clip[0]), window_prompts=prompts, **both | end)
    continued = make(name, prompt=prompts[1], continue_from=saved(long[:9]), seed=8, **both | end)
    assert np.array_equal(long[9 - overlap :], continued)


def test_flf2v_reaches_its_end_image_in_the_last_window_only(make, saved, clip, spy):
    calls = spy(WanTransformer, "predict")
    make("flf2v", image=saved(clip[0]), end_image=saved(clip[1]), frames=9, window=5, overlap=1, steps=1)
    assert [(float(call[1][0, 19, -1, 0, 0]), call[5].shape[1]) for call in calls] == [(0, 514), (1, 514)]


def test_frames_of_the_overlap_are_masked_by_the_official_rule(make, saved, clip, spy):
    calls = spy(WanTransformer, "predict")
    make("i2v", continue_from=saved(clip), end_image=saved(clip[0]), frames=13, overlap=5, steps=1)
    assert calls[0][1][0, 16:20, :, 0, 0].T.tolist() == [[1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 0, 1]]


def test_each_window_gets_its_own_part_of_the_input_videos(make, saved, clip, spy):
    calls, masks = spy(Encoders, "encode_video"), np.zeros_like(clip[:1])
    inputs = {"video": saved(clip[8:]), "control_video": saved(clip[:15]), "control_mask": saved(masks)}
    frames = make("vace", **inputs, frames=17, window=9, overlap=1, steps=1)
    kept, _, source = (torch.stack(list(video)) for _, video in calls[3:])
    assert torch.equal(kept, torch.cat((signed(frames[8:9]), signed(clip[9:15]), torch.zeros(2, 32, 64, 3))))
    assert torch.equal(source, signed(clip[16:]))


def test_a_window_past_the_end_of_an_mp4_control_video_is_free(make, spy, tmp_path):
    levels = np.arange(7, dtype=np.uint8) * 30 + 20
    write_mp4(tmp_path / "control.mp4", (np.full((32, 64, 3), level) for level in levels), (64, 32), 16, "")
    calls = spy(Encoders, "encode_video")
    make("vace", control_video=str(tmp_path / "control.mp4"), fps=16, frames=13, window=5, overlap=1, steps=1)
    shown = [127.5 * (1 + float(frame.mean())) for _, made in calls[1::2] for frame in list(made)[1:]]
    assert shown == pytest.approx([*levels[1:], *[127.5] * 6], abs=3)


@pytest.mark.parametrize(("frames", "overlap", "ends"), [(5, 5, False), (5, 9, False), (1, 1, True)])
def test_a_job_with_no_frame_left_to_make_is_refused(runner, job_for, saved, clip, frames, overlap, ends):
    inputs = {"image": saved(clip[0]), "end_image": saved(clip[1])} if ends else {"continue_from": saved(clip)}
    with pytest.raises(UserError, match="Ask for more frames"):
        runner.prepare(job_for("i2v", frames=frames, overlap=overlap, **inputs))


def test_frames_reach_the_encoder_before_the_next_window_is_denoised(runner, job_for, saved, clip, spy):
    task = runner.prepare(job_for("ti2v", image=saved(clip[0]), frames=13, window=5, overlap=1, steps=1))
    steps = spy(Solver, "step")
    steps_before_each_frame = []
    runner.run(task, Monitor(), lambda frame: steps_before_each_frame.append(len(steps)))
    assert steps_before_each_frame == [1] * 5 + [2] * 4 + [3] * 4


def test_an_io_error_in_a_later_window_is_not_blamed_on_the_video(runner, job_for, saved, clip, monkeypatch, home):
    def read_only_the_first(media, window, *lead):
        if window.index:
            raise OSError(errno.EIO, "Input/output error")
        return for_window(media, window, *lead)

    for_window = InputMedia.for_window
    monkeypatch.setattr(InputMedia, "for_window", read_only_the_first)
    job = job_for("ti2v", image=saved(clip[0]), frames=9, window=5, overlap=1, steps=1, format="mp4")
    assert runner.attempt(runner.prepare(job), Monitor()).error == "OSError: [Errno 5] Input/output error"
    assert not list((home / "unsaved").iterdir())


def test_colour_matching_undoes_a_cast_and_keeps_later_changes(clip):
    before = clip[0] // 2 + 40
    cast = (before * [1.1, 1, 0.9] + [12, 0, -9]).round().astype(np.uint8)
    first, second = matched([cast, cast + 30], before, 1)
    assert np.abs(first - before.astype(int)).max() <= 2
    assert (second - first).mean() == pytest.approx(30, abs=1)
    assert np.array_equal(next(matched([cast], before, 0)), cast)


def test_colours_are_matched_at_a_join_unless_that_is_turned_off(make, saved, clip):
    def jump(colour_match):
        frames = make("ti2v", continue_from=saved(clip[:3] // 2), overlap=1, steps=1, colour_match=colour_match)
        return np.abs(np.diff(frames[:2].mean((1, 2)), axis=0)).max()

    assert jump(1) < 1 < 10 < jump(0)


def lit(frames):
    return frames.max(-1) > LIT_LEVEL


def centres(frames):
    return np.array([np.argwhere(mask).mean(0)[::-1] for mask in lit(frames)])


def animate(runner, saved, prompt, start, **options):
    """The demo's video from a picture of the prompt's shape, and the true motion."""
    painter, scene = ClipPainter(torch.device("cpu"), frames=options["frames"]), torch.tensor([PROMPTS.index(prompt)])
    truth = to_frames(painter._paint(scene, torch.tensor([start]), torch.tensor([[15.0]])))[0]
    job = Job(model="demo", prompt=prompt, image=saved(truth[0]), size="128x128", seed=1, format="png", **options)
    return read_pngs(runner.generate(job).output), truth


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ("a green triangle moving up", (40, 90)),
        pytest.param("a red square moving left", (100, 30), marks=pytest.mark.slow),
        pytest.param("a blue circle moving down", (90, 40), marks=pytest.mark.slow),
    ],
)
def test_the_demo_keeps_a_start_images_shape_and_moves_it_as_told(runner, saved, prompt, start):
    frames, truth = animate(runner, saved, prompt, start, frames=17)
    overlap = (lit(frames) & lit(truth)).sum((1, 2)) / (lit(frames) | lit(truth)).sum((1, 2))
    print(f"first frame {psnr(frames[0], truth[0]):.1f} dB, worst overlap with the true shape {overlap.min():.2f}")
    assert psnr(frames[0], truth[0]) > 30
    assert overlap.min() > 0.8
    assert score(frames, prompt).passed


@pytest.mark.parametrize("places", [[16], pytest.param([16, 32], marks=pytest.mark.slow)])
def test_the_demo_has_no_jump_at_the_joins_of_windows(runner, saved, places):
    prompt = "a yellow circle moving right"
    frames, _ = animate(runner, saved, prompt, (16, 60), frames=places[-1] + 17, window=17)
    moves, changes = np.diff(centres(frames), axis=0), np.abs(np.diff(frames.astype(int), axis=0)).mean((1, 2, 3))
    joins, within = changes[places], np.delete(changes, places)
    print(f"moves at the joins {moves[places].round(2).tolist()}, changes {joins.round(2)}, else to {within.max():.2f}")
    assert np.abs(moves[places] - [2, 0]).max() < 1
    assert joins.max() < 1.25 * within.max()
    assert score(frames, prompt).passed
