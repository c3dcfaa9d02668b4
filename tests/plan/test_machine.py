import os
from types import SimpleNamespace

import pynvml
import pytest

from reelwright.job.settings import Settings
from reelwright.plan import machine
from shared.errors import UserError
from shared.memory import system
from shared.memory.plan import GIB


def fails(code):
    def call(*arguments):
        raise pynvml.NVMLError(code)

    return call


def test_no_driver_means_the_cpu_but_a_card_that_cannot_be_read_is_an_error(monkeypatch):
    monkeypatch.setattr(machine.metadata, "version", lambda package: "2.11.0+cu130")
    monkeypatch.setattr(pynvml, "nvmlInit", fails(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert not machine.read_machine(Settings()).device.startswith("cuda")
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", fails(pynvml.NVML_ERROR_NOT_SUPPORTED))
    with pytest.raises(UserError, match="cannot describe a card: Not Supported"):
        machine.read_machine(Settings())
    assert machine.read_machine(Settings(device="cpu")).device == "cpu"


@pytest.fixture
def driver(monkeypatch):
    """An RTX 4070 and an H100 with one MIG part. As in a container, that H100's own memory may be closed to us."""
    rtx = SimpleNamespace(name="NVIDIA GeForce RTX 4070", uuid="GPU-0a1b", free=11 * GIB, capability=(8, 9))
    h100 = SimpleNamespace(name="NVIDIA H100", uuid="GPU-77c2", free=79 * GIB, capability=(9, 0))
    part = SimpleNamespace(name="NVIDIA H100 MIG 1g.10gb", uuid="MIG-5d3e", free=9 * GIB, whole=h100)

    def memory(handle):
        return handle if handle.free else fails(pynvml.NVML_ERROR_NO_PERMISSION)()

    calls = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": [rtx, h100].__getitem__,
        "DeviceGetHandleByUUID": lambda uuid: part if uuid == part.uuid else fails(pynvml.NVML_ERROR_NOT_FOUND)(),
        "DeviceGetDeviceHandleFromMigDeviceHandle": lambda handle: handle.whole,
        "DeviceGetUUID": lambda handle: handle.uuid,
        "DeviceGetName": lambda handle: handle.name,
        "DeviceGetMemoryInfo": memory,
        "DeviceGetCudaComputeCapability": lambda handle: handle.capability,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.setattr(machine.metadata, "version", lambda package: "2.11.0+cu130")
    monkeypatch.setattr(os, "environ", {"REELWRIGHT_HOME": os.environ["REELWRIGHT_HOME"]})
    return h100


@pytest.mark.parametrize(
    ("visible", "name"),
    [("1,0", "NVIDIA H100"), ("GPU-77", "NVIDIA H100"), ("0", "NVIDIA GeForce RTX 4070"), ("", "CPU")],
)
def test_only_visible_cards_are_used(driver, visible, name):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert machine.read_machine(Settings()).name == name


def test_a_mig_part_is_a_card_with_its_own_memory(driver):
    driver.free, os.environ["CUDA_VISIBLE_DEVICES"] = None, "MIG-5d3e"
    found = machine.read_machine(Settings())
    assert (found.device, found.name, found.capability) == ("cuda:0", "NVIDIA H100 MIG 1g.10gb", (9, 0))
    assert found.budget.vram == 9 * GIB - machine.DESKTOP_VRAM
    os.environ["CUDA_VISIBLE_DEVICES"] = "MIG-typo"
    with pytest.raises(UserError, match="Check CUDA_VISIBLE_DEVICES"):
        machine.read_machine(Settings())


def test_an_h100_that_stands_in_for_an_rtx_card_has_its_own_name(driver):
    os.environ["DISABLE_MMA_V3"] = "1"
    rtx, h100 = (machine.read_machine(Settings(device=f"cuda:{index}")) for index in (0, 1))
    assert (rtx.name, rtx.capability) == ("NVIDIA GeForce RTX 4070", (8, 9))
    assert (h100.name, h100.capability) == ("NVIDIA H100 (standing in for an RTX 30)", (8, 6))


@pytest.mark.parametrize(
    ("platform", "release", "name"),
    [
        ("linux", "6.8.0-45-generic", "linux"),
        ("linux", "5.15.153.1-microsoft-standard-WSL2", "wsl"),
        ("win32", "11", "windows"),
        ("darwin", "24.1.0", "macos"),
    ],
)
def test_the_system_is_recognised(monkeypatch, platform, release, name):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(system.platform, "release", lambda: release)
    assert system.read_host().system == name


@pytest.mark.parametrize(("name", "pinnable"), [("linux", None), ("windows", 12_800_000_000), ("wsl", 12_800_000_000)])
def test_windows_and_wsl_pin_less_and_have_no_expandable_segments(driver, monkeypatch, name, pinnable):
    monkeypatch.setattr(system, "read_host", lambda: system.Host(name, 32 * 10**9, 26 * 10**9))
    found = machine.read_machine(Settings())
    assert (found.system, found.budget.ram, found.budget.pinnable) == (name, 26 * 10**9, pinnable)
    assert ("PYTORCH_ALLOC_CONF" in os.environ) == (name == "linux")
    assert machine.in_common([found, found], "auto").budget.pinnable == (pinnable and pinnable // 2)
