"""An H3 transformer's dimensions, and the tensors that follow from them. Imports no torch.

The names here are Reelwright's own. Q, K and V are three matrices, and the feed-forward layer's gate and value are two,
so that each is a range of rows of what any published file holds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shared.errors import UserError
from shared.weights.header import Shapes, differences

PATCH = 2  # latent pixels per token, along height and width
STRIDE = 16  # pixels per latent pixel, likewise
MODALITIES = 3
VIDEO, TEXT, AUDIO = range(MODALITIES)  # the order of a block's modulation
EPSILON = 1e-5  # of every norm
ROPE_FREQUENCIES = 16  # for each of time, row and column


@dataclass(frozen=True)
class TransformerConfig:
    """The dimensions of an H3 transformer. The defaults are those of the published one."""

    dim: int = 5376
    ffn_dim: int = 14336
    heads: int = 56
    head_width: int = 128
    layers: int = 50
    refiner_layers: int = 2
    video_channels: int = 24
    audio_channels: int = 32
    text_dim: int = 5120

    @classmethod
    def from_shapes(cls, shapes: Mapping[str, Sequence[int]]) -> "TransformerConfig":
        """Works the dimensions out. Raises `UserError` if a tensor is missing, left over or of the wrong shape."""
        found = {name: shape if isinstance(shape, tuple) else tuple(shape) for name, shape in shapes.items()}

        def count_blocks(stack: str) -> int:
            return len({name.split(".")[1] for name in found if name.startswith(f"{stack}.")})

        head_width = _axis(found, "blocks.0.attn.norm_q.weight", 0)
        config = cls(
            dim=_axis(found, "video_in.weight", 0),
            ffn_dim=_axis(found, "blocks.0.ff.up.weight", 0),
            heads=_axis(found, "blocks.0.attn.q.weight", 0) // head_width,
            head_width=head_width,
            layers=count_blocks("blocks"),
            refiner_layers=count_blocks("refiner"),
            video_channels=_axis(found, "video_in.weight", 1) // PATCH**2,
            audio_channels=_axis(found, "audio_in.weight", 1),
            text_dim=_axis(found, "text_in.weight", 1),
        )
        if mismatches := differences(found, config.shapes(TimePath.from_shapes(found))):
            raise UserError(f"The checkpoint is not an H3 layout that Reelwright knows. Tensors: {mismatches}.")
        return config

    @property
    def attention_dim(self) -> int:
        """The width of Q, K and V, which is more than that of the residual stream."""
        return self.heads * self.head_width

    def block_names(self) -> list[str]:
        return [f"blocks.{layer}" for layer in range(self.layers)]

    def refiner_names(self) -> list[str]:
        return [f"refiner.{layer}" for layer in range(self.refiner_layers)]

    def block_shapes(self) -> Shapes:
        """The tensors of a block or of a refiner block, by their names within it. Modulation is not among them."""
        return {
            "norm1.weight": (self.dim,),
            **{f"attn.{projection}.weight": (self.attention_dim, self.dim) for projection in "qkv"},
            "attn.norm_q.weight": (self.head_width,),
            "attn.norm_k.weight": (self.head_width,),
            "attn.o.weight": (self.dim, self.attention_dim),
            "norm2.weight": (self.dim,),
            "ff.gate.weight": (self.ffn_dim, self.dim),
            "ff.up.weight": (self.ffn_dim, self.dim),
            "ff.down.weight": (self.dim, self.ffn_dim),
        }

    def stem_shapes(self) -> Shapes:
        """The tensors around the blocks that every pass uses."""
        patch = self.video_channels * PATCH**2
        return {
            **_layer("video_in", self.dim, patch),
            **_layer("audio_in", self.dim, self.audio_channels),
            "head.norm.weight": (self.dim,),
            **_layer("head.video", patch, self.dim),
            **_layer("head.audio", self.audio_channels, self.dim),
        }

    def text_shapes(self) -> Shapes:
        """The tensors that refine a prompt's embeddings, once for each job."""
        shapes = {**_layer("text_in", self.dim, self.text_dim), "refiner_norm.weight": (self.dim,)}
        return shapes | self._within(self.refiner_names(), self.block_shapes())

    def modulation_shapes(self, time: "TimePath") -> Shapes:
        """The tensors that turn a timestep into every block's modulation, once for each job."""
        of_a_block = _layer("adaln", MODALITIES * 6 * self.dim, time.width)
        of_the_head = _layer("head.adaln", 2 * self.dim, time.width)
        return time.shapes() | self._within(self.block_names(), of_a_block) | of_the_head

    def shapes(self, time: "TimePath") -> Shapes:
        """Every tensor of a checkpoint."""
        blocks = self._within(self.block_names(), self.block_shapes())
        return self.stem_shapes() | self.text_shapes() | self.modulation_shapes(time) | blocks

    @staticmethod
    def _within(blocks: list[str], shapes: Shapes) -> Shapes:
        return {f"{block}.{name}": shape for block in blocks for name, shape in shapes.items()}


@dataclass(frozen=True)
class TimePath:
    """How a checkpoint embeds a timestep: with two linears or, if it is pruned, with a table.

    This belongs to a file and not to the model, since full and pruned files stand in for each other.
    """

    width: int = 2688  # of the embedding, which the modulation's linears take
    hidden: int = 5376
    frequencies: int = 256
    table_rows: int | None = None  # in a pruned file, for t from 0 to 1

    @classmethod
    def from_shapes(cls, shapes: Mapping[str, Sequence[int]]) -> "TimePath":
        if "time_table" in shapes:
            return cls(width=_axis(shapes, "time_table", 1), table_rows=_axis(shapes, "time_table", 0))
        first = "time_in.weight"
        return cls(_axis(shapes, "time_out.weight", 0), _axis(shapes, first, 0), _axis(shapes, first, 1))

    def shapes(self) -> Shapes:
        if self.table_rows:
            return {"time_table": (self.table_rows, self.width)}
        return _layer("time_in", self.hidden, self.frequencies) | _layer("time_out", self.width, self.hidden)


def _axis(shapes: Mapping[str, Sequence[int]], name: str, index: int) -> int:
    if len(shapes.get(name, ())) <= index or not shapes[name][index]:
        raise UserError(f'The checkpoint is not an H3 transformer: it lacks a usable "{name}".')
    return shapes[name][index]


def _layer(name: str, outputs: int, inputs: int) -> Shapes:
    """A linear's weight and its bias."""
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
