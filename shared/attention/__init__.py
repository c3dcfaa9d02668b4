"""Attention that means the same in every mode. `modes` imports no torch; `api` is the way in."""
