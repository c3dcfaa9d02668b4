"""H3's denoising loop. The video and the audio share each pass, but each has its own noise levels and solver."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from models.h3.attention import SparseMethod
from models.h3.config import TransformerConfig
from models.h3.modulation import KEYFRAME_TIME, Times, audio_levels, times_at
from models.h3.sequence import Latents, Layout, Prompt, draw_noise
from models.h3.transformer import H3Transformer, Sparse
from models.runtime import Sampling
from shared.attention.sparse.sparsity import Sparsity
from shared.errors import UserError
from shared.execution import Execution
from shared.sampling.phases import Step
from shared.sampling.solver import History, Solver
from shared.weights.linear import within

LoadSparse = Callable[[Sparsity, Layout, torch.device], SparseMethod]


class Denoiser:
    """One clip's noisy latents, and the loop that denoises them. See `models.runtime.Denoising`."""

    def __init__(
        self,
        config: TransformerConfig,
        layout: Layout,
        prompt: Prompt,
        keyframes: Tensor | None,
        sampling: Sampling,
        load_sparse: LoadSparse,
    ) -> None:
        """Draws the noise, in diffusers' order. `keyframes` is their clean latents, [channels, keyframes, ...]."""
        self.step = 0
        self.skipped: set[int] = set()  # there is no step cache
        self.tally = [0, 0]
        self.layout = layout
        self.prompt = prompt
        self._sparsity = sampling.sparsity
        self._load_sparse = load_sparse
        self._levels = sampling.levels, audio_levels(sampling.levels)

        generator = torch.Generator().manual_seed(sampling.seed)

        def noised(clean: Tensor) -> Tensor:
            return torch.randn(clean.shape, generator=generator, device="cpu").lerp(clean.float(), KEYFRAME_TIME)

        self.keyframes = None
        if keyframes is not None:
            self.keyframes = torch.stack([noised(clean) for clean in keyframes.unbind(1)], 1)
        self.noisy = draw_noise(config, layout, generator)
        self._histories: list[History] = [Solver.begin(generator) for _ in self.noisy]

    @property
    def latents(self) -> Tensor:
        return self.noisy.video.cpu().contiguous()

    @property
    def sound_latents(self) -> Tensor:
        """[speakers, channels, length]."""
        return self.noisy.audio.mT.cpu().contiguous()

    @property
    def tokens(self) -> int:
        return len(self.layout)

    def times(self, step: int) -> Times:
        video, audio = self._levels
        return times_at(video.sigmas[step], audio.sigmas[step])

    def state(self) -> dict[str, Tensor]:
        state = {"step": torch.tensor(self.step)}
        for stream, noisy, history in zip(Latents._fields, self.noisy, self._histories, strict=True):
            state[stream] = noisy
            state |= {f"{stream}.{name}": tensor for name, tensor in history.items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        tensors = {name: tensor.cpu() for name, tensor in state.items()}
        self.step = int(tensors["step"])
        self.noisy = Latents(tensors["video"], tensors["audio"])
        self._histories = [within(tensors, stream) for stream in Latents._fields]

    def run(
        self, model: H3Transformer, execution: Execution, steps: Sequence[Step], on_step: Callable[[Tensor], None]
    ) -> None:
        """Takes those of `steps` that are still to come. `on_step` gets the estimate of the clean video latents."""
        context = model.context(self.layout, self.prompt, self.keyframes)
        modulations = model.once.modulations([self.times(step.index) for step in steps])
        sparsity = self._sparsity
        sparse = None
        if sparsity:
            sparse = Sparse(self._load_sparse(sparsity, self.layout, model.device), sparsity.dense_layers)
        for step, modulation in zip(steps, modulations, strict=True):
            if step.index < self.step:
                continue
            is_dense = not sparsity or step.index < sparsity.dense_steps
            x = Latents(*(stream.to(model.device) for stream in self.noisy))
            velocity = model.predict(x, context, modulation, execution, None if is_dense else sparse)
            self._take_step(x, velocity, execution)
            on_step(x.video + self._levels[0].sigmas[step.index] * velocity.video)
        if sparse:
            computed, total = sparse.method.tally.tolist()
            self.tally = [self.tally[0] + computed, self.tally[1] + total]
        self.restore(self.state())  # moves everything to the CPU, so that the device is free for what loads next

    def _take_step(self, x: Latents, velocity: Latents, execution: Execution) -> None:
        """The state changes only after both solvers have succeeded, so a failed step can be retried."""
        # The solvers take a velocity that points towards the noise.
        (video, video_history), (audio, audio_history) = (
            Solver(levels).step(self.step, stream, -towards_data, history)
            for levels, stream, towards_data, history in zip(self._levels, x, velocity, self._histories, strict=True)
        )
        if not (video.isfinite().all() and audio.isfinite().all()):
            raise UserError(
                f"The latents turned NaN at step {self.step + 1} of {len(self._levels[0].timesteps)}, with attention "
                f'"{execution.attention.mode}". Try --quality exact; if that fails too, the weights are at fault.'
            )
        self.noisy = Latents(video, audio)
        self._histories = [video_history, audio_history]
        self.step += 1
