from functools import cache

import numpy as np
import pytest
import torch

from reelwright import Job
from reelwright.render.encoders import Encoders
from tests.app_fixtures import cli, isolated  # noqa: F401
from tests.measures import read_pngs
from tests.render.conftest import runner, saved  # noqa: F401
from tools.random_animate import write_tiny_animate


@pytest.fixture(scope="session")
def tiny_animate(tiny_wan, tmp_path_factory):
    @cache
    def folder(distilled=False, **sizes):
        path = tmp_path_factory.mktemp("tiny")
        torch.manual_seed(1)
        write_tiny_animate(path, tiny_wan, distilled, **sizes)
        return path

    return folder


@pytest.fixture
def footage():
    return np.random.default_rng(0).integers(0, 256, (40, 32, 48, 3), np.uint8)


@pytest.fixture
def job_for(tiny_animate, saved, footage):  # noqa: F811
    """A job of one window and two unguided steps, on a model of three blocks."""
    inputs = {"image": saved(footage[-1]), "driving_video": saved(footage[:9])}

    def job_for(**options):
        base = {"model": str(tiny_animate(distilled=True, num_layers=3)), "prompt": "a cat", "driving_prompt": "a dog"}
        base |= {"size": "48x32", "frames": 5, "window": 5, "steps": 2, "seed": 7, "skip_layers": []}
        return Job(**base | {"precision": "fp32", "attention": "sdpa", "format": "png"} | inputs | options)

    return job_for


@pytest.fixture
def make(runner, job_for, spy):  # noqa: F811
    """The frames of a job, and each window's latents."""
    decoded = spy(Encoders, "decode")

    def make(**options):
        decoded.clear()
        frames = read_pngs(runner.generate(job_for(**options)).output)
        return frames, [call[1] for call in decoded]

    return make


@pytest.fixture
def uncompiled():
    """Lets diffusers' FlexAttention run without a compiler."""
    with torch.compiler.set_stance("force_eager"):
        yield
