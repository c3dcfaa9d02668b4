from functools import cache
from itertools import count

import numpy as np
import pytest
import torch
from PIL import Image

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from tests.measures import read_pngs
from tools.random_model import write_tiny_variant


@pytest.fixture(scope="session")
def variant(tiny_wan, tmp_path_factory):
    @cache
    def folder_of(name):
        if name == "t2v":
            return tiny_wan
        folder = tmp_path_factory.mktemp(name)
        torch.manual_seed(1)
        write_tiny_variant(folder, name, tiny_wan)
        return folder

    return folder_of


@pytest.fixture
def runner(tmp_path):
    return Runner(Settings(device="cpu", output_dir=str(tmp_path / "out")))


@pytest.fixture
def job_for(variant):
    def job_for(name, **options):
        base = {"prompt": "a cat walks", "negative_prompt": "blurry", "size": "64x32", "frames": 9, "steps": 4}
        base |= {"guidance": 4, "shift": 5, "seed": 7, "sampler": "unipc", "precision": "fp32", "format": "png"}
        return Job(model=str(variant(name)), **base | options)

    return job_for


@pytest.fixture
def make(runner, job_for):
    """The frames of a job."""
    return lambda name, monitor=None, **options: read_pngs(runner.generate(job_for(name, **options), monitor).output)


@pytest.fixture
def saved(tmp_path):
    """Writes one frame as a PNG and several as a folder of them, and gives the path."""
    numbers = count()

    def saved(pixels):
        path = tmp_path / f"input-{next(numbers)}"
        if pixels.ndim == 3:
            Image.fromarray(pixels).save(path.with_suffix(".png"))
            return str(path.with_suffix(".png"))
        path.mkdir()
        for index, frame in enumerate(pixels):
            Image.fromarray(frame).save(path / f"{index:03}.png")
        return str(path)

    return saved


@pytest.fixture
def clip():
    return np.random.default_rng(0).integers(0, 256, (25, 32, 64, 3), np.uint8)
