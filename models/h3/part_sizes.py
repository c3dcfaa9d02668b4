"""The device memory that H3's text encoder, its VAEs and veda take at their peaks, from shapes alone. Needs no torch.

The sums follow `text.py`, `vae.py`, `vae_audio.py` and `sparse.py`. A missing part counts as the published one.
"""

from collections.abc import Callable
from math import ceil, prod
from pathlib import Path
from typing import TypeVar

from models.family import Files
from models.h3.config import STRIDE, TransformerConfig
from models.h3.text_config import MERGE, TextConfig, read_text_config
from models.h3.vae_config import (
    REGISTERS,
    TIME_STRIDE,
    AudioVaeConfig,
    VideoVaeConfig,
    read_audio_config,
    read_video_config,
)
from models.h3.veda_files import HEADS_AT_ONCE, TilePlan, nearest_plan, read_plans
from models.h3.veda_files import PART as PREDICTOR
from shared.attention.sparse.sparsity import TILE as VEDA_TILE
from shared.attention.sparse.sparsity import Grid, tiled_slots
from shared.errors import UserError
from shared.memory.plan import MIB
from shared.weights.header import Shapes

T = TypeVar("T")

TILE = 256  # pixels along each side
TILE_OVERLAP = 64  # at least
WINDOW = 7  # latent frames that are decoded together

_FP32 = 4  # bytes
_DEQUANTISING = 128 * MIB  # the temporaries of unpacking a piece of a matrix
_LONGEST_SOUND = 640  # latents: 16 s
_SOUND_COPIES = 16  # of a level's activations, counting those that are upsampled twice
_ENCODER_COPIES = 10  # of a tile's activations. A convolution pads one frame to three


def text_encoder_bytes(files: Files, config: TransformerConfig, text_bytes: int, rows: int) -> int:
    """One matrix, as stored and as used, and the activations of that many tokens."""
    text = _read(read_text_config, files["text_encoder"], TextConfig(width=config.text_dim))
    matrix = text.width * max(text.ffn_width, text.heads * text.head_width)
    weights = matrix * (2 + 2 * text_bytes) + min(_DEQUANTISING, 32 * matrix)  # a smoothed matrix is scaled in a copy
    language = 3 * text.ffn_width + 8 * text.width + 4 * text.heads * text.head_width
    vision = MERGE**2 * (2 * text.vision_ffn_width + 16 * text.vision_width)
    mask = rows**2 * (1 + text_bytes)
    return weights + rows * max(language, vision) * text_bytes + mask


def vae_peak_bytes(
    files: Files, config: TransformerConfig, height: int, width: int, vae_bytes: int, strips: int, encodes: bool
) -> int:
    """The largest of encoding, decoding and the sound. Previews need the encoder even without keyframes."""
    video = _read(read_video_config, files["vae"], VideoVaeConfig(channels=config.video_channels))
    audio = _read(read_audio_config, files["audio_vae"], AudioVaeConfig(channels=config.audio_channels))
    pictures = 3 * _FP32 * height * width if encodes else 0
    encoding = _FP32 * (_values(video.encoder_shapes()) + _ENCODER_COPIES * video.widths[0] * TILE**2) + pictures
    # From its second level on, the audio decoder has 25 / 4 values for each latent and channel of its first.
    sound = _FP32 * (_values(audio.shapes()) + _SOUND_COPIES * _LONGEST_SOUND * audio.dim * 25 // 4)
    return max(encoding, sound, _decoding_bytes(video, height, width, vae_bytes, strips))


def predictor_bytes(files: Files, config: TransformerConfig) -> int:
    """Veda's predictor, which stays on the device while a clip is denoised."""
    path = files.get(PREDICTOR)
    in_fp8 = config.layers * 2 * config.heads * 3 * config.head_width**2
    return path.stat().st_size if path and path.is_file() else in_fp8


def veda_working_bytes(files: Files, config: TransformerConfig, grid: Grid, rows: int, compute_bytes: int) -> int:
    """What veda takes in a block besides K and V: all of Q, and one group of heads in the order of its tiles."""
    path = files.get(PREDICTOR)
    plans: tuple[TilePlan, ...] = _read(lambda file: read_plans(file)[1], path, ()) if path else ()
    shapes = {tile for layer in nearest_plan(plans, grid).tiles for tile in layer} if plans else set()
    padded = max((tiled_slots(grid, tile) for tile in shapes), default=prod(grid) * 3 // 2)
    slots = rows - prod(grid) + padded + VEDA_TILE
    heads = min(config.heads, HEADS_AT_ONCE)
    # At most two 16-bit copies, three 8-bit ones, and the statistics of the tiles.
    copies = slots * heads * config.head_width * (2 * compute_bytes + 4)
    choice = 6 * heads * (2 * slots // VEDA_TILE) ** 2
    matrices = 4 * _FP32 * config.heads * 3 * config.head_width**2
    return rows * config.attention_dim * compute_bytes + copies + choice + matrices


def tiles_at_once(tiles: int, strips: int) -> int:
    """The tiles in a batch. With one strip the blocks stay on the device, so a batch would gain nothing."""
    return 1 if strips == 1 else ceil(tiles / (strips - 1))


def _decoding_bytes(video: VideoVaeConfig, height: int, width: int, vae_bytes: int, strips: int) -> int:
    tiles = _tiles_along(height) * _tiles_along(width)
    tile_pixels = min(height, TILE) * min(width, TILE)
    tokens = WINDOW * tile_pixels // STRIDE**2 + REGISTERS + 1
    pixel_bytes = WINDOW * TIME_STRIDE * 3 * vae_bytes  # of one pixel, through a window's frames

    block = _values(video.block_shapes()) * vae_bytes
    head = 3 * TIME_STRIDE * STRIDE**2 * video.dim * vae_bytes
    weights = head + block * (video.layers if strips == 1 else 1)
    loading = 2 * video.dim * video.ffn_dim * (_FP32 + vae_bytes)
    in_a_block = tokens * (4 * video.ffn_dim * vae_bytes + 6 * video.dim * _FP32)
    batch = tiles_at_once(tiles, strips) * (tokens * video.dim * 2 * _FP32 + tile_pixels * pixel_bytes)
    # The rows of blended tiles, and the frames that they are joined into.
    stitching = (2 * height + 3 * min(height, TILE)) * width * pixel_bytes
    lasting = tiles * tile_pixels * pixel_bytes + height * width * pixel_bytes // 4  # the tiles, and the fading frames
    return weights + lasting + max(batch + max(loading, in_a_block), stitching)


def _tiles_along(pixels: int) -> int:
    return max(ceil((pixels - TILE_OVERLAP) / (TILE - TILE_OVERLAP)), 1)


def _values(shapes: Shapes) -> int:
    return sum(map(prod, shapes.values()))


def _read(read: Callable[[Path], T], path: Path, published: T) -> T:
    try:
        return read(path)
    except UserError:  # it is not there, or not whole yet. The job's own checks report a damaged one
        return published
