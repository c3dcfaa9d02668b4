import pytest
import torch

from tools.random_h3 import diffusers_pipeline, write_tiny_h3


@pytest.fixture(scope="session")
def tiny_h3(tmp_path_factory):
    """A whole Diffusers folder with random weights."""
    folder = tmp_path_factory.mktemp("tiny-h3")
    torch.manual_seed(0)
    write_tiny_h3(folder)
    return folder


@pytest.fixture(scope="session")
def oracle(tiny_h3):
    """diffusers' own pipeline on `tiny_h3`."""
    return diffusers_pipeline(tiny_h3)
