"""Train the demo model and write it as a Diffusers Wan folder: python -m tools.demo.train OUT"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import load_file
from torch import Tensor

from tools.demo import folder
from tools.demo.clips import ClipPainter
from tools.demo.evaluate import report_samples, report_vae
from tools.demo.fit import fit
from tools.demo.recipe import TOY, Recipe
from tools.demo.text import build_text_encoder, build_tokenizer, embed
from tools.demo.transformer import build_transformer, flow_loss
from tools.demo.vae import build_vae, draw_latents, reconstruction_loss, record_statistics, statistics
from tools.demo.vocabulary import PROMPTS


def prepare_text(out: Path) -> Tensor:
    """Save the text parts, and return every prompt embedded, the empty one last."""
    tokenizer, encoder = build_tokenizer(), build_text_encoder()
    folder.save_text(tokenizer, encoder, out)
    return torch.stack([embed(tokenizer, encoder, prompt) for prompt in (*PROMPTS, "")])


def train_vae(out: Path, recipe: Recipe, device: torch.device, eager: bool) -> None:
    vae = build_vae().to(device)
    loss = reconstruction_loss(vae, ClipPainter(device, recipe.vae_size, recipe.vae_frames), recipe.vae_batch)
    torch.backends.cudnn.benchmark = True  # autotuning pays only here, where the same convolutions run for minutes
    fit(vae, loss, rate=recipe.vae_rate, seconds=recipe.vae_seconds, eager=eager)
    torch.backends.cudnn.benchmark = False
    folder.save_model(vae, out / "vae")


def load_vae(source: Path, device: torch.device) -> AutoencoderKLWan:
    # from_pretrained would write the source's path into the config.
    vae = build_vae()
    vae.load_state_dict(load_file(source / folder.WEIGHTS_NAME))
    return vae.to(device).eval()


def prepare_latents(vae: AutoencoderKLWan, painter: ClipPainter, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Normalised latents for text to video and for image to video. Their statistics go into the VAE's config."""
    text_latents = draw_latents(vae, painter, recipe.text_clips, "inside", recipe.inference_batch)
    image_latents = draw_latents(vae, painter, recipe.image_clips, "anywhere", recipe.inference_batch)
    record_statistics(vae, text_latents)
    mean, std = statistics(vae)
    return (text_latents - mean) / std, (image_latents - mean) / std


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train the demo model: about five minutes on an H100.")
    parser.add_argument("out", type=Path, help="the folder to write; a contact sheet goes to OUT.png")
    parser.add_argument("--toy", action="store_true", help="a few tiny steps, to try the script on a CPU")
    parser.add_argument("--eager", action="store_true", help="do not record the steps in CUDA graphs")
    parser.add_argument("--tar", action="store_true", help="also write the folder as OUT.tar")
    parser.add_argument("--vae", type=Path, metavar="FOLDER", help="reuse the vae/ folder of an earlier run")
    parser.add_argument("--vae-seconds", type=float, help=f"default {Recipe.vae_seconds}")
    parser.add_argument("--transformer-seconds", type=float, help=f"default {Recipe.transformer_seconds}")
    arguments = parser.parse_args(argv)
    if arguments.vae and not (arguments.vae / folder.WEIGHTS_NAME).is_file():
        parser.error(f"{arguments.vae} holds no {folder.WEIGHTS_NAME}. Name the vae/ folder of an earlier run.")
    if not arguments.toy and not torch.cuda.is_available():
        parser.error("training needs a CUDA device. Use --toy to try the script on a CPU.")
    return arguments


def main(argv: list[str] | None = None) -> None:
    began = time.monotonic()
    arguments = parse_arguments(argv)
    out = arguments.out.resolve()
    recipe = TOY if arguments.toy else Recipe()
    recipe = replace(
        recipe,
        vae_seconds=arguments.vae_seconds or recipe.vae_seconds,
        transformer_seconds=arguments.transformer_seconds or recipe.transformer_seconds,
    )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    painter = ClipPainter(device, recipe.size, recipe.frames)
    torch.manual_seed(0)

    prompts = prepare_text(out).to(device)
    folder.save_pipeline(out, recipe.shift)
    if not arguments.vae:
        train_vae(out, recipe, device, arguments.eager)
    vae = load_vae(arguments.vae or out / "vae", device)  # so the latents come from the weights as rounded for the file
    text_latents, image_latents = prepare_latents(vae, painter, recipe)
    folder.save_model(vae, out / "vae")
    report_vae(vae, painter, recipe)
    print(f"VAE and latents ready after {time.monotonic() - began:.0f} s", flush=True)

    transformer = build_transformer().to(device)
    loss = flow_loss(transformer, text_latents, image_latents, prompts, recipe)
    fit(transformer, loss, rate=recipe.transformer_rate, seconds=recipe.transformer_seconds, eager=arguments.eager)
    folder.save_model(transformer, out / "transformer")
    if arguments.tar:
        folder.pack(out, out.with_name(f"{out.name}.tar"))
    print(f"Wrote {out}: {folder.total_bytes(out):,} of at most {folder.MAX_BYTES:,} bytes", flush=True)

    report_samples(out, prompts, painter, recipe, sheet=out.with_name(f"{out.name}.png"))
    print(f"Done after {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
