"""How many latents a clip has. Imports no torch."""

from itertools import accumulate, cycle, islice

from models.h3.config import PATCH, STRIDE
from shared.attention.sparse.sparsity import Grid

FPS = 24
FRAME_SPANS = 1, 4, 4, 4, 4  # the frames that latent frames stand for, repeating
FRAME_STEP = sum(FRAME_SPANS)
TRAINED_FRAMES = range(124, 363, FRAME_STEP)  # 5 to 15 seconds
AUDIO_RATE = 40  # latents a second. Positions in time are counted in these too
SPEAKERS = 2


def grid_of(frames: int, height: int, width: int) -> Grid:
    """A clip's tokens along frames, rows and columns. 17n + 5 frames make 5n + 2 latent frames."""
    latent_frames = (frames - 5) // FRAME_STEP * len(FRAME_SPANS) + 2
    return latent_frames, height // (STRIDE * PATCH), width // (STRIDE * PATCH)


def frames_of(latent_frames: int) -> int:
    """The frames that so many latent frames stand for."""
    return sum(islice(cycle(FRAME_SPANS), latent_frames))


def first_frames(latent_frames: int) -> list[int]:
    """For each latent frame, the first of the frames that it stands for."""
    return list(accumulate(islice(cycle(FRAME_SPANS), latent_frames - 1), initial=0))


def audio_latents(frames: int) -> int:
    """The length of each speaker's latents."""
    return round(frames * AUDIO_RATE / FPS)
