"""An app whose worker has a fake renderer. Run it as a program, or give `work` to a Supervisor.

A job's prompt can order a fault. Each start of a job is logged in `runs.log` in the home folder.
"""

import errno
import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from reelwright import output
from reelwright.job.settings import Settings
from reelwright.output import delivery
from reelwright.queue import worker
from reelwright.queue.store import Queue
from reelwright.queue.supervisor import Supervisor
from reelwright.runner import Runner
from shared.folders import data_folder
from tests.fake_renderer import FakeRenderer

STEP = 0.02


class ScriptedRenderer(FakeRenderer):
    def paint(self, job, monitor):
        with (data_folder() / "runs.log").open("a", encoding="utf-8") as log:
            log.write(f"{os.getpid()} {job.prompt}\n")
        if job.prompt == "abort":
            os._exit(9)
        if job.prompt == "fault":
            raise RuntimeError("CUDA error: an illegal memory access")
        for step in range(job.steps):
            time.sleep(STEP)
            monitor.on_preview(np.zeros((8, 8, 3), np.uint8))
            monitor.progress("denoise", step + 1, job.steps)
        return job.seed % 256


def slow_copy(source, target):
    """In two halves, so that a kill or a full disk can come between them."""
    data = Path(source).read_bytes()
    with Path(target).open("wb", buffering=0) as file:
        file.write(data[: len(data) // 2])
        if (data_folder() / "disk is full").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        time.sleep(5 * STEP)
        file.write(data[len(data) // 2 :])


def copy_file(source, target):
    """Only the copy from the queue's folder to the output folder is slow, or can fail."""
    is_draft = Path(source).is_relative_to(data_folder() / "unsaved")
    (shutil.copyfile if is_draft else slow_copy)(source, target)


def slow_delivery(source, wanted, **options):
    target = output.deliver(source, wanted, **options)
    time.sleep(5 * STEP)
    while (data_folder() / "hold after saving").exists():
        time.sleep(STEP)
    return target


def work(*arguments):
    ScriptedRenderer().install()
    Runner._run_trials = lambda self, task, monitor: task
    delivery.shutil = SimpleNamespace(copyfile=copy_file, copytree=shutil.copytree)
    worker.deliver = slow_delivery
    worker.work(*arguments)


if __name__ == "__main__":
    if "--server-port" in sys.argv:
        from reelwright.cli.main import main
        from reelwright.ui import app_state

        app_state.Supervisor = partial(Supervisor, work=work)
        main()
    with Supervisor(Queue(), Settings(device="cpu"), worker.work if "--real" in sys.argv else work):
        time.sleep(600)
