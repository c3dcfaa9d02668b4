import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from shared.attention import modes as modes_module
from shared.attention.api import pay_attention
from shared.attention.modes import ENTRY_POINTS, SPARSE, modes
from shared.attention.registry import load_backend
from shared.errors import UserError
from tests.attention.fakes import FAKES, modules_of
from tests.attention.reference import LIMITS, LOW_BIT_LIMITS, assert_near, reference

EXAMPLE = Path(__file__).parents[2] / "examples" / "attention-plugin"
PACKAGES = {package for mode in modes().values() for package in mode.packages}


@dataclass
class Subject:
    """One mode on one device."""

    mode: str
    device: str

    @property
    def backend(self):
        return load_backend(self.mode, torch.empty(0, device=self.device).device)

    def normal(self, queries, keys, batch=1, key_heads=2, width=128, dtype=torch.bfloat16):
        shapes = (queries, 2), (keys, key_heads), (keys, key_heads)
        return [torch.randn(batch, *shape, width).to(self.device, dtype) for shape in shapes]

    def limit(self, dtype=torch.bfloat16):
        return LOW_BIT_LIMITS.get(self.backend.bits, LIMITS[dtype])

    def check(self, q, k, v, **arguments):
        """Compares one call with the reference, and returns its notices."""
        notices = []
        out = pay_attention(q, k, v, mode=self.mode, on_fallback=notices.append, **arguments)
        assert_near(out, reference(q, k, v, **arguments)[0], self.limit(q.dtype))
        return notices


@pytest.fixture(autouse=True)
def nothing_remembered():
    yield
    modes.cache_clear()
    load_backend.cache_clear()


@pytest.fixture
def fake(monkeypatch):
    """Hides the real packages. Calling it installs a fake and returns its mode."""
    monkeypatch.setattr(modes_module, "version_of", lambda distribution: None)
    for package in PACKAGES:
        monkeypatch.setitem(sys.modules, package, None)

    def install(name):
        load_backend.cache_clear()
        for module_name, module in modules_of(name).items():
            monkeypatch.setitem(sys.modules, module_name, module)
        return Subject(FAKES[name][0], "cpu")

    return install


@pytest.fixture
def example_plugin(tmp_path, monkeypatch):
    """The example, with the metadata that pip would write for it."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    info = tmp_path / "site" / "textbook_attention-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    ((name, target),) = project["entry-points"][ENTRY_POINTS].items()
    (info / "entry_points.txt").write_text(f"[{ENTRY_POINTS}]\n{name} = {target}\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.syspath_prepend(EXAMPLE)
    modes.cache_clear()
    return name


DENSE = [mode for mode in modes() if mode not in SPARSE]
ON_CARD = [pytest.param(("cuda", mode), marks=pytest.mark.gpu, id=f"card-{mode}") for mode in DENSE]
ON_CPU = [pytest.param(("cpu", name), id=name) for name in ("sdpa", "int8", "flash", "auto", "example")]
FAKED = [pytest.param(("fake", name), id=f"fake-{name}") for name in FAKES]


@pytest.fixture(params=ON_CPU + FAKED + ON_CARD)
def subject(request):
    place, name = request.param
    if place == "cuda":
        return real(name)
    install = request.getfixturevalue("fake")
    if place == "fake":
        return install(name)
    return Subject(request.getfixturevalue("example_plugin") if name == "example" else name, "cpu")


def real(mode):
    """A package that is there but broken fails the tests."""
    if not modes()[mode].installed():
        pytest.skip("not installed")
    subject = Subject(mode, "cuda")
    try:
        assert subject.backend.name.startswith(mode)
    except UserError as error:
        if isinstance(error.__cause__, UserError):  # the other sageattention, or a card that it is not for
            pytest.skip(str(error))
        raise
    return subject
