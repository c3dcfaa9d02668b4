"""A part of the page that runs in the browser, and calls the page's own routes instead of Gradio's events."""

from typing import Any

import gradio as gr

from reelwright.ui.style import asset, script


def widget(name: str, *parts: str) -> Any:
    """`assets/<name>.html`, run by `<name>.js`. That shares one scope with `requests.js` and the scripts in `parts`."""
    html = asset(f"{name}.html")
    scripts = "\n".join(map(script, ("requests", *parts, name)))
    return gr.HTML(html, js_on_load=scripts, apply_default_css=False)
