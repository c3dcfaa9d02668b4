"""Checks work in a CUDA graph. A kernel that is right when launched directly may still fail or hang there."""

from collections.abc import Callable

import torch
from torch import Tensor

from shared.memory.graphs import Graphs
from shared.trial.judging import checked_error

Results = Callable[[], dict[str, Tensor]]  # by case; it must draw no random numbers and change none of its inputs

LIMIT = 0.01  # a replay runs the same kernels, but some sum in no fixed order


def check_recorded(work: Results) -> None:
    """Captures `work` in a CUDA graph, and raises unless a replay gives the same results as an eager run."""
    launched = work()
    recorded = {}
    graphs = Graphs()

    def call() -> None:
        recorded.update(work())

    graphs.run("trial", 0, call)  # records
    for result in recorded.values():
        result.fill_(torch.nan)  # so that a replay that writes nothing fails
    graphs.run("trial", 0, call)  # replays
    for case, expected in launched.items():
        checked_error(recorded[case], expected, LIMIT, f"{case} in a CUDA graph")
