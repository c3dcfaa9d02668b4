"""Runs a block eagerly, or replays it as a CUDA graph to save the cost of launching its kernels.

A lane is one of the samples that go through the blocks together, such as CFG's conditional and unconditional pass.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch.utils._pytree import tree_map_only

State = TypeVar("State", bound=tuple[Any, ...])


class Eager:
    """Runs each block directly. It has the interface of `Graphs`, so that the model need not tell them apart."""

    def hold(self, lane: int, state: State) -> State:
        return state

    def run(self, block: Hashable, lane: int, call: Callable[[], object]) -> None:
        call()


class Graphs(Eager):
    """Captures one CUDA graph for each block and lane, and replays it from then on.

    A streaming slot counts as one block, whichever weights it holds. A graph fixes the attention mode and the chunk
    size, so a change of either needs a new instance.
    """

    def __init__(self) -> None:
        self._held: dict[int, Any] = {}  # each lane's input tensors, at fixed addresses
        self._graphs: dict[tuple[Hashable, int], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def hold(self, lane: int, state: State) -> State:
        """Copies a tuple of tensors to the fixed addresses that this lane's graphs read, and returns the copy.

        If the shapes or dtypes have changed, the lane's graphs are dropped, to be captured again.
        """
        held: State | None = self._held.get(lane)
        if held is None or _shapes_and_dtypes(held) != _shapes_and_dtypes(state):
            self._graphs = {key: graph for key, graph in self._graphs.items() if key[1] != lane}
            if not self._graphs:
                self._pool = torch.cuda.graph_pool_handle()  # a memory pool is freed with its last graph
            self._held[lane] = copy = tree_map_only(torch.Tensor, torch.clone, state)
            return cast(State, copy)
        for old, new in zip(held, state, strict=True):
            if old is not None:
                old.copy_(new)
        return held

    def run(self, block: Hashable, lane: int, call: Callable[[], object]) -> None:
        """Replays the graph of this block and lane. The first time, runs `call` and captures it."""
        if (block, lane) in self._graphs:
            self._graphs[block, lane].replay()
            return
        call()  # capturing neither computes nor compiles, so the first run is an ordinary one
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            # Thread-local, because the thread that stages weights goes on calling CUDA meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                call()
            finally:
                graph.capture_end()
        self._graphs[block, lane] = graph


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """The one stream for all captures on a GPU, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def _shapes_and_dtypes(state: tuple[Any, ...]) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in state]
