"""A user of the form without a browser. It acts through the form's routes, and knows only what their HTML shows."""

import json
import shutil
from functools import cached_property
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import gradio as gr
import numpy as np
from fastapi import FastAPI
from fastapi.testclient import TestClient
from PIL import Image
from safetensors.numpy import save_file

from reelwright import Job
from reelwright.catalogue.local_files import loras_folder
from reelwright.catalogue.model import find_model
from reelwright.job.settings import CardSettings, Settings
from reelwright.ui import routes
from reelwright.ui.app_state import AppState
from reelwright.ui.files import scratch_folder
from reelwright.ui.form import Form
from shared.media.video import write_mp4


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("img", "input"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)


def parsed(html):
    parser = _Parser()
    parser.feed(f"<div>{html}</div>")
    return parser.tree.close()


def text_of(element):
    return "" if element is None else " ".join(" ".join(element.itertext()).split())


def value_of(control):
    if control.tag == "select":
        return next(option.get("value") for option in control if option.get("selected"))
    if control.get("type") == "checkbox":
        return "on" if control.get("checked") else ""
    return control.text[1:] if control.tag == "textarea" else control.get("value")


class User:
    def __init__(self, is_remote=False, card=None, **settings):
        settings = CardSettings(card=card, **settings) if card else Settings(device="cpu", **settings)
        self.app = AppState(settings, is_remote)
        server = FastAPI()
        server.include_router(routes.router(self.app))
        server.get_current_user = self._logged_in
        self.http = TestClient(server)
        self.presses = 0
        self.start_afresh()

    async def _logged_in(self, request):
        return "reelwright"

    def start_afresh(self):
        self.state = None
        self.send()

    @cached_property
    def form(self):
        """The form as the other tabs see it."""
        with gr.Blocks():
            return Form(self.app)

    def send(self, *actions):
        answer = self.post("act", *actions)
        self.state, self.page = answer["state"], parsed(answer["html"])

    def post(self, route, *actions):
        response = self.http.post(f"/form/{route}", json={"state": self.state, "actions": actions})
        assert response.is_success, response.text
        return response.json()

    def do(self, name, value="", **details):
        self.send({"do": name, "value": str(value), **details})

    def receive(self, updates):
        """Takes what another tab sent to the form."""
        self.send(json.loads(updates[self.form.outputs[0]]))

    def type(self, part=0, **texts):
        """Types into controls, which must be on the page."""
        assert all(self.find(f"f-{part}-{key}") is not None for key in texts)
        self.send(*({"do": "set", "key": key, "part": part, "value": str(text)} for key, text in texts.items()))

    def press(self, name, within=None):
        """Presses the button with this text or label."""
        buttons = (self.find(within) if within else self.page).iter("button")
        button = next(each for each in buttons if name in (text_of(each), each.get("aria-label")))
        action = {key: button.get(f"data-{key}") for key in ("do", "key", "value", "part", "row")}
        if action["do"] in ("generate", "queue-batch"):
            self.presses += 1
            action["value"] = f"ticket {self.presses}"
        self.send({key: value for key, value in action.items() if value})

    def upload(self, key, path, part=0):
        self.do("upload", uploaded(path), key=key, part=part)

    def drop(self, path):
        self.do("drop", uploaded(path))

    def add_lora(self, name, **others):
        self.press("Add a LoRA", within="group-loras")
        row = self.state["loras"][-1]["id"]
        fields = {"name": name} | others
        self.send(*({"do": "set-lora", "row": row, "key": key, "value": value} for key, value in fields.items()))

    def offers(self, kind):
        """The text of each model or preset in the list, by its name."""
        return {offer.get("data-value"): text_of(offer) for offer in parsed(self.post(f"offers/{kind}"))}

    def generate(self):
        """Presses the main button, and returns the jobs that it queued."""
        before = len(self.waiting())
        self.press(self.text("generate"))
        return self.waiting()[before:]

    def waiting(self):
        return [Job.parse(entry.job) for entry in self.app.queue.entries("waiting")]

    def find(self, id):
        return self.page.find(f".//*[@id='{id}']")

    def text(self, id):
        return text_of(self.find(id))

    def value(self, key, part=0):
        return value_of(self.find(f"f-{part}-{key}"))

    def blank(self, key, part=0):
        """What a blank control says that it stands for."""
        control = self.find(f"f-{part}-{key}")
        return control[0].text.removesuffix(" (default)") if control.tag == "select" else control.get("placeholder")

    def heading(self, group):
        return text_of(self.find(f"group-{group}")[0])

    def shots(self):
        return [int(shot.get("id").removeprefix("shot-")) for shot in self.page.iterfind(".//*[@class='rwf-shot']")]

    def files(self, part=0):
        """The names of the files in view, by their input."""
        boxes = self.page.iterfind(f".//div[@data-part='{part}'][@data-key]")
        names = {box.get("data-key"): [text_of(span) for span in box.iterfind(".//figcaption/span")] for box in boxes}
        return {key: files for key, files in names.items() if files}

    def task(self):
        return text_of(self.page.find(".//button[@aria-pressed='true']"))


def uploaded(path):
    return shutil.copy(path, scratch_folder())


def photo(name="photo.png", size=(96, 160)):
    Image.new("RGB", size, "red").save(name)
    return Path(name).absolute()


def video(name="clip.mp4", job=None, frames=9):
    """A small video, which is one of ours if a resolved job is given."""
    record = json.dumps({"generator": "reelwright", "version": 1, "job": job.given()}) if job else ""
    write_mp4(Path(name), [np.zeros((64, 64, 3), np.uint8)] * frames, (64, 64), 16, record)
    return Path(name).absolute()


def lora(name, model="demo"):
    width, layer = find_model(model).spec.config.dim, "diffusion_model.blocks.0.self_attn.q"
    pair = {f"{layer}.lora_A.weight": np.zeros((2, width), "f4"), f"{layer}.lora_B.weight": np.zeros((width, 2), "f4")}
    (path := loras_folder() / name).parent.mkdir(parents=True, exist_ok=True)
    save_file(pair, path)
    return name
