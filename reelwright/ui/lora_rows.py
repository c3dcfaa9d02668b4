"""The LoRA picker: a row for each LoRA, and one more to add the next."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gradio as gr

from reelwright.job.lora import Lora
from reelwright.ui.app_state import AppState
from reelwright.ui.events import on
from reelwright.ui.lora_list import listed_loras, listed_name
from shared.errors import UserError

ROWS = 8
EXPERTS = [("Auto", ""), ("High noise", "high"), ("Low noise", "low")]


class _Row(NamedTuple):
    """The Gradio components for one LoRA."""

    container: Any
    name: Any
    strength: Any
    expert: Any


class LoraRows:
    """The form's controls for LoRAs."""

    def __init__(self, app: AppState) -> None:
        self._app = app
        self._rows: list[_Row] = []
        for number in range(1, ROWS + 1):
            with gr.Row(visible=number == 1) as container:
                name = gr.Dropdown([], value="", label=f"LoRA {number}", allow_custom_value=True, scale=3)
                strength = gr.Textbox(label="Strength", placeholder="1", max_lines=1, min_width=80)
                expert = gr.Dropdown(EXPERTS, value="", label="Expert", min_width=160)
            self._rows.append(_Row(container, name, strength, expert))
        self.inputs = [field for row in self._rows for field in (row.name, row.strength, row.expert)]
        self.outputs = [component for row in self._rows for component in row]
        names = [row.name for row in self._rows]
        containers = [row.container for row in self._rows]
        on([name.input for name in names], _visible_rows, names, containers)

    def read(self, values: dict[Any, Any]) -> list[dict[str, Any]]:
        """The chosen LoRAs, as values for a job's `loras`."""
        if not any(values[row.name] for row in self._rows):
            return []
        listed = listed_loras(self._app.settings)
        loras = []
        for row in self._rows:
            name = (values[row.name] or "").strip()
            if not name:
                continue
            source = listed[name].model_dump() if name in listed else {"path": name}
            strength = (values[row.strength] or "").strip()
            loras.append(source | {"strength": strength or 1, "expert": values[row.expert] or None})
        return loras

    def fill(self, loras: Sequence[Lora]) -> dict[Any, Any]:
        """Updates that show these LoRAs, and one empty row after them."""
        if len(loras) > ROWS:
            raise UserError(f"The job has {len(loras)} LoRAs, and the page has room for {ROWS}. Run it with `batch`.")
        listed = listed_loras(self._app.settings)
        updates = {}
        for index, row in enumerate(self._rows):
            name = strength = expert = ""
            if index < len(loras):
                lora = loras[index]
                name = listed_name(lora, listed, self._app.settings.downloads) or lora.path
                strengths = lora.strength if isinstance(lora.strength, tuple) else (lora.strength,)
                strength = ",".join(map(str, strengths))
                expert = lora.expert or ""
            updates[row.container] = gr.update(visible=index <= len(loras))
            updates[row.name] = gr.update(value=name)
            updates[row.strength] = gr.update(value=strength)
            updates[row.expert] = gr.update(value=expert)
        return updates

    def adapt(self) -> dict[Any, Any]:
        """Updates that refresh the list of LoRAs."""
        choices = [("None", ""), *listed_loras(self._app.settings)]
        return {row.name: gr.update(choices=choices) for row in self._rows}


def _visible_rows(*names: str | None) -> list[Any]:
    """Updates that show the rows up to the last one in use, and one more."""
    used = max((number for number, name in enumerate(names, start=1) if name), default=0)
    return [gr.update(visible=index <= used) for index in range(ROWS)]
