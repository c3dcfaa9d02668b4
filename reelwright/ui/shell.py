"""The frame around the tabs: what each tab is given to lay itself out."""

from typing import Any

import gradio as gr

from reelwright.ui.app_state import AppState
from reelwright.ui.events import on, panel

TABS = ("generate", "queue", "gallery", "compare", "models", "settings")
TICK_SECONDS = 1.0


class Shell:
    """The empty tabs, and the events that all of them may follow."""

    def __init__(self, app: AppState, page: gr.Blocks) -> None:
        self.app = app
        self.load = page.load
        self.ticks: list[Any] = [page.load, gr.Timer(TICK_SECONDS).tick]
        self.banner = panel(elem_id="banner", elem_classes="rw-optional")
        with gr.Tabs(elem_id="tabs") as self.tabs:
            self.tab = {name: gr.Tab(name.capitalize(), id=name, elem_id=f"{name}-tab") for name in TABS}

    def opened(self, name: str) -> Any:
        """The event of selecting a tab."""
        return self.tab[name].select

    def ticks_of(self, name: str) -> Any:
        """An event that recurs only while that tab is selected."""
        timer = gr.Timer(TICK_SECONDS, active=False)
        others = [self.opened(other) for other in TABS if other != name]
        on(self.opened(name), lambda: gr.Timer(active=True), None, timer, queue=False)
        on(others, lambda: gr.Timer(active=False), None, timer, queue=False)
        return timer.tick

    def go_to(self, name: str) -> dict[Any, Any]:
        """The update that selects a tab. The handler that returns it needs `tabs` among its outputs."""
        return {self.tabs: gr.Tabs(selected=name)}
