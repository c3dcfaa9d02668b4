"""The demo's transformer: its shape and its flow-matching loss."""

from collections.abc import Callable

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

from tools.demo.fit import mixed_precision
from tools.demo.recipe import Recipe
from tools.demo.text import TEXT_WIDTH
from tools.demo.vocabulary import PROMPTS

EMPTY_PROMPT = len(PROMPTS)  # its place in a table of embedded prompts


def build_transformer() -> WanTransformer3DModel:
    return WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=128, text_dim=TEXT_WIDTH, ffn_dim=512, num_layers=4
    )


def predict_velocity(transformer: WanTransformer3DModel, latents: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
    """Runs the transformer. `timesteps` has one value per latent frame, [B, F], on the 0 to 1000 scale."""
    tokens_per_frame = (latents.shape[3] // 2) * (latents.shape[4] // 2)
    per_token = timesteps[:, :, None].expand(-1, -1, tokens_per_frame).flatten(1)
    return transformer(latents, per_token, text, return_dict=False)[0].float()


def flow_loss(
    transformer: WanTransformer3DModel, text_latents: Tensor, image_latents: Tensor, prompts: Tensor, recipe: Recipe
) -> Callable[[], Tensor]:
    """A function that draws a random batch and returns its flow-matching loss.

    Samples from `image_latents` keep a clean first frame at t = 0, which is left out of the loss.
    """
    device, batch = prompts.device, recipe.text_batch + recipe.image_batch
    noised = torch.ones(batch, 1, text_latents.shape[2], 1, 1, device=device)
    noised[recipe.text_batch :, :, 0] = 0

    def batch_loss() -> Tensor:
        text_picks = torch.randint(len(text_latents), (recipe.text_batch,), device=device)
        image_picks = torch.randint(len(image_latents), (recipe.image_batch,), device=device)
        clean = torch.cat([text_latents[text_picks], image_latents[image_picks]])
        scenes = torch.cat([text_picks, image_picks]) % len(PROMPTS)
        scenes = scenes.masked_fill(torch.rand(batch, device=device) < recipe.empty_prompt_share, EMPTY_PROMPT)

        uniform = torch.rand(batch, 1, 1, 1, 1, device=device)
        sigma = noised * recipe.shift * uniform / (1 + (recipe.shift - 1) * uniform)
        velocity = torch.randn_like(clean) - clean
        with mixed_precision(device):
            predicted = predict_velocity(
                transformer, clean + sigma * velocity, 1000 * sigma.flatten(1), prompts[scenes]
            )
        return ((predicted - velocity).square() * noised).mean() / noised.mean()

    return batch_loss
