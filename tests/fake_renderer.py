"""A renderer that runs no model and imports no torch, for the tests of everything around it."""

import sys
from types import SimpleNamespace


class FakeRenderer:
    """Lists the prompts that it saw, and raises what `faults` holds for a prompt. Override `paint` to do more."""

    def __init__(self):
        self.prompts = []
        self.faults = {}
        self.jobs_since_loading = 0

    def install(self, setitem=dict.__setitem__):
        """Takes the place of the two modules that `Runner` imports to render."""
        setitem(sys.modules, "reelwright.render.pipeline", SimpleNamespace(render=self.render))
        setitem(sys.modules, "reelwright.render.model_cache", SimpleNamespace(ModelCache=self.model_cache))

    def model_cache(self, device):
        self.jobs_since_loading = 0
        return SimpleNamespace(device=SimpleNamespace(type="cpu"), evict_blocks=lambda: None)

    def render(self, job, model, files, plan, models, monitor, sink, later_prompts):
        import numpy as np

        from reelwright.render.facts import Facts

        self.prompts.append(job.prompt)
        self.jobs_since_loading += 1
        if job.prompt in self.faults:
            raise self.faults[job.prompt]
        frame = np.resize(np.array(self.paint(job, monitor), np.uint8), (job.height, job.width, 3))
        sink.start("sdpa")
        for _ in range(job.frames):
            sink.write(frame)
        sink.finish()
        return Facts(plan, "sdpa")

    def paint(self, job, monitor):
        """The byte, or the list of bytes, that is repeated to fill every frame."""
        return 128
