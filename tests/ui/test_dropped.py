"""What a dropped file does to the form, without a browser."""

import json

import gradio as gr
import pytest

from reelwright.job.settings import Settings
from reelwright.ui.app_state import AppState
from reelwright.ui.form import Form
from reelwright.ui.restore import restored
from tests.comfyui.test_comfyui import PLAIN, png


@pytest.fixture
def drop(home, tmp_path):
    """Drops a file, and returns the fields that change and the report."""
    app = AppState(Settings(device="cpu", model_folders=[str(tmp_path / "Wan2GP")]), is_remote=False)
    with gr.Blocks():
        form = Form(app)

    def drop(path):
        updates = restored(app, form, path)
        return {key: updates[field] for key, field in form.fields.items() if field in updates}, updates[form.report]

    return drop


def test_a_comfyui_image_changes_only_its_plain_values(drop, tmp_path):
    png(tmp_path / "ComfyUI_00001_.png")
    fields, report = drop(tmp_path / "ComfyUI_00001_.png")
    assert fields == {key: str(value) for key, value in PLAIN.items()}
    assert "This is a ComfyUI workflow" in report


def test_wangps_settings_bring_their_finetune_from_a_model_folder(drop, tmp_path):
    (tmp_path / "Wan2GP/finetunes").mkdir(parents=True)
    model = {"architecture": "t2v_2_2", "URLs": ["one.safetensors"], "URLs2": ["two.safetensors"]}
    (tmp_path / "Wan2GP/finetunes/mine.json").write_text(json.dumps({"model": model}))
    (tmp_path / "mine_settings.json").write_text(json.dumps({"settings_version": 2.74, "prompt": "a harbour"}))
    fields, _ = drop(tmp_path / "mine_settings.json")
    assert (fields["model"], fields["model_low"]) == ("one.safetensors", "two.safetensors")
