"""The Wan diffusion transformer, for inference. One class serves every variant.

A prediction has three stages: `_embed` turns a sample into tokens, `_run_blocks` updates them in place, and `_run_head`
turns them into a velocity.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.wan.animate.attention import DrivingKeys
from models.wan.animate.files import has_animate_shapes, has_own_names
from models.wan.arguments import check_arguments
from models.wan.block import Block, build_block
from models.wan.config import TransformerConfig
from models.wan.embeddings import ImageEmbedding, TextEmbedding, TimeEmbedding
from models.wan.names import with_official_names
from models.wan.rope import rope_table
from models.wan.state import Adjustments, Pass, context_shape
from models.wan.tokens import Tokens, grid_of
from shared.attention.sparse.method import load_method
from shared.errors import UserError
from shared.execution import Execution, Norm, chunks_of
from shared.kernels.plain import LARGEST, Encoding
from shared.weights.linear import Dense, Weights, frozen, within

Drive = Callable[[int, Block], DrivingKeys]  # takes Animate 2's driving stream through the block of that layer


class _Inputs(NamedTuple):
    """The arguments of `predict` that `_embed` makes each sample's `Pass` from."""

    latents: Tensor
    time: Tensor
    text: Tensor
    image: Tensor | None
    control: Tensor | None
    control_scale: float
    adjustments: Adjustments
    drive: Drive | None


