import pynvml
import pytest

from reelwright import machine
from reelwright.settings import Settings
from shared.errors import UserError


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
