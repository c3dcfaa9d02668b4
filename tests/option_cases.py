"""A value to try for every job key, and the check that none of them is unused in silence.

A new key needs a line in `TRIED`, one in `plan/unused.py`, and a place in `work_of` in resolve/test_unused.py.
"""

import re
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from reelwright import UserError
from reelwright.job.options import beneath
from shared.media.video import write_mp4

# Each value differs from every model's default, and from the jobs that it is tried on.
TRIED = {
    "model": "demo",
    "model_low": "none",
    "preset": "look.json",
    "prompt": "a dog runs",
    "negative_prompt": "a dog",
    "size": "32x64",
    "frames": 5,
    "seconds": 0.3,
    "steps": 12,
    "guidance": 2.5,
    "shift": 2,
    "sampler": "euler-full",
    "seed": 8,
    "repeat": 2,
    "wildcards": True,
    "wildcard_folder": "words",
    "image": "other.png",
    "end_image": "other.png",
    "video": "other.mp4",
    "strength": 0.9,
    "continue_from": "other.mp4",
    "keep_source": True,
    "shots": [{"prompt": "a dog runs"}, {"cut": True}],
    "control_video": "other.mp4",
    "control": "grey",
    "control_mask": "other.png",
    "invert_mask": True,
    "grow_mask": 3,
    "control_scale": 0.5,
    "reference_images": ["other.png"],
    "remove_background": "all",
    "driving_video": "other.mp4",
    "driving_prompt": "a dog runs",
    "loras": [{"path": "style.safetensors", "expert": "high"}],
    "guidance_low": 2,
    "boundary": 999.5,
    "nag_scale": 5,
    "cfg_zero_star": True,
    "cfg_zero_steps": 1,
    "skip_layers": [0],
    "skip_span": [0, 0.3],
    "riflex": True,
    "window": 13,
    "overlap": 5,
    "window_prompts": ["a dog runs"],
    "svi": True,
    "colour_match": 0.5,
    "fps": 8,
    "attention": "sparge",
    "precision": "fp16",
    "quality": "turbo",
    "density": 0.7,
    "radial_decay": 2,
    "dense_steps": 1,
    "dense_layers": 0,
    "cache": "teacache",
    "cache_threshold": 5,
    "output_fps": 32,
    "interpolator": "ffmpeg",
    "output_size": "96x48",
    "upscaler": "lanczos",
    "audio": "none",
    "metadata": "none",
    "format": "png",
    "name": "boat",
}


def write_inputs(width):
    """Writes the files that the cases name into the current folder. The LoRA suits a transformer of this width."""
    random = np.random.default_rng(0)
    for name in ("first", "other"):
        frames = random.integers(0, 256, (25, 32, 64, 3), np.uint8)
        Image.fromarray(frames[0]).save(f"{name}.png")
        if not Path(f"{name}.mp4").exists():
            write_mp4(Path(f"{name}.mp4"), list(frames), (64, 32), 16, "")
    Path("look.json").write_text('{"nag_scale": 3}')
    halves = {"A": random.normal(size=(1, width)), "B": random.normal(size=(width, 1))}
    tensors = {f"blocks.0.self_attn.o.lora_{half}.weight": value.astype(np.float16) for half, value in halves.items()}
    save_file(tensors, "style.safetensors")


def needed_inputs(traits):
    """The images and videos without which a model does not run."""
    needed = {"image": traits.needs_first_frame, "end_image": traits.needs_last_frame}
    images = {key: "first.png" for key, is_needed in needed.items() if is_needed}
    return images | ({"image": "first.png", "driving_video": "first.mp4"} if "driving_video" in traits.inputs else {})


def keys_that_act(base, outcome, keys=TRIED):
    """Tries each key on the job `base`, and returns those that change it. `outcome` gives a job's work and notices.

    Fails for a key that changes nothing in silence, and for one that is said to have no effect but has.
    """
    before, _ = outcome(base)
    acting = set()
    for key in keys:
        value = TRIED[key]
        if base.get(key) == value:
            continue
        try:
            after, notices = outcome(beneath(base, {key: value}) | {key: value})
        except UserError:
            continue
        if after == before:
            named = re.compile(rf"^{key} |\b{key}\b.*no effect|--{key.replace('_', '-')}\b")
            assert any(map(named.search, notices)), f"{key} is unused in silence in {base}"
        else:
            acting.add(key)
            is_denied = any(notice.startswith(f"{key} has no effect") for notice in notices)
            assert not is_denied, f"{key} has an effect in {base}"
    return acting
