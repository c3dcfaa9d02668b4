"""The HTML of a clip: its tile in the grid, and its settings in the viewer."""

import re
import time
from typing import Any

from markupsafe import Markup
from rich import filesize

from reelwright.job.options import PROMPTS
from reelwright.ui import markup
from reelwright.ui.fields import label
from reelwright.ui.gallery.clip import Clip, dicts_in, file_name
from reelwright.ui.markup import join, tag

_LONGEST_CAPTION = 300
_GRID_NAME = re.compile(r"\d{8}-\d{6}_compare-")  # a grid has no record, since no one job made it
# The settings that people look for first. The others follow in the record's order.
_FIRST = ("shots", "window_prompts", "model", "model_low", "loras", "seed", "size", "frames", "fps", "steps")


def tile(clip: Clip) -> Markup:
    """A clip in the grid. The script adds what can change: its verdict, and whether it is selected."""
    title = clip.title[:_LONGEST_CAPTION]
    picture = tag("img", src=f"gallery/thumbnail/{clip.id}", alt="", draggable="false")
    facts = markup.facts({key: clip.job.get(key) for key in ("size", "seed")})
    facts = facts or ("A comparison's grid" if _GRID_NAME.match(clip.name) else "No settings")
    buttons = (
        tag(f"button.rwg-{action}", sign, data_action=action, title=name, aria_label=name, tabindex=-1)
        for action, sign, name in (("keep", "\u2713", "Keep"), ("reject", "\u2715", "Reject"))
    )
    return tag(
        "div.rwg-tile",
        tag("button.rwg-picture", picture, data_action="open", aria_label=title, tabindex=-1),
        tag("label.rwg-pick", tag("input", type="checkbox", aria_label="Select", tabindex=-1)),
        tag("div.rwg-caption", tag("p.rwg-title", title, title=title), tag("p.rw-note", facts)),
        tag("div.rwg-verdict", *buttons),
        data_id=clip.id,
    )


def details(clip: Clip, shows_folders: bool) -> Markup:
    """A clip's whole prompt, its file, and every setting in its record."""
    is_folder = clip.file.path.is_dir()
    size = "a folder of frames" if is_folder else filesize.decimal(clip.file.size)
    made = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(clip.file.written, 0) / 1e9))
    file = [clip.file.location if shows_folders else clip.name, f"{size}, {made}"]

    job = {key: clip.job.get(key) for key in _FIRST} | clip.job
    prompt = job.pop("prompt", None)
    rows = [("File", file), *((label(key), _lines(key, value, shows_folders)) for key, value in job.items())]
    for key, name in (("attention", "Attention that ran"), ("finishing", "Finished with"), ("notice", "Licence")):
        rows.append((name, _lines(key, clip.record.get(key), shows_folders=True)))
    listed = (tag("dt", name) + tag("dd", *(tag("p", line) for line in lines)) for name, lines in rows if lines)
    return join(
        [
            tag("p.rwg-prompt", str(prompt)) if prompt else None,
            markup.notes([] if clip.record else ["This video holds no record of its settings."]),
            tag("dl", *listed, data_has_record=bool(clip.record)),
        ]
    )


def _lines(key: str, value: Any, shows_folders: bool) -> list[str]:
    """A setting's value as lines of text. One that is not set has none."""
    if value is None or value in ("", [], {}):
        return []
    if key == "shots":
        return [f"{n}. {_text(key, shot, shows_folders)}" for n, shot in enumerate(dicts_in(value), start=1)]
    if isinstance(value, list) and isinstance(value[0], str | dict):
        return [_text(key, item, shows_folders) for item in value]
    return [_text(key, value, shows_folders)]


def _text(key: str, value: Any, shows_folders: bool) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case str():
            return value if shows_folders or key in PROMPTS else file_name(value)
        case list():
            return ", ".join(_text(key, item, shows_folders) for item in value)
        case dict():  # a LoRA or a shot, whose file or prompt needs no label
            label_of = label if key == "shots" else str.capitalize  # a LoRA's strength is not the job's
            texts = {key: _text(key, item, shows_folders) for key, item in value.items() if item is not None}
            named = (text if key in ("path", "prompt") else f"{label_of(key)}: {text}" for key, text in texts.items())
            return " · ".join(named)
    return str(value).removesuffix(".0")
