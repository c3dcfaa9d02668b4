"""Jobs that prepare VACE's inputs: what the model is given, what is kept, what is downloaded and what is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch

from reelwright import Job, UserError
from reelwright.control import stage, store
from reelwright.control.preview import preview_control
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.control import pixels
from shared.errors import Cancelled
from shared.media.inputs import load_image, load_video
from shared.monitor import Monitor
from tests.catalogue.stand_in_hub import StandInHub
from tests.control import stand_ins
from tests.measures import read_pngs

VACE = {"prompt": "a dancer", "model": "wan2.1-vace-1.3b", "size": "64x32"}
LEFT = pixels.as_rgb(np.tile(255 * (np.arange(64) < 16), (32, 1)))  # a mask of the left quarter


@pytest.fixture
def runner(tmp_path):
    folder = tmp_path / "Модели [new]"
    stand_ins.write_pose_networks(folder / "custom_nodes/comfyui_controlnet_aux/ckpts/yzd-v/DWPose")
    stand_ins.write_background_network(folder)
    return Runner(Settings(device="cpu", output_dir="out", model_folders=[str(folder)]))


@pytest.fixture
def ready(runner):
    """The job as the renderer gets it."""

    def ready(monitor=None, **options):
        job = runner.prepare(Job(**VACE | options)).job
        return stage.with_control_ready(job, runner.settings, "cpu", monitor or Monitor())

    return ready


def red_square():
    picture = np.full((48, 40, 3), (0, 90, 200), np.uint8)
    picture[12:36, 10:30] = (250, 10, 10)
    return picture


@pytest.mark.slow
def test_a_job_equals_one_whose_inputs_were_prepared_elsewhere(make, saved, clip):
    grown = pixels.as_rgb(np.tile(255 * (np.arange(64) >= 16 - 3), (32, 1)))
    drawn = np.where(grown, np.stack([pixels.grey(frame) for frame in clip[:13]]), clip[:13])
    long = {"frames": 13, "window": 9, "overlap": 5, "steps": 1, "guidance": 1}
    asked = {"control": "Gray", "control_mask": saved(LEFT), "invert_mask": True, "grow_mask": 3}
    ours = make("vace", **long, control_video=saved(clip), **asked)
    assert np.array_equal(ours, make("vace", **long, control_video=saved(drawn), control_mask=saved(grown)))
    assert not np.array_equal(ours, make("vace", **long, control_video=saved(clip), control_mask=saved(grown)))


def test_the_record_names_the_users_own_files(runner, job_for, saved, clip, grey_renderer):
    footage = saved(clip[:9])
    result = runner.generate(job_for("vace", control_video=footage, control="grey"))
    assert (result.job.control_video, result.job.control) == (footage, "grey")
    assert "control" in result.seconds


def test_each_shot_prepares_its_own_inputs(runner, saved, clip, job_for, grey_renderer):
    given = []
    grey_renderer.paint = lambda job, monitor: given.append(read_pngs(job.control_video)) or 128
    shots = [{"control_video": saved(clip[:9])}, {"control_video": saved(clip[9:18]), "control": "none", "cut": True}]
    runner.generate(job_for("vace", control="grey", shots=shots))
    assert np.array_equal(given, [[pixels.grey(frame) for frame in clip[:9]], clip[9:18]])


def test_inpaint_blanks_what_a_moving_mask_marks_and_holds_its_last_frame(ready, saved, clip):
    masks = np.stack([LEFT, 255 - LEFT])
    job = ready(control_video=saved(clip[:5]), control="inpaint", control_mask=saved(masks))
    assert np.array_equal(read_pngs(job.control_video), np.where(masks[[0, 1, 1, 1, 1]], 127, clip[:5]))


@pytest.mark.parametrize(("length", "frames"), [(25, 25), (24, 21)])
def test_seconds_source_takes_the_control_videos_length(ready, saved, clip, length, frames):
    job = ready(control_video=saved(clip[:length]), control="grey", seconds="source", window=9)
    assert job.frames == len(read_pngs(job.control_video)) == frames


def test_poses_are_drawn_on_black_and_frames_without_a_person_are_counted(ready, saved, clip):
    monitor = Monitor()
    clip[3] = 0
    frames = read_pngs(ready(monitor, control_video=saved(clip[:5]), control="pose").control_video)
    assert [bool(frame.any()) for frame in frames] == [True, True, True, False, True]
    assert not frames[:, :, :8].any()
    assert "no person was found in 1 of the 5 frames" in monitor.notices[0]


def test_a_video_without_any_person_is_refused_every_time(ready, saved, clip):
    for _ in range(2):
        with pytest.raises(UserError, match=r"no person was found.*set control to none"):
            ready(control_video=saved(0 * clip[:1]), control="pose")


@pytest.mark.parametrize("control", ["depth", "edges"])
def test_the_users_own_network_draws_a_grey_picture(ready, runner, saved, clip, control):
    folder = Path(runner.settings.model_folders[0])
    if control == "depth":
        stand_ins.write_depth_network(folder)
    else:
        (folder / "scribble").mkdir()
        torch.save(stand_ins.line_drawing_weights(), folder / "scribble" / "netG_A_latest.pth")
    [frame] = read_pngs(ready(control_video=saved(clip[:1]), control=control).control_video)
    assert np.array_equal(frame, pixels.as_rgb(frame[..., 0]))
    assert frame.std() > 10


def test_references_lose_their_background_to_white(ready, saved):
    scene, person = saved(red_square()[::-1]), saved(red_square())
    first, second = ready(reference_images=[scene, person], remove_background="all-but-first").reference_images
    picture = np.asarray(load_image(second))
    assert first == scene
    assert (picture[:10] == 255).all()
    assert np.array_equal(picture[14:34, 12:28], red_square()[14:34, 12:28])


def test_a_reference_without_a_subject_is_refused(ready, saved):
    with pytest.raises(UserError, match="no subject was found"):
        ready(reference_images=[saved(red_square()[:8])], remove_background="all")


def test_the_preview_shows_the_inputs_and_spares_the_job_their_extraction(runner, ready, saved, clip, spy, tmp_path):
    footage = np.full_like(clip[:9], 150)
    options = {"control": "grey", "control_mask": saved(LEFT), "remove_background": "all"}
    options["reference_images"] = [saved(red_square())]
    task = runner.prepare(Job(**VACE, **options, control_video=saved(footage)))
    preview = preview_control(task, runner.settings, tmp_path / "preview")
    shown = np.array(load_video(str(preview.video), 16, (64, 32), 81))
    assert len(shown) == 9
    np.testing.assert_allclose([shown[:, :, :14].mean(), shown[:, :, 18:].mean()], [150, 50], atol=3)
    assert load_image(str(preview.references[0])).getpixel((0, 0)) == (255, 255, 255)

    drawn = spy(stage, "drawing")
    ready(**options, control_video=saved(footage), seed=2)  # a copy, as the queue makes one
    assert not drawn
    for change in ({"control_video": saved(footage + 1)}, {"size": "32x32"}, {"grow_mask": 1}, {"control": "inpaint"}):
        ready(**options | {"control_video": saved(footage)} | change)
    assert len(drawn) == 4


def test_a_cancelled_extraction_leaves_nothing_behind(ready, saved, clip):
    reports = []
    monitor = Monitor(on_progress=lambda *report: reports.append(report), is_cancelled=lambda: len(reports) == 3)
    with pytest.raises(Cancelled):
        ready(monitor, control_video=saved(clip[:9]), control="grey")
    assert reports[-1] == ("control", 2, 9)
    assert not list(store.store_folder().iterdir())


def test_the_store_drops_its_oldest_entries_but_never_those_in_use(ready, saved, clip, monkeypatch):
    monkeypatch.setattr(store, "CAP", 1)
    old = ready(control_video=saved(clip[:5]), control="grey").control_video
    new = ready(control_video=saved(clip[5:10]), control="grey", control_mask=saved(LEFT), invert_mask=True)
    assert not Path(old).exists()
    assert set(store.store_folder().iterdir()) == {Path(new.control_video), Path(new.control_mask)}


def test_extractors_are_announced_and_downloaded_once(job_for, saved, clip, grey_renderer, tmp_path, monkeypatch):
    runner = Runner(Settings(device="cpu", output_dir="out"))
    job = job_for("vace", control_video=saved(clip[:1]), control="pose", frames=1)
    assert "yzd-v/DWPose" in " ".join(runner.prepare(job).planned().notices)
    with pytest.raises(UserError, match=r'put "yolox_l.onnx" and "dw-ll_ucoco_384.onnx" in a model folder'):
        runner.generate(job)

    stand_ins.write_pose_networks(tmp_path / "published")
    hub = StandInHub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    hub.repos["yzd-v/DWPose"] = {file.name: file.read_bytes() for file in (tmp_path / "published").iterdir()}
    hub.repos["yzd-v/DWPose"]["dw-ll_ucoco_384.pth"] = b"not needed"
    try:
        assert [runner.generate(job).status for _ in range(2)] == ["done", "done"]
    finally:
        hub.close()
    assert sorted(hub.fetched()) == ["dw-ll_ucoco_384.onnx", "yolox_l.onnx"]


def test_a_damaged_network_is_named(ready, runner, saved, clip):
    next(Path(runner.settings.model_folders[0]).rglob("yolox_l.onnx")).write_text("<html>Not found</html>")
    with pytest.raises(UserError, match=r'yolox_l.onnx" is damaged'):
        ready(control_video=saved(clip[:1]), control="pose")


def test_what_cannot_be_prepared_is_refused_before_anything_loads(runner, saved, clip, monkeypatch):
    monkeypatch.setattr("reelwright.resolve.control.has_onnxruntime", lambda: False)
    footage = {"control_video": saved(clip[:5])}
    for options, message in (
        (footage | {"control": "inpaint"}, "Give control_mask"),
        (footage | {"control": "pose"}, "needs the package onnxruntime"),
        (footage | {"control": "poses"}, 'Did you mean "pose"'),
        (footage | {"grow_mask": 257}, "grow_mask"),
        ({"reference_images": [saved(clip[0])], "remove_background": "all"}, "needs the package onnxruntime"),
    ):
        with pytest.raises(UserError, match=message):
            runner.prepare(Job.parse(VACE | options))


def test_a_mask_that_was_painted_white_on_transparent_gets_a_notice(runner, saved, clip):
    def notices(mask):
        return " ".join(runner.prepare(Job(**VACE, control_video=saved(clip), control_mask=saved(mask))).notices)

    assert "is all white" in notices(np.dstack([LEFT, LEFT[..., 0]]))
    assert "is all black" in notices(LEFT // 4)
    assert "marks no part" not in notices(LEFT)


def test_the_flags_reach_the_job_and_those_without_an_input_get_a_notice(cli, saved, clip):
    command = ["generate", "a dancer", "--model", VACE["model"], "--dry-run", "--control", "depth", "--invert-mask"]
    _, [line] = cli(*command, "--grow-mask", "-4", "--control-video", saved(clip), "--control-mask", saved(LEFT))
    assert [line["job"][key] for key in ("control", "invert_mask", "grow_mask")] == ["depth", True, -4]
    _, [line] = cli(*command)
    notices = " ".join(line["notices"])
    assert "control has no effect: there is no control_video" in notices
    assert "Depth-Anything" not in notices
