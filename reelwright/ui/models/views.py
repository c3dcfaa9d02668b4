"""The HTML of the Models tab. A shared page shows no folders, and no button that its users may not press."""

from collections.abc import Sequence

from markupsafe import Markup

from models.family import LORA
from reelwright.catalogue.downloads import Removal
from reelwright.catalogue.finding_words import describe, describe_storage
from reelwright.catalogue.findings import Finding
from reelwright.catalogue.library import model_path
from reelwright.catalogue.licence import NO_RIGHTS
from reelwright.ui import markup
from reelwright.ui.activity import activity_card
from reelwright.ui.markup import button, join, tag
from reelwright.ui.models.inventory import Folder, Item, Part
from reelwright.ui.models.manager import ModelManager
from reelwright.ui.question import question
from reelwright.ui.wording import on_page
from shared.weights.hub import readable_size

MAX_FILES_SHOWN = 200  # in each list of found files
_HEADINGS = {"model": "Models", "preset": "Presets, with their models and LoRAs", "network": "Helper networks"}


def catalogue(manager: ModelManager) -> Markup:
    """A row for each item, under its kind."""
    items = sorted(manager.inventory().items, key=_rank, reverse=True)
    sections = []
    for kind, heading in _HEADINGS.items():
        rows = [_item_row(manager, item) for item in items if item.kind == kind]
        sections.append(tag("section", tag("h2.rw-heading", heading), tag("div.rw-list", *rows)))
    return join(sections)


def _rank(item: Item) -> tuple[bool, bool, str]:
    """Higher for what is ready, then for a transformer that the user owns, then for a newer release, like "wan2.2"."""
    is_owned = any(part.role == "transformer" and part.state == "found" for part in item.parts)
    return item.is_complete, is_owned, item.name.partition("-")[0] if item.kind == "model" else ""


def _item_row(manager: ModelManager, item: Item) -> Markup:
    if item.error:
        badge, about = tag("span.rw-badge.rw-failed", "problem"), markup.error(on_page(item.error))
    else:
        is_ready = item.is_complete and not item.licence
        badge = tag("span.rw-badge.rw-done", "ready") if is_ready else tag("span.rw-badge", _lack(item))
        about = tag("details", tag("summary", _sizes(item)), _part_list(item, manager.is_remote))
    text = tag("div.rw-text", tag("p", tag("b", item.title)), about)
    if manager.is_busy(item.name):
        buttons = [tag("span.rw-note", f"{manager.activities[item.name].title.split()[0]}…")]
    else:
        buttons = _item_buttons(item, manager.is_remote)
    return tag("div.rw-job", badge, text, tag("div.rw-actions", *buttons), data_item=item.name)


def _lack(item: Item) -> str:
    return "licence" if item.is_complete else readable_size(item.to_fetch)


def _sizes(item: Item) -> str:
    sizes = [item.name]
    for state, words in (("downloaded", "downloaded"), ("found", "found on disk"), ("to fetch", "to fetch")):
        if size := sum(part.bytes for part in item.parts if part.state == state):
            sizes.append(f"{readable_size(size)} {words}")
    return " · ".join(sizes)


def _part_list(item: Item, is_remote: bool) -> Markup:
    def row(part: Part) -> Markup:
        facts = tag("p", f"{part.role}: {part.state}, {readable_size(part.bytes)}")
        return tag("div.rw-part", facts, markup.notes([part.path.name if is_remote else str(part.path)]))

    return join(map(row, item.parts)) or markup.notes(["Your own file is used."])


def _item_buttons(item: Item, is_remote: bool) -> list[Markup]:
    labels = {}  # by action
    if item.removable and not is_remote:
        labels["ask-remove"] = "Remove"
    if item.is_own_preset and not is_remote:
        labels["ask-delete-preset"] = "Delete preset"
    if item.licence:
        labels["ask-licence"] = "Licence"
    elif item.is_complete and item.kind != "network":
        labels[f"use-{item.kind}"] = "Use"
    elif not item.is_complete and not item.error:
        labels["download"] = "Download"
    return [button(label, action, item.name, f"{label}: {item.name}") for action, label in labels.items()]


def tray(manager: ModelManager) -> Markup:
    """The downloads and removals that run or have failed."""
    activities = list(manager.activities.items())
    return join(activity_card(each, name) for name, each in activities if each.is_running or each.error)


def folders(manager: ModelManager) -> Markup:
    heading = tag("h2.rw-heading", "Your folders")
    if manager.is_remote:
        return join([heading, markup.notes(["Folders cannot be changed while the page is shared."])])
    rows = [_folder_row(folder) for folder in manager.inventory().folders]
    hint = "Add your ComfyUI or WanGP folder, or any folder of weights. Its files are used in place, and never changed."
    return join([heading, markup.notes([hint]), tag("div.rw-list", *rows) if rows else None])


