"""Recognises distilled checkpoints and LoRAs by name, and says so when a job's settings do not suit them."""

import re
from itertools import combinations
from pathlib import Path

from reelwright.catalogue.model import Model
from reelwright.job.lora import Lora
from reelwright.job.options import ResolvedJob

_MOST_STEPS = 12  # more than this is no few-step job
_USUAL_STEPS = 4
_STEP_COUNT = re.compile(r"(?<![\d.])([1-8])[-_ ]?steps?(?![a-z]|[-_ ]?0\d)", re.I)
_DISTILLED = re.compile(
    r"lightx2v|lightspeed|distill|causvid|accvid|fusioni?x|fastwan|self[-_ ]?forcing|rapid[-_ ]?aio"
    r"|(?<!no)(?<!no[-_ ])lightning(?![-_ ]?(?:strike|bolt|storm|effect))",
    re.I,
)
_GENERIC_NAME = re.compile(r"(?:(?:high|low)_noise_model|diffusion_pytorch_model|transformer)(?:\.\w+)?")


def is_few_step(path: Path) -> bool:
    """Whether the name is that of a checkpoint or LoRA that was distilled to run in a few steps without guidance."""
    name = _telling_name(path)
    return bool(_STEP_COUNT.search(name) or _DISTILLED.search(name))


def few_step_notices(job: ResolvedJob, model: Model) -> list[str]:
    """Notices if a distilled file runs with the slow settings, or if a model is distilled twice."""
    own_files = [Path(str(source.path)) for source in model.definition.sources["transformer"] if source.is_local]
    checkpoints = [_telling_name(path) for path in own_files if is_few_step(path)]
    distilling = [lora for lora in job.loras if lora.strength != 0 and is_few_step(Path(lora.path))]
    loras = [_telling_name(Path(lora.path)) for lora in distilling]
    if not checkpoints and not loras:
        return []

    notices = []
    name = [*checkpoints, *loras][0]
    guidance = _least(job.guidance)
    # Guidance on the first steps alone is a common choice, for more motion.
    is_guided = guidance > 1 and (job.guidance_low is None or _least(job.guidance_low) > 1)
    if job.steps > _MOST_STEPS or is_guided:
        stated = _STEP_COUNT.search(name)
        # A model that is never guided has had its guidance distilled in, and keeps its own schedule.
        schedule = "" if model.definition.defaults.guidance == 1 else " --shift 5 --sampler euler"
        notices.append(
            f'By its name, "{name}" is made for a few steps without guidance, but the job runs {job.steps} steps at '
            f"guidance {guidance:g}. Try --steps {stated[1] if stated else _USUAL_STEPS} --guidance 1{schedule}."
        )
    if checkpoints and loras:
        notices.append(
            f'By its name, "{checkpoints[0]}" is distilled already, and "{loras[0]}" would distil it again. '
            "Leave out that LoRA, or the preset that adds it."
        )
    has_own_files = job.attention in model.spec.traits.attention_parts
    if loras and has_own_files and model.spec.sparse_defaults(job.attention).only_steps:
        notices.append(
            f'Attention "{job.attention}" brings a few-step LoRA of its own, and by its name, "{loras[0]}" would '
            "distil the model again. Leave out that LoRA, or the preset that adds it."
        )
    return notices + _stacking_notices(distilling)


def _stacking_notices(distilling: list[Lora]) -> list[str]:
    """A notice if two few-step LoRAs act on one expert, as those of two stacked presets do."""
    for first, second in combinations(distilling, 2):
        if {first.expert, second.expert} != {"high", "low"}:
            return [
                f'By their names, "{_telling_name(Path(first.path))}" and "{_telling_name(Path(second.path))}" both '
                "distil the same expert, and their strengths add up. If that is not meant, leave out one of them, or "
                "the preset that adds it."
            ]
    return []


def _least(guidance: float | tuple[float, ...]) -> float:
    return min(guidance) if isinstance(guidance, tuple) else guidance


def _telling_name(path: Path) -> str:
    """The file's name, or its folder's if every such file has that name."""
    return path.parent.name if _GENERIC_NAME.fullmatch(path.name) else path.name
