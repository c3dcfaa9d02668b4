"""From latents to tokens and back. A token is a patch of 2x2 latent pixels in one frame."""

from math import prod

import torch
from einops import rearrange
from torch import Tensor

from models.wan.config import PATCH
from shared.attention.sparse.sparsity import Grid
from shared.execution import Execution


def grid_of(latents: Tensor) -> Grid:
    """The frames, rows and columns of tokens in latents [B, C, F, H, W]."""
    return latents.shape[2], latents.shape[3] // PATCH, latents.shape[4] // PATCH


class Tokens:
    """The tokens that this process computes, in the order in which they run.

    A sparse attention method reorders tokens, and each of several GPUs takes a share. Otherwise they are all the
    tokens, frame by frame and row by row.
    """

    def __init__(self, grid: Grid, time_per_frame: bool, run: Execution, device: torch.device) -> None:
        self._grid = grid
        self._run = run
        order = run.sparse.order if run.sparse else None
        self.indices: Tensor | slice = run.portion.tokens if order is None else order[run.portion.tokens]
        self.groups: Tensor | None = None  # which timestep each token has, if there are several
        if time_per_frame:
            _, rows, columns = grid
            frame_of_token = torch.arange(prod(grid), device=device) // (rows * columns)
            self.groups = frame_of_token[self.indices]

    def patchify(self, latents: Tensor) -> Tensor:
        """One sample's latents [C, F, H, W] as a row for each of these tokens."""
        patches: Tensor = rearrange(latents, "c f (h ph) (w pw) -> (f h w) (c ph pw)", ph=PATCH, pw=PATCH)
        return patches[self.indices]

    def unpatchify(self, patches: Tensor) -> Tensor:
        """From the head's row for each of these tokens to the whole sample, [C, F, H, W]."""
        patches = self._run.portion.join_tokens(patches)
        places = self._run.sparse.places if self._run.sparse else None
        if places is not None:
            patches = patches[places]
        frames, rows, _ = self._grid
        return rearrange(patches, "(f h w) (ph pw c) -> c f (h ph) (w pw)", f=frames, h=rows, ph=PATCH, pw=PATCH)
