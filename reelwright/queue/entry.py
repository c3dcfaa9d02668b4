"""What the queue knows about one job."""

from typing import Any, Literal

from pydantic import BaseModel, Json

Status = Literal["waiting", "running", "done", "failed", "cancelled"]


class Progress(BaseModel):
    stage: str = "starting"
    done: int = 0
    total: int = 0
    seconds_left: float | None = None  # of this stage
    preview: str | None = None  # a JPEG in base64


class Variants(BaseModel):
    """Makes an entry a comparison."""

    key: str
    values: list[str]


class Made(BaseModel):
    """Finished work. It stays in the entry's own folder until the entry is done."""

    files: list[str]  # relative paths, the main video first
    seconds: float
    attention: str | None = None
    notices: list[str] = []
    table: list[list[str]] = []  # a comparison's figures, headings first


class QueueEntry(BaseModel):
    id: int
    status: Status
    job: Json[dict[str, Any]]  # parsed when it runs, so that one unreadable job spoils no other
    variants: Json[Variants] | None
    notices: Json[list[str]]
    folder: str  # holds its inputs and its unsaved work
    progress: Json[Progress] | None
    made: Json[Made] | None
    output: str | None
    error: str | None
    cancelling: bool

    @property
    def is_active(self) -> bool:
        return self.status in ("waiting", "running")

    @property
    def all_notices(self) -> list[str]:
        return list(dict.fromkeys([*self.notices, *(self.made.notices if self.made else [])]))
