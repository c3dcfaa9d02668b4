"""Carries out what the user did on the form."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import cast

from pydantic import BaseModel, Field

from reelwright.job.options import Job, Shot
from reelwright.ui.app_state import AppState
from reelwright.ui.fields import FILE_KEYS
from reelwright.ui.files import naming_uploads, uploaded
from reelwright.ui.form import choosing, dropping, loading, parts
from reelwright.ui.form.batch_file import batch_jobs, first_few
from reelwright.ui.form.offers import recommended
from reelwright.ui.form.planning import check_attention
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.state import FormState, Part, TaskName
from reelwright.ui.form.tasks import TASKS
from reelwright.ui.presets import delete_preset, save_preset
from shared.errors import UserError

_TYPED_KEYS = {*Shot.model_fields, "shape", "resolution", "each_line"} - {"model", "preset", "shots", "loras"}
_REMEMBERED_PRESSES = 256


class Action(BaseModel):
    """One thing that the user did. `do` names a method of `Editor`."""

    do: str
    key: str = ""
    value: str = ""
    part: int = 0  # the id of a shot, or 0
    row: int = Field(default=0, ge=0, lt=2**63)  # the id of a LoRA, or of the queued job to edit
    notices: list[str] = []  # to report with a job that is loaded


class Presses:
    """Remembers what each press of a button queued, so that pressing again after a lost answer queues nothing twice."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ids: OrderedDict[tuple[str, int], list[int]] = OrderedDict()

    def submit_once(self, app: AppState, ticket: str, jobs: list[Job]) -> list[int]:
        """Queues the jobs, unless they were under this ticket. The browser draws a new one after each answer."""
        key = ticket, hash(repr(jobs))
        with self._lock:
            if key not in self._ids:
                self._ids[key] = app.submit_all(jobs)
            if len(self._ids) > _REMEMBERED_PRESSES:
                self._ids.popitem(last=False)
            return self._ids[key]


