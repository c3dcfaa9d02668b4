"""The control for one option, and the buttons. Their `data-` attributes are the `Action` that the script sends."""

from collections.abc import Sequence

from markupsafe import Markup

from reelwright.job.options import PROMPTS
from reelwright.ui import fields
from reelwright.ui.finishing_list import METHOD_KEYS, listed_methods
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.state import Part
from reelwright.ui.markup import tag
from reelwright.ui.wording import on_page
from shared.attention.modes import modes

Options = Sequence[tuple[str, str]]  # each is a value and its title

# What a blank control stands for, where that is no fixed value.
_UNSTATED = {
    "seed": "random",
    "repeat": "1",
    "audio": "its own, if any",
    "output_fps": "as made",
    "output_size": "as made",
    "interpolator": "auto",
    "upscaler": "lanczos",
    "metadata": "full",
    "control": "pictures as they are",
    "remove_background": "none",
    "grow_mask": "0",
    "name": "made from the prompt",
}


def when(**attributes: object) -> dict[str, object]:
    """Those of the attributes that are true. HTML takes `disabled="False"` for disabled."""
    return {name: value for name, value in attributes.items() if value}


def command(text: str, do: str, classes: str = "", **attributes: object) -> Markup:
    """A button that sends the action `do`."""
    return tag(f"button.rw-button{classes}", text, type="button", data_do=do, **attributes)


def control_id(part: Part, key: str) -> str:
    return f"f-{part.id}-{key}"


def labelled(id: str, title: str, control: Markup, *below: Markup | None, classes: str = "") -> Markup:
    return tag(f"div.rwf-field{classes}", tag("label", title, **{"for": id}), control, *below, id=f"{id}-field")


def select(options: Options, chosen: str, **attributes: object) -> Markup:
    if chosen not in dict(options):
        options = [*options, (chosen, chosen)]
    items = (tag("option", title, value=value, **when(selected=value == chosen)) for value, title in options)
    return tag("select", *items, **attributes)


def checkbox(part: Part, key: str, title: str, is_ticked: bool, unticked: str = "") -> Markup:
    attributes = _setting(part, key) | when(checked=is_ticked)
    return tag("label.rwf-check", tag("input", type="checkbox", data_unticked=unticked, **attributes), title)


def choice(part: Part, key: str, title: str, options: Options) -> Markup:
    """A list for one of the form's own keys, which are no keys of a job."""
    return labelled(control_id(part, key), title, select(options, part.text(key), **_setting(part, key)))


def option(reading: Reading, part: Part, key: str, has_hint: bool = True, blank: str | None = None) -> Markup:
    """The control for a job's key. While it is blank it shows what it stands for, or else `blank`."""
    id = control_id(part, key)
    text = part.values.get(key, "")
    problem = reading.problem(part, key)
    note = problem and on_page(problem).removeprefix(f"{fields.label(key)}: ")
    note = note or (on_page(fields.hint(key)) if has_hint else "")
    attributes = _setting(part, key) | when(aria_describedby=note and f"{id}-note", aria_invalid=problem and "true")
    blank = stands_for(reading, part, key) if blank is None else blank

    if options := _options(reading, key):
        default = blank if reading.inherited(key).preset else f"{blank or 'off'} (default)"
        control = select([("", default), *options], text, **attributes)
    elif key in PROMPTS:
        rows = 3 if key == "prompt" and not part.id else 2
        control = tag("textarea", f"\n{text}", rows=rows, placeholder=blank, **attributes)  # HTML drops a first newline
    else:
        control = tag("input", type="text", value=text, placeholder=blank, autocomplete="off", **attributes)
    below = tag("p.rw-error" if problem else "p.rw-note", note, id=f"{id}-note") if note else None
    classes = (".rwf-wide" if key in PROMPTS else "") + (".rwf-set" if part.has(key) else "")
    return labelled(id, fields.label(key), control, below, classes=classes)


def stands_for(reading: Reading, part: Part, key: str) -> str:
    """What holds while the control is blank, in words. A preset's value names its preset."""
    state = reading.state
    if part is not state and state.has(key) and key != "seed":
        return state.text(key)
    if key == "size" and (state.has("shape") or state.has("resolution")):
        return "by Shape and Resolution"
    if key == "frames" and (state.has("seconds") or part.has("seconds")):
        return "by Seconds"
    value, preset = reading.inherited(key)
    if key == "size" and not preset and reading.follows_an_input:
        return "the shape of the input"
    text = fields.as_text(key, value) or _UNSTATED.get(key, "")
    if not text and key not in PROMPTS and not fields.choices(key):
        return "automatic"
    return f"{text} ({preset})" if preset else text


def _options(reading: Reading, key: str) -> Options:
    if key in METHOD_KEYS:
        return [(name, name) for name in listed_methods(key, reading.app.settings)]
    names = fields.choices(key) or ()
    if key == "attention":
        missing = [name for name, mode in modes().items() if not mode.installed()]
        suited = [name for name in names if fields.suits_model(name, reading.traits)]
        return [(name, f"{name} (not installed)" if name in missing else name) for name in suited]
    return [(name, fields.choice_title(key, name)) for name in names]


def _setting(part: Part, key: str) -> dict[str, object]:
    return {"id": control_id(part, key), "data_do": "set", "data_key": key, "data_part": part.id}
