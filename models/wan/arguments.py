"""The checks on a call of the public `WanTransformer`."""

from torch import Tensor

from models.wan.config import PATCH, TransformerConfig
from shared.errors import UserError


def check_arguments(
    config: TransformerConfig,
    latents: Tensor,
    timestep: Tensor,
    text: Tensor,
    clip: Tensor | None,
    control: Tensor | None,
) -> None:
    """Refuses an argument that is missing, misshapen or of no use to this model."""
    shape = list(latents.shape)
    if len(shape) != 5 or shape[1] != config.in_channels or shape[3] % PATCH or shape[4] % PATCH:
        raise UserError(f"latents must be [B, {config.in_channels}, F, even H, even W], not {shape}.")
    batch, _, frames, height, width = shape
    if list(timestep.shape) not in ([1], [batch], [batch, frames]):
        raise UserError(f"timestep must be [{batch}] or [{batch}, {frames}], not {list(timestep.shape)}.")
    _check_tokens("text", text, batch, config.text_dim)
    _check_tokens("clip", clip, batch, config.image_dim)
    if control is None:
        return
    if not config.control_channels:
        raise UserError("This model takes no control latents; only VACE models do.")
    expected = [batch, config.control_channels, frames, height, width]
    if list(control.shape) != expected:
        raise UserError(f"control must be {expected}, not {list(control.shape)}.")


def _check_tokens(name: str, tokens: Tensor | None, batch: int, width: int | None) -> None:
    """`width` is None if the model takes no such tokens."""
    if tokens is None:
        if width is not None:
            raise UserError(f"This model needs {name} tokens.")
    elif width is None:
        raise UserError(f"This model takes no {name} tokens.")
    elif tokens.ndim != 3 or tokens.shape[2] != width or len(tokens) not in (1, batch):
        raise UserError(f"{name} must be [{batch}, L, {width}], not {list(tokens.shape)}.")
