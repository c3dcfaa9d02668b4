"""Running a block eagerly, or replaying it as a CUDA graph to save the launches."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch.utils._pytree import tree_map_only

State = TypeVar("State", bound=tuple[Any, ...])


class Eager:
    """A lane is one of the samples that pass through the blocks side by side."""

    def hold(self, lane: int, state: State) -> State:
        return state

    def run(self, block: Hashable, lane: int, call: Callable[[], object]) -> None:
        call()


class Graphs(Eager):
    """One recording per block and lane. A streaming slot is one block, whichever weights it holds.

    A recording fixes the attention mode and chunk size, so an instance must not outlive those.
    """

    def __init__(self) -> None:
        self._held: dict[int, Any] = {}
        self._recordings: dict[tuple[Hashable, int], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def hold(self, lane: int, state: State) -> State:
        """Moves a tuple of tensors to the addresses that this lane's recordings read."""
        held: State | None = self._held.get(lane)
        if held is None or _signature(held) != _signature(state):
            self._recordings = {key: graph for key, graph in self._recordings.items() if key[1] != lane}
            if not self._recordings:
                self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
            self._held[lane] = copy = tree_map_only(torch.Tensor, torch.clone, state)
            return cast(State, copy)
        for old, new in zip(held, state, strict=True):
            if old is not None:
                old.copy_(new)
        return held

    def run(self, block: Hashable, lane: int, call: Callable[[], object]) -> None:
        if (block, lane) in self._recordings:
            self._recordings[block, lane].replay()
            return
        call()  # does the work, and compiles what recording cannot; recording itself computes nothing
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_recording_stream(torch.cuda.current_device())):
            # Thread-local, because the thread that stages weights goes on calling CUDA meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                call()
            finally:
                graph.capture_end()
        self._recordings[block, lane] = graph


@cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    """Always the same one, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def _signature(state: tuple[Any, ...]) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in state]
