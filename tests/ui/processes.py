"""Starting, awaiting and killing the processes under test."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 180


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return result


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Program:
    def __init__(self, *arguments, env=None, **options):
        env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | (env or {})
        self.process = subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **options)

    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found += [child] * ("--multiprocessing-fork" in child.cmdline())
        return found

    def kill(self):
        """Only the app. Its worker must go by itself."""
        if self.process.poll() is None:
            workers = self.workers()
            self.process.kill()
            self.process.wait()
            until(lambda: all(map(is_gone, workers)))

    def kill_worker(self):
        for worker in until(self.workers):
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)
