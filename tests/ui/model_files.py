"""Weights for the tests of the Models tab: a tiny model on a stand-in hub, and a ComfyUI folder with real headers."""

import json

from reelwright.catalogue.definition import finetunes_folder
from tests.catalogue.published import publish
from tests.measures import manifest
from tools.hollow import write_hollow

ID = "wan2.1-t2v-1.3b"
TRANSFORMER = "split_files/diffusion_models/wan2.1_t2v_1.3B_fp16.safetensors"
FINETUNE = "harbour 港 &amp; v7.safetensors"
HIGH, LOW = (f"Wan2_2-I2V-A14B-{expert}_bf16.safetensors" for expert in ("HIGH", "LOW"))


def publish_tiny(hub, tiny_wan):
    """Puts a tiny model under `ID`, with defaults that a CPU runs at once."""
    publish(hub, ID, tiny_wan, "fp32")
    file = finetunes_folder() / f"{ID}.json"
    defaults = {"size": "32x32", "frames": 5, "steps": 2}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"defaults": defaults}))


def write_comfyui(folder):
    """Three checkpoints and a LoRA. The files are sparse."""
    checkpoints = {FINETUNE: "wan2.1-vace-1.3b", HIGH: "wan2.2-i2v-a14b", LOW: "wan2.2-i2v-a14b"}
    for name, model in checkpoints.items():
        write_hollow(folder / "models/diffusion_models" / name, manifest(f"{model}.original")["tensors"])
    layer = "diffusion_model.blocks.0.self_attn.q"
    pair = {f"{layer}.lora_A.weight": [2, 1536], f"{layer}.lora_B.weight": [1536, 2]}
    write_hollow(folder / "models/loras/wink.safetensors", pair)
    return folder
