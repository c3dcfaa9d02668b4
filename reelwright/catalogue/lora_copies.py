"""Finds a hub LoRA among the user's files, where it has another publisher's name or its folder's."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from reelwright.catalogue.published_names import plain_name
from reelwright.job.lora import Lora
from shared.weights.containers import is_whole

# Comfy-Org's names for the Lightning LoRAs, by repo and path. Other 4-step LoRAs have other weights.
_COMFY_NAMES = {
    ("lightx2v/Wan2.2-Lightning", f"{folder}/{expert}_noise_model.safetensors"): f"{name}_{expert}_noise"
    for folder, name in {
        "Wan2.2-I2V-A14B-4steps-lora-rank64-Seko-V1": "wan2.2_i2v_lightx2v_4steps_lora_v1",
        "Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1": "wan2.2_t2v_lightx2v_4steps_lora_v1.1",
    }.items()
    for expert in ("high", "low")
}
# SVI 2 Pro's LoRAs: WanGP keeps them under their bare names, and Kijai publishes them in fp16.
_SVI_NAMES = {
    ("vita-video-gen/svi-model", f"version-2.0/SVI_Wan2.2-I2V-A14B_{expert}_noise_lora_v2.0_pro.safetensors"): (
        f"SVI_Wan2.2-I2V-A14B_{expert}_noise_lora_v2.0_pro",
        f"SVI_v2_PRO_Wan2.2-I2V-A14B_{expert}_lora_rank_128_fp16",
    )
    for expert in ("high", "low")
}


def renamed_copy(lora: Lora, owned: Iterable[Path]) -> Path | None:
    """The first whole file among `owned` that is this hub LoRA under another name."""
    names = other_names(lora)
    return next((file for file in owned if plain_name(file.stem) in names and is_whole(file)), None)


def other_names(lora: Lora) -> set[str]:
    """The names that a copy of a hub LoRA may have, each as `plain_name` gives it."""
    # Users join a repo's folder to a generic name such as high_noise_model, so as to keep several in one folder.
    names = [str(PurePosixPath(lora.path).with_suffix(""))]
    if comfy_name := _COMFY_NAMES.get((lora.repo or "", lora.path)):
        names.append(comfy_name)
    names += _SVI_NAMES.get((lora.repo or "", lora.path), ())
    return set(map(plain_name, names))
