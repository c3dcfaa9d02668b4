"""The form's two lists: shots and LoRAs."""

from collections.abc import Iterable
from pathlib import PureWindowsPath

from markupsafe import Markup

from reelwright.catalogue.local_files import loras_folder
from reelwright.job.lora import Lora
from reelwright.job.options import COMMON_TO_SHOTS, INPUTS, Job
from reelwright.ui import markup
from reelwright.ui.fields import as_text
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.state import LoraRow, Part
from reelwright.ui.form.view.controls import checkbox, command, control_id, labelled, option, select, when
from reelwright.ui.form.view.inputs import adder, file_box
from reelwright.ui.lora_list import listed_loras
from reelwright.ui.markup import join, tag

_EXPERTS = [("", "auto"), ("high", "high noise"), ("low", "low noise")]
_SHOT_KEYS = [key for key in Job.model_fields if key not in (*COMMON_TO_SHOTS, "prompt", "seconds")]
_CROSS = "\N{MULTIPLICATION SIGN}"


def shots_view(reading: Reading) -> Markup | None:
    shots = reading.state.shots
    if not shots:
        return None
    return tag("div.rwf-shots", *(_shot(reading, shot, index) for index, shot in enumerate(shots)), id="f-shots")


def loras_view(reading: Reading, part: Part) -> Markup:
    """A row for each LoRA that the user chose, and a button to add one."""
    rows = [_lora(part, row, number) for number, row in enumerate(part.loras, start=1)]
    add = command("Add a LoRA", "add-lora", id=control_id(part, "loras"), data_part=part.id)
    return tag("div.rwf-loras.rwf-wide", *rows, tag("div", add, id=f"f-{part.id}-add-lora"), id=f"f-{part.id}-rows")


def lora_names(reading: Reading) -> Markup:
    """The names that a LoRA's box suggests, and where more come from."""
    has_rows = any(part.loras for part in (reading.state, *reading.state.shots))
    names = listed_loras(reading.app.settings) if has_rows else ()
    where = f"Put LoRA files in {loras_folder()}, or add a folder on the Models tab."
    if reading.app.path_policy.is_remote:
        where = "A shared page takes only the LoRAs that the box suggests."
    hint = f"{where} A strength may be a list that is spread over the steps, like 1,0.5."
    suggestions = tag("datalist", *(tag("option", value=name) for name in names), id="f-lora-names")
    return tag("div.rwf-wide", suggestions, markup.notes([hint]), id="f-lora-hint")


def describe_loras(loras: Iterable[Lora]) -> list[str]:
    """Each LoRA's file, with its expert and its strength."""

    def describe(lora: Lora) -> str:
        strength = as_text("strength", lora.model_dump(mode="json")["strength"])
        expert = f", {lora.expert} noise" if lora.expert else ""
        name = lora.path.removesuffix(".safetensors") if lora.repo else PureWindowsPath(lora.path).stem
        return f"{name} (strength {strength}{expert})"

    return [describe(lora) for lora in loras]


def _shot(reading: Reading, shot: Part, index: int) -> Markup:
    def button(sign: str, title: str, do: str, value: str = "", is_disabled: bool = False) -> Markup:
        names = {"id": f"f-{shot.id}-{do}-{value}", "aria_label": title, "title": title}
        disabled = when(aria_disabled=is_disabled and "true")  # unlike `disabled`, this keeps the focus
        return command(sign, do, ".rwf-icon", data_part=shot.id, data_value=value, **names, **disabled)

    is_last = index == len(reading.state.shots) - 1
    buttons = [
        button("↑", "Move up", "move-shot", "up", is_disabled=index == 0),
        button("↓", "Move down", "move-shot", "down", is_disabled=is_last),
        button(_CROSS, "Remove the shot", "remove-shot"),
    ]
    head = tag("div.rwf-shot-head", tag("b", f"Shot {index + 1}"), _how_it_starts(shot, index), *buttons)
    blank = reading.state.text("prompt") or "What this shot shows"
    seconds = reading.state.text("seconds") or reading.usual_seconds()
    main = option(reading, shot, "prompt", False, blank), option(reading, shot, "seconds", False, seconds)
    shown = [key for key in _SHOT_KEYS if key in shot.added or shot.has(key) or (key == "loras" and shot.loras)]
    taken = reading.traits.inputs if reading.traits else INPUTS
    others = [key for key in _SHOT_KEYS if key not in shown and (key in taken or key not in INPUTS)]
    own = [_shot_control(reading, shot, key) for key in shown]
    return tag(
        "div.rwf-shot",
        head,
        tag("div.rwf-shot-main", *main),
        tag("div.rwf-grid", *own, id=f"f-{shot.id}-own") if own else None,
        adder(shot, "Add an image or an option", others),
        id=f"shot-{shot.id}",
        role="group",
        aria_label=f"Shot {index + 1}",
    )


def _how_it_starts(shot: Part, index: int) -> Markup:
    if index == 0 or shot.has("image"):
        return tag("span.rw-note", "Starts from its image" if shot.has("image") else "")
    return checkbox(shot, "cut", "Start with a cut", shot.text("cut") == "on")


def _shot_control(reading: Reading, shot: Part, key: str) -> Markup:
    if key == "loras":
        return loras_view(reading, shot)
    return file_box(reading, shot, key) if key in INPUTS else option(reading, shot, key, has_hint=False)


def _lora(part: Part, row: LoraRow, number: int) -> Markup:
    def setting(key: str) -> dict[str, object]:
        place = {"data_part": part.id, "data_row": row.id}
        return {"id": f"f-lora-{row.id}-{key}", "data_do": "set-lora", "data_key": key, **place}

    def field(key: str, title: str, control: Markup) -> Markup:
        return labelled(f"f-lora-{row.id}-{key}", title, control)

    name = tag(
        "input", type="text", value=row.name, list="f-lora-names", placeholder="Type to search", **setting("name")
    )
    strength = tag("input", type="text", value=row.strength, placeholder="1", **setting("strength"))
    remove = command(
        _CROSS, "remove-lora", ".rwf-icon", data_part=part.id, data_row=row.id, aria_label=f"Remove LoRA {number}"
    )
    controls = [
        field("name", f"LoRA {number}", name),
        field("strength", "Strength", strength),
        field("expert", "Expert", select(_EXPERTS, row.expert, **setting("expert"))),
    ]
    return tag("div.rwf-lora", join(controls), remove, id=f"f-lora-{row.id}")
