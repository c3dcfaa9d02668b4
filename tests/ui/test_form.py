"""The form reads what is typed into it as the command line would. No browser is needed."""

import json
import shutil
from pathlib import Path

import gradio as gr
import pytest

from reelwright import Job, UserError
from reelwright.job.settings import Settings
from reelwright.ui.app_state import AppState
from reelwright.ui.form import Form
from reelwright.ui.presets import save_preset
from shared.folders import DEFAULTS


def form_of(app):
    with gr.Blocks():
        return Form(app)


def typed(form, **texts):
    return form.read(dict.fromkeys(form.inputs) | {form.fields[key]: text for key, text in texts.items()})


def test_stacked_presets_a_quoted_path_and_a_drawn_seed():
    app = AppState(Settings(device="cpu"), is_remote=False)
    form = form_of(app)
    model = f'"{DEFAULTS / "demo"}"'
    job = typed(form, prompt="a", model=model, preset="draft + portrait", seed="-1", strength="0.5")
    task = app.prepare(job)
    assert (task.job.frames, task.job.size, task.job.model) == (33, "480x832", str(DEFAULTS / "demo"))
    assert task.job.seed >= 0
    assert "strength has no effect: there is no video to restyle." in task.notices
    assert "video" not in form.hidden(model)
    assert form.fill(job)[form.fields["preset"]] == "draft + portrait"


def test_a_shared_page_checks_every_preset_of_a_stack():
    Path("mine.json").write_text("{}")
    with pytest.raises(UserError, match="preset is refused"):
        AppState(Settings(device="cpu"), is_remote=True).prepare(Job(prompt="a", preset=["draft", "mine.json"]))


@pytest.mark.parametrize("is_remote", [False, True])
def test_only_a_local_page_offers_the_checkpoints_in_model_folders(is_remote):
    checkpoint = Path("Comfy/models/diffusion_models/harbour.safetensors").absolute()
    checkpoint.parent.mkdir(parents=True)
    shutil.copy(DEFAULTS / "demo/transformer/diffusion_pytorch_model.safetensors", checkpoint)
    form = form_of(AppState(Settings(device="cpu", model_folders=["Comfy"]), is_remote))
    assert ((checkpoint.name, str(checkpoint)) in form.fields["model"].choices) != is_remote


def test_a_saved_preset_keeps_the_loras_of_the_presets_beneath_it():
    saved = json.loads(save_preset("mine", Job(preset=["lightning-t2v", "portrait"], loras="style:0.5")).read_text())
    assert [lora.get("expert") for lora in saved["loras"]] == ["high", "low", None]
    assert (saved["steps"], saved["size"], "preset" in saved) == (4, "480x832", False)
