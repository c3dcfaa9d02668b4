"""Puts our attention into the Wan transformers of diffusers, by setting the attention processors of their layers.

Diffusers' other extension point, its dispatcher, takes only the backends in its own enum, and serves the whole process.
"""

from typing import Any

from torch import nn

from shared.attention.modes import SPARSE, cannot_run, mode_names, modes, refusal
from shared.errors import UserError
from shared.trial.verdicts import NOT_INSTALLED


def use_in_diffusers(transformer: nn.Module, mode: str | None = "auto") -> None:
    """Makes a Wan transformer of diffusers run its self-attention in `mode`. None restores diffusers' own.

    No weight and no other model changes. Cross-attention stays diffusers': over so few keys, 8 bits would save nothing.
    Raises `UserError`, and changes nothing, if the model or the mode is not supported.
    """
    # This loads torch's compiler, which is seconds that a plug-in need not pay for importing `reelwright.attention`.
    from shared.attention.diffusers_processor import SelfAttentionProcessor

    layers = _self_attention_layers(transformer)
    originals = {}
    for name, layer in layers.items():
        current = layer.get_processor()
        originals[name] = current.replaced if isinstance(current, SelfAttentionProcessor) else current
    if mode is None:
        for name, layer in layers.items():
            layer.set_processor(originals[name])
        return
    mode = _checked_mode(mode)
    for name, original in originals.items():
        _check_replaceable(name, original)
    for name, layer in layers.items():
        layer.set_processor(SelfAttentionProcessor(mode, originals[name]))


def _self_attention_layers(transformer: Any) -> dict[str, Any]:
    """The model's self-attention layers, by name."""
    kind = type(transformer).__name__
    if not isinstance(transformer, nn.Module):
        raise UserError(
            f"use_in_diffusers takes a transformer, not a {kind}. Pass pipe.transformer, and in a second call "
            "pipe.transformer_2 if the model has two experts."
        )
    layers = {
        name: module
        for name, module in transformer.named_modules()
        if _is_diffusers_own(module, "WanAttention") and not module.is_cross_attention
    }
    if not layers:
        raise UserError(
            f"{kind} is not supported, as it has none of diffusers' WanAttention layers. Pass a Wan transformer, such "
            "as a WanTransformer3DModel, or call reelwright.pay_attention from an attention processor of your own."
        )
    return layers


def _is_diffusers_own(instance: object, class_name: str) -> bool:
    """Whether this is of that class in diffusers. The name decides, as each model of the family has its own copy."""
    kind = type(instance)
    return kind.__name__ == class_name and kind.__module__.startswith("diffusers.")


def _checked_mode(mode: object) -> str:
    """The name of an installed dense mode. Whether it runs on the device shows later: the model may yet be moved."""
    name = str(mode).lower()
    dense = [known for known in mode_names() if known not in SPARSE]
    if name not in dense:
        is_sparse = name in SPARSE or refusal(name)
        cause = "is sparse, and diffusers' layers are not told the video's shape" if is_sparse else "is unknown"
        raise UserError(f'Attention "{mode}" {cause}. Choose one of: {", ".join(dense)}.')
    if name != "auto" and not modes()[name].installed():
        raise UserError(cannot_run(name, NOT_INSTALLED))
    return name


def _check_replaceable(layer_name: str, processor: Any) -> None:
    """Refuses a processor that does more than ours would do in its place."""
    if not _is_diffusers_own(processor, "WanAttnProcessor"):
        raise UserError(
            f"{layer_name} has the custom processor {type(processor).__name__}, whose effect would be lost. "
            "Set diffusers' WanAttnProcessor on it first, or call reelwright.pay_attention from that processor."
        )
    if processor._parallel_config is not None:
        raise UserError(
            "The transformer uses diffusers' context parallelism, which our attention does not take part in. "
            "Load it without that."
        )
