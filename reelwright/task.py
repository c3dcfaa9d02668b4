"""A job that is ready to run, and what is said of it: its plan, its record and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from reelwright.catalogue.model import Model
from reelwright.finishing.plan import Finishing
from reelwright.job.options import ResolvedJob
from reelwright.plan.describe import Description, describe
from reelwright.plan.planner import Plan
from reelwright.plan.time_estimate import estimate_seconds
from reelwright.resolve.shots import Storyboard, storyboard_of
from reelwright.result import Result
from shared.measurements import read_measurements
from shared.memo import recall
from shared.monitor import Monitor

if TYPE_CHECKING:
    from reelwright.render.facts import Facts


@dataclass(frozen=True)
class Task:
    """A job that is valid and planned. No weights have been loaded for it."""

    job: ResolvedJob
    model: Model
    plan: Plan  # of the first shot. A job without `shots` is one shot
    later_plans: tuple[Plan, ...]  # of the other shots
    finishing: Finishing
    notices: list[str]
    output_folder: Path
    mark: str | None = None  # a hash of the job, saved in the video so that a batch can skip finished jobs
    weights: dict[str, str] = field(default_factory=dict)  # marks of the user's own weight files, saved with `mark`
    has_drawn_seed: bool = False  # set for the jobs of a batch

    @property
    def plans(self) -> tuple[Plan, ...]:
        return self.plan, *self.later_plans

    @cached_property
    def storyboard(self) -> Storyboard:
        """Worked out once, since it reads a kept source to count its frames."""
        return storyboard_of(self.job, self.model)

    @property
    def is_direct(self) -> bool:
        """Whether the frames can go from the decoder straight into the video."""
        return self.storyboard.is_plain and not self.finishing.changes_picture

    def seconds(self) -> float | None:
        """The time to denoise and decode all the shots, if it can be estimated."""
        return estimate_seconds(*self.plans)

    def with_plans(self, plans: Sequence[Plan]) -> Self:
        return replace(self, plan=plans[0], later_plans=tuple(plans[1:]))

    def description(self) -> Description:
        """The plan in words, with the job's shots and its finishing."""
        sampling = describe(*self.plans)
        card, *how = sampling.details
        details = (card, *self.storyboard.describe(), *how, *self.finishing.describe())
        time = f"{sampling.time}; finishing is not counted" if self.finishing.changes_picture else sampling.time
        return Description(details, sampling.memory, time)

    def download_notices(self) -> list[str]:
        """What the model and the finishing would download."""
        for_model = recall((self.model.identity, self.model.loras), self.model.download_notice)
        return [notice for notice in (for_model, self.finishing.download_notice()) if notice]

    def planned(self) -> Result:
        """The result of a dry run: the plan in words, and the notices, including those about any download."""
        notices = [*self.notices, *self.download_notices()]
        plan = self.description().text()
        return Result("planned", self.job, attention=self.plan.attention, notices=notices, plan=plan)

    def record_extras(self) -> dict[str, object]:
        """What a video's record holds beside the job."""
        extras: dict[str, object] = {"notice": self.model.definition.notice, "mark": self.mark, "weights": self.weights}
        if self.finishing.methods:
            extras["finishing"] = self.finishing.methods
        if cuts := self.storyboard.cuts:
            extras["cuts"] = [cut / self.job.fps for cut in sorted(cuts)]  # in seconds, so that `finish` blends none
        return extras

    def done(self, output: Path, attention: str, facts: Sequence["Facts"], monitor: Monitor) -> Result:
        """The result of a job that is done. `facts` are those of the shots that were rendered, and not reused."""
        from reelwright.finishing.stage import peak_vram  # PyAV and NumPy would slow a dry run

        plans = [fact.plan for fact in facts] if len(facts) == len(self.plans) else self.plans
        measurements = read_measurements()  # so that the plan's estimate counts this job's time
        ran = self.with_plans([replace(plan, measurements=measurements) for plan in plans])
        densities = [fact.density for fact in facts if fact.density is not None]
        peaks = [*(fact.peak_vram for fact in facts), peak_vram(self.finishing)]
        return Result(
            "done",
            self.job,
            output=output,
            attention=attention,
            notices=monitor.notices,
            seconds=monitor.seconds,
            peak_vram=max(filter(None, peaks), default=None),
            plan=ran.description().text(),
            density=sum(densities) / len(densities) if densities else None,
            skipped_steps=[step for fact in facts for step in fact.skipped_steps],
        )
