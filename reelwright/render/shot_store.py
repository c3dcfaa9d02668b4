"""Keeps rendered shots on disk, so that a job that is run again renders only those that changed.

Imports neither torch nor PyAV, since a batch looks here while it is planned.
"""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from shared.files import digest, last_change, stamp, trim_folder
from shared.folders import data_folder
from shared.memory.plan import GIB
from shared.weights.lora_keys import config_stamps

VERSION = 1  # part of every key. Raise it whenever the same job would give other frames, or the files change
CAP = 4 * GIB


def store_folder() -> Path:
    return data_folder() / "cache" / "shots"


def shot_key(job: ResolvedJob, model: Model) -> str:
    """A hash of all that decides a plain job's frames.

    Images and videos count by their contents, since the queue and Ray work on copies. Weights count by their stamps.
    """
    files = job.with_media(lambda path: digest(Path(path))).with_weights(lambda path: repr(stamp(Path(path))))
    scales = [config for lora in job.loras for config in config_stamps(Path(lora.path))]
    parts = [(part, stamp(path)) for part, path in model.locations.items()]
    options = files.model_dump(mode="json", exclude={"format", "preset", "name", "keep_source"})
    described = json.dumps([VERSION, options, scales, repr(model.spec), parts], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def note_seed(first: ResolvedJob, model: Model, seed: int, mark: str) -> None:
    """Notes that a batch's job, which starts with this shot, ran with this seed. A failure only costs a reuse."""
    with suppress(OSError):
        (store_folder() / f"{_key_at_any_seed(first, model)}-{seed}-{mark}.seed").touch()


def seed_of_earlier_version(first: ResolvedJob, model: Model, mark: str) -> int | None:
    """The latest seed of another job that began with the same shot.

    One that this very job has run with does not count: whoever deleted that video wants another take.
    """
    notes: list[Path] = []
    with suppress(OSError):  # weights that are still to be downloaded have made no shots
        notes = sorted(store_folder().glob(f"{_key_at_any_seed(first, model)}-*-*.seed"), key=last_change)
    runs = [note.stem.split("-")[1:3] for note in notes]
    if not runs or not (seed := runs[-1][0]).isdecimal() or [seed, mark] in runs:
        return None
    return int(seed)


def trim(in_use: Collection[Path]) -> None:
    """Deletes the entries that were used longest ago, until the store is within its cap or only `in_use` is left."""
    trim_folder(store_folder(), CAP, in_use)


def _key_at_any_seed(job: ResolvedJob, model: Model) -> str:
    return shot_key(job.model_copy(update={"seed": 0}), model)
