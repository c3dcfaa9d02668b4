"""The whole form, from top to bottom."""

from pathlib import Path

from markupsafe import Markup

from reelwright.job.values import SOURCE
from reelwright.resolve.media import SETS_LENGTH
from reelwright.ui import markup
from reelwright.ui.fields import GROUPS, as_text
from reelwright.ui.files import is_within, naming_uploads, served_folder
from reelwright.ui.form.batch_file import batch_items, first_few, is_sheet, unreadable
from reelwright.ui.form.planning import verdict_on
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.shapes import RESOLUTIONS, SHAPES
from reelwright.ui.form.tasks import TASKS
from reelwright.ui.form.view.controls import checkbox, choice, command, labelled, option, stands_for
from reelwright.ui.form.view.inputs import file_box, inputs_view, more_inputs
from reelwright.ui.form.view.lists import lora_names, loras_view, shots_view
from reelwright.ui.form.view.pickers import recipe_view, short
from reelwright.ui.form.view.plan import bar_view, licence_view, notices_view
from reelwright.ui.markup import join, tag
from reelwright.ui.wording import on_page
from shared.errors import UserError


def form_view(reading: Reading, said: str = "", refusal: str = "") -> Markup:
    verdict = verdict_on(reading)
    return join(
        [
            _editing(reading),
            _report(reading),
            _batch(reading),
            _tasks(reading),
            recipe_view(reading),
            licence_view(reading, verdict.licence),
            inputs_view(reading),
            _prompt(reading),
            _essentials(reading),
            notices_view(verdict),
            tag("div.rwf-groups", *_groups(reading), id="f-groups"),
            bar_view(reading, verdict, said, refusal),
        ]
    )


def _editing(reading: Reading) -> Markup | None:
    if not (id := reading.state.editing):
        return None
    text = f"You are editing job {id}, which waits for up to an hour. When you save or stop, your form comes back."
    return tag("div.rwf-notice", tag("p", text), id="editing")


def _report(reading: Reading) -> Markup:
    """What the last action did besides the obvious."""
    state = reading.state
    lines = markup.notes(map(on_page, state.report))
    undo = command("Undo", "undo", id="f-undo") if state.before_loading else None
    if not (lines or undo):
        return tag("div", id="report", role="status")
    text = tag("div.rw-text", lines or markup.notes(["The form is filled in."]))
    close = command("\N{MULTIPLICATION SIGN}", "dismiss", ".rwf-icon", aria_label="Dismiss")
    return tag("div.rwf-notice.rwf-row", text, undo, close, id="report", role="status")


def _batch(reading: Reading) -> Markup | None:
    """The offer to queue a batch file that was dropped."""
    if not reading.state.batch or not is_within(path := Path(reading.state.batch), served_folder()):
        return None
    try:
        with naming_uploads():
            items = batch_items(reading.app, path)
    except UserError as error:
        return tag("div.rwf-notice", markup.error(on_page(str(error))), command("Close", "close-batch"), id="batch")
    problems = unreadable(items, path)
    count = len(items) - len(problems)
    jobs = "1 job" if count == 1 else f"{count:,} jobs"
    hint = "A job that names a model runs as it is written. Any other takes what it leaves out from the form."
    errors = [markup.error(on_page(problem)) for problem in first_few(problems)]
    text = join([tag("p", f'"{path.name}" holds {jobs}.'), markup.notes([hint]), *errors])
    queue = command(f"Queue {jobs}", "queue-batch", ".rw-primary", id="f-queue-batch") if count else None
    first = None if is_sheet(path) else command("Open the first", "open-batch")
    buttons = tag("div.rw-actions", queue, first, command("Close", "close-batch"))
    return tag("div.rwf-notice", text, buttons, id="batch")


def _tasks(reading: Reading) -> Markup:
    buttons = [
        command(
            task.title, "task", id=f"f-task-{name}", data_value=name, aria_pressed=str(task is reading.task).lower()
        )
        for name, task in TASKS.items()
    ]
    row = tag("div.rwf-tasks", *buttons, role="group", aria_label="Task")
    return tag("div", row, markup.notes([reading.task.description]), id="f-tasks")


