"""The versions that are reported or refused, and the system's packages that Triton needs."""

import json
import sys
from contextlib import nullcontext
from importlib import metadata
from types import SimpleNamespace

import pynvml
import pytest
import torch
from click.testing import CliRunner

from reelwright import Job, __version__
from reelwright.cli.main import commands
from reelwright.cluster.connection import connected
from reelwright.doctor import read_report
from reelwright.job.settings import Settings
from reelwright.plan.machine import Machine
from reelwright.plan.trials import read_trials
from reelwright.runner import Runner
from reelwright.versions import versions
from shared import toolchain
from shared.errors import UserError
from shared.measurements import Verdict
from shared.memory.plan import GIB, Budget
from shared.trial.child import fault_of
from shared.trial.verdicts import FUSED


def test_the_version_flag():
    assert CliRunner().invoke(commands, ["--version"]).stdout == f"Reelwright {__version__}\n"


def test_doctor_states_the_versions_in_words_and_in_json(monkeypatch):
    monkeypatch.setattr("reelwright.doctor.measure", lambda *arguments: None)
    text, line = (
        CliRunner().invoke(commands, ["doctor", "--device", "cpu", *flag]).stdout for flag in ([], ["--json"])
    )
    found = json.loads(line)["versions"]
    assert (found["torch"], found["CUDA build"]) == (metadata.version("torch"), torch.version.cuda or "none")
    assert {"Reelwright", "Python", "system", "driver", "Triton", "diffusers", "transformers"} < found.keys()
    assert all(f"{name} {version}" in text for name, version in found.items())


def test_the_versions_of_a_windows_pc(monkeypatch):
    installed = {"triton-windows": "3.6.0.post25", "sageattention": "2.2.0"}
    monkeypatch.setattr("reelwright.versions.version_of", installed.get)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "581.29")
    found = versions()
    assert (found["driver"], found["Triton"], found["sageattention"]) == ("581.29", "3.6.0.post25", "2.2.0")
    assert "xformers" not in found


def test_an_old_ray_is_refused_before_it_starts(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setattr("reelwright.cluster.connection.metadata", SimpleNamespace(version=lambda name: "2.9.3"))
    with pytest.raises(UserError, match=r"Ray 2\.61 or newer, not 2\.9\.3.*--upgrade ray"), connected("local"):
        pytest.fail("Ray was started")


@pytest.fixture
def header(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "sysconfig", SimpleNamespace(get_path=lambda name, scheme: tmp_path))
    return tmp_path / "Python.h"


def test_doctor_names_the_packages_that_linux_lacks(header, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "sys", SimpleNamespace(platform="linux", version_info=(3, 12)))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    summary = read_report(Machine("cuda:0", "A card", Budget(GIB, GIB), (8, 6))).summary()
    assert "install the package gcc" in summary and "install the package python3.12-dev" in summary
    assert read_report(Machine("cpu", "CPU", Budget(GIB, GIB))).missing is None
    header.touch()
    (tmp_path / "clang").touch(0o755)
    assert toolchain.missing_for_triton() is None


def test_a_job_whose_kernels_could_not_be_built_names_the_package(header):
    pytest.importorskip("triton")
    error = RuntimeError("Command '['/usr/bin/gcc', '/tmp/main.c', '-O3']' returned non-zero exit status 1.")
    runner = Runner(Settings(device="cpu"))
    runner.machine = Machine("cuda:0", "A card", Budget(12 * GIB, 32 * GIB), (8, 6))
    read_trials(runner.machine).record(FUSED, Verdict(fault_of(error, "cuda:0")))
    assert "give way to plain PyTorch: Triton needs " in " ".join(runner.prepare(Job(prompt="a boat")).notices)
    assert "Triton needs" not in fault_of(error, "cpu") + fault_of(UserError("it is wrong"), "cuda:0")


@pytest.mark.parametrize(("minor", "is_named"), [(None, True), (29, True), (44, False)])
def test_windows_needs_a_current_visual_cpp_runtime(header, monkeypatch, minor, is_named):
    def open_key(root, path):
        if minor is None:
            raise FileNotFoundError(path)
        return nullcontext({"Major": 14, "Minor": minor})

    registry = SimpleNamespace(HKEY_LOCAL_MACHINE=0, OpenKey=open_key, QueryValueEx=lambda key, name: (key[name], 4))
    monkeypatch.setitem(sys.modules, "winreg", registry)
    monkeypatch.setattr(toolchain, "sys", SimpleNamespace(platform="win32"))
    assert "not an embedded one" in toolchain.missing_for_triton()
    header.touch()
    assert ("vc_redist.x64.exe" in (toolchain.missing_for_triton() or "")) == is_named
