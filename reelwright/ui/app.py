"""Starts the web page."""

import gradio as gr

from reelwright.runner import Runner
from reelwright.settings import Settings
from reelwright.ui.access import Access
from reelwright.ui.page import build_page
from shared.errors import UserError


def serve(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = 7860,
    share: bool = False,
    password: str | None = None,
    open_browser: bool = False,
) -> None:
    """Any host but loopback, and `share`, need a password. One is made and printed if none is given."""
    page = build_page(Runner(settings))
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # no fonts from the web
    access = Access(host, share, password)
    try:
        page.launch(server_port=port, inbrowser=open_browser, theme=theme, footer_links=[], **access.launch_options())
    except OSError as error:
        raise UserError(f"Port {port} is in use or not allowed. Choose another with --server-port.") from error