class Editor:
    """Applies actions to a state. An action that is refused changes nothing."""

    def __init__(self, app: AppState, state: FormState, presses: Presses | None = None) -> None:
        self.app = app
        self.state = state
        self.said = ""  # the outcome of the last command
        self.refusal = ""
        self.focus = ""  # the id of the control that should take the focus
        self._presses = presses or Presses()

    def apply(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if self.refusal and action.do in ("generate", "queue-batch", "save-preset"):
                continue  # the form is not what the user meant it to be
            before = self.state.model_copy(deep=True)
            try:
                with naming_uploads():
                    self._method(action.do)(action)
            except UserError as error:
                self.state, self.refusal = before, str(error)
        if self.state.editing and actions:  # a page that is only left open must not hold the job all night
            self._keep_holding(self.state.editing)

    def _keep_holding(self, id: int) -> None:
        """Renews the hold on the job that is edited. If that has started or is gone, the edit becomes a new job."""
        try:
            self.app.queue.hold(id)
        except UserError as error:
            state = self.state
            state.editing, state.before_loading, state.before_editing = None, state.before_editing, None
            state.report = [f"{error} Your changes are kept, and Generate queues them as a new job."]

    def _method(self, name: str) -> Callable[[Action], None]:
        method = getattr(self, f"_on_{name.replace('-', '_')}", None)
        if not method:
            raise UserError("The form has no such control. Reload the page.")
        if name not in ("set", "set-lora", "undo"):
            self.state.report, self.state.before_loading = [], None
        return cast(Callable[[Action], None], method)

    def _part(self, action: Action) -> Part:
        return self.state.part(action.part)

    def _shot(self, action: Action) -> Part:
        return self.state.part(action.part or -1)

    # Options and inputs

    def _on_set(self, action: Action) -> None:
        part = self._part(action)
        if action.key not in _TYPED_KEYS:
            raise UserError("The form has no such control. Reload the page.")
        if action.key == "prompt" and action.value.strip() and part.has("window_prompts"):
            self._allow_undo("The Window prompts are removed, since they would take the place of your prompt.")
        if action.key == "window_prompts" and action.value.strip() and part.has("prompt"):
            self._allow_undo("The Prompt is removed, since the Window prompts take its place.")
        part.set(action.key, action.value)

    def _on_add_option(self, action: Action) -> None:
        part = self._part(action)
        if action.value in Shot.model_fields and action.value not in part.added:
            part.added.append(action.value)
            self.focus = f"f-{part.id}-{action.value}"

    def _on_upload(self, action: Action) -> None:
        if action.key not in FILE_KEYS:
            raise UserError("The form has no such input. Reload the page.")
        parts.put_file(self._part(action), action.key, str(uploaded(action.value)))

    def _on_upload_more(self, action: Action) -> None:
        """Takes a further one of the files that were chosen together."""
        if action.key == "image" and not action.part:
            parts.add_start_image(self.state, str(uploaded(action.value)))
        else:
            self._on_upload(action)

    def _on_remove_file(self, action: Action) -> None:
        part = self._part(action)
        part.files[action.key] = [path for path in part.files.get(action.key, []) if path != action.value]
        self.focus = f"f-{part.id}-{action.key}"

    # The task, the model and the presets

    def _on_task(self, action: Action) -> None:
        if action.value in TASKS:
            choosing.choose_task(self.app, self.state, cast(TaskName, action.value))

    def _on_model(self, action: Action) -> None:
        choosing.choose_model(self.app, self.state, action.value)

    def _on_preset(self, action: Action) -> None:
        choosing.choose_preset(self.app, self.state, action.value)

    def _on_remove_preset(self, action: Action) -> None:
        choosing.remove_preset(self.app, self.state, action.value)
        self.focus = "f-preset"

    def _on_recommended(self, _: Action) -> None:
        choosing.use_recipe(self.app, self.state, recommended(self.app, self.state.task))
        self.focus = "f-model"

    def _on_save_preset(self, action: Action) -> None:
        job = Reading(self.app, self.state).as_preset()
        self.app.path_policy.check(job, self.app.settings)
        self.said = f'Saved as the preset "{save_preset(action.value, job).stem}", without any uploads.'

    def _on_delete_preset(self, action: Action) -> None:
        if self.app.path_policy.is_remote:
            raise UserError("Presets cannot be deleted while the page is shared.")
        choosing.remove_preset(self.app, self.state, action.value)
        delete_preset(action.value)
        self.said = f'The preset "{action.value}" is deleted.'
        self.focus = "f-preset"

    def _on_accept_licence(self, action: Action) -> None:
        traits = Reading(self.app, self.state).traits
        if self.app.path_policy.is_remote:
            raise UserError("A licence cannot be accepted while the page is shared.")
        if traits and traits.licence and traits.licence.id == action.value:
            self.app.change_settings(accept_licences=[*self.app.settings.accept_licences, action.value])
            self.focus = "generate"

    # Shots and LoRAs

    def _on_add_shot(self, _: Action) -> None:
        self.focus = f"f-{parts.add_shot(self.state).id}-prompt"

    def _on_move_shot(self, action: Action) -> None:
        parts.move_shot(self.state, self._shot(action), -1 if action.value == "up" else 1)

    def _on_remove_shot(self, action: Action) -> None:
        shot = self._shot(action)
        self._allow_undo(f"Shot {self.state.shots.index(shot) + 1} is removed.")
        self.state.shots.remove(shot)
        self.focus = "f-add-shot"

    def _on_add_lora(self, action: Action) -> None:
        self.focus = f"f-lora-{parts.add_lora(self.state, self._part(action)).id}-name"

    def _on_set_lora(self, action: Action) -> None:
        row = self._part(action).lora(action.row)
        if action.key in ("name", "strength", "expert"):
            setattr(row, action.key, action.value)
        if action.key == "name":
            row.repo, row.bytes = None, 0

    def _on_remove_lora(self, action: Action) -> None:
        part = self._part(action)
        part.loras.remove(part.lora(action.row))
        self.focus = f"f-{part.id}-loras"

    # Whole jobs

    def _on_reset(self, _: Action) -> None:
        state = FormState(task=self.state.task, values={"model": Reading(self.app, self.state).model_name})
        if state.task == "extend":
            state.set("keep_source", "on")
        self._replace(state, ["The form is reset."])

    def _on_undo(self, _: Action) -> None:
        self.state = self.state.before_loading or self.state
        self.focus = "f-0-prompt"

    def _on_dismiss(self, _: Action) -> None:
        self.focus = "f-0-prompt"

    def _on_load(self, action: Action) -> None:
        self._replace(loading.state_of(self.app, _job_in(action)), action.notices)

    def _on_load_next(self, action: Action) -> None:
        """Starts the clip that follows a job's. The job's `key` is the video or the frame to start from."""
        job = _job_in(action)
        if action.key not in ("image", "continue_from") or not (path := getattr(job, action.key)):
            raise UserError("There is no video to go on from. Choose it again in the gallery.")
        self.app.path_policy.check(Job(preset=job.preset), self.app.settings)
        self._replace(loading.state_after(self.app, job, action.key, path), action.notices)

    def _on_drop(self, action: Action) -> None:
        state = dropping.dropped(self.app, self.state.model_copy(deep=True), uploaded(action.value))
        self._replace(state, [], keeps_editing=state.editing is not None)

    def _on_edit(self, action: Action) -> None:
        state = loading.state_of(self.app, _job_in(action))
        self._on_stop_editing(action)
        state.editing, state.before_editing, state.report = action.row, self.state.snapshot(), action.notices
        self.state, self.focus = state, "f-0-prompt"

    def _on_stop_editing(self, _: Action) -> None:
        if self.state.editing:
            self.app.queue.release(self.state.editing)
            self.state = self.state.before_editing or loading.first_state(self.app)

    def _replace(self, state: FormState, notices: list[str], keeps_editing: bool = False) -> None:
        """Shows another state, with a way back to this one."""
        state.before_loading = self.state.snapshot()
        if not keeps_editing:
            self._on_stop_editing(Action(do="stop-editing"))
        state.last_id = max(state.last_id, self.state.last_id)
        state.report = [*notices, *state.report]
        self.state = state

    def _allow_undo(self, report: str) -> None:
        self.state.before_loading = self.state.snapshot()
        self.state.report = [report]

    # Queueing

    def _on_generate(self, action: Action) -> None:
        self._submit(action.value, self._checked_jobs())

    def _on_save_job(self, _: Action) -> None:
        if not (id := self.state.editing):
            return
        job, *others = self._checked_jobs()
        if others:
            raise UserError("A job in the queue has one Seed and one Start image. Remove the others.")
        self.app.edit(id, job.model_copy(update={"repeat": 1}))
        self.state = self.state.before_editing or loading.first_state(self.app)
        self.said = f"Job {id} is changed."
        self.focus = "generate"

    def _on_queue_batch(self, action: Action) -> None:
        if self.state.batch:
            jobs, refusals = batch_jobs(Reading(self.app, self.state), uploaded(self.state.batch))
            self.state.report = first_few(refusals)
            if jobs:
                self._submit(action.value, jobs)
                self._on_close_batch(action)

    def _on_open_batch(self, action: Action) -> None:
        if self.state.batch:
            path = uploaded(self.state.batch)
            self.state.before_loading = self.state.snapshot()
            self._on_close_batch(action)
            dropping.take_settings(self.app, self.state, path)

    def _on_close_batch(self, _: Action) -> None:
        self.state.batch = None
        self.focus = "f-0-prompt"

    def _checked_jobs(self) -> list[Job]:
        reading = Reading(self.app, self.state)
        if missing := reading.missing_input():
            raise UserError(missing)
        jobs = reading.jobs()
        check_attention(reading)
        return jobs

    def _submit(self, ticket: str, jobs: list[Job]) -> None:
        first, *others = self._presses.submit_once(self.app, ticket, jobs)
        self.said = f"Queued as jobs {first} to {others[-1]}." if others else f"Queued as job {first}."


def _job_in(action: Action) -> Job:
    try:
        return Job.parse(json.loads(action.value))
    except (ValueError, RecursionError) as error:
        raise UserError("The job cannot be read. Reload the page.") from error
