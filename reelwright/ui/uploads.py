"""Lets the form's upload boxes take every file that the command line takes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr

from reelwright.ui.events import on
from reelwright.ui.files import is_within, scratch_folder, served_folder
from reelwright.ui.form import Form
from shared.errors import UserError
from shared.media import stills

_NOT_IN_BROWSERS = ("HEIF", "TIFF")

# Gradio's boxes go by the type that the browser guesses from a file's name. On Windows a HEIC or an MKV may have none,
# and an animated WebP is never a video. This gives any file the box's own type, and leaves the judging to our loader.
_TAKE_ANY_FILE = """() => {
    const suffixes = 'SUFFIXES';
    const inputOf = event => event.target.closest?.('.rw-input')?.querySelector('input[type=file]');
    const kindOf = input => input?.accept.match(/(image|video)\\//)?.[1];
    const retype = (event, files) => {
        const kind = kindOf(inputOf(event));
        for (const file of kind ? files ?? [] : []) {
            if (!file.type.startsWith(kind)) Object.defineProperty(file, 'type', {value: `${kind}/unknown`});
        }
    };
    document.addEventListener('change', event => retype(event, event.target.files), true);
    document.addEventListener('drop', event => retype(event, event.dataTransfer.files), true);
    document.addEventListener('click', event => {
        const input = inputOf(event);
        if (kindOf(input) && !input.accept.includes(suffixes)) input.accept += `,${suffixes}`;
    }, true);
}""".replace("SUFFIXES", ",".join(stills.SUFFIXES))


def connect(form: Form, load: Any) -> None:
    load(None, js=_TAKE_ANY_FILE, api_visibility="private")
    for field in form.fields.values():
        if isinstance(field, gr.Image):
            on(field.upload, _viewable, field, field)


def _viewable(upload: str | None) -> Any:
    """A PNG in place of a photo that browsers cannot show. It has the very pixels that the job would have used."""
    if upload and is_within(upload, served_folder()):
        with suppress(UserError), stills.opened(Path(upload)) as image:  # the plan explains a bad file
            if image.format in _NOT_IN_BROWSERS:
                copy = scratch_folder() / f"{Path(upload).stem}.png"
                stills.shown(image).save(copy, compress_level=1)
                return str(copy)
    return gr.skip()
