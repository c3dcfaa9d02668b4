"""`Lora`, an entry of a job's `loras`, and the short forms in which users write it."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from reelwright.job.paths import File, unquoted
from reelwright.job.schema import Schema, check_hub_file, listed
from reelwright.job.values import EXPERTS, MAX_LORAS, Expert, Name, per_step, value_at


def lora_entry(text: str) -> dict[str, Any]:
    """The keys of a LoRA that is written as FILE or FILE:STRENGTH. A drive letter's colon belongs to the file."""
    path, _, strength = unquoted(text).rpartition(":")
    is_strength = path and re.fullmatch(r"[-+.,;\deE ]+", strength)
    return {"path": path, "strength": strength} if is_strength else {"path": text}


def _lora_entries(value: Any) -> Any:
    """A job's LoRAs as a list, in which a strength like "1;0.5" has become an entry for each expert."""
    items = listed(value)
    if not isinstance(items, list | tuple) or len(items) > MAX_LORAS:
        return items
    entries = [lora_entry(item) if isinstance(item, str) else item for item in items]
    return [part for entry in entries for part in _by_expert(entry)]


def _by_expert(entry: Any) -> list[Any]:
    """Splits an entry whose strength has WanGP's form HIGH;LOW. An expert at strength 0 gets no entry."""
    strength = entry.get("strength") if isinstance(entry, dict) else None
    if not isinstance(strength, str) or ";" not in strength:
        return [entry]
    if entry.get("expert"):
        raise ValueError(
            f"The strength {strength[:40]!r} is for both experts, but the LoRA is for one. Give one number."
        )
    try:
        high, low = map(float, strength.split(";"))
    except ValueError as error:
        raise ValueError(
            f"The strength {strength[:40]!r} needs one number for each of the two experts. Write it like 1;0, or "
            "list strengths over all the steps, like 1,0.5,0,0."
        ) from error
    by_expert = zip(EXPERTS, (high, low), strict=True)
    entries = [entry | {"strength": number, "expert": expert} for expert, number in by_expert if number]
    return entries or [entry | {"strength": 0}]


class Lora(Schema):
    """A LoRA and its strength. It may also be written as text: "file", "file:0.8" or "file:1,0.5"."""

    path: File  # a file, or a name in the LoRA folders
    strength: float | tuple[float, ...] = 1.0  # a list is spread evenly over the steps
    expert: Expert | None = None  # None: both
    # For a LoRA on the Hugging Face hub: `path` lies in `repo`, and `bytes` is its rough size.
    repo: Name | None = Field(default=None, exclude_if=lambda repo: repo is None)
    bytes: int = Field(default=0, ge=0, exclude_if=lambda count: not count)

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, value: Any) -> Any:
        return lora_entry(str(value)) if isinstance(value, str | os.PathLike) else value

    @field_validator("strength", mode="before")
    @classmethod
    def _read_strength(cls, value: Any) -> float | tuple[float, ...]:
        return per_step(value, -100, 100, "0.8 or 1,0.5")

    @model_validator(mode="after")
    def _check_hub_file(self) -> Self:
        if self.repo:
            check_hub_file(self.repo, self.path, self.bytes)
        return self

    def strength_at(self, step: int, steps: int) -> float:
        """The strength at `step` of `steps`, counted from 0."""
        return value_at(self.strength, step, steps)


Loras = Annotated[tuple[Lora, ...], Field(max_length=MAX_LORAS), BeforeValidator(_lora_entries)]
