"""Kills the app or its worker, and checks that no job is lost or doubled and that no partial file has a final name."""

import json
import random
import time
from collections import Counter
from pathlib import Path

import av
import pytest
import stand_in
from processes import Program, until

from reelwright.output import read_job


@pytest.fixture
def start():
    programs = []

    def start(*flags):
        programs.append(Program(stand_in.__file__, *flags))
        return programs[-1]

    yield start
    for program in programs:
        program.kill()


def saved_prompts():
    """Of every file with a final name, after checking that it plays to its end."""
    prompts = Counter()
    for file in Path("outputs").glob("[!.]*"):
        job = read_job(file)
        with av.open(str(file)) as video:
            assert len(list(video.decode(video=0))) == job.frames
        prompts[job.prompt] += 1
    return prompts


def drained(queue):
    until(lambda: not queue.entries("waiting", "running"))


@pytest.mark.slow
def test_kills_at_random_moments(queue, resolved, start):
    kills = 20
    dice, app, prompts, victims = random.Random(6), start(), [], Counter()
    for _ in range(kills):
        while len(queue.entries("waiting")) < 3:
            prompts.append(f"job {len(prompts)}")
            queue.add(resolved(prompts[-1], steps=8))
        if dice.random() < 0.8:  # otherwise it is killed while it starts
            done = queue.counts().get("done")
            until(lambda: queue.counts().get("done") != done)  # noqa: B023
        time.sleep(dice.uniform(0, 0.5))
        victim = dice.choice(["app", "worker"])
        victims[victim] += 1
        if victim == "app":
            app.kill()
            app = start()
        else:
            app.kill_worker()
        assert set(saved_prompts().values()) <= {1}
    drained(queue)
    failed = queue.entries("failed")
    print(f"{dict(victims)} kills, {len(prompts)} jobs, {len(failed)} failed and were retried")
    assert len(victims) == 2 and len(failed) <= victims["worker"] + victims["app"] // 2
    assert not saved_prompts().keys() & {entry.job["prompt"] for entry in failed}
    queue.retry_failed()
    drained(queue)
    assert queue.counts() == {"done": len(prompts)}
    assert saved_prompts() == Counter(prompts)


def test_a_kill_between_saving_and_marking_done_saves_nothing_twice(queue, resolved, start, home, runs):
    (home / "hold after saving").touch()
    id, app = queue.add(resolved("a")), start()
    until(saved_prompts)
    app.kill()
    assert queue.get(id).status == "running"
    (home / "hold after saving").unlink()
    start()
    drained(queue)
    assert (queue.get(id).status, saved_prompts(), len(runs())) == ("done", {"a": 1}, 1)


@pytest.mark.slow
def test_old_jobs_survive_a_kill_at_start_and_two_apps_run_each_once(queue, resolved, start, runs):
    prompts = ["a", "b", "c"]
    for prompt in prompts:
        id = queue.add(resolved(prompt))
        with queue.database.transaction() as db:  # as saved before most keys existed
            old = {"model": "demo", "prompt": prompt, "seed": 1, "frames": 5}
            db.execute("UPDATE entries SET job = ? WHERE id = ?", (json.dumps(old), id))
    first = start()
    until(first.workers)
    first.kill()
    assert queue.counts() == {"waiting": 3}
    start(), start()
    drained(queue)
    assert [prompt for _, prompt in runs()] == prompts
    assert saved_prompts() == Counter(prompts)


@pytest.mark.slow
def test_a_real_job_goes_on_after_its_app_is_killed(queue, resolved, start):
    id, app = queue.add(resolved("a red circle moving left", size="128x128", frames=17, steps=30)), start("--real")
    until(lambda: (progress := queue.get(id).progress) and progress.stage == "denoise" and progress.done)
    app.kill()
    assert (queue.get(id).status, saved_prompts()) == ("running", {})
    start("--real")
    drained(queue)
    entry = queue.get(id)
    assert (entry.status, saved_prompts()) == ("done", {"a red circle moving left": 1})
    assert read_job(Path(entry.output)).seed == entry.job["seed"]
