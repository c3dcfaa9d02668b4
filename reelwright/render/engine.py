"""Where torch begins: everything before this point also runs in a dry run."""

import torch

from models.family import Files
from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from reelwright.plan.planner import Plan
from reelwright.render.model_cache import Loaded
from reelwright.render.pipeline import Rendering
from shared.monitor import Monitor


class Engine:
    def __init__(self) -> None:
        self._loaded: Loaded | None = None

    def render(self, job: ResolvedJob, model: Model, files: Files, plan: Plan, monitor: Monitor) -> Rendering:
        self._loaded = self._loaded or Loaded(torch.device(plan.machine.device))
        return Rendering(job, model, files, plan, self._loaded, monitor)
