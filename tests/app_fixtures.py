"""Fixtures for the tests of the application, which run no model."""

import json
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from reelwright.cli.main import commands
from tests.fake_renderer import FakeRenderer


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
def grey_renderer(monkeypatch):
    """A `FakeRenderer` that paints grey, in place of the real one."""
    renderer = FakeRenderer()
    renderer.install(monkeypatch.setitem)
    return renderer
