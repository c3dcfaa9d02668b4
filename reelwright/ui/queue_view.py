"""The HTML of the Queue tab: a bar, and a row for each job."""

from pathlib import Path
from typing import Any

from markupsafe import Markup

from reelwright.queue.entry import QueueEntry
from reelwright.queue.store import Queue
from reelwright.ui import markup
from reelwright.ui.markup import button, tag
from reelwright.ui.wording import on_page
from shared.files import exists

MAX_WAITING_SHOWN = 200
MAX_ENDED_SHOWN = 50

# The buttons of a job in each status, as (label, action, tooltip).
_EDIT = ("Edit", "edit", "")
_CANCEL = ("Cancel", "cancel", "")
_RETRY = ("Retry", "retry", "")
_REMOVE = ("Remove", "remove", "")
_MOVES = [("Run next", "first", ""), ("↑", "up", "Move up"), ("↓", "down", "Move down")]
_BUTTONS = {
    "running": [_CANCEL],
    "waiting": [*_MOVES, _EDIT, _CANCEL, _REMOVE],
    "done": [_REMOVE],
    "failed": [_RETRY, _EDIT, _REMOVE],
    "cancelled": [_RETRY, _EDIT, _REMOVE],
}


def queue_view(queue: Queue) -> dict[str, Any]:
    """The bar, the rows as pairs of id and HTML, and what follows them."""
    counts = queue.counts()
    entries = queue.entries("running")
    entries += queue.entries("waiting", limit=MAX_WAITING_SHOWN)
    entries += queue.entries("failed", limit=MAX_ENDED_SHOWN, last_first=True)
    entries += queue.entries("done", "cancelled", limit=MAX_ENDED_SHOWN, last_first=True)
    rows = {entry.id: _row(entry) for entry in entries}  # a job that ends meanwhile is listed twice
    unshown = sum(counts.values()) - len(rows)
    footer = markup.notes([f"And {unshown:,} more."] if unshown > 0 else [])
    nothing = markup.empty("The queue is empty", "Jobs keep running when you close the page, and survive a restart.")
    return {"bar": _bar(counts, queue.is_paused()), "rows": list(rows.items()), "footer": footer if rows else nothing}


def _bar(counts: dict[str, int], is_paused: bool) -> Markup:
    tally = ", ".join(f"{counts[status]:,} {status}" for status in _BUTTONS if status in counts)
    return tag(
        "div.rw-bar",
        tag("p", tag("b", "Paused: no new job will start. ") if is_paused else None, tally),
        button("Retry failed", "retry-failed", 0) if "failed" in counts else None,
        button("Clear finished", "clear", 0) if counts.keys() & {"done", "cancelled"} else None,
        button("Resume", "resume", 0) if is_paused else button("Pause", "pause", 0),
    )


def _row(entry: QueueEntry) -> Markup:
    state = []
    offered = list(_BUTTONS[entry.status])
    if _EDIT in offered and (entry.variants or entry.source or entry.is_damaged):  # the form cannot show these
        offered.remove(_EDIT)
    if entry.is_held:
        offered.insert(0, ("Release", "release", ""))
        state.append("It does not start while it is being edited.")
    buttons = [button(label, action, entry.id, hint) for label, action, hint in offered]
    if entry.output and exists(entry.output):
        download = tag("a.rw-button", "Download", href=f"queue/file/{entry.id}", download="", data_action="download")
        buttons = [button("Play", "play", entry.id), download, *buttons]
        state.append(f"Saved as {Path(entry.output).name}")
    elif entry.output:
        state.append(f'"{Path(entry.output).name}" is no longer where it was saved.')
    return markup.job_card(entry, *buttons, remarks=markup.notes(state) + _notices(entry))


def _notices(entry: QueueEntry) -> Markup:
    """A job's notices. They are folded until it has started, since a night's jobs tend to have the same ones."""
    notices = list(map(on_page, entry.all_notices))
    if not notices or entry.status != "waiting" or entry.run_notices:
        return markup.notes(notices)
    count = "1 notice" if len(notices) == 1 else f"{len(notices)} notices"
    return tag("details", tag("summary.rw-note", count), markup.notes(notices))
