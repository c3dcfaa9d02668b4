"""The one way in which the page's controls call Python."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import gradio as gr
from markupsafe import escape

from shared.errors import UserError

_BUTTONS = """element.addEventListener('click', (event) => {
    const button = event.target.closest('button[data-action]');
    if (button) trigger('click', {...button.dataset});
});"""


def panel(markup: str = "", **options: Any) -> Any:
    """Holds our own markup. A click on one of its buttons is an event with that button's `action` and `id`."""
    return gr.HTML(markup, js_on_load=_BUTTONS, apply_default_css=False, **options)


def video_player(elem_id: str, height: int) -> Any:
    return gr.Video(show_label=False, interactive=False, autoplay=True, loop=True, height=height, elem_id=elem_id)


def on(triggers: Any, handler: Callable[..., Any], inputs: Any = None, outputs: Any = None, **options: Any) -> Any:
    """Keeps the handler out of the API, and shows a UserError as a toast that changes nothing on the page."""

    @wraps(handler)
    def guarded(*arguments: Any) -> Any:
        try:
            return handler(*arguments)
        except UserError as error:
            gr.Warning(str(escape(error)), duration=20)
            return gr.skip()

    usual = {"api_visibility": "private", "show_progress": "hidden", "concurrency_limit": None}
    usual |= {"api_name": "page", "trigger_mode": "multiple"}  # its own name could be one that the API needs
    return gr.on(triggers, guarded, inputs, outputs, **usual | options)


def follow(triggers: list[Any], view: Callable[[], list[Any]], outputs: list[Any]) -> None:
    """Shows `view`, a value for each output. What has not changed is left alone, so that a video plays on."""
    shown = gr.State([None] * len(outputs))

    def refresh(before: list[int | None]) -> list[Any]:
        values = view()
        hashes = [hash(repr(value)) for value in values]
        updates = zip(values, hashes, before, strict=True)
        return [hashes, *(gr.skip() if new == old else _called(value) for value, new, old in updates)]

    on(triggers, refresh, shown, [shown, *outputs], queue=False, trigger_mode="once")


def _called(value: Any) -> Any:
    return value() if callable(value) else value


def toast(text: str) -> None:
    gr.Info(str(escape(text)), duration=4)  # toasts render HTML
