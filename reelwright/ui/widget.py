"""A part of the page that runs in the browser, and calls the page's own routes instead of Gradio's events."""

from importlib.resources import files
from typing import Any

import gradio as gr

from reelwright.ui.style import script


def widget(name: str, *parts: str) -> Any:
    """`assets/<name>.html`, run by `<name>.js`. That shares one scope with `requests.js` and the scripts in `parts`."""
    html = (files("reelwright.ui") / "assets" / f"{name}.html").read_text("utf-8")
    scripts = "\n".join(map(script, ("requests", *parts, name)))
    return gr.HTML(html, js_on_load=scripts, apply_default_css=False)
