"""Whatever was chosen, dropped, restored or edited before, the job that is queued is the one in view.

The view is read from the form's HTML alone, and the job from the queue.
"""

import json
import random
import re
from pathlib import Path

import pytest
from processes import ROOT

from reelwright import Job
from reelwright.catalogue.definition import read_definitions
from reelwright.job.options import INPUTS
from reelwright.job.shots import requests_of
from reelwright.ui.fields import as_text
from reelwright.ui.presets import save_preset
from tests.ui.form_user import User, lora, photo, text_of, value_of, video

TASKS = ["From text", "From a photo", "Restyle", "Extend", "Follow a video"]
MODELS = ["demo", "wan2.1-t2v-1.3b", "wan2.2-ti2v-5b", "wan2.2-i2v-a14b", "wan2.1-vace-1.3b"]
PRESETS = ["draft", "portrait", "720p", "exact", "lightning-t2v", "lightning-i2v", "story", "film"]
TYPED = {
    "prompt": ["a red circle", "a blue square"],
    "window_prompts": ["a green circle\na green square"],
    "negative_prompt": ["blue"],
    "seed": ["7", "18446744073709551615"],
    "steps": ["3", "6"],
    "guidance": ["1", "2.5"],
    "guidance_low": ["2"],
    "shift": ["4"],
    "sampler": ["euler", "unipc"],
    "quality": ["exact", "fast"],
    "size": ["64x64", "128x96"],
    "shape": ["portrait", "square"],
    "frames": ["5", "9"],
    "seconds": ["0.5"],
    "strength": ["0.5"],
    "keep_source": ["on", "off"],
    "output_fps": ["48"],
    "name": ["boat"],
}
# A blank one of these shows the very value that runs.
WITH_A_STATED_DEFAULT = ("negative_prompt", "steps", "guidance", "guidance_low", "shift", "sampler", "quality", "fps")


class Visit:
    """One seeded sequence of actions."""

    def __init__(self, user, seed):
        self.user, self.random = user, random.Random(seed)
        self.checked = 0
        user.start_afresh()

    def step(self):
        moves = [self.choose, self.choose, self.type, self.type, self.drop, self.restore, self.edit, self.change_lists]
        self.random.choice(moves)()
        if self.random.random() < 0.5:
            self.complete()
            self.generate()

    def choose(self):
        kind = self.random.choice(["task", "model", "preset"])
        if kind == "task":
            self.user.press(self.random.choice(TASKS))
        else:
            self.user.do(kind, self.random.choice(MODELS if kind == "model" else PRESETS))

    def type(self):
        for key in self.random.sample(sorted(TYPED), 3):
            if self.user.find(f"f-0-{key}") is not None:
                self.user.type(**{key: self.random.choice([*TYPED[key], *([] if key == "keep_source" else [""])])})

    def drop(self):
        files = ["photo.png", "clip.mp4", "options.json", "look.lset", ROOT / "tests/data/wangp/t2v_1.3B.json"]
        self.user.drop(self.random.choice(files))

    def restore(self):
        if jobs := self.user.waiting():
            made = video("made.mp4", self.random.choice(jobs))
            if how := self.random.choice(["extend", "last-frame", None, None]):
                self.user.receive(self.user.form.follow(made, how))
            else:
                self.user.drop(made)

    def edit(self):
        if entries := self.user.app.queue.entries("waiting"):
            entry = self.random.choice(entries)
            self.user.receive(self.user.form.fill(Job.parse(entry.job), editing=entry.id))

    def change_lists(self):
        user = self.user
        names = [button.get("aria-label") or text_of(button) for button in user.page.iter("button")]
        presses = [name for name in names if re.match("Remove|Move|Undo|Add a shot|Reset|Stop editing", name)]
        user.press(self.random.choice(presses))
        for shot in user.shots()[-1:]:
            user.type(shot, prompt=self.random.choice(["", "a yellow triangle"]))

    def complete(self):
        """Gives what the form asks for."""
        user = self.user
        if user.text("plan").startswith("Add the"):
            key = user.find("f-inputs")[0].get("data-key")
            user.upload(key, "photo.png" if key == "image" else "clip.mp4")
        has_prompt = user.value("prompt") or user.value("window_prompts")
        if not has_prompt and user.blank("prompt").startswith(("What the", "For the")):
            user.type(prompt="a red circle")

    def generate(self):
        user = self.user
        fits, editing, view = user.text("plan").startswith("Fits"), user.state["editing"], seen_by(user)
        queued = user.generate()
        if editing and fits:
            queued = [Job.parse(user.app.queue.get(editing).job)]
        assert len(queued) == fits, user.text("f-bar")
        if queued:
            assert {key: in_the_job(queued[0])[key] for key in view} == view
            self.checked += 1


