"""Looks up a machine's trial results: which kernels work on its GPUs, and how fast they are."""

from dataclasses import dataclass

from reelwright.plan.machine import Machine
from shared.measurements import Measurements, Timing, Verdict, fresh_installation, read_measurements
from shared.trial.verdicts import Trials


def trials_of(machine: Machine, measurements: Measurements) -> Trials:
    """The machine's trials in a snapshot of the measurements."""
    if machine.described:
        measurements = fresh_installation()
    if machine.ranks:
        of_each_rank = tuple(trials_of(rank, measurements) for rank in machine.ranks)
        return _CommonTrials(machine.device, machine.name, machine.capability, measurements, of_each_rank)
    return Trials(machine.device, machine.name, machine.capability, measurements)


def read_trials(machine: Machine) -> Trials:
    """The machine's trial results, read afresh from the measurements file."""
    return trials_of(machine, read_measurements())


@dataclass(frozen=True)
class _CommonTrials(Trials):
    """The trials of several cards that run one plan. The worst result counts."""

    of_each_rank: tuple[Trials, ...]

    def obstacle(self, subject: str) -> str | None:
        for trials in self.of_each_rank:
            if obstacle := trials.obstacle(subject):
                return obstacle
        return None

    def verdict(self, subject: str) -> Verdict | None:
        """A fault on any card, or else the slowest card's verdict once all are measured."""
        verdicts = [trials.verdict(subject) for trials in self.of_each_rank]
        measured = [verdict for verdict in verdicts if verdict]
        if not measured:
            return None
        worst = max(measured, key=lambda verdict: (bool(verdict.fault), verdict.milliseconds or 0))
        return worst if worst.fault or len(measured) == len(verdicts) else None

    def timings(self, subject: str) -> dict[str, Timing]:
        """The slowest card's times. A launch shape counts only if it won on every card."""
        first, *others = (trials.timings(subject) for trials in self.of_each_rank)
        common = {}
        for name, timing in first.items():
            if all(name in other for other in others):
                on_each_card = [timing, *(other[name] for other in others)]
                same_shape = all(one.shape == timing.shape for one in on_each_card)
                slowest = max(one.milliseconds for one in on_each_card)
                common[name] = Timing(slowest, timing.shape if same_shape else None)
        return common
