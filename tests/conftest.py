import gc
import shutil

import pytest
import torch
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from shared.measurements import forget

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Hypothesis also draws on the constants of whatever modules are imported, which would change with the tests selected.
providers._get_local_constants = lambda: providers._local_constants


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA card"))


def pytest_collection_finish():
    gc.freeze()  # or each collection that a job asks for would walk all of torch, diffusers and transformers


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("REELWRIGHT_HOME", str(tmp_path / "home"))
    torch.manual_seed(0)
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def trials_shared_between_tests_on_a_card(request, home, tmp_path_factory):
    """Or every job in a new home would first try the kernels again."""
    kept = tmp_path_factory.getbasetemp() / "measurements.json"
    own = home / "cache" / "measurements.json"
    on_card = request.node.get_closest_marker("gpu") and request.path.parent.name != "attention"
    if on_card and kept.exists():
        own.parent.mkdir(parents=True)
        shutil.copy(kept, own)
        forget("durations")
        forget("errors")
    yield
    if on_card and own.exists():
        shutil.copy(own, kept)


@pytest.fixture(scope="session")
def tiny_wan(tmp_path_factory):
    """A whole text-to-video Diffusers folder with random weights."""
    from tools.random_model import write_tiny_t2v

    folder = tmp_path_factory.mktemp("tiny-wan")
    torch.manual_seed(0)
    write_tiny_t2v(folder)
    return folder


@pytest.fixture
def spy(monkeypatch):
    """Records the arguments of each call, and runs out of memory in the calls that `fails` numbers."""

    def spy(owner, name, fails=()):
        original, calls = getattr(owner, name), []

        def wrapper(*arguments, **keywords):
            calls.append(arguments)
            if len(calls) in fails:
                raise torch.OutOfMemoryError
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, wrapper)
        return calls

    return spy
