"""A modal dialog that asks before something is deleted or accepted."""

from typing import Any

from markupsafe import Markup

from reelwright.ui.events import panel
from reelwright.ui.markup import tag

# The new HTML is in the page only after the event.
_SHOW = "() => { setTimeout(() => document.querySelector('.rw-question dialog:not([open])')?.showModal()); }"


def question_panel() -> Any:
    """A panel that opens each `question` that it is given. Its click's handler closes it, by setting it to ""."""
    holder = panel(elem_classes="rw-question")
    holder.change(None, js=_SHOW, api_visibility="private")
    return holder


def question(title: str, text: Markup, yes: Markup | None) -> Markup:
    """The dialog. "Not now" has the focus, so a second Enter does no harm, and Escape presses it."""
    no = tag("button.rw-button", "Not now", data_action="close", data_id="", autofocus="")
    buttons = tag("div.rw-actions", no, yes)
    escape = "event.preventDefault(); this.querySelector('button').click()"
    return tag("dialog.rw-dialog", tag("h2.rw-heading", title), text, buttons, aria_label=title, oncancel=escape)
