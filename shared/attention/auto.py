"""Picks the attention mode for `auto`, and the launch configuration of `int8`, from the trials' timings."""

from shared.attention.modes import SPARSE, modes
from shared.kernels.target import AttentionShape
from shared.trial.verdicts import ATTENTION_SHAPES, MARGIN, Trials


def candidates(trials: Trials, exact: bool) -> list[str]:
    """The dense modes worth a trial. There are none where sdpa is the only choice."""
    if not trials.device.startswith("cuda"):
        return []
    dense = [name for name, mode in modes().items() if name not in SPARSE and mode.bits >= _fewest_bits(exact)]
    names = [name for name in dense if not trials.obstacle(name)]
    return names if len(names) > 1 else []


def fastest(trials: Trials, exact: bool) -> str:
    """The mode that `auto` takes. Until it has been measured, the default is assumed to pass and to be fastest."""
    verdicts = {name: trials.verdict(name) for name in candidates(trials, exact)}
    default = "int8" if "int8" in verdicts and not trials.fault("int8") else "sdpa"
    times = {}
    for name, verdict in verdicts.items():
        if verdict and verdict.milliseconds and verdict.bits >= _fewest_bits(exact):
            times[name] = verdict.milliseconds
    if not times or not verdicts[default]:
        return default
    tuned = trials.timings(ATTENTION_SHAPES).get("int8")
    if tuned and "int8" in times:
        times["int8"] = min(times["int8"], tuned.milliseconds)
    best = min(times, key=lambda name: times[name])
    if default in times and times[default] < MARGIN * times[best]:
        return default
    return best


def fastest_shape(trials: Trials) -> AttentionShape | None:
    """The fastest measured launch configuration of `int8`, or None to use the default."""
    tuned = trials.timings(ATTENTION_SHAPES).get("int8")
    return AttentionShape(*tuned.shape) if tuned and tuned.shape else None


def _fewest_bits(exact: bool) -> int:
    """The lowest precision that `auto` may take. 4 bits change a video visibly, so they run only when named."""
    return 16 if exact else 8
