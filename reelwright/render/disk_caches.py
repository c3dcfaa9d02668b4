"""The caches of tensors on disk. Raise a cache's version whenever the contents of its entries change."""

from shared.folders import data_folder
from shared.memory.disk_cache import DiskCache
from shared.memory.plan import GIB


def block_cache() -> DiskCache:
    """Transformer blocks, converted to a job's precision."""
    return DiskCache(data_folder() / "cache" / "blocks", version=2, cap=40 * GIB, mapped=True)


def prompt_cache() -> DiskCache:
    """Encoded prompts."""
    return DiskCache(data_folder() / "cache" / "prompts", version=1, cap=GIB // 4)


def latent_cache() -> DiskCache:
    """Latents and solver states of unfinished jobs, to resume from."""
    return DiskCache(data_folder() / "cache" / "latents", version=2, cap=2 * GIB)


def preview_cache() -> DiskCache:
    """Each VAE's colour map for previews."""
    return DiskCache(data_folder() / "cache" / "previews", version=1, cap=GIB // 1024)
