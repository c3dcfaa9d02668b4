"""What the browser sends: the state that it stored, and what the user has done since."""

from typing import Any

from pydantic import BaseModel, Field, ValidationError

from reelwright.ui.app_state import AppState
from reelwright.ui.form.actions import Action, Editor, Presses
from reelwright.ui.form.loading import first_state
from reelwright.ui.form.state import FormState

_MOST_ACTIONS = 1000


class Session(BaseModel):
    state: Any = None  # None on a first visit
    actions: list[Action] = Field(default=[], max_length=_MOST_ACTIONS)

    def replayed(self, app: AppState, presses: Presses | None = None) -> Editor:
        """An editor that has applied the actions to the state."""
        editor = Editor(app, self._state(app), presses)
        editor.apply(self.actions)
        return editor

    def _state(self, app: AppState) -> FormState:
        if self.state is None:
            return first_state(app)
        try:
            return FormState.model_validate(self.state)
        except ValidationError:
            state = first_state(app)
            state.report = ["The form that this browser stored is damaged or from a newer Reelwright, so it is reset."]
            return state
