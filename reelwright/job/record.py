"""Reads a video's record: the JSON in its metadata, which holds the job that made it."""

import json
from pathlib import Path
from typing import Any

from reelwright.job.documents import without_version
from reelwright.job.options import Job

RECORD_VERSION = 1


def read_record(path: Path) -> dict[str, Any] | None:
    """The record in one of our videos or folders of frames, or None for anything else."""
    import av  # it would slow a dry run that reads no video

    from shared.media.video import read_comment

    try:
        record = json.loads(read_comment(path))
    except (OSError, ValueError, RecursionError, av.FFmpegError):
        return None
    return record if isinstance(record, dict) and record.get("generator") == "reelwright" else None


def recorded_job(record: dict[str, Any]) -> Job:
    """The job in a record."""
    job = Job.parse(without_version(record, RECORD_VERSION).get("job"))
    # The record holds the values that the preset gave. The preset itself may since have changed or gone.
    return job.model_copy(update={"preset": None})
