"""What the queue knows about one job."""

import sqlite3
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, Json, ValidationError

Status = Literal["waiting", "running", "done", "failed", "cancelled"]

# What stands in for a column of JSON that is damaged.
_BLANKS = {"job": "{}", "variants": None, "notices": "[]", "progress": None, "made": None}


class Progress(BaseModel):
    """How far a running job has come."""

    stage: str = "starting"
    done: int = 0
    total: int = 0
    seconds_left: float | None = None  # of this stage
    preview: str | None = None  # a JPEG in base64


class Variants(BaseModel):
    """The options and the values that an entry compares."""

    key: str
    values: list[str]
    others: dict[str, list[str]] = Field(default={}, exclude_if=lambda others: not others)  # a grid's second key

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
    notices: Json[list[str]]
    folder: str  # holds its inputs and its unsaved work
    progress: Json[Progress] | None
    made: Json[Made] | None
    output: str | None
    error: str | None
    cancelling: bool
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
    def all_notices(self) -> list[str]:
        """The notices from queueing and from running, each once."""
        return list(dict.fromkeys([*self.notices, *(self.made.notices if self.made else [])]))
