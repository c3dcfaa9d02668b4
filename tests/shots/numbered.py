"""A renderer whose frames count up, so that a clip shows which of them it has lost or repeated."""

from contextlib import closing

import numpy as np

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.render.facts import Facts
from reelwright.render.inputs import InputMedia
from reelwright.render.shots import make_shots
from reelwright.resolve.shots import storyboard_of
from reelwright.runner import checked
from shared.monitor import Monitor

STEP = 4  # from one frame's brightness to the next. Compression moves it by less than half of that


def frame(number, size):
    return np.full((size[1], size[0], 3), round(number * STEP) % 256, np.uint8)


def number_of(frame):
    return round(frame.mean() / STEP)


class NumberedRenderer:
    """Starts at 0, or repeats the frames that it continues and counts on from them, as the pipeline does."""

    def __init__(self):
        self.jobs = []
        self.faults = {}  # by prompt

    def render(self, job, monitor, sink):
        self.jobs.append(job)
        with closing(InputMedia(job)) as media:
            lead = media.continued_frames()
        sink.start("sdpa")
        first = lead[-1].mean() / STEP + 1 if lead else 0
        for new in [*lead, *(frame(first + n, (job.width, job.height)) for n in range(job.frames - len(lead)))]:
            sink.write(new)
            if job.prompt in self.faults:
                raise self.faults[job.prompt]
        monitor.progress("denoise", job.steps, job.steps)
        monitor.seconds["denoise"] = monitor.seconds.get("denoise", 0) + 1
        sink.finish()
        return Facts(None, "sdpa")

    def make(self, monitor=None, **options):
        """The job's shots, made or reused. `jobs` then lists those that were rendered."""
        self.jobs = []
        job, model, _ = checked(Job.parse(options), Settings(), "cpu")
        board = storyboard_of(job, model)
        return make_shots(board, model, monitor or Monitor(), lambda _, *arguments: self.render(*arguments))

    @property
    def prompts(self):
        return [job.prompt for job in self.jobs]
