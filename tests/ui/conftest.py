import os
import re
import shutil

import pytest
from browsing import FLAGS, LAPTOP
from playwright.sync_api import expect, sync_playwright
from processes import PATIENCE, until
from served import App

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.queue.worker import QueueWorker
from reelwright.runner import Runner
from tests.fake_renderer import FakeRenderer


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
def work(queue, monkeypatch):
    """Does what a worker that starts does, in this process, until no job waits."""

    def work():
        lease = Lease(queue)
        worker = QueueWorker(lease, Settings(device="cpu"))
        worker.recover()
        while entry := lease.claim():
            worker.run(entry)

    FakeRenderer().install(monkeypatch.setitem)
    monkeypatch.setattr(Runner, "_run_trials", lambda self, task, monitor: task)
    return work


@pytest.fixture
def runs(home):
    """The stand-in's log, as pairs of process id and prompt."""
    log = home / "runs.log"
    return lambda: [line.split(" ", 1) for line in log.read_text("utf-8").splitlines()] if log.exists() else []


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs Chromium on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=PATIENCE * 1000)
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="module")
def app(browser, tmp_path_factory):
    """The real program with the demo model. A module that needs another one overrides this."""
    app = App(tmp_path_factory.mktemp("app"))
    yield app
    app.program.stop()


@pytest.fixture
def app_queue(app, monkeypatch):
    """The running app's queue. It is emptied after the test, and so is the output folder."""
    monkeypatch.setenv("REELWRIGHT_HOME", str(app.home))
    queue = Queue()
    yield queue
    for entry in queue.entries("waiting", "running"):
        queue.cancel(entry.id)
    until(lambda: not queue.entries("running"))
    queue.clear()
    queue.pause(False)
    shutil.rmtree(app.outputs, ignore_errors=True)


@pytest.fixture
def visit(browser, app, app_queue):
    """Opens the page. No visit may raise a script error or ask anything of another host."""
    context, faults = browser.new_context(viewport=LAPTOP), []
    context.set_default_timeout(PATIENCE * 1000)
    context.route(
        re.compile(f"^(?!{re.escape(app.url)})"), lambda route: (faults.append(route.request.url), route.abort())
    )

    def visit():
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.goto(app.url)
        expect(page.locator("#plan p").first).to_be_attached()
        return page

    yield visit
    context.close()
    assert faults == []
