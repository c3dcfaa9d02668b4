"""`Engine`. Real renders use the demo model at a tiny size, and the tests of threads a fake renderer."""

import gc
import os
import runpy
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reelwright import Cancelled, Engine, Job, UserError
from reelwright.job.settings import load_settings, save_settings
from reelwright.output import read_job
from tests.app_fixtures import grey_renderer, isolated  # noqa: F401
from tests.measures import read_pngs

ROOT = Path(__file__).parents[2]
SMALL = {"model": "demo", "prompt": "a red circle", "size": "32x32", "frames": 5, "steps": 2, "seed": 1}
PATIENCE = 60  # seconds after which a thread counts as stuck


def job(**options):
    return Job(**SMALL | options)


def relays():
    return [thread for thread in threading.enumerate() if thread.name == "relay"]


def run_script(code):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def engine():
    with Engine(device="cpu", output_dir="clips") as engine:
        yield engine
    assert not relays()


@pytest.fixture
def renderer(grey_renderer):  # noqa: F811
    """The fake renderer, which reports one step."""

    def paint(job, monitor):
        monitor.progress("denoise", 1, 1)
        return 128

    grey_renderer.paint = paint
    return grey_renderer


@pytest.fixture
def loaded(monkeypatch):
    """A weak reference to each transformer that has been opened."""
    from models.wan.runtime import WanRuntime

    references, open_transformer = [], WanRuntime.open_transformer

    def opening(*arguments):
        transformer = open_transformer(*arguments)
        references.append(weakref.ref(transformer))
        return transformer

    monkeypatch.setattr(WanRuntime, "open_transformer", opening)
    return references


def test_settings_lie_over_the_saved_ones_and_are_not_saved(renderer, tmp_path):
    save_settings(output_dir="saved", attention="int8")
    result = Engine(device="cpu", output_dir=tmp_path / "given").generate(job())
    assert result.output.parent == tmp_path / "given" and result.job.attention == "int8"
    assert load_settings().output_dir == "saved"
    with pytest.raises(UserError, match='Did you mean "output_dir"'):
        Engine(outputdir="clips")


@pytest.mark.parametrize("method", ["plan", "generate", "frames"])
def test_a_bad_job_is_refused_at_the_call_and_the_engine_goes_on(engine, renderer, method):
    for bad, words in [("a red circle", "Expected a Job"), (job(image="gone.png"), "gone.png")]:
        with pytest.raises(UserError, match=words):
            getattr(engine, method)(bad)
    assert engine.generate(job()).status == "done"


def test_a_plan_imports_no_torch_and_writes_no_video():
    code = f"""
import sys
from PIL import Image
from reelwright import Engine, Job
with Engine(device="cpu") as engine:
    result = engine.plan(Job(image=Image.new("RGB", (32, 32)), **{SMALL}))
    engine.plan(Job(prompt="a boat", model="wan2.1-t2v-1.3b"), card="rtx4070")
print(result.status, "torch" in sys.modules)
"""
    assert run_script(code) == "planned False\n" and not Path("outputs").exists()


def test_a_plan_for_another_card_takes_the_engines_limits_but_not_the_saved_ones():
    wanted = Job(prompt="a boat", model="wan2.1-t2v-14b", seed=1)

    def plan(**settings):
        return Engine(device="cpu", **settings).plan(wanted, card="rtx4090", system="windows").plan

    whole = plan()
    assert "RTX 4090 24 GB under Windows" in whole and plan(vram=8) != whole
    save_settings(vram=8)
    assert plan() == whole
    with pytest.raises(UserError, match="Name one"):
        Engine(device="cpu").plan(wanted, system="windows")


def test_models_stay_loaded_until_the_engine_closes(engine, loaded):
    seen = []
    engine.generate(job(), on_progress=seen.append)
    assert [(each.done, each.total) for each in seen if each.stage == "denoise"] == [(0, 2), (1, 2), (2, 2)]
    threads = threading.enumerate()
    next(engine.frames(job(seed=2)))  # stops in the middle of decoding
    assert threading.enumerate() == threads
    gc.collect()
    assert len(loaded) == 1 and loaded[0]()
    with pytest.raises(Cancelled) as kept:
        engine.generate(job(seed=3), on_progress=lambda progress: progress.stage == "denoise" and engine.cancel())
    engine.close()
    assert kept.value and not loaded[0]()
    assert engine.generate(job()).status == "done" and len(loaded) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"frames": 9, "window": 5},
        {"shots": ["a red circle", {"prompt": "a blue square", "cut": True}]},
        {"output_fps": 32, "interpolator": "ffmpeg", "output_size": "48x64"},
    ],
    ids=["windows", "shots", "finishing"],
)
def test_frames_are_those_of_the_video_even_if_the_caller_draws_on_them(engine, options):
    frames = []
    for frame in engine.frames(job(**options)):
        assert frame.dtype == np.uint8
        frames.append(frame.copy())
        frame[:] = 0
    assert not Path("clips").exists()
    assert np.array_equal(frames, read_pngs(engine.generate(job(format="png", **options)).output))


