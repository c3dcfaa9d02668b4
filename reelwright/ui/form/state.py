"""The form's state. It holds only what the user set: a preset's values and the defaults are looked up when needed."""

from typing import Literal, Self

from pydantic import BaseModel, Field

from reelwright.job.values import MAX_LORAS, MAX_PRESETS, MAX_SHOTS
from shared.errors import UserError

TaskName = Literal["text", "photo", "restyle", "extend", "follow"]

# Pairs of controls that say the same thing in two ways. Setting one clears the other.
_RIVALS = (
    ("seconds", "frames"),
    ("size", "shape"),
    ("size", "resolution"),
    ("prompt", "window_prompts"),
)


class LoraRow(BaseModel):
    """One LoRA, as it is typed."""

    id: int
    name: str = ""
    strength: str = ""
    expert: str = ""
    repo: str | None = None  # with `bytes`, for a LoRA on the hub that the list does not offer
    bytes: int = 0


class Part(BaseModel):
    """The options that the user set for the whole clip, or for one shot."""

    id: int = 0  # 0 for the whole clip
    values: dict[str, str] = {}  # as typed, by job key. The form adds `shape`, `resolution`, `each_line` and `cut`
    files: dict[str, list[str]] = {}  # by job key
    loras: list[LoraRow] = Field(default=[], max_length=MAX_LORAS)
    added: list[str] = []  # the keys whose controls were added to the usual ones

    def text(self, key: str) -> str:
        return self.values.get(key, "").strip()

    def has(self, key: str) -> bool:
        return bool(self.text(key) or self.files.get(key))

    def set(self, key: str, text: str) -> None:
        """Sets a control. A blank one falls back on the preset or the default."""
        if text.strip():
            self.clear_with_rivals(key)
        self.values[key] = text

    def clear(self, key: str) -> None:
        self.values.pop(key, None)
        self.files.pop(key, None)

    def clear_with_rivals(self, key: str) -> None:
        for cleared in {key, *(rival for pair in _RIVALS if key in pair for rival in pair)}:
            self.clear(cleared)

    def lora(self, id: int) -> LoraRow:
        for row in self.loras:
            if row.id == id:
                return row
        raise UserError("That LoRA was removed.")


class Recipe(BaseModel):
    """A model with its presets."""

    model: str
    presets: list[str] = []


class FormState(Part):
    """Everything that the form shows. The browser stores it, so nothing in it is trusted."""

    version: Literal[1] = 1
    task: TaskName = "text"
    presets: list[str] = Field(default=[], max_length=MAX_PRESETS)
    shots: list[Part] = Field(default=[], max_length=MAX_SHOTS)
    recipes: dict[TaskName, Recipe] = {}  # what each task had when it was left
    batch: str | None = None  # an uploaded file of several jobs, which waits to be queued
    report: list[str] = []  # what the last action did besides the obvious
    editing: int | None = Field(default=None, ge=0, lt=2**63)  # the queued job that the form would replace
    before_editing: "FormState | None" = None
    before_loading: "FormState | None" = None  # for Undo
    last_id: int = 0  # of the shots and the LoRA rows

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def part(self, id: int) -> Part:
        for part in (self, *self.shots):
            if part.id == id:
                return part
        raise UserError("That shot was removed.")

    def snapshot(self) -> Self:
        """A copy to come back to."""
        return self.model_copy(update={"report": [], "before_loading": None}).model_copy(deep=True)
