"""How much to train. The toy recipe has the same architecture, and only proves that the script runs."""

from dataclasses import dataclass

from tools.demo.clips import FRAMES, SIZE
from tools.demo.vocabulary import PROMPTS


@dataclass(frozen=True)
class Recipe:
    size: int = SIZE
    frames: int = FRAMES

    vae_seconds: float = 130
    vae_rate: float = 1.5e-3
    vae_batch: int = 12
    vae_size: int = 64
    vae_frames: int = 21  # on shorter clips the VAE never meets its steady state, and late frames change colour

    transformer_seconds: float = 145
    transformer_rate: float = 1e-3
    text_batch: int = 66
    image_batch: int = 30  # samples with a clean first latent frame
    text_clips: int = 4800
    image_clips: int = 2400
    empty_prompt_share: float = 0.1
    shift: float = 5.0

    inference_batch: int = 48
    scored_prompts: int = len(PROMPTS)
    sampling_steps: int = 20
    guidance: float = 3.0


TOY = Recipe(
    size=32,
    frames=5,
    vae_seconds=1,
    vae_batch=1,
    vae_size=16,
    vae_frames=9,
    transformer_seconds=1,
    text_batch=1,
    image_batch=1,
    text_clips=4,
    image_clips=2,
    inference_batch=2,
    scored_prompts=2,
    sampling_steps=3,
)
