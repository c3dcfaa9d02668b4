"""What the `bench` command asks of a model family: blocks to time, and a way to look at each block's work."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from models.family import Files
from models.runtime import MediaEncoders, Sampling, WindowInputs
from shared.attention.sparse.sparsity import Grid
from shared.execution import Execution
from shared.weights.precision import Precision

State = Any  # one sample on its way through the blocks, in the family's own form
Block = Callable[[State, Execution], None]  # updates the state in place


class NoisedWindow(Protocol):
    """A window's encoded inputs, from which the transformer's input at any step can be made."""

    def predict(self, model: Any, steps: Sequence[int], execution: Execution) -> None:
        """Runs one pass, with one sample for each of the steps. Each block is called on all samples, in that order.

        `model` comes from `StreamedModel.with_blocks`. Its blocks may be any functions of the type `Block`.
        """


class Bench(Hashable, Protocol):
    """The benchmark's access to one model's blocks. Instances for the same model are equal, to serve as cache keys."""

    def block_names(self) -> Sequence[str]:
        """The names of the blocks, in the order in which they run."""

    def random_block(self, precision: Precision, device: torch.device) -> Block:
        """A block with random weights, which are the same at every call."""

    def random_state(self, grid: Grid, dtype: torch.dtype, device: torch.device) -> State:
        """A random input for that block, which is the same at every call."""

    def streams(self, state: State) -> list[Tensor]:
        """The tensors [tokens, width] that blocks update, the main residual stream first."""

    def copy(self, state: State) -> State:
        """A state with its own copy of those tensors."""

    def noised_window(
        self, files: Files, inputs: WindowInputs, text: Tensor, sampling: Sampling, encoders: MediaEncoders
    ) -> NoisedWindow:
        """Encodes a window's inputs. Its source video is what gets noised; without one, the input is noise alone."""
