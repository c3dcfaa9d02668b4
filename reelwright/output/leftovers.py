"""Clears what killed and cancelled jobs have left on disk."""

from contextlib import suppress

from reelwright.output.drafts import clear_abandoned_drafts, unsaved_folder
from shared.files import days_unchanged, remove
from shared.folders import data_folder

RESUMABLE_DAYS = 7  # how long a stopped job's saved work waits for it to run again


def clear_leftovers() -> None:
    """Deletes abandoned drafts at once, and saved work that no job has come back for. It never raises."""
    clear_abandoned_drafts()
    cache = data_folder() / "cache"
    with suppress(OSError):
        # No lock tells whether these are in use, so only their age can.
        for path in [*cache.glob("latents/*"), *cache.glob("*/.*.partial"), *unsaved_folder().glob(".*.partial")]:
            if days_unchanged(path) > RESUMABLE_DAYS:
                remove(path)
