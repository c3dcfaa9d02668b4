"""Kills a batch or the queue's worker at seeded lines of code, runs it again, and counts what is on disk."""

import errno
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import av
import pytest
from PIL import Image
from tqdm import tqdm

from reelwright import Job
from reelwright.cli.main import commands
from reelwright.job.settings import Settings
from reelwright.output import read_job
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.queue.worker import QueueWorker
from reelwright.runner import Runner
from shared.folders import data_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, to keep hundreds of processes cheap")

ROOT = Path(__file__).resolve().parents[2]
KILLED_IN = tuple(
    str(ROOT / path)
    for path in [
        *("reelwright/output", "reelwright/queue", "reelwright/runner.py", "reelwright/cli/jobs.py"),
        *("reelwright/cli/batch_run.py", "reelwright/batch/history.py"),
        *("reelwright/batch/seeds.py", "shared/files.py", "shared/owned_folders.py", "shared/media/video.py"),
        "shared/background.py",
    ]
)
PATIENCE = 60  # seconds
SMALL = {"model": "demo", "size": "32x32", "frames": 5, "steps": 2, "name": "boat"}
JOBS = [SMALL | {"prompt": "twin"}, SMALL | {"prompt": "twin"}, SMALL | {"prompt": "frames", "format": "png"}]
WANTED = Counter(job["prompt"] for job in JOBS)


def videos_among(paths):
    return [path for path in paths if not path.match("index_jobs_*.html")]


class Batch:
    """Its jobs state no seed, so a run that drew a new one would start afresh."""

    seeds_of_twins = 2

    def __init__(self):
        Path("jobs.json").write_text(json.dumps(JOBS))

    def run(self):
        with pytest.raises(SystemExit, match="0"):
            commands(["batch", "jobs.json", "--device", "cpu"])

    def after_a_kill(self, dice):
        return videos_among(Path("outputs").glob("[!.]*"))

    def check_the_end(self):
        assert list(data_folder().glob("cache/seeds/*")) == []


class Worker:
    """Its twins have the same seed, so only the queue can tell their videos apart."""

    seeds_of_twins = 1

    def __init__(self):
        self.queue = Queue()
        self.lease = Lease(self.queue)
        runner = Runner(Settings(device="cpu"))
        for job in JOBS:
            self.queue.add(runner.prepare(Job.parse(job | {"seed": 7})).job)

    def run(self):
        worker = QueueWorker(self.lease, Settings(device="cpu"))
        worker.recover()
        for entry in self.queue.entries("failed"):
            assert entry.error == "The worker died." or "stopped twice" in entry.error
        self.queue.retry_failed()
        while entry := self.lease.claim():
            worker.start(entry)
        worker.wait()

    def after_a_kill(self, dice):
        if dice.random() < 0.5:  # otherwise the whole app was killed
            self.lease.record_crash("The worker died.")
        self.lease = Lease(self.queue)
        done = [Path(entry.output) for entry in self.queue.entries("done")]
        unfinished = self.queue.entries("running", "waiting", "failed")  # a retry must only save a failed one's video
        staged = [self.queue.folder / entry.folder / "made" for entry in unfinished]
        return [*done, *(video for folder in staged for video in folder.glob("[!.]*"))]

    def check_the_end(self):
        outputs = [Path(entry.output) for entry in self.queue.entries("done")]
        assert sorted(outputs) == sorted(Path("outputs").absolute().iterdir())
        assert list(self.queue.folder.glob("jobs/*/made")) == []


def traced(run, on_line):
    """Runs it, and calls `on_line` before each line of the code that saves and delivers videos."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(KILLED_IN):
            return None
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    threading.settrace(trace)  # videos are written, saved and reported on other threads
    try:
        run()
    finally:
        sys.settrace(earlier)
        threading.settrace(earlier)


def was_killed(run, line, passes):
    """Runs it in a process that is killed when it reaches the line, after passing it so many times."""
    passed = count()

    def on_line(reached):
        if reached == line and next(passed) == passes:
            os.kill(os.getpid(), signal.SIGKILL)

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        tqdm.set_lock(threading.RLock())  # a fork shares tqdm's lock, which a kill could leave held for the parent too
        with ThreadPoolExecutor(1) as new_thread:  # PyAV keeps a pool for each thread, and a fork copies no threads
            new_thread.submit(traced, run, on_line).result()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def prompts_of(videos, may_be_empty=False):
    """Counts the videos by their prompts, after checking that each plays to its end."""
    prompts = Counter()
    for video in videos:
        if video.is_dir():
            frames = [Image.open(file).load() for file in video.glob("*.png")]
        elif may_be_empty and not video.stat().st_size:
            continue
        else:
            with av.open(str(video)) as container:
                frames = list(container.decode(video=0))
        assert len(frames) == SMALL["frames"]
        prompts[read_job(video).prompt] += 1
    return prompts


def renders():
    """The prompt and the seed of each render so far."""
    log = Path("renders.log")
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


@pytest.fixture
def begin(grey_renderer, monkeypatch, tmp_path):
    """Sets up a batch or a queue in a folder of its own."""

    def paint(job, monitor):
        with Path("renders.log").open("a") as log:
            print(job.prompt, job.seed, file=log)
        return 128

    def begin(kind):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("REELWRIGHT_HOME", str(folder / "home"))
        return kind()

    numbers = count()
    grey_renderer.paint = paint
    monkeypatch.setattr(Runner, "_run_trials", lambda self, task, monitor: task)
    return begin


@pytest.mark.parametrize("kills", [2, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("kind", [Batch, Worker])
def test_kills_lose_and_double_nothing_and_leave_no_drafts(begin, monkeypatch, kind, has_hard_links, kills):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    passes = Counter()
    traced(begin(kind).run, lambda line: passes.update([line]))
    lines = defaultdict(list)  # by file, so that the few lines that deliver and commit get their share
    for line in passes:
        lines[line[0]].append(line)
    dice = random.Random(f"{kind.__name__} {has_hard_links} {kills}")

    while kills:
        work = begin(kind)
        saved, rendered = Counter(), 0
        for _ in range(min(kills, 2)):  # the second kill may hit the recovery from the first
            line = dice.choice(dice.choice(list(lines.values())))
            print("kill at", line)
            if not was_killed(work.run, line, dice.randrange(passes[line])):
                break
            kills -= 1
            assert prompts_of(videos_among(Path("outputs").glob("[!.]*")), may_be_empty=not has_hard_links) <= WANTED
            now_saved = prompts_of(work.after_a_kill(dice), may_be_empty=not has_hard_links)
            assert now_saved >= saved
            saved, rendered = now_saved, len(renders())
        work.run()

        assert prompts_of(videos_among(Path("outputs").iterdir())) == WANTED
        assert Counter(prompt for prompt, _ in renders()[rendered:]) == WANTED - saved
        seeds = Counter(prompt for prompt, _ in set(map(tuple, renders())))
        assert seeds == {"twin": kind.seeds_of_twins, "frames": 1}
        assert list(data_folder().glob("unsaved/*")) == []
        assert list(Path().rglob(".*")) == []
        work.check_the_end()
