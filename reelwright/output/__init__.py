"""Saves a clip with its record (JSON metadata that holds the job), and reads that record back.

A clip is first written as a draft in the data folder, and then delivered to the output folder. So it survives an output
disk that has filled up or gone away.
"""

from reelwright.job.record import RECORD_VERSION, read_record, recorded_job
from reelwright.output.delivery import deliver
from reelwright.output.leftovers import clear_leftovers
from reelwright.output.record import read_job
from reelwright.output.space import check_writable
from reelwright.output.write_behind import WriteBehind, frames_that_may_wait
from reelwright.output.writer import ClipWriter, MovedJob, save, save_mp4

__all__ = [
    "RECORD_VERSION",
    "ClipWriter",
    "MovedJob",
    "WriteBehind",
    "check_writable",
    "clear_leftovers",
    "deliver",
    "frames_that_may_wait",
    "read_job",
    "read_record",
    "recorded_job",
    "save",
    "save_mp4",
]
