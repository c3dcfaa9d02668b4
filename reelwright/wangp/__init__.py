"""Reads WanGP's files as Jobs, and says what became of every setting that affects the result."""

from reelwright.wangp.files import is_wangp
from reelwright.wangp.jobs import read_jobs
from reelwright.wangp.report import Finding, Imported

__all__ = ["Finding", "Imported", "is_wangp", "read_jobs"]
