"""Helpers that connect the page's controls to Python."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import gradio as gr
from markupsafe import escape

from reelwright.ui.wording import on_page
from shared.errors import UserError

_BUTTONS = """element.addEventListener('click', (event) => {
    const button = event.target.closest('button[data-action]');
    if (button && event.detail < 2) trigger('click', {...button.dataset});
});"""


def panel(markup: str = "", **options: Any) -> Any:
    """A component for our own HTML. A click on one of its buttons is an event with that button's `action` and `id`."""
    return gr.HTML(markup, js_on_load=_BUTTONS, apply_default_css=False, **options)


def video_player(elem_id: str, height: int) -> Any:
    return gr.Video(show_label=False, interactive=False, autoplay=True, loop=True, height=height, elem_id=elem_id)


def on(triggers: Any, handler: Callable[..., Any], inputs: Any = None, outputs: Any = None, **options: Any) -> Any:
    """Like `gr.on`, but keeps the handler out of the API, and shows a UserError as a toast."""

    @wraps(handler)
    def with_toast(*arguments: Any) -> Any:
        try:
            return handler(*arguments)
        except UserError as error:
            gr.Warning(str(escape(on_page(str(error)))), duration=20)
            return gr.skip()

    defaults = {
        "api_visibility": "private",
        "api_name": "page",  # the handler's own name could clash with an endpoint of the API
        "show_progress": "hidden",
        "concurrency_limit": None,
        "trigger_mode": "multiple",
    }
    return gr.on(triggers, with_toast, inputs, outputs, **defaults | options)


def follow(triggers: list[Any], view: Callable[[], list[Any]], outputs: list[Any]) -> None:
    """On each trigger, shows what `view` returns: a value for each output.

    An output whose value has not changed is left alone, so that a video keeps playing. A value that is callable is
    called only when it has changed.
    """
    shown = gr.State([None] * len(outputs))

    def refresh(before: list[int | None]) -> list[Any]:
        values = view()
        hashes = [hash(repr(value)) for value in values]
        updates = []
        for value, new, old in zip(values, hashes, before, strict=True):
            updates.append(gr.skip() if new == old else _called(value))
        return [hashes, *updates]

    on(triggers, refresh, shown, [shown, *outputs], queue=False, trigger_mode="once")


def _called(value: Any) -> Any:
    return value() if callable(value) else value


def toast(text: str) -> None:
    gr.Info(str(escape(text)), duration=4)  # toasts render HTML
