"""Fixtures for the tests of the application, which run no model."""

import json
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from reelwright.cli.main import commands
from reelwright.runner import Runner


@pytest.fixture
def root():
    return Path(__file__).resolve().parents[1]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Works in a temporary folder, with the hub at a port of our own that refuses connections."""
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture
def cli():
    """Runs a command on the CPU, and returns its exit status and its lines of JSON."""

    def run(*arguments):
        flags = ["--json", "--device", "cpu"] if arguments[0] in ("generate", "batch") else ["--json"]
        result = CliRunner().invoke(commands, [*map(str, arguments), *flags], catch_exceptions=False)
        return result.exit_code, [json.loads(line) for line in result.stdout.splitlines()]

    return run


@pytest.fixture
def grey_engine(monkeypatch):
    """Stands in for the engine. Lists the prompts that it saw, and raises what `faults` holds for a prompt."""

    def render(job, model, files, plan, monitor):
        engine.prompts.append(job.prompt)
        if job.prompt in engine.faults:
            raise engine.faults[job.prompt]
        frames = (np.full((job.height, job.width, 3), 128, np.uint8) for _ in range(job.frames))
        ran = {"attention": "sdpa", "density": None, "skipped_steps": []}
        return SimpleNamespace(frames=frames, plan=plan, **ran, peak_vram=lambda: None, finish=lambda: None)

    engine = SimpleNamespace(render=render, prompts=[], faults={})
    monkeypatch.setattr(Runner, "_engine", engine)
    return engine
