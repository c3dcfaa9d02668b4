"""Commands whose stdout or stderr goes to a full disk."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")

PROGRAM = """
from reelwright.cli.main import main
from reelwright.runner import Runner
from tests.fake_renderer import FakeRenderer

class Renderer(FakeRenderer):
    def paint(self, job, monitor):
        monitor.progress("denoise", 1, 2)
        return 128

Renderer().install()
Runner._run_trials = lambda self, task, monitor: task
main()
"""
BATCH = ["batch", "prompts.txt", "--size", "32x32", "--device", "cpu"]


@pytest.fixture
def run(root):
    def run(arguments, full):
        Path("prompts.txt").write_text("a red circle\na blue square\n")
        with Path("/dev/full").open("w") as device:
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | {full: device}
            env = os.environ | {"PYTHONPATH": str(root)}
            return subprocess.run([sys.executable, "-c", PROGRAM, *arguments], env=env, text=True, **streams)

    return run


@pytest.mark.parametrize(("arguments", "videos"), [(BATCH, 2), (["presets"], 0)])
def test_a_full_stdout_is_one_error_and_costs_no_job(run, arguments, videos):
    process = run(arguments, "stdout")
    assert (process.returncode, process.stderr.count("No space left on device")) == (1, 1)
    assert "Traceback" not in process.stderr and "Exception" not in process.stderr
    assert len(list(Path("outputs").glob("*.mp4"))) == videos


@pytest.mark.slow
def test_a_full_stderr_costs_no_job(run):
    process = run(BATCH, "stderr")
    assert (process.returncode, [Path(line).exists() for line in process.stdout.splitlines()]) == (0, [True, True])
