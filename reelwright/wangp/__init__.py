"""Imports WanGP's files. A settings file or a queue goes in; `Job`s come out, with a report on every setting.

Start at `jobs.read_jobs`. WanGP calls one set of settings a task. It switches a task's images and videos on with
strings of letters, which `inputs.py` lists.
"""

from reelwright.wangp.files import is_wangp
from reelwright.wangp.jobs import read_jobs
from reelwright.wangp.report import Finding, Imported

__all__ = ["Finding", "Imported", "is_wangp", "read_jobs"]
