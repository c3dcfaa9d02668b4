"""Draws a `FormState` as HTML. Start at `whole.py`."""
