"""The form on the Generate tab.

All that it shows comes from one `FormState` (`state.py`), which the browser keeps. The browser sends that state with
what the user did. `actions.py` changes the state, and `view/` draws it. `reading.py` turns it into jobs, for both the
view and the queue, so the two cannot differ.
"""

from reelwright.ui.form.bridge import Form, Updates

__all__ = ["Form", "Updates"]