def test_the_record_of_a_pil_image_makes_the_video_again(engine):
    first = engine.generate(job(image=Image.new("RGB", (32, 32), "blue"), format="png"))
    engine.close()
    again = engine.generate(read_job(first.output))
    assert np.array_equal(read_pngs(first.output), read_pngs(again.output))


def test_frames_tell_the_seed_and_the_notices(engine, renderer):
    renderer.paint = lambda job, monitor: monitor.notice("Late news.") or 128
    frames = engine.frames(job(seed=None, frames=6, audio="source"))
    assert frames.job.seed >= 0 and len(list(frames)) == frames.job.frames != 6
    assert len(set(frames.notices)) == len(frames.notices) and frames.notices[-1] == "Late news."
    assert any("frames carry no sound" in notice for notice in frames.notices)


def test_no_frame_is_made_before_it_is_wanted(engine, renderer, spy):
    from shared.relay import Relay

    given = spy(Relay, "give")
    frames = engine.frames(job())
    assert not renderer.prompts
    for count, _ in enumerate(frames, start=1):
        assert len(given) == count
    assert count == 5 and next(frames, None) is None


@pytest.mark.parametrize("way", ["break", "close", "cancel", "close the engine"])
def test_stopping_early_leaves_no_thread_and_frees_the_engine(engine, renderer, way):
    if way == "break":
        for _ in engine.frames(job()):
            break
    else:
        frames = engine.frames(job())
        next(frames)
        with pytest.raises(UserError, match="one job at a time"):
            engine.generate(job())
        {"close": frames.close, "cancel": engine.cancel, "close the engine": engine.close}[way]()
    if way == "cancel":
        assert engine.generate(job()).status == "done"
        with pytest.raises(Cancelled):
            next(frames)
    assert not relays()
    assert way == "break" or next(frames, None) is None
    assert len(list(engine.frames(job()))) == 5


def test_a_program_that_leaves_frames_unread_still_ends():
    code = f"""
from reelwright import Engine, Job
from tests.fake_renderer import FakeRenderer
FakeRenderer().install()
frames = Engine(device="cpu").frames(Job(**{SMALL}))
print(next(frames).shape)
"""
    assert run_script(code) == "(32, 32, 3)\n"


def test_an_error_reaches_the_reader_of_frames(engine, renderer):
    renderer.faults["a blue square"] = RuntimeError("the card fell off the bus")
    with pytest.raises(RuntimeError, match="fell off"):
        list(engine.frames(job(prompt="a blue square")))
    with pytest.raises(ZeroDivisionError):
        list(engine.frames(job(), on_progress=lambda progress: 1 / 0))
    assert not relays() and len(list(engine.frames(job()))) == 5


@pytest.mark.parametrize("method", ["generate", "frames"])
@pytest.mark.parametrize("stop", ["cancel", "close"])
def test_another_thread_stops_a_job(engine, renderer, method, stop):
    started = threading.Event()

    def paint_until_cancelled(job, monitor):
        started.set()
        for _ in range(100 * PATIENCE):
            monitor.check()
            threading.Event().wait(0.01)
        return 0

    renderer.paint = paint_until_cancelled
    with ThreadPoolExecutor(1) as pool:
        running = (
            pool.submit(engine.generate, job()) if method == "generate" else pool.submit(next, engine.frames(job()))
        )
        assert started.wait(PATIENCE)
        assert engine.plan(job()).status == "planned"
        getattr(engine, stop)()
        assert isinstance(running.exception(PATIENCE), Cancelled)
    assert not list(Path("clips").glob("*"))


def test_a_cancel_with_no_job_running_does_not_hit_the_next(engine, renderer):
    engine.cancel()
    assert engine.generate(job()).status == "done"


def test_a_callback_cannot_close_the_engine_or_start_a_job(engine, renderer):
    with pytest.raises(UserError, match="Call cancel there"):
        engine.generate(job(), on_progress=lambda progress: engine.close())
    with pytest.raises(UserError, match="one job at a time"):
        engine.generate(job(), on_progress=lambda progress: engine.cancel() or engine.generate(job()))


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "engine.py"))
    printed = capsys.readouterr().out
    assert "Progress(stage='denoise', done=4, total=4)" in printed and printed.endswith("Cancelled\n")
    assert sorted(bool(read_job(clip).image) for clip in Path("clips").glob("*.mp4")) == [False, True]
