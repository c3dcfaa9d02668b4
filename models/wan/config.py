"""A Wan transformer's dimensions, and the tensors that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from models.wan.names import with_official_names
from models.wan.reshaped import with_true_shapes
from shared.attention.sparse.sparsity import Sparsity
from shared.errors import UserError
from shared.weights.header import Shapes, differences, read_config, read_shapes
from shared.weights.parts import PaddedShape

PATCH = 2  # latent pixels per token, along height and width
TEXT_ROWS = 512  # a prompt's tokens are padded to this many
HEAD_WIDTH = 128  # in every published model
_FIRST_ANIMATE = ("pose_patch_embedding.", "motion_encoder.", "face_encoder.", "face_adapter.")  # its own modules


@dataclass(frozen=True)
class TransformerConfig:
    """The dimensions of a Wan transformer. They determine the name and shape of every tensor."""

    dim: int
    ffn_dim: int
    heads: int
    layers: int
    in_channels: int = 16
    out_channels: int = 16
    text_dim: int = 4096
    freq_dim: int = 256
    image_dim: int | None = None  # width of the CLIP tokens, for models that take them
    image_positions: int | None = None  # rows of their position table, in first-and-last-frame models
    control_channels: int | None = None  # of VACE's control input
    vace_layers: tuple[int, ...] = ()  # the blocks that have a control block
    gated: bool = False  # has the `to_gate_compress` layers of a model trained with the attention mode vsa
    sla_width: int | None = None  # a head's width, in a model that has the `proj_l` layers of the attention mode sla

    @classmethod
    def from_shapes(
        cls, shapes: Mapping[str, Sequence[int]], heads: int | None = None, vace_layers: Sequence[int] | None = None
    ) -> "TransformerConfig":
        """Works the dimensions out from a checkpoint's tensor shapes, under any of the known namings.

        Raises `UserError` if a tensor is missing, left over or of the wrong shape.
        """
        named = with_true_shapes(with_official_names(shapes))
        if any(name.startswith(_FIRST_ANIMATE) for name in named):
            raise UserError(
                "The checkpoint is the first Wan Animate, which Reelwright does not run. To move a character as the "
                "person in a video does, use Animate 2: --model wan2.2-animate2-14b-distilled."
            )
        found = {name: shape if isinstance(shape, PaddedShape) else tuple(shape) for name, shape in named.items()}
        # GGUF drops a table's leading axis of one.
        for name, shape in found.items():
            if len(shape) == 2 and name.endswith(("modulation", "_pos")):
                found[name] = (1, *shape)

        def axis(name: str, index: int) -> int:
            if len(found.get(name, ())) <= index:
                raise UserError(f'The checkpoint is not a Wan transformer: it lacks a usable "{name}".')
            return found[name][index]

        def optional_axis(name: str, index: int) -> int | None:
            return axis(name, index) if name in found else None

        def count_blocks(stack: str) -> int:
            return len({name.split(".")[1] for name in found if name.startswith(f"{stack}.")})

        dim = axis("patch_embedding.weight", 0)
        layers = count_blocks("blocks")
        control_blocks = count_blocks("vace_blocks")
        sla_width = optional_axis("blocks.0.self_attn.proj_l.weight", 0)
        if sla_width:  # the one shape that shows the heads
            heads = dim // sla_width
        if heads is None and dim % HEAD_WIDTH:
            raise UserError(f"Width {dim} is no multiple of {HEAD_WIDTH}, so the number of heads must be given.")
        if heads is not None and (heads < 1 or dim % (2 * heads)):
            raise UserError(f"Width {dim} cannot be split into {heads} heads of even width.")
        if vace_layers is None:  # assume that they are evenly spaced
            vace_layers = [index * (layers // control_blocks) for index in range(control_blocks)]
        if list(vace_layers) != sorted(set(vace_layers) & set(range(layers))):
            raise UserError(f"vace_layers must be rising block numbers below {layers}, not {list(vace_layers)}.")
        config = cls(
            dim=dim,
            ffn_dim=axis("blocks.0.ffn.0.weight", 0),
            heads=heads or dim // HEAD_WIDTH,
            layers=layers,
            in_channels=axis("patch_embedding.weight", 1),
            out_channels=axis("head.head.weight", 0) // PATCH**2,
            text_dim=axis("text_embedding.0.weight", 1),
            freq_dim=axis("time_embedding.0.weight", 1),
            image_dim=optional_axis("img_emb.proj.1.weight", 1),
            image_positions=optional_axis("img_emb.emb_pos", 1),
            control_channels=optional_axis("vace_patch_embedding.weight", 1),
            vace_layers=tuple(vace_layers),
            gated="blocks.0.self_attn.to_gate_compress.weight" in found,
            sla_width=sla_width,
        )
        if mismatches := differences(found, config.shapes()):
            raise UserError(f"The checkpoint is not a Wan layout that Reelwright knows. Tensors: {mismatches}.")
        return config

    @classmethod
    def from_path(cls, path: Path) -> "TransformerConfig":
        """Reads the dimensions from headers alone. A folder's config.json supplies those that shapes do not show."""
        stated = read_config(path)
        shapes = read_shapes(path)
        heads = stated.get("num_attention_heads", stated.get("num_heads"))
        try:
            return cls.from_shapes(shapes, heads, stated.get("vace_layers"))
        except UserError as error:
            raise UserError(f'"{path}": {error}') from error

    @property
    def trained_sparsity(self) -> Sparsity | None:
        """The sparse attention that the model was trained with and needs, at its authors' density."""
        if self.sla_width:
            return Sparsity("sla", 0.1)
        if self.gated:
            return Sparsity("vsa", 0.1 if self.dim >= 5120 else 0.2)
        return None

    def block_names(self) -> list[str]:
        """The blocks in running order. A VACE control block comes after the block whose output it is added to."""
        names = []
        for layer in range(self.layers):
            names.append(f"blocks.{layer}")
            if layer in self.vace_layers:
                names.append(f"vace_blocks.{self.vace_layers.index(layer)}")
        return names

    def block_shapes(self, block: str) -> Shapes:
        """The tensors of one block, by their names within it."""
        dim = self.dim
        is_control = block.startswith("vace_")
        shapes: Shapes = {"modulation": (1, 6, dim), **_layer("norm3", dim)}
        for attention in ("self_attn", "cross_attn"):
            for projection in "qkvo":
                shapes |= _layer(f"{attention}.{projection}", dim, dim)
            shapes |= {f"{attention}.norm_q.weight": (dim,), f"{attention}.norm_k.weight": (dim,)}
        shapes |= _layer("ffn.0", self.ffn_dim, dim) | _layer("ffn.2", dim, self.ffn_dim)
        if self.gated and not is_control:
            shapes |= _layer("self_attn.to_gate_compress", dim, dim)
        elif self.sla_width and not is_control:
            # With a third axis it does not count as one of the block's matrices, so it is never rounded to 8 bits.
            shapes |= _layer("self_attn.proj_l", self.sla_width, self.sla_width, 1)
        if is_control:
            shapes |= _layer("after_proj", dim, dim)
        elif self.image_dim:
            shapes |= _layer("cross_attn.k_img", dim, dim) | _layer("cross_attn.v_img", dim, dim)
            shapes["cross_attn.norm_k_img.weight"] = (dim,)
        return shapes

    def stem_shapes(self) -> Shapes:
        """The tensors of everything that runs before or after the blocks."""
        dim = self.dim
        shapes = {
            **_layer("patch_embedding", dim, self.in_channels, 1, PATCH, PATCH),
            **_layer("text_embedding.0", dim, self.text_dim),
            **_layer("text_embedding.2", dim, dim),
            **_layer("time_embedding.0", dim, self.freq_dim),
            **_layer("time_embedding.2", dim, dim),
            **_layer("time_projection.1", 6 * dim, dim),
            **_layer("head.head", self.out_channels * PATCH**2, dim),
            "head.modulation": (1, 2, dim),
        }
        if width := self.image_dim:
            shapes |= _layer("img_emb.proj.0", width) | _layer("img_emb.proj.1", width, width)
            shapes |= _layer("img_emb.proj.3", dim, width) | _layer("img_emb.proj.4", dim)
            if self.image_positions:
                shapes["img_emb.emb_pos"] = (1, self.image_positions, width)
        if self.control_channels:
            shapes |= _layer("vace_patch_embedding", dim, self.control_channels, 1, PATCH, PATCH)
            shapes |= _layer("vace_blocks.0.before_proj", dim, dim)
        return shapes

    def shapes(self) -> Shapes:
        """Every tensor of the model."""
        shapes = self.stem_shapes()
        for block in self.block_names():
            shapes |= {f"{block}.{name}": shape for name, shape in self.block_shapes(block).items()}
        return shapes


def _layer(name: str, *weight: int) -> Shapes:
    """A layer's weight of this shape, and its bias."""
    return {f"{name}.weight": weight, f"{name}.bias": weight[:1]}
