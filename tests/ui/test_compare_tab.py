"""The page's comparisons without a browser: what is queued, what the worker makes of it, and the history."""

import json
import re
import shutil
from pathlib import Path

import pytest
from own_routes import Routes
from PIL import Image
from processes import ROOT

from reelwright import Job, UserError
from reelwright.job.options import INPUTS
from reelwright.job.settings import CardSettings, Settings
from reelwright.output import read_job
from reelwright.queue.comparisons import adopt, read_records
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.queue.worker import QueueWorker
from reelwright.ui.app_state import AppState
from reelwright.ui.comparing import key_choices, read_sweep, submit_comparison
from tests.fake_renderer import FakeRenderer

SMALL = Job(prompt="a red circle", model="demo", size="32x32", frames=5, steps=2)
STORED = ROOT / "tests/data/stored"


class TimedRenderer(FakeRenderer):
    """A step counts as half a second, and makes the picture one level brighter."""

    def paint(self, job, monitor):
        monitor.seconds["denoise"] = job.steps / 2
        return job.steps


@pytest.fixture
def local(monkeypatch):
    TimedRenderer().install(monkeypatch.setitem)
    return AppState(Settings(device="cpu"), is_remote=False)


def run_next(app):
    """Runs the next entry as the worker does, and returns the jobs of its runs."""
    lease = Lease(app.queue)
    entry = lease.claim()
    QueueWorker(lease, app.settings).run(entry)
    entry = app.queue.get(entry.id)
    assert (entry.status, entry.error) == ("done", None)
    return [read_job(app.outputs / file) for file in entry.made.files[1:]]


def test_every_comparison_is_kept_with_its_ratios_even_after_the_queue_is_cleared(local):
    submit_comparison(local, SMALL, read_sweep([("steps", [], "4, 2"), ("", [], "")]))
    first, second = run_next(local)
    assert first.seed == second.seed
    submit_comparison(local, SMALL, read_sweep([("prompt", [], "red, round\nblue"), ("steps", [], "1,3")]))
    assert [(job.prompt, job.steps) for job in run_next(local)] == [
        (prompt, steps) for prompt in ("red, round", "blue") for steps in (1, 3)
    ]
    local.queue.clear()

    newer, older = read_records()[0].values()
    assert newer.sweep == {"prompt": ["red, round", "blue"], "steps": ["1", "3"]}
    headings, *rows = older.table
    columns = dict(zip(headings, zip(*rows, strict=True), strict=True))
    assert (columns["Denoising"], columns["Speed"]) == (("2.0 s", "1.0 s"), ("1.00x", "2.00x"))
    assert columns["PSNR"] == ("reference", "42.1 dB")  # 20 log10(255 / 2)
    assert re.fullmatch(r"\d\.\d\dx", columns["Memory"][1]) and Path(older.video).is_file()


def test_the_gallery_says_what_a_grid_is(local):
    submit_comparison(local, SMALL, {"steps": [1, 2]})
    run_next(local)
    page = Routes()
    tiles = page.post("/gallery/tiles", ids=page.ids()).values()
    assert sorted("s grid" in tile for tile in tiles) == [False, False, True]


def test_a_preset_brings_its_own_values_as_they_were_when_it_was_queued(local, home):
    (home / "presets").mkdir()
    for name, options in {"quick": {"steps": 1}, "wide": {"steps": 3, "size": "64x32"}}.items():
        (home / f"presets/{name}.json").write_text(json.dumps(options))
    job = Job(prompt="a", model="demo", frames=5)
    submit_comparison(local, job, read_sweep([("preset", ["quick", "wide"], "")]))
    shutil.rmtree(home / "presets")
    assert [(job.steps, job.size) for job in run_next(local)] == [(1, "128x128"), (3, "64x32")]


