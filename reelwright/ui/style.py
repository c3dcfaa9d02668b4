"""The page's theme, and the style sheets and scripts in `assets/`."""

from pathlib import Path

import gradio as gr

_ASSETS = Path(__file__).with_name("assets")


def theme() -> gr.themes.Base:
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}  # none from the web
    return gr.themes.Default(primary_hue="indigo", neutral_hue="slate", radius_size="md", **fonts).set(
        layout_gap="12px",
        block_shadow="none",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        button_secondary_background_fill="*neutral_100",
        button_secondary_background_fill_hover="*neutral_200",
        button_large_text_size="*text_md",
        checkbox_border_color_dark="*neutral_500",
        body_text_color_subdued="*neutral_500",
    )


def css() -> str:
    """Every style sheet. `base.css` comes first, so that a tab's own sheet can override it."""
    sheets = sorted(_ASSETS.glob("*.css"), key=lambda path: (path.stem != "base", path.stem))
    return "\n".join(path.read_text("utf-8") for path in sheets)


def script(name: str) -> str:
    """The text of `assets/<name>.js`."""
    return asset(f"{name}.js")


def asset(file_name: str) -> str:
    """The text of a file in `assets/`."""
    return (_ASSETS / file_name).read_text("utf-8")