def _prompt(reading: Reading) -> Markup:
    """The prompt, and all that can take its place. None of that is ever folded away."""
    state = reading.state
    blank = stands_for(reading, state, "prompt") or "What the video shows"
    if state.shots:
        blank = "For the shots that have none of their own"
    elif reading.applies("driving_video"):
        blank = "How the character and the background look. The movement comes from the video."
    window_prompts = option(reading, state, "window_prompts") if _has_window_prompts(reading) else None
    each_line = None
    if reading.applies("each_line"):
        each_line = checkbox(state, "each_line", "A video for each line", state.has("each_line"))
    tools = tag("div.rwf-tools", command("Add a shot", "add-shot", id="f-add-shot"), more_inputs(reading), each_line)
    prompt = option(reading, state, "prompt", has_hint=False, blank=blank)
    return join([prompt, window_prompts, shots_view(reading), tag("div", tools, id="f-tools")])


def _has_window_prompts(reading: Reading) -> bool:
    state = reading.state
    return state.has("window_prompts") or ("window_prompts" in reading.from_presets and not state.has("prompt"))


def _essentials(reading: Reading) -> Markup:
    state = reading.state
    size = state.text("size") or reading.inherited("size").value or "default"
    follows = reading.follows_an_input and not state.has("size") and not reading.inherited("size").preset
    shapes = [("", "as the input" if follows else f"as {size}"), *((name, name) for name in SHAPES)]
    resolutions = [("", f"as {size}"), *((name, name) for name in RESOLUTIONS)]
    controls = [
        choice(state, "shape", "Shape", shapes),
        choice(state, "resolution", "Resolution", resolutions),
        option(reading, state, "seconds", has_hint=False, blank=reading.usual_seconds()),
        option(reading, state, "quality", has_hint=False),
        option(reading, state, "repeat", has_hint=False) if reading.applies("repeat") else None,
    ]
    whole = None
    if any(map(reading.is_given, SETS_LENGTH)) and state.text("seconds") != SOURCE:
        setting = {"data_key": "seconds", "data_value": SOURCE}
        whole = tag("p", command("Make it as long as the video", "set", ".rwf-link", **setting), id="f-whole")
    return join([tag("div.rwf-essentials", *controls, id="f-essentials"), whole])


def _groups(reading: Reading) -> list[Markup]:
    state = reading.state
    names = [Path(row.name).stem for row in state.loras if row.name.strip()]
    groups = [_group("LoRAs", join([loras_view(reading, state), lora_names(reading)]), ", ".join(names))]
    for title, all_keys in GROUPS.items():
        keys = [key for key in all_keys if reading.applies(key)]
        if _has_window_prompts(reading) and "window_prompts" in keys:
            keys.remove("window_prompts")
        if keys:
            groups.append(_options_group(reading, title, keys))
    name = tag("input", type="text", id="f-preset-name", data_kept="", data_enter="f-save-preset", autocomplete="off")
    save = command("Save preset", "save-preset", id="f-save-preset", data_from="f-preset-name")
    saving = tag("div.rwf-row.rwf-wide.rwf-saving", labelled("f-preset-name", "Preset name", name), save)
    return [*groups, _group("Save as a preset", saving, "")]


def _options_group(reading: Reading, title: str, keys: list[str]) -> Markup:
    """A folded group. Its heading says what is set inside it, by the user or by a preset."""
    state = reading.state
    has_track = bool(state.files.get("audio"))  # it takes the place of the list for Sound
    controls = [option(reading, state, key) for key in keys if not (key == "audio" and has_track)]
    if "audio" in keys:
        controls.insert(0, file_box(reading, state, "audio"))

    def value(key: str) -> str:
        return Path(state.files[key][0]).name if state.files.get(key) else state.text(key)

    items = [short(key, value(key)) for key in keys if value(key)]
    for name in reading.presets:
        own = [key for key in keys if key in reading.from_presets and reading.inherited(key).preset == name]
        if stated := [short(key, as_text(key, reading.from_presets[key])) for key in own if not value(key)]:
            items.append(f"{name} sets {', '.join(stated)}")
    summary = " · ".join(items)
    return _group(title, join(controls), summary, any(reading.problem(state, key) for key in keys))


def _group(title: str, body: Markup, summary: str, has_problem: bool = False) -> Markup:
    heading = tag("summary", tag("b", title), " ", tag("span.rw-error" if has_problem else "span.rw-note", summary))
    id = "group-" + title.lower().split()[0].rstrip(",")
    return tag("details.rwf-group", heading, tag("div.rwf-grid", body), id=id)
