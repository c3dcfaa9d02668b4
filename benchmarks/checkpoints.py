"""A Diffusers folder with real shapes and random values: python -m benchmarks.checkpoints 14b FOLDER"""

import argparse
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import WanTransformer3DModel

from tools import random_model

SIZES: dict[str, dict[str, Any]] = {
    "1.3b": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "14b": {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40},
}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}


def empty_transformer(size: str) -> Any:
    with init_empty_weights():
        return WanTransformer3DModel(**SIZES[size])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text-encoder", type=Path, help="another folder's text encoder to link to")
    arguments = parser.parse_args()
    folder = arguments.folder
    random_model.write_transformer(folder / "transformer", empty_transformer(arguments.size), torch.bfloat16, "cuda")
    if arguments.text_encoder:
        (folder / "text_encoder").symlink_to(arguments.text_encoder.absolute())
    else:
        random_model.write_text_encoder(folder / "text_encoder", torch.bfloat16, "cuda", **UMT5_XXL)
    random_model.write_tokenizer(folder / "tokenizer")
    random_model.write_vae(folder / "vae")
    random_model.write_index(folder)


if __name__ == "__main__":
    main()
