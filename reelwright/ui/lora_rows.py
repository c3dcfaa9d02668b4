"""The LoRA picker: a row for each LoRA, and one more to add the next."""

from collections.abc import Sequence
from typing import Any

import gradio as gr

from reelwright.job.options import Lora
from reelwright.ui.app_state import AppState
from reelwright.ui.events import on
from reelwright.ui.lora_list import listed_loras, listed_name
from shared.errors import UserError

ROWS = 8
EXPERTS = [("Auto", ""), ("High noise", "high"), ("Low noise", "low")]


class LoraRows:
    def __init__(self, app: AppState) -> None:
        self._app, self._rows = app, []
        for number in range(1, ROWS + 1):
            with gr.Row(visible=number == 1) as row:
                name = gr.Dropdown([], value="", label=f"LoRA {number}", allow_custom_value=True, scale=3)
                strength = gr.Textbox(label="Strength", placeholder="1", max_lines=1, min_width=80)
                expert = gr.Dropdown(EXPERTS, value="", label="Expert", visible=False, min_width=160)
            self._rows.append((row, name, strength, expert))
        self.inputs = [field for _, *fields in self._rows for field in fields]
        self.outputs = [part for parts in self._rows for part in parts]
        rows, names = ([parts[index] for parts in self._rows] for index in (0, 1))
        on([name.input for name in names], _visible_rows, names, rows)

    def read(self, values: dict[Any, Any], has_experts: bool) -> list[dict[str, Any]]:
        any_chosen = any(values[name] for _, name, _, _ in self._rows)
        listed, loras = listed_loras(self._app.settings) if any_chosen else {}, []
        for _, name, strength, expert in self._rows:
            if chosen := (values[name] or "").strip():
                source = listed[chosen].model_dump() if chosen in listed else {"path": chosen}
                which = values[expert] if has_experts else None
                loras.append(source | {"strength": (values[strength] or "").strip() or 1, "expert": which or None})
        return loras

    def fill(self, loras: Sequence[Lora]) -> dict[Any, Any]:
        if len(loras) > ROWS:
            raise UserError(f"The job has {len(loras)} LoRAs, and the page has room for {ROWS}. Run it with `batch`.")
        updates, listed = {}, listed_loras(self._app.settings)
        for index, (row, name, strength, expert) in enumerate(self._rows):
            lora = loras[index] if index < len(loras) else None
            strengths = () if not lora else lora.strength if isinstance(lora.strength, tuple) else (lora.strength,)
            updates[row] = gr.update(visible=index <= len(loras))
            updates[name] = gr.update(value=listed_name(lora, listed) or lora.path if lora else "")
            updates[strength] = gr.update(value=",".join(map(str, strengths)))
            updates[expert] = gr.update(value=(lora.expert if lora else None) or "")
        return updates

    def adapt(self, has_experts: bool) -> dict[Any, Any]:
        choices = [("None", ""), *listed_loras(self._app.settings)]
        names = {name: gr.update(choices=choices) for _, name, _, _ in self._rows}
        return names | {expert: gr.update(visible=has_experts) for *_, expert in self._rows}


def _visible_rows(*names: str | None) -> list[Any]:
    used = max((number for number, name in enumerate(names, start=1) if name), default=0)
    return [gr.update(visible=index <= used) for index in range(ROWS)]
