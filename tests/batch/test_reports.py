"""What a batch tells and keeps: the time left, the index, and the list of the jobs that it has made."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

import pytest
from click.testing import CliRunner

from reelwright import Job
from reelwright.batch.history import History
from reelwright.batch.prepare import prepare_batch
from reelwright.batch.read import BatchItem
from reelwright.batch.stand_ins import StandIns
from reelwright.batch.totals import TimeLeft
from reelwright.cli.main import commands
from reelwright.job.settings import CardSettings, Settings
from reelwright.runner import Runner
from shared.folders import data_folder
from tests.batch.test_batch import SMALL, column, picture, write

MARKUP = '</p><script>alert("x")</script><img src=x onerror=y> {0} &amp;'


class Index(HTMLParser):
    """The one index in the output folder, as a browser reads it."""

    def __init__(self):
        super().__init__()
        self.tags, self.texts = [], []
        [path] = Path("outputs").glob("*.html")
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_index_shows_videos_settings_and_failures_and_prompts_stay_text(cli, grey_renderer):
    entries = [{"prompt": MARKUP, "name": "50% #1 & é", "seed": 4711}, {"prompt": f"crash {MARKUP}"}, {MARKUP[:12]: 1}]
    jobs = write("night.json", SMALL | {"jobs": entries})
    grey_renderer.faults[f"crash {MARKUP}"] = RuntimeError(MARKUP)
    _, lines = cli("batch", jobs)
    index = Index()
    assert {MARKUP, f"crash {MARKUP}", "4711", "1 done, 2 failed", lines[2]["error"]} <= set(index.texts)
    assert f'"night.json", job 2: RuntimeError: {MARKUP}' in index.texts
    assert not {"script", "img", "link"} & {tag for tag, _ in index.tags}
    [video] = [attributes for tag, attributes in index.tags if tag == "video"]
    assert Path("outputs", unquote(video["src"])).samefile(lines[0]["output"])
    assert ("#" in video["src"], video["poster"].startswith("data:image/jpeg;base64,/9j/")) == (False, True)
    grey_renderer.faults.clear()
    cli("batch", jobs)
    assert "1 done, 1 failed, 1 skipped" in Index().texts


@pytest.mark.parametrize(("metadata", "shows_prompt"), [("no-paths", True), ("none", False)])
def test_the_index_tells_no_more_than_metadata_allows(cli, grey_renderer, metadata, shows_prompt):
    picture("private/a.png")
    entries = [{"image": "private/a.png"}, {"image": "private/absent.png"}]
    jobs = write("a.json", SMALL | {"prompt": "my words", "name": "clip", "metadata": metadata, "jobs": entries})
    cli("batch", jobs.absolute())
    source = Index().source
    assert ("private" in source, str(Path.cwd()) in source, "my words" in source) == (False, False, shows_prompt)
    assert "Job 2 failed" in source


def test_an_interrupted_batch_has_its_index_and_stdout_holds_only_videos(grey_renderer):
    grey_renderer.faults["three"] = KeyboardInterrupt()
    jobs = write("a.txt", "one\ntwo\nthree")
    result = CliRunner().invoke(commands, ["batch", str(jobs), "--size", "32x32", "--device", "cpu"])
    assert (result.exit_code, [Path(line).suffix for line in result.stdout.splitlines()]) == (130, [".mp4"] * 2)
    assert "2 done, 1 not run" in Index().texts
    assert re.search(r"^Job 2 of 3: about \d+:\d\d:\d\d left in all$", result.stderr, re.MULTILINE)


def prepared(settings, model, steps):
    entries = [BatchItem("", Job(prompt="a", model=model, steps=count)) for count in steps]
    return prepare_batch(Runner(settings), entries, StandIns(), History())


def test_time_left_follows_the_jobs_so_far_without_downloading_and_loading():
    jobs = prepared(Settings(device="cpu"), "demo", [4, 4, 4, 8])
    left = TimeLeft(jobs)
    seen = [left.seconds()]
    for job, stages in zip(jobs, [{"total": 530, "download": 500}, {"total": 10}, None], strict=False):
        left.finish(job.entry, stages)
        seen.append(left.seconds())
    assert seen == [None, 120, 30, 20]


def test_time_left_starts_from_the_estimates():
    jobs = prepared(CardSettings(card="rtx4070"), "wan2.1-t2v-1.3b", [4, 8])
    assert TimeLeft(jobs).seconds() == jobs[0].task.seconds() + jobs[1].task.seconds()


def test_skip_made_skips_jobs_whose_videos_are_gone(cli, grey_renderer):
    entries = [{"prompt": "fixed", "seed": 1}, {"prompt": "drawn"}, {"prompt": "drawn"}]
    _, first = cli("batch", write("a.json", SMALL | {"jobs": entries}))
    Path(first[0]["output"]).unlink()
    Path(first[1]["output"]).unlink()
    jobs = write("a.json", SMALL | {"jobs": [*entries, {"prompt": "drawn"}, {"prompt": "new"}]})
    _, lines = cli("batch", jobs, "--skip-made")
    assert column(lines, "status") == ["skipped"] * 3 + ["done"] * 2
    assert sorted(column(lines[:3], "seed")) == sorted(column(first, "seed"))
    shutil.rmtree("outputs")
    assert column(cli("batch", jobs, "--skip-made")[1], "output") == [None] * 5
    assert column(cli("batch", jobs)[1], "status") == ["done"] * 5
    assert cli("batch", jobs, "--skip-made", "--again") == (2, [])


def test_the_list_takes_in_older_videos_and_survives_damage(cli, grey_renderer):
    jobs = write("a.json", SMALL | {"prompt": "my words"})
    _, [first] = cli("batch", jobs)
    file = data_folder() / "made.jsonl"
    assert (json.loads(file.read_text())["version"], "my words" in file.read_text()) == (1, False)
    file.write_bytes(b'[]\n\xff\n{"version": 1, "mark": "cut sh')
    cli("batch", jobs)
    Path(first["output"]).unlink()
    assert column(cli("batch", jobs, "--skip-made")[1], "status") == ["skipped"]
    file.unlink()
    file.mkdir()
    assert cli("batch", jobs)[0] == 0


@pytest.mark.parametrize("format", ["mp4", "png"])
def test_a_video_without_a_record_is_skipped_while_it_is_there(cli, grey_renderer, format):
    jobs = write("a.json", SMALL | {"prompt": "a", "metadata": "none", "format": format, "repeat": 2})
    _, first = cli("batch", jobs)
    Path(first[0]["output"]).rename("elsewhere")
    _, lines = cli("batch", jobs)
    assert (column(lines, "status"), lines[1]["output"]) == (["done", "skipped"], first[1]["output"])
    assert column(cli("batch", jobs)[1], "status") == ["skipped"] * 2
