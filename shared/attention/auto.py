"""Which mode `auto` is, and the launch shape of `int8`, from the trials."""

from shared.attention.modes import SPARSE, modes
from shared.kernels.target import AttentionShape
from shared.trial.verdicts import ATTENTION_SHAPES, MARGIN, Trials


def candidates(trials: Trials, exact: bool) -> list[str]:
    """The modes worth a trial: none where sdpa is the only choice."""
    if not trials.device.startswith("cuda"):
        return []
    dense = [name for name, mode in modes().items() if name not in SPARSE and mode.bits >= _fewest_bits(exact)]
    names = [name for name in dense if not trials.obstacle(name)]
    return names if len(names) > 1 else []


def fastest(trials: Trials, exact: bool) -> str:
    """Until it has been measured, the favourite is taken to pass and to win."""
    verdicts = {name: trials.verdict(name) for name in candidates(trials, exact)}
    favourite = "int8" if "int8" in verdicts and not trials.fault("int8") else "sdpa"
    times = {
        name: verdict.milliseconds
        for name, verdict in verdicts.items()
        if verdict and verdict.milliseconds and verdict.bits >= _fewest_bits(exact)
    }
    if not times or not verdicts[favourite]:
        return favourite
    if "int8" in times and (tuned := trials.timings(ATTENTION_SHAPES).get("int8")):
        times["int8"] = min(times["int8"], tuned.milliseconds)
    best = min(times, key=times.__getitem__)
    return favourite if favourite in times and times[favourite] < MARGIN * times[best] else best


def fastest_shape(trials: Trials) -> AttentionShape | None:
    """The launch shape of `int8`. None stands for the default."""
    tuned = trials.timings(ATTENTION_SHAPES).get("int8")
    return AttentionShape(*tuned.shape) if tuned and tuned.shape else None


def _fewest_bits(exact: bool) -> int:
    """4 bits change a video visibly, so they run only when asked for by name."""
    return 16 if exact else 8
