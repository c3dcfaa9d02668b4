"""Runs diffusers' own Wan pipeline with Reelwright's attention: python examples/in_diffusers.py [FOLDER]

FOLDER is a text-to-video model in Diffusers' layout. The default is the demo model, which needs no download.
"""

import sys
from importlib.resources import files

import torch
from diffusers import WanPipeline

from reelwright.attention import use_in_diffusers

folder = sys.argv[1] if len(sys.argv) > 1 else str(files("defaults") / "demo")
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
pipe = WanPipeline.from_pretrained(folder, dtype=dtype).to(device)

for transformer in (pipe.transformer, pipe.transformer_2):  # only Wan 2.2's A14B models have the second
    if transformer is not None:
        use_in_diffusers(transformer, mode="auto")

made = pipe("a red circle moving left", height=128, width=128, num_frames=5, num_inference_steps=4, output_type="pil")
frames = made.frames[0]
frames[0].save("in_diffusers.gif", save_all=True, append_images=frames[1:], duration=1000 // 16, loop=0)
print(f"Saved {len(frames)} frames as in_diffusers.gif")