class WanTransformer(nn.Module):
    """Predicts the velocity of noisy video latents.

    Linears and attention run in `dtype`; the residual stream, norms, time path and head in fp32.
    """

    def __init__(self, config: TransformerConfig, stem: Weights, blocks: Iterable[Block], dtype: torch.dtype) -> None:
        """`stem` holds the weights outside the blocks.

        `blocks` yields the blocks in running order, from wherever they live. It is iterated once a pass.
        """
        super().__init__()
        self.config = config
        self.blocks = blocks
        device = stem["patch_embedding.weight"].device
        # An empty tensor that records the model's device and type. As a buffer, it follows `.to()`.
        self.anchor = nn.Buffer(torch.empty(0, dtype=dtype, device=device), persistent=False)
        self.patch_embedding = Dense(within(stem, "patch_embedding"))
        self.time_embedding = TimeEmbedding(stem)
        self.text_embedding = TextEmbedding(within(stem, "text_embedding"))
        self.head = Dense(within(stem, "head.head"))
        self.head_modulation = frozen(stem["head.modulation"])
        if config.image_dim:
            self.image_embedding = ImageEmbedding(within(stem, "img_emb"))
        if config.control_channels:
            self.control_embedding = Dense(within(stem, "vace_patch_embedding"))
            self.control_projection = Dense(within(stem, "vace_blocks.0.before_proj"))

    @classmethod
    def from_state_dict(
        cls, tensors: Weights, heads: int | None = None, vace_layers: Sequence[int] | None = None
    ) -> "WanTransformer":
        """Builds a model from tensors with official or Diffusers names.

        It runs on the device and in the type of the blocks' matrices.
        """
        config = TransformerConfig.from_shapes({name: t.shape for name, t in tensors.items()}, heads, vace_layers)
        if has_animate_shapes(config) and has_own_names(tensors):
            raise UserError("The tensors are Animate 2's, which needs a driving video. Run it as a job, with Engine.")
        weights = with_official_names(tensors)
        dtype = weights["blocks.0.ffn.0.weight"].dtype
        if dtype.itemsize == 1 or dtype in LARGEST:
            raise UserError(f"The weights are {dtype}. Convert them to bfloat16, float16 or float32 first.")
        stem = {name: weights[name] for name in config.stem_shapes()}
        blocks = nn.ModuleList(build_block(within(weights, name), config.heads) for name in config.block_names())
        return cls(config, stem, blocks, dtype)  # type: ignore[arg-type]

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    @torch.no_grad()
    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        text: Tensor,
        clip: Tensor | None = None,
        control: Tensor | None = None,
        control_scale: float = 1.0,
    ) -> Tensor:
        """The fp32 velocity for latents [B, C, F, H, W] at a timestep of 0 to 1000 ([B], or [B, F] per frame)."""
        check_arguments(self.config, latents, timestep, text, clip, control)
        time = self.embed_time(timestep.view(len(timestep), -1))
        image = None if clip is None else self.embed_image(clip)
        trained = self.config.trained_sparsity
        run = Execution(sparse=load_method(trained, grid_of(latents), self.device) if trained else None)
        return self.predict(latents, time, self.embed_text(text), run, image, control, control_scale)

    def embed_time(self, timesteps: Tensor) -> Tensor:
        """Timesteps [...] to [..., 7, dim]: six rows that modulate the blocks, and one for the head."""
        time: Tensor = self.time_embedding(timesteps, self.device)
        return time

    def embed_text(self, text: Tensor) -> Tensor:
        """The text encoder's unpadded rows [B, L, width] in the transformer's width, with one row for the padding."""
        embedded: Tensor = self.text_embedding(text.to(self.anchor))
        return embedded

    def embed_image(self, clip: Tensor) -> Tensor:
        """CLIP tokens [B, L, width] in the transformer's width."""
        embedded: Tensor = self.image_embedding(clip.to(self.anchor))
        return embedded

    @torch.no_grad()
    def predict(
        self,
        latents: Tensor,
        time: Tensor,
        text: Tensor,
        run: Execution,
        image: Tensor | None = None,
        control: Tensor | None = None,
        control_scale: float = 1.0,
        adjustments: Adjustments = Adjustments(),  # noqa: B008 (immutable)
        on_residual: Callable[[Tensor], None] | None = None,
        drive: Drive | None = None,
    ) -> Tensor:
        """`forward` for time, text and image that are embedded already. `time` is [B, 1 or F, 7, dim].

        An input with a batch of 1 serves every sample. For a step cache, `on_residual` is called with what the blocks
        added to each sample that this process computes.
        """
        inputs = _Inputs(latents, time, text, image, control, control_scale, adjustments, drive)
        batch = max(len(latents), len(text))
        tokens = Tokens(grid_of(latents), time.shape[1] > 1, run, self.device)
        head_width = self.config.dim // self.config.heads
        rope = rope_table(grid_of(latents), head_width, self.device, adjustments.riflex)[tokens.indices]

        own_samples = run.portion.samples(batch)
        sweeps = [own_samples] if run.together else [[sample] for sample in own_samples]  # batches of samples
        velocities = []
        for samples in sweeps:
            states = [
                run.graphs.hold(lane, self._embed(inputs, sample, tokens, rope, run))
                for lane, sample in enumerate(samples)
            ]
            self._run_blocks(inputs, samples, states, run)
            for sample, state in zip(samples, states, strict=True):
                if on_residual:
                    on_residual(self._residual(state.x, _select(latents, sample), tokens))
                velocities.append(self._run_head(state.x, _select(time, sample), tokens, run))
            del states, state  # before the next sample's stream is allocated
        return run.portion.join_samples(torch.stack(velocities), batch)

    @torch.no_grad()
    def predict_from_residuals(
        self, latents: Tensor, time: Tensor, residuals: Sequence[Tensor], batch: int, run: Execution
    ) -> Tensor:
        """A step that a step cache skips: the residuals of an earlier `predict` stand in for the blocks.

        `batch` and `run` must be as they were then, since they settle which samples and tokens the residuals are of.
        """
        tokens = Tokens(grid_of(latents), time.shape[1] > 1, run, self.device)
        velocities = []
        for sample, residual in zip(run.portion.samples(batch), residuals, strict=True):
            x = self._embed_patches(self.patch_embedding, _select(latents, sample), tokens).float()
            x.add_(residual)
            velocities.append(self._run_head(x, _select(time, sample), tokens, run))
            del x
        return run.portion.join_samples(torch.stack(velocities), batch)

    def embed_stream(
        self, latents: Tensor, time: Tensor, text: Tensor, image: Tensor, rope: Tensor, run: Execution
    ) -> Pass:
        """One sample with a rotary table of its own, as it enters the first block. The caller runs it through them."""
        inputs = _Inputs(latents[None], time[None], text[None], image[None], None, 1.0, Adjustments(), None)
        tokens = Tokens(grid_of(inputs.latents), False, run, self.device)
        return self._embed(inputs, 0, tokens, rope, replace(run, contexts=None))

    def _embed(self, inputs: _Inputs, sample: int, tokens: Tokens, rope: Tensor, run: Execution) -> Pass:
        """One sample as it enters the first block."""
        x = self._embed_patches(self.patch_embedding, _select(inputs.latents, sample), tokens)

        control = control_gate = None
        if inputs.control is not None:
            control = self._embed_patches(self.control_embedding, _select(inputs.control, sample), tokens)
            control = self.control_projection(control).float().add_(x)
            control_gate = control.new_full((1, self.config.dim), inputs.control_scale)

        text = _select(inputs.text, sample)
        if inputs.adjustments.unwanted is None:
            prompts = text[None]
            nag_scale = None
        else:
            # Every sample gets NAG, so that all have the same shapes for a CUDA graph.
            # In the negative pass both prompts are the same, so NAG changes nothing there.
            prompts = torch.stack((text, inputs.adjustments.unwanted))
            nag_scale = rope.new_full((), inputs.adjustments.nag_scale)

        image = None if inputs.image is None else _select(inputs.image, sample)
        return Pass(
            x=x.float(),
            time=_select(inputs.time, sample)[:, :6].transpose(0, 1).contiguous(),
            groups=tokens.groups,
            rope=rope,
            text=prompts,
            image=image,
            control=control,
            control_gate=control_gate,
            nag_scale=nag_scale,
            context=None if run.contexts is None else prompts.new_empty(context_shape(prompts, image)),
        )

    def _run_blocks(self, inputs: _Inputs, samples: Sequence[int], states: list[Pass], run: Execution) -> None:
        """Runs each block on all the samples before the next, so that an offloaded block is fetched once.

        A lane is a sample's index in `states`. Each lane has its own input buffers for CUDA graphs.
        """
        names = self.config.block_names()  # with VACE's blocks among the others
        skipped = {names.index(f"blocks.{layer}") for layer in inputs.adjustments.skip_layers}
        dense_layers = run.sparse.sparsity.dense_layers if run.sparse else 0
        first_sparse = names.index(f"blocks.{dense_layers}")
        dense_run = replace(run, sparse=None)

        for position, block in enumerate(self.blocks):
            block_run = dense_run if position < first_sparse else run
            lanes = [lane for lane, sample in enumerate(samples) if sample == 0 or position not in skipped]
            if inputs.drive:
                driving = inputs.drive(position, block)
                states = [state._replace(driving=driving) for state in states]
            for lane in lanes:
                _fill_context(block, states[lane], (position, samples[lane]), run)
            # A graph's key names all that its recording depends on: the block, the attention and the number of lanes.
            if position == 0 and len(lanes) > 1 and _differ_only_in_text(inputs):
                call = partial(block.forward_sharing_self_attention, [states[lane] for lane in lanes], block_run)
                run.graphs.run((block, block_run.sparse, len(lanes)), lanes[0], call)
            else:
                for lane in lanes:
                    run.graphs.run((block, block_run.sparse, 1), lane, partial(block, states[lane], block_run))
            run.between_blocks()

    def _run_head(self, x: Tensor, time: Tensor, tokens: Tokens, run: Execution) -> Tensor:
        """One sample's velocity [C, F, H, W], from its residual stream."""
        shift, scale = time[:, 6] + self.head_modulation.view(2, 1, -1)
        norm = Norm(1 + scale, shift, Encoding(torch.float32))
        patches = [self.head(chunk.norm(norm).data) for chunk in chunks_of(x, tokens.groups, run)]
        return tokens.unpatchify(torch.cat(patches))

    def _residual(self, x: Tensor, latents: Tensor, tokens: Tokens) -> Tensor:
        """What the blocks added to a sample. Embedding its latents again costs less than keeping a copy."""
        before = self._embed_patches(self.patch_embedding, latents, tokens)
        if self.dtype == torch.float16:  # a residual can overflow fp16
            return torch.sub(x, before, out=torch.empty_like(before, dtype=torch.bfloat16))
        return torch.sub(x, before, out=before)

    def _embed_patches(self, embedding: Dense, latents: Tensor, tokens: Tokens) -> Tensor:
        embedded: Tensor = embedding(tokens.patchify(latents.to(self.anchor)))
        return embedded


def _select(batch: Tensor, sample: int) -> Tensor:
    """One sample of an input. A batch of 1 serves every sample."""
    return batch[sample % len(batch)]


def _differ_only_in_text(inputs: _Inputs) -> bool:
    """Whether all samples stay equal until the first cross-attention."""
    return len(inputs.latents) == len(inputs.time) == 1 and (inputs.control is None or len(inputs.control) == 1)


def _fill_context(block: Block, state: Pass, key: tuple[int, int], run: Execution) -> None:
    """Copies this block's cached cross-attention K and V into `state.context`, computing them on first use."""
    if run.contexts is None or state.context is None:
        return
    if key not in run.contexts:
        run.contexts[key] = block.cross_attn.project(state, run.kernels)
    state.context.copy_(run.contexts[key])  # to the address that a graph reads
