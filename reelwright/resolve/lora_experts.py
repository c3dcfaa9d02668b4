"""Gives each of a job's LoRAs its expert: the one that the job states, or else the one that the file's name says."""

from pathlib import Path

from reelwright.catalogue.expert_files import (
    OTHER_EXPERT,
    are_pair,
    are_versions_of_a_pair,
    is_clear,
    mentions_high_or_low,
    named_expert,
    partners,
)
from reelwright.job.lora import Lora
from reelwright.resolve.few_steps import is_few_step
from shared.errors import UserError


def for_two_experts(loras: list[Lora]) -> tuple[list[Lora], list[str]]:
    """Returns the LoRAs with their experts, and notices. If one file of a pair is given, the other is added."""
    assigned: list[Lora] = []
    notices = []
    for lora in loras:
        path = Path(lora.path)
        if lora.expert:
            assigned.append(lora)
            notices += _overruled_notices(lora, loras)
            continue
        expert = named_expert(path)
        is_paired = any(_complete_each_other(path, other) for other in [*loras, *assigned])
        partner = None if is_paired else _only_partner(path)
        if expert and (is_paired or partner or is_clear(path)):
            assigned.append(lora.model_copy(update={"expert": expert}))
            notices.append(f'lora "{path.name}" serves the {expert}-noise expert, as its name says.')
            if partner:
                assigned.append(Lora(path=str(partner), strength=lora.strength, expert=OTHER_EXPERT[expert]))
                notices.append(f'Its partner "{partner.name}" was added for the {OTHER_EXPERT[expert]}-noise expert.')
            elif not is_paired:
                notices.append(f"No partner was found for it. --lora-{OTHER_EXPERT[expert]} names one.")
            continue
        assigned.append(lora)
        if expert or mentions_high_or_low(path):
            notices.append(
                f'lora "{path.name}" has no partner, so it serves both experts. '
                "To give it to one, use --lora-high or --lora-low."
            )
    return assigned, notices


def for_one_expert(loras: list[Lora], model_id: str) -> tuple[list[Lora], list[str]]:
    """Returns the LoRAs without experts, and notices. Raises `UserError` if they are stated for different experts."""
    loras = _merged_across_experts(loras)
    names = {lora.expert: Path(lora.path).name for lora in loras if lora.strength != 0}
    if "high" in names and "low" in names:
        raise UserError(
            f'lora "{names["high"]}" is for a high-noise expert and "{names["low"]}" for a low-noise one, but '
            f"{model_id} has one expert, so both would act on every step. Choose a model with two experts, or leave "
            "out one of them or the preset that adds them."
        )
    notices = [
        f'{model_id} has one expert, so lora "{Path(lora.path).name}" serves every step.'
        for lora in loras
        if lora.expert or is_clear(Path(lora.path))
    ]
    return [lora.model_copy(update={"expert": None}) for lora in loras], notices


def _merged_across_experts(loras: list[Lora]) -> list[Lora]:
    """The LoRAs, with one entry for a file that is given to both experts at the same strength."""
    merged = []
    for lora in loras:
        has_twin = lora.expert and lora.model_copy(update={"expert": OTHER_EXPERT[lora.expert]}) in loras
        if not has_twin:
            merged.append(lora)
        elif lora.expert == "high":
            merged.append(lora.model_copy(update={"expert": None}))
    return merged


def _complete_each_other(path: Path, lora: Lora) -> bool:
    """Whether the job's `lora` already does for the other expert what the partner of `path` would do."""
    expert = named_expert(path)
    other = Path(lora.path)
    if are_pair(path, other) or are_versions_of_a_pair(path, other):
        return True
    # People mix the halves of different few-step pairs, and a second such LoRA on one expert would spoil the video.
    serves_other_expert = expert is not None and (lora.expert or named_expert(other)) == OTHER_EXPERT[expert]
    return serves_other_expert and is_few_step(path) and is_few_step(other)


def _only_partner(path: Path) -> Path | None:
    found = partners(path)
    if len(found) > 1:
        raise UserError(
            f'The partner of lora "{path.name}" could be "{found[0]}" or "{found[1]}". '
            "Name the files that you mean with --lora-high and --lora-low."
        )
    return found[0] if found else None


def _overruled_notices(lora: Lora, loras: list[Lora]) -> list[str]:
    """A notice if the job gives a LoRA only to the expert that its name rules out, as swapped flags would."""
    path = Path(lora.path)
    named = named_expert(path)
    if not is_clear(path) or any(other.path == lora.path and other.expert == named for other in loras):
        return []
    return [f'lora "{path.name}" serves the {lora.expert}-noise expert as asked, although its name says {named}.']
