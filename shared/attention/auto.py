"""Which mode `auto` is, from the trials."""

from shared.attention.modes import SPARSE, modes
from shared.trial.verdicts import Trials

MARGIN = 1.05  # a rival must be this much faster than the favourite, so that noise does not flip the choice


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
    best = min(times, key=times.__getitem__)
    return favourite if favourite in times and times[favourite] < MARGIN * times[best] else best


def _fewest_bits(exact: bool) -> int:
    """4 bits change a video visibly, so they run only when asked for by name."""
    return 16 if exact else 8
