"""What the tests of whole H3 jobs share."""

import av
import numpy as np
from PIL import Image

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner


def runner_in(folder, **settings):
    return Runner(Settings(**{"device": "cpu", "output_dir": str(folder), "accept_licences": "minimax-h3"} | settings))


def job_of(model, **options):
    usual = {"prompt": "a cat purrs", "size": "64x32", "frames": 22, "steps": 2, "seed": 7, "precision": "fp32"}
    return Job(model=str(model), **usual | options)


def photo(path, size, seed=0):
    """Saves a smooth random picture, and returns its path."""
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(path)
    return str(path)


def sound_of(video, rate=32000):
    """A video's sound as [2, samples], or None if it has none."""
    with av.open(str(video)) as container:
        if not container.streams.audio:
            return None
        resampler = av.AudioResampler("fltp", "stereo", rate)
        frames = [part for frame in (*container.decode(audio=0), None) for part in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray() for frame in frames], 1)


def frame_count(video):
    with av.open(str(video)) as container:
        return container.streams.video[0].frames
