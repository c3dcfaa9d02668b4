import sys
from dataclasses import asdict

import pytest
import torch
from click.testing import CliRunner

from reelwright.bench import child, speed
from reelwright.cli.main import commands
from shared.attention.modes import modes
from shared.attention.registry import load_backend
from tests.app_fixtures import isolated  # noqa: F401 (a temporary folder, and no hub)
from tests.render.conftest import variant  # noqa: F401


@pytest.fixture
def bench():
    def run(*arguments):
        return CliRunner().invoke(commands, ["bench", "--device", "cpu", *map(str, arguments)], catch_exceptions=False)

    return run


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Hides the real attention packages. Calling it writes a module in the place of one."""
    folder = tmp_path / "packages"
    folder.mkdir()
    for mode in modes().values():
        for name in mode.packages:
            monkeypatch.setitem(sys.modules, name, None)

    def write(name, source):
        (folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        del sys.modules[name]

    yield write
    load_backend.cache_clear()


@pytest.fixture
def untried(monkeypatch, package):
    """No trial runs, so every mode is taken to work."""
    monkeypatch.setattr(speed, "measure_missing", lambda *arguments: None)


@pytest.fixture
def in_this_process(monkeypatch, untried):
    """Measures without child processes, and times one run."""

    def in_a_child(module, device, subjects, done, is_card_free):
        yield from ()
        return [asdict(child.measure(subject, torch.device(device), torch.bfloat16)) for subject in subjects]

    monkeypatch.setattr("shared.trial.run.in_a_child", in_a_child)
    monkeypatch.setattr(child, "MOST_RUNS", 1)
