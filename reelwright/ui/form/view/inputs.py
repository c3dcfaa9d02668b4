"""The boxes for images, videos and sound, and the preview of what a control video becomes."""

import zlib
from pathlib import Path, PureWindowsPath
from urllib.parse import quote

from markupsafe import Markup

from reelwright.job.options import INPUTS, PREPARES
from reelwright.ui import markup
from reelwright.ui.fields import IMAGES, OPTIONS_OF_INPUT, label
from reelwright.ui.files import is_within, naming_uploads, scratch_folder, served_folder
from reelwright.ui.form.planning import planned
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.state import Part
from reelwright.ui.form.view.controls import checkbox, command, control_id, option, select, when
from reelwright.ui.markup import join, tag
from reelwright.ui.wording import on_page
from shared.errors import UserError
from shared.media import stills

# A file chooser goes by suffix for the formats that the system has no type for.
_STILLS = ",".join(["image/*", *stills.SUFFIXES])
_ACCEPTS = dict.fromkeys(IMAGES, _STILLS) | {"audio": "audio/*,video/*,.mkv,.opus,.flac"}
_MOVING = f"video/*,.mkv,.webm,.mov,.mts,{_STILLS}"


def inputs_view(reading: Reading) -> Markup:
    """The task's inputs, with the options of those that are given."""
    state = reading.state
    boxes = [file_box(reading, state, key) for key in reading.inputs]
    keys = [key for keys in OPTIONS_OF_INPUT.values() for key in keys if reading.applies(key)]
    options = [_keep_source(reading) if key == "keep_source" else option(reading, state, key) for key in keys]
    return join(
        [
            tag("div.rwf-inputs", *boxes, id="f-inputs") if boxes else None,
            tag("div.rwf-grid", *options, id="f-input-options") if options else None,
            _preview_button(reading),
        ]
    )


def more_inputs(reading: Reading) -> Markup | None:
    """A list from which to add an input that the model takes, and that the task does not show."""
    others = [key for key in (reading.traits.inputs if reading.traits else INPUTS) if key not in reading.inputs]
    return adder(reading.state, "Add an input", others) if others and reading.task.needs else None


def adder(part: Part, title: str, keys: list[str]) -> Markup:
    """A list of keys, and a button that adds the control of the chosen one."""
    id = control_id(part, "adder")
    keys_list = select([("", f"{title}…"), *((key, label(key)) for key in keys)], "", id=id, aria_label=title)
    add = command("Add", "add-option", id=f"{id}-button", data_part=part.id, data_from=id)
    return tag("span.rwf-adder", keys_list, add, id=f"{id}-box")


def file_box(reading: Reading, part: Part, key: str) -> Markup:
    """An input with its files. One is chosen with the button, or dropped on the box."""
    paths = part.files.get(key, [])
    title = "Sound track" if key == "audio" else label(key)
    is_list = key == "reference_images"
    takes_several = is_list or (key == "image" and part is reading.state)
    chooser = tag(
        "input", type="file", accept=_ACCEPTS.get(key, _MOVING), tabindex=-1, hidden="", **when(multiple=takes_several)
    )
    verb = "Replace" if paths and not is_list else "Choose"
    choose = command(verb, "choose-file", id=control_id(part, key), aria_label=f"{verb}: {title}")
    files = [_file(reading, part, key, path, title) for path in paths]
    if not paths:
        inherited, preset = reading.inherited(key)
        is_presets = preset and part is reading.state and key != "audio"
        hint = "Drop a photo, or several for a video each" if takes_several and not is_list else "Drop a file here"
        files = [tag("p.rw-note", f"From {preset}: {inherited}" if is_presets else hint)]
    return tag(
        "div.rw-input" + (".rwf-filled" if paths else ""),
        tag("div.rwf-input-head", tag("b", title), choose, chooser),
        tag("div.rwf-files", *files),
        id=key if part is reading.state else f"shot-{part.id}-{key}",
        data_key=key,
        data_part=part.id,
    )


def control_preview(reading: Reading) -> Markup:
    """The control video and the reference images as the model will be given them, or why they cannot be made."""
    from reelwright.control.preview import preview_control  # few jobs need it

    try:
        with naming_uploads():
            task = planned(reading, reading.app.repeats_of(reading.first_job())[0])
            preview = preview_control(task, reading.app.settings, scratch_folder())
    except UserError as error:
        return markup.error(on_page(str(error)))
    playing = {"autoplay": "", "loop": "", "muted": "", "controls": "", "playsinline": ""}
    video = tag("video", src=_url("video", preview.video), **playing) if preview.video else None
    images = [tag("img", src=_url("picture", path), alt="A reference image") for path in preview.references]
    return join([tag("div.rwf-files", video, *images), markup.notes(map(on_page, preview.notices))])


def _file(reading: Reading, part: Part, key: str, path: str, title: str) -> Markup:
    name = PureWindowsPath(path).name  # this splits at either slash
    picture = None
    if reading.is_gone(path):
        picture = markup.error("No longer there")
    elif key != "audio" and is_within(path, served_folder()):
        picture = _picture(path)
    remove = command(
        "\N{MULTIPLICATION SIGN}",
        "remove-file",
        ".rwf-icon",
        data_key=key,
        data_part=part.id,
        data_value=path,
        aria_label=f"Remove: {title}",
    )
    return tag("figure", picture, tag("figcaption", tag("span", name, title=name), remove))


def _picture(path: str) -> Markup:
    if Path(path).suffix.lower() in stills.SUFFIXES:
        return tag("img", src=_url("picture", path), alt="", loading="lazy")
    player = {"controls": "", "preload": "none", "playsinline": "", "tabindex": -1}
    return tag("video", src=_url("video", path), poster=_url("picture", path), **player)


def _url(route: str, path: str | Path) -> str:
    return f"form/{route}?path={quote(str(path), errors='replace')}"


def _keep_source(reading: Reading) -> Markup:
    title = f"{label('keep_source')} before the new part"
    return checkbox(reading.state, "keep_source", title, reading.keeps_video, unticked="off")


def _preview_button(reading: Reading) -> Markup | None:
    """The button, and the place for its preview. That has an id of its own for each set of inputs, so none is stale."""
    if not any(map(reading.is_given, ("control_video", "reference_images"))):
        return None
    keys = (*PREPARES, "size", "shape", "resolution", "seconds", "frames", "fps")
    shown = [(part.files, [part.text(key) for key in keys]) for part in (reading.state, *reading.state.shots)]
    place = tag("div.rwf-preview", id=f"f-preview-{zlib.crc32(ascii(shown).encode())}", data_kept="", role="status")
    return tag("div", command("Preview what the model is given", "preview", id="f-preview"), place, id="f-previewing")
