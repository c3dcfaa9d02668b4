"""The page's own HTML. A `Markup` is safe to show, and a plain string is escaped when it is joined to one."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup, escape

from reelwright.queue.entry import QueueEntry
from reelwright.ui.wording import on_page


def join(parts: Iterable[str | None]) -> Markup:
    """Joins the parts, escaping those that are plain text and skipping None."""
    return Markup("".join([escape(part) for part in parts if part]))


def tag(selector: str, *children: str | None, **attributes: object) -> Markup:
    """An element, named with its classes as in "div.card.wide". In an attribute's name, _ stands for -."""
    name, *classes = selector.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    pairs = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    if name in ("img", "input"):
        return Markup(f"<{name}{pairs}>")
    return Markup(f"<{name}{pairs}>{join(children)}</{name}>")


def button(label: str, action: str, id: object, hint: str = "") -> Markup:
    """A button whose click reaches Python with its `action` and `id`. It works inside an `events.panel`."""
    return tag("button.rw-button", label, data_action=action, data_id=id, title=hint or label, aria_label=hint or label)


def picture(jpeg: str, description: str) -> Markup:
    """An inline image, from a JPEG in base64."""
    return tag("img", src=f"data:image/jpeg;base64,{jpeg}", alt=description)


def notes(lines: Iterable[str]) -> Markup:
    return join(tag("p.rw-note", line) for line in lines)


def error(text: str | None) -> Markup:
    return tag("p.rw-error", text) if text else Markup()


def empty(title: str, hint: str) -> Markup:
    """A placeholder for a list that has nothing to show."""
    return tag("div.rw-empty", tag("b", title), tag("p", hint))


def table(rows: Sequence[Sequence[str]]) -> Markup:
    """A table, of which the first row holds the headings."""
    lines = []
    for index, row in enumerate(rows):
        cell_tag = "th" if index == 0 else "td"
        lines.append(tag("tr", *(tag(cell_tag, cell) for cell in row)))
    return tag("div.rw-scroll", tag("table.rw-table", *lines))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"


def facts(job: dict[str, object]) -> str:
    """A job's main options on one line."""
    forms = {"model": "{}", "size": "{}", "frames": "{} frames", "steps": "{} steps", "seed": "seed {}"}
    forms |= {"output_size": "delivered at {}", "output_fps": "{} fps"}
    values = {key: f"{value:g}" if isinstance(value, float) else value for key, value in job.items()}
    return " · ".join(form.format(values[key]) for key, form in forms.items() if values.get(key) is not None)


def progress_bar(entry: QueueEntry) -> Markup:
    progress = entry.progress
    if entry.cancelling or not progress or not progress.total:
        text = "Cancelling" if entry.cancelling else "Starting"
        return tag("div.rw-progress", tag("span", text), tag("progress", value=0))
    left = "" if progress.seconds_left is None else f", {duration(progress.seconds_left)} left"
    text = f"{progress.stage.capitalize()}: {progress.done:,} of {progress.total:,}{left}"
    return tag("div.rw-progress", tag("span", text), tag("progress", value=progress.done, max=progress.total))


def job_card(entry: QueueEntry, *buttons: Markup, remarks: Markup | None = None) -> Markup:
    """A queued job's status, prompt, options and progress, with the given buttons and remarks."""
    details = [f"Job {entry.id}"]
    if entry.variants:
        details += [f"Compares {key}: {', '.join(values)}" for key, values in entry.variants.sweep.items()]
    details.append(facts(entry.job))
    if entry.status == "done" and entry.made:
        if entry.made.attention:
            details.append(f"attention {entry.made.attention}")
        details.append(f"took {duration(entry.made.seconds)}")
    text = tag(
        "div.rw-text",
        tag("p.rw-prompt", entry.title),
        tag("p.rw-note", " · ".join(filter(None, details))),
        progress_bar(entry) if entry.status == "running" else None,
        error(on_page(entry.error or "")) if entry.status == "failed" else None,
        remarks,
    )
    status = "held" if entry.is_held else entry.status
    badge = tag(f"span.rw-badge.rw-{status}", status)
    return tag("div.rw-job", badge, text, tag("div.rw-actions", *buttons), data_job=entry.id)
