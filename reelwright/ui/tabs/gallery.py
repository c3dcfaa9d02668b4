"""The Gallery tab: the videos in the output folder, a page at a time."""

from itertools import islice
from typing import Any

import gradio as gr
from markupsafe import Markup
from PIL import Image

from reelwright.job.options import INPUTS, Job
from reelwright.job.shots import requests_of
from reelwright.job.values import SOURCE
from reelwright.output import read_job
from reelwright.ui import markup
from reelwright.ui.app_state import AppState
from reelwright.ui.clips import Clip, ClipIndex
from reelwright.ui.events import on, panel, video_player
from reelwright.ui.fields import label
from reelwright.ui.files import Playable, scratch_folder
from reelwright.ui.form import Form, Updates
from reelwright.ui.markup import tag
from reelwright.ui.restore import permitted
from shared.errors import UserError
from shared.media.inputs import load_video

PAGE = 12


def build(app: AppState, form: Form, tabs: Any, opened: Any) -> None:
    """Lays out the tab. `opened` is the event of selecting it."""
    index = ClipIndex()
    page = gr.State(0)
    chosen = gr.State(None)  # the file name of the clip that is playing
    with gr.Row():
        with gr.Column(scale=3, min_width=480):
            with gr.Row(equal_height=True):
                search = gr.Textbox(label="Search", placeholder="Search prompts", max_lines=1, container=False, scale=4)
                newer = gr.Button("Newer", size="md", min_width=90)
                older = gr.Button("Older", size="md", min_width=90)
            grid = panel(elem_id="grid")
        with gr.Column(scale=2, min_width=380, visible=False) as side:
            player = video_player("clip", 340)
            with gr.Row():
                reuse = gr.Button("Reuse settings", size="md", min_width=110)
                extend = gr.Button("Continue", size="md", min_width=110)
                last = gr.Button("Last frame", size="md", min_width=110)
            about = panel(elem_id="about")

    def show(words: str, number: int, name: str | None = None) -> Updates:
        """Shows page `number` of the clips that match `words`, and plays the one called `name`, or the first."""
        number = max(number, 0)
        clips = list(islice(index.clips(app.outputs, words or ""), number * PAGE, (number + 1) * PAGE + 1))
        if number and not clips:
            return show(words, 0)
        has_older = len(clips) > PAGE  # one more than a page was read, to find this out
        clips = clips[:PAGE]
        clip = next((clip for clip in clips if clip.path.name == name), clips[0] if clips else None)
        tiles = tag("div.rw-grid", *(_tile(each, index.thumbnail(each), each is clip) for each in clips))
        nothing = markup.empty("No videos match" if words else "No videos yet", f"They show from {app.outputs}.")
        return {
            page: number,
            grid: tiles if clips else nothing,
            newer: gr.update(interactive=number > 0),
            older: gr.update(interactive=has_older),
            side: gr.update(visible=bool(clip)),
            chosen: clip.path.name if clip else None,
            player: Playable(clip.path if clip else None)(),
            about: _about(clip) if clip else "",
        }

    def choose(words: str, number: int, event: gr.EventData) -> Updates:
        return show(words, number, event.id)

    def restore(name: str | None, key: str | None = None) -> Updates:
        """Fills the form with a clip's job. With a `key`, the clip or its last frame becomes that input."""
        clip = index.find(app.outputs, name)
        job = read_job(clip.path)
        had_shots = bool(job.shots)
        if key:
            job = _what_follows(job)
        job, notices = permitted(app, job)
        if key and had_shots:
            notices.append("The video has several shots. The form holds the options of the last.")
        if key == "continue_from" and clip.path.is_dir():
            raise UserError("The page cannot continue a folder of frames. Take its last frame, or use --continue-from.")
        if key:
            source = _last_frame(clip, job.fps or 16) if key == "image" else str(clip.path)
            job = job.model_copy(update={key: source})
            if key in form.hidden(job.model):
                notices.append(f"{label(key)} is set, but this model does not take one. Choose a model that does.")
        return form.fill(job, notices) | {tabs: gr.Tabs(selected="generate")}

    view = [page, grid, newer, older, side, chosen, player, about]
    to_form = [*form.outputs, tabs]
    on([opened, search.change], lambda words: show(words, 0), search, view, trigger_mode="always_last")
    on(newer.click, lambda words, number: show(words, number - 1), [search, page], view)
    on(older.click, lambda words, number: show(words, number + 1), [search, page], view)
    on(grid.click, choose, [search, page], view)
    on(reuse.click, lambda name: restore(name), chosen, to_form)
    on(extend.click, lambda name: restore(name, "continue_from"), chosen, to_form)
    on(last.click, lambda name: restore(name, "image"), chosen, to_form)


def _what_follows(job: Job) -> Job:
    """The options for a clip that follows this job's: those of its last shot, without inputs or seed."""
    last = requests_of(job)[-1]
    options = last.options | {"loras": [lora for layer in last.loras for lora in layer]}
    dropped = (*INPUTS, "seed", "strength", "keep_source", *(["audio"] if job.audio == SOURCE else []))
    return Job.parse({key: value for key, value in options.items() if key not in dropped})


def _last_frame(clip: Clip, fps: int) -> str:
    """Saves the clip's last frame where the page may serve it, and returns the path."""
    path = scratch_folder() / "last-frame.png"
    Image.fromarray(load_video(clip.path, fps, limit=1, from_end=True)[0]).save(path)
    return str(path)


def _tile(clip: Clip, thumbnail: str | None, is_chosen: bool) -> Markup:
    content = markup.picture(thumbnail or "", ""), tag("span", str(clip.job.get("prompt"))[:200])
    return tag("button.rw-tile", *content, data_action="show", data_id=clip.path.name, aria_pressed=is_chosen)


def _about(clip: Clip) -> Markup:
    name = clip.path.name + (" (a folder of frames)" if clip.path.is_dir() else "")
    return markup.join([tag("p.rw-prompt", str(clip.job.get("prompt"))), markup.notes([markup.facts(clip.job), name])])
