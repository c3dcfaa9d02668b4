"""The gallery's search and filters."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from reelwright.job.options import Job
from reelwright.ui.gallery.clip import Clip, folded

State = Literal["unsorted", "kept", "rejected", "trash"]

MAX_SEARCH = 1000  # characters
_QUOTES = '"\u201c\u201d\u201e'  # phones type curly ones
_TERM = re.compile(rf"(-?)(?:(\w+):)?(?:[{_QUOTES}]([^{_QUOTES}]*)[{_QUOTES}]?|(\S+))")
_SHORT_NUMBER = re.compile(r"\d{1,4}(\.\d+)?")
_ALIASES = {"lora": "loras", "negative": "negative_prompt"}


class Query(BaseModel):
    """What the gallery is to show."""

    search: str = Field(default="", max_length=MAX_SEARCH)
    show: State | Literal["all"] = "all"  # all but the trash
    model: str = ""
    lora: str = ""
    hours: int = Field(default=0, ge=0, le=10**6)  # only videos of the last so many hours; 0 for any

    def matches(self, clips: Iterable[Clip]) -> list[Clip]:
        """The clips that pass all but `show`."""
        found = list(clips)
        if self.hours:
            earliest = time.time_ns() - self.hours * 3600 * 10**9
            found = [clip for clip in found if clip.file.written >= earliest]
        if self.model:
            found = [clip for clip in found if clip.model == self.model]
        if self.lora:
            found = [clip for clip in found if self.lora in clip.loras]
        for term in _terms(self.search):
            found = [clip for clip in found if term.is_in(clip) != term.is_excluded]
        return found

    def shows(self, state: State) -> bool:
        return state != "trash" if self.show == "all" else state == self.show


@dataclass(frozen=True)
class _Term:
    """A word or a quoted phrase of a search."""

    pattern: re.Pattern[str]
    key: str | None  # the one setting to look in
    is_excluded: bool

    def is_in(self, clip: Clip) -> bool:
        return bool(self.pattern.search(clip.text_of(self.key) if self.key else clip.text))


def _terms(search: str) -> list[_Term]:
    terms = []
    for minus, prefix, phrase, word in _TERM.findall(folded(search)):
        key = _ALIASES.get(prefix, prefix)
        text = phrase or word
        if prefix and key not in Job.model_fields:  # as in 16:9
            key, text = None, f"{prefix}:{text}"
        if text.strip():
            terms.append(_Term(_pattern(text), key or None, is_excluded=bool(minus)))
    return terms


def _pattern(text: str) -> re.Pattern[str]:
    """Matches the text anywhere, with any spacing. A short number must stand alone, or 42 would match most seeds."""
    if _SHORT_NUMBER.fullmatch(text):
        number = re.escape(text.removesuffix(".0"))
        return re.compile(rf"{number}(?<!\d{number})(?<!\d\.{number})(?!\d|\.\d)")
    return re.compile(r"\s+".join(map(re.escape, text.split())))
