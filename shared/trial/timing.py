"""Timing work on the card, and finding a kernel's fastest launch shape."""

from collections.abc import Callable, Iterable, Mapping
from statistics import median
from time import perf_counter
from typing import TypeVar

from torch import Tensor

from shared.trial.verdicts import MARGIN

Key = TypeVar("Key")
Work = Callable[[], Tensor]
Wait = Callable[[], object]  # returns once no other trial uses the card

TIMED_SECONDS = 0.3  # for each piece of work


def no_wait() -> None:
    """The `Wait` of a trial that has the card to itself."""


def median_milliseconds(work: Work) -> float:
    return race({"alone": work}, rounds=1)["alone"]


def race(candidates: Mapping[Key, Work], rounds: int = 3) -> dict[Key, float]:
    """Each candidate's median time in milliseconds, over at least `rounds` runs.

    They take turns, because a card slows down as it warms up.
    """
    times: dict[Key, list[float]] = {key: [] for key in candidates}
    end = perf_counter() + TIMED_SECONDS * len(candidates)
    while candidates and (rounds > 0 or perf_counter() < end):
        rounds -= 1
        for key, work in candidates.items():
            start = perf_counter()
            out = work()
            out[(0,) * out.ndim].item()  # waits for the device
            times[key].append(perf_counter() - start)
            del out
    return {key: 1000 * median(seconds) for key, seconds in times.items()}


def compile_each(
    keys: Iterable[Key],
    build: Callable[[Key], Work],
    deadline: float = float("inf"),
    on_fault: Callable[[Key, Exception], None] = lambda key, error: None,
) -> dict[Key, Work]:
    """Calls `build` on each key, and returns the function to time for each key that succeeds.

    `build` compiles a kernel and checks its result. Its errors go to `on_fault`, except for running out of memory.
    Compiling takes seconds, so no build starts after `deadline`, a time on the clock of `perf_counter`.
    """
    built = {}
    for key in keys:
        if perf_counter() > deadline:
            break
        try:
            built[key] = build(key)
        except Exception as error:  # too little shared memory, a compiler's fault or a wrong result: skip it
            if "out of memory" in str(error):
                raise
            on_fault(key, error)
    return built


def winner(times: Mapping[Key, float], default: Key) -> Key:
    """The fastest key, if it clearly beats the default."""
    fastest = min(times, key=lambda key: times[key])
    return fastest if MARGIN * times[fastest] <= times[default] else default
