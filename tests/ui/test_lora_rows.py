from types import SimpleNamespace

import gradio as gr

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.ui.lora_rows import LoraRows


def test_a_loras_expert_stays_in_view_and_in_the_job(home):
    with gr.Blocks():
        rows = LoraRows(SimpleNamespace(settings=Settings()))
    loras = Job(loras=[{"path": "wink", "strength": 0.5, "expert": "low"}, "spin"]).loras
    shown, adapted = rows.fill(loras), rows.adapt()
    assert all(field.visible and adapted.get(field, {}).get("visible", True) for field in rows.inputs)
    assert Job(loras=rows.read({field: shown[field]["value"] for field in rows.inputs})).loras == loras
