"""The Wan diffusion transformer, for inference. One class serves every variant."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from models.wan.block import Block, build_block
from models.wan.config import PATCH, TransformerConfig
from models.wan.embeddings import ImageEmbedding, TextEmbedding, TimeEmbedding
from models.wan.names import with_official_names
from models.wan.rope import rope_table
from models.wan.state import Adjustments, Pass, chunks_of, context_shape
from shared.attention.sparse.method import load_method
from shared.attention.sparse.sparsity import Grid, Sparsity
from shared.errors import UserError
from shared.execution import Execution
from shared.kernels.plain import LARGEST, Encoding
from shared.weights.linear import Dense, Weights, frozen, within


class WanTransformer(nn.Module):
    """Linears and attention run in `dtype`; the residual stream, norms, time path and head in fp32."""

    def __init__(self, config: TransformerConfig, stem: Weights, blocks: Iterable[Block], dtype: torch.dtype) -> None:
        """`blocks` yields the blocks in running order, from wherever they live. It is iterated once a pass."""
        super().__init__()
        self.config, self.blocks = config, blocks
        device = stem["patch_embedding.weight"].device
        # A buffer, so that `.to()` moves it with the weights.
        self.anchor = nn.Buffer(torch.empty(0, dtype=dtype, device=device), persistent=False)
        self.patch_embedding = Dense(within(stem, "patch_embedding"))
        self.time_embedding = TimeEmbedding(stem)
        self.text_embedding = TextEmbedding(within(stem, "text_embedding"))
        self.head, self.head_modulation = Dense(within(stem, "head.head")), frozen(stem["head.modulation"])
        if config.image_dim:
            self.image_embedding = ImageEmbedding(within(stem, "img_emb"))
        if config.control_channels:
            self.control_embedding = Dense(within(stem, "vace_patch_embedding"))
            self.control_projection = Dense(within(stem, "vace_blocks.0.before_proj"))

    @classmethod
    def from_state_dict(
        cls, tensors: Weights, heads: int | None = None, vace_layers: Sequence[int] | None = None
    ) -> "WanTransformer":
        """Takes official or Diffusers names, and runs where and in the type that the blocks' matrices are."""
        config = TransformerConfig.from_shapes({name: t.shape for name, t in tensors.items()}, heads, vace_layers)
        weights = with_official_names(tensors)
        dtype = weights["blocks.0.ffn.0.weight"].dtype
        if dtype.itemsize == 1 or dtype in LARGEST:
            raise UserError(f"The weights are {dtype}. Convert them to bfloat16, float16 or float32 first.")
        blocks = nn.ModuleList(build_block(within(weights, name), config.heads) for name in config.block_names())
        return cls(config, {name: weights[name] for name in config.stem_shapes()}, blocks, dtype)  # type: ignore[arg-type]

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
        self._check(latents, timestep, text, clip, control)
        time = self.embed_time(timestep.view(len(timestep), -1))
        image = None if clip is None else self.embed_image(clip)
        trained = Sparsity("vsa", self.config.vsa_density)
        run = Execution(sparse=load_method(trained, grid_of(latents), self.device) if self.config.gated else None)
        return self.predict(latents, time, self.embed_text(text), run, image, control, control_scale)

    def embed_time(self, timesteps: Tensor) -> Tensor:
        time: Tensor = self.time_embedding(timesteps, self.device)
        return time

    def embed_text(self, text: Tensor) -> Tensor:
        embedded: Tensor = self.text_embedding(text.to(self.anchor))
        return embedded

    def embed_image(self, clip: Tensor) -> Tensor:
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
        residuals: list[Tensor] | None = None,
    ) -> Tensor:
        """`forward` on embedded conditioning; `time` is [B, 1 or F, 7, dim]. Inputs with a batch of 1 are shared.

        An empty list of `residuals` receives what the blocks add to each sample. A full one stands in for the blocks.
        """
        batch, grid = max(len(latents), len(text)), grid_of(latents)
        rope = rope_table(grid, self.config.dim // self.config.heads, self.device, adjustments.riflex)
        groups = None if time.shape[1] == 1 else torch.arange(len(rope), device=self.device) // (grid[1] * grid[2])
        order = run.sparse.order if run.sparse else None
        tokens, own = run.portion.tokens if order is None else order[run.portion.tokens], run.portion.samples(batch)
        rope, groups = rope[tokens], None if groups is None else groups[tokens]
        control = None if residuals else control
        # Every sample gets NAG, so that all fit one graph. It leaves the negative prompt's own pass as it is.
        unwanted = adjustments.unwanted
        nag_scale = None if unwanted is None else rope.new_full((), adjustments.nag_scale)

        def begin(sample: int) -> Pass:
            def of(x: Tensor) -> Tensor:
                return x[sample % len(x)]

            x, steering, gate = self._patch(self.patch_embedding, of(latents), tokens), None, None
            if control is not None:
                steering = self._patch(self.control_embedding, of(control), tokens)
                steering, gate = self.control_projection(steering).float().add_(x), x.new_empty(1, x.shape[1])
                gate = gate.float().fill_(control_scale)
            modulation = of(time)[:, :6].transpose(0, 1).contiguous()
            prompts = of(text)[None] if unwanted is None else torch.stack((of(text), unwanted))
            seen = None if image is None else of(image)
            context = None if run.contexts is None else prompts.new_empty(context_shape(prompts, seen))
            return Pass(x.float(), modulation, groups, rope, prompts, seen, steering, gate, nag_scale, context)

        def head(sample: int, state: Pass) -> Tensor:
            return self._unpatch(state, time[sample % len(time), :, 6], grid, run)

        def again(sample: int, residual: Tensor) -> Tensor:
            state = begin(sample)
            state.x.add_(residual)
            return head(sample, state)

        def added(sample: int, state: Pass) -> Tensor:
            """Embedding again costs less than keeping a copy. Residuals can exceed fp16."""
            before = self._patch(self.patch_embedding, latents[sample % len(latents)], tokens)
            out = torch.empty_like(before, dtype=torch.bfloat16) if self.dtype == torch.float16 else before
            return torch.sub(state.x, before, out=out)

        if residuals:
            return run.portion.join_samples(torch.stack(list(map(again, own, residuals))), batch)
        alike = len(latents) == len(time) == 1 and (control is None or len(control) == 1)
        velocities = []
        for samples in [own] if run.together else [[sample] for sample in own]:
            states = [run.graphs.hold(lane, begin(sample)) for lane, sample in enumerate(samples)]
            self._run_blocks(samples, states, run, alike, adjustments.skip_layers)
            for sample, state in zip(samples, states, strict=True):
                if residuals is not None:
                    residuals.append(added(sample, state))
                velocities.append(head(sample, state))
            del states, state
        return run.portion.join_samples(torch.stack(velocities), batch)

    def _run_blocks(
        self, samples: Sequence[int], states: list[Pass], run: Execution, alike: bool, skip_layers: Sequence[int]
    ) -> None:
        """Samples that are `alike` in all but their text stay equal until the first cross-attention."""
        names, dense = self.config.block_names(), replace(run, sparse=None)
        skipped = {names.index(f"blocks.{layer}") for layer in skip_layers}
        first_sparse = names.index(f"blocks.{run.sparse.sparsity.dense_layers if run.sparse else 0}")
        for position, block in enumerate(self.blocks):
            how = dense if position < first_sparse else run
            lanes = [lane for lane, sample in enumerate(samples) if sample == 0 or position not in skipped]
            for lane in lanes:
                if run.contexts is not None and (context := states[lane].context) is not None:
                    if (key := (position, samples[lane])) not in run.contexts:
                        run.contexts[key] = block.cross_attn.project(states[lane], run.kernels)
                    context.copy_(run.contexts[key])  # to the address that a graph reads
            for group in [lanes] if alike and position == 0 and lanes else [[lane] for lane in lanes]:
                call = partial(block, [states[lane] for lane in group], how)
                run.graphs.run((block, how.sparse, len(group)), group[0], call)
            run.between_blocks()

    def _patch(self, embedding: Dense, latents: Tensor, tokens: Tensor | slice) -> Tensor:
        channels, frames, height, width = latents.shape
        patches = latents.to(self.anchor).reshape(channels, frames, height // PATCH, PATCH, width // PATCH, PATCH)
        rows = patches.permute(1, 2, 4, 0, 3, 5).reshape(-1, channels * PATCH**2)
        embedded: Tensor = embedding(rows[tokens])
        return embedded

    def _unpatch(self, state: Pass, time: Tensor, grid: Grid, run: Execution) -> Tensor:
        shift, scale = time + self.head_modulation.view(2, 1, -1)
        rows = [
            self.head(x.norm(1 + scale, shift, Encoding(torch.float32)).data) for x in chunks_of(state.x, state, run)
        ]
        joined, places = run.portion.join_tokens(torch.cat(rows)), run.sparse.places if run.sparse else None
        patches = (joined if places is None else joined[places]).view(*grid, PATCH, PATCH, -1)
        return patches.permute(5, 0, 1, 3, 2, 4).reshape(-1, grid[0], grid[1] * PATCH, grid[2] * PATCH)

    def _check(
        self, latents: Tensor, timestep: Tensor, text: Tensor, clip: Tensor | None, control: Tensor | None
    ) -> None:
        config, shape = self.config, list(latents.shape)
        if len(shape) != 5 or shape[1] != config.in_channels or shape[3] % PATCH or shape[4] % PATCH:
            raise UserError(f"latents must be [B, {config.in_channels}, F, even H, even W], not {shape}.")
        if list(timestep.shape) not in ([1], [shape[0]], [shape[0], shape[2]]):
            raise UserError(f"timestep must be [{shape[0]}] or [{shape[0]}, {shape[2]}], not {list(timestep.shape)}.")
        for name, tokens, width in (("text", text, config.text_dim), ("clip", clip, config.image_dim)):
            if (tokens is None) != (width is None):
                raise UserError(f"This model {'needs' if width else 'takes no'} {name} tokens.")
            if tokens is not None and (
                tokens.ndim != 3 or tokens.shape[2] != width or len(tokens) not in (1, shape[0])
            ):
                raise UserError(f"{name} must be [{shape[0]}, L, {width}], not {list(tokens.shape)}.")
        if control is not None and not config.control_channels:
            raise UserError("This model takes no control latents; only VACE models do.")
        if control is not None and list(control.shape) != (expected := [shape[0], config.control_channels, *shape[2:]]):
            raise UserError(f"control must be {expected}, not {list(control.shape)}.")


def grid_of(latents: Tensor) -> Grid:
    return latents.shape[2], latents.shape[3] // PATCH, latents.shape[4] // PATCH
