"""The model and the presets as the form shows them, and the lists from which they are chosen."""

from pathlib import PureWindowsPath
from typing import Literal

from markupsafe import Markup

from reelwright.catalogue.definition import definition_files, read_definitions
from reelwright.job.options import Job
from reelwright.ui import markup
from reelwright.ui.fields import as_text, label
from reelwright.ui.form.offers import Offer, describe_preset, models_for, presets_for, recommended
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.view.controls import command, labelled, when
from reelwright.ui.form.view.lists import describe_loras
from reelwright.ui.markup import join, tag
from reelwright.ui.presets import is_own_preset
from shared.weights.hub import readable_size

_LONGEST_VALUE = 40


def recipe_view(reading: Reading) -> Markup:
    """The buttons that open the two lists, what each preset sets, and the recommendation."""
    is_listed = reading.model and reading.model_name.lower() in definition_files()
    model = reading.model.definition.name if reading.model and is_listed else PureWindowsPath(reading.model_name).name
    presets = " + ".join(PureWindowsPath(name).name for name in reading.presets) or "None"
    pickers = tag("div.rwf-pickers", _opener("model", model), _opener("preset", presets), id="f-pickers")
    cards = [_preset_card(reading, name, job) for name, job in reading.presets.items()]
    return join([pickers, *cards, _recommendation(reading)])


def offers_list(reading: Reading, kind: Literal["model", "preset"]) -> Markup:
    """The models or the presets that suit the task, with the recommended one first."""
    app, task = reading.app, reading.state.task
    best = recommended(app, task)
    if kind == "model":
        offers, best_names, chosen = models_for(app, task), [best.model], [reading.model_name]
    else:
        offers, best_names, chosen = presets_for(app, task), best.presets, reading.state.presets
    offers.sort(key=lambda offer: offer.name not in best_names)
    return join(_offer(kind, offer, offer.name in best_names, offer.name in chosen) for offer in offers)


def short(key: str, text: str) -> str:
    """A key and its value, for a summary."""
    text = " ".join(text.split())
    return f"{label(key)} {text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + '…'}"


def _opener(kind: str, chosen: str) -> Markup:
    id = f"f-{kind}"
    attributes = {"data_do": "pick", "data_value": kind, "aria_haspopup": "dialog", "aria_describedby": f"{id}-chosen"}
    button = tag("button.rwf-picker", tag("span", chosen, id=f"{id}-chosen"), type="button", id=id, **attributes)
    return labelled(id, label(kind), button)


def _preset_card(reading: Reading, name: str, job: Job) -> Markup:
    stated = {key: value for key, value in job.given().items() if key not in ("model", "loras", "shots")}
    in_force = [key for key in stated if not reading.state.has(key)]
    lines = [" · ".join(short(key, as_text(key, stated[key])) for key in in_force)]
    lines += [f"LoRA: {line}" for line in describe_loras(job.loras or ())]
    is_shared = reading.app.path_policy.is_remote
    description = describe_preset(name) if reading.app.path_policy.allows_preset(name) else ""
    text = join([tag("p", tag("b", f"{name}: "), description), markup.notes(filter(None, lines))])
    buttons = [command("Remove", "remove-preset", data_value=name, aria_label=f"Remove the preset {name}")]
    if is_own_preset(name) and not is_shared:
        question = f'Delete the preset "{name}" for good?'
        buttons.append(command("Delete…", "delete-preset", ".rw-danger", data_value=name, data_confirm=question))
    return tag("div.rwf-preset", tag("div.rw-actions", *buttons), text)


def _recommendation(reading: Reading) -> Markup | None:
    best = recommended(reading.app, reading.state.task)
    if best.model == reading.model_name and set(best.presets) <= set(reading.presets):
        return None
    title = describe_preset(best.presets[0]) if best.presets else read_definitions()[best.model].name
    text = f"Recommended on {reading.app.runner.machine.name}: {title}. "
    return tag("p.rw-note", text, command("Use it", "recommended", ".rwf-link"), id="f-recommended")


def _offer(kind: str, offer: Offer, is_recommended: bool, is_chosen: bool) -> Markup:
    title, detail = (offer.title, offer.name) if kind == "model" else (offer.name, offer.title)
    badges = [
        tag("span.rwf-tag.rwf-best", "Recommended") if is_recommended else None,
        tag("span.rwf-tag", "Restricted licence") if offer.has_licence else None,
        tag("span.rwf-tag", f"{readable_size(offer.download)} to download") if offer.download else None,
        tag("span.rwf-tag.rwf-ready", "On disk") if offer.download == 0 else None,
    ]
    text = tag("span.rw-text", tag("b", title), " ", tag("span.rw-note", detail), " ")
    attributes = {"type": "button", "data_do": kind, "data_value": offer.name}
    return tag("button.rwf-offer", text, *badges, **attributes, **when(aria_current=is_chosen and "true"))
