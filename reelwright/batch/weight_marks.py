"""Tells whether a video was made from other weights than its job would use now."""

import hashlib
from contextlib import suppress
from pathlib import Path

from reelwright.catalogue.model import Model
from shared.files import stamp
from shared.folders import DEFAULTS, default_downloads
from shared.memo import recall

WeightMarks = dict[str, str]  # by part: "SOURCE:STAMP", both hashed


def weight_marks(model: Model) -> WeightMarks:
    """A mark for each part that is a file of the user's. Downloads and the demo are known by the model's id."""
    return recall((weight_marks, model.identity), lambda: _read_marks(model))


def were_replaced(recorded: object, now: WeightMarks) -> bool:
    """Whether a part has the same source as in a video's record, but other files. A record without marks passes."""
    if not isinstance(recorded, dict):
        return False
    pairs = [(str(recorded[part]), now[part]) for part in recorded.keys() & now.keys()]
    return any(old != new and old.partition(":")[0] == new.partition(":")[0] for old, new in pairs)


def is_download(path: Path, downloads: Path) -> bool:
    """Whether a file is one of our downloads. Those from before the folder was changed are used where they lie."""
    return path.is_relative_to(downloads) or path.is_relative_to(default_downloads())


def _read_marks(model: Model) -> WeightMarks:
    marks = {}
    for part, path in model.locations.items():
        is_the_users_own = all(source.is_local for source in model.definition.sources[part])
        if path.is_relative_to(DEFAULTS) or (is_download(path, model.downloads) and not is_the_users_own):
            continue
        # Another copy of published weights counts as another source, and so replaces nothing.
        source = "own" if is_the_users_own else _hashed(str(path))
        with suppress(OSError):  # the job reports a file that is gone
            marks[part] = f"{source}:{_hashed(stamp(path))}"
    return marks


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
