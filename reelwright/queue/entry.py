"""What the queue knows about one job."""

import sqlite3
import time
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, Json, ValidationError

from shared.errors import UserError

Status = Literal["waiting", "running", "done", "failed", "cancelled"]

# What stands in for a column of JSON that is damaged.
_BLANKS = {"job": "{}", "variants": None, "notices": "[]", "run_notices": "[]", "progress": None, "made": None}


def first_prompt(job: dict[str, Any]) -> str:
    """The prompt that a stored job's video starts with. The job need not be valid."""
    match job:
        case {"shots": [{"prompt": str(prompt)}, *_]} | {"window_prompts": [str(prompt), *_]} | {"prompt": str(prompt)}:
            return prompt
    return ""


class Progress(BaseModel):
    """How far a running job has come."""

    stage: str = "starting"
    done: int = 0
    total: int = 0
    seconds_left: float | None = None  # of this stage
    preview: str | None = None  # a JPEG in base64


class Run(BaseModel):
    """One run of a comparison, resolved when it was queued."""

    label: str
    options: dict[str, Any] = {}  # those in which the runs differ, laid over the entry's job; None unsets one
    error: str | None = None  # why it cannot run


class Variants(BaseModel):
    """The options and the values that an entry compares."""

    key: str
    values: list[str]
    others: dict[str, list[str]] = Field(default={}, exclude_if=lambda others: not others)  # a grid's second key
    runs: list[Run] = Field(default=[], exclude_if=lambda runs: not runs)  # if empty, the worker applies the sweep

    @property
    def sweep(self) -> dict[str, list[str]]:
        return {self.key: self.values} | self.others


class Made(BaseModel):
    """An entry's rendered files and figures. The files stay in the entry's folder until they have been saved."""

    files: list[str]  # relative paths, the main video first
    seconds: float
    attention: str | None = None
    notices: list[str] = []
    table: list[list[str]] = []  # a comparison's figures, headings first


class QueueEntry(BaseModel):
    """One row of the queue's table."""

    id: int
    status: Status
    job: Json[dict[str, Any]]  # validated only when it runs, so that an invalid job fails alone
    variants: Json[Variants] | None
    source: str | None  # the copy of a video to finish. Then `job` holds only the options of finishing
    notices: Json[list[str]]  # from when it was queued
    run_notices: Json[list[str]]  # from running it, and about interruptions. A retry clears them
    folder: str  # holds its inputs and its unsaved work
    progress: Json[Progress] | None
    made: Json[Made] | None
    output: str | None
    error: str | None
    cancelling: bool
    held_until: float  # it does not start before this Unix time
    is_damaged: bool = False  # whether what it should make can no longer be read

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        """The entry in a row. Damaged JSON is left out, so that one row cannot stop the queue or the page."""
        try:
            return cls(**row)
        except ValidationError as error:
            damaged = {problem["loc"][0] for problem in error.errors()}
            blanks = {column: blank for column, blank in _BLANKS.items() if column in damaged}
            is_damaged = bool(damaged & {"job", "variants"})
            return cls.model_validate(dict(row) | blanks | {"is_damaged": is_damaged})

    @property
    def is_active(self) -> bool:
        return self.status in ("waiting", "running")

    @property
    def is_held(self) -> bool:
        return self.status == "waiting" and self.held_until > time.time()

    @property
    def title(self) -> str:
        """What the job is known by: its first prompt, or the video that it finishes."""
        if self.source:
            return f'Finish "{Path(self.source).name}"'
        return first_prompt(self.job)

    def saved_video(self) -> str:
        """The path at which its video was saved. Raises `UserError` with the reason if it has none."""
        if self.output:
            return self.output
        if self.status == "failed":
            raise UserError(f"Job {self.id} failed, so it has no video. {self.error}")
        if self.status == "cancelled" or self.cancelling:
            raise UserError(f"Job {self.id} is cancelled, so it will have no video. Submit it again to get one.")
        raise UserError(f"Job {self.id} is {self.status}, so it has no video yet. Ask for its status until it is done.")

    @property
    def all_notices(self) -> list[str]:
        """The notices from queueing and from running, each once."""
        return list(dict.fromkeys([*self.notices, *self.run_notices, *(self.made.notices if self.made else [])]))
