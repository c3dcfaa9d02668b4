"""Imports the sampler, the guidance and the boundary between experts.

WanGP splits the steps into up to three phases, each with its own guidance. A job has one guidance for each
expert, which is a list of every step's if it changes while that expert runs.
"""

import reprlib
from dataclasses import dataclass
from typing import Any

from reelwright.wangp.options import WangpOptions
from reelwright.wangp.report import ImportReport
from shared.errors import UserError
from shared.sampling.levels import noise_levels

# WanGP's solvers, and our sampler for each.
_SAMPLERS = {"": "unipc", "unipc": "unipc", "euler": "euler-full", "dpm++": "dpm++", "lcm": "euler", "causvid": "euler"}
_CAUSVID_TIMESTEPS = (1000, 934, 862, 756, 603, 410, 250, 140, 74)
_MOST_STEPS = {"lcm": 8, "causvid": len(_CAUSVID_TIMESTEPS)}
_GUIDANCE_KEYS = ("guidance_scale", "guidance2_scale", "guidance3_scale")


@dataclass(frozen=True)
class Phases:
    """How WanGP would split a task's steps into phases."""

    count: int
    of_step: list[int]  # each step's phase, from 0
    first_low: int | None  # the phase in which the low-noise expert takes over; None on a model with one expert

    @property
    def high_steps(self) -> int:
        """The number of steps that the high-noise expert runs, or all of them on a model with one expert."""
        return sum(self.first_low is None or phase < self.first_low for phase in self.of_step)


def timesteps(solver: str, steps: int, shift: float) -> list[float]:
    """The timesteps at which one of WanGP's solvers calls the model."""
    if solver == "causvid":
        return list(_CAUSVID_TIMESTEPS[:steps])
    return list(noise_levels("euler" if solver == "dpm++" else _SAMPLERS[solver], steps, shift).timesteps)


def read_phases(options: WangpOptions, experts: int) -> Phases:
    """Works out each step's phase from the task's thresholds."""
    solver = options.sample_solver
    if solver not in _SAMPLERS:
        raise UserError(
            f"sample_solver {reprlib.repr(solver)} is unknown. Choose from: {', '.join(filter(None, _SAMPLERS))}."
        )
    count = max(options.guidance_phases, 1)
    thresholds = (options.switch_threshold, options.switch_threshold2)[: count - 1]
    if count == 3 and thresholds[1] > thresholds[0]:
        raise UserError("switch_threshold2 is above switch_threshold. Phase 3 must begin after phase 2.")
    steps = min(options.num_inference_steps, _MOST_STEPS.get(solver, options.num_inference_steps))
    times = timesteps(solver, steps, options.flow_shift)
    # A step's phase is the number of thresholds that its timestep has reached.
    of_step = [sum(time <= threshold for threshold in thresholds) for time in times]
    if experts == 1:
        return Phases(count, of_step, first_low=None)
    return Phases(count, of_step, first_low=options.model_switch_phase if count == 3 else 1)


def sampling_keys(options: WangpOptions, phases: Phases, report: ImportReport) -> dict[str, Any]:
    """The job keys for the sampler, steps, shift, guidance and boundary."""
    solver = options.sample_solver
    steps = len(phases.of_step)
    keys: dict[str, Any] = {"sampler": _SAMPLERS[solver], "steps": steps, "shift": options.flow_shift}
    report.applied("num_inference_steps", "sample_solver", "flow_shift")
    if solver in _MOST_STEPS:
        report.changed("sample_solver", f"{solver} became euler, on euler's noise levels, with {steps} steps.")
    # An expert that runs no step takes the guidance of the phase in which it would have started.
    high_phases = phases.of_step[: phases.high_steps] or [0]
    keys["guidance"] = _guidance(options, phases, high_phases, report)
    if phases.first_low is not None:
        low_phases = phases.of_step[phases.high_steps :] or [min(phases.first_low, phases.count - 1)]
        keys["guidance_low"] = _guidance(options, phases, low_phases, report)
        keys["boundary"] = _boundary(options, phases, report)
    if phases.count > 1:
        report.applied("guidance_phases")
    return keys


def _guidance(options: WangpOptions, phases: Phases, own: list[int], report: ImportReport) -> float | list[float]:
    """The guidance of the expert that runs the phases `own`: a number, or else a list that covers all the steps."""
    by_phase: list[float] = [getattr(options, key) for key in _GUIDANCE_KEYS]
    report.applied(*(_GUIDANCE_KEYS[phase] for phase in dict.fromkeys(own)))
    if len({by_phase[phase] for phase in own}) == 1:
        return by_phase[own[0]]
    return [by_phase[phase] for phase in phases.of_step]


def _boundary(options: WangpOptions, phases: Phases, report: ImportReport) -> float:
    """A boundary at which our experts switch on the same step as WanGP's.

    WanGP's threshold cannot always be copied. Its noise levels can differ from ours, and it gives a timestep that
    equals the threshold to the low-noise expert.
    """
    if phases.count == 1:
        return 0
    key = "switch_threshold2" if phases.first_low == 2 else "switch_threshold"
    threshold = getattr(options, key)
    high = phases.high_steps
    ours = noise_levels(_SAMPLERS[options.sample_solver], len(phases.of_step), options.flow_shift).timesteps
    if high == 0 and ours[0] > 999:
        report.changed(key, "the first step is always the high-noise expert's with this sampler.")
        return 1000
    # The boundary must lie between our timesteps on the two sides of the switch.
    last_high = ours[high - 1] if high else 1000
    first_low = ours[high] if high < len(ours) else -1
    if first_low < threshold <= last_high:
        report.applied(key)
        return float(threshold)
    boundary = max(round((first_low + last_high) / 2, 1), 0)
    report.changed(key, f"{threshold:g} became boundary {boundary:g}, so that the experts still change at step {high}.")
    return boundary
