"""The Queue tab: every job, and what can be done to it."""

from typing import Any

import gradio as gr
from markupsafe import Markup

from reelwright.job.options import Job
from reelwright.queue.entry import QueueEntry
from reelwright.queue.store import Queue
from reelwright.ui import markup
from reelwright.ui.app_state import AppState
from reelwright.ui.events import follow, on, panel
from reelwright.ui.form import Form
from reelwright.ui.markup import button, tag
from reelwright.ui.restore import permitted

MAX_WAITING_SHOWN = 200
MAX_ENDED_SHOWN = 50

# The buttons of a job in each status, as (label, action, tooltip).
_EDIT = ("Edit", "edit", "")
_CANCEL = ("Cancel", "cancel", "")
_RETRY = ("Retry", "retry", "")
_REMOVE = ("Remove", "remove", "")
_BUTTONS = {
    "running": [_CANCEL],
    "waiting": [("Run next", "first", ""), ("↑", "up", "Move up"), ("↓", "down", "Move down"), _EDIT, _CANCEL],
    "done": [_REMOVE],
    "failed": [_RETRY, _EDIT, _REMOVE],
    "cancelled": [_RETRY, _EDIT, _REMOVE],
}


def build(app: AppState, form: Form, tabs: Any, ticks: list[Any]) -> None:
    """Lays out the tab. `ticks` are the events that refresh it."""
    queue = app.queue
    clicks = gr.State(0)  # counting them refreshes the view at once, not at the next tick
    bar = panel(elem_id="queue-bar")
    # The running job has its own panel, so that its progress bar does not redraw the other rows' buttons.
    running = panel(elem_classes="rw-jobs")
    rest = panel(elem_classes="rw-jobs")
    actions = {
        "pause": lambda _: queue.pause(True),
        "resume": lambda _: queue.pause(False),
        "retry-failed": lambda _: queue.retry_failed(),
        "clear": lambda _: queue.clear(),
        "first": lambda id: queue.move(id, -(2**31)),
        "up": lambda id: queue.move(id, -1),
        "down": lambda id: queue.move(id, 1),
        "cancel": queue.cancel,
        "retry": queue.retry,
        "remove": queue.remove,
    }

    def act(count: int, event: gr.EventData) -> Any:
        id = int(event.id)
        if event.action == "edit":
            job, notices = permitted(app, Job.parse(queue.get(id).job))
            return form.fill(job, notices, editing=id) | {tabs: gr.Tabs(selected="generate")}
        actions[event.action](id)
        return {clicks: count + 1}

    on([bar.click, running.click, rest.click], act, clicks, [*form.outputs, tabs, clicks])
    follow([*ticks, clicks.change], lambda: _view(queue), [bar, running, rest])


def _view(queue: Queue) -> list[Any]:
    """The HTML of the three panels: the bar, the running job, and the other jobs."""
    counts = queue.counts()
    is_paused = queue.is_paused()
    tally = ", ".join(f"{counts[key]} {key}" for key in _BUTTONS if key in counts)
    bar = tag(
        "div.rw-bar",
        tag("p", tag("b", "Paused: no new job will start. ") if is_paused else None, tally),
        button("Resume", "resume", 0) if is_paused else button("Pause", "pause", 0),
        button("Retry failed", "retry-failed", 0) if "failed" in counts else None,
        button("Clear finished", "clear", 0) if counts.keys() & {"done", "cancelled"} else None,
    )
    running = queue.entries("running")
    rest = queue.entries("waiting", limit=MAX_WAITING_SHOWN)
    rest += queue.entries("failed", limit=MAX_ENDED_SHOWN, last_first=True)
    rest += queue.entries("done", "cancelled", limit=MAX_ENDED_SHOWN, last_first=True)
    unshown = sum(counts.values()) - len(running) - len(rest)
    footer = markup.notes([f"And {unshown:,} more."] if unshown > 0 else [])
    nothing = markup.empty("The queue is empty", "Jobs keep running when you close the page, and survive a restart.")
    return [bar, markup.join(map(_card, running)), markup.join([*map(_card, rest), footer]) if counts else nothing]


def _card(entry: QueueEntry) -> Markup:
    buttons = [button(label, action, entry.id, hint) for label, action, hint in _BUTTONS[entry.status]]
    return markup.job_card(entry, *buttons)
