import pytest

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.queue.store import Queue
from reelwright.runner import Runner


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def queue(home):
    return Queue()


@pytest.fixture
def resolved(home):
    runner, small = Runner(Settings(device="cpu")), {"model": "demo", "size": "32x32", "frames": 5, "steps": 2}
    return lambda prompt, **options: runner.prepare(Job.parse(small | options | {"prompt": prompt})).job


@pytest.fixture
def runs(home):
    """The stand-in's log, as pairs of process id and prompt."""
    log = home / "runs.log"
    return lambda: [line.split(" ", 1) for line in log.read_text("utf-8").splitlines()] if log.exists() else []