def in_force(user, key):
    """A control's value, or what it says that it stands for, without the name of the preset."""
    return user.value(key) or re.sub(r" \([\w.-]+\)$", "", user.blank(key))


def seen_by(user):
    """What the form shows, in the terms of `in_the_job`."""
    view = {"model": user.text("f-model"), "files": user.files()}
    for key in WITH_A_STATED_DEFAULT:
        if user.find(f"f-0-{key}") is not None and not user.shots():
            view[key] = in_force(user, key)
    for key in ("seed", "size", "output_fps", "strength"):
        if user.find(f"f-0-{key}") is not None and user.value(key) and not user.shots():
            view[key] = user.value(key)
    if rounded := re.search(rf"Size {view.get('size')} became (\d+x\d+)", user.text("notices")):
        view["size"] = rounded[1]
    view["name"] = user.value("name")
    view["keep_source"] = user.find("f-0-keep_source") is not None and user.value("keep_source") == "on"
    if shape := user.value("shape"):
        view["shape"] = shape
    view["planned size"] = re.search(r"\d+x\d+", user.text("plan") + " 0x0")[0]

    are_windows_folded = user.find("f-groups").find(".//*[@id='f-0-window_prompts']") is not None
    clip = in_force(user, "prompt" if are_windows_folded else "window_prompts")

    def prompt_of(shot):
        has_windows = user.find(f"f-{shot}-window_prompts") is not None
        return (has_windows and user.value("window_prompts", shot)) or user.value("prompt", shot) or clip

    view["prompts"] = [prompt_of(shot) for shot in user.shots()] or [clip]

    rows = [value_of(control) for control in user.page.iterfind(".//input[@list='f-lora-names']")]
    of_presets = [
        text_of(line)[6:].split(" (")[0] for line in user.page.iter("p") if text_of(line).startswith("LoRA: ")
    ]
    view["loras"] = {Path(name).name.removesuffix(".safetensors") for name in (*rows, *of_presets)}
    for shot in user.shots():
        view["files"] |= user.files(shot)
    return view


def in_the_job(job):
    facts = {key: as_text(key, job.given().get(key)) for key in Job.model_fields}
    shots = [request.options for request in requests_of(job)]
    files = {key: getattr(part, key) for part in (job, *(job.shots or ())) for key in INPUTS if getattr(part, key)}
    return facts | {
        "model": read_definitions()[job.model].name,
        "files": {key: [Path(path).name] for key, path in files.items()},
        "keep_source": bool(job.keep_source),
        "shape": "square" if job.width == job.height else "portrait" if job.width < job.height else "landscape",
        "planned size": job.size,
        "prompts": ["\n".join(shot.get("window_prompts", ())) or shot["prompt"] for shot in shots],
        "loras": {Path(each.path).name.removesuffix(".safetensors") for each in job.all_loras},
    }


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 16), marks=pytest.mark.slow)])
def test_the_queued_job_is_always_the_one_in_view(seeds):
    photo(), video()
    save_preset("story", Job(window_prompts=["a yellow circle", "a yellow square"], guidance=2))
    save_preset("film", Job(shots=["a green triangle", "a blue triangle"], prompt="a red square"))
    Path("options.json").write_text(json.dumps({"steps": 5, "seconds": 1, "image": str(photo("other.png"))}))
    Path("look.lset").write_text(json.dumps({"loras": [lora("look.safetensors", MODELS[1])], "loras_mult": "0.5"}))
    user, checked = User(card="rtx4090"), 0
    for seed in seeds:
        visit = Visit(user, seed)
        for _ in range(20):
            visit.step()
        checked += visit.checked
    print(f"{checked} queued jobs were compared with the view")
    assert checked >= 3 * len(seeds)