def _folder_row(folder: Folder) -> Markup:
    has_weights = folder.checkpoints or folder.loras or folder.other_parts
    found = tag("p.rw-note" if has_weights else "p.rw-warning", found_in(folder))
    drop = button("Stop using", "drop-folder", folder.path, f"Stop using {folder.path}")
    return tag("div.rw-job", tag("div.rw-text", tag("p", folder.path), found), tag("div.rw-actions", drop))


def found_in(folder: Folder) -> str:
    """What a folder holds, as a sentence."""
    if not folder.exists:
        return "This is not a folder now. Is its disk connected?"
    counts = {"checkpoint": folder.checkpoints, "LoRA": folder.loras, "other part": folder.other_parts}
    found = [f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
    return f"Found {', '.join(found)}." if found else "No weights of a video model were found in it."


def files(manager: ModelManager) -> Markup:
    """The user's own files: checkpoints in view, and the rest folded."""
    inventory = manager.inventory()
    checkpoints = [each for each in inventory.findings if each.contents.part == "transformer"]
    loras = [each for each in inventory.findings if each.contents.part == LORA]
    others = [each for each in inventory.findings if each.contents.part not in ("transformer", LORA)]
    unusable = [] if manager.is_remote else [tag("div.rw-job", markup.notes([line])) for line in inventory.passed_over]

    def rows(findings: Sequence[Finding]) -> list[Markup]:
        return [_file_row(finding, manager.is_remote) for finding in findings]

    return join(
        [
            _folded("Checkpoints", rows(checkpoints), is_open=True),
            _folded("LoRAs", rows(loras)),
            _folded("Encoders, VAEs and tokenizers", rows(others)),
            _folded("Passed over", unusable),
        ]
    )


def _file_row(finding: Finding, is_remote: bool) -> Markup:
    path = model_path(finding.entry.path)
    facts = f"{readable_size(finding.entry.bytes)} · {describe_storage(finding)} · {describe(finding)}"
    text = tag("div.rw-text", tag("p", path.name, title="" if is_remote else path), markup.notes([facts]))
    # A low-noise expert is found from its high-noise partner, and a shared page takes no path as a model.
    can_be_chosen = finding.contents.part == "transformer" and finding.expert != "low" and not is_remote
    use = button("Use", "use-model", path, f"Use: {path.name}") if can_be_chosen else None
    return tag("div.rw-job", text, tag("div.rw-actions", use))


def _folded(title: str, rows: Sequence[Markup], is_open: bool = False) -> Markup | None:
    if not rows:
        return None
    more = [f"And {len(rows) - MAX_FILES_SHOWN:,} more."] if len(rows) > MAX_FILES_SHOWN else []
    content = tag("summary.rw-heading", f"{title} ({len(rows):,})"), tag("div.rw-list", *rows[:MAX_FILES_SHOWN])
    return tag("details", *content, markup.notes(more), **({"open": ""} if is_open else {}))


def removal_question(item: Item, removal: Removal) -> Markup:
    lines = [f"This frees {readable_size(removal.bytes)}. Files in your own folders are never deleted."]
    if removal.kept:
        others = dict.fromkeys(id for part in removal.kept for id in part.needed_by)
        lines.append(f"{readable_size(sum(part.bytes for part in removal.kept))} stays, for {', '.join(others)}.")
    title = f"Delete the downloads of {item.name}?"
    return question(title, join(tag("p", line) for line in lines), button("Delete", "remove", item.name))


def preset_question(item: Item) -> Markup:
    text = tag("p", "Its file is deleted. Videos that were made with it keep their settings.")
    return question(f'Delete the preset "{item.name}"?', text, button("Delete", "delete-preset", item.name))


def licence_question(item: Item, is_remote: bool) -> Markup:
    """The licence's terms. Nothing of the model is fetched until they are accepted."""
    if not (licence := item.licence):
        return Markup()
    link = tag("a", licence.url, href=licence.url, target="_blank", rel="noopener noreferrer")
    last = "It can be accepted only on the machine that serves this page." if is_remote else NO_RIGHTS
    terms = join([tag("p", licence.warning), tag("p", "Read the licence: ", link), tag("p", last)])
    accept = None if is_remote else button("I have read it, and accept", "accept-licence", item.name)
    return question(f"The licence of {item.title}", terms, accept)


def welcome(installs: Sequence[str]) -> Markup:
    """The first start's offer to use the weights that the user has already."""
    text = tag("p", tag("b", "Already have ComfyUI or WanGP? "), "Its models and LoRAs can be used where they are.")
    buttons = [button(f"Use {path}", "add-folder", path) for path in installs]
    buttons += [button("Choose a folder", "choose", ""), button("No, thanks", "decline", "")]
    return tag("div.rw-card.rw-bar", text, tag("div.rw-actions", *buttons))
