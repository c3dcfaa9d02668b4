"""The job key `svi`: gives a model the conditioning of SVI 2 Pro, and checks that the job and its LoRAs suit it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from models.svi_names import is_svi, is_svi_pro
from reelwright.catalogue.model import Model
from reelwright.job.lora import Lora
from reelwright.job.options import ResolvedJob
from reelwright.job.shots import SHOT_BEFORE
from reelwright.job.values import EXPERTS
from reelwright.resolve.few_steps import is_few_step
from shared.errors import UserError

# As its authors run it: at 480p, with one motion latent, and with no correction of colours.
_DEFAULTS = {"size": "832x480", "overlap": 5, "colour_match": 0.0}
_MOST_FEW_STEP_STRENGTH = 0.6  # by the authors' advice


def with_svi(model: Model, asked: dict[str, Any]) -> Model:
    """The model with SVI's conditioning and defaults, if the job or the model's definition asks for it."""
    defaults = model.definition.defaults
    if not asked.get("svi", defaults.svi):
        return model
    spec = model.spec.anchored()
    if spec is None:
        raise UserError(
            f"svi: SVI 2 Pro is made for wan2.2-i2v-a14b and its finetunes, and {model.id} is not one. "
            "Choose such a model, or leave out svi and its preset."
        )
    changes = dict(_DEFAULTS)
    if defaults.svi:  # the definition was written for SVI, so what it states holds
        changes = {key: value for key, value in changes.items() if getattr(defaults, key) is None}
    definition = model.definition.model_copy(update={"defaults": defaults.model_copy(update=changes)})
    return replace(model, spec=spec, definition=definition)


def check_svi(job: ResolvedJob, model: Model) -> list[str]:
    """Raises `UserError` if a job cannot work with SVI, and returns notices. A job without SVI may get one too."""
    loras = [lora for lora in job.loras if lora.strength != 0]
    if not job.svi:
        return _unserved_notices(loras)
    if job.end_image:
        raise UserError("end_image: SVI 2 Pro was not trained to end on an image. Remove end_image, or leave out svi.")
    fewest = model.definition.frame_multiple + 1
    if job.overlap < fewest and (job.continue_from or job.frames > job.window):
        raise UserError(
            f"overlap {job.overlap} gives SVI no motion to continue, so each window would start from the image again. "
            f"Use {fewest}."
        )
    for lora in loras:
        if is_svi(path := Path(lora.path)) and not is_svi_pro(path):
            raise UserError(
                f'By its name, lora "{path.name}" is an SVI LoRA from before 2 Pro, which needs other conditioning. '
                'Use those of --preset svi. If it is a renamed Pro file, put "pro" back into its name.'
            )
    notices = [*_check_experts(loras, model), *_few_step_notices(loras)]
    if job.continue_from not in (None, SHOT_BEFORE) and not job.image:
        notices.append("SVI keeps to the first frame of continue_from. To keep to another picture, give it as image.")
    return notices


def _unserved_notices(loras: list[Lora]) -> list[str]:
    """A notice if a job has SVI's LoRAs without its conditioning."""
    path = next((path for lora in loras if is_svi(path := Path(lora.path))), None)
    if path is None:
        return []
    advice = "Add --svi." if is_svi_pro(path) else "Only that of SVI 2 Pro is offered: use --preset svi in its place."
    return [f'By its name, lora "{path.name}" is made for SVI\'s conditioning, which this job does not use. {advice}']


def _check_experts(loras: list[Lora], model: Model) -> list[str]:
    """Checks that each expert has SVI once: as a LoRA, or merged into a finetune. Returns notices where it may not."""
    notices = []
    for expert, part in zip(EXPERTS, ("transformer", "transformer_low"), strict=True):
        if part not in model.definition.sources:
            continue
        which = f"the {expert}-noise expert" if model.definition.has_two_experts else "the model"
        own_weights = [Path(str(source.path)) for source in model.definition.sources[part] if source.is_local]
        paths = [Path(lora.path) for lora in loras if lora.expert in (None, expert)]
        with_lora = [path for path in paths if is_svi(path)]
        merged = [path for path in own_weights if is_svi(path)]
        if len(with_lora) > 1:
            raise UserError(
                f'lora "{with_lora[0].name}" and lora "{with_lora[1].name}" would both apply SVI to {which}. '
                "Leave out one, or use --svi in place of the preset that adds it."
            )
        if with_lora and merged:
            notices.append(
                f'By its name, "{merged[0].name}" has SVI merged in, and "{with_lora[0].name}" would apply it again. '
                "Use --svi in place of the preset."
            )
        if with_lora or merged:
            continue
        if not own_weights and all(map(is_few_step, paths)):
            raise UserError(
                f"svi: {which} has no SVI LoRA, so every window after the first would be noise. Use --preset svi."
            )
        notices.append(
            f"No file of {which} has SVI in its name. Without SVI 2 Pro's LoRA, every window after the first is "
            "noise. --preset svi adds it."
        )
    return notices


def _few_step_notices(loras: list[Lora]) -> list[str]:
    """A notice if the high-noise expert has a few-step LoRA at a strength that is known to hamper SVI."""
    for lora in loras:
        path = Path(lora.path)
        strength = max(lora.strength) if isinstance(lora.strength, tuple) else lora.strength
        if lora.expert != "low" and is_few_step(path) and strength > _MOST_FEW_STEP_STRENGTH:
            return [
                "With a few-step LoRA at full strength, SVI tends to move slowly and to return to its image. Its "
                "authors suggest 0.5 to 0.6, which --preset svi-lightx2v gives the high-noise expert."
            ]
    return []
