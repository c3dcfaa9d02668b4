"""VDN's files: the weights of its branch for every block, and two LoRAs for the transformer. Needs no torch."""

from pathlib import Path

from models.h3.config import TransformerConfig
from models.h3.transformer_files import expected_time_path
from shared.errors import UserError
from shared.weights.containers import Header
from shared.weights.header import Shapes, differences, read_header

BRANCH = "vdn_branch"
ADAPTERS = "vdn_lora", "vdn_turbo"
PARTS = BRANCH, *ADAPTERS
STEPS = 8  # that the turbo LoRA was distilled for
TAPS = 5  # of each convolution, along each axis
HEADS_AT_ONCE = 8  # which bounds the temporaries of the linear branch

OUTPUT = "attn.linear_out.weight"
# Our name within a block for each of the file's tensors.
NAMES = {
    "to_out_linear.weight": OUTPUT,
    "softmax_gate.up.weight": "attn.vdn.softmax_gate",
    "softmax_gate.up.bias": "attn.vdn.softmax_gate_bias",
    "linear_attention.beta_proj.weight": "attn.vdn.beta",
    "linear_attention.alpha.down.weight": "attn.vdn.decay_down",
    "linear_attention.alpha.up.weight": "attn.vdn.decay_up",
    "linear_attention.alpha.A_log": "attn.vdn.decay_log_rate",
    "linear_attention.alpha.dt_bias": "attn.vdn.decay_bias",
    "linear_attention.output_gate.down.weight": "attn.vdn.gate_down",
    "linear_attention.output_gate.up.weight": "attn.vdn.gate_up",
    "linear_attention.output_gate.up.bias": "attn.vdn.gate_bias",
    "linear_attention.norm.weight": "attn.vdn.norm",
    **{f"linear_attention.short_conv.{x}_sp.weight": f"attn.vdn.{x}_in_space" for x in "kv"},
    **{f"linear_attention.short_conv.{x}_tm.weight": f"attn.vdn.{x}_in_time" for x in "kv"},
}


def branch_shapes(config: TransformerConfig) -> Shapes:
    """One block's tensors by our names, in the file's shapes."""
    wide, narrow = config.attention_dim, config.head_width
    small = {
        "softmax_gate": (config.heads, config.dim),
        "softmax_gate_bias": (config.heads,),
        "beta": (config.heads, config.dim),
        "decay_log_rate": (config.heads,),
        "norm": (narrow,),
    }
    for name in ("decay", "gate"):
        small |= {f"{name}_down": (narrow, config.dim), f"{name}_up": (wide, narrow), f"{name}_bias": (wide,)}
    for x in "kv":
        small |= {f"{x}_in_space": (wide, 1, TAPS, TAPS), f"{x}_in_time": (wide, 1, TAPS)}
    return {OUTPUT: (config.dim, wide)} | {f"attn.vdn.{name}": shape for name, shape in small.items()}


def joined_shapes(config: TransformerConfig) -> Shapes:
    """The same as a block holds them. A leading axis keeps a small matrix from being rounded to 8 bits."""
    shapes = branch_shapes(config).items()
    return {name: (1, *shape) if len(shape) == 2 and name != OUTPUT else shape for name, shape in shapes}


def stored_name(layer: int, name: str) -> str:
    """The full name of one of `NAMES` in the file."""
    return f"transformer_blocks.{layer}.attn.{name}"


def stored_shapes(config: TransformerConfig) -> Shapes:
    """Every tensor of the file."""
    shapes = branch_shapes(config)
    return {stored_name(layer, name): shapes[ours] for layer in range(config.layers) for name, ours in NAMES.items()}


def branch_width(header: Header) -> int | None:
    """The width of the transformer that a branch was made for, or None if the file is no branch."""
    entry = header.entries.get(stored_name(0, "to_out_linear.weight"))
    return entry.shape[0] if entry and entry.shape else None


def check_branch(path: Path, config: TransformerConfig) -> None:
    """Raises `UserError` unless the file is a whole branch for this transformer, with the released settings."""
    entries = read_header(path).entries
    if mismatches := differences({name: entry.shape for name, entry in entries.items()}, stored_shapes(config)):
        raise UserError(
            f'"{path}" is not VDN\'s linear branch for this transformer. Tensors: {mismatches}. '
            "Use OpenVDN's stage-dmd-step-250/linear_branch/model.safetensors."
        )
    if not {entry.type for entry in entries.values()} <= {"BF16", "F16", "F32"}:
        raise UserError(f'"{path}" is a quantised copy of VDN\'s linear branch. Use the one that OpenVDN publishes.')


def require_unpruned(transformer: Path) -> None:
    """Raises `UserError` if the turbo LoRA cannot change this transformer's modulation. The file may be yet to come."""
    # A plan is given a path inside any file that is still to be downloaded.
    time = expected_time_path(transformer if transformer.exists() else transformer.parent)
    if time and time.table_rows:
        raise UserError(
            'Attention "vdn" changes the full weights of the modulation, which this transformer lacks, as it is '
            "pruned. Use --model minimax-h3-full, or another file that is not pruned."
        )