@pytest.mark.parametrize(
    ("chosen", "varied", "models"),
    [
        ({"model": "wan2.1-t2v-1.3b"}, ["fastwan", "720p"], ["wan2.2-fastwan-5b", "wan2.1-t2v-14b"]),
        ({"preset": "720p"}, ["draft", "portrait"], ["wan2.1-t2v-14b"] * 2),
    ],
)
def test_a_preset_runs_on_its_own_model_or_else_on_the_one_in_view(chosen, varied, models):
    owner, job = AppState(CardSettings(card="rtx4090"), is_remote=False), Job(prompt="a", frames=5, **chosen)
    entry = owner.queue.get(submit_comparison(owner, job, {"preset": varied}))
    assert [(entry.job | run.options)["model"] for run in entry.variants.runs if not run.error] == models
    with pytest.raises(UserError, match="some name none"):
        submit_comparison(owner, job, {"preset": ["fastwan", "draft"]})


def test_every_run_uses_the_queues_copy_of_an_upload_and_a_refused_run_stops_no_other(local):
    Image.new("RGB", (32, 32), "red").save("start.png")
    job = SMALL.model_copy(update={"image": "start.png"})
    id = submit_comparison(local, job, read_sweep([("attention", ["sage3", "int8"], "")]))
    Path("start.png").unlink()
    assert local.queue.get(id).notices[0].startswith("sage3 will not run")
    with pytest.raises(UserError, match="cannot be edited"):
        local.edit(id, SMALL)
    assert [(job.attention, Path(job.image).is_file()) for job in run_next(local)] == [("sdpa", True), ("int8", True)]


def test_every_key_can_be_chosen_and_so_can_a_presets_lora():
    keys = {key for _, key in key_choices(Job(preset="lightning-t2v"))}
    assert keys == set(Job.model_fields) - {"repeat"} | {"loras.1", "loras.2"}


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ([("steps", [], " ")], "Steps has no values"),
        ([("steps", [], "4"), ("steps", [], "8")], "Steps is chosen twice"),
        ([("steps", [], "four")], "four"),
        ([("seed", [], ",".join(map(str, range(37))))], "37 runs"),
        ([("", [], "")], "Choose an option"),
    ],
)
def test_values_that_cannot_be_compared_are_refused_without_naming_a_flag(axes, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        read_sweep(axes)
    assert not re.search("sweep|--", str(refusal.value))


def test_a_shared_page_compares_no_path_whether_or_not_it_exists():
    shared = AppState(Settings(device="cpu"), is_remote=True)
    Path("there.pth").touch()
    weights = "model", "model_low", "preset", "loras", "interpolator", "upscaler"
    typed = dict.fromkeys((*INPUTS, *weights, "audio", "wildcard_folder"), "PATH")
    typed["shots"] = '[[{"prompt": "a", "image": "PATH"}]]'
    for key, text in typed.items():
        messages = set()
        for path in ("./there.pth", "./absent.pth"):
            with pytest.raises(UserError, match="no paths on the server") as refusal:
                submit_comparison(shared, SMALL, read_sweep([(key, [], text.replace("PATH", path))]))
            messages.add(str(refusal.value))
        assert len(messages) == 1
    assert shared.queue.counts() == {}


def test_the_history_opens_its_stored_format_and_an_older_queue_and_survives_damage(home):
    for folder in ("queue", "comparisons"):
        (home / folder).mkdir(parents=True)
    shutil.copy(STORED / "queue-1.sqlite", home / "queue/queue.sqlite")
    shutil.copy(STORED / "comparison-1.json", home / "comparisons/stored.json")
    stored = json.loads((STORED / "comparison-1.json").read_bytes())
    (home / "comparisons/newer.json").write_text(json.dumps(stored | {"version": 2}))
    (home / "comparisons/cut.json").write_text('{"version": 1, "ti')
    for _ in range(2):
        adopt(Queue().comparisons())
    records, unreadable = read_records()
    assert records.pop("stored").model_dump() == stored
    assert [record.table[1] for record in records.values()] == [["sdpa", "exact"]]
    assert [path.name for path in unreadable] == ["cut.json", "newer.json"]
