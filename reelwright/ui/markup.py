"""The page's own HTML. Text becomes markup only through `tag`, which escapes it."""

from collections.abc import Iterable, Sequence
from html import escape

from reelwright.queue.entry import QueueEntry


class Markup(str):
    """Already safe."""


def join(parts: Iterable[str | None]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else escape(part) for part in parts if part))


def tag(name: str, *children: str | None, **attributes: object) -> Markup:
    """`name` may carry classes, as in "div.card.wide". In attributes, _ stands for -."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    opening = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{opening}>" + ("" if name == "img" else f"{join(children)}</{name}>"))


def button(label: str, action: str, id: object, hint: str = "") -> Markup:
    return tag("button.rw-button", label, data_action=action, data_id=id, title=hint or label, aria_label=hint or label)


def picture(jpeg: str, description: str) -> Markup:
    return tag("img", src=f"data:image/jpeg;base64,{jpeg}", alt=description)


def notes(lines: Iterable[str]) -> Markup:
    return join(tag("p.rw-note", line) for line in lines)


def error(text: str | None) -> Markup:
    return tag("p.rw-error", text) if text else Markup()


def empty(title: str, hint: str) -> Markup:
    return tag("div.rw-empty", tag("b", title), tag("p", hint))


def table(rows: Sequence[Sequence[str]]) -> Markup:
    """The first row holds the headings."""
    lines = (tag("tr", *(tag("td" if number else "th", cell) for cell in row)) for number, row in enumerate(rows))
    return tag("div.rw-scroll", tag("table.rw-table", *lines))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def facts(job: dict[str, object]) -> str:
    forms = {"model": "{}", "size": "{}", "frames": "{} frames", "steps": "{} steps", "seed": "seed {}"}
    return " · ".join(form.format(job[key]) for key, form in forms.items() if job.get(key) is not None)


def progress_bar(entry: QueueEntry) -> Markup:
    progress = entry.progress
    if entry.cancelling or not progress or not progress.total:
        return tag(
            "div.rw-progress", tag("span", "Cancelling" if entry.cancelling else "Starting"), tag("progress", value=0)
        )
    left = "" if progress.seconds_left is None else f", {duration(progress.seconds_left)} left"
    text = f"{progress.stage.capitalize()}: {progress.done:,} of {progress.total:,}{left}"
    return tag("div.rw-progress", tag("span", text), tag("progress", value=progress.done, max=progress.total))


def job_card(entry: QueueEntry, *buttons: Markup) -> Markup:
    kind = f"Compares {entry.variants.key}: {', '.join(entry.variants.values)} · " if entry.variants else ""
    made = entry.made if entry.status == "done" else None
    ran = f" · attention {made.attention}" if made and made.attention else ""
    took = f" · took {duration(made.seconds)}" if made else ""
    text = tag(
        "div.rw-text",
        tag("p.rw-prompt", str(entry.job.get("prompt", ""))),
        tag("p.rw-note", f"Job {entry.id} · {kind}{facts(entry.job)}{ran}{took}"),
        progress_bar(entry) if entry.status == "running" else None,
        error(entry.error) if entry.status == "failed" else None,
    )
    badge = tag(f"span.rw-badge.rw-{entry.status}", entry.status)
    return tag("div.rw-job", badge, text, tag("div.rw-actions", *buttons), data_job=entry.id)
